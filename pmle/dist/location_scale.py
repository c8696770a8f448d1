"""Families on the whole line with a location and a scale."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import ndtri

from pmle.dist.base import Distribution, Shape, Value, stack
from pmle.dist.support import POSITIVE, REAL
from pmle.numerics.logspace import from_tail, log_sigmoid
from pmle.numerics.special import LOG_SQRT_2PI, log_beta, log_normal_tail, log_rising_excess
from pmle.numerics.tails import log_beta_tails

# Within this many scales of the centre (fewer if df < 1), Student's CDF is found by quadrature.
_CENTRAL_WIDTH = 0.1


class LocationScale(Distribution):
    """The arguments and helpers that these families share."""

    ranges = {"loc": REAL, "scale": POSITIVE}
    loc: Value
    scale: Value

    def __init__(self, loc: Value, scale: Value) -> None:
        super().__init__(loc=loc, scale=scale)

    def _standard(self, x: Array) -> Array:
        return (x - self.loc) / self.scale


class Symmetric(LocationScale):
    """A location-scale family that is symmetric about its mode."""

    def _log_beyond(self, t: Array) -> Array:
        """The log probability of lying more than t >= 0 scales above `loc`."""
        raise NotImplementedError

    def _log_tails(self, x: Value) -> tuple[Array, Array]:
        z = self._standard(x)
        return from_tail(z < 0, self._log_beyond(jnp.where(z < 0, -z, z)))

    def mean(self) -> Array:
        return self.loc

    def mode(self) -> Array:
        return self.loc


class Normal(Symmetric):
    """The normal (Gaussian) distribution.

    Args:
        loc: The mean.
        scale: The standard deviation, above 0.

    Example:
        >>> round(float(Normal(0.0, 1.0).quantile(0.975)), 3)
        1.96
    """

    def log_prob(self, x: Value) -> Array:
        return -0.5 * self._standard(x) ** 2 - (jnp.log(self.scale) + LOG_SQRT_2PI)

    def _log_beyond(self, t: Array) -> Array:
        return log_normal_tail(t)

    def quantile(self, q: Value) -> Array:
        return self.loc + self.scale * ndtri(q)

    def sample(self, key: Array, shape: Shape = ()) -> Array:
        return self.loc + self.scale * jax.random.normal(key, shape + self.batch_shape)

    def variance(self) -> Array:
        return self.scale**2

    def entropy(self) -> Array:
        return 0.5 + LOG_SQRT_2PI + jnp.log(self.scale)

    def natural_params(self) -> Array:
        """(loc / scale^2, -1 / (2 scale^2))."""
        return stack(self.loc / self.scale**2, -0.5 / self.scale**2)

    def sufficient_stats(self, x: Value) -> Array:
        """(x, x^2)."""
        return stack(x, x**2)

    def log_normalizer(self) -> Array:
        """loc^2 / (2 scale^2) + log scale."""
        return 0.5 * (self.loc / self.scale) ** 2 + jnp.log(self.scale)

    def log_base_measure(self, x: Value) -> Array:
        """-log sqrt(2 pi)."""
        return jnp.full_like(x, -LOG_SQRT_2PI)


class StudentT(Symmetric):
    """Student's t distribution, which tends smoothly to the normal as `df` grows.

    Args:
        df: The degrees of freedom, above 0.
        loc: The median.
        scale: The scale, above 0. For df > 2, the variance is scale^2 df / (df - 2).

    Example:
        >>> round(float(StudentT(4.0, 0.0, 1.0).variance()), 3)
        2.0
    """

    ranges = {"df": POSITIVE, "loc": REAL, "scale": POSITIVE}
    df: Value

    def __init__(self, df: Value, loc: Value, scale: Value) -> None:
        Distribution.__init__(self, df=df, loc=loc, scale=scale)

    def _log_density(self, z: Array) -> Array:
        constant = log_rising_excess(self.df / 2, 0.5) - LOG_SQRT_2PI
        return constant - (self.df + 1) / 2 * jnp.log1p(z * z / self.df)

    def log_prob(self, x: Value) -> Array:
        return self._log_density(self._standard(x)) - jnp.log(self.scale)

    def _log_beyond(self, t: Array) -> Array:
        # The incomplete beta function depends on t^2, so its derivatives in t fail at 0.
        central = t < _CENTRAL_WIDTH * jnp.sqrt(jnp.minimum(self.df, 1.0))
        near = jnp.where(central, t, 0.0)
        nodes, weights = (
            jnp.asarray(part[4:], t.dtype).reshape((-1,) + (1,) * near.ndim)
            for part in np.polynomial.legendre.leggauss(8)
        )
        average = jnp.sum(weights * jnp.exp(self._log_density(near * nodes)), axis=0)
        odds = 2 * jnp.log(jnp.where(central, 1.0, t)) - jnp.log(self.df)
        half = jnp.full((), 0.5, t.dtype)
        both, _ = log_beta_tails(self.df / 2, half, log_sigmoid(-odds), log_sigmoid(odds))
        return jnp.where(central, jnp.log(0.5 - near * average), both - math.log(2))

    def sample(self, key: Array, shape: Shape = ()) -> Array:
        return self.loc + self.scale * jax.random.t(key, self.df, shape + self.batch_shape)

    def mean(self) -> Array:
        return jnp.where(self.df > 1, self.loc, jnp.nan)

    def variance(self) -> Array:
        finite = self.scale**2 * self.df / jnp.where(self.df > 2, self.df - 2, 1.0)
        return jnp.where(self.df > 2, finite, jnp.where(self.df > 1, jnp.inf, jnp.nan))

    def entropy(self) -> Array:
        half = self.df / 2
        # This is digamma(half + 1/2) - digamma(half), from a form that does not cancel.
        gap = jax.jvp(lambda h: log_rising_excess(h, 0.5), (half,), (jnp.ones_like(half),))[1]
        spread = 0.5 * jnp.log(self.df) + log_beta(half, jnp.full_like(half, 0.5))
        return (half + 0.5) * (gap + 0.5 / half) + spread + jnp.log(self.scale)


class Cauchy(Symmetric):
    """The Cauchy distribution, which has no mean or variance.

    Args:
        loc: The median.
        scale: The half-width at half the maximum density, above 0.

    Example:
        >>> round(float(Cauchy(0.0, 2.0).quantile(0.75)), 3)
        2.0
    """

    def log_prob(self, x: Value) -> Array:
        return -jnp.log1p(self._standard(x) ** 2) - jnp.log(math.pi * self.scale)

    def _log_beyond(self, t: Array) -> Array:
        far = t > 1
        angle = jnp.arctan(jnp.where(far, 1 / jnp.where(far, t, 1.0), t)) / math.pi
        return jnp.log(jnp.where(far, angle, 0.5 - angle))

    def quantile(self, q: Value) -> Array:
        tail = jnp.where(q < 0.5, q, q - 1)
        outer = -1 / jnp.tan(math.pi * tail)
        z = jnp.where(jnp.abs(tail) < 0.25, outer, jnp.tan(math.pi * (q - 0.5)))
        return self.loc + self.scale * z

    def mean(self) -> Array:
        return jnp.full((), jnp.nan)

    def variance(self) -> Array:
        return jnp.full((), jnp.nan)

    def entropy(self) -> Array:
        return jnp.log(4 * math.pi * self.scale)


class Laplace(Symmetric):
    """The double exponential: density exp(-|x - loc| / scale) / (2 scale).

    Args:
        loc: The mean and median.
        scale: The mean absolute deviation, above 0.

    Example:
        >>> round(float(Laplace(0.0, 3.0).variance()), 3)
        18.0
    """

    def log_prob(self, x: Value) -> Array:
        return -jnp.abs(self._standard(x)) - jnp.log(2 * self.scale)

    def _log_beyond(self, t: Array) -> Array:
        return -t - math.log(2)

    def quantile(self, q: Value) -> Array:
        return self.loc + self.scale * jnp.where(q < 0.5, jnp.log(2 * q), -jnp.log(2 - 2 * q))

    def variance(self) -> Array:
        return 2 * self.scale**2

    def entropy(self) -> Array:
        return 1 + jnp.log(2 * self.scale)


class Logistic(Symmetric):
    """The logistic distribution: its CDF is sigmoid((x - loc) / scale).

    Args:
        loc: The mean and median.
        scale: The scale, above 0. The standard deviation is pi scale / sqrt(3).

    Example:
        >>> round(float(Logistic(0.0, 1.0).quantile(0.75)), 3)
        1.099
    """

    def log_prob(self, x: Value) -> Array:
        z = self._standard(x)
        return log_sigmoid(z) + log_sigmoid(-z) - jnp.log(self.scale)

    def _log_beyond(self, t: Array) -> Array:
        return log_sigmoid(-t)

    def quantile(self, q: Value) -> Array:
        return self.loc + self.scale * (jnp.log(q) - jnp.log1p(-q))

    def variance(self) -> Array:
        return (math.pi * self.scale) ** 2 / 3

    def entropy(self) -> Array:
        return 2 + jnp.log(self.scale)
