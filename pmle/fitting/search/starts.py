"""Random starts on the scales of the data, and the search for one where the loss is finite.

Nothing is known of a parameter's role, so each draw guesses at one: a location, a scale, a rate or
an end of the support. The chances and sizes here are heuristics, and changing any changes the
starts that a seed gives.
"""

from collections.abc import Iterator

import numpy as np

from pmle.dist import Distribution, traits
from pmle.errors import ModelError
from pmle.fitting.evaluate.objective import ModelObjective
from pmle.models.problem import Problem
from pmle.optimize.objective import TINY
from pmle.params.layout import Layout
from pmle.params.transforms import Transform, link

_TRIES_WORK, _FEWEST_TRIES, _MOST_TRIES = 2e8, 20, 400
"""The search for a finite start may read this many numbers in all, within this range of tries."""
_NUDGE = 0.01
"""The standard deviation in z of the first try, which steps off a singular point such as 0."""
_EARLY_SHARE, _LATE_SHARE = 0.3, 0.8
"""The share of declarations that are redrawn. The first quarter of the tries stays nearer to z."""
_MOST_NAMES = 8
"""The most parameters that an error message lists."""

_SAMPLE_ROWS = 2000
"""This many rows of each column are enough to show its location and scale."""
_MOST_VARIABLES = 50
"""A row that is longer than this is taken as one sequence of like values."""
_LARGEST_LOG = 200.0
"""A log or logit beyond this is too near the limits of floating point to start from."""
_NOISE_SIZES = (0.1, 1.0, 3.0)
"""A draw that ignores the data has one of these standard deviations in z."""
_DATA_CHANCE, _WIDE_CHANCE = 0.75, 0.3
"""The chance that a draw uses the data, and the chance that any other draw is made much wider."""
_WIDE_LOG_FACTOR, _WIDE_DECADES = 5, 8
"""A wide draw multiplies a log by the first, and a value by up to this many powers of ten."""
_REDRAWS, _REDRAWN_SHARE = 20, 0.4
"""A promising start is the best of this many evaluations, each with this share drawn afresh."""


def column_samples(problem: Problem) -> list[np.ndarray]:
    """The same few rows of each numeric variable that the model reads, with NaN for gaps."""
    found = []
    for column in problem.rows.columns():
        if not (column.text or column.sparse) and column.values.size:
            values = np.atleast_1d(column.values)
            count = len(values)
            rows = np.random.default_rng(0).choice(count, min(count, _SAMPLE_ROWS), replace=False)
            table = values[rows].reshape(len(rows), -1).astype(float)
            table = np.where(np.isfinite(table), table, np.nan)
            narrow = table.shape[1] <= _MOST_VARIABLES
            variables = table.T if narrow else table.reshape(1, -1)[:, :_SAMPLE_ROWS]
            found += [x for x in variables if not np.isnan(x).all()]
    return found


def _coordinates(kind: str, transform: Transform, values: np.ndarray) -> np.ndarray:
    """Coordinates that put a declaration at about these values, or on their scale."""
    owners = transform.scalar_of
    if kind == "ordered":
        return np.where(
            transform.is_log_scale, np.log(np.ptp(values) / len(values) + TINY), values.min()
        )
    if kind == "covariance":
        return np.where(transform.low[owners] == 0, np.log(np.abs(values) + TINY), 0.0)
    return link(values, transform.low[owners], transform.high[owners])


