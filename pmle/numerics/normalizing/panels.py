"""The integral over one *panel*, which is a range of distances to one side of an anchor.

Distances keep their digits where places would not. A panel that touches its anchor is integrated in
the distance, and any other in its logarithm, so few of them span many orders of magnitude. Floats
reach neither infinity nor a singular anchor, so the last stretch there is taken for a power law.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient
from scipy.interpolate import BarycentricInterpolator
from scipy.special import expit

from pmle.numerics.logspace import log_sum_exp
from pmle.numerics.normalizing.integrand import Integrand

_POWER_RATIO = 8.0
"""A power law's exponent comes from two distances in this ratio."""
_LEAST_RATE = 1e-3
"""A mass that falls off as a smaller power of the distance is taken to diverge."""
_CHECKS = 12
"""The points within a panel at which the polynomial through its nodes is compared with f."""
_PROBE_STEP, _PROBES = 1.75, 20
"""More such points go towards an anchor or infinity, this far apart in the log of the distance."""
_SAME_BEND = 0.2
"""Two parabolas whose curvatures differ by less than this share are the same."""
DIVERGENT = 200.0
"""In nats. An error so far above the mass stands for a power law that has no integral."""
NEGLIGIBLE = 60.0
"""In nats. Terms so far below a sum get no derivative, since a formula's may overflow there."""


class Rule(NamedTuple):
    """A quadrature rule on [0, 1]."""

    nodes: np.ndarray
    weights: np.ndarray


def _gauss(count: int) -> Rule:
    nodes, weights = np.polynomial.legendre.leggauss(count)
    return Rule((nodes + 1) / 2, weights / 2)


def _tanh_sinh(count: int) -> Rule:
    u, step = np.linspace(-3, 3, count, retstep=True)
    y = np.pi * np.sinh(u)
    return Rule(expit(y), step * np.pi * np.cosh(u) * expit(y) * expit(-y))


GAUSS = _gauss(16)
TANH_SINH = _tanh_sinh(65)
"""Its nodes crowd to both ends, so it keeps the digits of a steep tail of negligible mass too."""


def leading(values: np.ndarray, like: Array) -> Array:
    """A vector along a new first axis of `like`."""
    # JAX remembers an array's converted form whatever the precision, so it is given a copy.
    return jnp.asarray(values.copy()).reshape((-1,) + (1,) * like.ndim)


def take(array: Array, index: Array) -> Array:
    """`array[index]` along axis 0, for each integral of the batch. `index` may have more axes."""
    array = jnp.expand_dims(array, tuple(range(1, index.ndim + 2 - array.ndim)))
    return jnp.take_along_axis(array, index[None], axis=0, mode="clip")[0]


def _floats() -> jnp.finfo:
    return jnp.finfo(jnp.result_type(float))


def farthest() -> float:
    """The largest distance that is looked at. Its cube is finite."""
    return float(_floats().max) ** 0.3


def resolution(place: Array) -> Array:
    """The least distance from a place that has enough digits to say how f behaves there."""
    return _floats().eps ** 0.75 * jnp.abs(place) + float(_floats().tiny) ** 0.33


