"""The loss, minus the log-joint, and its derivatives, as JAX functions of the free coordinates."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pmle.models.bound import Part
from pmle.models.program import Program

Loss = Callable[[Array], Any]


class Alone(tuple):
    """Parts whose loss leaves out the prior, which another evaluation counts."""


jax.tree_util.register_pytree_node(Alone, lambda own: (tuple(own), None), lambda _, own: Alone(own))


def _part_loss(program: Program, part: Part) -> Loss:
    def loss(z: Array) -> Array:
        terms = program.terms(program.constrain(z), part.arrays)
        if part.weights is not None:
            terms = part.weights * jnp.where(part.weights != 0, terms, 0.0)
        return -terms.sum()

    return loss


def total(program: Program, parts: tuple[Part, ...], operator: Callable[[Loss], Any]) -> Any:
    """`operator(loss)` for an operator that is linear, such as a derivative.

    It is applied chunk by chunk and added up, so memory does not grow with the data.
    """
    whole = [_part_loss(program, part) for part in parts if part.chunks is None]
    if program.has_prior and not isinstance(parts, Alone):
        whole.append(lambda z: -program.log_prior(program.constrain(z)))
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
        if program.wide:
            (level, grad), linear = jax.linearize(jax.value_and_grad(loss), z)
            return level, grad, jax.lax.map(lambda own: linear(own)[1], directions.T).T

        def along(direction: Array) -> tuple[Array, Array, Array]:
            (level, grad), (_, bend) = jax.jvp(jax.value_and_grad(loss), (z,), (direction,))
            return level, grad, bend

        return jax.vmap(along, in_axes=1, out_axes=(None, None, 1))(directions)

    return total(program, parts, operator)


def differentiable(program: Program, parts: tuple[Part, ...]) -> Loss:
    """The loss as a function that a line search can differentiate."""
    if all(part.chunks is None for part in parts):
        return lambda z: value(program, z, parts)
    return with_slope(lambda z: slope(program, z, parts), lambda z: value(program, z, parts))


def with_slope(both: Callable[[Any], Any], alone: Loss | None = None) -> Loss:
    """A loss whose derivative comes from `both`, which gives its value and gradient."""

    @jax.custom_jvp
    def loss(z: Array) -> Array:
        return jnp.asarray(both(z)[0]) if alone is None else alone(z)

    @loss.defjvp
    def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
        level, grad = both(primals[0])
        return jnp.asarray(level), jnp.asarray(grad) @ tangents[0]

    return loss
