"""Reverse-mode derivatives for elementwise functions that contain a loop of unknown length."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array


def by_forward_mode(function: Callable[[Array, Array], Array]) -> Callable[[Array, Array], Array]:
    """Make `function(arguments, constants)` differentiable to any order, in either mode.

    Both inputs stack their parts on axis 0, and the function is elementwise over the other axes.
    JAX cannot run a `while_loop` backwards, so the partial derivatives use forward mode.
    """

    def partials(arguments: Array, constants: Array) -> Array:
        def along(unit: Array) -> Array:
            tangent = jnp.broadcast_to(unit, arguments.shape[::-1]).T
            return jax.jvp(lambda moved: function(moved, constants), (arguments,), (tangent,))[1]

        stacked = jax.vmap(along)(jnp.eye(len(arguments), dtype=arguments.dtype))
        return jnp.moveaxis(stacked, 0, -arguments.ndim)

    @jax.custom_jvp
    def wrapped(arguments: Array, constants: Array) -> Array:
        return function(arguments, constants)

    @wrapped.defjvp
    def _(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
        slopes = by_forward_mode(partials)(*primals)
        return wrapped(*primals), jnp.sum(slopes * tangents[0], axis=-primals[0].ndim)

    return wrapped
