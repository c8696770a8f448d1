"""Correct a predicted maximum by Newton steps, as the predictor-corrector method does.

This is the quick way from one point of a profile to the next. Where it fails, the caller makes a
full refit, which can tell what kind of point it has reached.
"""

from typing import NamedTuple

import numpy as np

from pmle.fitting.evaluate.objective import ModelObjective
from pmle.models.problem import Problem
from pmle.optimize.differences.shortcut import Differenced
from pmle.optimize.driver import MAX_LOG_STEP, Driver
from pmle.optimize.objective import Objective
from pmle.optimize.steps import Newton
from pmle.verdict.regular import NEGLIGIBLE, is_quadratic_maximum, whiten

_LOOSE = 30.0
"""A log or logit with a standard error above this may be on its way to an edge, from where it would
have too little slope to come back."""
_INTERVAL_STEPS = 12
"""A prediction that takes more Newton steps than this to correct is not near a regular maximum."""
_NEAR_END = 0.1
"""In nats. The points this near to an interval's end decide where it is."""
_MOST_CHORD_STEPS = 6
"""How many steps may use the neighbour's Hessian. Each gains about a digit."""


class Accuracy(NamedTuple):
    """How well a maximum must be known."""

    distance: float
    """The longest Newton step that may be left, in standard errors."""
    steps: int
    """The most steps that are taken to come so close."""
    tested_from: float = np.inf
    """From this loss upwards, it must pass the test for a regular maximum."""
    height_only: bool = False
    """Whether a maximum on an edge may be left short of it, with no verdict."""


FOR_PICTURES = Accuracy(0.01, 40, height_only=True)
"""A picture needs only the height. That is known to 1e-4 nats even on a slope that levels off
towards an edge, where each step gains a constant share of what is left."""


def for_interval(loss_at_ends: float) -> Accuracy:
    """The accuracy for an interval. A point that is inside would be inside at its maximum too."""
    return Accuracy(NEGLIGIBLE, _INTERVAL_STEPS, loss_at_ends - _NEAR_END)


class Prediction(NamedTuple):
    """Where the next maximum is expected."""

    z: np.ndarray
    ceiling: float = np.inf
    """The prediction is refused unless its loss is below this."""
    root: np.ndarray | None = None
    """About a square root of the inverse Hessian there."""


class Maximum(NamedTuple):
    """Where a refit ended."""

    z: np.ndarray
    value: float
    root: np.ndarray | None
    """A square root of the inverse Hessian, if the next maximum can be predicted from it."""
    trusted: bool = True
    """Whether the refit reached its highest value."""


def _chord_steps(objective: Objective, prediction: Prediction, distance: float) -> np.ndarray:
    """Newton steps that all use the predicted Hessian, for as long as they lower the loss."""
    best, lowest, root = prediction
    if root is None:
        return best
    z = best
    for _ in range(_MOST_CHORD_STEPS):
        value, grad = objective.value_and_grad(z)
        if not (value < lowest and np.isfinite(grad).all()):
            break
        best, lowest, slopes = z, value, grad @ root
        step = root @ slopes
        if not np.abs(step[objective.layout.is_log_scale]).max(initial=0) < MAX_LOG_STEP:
            break
        z = z - step
        if slopes @ slopes < distance**2:
            return z
    return best


def correct(problem: Problem, prediction: Prediction, accuracy: Accuracy) -> Maximum | None:
    """The maximum that a few Newton steps reach from a prediction, if they do."""
    objective, z = ModelObjective(problem), prediction.z
    if not objective.cheap_hessian:
        z = _chord_steps(objective, prediction, accuracy.distance)
    if objective.prefers_differences:
        driver = Driver(Differenced(objective, prediction.root, for_errors=False))
    else:
        driver = Driver(objective)
    # A step gains half its squared length. Another half leaves room for the trust region's damping.
    point = driver.newton(z, accuracy.steps, stepper=Newton(accuracy.distance**2 / 4))
    if not (point.stopped and point.trace[0] < prediction.ceiling):
        return None
    _, local = whiten(driver, point, np.eye(len(z)))
    if local is None or not local.distance <= accuracy.distance or problem.is_rough(point.z):
        return None
    of_logs = local.root[problem.layout.is_log_scale]
    loose = (np.vecdot(of_logs, of_logs) > _LOOSE**2).any()
    if loose and accuracy.height_only:
        return Maximum(*local.optimum(point), None)
    tested = loose or point.value >= accuracy.tested_from
    if tested and not is_quadratic_maximum(driver.objective, point, local):
        return None
    return Maximum(*local.optimum(point), local.root)
