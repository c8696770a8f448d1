"""The profile of two scalars on a grid, for contours.

Each refit gives the profile's slopes as well as its height. A coarse grid is enough if the spline
through its heights has those slopes. Otherwise the spacing is halved.
"""

import itertools

import numpy as np
from scipy.interpolate import RectBivariateSpline

from pmle.fitting.estimation import Estimation
from pmle.inference.profiles.continuation import FOR_PICTURES
from pmle.inference.profiles.penalised import ProfilePoint, Profiler
from pmle.inference.quantity import Quantity
from pmle.inference.requirements import require_not_integrated
from pmle.params.transforms import link, link_slope, unlink

_STEPS = np.linspace(-4.5, 4.5, 25)
"""In standard errors, the positions along each side of the finest grid."""
_COARSE_STRIDES = (4, 2)
"""The coarse grids that are tried first take every so many of those positions."""
_DRAWN_STEPS = np.linspace(_STEPS[0], _STEPS[-1], 97)
"""The positions at which a spline is read, close enough for straight lines to join them."""
_DEGREE = 5
"""The highest degree that SciPy's splines have. A smooth profile is close to a polynomial."""
_WIDTH = 0.01
"""The penalty's width, in standard errors of one scalar given the other."""
_TOLERANCE = 0.01
"""A spline may err by this share of 1 + the drop in nats. That moves a contour by under 0.02
standard errors, as do straight lines between the points of the finest grid."""


def surface(estimation: Estimation, entries: list[int]) -> tuple[np.ndarray, ...]:
    """The values of two scalars on a mesh, and how far the objective is below the fit's at each."""
    for entry in entries:
        require_not_integrated(Quantity(estimation, estimation.layout.names[entry]))
    grid = _Grid(estimation, entries)
    for stride in _COARSE_STRIDES:
        if (spline := grid.spline(stride)) is not None:
            places = np.stack(np.meshgrid(_DRAWN_STEPS, _DRAWN_STEPS, indexing="ij"), axis=-1)
            links, drops = grid.centre + places @ grid.axes, spline(_DRAWN_STEPS, _DRAWN_STEPS)
            break
    else:
        points, shape = grid.points(1), (len(_STEPS), len(_STEPS))
        links = np.reshape([point.links for point in points], (*shape, 2))
        drops = np.reshape([point.drop for point in points], shape)
    return *np.moveaxis(unlink(links, *grid.ends), -1, 0), drops


class _Grid:
    """Points of the profile, each found once, on the scalars' log or logit scales."""

    def __init__(self, estimation: Estimation, entries: list[int]) -> None:
        self.profiler, self.entries = Profiler(Quantity(estimation, None), FOR_PICTURES), entries
        self.ends = estimation.layout.low[entries], estimation.layout.high[entries]
        values = estimation.values[entries]
        self.centre = link(values, *self.ends)
        spread = estimation.spread[entries] * link_slope(values, *self.ends)[:, None]
        self.axes = np.linalg.qr(spread.T).R
        """The grid is sheared along the estimates' correlation, to resolve a narrow ridge."""
        self.width = _WIDTH * abs(np.linalg.det(self.axes)) / np.linalg.norm(spread, axis=1)[::-1]
        self.known: dict[tuple[float, float], ProfilePoint] = {}
        self.starts = {(0.0, 0.0): self.profiler.peak(entries)}
        """The fit and the smooth maxima. A refit begins at the nearest of these."""

    def points(self, stride: int) -> list[ProfilePoint]:
        """The points of the grid with this stride, row by row. They are found from the fit out."""
        places = list(itertools.product(_STEPS[::stride], _STEPS[::stride]))
        for place in sorted(places, key=lambda place: np.hypot(*place)):
            if place not in self.known:
                near = list(self.starts)
                start = self.starts[near[np.hypot(*(np.array(near) - place).T).argmin()]]
                target = self.centre + np.array(place) @ self.axes
                point = self.profiler.near(start, self.entries, target, self.width)
                self.known[place] = point
                if point.root is not None:
                    self.starts[place] = point
        return [self.known[place] for place in places]

    def spline(self, stride: int) -> RectBivariateSpline | None:
        """The spline through the drops on a coarse grid, if it has the slopes found there."""
        points, steps = self.points(stride), _STEPS[::stride]
        if not all(point.trusted for point in points):
            return None
        places = np.array(list(itertools.product(steps, steps)))
        shortfalls = self.centre + places @ self.axes - [point.links for point in points]
        slopes = shortfalls / self.width**2
        # A penalty leaves its entries a little short of their target, so each drop is moved there.
        drops = [point.drop for point in points] + np.vecdot(slopes, shortfalls)
        spline = RectBivariateSpline(
            steps, steps, drops.reshape(len(steps), -1), kx=_DEGREE, ky=_DEGREE
        )
        fitted = np.transpose([spline.ev(*places.T, dx=1), spline.ev(*places.T, dy=1)])
        # An error that is 0 at the nodes is about a sine wave, whose slope there gives its size.
        errors = np.abs(fitted - slopes @ self.axes.T).max(axis=1) * (steps[1] - steps[0]) / np.pi
        return spline if (errors < _TOLERANCE * (1 + drops)).all() else None
