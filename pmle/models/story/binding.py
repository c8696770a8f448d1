"""Check the rows that a story is to be fitted to, and pack those that count."""

import contextlib
from typing import TYPE_CHECKING, Any

import numpy as np

from pmle.data.binding import Binding
from pmle.data.dataset import Dataset, absent_error
from pmle.data.folding import fold
from pmle.errors import DataError, EmptyError
from pmle.models.problem import Problem
from pmle.models.story import sufficient
from pmle.models.story.inputs import RowInputs, row_count
from pmle.models.story.integral.accuracy import Quadrature
from pmle.models.story.integral.units import PackedUnits
from pmle.models.story.rows import PackedRows
from pmle.models.story.sources import GroupedRows, StoryRows
from pmle.models.story.trace import StoryTrace

if TYPE_CHECKING:
    from pmle.models.story.definition import StoryDefinition

_WEIGHTED_UNITS = "Each weight counts a whole unit, with latents of its own each time."


def require_columns(trace: StoryTrace, data: Dataset) -> None:
    """Raise if the data lack a column of the story."""
    for name in trace.looked_for:
        if name not in data:
            error = absent_error(name, data.names)
            hint = (
                f" If it is never seen, fit story.hide({name!r})."
                if name in trace.variables
                else ""
            )
            raise DataError(f"{error}{hint}")
    if not trace.present:
        raise DataError(f"{trace.model.name} reads no column, so there is nothing to fit it to")


def bind(story: "StoryDefinition", given: Dataset, binding: Binding) -> Problem:
    """Check the data, leave out the rows that do not count, and pack the others."""
    trace, data = story.read(given)
    require_columns(trace, data)
    count = given_rows = row_count(data, trace.present)
    weights, drop = binding.read_weights(given, count, "row"), binding.missing == "drop"
    if weights is not None and not weights.all():
        data, weights = data.take(trace.present, np.flatnonzero(weights)), weights[weights != 0]
        count = len(weights)
    shared = any(variable.per for variable in trace.variables.values())
    if (drop or shared) and len(kept := _kept(trace, data, count, drop, shared)) < count:
        columns = {name: data[name].take(kept) for name in trace.present}
        data = Dataset({name: own.compact() if drop else own for name, own in columns.items()})
        trace, count = story.trace(data), len(kept)
        weights = None if weights is None else weights[kept]

    rows, counts = None, weights
    if not (shared or binding.sampling) and (
        folded := fold([data[name] for name in trace.present], weights)
    ):
        # An error must name a row of the user's, so it is left for the unfolded rows to raise.
        with contextlib.suppress(DataError):
            short = Dataset({column.name: column for column in folded[0]})
            rows, counts = (
                PackedRows(trace, RowInputs(trace, short, len(folded[1])), folded[1]),
                folded[1],
            )
    rows = rows or PackedRows(trace, RowInputs(trace, data, count), weights)
    seen = np.broadcast_to(rows.inputs.informative, rows.count)
    if not seen.any():
        raise EmptyError(f"the data are empty: nothing that {story.name} draws is seen in any row")
    n_obs = float(np.count_nonzero(seen) if counts is None else binding.count(counts) @ seen)
    doubtful = binding.is_doubtful(weights)
    common: dict[str, Any] = {"data": data, "given": given, "given_rows": given_rows}
    common |= {"trace": trace, "weights": weights, "packed_rows": rows}
    if not rows.inputs.plan.integrated:
        summary = sufficient.summary(trace, rows.inputs, counts)
        parts = tuple(part for _, part in rows.pieces) if summary is None else (summary,)
        source = StoryRows(parts=parts, **common)
        return Problem(trace.model, rows.program, source, n_obs, binding, doubtful)
    grouped = PackedUnits(rows, counts)
    counts_units = weights is not None and rows.inputs.groups and not binding.sampling
    integral = Quadrature(grouped, story.quadrature, (_WEIGHTED_UNITS,) if counts_units else ())
    program = integral.program(story.quadrature or (story.points if integral.choices else 1))
    source = GroupedRows(parts=tuple(grouped.parts), integral=integral, **common)
    return Problem(trace.model, program, source, n_obs, binding, doubtful)


def _kept(trace: StoryTrace, data: Dataset, count: int, drop: bool, shared: bool) -> np.ndarray:
    """The rows to fit. One that shows nothing must not make up a unit, or join two."""
    cells, kept = RowInputs(trace, data, count, drop=True), np.ones(count, bool)
    if shared and cells.informative.any():
        kept &= cells.informative
    if drop and cells.dropped is not None:
        kept &= ~cells.dropped
    if not kept.any():
        raise EmptyError("every row lacks something that it needs, so the data are empty")
    return np.flatnonzero(kept)
