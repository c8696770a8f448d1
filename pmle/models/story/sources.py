"""The rows, held in memory, that a story is fitted to."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Self

import jax
import numpy as np

from pmle.data.column import Column
from pmle.errors import DataError, ModelError
from pmle.models import explain
from pmle.models.definition import Labels
from pmle.models.pieces import bucket
from pmle.models.problem import Part, Parts, RowSource, Units
from pmle.models.story import packing
from pmle.models.story.inputs import RowInputs, row_count
from pmle.models.story.integral.accuracy import Quadrature
from pmle.models.story.integral.chunks import Chunks
from pmle.models.story.integral.units import PackedUnits
from pmle.models.story.queries import sampling
from pmle.models.story.recording import SAMPLING
from pmle.models.story.rows import PackedRows
from pmle.models.story.trace import StoryTrace
from pmle.models.story.variables import key
from pmle.numerics.arrays import Params

_SHUFFLED_ROWS = 2**16


@dataclass(frozen=True, eq=False, kw_only=True)
class StoryRows(RowSource):
    """Rows that are each a unit."""

    trace: StoryTrace
    weights: np.ndarray | None
    given_rows: int
    """How many rows there were before any was left out."""
    packed_rows: PackedRows
    """The rows that `parts` were made from, in which equal ones may be folded into one."""
    is_copy: bool = False
    """Whether `parts` hold a replicate, a fold or a subsample, and no longer match `data`."""

    @functools.cached_property
    def rows(self) -> PackedRows:
        """The rows, one by one."""
        if self.packed_rows.inputs.data is self.data:
            return self.packed_rows
        cells = RowInputs(self.trace, self.data, row_count(self.data, self.trace.present))
        return PackedRows(self.trace, cells, self.weights)

    def with_parts(self, parts: Parts, weights: np.ndarray) -> Self:
        return dataclasses.replace(self, parts=parts, is_copy=True)

    def subsample(self, count: int, rng: np.random.Generator) -> Self | None:
        packed = sum(part.weights.size for part in self.parts)
        if self.is_copy or packed < 4 * count or self.rows.count < 4 * count:
            return None
        rows = self.rows
        chosen = np.sort(rng.choice(rows.count, count, replace=False, shuffle=False))
        arrays = {cell: array[chosen] for cell, array in rows.inputs.arrays.items()}
        weights = (
            rows.count / count * (np.ones(count) if self.weights is None else self.weights[chosen])
        )
        pieces = packing.pack(arrays, weights, count, rows.program.cost)
        return self.with_parts(tuple(part for _, part in pieces), weights)

    def groupings(self) -> dict[str, Labels]:
        columns = {variable.per for variable in self.trace.variables.values()}
        return {per: self.data[per].labels or () for per in self.trace.present if per in columns}

    def suggestion(self) -> dict[str, np.ndarray]:
        return self.trace.model.suggestion(self.data, None, self.weights)

    def check_early(self, params: Params) -> None:
        try:
            self.packed_rows.check_outcomes()
        except DataError:
            self.rows.check_outcomes()  # which names a row of the user's, even if they were folded

    def count_rows(self) -> int:
        return self.rows.count

    def minibatches(self, size: int, rng: np.random.Generator) -> Iterator[tuple[Part, float]]:
        rows, weights, size = self.rows, self.row_weights(), min(size, self.rows.count)
        order, count = rng.permutation(rows.count), -(-rows.count // size)
        chunks = min(bucket(count), bucket(_SHUFFLED_ROWS // size))
        for start in range(0, count, chunks):
            # The last minibatch is filled from the first.
            index = order[(start * size + np.arange(chunks * size).reshape(-1, size)) % rows.count]
            arrays = {cell: packing.take(own, index) for cell, own in rows.inputs.arrays.items()}
            yield Part(arrays, weights[index], np.int64(min(chunks, count - start))), size

    def units(self) -> Units:
        return Units(self.rows.pieces, self.row_weights(), self._labels)

    def _labels(self, given: object, what: str) -> np.ndarray:
        column = self.given.per_row(given, what, self.given_rows, "row")
        return column.take(np.asarray(self.rows.origin)).groups()

    def row_weights(self) -> np.ndarray:
        return np.ones(self.rows.count) if self.weights is None else self.weights

    def _packer(self, cells: RowInputs) -> Callable[[dict[str, Any]], "StoryRows"]:
        """A function from other values of these cells to the rows that hold them."""

        def pack(arrays: dict[str, Any]) -> StoryRows:
            pieces = packing.pack(arrays, None, cells.count, self.rows.program.cost)
            return self.with_parts(tuple(part for _, part in pieces), np.ones(cells.count))

        return pack

    def outcomes(self) -> list[Column]:
        draws = [v for v in self.trace.variables.values() if v.role == "draw"]
        return [self.data[variable.name] for variable in draws]

    def simulator(self, params: Params) -> Callable[[np.ndarray], list["StoryRows"]]:
        """A function from seeds to new data sets, with the same covariates and missing cells."""
        trace, data, count = self.trace, self.data, self.rows.count
        for variable in trace.variables.values():
            if variable.censored:
                raise ModelError(
                    f"{variable.name!r} is censored, and the story does not say how "
                    "censoring comes about, so it cannot be simulated: use parametric=False"
                )
        if self.weights is not None:
            if (self.weights % 1).any():
                raise DataError("simulating needs weights that are whole numbers of rows")
            rows = np.repeat(np.arange(count), self.weights.astype(int))
            data, count = data.take(trace.present, rows), len(rows)
        cells = RowInputs(trace, data, count)
        source = sampling.draw_rows(self.trace.model.trace(data, SAMPLING), data, count)
        arrays, pack = cells.arrays, self._packer(cells)

        def packed(drawn: dict[str, np.ndarray]) -> StoryRows:
            new = dict(arrays)
            for cell in drawn.keys() & arrays.keys():
                dense = isinstance(arrays[cell], np.ndarray)
                new[cell] = drawn[cell] if dense else type(arrays[cell])(drawn[cell])
            return pack(new)

        def simulate(seeds: np.ndarray) -> list[StoryRows]:
            draws = sampling.draw(source, params, seeds).items()
            return [
                packed({key(name, "value"): own[:, k] for name, own in draws})
                for k in range(len(seeds))
            ]

        return simulate

    def columns(self) -> list[Column]:
        return [self.data[name] for name in self.trace.present]

    def terms(self, params: Params, points: int) -> np.ndarray:
        return self.rows.terms(params)

    def explain(self, params: Params, *, edges_only: bool = False) -> None:
        self.rows.explain(params, edges_only=edges_only)
        if not edges_only:
            self._blame_covariates()

    def _blame_covariates(self) -> None:
        read = [self.data[name] for name, _ in self.trace.reads if name in self.data]
        explain.blame_cells([column for column in read if column.missing is None], np.array(False))


@dataclass(frozen=True, eq=False, kw_only=True)
class GroupedRows(StoryRows):
    """Rows whose latents are continuous, or are shared and so join them into units."""

    integral: Quadrature
    """Over the units that `parts` hold, which may be folded."""

    @functools.cached_property
    def grouped(self) -> PackedUnits:
        """The units, one by one."""
        packed = self.integral.grouped
        return packed if packed.inputs.data is self.data else PackedUnits(self.rows, self.weights)

    def with_parts(self, parts: Parts, weights: np.ndarray) -> Self:
        return self._of(self.grouped.with_parts(parts, weights))

    def _of(self, grouped: PackedUnits) -> Self:
        integral = dataclasses.replace(self.integral, grouped=grouped)
        return dataclasses.replace(
            self, parts=tuple(grouped.parts), integral=integral, is_copy=True
        )

    def subsample(self, count: int, rng: np.random.Generator) -> None:
        return None

    def units(self) -> Units:
        grouped = self.grouped

        def labels(given: object, what: str) -> np.ndarray:
            own = self._labels(given, what)
            grouped.require_constant(own, what, "Name a grouping that holds whole units")
            return own[grouped.firsts]

        return Units(grouped.pieces, grouped.weights, labels)

    def check_early(self, params: Params) -> None:
        super().check_early(params)
        rows = self.integral.grouped.rows_alone()
        rows.check_fixed(params)
        rows.check_covariates(params)

    def minibatches(self, size: int, rng: np.random.Generator) -> Iterator[tuple[Part, float]]:
        grouped, count = self.grouped, self.rows.count
        shuffle = rng.permutation(len(grouped.weights))
        chunks = Chunks(grouped.design, grouped.groups, size * count // len(shuffle), shuffle)
        for part in chunks.parts(grouped.inputs.arrays, grouped.weights):
            if part.chunks is None:
                part = jax.tree.map(lambda own: own[None], part)._replace(chunks=np.int64(1))
            yield part, count / chunks.count

    def _packer(self, cells: RowInputs) -> Callable[[dict[str, Any]], "StoryRows"]:
        if self.weights is not None and cells.groups:
            raise DataError("weighted units cannot be simulated: repeat them under new labels")
        grouped = PackedUnits(PackedRows(self.trace, cells))
        chunks, weights = grouped.chunks, grouped.weights
        return lambda arrays: self._of(
            grouped.with_parts(tuple(chunks.parts(arrays, None)), weights)
        )

    def terms(self, params: Params, points: int) -> np.ndarray:
        return Quadrature(self.grouped, self.integral.asked).terms(params, points)

    def explain(self, params: Params, *, edges_only: bool = False) -> None:
        self.grouped.rows_alone().explain(params, edges_only=edges_only)
        if not edges_only:
            self._blame_covariates()
            Quadrature(self.grouped, self.integral.asked).explain_units(params)
