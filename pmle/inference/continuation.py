"""Correct a predicted maximum by Newton steps, as the predictor-corrector method does.

This is the quick way from one point of a profile to the next. Where it fails, the caller makes a
full refit, which can tell what kind of point it has reached.
"""

from typing import NamedTuple

import numpy as np

from pmle.fitting.evaluate.objective import ModelObjective
from pmle.models.problem import Problem
from pmle.optimize.driver import Driver
from pmle.optimize.steps import Newton
from pmle.verdict.regular import NEGLIGIBLE, is_quadratic_maximum, whiten


class Accuracy(NamedTuple):
    """How well a maximum must be known."""

    distance: float
    """The longest Newton step that may be left, in standard errors."""
    steps: int
    """The most steps that are taken to come so close."""
    regular: bool
    """Whether it must pass the test for a regular maximum."""


FOR_INTERVALS = Accuracy(NEGLIGIBLE, 12, regular=True)
FOR_PICTURES = Accuracy(0.01, 40, regular=False)
"""A picture needs only the height. That is known to 1e-4 nats even on a slope that levels off
towards an edge, where each step gains a constant share of what is left."""


class Maximum(NamedTuple):
    """A maximum's coordinates and loss, and a square root of the inverse Hessian there."""

    z: np.ndarray
    value: float
    root: np.ndarray


def correct(problem: Problem, z: np.ndarray, ceiling: float, accuracy: Accuracy) -> Maximum | None:
    """The maximum that a few Newton steps reach from a prediction z, if they do.

    The prediction is refused unless its loss is below `ceiling`.
    """
    driver = Driver(ModelObjective(problem))
    # A step gains half its squared length. Another half leaves room for the trust region's damping.
    point = driver.newton(z, accuracy.steps, stepper=Newton(accuracy.distance**2 / 4))
    if not (point.stopped and point.trace[0] < ceiling):
        return None
    _, local = whiten(driver, point, np.eye(len(z)))
    if local is None or not local.distance <= accuracy.distance:
        return None
    if accuracy.regular and not is_quadratic_maximum(driver.objective, point, local):
        return None
    if problem.is_rough(point.z):
        return None
    return Maximum(*local.optimum(point), local.root)
