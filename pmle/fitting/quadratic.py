"""The test for a regular maximum.

A small gradient and a definite Hessian are not enough: both also hold far out on a slope that
levels off. What tells them apart is whether the Hessian still predicts the gradient at many times
the distance that seems to be left. If it does, a true maximum lies within that ball.
"""

import functools
from typing import NamedTuple

import numpy as np

from pmle.fitting.driver import Driver, Point

NEGLIGIBLE = 1e-3
"""The most that may be left to go, in standard errors."""
MARGIN = 30.0
TOLERANCE = 0.25
PROBES = (1e-2, 1e-4, 1e-6)
"""Distances in standard errors. A strongly curved valley is quadratic only at the shorter ones."""


class Quadratic(NamedTuple):
    """Directions of unit curvature, the gradient along them, and the standard errors left to go."""

    root: np.ndarray
    grad: np.ndarray
    distance: float


@functools.cache
def _sizes(count: int) -> np.ndarray:
    """Numbers near 1 with no pattern that a symmetric model could cancel."""
    return np.random.default_rng(0).uniform(0.8, 1.0, count)


def whiten(driver: Driver, point: Point, basis: np.ndarray) -> tuple[np.ndarray, Quadratic | None]:
    """Directions of about unit curvature in `basis`; and the quadratic, if the Hessian is definite.

    An ill-conditioned Hessian is taken again along those directions, where it keeps its digits.
    """
    for again in (False, True, True):
        diagonal = np.abs(np.diagonal(point.hessian))
        if not (np.isfinite(point.value) and (diagonal > 1e-300).all()):
            break
        scale = 1 / np.sqrt(diagonal)
        curvatures, axes = np.linalg.eigh(scale[:, None] * point.hessian * scale)
        change = scale[:, None] * axes / np.sqrt(np.maximum(np.abs(curvatures), 1e-15))
        if again:
            change = change @ axes.T  # so that a weak direction stays on an axis of its own
        basis = basis @ change
        if curvatures[0] > 1e-6:
            grad = point.grad @ change
            return basis, Quadratic(basis, grad, float(np.sqrt(grad @ grad)))
        if curvatures[0] < -1e-6:
            break
        point = driver.look(point.z, basis)
    return basis, None


def holds(driver: Driver, point: Point, local: Quadratic) -> bool:
    """Whether the point is within a negligible distance of a maximum that is quadratic along `local`."""
    if not local.distance <= NEGLIGIBLE:
        return False
    # One probe moves along every axis. Taking the gradient's signs, it cannot miss that direction.
    direction = np.where(local.grad < 0, -1.0, 1.0) * _sizes(len(local.grad))
    slope = local.grad / (local.distance + 1e-300)
    move = local.root @ direction

    def predicted(length: float) -> bool:
        level, grad = driver.objective.slope(point.z + length * move)
        error = (grad @ local.root - local.grad) / length - direction
        rise = length**2 * (direction @ direction) / 2
        # Rounding error can look smooth from very near, but then the values do not bear it out.
        surprise = abs(level - point.value - length * local.grad @ direction - rise)
        allowed = np.inf if abs(length) >= PROBES[0] else rise / 2 + 1e-14 * abs(level)
        return bool(surprise < allowed and max(np.abs(error).max(), abs(error @ slope)) < TOLERANCE)

    lengths = dict.fromkeys(max(probe, MARGIN * local.distance) for probe in PROBES)
    return any(predicted(length) and predicted(-length) for length in lengths)
