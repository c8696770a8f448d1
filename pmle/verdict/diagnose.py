"""From the end of a climb to a verdict, climbing on wherever the end proves not to be one."""

import dataclasses
import functools

import numpy as np

from pmle.optimize.driver import Driver, Point
from pmle.optimize.objective import Objective
from pmle.verdict import edges
from pmle.verdict.findings import Verdict, finding, unfinished
from pmle.verdict.flat import GAIN, WeakDirections
from pmle.verdict.regular import regular, whiten
from pmle.verdict.scales import CoordinateScales

_ROUNDS = 25
_STEPS = 1000
_STATIONARY = 1e-3


def diagnose(driver: Driver, point: Point) -> Verdict:
    """Say what kind of maximum the point is, or lies next to."""
    for _ in range(_ROUNDS):
        if (verdict := regular(driver, point)) is not None:
            return verdict
        with np.errstate(all="ignore"):
            outcome = _examine(driver, point)
        if isinstance(outcome, Verdict):
            return outcome
        onward = driver.newton(outcome, _STEPS)
        if not onward.value < point.value + GAIN:
            break
        point = onward
    return unfinished(driver.layout, point.z, point.value, "stall")


def unbounded(driver: Driver, point: Point) -> Verdict | None:
    """The verdict, if the objective has grown steadily up to where the climb stalled."""
    with np.errstate(all="ignore"):
        widths = CoordinateScales(driver.objective, point).sizes
        collapsed = edges.collapse(driver, point, widths, stuck=True)
        return None if collapsed is None else _unbounded(driver, point, collapsed)


def _noise(objective: Objective, z: np.ndarray, value: float) -> float:
    """The rounding error of the loss near z, up to 1e-3."""
    moves = 1e-11 * z * np.random.default_rng(0).standard_normal((3, len(z)))
    bends = [objective.value(z + move) + objective.value(z - move) - 2 * value for move in moves]
    return min(max((abs(bend) for bend in bends if np.isfinite(bend)), default=0.0), 1e-3)


def _improves(objective: Objective, point: Point, z: np.ndarray) -> bool:
    """Whether z is better than the point by more than rounding."""
    value = objective.value(z)
    margin = point.value - value - GAIN - 1e-14 * abs(point.value)
    return margin > 0 and margin > 10 * _noise(objective, z, value)


def _examine(driver: Driver, point: Point) -> Verdict | np.ndarray:
    """A verdict on an irregular point, or a better point."""
    layout, objective = driver.layout, driver.objective
    better = functools.partial(_improves, objective, point)
    measured = CoordinateScales(objective, point)
    widths = measured.sizes
    if (collapsed := edges.collapse(driver, point, widths, stuck=False)) is not None:
        return _unbounded(driver, point, collapsed)
    sloping = np.abs(point.grad * widths).max() > _STATIONARY
    if not sloping and better(measured.best):
        return measured.best

    held, findings, flat = np.zeros(driver.size, bool), [], 0
    if (sides := edges.walls(objective, point, widths)).any():
        z, settled = edges.follow_walls(driver, point, widths, sides)
        if better(z):
            return z
        # Where floats run out, the wall may be their making.
        if not settled or edges.at_float_limits(layout, point, widths).any():
            return unfinished(layout, point.z, point.value, "stall")
        held = sides != 0
        findings.append(finding(layout, "wall", edges.moved_by(layout, z, held)))
    elif (onward := _reconditioned(driver, point)) is not None:
        return onward
    elif sloping:
        for aside in (False, True):
            polished = driver.evaluate(edges.follow_kinks(objective, point.z, widths, aside=aside))
            if polished.value < np.inf:
                if better(polished.z):
                    return polished.z
                point = polished
            if (kinked := edges.kinks(objective, point, widths)) is not None:
                break
        if kinked is not None:
            held, level = kinked
            findings.append(finding(layout, "kink", edges.moved_by(layout, point.z, held)))
            if flat := level.shape[1]:
                loose = np.abs(level).max(axis=1) > 1e-3 * widths
                findings.append(finding(layout, "flat", edges.moved_by(layout, point.z, loose)))

    basis = np.diag(widths)[:, ~held]
    rest = driver.newton(point.z, _STEPS, basis) if held.any() else driver.evaluate(point.z, basis)
    if np.abs(rest.grad).max(initial=0) > _STATIONARY:
        if better(measured.best):
            return measured.best
        if (collapsed := edges.collapse(driver, point, widths, stuck=True)) is not None:
            return _unbounded(driver, point, collapsed)
        return unfinished(layout, point.z, point.value, "stall")
    ridges = WeakDirections(driver, rest.z, basis)
    verdict = ridges.verdict()
    if better(ridges.best.z):
        return ridges.best.z
    return dataclasses.replace(
        verdict, findings=(*findings, *verdict.findings), flat=flat + verdict.flat
    )


def _reconditioned(driver: Driver, point: Point) -> np.ndarray | None:
    """A maximum, regular but for any flat directions, that ill conditioning kept the climb from."""
    root = whiten(driver, point, np.eye(driver.size))[0]
    z = driver.newton(point.z, _STEPS, root).z
    if regular(driver, driver.evaluate(z)) is not None:
        return z
    return z if not root.any(axis=0).all() and _improves(driver.objective, point, z) else None


def _unbounded(driver: Driver, point: Point, scalars: np.ndarray) -> Verdict:
    """The verdict on a collapse. The other parameters keep their errors, if they have any."""
    layout = driver.layout
    basis = np.eye(driver.size)[:, ~np.isin(layout.owners, scalars)]
    local = whiten(driver, driver.evaluate(point.z, basis), basis)[1] if basis.size else None
    root = np.full((driver.size, 1), np.nan) if local is None else local.root
    return Verdict(point.z, point.value, (finding(layout, "collapse", scalars),), root)
