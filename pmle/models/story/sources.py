"""A story's rows in memory, as the `RowSource` through which fitting and inference read them."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Self

import jax
import numpy as np
from scipy.sparse import csr_array

from pmle.data.column import Column
from pmle.data.dataset import Dataset
from pmle.errors import DataError, ModelError
from pmle.latents.design import joined
from pmle.latents.groups import firsts, strays
from pmle.models import explain
from pmle.models.definition import Labels
from pmle.models.pieces import bucket
from pmle.models.problem import LEAST_SAVING, Part, Parts, Piece, Problem, RowSource, Units, by_unit
from pmle.models.program import Program
from pmle.models.row_count import draw_counts, require_positive
from pmle.models.story import chunking, faults
from pmle.models.story.correlations import first_correlations
from pmle.models.story.inputs import RowInputs, row_count
from pmle.models.story.integral.accuracy import Quadrature
from pmle.models.story.integral.posterior import LatentPosterior
from pmle.models.story.integral.sparse import SparseIntegral, integral_of
from pmle.models.story.integral.units import PackedUnits
from pmle.models.story.packing import PackedRows
from pmle.models.story.queries import sampling
from pmle.models.story.recording import SAMPLING
from pmle.models.story.sequence import lanes
from pmle.models.story.trace import StoryTrace
from pmle.models.story.variables import RowArray, key
from pmle.numerics.arrays import Params

_SHUFFLED_ROWS = 2**16
"""About this many rows are copied into minibatches at a time, which bounds the extra memory."""

_FEWEST_SEQUENCES = 30
"""A subsample of fewer sequences than this says too little about the others."""
_SPARE_SDS = 6
"""Toys are padded to this many standard deviations above the expected count, to share a shape."""

_Packer = Callable[[dict[str, RowArray], np.ndarray | None], "StoryRows"]


def _with_values(
    arrays: dict[str, RowArray], draws: dict[str, np.ndarray], k: int
) -> dict[str, RowArray]:
    """Some rows' cells, with the values of replicate k of the results of `sampling.draw`."""
    arrays = dict(arrays)
    for name, values in draws.items():
        if (old := arrays.get(cell := key(name, "value"))) is not None:
            arrays[cell] = values[:, k] if isinstance(old, np.ndarray) else csr_array(values[:, k])
    return arrays


def _stacked(part: Part) -> Part:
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
        parts = [_stacked(part) for _, part in pieces]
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
        trace, data, count = self.trace, self.data, self.rows.count
        for variable in trace.variables.values():
            if variable.censored:
                raise ModelError(
                    f"{variable.name!r} is censored, and the story does not say how "
                    "censoring comes about, so it cannot be simulated: use parametric=False"
                )
        if self.rows.program.is_extended:
            return functools.partial(self._toys, params)
        if self.weights is not None:
            if trace.sequencing:
                raise DataError("to simulate weighted sequences, repeat them under new labels")
            if (self.weights % 1).any():
                raise DataError("simulating needs weights that are whole numbers of rows")
            repeated = np.repeat(np.arange(count), self.weights.astype(int))
            data, count = data.take(trace.present, repeated), len(repeated)
        inputs = RowInputs(trace, data, count)
        covariates = sampling.covariate_rows(trace.model.trace(data, SAMPLING), data, count)
        pack, trends = self._packer(inputs), self._trends(params)

        def replicate(draws: dict[str, np.ndarray], k: int) -> StoryRows:
            arrays = _with_values(inputs.arrays, draws, k)
            table = functools.partial(sampling.with_draws, trace, data, draws, k)
            return dataclasses.replace(pack(arrays, None), simulated=table)

        def simulate(seeds: np.ndarray) -> list[StoryRows]:
            draws = sampling.draw(covariates, params, seeds, trends)
            return [replicate(draws, k) for k in range(len(seeds))]

        return simulate

    def _toys(self, params: Params, seeds: np.ndarray) -> list["StoryRows"]:
        """Data sets with a Poisson number of rows, each of which copies a random row's covariates.

        It copies that row's missing cells too. All are padded to one length with weights of 0.
        """
        trace, inputs, rng = self.trace, self.rows.inputs, np.random.default_rng(seeds)
        expected = float(self.rows.program.compiled(Program.expected_rows)(params))
        counts, shares = draw_counts(expected, rng, len(seeds)), self.row_weights()
        if not inputs.count:
            inputs, shares = self._made_up_row(params), np.ones(1)
        width = max(int(counts.max()), math.ceil(expected + _SPARE_SDS * (expected**0.5 + 1)))
        copied = rng.choice(inputs.count, (len(seeds), width), p=shares / shares.sum())
        data = inputs.data.take(trace.present, copied.ravel())
        covariates = sampling.covariate_rows(trace.model.trace(data, SAMPLING), data, copied.size)
        draws = {
            name: values.reshape(*copied.shape, *values.shape[1:])
            for name, values in sampling.draw(covariates, params, seeds[:1]).items()
        }
        pack = self._packer(inputs.take(copied[0]))

        def toy(k: int) -> StoryRows:
            own = {name: values[k] for name, values in draws.items()}

            def table() -> Dataset:
                rows = inputs.data.take(trace.present, copied[k])
                whole = sampling.with_draws(trace, rows, own, 0)
                return whole.take(trace.present, np.arange(counts[k]))

            arrays = _with_values(inputs.take(copied[k]).arrays, own, 0)
            rows = pack(arrays, 1.0 * (np.arange(width) < counts[k]))
            return dataclasses.replace(rows, simulated=table)

        return [toy(k) for k in range(len(seeds))]

    def _made_up_row(self, params: Params) -> RowInputs:
        """A row for toys to copy, where the data have none."""
        trace, nothing = self.trace, Dataset({})
        if not trace.covariates:
            row = sampling.sample(trace.model.trace(nothing, SAMPLING), params, nothing, 1, 0)
            inputs = RowInputs(trace, trace.model.conformed(Dataset(row)), 1)
            if inputs.plan == self.rows.inputs.plan:
                return inputs
        raise DataError(
            "a story with covariates or continuous latents needs some rows to simulate others "
            "from: fit the results of sample instead"
        )

    def _trends(self, params: Params) -> dict[str, np.ndarray]:
        """For each random walk, the rows' coordinates that have a flat prior, at their mode."""
        return {}

    def _packer(self, inputs: RowInputs) -> _Packer:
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


