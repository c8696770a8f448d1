"""The log probabilities of Poisson and negative binomial counts, with closed-form derivatives.

The values are in Loader's saddle-point form, relative to a mean that equals the count, so that huge
counts do not cancel. A count that is impossible, since its mean is 0, has derivatives 0.
"""

import jax.numpy as jnp
from jax import Array

from pmle.numerics.logspace import safe_log
from pmle.numerics.partials import reciprocal, with_partials
from pmle.numerics.special import (
    LOG_SQRT_2PI,
    deviance,
    digamma,
    digamma_excess,
    log_ratio,
    relative_excess,
    stirling_error,
    whole_stirling_error,
)


def _poisson_in_count(count: Array, log_rate: Array) -> Array:
    return jnp.where(log_rate == -jnp.inf, 0.0, log_rate - digamma(count + 1))


def _poisson_at_mean(k: Array) -> Array:
    """The log probability of a count from 1, when that is also the rate."""
    return -(0.5 * jnp.log(k) + LOG_SQRT_2PI + whole_stirling_error(k))


@with_partials(lambda count, rate: _poisson_in_count(count, safe_log(rate)), relative_excess)
def log_poisson(count: Array, rate: Array) -> Array:
    """log(rate^count exp(-rate) / count!)."""
    k = jnp.where(count == 0, 1.0, count)
    value = _poisson_at_mean(k) - deviance(k, jnp.where(rate == 0, 1.0, rate))
    return jnp.where(count == 0, -rate, jnp.where(rate == 0, -jnp.inf, value))


@with_partials(lambda count, _: jnp.ones_like(count), lambda _, log_rate: -jnp.exp(log_rate))
def _residual(count: Array, log_rate: Array) -> Array:
    k = jnp.where(count == 0, 1.0, count)
    return jnp.where(count == 0, -jnp.exp(log_rate), -k * jnp.expm1(log_rate - jnp.log(k)))


@with_partials(_poisson_in_count, _residual)
def log_poisson_of_log(count: Array, log_rate: Array) -> Array:
    """`log_poisson`, given the log of the rate."""
    k = jnp.where(count == 0, 1.0, count)
    gap = log_rate - jnp.log(k)
    return jnp.where(
        count == 0, -jnp.exp(log_rate), k * (gap - jnp.expm1(gap)) + _poisson_at_mean(k)
    )


def _gap(count: Array, rate: Array, size: Array) -> Array:
    """(size + count) / (size + rate) - 1."""
    return (count - rate) * (size + rate) ** -1


@with_partials(
    lambda count, rate, size: -_gap(count, rate, size) * (size + count) ** -1,
    lambda count, rate, size: (count - rate) * (size + rate) ** -2,
    lambda count, rate, size: _gap(count, rate, size) ** 2 * (size + count) ** -1,
)
def _log1p_remainder(count: Array, rate: Array, size: Array) -> Array:
    """log(1 + u) - u, where u is the `_gap`."""
    return log_ratio(size + count, size + rate, count - rate) - _gap(count, rate, size)


def _in_count(count: Array, rate: Array, size: Array) -> Array:
    slope = (
        digamma(size + count)
        - digamma(count + 1)
        - jnp.log1p(size * reciprocal(rate, unless=rate == 0))
    )
    return jnp.where(rate == 0, 0.0, slope)


def _in_rate(count: Array, rate: Array, size: Array) -> Array:
    return relative_excess(count, rate) * (1 + rate * size**-1) ** -1


def _in_size(count: Array, rate: Array, size: Array) -> Array:
    rising = jnp.where(count == 0, 0.0, digamma_excess(size + count) - digamma_excess(size))
    return jnp.where(rate == 0, 0.0, _log1p_remainder(count, rate, size) + rising)


@with_partials(_in_count, _in_rate, _in_size)
def log_negative_binomial(count: Array, rate: Array, size: Array) -> Array:
    """The log probability of a count whose mean is `rate` and variance rate + rate^2 / size."""
    # Stirling's formula for all three gamma functions leaves two logs of ratios near 1.
    total = size + count
    first = size * log_ratio(total, size + rate, count - rate)
    k, mean = jnp.where(count == 0, 1.0, count), jnp.where(rate == 0, 1.0, rate)
    kernel = k * log_ratio(mean * total, k * (size + mean), size * (mean - k))
    errors = stirling_error(total) - stirling_error(size) - whole_stirling_error(k)
    rest = errors - 0.5 * jnp.log(k * (total / size)) - LOG_SQRT_2PI
    return jnp.where(count == 0, first, jnp.where(rate == 0, -jnp.inf, first + kernel + rest))
