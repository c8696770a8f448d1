"""Arithmetic on logs of probabilities, with finite gradients where a probability is 0.

`jnp.where` differentiates both branches, and 0 * inf is NaN. So each function here first
replaces the input of the branch that is not taken with a harmless one.
"""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient
from jax.typing import ArrayLike

from pmle.numerics.partials import reciprocal, with_partials

_Axes = int | tuple[int, ...] | None
_Pair = tuple[Array, Array]

# `log_mix` caps exponents at this fraction of the log of the largest float, so that a weight of 0
# times the exponential is still 0. Only a component of negligible weight can reach the cap.
_EXPONENT_CAP = 0.9


@with_partials(lambda p: reciprocal(p, unless=p == 0))
def safe_log(p: Array) -> Array:
    """log(p), with gradient 0 where p is 0."""
    return jnp.where(p == 0, -jnp.inf, jnp.log(jnp.where(p == 0, 1.0, p)))


@with_partials(lambda p: reciprocal(p - 1, unless=p == 1))
def safe_log1m(p: Array) -> Array:
    """log(1 - p), with gradient 0 where p is 1."""
    return jnp.where(p == 1, -jnp.inf, jnp.log1p(-jnp.where(p == 1, 0.0, p)))


@with_partials(
    lambda _, log_p: jnp.where(log_p == -jnp.inf, 0.0, log_p),
    lambda count, log_p: jnp.where(log_p == -jnp.inf, 0.0, count),
)
def times_log(count: Array, log_p: Array) -> Array:
    """count * log_p, where 0 * log(0) is 0."""
    zero = log_p == -jnp.inf
    edge = jnp.where(count == 0, 0.0, jnp.where(count > 0, -jnp.inf, jnp.inf))
    return jnp.where(zero, edge, count * jnp.where(zero, 0.0, log_p))


@with_partials(lambda cap, x: exp_below(cap, x), static=1)
def exp_below(cap: float, x: Array) -> Array:
    """exp(x) up to x = cap, and 0 beyond it, where the caller has another formula."""
    return jnp.exp(jnp.where(x > cap, -jnp.inf, x))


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
    top = jnp.max(stop_gradient(x), axis=axis, keepdims=True)
    return jnp.where(jnp.isfinite(top), top, 0.0)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def log_sum_exp(x: Array, axis: _Axes = -1) -> Array:
    """log(sum(exp(x))), with gradient 0 where every entry is -inf."""
    top = _finite_max(x, axis)
    return safe_log(jnp.sum(jnp.exp(x - top), axis=axis)) + jnp.squeeze(top, axis)


