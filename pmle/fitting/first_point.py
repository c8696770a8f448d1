"""Where a search begins: at the user's values, at those that the data suggest, or by default."""

import contextlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from pmle.errors import ModelError
from pmle.fitting.result import Fit
from pmle.params.layout import Layout
from pmle.params.transforms import link

NEAR_EDGE = 16.0
"""A log or logit this far out is at its edge for all purposes, yet still has a slope."""


def first_points(
    layout: Layout, init: Any, suggested: Mapping[str, np.ndarray], count: int = 1
) -> tuple[np.ndarray, np.ndarray]:
    """The first coordinates for each of `count` data sets, and which of them were given.

    `suggested` has start values for some declarations, with the data sets on a first axis.
    """
    given = None if init is None or isinstance(init, Fit) else layout.assign(init, "init")
    start = _from_fit(layout, init) if isinstance(init, Fit) else layout.start(given)
    z, known = (np.tile(own, (count, 1)) for own in start)
    if isinstance(init, Fit) or not suggested:
        return z, known
    values = np.full((count, layout.count), np.nan)
    for name, own in suggested.items():
        values[:, layout.blocks[name].scalars] = np.where(np.isfinite(own), own, np.nan).reshape(
            count, -1
        )
    if given is not None:
        values = np.where(np.isnan(given), values, given)
    # Degenerate data suggest a value on an edge. All that they suggest is then passed over.
    if all(block.declaration.kind == "interval" for block in layout.blocks.values()):
        offered = ~np.isnan(values[:, layout.owners])
        links = np.where(offered, link(values, layout.low, layout.high)[:, layout.owners], z)
        usable = np.isfinite(links).all(axis=1) & offered.any(axis=1)
        z[usable], known[usable] = links[usable], True
        return z, known
    for k in range(count):
        with contextlib.suppress(ModelError):
            z[k], known[k] = layout.start(values[k])[0], True
    return z, known


def _from_fit(layout: Layout, earlier: Fit) -> tuple[np.ndarray, np.ndarray]:
    """Start at an earlier fit's values for the names in common, but just inside any edge."""
    old = earlier._layout
    inside = old.values(old.from_edge(earlier._verdict.z, NEAR_EDGE))
    values = np.where(earlier._flagged & (earlier.status != "unfinished"), inside, earlier._values)
    known = dict(zip(old.names, values, strict=True))
    values = np.array([known.get(name, np.nan) for name in layout.names])
    if layout.count and np.isnan(values).all():
        raise ModelError("init is a fit that has no parameter in common with this model")
    for block in layout.blocks.values():
        # A value that was fixed on an edge says nothing about where to start once it is free.
        own = values[block.scalars]
        if ((own == layout.low[block.scalars]) | (own == layout.high[block.scalars]))[
            layout.free[block.scalars]
        ].any():
            own[:] = np.nan
    return layout.start(values)
