"""Find out why a row's log-likelihood is not finite, and raise an error that names the cause."""

import enum

import numpy as np
from jax import Array

from pmle.dist import Distribution, Support
from pmle.errors import DataError, ModelError, listing
from pmle.models import explain
from pmle.models.story.packed.inputs import describe_row
from pmle.models.story.packed.packing import PackedRows
from pmle.models.story.program import RowProgram
from pmle.models.story.variables import Cells, key
from pmle.numerics.arrays import Params

_ROWS_EXAMINED = 3
"""About this many of the failing rows are examined, evenly spaced, since each takes a call."""

Declarations = dict[str, tuple[Distribution | None, Array | None]]
"""Each variable's family and censoring flag in one row."""


class _Cause(enum.IntEnum):
    """What an error blames. The least, which is the most specific, is the one to report."""

    CELL = enum.auto()
    ARGUMENT = enum.auto()
    VARIABLE = enum.auto()
    ROW = enum.auto()


def check_outcomes(rows: PackedRows) -> None:
    """Raise for a value that a finite variable can never take."""
    data = rows.inputs.data
    for name, variable in rows.trace.variables.items():
        values, outcomes = rows.inputs.arrays.get(key(name, "value")), variable.outcomes
        if outcomes is None or variable.censored or not isinstance(values, np.ndarray):
            continue
        if (missing := data[name].missing) is not None:
            values = np.where(missing, outcomes[0], values)
        if not rows.count or (outcomes[0] <= values.min() and values.max() <= outcomes[-1]):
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


def check_covariates(rows: PackedRows, params: Params) -> None:
    """Raise if some rows fail, and every one of those has an infinite covariate."""
    data = rows.inputs.data
    infinite: dict[str, np.ndarray] = {}
    for name in (name for name, coded in rows.trace.reads if not coded):
        values = rows.inputs.arrays.get(key(name, "value"))
        if isinstance(values, np.ndarray) and values.dtype == float and np.isinf(values).any():
            infinite[name] = np.asarray(np.isinf(values).reshape(rows.count, -1).any(axis=1))
    bad = _failing(rows, params) if infinite else np.zeros(0, int)
    if 0 < len(bad) < rows.count and np.all(sum(mask[bad] for mask in infinite.values())):
        name = next(name for name, mask in infinite.items() if mask[bad[0]])
        element = np.argwhere(np.isinf(data[name].values[bad[:1]]))[0][1:]
        raise DataError(
            f"{data[name].describe((int(bad[0]), *map(int, element)))}, which the story cannot "
            "compute with. Is it the log of 0, or a division by 0? Mend it, or leave such rows "
            f"out ({len(bad):,} here)."
        )


def check_fixed(rows: PackedRows, params: Params) -> None:
    """Raise for a latent that is undefined because a parameter is fixed on a bound."""
    trace, layout = rows.trace, rows.trace.layout
    on_edge = (layout.fixed == layout.low) | (layout.fixed == layout.high)
    for name in rows.program.plan.terms if on_edge.any() else ():
        spans = [layout.blocks[parameter].scalars for parameter in trace.parameters[name]]
        scalars = [i for span in spans for i in range(span.start, span.stop) if on_edge[i]]
        variable = trace.variables[name]
        # A normal latent is well defined even at a scale of 0.
        if not scalars or variable.role != "latent" or variable.normal:
            continue
        _, tables, _ = _inspect(rows, params, 0)
        if np.isnan(tables[name]).all():
            fixed = listing(f"{layout.names[i]} at {layout.fixed[i]:g}" for i in scalars)
            raise ModelError(
                f"fixing {fixed} leaves the {variable.family} of the latent {name!r} "
                "undefined. If it is not to vary, write the story without that latent."
            )


