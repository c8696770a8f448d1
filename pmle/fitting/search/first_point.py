"""Where a search begins: at the user's values, at those that the data suggest, or by default."""

import contextlib
from collections.abc import Mapping

import numpy as np

from pmle.errors import ModelError
from pmle.fitting.edges import NEAR_EDGE
from pmle.fitting.estimation import Estimation
from pmle.fitting.record import Fit, estimation_of
from pmle.params.layout import Layout
from pmle.params.transforms import link

Init = Mapping[str, object] | Fit | None


def given_values(init: Init) -> Mapping[str, object] | None:
    """The option `init` as values by name."""
    return init.params if isinstance(init, Fit) else init


def first_points(
    layout: Layout, init: Init, suggested: Mapping[str, np.ndarray], count: int = 1
) -> tuple[np.ndarray, np.ndarray]:
    """The first coordinates for each of `count` data sets, and which of them the user gave.

    `suggested` has start values for some declarations, with the data sets on a first axis.
    """
    given: np.ndarray | None
    if isinstance(init, Fit):
        given, suggested = _from_fit(layout, estimation_of(init)), {}
    else:
        given = None if init is None else layout.assign(init, "init")
    z, known = (np.tile(row, (count, 1)) for row in layout.start(given))
    if not suggested:
        return z, known
    values = np.full((count, layout.count), np.nan)
    for name, guesses in suggested.items():
        finite = np.where(np.isfinite(guesses), guesses, np.nan)
        values[:, layout.blocks[name].scalars] = finite.reshape(count, -1)
    if given is not None:
        values = np.where(np.isnan(given), values, given)
    # Degenerate data can suggest a value on a bound, and then all their suggestions are ignored.
    # Plain intervals allow the test for all data sets at once. Other kinds need the loop below.
    if all(block.declaration.kind == "interval" for block in layout.blocks.values()):
        offered = ~np.isnan(values[:, layout.scalar_of])
        links = np.where(offered, link(values, layout.low, layout.high)[:, layout.scalar_of], z)
        usable = np.isfinite(links).all(axis=1) & offered.any(axis=1)
        z[usable] = links[usable]
        return z, known
    for k in range(count):
        with contextlib.suppress(ModelError):
            z[k] = layout.start(values[k])[0]
    return z, known


def _from_fit(layout: Layout, earlier: Estimation) -> np.ndarray:
    """An earlier fit's values for the names in common, but just inside any edge. NaN elsewhere."""
    old, verdict = earlier.layout, earlier.verdict
    inside = old.values(old.from_edge(verdict.z, NEAR_EDGE))
    values = np.where(earlier.flagged & (verdict.status != "unfinished"), inside, earlier.values)
    known = dict(zip(old.names, values, strict=True))
    values = np.array([known.get(name, np.nan) for name in layout.names])
    if layout.count and np.isnan(values).all():
        raise ModelError("init is a fit that has no parameter in common with this model")
    # A value that was fixed on an edge says nothing about where to start once it is free.
    on_edge = layout.free & ((values == layout.low) | (values == layout.high))
    for block in layout.blocks.values():
        if on_edge[block.scalars].any():
            values[block.scalars] = np.nan
    return values
