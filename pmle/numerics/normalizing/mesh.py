"""Cover a range with panels, by splitting the least accurate until all are good enough.

The search has no derivatives. The integral is then taken again on the panels that it found, which
follow their anchors, and that is what JAX differentiates.
"""

import enum
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient

from pmle.numerics.compiling import jit_anywhere
from pmle.numerics.logspace import log_sum_exp
from pmle.numerics.normalizing import anchors as anchoring
from pmle.numerics.normalizing import dense
from pmle.numerics.normalizing.integrand import Integrand
from pmle.numerics.normalizing.panels import (
    DIVERGENT,
    GAUSS,
    NEGLIGIBLE,
    Panel,
    farthest,
    leading,
    resolution,
    take,
)

_AIM_POWER, _ACCEPTED_POWER = 0.6, 0.4
"""Powers of epsilon. The bound on the error should be 4e-10 of the integral, and may be 5e-7."""
_END_RATIO = 64.0
"""A panel that touches its anchor or infinity is split at this ratio to its other end."""
_SINGULAR_DROP = 1e-3
"""In nats. If f falls by this much right beside an anchor, it is singular there."""
_LAST_STRETCH = 0.9
"""From this share of the way to where a formula overflows, there should be no mass."""
_SCALES = 64
"""At this many distances, an infinite side is searched for the scale on which its mass lies."""

_LEAST_PANELS, _PANELS_PER_SWITCH, _MOST_SWITCHES = 56, 8, 64
_PANELS_PER_ANCHOR, _STEPS_OF_A_COUNTER, _LONGEST_TABLE = 3, 32, 2048


class Outcome(enum.IntEnum):
    """How the search for panels ended."""

    ACCURATE = 0
    UNDEFINED = enum.auto()
    """The function is NaN or infinite somewhere, or the bounds are out of order."""
    DIVERGENT = enum.auto()
    INACCURATE = enum.auto()


class Mesh(NamedTuple):
    """The panels along axis 0 in no order, and the integral over them."""

    panels: Panel
    half: Array
    """Which half of a stretch between anchors each lies in, counted upwards; -1 if it is spare."""
    safe: Array
    """A point where f has much of its mass."""
    log_total: Array
    """NaN unless the outcome is `ACCURATE`."""
    outcome: Array

    def densely(self, f: Integrand) -> Array:
        """The `log_total` from many more points on the same panels."""
        return dense.log_total(f, self.panels, (self.half >= 0).sum(axis=0), self.safe)


class _Found(NamedTuple):
    """What the search knows of each panel."""

    half: Array
    near: Array
    far: Array
    log_mass: Array
    log_error: Array
    best: Array
    urgency: Array
    """The log of the error, or -inf if splitting the panel would not help."""


def default_panels(f: Integrand) -> int:
    """How many panels to allow, which compiled code must know beforehand."""
    switches = f.graph.switches
    count = min(sum(switch.size for switch in switches), _MOST_SWITCHES)
    steps = 0
    if any(switch.kind == "counter" for switch in switches):
        steps = int(np.clip(f.graph.longest_table, _STEPS_OF_A_COUNTER, _LONGEST_TABLE))
    return _LEAST_PANELS + _PANELS_PER_SWITCH * count + _PANELS_PER_ANCHOR * steps


def _halves(places: Array) -> tuple[Array, Array, Array]:
    """The anchor, side and length of both halves of each stretch between anchors.

    An infinite stretch belongs wholly to its finite end, and its other half has length 0.
    """
    lower, upper = places[:-1], places[1:]
    finite = jnp.isfinite(lower), jnp.isfinite(upper)
    lower, upper = jnp.where(finite[0], lower, 0.0), jnp.where(finite[1], upper, 0.0)
    lengths = [
        jnp.where(own, jnp.where(other, upper / 2 - lower / 2, jnp.inf), 0.0)
        for own, other in (finite, finite[::-1])
    ]
    sides = [jnp.ones_like(lower), -jnp.ones_like(lower)]
    anchor, side, length = (
        jnp.stack(pair, axis=1).reshape(-1, *lower.shape[1:])
        for pair in ([lower, upper], sides, lengths)
    )
    return anchor, side, length


