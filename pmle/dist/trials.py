"""Successes in a fixed number of trials."""

import jax
import jax.numpy as jnp
from jax import Array

from pmle.dist.base import Distribution, Shape, Value, derived, exactly_one, stack
from pmle.dist.support import COUNTS, POSITIVE, UNIT, Extended, Support
from pmle.numerics.forward import by_forward_mode
from pmle.numerics.logspace import (
    from_smaller,
    log_sigmoid,
    safe_log,
    safe_log1m,
    sigmoid,
    times_log,
)
from pmle.numerics.special import log_choose, log_rising_excess
from pmle.numerics.tails import log_beta_tails


class _SuccessProbability(Distribution):
    """The base of families whose probability of success is given as `prob` or as `logit`."""

    @derived
    def prob(self) -> Array:
        """The probability of success."""
        return sigmoid(self.logit)

    @derived
    def logit(self) -> Array:
        """log(prob / (1 - prob))."""
        return safe_log(self.prob) - safe_log1m(self.prob)

    def _logs(self) -> tuple[Array, Array]:
        """The log probabilities of success and of failure."""
        if "logit" in vars(self):
            return log_sigmoid(self.logit), log_sigmoid(-self.logit)
        return safe_log(self.prob), safe_log1m(self.prob)

    def natural_params(self) -> Array:
        """(logit,)."""
        return stack(self.logit)

    def sufficient_stats(self, x: Value) -> Array:
        """(x,)."""
        return stack(x)


class Bernoulli(_SuccessProbability):
    """One trial, which gives 1 for a success and 0 for a failure.

    Args:
        prob: The probability of success.
        logit: The log odds of success, to be given instead of `prob`.

    Example:
        >>> round(float(Bernoulli(logit=0.0).mean()), 3)
        0.5
    """

    ranges = {"prob": UNIT, "logit": Extended()}
    support = Support(0, 1, discrete=True)
    _outcomes = "ordered"

    def __init__(self, prob: Value = None, *, logit: Value = None) -> None:
        super().__init__(**exactly_one("Bernoulli", prob=prob, logit=logit))

    def log_prob(self, x: Value) -> Array:
        if "logit" in vars(self):
            return log_sigmoid((2 * x - 1) * self.logit)
        return jnp.where(x == 1, *self._logs())

    def _log_tails(self, x: Value) -> tuple[Array, Array]:
        return self._logs()[::-1]

    def sample(self, key: Array, shape: Shape = ()) -> Array:
        return jax.random.bernoulli(key, self.prob, shape + self.batch_shape)

    def mean(self) -> Array:
        return self.prob

    def variance(self) -> Array:
        return jnp.exp(sum(self._logs()))

    def mode(self) -> Array:
        return self.prob > 0.5

    def log_normalizer(self) -> Array:
        """-log(1 - prob)."""
        return -self._logs()[1]

    def log_base_measure(self, x: Value) -> Array:
        """0."""
        return jnp.zeros_like(x)


class Binomial(_SuccessProbability):
    """The number of successes in independent trials.

    Args:
        n: The number of trials.
        prob: The probability that a trial succeeds.
        logit: The log odds of success, to be given instead of `prob`.

    Example:
        >>> round(float(Binomial(10, 0.3).variance()), 3)
        2.1
    """

    ranges = {"n": COUNTS, "prob": UNIT, "logit": Extended()}
    n: Value

    def __init__(self, n: Value, prob: Value = None, *, logit: Value = None) -> None:
        super().__init__(n=n, **exactly_one("Binomial", prob=prob, logit=logit))

    @property
    def support(self) -> Support:
        return Support(0, self.n, discrete=True)

    def log_prob(self, x: Value) -> Array:
        success, failure = self._logs()
        return log_choose(self.n, x) + times_log(x, success) + times_log(self.n - x, failure)

    def _log_tails(self, x: Value) -> tuple[Array, Array]:
        success, failure = self._logs()
        never, always = jnp.isneginf(success), jnp.isneginf(failure)
        logs = (jnp.where(never | always, -jnp.log(2.0), part) for part in (failure, success))
        cdf, sf = log_beta_tails(jnp.maximum(self.n - x, 1), x + 1, *logs)
        return (
            jnp.where(never, 0.0, jnp.where(always, -jnp.inf, cdf)),
            jnp.where(never, -jnp.inf, jnp.where(always, 0.0, sf)),
        )

    def sample(self, key: Array, shape: Shape = ()) -> Array:
        return jax.random.binomial(key, self.n, self.prob, shape + self.batch_shape)

    def mean(self) -> Array:
        return self.n * self.prob

    def variance(self) -> Array:
        return self.n * jnp.exp(sum(self._logs()))

    def mode(self) -> Array:
        return jnp.minimum(jnp.floor((self.n + 1) * self.prob), self.n)

    def log_normalizer(self) -> Array:
        """-n log(1 - prob)."""
        return -self.n * self._logs()[1]

    def log_base_measure(self, x: Value) -> Array:
        """log(n choose x)."""
        return log_choose(self.n, x)

    def _log_measure_step(self, x: Array, steps: Array) -> Array:
        excess = log_rising_excess(x + 1, steps) + log_rising_excess(self.n - x + 1, -steps)
        return steps * jnp.log((self.n - x + 1) / (x + 1)) - excess


