"""Arithmetic on logs of probabilities, with finite gradients where a probability is 0.

`jnp.where` differentiates both branches, and 0 * inf is NaN. So each function here first
replaces the input of the branch that is not taken with a harmless one.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array


def safe_log(p: Any) -> Array:
    """log(p), with gradient 0 where p is 0."""
    zero = p == 0
    return jnp.where(zero, -jnp.inf, jnp.log(jnp.where(zero, 1.0, p)))


def safe_log1m(p: Any) -> Array:
    """log(1 - p), with gradient 0 where p is 1."""
    one = p == 1
    return jnp.where(one, -jnp.inf, jnp.log1p(-jnp.where(one, 0.0, p)))


def times_log(count: Any, log_p: Any) -> Array:
    """count * log_p, where 0 * log(0) is 0."""
    zero = jnp.isneginf(log_p)
    edge = jnp.where(count == 0, 0.0, jnp.where(count > 0, -jnp.inf, jnp.inf))
    return jnp.where(zero, edge, count * jnp.where(zero, 0.0, log_p))


def log1m_exp(x: Any) -> Array:
    """log(1 - exp(x)) for x <= 0."""
    near = x > -math.log(2)
    close = safe_log(-jnp.expm1(jnp.where(near, x, -1.0)))
    return jnp.where(near, close, jnp.log1p(-jnp.exp(jnp.where(near, -1.0, x))))


def log_diff_exp(a: Any, b: Any) -> Array:
    """log(exp(a) - exp(b)), or -inf where that is not positive."""
    empty = a <= b
    gap = jnp.where(empty, -1.0, b) - jnp.where(empty, 0.0, a)
    return jnp.where(empty, -jnp.inf, a + log1m_exp(gap))


def _finite_max(x: Array, axis: Any) -> Array:
    top = jax.lax.stop_gradient(jnp.max(x, axis=axis, keepdims=True))
    return jnp.where(jnp.isfinite(top), top, 0.0)


def log_sum_exp(x: Array, axis: Any = -1) -> Array:
    """log(sum(exp(x))), with gradient 0 where every entry is -inf."""
    top = _finite_max(x, axis)
    return safe_log(jnp.sum(jnp.exp(x - top), axis=axis)) + jnp.squeeze(top, axis)


def log_mix(weights: Array, logs: Array) -> Array:
    """log(sum(weights * exp(logs))) over the last axis.

    The weights stay on the linear scale, so the derivative in a weight of 0 is the true one.
    """
    shifted = logs + safe_log(weights)
    top = _finite_max(shifted, -1)
    # Only a component of negligible weight can reach the cap, which keeps 0 * exp(.) finite.
    cap = 0.9 * math.log(jnp.finfo(shifted.dtype).max)
    total = jnp.sum(weights * jnp.exp(jnp.where(logs - top > cap, cap, logs - top)), axis=-1)
    return safe_log(total) + top[..., 0]


@jax.custom_jvp
def sigmoid(x: Array) -> Array:
    """1 / (1 + exp(-x)), with a derivative that keeps its digits in both tails."""
    return 1 / (1 + jnp.exp(-x))


sigmoid.defjvps(lambda tangent, value, x: tangent * (value * sigmoid(-x)))


@jax.custom_jvp
def log_sigmoid(x: Array) -> Array:
    """log(sigmoid(x)). JAX's own has second derivative 0 beyond |x| = 37."""
    return jnp.minimum(x, 0.0) - jnp.log1p(jnp.exp(-jnp.abs(x)))


log_sigmoid.defjvps(lambda tangent, _, x: tangent * sigmoid(-x))