class Panel(NamedTuple):
    """The places `anchor + side * distance`, for distances from `near` to `far`."""

    anchor: Array
    side: Array
    near: Array
    far: Array
    is_linear: Array
    """Whether it is integrated in the distance itself."""

    @property
    def is_power(self) -> Array:
        """Whether it ends in a power law."""
        return jnp.isinf(self.far) | ((self.near == 0) & ~self.is_linear)

    def _span(self) -> tuple[Array, Array]:
        """The distances between which a rule applies, which leaves out any power law."""
        is_outer = jnp.isinf(self.far)
        far = jnp.where(is_outer, self.near * _POWER_RATIO, self.far)
        return jnp.where(self.is_power & ~is_outer, far / _POWER_RATIO, self.near), far

    def place(self, distance: Array) -> tuple[Array, Array]:
        """The place at a distance, which is never the anchor, and its distance after rounding."""
        least = stop_gradient(2 * _floats().eps * jnp.abs(self.anchor) + _floats().tiny)
        distance += stop_gradient(jnp.maximum(least - distance, 0.0))
        # Written as a maximum, the sum and the difference cannot be cancelled by the compiler.
        x = jnp.maximum(self.anchor + self.side * distance, -jnp.inf)
        return x, distance + stop_gradient(self.side * (x - self.anchor) - distance)

    def points(self, fractions: np.ndarray) -> tuple[Array, Array]:
        """The places at these fractions of the span, and the log of the place's rate of change."""
        (near, far), t = self._span(), leading(fractions, self.near)
        base = jnp.where(self.is_linear, far, near)
        length = jnp.where(self.is_linear, far - near, jnp.log1p((far - base) / base))
        growth = jnp.exp(jnp.where(self.is_linear, 0.0, length) * t)
        x, distance = self.place(jnp.where(self.is_linear, near + length * t, near * growth))
        return x, jnp.log(length) + jnp.log(jnp.where(self.is_linear, 1.0, distance))

    def _nodes(self, rule: Rule) -> tuple[Array, Array]:
        """A rule's places and log weights. Two follow for the power law, weighted by distance."""
        x, log_slopes = self.points(rule.nodes)
        near, far = self._span()
        is_outer = jnp.isinf(self.far)
        ends = jnp.stack([jnp.where(is_outer, near, far), jnp.where(is_outer, far, near)])
        at_ends, distances = self.place(jnp.where(self.is_power, ends, far))
        log_weights = log_slopes + leading(np.log(rule.weights), near)
        return jnp.concatenate([x, at_ends]), jnp.concatenate([log_weights, jnp.log(distances)])

    def _rate(self, terms: Array, log_weights: Array) -> Array:
        """How fast the mass of the power law falls with the log of the distance, or else 1."""
        seen = self.is_power & jnp.isfinite(terms[-2] + terms[-1])
        drop, step = terms[-2] - terms[-1], jnp.abs(log_weights[-2] - log_weights[-1])
        return jnp.where(seen, drop, 1.0) / jnp.where(seen, step, 1.0)

    def _sum(self, terms: Array, rate: Array) -> Array:
        """The rule's terms and the power law, which is left out if it has no integral."""
        falls = rate > _LEAST_RATE
        rest = terms[-1] - jnp.log(jnp.where(falls, rate, 1.0))
        rest = jnp.where(self.is_power & falls, rest, -jnp.inf)
        return log_sum_exp(jnp.concatenate([terms[:-2], rest[None]]), 0)

    def log_mass(self, f: Integrand, rule: Rule, safe: Array, floor: Array | None = None) -> Array:
        """The log of the integral, in which terms below `floor` have no derivative.

        By default those are the `NEGLIGIBLE` ones. At `safe`, f has finite derivatives.
        """
        x, log_weights = self._nodes(rule)
        plain = _or_nothing(stop_gradient(f)(stop_gradient(x)) + stop_gradient(log_weights))
        floor = plain.max(axis=0) - NEGLIGIBLE if floor is None else floor
        counts = plain > floor
        terms = jnp.where(counts, f(jnp.where(counts, x, safe)) + log_weights, plain)
        return self._sum(terms, self._rate(terms, log_weights))

    def rounding(self) -> Array:
        """About the relative error in its distances, which splitting it cannot reduce."""
        near, far = self._span()
        return _floats().eps / 4 * jnp.abs(self.anchor) / jnp.where(self.is_linear, far, near)

    def assess(self, f: Integrand, may_overflow: Array) -> tuple[Array, Array, Array]:
        """The logs of the integral by `GAUSS` and of a bound on its error, and its best node.

        The bound is how far f is from the rule's polynomial or the power law, which is usually far
        more than the rule's error. NaN in f makes it NaN, unless the formula `may_overflow`.
        """
        nodes, log_weights = self._nodes(GAUSS)
        count, is_outer, (near, far) = len(GAUSS.nodes), jnp.isinf(self.far), self._span()
        checks, check_weights, polynomial = _checks()
        at_checks, check_slopes = self.points(checks)
        steps = leading(_PROBE_STEP * np.arange(1, _PROBES + 1), near)
        probes = jnp.where(is_outer, far * jnp.exp(steps), near * jnp.exp(-steps))
        at_probes, distances = self.place(probes)
        values = f(jnp.concatenate([nodes, at_checks, at_probes]))
        terms = values[: count + 2] + log_weights
        is_broken = (~(terms[:count] < jnp.inf)).any(axis=0) & ~may_overflow
        terms = _or_nothing(terms)
        rate = self._rate(terms, log_weights)
        log_mass = self._sum(terms, rate)

        inner = values[count + 2 : -_PROBES] + check_slopes
        heights = terms[:count] - leading(np.log(GAUSS.weights), near)
        outer = jnp.where(self.is_power, values[-_PROBES:] + jnp.log(distances), -jnp.inf)
        top = jnp.concatenate([heights, _or_nothing(inner), _or_nothing(outer)]).max(axis=0)
        top = jnp.where(jnp.isfinite(top), top, 0.0)
        fitted = jnp.tensordot(polynomial.copy(), jnp.exp(heights - top), 1, precision="highest")
        if_linear, otherwise = (leading(each, near) for each in check_weights)
        weights = jnp.where(self.is_linear, if_linear, otherwise)
        law = terms[-1] - rate * jnp.abs(jnp.log(distances) - log_weights[-1])
        law = jnp.where(self.is_power, jnp.exp(law - top), 0.0)
        error = _total(weights * (jnp.exp(inner - top) - fitted))
        error += _total(_PROBE_STEP * (jnp.exp(outer - top) - law))

        # A panel that is too close to its anchor to be resolved had better be negligible.
        too_close = jnp.where(self.is_linear, far, near) < resolution(self.anchor)
        log_error = jnp.where(too_close, jnp.fmax(log_mass, top), jnp.log(error) + top)
        unbounded = jnp.where(is_outer, jnp.inf, top + 2 * DIVERGENT)
        log_error = jnp.maximum(log_error, _hidden_peak(heights))
        log_error = jnp.where(rate > _LEAST_RATE, log_error, unbounded)
        best = take(nodes, jnp.argmax(terms[:count], axis=0))
        return log_mass, jnp.where(is_broken, jnp.nan, log_error), best


