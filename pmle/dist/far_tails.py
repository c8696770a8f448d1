"""Probabilities far in a tail, as multiples of the density at a nearby point.

The difference of two huge log probabilities loses all its digits, so the ratio of two densities is
found here without that subtraction. The mass beyond a point, divided by the density at that point
(Mills' ratio), comes from Laplace's expansion at an endpoint: an exponential integral or a
geometric series, with a correction for curvature.
"""

from typing import NamedTuple, Protocol, cast, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient

from pmle.dist import generic
from pmle.dist.base import Distribution
from pmle.dist.support import is_traced
from pmle.numerics.logspace import log1m_exp
from pmle.numerics.special import expm1_ratio, log_ratio
from pmle.numerics.tails import NEGLIGIBLE_DROP

# The slope is integrated if its relative misfit is below this power of epsilon. A larger misfit
# arises only over a distance at which plain subtraction is about as accurate.
_MISFIT_POWER = 2 / 3


def epsilon() -> float:
    """Return the machine epsilon of the caller's float type."""
    return float(jnp.finfo(jnp.result_type(float)).eps)


def keeps_digits(error: Array, value: Array | float = 0.0) -> Array:
    """Test whether a log probability with this error still has half its significant digits."""
    return error <= epsilon() ** 0.5 * jnp.maximum(jnp.abs(value), 1.0)


def _nan_if_inaccurate(value: Array, error: Array) -> Array:
    return jnp.where(keeps_digits(error, value) | jnp.isneginf(value), value, jnp.nan)


class Mass(NamedTuple):
    """The probability of an interval, over the density at the end where it starts."""

    log: Array
    error: Array
    """An estimate of the absolute error of `log`."""
    drop: Array
    """How far the log density falls over the interval. The other fields need it to be positive."""


class Tail:
    """A family's tail from the point `near`, upwards if `direction` is 1 and downwards if it is -1.

    `level` is the log density at `near`, and the methods return logs with that level subtracted.
    """

    level: Array

    def __init__(self, family: Distribution, near: Array, direction: Array) -> None:
        self.family, self.near, self.direction = family, near, direction

    def log_prob(self, x: Array) -> Array:
        """The log density at x, which must be in the support."""
        raise NotImplementedError

    def mass_to(self, stop: Array) -> Mass:
        """The mass from `near` to `stop`."""
        raise NotImplementedError

    def log_between(self, start: Array, stop: Array) -> Array:
        """The log mass from `start` to `stop`, an interval of the support that is not empty."""
        raise NotImplementedError


class _Local(NamedTuple):
    """The log density at a point, with its first two derivatives on the tail's scale."""

    value: Array
    slope: Array
    curvature: Array


class ContinuousTail(Tail):
    """The tail of a continuous family, computed from the derivatives of `log_prob` in x.

    A positive variable is taken on the log scale, where a power law also decays exponentially.
    """

    def __init__(self, family: Distribution, near: Array, direction: Array) -> None:
        super().__init__(family, near, direction)
        low = family.support.low
        self._logarithmic = not is_traced(low) and bool(np.all(np.equal(low, 0)))
        self._at_near = self._local(near)
        self.level = self._at_near.value

    def _local(self, x: Array) -> _Local:
        def step(x: Array) -> Array:
            return x if self._logarithmic else jnp.ones_like(x)

        def with_slope(x: Array) -> tuple[Array, Array]:
            return jax.jvp(self.family.log_prob, (x,), (step(x),))

        (value, slope), (_, curvature) = jax.jvp(with_slope, (x,), (step(x),))
        return _Local(value, slope, curvature)

    def _distance(self, start: Array, stop: Array) -> tuple[Array, Array]:
        """Whether `stop` is finitely far from `start` on the tail's scale, and if so how far."""
        finite = ~jnp.isinf(stop) & ~(stop <= 0) if self._logarithmic else ~jnp.isinf(stop)
        stop = jnp.where(finite, stop, start)
        return finite, log_ratio(stop, start, stop - start) if self._logarithmic else stop - start

    def _log_ratio(self, x: Array, there: _Local) -> Array:
        """Integrate the slope from `near` to x if it is smooth enough, or else subtract."""
        here, (finite, t) = self._at_near, self._distance(self.near, x)
        slope = (here.slope + there.slope) / 2
        integral = t * (slope + t * (here.curvature - there.curvature) / 12)
        # This corrected trapezoid rule is exact if the curvature is linear. The misfit tests that.
        misfit = there.slope - here.slope - t * (here.curvature + there.curvature) / 2
        smooth = finite & (jnp.abs(misfit) <= epsilon() ** _MISFIT_POWER * jnp.abs(slope))
        difference = _nan_if_inaccurate(there.value - here.value, epsilon() * jnp.abs(here.value))
        return jnp.where(smooth, integral, difference)

    def _mass(self, start: Array, there: _Local, stop: Array) -> Mass:
        decay = -self.direction * (there.slope + 1 if self._logarithmic else there.slope)
        # The decay rate is rescaled to 1, so that its powers cannot overflow in a derivative.
        unit = stop_gradient(jnp.abs(decay))
        inverse = 1 / unit
        decay = decay * inverse
        bend = there.curvature * inverse * inverse / decay**2
        finite, distance = self._distance(start, stop)
        width = self.direction * distance * unit
        short = finite & (width < NEGLIGIBLE_DROP)
        width = jnp.where(short, width, NEGLIGIBLE_DROP)
        drop = decay * width
        average = expm1_ratio(-drop)
        correction = bend * (1 - (1 + drop / 2) * jnp.exp(-drop) / average)
        length = jnp.log(width * average * (1 + correction)) - jnp.log(unit)
        # The terms left out are those in the curvature's square and in the third derivative.
        error = 3 * bend**2 * jnp.minimum(drop, 1.0) ** 3 + epsilon() * jnp.abs(bend)
        drop = jnp.where(jnp.isfinite(there.value), drop, 0.0)
        return Mass(length + jnp.log(start) if self._logarithmic else length, error, drop)

    def log_prob(self, x: Array) -> Array:
        return self._log_ratio(x, self._local(x))

    def mass_to(self, stop: Array) -> Mass:
        return self._mass(self.near, self._at_near, stop)

    def log_between(self, start: Array, stop: Array) -> Array:
        there = self._local(start)
        ratio, mass = self._log_ratio(start, there), self._mass(start, there, stop)
        value = _nan_if_inaccurate(ratio + mass.log, jnp.where(mass.drop > 0, mass.error, jnp.nan))
        return jnp.where(jnp.isneginf(there.value), -jnp.inf, value)


