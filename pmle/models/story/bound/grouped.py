"""The `RowSource` of a story whose latents must be integrated out."""

import dataclasses
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from pmle.errors import DataError
from pmle.models.problem import Part, Parts, Problem, Units, by_unit
from pmle.models.story.bound import faults
from pmle.models.story.bound.sources import Packer, StoryRows, stacked, units_of_terms
from pmle.models.story.correlations import first_correlations
from pmle.models.story.integral.accuracy import Quadrature
from pmle.models.story.integral.posterior import LatentPosterior
from pmle.models.story.integral.sparse import SparseIntegral, integral_of
from pmle.models.story.integral.units import PackedUnits
from pmle.models.story.packed.inputs import RowInputs
from pmle.models.story.packed.packing import PackedRows
from pmle.models.story.variables import key
from pmle.numerics.arrays import Params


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
            yield stacked(part), count / chunks.count

    def trends(self, params: Params) -> dict[str, np.ndarray]:
        if not (walks := [v.name for v in self.trace.variables.values() if v.is_walk]):
            return {}
        posterior = LatentPosterior(self.unfolded, params)
        modes = posterior.program.coordinate_cells(posterior.row_modes()[:, 0])
        cells = {name: key(name, "coordinates") for name in walks}
        return {name: modes[cell][:, 1:] for name, cell in cells.items() if cell in modes}

    def packer(self, inputs: RowInputs) -> Packer:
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
