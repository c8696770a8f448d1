"""Follow the profile of one entry outwards from its estimate, to an interval's end or a grid."""

import copy
import functools

import numpy as np
from scipy.optimize import brentq

from pmle.inference.profiles.penalised import ProfilePoint, Profiler
from pmle.params.transforms import link, link_slope, unlink

_MOST_STRIDES = 60
_LONGEST_FIRST, _LONGEST_STRIDE = 2.0, 3.0
"""On a log or logit scale, where a longer stride could jump over the whole range."""
_SLOW_RISE = 0.25
"""In standard errors. A stride that raises the signed root by less than this is doubled."""
_LEVEL = 1e-5
"""In nats. A profile that changes less than this over a stride has levelled off."""
_FAR_OUT, _MOST_LEVEL_STRIDES = 12.0, 12
"""A level profile is open after this many strides, or after two beyond this log or logit."""
_FADING, _FADING_STRIDES, _FADED = 0.7, 3, 1e-3
"""A profile is also open once each of so many strides has changed it by less than this share of the
one before, and the last by less than this many nats."""
_END_OF_FLOATS = 36.0
"""A log or logit that has moved this far has changed its value by more than float64's 16 digits."""
_STIFFNESS = 10.0
"""The length of a stride, in widths of the penalty."""
_SHORTENING, _MOST_STILL_STRIDES = 30.0, 3
"""A stride that falls short is divided by this. After so many that do not move, the walk ends."""
_PRECISION = 1e-7
"""In standard errors, or in the penalty's width. A smaller move is no move."""
_MOST_AIMS, _CLOSE_AIM = 3, 1e-3
"""Interpolation gets this many tries to come within this many widths of an end. A Newton step of
that length then leaves an error below `_PRECISION`."""


