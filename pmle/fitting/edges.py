"""Bring estimates back from the edges of their ranges, where a log or logit has no slope.

How far is near an edge depends on a parameter's units, so each move is judged by its cost in nats.
"""

import numpy as np

from pmle.optimize.objective import Objective
from pmle.params.layout import Layout

NEAR_EDGE = 16.0
"""In ordinary units, a log or logit this far out is at its edge, yet still has a slope."""
SMALL_COST = 0.01
"""In nats. The most that it may cost to bring estimates back from an edge."""
_STRIDE, _MOST_STRIDES = 2.0, 100
"""A log or logit moves by this much, at most so many times. That spans 86 powers of ten."""


def off_edges(layout: Layout, z: np.ndarray, scalars: np.ndarray, limit: float) -> np.ndarray:
    """z with the logs and logits of the marked scalars brought within `limit` of 0."""
    inside, moved = layout.from_edge(z, limit), z.copy()
    for block, transform, span in layout.parts():
        named = scalars[block.scalars]
        moves = named[transform.scalar_of] | (named.any() and block.declaration.kind == "simplex")
        moved[span] = np.where(moves, inside[span], z[span])
    return moved


def just_inside(objective: Objective, z: np.ndarray, scalars: np.ndarray) -> np.ndarray:
    """z with the marked scalars just off their edges, or z itself if no such move is cheap."""
    moved = off_edges(objective.layout, z, scalars, NEAR_EDGE)
    ceiling = objective.value(z) + SMALL_COST
    if objective.value(moved) < ceiling:
        return moved
    moved = _at_small_cost(objective, z, scalars, inwards=False)
    return moved if objective.value(moved) < ceiling else z


def well_inside(objective: Objective, z: np.ndarray, scalars: np.ndarray) -> np.ndarray:
    """z with the marked scalars as far from their edges as a small cost allows."""
    return _at_small_cost(objective, z, scalars, inwards=True)


def _at_small_cost(
    objective: Objective, z: np.ndarray, scalars: np.ndarray, *, inwards: bool
) -> np.ndarray:
    """Move each marked scalar to where it costs less than its share of `SMALL_COST`.

    It sets out from `NEAR_EDGE`. If that is cheap, it stays there unless `inwards`.
    """
    layout, found = objective.layout, z.copy()
    ceiling = objective.value(z) + SMALL_COST / max(int(scalars.sum()), 1)
    for scalar in np.flatnonzero(scalars):
        alone = np.arange(layout.count) == scalar
        first = off_edges(layout, z, alone, NEAR_EDGE)
        # The entries of a simplex move together, so they may have moved already.
        if not (moves := first != z).any() or (found != z)[moves].any():
            continue
        stride = off_edges(layout, z, alone, NEAR_EDGE - _STRIDE) - first
        counts = range(1, _MOST_STRIDES)
        if not objective.value(first) < ceiling:
            outer = (first - n * stride for n in counts)
            first = next((at for at in outer if objective.value(at) < ceiling), z)
        elif inwards:
            costly = (n for n in counts if not objective.value(first + n * stride) < ceiling)
            first = first + (next(costly, 1) - 1) * stride
        found[moves] = first[moves]
    return found
