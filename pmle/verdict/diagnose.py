"""Give the verdict on the end of a climb that may not be a regular maximum.

A narrow ridge is first followed to its end. Otherwise, if the gradient is not zero, something
stopped the optimiser: the likelihood is unbounded, the support ends, the Hessian is badly
conditioned, or there is a kink. The coordinates at an edge, a kink or a step are then held, and
`flat` examines the rest. Any of these checks may come upon a better point, in which case the climb
goes on from there and the diagnosis starts again.
"""

import dataclasses
import functools

import numpy as np

from pmle.optimize.driver import Driver, Point
from pmle.optimize.objective import LOSS_ROUNDING, Objective
from pmle.params.layout import Layout
from pmle.verdict import kinks, ridge, steps, support
from pmle.verdict.collapse import at_float_limits, collapsing_scalars
from pmle.verdict.findings import CONVERGED, Cause, Finding, Verdict, finding, unfinished
from pmle.verdict.flat import LEAST_GAIN, WeakDirections
from pmle.verdict.regular import regular_verdict, whiten
from pmle.verdict.scales import STATIONARY, CoordinateScales

_MOST_RESTARTS = 25
"""A point that is still improving after this many diagnoses is reported as unfinished."""
_NEWTON_STEPS = 200
"""The budget for each climb from a better point."""
_PATIENT_STEPS = 800
"""The further steps for a climb that is still going, where no valley can be followed."""
_NOISE_MOVE, _NOISE_SAMPLES = 1e-11, 3
"""Over moves of this relative size, a second difference of the loss is all rounding error."""
_LARGEST_NOISE = 1e-3
"""In nats. A larger second difference comes from a kink or a jump, and not from rounding."""
_NOISE_MARGIN = 10
"""A gain counts only if it is this many times the noise, since a search seeks out lucky errors."""
_OVERFLOWING = 1e100
"""In nats. A climb to such a height was stopped by the range of floats, and not by a maximum."""
_INVOLVED = 1e-3
"""In widths. A coordinate that a flat direction moves by more than this is named in the finding."""


def diagnose(driver: Driver, point: Point) -> Verdict:
    """Say what kind of maximum the point is, or lies next to."""
    if not driver.objective.exact and regular_verdict(driver, point) is None:
        # Telling a flat direction from a weak one takes more digits than differences have.
        driver.objective.make_exact()
        point = driver.newton(point.z, _NEWTON_STEPS)
    for _ in range(_MOST_RESTARTS):
        if (verdict := regular_verdict(driver, point)) is not None:
            return verdict
        with np.errstate(all="ignore"):
            outcome = _verdict_or_better_point(driver, point)
        if isinstance(outcome, Verdict):
            if outcome.status in CONVERGED and outcome.value < -_OVERFLOWING:
                return unfinished(driver.layout, point.z, point.value, Cause.NO_PROGRESS)
            return outcome
        end = driver.newton(outcome, _NEWTON_STEPS)
        if not end.value < point.value + LEAST_GAIN:
            break
        point = end
    return unfinished(driver.layout, point.z, point.value, Cause.NO_PROGRESS)


def unbounded_verdict(driver: Driver, point: Point) -> Verdict | None:
    """The verdict, if the likelihood grew steadily right up to where the climb stopped."""
    with np.errstate(all="ignore"):
        widths = CoordinateScales(driver.objective, point).widths
        return _collapse_verdict(driver, point, widths, last_resort=True)