def explain_rows(rows: PackedRows, params: Params, *, edges_only: bool = False) -> None:
    """Raise the most specific error for a few rows whose log-likelihood is not finite.

    With `edges_only`, raise only for a value that lies on an open end of its support.
    """
    if not edges_only:
        check_covariates(rows, params)
    bad = _failing(rows, params)
    examined = bad[:: max(1, len(bad) // _ROWS_EXAMINED)]
    faults = [fault for row in examined if (fault := _fault(rows, params, int(row), edges_only))]
    if faults:
        raise min(faults, key=lambda fault: fault[0])[1]


def _failing(rows: PackedRows, params: Params) -> np.ndarray:
    """The rows whose terms are not finite, apart from those that follow another such."""
    bad = ~np.isfinite(rows.terms(params))
    if not rows.inputs.plan.links:
        return np.flatnonzero(bad)
    sequences = rows.inputs.sequences
    in_order = sequences.in_order[bad[sequences.in_order]]
    return in_order[np.unique(sequences.codes[in_order], return_index=True)[1]]


def _inspect(
    rows: PackedRows, params: Params, row: int
) -> tuple[dict[str, np.ndarray], dict[str, Array], Declarations]:
    """One row's cells, the table of each of its factors, and its declarations."""
    cells = {
        cell: array[row] if isinstance(array, np.ndarray) else array[[row]].toarray()[0]
        for cell, array in (rows.inputs.arrays | rows.pasts(params)).items()
    }
    tables, declarations = rows.program.compiled(_evaluate)(params, cells)
    return cells, dict(zip(rows.program.scopes, tables, strict=True)), declarations


def _evaluate(
    program: RowProgram, params: Params, cells: Cells
) -> tuple[list[Array], Declarations]:
    replay = program.replay(params, cells)
    declarations = {name: (family, replay.flags[name]) for name, family in replay.declared.items()}
    return [factor.table for factor in program.factors(params, cells)], declarations


def _fault(
    rows: PackedRows, params: Params, row: int, edges_only: bool
) -> tuple[_Cause, Exception] | None:
    """The error for the first variable whose factor makes this row impossible."""
    trace, data, origin = rows.trace, rows.inputs.data, rows.origin[row]
    cells, tables, declarations = _inspect(rows, params, row)
    for name, table in tables.items():
        if np.isfinite(table).any() and not np.isnan(table).any():
            continue
        family, flag = declarations.get(name, (None, None))
        exact = key(name, "value") in cells and key(name, "upper") not in cells
        if family is not None and exact and name in data:
            # A hidden Markov model's values are judged one step at a time.
            family_of_value = getattr(family, "emission", family)
            for element in _outside(family_of_value.support, name, cells, edges_only):
                where = data[name].describe((row, *map(int, element)))
                value = cells[key(name, "value")][tuple(element)]
                return _Cause.CELL, explain.support_error(family_of_value, where, value)
        if edges_only:
            continue
        columns = [column for column in (name, *trace.all_parents(name)) if column in trace.present]
        shown = describe_row(data, columns, row)
        if flag is not None and not np.isin(flag, (0, 1)).all():
            return _Cause.CELL, DataError(
                f"right_censored of {name!r} must be true or false, not {flag} ({shown})"
            )
        if family is not None and (error := explain.argument_error(family)) is not None:
            where = f"row {origin}{f' ({shown})' if shown else ''}"
            return _Cause.ARGUMENT, ModelError(f"for {name!r} in {where}, {error}")
        return _Cause.VARIABLE, DataError(
            f"{name!r} has log-likelihood {np.max(table)} in row {origin} at every "
            f"start tried ({shown}). Check that the story can give these data, or give an init "
            "at which it can."
        )
    impossible = DataError(f"row {origin} is impossible under the story")
    return None if edges_only else (_Cause.ROW, impossible)


def _outside(
    support: Support, name: str, cells: dict[str, np.ndarray], edges_only: bool
) -> np.ndarray:
    """The positions of those elements of a row's value that lie outside the support."""
    value = cells[key(name, "value")]
    outside = ~np.asarray(support.contains(value))
    if support.ndim:
        outside = outside & np.all(cells.get(key(name, "seen"), True))
    if edges_only:
        outside = outside & np.asarray(support.reaches(value))
    return np.argwhere(outside.reshape(outside.shape[-value.ndim :] if value.ndim else ()))
