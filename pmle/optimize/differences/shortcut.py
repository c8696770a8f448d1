"""Hessians from finite differences of the gradient, for a loss that is slow to compile.

The code for second derivatives takes about three times as long to compile as that for the gradient.
So, as in TMB, the gradient is differenced instead. The differences are taken along directions of
unit curvature, which makes their accuracy independent of the parameters' units and correlations.
Each result is checked, and once one fails the exact Hessian is used from then on.
"""

from collections.abc import Callable, Hashable

import numpy as np

from pmle.numerics.arrays import EitherArray
from pmle.optimize.objective import Derivatives, Objective, Result

_FORWARD_STEP, _CENTRAL_STEP = 1e-6, 1e-4
"""In standard errors. These balance the truncation error against rounding in the gradient."""
_ARRIVED, _ERROR_MARGIN = 1e-5, 10.0
"""Central differences are used within this many standard errors of an optimum, or within this many
times the error of forward ones, since the Hessian there may be the one that is reported."""
_NEARBY = 1e-1
"""In standard errors. After a shorter move than this, the same directions still serve."""
_SAME_POINT = 1e-7
"""In standard errors. Over so short a move, the Hessian changes by less than its own error."""
_CURVATURE_RANGE = 1e3
"""Directions suit a point if the curvatures along them are within this factor of 1."""
_MOST_ATTEMPTS = 5
"""How many times the directions may be corrected at one point."""
_SHRINKAGE = 1e-4
"""A direction along which the gradient is not finite is multiplied by this."""
_LARGEST_LOG_ERROR = 1e3
"""A log or logit with a larger standard error lies on a plateau, where differences are noise."""
_FORWARD_ASYMMETRY, _CENTRAL_ASYMMETRY = 1e-2, 1e-6
"""A Hessian is symmetric, so asymmetry measures the error. These shares of it are allowed."""
_MOST_SKEW = 2e-3
"""If the curvatures ahead and behind differ by this share, their mean errs by about its square."""


def _whitening(hessian: np.ndarray) -> np.ndarray:
    """A basis, as columns, in which a symmetric matrix is diagonal with entries of 1 or -1."""
    scale = 1 / np.sqrt(np.abs(hessian).max(axis=0))
    curvatures, axes = np.linalg.eigh(scale[:, None] * hessian * scale)
    return scale[:, None] * axes / np.sqrt(np.abs(curvatures))


class Differenced(Objective):
    """Another objective, with Hessians from differences of its gradient until one must be exact.

    Args:
        base: the objective.
        directions: about a square root of the inverse Hessian, if one is known.
        for_errors: whether standard errors may come from its Hessian, which then needs more digits.
    """

    def __init__(
        self, base: Objective, directions: np.ndarray | None = None, *, for_errors: bool = True
    ) -> None:
        self._base, self.layout, self.cost, self.unit = base, base.layout, base.cost, base.unit
        self.traceable, self.on_host, self.cheap_hessian = base.traceable, base.on_host, False
        self.exact, self._for_errors = False, for_errors
        self._directions = np.eye(self.size) if directions is None else directions
        """As columns, the directions of unit curvature at the last point."""
        self._last: tuple[np.ndarray, np.ndarray | None, bool] | None = None
        """The last point, its estimate, and whether that came from central differences."""

    def make_exact(self) -> None:
        self.exact = True

    def hessian_times(self, z: np.ndarray, directions: np.ndarray) -> np.ndarray:
        return self._base.hessian_times(z, directions)

    def compiled(self, function: Callable[..., Result], *static: Hashable) -> Callable[..., Result]:
        return self._base.compiled(function, *static)

    def derivatives(self, z: EitherArray, basis: EitherArray | None = None) -> Derivatives:
        if basis is not None and not self.exact:
            value, grad = self._base.derivatives(z)
            if not np.isfinite(value + np.sum(grad)):
                return value, grad, np.full(basis.shape, np.nan)
            with np.errstate(all="ignore"):
                estimate = self._estimate(np.array(z), np.asarray(grad))
            if estimate is not None:
                inverse = np.linalg.inv(self._directions)
                return value, grad, inverse.T @ ((estimate + estimate.T) / 2 @ (inverse @ basis))
            self.make_exact()
        return self._base.derivatives(z, basis)

    def _changes(self, z: np.ndarray, grad: np.ndarray, step: float) -> np.ndarray:
        """A one-sided estimate of the Hessian in the basis of the directions."""
        changes = [self._base.derivatives(z + step * move)[1] - grad for move in self._directions.T]
        return self._directions.T @ np.transpose(changes) / step

    def _forward(self, z: np.ndarray, grad: np.ndarray) -> np.ndarray | None:
        """Make the directions suit z, and return the Hessian in their basis; None if that fails."""
        for _ in range(_MOST_ATTEMPTS):
            estimate = self._changes(z, grad, _FORWARD_STEP)
            if not (finite := np.isfinite(estimate).all(axis=0)).all():
                self._directions = self._directions * np.where(finite, 1.0, _SHRINKAGE)
                continue
            hessian = estimate / 2 + estimate.T / 2
            if not (hessian.any(axis=0).all() and np.isfinite(change := _whitening(hessian)).all()):
                return None
            self._directions = self._directions @ change
            if (
                np.abs(self._directions[self.layout.is_log_scale]).max(initial=0)
                > _LARGEST_LOG_ERROR
            ):
                return None
            curvatures = np.linalg.svdvals(change) ** -2
            estimate = change.T @ estimate @ change
            suited = curvatures.min() > 1 / _CURVATURE_RANGE and curvatures.max() < _CURVATURE_RANGE
            if suited and np.abs(estimate - estimate.T).max() < _FORWARD_ASYMMETRY:
                return estimate
        return None

    def _central(self, z: np.ndarray, grad: np.ndarray) -> np.ndarray | None:
        """The Hessian in the basis of the directions to at least six digits, or else None."""
        ahead, behind = (self._changes(z, grad, step) for step in (_CENTRAL_STEP, -_CENTRAL_STEP))
        mean = ahead / 2 + behind / 2
        smooth = np.abs(ahead - behind).max() < _MOST_SKEW
        return mean if smooth and np.abs(mean - mean.T).max() < _CENTRAL_ASYMMETRY else None

    def _estimate(self, z: np.ndarray, grad: np.ndarray) -> np.ndarray | None:
        """The Hessian in the basis of the directions, or None if differences cannot be trusted."""
        if not self._for_errors:
            return self._forward(z, grad)
        last, estimate, is_central = self._last or (z + np.inf, None, False)
        moved = np.linalg.norm(np.linalg.solve(self._directions, z - last))
        if is_central and moved < _SAME_POINT:
            return estimate
        is_central = bool(moved < _NEARBY and np.linalg.norm(grad @ self._directions) < _ARRIVED)
        if not is_central:
            if (estimate := self._forward(z, grad)) is None:
                return None
            # Short of the optimum, the Hessian need only be as accurate as the point itself is.
            error = max(_ARRIVED, _ERROR_MARGIN * np.abs(estimate - estimate.T).max())
            is_central = bool(np.linalg.norm(grad @ self._directions) < error)
        if is_central and (estimate := self._central(z, grad)) is None:
            return None
        self._last = z, estimate, is_central
        return estimate
