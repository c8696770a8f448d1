"""The gradient and the Hessian of a loss that has only values.

Each step is chosen to bend the loss by a set *rise*, so it follows the parameter's own standard
error in any units. The rise balances the measured noise against the error of truncation. Near an
optimum each difference is checked against one over half the step. Where parameters are strongly
correlated, the differences are taken again along the Hessian's principal axes.
"""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pmle.optimize.differences import noise
from pmle.optimize.differences.base import Differences

_ROUNDING = 4e-16
"""The least noise of a loss, as a share of its value."""
_RISE_FACTOR, _LEAST_RISE, _MOST_RISE = 10.0, 1e-7, 1.0
"""In nats. The rise is this factor times the square root of the noise, within this range."""
_LEAST_RISE_SHARE = 1e-10
"""But it is at least this share of the loss, which is huge far from the data."""
_VISIBLE = 60.0
"""A difference counts only if it is this many times the noise."""
_FIRST_STEP, _LONG_STEP = 1e-4, 0.02
"""As shares of a coordinate's size, which is 1 for a log or a logit. A long step is always checked,
since it may have left the point's neighbourhood."""
_SHORTEST_STEP, _LONGEST_LEVEL_STEP = 1e-14, 1e9
"""The same. Along a level direction, the search for a step gives up beyond the second."""
_STEP_RANGE, _MOST_CHANGE, _MOST_ATTEMPTS = 4.0, 1e3, 16
"""A step that is wrong by more than the first factor is corrected, by at most the second."""
_AGREEMENT, _SHRINKAGE = 1e-5, 8.0
"""If half a step gives a curvature that differs by more than this share, the step is cut so."""
_LEAST_IMPROVEMENT = 5.0
"""A disagreement that the cut does not reduce by this factor is noise, and the long step stays."""
_FAR, _NEAR = 3.0, 5e-3
"""In standard errors from an optimum. Within the first the noise is measured, and within the second
the derivatives get all their digits."""
_SAME_NOISE, _MOST_MEASUREMENTS = 6.0, 4
"""The noise is measured again after a move of so many standard errors, up to so many times."""
_STEEP = 1.0
"""At a kink or a wall, the slope over a move is at most about this many times the bend."""
_SAME_POINT = 0.02
"""In steps. Over a shorter move than this, the Hessian changes by less than its own error."""
_NEGLIGIBLE_NOISE = 1e-12
"""In nats. Less noise than this need not be measured with care."""
_WEAK, _VERY_WEAK, _MOST_ROTATIONS = 0.02, 3e-3, 3
"""Below this scaled curvature the axes are rotated, or below the second for rough derivatives."""
_WIDTHS_IN_SIZE = 50.0
"""For a rotated step, a real coordinate's size is at least this many of its standard errors."""


class _Stencil(NamedTuple):
    """The differences over one move. Their units are those in which the move is 1."""

    step: float
    move: np.ndarray
    """The step times the direction, as floats can hold it, towards a side with a finite loss."""
    ahead: float
    slope: float
    bend: float
    is_central: bool

    @property
    def is_steep(self) -> bool:
        """Whether the slope dwarfs the bend, so that no kink or wall within the move can matter."""
        return abs(self.slope) > _STEEP * abs(self.bend)


class _Expansion(NamedTuple):
    """The derivatives at a point, in the basis of some moves."""

    z: np.ndarray
    moves: np.ndarray
    slopes: np.ndarray
    bends: np.ndarray | None
    is_rough: bool

    def inverse(self) -> np.ndarray:
        """The matrix that takes a change in z to multiples of the moves."""
        sizes = np.abs(self.moves).max(axis=1)
        return np.linalg.inv(self.moves / sizes[:, None]) / sizes


class _Place(NamedTuple):
    """A point, and about one standard error in each coordinate."""

    z: np.ndarray
    widths: np.ndarray

    def is_near(self, z: np.ndarray, distance: float, is_log_scale: np.ndarray) -> bool:
        """Whether z is within so many standard errors, and within 1 in each log or logit."""
        reach = np.minimum(distance * self.widths, np.where(is_log_scale, 1.0, np.inf))
        return bool((np.abs(z - self.z) <= reach).all())


class _NotFinite(Exception):
    """The loss is not finite on either side of a point, however near."""


