"""A model joined to data: all that fitting needs to know about either."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np

from pmle.data.binding import Binding
from pmle.data.checksums import Checksums
from pmle.data.column import Column
from pmle.data.dataset import Dataset
from pmle.models.hosts import Hosts
from pmle.params.layout import Layout


class Part(NamedTuple):
    """Arrays for `Program.terms`, and a weight a term (None for all 1)."""

    arrays: Any
    weights: Any
    chunks: Any = None
    """If not None, the arrays stack chunks on a first axis, and this many of them are in use."""


@dataclass(frozen=True, eq=False)
class Units:
    """Parts with one term a unit, which units each holds (-1 is padding), and their weights."""

    pieces: list[tuple[Any, Part]]
    weights: np.ndarray
    labels: Callable[[Any, str], np.ndarray]
    """Given a column's name or an array, and what it is for: each unit's group, counted from 0."""

    def trimmed(self) -> "Units":
        """The same without padding in parts that are not chunked, for repeated work."""

        def trim(units: Any, part: Part) -> Part:
            padded = (
                part.chunks is None and part.weights is not None and len(part.weights) > len(units)
            )
            return jax.tree.map(lambda array: array[: len(units)], part) if padded else part

        return Units(
            [(units, trim(units, part)) for units, part in self.pieces], self.weights, self.labels
        )

    def reweighted(self, weights: np.ndarray) -> tuple[Part, ...]:
        """The parts under other weights, which may have leading axes."""
        parts = []
        for units, part in self.pieces:
            shape = (len(units),) if part.weights is None else part.weights.shape
            own = np.zeros((*weights.shape[:-1], math.prod(shape)))
            own[..., : len(units)] = weights[..., np.asarray(units)] * (np.asarray(units) >= 0)
            parts.append(part._replace(weights=own.reshape(weights.shape[:-1] + shape)))
        return tuple(parts)


class Review(NamedTuple):
    """What there is to say about how a log-likelihood was computed."""

    more_points: int = 0
    """If not 0, the points a dimension with which the fit should go on."""
    notes: tuple[str, ...] = ()
    doubts: tuple[str, ...] = ()
    parameters: tuple[str, ...] = ()
    """The declarations that the doubts bear on most."""


@dataclass(frozen=True, eq=False)
class Bound(ABC):
    """A model, with its levels resolved, and checked data for it."""

    model: Any
    program: Any
    data: Dataset
    parts: tuple[Part, ...]
    n_obs: float
    _: KW_ONLY
    binding: Binding
    doubtful_weights: bool
    """Whether weights that are not whole were read as frequencies by default."""
    hosts: Hosts = field(default_factory=Hosts)
    checksums: Checksums | None = None
    """Of the large arrays that it shares with the user."""
    scattered: ClassVar[bool] = False
    """Whether the rows are in `blocks`, and `parts` is empty."""

    @property
    def layout(self) -> Layout:
        """The model's parameters."""
        return self.program.layout

    def blocks(self) -> Iterable["Bound"]:
        """This process's rows, in blocks that are each at hand."""
        return [self]

    def at_hand(self) -> "Bound":
        """All the rows if they are in memory, and otherwise a few that all processes have."""
        return self

    def labels(self) -> dict[Any, tuple[Any, ...]]:
        """The levels of each column that is coded or that forms groups."""
        return dict(self.model.levels)

    def suggestion(self) -> dict[str, np.ndarray]:
        """Start values that the model reads off the data, with a first axis of length 1."""
        return {}

    def check_early(self, params: Any) -> None:
        """Raise for a fault that shows at these start values, before any long compile."""
        return None

    def require_at_hand(self) -> None:
        """Raise unless all the rows are in this process's memory."""
        return None

    def count_cells(self) -> int:
        """How many numbers one evaluation reads."""
        return sum(np.size(leaf) for leaf in jax.tree.leaves(self.parts))

    def count_rows(self) -> int:
        """How many rows the minibatches are drawn from."""
        raise NotImplementedError

    def minibatches(self, size: int, rng: np.random.Generator) -> Iterator[tuple[Part, float]]:
        """All units in random order, as parts with a minibatch a chunk, and the rows in a chunk."""
        raise NotImplementedError

    def subsample(self, count: int, rng: np.random.Generator) -> "Bound | None":
        """About `count` random units weighted up to the whole; None if that would save little."""
        return None

    def first_points(self, params: Any) -> int:
        """The points a dimension with which to begin integrating, from these start values."""
        return 1

    def with_points(self, points: int) -> "Bound":
        """The same, with this many points a dimension in any integral."""
        return self

    def effects(self, params: Any) -> Any:
        """The posterior of the shared latents, if there are any."""
        return None

    def is_rough(self, params: Any) -> bool:
        """Whether the log-likelihood here is too inexact to be worth a verdict."""
        return False

    def is_kinked(self, params: Any) -> bool:
        """Whether an integrand here has a kink, so that its integral cannot be trusted."""
        return False

    def review(self, params: Any) -> Review:
        """Check any approximation at the values where a fit ended."""
        return Review()

    def row_weights(self) -> np.ndarray:
        """The weight of each row of `columns`, or else of each term."""
        return self.units().weights

    @abstractmethod
    def units(self) -> Units:
        """The data unit by unit, for robust errors, resampling and folds."""

    @abstractmethod
    def outcomes(self) -> list[Column]:
        """The columns whose distribution the model gives, as far as that is known."""

    @abstractmethod
    def columns(self) -> list[Column]:
        """The columns that the model reads."""

    @abstractmethod
    def terms(self, params: Any) -> np.ndarray:
        """The unweighted log-likelihood terms, in the data's order."""

    @abstractmethod
    def explain(self, params: Any, *, edges_only: bool = False) -> None:
        """Raise an error that says why the objective is not finite here, if the cause is found.

        With `edges_only`, only for a value on an open end of a support.
        """
