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
def signs(size: int) -> np.ndarray:
    """A fixed direction that moves every coordinate by about 1."""
    rng = np.random.default_rng(0)
    return rng.choice([-1.0, 1.0], size) * rng.uniform(0.8, 1.0, size)


def whiten(driver: Driver, point: Point, basis: np.ndarray) -> tuple[np.ndarray, Quadratic | None]:
    """Directions of about unit curvature in `basis`; and the quadratic, if the Hessian is definite.

    An ill-conditioned Hessian is taken again along those directions, where it keeps its digits.
    """
    for _ in range(3):
        diagonal = np.abs(np.diagonal(point.hessian))
        if not (np.isfinite(point.value) and (diagonal > 1e-300).all()):
            break
        scale = 1 / np.sqrt(diagonal)
        curvatures, axes = np.linalg.eigh(scale[:, None] * point.hessian * scale)
        change = scale[:, None] * axes / np.sqrt(np.maximum(np.abs(curvatures), 1e-15))
        basis = basis @ change
        if curvatures[0] > 1e-6:
            grad = point.grad @ change
            return basis, Quadratic(basis, grad, float(np.sqrt(grad @ grad)))
        if curvatures[0] < -1e-6:
            break
        point = driver.look(point.z, basis)
    return basis, None


def holds(driver: Driver, z: np.ndarray, local: Quadratic) -> bool:
    """Whether z is within a negligible distance of a maximum that is quadratic along `local`."""
    if not local.distance <= NEGLIGIBLE:
        return False
    direction = signs(len(local.grad))
    move = local.root @ direction

    def predicted(length: float) -> bool:
        level, grad = driver.objective.slope(z + length * move)
        error = (grad @ local.root - local.grad) / length - direction
        return level < np.inf and bool(np.abs(error).max() < TOLERANCE)

    lengths = dict.fromkeys(max(probe, MARGIN * local.distance) for probe in PROBES)
    return any(predicted(length) and predicted(-length) for length in lengths)
