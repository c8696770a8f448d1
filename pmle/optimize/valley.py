"""Follow a narrow, curved valley in long strides, where Newton's method would only creep.

One coordinate *leads*. Each stride moves it, predicts the others by extrapolation, and corrects
them with the leader held. Position along the valley is measured on a log scale, so a valley that
runs to infinity takes a stride for each factor e.
"""

from typing import NamedTuple

import numpy as np

from pmle.optimize.driver import Driver, Point
from pmle.optimize.objective import LOSS_ROUNDING, TINY
from pmle.optimize.steps import Newton

LEVEL = 1e-3
"""In nats for each factor e. A valley that falls less steeply than this may be levelling off."""
_LEAST_FALL = 1e-7
"""In nats for each factor e. A valley that falls by less has nothing left to give."""
_FIRST_STRIDE, _SHORTEST_STRIDE, _LONGEST_STRIDE = 0.1, 2e-3, 1.0
_MOST_STRIDES = 40
_SETTLING_STEPS, _CORRECTING_STEPS, _QUICK_STEPS = 60, 20, 10
"""The budgets of the first correction and of later ones. After a quick one, strides grow."""
_CORRECTOR = Newton(least_gain=1e-11)
_LEADING_SHARE = 0.3
"""The leader must change, in relative terms, by at least this share of what any coordinate does."""
_MOST_BEND = 2.0
"""For each factor e, the log of a coordinate's speed is taken to change by no more than this."""


class Station(NamedTuple):
    """A point on the floor of a valley, at a position in factors of e from the first one."""

    position: float
    z: np.ndarray
    value: float
    velocity: np.ndarray
    """The derivative of z in the position."""


class Valley:
    """The valley through a point, which runs along the weakest axis of its Hessian."""

    def __init__(self, driver: Driver, point: Point) -> None:
        self._driver, self._origin, curved = driver, point.z, driver.layout.is_log_scale
        diagonal = np.abs(point.hessian.diagonal())
        scale = np.where(diagonal > TINY, 1 / np.sqrt(diagonal + TINY), 0.0)
        scaled = scale[:, None] * point.hessian * scale + np.diag(scale == 0)
        curvatures, axes = np.linalg.eigh(np.nan_to_num(scaled))
        weakest = np.abs(curvatures).argmin()
        self.narrowness = abs(curvatures[weakest])
        """The curvature along the valley, as a share of that across it."""
        sizes = np.where(curved, 1.0, np.abs(point.z) + scale + TINY)
        relative = np.abs(axes[:, weakest]) * scale / sizes
        may_lead = relative >= _LEADING_SHARE * relative.max()
        self.leader = int(np.argmax(may_lead * np.abs(axes[:, weakest])))
        self._size, self._curved = sizes[self.leader], curved[self.leader]
        self.followers = np.delete(np.eye(driver.size), self.leader, axis=1)
        """As columns, the axes of the other coordinates."""
        self._sign = np.sign(point.z[self.leader]) or 1.0
        self.start, self._slope = self._station(0.0, point.z, _SETTLING_STEPS)[:2]

    def _lead(self, position: float) -> tuple[float, float]:
        """The leader and its speed at a position, which increases away from 0."""
        origin, size = self._origin[self.leader], self._sign * self._size
        if self._curved:
            return origin + size * position, size
        return origin + size * np.expm1(position), size * np.exp(position)

    def _station(
        self, position: float, guess: np.ndarray, steps: int
    ) -> tuple[Station | None, float, int]:
        """The floor near a guess if it is found, the slope there, and the steps that it took."""
        z = guess.copy()
        z[self.leader], speed = self._lead(position)
        end = self._driver.newton(z, steps, self.followers, stepper=_CORRECTOR)
        if not (end.stopped and end.value < np.inf):
            return None, np.nan, steps
        point = self._driver.evaluate(end.z)
        scale = 1 / np.sqrt(np.abs(end.hessian.diagonal()) + TINY)
        pull = scale * (point.hessian[self.leader] @ self.followers)
        response = scale * np.linalg.lstsq(scale[:, None] * end.hessian * scale, pull, 1e-15)[0]
        velocity = speed * (np.eye(len(z))[self.leader] - self.followers @ response)
        station = Station(position, end.z, end.value, velocity)
        return station, point.grad @ velocity, len(end.trace)

    def _stride(self, path: list[Station], stride: float) -> tuple[Station | None, float, int]:
        """The next station. Each speed is taken to go on changing by a constant factor."""
        last, bend = path[-1], np.zeros(len(path[-1].z))
        if len(path) > 1:
            growth = np.log(last.velocity / path[-2].velocity) / (last.position - path[-2].position)
            bend = np.nan_to_num(growth).clip(-_MOST_BEND, _MOST_BEND)
        distance = np.where(bend == 0, stride, np.expm1(bend * stride) / bend)
        guess = last.z + distance * last.velocity
        return self._station(last.position + stride, guess, _CORRECTING_STEPS)

    def downhill(self) -> list[Station]:
        """The stations from the start, for as long as the valley falls by more than rounding."""
        if self.start is None:
            return []
        path, stride, falls = [self.start], -np.sign(self._slope) * _FIRST_STRIDE, [np.inf]
        for _ in range(_MOST_STRIDES):
            if not abs(stride) >= _SHORTEST_STRIDE:
                break
            station, slope, steps = self._stride(path, stride)
            if station is None or station.value >= path[-1].value:
                stride /= 4
                continue
            falls.append((path[-1].value - station.value) / abs(stride))
            # Far out, a fall that steepens again is rounding error.
            if falls[-2] < min(falls[-1], LEVEL) and abs(station.position) > 2 * _LONGEST_STRIDE:
                break
            path.append(station)
            if falls[-1] < _LEAST_FALL + LOSS_ROUNDING * abs(station.value):
                break
            if slope * stride > 0 and falls[-1] > LEVEL:
                break  # It has passed the lowest point, which Newton's method can now find.
            if steps <= _QUICK_STEPS:
                stride = np.clip(2 * stride, -_LONGEST_STRIDE, _LONGEST_STRIDE)
        return path

    def along(self, path: list[Station], side: float, length: float) -> list[Station]:
        """The path, continued towards this side until it is this long, or as far as it can be."""
        path, stride = path.copy(), side * _FIRST_STRIDE
        for _ in range(_MOST_STRIDES):
            if (
                abs(path[-1].position - path[0].position) >= length
                or abs(stride) < _SHORTEST_STRIDE
            ):
                break
            station, _, steps = self._stride(path, stride)
            if station is None:
                stride /= 4
                continue
            path.append(station)
            if steps <= _QUICK_STEPS:
                stride = np.clip(2 * stride, -_LONGEST_STRIDE, _LONGEST_STRIDE)
        return path
