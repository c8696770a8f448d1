"""A story's rows in memory, as the `RowSource` through which fitting and inference read them."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Self

import jax
import numpy as np

from pmle.data.column import Column
from pmle.data.dataset import Dataset
from pmle.errors import DataError
from pmle.latents.design import joined
from pmle.latents.groups import firsts, strays
from pmle.models import explain
from pmle.models.definition import Labels
from pmle.models.pieces import bucket
from pmle.models.problem import LEAST_SAVING, Part, Parts, Piece, Problem, RowSource, Units, by_unit
from pmle.models.program import Program
from pmle.models.row_count import require_positive
from pmle.models.story.bound import faults, simulating
from pmle.models.story.integral.units import PackedUnits
from pmle.models.story.packed import chunking
from pmle.models.story.packed.inputs import RowInputs, row_count
from pmle.models.story.packed.packing import PackedRows
from pmle.models.story.sequence import lanes
from pmle.models.story.trace import StoryTrace
from pmle.models.story.variables import RowArray
from pmle.numerics.arrays import Params

_SHUFFLED_ROWS = 2**16
"""About this many rows are copied into minibatches at a time, which bounds the extra memory."""

_FEWEST_SEQUENCES = 30
"""A subsample of fewer sequences than this says too little about the others."""

Packer = Callable[[dict[str, RowArray], np.ndarray | None], "StoryRows"]


def stacked(part: Part) -> Part:
    """The part with an axis for its chunks, even if it has only one."""
    if part.chunks is not None:
        return part
    return jax.tree.map(lambda array: array[None], part)._replace(chunks=np.int64(1))


def units_of_terms(
    rows: PackedRows, units: PackedUnits | None = None, *, is_block: bool = False
) -> np.ndarray | None:
    """The `Units.of_terms` of some rows, whose terms are those of `units` if they have latents.

    The only sequence of a table keeps its terms apart, unless the table is a block of a larger one.
    """
    if not rows.trace.sequencing or (rows.inputs.sequences.count == 1 and not is_block):
        return None
    if units is None:
        return rows.inputs.sequences.codes
    return joined([rows.inputs.sequences.codes, units.groups[units.design.unit]])[units.first_rows]


@dataclass(frozen=True, eq=False, kw_only=True)
class StoryRows(RowSource):
    """The rows of a story that needs no integral, so that a unit is a row or a sequence."""

    trace: StoryTrace
    weights: np.ndarray | None
    given_rows: int
    """How many rows there were before any was left out."""
    packed_rows: PackedRows
    """The rows that `parts` were made from, in which equal ones may be folded into one."""
    is_copy: bool = False
    """Whether `parts` hold a replicate, a fold or a subsample, and no longer match `data`."""
    simulated: Callable[[], Dataset] | None = None
    """For a simulated replicate, what makes a table of its rows."""
    is_block: bool = False
    """Whether they are one of several blocks of streamed rows."""

    @functools.cached_property
    def rows(self) -> PackedRows:
        """The rows as they are in `data`, with none folded."""
        if self.packed_rows.inputs.data is self.data:
            return self.packed_rows
        inputs = RowInputs(self.trace, self.data, row_count(self.data, self.trace.present))
        return PackedRows(inputs, self.weights)

    def with_parts(self, parts: Parts, weights: np.ndarray) -> Self:
        return dataclasses.replace(self, parts=parts, is_copy=True)

    def _with_arrays(
        self, arrays: dict[str, RowArray], weights: np.ndarray | None, count: int
    ) -> Self:
        """A copy that holds these cells, for the same program."""
        return self._with_pieces(self.rows.pack(arrays, weights, count))

    def _with_pieces(self, pieces: list[Piece]) -> Self:
        return dataclasses.replace(self, parts=tuple(part for _, part in pieces), is_copy=True)

    def subsample(self, count: int, rng: np.random.Generator) -> Self | None:
        packed = sum(part.weights.size for part in self.parts)
        if self.is_copy or packed < LEAST_SAVING * count or self.rows.count < LEAST_SAVING * count:
            return None
        rows = self.rows
        if rows.inputs.plan.links:
            is_enough = count * rows.inputs.sequences.count >= _FEWEST_SEQUENCES * rows.count
            return self._some_sequences(count, rng) if is_enough else None
        chosen = np.sort(rng.choice(rows.count, count, replace=False, shuffle=False))
        arrays = {cell: array[chosen] for cell, array in rows.inputs.arrays.items()}
        weights = np.ones(count) if self.weights is None else self.weights[chosen]
        return self._with_arrays(arrays, rows.count / count * weights, count)

    def _some_sequences(self, count: int, rng: np.random.Generator) -> Self:
        """The first `count` rows of the sequences in a random order, weighted up to the whole."""
        inputs, sequences = self.rows.inputs, self.rows.inputs.sequences
        chosen = sequences.rows_of(rng.permutation(sequences.count))[:count]
        weights = inputs.count / count * self.row_weights()[chosen]
        arrays, cost = inputs.take(chosen).arrays, self.rows.program.cost
        return self._with_pieces(lanes.pack(arrays, weights, sequences.take(chosen), cost))

    def sketch(self, problem: Problem, count: int, seed: int, at: Params | None) -> Problem:
        is_long = not self.is_copy and self.rows.count >= LEAST_SAVING * count
        if is_long and self.rows.inputs.plan.links:
            return problem.replace(rows=self._some_sequences(count, np.random.default_rng(seed)))
        return super().sketch(problem, count, seed, at)

    def groupings(self) -> dict[str, Labels]:
        group_columns = [name for name in self.trace.present if name in self.trace.unit_columns]
        return {per: self.data[per].labels or () for per in group_columns}

    def group_counts(self) -> dict[str, int]:
        return {
            per: int(np.count_nonzero(np.bincount(self.data[per].groups())))
            for per in self.groupings()
        }

    def start_values(self) -> dict[str, np.ndarray]:
        return self.trace.model.start_values(self.data, None, self.weights)

    def check_early(self, params: Params) -> None:
        try:
            faults.check_outcomes(self.packed_rows)
        except DataError:
            # The folded rows are quicker to check, but the error must name one of the user's rows.
            faults.check_outcomes(self.rows)

    def count_rows(self) -> int:
        return self.rows.count

    def minibatches(self, size: int, rng: np.random.Generator) -> Iterator[tuple[Part, float]]:
        rows, weights, size = self.rows, self.row_weights(), min(size, self.rows.count)
        if rows.inputs.plan.links:
            yield from self._batches_of_sequences(size, rng)
            return
        order, batches = rng.permutation(rows.count), math.ceil(rows.count / size)
        chunks = min(bucket(batches), bucket(_SHUFFLED_ROWS // size))
        for start in range(0, batches, chunks):
            # The last minibatch is filled up with rows of the first, so that all have one shape.
            index = order[(start * size + np.arange(chunks * size).reshape(-1, size)) % rows.count]
            cells = {
                cell: chunking.take(array, index) for cell, array in rows.inputs.arrays.items()
            }
            yield Part(cells, weights[index], np.int64(min(chunks, batches - start))), size

    def _batches_of_sequences(
        self, size: int, rng: np.random.Generator
    ) -> Iterator[tuple[Part, float]]:
        inputs, sequences, cost = (
            self.rows.inputs,
            self.rows.inputs.sequences,
            self.rows.program.cost,
        )
        order, wanted = rng.permutation(sequences.count), size * inputs.count // sequences.count
        pieces = lanes.pack(inputs.arrays, self.weights, sequences, cost, order, wanted)
        parts = [stacked(part) for _, part in pieces]
        rows = inputs.count / sum(int(part.chunks) for part in parts)
        yield from ((part, rows) for part in parts)

    def units(self) -> Units:
        return self._joined(Units(self.rows.pieces, self.row_weights(), self._row_labels))

    @property
    def _of_terms(self) -> np.ndarray | None:
        return units_of_terms(self.rows, is_block=self.is_block)

    def _joined(self, terms: Units) -> Units:
        """The units, given those that there would be if there were no sequences."""
        if (of_terms := self._of_terms) is None:
            return dataclasses.replace(terms, in_order=self.trace.sequencing is not None)
        first = firsts(of_terms)

        def labels(given: object, what: str) -> np.ndarray:
            if strays(of_terms, found := terms.labels(given, what)).any():
                raise DataError(
                    f"{what} must not vary within a sequence: name a grouping that holds whole ones"
                )
            return found[first]

        return Units(terms.pieces, terms.weights[first], labels, of_terms)

    def _row_labels(self, given: object, what: str) -> np.ndarray:
        """Each row's group in a column that the user gave for all rows, dropped ones included."""
        column = self.given.per_row(given, what, self.given_rows, "row")
        return column.at_origins(np.asarray(self.rows.origin)).groups()

    def row_weights(self) -> np.ndarray:
        return np.ones(self.rows.count) if self.weights is None else self.weights

    def outcomes(self) -> list[Column]:
        variables = self.trace.variables.values()
        return [self.data[variable.name] for variable in variables if variable.role == "draw"]

    def censoring(self) -> list[Column]:
        uppers = (variable.upper for variable in self.trace.variables.values())
        names = set(uppers).union(*self.trace.flag_parents.values())
        return [self.data[name] for name in self.trace.present if name in names]

    def simulator(self, params: Params) -> Callable[[np.ndarray], list["StoryRows"]]:
        """A function from seeds to new data sets, with the same covariates and missing cells."""
        return simulating.simulator(self, params)

    def trends(self, params: Params) -> dict[str, np.ndarray]:
        """For each random walk, the rows' coordinates that have a flat prior, at their mode."""
        return {}

    def packer(self, inputs: RowInputs) -> Packer:
        """A function from other values of these cells, and any weights, to such rows."""
        return lambda arrays, weights: self._with_arrays(arrays, weights, inputs.count)

    def columns(self) -> list[Column]:
        return [self.data[name] for name in self.trace.present]

    def terms(self, params: Params, points: int) -> np.ndarray:
        return by_unit(self.rows.terms(params), self._of_terms)

    def explain(self, params: Params, *, edges_only: bool = False) -> None:
        self._explain_rows(self.rows, params, edges_only)

    def _explain_rows(self, rows: PackedRows, params: Params, edges_only: bool) -> None:
        faults.explain_rows(rows, params, edges_only=edges_only)
        if not edges_only:
            if rows.program.is_extended:
                require_positive(float(rows.program.compiled(Program.expected_rows)(params)))
            read = [self.data[name] for name in self.trace.covariates if name in self.data]
            complete = [column for column in read if column.missing is None]
            explain.blame_cells(complete, np.array(False))
