"""`LogJoint`: how the function is traced, and joined to data."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, cast

import jax
import numpy as np
from jax.experimental import sparse

from pmle.data.binding import Binding
from pmle.data.column import Column
from pmle.data.dataset import Dataset
from pmle.dist import traits
from pmle.dist.guards import recording_uses
from pmle.errors import DataError, ModelError, listing
from pmle.models.definition import Definition
from pmle.models.formula.design import Design
from pmle.models.formula.learning import Counted, Rows
from pmle.models.latent_arrays import LatentArrays
from pmle.models.log_joint.columns import ColumnArray, ColumnsRead, Names
from pmle.models.log_joint.program import WholeProgram
from pmle.models.log_joint.rows import WholeData
from pmle.models.problem import Part, Problem
from pmle.models.tracing import checks
from pmle.models.tracing.reading import Input, Inputs, Reader, Reading
from pmle.models.tracing.traced import Traced
from pmle.numerics.arrays import Params


class LogJoint(Definition):
    """A model made by `log_joint`."""

    kind = "LogJoint"

    def _reader(
        self, new_notes: Callable[[], ColumnsRead], data: Dataset | None
    ) -> Reader[ColumnsRead]:
        """What traces the function. With no data, the notes must know its columns already."""

        def run(params: Params, inputs: Inputs) -> tuple[jax.Array, ColumnsRead]:
            def array(wanted: Input) -> ColumnArray:
                if data is not None and wanted not in notes.likes:
                    notes.note(wanted, data)
                name, like = wanted.column, notes.likes[wanted]
                if wanted.part == "code" or name in notes.texts or isinstance(like, sparse.BCOO):
                    return inputs.get(wanted, like)
                like = jax.ShapeDtypeStruct(like.shape, inputs.dtype(name, like.dtype))
                return inputs.numeric(name, inputs.get(wanted, like))

            notes = new_notes()
            try:
                with recording_uses() as uses:
                    terms = notes.call(params, array, data)
            finally:
                if notes.forms and all(form.shape[:1] == (0,) for form in notes.forms.values()):
                    raise DataError(
                        f"the data are empty: column {next(iter(notes.forms))!r} has no rows"
                    )
            notes.mixes = any(traits.is_mixture(family) for family, *_ in uses)
            notes.wide = any(traits.is_long_chain(family, x) for family, x, _ in uses)
            return terms, notes

        return self.reader(run)

    @property
    def fitted_columns(self) -> Names:
        """The names of all the data's columns in order, if this is a fit's model."""
        settings: Any = self.traces.reference and self.traces.reference.settings
        return settings[0]["names"] if settings else ()

    def _settings_of(self, reading: Reading[ColumnsRead]) -> object:
        return vars(reading.notes) | {"model": None}, reading.floats

    def _trace_again(self, settings: Any) -> Traced:
        columns_read = ColumnsRead(self, (), False)
        vars(columns_read).update(settings[0], model=self)
        return self._reader(lambda: columns_read, None).exactly(settings[1]).traced

    def _program(self, data: Dataset) -> WholeProgram:
        model = self.with_axes(data)

        def suits(reading: Reading[ColumnsRead]) -> bool:
            span = functools.partial(reading.notes.span, data)
            return reading.notes.suits(model, data) and reading.wraps(span) is None

        def read() -> Reading[ColumnsRead]:
            reader = model._reader(lambda: ColumnsRead(model, data.names, data.bare), data)
            return reader.read(lambda notes, wanted: notes.span(data, wanted))

        reading = model.reading(suits, read)
        model = model.with_levels(data, reading.notes.coded)
        return WholeProgram(model.with_elements(data, reading.notes.forms), reading)

    def terms(
        self, params: Mapping[str, object], data: Dataset, *, joint: bool = False
    ) -> np.ndarray:
        """The terms, or the one total if latents are integrated out. `joint` holds them instead."""
        columns = self.conformed(data)
        model = self.with_designs(columns).learnt_from(Rows.of(columns), to_fit=False)
        problem = model.bind(data, Binding())
        values = problem.layout.tree(problem.layout.complete(params))
        return cast(WholeData, problem.rows).joint_terms(values) if joint else problem.terms(values)

    def bind(self, data: Dataset, binding: Binding) -> Problem:
        _check_missing(binding.missing)
        given, data = data, self.conformed(data)
        program = self._program(data)
        if binding.weights is not None and self.latents:
            raise ModelError(
                f"weights multiply terms, but integrating out {listing(self.latents)} leaves only "
                "one: multiply the rows' terms by a column within the function"
            )
        if binding.weights is not None and not program.shape:
            raise ModelError(
                f"weights multiply terms, but {self.name} returns one total: leave out the sum"
            )
        n_obs = program.shape[0] if program.shape and not self.latents else math.nan
        if (weights := binding.read_weights(given, math.prod(program.shape), "term")) is not None:
            n_obs = float(binding.count(weights).sum())
        if program.model.needs_rows:
            rows = _rows_that_count(data, None if weights is None else binding.repeats(weights))
            program = program.model.learnt_from(rows)._program(data)
        whole = self._rows(program, data, given, weights)
        return Problem(program.model, program, whole, n_obs, binding, binding.is_doubtful(weights))

    def _rows(
        self, program: WholeProgram, data: Dataset, given: Dataset, weights: np.ndarray | None
    ) -> WholeData:
        arrays = [program.model.array(data[read.column], read) for read in program.inputs]
        if program.index_sources:
            sites = program.compiled(WholeProgram.indices)(arrays)
            checks.check_indices(sites, program.index_sources)
        return WholeData(
            data=data,
            given=given,
            parts=(Part(arrays, weights),),
            integral=LatentArrays(program, arrays) if self.latents else None,
            program=program,
        )

    def resolved(
        self, data: Dataset, some: Dataset, weights: np.ndarray | None, binding: Binding
    ) -> tuple["LogJoint", list[Column]]:
        """The model with the levels of the whole data, and the columns that `some` rows read."""
        _check_missing(binding.missing)
        rows = _rows_that_count(data, None if weights is None else binding.repeats(weights))
        model = self.with_axes(data).learnt_from(rows)
        columns_read = model.afresh()._program(some).columns_read
        model = model.with_levels(data, columns_read.coded).with_elements(data, columns_read.forms)
        return model, [data[name] for name in columns_read.forms]

    def array(self, column: Column, wanted: Input) -> ColumnArray:
        """The array in which the function gets a column."""
        if wanted.part == "code" or column.text:
            if column.missing is not None:
                where = column.describe(tuple(np.argwhere(column.missing)[0]))
                raise DataError(f"{where}, so it has no level: drop or fill such rows")
            return column.codes(self.levels[column.name])
        if column.ragged:
            raise DataError(
                f"the rows of {column.name!r} differ in length, and a log_joint's data are never "
                "padded: pass separate columns in a dict, or write the model as a story"
            )
        if column.sparse:
            return sparse.BCOO.from_scipy_sparse(column.values)
        return column.values


def _rows_that_count(data: Dataset, repeats: np.ndarray | None) -> Rows:
    """The rows from which formulas learn. Weights count only if there is a term for each row."""

    def counted(design: Design) -> list[Counted]:
        by_row = repeats is not None and len(repeats) == len(data[design.columns[0]].values)
        return [Counted(data, repeats if by_row else None)]

    return Rows(counted)


def _check_missing(missing: str) -> None:
    if missing != "error":
        raise ModelError(
            'a log_joint always gets the whole data, so missing="drop" does not apply: '
            "drop the rows first, or write the model as a story"
        )
