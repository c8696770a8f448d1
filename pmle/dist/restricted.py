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
from pmle.numerics.logspace import log1m_exp


class _Restricted(Distribution):
    ranges = {"base": None, "low": Extended(), "high": Extended()}
    guards_itself = True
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

    def valid(self) -> Any:
        return super().valid() & (self._ends[0] <= self._ends[1])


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

    def _tail(self, x: Array, upper: bool) -> Array:
        low, high = self._ends
        below = self._given(self.base.log_prob_between(low, jnp.where(x > high, high, x)))
        after = jnp.floor(x) + 1 if self.discrete else x
        above = self._given(self.base.log_prob_between(jnp.where(after < low, low, after), high))
        own, other = (above, below) if upper else (below, above)
        return jnp.where(own > other, log1m_exp(jnp.where(own > other, other, -1.0)), own)

    def log_cdf(self, x: Value) -> Array:
        return self._tail(x, upper=False)

    def log_sf(self, x: Value) -> Array:
        return self._tail(x, upper=True)

    def log_prob_between(self, a: Value, b: Value) -> Array:
        family = self.as_arrays()
        (low, high), a, b = family._ends, as_float(a), as_float(b)
        ends = jnp.where(a < low, low, a), jnp.where(b > high, high, b)
        return family._given(family.base.log_prob_between(*ends))

    def mode(self) -> Array:
        if self.discrete:
            return generic.mode(self)
        return jnp.clip(self.base.mode(), *self._ends)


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

    def log_cdf(self, x: Value) -> Array:
        low, high = self._ends
        return jnp.where(x < low, -jnp.inf, jnp.where(x >= high, 0.0, self.base.log_cdf(x)))

    def log_sf(self, x: Value) -> Array:
        low, high = self._ends
        return jnp.where(x < low, 0.0, jnp.where(x >= high, -jnp.inf, self.base.log_sf(x)))

    def log_below(self, x: Array) -> tuple[Array, Array]:
        """log P(X < x) and log P(X >= x)."""
        (low, high), (below, onwards) = self._ends, generic.log_below(self.base, x)
        return (
            jnp.where(x <= low, -jnp.inf, jnp.where(x > high, 0.0, below)),
            jnp.where(x <= low, 0.0, jnp.where(x > high, -jnp.inf, onwards)),
        )

    def quantile(self, q: Value) -> Array:
        return jnp.clip(self.base.quantile(q), *self._ends)

    def sample(self, key: Array, shape: Shape = ()) -> Array:
        return jnp.clip(self.base.broadcast(self.batch_shape).sample(key, shape), *self._ends)

    def expect(self, f: Callable[[Array], Array]) -> Array:
        if self.discrete:
            return generic.expect(self, f)
        ends = self.as_arrays()._ends
        return self.base.broadcast(self.batch_shape).expect(lambda x: f(jnp.clip(x, *ends)))
