"""A model joined to data: all that fitting needs to know about either.

Every refit, be it of a group, a bootstrap replicate, a fold or a point on a profile, is another
`Problem`.
"""

import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol, Self

import jax
import numpy as np

from pmle.data.binding import Binding
from pmle.data.checksums import Checksums
from pmle.data.column import Column
from pmle.data.dataset import Dataset
from pmle.errors import DataError
from pmle.models.hosts import Hosts
from pmle.models.program import Program
from pmle.models.tracing.traced import trace
from pmle.numerics.arrays import EitherArray, Params, PyTree
from pmle.params.layout import Layout

if TYPE_CHECKING:
    from pmle.models.definition import Definition, Labels
    from pmle.models.story.integral.effects import Effects

LEAST_SAVING = 4
"""A subsample is worth a stage of the fit only if the data have this many times as many rows."""


class Part(NamedTuple):
    """Arrays for `Program.terms`, and a weight for each term (None if all are 1)."""

    arrays: PyTree
    weights: Any
    chunks: Any = None
    """If not None, the arrays stack chunks on a first axis, and this many of them are in use."""


Parts = tuple[Part, ...]
Piece = tuple[range | np.ndarray, Part]
"""A part, after the rows or units that its terms belong to. An entry of -1 is padding."""


@dataclass(frozen=True, eq=False)
class Units:
    """The data by independent units: rows, sequences, or rows that share latents."""

    pieces: list[Piece]
    weights: np.ndarray
    labels: Callable[[object, str], np.ndarray]
    """Given a column's name or an array, and what it is for: each unit's group, counted from 0."""
    of_terms: np.ndarray | None = None
    """The unit of each term in `pieces`, if a unit has several, as a sequence does."""
    in_order: bool = False
    """Whether they are the steps of one sequence, whose terms are only uncorrelated."""

    def require_independent(self, what: str) -> None:
        """Raise if the units cannot be drawn or left out one by one."""
        if self.in_order:
            raise DataError(
                f"{what} takes whole sequences, and these data are only one. For errors, use "
                "robust=True or a bootstrap with parametric=True; for scores, fit the early rows "
                "and take log_prob of them all."
            )

    def trimmed(self) -> "Units":
        """The same without padding in parts that are not chunked, for repeated work."""

        def trim(part: Part, count: int) -> Part:
            padded = part.chunks is None and part.weights is not None and len(part.weights) > count
            return jax.tree.map(lambda array: array[:count], part) if padded else part

        pieces = [(units, trim(part, len(units))) for units, part in self.pieces]
        return dataclasses.replace(self, pieces=pieces)

    def reweighted(self, weights: np.ndarray) -> Parts:
        """The parts under other weights, which may have leading axes."""
        parts, weights = [], weights if self.of_terms is None else weights[..., self.of_terms]
        for units, part in self.pieces:
            shape = (len(units),) if part.weights is None else part.weights.shape
            flat = np.zeros((*weights.shape[:-1], math.prod(shape)))
            flat[..., : len(units)] = weights[..., np.asarray(units)] * (np.asarray(units) >= 0)
            parts.append(part._replace(weights=flat.reshape(weights.shape[:-1] + shape)))
        return tuple(parts)


def by_unit(values: np.ndarray, of_terms: np.ndarray | None) -> np.ndarray:
    """Values for the terms on axis 0, summed within the units that `Units.of_terms` gives."""
    if of_terms is None:
        return values
    sums = np.zeros((of_terms.max() + 1, *values.shape[1:]))
    np.add.at(sums, of_terms, values)
    return sums


class Review(NamedTuple):
    """What there is to say about how latents were integrated out."""

    points: int = 1
    """The points a dimension that the integrals need. If it is more than they had, refit."""
    notes: tuple[str, ...] = ()
    doubts: tuple[str, ...] = ()
    parameters: tuple[str, ...] = ()
    """The declarations that the doubts bear on most."""


