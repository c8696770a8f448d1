"""The gradient and the Hessian of a loss that has only values.

Far from an optimum, plain differences along the coordinates will do. Near one the noise is
measured, and each difference is checked against one over half the step. Where parameters are
strongly correlated, the differences are taken again along the Hessian's principal axes.
"""

import math
from collections.abc import Callable

import numpy as np

from pmle.optimize.differences import noise
from pmle.optimize.differences.base import Differences
from pmle.optimize.differences.stencils import (
    AGREEMENT,
    MOST_RISE,
    ROUNDING,
    STEP_RANGE,
    Around,
    Expansion,
    InValley,
    NotFinite,
    Place,
    Stencil,
)

_FIRST_STEP, _LONG_STEP = 1e-4, 0.02
"""As shares of a coordinate's size, which is 1 for a log or a logit. A long step is always checked,
since it may have left the point's neighbourhood."""
_FAR, _NEAR = 3.0, 5e-3
"""In standard errors from an optimum. Within the first the noise is measured, and within the second
the derivatives get all their digits."""
_SAME_NOISE, _MOST_MEASUREMENTS = 6.0, 4
"""The noise is measured again after a move of so many standard errors, up to so many times."""
_SAME_POINT = 0.02
"""In steps. Over a shorter move than this, the Hessian changes by less than its own error."""
_QUIET = 1e-9
"""In nats. Less noise than this is no reason for a climb to stop early."""
_NEGLIGIBLE_NOISE = 1e-12
"""In nats. Less noise than this need not be measured with care."""
_WEAK, _VERY_WEAK, _MOST_ROTATIONS = 0.02, 3e-3, 3
"""Below this scaled curvature the axes are rotated, or below the second for rough derivatives."""
_WIDTHS_IN_SIZE = 50.0
"""For a rotated step, a real coordinate's size is at least this many of its standard errors."""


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
        self._last: Expansion | None = None
        self._curved: Expansion | None = None
        """The last expansion that has second derivatives."""
        self._measured_at: Place | None = None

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
        is_known = self._noise > _QUIET and self._last and self._knows_noise(self._last.z)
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

    def _at(self, z: np.ndarray, *, second: bool, rough: bool) -> Expansion | None:
        last = self._last
        if last and np.array_equal(z, last.z) and (last.bends is not None or not second):
            return last
        self._value, self._last = self._loss(z), None
        if not (math.isfinite(self._value) and len(z)):
            return None
        try:
            found = self._expand(z, second=second, rough=rough)
        except NotFinite:
            return None
        if not found.is_basis:
            return None
        self._last = None if rough else found
        self._curved = found if second else self._curved
        return found

    def _expand(self, z: np.ndarray, *, second: bool, rough: bool) -> Expansion:
        around = Around(self._loss, z, self._value, self._noise)
        known = self._curved
        if known and known.bends is not None and not (known.is_rough or known.is_rotated):
            shift = known.inverse() @ (z - known.z)
            if second and np.abs(shift).max() < _SAME_POINT:
                return known._replace(z=z, slopes=known.slopes + known.bends @ shift, is_rough=True)
        if (
            known
            and not second
            and around.place(known.moves).is_near(known.z, 1, self._is_log_scale)
        ):
            # The last Hessian's moves may be rotated, and a weak direction's slope needs that.
            return self._along(
                around, known.moves, np.ones(len(z)), second=False, rough=not known.is_rotated
            )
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

    def _on_axes(self, around: Around) -> list[Stencil]:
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

    def _longest_log(self, around: Around) -> float:
        return min(max(_LONG_STEP, 3 * around.noise**0.25), 1.0)

    def _measured(self, around: Around, stencils: list[Stencil]) -> Around | None:
        """Measure the noise unless it is known here. Returns None unless the steps must change."""
        moves = np.array([stencil.move for stencil in stencils]).T
        if self._knows_noise(around.z):
            return None
        move = moves.sum(axis=1) / math.sqrt(len(moves))
        negligible = _NEGLIGIBLE_NOISE + ROUNDING * abs(self._value)
        self._noise = min(noise.measure(self._loss, around.z, move, negligible), MOST_RISE)
        other = Around(self._loss, around.z, self._value, self._noise)
        if 1 / STEP_RANGE < other.rise / around.rise < STEP_RANGE:
            self._measured_at, around.floor = around.place(moves), other.floor
            return None
        self._steps *= math.sqrt(other.rise / around.rise)
        return other

    def _along(
        self, around: Around, moves: np.ndarray, longest: np.ndarray, *, second: bool, rough: bool
    ) -> Expansion:
        """The derivatives along the columns, each scaled by at most its entry of `longest`."""
        if not rough:
            around = InValley(self._loss, around.z, self._value, self._noise)
        pairs = zip(moves.T, longest.tolist(), strict=True)
        stencils = [around.fitted(move, 1.0, most) for move, most in pairs]
        for k, stencil in enumerate(stencils):
            if not (rough and stencil.is_steep):
                stencils[k] = around.checked(moves[:, k], stencil)
        return around.expansion(stencils, second=second, rough=rough)

    def _rotated(self, around: Around, found: Expansion) -> Expansion:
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
            steps = np.sqrt(around.rise / np.maximum(np.abs(curvatures), AGREEMENT**2))
            moves = found.moves.copy()
            moves[:, is_curved] = moves[:, is_curved] @ (scale[:, None] * axes * steps)
            longest = np.where(is_curved, 1 / np.abs(moves.T / reach).max(axis=1), 1.0)
            rotated = self._along(around, moves, longest, second=True, rough=False)
            if not rotated.is_basis:
                break
            found = rotated
        return found
