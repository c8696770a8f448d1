"""Truncated and censored families, which confine another family to an interval.

`Truncated` conditions on its interval through a `_Window`. That normally subtracts the interval's
log mass, but far in a tail the subtraction is inaccurate and the expansions in `far_tails` replace
it. A mixture is conditioned one component at a time.
"""

import functools
import math
from collections.abc import Callable
from typing import Protocol, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient

from pmle.dist import generic
from pmle.dist.base import Distribution, Shape, Value, _rebuild, shape_of, stack
from pmle.dist.bounded import check_ends
from pmle.dist.far_tails import Tail, epsilon, keeps_digits, tail_type
from pmle.dist.guards import as_float, guarded, nan_unless
from pmle.dist.mixtures import Mixture, ZeroInflated, require_family
from pmle.dist.normalized import Normalized
from pmle.dist.support import Extended, Mask, Support, greater, lesser
from pmle.dist.trials import Bernoulli
from pmle.numerics.logspace import from_smaller, log_mix, safe_log

Tree = TypeVar("Tree")

# The tail expansion is used only where the log mass is below minus this. Above that, subtraction
# loses at most two digits, and the interval may be too near a mode for the error estimates.
_LEAST_DEPTH = 100.0
# A family's log probabilities may be off by this many rounding errors, since exp(y) is off by |y|
# of them and y may be as large as 709.
_ROUNDING_MARGIN = 4096.0
# Quadrature stops about epsilon^(1/2) short of a bound, relative to the bound's size. A density of
# width epsilon to this power is 100 times wider than that in float64, and keeps about five digits.
_RESOLUTION_POWER = 3 / 8


class _Restricted(Distribution):
    ranges = {"base": None, "low": Extended(), "high": Extended()}
    _guards_itself = True
    base: Distribution
    low: Value
    high: Value

    def __init__(self, base: Distribution, low: Value = None, high: Value = None) -> None:
        family = type(self).__name__
        require_family(f"{family}'s base", base, scalar=True)
        super().__init__(base=base, low=low, high=high)
        check_ends(family, low, high, may_meet=base.discrete)

    @property
    def batch_shape(self) -> Shape:
        return np.broadcast_shapes(self.base.batch_shape, shape_of(self.low), shape_of(self.high))

    @property
    def _ends(self) -> tuple[Value, Value]:
        return _ends_of(self.low, self.high)

    @property
    def support(self) -> Support:
        base, (low, high) = self.base.support, self._ends
        low, high = greater(base.low, low), lesser(base.high, high)
        if base.discrete:
            low, high = (
                end.__array_namespace__().ceil(sign * end) * sign
                for end, sign in ((low, 1), (high, -1))
            )
        return Support(low, high, discrete=base.discrete)

    def _valid(self) -> Mask | bool:
        return super()._valid() & (self._ends[0] <= self._ends[1])


def _ends_of(low: Value, high: Value) -> tuple[Value, Value]:
    return -math.inf if low is None else low, math.inf if high is None else high


def _stop_gradient_where(where: Array, tree: Tree) -> Tree:
    """Stop the gradient where a mask is set. The mask matches the leading axes of each leaf.

    This keeps a NaN in a branch that is not taken out of the gradient, even where no harmless
    arguments are known for that branch.
    """

    def freeze(value: Array) -> Array:
        mask = where.reshape(where.shape + (1,) * (value.ndim - where.ndim))
        return jnp.where(mask, stop_gradient(value), value)

    return jax.tree.map(freeze, tree)


def _stop_gradient_at(where: Array, x: Array) -> Array:
    """Like `_stop_gradient_where`, for values whose trailing axes are the batch."""
    return jnp.where(where, stop_gradient(x), x)


