"""Make the data sets of a bootstrap, and fit them a block at a time."""

from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

import numpy as np

from pmle.errors import DataError, ModelError
from pmle.fitting.estimation import Estimation
from pmle.fitting.evaluate.objective import ModelObjective
from pmle.fitting.many import batch, together
from pmle.fitting.reml import refit_in_stages
from pmle.fitting.sandwich import refuse_clusters_if_extended
from pmle.fitting.search.options import NEWTON_STEPS
from pmle.fitting.solve import ObjectiveOf
from pmle.models.hosts import Hosts
from pmle.models.problem import Parts, Problem, RowSource
from pmle.models.story.bound.sources import StoryRows
from pmle.numerics.arrays import Params
from pmle.numerics.settings import in_threads

_MOST_PARTS = 4
"""Data in more parts than this take too long to compile as a block."""
_MOST_WAITING = 1024
"""About how many replicates are drawn before the irregular ones are searched and let go."""


class Drawn(NamedTuple):
    """A block of replicates."""

    rows: Callable[[int], RowSource]
    """The rows of the replicate with this number."""
    stacked: Parts | None
    """All their parts on a leading axis; None if they differ in shape."""


class Scheme(Protocol):
    """A way to make replicates."""

    terms: int
    """About how many terms a replicate has."""
    weights_only: bool
    """Whether the replicates differ in nothing but their weights."""

    def draw(self, rng: np.random.Generator, count: int) -> Drawn:
        """So many new data sets."""


class Resampling:
    """Draws units or whole clusters with replacement, which gives each unit a new weight.

    In an extended likelihood the number of draws is Poisson, and so is each row's share of them.
    """

    weights_only = True

    def __init__(self, problem: Problem, cluster: object) -> None:
        self._rows, self._units = problem.rows, problem.rows.units().trimmed()
        if cluster is None and not isinstance(problem.rows, StoryRows):
            raise ModelError(
                "a log_joint's terms need not be independent, so resampling needs cluster=: the "
                "group of each term, such as np.arange(n) if each stands alone"
            )
        self._units.require_independent("resampling")
        weights, self._clusters = self._units.weights, None
        self._is_extended = problem.program.is_extended
        if cluster is not None:
            refuse_clusters_if_extended(problem)
            labels = self._units.labels(cluster, "cluster")
            self._clusters = np.unique(labels, return_inverse=True)[1]
        elif problem.binding.sampling:  # Each unit is drawn whole, with its weight.
            self._clusters = np.cumsum(weights != 0).clip(1) - 1
        if self._is_extended and not len(weights):
            raise DataError("there are no rows to resample: use parametric=True")
        self.independent = weights.sum() if self._clusters is None else self._clusters.max() + 1
        """How many units or clusters there are to draw from."""
        if self.independent < 2 and not self._is_extended:
            raise DataError("resampling needs at least two independent units or clusters")
        self.terms = len(weights if self._units.of_terms is None else self._units.of_terms)

    def _weights(self, rng: np.random.Generator, count: int) -> np.ndarray:
        weights, clusters = self._units.weights, self._clusters
        if self._is_extended:
            means, factors = (weights, 1.0) if clusters is None else (1.0, weights)
            return factors * rng.poisson(means, (count, len(weights)))
        if clusters is None and (weights != 1).any():
            total = round(weights.sum())
            return rng.multinomial(total, weights / weights.sum(), count) * (weights.sum() / total)
        size = len(weights) if clusters is None else clusters.max() + 1
        picks = rng.integers(0, size, (count, size)) + size * np.arange(count)[:, None]
        times = np.bincount(picks.ravel(), minlength=count * size).reshape(count, size)
        return weights * (times if clusters is None else times[:, clusters])

    def draw(self, rng: np.random.Generator, count: int) -> Drawn:
        weights = self._weights(rng, count)

        def rows(k: int) -> RowSource:
            return self._rows.with_parts(self._units.reweighted(weights[k]), weights[k])

        return Drawn(rows, self._units.reweighted(weights))


class Simulation:
    """Draws new outcomes from the fitted story."""

    weights_only = False

    def __init__(self, rows: StoryRows, params: Params, n_obs: float) -> None:
        self._simulate, self.terms = rows.simulator(params), max(round(n_obs), 1)

    def draw(self, rng: np.random.Generator, count: int) -> Drawn:
        members = self._simulate(rng.integers(2**62, size=count))
        parts = [rows.parts for rows in members]
        alike = len(set(map(batch.shape_of, parts))) == 1
        return Drawn(members.__getitem__, batch.stack(parts, count) if alike else None)


def _block(scheme: Scheme, n: int, seed: int, number: int) -> Drawn:
    """One of the blocks into which n replicates are cut."""
    return scheme.draw(np.random.default_rng([seed, number]), batch.block_size(scheme.terms, 2, n))


def replicate_rows(scheme: Scheme, n: int, seed: int) -> Iterator[RowSource]:
    """The rows of each replicate that `fit_replicates` fits, drawn again."""
    count = batch.block_size(scheme.terms, 2, n)
    for first in range(0, n, count):
        yield from map(_block(scheme, n, seed, first // count).rows, range(min(count, n - first)))


def fit_replicates(
    estimation: Estimation, scheme: Scheme, n: int, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """The flat scalars and the status of each of n replicates, which start at the fit."""
    problem, start = estimation.problem().replace(hosts=Hosts()), estimation.inner_point
    root = estimation.root() if estimation.verdict.status == "regular" else None
    count, batched = batch.block_size(scheme.terms, 2, n), len(start) and not problem.is_restricted
    batched = batched and problem.program.has_hessian

    z, status = np.repeat([start], n, axis=0), np.full(n, "regular", "U16")
    latent, waiting = problem.layout.latent, dict[int, Problem]()
    modes = np.zeros((n, np.count_nonzero(latent)))

    def search(number: int, objective_of: ObjectiveOf) -> None:
        try:
            begin = start if root is None else z[number].copy()
            verdict = refit_in_stages(replicate := waiting.pop(number), begin, objective_of)
            if latent.any():
                modes[number] = ModelObjective(replicate).values(verdict.z)[latent]
            z[number], status[number] = verdict.z, verdict.status
        except (DataError, ModelError):
            status[number] = "failed"

    def fit_block(block_number: int) -> None:
        drawn = _block(scheme, n, seed, block_number)
        numbers, regular = range(n)[block_number * count :][:count], np.zeros(count, bool)
        if batched and drawn.stacked is not None and len(drawn.stacked) <= _MOST_PARTS:
            block = batch.Block(problem.program, drawn.stacked, count, shared=scheme.weights_only)
            solved = block.solve(start, NEWTON_STEPS, root)
            z[numbers], regular = solved.z[: len(numbers)], solved.regular
        unchecked = problem.rows.integral is not None
        for k in np.flatnonzero((~regular | unchecked)[: len(numbers)]).tolist():
            number, replicate = numbers[k], problem.replace(rows=drawn.rows(k))
            if not regular[k] or replicate.is_rough(z[number]):
                waiting[number] = replicate
                if not together.suits(replicate):
                    search(number, ModelObjective)

    fit_block(0)  # The first compiles.
    blocks, at_once = range(1, -(-n // count)), -(-_MOST_WAITING // count)
    for first in range(0, max(len(blocks), 1), at_once):
        in_threads(fit_block, blocks[first : first + at_once])
        together.run(dict(sorted(waiting.items())), search)
    values = problem.layout.values(z)
    values[:, latent] = modes
    return np.where((status == "failed")[:, None], np.nan, values), status
