"""A story joined to the rows of a data set."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from pmle.dist import Distribution
from pmle.errors import DataError
from pmle.models import checks, explain
from pmle.models.bound import Part
from pmle.models.pieces import gather
from pmle.models.story import packing
from pmle.models.story.cells import Cells
from pmle.models.story.program import RowProgram
from pmle.models.story.sketch import Replay, Sketch, key


class Rows:
    """Rows' cells, packed, with the program that reads them and their indices checked."""

    def __init__(self, sketch: Sketch, cells: Cells, weights: np.ndarray | None = None) -> None:
        self.sketch, self.cells, self.count = sketch, cells, cells.count
        origins = (cells.data[name].origin for name in sketch.present)
        self.origin: Any = next((own for own in origins if own is not None), range(cells.count))
        """Each row's place in the user's data."""
        if cells.plan not in sketch.programs:
            sketch.programs[cells.plan] = RowProgram(sketch, cells.plan)
        self.program: RowProgram = sketch.programs[cells.plan]
        self._weights = weights
        if self.program.index_sources:
            self._check_indices()

    @functools.cached_property
    def pieces(self) -> list[tuple[Any, Part]]:
        """Padded pieces of the rows, each with the rows that it holds."""
        return list(packing.pack(self.cells.arrays, self._weights, self.count, self.program.cost))

    def _check_indices(self) -> None:
        program = self.program
        for rows, part in self.pieces:
            if not program.compiled(RowProgram.piece_in_range)(part):
                sites = program.compiled(RowProgram.piece_indices)(part)
                checks.check_indices(
                    sites, program.index_sources, [self.origin[row] for row in rows]
                )

    def each(self, function: Callable[..., Any], *shared: Any) -> Any:
        """`function(program, *shared, piece)` over all rows."""
        compiled = self.program.compiled(function)
        return gather(self.pieces, lambda part: compiled(*shared, part))

    def terms(self, params: Any) -> np.ndarray:
        """The log-likelihood of each row."""
        return self.each(RowProgram.piece_terms, params)

    def explain(self, params: Any, *, edges_only: bool = False) -> None:
        """Raise for the first row whose log-likelihood is not finite."""
        bad = np.flatnonzero(~np.isfinite(self.terms(params)))
        faults = [
            fault
            for row in bad[:: max(1, len(bad) // 3)]
            if (fault := self._fault(params, int(row), edges_only))
        ]
        if faults:
            raise min(faults, key=lambda fault: fault[0])[1]

    def _fault(self, params: Any, row: int, edges_only: bool) -> tuple[int, Exception] | None:
        """Why a row is impossible, with a rank that is lower the more exact the reason is."""
        program, data = self.program, self.cells.data
        cells = {
            cell: array[row] if isinstance(array, np.ndarray) else array[[row]].toarray()[0]
            for cell, array in self.cells.arrays.items()
        }
        tables, declared = program.compiled(_inspect)(params, cells)
        for name, table in zip(program.scopes, tables, strict=True):
            if np.isfinite(table).any() and not np.isnan(table).any():
                continue
            family, flag = declared.get(name, (None, None))
            value = cells.get(key(name, "value"))
            if (
                family is not None
                and value is not None
                and name in data
                and key(name, "upper") not in cells
            ):
                family = getattr(family, "emission", family)
                outside = ~np.asarray(family.support.contains(value)) & np.all(
                    cells.get(key(name, "seen"), True) if family.support.ndim else True
                )
                outside = outside & (
                    np.asarray(family.support.reaches(value)) if edges_only else True
                )
                for cell in np.argwhere(
                    outside.reshape(outside.shape[-value.ndim :] if value.ndim else ())
                )[:1]:
                    return 0, explain.support_error(
                        family, data[name].describe((row, *map(int, cell)))
                    )
            if edges_only:
                continue
            sources = [name, *self.sketch.parents[name], *self.sketch.flag_parents[name]]
            told = "; ".join(
                data[own].describe((row,))
                for own in sources
                if own in self.sketch.present and not data[own].sparse
            )
            if flag is not None and not np.isin(flag, (0, 1)).all():
                return 0, DataError(
                    f"right_censored of {name!r} must be true or false, not {flag} ({told})"
                )
            if family is not None and (error := explain.argument_error(family)) is not None:
                return 1, type(error)(f"for {name!r} in row {self.origin[row]}, {error}")
            return 2, DataError(
                f"{name!r} has log-likelihood {np.max(table)} in row {self.origin[row]} at every "
                f"start tried ({told}). Check that the story can give these data, or give an init "
                "at which it can."
            )
        return (
            None
            if edges_only
            else (3, DataError(f"row {self.origin[row]} is impossible under the story"))
        )


def _inspect(
    program: RowProgram, params: Any, cells: dict[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """One row's factors, and the family and censoring flag of each of its draws."""
    replay = Replay(program.sketch, program.complete(cells))
    replay.run(params)
    declared = {
        name: (own.family._as_arrays(), own.flag)
        for name, own in replay.declared.items()
        if isinstance(own.family, Distribution)
    }
    return [factor.table for factor in program.factors(params, cells)], declared
