"""Differences of a loss's values around one point, over steps that suit its curvature and noise.

Each step is chosen to bend the loss by a set *rise*, so it follows the parameter's own standard
error in any units. The rise balances the noise against the error of truncation.
"""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

ROUNDING = 4e-16
"""The least noise of a loss, as a share of its value."""
_RISE_FACTOR, _LEAST_RISE, MOST_RISE = 10.0, 1e-7, 1.0
"""In nats. The rise is this factor times the square root of the noise, within this range."""
_LEAST_RISE_SHARE = 1e-10
"""But it is at least this share of the loss, which is huge far from the data."""
_VISIBLE = 60.0
"""A difference counts only if it is this many times the noise."""
_EXTRAPOLATED_NOISE = 5.0
"""A difference of fourth order has this many times the noise of a plain one."""
_SHORTEST_STEP, _LONGEST_LEVEL_STEP = 1e-14, 1e9
"""The same. Along a level direction, the search for a step gives up beyond the second."""
STEP_RANGE, _MOST_CHANGE, _MOST_ATTEMPTS = 4.0, 1e3, 16
"""A step that is wrong by more than the first factor is corrected, by at most the second."""
AGREEMENT, _SHRINKAGE = 1e-5, 8.0
"""If half a step gives a curvature that differs by more than this share, the step is cut so."""
_LEAST_IMPROVEMENT = 5.0
"""A disagreement that the cut does not reduce by this factor is noise, and the long step stays."""
_STEEP = 1.0
"""At a kink or a wall, the slope over a move is at most about this many times the bend."""


class Stencil(NamedTuple):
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


class Expansion(NamedTuple):
    """The derivatives at a point, in the basis of some moves."""

    z: np.ndarray
    moves: np.ndarray
    slopes: np.ndarray
    bends: np.ndarray | None
    is_rough: bool

    @property
    def is_rotated(self) -> bool:
        """Whether the loss has a narrow valley, across which its Hessian changes quickly."""
        return bool(np.count_nonzero(self.moves) > len(self.z))

    @property
    def is_basis(self) -> bool:
        """Whether the moves are independent. Rounding them to floats can make short ones alike."""
        if not self.is_rotated:
            return bool(self.moves.any(axis=0).all() and self.moves.any(axis=1).all())
        scaled = self.moves / np.abs(self.moves).max(axis=1)[:, None]
        return bool(np.isfinite(np.linalg.slogdet(scaled)[1]))

    def inverse(self) -> np.ndarray:
        """The matrix that takes a change in z to multiples of the moves."""
        sizes = np.abs(self.moves).max(axis=1)
        return np.linalg.inv(self.moves / sizes[:, None]) / sizes


class Place(NamedTuple):
    """A point, and about one standard error in each coordinate."""

    z: np.ndarray
    widths: np.ndarray

    def is_near(self, z: np.ndarray, distance: float, is_log_scale: np.ndarray) -> bool:
        """Whether z is within so many standard errors, and within 1 in each log or logit."""
        reach = np.minimum(distance * self.widths, np.where(is_log_scale, 1.0, np.inf))
        return bool((np.abs(z - self.z) <= reach).all())


class NotFinite(Exception):
    """The loss is not finite on either side of a point, however near."""


