"""Measure each coordinate by the move that costs half a nat, which makes any units comparable."""

import numpy as np

from pmle.optimize.driver import Point
from pmle.optimize.objective import Objective

_COST = 0.5
CLIFF = 10.0
"""A jump in the objective that counts as its end."""
_BESIDE = 1e-6
"""A wall nearer than this share of a coordinate's size counts as touching the point."""
_PLATEAU = 10.0
_STEEP = 1.5
"""16 times the move costs about 1 time as much past a jump, and 4 times on a logarithm's slope."""


class CoordinateScales:
    """The widths at a point, and the best point met while measuring them.

    A log parameter that has overshot onto a plateau has no slope, though better values lie further
    in. Walking back along each doubtful coordinate finds them.
    """

    def __init__(self, objective: Objective, point: Point) -> None:
        self._objective, self._point = objective, point
        self.best, self.best_value = point.z, point.value
        self.sizes = np.array([self._measure(i) for i in range(objective.size)])

    def _cost(self, i: int, move: float) -> float:
        z = self._point.z.copy()
        z[i] += move
        level = self._objective.value(z)
        # Out on a plateau, a gain is a formula's rounding error more often than it is real.
        outward = self._objective.layout.curved[i] and abs(z[i]) > max(_PLATEAU, abs(z[i] - move))
        if level < self.best_value and not outward:
            self.best, self.best_value = z, level
        return level - self._point.value

    def _measure(self, i: int) -> float:
        z, bend, curved = (
            self._point.z[i],
            self._point.hessian[i, i],
            self._objective.layout.curved[i],
        )
        if bend > 1e-300:
            width = 1 / np.sqrt(bend)
            if 0.005 < self._cost(i, width / 10) + self._cost(i, -width / 10) < 0.02:
                return min(width, 1.0) if curved else width
        sides = [self._side(i, sign) for sign in (1, -1)]
        # A wall right beside the point says nothing about the scale. At z = 0 the size of z cannot
        # tell what is near, but the other side's move can.
        widest = max((move for move, _ in sides if move < np.inf), default=0.0)
        width = min(np.inf if wall and move < _BESIDE * widest else move for move, wall in sides)
        return min(width, 1.0) if curved else width if width < np.inf else max(1.0, abs(z))

    def _side(self, i: int, sign: int) -> tuple[float, bool]:
        """The move that costs half a nat on one side, and whether it ends at a wall.

        The move is infinite if the point is right at a wall, or if that side is flat.
        """
        z, curved = self._point.z[i], self._objective.layout.curved[i]
        limit = abs(z) + 60 if curved else 1e25 * max(1.0, abs(z))
        near, far = 0.0, np.spacing(max(abs(z), 1e-3 if curved else 1e-20))
        while self._cost(i, sign * far) < _COST:
            if far >= limit:
                return np.inf, False
            near, far = far, min(16 * far, limit)
        for _ in range(14):
            middle = (near + far) / 2
            near, far = (middle, far) if self._cost(i, sign * middle) < _COST else (near, middle)
        if abs(self._cost(i, sign * near)) < 0.01 and (jump := self._cost(i, sign * far)) > CLIFF:
            if near > _BESIDE * abs(z):
                return near, True
            # With many rows, a slope too steep for floats to resolve jumps too. But it goes on.
            far = max(far, np.spacing(abs(z)))
            goes_on = _STEEP * jump < self._cost(i, sign * 16 * far) < np.inf
            return (far if goes_on else np.inf), False
        for back in 2.0 ** -np.arange(1, 12):  # the best values lie just short of the cliff
            self._cost(i, sign * near * (1 - back))
        return far, False
