"""Special functions whose values and first two derivatives are accurate at ties and in tails.

The gamma and beta functions are built on Stirling's series and its error term, as in Loader's
saddle-point form of the binomial and Poisson probabilities.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import erfc

from pmle.numerics.partials import reciprocal, with_partials

LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)

# These are the coefficients B(2k) / (2k (2k - 1)) of Stirling's series. They give an error of 1e-16
# for arguments from `_SHIFT` on, and smaller arguments are shifted up by the recurrence.
_STIRLING = (
    1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156, -3617 / 122400,
)  # fmt: skip
_SHIFT = 8

# For |x| below this, f(x) / x uses its Taylor series, since the quotient's derivatives cancel.
_SERIES_RADIUS = 0.02
# Beyond this many standard deviations, the normal tail's asymptotic series is exact to rounding and
# replaces `erfc`, which would eventually underflow.
_ASYMPTOTIC_FROM_FLOAT64, _ASYMPTOTIC_FROM_FLOAT32 = 11.0, 7.0


def _polynomial(coefficients: Sequence[float], x: Array) -> Array:
    """Evaluate a polynomial by Horner's rule. The constant coefficient comes first."""
    total: Any = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total


@with_partials(lambda order, x: stirling_derivative(order + 1, x), static=1)
def stirling_derivative(order: int, x: Array) -> Array:
    """The derivative of `stirling_error` of this order, which may be 0."""
    small = x < _SHIFT
    up = jnp.where(small, x + _SHIFT, x)
    series = [v * math.perm(2 * k + order, order) for k, v in enumerate(_STIRLING)]
    beyond = _polynomial(series, up**-2) / up ** (order + 1)
    correction = _shift_correction(order, jnp.where(small, x, 1.0))
    return (-1) ** order * (beyond + jnp.where(small, correction, 0.0))


def _shift_correction(order: int, x: Array) -> Array:
    """(-1)^order times that derivative of stirling_error(x) - stirling_error(x + 8)."""
    # The factors of Gamma(up) / Gamma(x) are paired from the two ends, which halves the divisions.
    up, ends = x + _SHIFT, x * (x + 7)
    a, b, c, d = pairs = ends, ends + 6, ends + 10, ends + 12
    if order == 0:
        return (x - 0.5) * jnp.log(up / x) - jnp.log(a * b * c * d / up**_SHIFT) - _SHIFT
    if order == 1:
        harmonic = (2 * x + 7) * ((a + b) / (a * b) + (c + d) / (c * d))
        return harmonic - _SHIFT / (2 * x * up) - jnp.log(up / x)
    powers = sum(
        ((x + j) ** order + (x + (7 - j)) ** order) / pair**order for j, pair in enumerate(pairs)
    )
    ends_of_sum = (0.5 + up / (order - 1)) / up**order - (0.5 + x / (order - 1)) / x**order
    return math.factorial(order - 1) * (powers + ends_of_sum)


def stirling_error(x: Array) -> Array:
    """log Gamma(x) - ((x - 1/2) log x - x + log sqrt(2 pi))."""
    return stirling_derivative(0, x)


def digamma_excess(x: Array) -> Array:
    """digamma(x) - log(x), which rises smoothly to 0 as x grows."""
    return stirling_derivative(1, x) - 0.5 * x**-1


def digamma(x: Array) -> Array:
    """The derivative of `log_gamma`."""
    return jnp.log(x) + digamma_excess(x)


@with_partials(digamma)
def log_gamma(x: Array) -> Array:
    """log Gamma(x) for x > 0. Its derivatives compile and run faster than JAX's polygamma."""
    return (x - 0.5) * jnp.log(x) - x + LOG_SQRT_2PI + stirling_error(x)


@with_partials(lambda k: stirling_derivative(1, k))
def whole_stirling_error(k: Array) -> Array:
    """`stirling_error` for whole numbers from 1, which needs no logarithm."""
    r = 1 / k
    value = r * _polynomial(_STIRLING, r * r)
    for n in range(1, _SHIFT):
        value = jnp.where(
            k == n, math.lgamma(n) - (n - 0.5) * math.log(n) + n - LOG_SQRT_2PI, value
        )
    return value


def log_factorial(k: Array) -> Array:
    """log(k!) for whole numbers, exactly 0 at 0 and 1."""
    n = jnp.maximum(k, 1)
    return jnp.where(
        k <= 1, 0.0, (n + 0.5) * jnp.log(n) - n + LOG_SQRT_2PI + whole_stirling_error(n)
    )


def log_rising_excess(r: Array, k: Array | float) -> Array:
    """log(Gamma(r + k) / (Gamma(r) r^k)), which falls smoothly to 0 as r grows."""
    return (r + k - 0.5) * jnp.log1p(k / r) - k + (stirling_error(r + k) - stirling_error(r))


def log_beta(a: Array, b: Array) -> Array:
    """log B(a, b), without cancellation when one argument is huge."""
    # `where`, not min and max: those share the derivative between tied arguments.
    small, large = jnp.where(a < b, a, b), jnp.where(a < b, b, a)
    return log_gamma(small) - small * jnp.log(large) - log_rising_excess(large, small)