class Integral(Protocol):
    """The continuous or shared latents of some rows, and the checks on integrating them out."""

    @property
    def has_effects(self) -> bool:
        """Whether any latent is shared by a group of rows."""

    def program(self, points: int) -> Program:
        """The program that integrates with this many points a dimension."""

    def first_points(self, params: Params) -> int:
        """The points with which to begin a fit from these start values."""

    def is_rough(self, params: Params, points: int) -> bool:
        """Whether the log-likelihood here is too inexact to be worth a verdict."""

    def has_constant_outcomes(self) -> bool:
        """Whether rows share latents, and all that do also share their discrete outcomes."""

    def is_kinked(self, params: Params) -> bool:
        """Whether an integrand here has a kink, so that its integral cannot be trusted."""

    def review(self, params: Params, points: int, spread: np.ndarray | None = None) -> Review:
        """Check the approximation where a fit ended. `spread` is a root of its covariance."""

    def effects(self, params: Params, *, slopes: bool = False) -> "Effects":
        """The posterior of the shared latents, with its `slopes` in the parameters if asked."""


@dataclass(frozen=True, eq=False, kw_only=True)
class RowSource(ABC):
    """Checked rows, and the ways in which fitting and inference read them."""

    data: Dataset
    """The rows that count, under the names that the model reads."""
    given: Dataset
    """The data as the user gave them, where a column of clusters is looked up."""
    parts: Parts
    """The arrays that the objective reads. They may be a shorter equivalent of the rows."""
    integral: Integral | None = None
    streamed: ClassVar[bool] = False
    """Whether the rows come in `blocks`, from disk or from several processes, with no `parts`."""

    def blocks(self, problem: "Problem") -> Iterable["Problem"]:
        """This process's share of a problem on these rows, as problems that are each in memory."""
        return [problem]

    def in_memory(self, problem: "Problem") -> "Problem":
        """The problem itself if it is in memory, and otherwise one on a few of its rows."""
        return problem

    def require_in_memory(self) -> None:
        """Raise unless all the rows are in this process's memory."""
        return None

    def with_parts(self, parts: Parts, weights: np.ndarray) -> Self:
        """A replicate or a fold: the parts of `units`, with other values or these other weights."""
        return dataclasses.replace(self, parts=parts)

    def subsample(self, count: int, rng: np.random.Generator) -> Self | None:
        """About `count` random units weighted up to the whole; None if that would save little."""
        return None

    def sketch(self, problem: "Problem", count: int, seed: int, at: Params | None) -> "Problem":
        """A cheap likeness of a problem on these rows, of about `count` rows if it has far more.

        It serves only to find starts, so continuous latents are held: at their priors' centres, or
        at the groups' modes under the parameters `at`.
        """
        return problem.replace(rows=self.subsample(count, np.random.default_rng(seed)) or self)

    def minibatches(self, size: int, rng: np.random.Generator) -> Iterator[tuple[Part, float]]:
        """All units in random order, as parts with a minibatch a chunk, and the rows in a chunk."""
        raise NotImplementedError

    def count_rows(self) -> int:
        """How many rows the minibatches are drawn from."""
        raise NotImplementedError

    def count_cells(self) -> int:
        """How many numbers one evaluation reads."""
        return sum(np.size(leaf) for leaf in jax.tree.leaves(self.parts))

    def groupings(self) -> dict[str, "Labels"]:
        """The labels of each column whose groups share a latent."""
        return {}

    def group_counts(self) -> dict[str, int]:
        """How many of each such column's groups have rows."""
        return {per: len(labels) for per, labels in self.groupings().items()}

    def start_values(self) -> dict[str, np.ndarray]:
        """Start values that the model reads off the data, with a first axis of length 1."""
        return {}

    def check_early(self, params: Params) -> None:
        """Raise for a fault that shows at these start values, before any long compile."""
        return None

    def row_weights(self) -> np.ndarray:
        """The weight of each row of `columns`, or else of each term."""
        return self.units().weights

    def outcomes(self) -> list[Column]:
        """The columns whose distribution the model gives, as far as that is known."""
        return []

    def censoring(self) -> list[Column]:
        """The columns that say which outcomes are censored, and where."""
        return []

    @abstractmethod
    def columns(self) -> list[Column]:
        """The columns that the model reads."""

    @abstractmethod
    def units(self) -> Units:
        """The data unit by unit, for robust errors, resampling and folds."""

    @abstractmethod
    def terms(self, params: Params, points: int) -> np.ndarray:
        """The unweighted terms in the data's order, with at least this many quadrature points."""

    @abstractmethod
    def explain(self, params: Params, *, edges_only: bool = False) -> None:
        """Raise an error that says why the objective is not finite here, if the cause is found.

        With `edges_only`, only for a value on an open end of a support.
        """


