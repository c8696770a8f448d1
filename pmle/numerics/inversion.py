"""Invert a monotone function to the last bit by bisection, elementwise and in compiled code."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array


def first_true(reached: Callable[[Array], Array], low: Array, high: Array) -> Array:
    """Find the smallest float in [low, high] at which the monotone test `reached` holds.

    The bisection runs on the floats' bit patterns, so it needs no finite bracket or scale. The ends
    may be infinite, and it always takes as many steps as a float has bits.
    """
    bits = low.dtype.itemsize * 8
    integer = jnp.dtype(f"int{bits}")

    def rank(x: Array) -> Array:
        magnitude = jax.lax.bitcast_convert_type(jnp.abs(x), integer)
        return jnp.where(x < 0, -magnitude, magnitude)

    def unrank(k: Array) -> Array:
        magnitude = jax.lax.bitcast_convert_type(jnp.abs(k), low.dtype)
        return jnp.where(k < 0, -magnitude, magnitude)

    def halve(_: Array, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        left, right = ends
        middle = (left >> 1) + (right >> 1) + (left & right & 1)
        holds = reached(unrank(middle)) | (left == right)
        return jnp.where(holds, left, middle + 1), jnp.where(holds, middle, right)

    return unrank(jax.lax.fori_loop(0, bits, halve, (rank(low), rank(high)))[1])