class _Window(Protocol):
    """A family conditioned on an interval."""

    @property
    def log_mass(self) -> Array:
        """The log probability of the interval."""

    @property
    def accurate(self) -> Array:
        """A mask over the batch of where the conditional probabilities are accurate."""

    def log_prob(self, x: Array) -> Array:
        """The conditional log density at x, which is in the interval."""

    def log_shares(self, starts: Array, stops: Array) -> Array:
        """The conditional log probabilities of parts of the interval, stacked on axis 0."""


def _log_conditional(log_p: Array, log_mass: Array) -> Array:
    """log(p / mass), or -inf with no mass, as for a mixture's component that lies elsewhere."""
    return jnp.where(jnp.isneginf(log_mass), -jnp.inf, log_p - log_mass)


class _SubtractedWindow:
    """A window that subtracts the log mass from the family's own log probabilities."""

    def __init__(self, base: Distribution, low: Array | None, high: Array | None) -> None:
        self.base, self.low, self.high = base, low, high

    @functools.cached_property
    def log_mass(self) -> Array:
        low, high = _ends_of(self.low, self.high)
        if self.high is None:
            return generic.log_below(self.base, as_float(low))[1]
        if self.low is None:
            return self.base.log_cdf(high)
        return self.base.log_prob_between(low, high)

    @property
    def accurate(self) -> Array:
        tail = self.log_mass
        if self.low is not None and self.high is not None:
            # The mass is a difference within the smaller tail, and inherits that tail's rounding.
            tail = jnp.minimum(
                generic.log_below(self.base, self.low)[1], self.base.log_cdf(self.high)
            )
        return keeps_digits(epsilon() * jnp.abs(tail) * jnp.exp(tail - self.log_mass))

    def log_prob(self, x: Array) -> Array:
        return _log_conditional(self.base.log_prob(x), self.log_mass)

    def log_shares(self, starts: Array, stops: Array) -> Array:
        # The whole interval is one more row, so that the family's tails are compiled once.
        shape = jnp.broadcast_shapes(starts.shape[1:], self.base.batch_shape)
        rows = (
            jnp.concatenate(
                [jnp.broadcast_to(part, (len(part), *shape)), jnp.full((1, *shape), as_float(end))]
            )
            for part, end in zip((starts, stops), _ends_of(self.low, self.high), strict=True)
        )
        logs = self.base.log_prob_between(*rows)
        return _log_conditional(logs[:-1], logs[-1])


