"""A story joined to the rows of a data set."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from pmle.dist import Support
from pmle.errors import DataError, ModelError, listing
from pmle.models import explain
from pmle.models.pieces import gather
from pmle.models.problem import Part
from pmle.models.story import packing
from pmle.models.story.inputs import RowInputs
from pmle.models.story.program import RowProgram
from pmle.models.story.replay import Replay
from pmle.models.story.trace import StoryTrace
from pmle.models.story.variables import key
from pmle.models.tracing import checks


class PackedRows:
    """Rows' cells, packed, with the program that reads them and their indices checked."""

    def __init__(
        self, trace: StoryTrace, cells: RowInputs, weights: np.ndarray | None = None
    ) -> None:
        self.trace, self.inputs, self.count = trace, cells, cells.count
        origins = (cells.data[name].origin for name in trace.present)
        self.origin: Any = next((own for own in origins if own is not None), range(cells.count))
        """Each row's place in the user's data."""
        self.program = RowProgram(trace, cells.plan)
        self._weights = weights
        if self.program.index_sources:
            self._check_indices()

    @functools.cached_property
    def pieces(self) -> list[tuple[Any, Part]]:
        """Padded pieces of the rows, each with the rows that it holds."""
        return list(packing.pack(self.inputs.arrays, self._weights, self.count, self.program.cost))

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

    def _bad_rows(self, params: Any) -> np.ndarray:
        return np.flatnonzero(~np.isfinite(self.terms(params)))

    def check_outcomes(self) -> None:
        """Raise for a value that a finite variable can never take."""
        data = self.inputs.data
        for name, variable in self.trace.variables.items():
            values, outcomes = self.inputs.arrays.get(key(name, "value")), variable.outcomes
            if outcomes is None or variable.censored or not isinstance(values, np.ndarray):
                continue
            if (missing := data[name].missing) is not None:
                values = np.where(missing, outcomes[0], values)
            if outcomes[0] <= values.min() and values.max() <= outcomes[-1]:
                continue
            cell = np.argwhere((values < outcomes[0]) | (values > outcomes[-1]))[0]
            support, hint = Support(outcomes[0], outcomes[-1], discrete=True), ""
            if variable.categories:
                seen = data[name].levels
                labels = list(seen) if len(seen) == len(outcomes) else "[...]"
                hint = f" Its outcomes count from 0: give the story levels={{{name!r}: {labels}}}."
            raise DataError(
                f"{data[name].describe(tuple(map(int, cell)))}, which is outside the support of "
                f"{variable.family}: {support}.{hint}"
            )

    def check_covariates(self, params: Any) -> None:
        """Raise if the only rows that fail are those with an infinite covariate."""
        data = self.inputs.data
        infinite: dict[str, Any] = {}
        for name in (name for name, coded in self.trace.reads if not coded):
            values = self.inputs.arrays.get(key(name, "value"))
            if isinstance(values, np.ndarray) and values.dtype == float and np.isinf(values).any():
                infinite[name] = np.isinf(values).reshape(self.count, -1).any(axis=1)
        bad = self._bad_rows(params) if infinite else np.zeros(0, int)
        if 0 < len(bad) < self.count and np.all(sum(rows[bad] for rows in infinite.values())):
            name = next(name for name, rows in infinite.items() if rows[bad[0]])
            cell = np.argwhere(np.isinf(data[name].values[bad[:1]]))[0][1:]
            raise DataError(
                f"{data[name].describe((int(bad[0]), *map(int, cell)))}, which the story cannot "
                "compute with. Is it the log of 0, or a division by 0? Mend it, or leave such rows "
                f"out ({len(bad):,} here)."
            )

    def check_fixed(self, params: Any) -> None:
        """Raise for a variable that values fixed on the edge of their range leave undefined."""
        layout = self.trace.layout
        on_edge = (layout.fixed == layout.low) | (layout.fixed == layout.high)
        for name in self.program.plan.terms if on_edge.any() else ():
            blocks = [layout.blocks[own].scalars for own in self.trace.parameters[name]]
            scalars = [i for own in blocks for i in range(own.start, own.stop) if on_edge[i]]
            variable = self.trace.variables[name]
            if not scalars or variable.role != "latent" or variable.normal:
                continue
            tables = dict(zip(self.program.scopes, self._inspect(params, 0)[1], strict=True))
            if np.isnan(tables[name]).all():
                fixed = listing(f"{layout.names[i]} at {layout.fixed[i]:g}" for i in scalars)
                raise ModelError(
                    f"fixing {fixed} leaves the {variable.family} of the latent {name!r} "
                    "undefined. If it is not to vary, write the story without that latent."
                )

    def explain(self, params: Any, *, edges_only: bool = False) -> None:
        """Raise for the first row whose log-likelihood is not finite."""
        if not edges_only:
            self.check_covariates(params)
        bad = self._bad_rows(params)
        faults = [
            fault
            for row in bad[:: max(1, len(bad) // 3)]
            if (fault := self._fault(params, int(row), edges_only))
        ]
        if faults:
            raise min(faults, key=lambda fault: fault[0])[1]

    def _inspect(self, params: Any, row: int) -> tuple[dict[str, Any], list[Any], dict[str, Any]]:
        """One row's cells, its factors, and each variable's family and censoring flag."""
        cells = {
            cell: array[row] if isinstance(array, np.ndarray) else array[[row]].toarray()[0]
            for cell, array in self.inputs.arrays.items()
        }
        tables, declared = self.program.compiled(_inspect)(params, cells)
        return cells, tables, declared

    def _fault(self, params: Any, row: int, edges_only: bool) -> tuple[int, Exception] | None:
        """Why a row is impossible, with a rank that is lower the more exact the reason is."""
        data, (cells, tables, declared) = self.inputs.data, self._inspect(params, row)
        for name, table in zip(self.program.scopes, tables, strict=True):
            if np.isfinite(table).any() and not np.isnan(table).any():
                continue
            family, flag = declared.get(name, (None, None))
            if error := self._outside_support(name, family, cells, row, edges_only):
                return 0, error
            if edges_only:
                continue
            sources = [name, *self.trace.parents[name], *self.trace.flag_parents[name]]
            told = "; ".join(
                data[own].describe((row,))
                for own in sources
                if own in self.trace.present and not data[own].sparse
            )
            if flag is not None and not np.isin(flag, (0, 1)).all():
                return 0, DataError(
                    f"right_censored of {name!r} must be true or false, not {flag} ({told})"
                )
            if family is not None and (error := explain.argument_error(family)) is not None:
                where = f"row {self.origin[row]}{f' ({told})' if told else ''}"
                return 1, ModelError(f"for {name!r} in {where}, {error}")
            return 2, DataError(
                f"{name!r} has log-likelihood {np.max(table)} in row {self.origin[row]} at every "
                f"start tried ({told}). Check that the story can give these data, or give an init "
                "at which it can."
            )
        impossible = DataError(f"row {self.origin[row]} is impossible under the story")
        return None if edges_only else (3, impossible)

    def _outside_support(
        self, name: str, family: Any, cells: dict[str, Any], row: int, edges_only: bool
    ) -> ValueError | None:
        """The error for a row's value that its family cannot give, if it is one."""
        value, data = cells.get(key(name, "value")), self.inputs.data
        if family is None or value is None or name not in data or key(name, "upper") in cells:
            return None
        family = getattr(family, "emission", family)
        outside = ~np.asarray(family.support.contains(value))
        if family.support.ndim:
            outside = outside & np.all(cells.get(key(name, "seen"), True))
        if edges_only:
            outside = outside & np.asarray(family.support.reaches(value))
        for cell in np.argwhere(
            outside.reshape(outside.shape[-value.ndim :] if value.ndim else ())
        ):
            return explain.support_error(family, data[name].describe((row, *map(int, cell))))
        return None


def _inspect(
    program: RowProgram, params: Any, cells: dict[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """One row's factors, and the family and censoring flag of each of its draws."""
    replay = Replay(program.trace, params, program.complete(cells))
    declared = {name: (family, replay.flags[name]) for name, family in replay.arguments.items()}
    return [factor.table for factor in program.factors(params, cells)], declared