def _beta_binomial(n: Array, a: Array, b: Array, k: Array) -> Array:
    binomial = log_choose(n, k) - k * jnp.log1p(b / a) - (n - k) * jnp.log1p(a / b)
    excess = log_rising_excess(
        *jnp.moveaxis(stack(a, b, a + b, k, n - k, n).reshape((*binomial.shape, 2, 3)), -2, 0)
    )
    return binomial + excess[..., 0] + excess[..., 1] - excess[..., 2]


@by_forward_mode
def _beta_binomial_tails(shapes: Array, counts: Array) -> Array:
    """log P(X <= x) and log P(X > x), by adding up every outcome."""
    (a, b), (n, x) = shapes, counts

    def add(k: Array, tails: Array) -> Array:
        term = _beta_binomial(n, a, b, jnp.minimum(k, n))
        return jnp.where(jnp.stack([k <= x, (k > x) & (k <= n)]), jnp.logaddexp(tails, term), tails)

    nothing = jnp.full_like(shapes, jnp.finfo(shapes.dtype).min / 4)
    return jax.lax.fori_loop(0, jnp.max(jnp.nan_to_num(n, posinf=0)).astype(int) + 1, add, nothing)


class BetaBinomial(Distribution):
    """The number of successes in trials that share one probability, drawn from Beta(a, b).

    It tends to the binomial as a + b grows.

    Args:
        n: The number of trials.
        a: The first shape, above 0. The mean probability is a / (a + b).
        b: The second shape, above 0.

    Example:
        >>> round(float(BetaBinomial(10, 2.0, 6.0).mean()), 3)
        2.5
    """

    ranges = {"n": COUNTS, "a": POSITIVE, "b": POSITIVE}
    n: Value
    a: Value
    b: Value

    def __init__(self, n: Value, a: Value, b: Value) -> None:
        super().__init__(n=n, a=a, b=b)

    @property
    def support(self) -> Support:
        return Support(0, self.n, discrete=True)

    def log_prob(self, x: Value) -> Array:
        return _beta_binomial(self.n, self.a, self.b, x)

    def _log_tails(self, x: Value) -> tuple[Array, Array]:
        a, b, n, x = jnp.broadcast_arrays(self.a, self.b, self.n, x)
        return from_smaller(*_beta_binomial_tails(jnp.stack([a, b]), jnp.stack([n, x])))

    def sample(self, key: Array, shape: Shape = ()) -> Array:
        first, second = jax.random.split(key)
        chance = jax.random.beta(first, self.a, self.b, shape + self.batch_shape)
        return jax.random.binomial(second, self.n, chance)

    def mean(self) -> Array:
        return self.n * self.a / (self.a + self.b)

    def variance(self) -> Array:
        total = self.a + self.b
        return self.n * self.a * self.b * (total + self.n) / (total**2 * (total + 1))

    def mode(self) -> Array:
        turn = jnp.nan_to_num(jnp.floor((self.n + 1) * (self.a - 1) / (self.a + self.b - 2)))
        options = jnp.stack(jnp.broadcast_arrays(jnp.clip(turn, 0, self.n), 0.0, self.n))
        return jnp.take_along_axis(options, jnp.argmax(self.log_prob(options), 0)[None], 0)[0]
