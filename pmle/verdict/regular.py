"""The test for a regular maximum.

A small gradient and a positive definite Hessian are not enough: both also hold far out on a slope
that levels off. So the Hessian must also predict the gradient at many times the length of the
Newton step. If it does, a true maximum lies within that distance, as in Kantorovich's theorem.

A *scaled* curvature is an eigenvalue of the Hessian after its diagonal has been scaled to 1.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from pmle.numerics.arrays import EitherArray, Scalar, namespace
from pmle.optimize.driver import Driver, Point
from pmle.optimize.objective import LOSS_ROUNDING, TINY, Objective
from pmle.verdict.findings import Verdict

NEGLIGIBLE = 1e-3
"""In standard errors. A point whose Newton decrement is below this is as good as the maximum."""
PROBE_MARGIN = 30.0
"""The quadratic model is tested at no less than this many times the length of the Newton step."""
CURVATURE_TOLERANCE = 0.25
"""The relative change in curvature that is allowed. On a slope that levels off it is near 1."""
PROBES = (1e-2, 1e-4, 1e-6)
"""Distances in standard errors. A strongly curved valley is quadratic only at the shorter ones."""
WEAK = 1e-5
"""A scaled curvature below this marks a combination of coordinates that needs its own probe."""
FLAT = 1e-26
"""A scaled curvature below this is rounding error, whose square is about 1e-32 an operation."""
_RECOMPUTE_BELOW = (1e-7, 1e-14, 1e-21)
"""Scaled curvatures below each of these are computed again, since a matrix keeps only 16 digits."""
_EIGENVALUE_ROUNDING = 1e-15
"""A scaled curvature from one eigendecomposition may be wrong by this much."""
_HUGE = 1e100
"""Derivatives beyond this, or curvatures below its inverse, make no usable quadratic."""
_PROBE_SIZES = 0.8, 1.0
"""A probe's components are drawn from this range, so that a model's symmetry cannot cancel them."""

Numbers = float | np.ndarray
"""One number, or one for each of several points."""

_last_tested: "WeakKeyDictionary[Driver, tuple[bytes, Verdict | None]]" = WeakKeyDictionary()
"""The test takes passes over the data, and a search often asks twice about the same point."""


class Quadratic(NamedTuple):
    """A quadratic model of the loss at a point, in a basis where its Hessian is the identity."""

    root: np.ndarray
    """The basis, as columns in z. Its outer product is the inverse Hessian."""
    grad: np.ndarray
    distance: Numbers
    """The Newton decrement, which is the distance to the model's optimum in standard errors."""
    eigenvectors: np.ndarray | None = None
    """If some combinations of coordinates are `WEAK`, the rotation of `root` that isolates them."""

    def optimum(self, point: Point) -> tuple[np.ndarray, float]:
        """The coordinates and the loss after a Newton step from the point that this models."""
        return point.z - self.root @ self.grad, point.value - float(self.distance) ** 2 / 2


@functools.cache
def _probe_sizes(count: int) -> np.ndarray:
    return np.random.default_rng(0).uniform(*_PROBE_SIZES, count)