def _is_singular(f: Integrand, anchor: Array, side: Array) -> Array:
    """Whether f rises without limit towards each anchor from this side."""
    closer, farther = f(anchor + side * resolution(anchor) * leading(np.array([0.5, 2.0]), anchor))
    return (closer > farther + _SINGULAR_DROP) | ~(closer < jnp.inf)


def _scale(f: Integrand, anchor: Array, side: Array) -> Array:
    """About how far from an anchor the mass of an infinite side lies."""
    least = jnp.log(_END_RATIO * resolution(anchor))
    logs = least + (np.log(farthest()) - least) * leading(np.linspace(0, 1, _SCALES), anchor)
    masses = f(anchor + side * jnp.exp(logs)) + logs
    return jnp.exp(take(logs, jnp.argmax(jnp.where(masses < jnp.inf, masses, -jnp.inf), axis=0)))


def _search(f: Integrand, places: Array, stretches: Array, room: int) -> tuple[_Found, Array]:
    """The panels, and for each half of a stretch whether f is singular at its anchor."""
    anchor, side, length = _halves(places)
    singular, may_overflow = _is_singular(f, anchor, side), jnp.isinf(places[-1] - places[0])
    unbounded = jnp.stack([jnp.ones_like(stretches), 2 * stretches - 2])
    scales = _scale(f, take(anchor, unbounded), take(side, unbounded))
    slots, pair = leading(np.arange(room), stretches), leading(np.arange(2), stretches)
    aim = _AIM_POWER * np.log(jnp.finfo(places.dtype).eps)

    def goes_on(found: _Found, step: Array) -> Array:
        worst = found.urgency.max(axis=0)
        wanted = (step < stretches) | (worst > found.log_mass.max(axis=0) + aim)
        return wanted & ~jnp.isnan(worst) & (found.half[-2] < 0)

    def add_two(carry: tuple[_Found, Array]) -> tuple[_Found, Array]:
        """Take the two halves of the next stretch, or if none is left, split the worst panel."""
        found, step = carry
        is_new, free = step < stretches, (found.half >= 0).sum(axis=0)
        worst = jnp.argmax(found.urgency, axis=0)
        half, near, far = (take(field, worst) for field in found[:3])
        cut = jnp.where(near == 0, far / _END_RATIO, jnp.sqrt(near) * jnp.sqrt(far))
        cut = jnp.where(jnp.isinf(far), near * _END_RATIO, cut)

        # A new stretch that is infinite has only one half, which is split at once.
        lengths = take(length, 2 * step + pair)
        is_infinite, upwards = jnp.isinf(lengths).any(axis=0), jnp.isinf(lengths[0])
        half = jnp.where(is_new, 2 * step + jnp.where(is_infinite, ~upwards, pair), half)
        near, far = jnp.where(is_new, 0.0, near), jnp.where(is_new, jnp.inf, far)
        cut = jnp.where(is_new, jnp.where(upwards, scales[1], scales[0]), cut)
        near = jnp.where(is_new & ~is_infinite, 0.0, jnp.stack([near, cut]))
        far = jnp.where(is_new & ~is_infinite, lengths, jnp.stack([cut, far]))

        is_linear = (near == 0) & ~take(singular, half)
        panels = Panel(take(anchor, half), take(side, half), near, far, is_linear)
        log_mass, log_error, best = panels.assess(f, may_overflow)
        is_final = log_error < log_mass + jnp.log(panels.rounding())
        is_final |= (far < _END_RATIO * resolution(panels.anchor)) & ~jnp.isnan(log_error)
        # Any farther, a formula's overflow would pass for the end of a tail that diverges.
        is_final |= (near > farthest()) & (log_error == jnp.inf)
        urgency = jnp.where(is_final, -jnp.inf, log_error)
        new = _Found(half, near, far, log_mass, log_error, best, urgency)
        active = goes_on(found, step)
        first = active & (slots == jnp.where(is_new, free, worst))
        second = active & (slots == free + is_new)
        fields = (
            jnp.where(first, two[0], jnp.where(second, two[1], old)).astype(old.dtype)
            for two, old in zip(new, found, strict=True)
        )
        return _Found(*fields), step + 1

    blank = functools.partial(jnp.full, (room, *stretches.shape))
    floats = (blank(value, places.dtype) for value in (1.0, 2.0, -np.inf, -np.inf, 0.0, -np.inf))
    start = _Found(blank(-1, int), *floats), jnp.zeros((), int)
    return jax.lax.while_loop(lambda carry: goes_on(*carry).any(), add_two, start)[0], singular


