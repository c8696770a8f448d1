"""Hessians of a loss that has only a gradient, at any point, flat or on a plateau too.

`shortcut` gives up on such points, and asks for the exact Hessian. Here there is none, so each
difference is checked against the curvature that it shows, and rounding error is told from a slight
curvature by a second, longer step.
"""

from collections.abc import Callable

import numpy as np

from pmle.optimize.differences.base import Differences

STEP = 2e-3
"""In widths. A direction's width is its standard error given the others, but at most the *size* of
a coordinate: 1 for a log or a logit, and else its own size if that is more."""
_WIDTH_RANGE, _MOST_ATTEMPTS = 10.0, 6
"""A difference is taken again if it shows that the width was wrong by more than this factor."""
_SHRINKAGE = 1e-2
"""A width over which the gradient is not finite is multiplied by this."""
_FAR = 3.0
"""In widths. This far from an optimum, one-sided differences over up to as long a step will do."""
_SLIGHT = 1e-4
"""In nats over a coordinate's size. A smaller slope or curvature may be all rounding error."""
_LONG_STEPS, _AGREEMENT = (0.02, 0.04), 0.01
"""Such a curvature counts only if differences over these shares of the size agree this well."""
_WEAK = 1e-3
"""A combination of coordinates with a smaller scaled curvature gets a difference of its own."""


class GradientDifferences(Differences):
    """The Hessians of one loss.

    Args:
        first_order: a function that gives the loss and its gradient, end to end.
        is_log_scale: which coordinates are logs or logits.
    """

    def __init__(
        self, first_order: Callable[[np.ndarray], np.ndarray], is_log_scale: np.ndarray
    ) -> None:
        self._first_order, self._is_log_scale = first_order, is_log_scale
        self._axes, self._widths = np.eye(len(is_log_scale)), np.full(len(is_log_scale), np.inf)
        self._last: tuple[np.ndarray, np.ndarray, np.ndarray] | None = None

    def value(self, z: np.ndarray) -> float:
        return float(self._first_order(z)[0])

    def derivatives(
        self, z: np.ndarray, basis: np.ndarray | None = None, *, rough: bool = False
    ) -> tuple[np.ndarray, ...]:
        value, grad = (first := self._first_order(z))[0], first[1:]
        if basis is None:
            return value, grad
        if not (basis.size and np.isfinite(first).all()):
            return value, grad, np.full(basis.shape, np.nan)
        with np.errstate(all="ignore"):
            grad, hessian = self._second_order(z, grad)
            return value, grad, hessian @ basis

    def hessian_times(self, z: np.ndarray, directions: np.ndarray) -> np.ndarray:
        if directions.shape[1] >= len(z):
            return self.derivatives(z, directions)[2]
        with np.errstate(all="ignore"):
            return np.transpose([self._along(z, d)[0] if d.any() else d for d in directions.T])

    def _gradient(self, z: np.ndarray) -> np.ndarray:
        # A solver that fails may give a loss that is not finite, with a gradient that is.
        first = self._first_order(z)
        return first[1:] if np.isfinite(first[0]) else np.full(len(z), np.nan)

    def _sizes(self, z: np.ndarray) -> np.ndarray:
        return np.where(self._is_log_scale, 1.0, np.maximum(np.abs(z), 1.0))

    def _central(self, z: np.ndarray, direction: np.ndarray, step: float) -> np.ndarray:
        ahead, behind = (self._gradient(z + move * direction) for move in (step, -step))
        return (ahead - behind) / (2 * step)

    def _along(
        self, z: np.ndarray, direction: np.ndarray, width: float = np.inf
    ) -> tuple[np.ndarray, float]:
        """The Hessian times a direction, and the width that was used, given a guess at that."""
        longest = 1 / np.abs(direction / self._sizes(z)).max()
        width = np.fmin(width, longest)
        for _ in range(_MOST_ATTEMPTS):
            used, product = width, self._central(z, direction, STEP * width)
            if not np.isfinite(product).all():
                width = longest = _SHRINKAGE * used
                continue
            width = min(abs(direction @ product) ** -0.5, longest)
            if 1 / _WIDTH_RANGE < width / used < _WIDTH_RANGE:
                break
        return product, used

    def _one_sided(self, z: np.ndarray, grad: np.ndarray) -> list[tuple[np.ndarray, float]] | None:
        """The results of `_along` for each axis from half the gradients, if z is far enough out."""
        guesses = np.fmin(self._widths, self._sizes(z))
        if not np.abs(grad * guesses).max() > _FAR:
            return None
        found = []
        for axis, width in zip(self._axes, guesses, strict=True):
            product = (self._gradient(z + STEP * width * axis) - grad) / (STEP * width)
            is_short = STEP * width * np.sqrt(abs(axis @ product)) < _FAR
            found.append((product, width) if is_short else self._along(z, axis, STEP * width))
        self._widths = np.abs([product[k] for k, (product, _) in enumerate(found)]) ** -0.5
        return found if np.abs(grad * np.fmin(self._widths, self._sizes(z))).max() > _FAR else None

    def _refined(self, z: np.ndarray, hessian: np.ndarray) -> np.ndarray:
        """The Hessian with its weak directions taken again, as those of collinear columns need."""
        used = np.abs(hessian.diagonal()) * self._sizes(z) ** 2 >= _SLIGHT
        if not (used.any() and np.isfinite(hessian).all()):
            return hessian
        scale, block = np.sqrt(np.abs(hessian.diagonal()[used])), np.ix_(used, used)
        curvatures, axes = np.linalg.eigh(hessian[block] / scale / scale[:, None])
        directions, rotated = self._axes[:, used] @ (axes / scale[:, None]), np.diag(curvatures)
        weak = [k for k in np.argsort(-np.abs(curvatures)) if abs(curvatures[k]) < _WEAK]
        for k in weak:
            product = self._along(z, directions[:, k], abs(curvatures[k]) ** -0.5)[0]
            if np.isfinite(product).all():
                rotated[k] = rotated[:, k] = product @ directions
        if weak:
            hessian[block] = scale[:, None] * (axes @ rotated @ axes.T) * scale
        return hessian

    def _second_order(self, z: np.ndarray, grad: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The gradient and the Hessian, with zeros where they are only rounding error."""
        if self._last is not None and np.array_equal(z, self._last[0]):
            return self._last[1:]
        rough = self._one_sided(z, grad)
        found = rough or [self._along(z, *x) for x in zip(self._axes, self._widths, strict=True)]
        products, widths = map(np.array, zip(*found, strict=True))
        sizes, is_noise = self._sizes(z), np.zeros(len(z), bool)
        for k in np.flatnonzero(np.abs(products.diagonal()) * sizes**2 < _SLIGHT):
            near, far = (self._central(z, self._axes[k], x * sizes[k]) for x in _LONG_STEPS)
            if np.isfinite(near + far).all():
                products[k], is_noise[k] = near, abs(near[k] - far[k]) >= _AGREEMENT * abs(far[k])
        products[is_noise] = products[:, is_noise] = 0.0
        self._widths = np.abs(products.diagonal()) ** -0.5
        # Of an entry's two estimates, the one from the step that changed the loss more has less
        # rounding error. That matters for a variance that has gone to 0.
        trust = np.maximum(widths**2 * np.abs(products.diagonal()), np.finfo(float).tiny)
        half = products * trust[:, None] / (trust[:, None] + trust)
        hessian = half + half.T if rough else self._refined(z, half + half.T)
        grad = np.where(is_noise & (np.abs(grad) * sizes < _SLIGHT), 0.0, grad)
        self._last = z.copy(), grad, hessian
        return grad, hessian
