"""Recognise a curved ridge on which the likelihood rises for ever, but towards a finite limit.

Its mark is a gain that fades by a steady factor as the ridge is followed outwards, as when a family
approaches another in a limit, or two terms merge.
"""

import numpy as np
from numpy.typing import ArrayLike

from pmle.optimize.driver import Driver, Point
from pmle.optimize.valley import LEVEL, Station, Valley
from pmle.verdict.findings import Cause, Verdict, findings_from
from pmle.verdict.regular import is_quadratic_maximum, regular_verdict, whiten

_NARROW = 1e-5
"""A scaled curvature below this makes a valley too narrow for the other checks to follow."""
_POLISHING_STEPS = 30
_MANY = 50
"""With more coordinates the strides are costly, and are taken only if the climb did not stop."""
_EVIDENCE, _FARTHEST_BACK = 3.0, 15.0
"""In factors of e. The gains are compared over the first, and sought back as far as the second."""
_MEASURABLE = 1e-5
"""In nats. A gain above this is not rounding error."""
_ABRUPT, _FADED = 2e-3, 0.6
"""The gain over the outer half of the evidence is between these shares of that over the inner. With
less, the ridge may be flat and have come to an end."""
_NEAREST_GAIN = 3 * LEVEL
"""In nats. The last factor e before the end gains less than this."""
_UNSHRUNK = 0.6
"""A scalar has no limit if it moves at least this share as far over the outer half as the inner."""
_LEAST_MOVE = 1e-2
"""In standard errors. A smaller move is no move."""


def follow(driver: Driver, point: Point) -> Verdict | np.ndarray | None:
    """The verdict at the end of the point's valley, or else the best point along it."""
    if driver.size < 2 or (point.stopped and driver.size > _MANY):
        return None
    if (valley := Valley(driver, point)).narrowness > _NARROW:
        return None
    if not (path := valley.downhill()):
        return None
    # The gains fade just as much on the way to a maximum that is far out, but finite.
    finite = regular_verdict(driver, driver.newton(path[-1].z, _POLISHING_STEPS))
    return finite or _verdict(driver, valley, path) or path[-1].z


def _at(path: list[Station], numbers: ArrayLike, distances: np.ndarray) -> np.ndarray:
    """Numbers that belong to the stations, interpolated at these distances from the first."""
    known = np.abs([station.position - path[0].position for station in path])
    return np.transpose([np.interp(distances, known, column) for column in np.transpose(numbers)])


def _verdict(driver: Driver, valley: Valley, path: list[Station]) -> Verdict | None:
    """The verdict, if the path has ended because its gains have faded."""
    layout, end = driver.layout, path[-1]
    if len(path) > 1 and path[-2].value - end.value > LEVEL * abs(end.position - path[-2].position):
        return None
    # A valley that is already level at the start is taken to lead outwards.
    outwards = np.sign(end.position) if abs(end.position) > 1 else 1.0
    back, length = path[::-1] if end.position * outwards > 0 else [end], _EVIDENCE
    back = valley.along(back, -outwards, length)
    while back[-1].value < end.value + _MEASURABLE and length < _FARTHEST_BACK:
        back = valley.along(back, -outwards, length := length + _EVIDENCE)
    if (length := abs(back[-1].position - end.position)) < _EVIDENCE:
        return None
    # The gains are read over the innermost stretch, where they stand clear of rounding error.
    distances = length - np.array([1.0, 0.5, 0.0]) * _EVIDENCE
    outer, inner = np.diff(_at(back, [[each.value] for each in back], distances)[:, 0])
    nearest = _at(back, [[each.value - end.value] for each in back], np.ones(1)).item()
    fades = inner > _MEASURABLE / 2 and _ABRUPT * inner < outer < _FADED * inner
    if not (fades and abs(nearest) < _NEAREST_GAIN):
        return None
    # The rest must be regular, or there is more to say. That too is tested clear of rounding error.
    inmost, last_point = (driver.evaluate(each.z, valley.followers) for each in (back[-1], end))
    there, local = (whiten(driver, each, valley.followers)[1] for each in (inmost, last_point))
    if local is None or there is None or not is_quadratic_maximum(driver.objective, inmost, there):
        return None
    links = layout.links(np.array([each.z for each in back]))
    last, first = -np.diff(_at(back, links, np.array([0.0, 0.5, 1.0]) * length), axis=0)
    errors = np.abs(layout.links(end.z + _LEAST_MOVE * local.root.T) - links[0]).max(axis=0)
    runs = (
        layout.free
        & (last * first > 0)
        & (np.abs(last) > np.maximum(_UNSHRUNK * np.abs(first), errors))
    )
    bounded = np.isfinite(np.where(last > 0, layout.high, layout.low))
    masks = {Cause.AT_BOUND: runs & bounded, Cause.DIVERGENCE: runs & ~bounded}
    findings = findings_from(layout, masks)
    return Verdict(end.z, end.value, findings, local.root) if findings else None