@runtime_checkable
class _ExponentialForm(Protocol):
    def natural_params(self) -> Array: ...
    def sufficient_stats(self, x: Array) -> Array: ...
    def log_base_measure(self, x: Array) -> Array: ...


class CountTail(Tail):
    """The tail of a discrete exponential family, whose huge normaliser cancels from any ratio."""

    def __init__(self, family: Distribution, near: Array, direction: Array) -> None:
        super().__init__(family, near, direction)
        self.level = family.log_prob(near)

    def _log_step(self, start: Array, steps: Array) -> tuple[Array, Array | float]:
        """log p(start + steps) - log p(start), and its rounding error."""
        form, stop = cast(_ExponentialForm, self.family), start + steps
        natural, before = form.natural_params(), form.sufficient_stats(start)
        change = (natural * (form.sufficient_stats(stop) - before)).sum(-1)
        # A family may supply the change in its base measure, which cancels at huge counts.
        if hasattr(form, "_log_measure_step"):
            return change + form._log_measure_step(start, steps), epsilon()
        measure = form.log_base_measure(start)
        # The count itself is exact, but any other statistic has been rounded.
        rounded = jnp.where(before == start[..., None], 0.0, jnp.abs(natural * before)).sum(-1)
        rounding = epsilon() * (jnp.abs(natural).sum(-1) + jnp.abs(measure) + rounded)
        return change + (form.log_base_measure(stop) - measure), rounding

    def _mass(self, start: Array, stop: Array) -> Mass:
        count = self.direction * (stop - start) + 1
        steps = generic.stacked(self.family, jnp.minimum(count - 1, 1), jnp.minimum(count - 1, 2))
        (first, second), rounding = self._log_step(start, self.direction * steps)
        decay = jnp.where(count > 1, -first, NEGLIGIBLE_DROP)
        bend = jnp.expm1(jnp.where(count > 2, second - 2 * first, 0.0))
        # At least three terms are kept, because only the later terms contribute to the derivatives.
        count = stop_gradient(jnp.minimum(count, 3 + NEGLIGIBLE_DROP / jnp.abs(decay)))
        drop = decay * count
        one, every = log1m_exp(-decay), log1m_exp(-drop)
        odds = jnp.exp(-decay - one)
        # This is the mean of j (j - 1) / 2 over the steps j of the geometric series.
        pairs = odds**2 - count * ((count - 1) / 2 + odds) * jnp.exp(-drop - every)
        reach = jnp.minimum(odds, count)
        error = 4 * bend**2 * jnp.abs(pairs) * reach * (1 + reach) + rounding * (1 + reach) ** 2
        return Mass(every - one + jnp.log1p(bend * pairs), error, drop)

    def log_prob(self, x: Array) -> Array:
        return self._log_step(self.near, x - self.near)[0]

    def mass_to(self, stop: Array) -> Mass:
        return self._mass(self.near, stop)

    def log_between(self, start: Array, stop: Array) -> Array:
        mass = self._mass(start, stop)
        return _nan_if_inaccurate(self.log_prob(start) + mass.log, mass.error)


def tail_type(family: Distribution) -> type[Tail] | None:
    """Return the class that computes this family's far tails, or None if there is none."""
    # A composite family may have point masses, and category probabilities need not decay smoothly.
    if family._guards_itself or family._outcomes:
        return None
    if not family.discrete:
        return ContinuousTail
    # A subclass with a `log_prob` of its own inherits an exponential form that no longer holds.
    defining_class = next(cls for cls in type(family).__mro__ if "log_prob" in vars(cls))
    consistent = "log_base_measure" in vars(defining_class)
    return CountTail if consistent and isinstance(family, _ExponentialForm) else None
