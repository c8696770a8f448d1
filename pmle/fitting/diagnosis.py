"""From the end of a climb to a verdict, climbing on wherever the end proves not to be one."""

import dataclasses

import numpy as np

from pmle.fitting import stalls
from pmle.fitting.driver import Driver, Point
from pmle.fitting.quadratic import holds, whiten
from pmle.fitting.ridges import GAIN, Ridges
from pmle.fitting.verdict import Verdict, finding, unfinished
from pmle.fitting.widths import Widths

_ROUNDS = 25
_STEPS = 1000
_STATIONARY = 1e-3


def regular(driver: Driver, point: Point) -> Verdict | None:
    """The verdict, if the point is a regular maximum."""
    _, local = whiten(driver, point, np.eye(driver.size))
    if local is None or not holds(driver, point.z, local):
        return None
    # The last Newton step is so short that the loss and its curvature need not be taken again.
    return Verdict(
        point.z - local.root @ local.grad, point.value - local.distance**2 / 2, (), local.root
    )


def diagnose(driver: Driver, point: Point) -> Verdict:
    """Say what kind of maximum the point is, or lies next to."""
    for _ in range(_ROUNDS):
        if (verdict := regular(driver, point)) is not None:
            return verdict
        with np.errstate(all="ignore"):
            outcome = _examine(driver, point)
        if isinstance(outcome, Verdict):
            return outcome
        onward = driver.climb(outcome, _STEPS)
        if not onward.value < point.value + GAIN:
            break
        point = onward
    return unfinished(driver.layout, point.z, point.value, "stall")


def _examine(driver: Driver, point: Point) -> Verdict | np.ndarray:
    """A verdict on an irregular point, or a better point."""
    layout, objective = driver.layout, driver.objective
    gain = GAIN + 1e-14 * abs(point.value)
    measured = Widths(objective, point)
    widths = measured.sizes
    if (collapsed := stalls.collapse(driver, point, widths, stuck=False)) is not None:
        return _unbounded(driver, point, collapsed)
    sides = stalls.walls(objective, point, widths)
    if not sides.any():
        onward = driver.climb(point.z, _STEPS, whiten(driver, point, np.eye(driver.size))[0])
        if (
            onward.value < min(point.value - gain, measured.best_value)
            and np.abs(point.grad * widths).max() < np.inf
        ):
            if regular(driver, driver.look(onward.z)) is not None:
                return onward.z
    if measured.best_value < point.value - gain and np.abs(point.grad * widths).max() < _STATIONARY:
        return measured.best

    held, findings, flat = np.zeros(driver.size, bool), [], 0
    if sides.any():
        z, settled = stalls.follow_walls(driver, point, widths, sides)
        if objective.value(z) < point.value - gain:
            return z
        if not settled:
            return unfinished(layout, point.z, point.value, "stall")
        held = sides != 0
        findings.append(finding(layout, "wall", stalls.moved_by(layout, z, held)))
    elif np.abs(point.grad * widths).max() > _STATIONARY:
        z = stalls.follow_kinks(objective, point.z, widths)
        polished = driver.look(z)
        if not polished.value < np.inf:
            polished = point
        if polished.value < point.value - gain:
            return z
        point = polished
        if (kinked := stalls.kinks(objective, point, widths)) is not None:
            held, level = kinked
            findings.append(finding(layout, "kink", stalls.moved_by(layout, point.z, held)))
            if flat := level.shape[1]:
                loose = np.abs(level).max(axis=1) > 1e-3 * widths
                findings.append(finding(layout, "flat", stalls.moved_by(layout, point.z, loose)))

    basis = np.diag(widths)[:, ~held]
    rest = driver.climb(point.z, _STEPS, basis) if held.any() else driver.look(point.z, basis)
    if np.abs(rest.grad).max(initial=0) > _STATIONARY:
        if measured.best_value < point.value - gain:
            return measured.best
        if (collapsed := stalls.collapse(driver, point, widths, stuck=True)) is not None:
            return _unbounded(driver, point, collapsed)
        return unfinished(layout, point.z, point.value, "stall")
    ridges = Ridges(driver, rest.z, basis)
    verdict = ridges.verdict()
    if ridges.best.value < point.value - 10 * gain:
        return ridges.best.z
    return dataclasses.replace(
        verdict, findings=(*findings, *verdict.findings), flat=flat + verdict.flat
    )


def _unbounded(driver: Driver, point: Point, scalars: np.ndarray) -> Verdict:
    """The verdict on a collapse. The other parameters keep their errors, if they have any."""
    layout = driver.layout
    basis = np.eye(driver.size)[:, ~np.isin(layout.owners, scalars)]
    local = whiten(driver, driver.look(point.z, basis), basis)[1] if basis.size else None
    root = np.full((driver.size, 1), np.nan) if local is None else local.root
    return Verdict(point.z, point.value, (finding(layout, "collapse", scalars),), root)
