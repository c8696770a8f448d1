"""Numerical fallbacks for the methods that a scalar family does not define itself.

Quantiles come from bisection on the CDF, with derivatives by the implicit function theorem, and
draws come from inversion. Expectations are sums for a discrete family, and adaptive Gauss-Legendre
quadrature after a change of variable for a continuous one.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient
from jax.typing import ArrayLike

from pmle.dist.guards import as_float, jit_if_builtin, nan_unless
from pmle.dist.support import is_traced
from pmle.errors import ModelError
from pmle.numerics.arrays import PyTree
from pmle.numerics.inversion import first_true
from pmle.numerics.logspace import log_diff_exp, log_sum_exp, sigmoid
from pmle.numerics.quadrature import panel_integrals, refine

if TYPE_CHECKING:
    from pmle.dist.base import Distribution

# A sum over outcomes may have this many terms across the batch, which bounds its memory.
MOST_TERMS = 20_000_000
# A sum whose limits are traced needs a static length, and takes this many terms.
TRACED_TERMS = 4096
# An interval is integrated directly if the log tails at its ends differ by less than the first, and
# its width is below the second as a fraction of its distance from the support's bounds.
_NARROW_LOG_GAP, _NARROW_WIDTH = 1e-4, 1e-2
# A step of a discrete CDF counts as reaching q if it is within this many rounding errors of it.
_STEP_TOLERANCE = 64
# Tails below this power of the smallest float (1e-200 in float64) are left out of expectations.
_NEGLIGIBLE_TAIL_POWER = 0.65
# A sum or an integral has converged if its relative remainder is below this power of epsilon.
_SUM_TOLERANCE_POWER, _INTEGRAL_TOLERANCE_POWER = 0.75, 0.5
# A bound this many interquartile ranges from the median is ignored, since it would cost accuracy.
_DISTANT_BOUND = 1e3
# Quadrature stays this power of epsilon away from a bound, relative to the bound's size, so that
# the distance to the bound keeps some significant digits.
_MIN_GAP_POWER = 0.55
# The transformed variable y stays within the floats' log range divided by this, so that exp(2 y) is
# finite and a variance can be computed.
_LOG_RANGE_DIVISOR = 2.1


def log_below(family: Distribution, x: Array) -> tuple[Array, Array]:
    """log P(X < x) and log P(X >= x)."""
    if hasattr(family, "_log_below"):
        return family._log_below(x)
    return family._log_tails(jnp.ceil(x) - 1 if family.discrete else x)


def stacked(family: Distribution, *values: ArrayLike) -> Array:
    """Stack values on a new axis before the batch, so that one compiled call serves them all."""
    shape = jnp.broadcast_shapes(family.batch_shape, *map(jnp.shape, values))
    return jnp.stack([jnp.broadcast_to(as_float(value), shape) for value in values])


@jit_if_builtin()
def log_prob_between(family: Distribution, a: Array, b: Array) -> Array:
    """log P(a <= X <= b), as a difference in the smaller tail, or by quadrature if that cancels."""
    if hasattr(family, "_log_below"):
        (below, onwards), (upto, beyond) = family._log_below(a), family._log_tails(b)
    else:
        ends = stacked(family, jnp.ceil(a) - 1 if family.discrete else a, b)
        (below, upto), (onwards, beyond) = family._log_tails(ends)
    left = upto < onwards
    whole, part = jnp.where(left, upto, onwards), jnp.where(left, below, beyond)
    value = log_diff_exp(whole, part)
    if not (family.discrete or family._guards_itself):
        room = jnp.minimum(a - family.support.low, family.support.high - b)
        narrow = (whole - part < _NARROW_LOG_GAP) & (a < b) & (b - a < _NARROW_WIDTH * room)
        start = jnp.where(narrow, a, stop_gradient(family.support.interior()))
        width = jnp.where(narrow, b - a, 0.0)
        # These are the nodes of the two-point Gauss-Legendre rule.
        nodes = stacked(family, *(start + width * (0.5 + side / 12**0.5) for side in (-1, 1)))
        integral = log_sum_exp(family.log_prob(nodes), 0) + jnp.log(
            jnp.where(narrow, width / 2, 1.0)
        )
        value = jnp.where(narrow, integral, value)
    return jnp.where(jnp.isnan(upto) | jnp.isnan(below), jnp.nan, value)


@jit_if_builtin()
def _search(family: Distribution, log_p: Array, upper: Array) -> Array:
    """Find where the lower (or upper) tail has probability exp(log_p), with no derivative."""
    family, log_p = stop_gradient((family, log_p))
    shape = jnp.broadcast_shapes(log_p.shape, jnp.shape(upper), family.batch_shape)
    low, high = (
        jnp.broadcast_to(as_float(end), shape) for end in (family.support.low, family.support.high)
    )
    slack = _STEP_TOLERANCE * jnp.finfo(log_p.dtype).eps * (1 - log_p) if family.discrete else 0.0

    def reached(x: Array) -> Array:
        cdf, sf = family._log_tails(x)
        holds = jnp.where(upper, sf <= log_p + slack, cdf >= log_p - slack)
        # A formula overflows to NaN only at an extreme x, whose size then identifies the tail.
        return jnp.where(jnp.isnan(jnp.where(upper, sf, cdf)), x > 1, holds)

    found = first_true(reached, low, high)
    found = jnp.where(jnp.abs(found) < jnp.finfo(found.dtype).tiny, 0.0, found)
    return jnp.round(found) if family.discrete else found


def quantile(family: Distribution, q: Array) -> Array:
    """Invert the CDF."""
    upper = q > 0.5
    log_p = jnp.log(jnp.where(upper, 1 - q, q))
    x = _search(family, log_p, upper)
    if family.discrete:
        return x
    return at_tail(family, log_p, upper, x)


@jax.custom_jvp
def at_tail(family: Distribution, log_p: Array, upper: Array, x: Array) -> Array:
    """x, with the derivatives that it has as the point where a tail equals exp(log_p)."""
    return x


@at_tail.defjvp
def _(
    primals: tuple[Distribution, Array, Array, Array], tangents: tuple[PyTree, ...]
) -> tuple[Array, Array]:
    family, log_p, upper, _ = primals
    x = at_tail(*primals)
    _, shift = jax.jvp(
        lambda moved: jnp.where(upper, *moved._log_tails(x)[::-1]), (family,), (tangents[0],)
    )
    return x, jnp.where(upper, 1, -1) * jnp.exp(log_p - family.log_prob(x)) * (shift - tangents[1])


def open_uniform(key: Array, shape: tuple[int, ...]) -> Array:
    """Uniform draws that are never 0 or 1."""
    return jax.random.uniform(key, shape, minval=jnp.finfo(jnp.result_type(float)).eps / 2)


def sample(family: Distribution, key: Array, shape: tuple[int, ...]) -> Array:
    """Draw by inversion."""
    return family.quantile(open_uniform(key, shape + family.batch_shape))


def expect(family: Distribution, f: Callable[[Array], Array]) -> Array:
    """E[f(X)] for a scalar family."""
    return (_sum if family.discrete else _integrate)(family, f)


def weighted(weights: Array, values: Array) -> Array:
    """weights * values, aligned on the leading axes, where 0 times NaN or infinity is 0."""
    weights = weights.reshape(weights.shape + (1,) * (values.ndim - weights.ndim))
    return weights * jnp.where((weights == 0) & ~jnp.isfinite(values), 0.0, values)


def _log_negligible() -> float:
    return _NEGLIGIBLE_TAIL_POWER * math.log(jnp.finfo(jnp.result_type(float)).tiny)


def _outcomes(family: Distribution) -> tuple[Array, bool]:
    """Return a discrete family's values along axis 0, and whether they are its whole support."""
    low, high = family.support.low, family.support.high
    whole = not is_traced(low, high) and np.max(np.subtract(high, low)) < TRACED_TERMS
    if not whole:
        cut = as_float(_log_negligible())
        sides = np.reshape([False, True], (2,) + (1,) * len(family.batch_shape))
        low, high = _search(family._as_arrays(), cut, sides)
    if is_traced(low, high):
        count = TRACED_TERMS
    else:
        count = int(min(np.max(np.subtract(high, low)), MOST_TERMS)) + 1
        if count * math.prod(family.batch_shape) > MOST_TERMS:
            raise ModelError(f"expect would have to sum more than {MOST_TERMS:,} terms")
    steps = jnp.arange(count).reshape((-1,) + (1,) * len(family.batch_shape))
    return jnp.broadcast_to(as_float(low), family.batch_shape) + steps, bool(whole)


