"""Continuous families on an interval."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import digamma

from pmle.dist.base import Distribution, Shape, Value, stack
from pmle.dist.support import POSITIVE, REAL, Mask, Support, is_traced
from pmle.errors import ModelError
from pmle.numerics.logspace import safe_log, safe_log1m, times_log
from pmle.numerics.special import log_beta
from pmle.numerics.tails import log_beta_tails


def check_ends(family: str, low: Value, high: Value, *, may_meet: bool = False) -> None:
    """Raise a `ModelError` unless low < high, or low <= high if the ends `may_meet`."""
    if low is None or high is None or is_traced(low, high):
        return
    if not np.all(np.less_equal(low, high) if may_meet else np.less(low, high)):
        raise ModelError(f"{family}'s low ({low}) must be below its high ({high})")


class Beta(Distribution):
    """Proportions with density x^(a - 1) (1 - x)^(b - 1) / B(a, b).

    Args:
        a: The first shape, above 0. The mean is a / (a + b).
        b: The second shape, above 0.

    Example:
        >>> round(float(Beta(2.0, 6.0).mean()), 3)
        0.25
    """

    ranges = {"a": POSITIVE, "b": POSITIVE}
    support = Support(0.0, 1.0, open=True)
    a: Value
    b: Value

    def __init__(self, a: Value, b: Value) -> None:
        super().__init__(a=a, b=b)

    def log_prob(self, x: Value) -> Array:
        kernel = times_log(self.a - 1, safe_log(x)) + times_log(self.b - 1, safe_log1m(x))
        return kernel - log_beta(self.a, self.b)

    def _log_tails(self, x: Value) -> tuple[Array, Array]:
        return log_beta_tails(self.a, self.b, jnp.log(x), jnp.log1p(-x))

    def sample(self, key: Array, shape: Shape = ()) -> Array:
        draws = jax.random.beta(key, self.a, self.b, shape + self.batch_shape)
        return jnp.clip(draws, jnp.finfo(draws.dtype).tiny, 1 - jnp.finfo(draws.dtype).epsneg)

    def mean(self) -> Array:
        return self.a / (self.a + self.b)

    def variance(self) -> Array:
        total = self.a + self.b
        return self.a * self.b / (total**2 * (total + 1))

    def mode(self) -> Array:
        inner = (self.a > 1) & (self.b > 1)
        edge = jnp.where(self.a == self.b, jnp.nan, self.a > self.b)
        return jnp.where(inner, (self.a - 1) / jnp.where(inner, self.a + self.b - 2, 1.0), edge)

    def entropy(self) -> Array:
        a, b = self.a, self.b
        both = digamma(a + b)
        return log_beta(a, b) - (a - 1) * (digamma(a) - both) - (b - 1) * (digamma(b) - both)

    def natural_params(self) -> Array:
        """(a - 1, b - 1)."""
        return stack(self.a - 1, self.b - 1)

    def sufficient_stats(self, x: Value) -> Array:
        """(log x, log(1 - x))."""
        return stack(jnp.log(x), jnp.log1p(-x))

    def log_normalizer(self) -> Array:
        """log B(a, b)."""
        return log_beta(self.a, self.b)

    def log_base_measure(self, x: Value) -> Array:
        """0."""
        return jnp.zeros_like(x)


class Uniform(Distribution):
    """Equal density from `low` to `high`, ends included.

    Args:
        low: The finite lower bound.
        high: The finite upper bound, above `low`.

    Example:
        >>> round(float(Uniform(2.0, 6.0).quantile(0.25)), 3)
        3.0
    """

    ranges = {"low": REAL, "high": REAL}
    low: Value
    high: Value

    def __init__(self, low: Value, high: Value) -> None:
        super().__init__(low=low, high=high)
        check_ends("Uniform", low, high)

    @property
    def support(self) -> Support:
        return Support(self.low, self.high)

    def _valid(self) -> Mask | bool:
        return super()._valid() & (self.low < self.high)

    def _log_share(self, part: Array, rest: Array) -> Array:
        width = self.high - self.low
        small = part < rest
        near_one = jnp.log1p(-jnp.where(small, 0.0, rest) / width)
        return jnp.where(small, jnp.log(part / width), near_one)

    def log_prob(self, x: Value) -> Array:
        return -jnp.log(self.high - self.low)

    def log_cdf(self, x: Value) -> Array:
        return self._log_share(x - self.low, self.high - x)

    def log_sf(self, x: Value) -> Array:
        return self._log_share(self.high - x, x - self.low)

    def quantile(self, q: Value) -> Array:
        return self.low + q * (self.high - self.low)

    def mean(self) -> Array:
        return (self.low + self.high) / 2

    def variance(self) -> Array:
        return (self.high - self.low) ** 2 / 12

    def mode(self) -> Array:
        return self.mean()

    def entropy(self) -> Array:
        return jnp.log(self.high - self.low)
