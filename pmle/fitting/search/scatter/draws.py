"""Random parameter values on the scales of the data.

Nothing is known of a parameter's meaning, so each draw guesses at one: a location, a width, a rate,
a frequency, an end of the support or a pure number. Each such guess, about one column, is a *kind*.
The chances here are heuristics, and changing any changes the starts that a seed gives.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from pmle.fitting.search.scatter.spectrum import strong_frequencies
from pmle.models.problem import Problem
from pmle.models.tracing import graph
from pmle.optimize.objective import TINY
from pmle.params.layout import Layout
from pmle.params.transforms import link

_SAMPLE_ROWS = 2000
"""This many rows of each column are enough to show its location and scale."""
_SPECTRUM_ROWS = 200_000
"""A periodogram reads this many, since a weak cycle may need them all."""
_MOST_VARIABLES = 50
"""A row that is longer than this is taken as one sequence of like values."""
_FEWEST_TIMES = 12
"""A variable with no more values than this has no periodogram."""
_MOST_PAIRED = 6
"""The ratios of scales are tried among this many variables at most."""
_LARGEST_LOG = 200.0
"""A log or logit beyond this is too near the limits of floating point to start from."""
_UNIT_DECADES = 2.5
"""A constant of the model that is this many powers of ten from 1 may be a unit of measurement."""
_UNIT_CHANCE, _LOG_CHANCE = 0.4, 0.1
"""The chances that a value is given such a unit, and that a real parameter stands for a log."""
_ALIKE_CHANCES = (0.4, 0.3, 0.3)
"""The chances that kinds are drawn for each coordinate, for each declaration, or just twice: once
for all the real coordinates, and once for all the bounded ones."""
_OUTCOME_SHARE = 0.2
"""The weight of an outcome's kinds beside a covariate's. It mostly sets amplitudes, which are
solved for and need no good guess."""

Sampler = Callable[[np.random.Generator, int], np.ndarray]
"""A function that draws this many values."""


class Kind(NamedTuple):
    """A kind of guess, with its weights for a real parameter and for a bounded one."""

    if_real: float
    if_bounded: float
    draw: Sampler

    def times(self, share: float) -> "Kind":
        """The same kind, with this share of its weights."""
        return Kind(share * self.if_real, share * self.if_bounded, self.draw)


def column_samples(problem: Problem, most: int = _SAMPLE_ROWS) -> list[np.ndarray]:
    """The same few rows of each numeric variable that the model reads, with NaN for gaps."""
    found = []
    for column in problem.rows.columns():
        if not (column.text or column.sparse) and column.values.size:
            values = np.atleast_1d(column.values)
            count = len(values)
            rows = np.random.default_rng(0).choice(count, min(count, most), replace=False)
            table = values[rows].reshape(len(rows), -1).astype(float)
            table = np.where(np.isfinite(table), table, np.nan)
            narrow = table.shape[1] <= _MOST_VARIABLES
            variables = table.T if narrow else table.reshape(1, -1)[:, :_SAMPLE_ROWS]
            found += [x for x in variables if not np.isnan(x).all()]
    return found


def _magnitude(low: float, high: float, rng: np.random.Generator, count: int) -> np.ndarray:
    """Sizes that are evenly spread on a log scale, of which most are positive."""
    sizes = np.exp(rng.uniform(np.log(low), np.log(high), count))
    return sizes * rng.choice([1, 1, -1], count)


def _between(low: float, high: float) -> Sampler:
    return functools.partial(_magnitude, low, high)


def _near(values: np.ndarray, width: float, chances: np.ndarray | None = None) -> Sampler:
    """One of these values, moved by about this width."""
    return lambda rng, n: rng.choice(values, n, p=chances) + width * rng.standard_normal(n)


def _kinds_of(x: np.ndarray, *, periodic: bool) -> Iterator[Kind]:
    """The guesses that one variable suggests."""
    levels = np.unique(x)
    size = np.abs(levels).max() or 1.0
    span = np.ptp(levels) or size
    gap = np.median(np.diff(levels)) if len(levels) > 1 else span
    finest = max(min(gap, span / 20, np.diff(levels[:2]).min(initial=span)), span / 1e4)
    margin = _between(span / 1000, 3 * span)
    yield Kind(4.0, 2.0, _near(x, gap / 2))  # a location
    yield Kind(2.0, 4.0, _between(np.clip(gap / 2, span / 500, span / 20), span))  # a width
    yield Kind(2.0, 3.0, _between(0.3 / span, 3 / finest))  # a rate
    yield Kind(0.4, 0.5, _between(size / 1000, 10 * size))
    yield Kind(0.4, 0.5, _between(0.1 / size, 30 / size))
    yield Kind(0.2, 0.3, _between(span**2 / 3000, span**2))  # a variance
    yield Kind(0.2, 0.3, _between(1 / span**2, 3000 / span**2))
    yield Kind(0.4, 0.3, lambda rng, n: levels[0] - np.abs(margin(rng, n)))  # an end of the support
    yield Kind(0.4, 0.3, lambda rng, n: levels[-1] + np.abs(margin(rng, n)))
    if periodic:
        # The peaks of a periodogram are evenly spaced in frequency, up to Nyquist's limit.
        highest = np.pi / max(gap, span / len(levels) / 2)

        def frequency(rng: np.random.Generator, count: int) -> np.ndarray:
            return 1 / span + highest * rng.random(count) ** rng.choice([1, 2], count)

        yield Kind(6.0, 8.0, frequency)
        yield Kind(3.0, 4.0, lambda rng, n: frequency(rng, n) / (2 * np.pi))
        yield Kind(3.0, 4.0, lambda rng, n: 2 * np.pi / frequency(rng, n))


def _kinds_of_pair(x: np.ndarray, y: np.ndarray) -> Iterator[Kind]:
    """The guesses for a slope of y on x, an area under y, and the x at which y is extreme."""
    seen = ~np.isnan(x + y)
    if seen.any() and (x_span := np.ptp(x[seen])) and (y_span := np.ptp(y[seen])):
        x, y = x[seen], y[seen]
        yield Kind(0.4, 0.4, _between(y_span / x_span / 30, 30 * y_span / x_span))
        yield Kind(0.1, 0.2, _between(y_span * x_span / 300, 3 * y_span * x_span))
        extremes = ((y - np.median(y)) / y_span) ** 2
        yield Kind(2.0, 1.0, _near(x, x_span / len(x) / 2, extremes / extremes.sum()))


def _kinds_of_cycle(x: np.ndarray, y: np.ndarray) -> Iterator[Kind]:
    """The guesses from the peaks of y's periodogram: as radians or cycles a unit, or as periods."""
    seen = ~np.isnan(x + y)
    if len(np.unique(x[seen])) > _FEWEST_TIMES and np.ptp(y[seen]):
        found, weights = strong_frequencies(x[seen], y[seen])
        # A squared sine has twice the frequency of its argument.
        angular, chances = np.append(found, found / 2), np.append(0.8 * weights, 0.2 * weights)
        for values in (angular, angular / (2 * np.pi), 2 * np.pi / angular) if found.size else ():
            yield Kind(4.0, 6.0, _near(values, 0.0, chances))