def _verdict_or_better_point(driver: Driver, point: Point) -> Verdict | np.ndarray:
    """Examine a point that is not a regular maximum."""
    layout, objective = driver.layout, driver.objective
    is_better = functools.partial(_improves, objective, point)
    along = ridge.follow(driver, point)
    if isinstance(along, Verdict) or (along is not None and is_better(along)):
        return along
    if not point.stopped:
        return driver.newton(point.z, _PATIENT_STEPS).z
    scales = CoordinateScales(objective, point)
    widths = scales.widths
    if (verdict := _collapse_verdict(driver, point, widths, last_resort=False)) is not None:
        return verdict
    has_gradient = np.abs(point.grad * widths).max() > STATIONARY
    if not has_gradient and is_better(scales.best):
        return scales.best

    # First find the coordinates that are held at an edge of the support or at a kink.
    held, findings, flat = np.zeros(driver.size, bool), [], 0
    if (stepwise := steps.stepwise(objective, point, scales.reaches)).any():
        if is_better(z := steps.best_step(driver, point, scales.reaches, stepwise)):
            return z
        point = point._replace(z=steps.centred(driver, point.z, scales.reaches, stepwise))
        findings.append(_finding_at(layout, Cause.STEP, point.z, stepwise))
    if (sides := support.edge_sides(objective, point, widths)).any():
        z, proven = support.climb_along_edges(driver, point, widths, sides)
        if is_better(z):
            return z
        # At the limits of floating point, what looks like an edge may only be an overflow.
        if not proven or at_float_limits(layout, point, widths).any():
            return unfinished(layout, point.z, point.value, Cause.NO_PROGRESS)
        held = sides != 0
        findings.append(_finding_at(layout, Cause.SUPPORT_EDGE, z, held))
    elif (preconditioned := _climb_preconditioned(driver, point)) is not None:
        return preconditioned
    elif has_gradient:
        for offset in kinks.START_OFFSETS:
            end = driver.evaluate(kinks.climb_across_kinks(objective, point.z, widths, offset))
            if end.value < np.inf:
                if is_better(end.z):
                    return end.z
                point = end
            if (kink := kinks.kink_at(objective, point, widths)) is not None:
                held, flat = kink.coordinates, kink.flat_directions.shape[1]
                findings.append(_finding_at(layout, Cause.KINK, point.z, held))
                if flat:
                    involved = np.abs(kink.flat_directions).max(axis=1) > _INVOLVED * widths
                    findings.append(_finding_at(layout, Cause.FLAT, point.z, involved))
                break

    # The gradient must vanish in all the other coordinates.
    held = held | stepwise
    basis = np.diag(widths)[:, ~held]
    end = driver.newton(point.z, _NEWTON_STEPS if held.any() else 0, basis)
    if np.abs(end.grad).max(initial=0) > STATIONARY:
        if is_better(scales.best):
            return scales.best
        verdict = _collapse_verdict(driver, point, widths, last_resort=True)
        return verdict or unfinished(layout, point.z, point.value, Cause.NO_PROGRESS)
    weak = WeakDirections(driver, end.z, basis, scales.reaches)
    verdict = weak.verdict()
    if is_better(weak.best):
        return weak.best
    verdict = dataclasses.replace(
        verdict, findings=(*findings, *verdict.findings), flat=flat + verdict.flat
    )
    # Where a log or logit has run out of digits, rounding error looks like a kink.
    kinked = verdict.named(layout, "nonsmooth")[layout.scalar_of] & layout.is_log_scale
    if kinked.any() and (kinked & at_float_limits(layout, point, widths)).any():
        return unfinished(layout, point.z, point.value, Cause.NO_PROGRESS)
    return verdict


def _finding_at(layout: Layout, cause: Cause, z: np.ndarray, coordinates: np.ndarray) -> Finding:
    """The finding about every scalar that the marked coordinates move at z."""
    moved = layout.derivatives(z, np.eye(layout.size)[:, coordinates]).any(axis=1)
    return finding(layout, cause, np.union1d(np.flatnonzero(moved), layout.scalar_of[coordinates]))


def _noise(objective: Objective, z: np.ndarray, value: float) -> float:
    """The rounding error of the loss near z, from second differences."""
    moves = _NOISE_MOVE * z * np.random.default_rng(0).standard_normal((_NOISE_SAMPLES, len(z)))
    errors = [objective.value(z + move) + objective.value(z - move) - 2 * value for move in moves]
    largest = max((abs(error) for error in errors if np.isfinite(error)), default=0.0)
    return min(largest, _LARGEST_NOISE)


def _improves(objective: Objective, point: Point, z: np.ndarray) -> bool:
    """Whether z is better than the point by more than rounding error."""
    value = objective.value(z)
    gain = point.value - value - LEAST_GAIN - LOSS_ROUNDING * abs(point.value)
    return gain > 0 and gain > _NOISE_MARGIN * _noise(objective, z, value) + objective.rounding()


def _climb_preconditioned(driver: Driver, point: Point) -> np.ndarray | None:
    """Climb again in whitened coordinates, in case ill conditioning stopped the first climb.

    Returns the end if it is a regular maximum, or if it is better and some directions are flat.
    """
    root = whiten(driver, point, np.eye(driver.size))[0]
    z = driver.newton(point.z, _NEWTON_STEPS, root).z
    if regular_verdict(driver, driver.evaluate(z)) is not None:
        return z
    has_flat_directions = not root.any(axis=0).all()
    return z if has_flat_directions and _improves(driver.objective, point, z) else None


def _collapse_verdict(
    driver: Driver, point: Point, widths: np.ndarray, *, last_resort: bool
) -> Verdict | None:
    """The verdict on a collapse, if there is one. Other parameters keep any standard errors."""
    if (scalars := collapsing_scalars(driver, point, widths, last_resort=last_resort)) is None:
        return None
    layout = driver.layout
    basis = np.eye(driver.size)[:, ~np.isin(layout.scalar_of, scalars)]
    local = whiten(driver, driver.evaluate(point.z, basis), basis)[1] if basis.size else None
    root = np.full((driver.size, 1), np.nan) if local is None else local.root
    return Verdict(point.z, point.value, (finding(layout, Cause.COLLAPSE, scalars),), root)
