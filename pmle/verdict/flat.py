"""Explain the *weak* directions of a stationary point: those in which the loss is not quadratic.

First, add a ridge penalty on the weak directions, and refit as it shrinks. Towards a finite optimum
each move is far smaller than the last. A scalar whose moves do not shrink is heading for a bound or
for infinity. Second, centre a slight penalty a short way off in the remaining weak directions. The
fit follows it along a flat direction, whose scalars are unidentified, and resists along any other.

A scalar's *sensitivity* is how far its link moves for one width, so it converts moves to widths.
"""

from typing import NamedTuple

import numpy as np

from pmle.optimize.driver import Driver
from pmle.optimize.objective import TINY
from pmle.optimize.steps import RidgePenalty
from pmle.params.transforms import link_slope
from pmle.verdict.findings import Cause, Verdict, finding, findings_from
from pmle.verdict.regular import FLAT, Quadratic, is_quadratic_maximum, principal_axes_in

LEAST_GAIN = 1e-7
"""In nats. A point must be better by this much for the diagnosis to start again from it."""
_NEWTON_STEPS = 300
"""The budget for each penalised refit, which starts near its end."""

_RIDGE_PENALTIES = (1e-1, 1e-3, 1e-5)
"""In nats, twice the penalty at the point. Each is 100 times less, as `_UNSHRUNK` assumes."""
_QUIET, _MOST_FACTOR = 3e-8, 30.0
"""If the loss has a larger known error, the penalties grow with it, up to this factor."""
_SHORTEST_DISTANCE = 0.1
"""In widths. A point nearer to the origin counts as this far away, to keep the penalty finite."""
_UNSHRUNK = 0.4
"""A move has not shrunk if it is this share of the last. Near a finite optimum that is 0.01."""
_LEAST_MOVE, _LEAST_SHARE = 1e-3, 1e-2
"""A move counts only if it exceeds this many widths, and this share of the largest move."""
_INFINITE_MOVE = 1e3
"""This stands in for the move of a link whose scalar has reached its bound."""
_NO_EFFECT, _SLIGHT_EFFECT = 1e-3, 0.1
"""Below these shares of its sensitivity, a coordinate moves a scalar not at all, or barely."""
_SATURATED = 1e-4
"""A scalar whose sensitivity has fallen to this share along the path is at a bound as well."""
_RANK_TOLERANCE = 1e-2
"""Among directions of length 1, a singular value below this adds no further direction."""
_LEAST_CURVATURE = 1e-6
"""In nats for each squared width. A direction that curves more, early on the path, is not flat."""

_SHIFT, _MOST_SHIFTS = 0.3, 3
"""The penalty's centre is shifted by this many widths, in up to this many random directions."""
_SHIFT_PENALTY = 1e-4
"""In nats for each squared width. It is so slight that any real curvature resists it."""
_RESISTED = 0.1
"""In widths. A fit that ends this far short of the shifted centre has resisted it."""
_SCALAR_RESISTED, _SCALAR_FOLLOWED = 0.03, 1e-4
"""In widths. A scalar has resisted if it fell short by the first, or followed by the second."""
_INVOLVED = 0.1
"""In widths. Failing any other finding, a coordinate that weak directions move so far is named."""
_TESTING_STEPS = 20
"""The budget for returning to a flat ridge from half a nat away."""
_BOUND_COST = 1e-9
"""In nats. Scalars are put exactly on their bounds unless that costs more than this."""


class _Drift(NamedTuple):
    """What keeps moving as the ridge penalty shrinks."""

    start: np.ndarray
    """The fit under the strongest penalty."""
    sides: np.ndarray
    """For each scalar, -1 or 1 if it is heading for that end of its range, and otherwise 0."""
    directions: np.ndarray
    """As rows in the basis, the directions that keep moving."""
    closing: np.ndarray
    """The positions of scalars at a shared bound, as when a gap closes or a matrix is singular."""


