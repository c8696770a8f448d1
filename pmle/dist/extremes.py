"""Extreme-value families. A positive `shape` gives a heavy tail, and formulas are smooth at 0."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import zeta

from pmle.dist.base import Distribution, Value
from pmle.dist.location_scale import LocationScale
from pmle.dist.support import POSITIVE, REAL, Support
from pmle.numerics.logspace import exp_below, log1m_exp
from pmle.numerics.partials import with_partials
from pmle.numerics.special import expm1_ratio, log1p_ratio, log_gamma

# Below the first log hazard, two terms of a series are exact to rounding. Above the second,
# exp(-hazard) is exactly 0 in float64.
_TINY_LOG_HAZARD, _HUGE_LOG_HAZARD = -20, 7.0
# For |x| below this, `_log_gamma_remainder` uses its Taylor series, since the quotient cancels.
_SERIES_RADIUS = 0.1


def log_cloglog(log_hazard: Array) -> Array:
    """log(1 - exp(-exp(log_hazard))), also where the hazard itself under- or overflows."""
    tiny = log_hazard < _TINY_LOG_HAZARD
    hazard = jnp.exp(jnp.where(log_hazard > _HUGE_LOG_HAZARD, _HUGE_LOG_HAZARD, log_hazard))
    return jnp.where(tiny, log_hazard - hazard / 2, log1m_exp(-jnp.where(tiny, 1.0, hazard)))


def _largest_exponent(x: Array) -> float:
    return math.log(jnp.finfo(x.dtype).max) - 1


@with_partials(lambda x: -exp_below(_largest_exponent(x), x))
def minus_exp(x: Array) -> Array:
    """-exp(x), with gradient 0 instead of NaN once it has overflowed."""
    return jnp.where(x > _largest_exponent(x), -jnp.inf, -exp_below(_largest_exponent(x), x))


class Gumbel(LocationScale):
    """The distribution of maxima with CDF exp(-exp(-(x - loc) / scale)).

    Args:
        loc: The mode.
        scale: The scale, above 0.

    Example:
        >>> round(float(Gumbel(0.0, 1.0).mean()), 3)
        0.577
    """

    def log_prob(self, x: Value) -> Array:
        z = self._standard(x)
        return minus_exp(-z) - z - jnp.log(self.scale)

    def log_cdf(self, x: Value) -> Array:
        return minus_exp(-self._standard(x))

    def log_sf(self, x: Value) -> Array:
        return log_cloglog(-self._standard(x))

    def quantile(self, q: Value) -> Array:
        return self.loc - self.scale * jnp.log(-jnp.log(q))

    def mean(self) -> Array:
        return self.loc + np.euler_gamma * self.scale

    def variance(self) -> Array:
        return (math.pi * self.scale) ** 2 / 6

    def mode(self) -> Array:
        return self.loc

    def entropy(self) -> Array:
        return jnp.log(self.scale) + np.euler_gamma + 1


class _Shaped(LocationScale):
    ranges = {"loc": REAL, "scale": POSITIVE, "shape": REAL}
    shape: Value

    def __init__(self, loc: Value, scale: Value, shape: Value) -> None:
        Distribution.__init__(self, loc=loc, scale=scale, shape=shape)

    def _end(self, sign: int) -> Array:
        """The finite end that a shape of this sign gives, or else infinity."""
        family = self._as_arrays()
        bounded = sign * family.shape > 0
        end = family.loc - family.scale / jnp.where(bounded, family.shape, 1.0)
        return jnp.where(bounded, end, -sign * jnp.inf)

    def _reduced(self, x: Array) -> tuple[Array, Array]:
        """log(1 + shape z) / shape, and whether x is strictly inside the end that shape sets."""
        z = self._standard(x)
        inside = self.shape * z > -1
        z = jnp.where(inside, z, 0.0)
        return z * log1p_ratio(self.shape * z), inside

    def _expanded(self, reduced: Array) -> Array:
        """The inverse of `_reduced`."""
        return self.loc + self.scale * reduced * expm1_ratio(self.shape * reduced)


class GEV(_Shaped):
    """The generalised extreme value distribution: CDF exp(-(1 + shape z)^(-1 / shape)).

    Args:
        loc: The location, in z = (x - loc) / scale.
        scale: The scale, above 0.
        shape: The tail index, with the opposite sign to SciPy's `c`. A positive one gives a heavy
            upper tail, a negative one an upper bound, and 0 the Gumbel distribution.

    Example:
        >>> round(float(GEV(0.0, 1.0, 0.1).quantile(0.99)), 2)  # the 100-period return level
        5.84
    """

    @property
    def support(self) -> Support:
        return Support(self._end(1), self._end(-1), open=True)

    def log_prob(self, x: Value) -> Array:
        y, inside = self._reduced(x)
        value = minus_exp(-y) - (1 + self.shape) * y - jnp.log(self.scale)
        return jnp.where(inside, value, -jnp.inf)

    def log_cdf(self, x: Value) -> Array:
        y, inside = self._reduced(x)
        return jnp.where(inside, minus_exp(-y), jnp.where(self.shape > 0, -jnp.inf, 0.0))

    def log_sf(self, x: Value) -> Array:
        y, inside = self._reduced(x)
        return jnp.where(inside, log_cloglog(-y), jnp.where(self.shape > 0, 0.0, -jnp.inf))

    def quantile(self, q: Value) -> Array:
        return self._expanded(-jnp.log(-jnp.log(q)))

    def mean(self) -> Array:
        shape = jnp.where(self.shape < 1, self.shape, 0.0)
        slope = np.euler_gamma + shape * _log_gamma_remainder(shape)
        return jnp.where(self.shape < 1, self._expanded(slope), jnp.inf)

    def variance(self) -> Array:
        shape = jnp.where(self.shape < 0.5, self.shape, 0.0)
        once = _log_gamma_remainder(shape)
        gap = 4 * _log_gamma_remainder(2 * shape) - 2 * once
        level = jnp.exp(2 * shape * (np.euler_gamma + shape * once))
        finite = self.scale**2 * level * gap * expm1_ratio(shape**2 * gap)
        return jnp.where(self.shape < 0.5, finite, jnp.inf)

    def mode(self) -> Array:
        inner = self._expanded(-jnp.log1p(jnp.where(self.shape > -1, self.shape, 0.0)))
        return jnp.where(self.shape > -1, inner, self._end(-1))

    def entropy(self) -> Array:
        return jnp.log(self.scale) + np.euler_gamma * (1 + self.shape) + 1


def _log_gamma_remainder(x: Array) -> Array:
    """(log Gamma(1 - x) - euler_gamma x) / x^2, smooth through 0."""
    near = jnp.abs(x) < _SERIES_RADIUS
    powers = np.arange(18, 1, -1)
    series = jnp.polyval(jnp.asarray(zeta(powers) / powers, x.dtype), jnp.where(near, x, 0.0))
    far = jnp.where(near, 0.5, x)
    return jnp.where(near, series, (log_gamma(1 - far) - np.euler_gamma * far) / far**2)


class GeneralizedPareto(_Shaped):
    """Excesses over the threshold `loc`: P(X > x) = (1 + shape z)^(-1 / shape).

    Args:
        loc: The threshold, in z = (x - loc) / scale.
        scale: The scale, above 0.
        shape: The tail index. A positive one gives a heavy tail, a negative one an upper bound, and
            0 the exponential distribution.

    Example:
        >>> round(float(GeneralizedPareto(10.0, 1.0, 0.5).mean()), 3)
        12.0
    """

    @property
    def support(self) -> Support:
        return Support(self.loc, self._end(-1))

    def log_prob(self, x: Value) -> Array:
        y, inside = self._reduced(x)
        return jnp.where(inside, -(1 + self.shape) * y - jnp.log(self.scale), -jnp.inf)

    def log_sf(self, x: Value) -> Array:
        y, inside = self._reduced(x)
        return jnp.where(inside, -y, -jnp.inf)

    def quantile(self, q: Value) -> Array:
        return self._expanded(-jnp.log1p(-q))

    def mean(self) -> Array:
        return jnp.where(self.shape < 1, self.loc + self.scale / (1 - self.shape), jnp.inf)

    def variance(self) -> Array:
        finite = (self.scale / (1 - self.shape)) ** 2 / (1 - 2 * self.shape)
        return jnp.where(self.shape < 0.5, finite, jnp.inf)

    def mode(self) -> Array:
        return jnp.where(self.shape >= -1, self.loc, self._end(-1))

    def entropy(self) -> Array:
        return jnp.log(self.scale) + self.shape + 1
