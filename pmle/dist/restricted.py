"""Families that confine another to an interval."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pmle.dist import generic
from pmle.dist.base import Distribution, Shape, Value, shape_of
from pmle.dist.bounded import check_ends
from pmle.dist.guards import as_float
from pmle.dist.mixtures import require_family
from pmle.dist.support import Extended, Support, greater, lesser
from pmle.numerics.logspace import from_smaller


class _Restricted(Distribution):
    ranges = {"base": None, "low": Extended(), "high": Extended()}
    _guards_itself = True
    base: Any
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
        low = -math.inf if self.low is None else self.low
        return low, math.inf if self.high is None else self.high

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

    def _valid(self) -> Any:
        return super()._valid() & (self._ends[0] <= self._ends[1])


class Truncated(_Restricted):
    """`base`, given that it lies from `low` to `high`, ends included. None is an open end."""

    def _log_mass(self) -> Array:
        if self.high is None:
            return generic.log_below(self.base, as_float(self._ends[0]))[1]
        if self.low is None:
            return self.base.log_cdf(self.high)
        return self.base.log_prob_between(self.low, self.high)

    def _given(self, log_p: Array) -> Array:
        mass = self._log_mass()
        return jnp.where(jnp.isneginf(mass), jnp.nan, log_p - mass)

    def log_prob(self, x: Value) -> Array:
        low, high = self._ends
        outside = (x < low) | (x > high)
        inner = jax.lax.stop_gradient(self.support.interior())
        value = self.base.log_prob(jnp.where(outside, inner, x))
        return self._given(jnp.where(outside, -jnp.inf, value))

    def _log_tails(self, x: Value) -> tuple[Array, Array]:
        low, high = self._ends
        after = jnp.floor(x) + 1 if self.discrete else x
        starts = generic.stacked(self, low, jnp.where(after < low, low, after), low)
        ends = generic.stacked(self, jnp.where(x > high, high, x), high, high)
        below, above, whole = self.base.log_prob_between(starts, ends)
        return from_smaller(below - whole, above - whole)

    def log_prob_between(self, a: Value, b: Value) -> Array:
        family = self._as_arrays()
        (low, high), a, b = family._ends, as_float(a), as_float(b)
        ends = jnp.where(a < low, low, a), jnp.where(b > high, high, b)
        return family._given(family.base.log_prob_between(*ends))

    def mode(self) -> Array:
        if self.discrete:
            return generic.mode(self)
        return jnp.clip(self.base.mode(), *self._ends)


def _piled(under: Array, over: Array, tails: tuple[Array, Array]) -> tuple[Array, Array]:
    return (
        jnp.where(under, -jnp.inf, jnp.where(over, 0.0, tails[0])),
        jnp.where(under, 0.0, jnp.where(over, -jnp.inf, tails[1])),
    )


class Clipped(_Restricted):
    """`base`, with values beyond `low` or `high` recorded as that end (a Tobit outcome).

    At an end, `log_prob` is the log of the mass piled there.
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
        return _piled(x < self._ends[0], x >= self._ends[1], self.base._log_tails(x))

    def _log_below(self, x: Array) -> tuple[Array, Array]:
        return _piled(x <= self._ends[0], x > self._ends[1], generic.log_below(self.base, x))

    def quantile(self, q: Value) -> Array:
        return jnp.clip(self.base.quantile(q), *self._ends)

    def sample(self, key: Array, shape: Shape = ()) -> Array:
        return jnp.clip(self.base._broadcast(self.batch_shape).sample(key, shape), *self._ends)

    def expect(self, f: Callable[[Array], Array]) -> Array:
        if self.discrete:
            return generic.expect(self, f)
        ends = self._as_arrays()._ends
        return self.base._broadcast(self.batch_shape).expect(lambda x: f(jnp.clip(x, *ends)))
