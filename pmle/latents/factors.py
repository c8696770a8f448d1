"""The block Cholesky factorisation of H, the negative Hessian in a chunk's latents.

H is a sum of small matrices, one for each atom, over the coordinates that the atom depends on. The
levels are eliminated from the finest to the coarsest. With the finest level first,

    H = [[A, B], [B', D]],   root root' = inverse(A),   cross = root' B,

and the Schur complement D - cross' cross is left for the later levels. A is block-diagonal with one
small matrix for each group, so the time is in proportion to the groups. The design must be nested.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pmle.latents.design import Design, LatentGroup
from pmle.latents.tree import Tree

_SMALL = 4
"""Matrices up to this order use elementwise code, which XLA fuses, and not BLAS or LAPACK."""


def times(a: Array, b: Array) -> Array:
    """The matrix product of two batches of matrices."""
    return a @ b if a.shape[-1] > _SMALL else (a[..., None] * b[..., None, :, :]).sum(axis=-2)


def inverse_root(matrix: Array) -> Array:
    """The upper triangular R with R R' = inverse(matrix), or NaN if that is not definite."""
    size = matrix.shape[-1]
    if size > _SMALL:
        identity = jnp.broadcast_to(jnp.eye(size), matrix.shape)
        return jax.scipy.linalg.solve_triangular(jnp.linalg.cholesky(matrix).mT, identity)
    first = jax.lax.rsqrt(matrix[..., :1, :1])
    if size == 1:
        return first
    cross = first * matrix[..., :1, 1:]
    rest = inverse_root(matrix[..., 1:, 1:] - cross.mT * cross)
    return jnp.block([[first, -first * times(cross, rest)], [jnp.zeros_like(cross.mT), rest]])


class Step(NamedTuple):
    """The elimination of one level, with one `root` and one `cross` for each of its groups.

    Under the normal approximation, the level's deviation from the mode is root (z - cross v), where
    z is standard normal and v is the deviation of the later levels.
    """

    level: LatentGroup
    root: Array
    cross: Array


class Factors:
    """The factorisation of one chunk's H, from the negative Hessian of each atom."""

    def __init__(self, tree: Tree, design: Design, hessians: Array) -> None:
        self.tree, self.design, key = tree, design, design.atom
        self.steps: list[Step] = []
        for level in design.nested:
            hessians, key, size = tree.up(hessians, key, level.key), level.key, level.size
            step = self._step(level, hessians[:, :size, :size], hessians[:, :size, size:])
            hessians = hessians[:, size:, size:] - times(step.cross.mT, step.cross)
            self.steps.append(step)

    def _step(self, level: LatentGroup, diagonal: Array, off_diagonal: Array) -> Step:
        root = inverse_root(self.tree.masked(diagonal, level.key, jnp.eye(level.size)))
        return Step(level, root, times(root.mT, off_diagonal))

    def log_volume(self) -> Array:
        """Each block's log of the integral of exp(-x' H x / 2), or -log det(H / 2π) / 2."""
        tree, design = self.tree, self.design
        diagonals = [(s.level, jnp.diagonal(s.root, axis1=1, axis2=2)) for s in self.steps]
        return sum(
            tree.up(jnp.log(np.sqrt(2 * np.pi) * diagonal).sum(axis=1), level.key, design.block)
            for level, diagonal in diagonals
        )  # type: ignore[return-value]

    def solve(self, slopes: Array) -> Array:
        """The Newton step inverse(H) g, by forward and then back substitution.

        `slopes` holds each atom's contribution to the gradient g. The result holds the step in each
        atom's coordinates.
        """
        tree, key, rest = self.tree, self.design.atom, slopes[..., None]
        forward = []
        for level, root, cross in self.steps:
            rest = tree.up(rest, key, level.key)
            forward.append((key, times(root.mT, rest[:, : level.size])))
            rest, key = rest[:, level.size :] - times(cross.mT, forward[-1][1]), level.key
        later = rest
        for step, (finer, whitened) in zip(self.steps[::-1], forward[::-1], strict=True):
            later = tree.down(back_substitute(step, whitened, later), step.level.key, finer)
        return later[..., 0]


def back_substitute(step: Step, whitened: Array, later: Array) -> Array:
    """Solve for a level's coordinates, and stack them above the later ones as column vectors."""
    return jnp.hstack([times(step.root, whitened - times(step.cross, later)), later])
