"""A model joined to data: all that fitting needs to know about either."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pmle.data.column import Column
from pmle.data.dataset import Dataset
from pmle.errors import ModelError
from pmle.models.checks import tracing
from pmle.models.hosts import Hosts
from pmle.numerics.compiling import jit
from pmle.params.layout import Layout


class Priors:
    """A model's parameters and their priors."""

    def __init__(self, layout: Layout, log_prior: Callable[[Any], Any] | None) -> None:
        self.layout, self._log_prior = layout, log_prior
        self.has_prior = log_prior is not None or any(
            block.declaration.prior is not None for block in layout.blocks.values()
        )
        if self.has_prior:
            with tracing("log_prior"):
                jax.eval_shape(self.log_prior, layout.tree(np.zeros(layout.count)))

    def log_prior(self, params: Any) -> jax.Array:
        """The declared priors plus the model's own `log_prior`."""
        total = self.layout.log_prior(params)
        if self._log_prior is None:
            return total
        joint = self._log_prior(params)
        if joint is None:
            raise ModelError("log_prior returned None: it must return a log-density")
        return total + jnp.sum(joint)


class Program(Priors, ABC):
    """The part of a bound model that does not depend on the data's values, and is compiled once."""

    mixes: bool = False
    """Whether it is known to have latents or mixtures, and so perhaps several optima."""
    may_mix: bool = False
    """Whether it adds up exponentials, as a mixture written by hand does."""
    effort: int = 1
    """About how many times a row is evaluated for one term. Above 1, it is slow to compile too."""
    wide: bool = False
    """Whether a derivative takes so much memory that they should be taken one at a time."""

    def __init__(self, layout: Layout, log_prior: Callable[[Any], Any] | None) -> None:
        super().__init__(layout, log_prior)
        self._compiled: dict[Any, Any] = {}

    @abstractmethod
    def terms(self, params: Any, arrays: Any) -> jax.Array:
        """The vector of log-likelihood terms."""

    def compiled(self, function: Callable[..., Any], *static: Any) -> Callable[..., Any]:
        """`function(program, *static, ...)` under jit, kept for as long as the model lives."""
        key = (function, *static)
        if (known := self._compiled.get(key)) is None:

            def run(*arguments: Any) -> Any:
                return function(self, *static, *arguments)

            run.__name__ = function.__name__
            known = jit(run)
            # A fresh optimiser is a fresh key, so old entries must go.
            self._compiled = dict(list(self._compiled.items())[-23:]) | {key: known}
        return known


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
    hosts: Hosts = field(default_factory=Hosts, kw_only=True)
    scattered: ClassVar[bool] = False
    """Whether the rows are in `blocks`, and `parts` is empty."""

    @property
    def layout(self) -> Layout:
        """The model's parameters."""
        return self.program.layout

    def blocks(self) -> Iterable["Bound"]:
        """This process's rows, in blocks that are each at hand."""
        return [self]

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
