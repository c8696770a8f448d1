"""The loss, minus the log-joint, as a function of the free coordinates; and its derivatives."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pmle.models.bound import Bound, Part, Program

Loss = Callable[[Array], Array]


def _part_loss(program: Program, part: Part) -> Loss:
    def loss(z: Array) -> Array:
        terms = program.terms(program.layout.constrain(z), part.arrays)
        if part.weights is not None:
            terms = part.weights * jnp.where(part.weights > 0, terms, 0.0)
        return -terms.sum()

    return loss


def total(program: Program, parts: tuple[Part, ...], operator: Callable[[Loss], Any]) -> Any:
    """`operator(loss)` for an operator that is linear, such as a derivative.

    It is applied chunk by chunk and added up, so memory does not grow with the data.
    """
    whole = [_part_loss(program, part) for part in parts if part.chunks is None]
    if program.has_prior:
        whole.append(lambda z: -program.log_prior(program.layout.constrain(z)))
    results = [operator(lambda z: sum(loss(z) for loss in whole))] if whole else []
    results += [_over_chunks(program, part, operator) for part in parts if part.chunks is not None]
    return jax.tree.map(lambda first, *rest: sum(rest, first), *results)


def _over_chunks(program: Program, part: Part, operator: Callable[[Loss], Any]) -> Any:
    @jax.jit
    def one(chunk: Part) -> Any:
        return operator(_part_loss(program, chunk))

    def chunk(index: Any) -> Part:
        return jax.tree.map(
            lambda array: jnp.asarray(array)[index], Part(part.arrays, part.weights)
        )

    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(one, chunk(0)))
    return jax.lax.fori_loop(
        0, part.chunks, lambda index, sums: jax.tree.map(jnp.add, sums, one(chunk(index))), zeros
    )


def value(program: Program, z: Array, parts: tuple[Part, ...]) -> Array:
    """The loss."""
    return total(program, parts, lambda loss: loss(z))


def slope(program: Program, z: Array, parts: tuple[Part, ...]) -> tuple[Array, Array]:
    """The loss and its gradient."""
    return total(program, parts, lambda loss: jax.value_and_grad(loss)(z))


def curvature(
    program: Program, z: Array, directions: Array, parts: tuple[Part, ...]
) -> tuple[Array, Array, Array]:
    """The loss, its gradient, and the Hessian times each column of `directions`.

    Differentiating along well-scaled directions keeps digits that the plain Hessian loses.
    """

    def operator(loss: Loss) -> tuple[Array, Array, Array]:
        def along(direction: Array) -> tuple[Array, Array, Array]:
            (level, grad), (_, bend) = jax.jvp(jax.value_and_grad(loss), (z,), (direction,))
            return level, grad, bend

        return jax.vmap(along, in_axes=1, out_axes=(None, None, 1))(directions)

    return total(program, parts, operator)


def differentiable(program: Program, parts: tuple[Part, ...]) -> Loss:
    """The loss as a function that a line search can differentiate."""
    if all(part.chunks is None for part in parts):
        return lambda z: value(program, z, parts)

    @jax.custom_jvp
    def loss(z: Array) -> Array:
        return value(program, z, parts)

    @loss.defjvp
    def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
        level, grad = slope(program, primals[0], parts)
        return level, grad @ tangents[0]

    return loss


def _log_prior(program: Program, z: Array) -> Array:
    return program.log_prior(program.layout.constrain(z))


class Objective:
    """The loss of one model on one data set, callable with NumPy vectors."""

    def __init__(self, bound: Bound, parts: tuple[Part, ...] | None = None) -> None:
        self.bound, self.program, self.layout = bound, bound.program, bound.layout
        self.size = bound.layout.size
        parts = bound.parts if parts is None else parts
        self.cells = sum(np.size(leaf) for leaf in jax.tree.leaves(parts))
        # Small arrays cross faster as arguments than through `device_put`.
        self.parts = jax.device_put(parts) if self.cells > 20_000 else parts

    def slope(self, z: np.ndarray) -> tuple[float, np.ndarray]:
        """The loss and its gradient. A loss that is NaN or -inf counts as +inf."""
        level, grad = self.program.compiled(slope)(z, self.parts)
        return (float(level) if np.isfinite(np.asarray(level)) else np.inf), np.asarray(grad)

    def value(self, z: np.ndarray) -> float:
        """The loss, without compiling a function for it alone."""
        return self.slope(z)[0]

    def hessian_times(self, z: np.ndarray, directions: np.ndarray) -> np.ndarray:
        """The Hessian times each column."""
        return np.asarray(self.program.compiled(curvature)(z, directions, self.parts)[2])

    def log_prior(self, z: np.ndarray) -> float:
        """The prior's share of the log-joint."""
        return float(self.program.compiled(_log_prior)(z)) if self.program.has_prior else 0.0
