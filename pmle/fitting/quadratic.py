"""The test for a regular maximum.

A small gradient and a definite Hessian are not enough: both also hold far out on a slope that
levels off. What tells them apart is whether the Hessian still predicts the gradient at many times
the distance that seems to be left. If it does, a true maximum lies within that ball.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from pmle.fitting.driver import Driver, Point

NEGLIGIBLE = 1e-3
"""The most that may be left to go, in standard errors."""
MARGIN = 30.0
TOLERANCE = 0.25
WEAK = 1e-5
"""A scaled curvature below this marks a combination of coordinates that needs its own probe."""
PROBES = (1e-2, 1e-4, 1e-6)
"""Distances in standard errors. A strongly curved valley is quadratic only at the shorter ones."""


class Quadratic(NamedTuple):
    """Directions of unit curvature, the gradient along them, and the standard errors left to go."""

    root: np.ndarray
    grad: np.ndarray
    distance: Any
    oblique: np.ndarray | None = None
    """A rotation of `root` that isolates weak combinations of coordinates, if there are any."""


@functools.cache
def _sizes(count: int) -> np.ndarray:
    """Numbers near 1 with no pattern that a symmetric model could cancel."""
    return np.random.default_rng(0).uniform(0.8, 1.0, count)


def whitening(hessian: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A symmetric change of basis to unit curvature, the least scaled curvature, and its axes."""
    scale = 1 / np.sqrt(np.abs(hessian.diagonal(axis1=-2, axis2=-1)))[..., None]
    curvatures, axes = np.linalg.eigh(scale * hessian * scale.mT)
    stretch = 1 / np.sqrt(np.maximum(np.abs(curvatures), 1e-15))[..., None, :]
    return scale * axes * stretch @ axes.mT, curvatures[..., 0], axes


def probe_direction(grad: np.ndarray) -> np.ndarray:
    """A move along every axis at once.

    A weak direction that is an axis cannot hide from it, and by taking the gradient's signs it
    cannot miss the direction that is left to go.
    """
    return np.where(grad < 0, -1.0, 1.0) * _sizes(grad.shape[-1])


def bears_out(local: Quadratic, length: Any, grad: np.ndarray) -> np.ndarray:
    """Whether `grad`, taken at `length` times the probe direction, is as the quadratic predicts."""
    with np.errstate(all="ignore"):
        change = (grad[..., None, :] @ local.root)[..., 0, :] - local.grad
        error = change / np.asarray(length)[..., None] - probe_direction(local.grad)
        onward = np.abs((error * local.grad).sum(axis=-1))
        return (np.abs(error).max(axis=-1) < TOLERANCE) & (onward <= TOLERANCE * local.distance)


def whiten(driver: Driver, point: Point, basis: np.ndarray) -> tuple[np.ndarray, Quadratic | None]:
    """Directions of about unit curvature in `basis`; and the quadratic, if the Hessian is definite.

    An ill-conditioned Hessian is taken again along those directions, where it keeps its digits.
    The whitening is symmetric, so each direction stays as near to its coordinate as it can.
    """
    oblique = None
    for _ in range(3):
        diagonal = np.abs(point.hessian.diagonal())
        if not (point.value < np.inf and diagonal.min() > 1e-300):
            break
        change, lowest, axes = whitening(point.hessian)
        basis = basis @ change
        if oblique is None and lowest < WEAK:
            oblique = axes
        if lowest > 1e-6:
            grad = point.grad @ change
            return basis, Quadratic(basis, grad, float(np.sqrt(grad @ grad)), oblique)
        if lowest < -1e-6:
            break
        point = driver.look(point.z, basis)
    return basis, None


def holds(driver: Driver, point: Point, local: Quadratic) -> bool:
    """Whether the point is negligibly far from a maximum that is quadratic in `local`."""
    if not local.distance <= NEGLIGIBLE:
        return False
    if (turn := local.oblique) is not None:
        turned = Quadratic(local.root @ turn, local.grad @ turn, local.distance)
        if not holds(driver, point, turned):
            return False
    direction = probe_direction(local.grad)

    def predicted(length: float) -> bool:
        level, grad = driver.objective.slope(point.z + length * (local.root @ direction))
        if abs(length) < PROBES[0]:
            # Rounding error can look smooth from very near, but the values do not bear it out.
            rise = length**2 * (direction @ direction) / 2
            surprise = abs(level - point.value - length * local.grad @ direction - rise)
            if not surprise < rise / 2 + 1e-14 * abs(point.value):
                return False
        return level < np.inf and bool(bears_out(local, length, grad))

    lengths = dict.fromkeys(max(probe, MARGIN * local.distance) for probe in PROBES)
    return any(predicted(length) and predicted(-length) for length in lengths)