class Walk:
    """The profile of one entry, followed outwards from the estimate on its log or logit scale."""

    def __init__(
        self, profiler: Profiler, entry: int, error: float, critical: float, *, lacks_slope: bool
    ) -> None:
        quantity = profiler.quantity
        self.profiler, self.entry, self.critical = profiler, entry, critical
        self.value, self.range = quantity.value[entry], (quantity.low[entry], quantity.high[entry])
        self.bounded, self.fixed = np.isfinite(self.range).any(), error == 0
        self.start = profiler.peak([entry])
        self.scale = error * link_slope(self.value, *self.range)
        self.lacks_slope, self.stepped = lacks_slope, False
        self.blocked = False
        """Whether an end is where the walk could go no further, short of the critical level."""
        self.off_bounds: ProfilePoint | None = None
        """For a function of estimates on their bounds, a point near by where it has a slope."""
        if quantity.function is not None and np.isnan(error):
            self.off_bounds = profiler.at(profiler.off_bounds, [entry])
        if lacks_slope:
            self.scale = np.abs(quantity.neighbours[1][:, entry]).max()
        elif not 0 < self.scale < np.inf:
            self.scale = 1.0 if self.bounded else self._short_stride()
        elif self.bounded:
            self.scale = min(self.scale, _LONGEST_FIRST)
        self.points: list[ProfilePoint] = []
        self.open, self.trusted, self.best, self.spans_rival = False, True, 0.0, False

    def _short_stride(self) -> float:
        """A stride to begin with, in the entry's own units, where it has no standard error."""
        here = self.start.links[0]
        from_bounds = 0.0 if self.off_bounds is None else abs(self.off_bounds.links[0] - here)
        return max(0.01 * abs(here), self.profiler.inwards(self.entry), from_bounds) or 0.01

    def _first(self, side: int) -> ProfilePoint:
        """Where to set out from. On a bound, a penalty may be unable to move a function."""
        point = self.off_bounds
        is_ahead = point is not None and side * (point.links[0] - self.start.links[0]) > 0
        return point if point and is_ahead and self._excess(point) < 0 else self.start

    def _visit(self, start: ProfilePoint, target: float, width: float) -> ProfilePoint:
        point = self.profiler.near(start, [self.entry], [target], [width])
        self.points.append(point)
        self.best = min(self.best, point.drop)
        # A refit that fell short but is inside the interval would be inside at its maximum too.
        self.trusted &= point.trusted or point.drop < self.critical**2 / 2
        return point

    def _excess(self, point: ProfilePoint) -> float:
        """How far the root of the likelihood-ratio statistic is beyond the critical value."""
        return np.sqrt(2 * max(point.drop, 0.0)) - self.critical

    def _value_at(self, point: ProfilePoint) -> float:
        return float(unlink(point.links, *self.range)[0])

    def _aside(self, side: int) -> ProfilePoint | None:
        """A point with a slope from which to walk, or None if the quantity moves in steps."""
        points, changes = self.profiler.quantity.neighbours
        best = np.argmax(side * changes[:, self.entry])
        if (change := changes[best, self.entry]) == 0:
            return self.start
        # Aim close to the estimate, so that the point is inside an interval of any level.
        change *= min(self.critical**2, 1.0) / 8
        target, width = self.value + change, abs(change) / _STIFFNESS
        point = self._visit(self.start._replace(z=points[best], root=None), target, width)
        self.stepped |= not abs(point.links[0] - target) < abs(change) / 2 or point.drop < _LEVEL
        return None if self.stepped else point

    def _own_end(self, side: int) -> float:
        """Where the profile from `start` first reaches the critical level, on one side."""
        limit = self.range[side > 0]
        if self.profiler.quantity.aliased[self.entry]:
            return np.nan
        if self.fixed or self.value == limit:
            return self.value
        last = self._aside(side) if self.lacks_slope else self._first(side)
        if last is None:
            return np.nan
        stride, level_strides, still_strides = self.scale / 2, 0, 0
        rises: list[float] = []
        for _ in range(_MOST_STRIDES):
            here, width = last.links[0], stride / _STIFFNESS
            point = self._visit(last, target := here + side * stride, width)
            if np.isnan(point.drop):
                return np.nan
            if self._excess(point) >= 0:
                end = self._smooth_crossing(last, point, width)
                return self._crossing(last, point, target, width) if end is None else end
            moved, rise = side * (point.links[0] - here), abs(point.drop - last.drop)
            is_still = moved < min(_PRECISION * self.scale, stride / 2) and rise < _LEVEL
            still_strides = still_strides + 1 if is_still else 0
            if still_strides == _MOST_STILL_STRIDES:
                self.blocked = True
                return self._value_at(point)  # The data or the quantity allow no further value.
            if moved < stride / 2:
                # The quantity is near the end of its range, or the profile is steep. A shorter
                # stride has a narrower penalty, which pulls harder.
                last, stride = point, stride / _SHORTENING
                continue
            rises.append(rise if side * here > 0 or self.bounded else np.inf)
            if self._has_levelled_off(rises, point, stride):
                break
            is_level = rise < _LEVEL and side * here > 0
            level_strides = level_strides + 1 if is_level else 0
            if level_strides > (
                1 if self.bounded and abs(here) > _FAR_OUT else _MOST_LEVEL_STRIDES
            ):
                break
            if self.bounded and side * here > _END_OF_FLOATS + abs(self.start.links[0]):
                break
            stride *= 2 if self._excess(point) - self._excess(last) < _SLOW_RISE else 1
            last, stride = point, min(stride, _LONGEST_STRIDE if self.bounded else np.inf)
        self.open = True
        return limit

    def _has_levelled_off(self, rises: list[float], point: ProfilePoint, stride: float) -> bool:
        """Whether long strides have changed the profile by less and less, towards a limit inside.

        Farther out there is only rounding error, which can look like an end or a better optimum.
        """
        is_long = stride >= (_LONGEST_FIRST if self.bounded else abs(point.links[0]) / 4)
        if not (is_long and len(rises) > _FADING_STRIDES):
            return False
        recent, room = np.array(rises[-1 - _FADING_STRIDES :]), self.critical**2 / 2 - point.drop
        fades = np.all(recent[1:] < _FADING * recent[:-1]) and np.isfinite(recent).all()
        return bool(fades and recent[-1] < min(_FADED, room / _STIFFNESS))

    def _rate(self, point: ProfilePoint) -> float:
        """How far the log or logit moves for a unit of `_excess`; NaN if that is not known."""
        if point.slopes is None or not (point.drop > 0 and point.slopes[0]):
            return np.nan
        return np.sqrt(2 * point.drop) / point.slopes[0]

    def _smooth_crossing(
        self, inside: ProfilePoint, outside: ProfilePoint, width: float
    ) -> float | None:
        """`_crossing` between smooth maxima, in one refit or so; None if the profile is rough.

        The log or logit is interpolated as a cubic in `_excess`, from its values and slopes.
        """
        for _ in range(_MOST_AIMS):
            below, above = self._excess(inside), self._excess(outside)
            span, length = above - below, outside.links[0] - inside.links[0]
            if not (below < 0 and self._rate(inside) * length > 0 < self._rate(outside) * length):
                return None
            t = -below / span
            first, last = (self._rate(end) * span / length - 1 for end in (inside, outside))
            if not 0 < (share := t + t * (1 - t) * ((1 - t) * first - t * last)) < 1:
                return None
            # The penalty holds its entry short of the target, by the slope times its width squared.
            slope = self.critical / ((1 - t) * self._rate(inside) + t * self._rate(outside))
            target = inside.links[0] + share * length + slope * width * width
            point = self._visit(inside if t < 0.5 else outside, target, width)
            excess, rate = self._excess(point), self._rate(point)
            if abs(excess * rate) < _CLOSE_AIM * width and abs(excess) < _CLOSE_AIM / _STIFFNESS:
                end = point._replace(links=point.links - excess * rate, drop=self.critical**2 / 2)
                self.points[-1] = end
                return self._value_at(end)
            inside, outside = (point, outside) if excess < 0 else (inside, point)
        return None

    def _crossing(
        self, inside: ProfilePoint, outside: ProfilePoint, far: float, width: float
    ) -> float:
        """The value at which the profile is at the critical level. `far` was the outer target."""
        near, known = inside.links[0], {far: outside}

        def excess(target: float) -> float:
            if target not in known:
                known[target] = self._visit(inside, target, width)
            return self._excess(known[target])

        root = brentq(excess, near, far, xtol=_PRECISION * width) if excess(near) < 0 else near
        excess(root)
        return self._value_at(known[root])

    def curve(self) -> tuple[np.ndarray, np.ndarray]:
        """The values that were visited, in order, and the drop at each."""
        visited = unlink(np.array([point.links[0] for point in self.points]), *self.range)
        values, first = np.unique([self.value, *visited], return_index=True)
        return values, np.array([0.0, *(point.drop for point in self.points)])[first]

    def _own_drops(self, values: np.ndarray) -> np.ndarray:
        """The drop at exactly these values, which are reached in order from `start`."""
        if self.fixed:
            return np.where(values == self.value, 0.0, np.inf)
        origin, drops = self.start.links[0], np.full(len(values), self.start.drop)
        targets = link(values, *self.range)
        if self.bounded:
            far = min(origin, 0) - _END_OF_FLOATS, max(origin, 0) + _END_OF_FLOATS
            targets = np.where(np.isinf(targets), targets.clip(*far), targets)
        for side in (-1, 1):
            last = self._first(side)
            for k in np.argsort(side * targets):
                if side * (targets[k] - origin) > 0:
                    last, drops[k] = self._reach(last, targets[k])
        return drops

    def _reach(self, last: ProfilePoint, target: float) -> tuple[ProfilePoint, float]:
        """The point nearest to a target, and the drop at the target itself."""
        for _ in range(_MOST_STRIDES):
            here = last.links[0]
            stride = max(2 * self.scale, abs(here - self.start.links[0]))
            stride = min(stride, _LONGEST_STRIDE) if self.bounded else stride
            if abs(target - here) <= stride:
                break
            point = self._visit(last, here + np.sign(target - here) * stride, stride / _STIFFNESS)
            if not abs(point.links[0] - here) > stride / _SHORTENING or np.isnan(point.drop):
                break
            last = point
        width = self.scale * _CLOSE_AIM
        for _ in range(_MOST_AIMS):
            point = self._visit(last, target, width)
            if np.isnan(point.drop):
                return last, np.nan
            # The penalty's pull is the profile's slope, which carries it the rest of the way.
            shortfall = abs(target - point.links[0]) / width
            if shortfall < 1:
                return point, point.drop + shortfall**2
            last, width = point, width / shortfall / _STIFFNESS
        return last, np.inf

    @functools.cached_property
    def _from_rivals(self) -> list["Walk"]:
        """A walk from each of the fit's rival maxima. They add to this one's `points`."""
        walks = []
        for z in () if self.fixed or self.lacks_slope else self.profiler.estimation.verdict.rivals:
            walks.append(other := copy.copy(self))
            other.start = self.profiler.at(z, [self.entry])
            other.value, other.off_bounds = self._value_at(other.start), None
        return walks

    def _take_note(self, other: "Walk") -> None:
        self.open, self.trusted = self.open or other.open, self.trusted and other.trusted
        self.best = min(self.best, other.best)

    def end(self, side: int) -> float:
        """The interval's end on one side, -1 or 1, beyond any rival maximum that is inside it."""
        ends = [self._own_end(side)]
        for other in self._from_rivals:
            if self._excess(other.start) < 0:
                self.points.append(other.start)
                ends.append(other._own_end(side))
                self._take_note(other)
                self.spans_rival = True
        return float(side * np.max(side * np.array(ends)))

    def drops_at(self, values: np.ndarray) -> np.ndarray:
        """The drop at exactly these values: the least of those reached from each maximum."""
        return np.fmin.reduce([walk._own_drops(values) for walk in (self, *self._from_rivals)])