class Penalty(Protocol):
    """A term that inference adds to the loss. It is evaluated apart from the model."""

    def added_to(
        self, packed: np.ndarray, z: np.ndarray, columns: EitherArray | None
    ) -> np.ndarray:
        """Add the term to a loss, its gradient and its Hessian times any columns, end to end."""


@dataclass(frozen=True, eq=False)
class Problem:
    """A model with its levels resolved, its compiled form, and checked rows for it."""

    model: "Definition"
    program: Program
    rows: RowSource
    n_obs: float
    binding: Binding
    doubtful_weights: bool
    """Whether weights that are not whole were read as frequencies by default."""
    hosts: Hosts = field(default_factory=Hosts)
    checksums: Checksums | None = None
    """Of the large arrays that it shares with the user."""
    penalty: Penalty | None = None
    holds_curves: bool = False
    """Whether the curves of any smooths stay as its layout has them, and are not integrated out."""

    @property
    def is_smoothed(self) -> bool:
        """Whether its loss integrates out the curves of smooths."""
        return bool(self.model.smooths) and not self.holds_curves

    @property
    def is_restricted(self) -> bool:
        """Whether its loss integrates out what all the rows share, and so is no sum of terms."""
        return bool(self.binding.reml) or self.is_smoothed

    @property
    def layout(self) -> Layout:
        """The model's parameters."""
        return self.program.layout

    def params(self, z: np.ndarray) -> Params:
        """The named parameters at the free coordinates z."""
        return self.layout.tree(self.layout.values(z))

    def terms(self, params: Params) -> np.ndarray:
        """The unweighted log-likelihood terms, in the data's order."""
        return self.rows.terms(params, self.program.points)

    def blocks(self) -> Iterable["Problem"]:
        """This process's rows, as problems that are each in memory."""
        blocks, (constrain, prior, *_) = self.rows.blocks(self), self.program.graphs
        if not (self.rows.streamed and self.model.smooths):
            return blocks
        return (
            b.replace(program=b.program.laid_out(self.layout, constrain, prior)) for b in blocks
        )

    def with_modes(self, modes: np.ndarray) -> "Problem":
        """The same, for the model that holds its `Latent` declarations at these values."""
        layout = (model := self.model.replace(modes=modes)).layout()
        constrain = trace(layout.constrain, np.zeros(layout.size))
        program = self.program.laid_out(layout, constrain, self.program.graphs.log_prior)
        return self.replace(model=model, program=program)

    def replace(self, **changes: Any) -> "Problem":
        """A copy with some fields changed."""
        return dataclasses.replace(self, **changes)

    def with_points(self, points: int) -> "Problem":
        """The same, with this many points a dimension in any integral."""
        if self.rows.integral is None or not self.program.traceable:
            return self
        program = self.rows.integral.program(points)
        return self.replace(model=self.model.replace(points=points), program=program)

    def is_rough(self, z: np.ndarray) -> bool:
        """Whether an integral at z is too inexact for the point to be worth a verdict."""
        integral = self.rows.integral
        return integral is not None and integral.is_rough(self.params(z), self.program.points)
