"""Recognise a mixture by its interchangeable parameters, and make starts that draw them apart.

Where all components coincide, their parameters have equal values, gradients and curvatures. Such
coordinates are called *twins*. This finds a mixture even in a log-joint that was written by hand.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from pmle.fitting.evaluate.objective import ModelObjective
from pmle.fitting.search.scatter.draws import column_samples, from_entries, ordered_rows
from pmle.models.problem import Problem
from pmle.optimize.driver import Driver, Point
from pmle.optimize.objective import TINY
from pmle.params.transforms import link

_CLOSED_GAP = -60.0
"""The log of a gap between ordered entries that makes them equal to the last digit."""
_ALIKE = 1e-9
"""The relative difference within which twins have the same value, gradient and curvature."""
_ROUNDING = 1e-12
"""A gradient or curvature below this share of the largest counts as none."""
_CUT_POINT_GRADIENT = 1e-3
"""In nats. Closing a gap costs cut points about 1 for each factor e, and components nothing."""
_AT_MEAN = 0.1
"""In standard deviations. A tied coordinate this near to a column's mean is its location."""
_MOST_COLUMNS = 20
"""The most columns whose scales are tried for a finite start, each at the cost of a Hessian."""
_TIED_STEPS = 300
"""The budget of Newton steps for the fit with the components tied, which need only be rough."""
_CANDIDATES = 3
"""Greedy k-means++ draws this many rows for each centre, and keeps the one that covers best."""
_FAR_AWAY = 1e6
"""In squared standard deviations. Before there is a centre, every row is this far from one."""
_UNPLACED_NOISE = (0.5, 1.0)
"""In spreads. A start that ignores the rows has noise of one of these sizes."""
_PLACED_NOISE, _LOCATION_NOISE = 0.3, 0.03
"""In spreads. A start that is placed on rows has the first, but the second in its locations."""
_ROW_WEIGHT, _MEAN_WEIGHT = 0.9, 0.1
"""A location is this blend of its row and the column's mean, which keeps a count of 0 in range."""


class Components(NamedTuple):
    """A point where the components coincide, and the coordinates that would tell them apart."""

    origin: np.ndarray
    twins: list[np.ndarray]
    """Groups of coordinates that the objective treats alike there."""
    ordered: list[np.ndarray]
    """The coordinates of each ordered vector whose entries may coincide."""


def _twins(point: Point, among: np.ndarray) -> list[np.ndarray]:
    """Among the marked coordinates, the groups with equal values, gradients and curvatures."""
    keys = np.stack([point.z, point.grad, np.diagonal(point.hessian)], axis=1)
    slack = _ALIKE * np.abs(keys) + _ROUNDING * np.abs(keys[:, 2:])
    firsts = (np.abs(keys[:, None] - keys) <= slack).all(axis=-1).argmax(axis=0)
    active = among & (np.abs(keys[:, 1:]).max(axis=1) > 0)
    groups = (np.flatnonzero(active & (firsts == first)) for first in np.unique(firsts))
    return [group for group in groups if len(group) > 1]


def _symmetric_point(driver: Driver, problem: Problem, gaps: np.ndarray) -> Point:
    """A point where any components coincide, with the `gaps` of ordered vectors closed.

    It is the default start or, if the density underflows there, a start on some column's scale.
    """
    layout = driver.layout
    point = driver.evaluate(np.where(gaps, _CLOSED_GAP, 0.0))
    if point.value < np.inf:
        return point
    scales = (layout.low[layout.scalar_of] == 0) & np.isinf(layout.high[layout.scalar_of])
    for x in column_samples(problem)[:_MOST_COLUMNS]:
        z = np.where(layout.is_log_scale, scales * np.log(2 * np.nanstd(x) + TINY), np.nanmin(x))
        if (point := driver.evaluate(np.where(gaps, _CLOSED_GAP, z))).value < np.inf:
            break
    return point


def components(driver: Driver, problem: Problem) -> Components | None:
    """A mixture's interchangeable parts, or None if the model has none."""
    program, layout = problem.program, driver.layout
    if driver.size < 2 or not (program.mixes or program.may_mix):
        return None
    ordered, inside = ordered_rows(layout), np.zeros(driver.size, bool)
    for row in ordered:
        inside[row] = True
    point = _symmetric_point(driver, problem, inside & layout.is_log_scale)
    curvatures = np.linalg.eigvalsh(point.hessian)
    # Twins can be a coincidence of the data. Components that coincide are never a clear peak, and
    # unlike cut points they lose nothing by it.
    is_peak = curvatures[0] > _ROUNDING * curvatures[-1] and not program.mixes
    has_cut_points = np.any(np.abs(point.grad[inside & layout.is_log_scale]) > _CUT_POINT_GRADIENT)
    if point.value == np.inf or is_peak or has_cut_points:
        return None
    twins = _twins(point, ~inside)
    return Components(point.z, twins, ordered) if twins or ordered else None


