"""Closed-form derivatives for elementwise functions, which keep the graphs of high orders small.

A formula that is accurate everywhere has branches and guards, and automatic differentiation would
repeat them at every order. Its partial derivatives are usually far simpler.

The formula must still have the right derivatives of its own, with no NaN from a branch that is not
taken and no `abs` or `max` at a tie. Within a `scan`, JAX applies a custom rule only to the first
reverse-mode derivative, and any later one differentiates the formulas themselves.
"""

import functools
from collections.abc import Callable, Hashable

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

Elementwise = Callable[..., Array]
"""A function of arrays that broadcast together."""

_Settings = tuple[Hashable, ...]
_Arrays = tuple[Array, ...]


def with_partials(*partials: Elementwise, static: int = 0) -> Callable[[Elementwise], Elementwise]:
    """Give a function its partial derivative in each array argument, as functions of all of them.

    A partial is computed only if its argument is being differentiated. The first `static` arguments
    are plain Python values, such as the order of a derivative, and have no partials.
    """

    def decorate(function: Elementwise) -> Elementwise:
        # With `jit`, the formula is traced once however many derivatives repeat it.
        formula = jax.jit(function, static_argnums=range(static))

        # The partials found for one derivative are carried along as `known`, for the next order.
        @functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
        def carrying(settings: _Settings, arrays: _Arrays, known: dict[int, Array]) -> Array:
            return formula(*settings, *arrays)

        def rule(
            settings: _Settings,
            primals: tuple[_Arrays, dict[int, Array]],
            tangents: tuple[_Arrays, object],
        ) -> tuple[Array, Array]:
            arrays, known = primals
            moving = {k: t for k, t in enumerate(tangents[0]) if not isinstance(t, SymbolicZero)}
            known = known | {k: partials[k](*settings, *arrays) for k in moving if k not in known}
            value = carrying(settings, arrays, known)
            terms = [tangent * known[k] for k, tangent in moving.items()] or [jnp.zeros_like(value)]
            return value, jnp.broadcast_to(sum(terms[1:], terms[0]), value.shape).astype(
                value.dtype
            )

        carrying.defjvp(rule, symbolic_zeros=True)

        @functools.wraps(function)
        def call(*arguments: Array) -> Array:
            return carrying(arguments[:static], arguments[static:], {})

        return call

    return decorate


def reciprocal(x: Array, *, unless: Array) -> Array:
    """1 / x, but 0 with all its derivatives where `unless` holds. Derivatives need no branch."""
    return (x + jnp.where(unless, jnp.inf, 0.0)) ** -1