class Around:
    """The differences around one point, for a known level of noise."""

    def __init__(
        self, loss: Callable[[np.ndarray], float], z: np.ndarray, value: float, noise: float
    ) -> None:
        self._loss, self.z, self._value = loss, z, value
        self.noise = max(noise, ROUNDING * abs(value))
        balanced = min(max(_RISE_FACTOR * self.noise**0.5, _LEAST_RISE), MOST_RISE)
        self.rise = max(balanced, _LEAST_RISE_SHARE * abs(value))
        self.floor = min(_VISIBLE * self.noise, self.rise / _VISIBLE)

    def place(self, moves: np.ndarray) -> Place:
        """The point, with the standard errors that these moves imply."""
        return Place(self.z, np.abs(moves).sum(axis=1) / math.sqrt(self.rise))

    def distance(self, stencils: list[Stencil]) -> float:
        """About how many standard errors away the optimum is."""
        return max(abs(s.slope) / math.sqrt(max(abs(s.bend), self.rise)) for s in stencils)

    def _change(self, move: np.ndarray) -> float:
        return self._loss(self.z + move) - self._value

    def _stencil(self, direction: np.ndarray, step: float) -> Stencil | None:
        """Central differences, or one-sided ones beside an edge; None if neither are finite."""
        move = (self.z + step * direction) - self.z
        ahead, behind = self._change(move), self._change(-move)
        if math.isfinite(ahead + behind):
            return Stencil(step, move, ahead, (ahead - behind) / 2, ahead + behind, True)
        if not math.isfinite(ahead):
            move, ahead = -move, behind
        if not (math.isfinite(ahead) and math.isfinite(beyond := self._change(2 * move))):
            return None
        return Stencil(step, move, ahead, 2 * ahead - beyond / 2, beyond - 2 * ahead, False)

    def _shortest(self, direction: np.ndarray) -> float:
        """The shortest step that floats can tell from none."""
        sizes = np.abs(direction)
        return _SHORTEST_STEP * float(sizes @ np.abs(self.z) / (sizes @ sizes)) + 1e-150

    def fitted(self, direction: np.ndarray, step: float, longest: float) -> Stencil:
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
            if 1 / STEP_RANGE < better / step < STEP_RANGE and (stencil or better == step):
                break
            if better < step:
                longest = max(step / STEP_RANGE**2, better)
            else:
                shortest = min(step * STEP_RANGE**2, better)
            step = better
        if found is None:
            raise NotFinite
        return found

    def checked(self, direction: np.ndarray, stencil: Stencil) -> Stencil:
        """The differences over as much of the step as the loss is quadratic on."""
        last, last_gap = stencil, math.inf
        for _ in range(_MOST_ATTEMPTS):
            if (half := self._stencil(stencil.move, 0.5)) is None:
                break
            share = float(half.move @ stencil.move / (stencil.move @ stencil.move))
            if not share:
                break
            gap = abs(stencil.bend - half.bend / share**2)
            gap = max(gap, AGREEMENT**0.5 * abs(stencil.slope - half.slope / share))
            if gap <= AGREEMENT * abs(stencil.bend) + self.floor:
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

    def _mixed(self, a: Stencil, b: Stencil, *, rough: bool) -> float:
        ahead = self._change(a.move + b.move)
        if not rough and a.is_central and b.is_central:
            mixed = (ahead + self._change(-a.move - b.move) - a.bend - b.bend) / 2
        else:
            mixed = ahead - a.ahead - b.ahead
        return mixed if math.isfinite(mixed) else 0.0

    def expansion(self, stencils: list[Stencil], *, second: bool, rough: bool) -> Expansion:
        """The derivatives along these stencils, with zeros where they are only noise."""
        slopes, bends = np.array([s.slope for s in stencils]), np.diag([s.bend for s in stencils])
        for (i, a), (j, b) in itertools.combinations(enumerate(stencils), 2) if second else ():
            bends[i, j] = bends[j, i] = self._mixed(a, b, rough=rough)
        is_level = np.abs(bends.diagonal()) <= self.floor
        slopes[is_level & (np.abs(slopes) <= self.floor / 2)] = 0.0
        bends[(is_level | is_level[:, None]) & (np.abs(bends) <= self.floor)] = 0.0
        moves = np.array([s.move for s in stencils]).T
        return Expansion(self.z, moves, slopes, bends if second else None, rough)


class InValley(Around):
    """Differences of fourth order, from each step and its half.

    A straight step leaves a curved valley, whose walls add a fourth power to the loss. That would
    swamp the slight curvature along the valley at any step that is long enough to show it.
    """

    def __init__(
        self, loss: Callable[[np.ndarray], float], z: np.ndarray, value: float, noise: float
    ) -> None:
        super().__init__(loss, z, value, _EXTRAPOLATED_NOISE * max(noise, ROUNDING * abs(value)))

    def _stencil(self, direction: np.ndarray, step: float) -> Stencil | None:
        half = super()._stencil(direction, step / 2)
        whole = half and super()._stencil(half.move, 2.0)
        if not (half and whole and whole.is_central and half.is_central):
            return half
        slope, bend = (8 * half.slope - whole.slope) / 3, (16 * half.bend - whole.bend) / 3
        return whole._replace(step=step, slope=slope, bend=bend)

    def _mixed(self, a: Stencil, b: Stencil, *, rough: bool) -> float:
        if a.is_central and b.is_central and (both := self._stencil(a.move + b.move, 1.0)):
            return (both.bend - a.bend - b.bend) / 2 if both.is_central else 0.0
        return super()._mixed(a, b, rough=True)
