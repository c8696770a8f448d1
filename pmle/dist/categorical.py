"""Outcomes 0..K-1, and counts of them."""

import jax
import jax.numpy as jnp
from jax import Array

from pmle.dist.base import Distribution, Shape, Value, derived, exactly_one, shape_of
from pmle.dist.guards import nan_unless
from pmle.dist.support import COUNTS, REAL, SIMPLEX, Increasing, Logits, Support, Vectors
from pmle.dist.trials import Binomial
from pmle.errors import ModelError
from pmle.numerics.logspace import (
    from_smaller,
    log1m_exp,
    log_sigmoid,
    log_softmax,
    log_sum_exp,
    safe_log,
    times_log,
)
from pmle.numerics.special import log_factorial, log_rising_excess


def pick(table: Array, index: Array) -> Array:
    """table[..., index], broadcasting the index against the table's batch."""
    shape = jnp.broadcast_shapes(table.shape[:-1], index.shape)
    table = table.reshape((1,) * (len(shape) + 1 - table.ndim) + table.shape)
    index = jnp.broadcast_to(index, shape).astype(int)[..., None]
    return jnp.take_along_axis(table, index, axis=-1, mode="clip")[..., 0]


class _OutcomeProbabilities(Distribution):
    """The base of families whose K outcome probabilities are given as `probs` or as `logits`."""

    @derived
    def probs(self) -> Array:
        """The probability of each outcome."""
        return jnp.exp(self._log_probs())

    @derived
    def logits(self) -> Array:
        """Log-probabilities, up to a constant."""
        return safe_log(self.probs)

    @property
    def _size(self) -> int:
        return shape_of(vars(self).get("probs", vars(self).get("logits")))[-1]

    def _log_probs(self) -> Array:
        if "logits" in vars(self):
            return log_softmax(self.logits)
        return safe_log(self.probs)

    def natural_params(self) -> Array:
        """The logits."""
        return self.logits


class Categorical(_OutcomeProbabilities):
    """One of the outcomes 0..K-1.

    Args:
        probs: The K probabilities, which sum to 1 along the last axis.
        logits: Unnormalised log probabilities, to be given instead of `probs`.

    Example:
        >>> int(Categorical([0.2, 0.5, 0.3]).mode())
        1
    """

    ranges = {"probs": SIMPLEX, "logits": Logits()}
    _outcomes = "any"

    def __init__(self, probs: Value = None, *, logits: Value = None) -> None:
        super().__init__(**exactly_one("Categorical", probs=probs, logits=logits))

    @property
    def support(self) -> Support:
        return Support(0, self._size - 1, discrete=True)

    def log_prob(self, x: Value) -> Array:
        return pick(self._log_probs(), x)

    def _log_tails(self, x: Value) -> tuple[Array, Array]:
        above = jnp.arange(self._size) > x[..., None]
        return from_smaller(
            *log_sum_exp(jnp.where(jnp.stack([~above, above]), self._log_probs(), -jnp.inf))
        )

    def sample(self, key: Array, shape: Shape = ()) -> Array:
        return jax.random.categorical(key, self._log_probs(), shape=shape + self.batch_shape)

    def mode(self) -> Array:
        return jnp.argmax(self.logits, axis=-1)

    def entropy(self) -> Array:
        return -times_log(self.probs, self._log_probs()).sum(axis=-1)

    def sufficient_stats(self, x: Value) -> Array:
        """x, one-hot."""
        return (x[..., None] == jnp.arange(self._size)).astype(x.dtype)

    def log_normalizer(self) -> Array:
        """logsumexp(logits)."""
        return log_sum_exp(self.logits)

    def log_base_measure(self, x: Value) -> Array:
        """0."""
        return jnp.zeros_like(x)


class OrderedLogistic(Distribution):
    """One of the ordered outcomes 0..K, with P(X <= k) = sigmoid(cutpoints[k] - loc).

    Args:
        loc: The location of the latent logistic variable. Larger values favour higher outcomes.
        cutpoints: The K thresholds between outcomes, which increase along the last axis.

    Example:
        >>> round(float(jnp.exp(OrderedLogistic(0.0, [0.0, 2.0]).log_prob(0))), 3)
        0.5
    """

    ranges = {"loc": REAL, "cutpoints": Increasing()}
    _outcomes = "ordered"
    loc: Value
    cutpoints: Value

    def __init__(self, loc: Value, cutpoints: Value) -> None:
        super().__init__(loc=loc, cutpoints=cutpoints)

    @property
    def support(self) -> Support:
        return Support(0, shape_of(self.cutpoints)[-1], discrete=True)

    def log_prob(self, x: Value) -> Array:
        last = self.cutpoints.shape[-1]
        low = pick(self.cutpoints, jnp.maximum(x - 1, 0))
        high = pick(self.cutpoints, jnp.minimum(x, last - 1))
        # sigmoid(b) - sigmoid(a) = sigmoid(b) sigmoid(-a) (1 - exp(a - b)) avoids cancellation.
        return (
            jnp.where(x < last, log_sigmoid(high - self.loc), 0.0)
            + jnp.where(x > 0, log_sigmoid(self.loc - low), 0.0)
            + log1m_exp(jnp.where((x > 0) & (x < last), low - high, -jnp.inf))
        )

    def log_cdf(self, x: Value) -> Array:
        return log_sigmoid(pick(self.cutpoints, x) - self.loc)

    def log_sf(self, x: Value) -> Array:
        return log_sigmoid(self.loc - pick(self.cutpoints, x))

    def sample(self, key: Array, shape: Shape = ()) -> Array:
        score = self.loc + jax.random.logistic(key, shape + self.batch_shape)
        return (score[..., None] > self.cutpoints).sum(axis=-1)


