"""Recognise a curved ridge on which the likelihood rises for ever, but towards a finite limit.

Its mark is a gain that fades by a steady factor as the ridge is followed outwards, as when a family
approaches another in a limit, or two terms merge.
"""

import numpy as np

from pmle.optimize.driver import Driver, Point
from pmle.optimize.valley import LEVEL, Station, Valley
from pmle.verdict.findings import Cause, Verdict, findings_from
from pmle.verdict.regular import whiten

_NARROW = 1e-5
"""A scaled curvature below this makes a valley too narrow for the other checks to follow."""
_EVIDENCE, _FARTHEST_BACK = 3.0, 15.0
"""In factors of e. The gains are compared over the first, and sought back as far as the second."""
_MEASURABLE = 1e-5
"""In nats. A gain above this is not rounding error."""
_FADED = 0.6
"""The gain over the outer half of the evidence is at most this share of that over the inner."""
_UNSHRUNK = 0.6
"""A scalar has no limit if it moves at least this share as far over the outer half as the inner."""
_LEAST_MOVE = 1e-2
"""In standard errors. A smaller move is no move."""


def follow(driver: Driver, point: Point) -> Verdict | np.ndarray | None:
    """The verdict if the point is on such a ridge, or else the best point along its valley."""
    if driver.size < 2 or (valley := Valley(driver, point)).narrowness > _NARROW:
        return None
    if not (path := valley.downhill()):
        return None
    return _verdict(driver, valley, path) or path[-1].z


def _at(path: list[Station], numbers: np.ndarray, distances: np.ndarray) -> np.ndarray:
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
    distances = np.array([0.0, 0.5, 1.0]) * length
    outer, inner = np.diff(_at(back, np.array([[each.value] for each in back]), distances)[:, 0])
    if not (inner > _MEASURABLE / 2 and -_MEASURABLE < outer < _FADED * inner):
        return None
    _, local = whiten(driver, driver.evaluate(end.z, valley.followers), valley.followers)
    if local is None:
        return None
    links = layout.links(np.array([each.z for each in back]))
    last, first = -np.diff(_at(back, links, distances), axis=0)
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
