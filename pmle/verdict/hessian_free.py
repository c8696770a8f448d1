"""A Hessian that is too large to form, known only by its products with vectors.

Newton steps come from conjugate gradients, after equilibration by random products.
"""

import functools
from typing import NamedTuple

import numpy as np

from pmle.optimize.objective import Objective
from pmle.verdict.regular import FLAT, NEGLIGIBLE, TOLERANCE

MOST_PRODUCTS = 1000
UNRESOLVED = 1e-10
"""A scaled curvature below this is beyond conjugate gradients until its direction is stretched."""
_MOST_STRETCHES = 24
"""A faint direction takes one or two, and each costs a solve."""
_NUDGE = 1e-7
"""A relative move, which gives a curved ridge a scaled curvature far above `UNRESOLVED`."""


class Solution(NamedTuple):
    """Conjugate gradients' solution so far, or a direction that does not curve up."""

    x: np.ndarray
    solved: bool
    failing: np.ndarray | None = None


class Curvature:
    """The Hessian at a point, as products, in coordinates scaled to about unit curvature.

    Scaling each coordinate leaves some combinations of them faint, as for a year and its square.
    The coordinates are then stretched along those too.
    """

    def __init__(self, objective: Objective, z: np.ndarray, scale: np.ndarray) -> None:
        self.objective, self.z, self.scale = objective, z, scale
        self.value, self.grad = objective.value_and_grad(z)
        self._stretches: list[tuple[np.ndarray, float]] = []
        self.crowded = False
        """Whether there proved to be too many faint directions to tell if one is flat."""

    def move(self, v: np.ndarray) -> np.ndarray:
        """The move in z that v stands for."""
        for direction, factor in reversed(self._stretches):
            v = v + (factor - 1) * (direction @ v) * direction
        return self.scale * v

    def _slopes(self, grad: np.ndarray) -> np.ndarray:
        """A gradient in z, in these coordinates."""
        v = self.scale * grad
        for direction, factor in self._stretches:
            v = v + (factor - 1) * (direction @ v) * direction
        return v

    def times(self, v: np.ndarray) -> np.ndarray:
        """The scaled Hessian times v."""
        return self._slopes(self.objective.hessian_times(self.z, self.move(v)[:, None])[:, 0])

    def equilibrate(self, rounds: int) -> None:
        """Rescale until every row of the Hessian has about length 1, judged by random products."""
        rng, active = np.random.default_rng(0), self.scale > 0
        for _ in range(rounds):
            rows = np.sqrt(
                np.mean(
                    [self.times(rng.choice([-1.0, 1.0], len(self.z))) ** 2 for _ in range(4)],
                    axis=0,
                )
            )
            self.scale = self.scale / np.sqrt(
                np.where(active & (rows > 1e-150) & (rows < np.inf), rows, 1.0)
            )

    def solve(self, target: np.ndarray, tolerance: float, most: int = MOST_PRODUCTS) -> Solution:
        """Conjugate gradients. Unlike a library's, this reports where the curvature fails."""
        x, residual, direction = np.zeros_like(target), target.copy(), target.copy()
        size = goal = residual @ residual
        for _ in range(most):
            if size <= tolerance**2 * goal:
                return Solution(x, True)
            product = self.times(direction)
            bend = direction @ product
            plain = self.move(direction) / self.scale
            if not bend > max(UNRESOLVED * (direction @ direction), FLAT * (plain @ plain)):
                return Solution(x, False, direction / np.linalg.norm(direction))
            x, residual = x + size / bend * direction, residual - size / bend * product
            size, before = residual @ residual, size
            direction = residual + size / before * direction
        return Solution(x, False)

    @functools.cached_property
    def failing_direction(self) -> np.ndarray | None:
        """A move that does not curve up, if solving for a random target meets one.

        A direction that curves up faintly is stretched, and the solve begins again. If it is the
        near miss of a flat one, the next solve comes nearer to that, until no curvature is left.
        """
        rng = np.random.default_rng(1)  # an old target is orthogonal to what it left unfound
        while (direction := self.solve(rng.standard_normal(len(self.z)), 1e-4).failing) is not None:
            move, bend = self.move(direction), direction @ self.times(direction)
            length = np.linalg.norm(move / self.scale)
            self.crowded = len(self._stretches) == _MOST_STRETCHES
            if self.crowded or not (bend > FLAT * length**2 and self.lasts(move, bend)):
                self._stretches = []
                return move / length
            self._stretches.append((direction, 1 / np.sqrt(bend)))
        return None

    def newton(self, most: int = MOST_PRODUCTS) -> tuple[np.ndarray, float, Solution]:
        """The Newton step, and its length in standard errors."""
        solution = self.solve(-self._slopes(self.grad), 1e-3, most)
        step = self.move(solution.x)
        return step, float(np.sqrt(max(-self.grad @ step, 0.0))), solution

    def finds_faint(self) -> bool:
        """Look for faint directions, which a Newton step misses. Whether there are new ones."""
        known = len(self._stretches)
        return self.failing_direction is None and len(self._stretches) > known

    def lasts(self, move: np.ndarray, bend: float) -> bool:
        """Whether a faint curvature along a move is still there after a nudge of the point.

        Rounding error is not. Nor is the curvature along a curved ridge, which is proportional to
        the distance from its crest.
        """
        sizes = np.maximum(np.abs(self.z), self.objective.layout.curved)
        nudge = np.minimum(_NUDGE * sizes, NEGLIGIBLE * self.scale)
        nudge *= np.random.default_rng(2).standard_normal(len(nudge))
        return all(
            abs(move @ self.objective.hessian_times(z, move[:, None])[:, 0] / bend - 1) < TOLERANCE
            for z in (self.z + nudge, self.z - nudge)
        )

    def saddle_move(self) -> np.ndarray | None:
        """A move that improves the objective from a stationary point, if one is found."""
        if (move := self.failing_direction) is None:
            return None
        bend = move @ self.objective.hessian_times(self.z, move[:, None])
        return move if bend < -1e-6 else None
