"""The elements of a latent that lies `along` a column, and the terms of their prior.

Each *series* has its own vector, and a *node* is one element of it. There is a node for each time
that a row or a fit has, for each whole time between those in a walk of order 2, and for each level
of a field.

A node's value is its process's scale times a standardised coordinate, which still holds at a scale
of 0. A walk adds a level, and at order 2 a line between its two ends. Those have the flat prior,
and the standardised walk is pinned to 0 where they are anchored.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import sparse

from pmle.errors import DataError, ModelError
from pmle.latents.groups import firsts
from pmle.latents.joint import local_of
from pmle.latents.sparse.terms import TermSet, pattern_of
from pmle.models.story.integral.effects import Effects
from pmle.models.story.variables import Variable
from pmle.numerics.special import LOG_SQRT_2PI

IMPROPER = 1e-9
"""A prior's precision is singular if a pivot is a smaller share of its diagonal entry."""
_MOST_NODES = 20_000_000
"""More nodes than this come from a slip, such as times in seconds for a walk of order 2."""


class Steps(NamedTuple):
    """The terms of a prior. Each reads the standardised coordinates of a few nodes."""

    nodes: np.ndarray
    numbers: dict[str, np.ndarray]
    """What `log_prior` needs of each term."""


class Series:
    """The nodes of one latent, sorted by series and then by time.

    Args:
        variable: the latent.
        of_rows: each row's series.
        times: each row's time, or its level's position.
        known: a fit's posterior.
        fitted: each series' position among those of `known`, or -1.
    """

    def __init__(
        self,
        variable: Variable,
        of_rows: np.ndarray,
        times: np.ndarray,
        known: Effects | None,
        fitted: np.ndarray,
    ) -> None:
        assert variable.process is not None
        self.variable, self.process, count = variable, variable.process, len(fitted)
        stored = np.zeros((0, 2)) if known is None else known.nodes.get(variable.name)
        stored = np.zeros((0, 2)) if stored is None else stored
        starts, ends = (np.searchsorted(stored[:, 0], fitted, side) for side in ("left", "right"))
        old_series, old = _ranges(starts, ends)
        series, at = np.append(of_rows, old_series), np.append(times, stored[old, 1])
        between = self._between(series, at, count)
        series, at = np.append(series, between[0]), np.append(at, between[1])

        order = np.lexsort((at, series))
        is_new = np.append(True, (np.diff(series[order]) != 0) | (np.diff(at[order]) != 0))
        node = np.empty(len(order), int)
        node[order] = np.cumsum(is_new) - 1
        self.series, self.times = series[order][is_new], at[order][is_new]
        self.of_rows = node[: len(of_rows)]
        """Each row's node."""
        self._first = firsts(self.series)
        last = np.append(self._first[1:], len(self.series)) - 1
        anchors = np.stack([self.times[self._first], self.times[last]], axis=1)
        seen = ends > starts
        anchors[seen] = stored[np.stack([starts, ends - 1], axis=1)[seen], 1]

        nodes, flat = len(self.series), self.process.order
        self.size = nodes + count * flat
        """How many coordinates the latent has in all."""
        self.places = np.column_stack(
            [np.arange(nodes), nodes + flat * self.series[:, None] + np.arange(flat)]
        )
        """Where each node's coordinates are among those."""
        self.loadings = self._loadings(anchors[self.series])
        """What each of a node's coordinates is multiplied by, before its row sees them."""
        self.known_places = np.full(self.size, -1)
        if known is not None and len(old):
            old_nodes = node[len(of_rows) : len(of_rows) + len(old)]
            self.known_places[self.places[old_nodes]] = known.places[variable.name][old]

    def _between(
        self, series: np.ndarray, times: np.ndarray, count: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """The series and times of the nodes that the prior needs, whether or not a row does."""
        low, high = np.zeros(count), np.full(count, -1.0)
        if self.process.matrices:
            high += self.process.matrices[0].shape[0]
        elif self.process.order == 2:
            low[:], high[:] = np.inf, -np.inf
            np.minimum.at(low, series, times)
            np.maximum.at(high, series, times)
        if (total := (high - low + 1).sum()) > _MOST_NODES:
            raise DataError(
                f"{self.variable.name!r} would have {total:,.0f} elements along "
                f"{self.variable.along!r}, and the limit is {_MOST_NODES:,}: use coarser units"
            )
        return _ranges(low.astype(int), high.astype(int) + 1)

    def _loadings(self, anchors: np.ndarray) -> np.ndarray:
        order, (start, end) = self.process.order, anchors.T
        is_free = (self.times[:, None] != anchors[:, :order]).all(axis=1)
        if order < 2:
            return np.column_stack([is_free, np.ones((len(is_free), order))]).astype(float)
        if (start == end).any():
            raise DataError(
                f"{self.variable.name!r} is a walk of order 2, so each of its series needs at "
                f"least two values of {self.variable.along!r}"
            )
        share = (self.times - start) / (end - start)
        return np.column_stack([is_free, 1 - share, share])

    def steps(self) -> Steps:
        """The terms of its prior."""
        if self.process.matrices:
            return self._field_steps()
        own = np.arange(len(self.series))
        position = own - self._first[self.series]
        gaps = np.where(position > 0, np.diff(self.times, prepend=0.0), 1.0)
        if not (order := self.process.order):
            is_whole = (gaps % 1 == 0).all() and gaps.max() < 2**31
            numbers = {"gap": gaps.astype(int if is_whole else float), "follows": position > 0}
            return Steps(np.stack([own - (position > 0), own], axis=1), numbers)
        nodes = np.maximum(own[:, None] + np.arange(-order, 1), self._first[self.series, None])
        differences = np.array([-1.0, 1.0] if order == 1 else [1.0, -2.0, 1.0])
        weights = differences * self.loadings[nodes, 0] / np.sqrt(gaps)[:, None]
        # The first nodes of a series end no step. Their terms go to the pinned coordinates, which
        # nothing else reads, and which are standard normal so that they integrate to 1.
        spare = position < order
        nodes[spare] = np.flatnonzero(self.loadings[:, 0] == 0)[:, None]
        weights[spare], gaps[spare] = np.eye(order + 1)[0], 1.0
        return Steps(nodes, {"weights": weights, "log_gap": np.log(gaps)})

    def _field_steps(self) -> Steps:
        matrices = self.process.matrices
        links = sparse.tril(sum(map(abs, matrices), sparse.eye_array(matrices[0].shape[0])))
        entries = np.stack([matrix[links.row, links.col] for matrix in matrices], axis=1)
        entries *= np.where(links.row == links.col, 1.0, 2.0)[:, None]
        nodes = self._first[:, None, None] + np.stack([links.row, links.col], axis=1)
        return Steps(nodes.reshape(-1, 2), {"entries": np.tile(entries, (len(self._first), 1))})

    def sample(self, dependence: np.ndarray, streams: Sequence[np.random.Generator]) -> np.ndarray:
        """A column of standardised nodes for each stream, given each series' `dependence`."""
        (nodes, numbers), size = self.steps(), len(self.series)
        bends = _bends(numbers, dependence[self.series[nodes[:, 0]]], np.zeros(nodes.shape))
        blocks = np.zeros(size, int)
        pattern = pattern_of([TermSet(nodes, blocks[nodes[:, 0]], len(nodes))], blocks)
        try:
            factor = pattern.factor(np.ravel(bends), pattern.free)
        except np.linalg.LinAlgError:
            factor = None
        if factor is None or (self.process.matrices and factor.shares.min() < IMPROPER):
            raise ModelError(
                f"{self.variable.name!r} cannot be drawn: the arguments of its "
                f"{self.process.kind} give no positive definite covariance"
            )
        noise = np.transpose([stream.standard_normal(size) for stream in streams])
        return factor.correlate(noise) * self.loadings[:, :1]


@jax.jit
def _bends(numbers: dict[str, Array], dependence: Array, point: Array) -> Array:
    return local_of(lambda point: log_prior(numbers, dependence, point), point).bend


def log_prior(numbers: dict[str, Array], dependence: Array, point: Array) -> Array:
    """Each term of some `Steps`. A field's lack the constant that makes their integral 1."""
    if "entries" in numbers:
        return -(numbers["entries"] * dependence).sum(axis=1) * point[:, 0] * point[:, 1] / 2
    if "weights" in numbers:
        step = (numbers["weights"] * point).sum(axis=1)
        return -(step**2 + numbers["log_gap"]) / 2 - LOG_SQRT_2PI
    correlation = jnp.where(numbers["follows"], dependence[:, 0] ** numbers["gap"], 0.0)
    variance, step = (1 - correlation) * (1 + correlation), point[:, 1] - correlation * point[:, 0]
    return -(step**2 / variance + jnp.log(variance)) / 2 - LOG_SQRT_2PI


def _ranges(starts: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Some ranges of whole numbers end to end: the range that each is in, and the numbers."""
    lengths = ends - starts
    owner = np.repeat(np.arange(len(starts)), lengths)
    return owner, np.arange(len(owner)) + (ends - np.cumsum(lengths))[owner]