def _fails_early(f: Integrand, panels: Panel, is_used: Array, safe: Array, least: Array) -> Array:
    """Whether f is NaN or infinite before its mass has fallen to the log value `least`.

    A formula may overflow far out in a tail, where nothing is lost. Any nearer, the density is
    negative, or has mass that cannot be computed.
    """
    x, _ = panels.points(GAUSS.nodes)
    values, both = f(x), leading(np.array([-1.0, 1.0]), x)
    fails, distance = is_used & ~(values < jnp.inf), both * (x - safe)
    edge = jnp.where(fails & (distance >= 0), distance, jnp.inf).min(axis=(1, 2), keepdims=True)
    is_last = is_used & (distance >= _LAST_STRETCH * edge) & (distance <= edge)
    has_mass = is_last & ~fails & (values + jnp.log(edge) > least)
    return has_mass.any(axis=(0, 1, 2)) | (fails == is_used).all(axis=(0, 1))


@functools.partial(jit_anywhere, static=(3,))
def integrate(f: Integrand, low: Array, high: Array, room: int) -> Mesh:
    """Integrate exp(f) from `low` to `high` with at most `room` panels."""
    shape = jnp.broadcast_shapes(f.graph.shape, low.shape, high.shape)
    low, high = jnp.broadcast_to(low, shape), jnp.broadcast_to(high, shape)
    fixed, most_anchors = stop_gradient(f), room // _PANELS_PER_ANCHOR - 1
    anchors = anchoring.find(fixed, *stop_gradient((low, high)), most_anchors)
    found, singular = _search(
        fixed, anchors.places, jnp.minimum(anchors.inner, most_anchors) + 1, room
    )
    safe = take(found.best, jnp.argmax(found.log_mass, axis=0))
    log_mass, log_error = log_sum_exp(found.log_mass, 0), found.log_error.max(axis=0)
    accepted = log_mass + _ACCEPTED_POWER * np.log(jnp.finfo(low.dtype).eps)
    is_rough = (log_sum_exp(found.log_error, 0) > accepted) | (anchors.inner > most_anchors)

    # The panels of a finite stretch keep their shares of it as its anchors move.
    anchor, side, length = _halves(anchoring.differentiable(f, anchors, low, high, safe))
    length = jnp.where((length > 0) & (length < jnp.inf), length, 1.0)
    stretch = 1 + (length - stop_gradient(length)) / stop_gradient(length)
    is_used, half = found.half >= 0, jnp.maximum(found.half, 0)
    stretch, is_outer = take(stretch, half), jnp.isinf(found.far)
    panels = Panel(
        take(anchor, half),
        take(side, half),
        found.near * stretch,
        jnp.where(is_outer, jnp.inf, jnp.where(is_outer, 1.0, found.far) * stretch),
        (found.near == 0) & ~take(singular, half),
    )
    floor = jnp.where(is_used, log_mass - NEGLIGIBLE, jnp.inf)
    masses = jnp.where(is_used, panels.log_mass(f, GAUSS, safe, floor), -jnp.inf)
    is_undefined = jnp.isnan(log_error) | ~(low < high)
    is_undefined |= _fails_early(fixed, stop_gradient(panels), is_used, safe, accepted)
    outcome = jnp.select(
        [is_undefined, log_error > log_mass + DIVERGENT, is_rough],
        [Outcome.UNDEFINED.value, Outcome.DIVERGENT.value, Outcome.INACCURATE.value],
    )
    mesh = Mesh(panels, found.half, safe, log_sum_exp(masses, 0), outcome)
    log_total = mesh.densely(f) if dense.is_wanted.value else mesh.log_total
    return mesh._replace(
        log_total=log_total + jnp.where(outcome == Outcome.ACCURATE.value, 0.0, jnp.nan)
    )


@functools.partial(jit_anywhere, static=(3,))
def log_totals(parts: Integrand, low: Array, high: Array, room: int) -> Array:
    """The log integral of each integrand along the first axis of their constants."""
    return jax.lax.map(lambda f: integrate(f, low, high, room).log_total, parts)