def mode(family: Distribution) -> Array:
    """The most probable value of a discrete family."""
    x, _ = _outcomes(family)
    return jnp.take_along_axis(x, jnp.argmax(family.log_prob(x), axis=0)[None], axis=0)[0]


def _sum(family: Distribution, f: Callable[[Array], Array]) -> Array:
    x, whole = _outcomes(family)
    mass = jnp.exp(family.log_prob(x))
    # f receives floats, since 2 ** x would overflow in integers, unless it uses x as an index.
    try:
        values = jax.vmap(f)(x)
    except (TypeError, IndexError):
        values = jax.vmap(f)(x.astype(int))
    terms = weighted(mass, as_float(values))
    total = terms.sum(axis=0)
    if whole:
        return total
    rest = jnp.where(x[-1] >= family.support.high, 0.0, 1.0)
    small = jnp.finfo(total.dtype).eps ** _SUM_TOLERANCE_POWER
    converged = jnp.abs(weighted(rest, terms[-1])) <= small * jnp.abs(terms).sum(axis=0)
    covered = jnp.exp(family.log_sf(x[-1])) < small
    return nan_unless(converged & (weighted(as_float(covered), jnp.ones_like(total)) > 0), total)


class _ChangeOfVariable:
    """A smooth map from the real line onto a support: a sigmoid, an exponential or a sinh.

    It removes singularities at the bounds, and makes heavy tails decay exponentially.
    """

    def __init__(self, family: Distribution, centre: Array, spread: Array) -> None:
        low, high = as_float(family.support.low), as_float(family.support.high)
        self.has_low = centre - low < _DISTANT_BOUND * spread
        self.has_high = high - centre < _DISTANT_BOUND * spread
        self.low, self.high = jnp.where(self.has_low, low, 0.0), jnp.where(self.has_high, high, 0.0)
        self.centre, self.spread = centre, spread

    def _choose(self, both: Array, above: Array, below: Array, free: Array) -> Array:
        return jnp.where(
            self.has_low,
            jnp.where(self.has_high, both, above),
            jnp.where(self.has_high, below, free),
        )

    def forward(self, y: Array) -> Array:
        rising = jnp.exp(jnp.where(self.has_high, 0.0, y))
        falling = jnp.exp(jnp.where(self.has_low, 0.0, -y))
        width = self.high - self.low
        both = jnp.where(y < 0, self.low + width * sigmoid(y), self.high - width * sigmoid(-y))
        free = self.centre + self.spread * (rising - falling) / 2
        return self._choose(both, self.low + rising, self.high - falling, free)

    def inverse(self, x: Array) -> Array:
        info = jnp.finfo(x.dtype)

        def log_gap(gap: Array, end: Array) -> Array:
            least = info.tiny**0.5 + info.eps**_MIN_GAP_POWER * jnp.abs(end)
            return jnp.log(jnp.maximum(gap, least))

        above, below = log_gap(x - self.low, self.low), -log_gap(self.high - x, self.high)
        y = self._choose(above + below, above, below, jnp.arcsinh((x - self.centre) / self.spread))
        limit = -math.log(info.tiny) / _LOG_RANGE_DIVISOR
        return jnp.clip(y, -limit, limit)