class Multinomial(_OutcomeProbabilities):
    """Counts of each of K outcomes in `n` trials. The mass includes the multinomial coefficient.

    Args:
        probs: The K probabilities, which sum to 1 along the last axis.
        logits: Unnormalised log probabilities, to be given instead of `probs`.
        n: The number of trials. Without it, `log_prob` conditions on each vector's total.

    Example:
        >>> print(Multinomial([0.25, 0.75], n=8).mean())
        [2. 6.]
    """

    ranges = {"probs": SIMPLEX, "logits": Logits(), "n": COUNTS}
    support = Vectors(0.0, discrete=True)
    _support_ndim = 1
    n: Value

    def __init__(self, probs: Value = None, *, logits: Value = None, n: Value = None) -> None:
        super().__init__(**exactly_one("Multinomial", probs=probs, logits=logits), n=n)

    @property
    def event_shape(self) -> Shape:
        return (self._size,)

    def _total(self, what: str) -> Array:
        if self.n is None:
            raise ModelError(f"a Multinomial needs n for {what}")
        return self.n

    def _log_mass(self, counts: Array, log_probs: Array) -> Array:
        value = times_log(counts, log_probs).sum(axis=-1) + self.log_base_measure(counts)
        return value if self.n is None else jnp.where(counts.sum(-1) == self.n, value, -jnp.inf)

    def log_prob(self, x: Value) -> Array:
        if x.shape[-1] != self._size:
            raise ModelError(f"Multinomial has {self._size} outcomes, but got {x.shape[-1]} counts")
        return self._log_mass(x, self._log_probs())

    def _log_prob_sparse(self, positions: Array, counts: Array) -> Array:
        """`log_prob` of one vector, given as its non-zero counts and their positions."""
        family = self._as_arrays()
        value = family._log_mass(counts, family._log_probs()[..., positions])
        value = jnp.where(self.support.contains(counts), value, -jnp.inf)
        return nan_unless(family._valid(), value)

    def _log_prob_pooled(self, mean: Value, log_coefficient: Value, total: Value) -> Array:
        """The average `log_prob` of many vectors, from the fields of their `PooledCounts`."""
        family = self._as_arrays()
        value = times_log(mean, family._log_probs()).sum(axis=-1) + log_coefficient
        value = value if family.n is None else jnp.where(total == family.n, value, -jnp.inf)
        return nan_unless(family._valid(), value)

    def sample(self, key: Array, shape: Shape = ()) -> Array:
        batch = shape + self.batch_shape
        total = jnp.broadcast_to(self._total("sampling"), batch)
        return jax.random.multinomial(
            key, total, jnp.broadcast_to(self.probs, (*batch, self._size))
        )

    def mean(self) -> Array:
        return self._total("its mean")[..., None] * self.probs

    def variance(self) -> Array:
        return self.mean() * (1 - self.probs)

    def entropy(self) -> Array:
        n = self._total("its entropy")
        factorials = Binomial(n[..., None], self.probs).expect(log_factorial).sum(axis=-1)
        return factorials - log_factorial(n) - n * times_log(self.probs, self._log_probs()).sum(-1)

    def sufficient_stats(self, x: Value) -> Array:
        """The counts."""
        return x

    def log_normalizer(self) -> Array:
        """n logsumexp(logits); the logits of a Multinomial without `n` count as normalised."""
        return jnp.zeros(()) if self.n is None else self.n * log_sum_exp(self.logits)

    def natural_params(self) -> Array:
        """The logits; normalised if there is no `n`."""
        return self._log_probs() if self.n is None else self.logits

    def log_base_measure(self, x: Value) -> Array:
        """log of the multinomial coefficient."""
        return log_factorial(x.sum(axis=-1)) - log_factorial(x).sum(axis=-1)


class DirichletMultinomial(Distribution):
    """Multinomial counts whose probabilities are drawn from a Dirichlet distribution.

    Args:
        alpha: The Dirichlet's concentrations, above 0, along the last axis.
        n: The number of trials.
    """

    ranges = {"alpha": Vectors(0.0, open=True), "n": COUNTS}
    support = Multinomial.support
    _support_ndim = 1
    alpha: Value
    n: Value

    @property
    def event_shape(self) -> Shape:
        return shape_of(self.alpha)[-1:]

    def _at_mean(self) -> Multinomial:
        return Multinomial(self.alpha / self.alpha.sum(axis=-1, keepdims=True), n=self.n)

    def log_prob(self, x: Value) -> Array:
        whole = log_rising_excess(self.alpha.sum(axis=-1), x.sum(axis=-1))
        return self._at_mean().log_prob(x) + log_rising_excess(self.alpha, x).sum(axis=-1) - whole

    def sample(self, key: Array, shape: Shape = ()) -> Array:
        first, second = jax.random.split(key)
        probs = jax.random.dirichlet(first, self.alpha, shape + self.batch_shape)
        return Multinomial(probs, n=self.n).sample(second)

    def mean(self) -> Array:
        return self._at_mean().mean()

    def variance(self) -> Array:
        total = self.alpha.sum(axis=-1)
        return self._at_mean().variance() * ((total + self.n) / (total + 1))[..., None]
