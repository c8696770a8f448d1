"""Factorise the curvature of a chunk's joint density in all its latents, grouping by grouping.

The curvature comes as one small matrix an atom, over that atom's own coordinates. A grouping that
lies within all the remaining ones is eliminated group by group, so nested designs cost time in
proportion to their groups. Of crossed groupings, the largest goes the same way, and only the
others form a dense matrix.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pmle.latents.design import Design, LatentGroup
from pmle.latents.tree import Tree

_SMALL = 4
"""Matrices up to this size are worked by elementwise code, which fuses and calls no library."""


def times(a: Array, b: Array) -> Array:
    """The matrix product of two batches."""
    return a @ b if a.shape[-1] > _SMALL else (a[..., None] * b[..., None, :, :]).sum(axis=-2)


def inverse_root(matrix: Array) -> Array:
    """The upper triangular R for which R R' is the inverse; NaN if the matrix is not definite."""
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
    """One level given the later ones: its coordinates are root (noise - cross @ theirs)."""

    level: LatentGroup
    root: Array
    cross: Array


class Factors:
    """The factors of one chunk's curvature."""

    def __init__(self, tree: Tree, design: Design, local: Array) -> None:
        self.tree, self.design, at = tree, design, design.atom
        self.steps: list[Step] = []
        for level in design.nested:
            local, at, size = tree.up(local, at, level.key), level.key, level.size
            step = self._step(level, local[:, :size, :size], local[:, :size, size:])
            local = local[:, size:, size:] - times(step.cross.mT, step.cross)
            self.steps.append(step)
        self._last = at
        if design.crossed:
            self._factor_crossed(tree.masked(local, at))

    def _step(self, level: LatentGroup, own: Array, cross: Array) -> Step:
        root = inverse_root(self.tree.masked(own, level.key, jnp.eye(level.size)))
        return Step(level, root, times(root.mT, cross))

    def _factor_crossed(self, local: Array) -> None:
        tree, at, (large, *others) = self.tree, self._last, self.design.crossed
        used = [jnp.repeat(tree.used[level.key], level.size) for level in others]
        starts, size = np.cumsum([0, *map(len, used)]), large.size
        self._starts, self._index = (
            starts,
            jnp.hstack(
                [
                    start
                    + level.size * tree.parents(at, level.key)[:, None]
                    + np.arange(level.size)
                    for level, start in zip(others, starts, strict=False)
                ]
            ),
        )
        index, group = self._index[:, None, :], tree.parents(at, large.key)[:, None, None]
        cross = jnp.zeros((len(tree.used[large.key]), size, starts[-1]))
        cross = cross.at[group, np.arange(size)[:, None], index].add(local[:, :size, size:])
        self._large = self._step(large, tree.up(local[:, :size, :size], at, large.key), cross)
        dense = jnp.diag(1.0 - jnp.concatenate(used))
        dense = dense.at[index.mT, index].add(local[:, size:, size:])
        flat = self._large.cross.reshape(-1, starts[-1])
        self._dense = jnp.linalg.cholesky(dense - flat.T @ flat)

    def log_volume(self) -> Array:
        """Each block's log of the integral of exp(-x' H x / 2)."""
        tree, design = self.tree, self.design
        steps = [*self.steps, self._large] if design.crossed else self.steps
        roots = [(own.level, jnp.diagonal(own.root, axis1=1, axis2=2)) for own in steps]
        if design.crossed:
            pieces = jnp.split(1 / jnp.diagonal(self._dense), self._starts[1:-1])
            roots += [
                (level, own.reshape(-1, level.size))
                for level, own in zip(design.crossed[1:], pieces, strict=True)
            ]
        return sum(
            tree.up(jnp.log(np.sqrt(2 * np.pi) * own).sum(axis=1), level.key, design.block)
            for level, own in roots
        )  # type: ignore[return-value]

    def solve(self, slopes: Array) -> Array:
        """The Newton step for a gradient, both given as each atom's own coordinates."""
        tree, at, rest = self.tree, self.design.atom, slopes[..., None]
        noises = []
        for level, root, cross in self.steps:
            rest = tree.up(rest, at, level.key)
            noises.append((at, times(root.mT, rest[:, : level.size])))
            rest, at = rest[:, level.size :] - times(cross.mT, noises[-1][1]), level.key
        later = self._solve_crossed(tree.masked(rest, at)) if self.design.crossed else rest
        for step, (finer, noise) in zip(self.steps[::-1], noises[::-1], strict=True):
            later = tree.down(given(step, noise, later), step.level.key, finer)
        return later[..., 0]

    def _solve_crossed(self, slopes: Array) -> Array:
        tree, at, (level, root, cross) = self.tree, self._last, self._large
        noise = times(root.mT, tree.up(slopes[:, : level.size], at, level.key))
        rest = jnp.zeros(len(self._dense)).at[self._index].add(slopes[:, level.size :, 0])
        rest = rest - jnp.tensordot(noise[..., 0], cross, 2)
        others = jax.scipy.linalg.cho_solve((self._dense, True), rest)
        own = times(root, noise - (cross @ others)[..., None])
        return jnp.hstack([tree.down(own, level.key, at), others[self._index][..., None]])


def given(step: Step, noise: Array, later: Array) -> Array:
    """A level's coordinates and then the later ones, as columns."""
    return jnp.hstack([times(step.root, noise - times(step.cross, later)), later])
