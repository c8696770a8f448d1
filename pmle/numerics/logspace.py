"""Arithmetic on logs of probabilities, with finite gradients where a probability is 0.

`jnp.where` differentiates both branches, and 0 * inf is NaN. So each function here first
replaces the input of the branch that is not taken with a harmless one.
"""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

_Axes = int | tuple[int, ...] | None

# `log_mix` caps exponents at this fraction of the log of the largest float, so that a weight of 0
# times the exponential is still 0. Only a component of negligible weight can reach the cap.
_EXPONENT_CAP = 0.9


def safe_log(p: ArrayLike) -> Array:
    """log(p), with gradient 0 where p is 0."""
    zero = p == 0
    return jnp.where(zero, -jnp.inf, jnp.log(jnp.where(zero, 1.0, p)))


def safe_log1m(p: ArrayLike) -> Array:
    """log(1 - p), with gradient 0 where p is 1."""
    one = p == 1
    return jnp.where(one, -jnp.inf, jnp.log1p(-jnp.where(one, 0.0, p)))


def times_log(count: Array | float, log_p: ArrayLike) -> Array:
    """count * log_p, where 0 * log(0) is 0."""
    zero = jnp.isneginf(log_p)
    edge = jnp.where(count == 0, 0.0, jnp.where(count > 0, -jnp.inf, jnp.inf))
    return jnp.where(zero, edge, count * jnp.where(zero, 0.0, log_p))


@jax.custom_jvp
def log1m_exp(x: Array) -> Array:
    """log(1 - exp(x)) for x <= 0, with gradient 0 at both ends."""
    return jnp.where(x > -math.log(2), jnp.log(-jnp.expm1(x)), jnp.log1p(-jnp.exp(x)))


@jax.custom_jvp
def _odds(x: Array) -> Array:
    return jnp.where(x == 0, 0.0, 1 / jnp.expm1(-x))


log1m_exp.defjvps(lambda tangent, _, x: -tangent * _odds(x))
_odds.defjvps(lambda tangent, odds, _: tangent * odds * (1 + odds))


def from_tail(lower: Array, tail: Array) -> tuple[Array, Array]:
    """Return log P(X <= x) and log P(X > x), given the first where `lower`, else the second."""
    rest = log1m_exp(tail)
    return jnp.where(lower, tail, rest), jnp.where(lower, rest, tail)


def from_smaller(cdf: Array, sf: Array) -> tuple[Array, Array]:
    """Recompute both log tails from the smaller one, which is the more accurate of the two."""
    return from_tail(cdf < sf, jnp.where(cdf < sf, cdf, sf))


def log_diff_exp(a: Array, b: Array) -> Array:
    """log(exp(a) - exp(b)), or -inf where that is not positive."""
    empty = a <= b
    gap = jnp.where(empty, -1.0, b) - jnp.where(empty, 0.0, a)
    return jnp.where(empty, -jnp.inf, a + log1m_exp(gap))


def _finite_max(x: Array, axis: _Axes) -> Array:
    top = jax.lax.stop_gradient(jnp.max(x, axis=axis, keepdims=True))
    return jnp.where(jnp.isfinite(top), top, 0.0)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def log_sum_exp(x: Array, axis: _Axes = -1) -> Array:
    """log(sum(exp(x))), with gradient 0 where every entry is -inf."""
    top = _finite_max(x, axis)
    return jnp.log(jnp.sum(jnp.exp(x - top), axis=axis)) + jnp.squeeze(top, axis)


@log_sum_exp.defjvp
def _(axis: _Axes, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    total = log_sum_exp(primals[0], axis)
    weights = jnp.exp(primals[0] - _finite_max(primals[0], axis))
    mass = jnp.sum(weights, axis=axis, keepdims=True)
    return total, jnp.sum(weights / jnp.where(mass == 0, 1.0, mass) * tangents[0], axis=axis)


@jax.custom_jvp
def log_softmax(x: Array) -> Array:
    """x - log_sum_exp(x) over the last axis, accurate even where the result is nearly 0."""
    shifted = x - jnp.max(x, axis=-1, keepdims=True)
    others = jnp.where(shifted == 0, 0.0, jnp.exp(shifted)).sum(axis=-1, keepdims=True)
    return shifted - jnp.log1p(others + ((shifted == 0).sum(axis=-1, keepdims=True) - 1))


@log_softmax.defjvp
def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    value = log_softmax(primals[0])
    top = jnp.arange(value.shape[-1]) == jnp.argmax(value, axis=-1, keepdims=True)
    moved = tangents[0] - jnp.where(top, tangents[0], 0.0).sum(axis=-1, keepdims=True)
    return value, moved - (jnp.exp(value) * moved).sum(axis=-1, keepdims=True)


def log_mix(weights: Array, logs: Array) -> Array:
    """log(sum(weights * exp(logs))) over the last axis.

    The weights stay on the linear scale, so the derivative in a weight of 0 is the true one.
    """
    shifted = logs + safe_log(weights)
    top = _finite_max(shifted, -1)
    cap = _EXPONENT_CAP * math.log(jnp.finfo(shifted.dtype).max)
    total = jnp.sum(weights * jnp.exp(jnp.where(logs - top > cap, cap, logs - top)), axis=-1)
    return safe_log(total) + top[..., 0]


@jax.custom_jvp
def sigmoid(x: Array) -> Array:
    """1 / (1 + exp(-x)), with a derivative that is accurate in both tails."""
    return 1 / (1 + jnp.exp(-x))


sigmoid.defjvps(lambda tangent, value, x: tangent * (value * sigmoid(-x)))


@jax.custom_jvp
def log_sigmoid(x: Array) -> Array:
    """log(sigmoid(x)). JAX's own has second derivative 0 beyond |x| = 37."""
    return jnp.minimum(x, 0.0) - jnp.log1p(jnp.exp(-jnp.abs(x)))


log_sigmoid.defjvps(lambda tangent, _, x: tangent * sigmoid(-x))


def to_line(x: Array, low: ArrayLike, high: ArrayLike) -> Array:
    """Map x from (low, high) onto the real line, by the identity, a log or a logit."""
    above, below = jnp.isfinite(low), jnp.isfinite(high)
    logs = jnp.log(jnp.where(above, x - low, 1.0)) - jnp.log(jnp.where(below, high - x, 1.0))
    return jnp.where(above | below, logs, x)