def _kinds(problem: Problem) -> list[Kind]:
    """Every kind of guess for a problem."""
    samples, periodic = column_samples(problem), is_periodic(problem)
    outcomes = [column.values for column in problem.rows.outcomes() if not column.sparse]
    is_outcome = [any(np.isin(x[:3], values).all() for values in outcomes) for x in samples]
    shares = np.where(is_outcome, _OUTCOME_SHARE, 1.0)
    kinds = [
        Kind(3.0, 3.0, _between(0.1, 10)),
        Kind(0.6, 0.6, _between(1e-4, 1e4)),
        # A phase of many turns would lose its digits.
        Kind(0.3, 0.3, _between(1e-12, 1e4 if periodic else 1e12)),
    ]
    for k, (x, share) in enumerate(zip(samples, shares / (shares.sum() or 1), strict=True)):
        own = _kinds_of(x[~np.isnan(x)], periodic=periodic and not is_outcome[k])
        kinds += [kind.times(share) for kind in own]
        others = [y for y in samples[:_MOST_PAIRED] if y is not x and len(y) == len(x)]
        kinds += [kind.times(share / len(others)) for y in others for kind in _kinds_of_pair(x, y)]
    long = column_samples(problem, _SPECTRUM_ROWS)[:_MOST_PAIRED] if periodic else []
    for (k, x), (j, y) in itertools.permutations(enumerate(long), 2):
        if len(x) == len(y) and (not any(is_outcome) or (is_outcome[j] and not is_outcome[k])):
            kinds += [kind.times(shares[k] / shares.sum()) for kind in _kinds_of_cycle(x, y)]
    return kinds


def is_periodic(problem: Problem) -> bool:
    """Whether the model takes a sine, a cosine or a remainder, and so may have very many maxima."""
    equations = graph.equations(problem.program.graphs.function.structure.jaxpr)
    return any(equation.primitive.name in ("sin", "cos", "tan", "rem") for equation in equations)


