"""Find the *anchors* of an integral: its ends, and the places between where a switch changes."""

import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient

from pmle.numerics.inversion import first_true
from pmle.numerics.normalizing.integrand import Integrand
from pmle.numerics.normalizing.panels import farthest, leading, resolution, take

_DECADES = np.logspace(-12, 12, 17)
_OFFSETS = np.concatenate([[-np.inf], -_DECADES[::-1], [0.0], _DECADES, [np.inf]])
"""A grid for an infinite range. A switch that changes only once is found on any grid."""
_APART = 4
"""Places within this many times the `resolution` are one anchor."""


class Anchors(NamedTuple):
    """The anchors in order along axis 0. The spare ones at the end repeat the upper bound."""

    places: Array
    inner: Array
    """How many lie strictly between the ends. It exceeds the room if some were left out."""
    causes: Array
    """For each of those, the element of the switches that moves it, or -1."""


def find(f: Integrand, low: Array, high: Array, room: int) -> Anchors:
    """Walk from `low` to `high`, bisecting for each place at which some switch changes."""
    switches = f.graph.switches
    sizes = [switch.size for switch in switches]
    counts = np.repeat([switch.kind == "counter" for switch in switches], sizes)
    moves = np.repeat([switch.moves for switch in switches], sizes)

    def state(x: Array) -> Array:
        """Each counter's value and each other switch's sign, or NaN if that shows no side."""
        values = f.switches(x)
        return jnp.where(counts, values, jnp.where(values == 0, jnp.nan, jnp.sign(values)))

    first, last = jnp.maximum(low, -farthest()), jnp.minimum(high, farthest())
    first, last = first + _APART * resolution(first), last - _APART * resolution(last)
    origin = jnp.where(jnp.isfinite(low), low, jnp.where(jnp.isfinite(high), high, 0.0))
    even = first + (last - first) * leading(np.linspace(0, 1, len(_OFFSETS)), low)
    grid = jnp.where(jnp.isfinite(high - low), even, origin + leading(_OFFSETS, low))
    grid = jnp.clip(grid, first, last)
    on_grid, slots = state(grid), leading(np.arange(room), low)

    def next_anchor(carry: tuple[Anchors, Array]) -> tuple[Anchors, Array]:
        anchors, start = carry
        ahead = (grid > start)[..., None]
        later = take(on_grid, jnp.argmax(ahead & ~jnp.isnan(on_grid), axis=0))
        before = jnp.where(jnp.isnan(here := state(start)), later, here)

        def changed(now: Array) -> Array:
            return jnp.abs(now - before) > 0

        differs = (ahead & changed(on_grid)).any(axis=-1)
        found, cell = differs.any(axis=0), jnp.argmax(differs, axis=0)
        left = jnp.maximum(start, take(grid, jnp.maximum(cell - 1, 0)))
        place = first_true(lambda x: changed(state(x)).any(axis=-1), left, take(grid, cell))
        # The float before the first of the other sign is the zero itself, if any float is.
        place = jnp.where(jnp.abs(place) < resolution(place), 0.0, jnp.nextafter(place, -jnp.inf))
        beyond = place + _APART * resolution(place)
        movers = changed(state(beyond)) & moves
        cause = jnp.where(movers.any(axis=-1), jnp.argmax(movers, axis=-1), -1)
        is_new = found & (slots == anchors.inner)
        anchors = Anchors(
            jnp.where(is_new, place, anchors.places),
            anchors.inner + found,
            jnp.where(is_new, cause, anchors.causes),
        )
        return anchors, jnp.where(found & (anchors.inner <= room), beyond, jnp.inf)

    shape = (room, *low.shape)
    empty = Anchors(jnp.broadcast_to(high, shape), jnp.zeros(low.shape, int), jnp.full(shape, -1))
    anchors, _ = jax.lax.while_loop(lambda c: (c[1] < last).any(), next_anchor, (empty, first))
    return anchors._replace(places=jnp.concatenate([low[None], anchors.places, high[None]]))


def differentiable(f: Integrand, anchors: Anchors, low: Array, high: Array, safe: Array) -> Array:
    """The places, with their first and second derivatives in the bounds and the constants of f.

    A step that moves carries mass with it, which the derivative of a fixed rule would miss. `safe`
    is a point at which f has finite derivatives.
    """
    fixed = places = anchors.places[1:-1]
    starts = itertools.accumulate((switch.size for switch in f.graph.switches), initial=0)
    for number, (switch, start) in enumerate(zip(f.graph.switches, starts, strict=False)):
        if switch.moves:
            element = anchors.causes - start
            own = (element >= 0) & (element < switch.size)
            move = _move(f, number, jnp.where(own, element, 0), jnp.where(own, fixed, safe))
            places += jnp.where(own, move, 0.0)
    places = jnp.where(leading(np.arange(len(fixed)), low) < anchors.inner, places, high)
    return jnp.concatenate([low[None], places, high[None]])


def _move(f: Integrand, number: int, element: Array, x: Array) -> Array:
    """Zero, with the derivatives that keep an element of a switch at the value that it has at x."""

    def level(f: Integrand, x: Array) -> Array:
        return jnp.take_along_axis(f.level(number, x), element[..., None], axis=-1)[..., 0]

    slope = jax.jvp(lambda x: level(stop_gradient(f), x), (x,), (jnp.ones_like(x),))[1]
    step = stop_gradient(jnp.nan_to_num(1 / slope, posinf=0.0, neginf=0.0))
    move = jnp.zeros_like(x)
    for _ in range(2):  # Each step of the chord method makes one more derivative exact.
        value = level(f, x + move)
        move -= step * jnp.nan_to_num(value - stop_gradient(value))
    return move
