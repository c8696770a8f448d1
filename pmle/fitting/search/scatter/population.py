"""Move many points downhill at once, by damped Newton steps with variable projection.

The *linear* coordinates, such as amplitudes and offsets, are solved for again after every step. A
point's loss then depends only on the others, which is what makes a random start informative.

Steps are taken in a bounded parameter's value and not in its log or logit, since an amplitude is
linear, and the valley of a frequency and a phase is straight, only there.
"""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Self

import numpy as np

from pmle.optimize.objective import TINY
from pmle.params.layout import Layout

_LEAST_CURVATURE = 1e-14
"""A curvature below this, after the diagonal has been scaled to 1, is rounding error."""
_HUGE = 1e100
"""Scaled mixed derivatives are cut to this, so that their products stay finite."""
_SHORT_OF_BOUND = 0.2
"""One step in a nonlinear coordinate leaves at least this share of the distance to a bound."""
_LEAST_GAIN_AT_BOUND, _LEAST_SHARE_AT_BOUND = 1e-5, 1e-14
"""A linear coordinate that would cross its bound stops this many nats short of it, or at this share
of its distance. Any nearer, it would have too few digits to come back."""
_LARGEST_LOG_STEP, _LARGEST_LOG = 2.0, 200.0
"""A log that is not solved for moves by at most the first. None goes beyond the second."""
_FIRST_DAMPING, _MORE_DAMPING, _LESS_DAMPING = 0.1, 6.0, 0.15
"""The damping of a first step, and its factors after a step that fails and one that succeeds."""
_STUCK = 1e4
"""A point whose steps fail even with this damping is at a kink or an edge, and takes no more."""
SETTLED = 1e-4
"""In nats. A point whose next step would gain less has arrived."""

Evaluate = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray, np.ndarray]]
"""From points, and a mask of the Hessian's rows that are needed, to losses and derivatives."""


@dataclass
class Points:
    """Points on a first axis. Their derivatives are in the parameters' values, for a unit of z."""

    z: np.ndarray
    value: np.ndarray
    grad: np.ndarray
    hessian: np.ndarray
    kinds: np.ndarray
    """The kind of guess from which each coordinate began."""
    damping: np.ndarray
    settled: np.ndarray

    def __len__(self) -> int:
        return len(self.value)

    def __getitem__(self, index: np.ndarray | slice) -> Self:
        return type(self)(*(getattr(self, field.name)[index] for field in fields(self)))

    def __setitem__(self, index: np.ndarray, other: Self) -> None:
        for field in fields(self):
            getattr(self, field.name)[index] = getattr(other, field.name)

    def __add__(self, other: Self) -> Self:
        pairs = ((getattr(self, f.name), getattr(other, f.name)) for f in fields(self))
        return type(self)(*map(np.concatenate, pairs))

    def distinct(self) -> Self:
        """One point of each height, the lowest first. Equal ones are mostly on one plateau."""
        ranked = self.best(len(self))
        return ranked[np.diff(ranked.value, prepend=-np.inf) > SETTLED]

    def best(self, count: int) -> Self:
        """Up to this many of those with a finite loss, the lowest first."""
        order = np.argsort(self.value, kind="stable")[:count]
        return self[order[self.value[order] < np.inf]]