def _units(problem: Problem) -> np.ndarray:
    """The constants of the model that are far from 1, and their inverses."""
    constants = problem.program.graphs.function.constants
    sizes = np.abs(
        [float(c) for c in constants if c.size == 1 and c.ndim == 0 and c.dtype == float]
    )
    sizes = np.unique(sizes[(sizes > 1e-100) & (sizes < 1e100)])
    sizes = sizes[np.abs(np.log10(sizes)) > _UNIT_DECADES]
    return np.concatenate([sizes, 1 / sizes])


def ordered_rows(layout: Layout) -> list[np.ndarray]:
    """The coordinates of each ordered vector that has no fixed entry."""
    return [
        row
        for block, _, span in layout.parts()
        if block.declaration.kind == "ordered" and layout.free[block.scalars].all()
        for row in np.arange(span.start, span.stop).reshape(-1, block.shape[-1])
    ]


def from_entries(z: np.ndarray, ordered: list[np.ndarray]) -> np.ndarray:
    """The true coordinates for a z that holds each ordered vector's entries, in any order."""
    z = z.copy()
    for row in ordered:
        values = np.sort(z[..., row])
        z[..., row] = np.concatenate([values[..., :1], np.log(np.diff(values) + TINY)], axis=-1)
    return z


class Draws:
    """A source of random points, which learns what kind of value suits each coordinate."""

    def __init__(self, problem: Problem, rng: np.random.Generator) -> None:
        self.layout, self.rng = problem.layout, rng
        self._kinds = _kinds(problem)
        weights = np.array([kind[:2] for kind in self._kinds]).T[
            self.layout.is_log_scale.astype(int)
        ]
        self._prior = weights / weights.sum(axis=1, keepdims=True)
        self._chances = self._prior.copy()
        self._units = _units(problem)

    def __call__(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Points as rows, and the kind of each of their coordinates."""
        rng, kinds = self.rng, self._choose_kinds(count)
        values = np.empty(kinds.shape)
        with np.errstate(all="ignore"):
            for number in np.unique(kinds):
                chosen = kinds == number
                values[chosen] = self._kinds[number].draw(rng, int(chosen.sum()))
            if self._units.size:
                scaled = values * rng.choice(self._units, kinds.shape)
                values = np.where(rng.random(kinds.shape) < _UNIT_CHANCE, scaled, values)
            return self._coordinates(values), kinds

    def _choose_kinds(self, count: int) -> np.ndarray:
        rng = self.rng
        kinds = np.stack([rng.choice(len(p), count, p=p) for p in self._chances], axis=1)
        manner, every = rng.choice(3, count, p=_ALIKE_CHANCES), np.arange(self.layout.size)
        declarations = [every[span] for span in self.layout.spans]
        ranges = [every[self.layout.is_log_scale], every[~self.layout.is_log_scale]]
        for number, groups in ((1, declarations), (2, ranges)):
            rows = np.flatnonzero(manner == number)[:, None]
            for group in filter(len, groups):
                kinds[rows, group] = kinds[rows, rng.choice(group, rows.shape)]
        return kinds

    def _coordinates(self, values: np.ndarray) -> np.ndarray:
        """Coordinates at about these values, or at any values that are in range."""
        layout, rng = self.layout, self.rng
        low, high = layout.low[layout.scalar_of], layout.high[layout.scalar_of]
        z = link(values, low, high)
        # A value that is out of range is taken as a distance from a bound.
        distance = np.where(np.isfinite(low), low + np.abs(values), high - np.abs(values))
        z = np.where(np.isfinite(z), z, link(distance, low, high))
        stands_for_log = ~layout.is_log_scale & (rng.random(z.shape) < _LOG_CHANCE)
        z = np.where(stands_for_log, np.log(np.abs(values)), z)
        anywhere = rng.logistic(size=z.shape)
        has_units = layout.of_kind("interval") | (layout.of_kind("covariance") & (low == 0))
        # Whoever gives two bounds usually means that any value between them is plausible.
        has_units = has_units & ~(np.isfinite(high - low) & (rng.random(z.shape) < 0.5))
        usable = has_units & (np.abs(z) < np.where(layout.is_log_scale, _LARGEST_LOG, np.inf))
        z = np.where(usable, z, anywhere)
        for row in (ordered := ordered_rows(layout)):
            z[:, row] = values[:, row]
        return from_entries(z, ordered)

    def learn(self, kinds: np.ndarray, among: np.ndarray) -> None:
        """Favour the kinds that the marked coordinates have in these successful points."""
        shares = (kinds[..., None] == np.arange(len(self._kinds))).mean(axis=0)
        for i in np.flatnonzero(among):
            alike = among & (self.layout.is_log_scale == self.layout.is_log_scale[i])
            self._chances[i] = (shares[i] + shares[alike].mean(axis=0) + self._prior[i]) / 3