def _hidden_peak(heights: Array) -> Array:
    """The top of a parabola through three nodes, if that is far above all the nodes; else -inf.

    A peak between nodes may leave them all negligible, and still show in their logarithms.
    """
    t = leading(GAUSS.nodes, heights[0])
    slopes = jnp.diff(heights, axis=0) / jnp.diff(t, axis=0)
    bends = jnp.diff(slopes, axis=0) / (t[2:] - t[:-2])
    places = (t[:-2] + t[1:-1] - slopes[:-1] / bends) / 2
    tops = heights[:-2] + (places - t[:-2]) * (slopes[:-1] + bends * (places - t[1:-1]))
    is_near = (places > t[:-2].at[0].set(0)) & (places < t[2:].at[-1].set(1))
    # Beside a cliff a parabola overshoots, so the nodes must turn, or a fourth must lie on it too.
    agree = jnp.abs(jnp.diff(bends, axis=0)) < _SAME_BEND * jnp.abs(bends[1:])
    is_credible = ((slopes[:-1] > 0) & (slopes[1:] < 0)) | jnp.concatenate([agree[:1], agree])
    is_hidden = is_near & is_credible & (tops > heights.max(axis=0) + 1)
    return _or_nothing(jnp.where(is_hidden, tops, -jnp.inf)).max(axis=0)


def _or_nothing(terms: Array) -> Array:
    """The terms, with no mass where a formula gave NaN or infinity."""
    return jnp.where(terms < jnp.inf, terms, -jnp.inf)


def _total(residuals: Array) -> Array:
    """The sum of their sizes. Formulas fail at extreme points, which then say nothing."""
    return jnp.where(jnp.isfinite(residuals), jnp.abs(residuals), 0.0).sum(axis=0)


@functools.cache
def _checks() -> tuple[np.ndarray, tuple[np.ndarray, np.ndarray], np.ndarray]:
    """The fractions at which a panel is checked, and the matrix that interpolates there.

    Between those are their weights in a linear panel, which also looks close to its anchor, and in
    any other.
    """
    across = (1 - np.cos(np.linspace(0, np.pi, _CHECKS))) / 2
    across = np.clip(across, 1e-100, 1 - 1e-12)
    close = np.exp(-_PROBE_STEP * np.arange(3, _PROBES + 3))
    even = np.full(_CHECKS, 1 / _CHECKS)
    weights = np.append(even, _PROBE_STEP * close), np.append(even, 0 * close)
    fractions = np.append(across, close)
    basis = BarycentricInterpolator(GAUSS.nodes, np.eye(len(GAUSS.nodes)))
    return fractions, weights, basis(fractions)
