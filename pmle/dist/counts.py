"""Counts with no upper limit."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pmle.dist.base import Distribution, Shape, Value, derived, exactly_one, stack
from pmle.dist.support import COUNTS, NON_NEGATIVE, POSITIVE, Extended, Support
from pmle.numerics.logspace import safe_log, safe_log1m, times_log
from pmle.numerics.masses import log_negative_binomial, log_poisson, log_poisson_of_log
from pmle.numerics.special import log_factorial, log_ratio, log_rising_excess
from pmle.numerics.tails import log_beta_tails, log_gamma_tails

# JAX's Poisson sampler works in float32, which fails at large rates. Above this rate, a normal with
# a Cornish-Fisher correction for skewness has a CDF within 1e-5 of the true one.
_NORMAL_APPROXIMATION_RATE = 1e4


def _poisson_draws(key: Array, rate: Array) -> Array:
    first, second = jax.random.split(key)
    large = rate > _NORMAL_APPROXIMATION_RATE
    z = jax.random.normal(first, rate.shape)
    approximate = jnp.round(rate + jnp.sqrt(rate) * z + (z * z - 1) / 6)
    return jnp.where(large, approximate, jax.random.poisson(second, jnp.where(large, 1.0, rate)))


def _tails_with_zero_rate(rate: Array, tails: tuple[Array, Array]) -> tuple[Array, Array]:
    return jnp.where(rate == 0, 0.0, tails[0]), jnp.where(rate == 0, -jnp.inf, tails[1])


class Poisson(Distribution):
    """Counts of independent events, whose variance equals their mean.

    Args:
        rate: The mean, 0 or above. A rate of 0 always gives 0.
        log_rate: The log of the mean, to be given instead of `rate`.

    Example:
        >>> round(float(Poisson(2.0).log_prob(0)), 3)
        -2.0
    """

    ranges = {"rate": NON_NEGATIVE, "log_rate": Extended(high=float(np.finfo(np.float32).max))}
    support = COUNTS

    def __init__(self, rate: Value = None, *, log_rate: Value = None) -> None:
        super().__init__(**exactly_one("Poisson", rate=rate, log_rate=log_rate))

    @derived
    def rate(self) -> Array:
        """The mean."""
        return jnp.exp(self.log_rate)

    @derived
    def log_rate(self) -> Array:
        """The log of the mean."""
        return safe_log(self.rate)

    def log_prob(self, x: Value) -> Array:
        if "rate" in vars(self):
            return log_poisson(x, self.rate)
        return log_poisson_of_log(x, self.log_rate)

    def _log_tails(self, x: Value) -> tuple[Array, Array]:
        sf, cdf = log_gamma_tails(x + 1, jnp.where(self.rate == 0, 1.0, self.rate))
        return _tails_with_zero_rate(self.rate, (cdf, sf))

    def sample(self, key: Array, shape: Shape = ()) -> Array:
        return _poisson_draws(key, jnp.broadcast_to(self.rate, shape + self.batch_shape))

    def mean(self) -> Array:
        return self.rate

    def variance(self) -> Array:
        return self.rate

    def mode(self) -> Array:
        return jnp.floor(self.rate)

    def natural_params(self) -> Array:
        """(log rate,)."""
        return stack(self.log_rate)

    def sufficient_stats(self, x: Value) -> Array:
        """(x,)."""
        return stack(x)

    def log_normalizer(self) -> Array:
        """The rate."""
        return self.rate

    def log_base_measure(self, x: Value) -> Array:
        """-log(x!)."""
        return -log_factorial(x)

    def _log_measure_step(self, x: Array, steps: Array) -> Array:
        """log_base_measure(x + steps) - log_base_measure(x), without cancellation."""
        return -steps * jnp.log1p(x) - log_rising_excess(x + 1, steps)


class Geometric(Distribution):
    """The number of failures before the first success.

    Args:
        prob: The probability that a trial succeeds, above 0 and at most 1.

    Example:
        >>> round(float(Geometric(0.25).mean()), 3)
        3.0
    """

    ranges = {"prob": Support(float(np.finfo(np.float32).tiny), 1.0)}
    support = COUNTS
    prob: Value

    def __init__(self, prob: Value) -> None:
        super().__init__(prob=prob)

    def log_prob(self, x: Value) -> Array:
        return jnp.log(self.prob) + times_log(x, safe_log1m(self.prob))

    def log_sf(self, x: Value) -> Array:
        return times_log(x + 1, safe_log1m(self.prob))

    def sample(self, key: Array, shape: Shape = ()) -> Array:
        wait = jax.random.exponential(key, shape + self.batch_shape)
        return jnp.floor(-wait / safe_log1m(self.prob))

    def mean(self) -> Array:
        return (1 - self.prob) / self.prob

    def variance(self) -> Array:
        return (1 - self.prob) / self.prob**2

    def mode(self) -> Array:
        return jnp.zeros(())

    def entropy(self) -> Array:
        return -jnp.log(self.prob) - times_log(self.mean(), safe_log1m(self.prob))

    def natural_params(self) -> Array:
        """(log(1 - prob),)."""
        return stack(safe_log1m(self.prob))

    def sufficient_stats(self, x: Value) -> Array:
        """(x,)."""
        return stack(x)

    def log_normalizer(self) -> Array:
        """-log prob."""
        return -jnp.log(self.prob)

    def log_base_measure(self, x: Value) -> Array:
        """0."""
        return jnp.zeros_like(x)


class NegativeBinomial(Distribution):
    """Overdispersed counts, with variance rate + rate^2 / size.

    It is an exponential family for a known `size`.

    Args:
        rate: The mean, 0 or above.
        size: The inverse dispersion, above 0. The distribution tends to the Poisson as it grows.

    Example:
        >>> round(float(NegativeBinomial(rate=4.0, size=2.0).variance()), 3)
        12.0
    """

    ranges = {"rate": NON_NEGATIVE, "size": POSITIVE}
    support = COUNTS
    rate: Value
    size: Value

    def __init__(self, rate: Value, size: Value) -> None:
        super().__init__(rate=rate, size=size)

    def log_prob(self, x: Value) -> Array:
        return log_negative_binomial(x, self.rate, self.size)

    def _log_tails(self, x: Value) -> tuple[Array, Array]:
        rate = jnp.where(self.rate == 0, 1.0, self.rate)
        logs = -jnp.log1p(rate / self.size), -jnp.log1p(self.size / rate)
        return _tails_with_zero_rate(self.rate, log_beta_tails(self.size, x + 1, *logs))

    def sample(self, key: Array, shape: Shape = ()) -> Array:
        first, second = jax.random.split(key)
        frailty = jax.random.gamma(first, self.size, shape + self.batch_shape) / self.size
        return _poisson_draws(second, self.rate * frailty)

    def mean(self) -> Array:
        return self.rate

    def variance(self) -> Array:
        return self.rate + self.rate**2 / self.size

    def mode(self) -> Array:
        return jnp.floor(jnp.maximum(self.rate * (1 - 1 / self.size), 0))

    def natural_params(self) -> Array:
        """(log(rate / (rate + size)),)."""
        return stack(-jnp.log1p(self.size / self.rate))

    def sufficient_stats(self, x: Value) -> Array:
        """(x,)."""
        return stack(x)

    def log_normalizer(self) -> Array:
        """size log(1 + rate / size)."""
        return self.size * jnp.log1p(self.rate / self.size)

    def log_base_measure(self, x: Value) -> Array:
        """log(Gamma(x + size) / (Gamma(size) x!))."""
        return log_rising_excess(self.size, x) + x * jnp.log(self.size) - log_factorial(x)

    def _log_measure_step(self, x: Array, steps: Array) -> Array:
        excess = log_rising_excess(x + self.size, steps) - log_rising_excess(x + 1, steps)
        return steps * log_ratio(x + self.size, x + 1, self.size - 1) + excess
