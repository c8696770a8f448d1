"""Continuous families on a half-line."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import digamma, ndtri

from pmle.dist.base import Distribution, Shape, Value, stack
from pmle.dist.extremes import log_cloglog, minus_exp
from pmle.dist.location_scale import LocationScale, Normal
from pmle.dist.support import NON_NEGATIVE, POSITIVE, Support
from pmle.numerics.partials import reciprocal, with_partials
from pmle.numerics.special import (
    LOG_SQRT_2PI,
    digamma_excess,
    log_gamma,
    log_gamma_kernel,
    log_quotient,
)
from pmle.numerics.tails import log_gamma_tails


class Exponential(Distribution):
    """Waiting times with density rate exp(-rate x).

    Args:
        rate: The reciprocal of the mean, above 0.

    Example:
        >>> round(float(Exponential(2.0).log_sf(3.0)), 3)
        -6.0
    """

    ranges = {"rate": POSITIVE}
    support = NON_NEGATIVE
    rate: Value

    def __init__(self, rate: Value) -> None:
        super().__init__(rate=rate)

    def log_prob(self, x: Value) -> Array:
        return jnp.log(self.rate) - self.rate * x

    def log_sf(self, x: Value) -> Array:
        return -self.rate * x

    def quantile(self, q: Value) -> Array:
        return -jnp.log1p(-q) / self.rate

    def mean(self) -> Array:
        return 1 / self.rate

    def variance(self) -> Array:
        return 1 / self.rate**2

    def mode(self) -> Array:
        return jnp.zeros(())

    def entropy(self) -> Array:
        return 1 - jnp.log(self.rate)

    def natural_params(self) -> Array:
        """(-rate,)."""
        return stack(-self.rate)

    def sufficient_stats(self, x: Value) -> Array:
        """(x,)."""
        return stack(x)

    def log_normalizer(self) -> Array:
        """-log rate."""
        return -jnp.log(self.rate)

    def log_base_measure(self, x: Value) -> Array:
        """0."""
        return jnp.zeros_like(x)


class _ShapeScale(Distribution):
    ranges = {"shape": POSITIVE, "scale": POSITIVE}
    support = POSITIVE
    shape: Value
    scale: Value

    def __init__(self, shape: Value, scale: Value) -> None:
        super().__init__(shape=shape, scale=scale)


def _at_zero(shape: Array) -> Array:
    """The limit at 0 of the log of x^(shape - 1)."""
    return jnp.where(shape == 1, 0.0, jnp.where(shape < 1, jnp.inf, -jnp.inf))


@with_partials(
    lambda x, _, __: x**-1, lambda _, shape, __: -(shape**-1), lambda _, __, scale: -(scale**-1)
)
def _log_over_mean(x: Array, shape: Array, scale: Array) -> Array:
    return log_quotient(x / scale, shape)


@with_partials(
    lambda x, shape, scale: (shape - 1) * reciprocal(x, unless=x == 0) - scale**-1,
    lambda x, shape, scale: (
        (x > 0) * (_log_over_mean(x + (x == 0), shape, scale) - digamma_excess(shape))
    ),
    lambda x, shape, scale: (x * scale**-1 - shape) * scale**-1,
)
def _log_gamma_density(x: Array, shape: Array, scale: Array) -> Array:
    safe = jnp.where(x > 0, x, 1.0)
    value = log_gamma_kernel(shape, safe / scale) - jnp.log(safe)
    return jnp.where(x > 0, value, _at_zero(shape) - jnp.log(scale))


class Gamma(_ShapeScale):
    """Positive numbers with density x^(shape - 1) exp(-x / scale) / (Gamma(shape) scale^shape).

    Args:
        shape: The shape, above 0.
        scale: The scale, above 0, which is 1 / rate. The mean is shape * scale.

    Example:
        >>> round(float(Gamma(shape=3.0, scale=2.0).mean()), 3)
        6.0
    """

    def log_prob(self, x: Value) -> Array:
        return _log_gamma_density(x, self.shape, self.scale)

    def _log_tails(self, x: Value) -> tuple[Array, Array]:
        return log_gamma_tails(self.shape, x / self.scale)

    def sample(self, key: Array, shape: Shape = ()) -> Array:
        draws = self.scale * jax.random.gamma(key, self.shape, shape + self.batch_shape)
        return jnp.maximum(draws, jnp.finfo(draws.dtype).tiny)

    def mean(self) -> Array:
        return self.shape * self.scale

    def variance(self) -> Array:
        return self.shape * self.scale**2

    def mode(self) -> Array:
        return jnp.maximum(self.shape - 1, 0) * self.scale

    def entropy(self) -> Array:
        a = self.shape
        return a + jnp.log(self.scale) + log_gamma(a) + (1 - a) * digamma(a)

    def natural_params(self) -> Array:
        """(shape - 1, -1 / scale)."""
        return stack(self.shape - 1, -1 / self.scale)

    def sufficient_stats(self, x: Value) -> Array:
        """(log x, x)."""
        return stack(jnp.log(x), x)

    def log_normalizer(self) -> Array:
        """log Gamma(shape) + shape log scale."""
        return log_gamma(self.shape) + self.shape * jnp.log(self.scale)

    def log_base_measure(self, x: Value) -> Array:
        """0."""
        return jnp.zeros_like(x)


class InverseGamma(_ShapeScale):
    """The distribution of `scale` divided by a Gamma(shape, 1) variable.

    Args:
        shape: The shape, above 0.
        scale: The scale, above 0. For shape > 1, the mean is scale / (shape - 1).

    Example:
        >>> round(float(InverseGamma(shape=3.0, scale=4.0).mean()), 3)
        2.0
    """

    def log_prob(self, x: Value) -> Array:
        safe = jnp.where(x > 0, x, 1.0)
        value = log_gamma_kernel(self.shape, self.scale / safe) - jnp.log(safe)
        return jnp.where(x > 0, value, -jnp.inf)

    def _log_tails(self, x: Value) -> tuple[Array, Array]:
        return log_gamma_tails(self.shape, self.scale / x)[::-1]

    def sample(self, key: Array, shape: Shape = ()) -> Array:
        return self.scale / jax.random.gamma(key, self.shape, shape + self.batch_shape)

    def mean(self) -> Array:
        return jnp.where(self.shape > 1, self.scale / (self.shape - 1), jnp.inf)

    def variance(self) -> Array:
        return jnp.where(self.shape > 2, self.mean() ** 2 / (self.shape - 2), jnp.inf)

    def mode(self) -> Array:
        return self.scale / (self.shape + 1)

    def entropy(self) -> Array:
        a = self.shape
        return a + jnp.log(self.scale) + log_gamma(a) - (1 + a) * digamma(a)

    def natural_params(self) -> Array:
        """(-shape - 1, -scale)."""
        return stack(-self.shape - 1, -self.scale)

    def sufficient_stats(self, x: Value) -> Array:
        """(log x, 1 / x)."""
        return stack(jnp.log(x), 1 / x)

    def log_normalizer(self) -> Array:
        """log Gamma(shape) - shape log scale."""
        return log_gamma(self.shape) - self.shape * jnp.log(self.scale)

    def log_base_measure(self, x: Value) -> Array:
        """0."""
        return jnp.zeros_like(x)


class Weibull(_ShapeScale):
    """Lifetimes with P(X > x) = exp(-(x / scale)^shape).

    Args:
        shape: The shape, above 0. The hazard rises with x if it exceeds 1, and falls if it is less.
        scale: The scale, above 0, in the units of x.

    Example:
        >>> round(float(Weibull(shape=2.0, scale=10.0).log_sf(20.0)), 3)
        -4.0
    """

    def _log_hazard(self, x: Array) -> Array:
        return self.shape * (jnp.log(x) - jnp.log(self.scale))

    def log_prob(self, x: Value) -> Array:
        log_scale = jnp.log(self.scale)
        z = jnp.log(x + (x == 0)) - log_scale
        value = jnp.log(self.shape) + (self.shape - 1) * z + minus_exp(self.shape * z)
        return jnp.where(x > 0, value, _at_zero(self.shape)) - log_scale

    def log_cdf(self, x: Value) -> Array:
        return log_cloglog(self._log_hazard(x))

    def log_sf(self, x: Value) -> Array:
        return minus_exp(self._log_hazard(x))

    def quantile(self, q: Value) -> Array:
        return self.scale * (-jnp.log1p(-q)) ** (1 / self.shape)

    def mean(self) -> Array:
        return self.scale * jnp.exp(log_gamma(1 + 1 / self.shape))

    def variance(self) -> Array:
        gap = log_gamma(1 + 2 / self.shape) - 2 * log_gamma(1 + 1 / self.shape)
        return self.mean() ** 2 * jnp.expm1(gap)

    def mode(self) -> Array:
        return self.scale * jnp.maximum(1 - 1 / self.shape, 0) ** (1 / self.shape)

    def entropy(self) -> Array:
        return np.euler_gamma * (1 - 1 / self.shape) + jnp.log(self.scale / self.shape) + 1


class LogNormal(LocationScale):
    """The distribution of exp(Y), where Y is Normal(loc, scale).

    Args:
        loc: The mean of the log.
        scale: The standard deviation of the log, above 0.

    Example:
        >>> round(float(LogNormal(1.0, 0.5).quantile(0.5)), 3)
        2.718
    """

    support = POSITIVE

    def log_prob(self, x: Value) -> Array:
        y = jnp.log(jnp.where(x > 0, x, 1.0))
        value = -0.5 * self._standard(y) ** 2 - y - (jnp.log(self.scale) + LOG_SQRT_2PI)
        return jnp.where(x > 0, value, -jnp.inf)

    def _log_tails(self, x: Value) -> tuple[Array, Array]:
        return Normal(self.loc, self.scale)._log_tails(jnp.log(x))

    def quantile(self, q: Value) -> Array:
        return jnp.exp(self.loc + self.scale * ndtri(q))

    def mean(self) -> Array:
        return jnp.exp(self.loc + self.scale**2 / 2)

    def variance(self) -> Array:
        return self.mean() ** 2 * jnp.expm1(self.scale**2)

    def mode(self) -> Array:
        return jnp.exp(self.loc - self.scale**2)

    def entropy(self) -> Array:
        return self.loc + 0.5 + LOG_SQRT_2PI + jnp.log(self.scale)

    def natural_params(self) -> Array:
        """(loc / scale^2, -1 / (2 scale^2))."""
        return stack(self.loc / self.scale**2, -0.5 / self.scale**2)

    def sufficient_stats(self, x: Value) -> Array:
        """(log x, (log x)^2)."""
        return stack(jnp.log(x), jnp.log(x) ** 2)

    def log_normalizer(self) -> Array:
        """loc^2 / (2 scale^2) + log scale."""
        return 0.5 * (self.loc / self.scale) ** 2 + jnp.log(self.scale)

    def log_base_measure(self, x: Value) -> Array:
        """-log(x sqrt(2 pi))."""
        return -jnp.log(x) - LOG_SQRT_2PI


class Pareto(Distribution):
    """A power law: P(X > x) = (minimum / x)^shape for x >= minimum.

    It is an exponential family for a known `minimum`.

    Args:
        shape: The tail exponent, above 0. Only moments of lower order exist.
        minimum: The smallest possible value, above 0.

    Example:
        >>> round(float(Pareto(shape=3.0, minimum=2.0).mean()), 3)
        3.0
    """

    ranges = {"shape": POSITIVE, "minimum": POSITIVE}
    shape: Value
    minimum: Value

    def __init__(self, shape: Value, minimum: Value) -> None:
        super().__init__(shape=shape, minimum=minimum)

    @property
    def support(self) -> Support:
        return Support(self.minimum)

    def _log_ratio(self, x: Array) -> Array:
        return jnp.log1p((x - self.minimum) / self.minimum)

    def log_prob(self, x: Value) -> Array:
        return jnp.log(self.shape / x) - self.shape * self._log_ratio(x)

    def log_sf(self, x: Value) -> Array:
        return -self.shape * self._log_ratio(x)

    def quantile(self, q: Value) -> Array:
        return self.minimum * jnp.exp(-jnp.log1p(-q) / self.shape)

    def mean(self) -> Array:
        return jnp.where(self.shape > 1, self.shape * self.minimum / (self.shape - 1), jnp.inf)

    def variance(self) -> Array:
        finite = self.mean() ** 2 / (self.shape * (self.shape - 2))
        return jnp.where(self.shape > 2, finite, jnp.inf)

    def mode(self) -> Array:
        return self.minimum

    def entropy(self) -> Array:
        return jnp.log(self.minimum / self.shape) + 1 / self.shape + 1

    def natural_params(self) -> Array:
        """(-shape - 1,)."""
        return stack(-self.shape - 1)

    def sufficient_stats(self, x: Value) -> Array:
        """(log x,)."""
        return stack(jnp.log(x))

    def log_normalizer(self) -> Array:
        """-log shape - shape log minimum."""
        return -jnp.log(self.shape) - self.shape * jnp.log(self.minimum)

    def log_base_measure(self, x: Value) -> Array:
        """0 from the minimum on."""
        return jnp.where(x >= self.minimum, 0.0, -jnp.inf)
