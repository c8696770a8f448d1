"""A story joined to the rows that it is fitted to."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from pmle.data.column import Column
from pmle.data.dataset import Dataset
from pmle.errors import DataError, ModelError
from pmle.models import explain
from pmle.models.bound import Bound, Part, Review, Units
from pmle.models.pieces import bucket
from pmle.models.story import packing, sampling
from pmle.models.story.cells import Cells, row_count
from pmle.models.story.integral.chunks import Chunks
from pmle.models.story.integral.effects import Effects
from pmle.models.story.integral.grouped import Grouped
from pmle.models.story.integral.posterior import LatentPosterior
from pmle.models.story.recording import SAMPLING
from pmle.models.story.rows import Rows
from pmle.models.story.sketch import Sketch
from pmle.models.story.variables import key

_SHUFFLED_ROWS = 2**16


@dataclass(frozen=True, eq=False)
class StoryBound(Bound):
    """A story and its rows. `parts` may hold a shorter equivalent of them."""

    sketch: Sketch
    weights: np.ndarray | None
    given: Dataset
    """The data before any row was left out."""
    given_rows: int
    bound_rows: Rows
    """The rows as they were packed, which may be folded."""

    @functools.cached_property
    def rows(self) -> Rows:
        """The rows, one by one."""
        if self.bound_rows.cells.data is self.data:
            return self.bound_rows
        cells = Cells(self.sketch, self.data, row_count(self.data, self.sketch.present))
        return Rows(self.sketch, cells, self.weights)

    def subsample(self, count: int, rng: np.random.Generator) -> Bound | None:
        if sum(part.weights.size for part in self.parts) < 4 * count or self.rows.count < 4 * count:
            return None
        rows = self.rows
        chosen = np.sort(rng.choice(rows.count, count, replace=False, shuffle=False))
        arrays = {cell: array[chosen] for cell, array in rows.cells.arrays.items()}
        weights = (
            rows.count / count * (np.ones(count) if self.weights is None else self.weights[chosen])
        )
        pieces = packing.pack(arrays, weights, count, self.program.cost)
        return dataclasses.replace(self, parts=tuple(part for _, part in pieces))

    def labels(self) -> dict[Any, tuple[Any, ...]]:
        groupings = {
            own.per for own in self.sketch.variables.values() if own.per in self.sketch.present
        }
        return {per: self.data[per].labels or () for per in groupings} | super().labels()

    def suggestion(self) -> dict[str, np.ndarray]:
        return self.model._suggestion(self.data, None, self.weights)

    def check_early(self, params: Any) -> None:
        try:
            self.bound_rows.check_outcomes()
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
            arrays = {cell: packing.take(own, index) for cell, own in rows.cells.arrays.items()}
            yield Part(arrays, weights[index], np.int64(min(chunks, count - start))), size

    def units(self) -> Units:
        return Units(self.rows.pieces, self.row_weights(), self._labels)

    def _labels(self, given: Any, what: str) -> np.ndarray:
        column = self.given.per_row(given, what, self.given_rows, "row")
        return column.take(np.asarray(self.rows.origin)).groups()

    def row_weights(self) -> np.ndarray:
        return np.ones(self.rows.count) if self.weights is None else self.weights

    def _packer(self, cells: Cells) -> Callable[[dict[str, Any]], list[Part]]:
        """A function that packs other values of these cells."""
        return lambda arrays: [
            part for _, part in packing.pack(arrays, None, cells.count, self.program.cost)
        ]

    def outcomes(self) -> list[Column]:
        draws = [v for v in self.sketch.variables.values() if v.role == "draw"]
        return [self.data[variable.name] for variable in draws]

    def simulator(self, params: Any) -> Callable[[np.ndarray], list[tuple[Part, ...]]]:
        """A function from seeds to new data sets, with the same covariates and missing cells."""
        sketch, data, count = self.sketch, self.data, self.rows.count
        for variable in sketch.variables.values():
            if variable.censored:
                raise ModelError(
                    f"{variable.name!r} is censored, and the story does not say how "
                    "censoring comes "
                    "about, so it cannot be simulated: use parametric=False"
                )
        if self.weights is not None:
            if (self.weights % 1).any():
                raise DataError("simulating needs weights that are whole numbers of rows")
            rows = np.repeat(np.arange(count), self.weights.astype(int))
            data, count = data.take(sketch.present, rows), len(rows)
        cells = Cells(sketch, data, count)
        source = sampling.draw_rows(self.model._sketch(data, SAMPLING), data, count)
        arrays, pack = cells.arrays, self._packer(cells)

        def packed(drawn: dict[str, np.ndarray]) -> tuple[Part, ...]:
            new = dict(arrays)
            for cell in drawn.keys() & arrays.keys():
                dense = isinstance(arrays[cell], np.ndarray)
                new[cell] = drawn[cell] if dense else type(arrays[cell])(drawn[cell])
            return tuple(pack(new))

        def simulate(seeds: np.ndarray) -> list[tuple[Part, ...]]:
            draws = sampling.draw(source, params, seeds).items()
            return [
                packed({key(name, "value"): own[:, k] for name, own in draws})
                for k in range(len(seeds))
            ]

        return simulate

    def columns(self) -> list[Column]:
        return [self.data[name] for name in self.sketch.present]

    def terms(self, params: Any) -> np.ndarray:
        return self.rows.terms(params)

    def explain(self, params: Any, *, edges_only: bool = False) -> None:
        self.rows.explain(params, edges_only=edges_only)
        if not edges_only:
            self._blame_covariates()

    def _blame_covariates(self) -> None:
        read = [self.data[name] for name, _ in self.sketch.reads if name in self.data]
        explain.blame_cells([column for column in read if column.missing is None], np.array(False))


@dataclass(frozen=True, eq=False)
class GroupedBound(StoryBound):
    """A story whose latents are continuous or shared. `packed` may hold folded rows."""

    packed: Grouped

    @functools.cached_property
    def grouped(self) -> Grouped:
        """The units, one by one."""
        if self.packed.cells.data is self.data:
            return self.packed
        return Grouped(self.rows, self.packed.quadrature, self.weights)

    def subsample(self, count: int, rng: np.random.Generator) -> None:
        return None

    def units(self) -> Units:
        grouped = self.grouped

        def labels(given: Any, what: str) -> np.ndarray:
            own = self._labels(given, what)
            grouped.require_constant(own, what, "Name a grouping that holds whole units")
            return own[grouped.firsts]

        return Units(grouped.pieces, grouped.weights, labels)

    def check_early(self, params: Any) -> None:
        super().check_early(params)
        rows = self.packed.rows_alone()
        rows.check_fixed(params)
        rows.check_covariates(params)

    def with_points(self, points: int) -> Bound:
        model, program = self.model._replace(_points=points), self.packed.program(points)
        return dataclasses.replace(self, model=model, program=program)

    def first_points(self, params: Any) -> int:
        return self.packed.first_points(params)

    def minibatches(self, size: int, rng: np.random.Generator) -> Iterator[tuple[Part, float]]:
        grouped, count = self.grouped, self.rows.count
        shuffle = rng.permutation(len(grouped.weights))
        chunks = Chunks(grouped.design, grouped.groups, size * count // len(shuffle), shuffle)
        for part in chunks.parts(grouped.cells.arrays, grouped.weights):
            if part.chunks is None:
                part = jax.tree.map(lambda own: own[None], part)._replace(chunks=np.int64(1))
            yield part, count / chunks.count

    def is_rough(self, params: Any) -> bool:
        return self.packed.is_rough(params, self.program.points)

    def is_kinked(self, params: Any) -> bool:
        return self.packed.is_kinked(params)

    def review(self, params: Any) -> Review:
        packed = self.packed
        points, method, doubts = packed.accuracy(params, self.program.points)
        if points > self.program.points:
            return Review(points)
        notes = [packed.summary(method)]
        if self.weights is not None and packed.cells.groups and not self.binding.sampling:
            notes.append("Each weight counts a whole unit, with latents of its own each time.")
        held = [self.sketch.parameters[name] for name in packed.cells.plan.held]
        return Review(0, tuple(notes), doubts, tuple(dict.fromkeys(itertools.chain(*held))))

    def effects(self, params: Any) -> Effects | None:
        with np.errstate(invalid="ignore", divide="ignore"):
            return (
                LatentPosterior(self.packed, params).effects() if self.packed.cells.groups else None
            )

    def _packer(self, cells: Cells) -> Callable[[dict[str, Any]], list[Part]]:
        if self.weights is not None and cells.groups:
            raise DataError("weighted units cannot be simulated: repeat them under new labels")
        chunks = Grouped(Rows(self.sketch, cells), self.packed.quadrature).chunks
        return lambda arrays: chunks.parts(arrays, None)

    def terms(self, params: Any) -> np.ndarray:
        return self.grouped.terms(params, self.program.points)

    def explain(self, params: Any, *, edges_only: bool = False) -> None:
        self.grouped.rows_alone().explain(params, edges_only=edges_only)
        if not edges_only:
            self._blame_covariates()
            self.grouped.explain_units(params)
