"""The test for a regular maximum.

A small gradient and a definite Hessian are not enough: both also hold far out on a slope that
levels off. What tells them apart is whether the Hessian still predicts the gradient at many times
the distance that seems to be left. If it does, a true maximum lies within that ball.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from pmle.optimize.driver import Driver, Point
from pmle.optimize.objective import Objective
from pmle.verdict.findings import Verdict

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


Slope = Callable[[np.ndarray], tuple[Any, np.ndarray]]

_last_tested: "WeakKeyDictionary[Driver, tuple[bytes, Verdict | None]]" = WeakKeyDictionary()
"""The test takes passes over the data, and a search often asks twice about the same point."""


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
        square = driver.padded(basis @ columns)  # the shape that is compiled already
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


def is_quadratic(
    slope: Slope, z: np.ndarray, value: Any, local: Quadratic, probes: Sequence[float] = PROBES
) -> np.ndarray:
    """Whether `local` predicts the gradient on both sides of z, at one of the probes' distances.

    The arguments may have leading axes, which `slope` must then take, for many points at once.
    """
    direction = probe_direction(local.grad)
    move = np.matvec(local.root, direction)

    def predicts(length: np.ndarray) -> np.ndarray:
        level, grad = slope(z + length[..., None] * move)
        with np.errstate(all="ignore"):
            error = (np.vecmat(grad, local.root) - local.grad) / length[..., None] - direction
            onward = np.abs(np.vecdot(error, local.grad))
            # Rounding error can look smooth from very near, but the values do not bear it out.
            rise = length**2 * np.vecdot(direction, direction) / 2
            surprise = np.abs(level - value - length * np.vecdot(local.grad, direction) - rise)
            real = (np.abs(length) >= PROBES[0]) | (surprise < rise / 2 + 1e-14 * np.abs(value))
            close = (np.abs(error).max(axis=-1) < TOLERANCE) & (
                onward <= TOLERANCE * local.distance
            )
        return np.isfinite(level) & real & close

    passed, tried = np.zeros(np.shape(value), bool), np.array(np.nan)
    for probe in probes:
        length = np.asarray(np.maximum(probe, MARGIN * local.distance))
        if passed.all() or np.array_equal(length, tried):
            break
        ahead, tried = predicts(length), length
        if ahead.any():
            passed |= ahead & predicts(np.asarray(-length))
    return passed


def holds(objective: Objective, point: Point, local: Quadratic) -> bool:
    """Whether the point is negligibly far from a maximum that is quadratic in `local`."""
    if not local.distance <= NEGLIGIBLE:
        return False
    bases = [local]
    if (turn := local.oblique) is not None:
        bases.insert(0, Quadratic(local.root @ turn, local.grad @ turn, local.distance))
    return all(
        is_quadratic(objective.value_and_grad, point.z, point.value, basis) for basis in bases
    )


def regular(driver: Driver, point: Point) -> Verdict | None:
    """The verdict, if the point is a regular maximum."""
    key, known = point.z.tobytes(), _last_tested.get(driver)
    if known is None or known[0] != key:
        known = _last_tested[driver] = key, _test(driver, point)
    return known[1]


def _test(driver: Driver, point: Point) -> Verdict | None:
    _, local = whiten(driver, point, np.eye(driver.size))
    if local is None or not holds(driver.objective, point, local):
        return None
    # The last Newton step is so short that the loss and its curvature need not be taken again.
    return Verdict(
        point.z - local.root @ local.grad, point.value - local.distance**2 / 2, (), local.root
    )