class _TailWindow:
    """A window that expands the tail from its denser end, where that beats subtraction."""

    def __init__(
        self, base: Distribution, low: Array | None, high: Array | None, tail: type[Tail]
    ) -> None:
        shape = np.broadcast_shapes(base.batch_shape, shape_of(low), shape_of(high))
        fixed = _SubtractedWindow(*stop_gradient((base, low, high)))
        self.far, self.upper = self._choose(fixed, tail, shape)
        self.accurate = self.far | keeps_digits(epsilon() * jnp.abs(fixed.log_mass))

        low, high = jax.tree.map(lambda end: jnp.broadcast_to(end, shape), (low, high))
        arguments = base._broadcast(shape), low, high
        self.plain = _SubtractedWindow(*_stop_gradient_where(self.far, arguments))
        base, low, high = _stop_gradient_where(~self.far, arguments)
        near, self.stop = self._outwards(*_within(base, *_ends_of(low, high)))
        self.tail = tail(base, near, jnp.where(self.upper, 1.0, -1.0))
        self.tail_mass = self.tail.mass_to(self.stop).log

    @staticmethod
    def _choose(
        plain: _SubtractedWindow, tail_type: type[Tail], shape: Shape
    ) -> tuple[Array, Array]:
        """Where to use the tail's formulas, and whether the interval is in the upper tail."""
        base = plain.base
        low, high = (
            jnp.broadcast_to(end, shape) for end in _within(base, *_ends_of(plain.low, plain.high))
        )
        # Each end that was given is tried as the denser one.
        sides = [(low, high, 1.0)] if plain.high is None else [(high, low, -1.0)]
        if plain.low is not None and plain.high is not None:
            sides.append((low, high, 1.0))
        near, stop, direction = (
            jnp.stack([jnp.full(shape, as_float(value)) for value in values])
            for values in zip(*sides, strict=True)
        )
        tail = tail_type(base, near, direction)
        mass = tail.mass_to(stop)
        falls = mass.drop > 0

        depth = -(tail.level + mass.log)
        # In a narrow interval the two tails that are subtracted nearly cancel as well.
        rounding = epsilon() * depth / jnp.minimum(mass.drop, 1.0)
        better = falls & (depth > _LEAST_DEPTH) & (mass.error < rounding) & keeps_digits(mass.error)
        # The expansion cannot see a second mode, which shows as a different mass or as a dip.
        differs = jnp.abs(depth + plain.log_mass) > _ROUNDING_MARGIN * rounding
        better &= ~(differs & jnp.isfinite(plain.log_mass))
        dips = (falls.sum(axis=0) > 1) & (low < high)
        far = better.any(axis=0) & ~dips & (low <= high) & base._valid()
        return far, (better & (direction > 0)).any(axis=0)

    def _outwards(self, low: Array, high: Array) -> tuple[Array, Array]:
        return jnp.where(self.upper, low, high), jnp.where(self.upper, high, low)

    @property
    def log_mass(self) -> Array:
        return jnp.where(self.far, self.tail.level + self.tail_mass, self.plain.log_mass)

    def log_prob(self, x: Array) -> Array:
        possible = self.tail.family.support.reaches(x) | jnp.isnan(x)
        value = self.tail.log_prob(jnp.where(self.far & possible, x, self.tail.near))
        value = jnp.where(possible, value - self.tail_mass, -jnp.inf)
        return jnp.where(self.far, value, self.plain.log_prob(_stop_gradient_at(self.far, x)))

    def log_shares(self, starts: Array, stops: Array) -> Array:
        family, near = self.tail.family, self.tail.near
        low, high = _within(family, starts, stops)
        empty = (low > high) | jnp.isposinf(low) if family.discrete else low >= high
        start, stop = self._outwards(low, high)
        used = self.far & ~empty
        value = self.tail.log_between(
            jnp.where(used, start, near), jnp.where(used, stop, self.stop)
        )
        value = jnp.where(empty, -jnp.inf, value - self.tail_mass)
        value = jnp.where(jnp.isnan(starts) | jnp.isnan(stops), jnp.nan, value)
        plain = self.plain.log_shares(*(_stop_gradient_at(self.far, x) for x in (starts, stops)))
        return jnp.where(self.far, value, plain)


def _within(base: Distribution, low: Value, high: Value) -> tuple[Array, Array]:
    """The ends of the part of an interval that is in the support."""
    support = base.support
    low = as_float(jnp.where(low < support.low, support.low, low))
    high = as_float(jnp.where(high > support.high, support.high, high))
    return (jnp.ceil(low), jnp.floor(high)) if support.discrete else (low, high)


