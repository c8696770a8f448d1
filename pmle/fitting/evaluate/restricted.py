"""The restricted likelihood (REML), as a loss in all the coordinates.

Let b be the coordinates that are integrated out, and θ the others. Let g be minus the joint
log-density at the latents' mode, and L the usual loss, in which Laplace's approximation has taken
the latents out. Without latents the two are the same. Given θ, g has its least value at the mode of
b, with the Hessian H. One Laplace approximation over b and the latents together is then

    R(θ) = L + log det(H / 2π) / 2,   at the mode of b.

The loss here is g(b, θ) + C(θ), with the correction C = R - g at the mode. Its least value over b
is R, so the optimiser, the verdict and profiles treat it as they do any other.

Only the gradient of L and second derivatives of g are compiled. Higher ones are finite differences,
since compiling them would take several times as long as the whole fit.
"""

import contextlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pmle.fitting.evaluate.conditional import Conditional
from pmle.numerics.arrays import EitherArray
from pmle.verdict.findings import Verdict

Joint = Callable[[np.ndarray, np.ndarray, np.ndarray], tuple[float, np.ndarray, np.ndarray]]
"""From z, offsets and directions as columns: g and its gradient at z plus the first offset, and the
Hessian at z plus each offset times that offset's direction."""
Marginal = Callable[[np.ndarray], tuple[float, np.ndarray]]
"""L and its gradient."""

_MOST_STEPS = 60
"""After this many Newton steps, accepted or not, b is taken to have no mode."""
_FOUND, _NOISE = 1e-8, 1e-4
"""In standard errors. The search for the mode ends at a Newton step below the first, or at one
below the second that has stopped shrinking. Below the second, rounding may hide a step's gain."""
_CURVATURE_RANGE = 1e3
"""H keeps its digits along directions whose curvatures are within this factor of each other."""
_LEAST_CURVATURE = 1e-15
"""A smaller share of the largest curvature is lost to rounding."""
_COLLINEAR = 1e11
"""Scaled directions of unit curvature with a larger condition number mean that H is singular."""
_STEP_IN_B = 3e-3
"""In standard errors. Third derivatives are differences over this."""
_SAME_CURVATURE = 1e-6
"""g is quadratic in b if a standard error changes its curvature by less than this share."""
_STEP_IN_THETA = 1e-4
"""In widths. The curvature of C comes from differences over this."""
_ARRIVED = 1e-4
"""In standard errors. This near to an optimum the Hessian may be the one that is reported, so it
takes central differences. Elsewhere forward ones suffice."""
_SAME_POINT, _NEARBY = 1e-5, 0.05
"""In widths. The curvature of C is reused within the first at an optimum, or else the second."""
_SAME_COVARIANCE = 1e-5
"""As a share. If the covariance of b changes more along a flat ridge, it is not determined."""


class NoMode(ArithmeticError):
    """The integrated coordinates have no mode with a positive definite Hessian."""


class _Local(NamedTuple):
    """g and its derivatives at z. `products` is the Hessian times the columns of `directions`."""

    z: np.ndarray
    value: float
    grad: np.ndarray
    directions: np.ndarray
    products: np.ndarray


class Mode(NamedTuple):
    """The mode of b for one θ."""

    local: _Local
    root: np.ndarray
    """Columns whose outer product is the inverse of H."""
    tangents: np.ndarray
    """As columns in z: a unit move in each coordinate of θ, with the move of the mode."""

    @property
    def hessian(self) -> np.ndarray:
        """That of g, in all the coordinates."""
        return np.linalg.solve(self.local.directions.T, self.local.products.T)


class _Correction(NamedTuple):
    """C and its gradient in θ."""

    mode: Mode
    value: float
    grad: np.ndarray


class _Curvature(NamedTuple):
    """The Hessian of C, and where and how it was taken."""

    theta: np.ndarray
    matrix: np.ndarray
    is_central: bool
    bends: np.ndarray
    """The size of the whole loss's curvature in each coordinate of θ there."""