class _Around:
    """The differences around one point, for a known level of noise."""

    def __init__(
        self, loss: Callable[[np.ndarray], float], z: np.ndarray, value: float, noise: float
    ) -> None:
        self._loss, self.z, self._value = loss, z, value
        self.noise = max(noise, _ROUNDING * abs(value))
        balanced = min(max(_RISE_FACTOR * self.noise**0.5, _LEAST_RISE), _MOST_RISE)
        self.rise = max(balanced, _LEAST_RISE_SHARE * abs(value))
        self.floor = min(_VISIBLE * self.noise, self.rise / _VISIBLE)

    def place(self, moves: np.ndarray) -> _Place:
        """The point, with the standard errors that these moves imply."""
        return _Place(self.z, np.abs(moves).sum(axis=1) / math.sqrt(self.rise))

    def distance(self, stencils: list[_Stencil]) -> float:
        """About how many standard errors away the optimum is."""
        return max(abs(s.slope) / math.sqrt(max(abs(s.bend), self.rise)) for s in stencils)

    def _change(self, move: np.ndarray) -> float:
        return self._loss(self.z + move) - self._value

    def _stencil(self, direction: np.ndarray, step: float) -> _Stencil | None:
        """Central differences, or one-sided ones beside an edge; None if neither are finite."""
        move = (self.z + step * direction) - self.z
        ahead, behind = self._change(move), self._change(-move)
        if math.isfinite(ahead + behind):
            return _Stencil(step, move, ahead, (ahead - behind) / 2, ahead + behind, True)
        if not math.isfinite(ahead):
            move, ahead = -move, behind
        if not (math.isfinite(ahead) and math.isfinite(beyond := self._change(2 * move))):
            return None
        return _Stencil(step, move, ahead, 2 * ahead - beyond / 2, beyond - 2 * ahead, False)

    def _shortest(self, direction: np.ndarray) -> float:
        """The shortest step that floats can tell from none."""
        sizes = np.abs(direction)
        return _SHORTEST_STEP * float(sizes @ np.abs(self.z) / (sizes @ sizes)) + 1e-150

    def fitted(self, direction: np.ndarray, step: float, longest: float) -> _Stencil:
        """The differences over a step that bends the loss by about the rise."""
        shortest, found = self._shortest(direction), None
        longest = max(longest, shortest)
        step = min(max(step, shortest), longest)
        for _ in range(_MOST_ATTEMPTS):
            if (stencil := self._stencil(direction, step)) is None:
                factor = 1 / _MOST_CHANGE
            else:
                is_level = abs(stencil.bend) + abs(stencil.slope) <= self.floor
                # Between a level step and one that is too long, it is the long one that has news.
                found = found if is_level and found and abs(found.bend) > self.rise else stencil
                factor = math.sqrt(self.rise / max(abs(stencil.bend), self.rise / _MOST_CHANGE**2))
                if is_level and step > _LONGEST_LEVEL_STEP * max(1.0, abs(self.z @ direction)):
                    break
            better = min(max(step * max(factor, 1 / _MOST_CHANGE), shortest), longest)
            if 1 / _STEP_RANGE < better / step < _STEP_RANGE and (stencil or better == step):
                break
            if better < step:
                longest = max(step / _STEP_RANGE**2, better)
            else:
                shortest = min(step * _STEP_RANGE**2, better)
            step = better
        if found is None:
            raise _NotFinite
        return found

    def checked(self, direction: np.ndarray, stencil: _Stencil) -> _Stencil:
        """The differences over as much of the step as the loss is quadratic on."""
        last, last_gap = stencil, math.inf
        for _ in range(_MOST_ATTEMPTS):
            if (half := self._stencil(stencil.move, 0.5)) is None:
                break
            share = float(half.move @ stencil.move / (stencil.move @ stencil.move))
            if not share:
                break
            gap = abs(stencil.bend - half.bend / share**2)
            gap = max(gap, _AGREEMENT**0.5 * abs(stencil.slope - half.slope / share))
            if gap <= _AGREEMENT * abs(stencil.bend) + self.floor:
                if not (stencil.is_central and half.is_central):
                    return stencil
                # Richardson's extrapolation removes the third derivative from the slope.
                slope = (half.slope / share - share**2 * stencil.slope) / (1 - share**2)
                return stencil._replace(slope=slope)
            if _LEAST_IMPROVEMENT * gap > last_gap and gap < _VISIBLE * self.floor:
                return last
            last, last_gap, step = stencil, gap, stencil.step / _SHRINKAGE
            if step < self._shortest(direction) or not (shorter := self._stencil(direction, step)):
                break
            stencil = shorter
        return stencil

    def _mixed(self, a: _Stencil, b: _Stencil, *, rough: bool) -> float:
        ahead = self._change(a.move + b.move)
        if not rough and a.is_central and b.is_central:
            mixed = (ahead + self._change(-a.move - b.move) - a.bend - b.bend) / 2
        else:
            mixed = ahead - a.ahead - b.ahead
        return mixed if math.isfinite(mixed) else 0.0

    def expansion(self, stencils: list[_Stencil], *, second: bool, rough: bool) -> _Expansion:
        """The derivatives along these stencils, with zeros where they are only noise."""
        slopes, bends = np.array([s.slope for s in stencils]), np.diag([s.bend for s in stencils])
        for (i, a), (j, b) in itertools.combinations(enumerate(stencils), 2) if second else ():
            bends[i, j] = bends[j, i] = self._mixed(a, b, rough=rough)
        is_level = np.abs(bends.diagonal()) <= self.floor
        slopes[is_level & (np.abs(slopes) <= self.floor / 2)] = 0.0
        bends[(is_level | is_level[:, None]) & (np.abs(bends) <= self.floor)] = 0.0
        moves = np.array([s.move for s in stencils]).T
        return _Expansion(self.z, moves, slopes, bends if second else None, rough)