class _MixtureWindow:
    """A mixture's window: a mixture of its components' windows, reweighted by their masses."""

    def __init__(self, base: Mixture, low: Array | None, high: Array | None) -> None:
        self.weights, self.listed = base.weights, base._listed
        ends = (low, high) if self.listed else jax.tree.map(lambda end: end[..., None], (low, high))
        self.parts = [_window(part, *ends) for part in base._parts]

        masses = self._each(lambda part: part.log_mass)
        weighted = masses + safe_log(self.weights)
        top = jnp.arange(weighted.shape[-1]) == jnp.argmax(weighted, axis=-1, keepdims=True)
        level = jnp.where(top, masses, 0.0).sum(axis=-1, keepdims=True)
        self.gaps = jnp.where(top, 0.0, _log_conditional(masses, level))
        self.total = log_mix(self.weights, self.gaps)
        self.log_mass = level[..., 0] + self.total
        # A smaller component enters only through its log mass relative to the largest one's.
        apart = keeps_digits(epsilon() * jnp.abs(masses), self.gaps)
        accurate = self._each(lambda part: part.accurate) > 0
        self.accurate = jnp.where(top, accurate, apart).all(axis=-1) & base._valid()

    def _each(self, method: Callable[..., Array], *values: Array) -> Array:
        """`method(window, *values)`, with the components on the last axis."""
        if self.listed:
            return stack(*(method(part, *values) for part in self.parts))
        return method(self.parts[0], *(x[..., None] for x in values))

    def _blend(self, logs: Array) -> Array:
        return log_mix(self.weights, self.gaps + logs) - self.total

    def log_prob(self, x: Array) -> Array:
        return self._blend(self._each(lambda part, x: part.log_prob(x), x))

    def log_shares(self, starts: Array, stops: Array) -> Array:
        return self._blend(self._each(lambda part, *ends: part.log_shares(*ends), starts, stops))


class _ZeroInflatedWindow(_MixtureWindow):
    """A zero-inflated family's window, as that of a mixture of 0 and the base."""

    def __init__(self, base: ZeroInflated, low: Array | None, high: Array | None) -> None:
        self.base = base
        # This bypasses Mixture's checks, which refuse a point mass alongside a density.
        arguments = base._weights(), [Bernoulli(0.0)._as_arrays(), base.base]
        super().__init__(_rebuild(Mixture, ("weights", "components"), arguments), low, high)

    def log_prob(self, x: Array) -> Array:
        if self.base.discrete:
            return super().log_prob(x)
        zero, rest = self.parts
        inner = stop_gradient(self.base.base.support.interior())
        density = jnp.where(x == 0, -jnp.inf, rest.log_prob(jnp.where(x == 0, inner, x)))
        return self._blend(stack(zero.log_prob(x), density))


def _window(base: Distribution, low: Array | None, high: Array | None) -> _Window:
    if type(base) is Mixture:
        return _MixtureWindow(base, low, high)
    if type(base) is ZeroInflated:
        return _ZeroInflatedWindow(base, low, high)
    tail = tail_type(base)
    return _TailWindow(base, low, high, tail) if tail else _SubtractedWindow(base, low, high)


class Truncated(_Restricted):
    """A distribution conditioned on lying from `low` to `high`, ends included.

    The interval may lie far in a tail. Where half the digits would be lost, results are NaN.

    Args:
        base: The scalar distribution before truncation.
        low: The lower bound, or None for no bound.
        high: The upper bound, or None for no bound.

    Example:
        >>> from pmle.dist import Exponential
        >>> round(float(Truncated(Exponential(1.0), low=2.0).log_prob(5.0)), 3)
        -3.0
    """

    def _window(self) -> _Window:
        family = self._as_arrays()
        return _window(family.base, family.low, family.high)

    def _log_shares(self, starts: Array, stops: Array) -> Array:
        window, (low, high) = self._window(), self._ends
        ends = jnp.where(starts < low, low, starts), jnp.where(stops > high, high, stops)
        return nan_unless(window.accurate, window.log_shares(*ends))

    def log_prob(self, x: Value) -> Array:
        window, (low, high) = self._window(), self._ends
        outside = (x < low) | (x > high)
        value = window.log_prob(jnp.where(outside, stop_gradient(self.support.interior()), x))
        return nan_unless(window.accurate, jnp.where(outside, -jnp.inf, value))

    def _log_tails(self, x: Value) -> tuple[Array, Array]:
        low, high = self._ends
        after = jnp.floor(x) + 1 if self.discrete else x
        starts, stops = generic.stacked(self, low, after), generic.stacked(self, x, high)
        return from_smaller(*self._log_shares(starts, stops))

    def log_prob_between(self, a: Value, b: Value) -> Array:
        return _between(self, generic.stacked(self, as_float(a), as_float(b)))

    def expect(self, f: Callable[[Array], Array]) -> Array:
        family = self._as_arrays()
        if isinstance(family.base, Normalized):
            return family.base._conditioned(*family._ends).expect(f)
        return super().expect(f)

    def quantile(self, q: Value) -> Array:
        if isinstance(self.base, Normalized):
            return self.base._conditioned(*self._ends).quantile(q)
        return nan_unless(self._window().accurate, generic.quantile(self, q))

    def _if_resolved(self, centre: Array, value: Array) -> Array:
        """Return NaN where the density lies too close to a bound for quadrature to resolve it."""
        if self.discrete:
            return value
        least = epsilon() ** _RESOLUTION_POWER
        too_close = [jnp.abs(centre - end) < least * jnp.abs(end) for end in self._ends]
        return nan_unless(~(too_close[0] | too_close[1]), value)

    def variance(self) -> Array:
        mean = self.mean()
        return self._if_resolved(mean, self.expect(lambda x: (x - mean) ** 2))

    def entropy(self) -> Array:
        return self._if_resolved(self.mean(), -self.expect(self.log_prob))

    def mode(self) -> Array:
        if self.discrete:
            mode = generic.mode(self)
            return jnp.where(jnp.isnan(self.log_prob(mode)), jnp.nan, mode)
        return jnp.clip(self.base.mode(), *self._ends)