class StartSampler:
    """A source of random parameter values on the scales of the data."""

    def __init__(self, objective: ModelObjective, rng: np.random.Generator) -> None:
        self.objective, self.layout, self.rng = objective, objective.layout, rng
        self.samples = column_samples(objective.problem)

    def guess(self, z: np.ndarray, share: float) -> np.ndarray:
        """A copy of z with about this share of the declarations drawn afresh."""
        rng, z = self.rng, z.copy()
        for block, transform, span in self.layout.parts():
            count, kind, curved = (
                span.stop - span.start,
                block.declaration.kind,
                transform.is_log_scale,
            )
            if not count or rng.random() > share:
                continue
            noise = rng.standard_normal(count) * rng.choice(_NOISE_SIZES)
            fresh = np.where(curved, z[span], 0.0) + noise
            uses_data = self.samples and rng.random() < _DATA_CHANCE
            values = self._values(count) if uses_data else None
            if values is not None and kind in ("interval", "ordered", "covariance"):
                drawn = _coordinates(kind, transform, values)
                usable = np.abs(drawn) < np.where(curved, _LARGEST_LOG, np.inf)
                fresh = np.where(usable, drawn, fresh)
            elif rng.random() < _WIDE_CHANCE:
                factor = 10.0 ** rng.integers(-_WIDE_DECADES, _WIDE_DECADES)
                fresh = fresh * np.where(curved, _WIDE_LOG_FACTOR, factor)
            z[span] = fresh
        return z

    def _values(self, count: int) -> np.ndarray:
        """What a location, a scale, a rate or an end of the support might be, for some column."""
        rng = self.rng
        x = self.samples[rng.integers(len(self.samples))]
        x = x[~np.isnan(x)]
        scale = (x.std() or np.abs(x).max() or 1.0) * np.exp(rng.standard_normal(count))
        # Each kind of value stands next to its chance.
        options, chances = zip(
            (rng.choice(x, count), 0.35),
            (scale, 0.3),
            (1 / scale, 0.05),
            (x.min() - scale, 0.1),
            (x.max() + scale, 0.1),
            (x.min() * rng.random(count), 0.1),
            strict=True,
        )
        return options[rng.choice(len(options), p=chances)]

    def promising(self, z: np.ndarray) -> np.ndarray:
        """A fresh guess, improved by redrawing a few declarations at a time."""
        best = self.guess(z, 1.0)
        lowest = self.objective.value(best)
        for _ in range(_REDRAWS):
            trial = self.guess(best if lowest < np.inf else z, _REDRAWN_SHARE)
            if (loss := self.objective.value(trial)) < lowest:
                best, lowest = trial, loss
        return best


def _at_prior_means(layout: Layout, z: np.ndarray) -> np.ndarray:
    """A copy of z with each parameter that has a prior moved to that prior's mean."""
    z = z.copy()
    for block, transform, span in layout.parts():
        prior = block.declaration.prior
        if isinstance(prior, Distribution) and not traits.event_ndim(prior):
            with np.errstate(all="ignore"):
                moved = transform.unconstrain(np.broadcast_to(prior.mean(), block.shape).ravel())
            z[span] = np.where(np.isfinite(moved), moved, z[span])
    return z


def finite_starts(
    objective: ModelObjective, z: np.ndarray, rng: np.random.Generator
) -> Iterator[np.ndarray]:
    """Points where the loss and its gradient are finite, with those near z first.

    When the tries run out, it raises an error that says why the loss is not finite.
    """
    sampler, layout, problem = StartSampler(objective, rng), objective.layout, objective.problem
    nearby = z + _NUDGE * rng.standard_normal(len(z))
    yield from filter(objective.is_finite, (nearby, _at_prior_means(layout, nearby)))
    tries = int(np.clip(_TRIES_WORK // (objective.cost + len(z) + 1), _FEWEST_TRIES, _MOST_TRIES))
    for attempt in range(tries if len(z) else 0):
        share = _EARLY_SHARE if attempt < tries / 4 else _LATE_SHARE
        if objective.is_finite(trial := sampler.guess(z, share)):
            yield trial
    problem.rows.explain(problem.params(nearby))
    if not np.isfinite(objective.log_prior(nearby)):
        raise ModelError("the prior is not finite at any start tried: give an init where it is")
    broken = ~np.isfinite(objective.value_and_grad(nearby)[1])
    names = ", ".join(layout.names[i] for i in layout.scalar_of[broken][:_MOST_NAMES])
    raise ModelError(
        f"the objective's derivatives{f' in {names}' if names else ''} are not finite at any start "
        "tried. The usual cause is a jnp.where whose unused branch is NaN or infinite, such as "
        "log(0): make that branch's input harmless first, or use pmle.dist."
    )
