"""The test for a regular maximum.

A small gradient and a definite Hessian are not enough: both also hold far out on a slope that
levels off. What tells them apart is whether the Hessian still predicts the gradient at many times
the distance that seems to be left. If it does, a true maximum lies within that ball.
"""

import functools
from collections.abc import Callable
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
FAINT = (1e-7, 1e-14, 1e-21)
"""Scaled curvatures below each of these are taken again, since each taking keeps only 16 digits."""
FLAT = 1e-26
"""A scaled curvature below this is rounding error, whose square is about 1e-32 an operation."""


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


def principal(
    hessian: np.ndarray, times: Callable[[np.ndarray], np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """The curvatures and axes of a scaled Hessian, whose product with some columns is `times`.

    The matrix has lost its faint curvatures to rounding, but a product along a faint axis keeps
    them. Any part of a stiffer axis that such a product reveals is taken out.
    """
    curvatures, axes = np.linalg.eigh(hessian)
    for level in FAINT:
        faint = np.abs(curvatures) < level
        if not (faint.any() and np.isfinite(products := times(axes[:, faint])).all()):
            break
        cross = axes[:, ~faint].T @ products
        shift = cross / curvatures[~faint, None]
        block = axes[:, faint].T @ products - cross.T @ shift
        curvatures[faint], turn = np.linalg.eigh(block / 2 + block.T / 2)
        axes[:, faint] = (axes[:, faint] - axes[:, ~faint] @ shift) @ turn
    return curvatures, axes


def principal_in(
    driver: Driver, z: np.ndarray, basis: np.ndarray, hessian: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """`principal` for the Hessian at z in a basis that scales it."""

    def times(columns: np.ndarray) -> np.ndarray:
        square = driver.frame(z, basis @ columns).basis  # the shape that is compiled already
        return basis.T @ driver.objective.derivatives(z, square)[2][:, : columns.shape[1]]

    return principal(hessian, times)


def whiten(driver: Driver, point: Point, basis: np.ndarray) -> tuple[np.ndarray, Quadratic | None]:
    """Directions of about unit curvature in `basis`; and the quadratic, if the Hessian is definite.

    The whitening is symmetric, so each direction stays as near to its coordinate as it can. If
    some directions are flat, they are columns of zeros instead, so that no climb follows them.
    """
    diagonal = np.abs(point.hessian.diagonal())
    used = diagonal > 1e-300
    if not (point.value < np.inf and used.any()):
        return basis, None
    scale = 1 / np.sqrt(diagonal[used])
    scaled = basis[:, used] * scale
    curvatures, axes = principal_in(
        driver, point.z, scaled, scale[:, None] * point.hessian[np.ix_(used, used)] * scale
    )
    bent = np.abs(curvatures) > FLAT
    unit = axes[:, bent] / np.sqrt(np.abs(curvatures[bent]))
    if lacking := len(used) - unit.shape[1]:
        return np.pad(scaled @ unit, ((0, 0), (0, lacking))), None
    root, grad = scaled @ unit @ axes.T, (point.grad * scale) @ unit @ axes.T
    if curvatures.min() < 0:
        return root, None
    oblique = axes if curvatures.min() < WEAK else None
    return root, Quadratic(root, grad, float(np.sqrt(grad @ grad)), oblique)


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