# The guard of a tail method also serves an interval, whose ends are stacked as one argument.
_between = guarded("log_cdf", lambda family, ends: family._log_shares(ends[:1], ends[1:])[0])


def _clipped_tails(under: Array, over: Array, tails: tuple[Array, Array]) -> tuple[Array, Array]:
    return (
        jnp.where(under, -jnp.inf, jnp.where(over, 0.0, tails[0])),
        jnp.where(under, 0.0, jnp.where(over, -jnp.inf, tails[1])),
    )


class Clipped(_Restricted):
    """A censored (Tobit) outcome: a value beyond `low` or `high` is recorded as that bound.

    At a bound, `log_prob` is the log of the probability of lying at or beyond it.

    Args:
        base: The scalar distribution before censoring.
        low: The lower bound, or None for no bound.
        high: The upper bound, or None for no bound.

    Example:
        >>> from pmle.dist import Normal
        >>> round(float(jnp.exp(Clipped(Normal(0.0, 1.0), low=0.0).log_prob(0.0))), 3)
        0.5
    """

    def log_prob(self, x: Value) -> Array:
        low, high = self._ends
        inside = ~((x <= low) | (x >= high))
        inner = jax.lax.stop_gradient(self.base.support.interior())
        value = jnp.where(inside, self.base.log_prob(jnp.where(inside, x, inner)), -jnp.inf)
        if self.low is not None:
            value = jnp.where(x == low, self.base.log_cdf(low), value)
        if self.high is not None:
            value = jnp.where(x == high, generic.log_below(self.base, high)[1], value)
        return jnp.where((x == low) & (x == high), 0.0, value)

    def _log_tails(self, x: Value) -> tuple[Array, Array]:
        return _clipped_tails(x < self._ends[0], x >= self._ends[1], self.base._log_tails(x))

    def _log_below(self, x: Array) -> tuple[Array, Array]:
        low, high = self._ends
        return _clipped_tails(x <= low, x > high, generic.log_below(self.base, x))

    def quantile(self, q: Value) -> Array:
        return jnp.clip(self.base.quantile(q), *self._ends)

    def sample(self, key: Array, shape: Shape = ()) -> Array:
        return jnp.clip(self.base._broadcast(self.batch_shape).sample(key, shape), *self._ends)

    def expect(self, f: Callable[[Array], Array]) -> Array:
        if self.discrete:
            return generic.expect(self, f)
        ends = self._as_arrays()._ends
        return self.base._broadcast(self.batch_shape).expect(lambda x: f(jnp.clip(x, *ends)))
