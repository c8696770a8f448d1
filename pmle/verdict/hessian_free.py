"""A Hessian that is too large to form, known only by its products with vectors.

Newton steps come from preconditioned conjugate gradients (CG), as in a truncated Newton method. The
preconditioner is a diagonal scaling, found by stochastic equilibration, and a rank-one correction
for each *faint* direction: one whose curvature is real but tiny, as for a year and its square.
"""

import functools
from typing import NamedTuple

import numpy as np

from pmle.optimize.objective import Objective
from pmle.verdict.regular import CURVATURE_TOLERANCE, FLAT, NEGLIGIBLE

MOST_PRODUCTS = 1000
"""The most Hessian-vector products in one solve, each of which is a pass over the data."""
FAINT = 1e-10
"""A scaled curvature below this is beyond CG until the preconditioner corrects for it."""
_MOST_CORRECTIONS = 24
"""A faint direction takes one or two corrections, and each costs a solve."""
_NEWTON_RESIDUAL, _SEARCH_RESIDUAL = 1e-3, 1e-4
"""The relative residuals at which CG stops, for a Newton step and in the search for flatness."""
_PRODUCTS_PER_ROUND = 4
"""The random products that estimate the rows' lengths. A rough estimate is enough for scaling."""
_SHORTEST_ROW = 1e-150
"""A row of the Hessian that is shorter than this counts as zero, since its square may underflow."""
_NUDGE = 1e-7
"""A relative move, which gives a curved ridge a scaled curvature far above `FAINT`."""
_SADDLE_CURVATURE = -1e-6
"""A scaled curvature below this marks a saddle. One nearer to 0 may belong to a flat direction."""


class CGResult(NamedTuple):
    """Where conjugate gradients stopped, in the preconditioned coordinates."""

    x: np.ndarray
    converged: bool
    breakdown: np.ndarray | None = None
    """The search direction at which it stopped, if that had too little positive curvature."""


class HessianOperator:
    """The loss, gradient and Hessian at a point, in coordinates of about unit curvature."""

    def __init__(self, objective: Objective, z: np.ndarray, scale: np.ndarray) -> None:
        self.objective, self.z, self.scale = objective, z, scale
        self.value, self.grad = objective.value_and_grad(z)
        self._corrections: list[tuple[np.ndarray, float]] = []
        """Unit directions, each with the factor by which the coordinates are stretched along it."""
        self.inconclusive = False
        """Whether there proved to be too many faint directions to tell if one is flat."""

    def _move_in_z(self, v: np.ndarray) -> np.ndarray:
        """The move in z that a preconditioned vector stands for."""
        for direction, factor in reversed(self._corrections):
            v = v + (factor - 1) * (direction @ v) * direction
        return self.scale * v

    def _precondition(self, grad: np.ndarray) -> np.ndarray:
        """A gradient in z, in the preconditioned coordinates."""
        v = self.scale * grad
        for direction, factor in self._corrections:
            v = v + (factor - 1) * (direction @ v) * direction
        return v

    def times(self, v: np.ndarray) -> np.ndarray:
        """The preconditioned Hessian times v."""
        return self._precondition(hessian_times(self.objective, self.z, self._move_in_z(v)))

    def equilibrate(self, rounds: int) -> None:
        """Rescale until every row of the Hessian has about length 1, judged by random products."""
        rng, active = np.random.default_rng(0), self.scale > 0
        for _ in range(rounds):
            signs = (rng.choice([-1.0, 1.0], len(self.z)) for _ in range(_PRODUCTS_PER_ROUND))
            lengths = np.sqrt(np.mean([self.times(v) ** 2 for v in signs], axis=0))
            usable = active & (lengths > _SHORTEST_ROW) & (lengths < np.inf)
            self.scale = self.scale / np.sqrt(np.where(usable, lengths, 1.0))

    def _solve(self, target: np.ndarray, tolerance: float, most: int = MOST_PRODUCTS) -> CGResult:
        """Conjugate gradients. Unlike SciPy's, this reports the direction of a breakdown."""
        x, residual, direction = np.zeros_like(target), target.copy(), target.copy()
        squared = initial = residual @ residual
        for _ in range(most):
            if squared <= tolerance**2 * initial:
                return CGResult(x, True)
            product = self.times(direction)
            curvature, scaled = direction @ product, self._move_in_z(direction) / self.scale
            if not curvature > max(FAINT * (direction @ direction), FLAT * (scaled @ scaled)):
                return CGResult(x, False, direction / np.linalg.norm(direction))
            length = squared / curvature
            x, residual = x + length * direction, residual - length * product
            squared, before = residual @ residual, squared
            direction = residual + squared / before * direction
        return CGResult(x, False)

    def newton_step(self, most: int = MOST_PRODUCTS) -> tuple[np.ndarray, float, CGResult]:
        """The Newton step in z, the Newton decrement in standard errors, and how CG ended."""
        result = self._solve(-self._precondition(self.grad), _NEWTON_RESIDUAL, most)
        step = self._move_in_z(result.x)
        return step, float(np.sqrt(max(-self.grad @ step, 0.0))), result

    @functools.cached_property
    def singular_direction(self) -> np.ndarray | None:
        """A move in z with no positive curvature, if CG meets one in solving for a random target.

        If CG breaks down at a faint direction, that is corrected for and the solve begins again.
        If it was only close to a flat direction, each solve comes closer until the curvature is 0.
        """
        # Each solve needs a new target, since an old one is orthogonal to what it left unfound.
        rng = np.random.default_rng(1)
        while True:
            direction = self._solve(rng.standard_normal(len(self.z)), _SEARCH_RESIDUAL).breakdown
            if direction is None:
                return None
            move, curvature = self._move_in_z(direction), direction @ self.times(direction)
            length = np.linalg.norm(move / self.scale)
            self.inconclusive = len(self._corrections) == _MOST_CORRECTIONS
            faint = curvature > FLAT * length**2 and not self.inconclusive
            if not (faint and self.is_real(move, curvature)):
                self._corrections = []
                return move / length
            self._corrections.append((direction, 1 / np.sqrt(curvature)))

    def correct_for_faint(self) -> bool:
        """Look for faint directions, which a Newton step misses. Returns whether any are new."""
        known = len(self._corrections)
        return self.singular_direction is None and len(self._corrections) > known

    def is_real(self, move: np.ndarray, curvature: float) -> bool:
        """Whether a faint curvature along a move is still there after a nudge of the point.

        Rounding error is not. Nor is the curvature along a curved ridge, which is proportional to
        the distance from its crest.
        """
        sizes = np.maximum(np.abs(self.z), self.objective.layout.is_log_scale)
        nudge = np.minimum(_NUDGE * sizes, NEGLIGIBLE * self.scale)
        nudge *= np.random.default_rng(2).standard_normal(len(nudge))
        return all(
            abs(move @ hessian_times(self.objective, z, move) / curvature - 1) < CURVATURE_TOLERANCE
            for z in (self.z + nudge, self.z - nudge)
        )

    def saddle_direction(self) -> np.ndarray | None:
        """A move of negative curvature, which leads away from a saddle, if one is found."""
        if (move := self.singular_direction) is None:
            return None
        curvature = move @ hessian_times(self.objective, self.z, move)
        return move if curvature < _SADDLE_CURVATURE else None


def hessian_times(objective: Objective, z: np.ndarray, move: np.ndarray) -> np.ndarray:
    """The Hessian at z times one vector."""
    return objective.hessian_times(z, move[:, None])[:, 0]