def scaled_spectrum(hessian: np.ndarray, used: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The eigenvalues and axes of the used block of each Hessian, with its diagonal scaled to 1.

    The axes include that scale, and have no part in the other coordinates.
    """
    some = np.flatnonzero(np.atleast_2d(used).any(axis=0))
    block = hessian[:, some[:, None], some]
    diagonal = np.abs(block.diagonal(axis1=1, axis2=2))
    used = used[..., some] & (diagonal > TINY**0.5)
    scale = np.where(used, 1 / np.sqrt(diagonal), 0.0)[..., None]
    scaled = (scale * block * scale.mT).clip(-_HUGE, _HUGE) + np.eye(len(some)) * ~used[..., None]
    curvatures, axes = np.linalg.eigh(np.where(np.isnan(scaled), 0.0, scaled))
    whole = np.zeros((*hessian.shape[:2], len(some)))
    whole[:, some] = scale * axes
    return curvatures, whole


def _inverse(hessian: np.ndarray, used: np.ndarray) -> np.ndarray:
    """The inverse of the used block of each Hessian, with its curvatures made positive."""
    curvatures, axes = scaled_spectrum(hessian, used)
    return axes / np.maximum(np.abs(curvatures), _LEAST_CURVATURE)[:, None] @ axes.mT


class Population:
    """The steps for one loss, given masks of its linear coordinates and of the others that move."""

    def __init__(self, evaluate: Evaluate, layout: Layout) -> None:
        self._evaluate, self._curved = evaluate, layout.is_log_scale
        plain = layout.of_kind("interval")
        self._has_low = plain & np.isfinite(layout.low[layout.scalar_of])
        self._has_high = plain & np.isfinite(layout.high[layout.scalar_of])
        self.linear, self.nonlinear = np.zeros((2, layout.size), bool)

    def _nearness(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The shares of the distances to the two bounds that a unit of z covers, to first order."""
        towards_low = np.where(self._has_high, 1 / (1 + np.exp(z)), 1.0)
        towards_high = np.where(self._has_low, 1 / (1 + np.exp(-z)), 1.0)
        return np.where(self._has_low, towards_low, 0), np.where(self._has_high, towards_high, 0)

    def at(self, z: np.ndarray, kinds: np.ndarray, rows: np.ndarray | bool = True) -> Points:
        """The points at these coordinates. Only the marked rows of their Hessians need be right."""
        value, grad, hessian = self._evaluate(z, np.broadcast_to(rows, self.linear.shape))
        low, high = self._nearness(z)
        hessian = hessian - np.eye(z.shape[1]) * (grad * (low - high))[:, None]
        finite = np.isfinite(value + grad.sum(axis=1) + hessian.sum(axis=(1, 2)))
        grad[~finite], hessian[~finite], value[~finite] = 0.0, 0.0, np.inf
        return Points(z, value, grad, hessian, kinds, np.full(len(z), _FIRST_DAMPING), ~finite)

    def _limited(self, points: Points, step: np.ndarray) -> np.ndarray:
        """The step, with each coordinate stopped short of its bounds."""
        low, high = self._nearness(points.z)
        is_bounded = self._has_low | self._has_high
        left = (_LEAST_GAIN_AT_BOUND / np.abs(points.grad)).clip(_LEAST_SHARE_AT_BOUND, 1.0)
        crosses = np.maximum(-low * step, high * step) >= 1
        room = 1 - np.where(self.linear, np.where(crosses, left, 0.0), _SHORT_OF_BOUND)
        longest = np.where(is_bounded, np.expm1(_LARGEST_LOG_STEP), _LARGEST_LOG_STEP)
        longest = np.where(self._curved & ~(self.linear & is_bounded), longest, np.inf)
        lowest = np.where(self._has_low, np.maximum(-room / low, -longest), -longest)
        return step.clip(
            lowest, np.where(self._has_high, np.minimum(room / high, longest), longest)
        )

    def _moved(self, z: np.ndarray, step: np.ndarray) -> np.ndarray:
        low, high = self._nearness(z)
        in_value = np.log1p(low * step) - np.log1p(-high * step)
        z = z + np.where(self._has_low | self._has_high, in_value, step)
        return np.where(self._curved, z.clip(-_LARGEST_LOG, _LARGEST_LOG), z)

    def _linear_step(
        self, points: Points, step: np.ndarray, grad: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Add the best move of the linear coordinates to a step. Also marks those that are free.

        Any that would cross a bound stops short of it, and the rest are solved for again.
        """
        free = np.broadcast_to(self.linear, step.shape)
        for _ in range(2):
            slopes = grad + np.matvec(points.hessian, step)
            wanted = step - np.matvec(_inverse(points.hessian, free), slopes)
            step = self._limited(points, wanted)
            if not (stopped := free & (step != wanted)).any():
                break
            free = free & ~stopped
        return step, free

    def solved(self, z: np.ndarray, kinds: np.ndarray, rows: bool = True) -> Points:
        """Like `at`, after a Newton step in the linear coordinates wherever that gains."""
        if not self.linear.any():
            return self.at(z, kinds, rows)
        before = self.at(z, kinds, self.linear)
        step = self._linear_step(before, np.zeros(z.shape), before.grad)[0]
        after = self.at(self._moved(z, step), kinds, rows)
        worse = np.flatnonzero(after.value > before.value + SETTLED)
        after[worse] = self.at(z[worse], kinds[worse]) if rows else before[worse]
        return after

    def _step(self, points: Points) -> tuple[np.ndarray, np.ndarray]:
        """A damped step for each point, and about what an undamped one would gain."""
        hessian, grad, gain = points.hessian, points.grad, 0.0
        if self.linear.any():
            free = self._linear_step(points, np.zeros(grad.shape), grad)[1]
            inverse = _inverse(hessian, free)
            gain = np.vecdot(grad, np.matvec(inverse, grad)) / 2
            # This is the Schur complement: the curvature that is left once those are solved for.
            response = hessian @ inverse
            hessian, grad = hessian - response @ hessian, grad - np.matvec(response, grad)
        curvatures, axes = scaled_spectrum(hessian, self.nonlinear)
        sizes, slopes = np.maximum(np.abs(curvatures), _LEAST_CURVATURE), np.vecmat(grad, axes)
        share = 1 / (1 + points.damping[:, None])
        step = share * self._limited(points, -np.matvec(axes, slopes / sizes))
        if self.linear.any():
            step = self._linear_step(points, step, share * points.grad)[0]
        return step, gain + np.sum(slopes**2 / sizes, axis=1) / 2

    def climb(self, points: Points, steps: int) -> Points:
        """The points after up to this many steps each."""
        for _ in range(steps):
            if not (moving := np.flatnonzero(~points.settled)).size:
                break
            step, gain = self._step(points[moving])
            goes_on = (gain > SETTLED) & (points.damping[moving] < _STUCK)
            points.settled[moving[~goes_on]] = True
            moving, step = moving[goes_on], step[goes_on]
            trial = self.solved(self._moved(points.z[moving], step), points.kinds[moving])
            gains = trial.value < points.value[moving]
            trial.damping = points.damping[moving] * _LESS_DAMPING
            points.damping[moving] = np.maximum(points.damping[moving] * _MORE_DAMPING, 1.0)
            points[moving[gains]] = trial[gains]
        return points