@dataclass(frozen=True, eq=False, kw_only=True)
class GroupedRows(StoryRows):
    """Rows whose latents are continuous, or are shared and so join the rows into larger units."""

    integral: Quadrature | SparseIntegral
    """The integral over the units that `parts` hold, which may be folded."""

    @functools.cached_property
    def unfolded(self) -> PackedUnits:
        """The units as they are in `data`, with none folded."""
        units = self.integral.units
        return units if units.inputs.data is self.data else PackedUnits(self.rows, self.weights)

    @functools.cached_property
    def _whole_integral(self) -> Quadrature | SparseIntegral:
        """The integral over those units."""
        return integral_of(self.unfolded, self.integral.asked)

    def with_parts(self, parts: Parts, weights: np.ndarray) -> Self:
        of_terms = self._of_terms
        weights = weights if of_terms is None else weights[of_terms]
        return self._with_units(self.unfolded, parts, weights)

    @property
    def _of_terms(self) -> np.ndarray | None:
        return units_of_terms(self.rows, self.unfolded, is_block=self.is_block)

    def _with_units(self, units: PackedUnits, parts: Parts, weights: np.ndarray) -> Self:
        integral = dataclasses.replace(self.integral, units=units.with_parts(parts, weights))
        return dataclasses.replace(self, parts=parts, integral=integral, is_copy=True)

    def subsample(self, count: int, rng: np.random.Generator) -> None:
        return None

    def start_values(self) -> dict[str, np.ndarray]:
        return super().start_values() | first_correlations(self.integral.units.inputs)

    def sketch(self, problem: Problem, count: int, seed: int, at: Params | None) -> Problem:
        design, is_hidden = self.integral.units.design, self.rows.inputs.plan.links.are_hidden
        # A sketch lets each row have its own class, which a sequence's rows cannot.
        if not design.dimensions or (is_hidden and design.values > 1):
            return problem
        along = self.integral.held(at) if isinstance(self.integral, SparseIntegral) else {}
        rows = self.unfolded.rows_given(None if at is None else self.integral.effects(at), along)
        source = StoryRows(
            data=self.data,
            given=self.given,
            parts=tuple(part for _, part in rows.pieces),
            trace=self.trace,
            weights=self.weights,
            given_rows=self.given_rows,
            packed_rows=rows,
        )
        return source.sketch(problem.replace(program=rows.program), count, seed, None)

    def units(self) -> Units:
        units = self.unfolded

        def labels(given: object, what: str) -> np.ndarray:
            of_rows = self._row_labels(given, what)
            units.require_constant(of_rows, what, "Name a grouping that holds whole units")
            return of_rows[units.first_rows]

        return self._joined(Units(units.pieces, units.weights, labels))

    def check_early(self, params: Params) -> None:
        super().check_early(params)
        rows = self.integral.units.independent_rows()
        faults.check_fixed(rows, params)
        faults.check_covariates(rows, params)
        if isinstance(self.integral, SparseIntegral):
            self.integral.check_start(params)

    def minibatches(self, size: int, rng: np.random.Generator) -> Iterator[tuple[Part, float]]:
        units, count = self.unfolded, self.rows.count
        shuffle = rng.permutation(len(units.weights))
        chunks = units.in_chunks(size * count // len(shuffle), shuffle)
        for part in chunks.parts(units.inputs.arrays, units.weights):
            yield _stacked(part), count / chunks.count

    def _trends(self, params: Params) -> dict[str, np.ndarray]:
        if not (walks := [v.name for v in self.trace.variables.values() if v.is_walk]):
            return {}
        posterior = LatentPosterior(self.unfolded, params)
        modes = posterior.program.coordinate_cells(posterior.row_modes()[:, 0])
        cells = {name: key(name, "coordinates") for name in walks}
        return {name: modes[cell][:, 1:] for name, cell in cells.items() if cell in modes}

    def _packer(self, inputs: RowInputs) -> _Packer:
        if self.weights is not None and inputs.groups:
            raise DataError("weighted units cannot be simulated: repeat them under new labels")
        units = PackedUnits(PackedRows(inputs))
        return lambda arrays, weights: self._with_units(
            units,
            units.chunks.parts(arrays, weights),
            units.weights if weights is None else weights,
        )

    def terms(self, params: Params, points: int) -> np.ndarray:
        return by_unit(self._whole_integral.terms(params, points), self._of_terms)

    def explain(self, params: Params, *, edges_only: bool = False) -> None:
        self._explain_rows(self.unfolded.independent_rows(), params, edges_only)
        if not edges_only:
            self._whole_integral.explain_units(params)