def log_choose(n: Array, k: Array) -> Array:
    """log of the binomial coefficient of whole numbers, exactly 0 at both ends."""
    end = (k == 0) | (k == n)
    a, b = jnp.where(end, 1.0, k), jnp.where(end, 1.0, n - k)
    main = (a + 0.5) * jnp.log1p(b / a) + b * jnp.log1p(a / b) - 0.5 * jnp.log(b) - LOG_SQRT_2PI
    errors = whole_stirling_error(a + b) - whole_stirling_error(a) - whole_stirling_error(b)
    return jnp.where(end, 0.0, main + errors)


@jax.custom_jvp
def log_ratio(top: Array, bottom: Array, difference: Array) -> Array:
    """log(top / bottom), accurate near 1 if `difference` is an accurate top - bottom."""
    sign = jnp.where(difference > 0, 1.0, -1.0)
    return sign * jnp.log1p(sign * difference / jnp.where(difference > 0, bottom, top))


@log_ratio.defjvp
def _(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    (top, bottom, difference), (d_top, d_bottom, d_difference) = primals, tangents
    rises = difference > 0
    growth = jnp.where(rises, d_bottom, d_top) / jnp.where(rises, bottom, top)
    return log_ratio(*primals), (d_difference - difference * growth) / jnp.where(rises, top, bottom)


@with_partials(lambda top, _: top**-1, lambda _, bottom: -(bottom**-1))
def log_quotient(top: Array, bottom: Array) -> Array:
    """log(top / bottom) for positive numbers, accurate near 1."""
    return log_ratio(top, bottom, top - bottom)


@with_partials(
    lambda _, mean: reciprocal(mean, unless=mean == 0),
    lambda k, mean: -k * reciprocal(mean, unless=(k == 0) | (mean == 0)) ** 2,
)
def relative_excess(k: Array, mean: Array) -> Array:
    """k / mean - 1, accurate near 0. Where the mean is 0 it is -1 for k = 0, and otherwise 0."""
    return jnp.where(k == 0, -1.0, (k - mean) / jnp.where((k == 0) | (mean == 0), jnp.inf, mean))


def deviance(k: Array, mean: Array) -> Array:
    """k log(k / mean) + mean - k, which does not cancel when both are huge."""
    return k * log_quotient(k, mean) + (mean - k)


@with_partials(lambda a, x: -log_quotient(a, x) - digamma_excess(a), relative_excess)
def log_gamma_kernel(a: Array, x: Array) -> Array:
    """log(x^a exp(-x) / Gamma(a)) for positive a and x."""
    return (0.5 * jnp.log(a) - LOG_SQRT_2PI - stirling_error(a)) - deviance(a, x)


def _with_series(exact: Callable[[Array], Array], series: Sequence[float], x: Array) -> Array:
    near = jnp.abs(x) < _SERIES_RADIUS
    close = _polynomial(series, jnp.where(near, x, 0.0))
    return jnp.where(near, close, exact(jnp.where(near, 1.0, x)))


def log1p_ratio(x: Array) -> Array:
    """log(1 + x) / x, smooth through 0."""
    return _with_series(lambda v: jnp.log1p(v) / v, [(-1) ** k / (k + 1) for k in range(11)], x)


def expm1_ratio(x: Array) -> Array:
    """(exp(x) - 1) / x, smooth through 0."""
    series = [1 / math.factorial(k + 1) for k in range(9)]
    return _with_series(lambda v: jnp.expm1(v) / v, series, x)


def _normal_tail(t: Array) -> tuple[Array, Array]:
    """log P(Z > t) for t >= 0, and by how much the hazard there exceeds t."""
    far = t > (_ASYMPTOTIC_FROM_FLOAT64 if t.dtype == jnp.float64 else _ASYMPTOTIC_FROM_FLOAT32)
    large, small = jnp.where(far, t, 20.0), jnp.where(far, 0.0, t)
    # The asymptotic series has the form t P(Z > t) / density = 1 - deficit / t^2.
    deficit = _polynomial(
        [
            (-1.0) ** k * math.prod(range(1, 2 * k + 2, 2))
            for k in range(20 if t.dtype == jnp.float64 else 8)
        ],
        large**-2,
    )
    share = 1 - deficit / large**2
    tail = 0.5 * erfc(small / math.sqrt(2))
    log_density = -0.5 * t * t - LOG_SQRT_2PI
    log_tail = jnp.log(jnp.where(far, share / large, tail)) + jnp.where(far, log_density, 0.0)
    return log_tail, jnp.where(far, deficit / (large * share), jnp.exp(log_density) / tail - t)


@jax.custom_jvp
def log_normal_tail(t: Array) -> Array:
    """log P(Z > t) for a standard normal Z and t >= 0, with accurate derivatives for any t."""
    return _normal_tail(t)[0]


@jax.custom_jvp
def _normal_hazard(t: Array) -> Array:
    return t + _normal_tail(t)[1]


log_normal_tail.defjvps(lambda tangent, _, t: -tangent * _normal_hazard(t))
_normal_hazard.defjvps(lambda tangent, hazard, t: tangent * (hazard * _normal_tail(t)[1]))
