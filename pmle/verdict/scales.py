"""Measure each coordinate's *width*: the move along it that raises the loss by half a nat.

At a regular maximum this is the standard error with the other coordinates held. It also exists at
a kink or an edge, so tolerances in widths hold whatever the units of the parameters are.
"""

import numpy as np

from pmle.optimize.driver import Point
from pmle.optimize.objective import TINY, Objective

STATIONARY = 1e-3
"""In nats for each width. A gradient below this counts as zero."""
SUPPORT_JUMP = 10.0
"""In nats. A jump in the loss of this size counts as leaving the support of the data."""
PLATEAU = 10.0
"""A log or logit beyond this is so far out that the loss may have levelled off."""

_WIDTH_COST = 0.5
"""In nats. This is what one standard error costs at a regular maximum."""
_QUADRATIC_COST = 0.005, 0.02
"""In nats. A tenth of a width to each side costs 0.01 in all, if the Hessian can be trusted."""
_FIRST_SIZE, _FIRST_LOG_SIZE = 1e-20, 1e-3
"""The first trial move is the last digit of the value, or of the log, taken as at least this."""
_GROWTH = 16
"""The factor by which the trial move grows, until it costs too much."""
_FARTHEST_RATIO, _FARTHEST_LOG = 1e25, 60
"""A side is flat if the loss holds to this multiple of a value, or this far past a log's size."""
_BISECTIONS = 14
"""These narrow a bracket from a factor of `_GROWTH` to 0.1% of the move."""
_PAST = 1.01
"""A move that ends at a jump is multiplied by this to cross it."""
_LEVEL_COST = 0.01
"""In nats. A loss that changes by less than this up to a jump was level until then."""
_TOUCHING = 1e-6
"""An edge of the support within this share of a coordinate's size touches the point."""
_STEEP = 1.5
"""A move 16 times as long costs about the same past a jump, and 4 times as much on a log slope."""
_MANY = 32
"""Among more coordinates than this, a log that is plainly at its edge is spared the search."""
_SETBACKS = 2.0 ** -np.arange(1, 12)
"""Better points tend to lie just short of a steep rise, so the move is cut by each such share."""


class CoordinateScales:
    """The widths at a point, and the best point that was met while measuring them.

    A log that has overshot onto a plateau has no gradient, though better values lie further in.
    The search along each coordinate for its width finds those too.
    """

    def __init__(self, objective: Objective, point: Point) -> None:
        self._objective, self._point, self._curved = objective, point, objective.layout.is_log_scale
        self.best, self._best_value = point.z, point.value
        self.reaches = np.full((objective.size, 2), np.inf)
        """The moves up and down at which the loss has risen by half a nat, if they are known."""
        self.widths = np.array([self._width(i) for i in range(objective.size)])

    def _cost(self, i: int, move: float) -> float:
        """The rise in the loss from moving coordinate i. A better point is noted in `best`."""
        z = self._point.z.copy()
        z[i] += move
        loss = self._objective.value(z)
        # Out on a plateau, a gain is a formula's rounding error more often than it is real.
        outward = self._curved[i] and abs(z[i]) > max(PLATEAU, abs(z[i] - move))
        if loss < self._best_value and not outward:
            self.best, self._best_value = z, loss
        return loss - self._point.value

    def _width(self, i: int) -> float:
        """The width from the Hessian if the loss bears that out, and otherwise from a search."""
        curvature, (least, most) = self._point.hessian[i, i], _QUADRATIC_COST
        if self._objective.size > _MANY and self._curved[i] and self._levels_off(i):
            return 1.0
        if curvature > TINY:
            width = 1 / np.sqrt(curvature)
            if least < self._cost(i, width / 10) + self._cost(i, -width / 10) < most:
                self.reaches[i] = width, -width
                return min(width, 1.0) if self._curved[i] else width
        sides = [self._search_side(i, sign) for sign in (1, -1)]
        self.reaches[i] = _PAST * sides[0][0], -_PAST * sides[1][0]
        # An edge right beside the point says nothing about the scale. At z = 0 the size of z cannot
        # tell what is near, but the other side's move can.
        widest = max((move for move, _ in sides if move < np.inf), default=0.0)
        width = min(np.inf if edge and move < _TOUCHING * widest else move for move, edge in sides)
        if self._curved[i]:
            return min(width, 1.0)
        return width if width < np.inf else max(1.0, abs(self._point.z[i]))

    def _levels_off(self, i: int) -> bool:
        """Whether the loss falls towards a limit as exp(z) does: its slope is its curvature."""
        slope, curvature = abs(self._point.grad[i]), self._point.hessian[i, i]
        return bool(0 < slope < STATIONARY and slope / 2 < curvature < 2 * slope)

    def _search_side(self, i: int, sign: int) -> tuple[float, bool]:
        """The move that costs half a nat on one side, and whether it ends where the support does.

        The move is infinite if that side is flat, or if the point is right at the support's edge.
        """
        size, curved = abs(self._point.z[i]), self._curved[i]

        def cost(move: float) -> float:
            return self._cost(i, sign * move)

        limit = size + _FARTHEST_LOG if curved else _FARTHEST_RATIO * max(1.0, size)
        near, far = 0.0, np.spacing(max(size, _FIRST_LOG_SIZE if curved else _FIRST_SIZE))
        while cost(far) < _WIDTH_COST:
            if far >= limit:
                return np.inf, False
            near, far = far, min(_GROWTH * far, limit)
        for _ in range(_BISECTIONS):
            middle = (near + far) / 2
            near, far = (middle, far) if cost(middle) < _WIDTH_COST else (near, middle)
        if abs(cost(near)) < _LEVEL_COST and (jump := cost(far)) > SUPPORT_JUMP:
            if near > _TOUCHING * size:
                return near, True
            # With many rows, a slope too steep for floats to resolve jumps too, but keeps rising.
            far = max(far, np.spacing(size))
            keeps_rising = _STEEP * jump < cost(_GROWTH * far) < np.inf
            return (far if keeps_rising else np.inf), False
        for setback in _SETBACKS:
            cost(near * (1 - setback))  # Only its effect on `best` matters.
        return far, False
