"""Detect a likelihood that grows without limit, as when a scale collapses onto one point.

Its mark is a steady gain: the profile likelihood rises by about the same for each factor by which
some parameter shrinks or grows. Towards a finite supremum those gains would fade.
"""

import numpy as np

from pmle.optimize.driver import Driver, Point
from pmle.optimize.objective import Objective
from pmle.params.layout import Layout
from pmle.verdict.scales import STATIONARY

_UNRESOLVED = 4e-15
"""A scalar that one width moves by less than this share of its value has run out of digits."""
_EXTREME_LOG, _NARROWEST_LOG_WIDTH = 100, 1e-7
"""A log or logit beyond the first, or with a width below the second, strains floating point."""
_HUGE_COORDINATE, _HUGE_LOSS = 1e30, 1e60
"""No real optimum has a coordinate beyond the first, or a loss or gradient beyond the second."""

_EDGE_RANGE = 1e3
"""In widths. An edge of the support is looked for this far ahead."""
_SMALLEST_GAP = 1e-16
"""A gap to an edge, in widths, that counts as none. At 0, floats would resolve gaps of 1e-308."""
_EDGE_PROBES = (1e1, 1e3, 1e5)
"""The loss is compared at these multiples of the gap to an edge, whose logs are evenly spaced."""
_LEAST_EDGE_GAIN = 1e-3
"""In nats, as an edge comes 100 times nearer. A gamma shape of 0.9998 gives as much."""

_FAR_LOG, _MOST_PROFILES = 3, 6
"""Only logs and logits beyond this are profiled, and only so many, since each takes some climbs."""
_PROFILE_STEP = 2
"""The profile steps back towards 0 by this much on the log or logit scale."""
_PROFILE_POINTS, _PROFILE_POINTS_AT_LIMITS = 3, 5
"""The last three are compared. At the limits of floating point, rounding spoils the first ones."""
_NEWTON_STEPS = 300
"""The budget for each point of a profile, which starts next to the last."""
_LEAST_PROFILE_GAIN = 0.05
"""In nats for each step of the profile. A scale that collapses onto one row gives 2."""
_UNFADED = 0.9
"""Short of the limits of floats, the outermost step must gain this share of what the next does."""
_FOLLOWS = 0.5
"""A scalar whose link moves by more than this in one step of the profile is collapsing too."""


def at_float_limits(layout: Layout, point: Point, widths: np.ndarray) -> np.ndarray:
    """A mask of the coordinates that have reached the limits of floating point."""
    changes = layout.derivatives(point.z, np.diag(widths))[layout.scalar_of, range(layout.size)]
    unresolved = np.abs(changes) < _UNRESOLVED * np.abs(layout.values(point.z)[layout.scalar_of])
    extreme = layout.is_log_scale & (
        (np.abs(point.z) > _EXTREME_LOG) | (widths < _NARROWEST_LOG_WIDTH)
    )
    return unresolved | extreme | (np.abs(point.grad) > _HUGE_LOSS)


def collapsing_scalars(
    driver: Driver, point: Point, widths: np.ndarray, *, last_resort: bool
) -> np.ndarray | None:
    """The positions of the scalars in which the likelihood grows without limit, if it does.

    Profiles are costly, so they are taken only if the point is at the limits of floating point, or
    as a `last_resort` when nothing else explains why the climb stopped.
    """
    layout, z = driver.layout, point.z
    huge = (np.abs(z) > _HUGE_COORDINATE) & (np.abs(point.grad * z) > STATIONARY)
    if huge.any() or point.value < -_HUGE_LOSS:
        return layout.scalar_of[huge if huge.any() else np.abs(z) == np.abs(z).max()]
    for i in np.flatnonzero(np.abs(point.grad) * widths > STATIONARY):
        if _has_infinite_edge(driver.objective, point, int(i), widths[i]):
            return layout.scalar_of[[i]]
    strained = at_float_limits(layout, point, widths)
    if not ((at_limits := strained.any()) or last_resort):
        return None
    sizes = np.where(layout.is_log_scale, np.abs(z), 0.0)
    level = layout.is_log_scale & (widths >= 1) & (np.abs(point.grad) < STATIONARY)
    if level[strained].all() and not last_resort:
        # A correlation that rests at 1 says nothing of a scale that is small only in its units.
        sizes[~strained] = 0.0
    count = _PROFILE_POINTS_AT_LIMITS if at_limits else _PROFILE_POINTS
    for i in np.argsort(-sizes)[: min(_MOST_PROFILES, np.count_nonzero(sizes > _FAR_LOG))]:
        path, losses = _profile_inwards(driver, point, i, count)
        unfaded = losses[1] - losses[0] > _UNFADED * (losses[2] - losses[1])
        if _rises_steadily(losses[-3:], _LEAST_PROFILE_GAIN) and (at_limits or unfaded):
            with np.errstate(invalid="ignore"):
                follows = np.abs(layout.links(path[-1]) - layout.links(path[-2])) > _FOLLOWS
            bounded = np.isfinite(layout.low) | np.isfinite(layout.high)
            return np.union1d(
                np.flatnonzero(bounded & layout.free & follows), layout.scalar_of[[i]]
            )
    return None


def _rises_steadily(losses: list[float], least: float) -> bool:
    """Whether each loss exceeds the last by more than `least`, and by about the same."""
    rises = np.diff(losses)
    return bool(np.isfinite(rises).all() and rises.min() > max(least, rises.max() / 2))


def _has_infinite_edge(objective: Objective, point: Point, i: int, width: float) -> bool:
    """Whether the support ends just ahead in coordinate i, with a density that is infinite there.

    The likelihood then gains the same for each factor by which the gap to the edge shrinks.
    """

    def loss(back: float) -> float:
        z = point.z.copy()
        z[i] += np.sign(point.grad[i]) * back
        return objective.value(z)

    finest = np.spacing(abs(point.z[i]))
    gap = _EDGE_RANGE * max(width, finest)
    if loss(-gap) < np.inf:
        return False
    while gap > max(finest, _SMALLEST_GAP * width) and loss(-gap / 10) == np.inf:
        gap /= 10
    losses = [loss(times * max(gap, finest)) for times in _EDGE_PROBES]
    return _rises_steadily(losses, _LEAST_EDGE_GAIN)


def _profile_inwards(
    driver: Driver, point: Point, i: int, count: int
) -> tuple[list[np.ndarray], list[float]]:
    """The points and losses as coordinate i steps towards 0 and the others are fitted again."""
    identity, path, losses = np.eye(driver.size), [point.z], [point.value]
    for _ in range(count):
        start = path[-1] - _PROFILE_STEP * np.sign(point.z[i]) * identity[i]
        end = driver.newton(start, _NEWTON_STEPS, np.delete(identity, i, axis=1))
        # Where the derivatives overflow no step can be taken, but the loss may still be finite.
        path.append(end.z if end.value < np.inf else start)
        losses.append(end.value if end.value < np.inf else driver.objective.value(start))
    return path, losses