def is_mixture(problem: Problem) -> bool:
    """Whether the model has finite latents or interchangeable components."""
    return problem.program.mixes or components(Driver(ModelObjective(problem)), problem) is not None


class MixtureStarts:
    """Starts for a mixture: fit it with its components tied, then draw them apart.

    The tied fit puts every parameter on the data's scale, whatever the units. A coordinate that
    ends at a column's mean is a location, and takes values from that column's rows. The others
    move by about their *spread*, the standard error that a single observation would leave.
    """

    def __init__(
        self, driver: Driver, problem: Problem, components: Components, rng: np.random.Generator
    ) -> None:
        self.layout, self.samples, self.rng = driver.layout, column_samples(problem), rng
        self.ordered = components.ordered
        tied = np.eye(driver.size)
        for group in components.twins:
            tied[:, group[0]] = tied[:, group].sum(axis=1)
            tied[:, group[1:]] = 0.0
        # Mixing weights do nothing while the components coincide, so they stay where they are.
        first = driver.evaluate(components.origin)
        weights = self.layout.is_log_scale & (
            np.abs(first.grad) < _ROUNDING * (1 + abs(first.value))
        )
        basis = tied[:, tied.any(axis=0) & ~weights]
        self.centre = driver.newton(components.origin, _TIED_STEPS, basis).z

        lengths = [(*column.values.shape, 1)[0] for column in problem.rows.columns()]
        rows = max(1, *lengths, np.nan_to_num(problem.n_obs) / driver.objective.unit)
        curvatures = np.abs(driver.evaluate(self.centre, tied).hessian.diagonal()) @ tied.T
        spread = np.sqrt(rows / np.where(curvatures > TINY, curvatures, rows))
        self.spread = np.where(self.layout.is_log_scale, np.minimum(spread, 1.0), spread)
        # From here on, an ordered vector's coordinates stand for its entries, in any order.
        for row in components.ordered:
            self.centre[row], self.spread[row] = self.centre[row[0]], self.spread[row[0]]
        values = self.layout.values(from_entries(self.centre, self.ordered))[self.layout.scalar_of]
        groups = (*components.twins, *components.ordered)
        columns = [self._column_located_by(group[0], values[group[0]]) for group in groups]
        found = [(group, x) for group, x in zip(groups, columns, strict=True) if x is not None]
        self.locations = [(group, x) for group, x in found if len(x) == len(found[0][1])]

    def _column_located_by(self, i: int, value: float) -> np.ndarray | None:
        """The column whose mean is this value of coordinate i, if that could be a location."""
        block = next(b for b, _, span in self.layout.parts() if span.start <= i < span.stop)
        columns, declaration = self.samples, block.declaration
        if declaration.kind not in ("interval", "ordered") or np.isfinite(declaration.high):
            return None
        gaps = [abs(value - np.nanmean(x)) / (np.nanstd(x) or np.nan) for x in columns]
        near = [k for k, gap in enumerate(gaps) if gap < _AT_MEAN]
        return columns[min(near, key=gaps.__getitem__)] if near else None

    def _spread_rows(self, count: int) -> np.ndarray:
        """Rows that lie far apart, as k-means++ picks them."""
        points = np.nan_to_num([(x - np.nanmean(x)) / np.nanstd(x) for _, x in self.locations]).T
        rows: list[int] = []
        distances = np.full(len(points), _FAR_AWAY)
        for _ in range(count):
            chances = (distances + _ROUNDING) / (distances + _ROUNDING).sum()
            options = self.rng.choice(len(points), _CANDIDATES, p=chances)
            after = np.minimum(distances, ((points - points[options, None]) ** 2).sum(axis=-1))
            best = after.sum(axis=1).argmin() if rows else 0
            rows.append(options[best])
            distances = after[best]
        return np.array(rows)

    def __iter__(self) -> Iterator[np.ndarray]:
        return map(self._draw, itertools.count())

    def _draw(self, attempt: int) -> np.ndarray:
        """A start. Two in three place the locations on rows, and the third is only noise."""
        layout, rng = self.layout, self.rng
        noise = self.spread * rng.standard_normal(len(self.centre))
        if not self.locations or attempt % 3 == 2:
            return from_entries(self.centre + noise * rng.choice(_UNPLACED_NOISE), self.ordered)
        z = self.centre + _PLACED_NOISE * noise
        rows = self._spread_rows(max(len(group) for group, _ in self.locations))
        for group, x in self.locations:
            owners = layout.scalar_of[group]
            values = _ROW_WEIGHT * x[rows[: len(group)]] + _MEAN_WEIGHT * np.nanmean(x)
            drawn = link(values, layout.low[owners], layout.high[owners])
            z[group] = np.where(
                np.isfinite(drawn), drawn + _LOCATION_NOISE * noise[group], z[group]
            )
        return from_entries(z, self.ordered)