def _initial_edges(family: Distribution) -> Array:
    """Quantiles from far in one tail to far in the other, with the quartiles in the middle."""
    logs = np.concatenate([-np.geomspace(-_log_negligible(), 2.0, 20), np.log([0.25])])
    shape = (-1,) + (1,) * len(family.batch_shape)
    log_p = as_float(np.concatenate([logs, np.log([0.5]), logs[::-1]])).reshape(shape)
    return _search(family, log_p, (jnp.arange(len(log_p)) > len(logs)).reshape(shape))


def _integrate(family: Distribution, f: Callable[[Array], Array]) -> Array:
    family = family._as_arrays()
    quantiles = _initial_edges(family)
    middle = len(quantiles) // 2
    interquartile_range = quantiles[middle + 1] - quantiles[middle - 1]
    change = _ChangeOfVariable(family, quantiles[middle], interquartile_range)

    def values(x: Array) -> Array:
        return as_float(jax.vmap(f)(x))

    def integrand(y: Array) -> Array:
        y = jnp.broadcast_to(y, (len(y), *family.batch_shape))
        x, slope = jax.jvp(change.forward, (y,), (jnp.ones_like(y),))
        return weighted(jnp.exp(family.log_prob(x) + jnp.log(slope)), values(x))

    @jax.jit
    def run() -> Array:
        start = stop_gradient(change.inverse(quantiles))
        edges = refine(lambda y: stop_gradient(integrand(y)), start)
        panels = panel_integrals(integrand, edges[:-1], edges[1:])
        # The mass beyond the outer edges is negligible, or else lies at a bound of the support.
        ends = change.forward(edges[jnp.array([0, -1])])
        cdf, sf = family._log_tails(ends)
        mass = jnp.exp(jnp.stack([cdf[0], sf[1]]))
        beyond = weighted(mass, values(ends))
        unaccounted = weighted(as_float(~jnp.stack([change.has_low, change.has_high])), beyond)
        small = jnp.finfo(panels.dtype).eps ** _INTEGRAL_TOLERANCE_POWER
        converged = jnp.abs(unaccounted).sum(axis=0) <= small * jnp.abs(panels).sum(axis=0)
        return nan_unless(converged, panels.sum(axis=0) + beyond.sum(axis=0))

    return run()