class Restricted:
    """The loss g + C and its derivatives.

    Args:
        integrated: which coordinates are b.
        is_log_scale: which coordinates are logs or logits.
        joint: g.
        marginal: L, or None if it is g.
        step: the step of the differences in θ, in widths.
    """

    def __init__(
        self,
        integrated: np.ndarray,
        is_log_scale: np.ndarray,
        joint: Joint,
        marginal: Marginal | None,
        step: float = _STEP_IN_THETA,
    ) -> None:
        self._b, self._theta = np.flatnonzero(integrated), np.flatnonzero(~integrated)
        self._is_log_scale, self._joint, self._marginal = is_log_scale, joint, marginal
        self._root = np.eye(len(self._b))
        """The last mode's, along which the next H keeps the most digits."""
        self._step, self._is_quadratic = step, True
        """The second is whether g has seemed to be quadratic in b so far."""
        self._last: tuple[_Local, _Correction] | None = None
        self._curvature: _Curvature | None = None

    def derivatives(
        self, z: EitherArray, columns: EitherArray | None
    ) -> tuple[float, np.ndarray, np.ndarray]:
        """The loss, its gradient, and its Hessian times any columns. With no mode they are NaN."""
        columns = np.zeros((len(z), 0)) if columns is None else np.asarray(columns)
        with np.errstate(all="ignore"), contextlib.suppress(NoMode, np.linalg.LinAlgError):
            if self._last is None or not np.array_equal(z, self._last[0].z):
                local = self._local(np.array(z), self._root)
                self._last = local, self._correction(self._mode(local))
            local, correction = self._last
            grad = local.grad.copy()
            grad[self._theta] += correction.grad
            products = local.products @ np.linalg.solve(local.directions, columns)
            if columns.size and self._theta.size:
                products[self._theta] += self._hessian(correction) @ columns[self._theta]
            return local.value + correction.value, grad, products
        return np.nan, np.full(len(z), np.nan), np.full(columns.shape, np.nan)

    def mode(self, z: np.ndarray) -> Mode:
        """The mode of b for the θ in z, found from the b in z. Raises `NoMode` if there is none."""
        return self._mode(self._local(z, self._root))

    def departures(self, mode: Mode, scores: np.ndarray) -> np.ndarray:
        """How far g is above its quadratic, at moves in b whose standard scores are these rows."""
        moves = np.zeros((len(scores), len(mode.local.z)))
        moves[:, self._b] = scores @ mode.root.T
        values = np.array([self._local(mode.local.z + move, mode.root).value for move in moves])
        return values - mode.local.value - (scores**2).sum(axis=1) / 2

    def conditional(self, verdict: Verdict) -> Conditional:
        """What errors and tests need at the estimates. It is NaN if those do not determine it."""
        assert verdict.root is not None
        size = len(self._b)
        with np.errstate(all="ignore"), contextlib.suppress(NoMode, np.linalg.LinAlgError):
            mode = self.mode(verdict.z)

            def covariance(move: np.ndarray) -> np.ndarray:
                root = np.linalg.solve(mode.root, self._moved(mode, move).root)
                return root @ root.T

            uncertain = np.linalg.qr(np.nan_to_num(verdict.root[self._theta]).T).R
            moving, steps = uncertain.any(axis=0), self._step * self._widths(mode)
            slopes = [
                (covariance(step * tangent) - covariance(-step * tangent)) / (2 * step)
                for tangent, step in zip(mode.tangents.T[moving], steps[moving], strict=True)
            ]
            changes = np.tensordot(uncertain[:, moving], np.reshape(slopes, (-1, size, size)), 1)
            others = [covariance(z - verdict.z) - np.eye(size) for z in verdict.equivalents]
            if np.abs(others).max(initial=0) < _SAME_COVARIANCE:
                return Conditional(mode.root, changes)
        return Conditional(np.full((size, size), np.nan), np.zeros((0, size, size)))

    def _directions(self, root: np.ndarray) -> np.ndarray:
        """The axes of z, with the columns of `root` in place of those of b."""
        directions = np.eye(len(self._is_log_scale))
        directions[np.ix_(self._b, self._b)] = root
        return directions

    def _local(self, z: np.ndarray, root: np.ndarray) -> _Local:
        directions = self._directions(root)
        value, grad, products = self._joint(z, np.zeros_like(directions), directions)
        is_finite = np.isfinite(value + grad.sum() + products.sum())
        return _Local(z, value if is_finite else np.inf, grad, directions, products)

    def _whitened(self, local: _Local) -> tuple[np.ndarray, np.ndarray]:
        """Directions in b of curvature 1 or -1, and the scaled curvatures that they came from."""
        in_b = np.ix_(self._b, self._b)
        hessian = local.directions[in_b].T @ local.products[in_b]
        scale = 1 / np.sqrt(np.abs(hessian.diagonal()))
        if not (local.value < np.inf and np.isfinite(scale).all()):
            raise NoMode
        curvatures, axes = np.linalg.eigh(scale[:, None] * (hessian + hessian.T) / 2 * scale)
        sizes = np.maximum(np.abs(curvatures), _LEAST_CURVATURE)
        # Turning the directions as little as possible keeps the error of differences smooth in θ.
        change = scale[:, None] * axes / np.sqrt(sizes) @ axes.T
        return local.directions[in_b] @ change, curvatures

    def _mode(self, local: _Local) -> Mode:
        """Newton's method in b from a point, with steps that are shortened until they gain."""
        b, share, previous = self._b, 1.0, np.inf
        for _ in range(_MOST_STEPS):
            root, curvatures = self._whitened(local)
            distance = float(np.linalg.norm(slopes := local.grad[b] @ root))
            is_found = distance < _FOUND or previous / 2 < distance < _NOISE
            if is_found and curvatures[0] > curvatures[-1] / _CURVATURE_RANGE:
                break
            z = local.z.copy()
            z[b] -= share * root @ slopes
            trial = self._local(z, root)
            if trial.value < (np.inf if distance < _NOISE else local.value):
                local, share, previous = trial, min(1.0, 4 * share), distance
            else:
                share /= 4
        else:
            raise NoMode
        if np.linalg.cond(root / np.linalg.norm(root, axis=1, keepdims=True)) > _COLLINEAR:
            raise NoMode
        tangents = np.eye(len(local.z))[:, self._theta]
        tangents[b] = -root @ (root.T @ local.products[np.ix_(b, self._theta)])
        self._root = root
        return Mode(local, root, tangents)

    def _moved(self, mode: Mode, move: np.ndarray) -> Mode:
        return self._mode(self._local(mode.local.z + move, mode.root))

    def _correction(self, mode: Mode) -> _Correction:
        """C at a mode.

        The gradient of log det H is that of v' H v, summed over the columns v of the root. As third
        derivatives are symmetric, each term is the derivative of the Hessian times v along v.
        """
        b, (local, root, tangents) = self._b, mode
        value = -np.linalg.slogdet(root)[1] - len(b) * np.log(2 * np.pi) / 2
        grad = self._change_along(local, self._directions(root)[:, b]) / 2
        if self._marginal is not None:
            loss, slopes = self._marginal(local.z)
            value, grad = value + (loss - local.value), grad + (slopes - local.grad)
        # The Newton step that was left untaken still moves C, to first order.
        value -= (grad[b] @ root) @ (local.grad[b] @ root)
        return _Correction(mode, value, grad @ tangents)

    def _products_beside(self, z: np.ndarray, moves: np.ndarray, step: float) -> np.ndarray:
        """For each column v, the Hessian at z + step v times v. A call takes `len(z)` columns."""
        padded = np.pad(moves, ((0, 0), (0, -moves.shape[1] % len(z))))
        calls = np.hsplit(padded, padded.shape[1] // len(z))
        return np.hstack([self._joint(z, step * each, each)[2] for each in calls])[
            :, : len(moves.T)
        ]

    def _change_along(self, local: _Local, axes: np.ndarray) -> np.ndarray:
        """The derivative along v of the Hessian times v, summed over the columns v."""
        if self._is_quadratic:
            # A whole standard error is then an exact step, and has the least rounding error.
            here = local.products @ np.linalg.solve(local.directions, axes)
            change = self._products_beside(local.z, axes, 1.0) - here
            self._is_quadratic = np.abs(axes.T @ change).max() < _SAME_CURVATURE
            if self._is_quadratic:
                return change.sum(axis=1)
        both = self._products_beside(local.z, np.hstack([axes, -axes]), _STEP_IN_B)
        return both.sum(axis=1) / (2 * _STEP_IN_B)

    def _widths(self, mode: Mode) -> np.ndarray:
        """For each coordinate of θ, a move over which the curvature changes little."""
        theta, local = self._theta, mode.local
        longest = np.where(self._is_log_scale, 1.0, np.maximum(np.abs(local.z), 1.0))[theta]
        return np.fmin(1 / np.sqrt(np.abs(local.products[theta, theta])), longest)

    def _hessian(self, correction: _Correction) -> np.ndarray:
        """The Hessian of C, as accurately as this point needs."""
        mode, known = correction.mode, self._curvature
        theta, widths = mode.local.z[self._theta], self._widths(mode)

        of_joint = mode.tangents.T @ mode.local.products[:, self._theta]

        def differences(sign: int, which: np.ndarray | slice = slice(None)) -> np.ndarray:
            steps = sign * self._step * widths[which]
            # Each mode is used as soon as it is found, while the latents' factor is still at hand.
            moved = (self._moved(mode, move) for move in (mode.tangents[:, which] * steps).T)
            slopes = np.transpose([self._correction(other).grad for other in moved])
            return (slopes - correction.grad[:, None]) / steps

        def taken(at: np.ndarray, matrix: np.ndarray, *, is_central: bool) -> _Curvature:
            return _Curvature(at, matrix, is_central, np.abs((of_joint + matrix).diagonal()))

        def has_arrived(matrix: np.ndarray) -> bool:
            grad = widths * (mode.local.grad @ mode.tangents + correction.grad)
            step = np.linalg.lstsq(widths[:, None] * (of_joint + matrix) * widths, grad)[0]
            return abs(grad @ step) < _ARRIVED**2

        def updated(old: _Curvature) -> _Curvature | None:
            """The old curvature, if nothing has moved but variances that hardly matter any more.

            Those take many steps to reach 0, and only their own entries need taking again.
            """
            moves = np.abs((theta - old.theta) / widths)
            limit = _SAME_POINT if has_arrived(old.matrix) else _NEARBY
            if not (far := moves > limit).any():
                return old
            if not self._is_log_scale[self._theta][far].all() or (old.bends[far] > limit).any():
                return None
            matrix, signs = old.matrix.copy(), (1, -1) if old.is_central else (1,)
            matrix[:, far] = np.mean([differences(sign, far) for sign in signs], axis=0)
            matrix[far] = matrix[:, far].T
            new = taken(np.where(far, theta, old.theta), matrix, is_central=old.is_central)
            return new if (new.bends[far] <= limit).all() else None

        known = (known and updated(known)) or taken(theta, differences(1), is_central=False)
        if not known.is_central and has_arrived(known.matrix):
            known = taken(theta, (known.matrix + differences(-1)) / 2, is_central=True)
        self._curvature = known
        return (known.matrix + known.matrix.T) / 2