def whitening(hessian: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A symmetric change of basis to unit curvature, the least scaled curvature, and the axes.

    The Hessian may have leading axes.
    """
    xp = namespace(hessian)
    scale = 1 / xp.sqrt(abs(hessian.diagonal(axis1=-2, axis2=-1)))[..., None]
    curvatures, axes = xp.linalg.eigh(scale * hessian * scale.mT)
    inverse_roots = 1 / xp.sqrt(xp.maximum(abs(curvatures), _EIGENVALUE_ROUNDING))[..., None, :]
    return scale * axes * inverse_roots @ axes.mT, curvatures[..., 0], axes


def quadratic_of(
    value: Scalar, grad: EitherArray, hessian: EitherArray, basis: EitherArray
) -> tuple[Quadratic, np.ndarray, np.ndarray]:
    """The quadratic, its least scaled curvature (-1 if it has none), and the axes.

    The derivatives are along the basis. They may be JAX arrays, and may have leading axes.
    """
    xp = namespace(grad)
    usable = xp.isfinite(value) & (xp.abs(grad).max(axis=-1) < _HUGE)
    usable &= xp.abs(hessian).max(axis=(-2, -1)) < _HUGE**2
    usable &= hessian.diagonal(axis1=-2, axis2=-1).min(axis=-1) > 1 / _HUGE
    change, lowest, axes = whitening(
        xp.where(usable[..., None, None], hessian, np.eye(grad.shape[-1]))
    )
    grad = xp.vecmat(xp.where(usable[..., None], grad, 0.0), change)
    local = Quadratic(xp.matmul(basis, change), grad, xp.linalg.norm(grad, axis=-1))
    return local, xp.where(usable, lowest, -1.0), axes


def _probe_direction(grad: np.ndarray) -> np.ndarray:
    """A move along every axis at once.

    A weak direction that is an axis cannot hide from it, and by taking the gradient's signs it
    cannot miss the direction that is left to go.
    """
    return namespace(grad).where(grad < 0, -1.0, 1.0) * _probe_sizes(grad.shape[-1])


def principal_axes(
    hessian: np.ndarray, times: Callable[[np.ndarray], np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """The eigenvalues and eigenvectors of a scaled Hessian. `times` multiplies it by columns.

    The matrix has lost its smallest eigenvalues to rounding, but a Hessian-vector product along
    their axes keeps them. They are recomputed from the Schur complement of the larger ones.
    """
    curvatures, axes = np.linalg.eigh(hessian)
    for level in _RECOMPUTE_BELOW:
        small = np.abs(curvatures) < level
        if not (small.any() and np.isfinite(products := times(axes[:, small])).all()):
            break
        cross = axes[:, ~small].T @ products
        shift = cross / curvatures[~small, None]
        block = axes[:, small].T @ products - cross.T @ shift
        curvatures[small], rotation = np.linalg.eigh(block / 2 + block.T / 2)
        axes[:, small] = (axes[:, small] - axes[:, ~small] @ shift) @ rotation
    return curvatures, axes


def principal_axes_in(
    driver: Driver, z: np.ndarray, basis: np.ndarray, hessian: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """`principal_axes` for the Hessian at z in a basis that scales it."""

    def times(columns: np.ndarray) -> np.ndarray:
        products = driver.objective.derivatives(z, driver.padded(basis @ columns))[2]
        return basis.T @ np.asarray(products)[:, : columns.shape[1]]

    return principal_axes(hessian, times)


def whiten(driver: Driver, point: Point, basis: np.ndarray) -> tuple[np.ndarray, Quadratic | None]:
    """Directions of unit curvature within `basis`, and the quadratic if the Hessian is definite.

    The whitening is symmetric, so each direction stays as near to its coordinate as it can. If
    some directions are flat, they are columns of zeros instead, so that no climb follows them.
    """
    diagonal = np.abs(point.hessian.diagonal())
    used = diagonal > TINY
    if not (point.value < np.inf and used.any()):
        return basis, None
    scale = 1 / np.sqrt(diagonal[used])
    scaled = basis[:, used] * scale
    curvatures, axes = principal_axes_in(
        driver, point.z, scaled, scale[:, None] * point.hessian[used][:, used] * scale
    )
    curving = np.abs(curvatures) > FLAT
    unit = axes[:, curving] / np.sqrt(np.abs(curvatures[curving]))
    if lacking := len(used) - unit.shape[1]:
        return np.pad(scaled @ unit, ((0, 0), (0, lacking))), None
    root, grad = scaled @ unit @ axes.T, (point.grad * scale) @ unit @ axes.T
    if curvatures.min() < 0:
        return root, None
    eigenvectors = axes if curvatures.min() < WEAK else None
    return root, Quadratic(root, grad, float(np.sqrt(grad @ grad)), eigenvectors)


def predicts_gradient(
    value_and_grad: Callable[..., Sequence[Scalar]],
    z: EitherArray,
    value: Scalar,
    local: Quadratic,
    length: EitherArray,
) -> np.ndarray:
    """Whether `local` predicts the gradient at this signed distance from z, in NumPy or JAX."""
    xp, direction = namespace(local.grad), _probe_direction(local.grad)
    loss, grad = value_and_grad(z + length[..., None] * xp.matvec(local.root, direction))
    with np.errstate(all="ignore"):
        error = (xp.vecmat(grad, local.root) - local.grad) / length[..., None] - direction
        agrees = xp.isfinite(loss) & (abs(error).max(axis=-1) < CURVATURE_TOLERANCE)
        agrees &= abs(xp.vecdot(error, local.grad)) <= CURVATURE_TOLERANCE * local.distance
        # Rounding error can look smooth from very near, so a short probe checks the loss too.
        rise = length**2 * xp.vecdot(direction, direction) / 2
        misfit = abs(loss - value - length * xp.vecdot(local.grad, direction) - rise)
        confirmed = misfit < rise / 2 + LOSS_ROUNDING * xp.abs(value)
    return agrees & (confirmed | (xp.abs(length) >= PROBES[0]))


def is_quadratic(
    value_and_grad: Callable[[np.ndarray], tuple[Numbers, np.ndarray]],
    z: np.ndarray,
    value: Numbers,
    local: Quadratic,
    probes: Sequence[float] = PROBES,
) -> np.ndarray:
    """Whether `local` predicts the gradient on both sides of z, at one of the probes' distances.

    To test many points at once, give every argument leading axes, which `value_and_grad` must take.
    """
    predicts = functools.partial(predicts_gradient, value_and_grad, z, value, local)
    passed, tried = np.zeros(np.shape(value), bool), None
    for probe in probes:
        length = np.asarray(np.maximum(probe, PROBE_MARGIN * local.distance))
        if tried is not None and np.array_equal(length, tried):
            break
        ahead, tried = predicts(length), length
        if ahead.any():
            passed |= ahead & predicts(np.asarray(-length))
            if passed.all():
                break
    return passed


def is_quadratic_maximum(objective: Objective, point: Point, local: Quadratic) -> bool:
    """Whether the point is negligibly far from a maximum that is quadratic in `local`."""
    if not local.distance <= NEGLIGIBLE:
        return False
    models = [local]
    if (rotation := local.eigenvectors) is not None:
        models.insert(0, Quadratic(local.root @ rotation, local.grad @ rotation, local.distance))
    return all(is_quadratic(objective.value_and_grad, point.z, point.value, q) for q in models)


def regular_verdict(driver: Driver, point: Point) -> Verdict | None:
    """The verdict, if the point is a regular maximum."""
    key, known = point.z.tobytes(), _last_tested.get(driver)
    if known is None or known[0] != key:
        known = _last_tested[driver] = key, _test(driver, point)
    return known[1]


def _test(driver: Driver, point: Point) -> Verdict | None:
    _, local = whiten(driver, point, np.eye(driver.size))
    if local is None or not is_quadratic_maximum(driver.objective, point, local):
        return None
    # The last Newton step is so short that the loss and its curvature need not be taken again.
    return Verdict(*local.optimum(point), (), local.root)