class ValueDifferences(Differences):
    """The derivatives of one loss.

    Args:
        loss: the loss, which is NaN or infinite wherever it does not exist.
        is_log_scale: which coordinates are logs or logits.
        unit: how much of the loss counts as one nat, if its terms have small weights.
    """

    def __init__(
        self, loss: Callable[[np.ndarray], float], is_log_scale: np.ndarray, unit: float = 1.0
    ) -> None:
        self._loss, self._is_log_scale, self._unit = lambda z: loss(z) / unit, is_log_scale, unit
        self._axes, self._steps = np.eye(len(is_log_scale)), np.zeros(len(is_log_scale))
        self._value, self._noise = math.nan, 0.0
        self._last: _Expansion | None = None
        self._curved: _Expansion | None = None
        """The last expansion that has second derivatives."""
        self._measured_at: _Place | None = None

    def value(self, z: np.ndarray) -> float:
        with np.errstate(all="ignore"):
            return self._unit * self._loss(z)

    def _knows_noise(self, z: np.ndarray) -> bool:
        place = self._measured_at
        return place is not None and place.is_near(z, _SAME_NOISE, self._is_log_scale)

    def noise(self, z: np.ndarray) -> float:
        if not self._knows_noise(z):
            self.derivatives(z, self._axes)
        return self._unit * self._noise * self._knows_noise(z)

    def rounding(self) -> float:
        is_known = self._last and self._knows_noise(self._last.z)
        return self._unit * self._noise if is_known else 0.0

    def derivatives(
        self, z: np.ndarray, basis: np.ndarray | None = None, *, rough: bool = False
    ) -> tuple[np.ndarray, ...]:
        with np.errstate(all="ignore"):
            found = self._at(np.array(z, float), second=basis is not None, rough=rough)
            value = np.array(self._unit * self._value)
            if found is None:
                shapes = [z.shape] if basis is None else [z.shape, basis.shape]
                return value, *(np.full(shape, np.nan) for shape in shapes)
            inverse = found.inverse()
            grad = self._unit * found.slopes @ inverse
            if basis is None or found.bends is None:
                return value, grad
            return value, grad, self._unit * inverse.T @ (found.bends @ (inverse @ basis))

    def _at(self, z: np.ndarray, *, second: bool, rough: bool) -> _Expansion | None:
        last = self._last
        if last and np.array_equal(z, last.z) and (last.bends is not None or not second):
            return last
        self._value, self._last = self._loss(z), None
        if not (math.isfinite(self._value) and len(z)):
            return None
        try:
            found = self._expand(z, second=second, rough=rough)
        except _NotFinite:
            return None
        self._last = None if rough else found
        self._curved = found if second else self._curved
        return found

    def _expand(self, z: np.ndarray, *, second: bool, rough: bool) -> _Expansion:
        around = _Around(self._loss, z, self._value, self._noise)
        known = self._curved
        if known and known.bends is not None and not known.is_rough:
            shift = known.inverse() @ (z - known.z)
            if second and np.abs(shift).max() < _SAME_POINT:
                return known._replace(z=z, slopes=known.slopes + known.bends @ shift, is_rough=True)
        if (
            known
            and not second
            and around.place(known.moves).is_near(known.z, 1, self._is_log_scale)
        ):
            # The last Hessian's moves may be rotated, and a weak direction's slope needs that.
            return self._along(around, known.moves, np.ones(len(z)), second=False, rough=False)
        for _ in range(_MOST_MEASUREMENTS):
            stencils = self._on_axes(around)
            distance = math.inf if rough else around.distance(stencils)
            if distance > _FAR or not second or not (other := self._measured(around, stencils)):
                break
            around = other
        is_far = distance > _NEAR
        sizes = np.where(self._is_log_scale, 1.0, np.abs(z))
        for k, (axis, stencil) in enumerate(zip(self._axes, stencils, strict=True)):
            if not (is_far and stencil.is_steep) or stencil.step > _LONG_STEP * sizes[k]:
                stencils[k] = around.checked(axis, stencil)
        found = around.expansion(stencils, second=second, rough=is_far)
        return self._rotated(around, found) if second and not rough else found

    def _on_axes(self, around: _Around) -> list[_Stencil]:
        """A stencil along each coordinate, beginning from its last step."""
        sizes = np.where(self._is_log_scale | (around.z == 0), 1.0, np.abs(around.z))
        guesses = np.where(self._steps > 0, self._steps, _FIRST_STEP * sizes)
        guesses = np.minimum(guesses, np.maximum(sizes, 1.0))  # The last point may have been wild.
        longest = np.where(self._is_log_scale, self._longest_log(around), np.inf)
        stencils = list(map(around.fitted, self._axes, guesses.tolist(), longest.tolist()))
        for k, stencil in enumerate(stencils):
            is_level = abs(stencil.bend) + abs(stencil.slope) <= around.floor
            self._steps[k] = 0.0 if is_level else stencil.step
            if is_level and stencil.step > (usual := _LONG_STEP * max(sizes[k], 1.0)):
                stencils[k] = around.fitted(self._axes[k], usual, usual)
        return stencils

    def _longest_log(self, around: _Around) -> float:
        return min(max(_LONG_STEP, 3 * around.noise**0.25), 1.0)

    def _measured(self, around: _Around, stencils: list[_Stencil]) -> _Around | None:
        """Measure the noise unless it is known here. Returns None unless the steps must change."""
        moves = np.array([stencil.move for stencil in stencils]).T
        if self._knows_noise(around.z):
            return None
        move = moves.sum(axis=1) / math.sqrt(len(moves))
        negligible = _NEGLIGIBLE_NOISE + _ROUNDING * abs(self._value)
        self._noise = min(noise.measure(self._loss, around.z, move, negligible), _MOST_RISE)
        other = _Around(self._loss, around.z, self._value, self._noise)
        if 1 / _STEP_RANGE < other.rise / around.rise < _STEP_RANGE:
            self._measured_at, around.floor = around.place(moves), other.floor
            return None
        self._steps *= math.sqrt(other.rise / around.rise)
        return other

    def _along(
        self, around: _Around, moves: np.ndarray, longest: np.ndarray, *, second: bool, rough: bool
    ) -> _Expansion:
        """The derivatives along the columns, each scaled by at most its entry of `longest`."""
        pairs = zip(moves.T, longest.tolist(), strict=True)
        stencils = [around.fitted(move, 1.0, most) for move, most in pairs]
        for k, stencil in enumerate(stencils):
            if second or not stencil.is_steep:
                stencils[k] = around.checked(moves[:, k], stencil)
        return around.expansion(stencils, second=second, rough=rough)

    def _rotated(self, around: _Around, found: _Expansion) -> _Expansion:
        """The derivatives along the principal axes, if some of those are weak."""
        assert found.bends is not None
        is_curved = found.bends.diagonal() != 0
        widths = np.abs(found.moves.diagonal()) / np.sqrt(np.abs(found.bends.diagonal()))
        spread = np.abs(around.z / widths)[~self._is_log_scale].max(initial=_WIDTHS_IN_SIZE)
        reach = np.where(
            self._is_log_scale, self._longest_log(around), _LONG_STEP * spread * widths
        )
        for _ in range(_MOST_ROTATIONS):
            assert found.bends is not None
            is_curved &= found.bends.diagonal() != 0
            block = found.bends[np.ix_(is_curved, is_curved)]
            scale = np.abs(block.diagonal()) ** -0.5
            curvatures, axes = np.linalg.eigh(scale[:, None] * block * scale)
            if np.abs(curvatures).min(initial=1.0) > (_VERY_WEAK if found.is_rough else _WEAK):
                break
            steps = np.sqrt(around.rise / np.maximum(np.abs(curvatures), _AGREEMENT**2))
            moves = found.moves.copy()
            moves[:, is_curved] = moves[:, is_curved] @ (scale[:, None] * axes * steps)
            longest = np.where(is_curved, 1 / np.abs(moves.T / reach).max(axis=1), 1.0)
            found = self._along(around, moves, longest, second=True, rough=found.is_rough)
        return found