@log_sum_exp.defjvp
def _(axis: _Axes, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return log_sum_exp(primals[0], axis), jnp.sum(_softmax(primals[0], axis) * tangents[0], axis)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _softmax(x: Array, axis: _Axes) -> Array:
    weights = jnp.exp(x - _finite_max(x, axis))
    mass = jnp.sum(weights, axis=axis, keepdims=True)
    return weights / jnp.where(mass == 0, 1.0, mass)


@_softmax.defjvp
def _(axis: _Axes, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    shares, (tangent,) = _softmax(primals[0], axis), tangents
    return shares, shares * (tangent - jnp.sum(shares * tangent, axis, keepdims=True))


@jax.custom_jvp
def log_softmax(x: Array) -> Array:
    """x - log_sum_exp(x) over the last axis, accurate even where the result is nearly 0."""
    top = _at_largest(x)
    shifted = x - jnp.where(top, x, 0.0).sum(axis=-1, keepdims=True)
    return shifted - jnp.log1p(jnp.where(top, 0.0, jnp.exp(shifted)).sum(axis=-1, keepdims=True))


def _at_largest(x: Array) -> Array:
    """A mask of the first largest entry along the last axis."""
    return jnp.arange(x.shape[-1]) == jnp.argmax(x, axis=-1, keepdims=True)


@log_softmax.defjvp
def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    value = log_softmax(primals[0])
    top = _at_largest(primals[0])
    moved = tangents[0] - jnp.where(top, tangents[0], 0.0).sum(axis=-1, keepdims=True)
    return value, moved - (jnp.exp(value) * moved).sum(axis=-1, keepdims=True)


def log_mix(weights: Array, logs: Array) -> Array:
    """log(sum(weights * exp(logs))) over the last axis.

    The weights stay on the linear scale, so the derivative in a weight of 0 is the true one.
    """
    top = _finite_max(stop_gradient(logs) + safe_log(stop_gradient(weights)), -1)
    return safe_log(jnp.sum(weights * _capped_exp(logs - top), axis=-1)) + top[..., 0]


@jax.custom_jvp
def log_mix_two(weight: Array, first: Array, second: Array) -> Array:
    """`log_mix` for two components, with weights `weight` and 1 - `weight`, elementwise."""
    a, b, top = _scaled_pair(weight, first, second)
    return safe_log(weight * a + (1 - weight) * b) + top


def _scaled_pair(weight: Array, first: Array, second: Array) -> tuple[Array, Array, Array]:
    """exp(first) and exp(second) over the larger weighted one, and the log of that divisor."""
    top = jnp.maximum(first + safe_log(weight), second + safe_log(1 - weight))
    top = jnp.where(jnp.isfinite(top), top, 0.0)
    return _capped_exp(first - top), _capped_exp(second - top), top


@jax.custom_jvp
def _relative_pair(weight: Array, first: Array, second: Array) -> _Pair:
    """exp(first) and exp(second) over their mixture, or 0 where that is 0."""
    a, b, _ = _scaled_pair(weight, first, second)
    total = weight * a + (1 - weight) * b
    total = jnp.where(total == 0, jnp.inf, total)
    return a / total, b / total


@log_mix_two.defjvp
def _(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    (a, b), weight, (d_weight, d_first, d_second) = _relative_pair(*primals), primals[0], tangents
    change = (a - b) * d_weight + weight * a * d_first + (1 - weight) * b * d_second
    return log_mix_two(*primals), change


@_relative_pair.defjvp
def _(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[_Pair, _Pair]:
    (a, b), weight, (d_weight, d_first, d_second) = _relative_pair(*primals), primals[0], tangents
    both, gap = (b - a) * d_weight, d_first - d_second
    return (a, b), (a * (both + (1 - weight) * b * gap), b * (both - weight * a * gap))


def _exponent_cap(x: Array) -> float:
    return _EXPONENT_CAP * math.log(jnp.finfo(x.dtype).max)


@with_partials(lambda x: exp_below(_exponent_cap(x), x))
def _capped_exp(x: Array) -> Array:
    return jnp.exp(jnp.minimum(x, _exponent_cap(x)))


@jax.custom_jvp
def sigmoid(x: Array) -> Array:
    """1 / (1 + exp(-x)), with a derivative that is accurate in both tails."""
    return 1 / (1 + jnp.exp(-x))


sigmoid.defjvps(lambda tangent, value, x: tangent * (value * sigmoid(-x)))


@jax.custom_jvp
def log_sigmoid(x: Array) -> Array:
    """log(sigmoid(x)). JAX's own has second derivative 0 beyond |x| = 37."""
    return jnp.where(x < 0, x, 0.0) - jnp.log1p(jnp.exp(jnp.where(x < 0, x, -x)))


log_sigmoid.defjvps(lambda tangent, _, x: tangent * sigmoid(-x))


def to_line(x: Array, low: ArrayLike, high: ArrayLike) -> Array:
    """Map x from (low, high) onto the real line, by the identity, a log or a logit."""
    above, below = jnp.isfinite(low), jnp.isfinite(high)
    logs = jnp.log(jnp.where(above, x - low, 1.0)) - jnp.log(jnp.where(below, high - x, 1.0))
    return jnp.where(above | below, logs, x)