class WeakDirections:
    """The analysis of one stationary point.

    Each column of `basis` is one coordinate's width, and `reaches` are those of `CoordinateScales`.
    """

    def __init__(
        self, driver: Driver, z: np.ndarray, basis: np.ndarray, reaches: np.ndarray
    ) -> None:
        self.reaches = reaches
        self.driver, self.layout, self.basis = driver, driver.layout, basis
        self.point = driver.evaluate(z, basis)
        self._rounding = driver.objective.rounding()
        self.best, self._best_value = self.point.z, self.point.value
        self.quadratic, self.weak = self._split()

    def verdict(self) -> Verdict:
        """What the point is. The caller must check `best`, in case a refit found a better one."""
        layout, z, root = self.layout, self.point.z, self.basis @ self.quadratic
        if not self.weak.size:
            return Verdict(z, self.point.value, (), root)
        start, sides, drifting, closing = self._shrink_penalty()
        finite = np.isfinite(np.where(sides > 0, layout.high, layout.low))
        at_bound, diverging = (sides != 0) & finite, (sides != 0) & ~finite
        sensitivity = np.linalg.norm(self._link_jacobian(start), axis=1) + TINY
        if at_bound.any():
            saturated = np.linalg.norm(self._link_jacobian(z), axis=1) < _SATURATED * sensitivity
            at_bound |= layout.free & ~diverging & saturated
        at_bound[closing] = True

        others = self.weak @ _null_space(drifting @ self.weak)
        if diverging.any() and others.size:
            # What is flat only at infinity belongs to the divergence.
            hessian = self.driver.evaluate(start, self.basis @ others).hessian
            curvatures, axes = np.linalg.eigh(hessian)
            curving = others @ axes[:, curvatures > _LEAST_CURVATURE]
            diverging |= self._shift_penalty(curving, sensitivity)[0] & ~at_bound
            others = others @ axes[:, curvatures <= _LEAST_CURVATURE]
        follows, resists, flat_count, ends = self._shift_penalty(others, sensitivity)
        if (other := self._equally_good(at_bound | resists | follows)) is not None:
            # A curved, flat ridge that ends at a bound can look as if it led there.
            moves = np.abs(self._link_move(z, other)) > _SCALAR_RESISTED * sensitivity
            at_bound, resists, sides = at_bound & ~moves, resists & ~moves, sides * ~moves
            follows, flat_count, ends = follows | moves, max(flat_count, 1), (*ends, other)
        inside = ~at_bound & ~diverging
        masks = {
            Cause.NOT_QUADRATIC: resists & inside,
            Cause.AT_BOUND: at_bound,
            Cause.FLAT: follows & inside,
            Cause.DIVERGENCE: diverging,
        }
        if not (findings := findings_from(layout, masks)):
            moves = np.abs(self.basis @ self.weak).max(axis=1)
            involved = layout.scalar_of[moves > _INVOLVED * self.basis.sum(axis=1)]
            findings = (finding(layout, Cause.NOT_QUADRATIC, involved),)

        final = layout.to_edge(z, np.where(finite, sides, 0))
        if (value := self.driver.objective.value(final)) > self.point.value + _BOUND_COST:
            final, value = z, self.point.value
        if not masks[Cause.FLAT].any():
            return Verdict(final, value, findings, root)
        return Verdict(final, value, findings, root, flat_count, ends)

    def _equally_good(self, suspects: np.ndarray) -> np.ndarray | None:
        """A point that fits as well, though a suspect bounded scalar has moved by half a nat."""
        layout, axes = self.layout, np.eye(self.driver.size)
        logs = layout.of_kind("interval") & layout.is_log_scale & self.basis.any(axis=1)
        for i in np.flatnonzero(logs & suspects[layout.scalar_of])[:_MOST_SHIFTS]:
            for move in filter(np.isfinite, self.reaches[i]):
                start, others = self.point.z + move * axes[i], self.basis[:, self.basis[i] == 0]
                end = self.driver.newton(start, _TESTING_STEPS, others)
                if abs(end.value - self.point.value) < LEAST_GAIN:
                    return end.z
        return None

    def _split(self) -> tuple[np.ndarray, np.ndarray]:
        """In the basis: the quadratic directions, of unit curvature, and orthonormal weak ones."""
        point, basis, objective = self.point, self.basis, self.driver.objective
        curvatures, axes = principal_axes_in(self.driver, point.z, basis, point.hessian)
        whitened = axes / np.sqrt(np.maximum(curvatures, TINY))

        def is_quadratic(k: int) -> bool:
            grad = point.grad @ whitened[:, [k]]
            local = Quadratic(basis @ whitened[:, [k]], grad, abs(grad[0]))
            return curvatures[k] > FLAT and is_quadratic_maximum(objective, point, local)

        quadratic = np.array([is_quadratic(k) for k in range(len(curvatures))], bool)
        return whitened[:, quadratic], axes[:, ~quadratic]

    def _refit(self, z: np.ndarray, centre: np.ndarray, strength: float) -> np.ndarray:
        """Climb from z under a ridge penalty on the weak directions' distance from `centre`."""
        penalty = RidgePenalty(np.sqrt(strength) * self.weak.T, self._in_basis(centre - z))
        z = self.driver.newton(z, _NEWTON_STEPS, self.basis, penalty).z
        if (loss := self.driver.objective.value(z)) < self._best_value - LEAST_GAIN:
            self.best, self._best_value = z, loss
        return z

    def _in_basis(self, move: np.ndarray) -> np.ndarray:
        """A move in z, in widths."""
        return move @ (self.basis != 0) / self.basis.sum(axis=0)

    def _distance(self, z: np.ndarray) -> float:
        """How many widths z is from the origin, along the weak directions."""
        return float(np.linalg.norm(self._in_basis(z) @ self.weak))

    def _link_jacobian(self, z: np.ndarray) -> np.ndarray:
        """How each scalar's link moves for one width in each coordinate."""
        layout = self.layout
        slopes = link_slope(layout.values(z), layout.low, layout.high)[:, None]
        return np.nan_to_num(slopes * layout.derivatives(z, self.basis), posinf=0, neginf=0)

    def _link_move(self, start: np.ndarray, end: np.ndarray) -> np.ndarray:
        """How far each free scalar's link moves between two points."""
        move = self.layout.links(end) - self.layout.links(start)
        move = np.nan_to_num(move, posinf=_INFINITE_MOVE, neginf=-_INFINITE_MOVE)
        return np.where(self.layout.free, move, 0.0)

    def _shrink_penalty(self) -> _Drift:
        """Refit under a shrinking ridge penalty towards the origin, and see what keeps moving."""
        layout, z, path = self.layout, self.point.z, []
        distance = max(self._distance(z), _SHORTEST_DISTANCE)
        factor = np.clip(self._rounding / _QUIET, 1.0, _MOST_FACTOR)
        for penalty in _RIDGE_PENALTIES:
            path.append(z := self._refit(z, np.zeros_like(z), factor * penalty / distance**2))
        outward = self._distance(path[2]) > self._distance(path[1]) + _LEAST_MOVE
        drifting = outward & _persists(*(self._in_basis(path[k + 1] - path[k]) for k in (0, 1)))
        identity = np.eye(len(drifting))
        if not drifting.any():
            return _Drift(path[0], np.zeros(layout.count), identity[:0], np.zeros(0, int))

        jacobian = self._link_jacobian(path[1])
        sensitivity = np.linalg.norm(jacobian, axis=1) + TINY
        shares = jacobian / sensitivity[:, None]
        first, second = (self._link_move(path[k], path[k + 1]) / sensitivity for k in (0, 1))
        sides = np.sign(second) * _persists(first, second)
        # A gap that closes, or a matrix that turns singular, moves no single scalar far.
        unexplained = drifting & ~(np.abs(shares[sides != 0]) > _NO_EFFECT).any(axis=0)
        ineffective = unexplained & (np.abs(shares).max(axis=0) < _SLIGHT_EFFECT)
        closing = layout.scalar_of[(self.basis[:, ineffective] != 0).any(axis=1)]
        return _Drift(
            path[0], sides, np.vstack([shares[sides != 0], identity[unexplained]]), closing
        )

    def _shift_penalty(
        self, directions: np.ndarray, sensitivity: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, int, tuple[np.ndarray, ...]]:
        """Refit under slight penalties that are centred a short way off along the directions.

        Returns masks of the scalars that follow and that resist, how many directions are flat, and
        the refits' ends.
        """
        z, count = self.point.z, directions.shape[1]
        follows, resists = np.zeros((2, self.layout.count), bool)
        mixes = np.random.default_rng(0).standard_normal((count, min(count, _MOST_SHIFTS)))
        shortfalls, ends = [], []
        for mix in np.linalg.qr(mixes)[0].T:
            # A direction may be flat on one side only, so the side that follows better counts.
            move, tries = _SHIFT * directions @ mix, []
            for sign in (1, -1):
                end = self._refit(z, z + sign * self.basis @ move, _SHIFT_PENALTY)
                tries.append((end, (sign * move - self._in_basis(end - z)) @ directions))
            end, shortfall = min(tries, key=lambda pair: np.linalg.norm(pair[1]))
            ends.append(end)
            if np.linalg.norm(shortfall) > _RESISTED:
                shortfalls.append(shortfall)
                in_links = self._link_jacobian(z) @ directions @ shortfall
                resists |= np.abs(in_links) > _SCALAR_RESISTED * sensitivity
            follows |= np.abs(self._link_move(z, end)) > _SCALAR_FOLLOWED * sensitivity
        rank = np.linalg.matrix_rank(np.array(shortfalls), tol=_RESISTED) if shortfalls else 0
        return follows & ~resists & (rank < count), resists, count - int(rank), tuple(ends)


def _persists(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Which entries of the second move carry on the first without shrinking much."""
    size = np.abs(second)
    counts = size > max(_LEAST_MOVE, _LEAST_SHARE * size.max())
    return counts & (first * second > 0) & (size > _UNSHRUNK * np.abs(first))


def _null_space(rows: np.ndarray) -> np.ndarray:
    """As columns, orthonormal directions that are orthogonal to all the rows."""
    _, sizes, axes = np.linalg.svd(np.vstack([rows, np.zeros(rows.shape[1])]))
    return axes[np.count_nonzero(sizes > _RANK_TOLERANCE) :].T
