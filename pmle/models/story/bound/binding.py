"""Join a story to the data that it is to be fitted to, which makes a `Problem`."""

import contextlib
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from pmle.data.binding import Binding
from pmle.data.dataset import Dataset, absent_error
from pmle.data.folding import fold
from pmle.errors import DataError, EmptyError, ModelError
from pmle.models.hosts import Hosts
from pmle.models.problem import Problem
from pmle.models.program import Program
from pmle.models.story.bound.counting import rows_that_count
from pmle.models.story.bound.grouped import GroupedRows
from pmle.models.story.bound.sources import StoryRows
from pmle.models.story.integral.sparse import integral_of
from pmle.models.story.integral.units import PackedUnits
from pmle.models.story.packed import pooling, sufficient
from pmle.models.story.packed.inputs import RowInputs, row_count
from pmle.models.story.packed.packing import PackedRows
from pmle.models.story.sequence.ordering import read_sequences, require_one_weight
from pmle.models.story.trace import StoryTrace

if TYPE_CHECKING:
    from pmle.models.story.definition import StoryDefinition

_WEIGHTED_UNITS = "Each weight counts a whole unit, with latents of its own each time."


def require_columns(trace: StoryTrace, data: Dataset) -> None:
    """Raise if the data lack a column of the story."""
    for name in trace.looked_for:
        if name not in data:
            hint = f" If it is never seen, fit story.hide({name!r})." * (name in trace.variables)
            raise DataError(f"{absent_error(name, data.names)}{hint}")
    if not trace.present:
        raise DataError(f"{trace.model.name} reads no column, so there is nothing to fit it to")


def bind(story: "StoryDefinition", given: Dataset, binding: Binding) -> Problem:
    """Check the data, leave out the rows that do not count, and pack the others."""
    trace, data = story.read(given)
    require_columns(trace, data)
    if story.expected_rows is not None:
        require_independent_rows(trace)
        if _is_empty(trace, data, given, binding):
            return _without_rows(trace, data, given, binding)
    whole = data
    count = given_rows = row_count(data, trace.present)
    weights, drop = binding.read_weights(given, count, "row"), binding.missing == "drop"
    if trace.sequencing:
        require_whole_sequences(binding)
        require_one_weight(read_sequences(trace.model, data, count), weights, trace.model, data)
    if weights is not None and not weights.all():
        data, weights = data.take(trace.present, np.flatnonzero(weights)), weights[weights != 0]
        count = len(weights)
    may_drop = (drop or trace.group_columns) and not trace.sequencing
    if may_drop and len(kept := _kept_rows(trace, data, count, drop)) < count:
        columns = {name: data[name].take(kept) for name in trace.present}
        data = Dataset({name: col.compact() if drop else col for name, col in columns.items()})
        # The rows that are left may have fewer levels, so the story is traced for them again.
        # A place or a time keeps its position among the levels even so.
        alongs = {variable.along for variable in trace.variables.values() if variable.along}
        story = story.with_levels(whole, alongs & trace.model.levels.keys())
        trace, count = story.trace(data), len(kept)
        weights = None if weights is None else weights[kept]
    trace = learnt_trace(trace, data, weights, binding)

    is_grouped = trace.group_columns or trace.sequencing
    folded = None if is_grouped or binding.sampling else _folded(trace, data, weights)
    rows = folded or PackedRows(RowInputs(trace, data, count), weights)
    seen, counts = np.broadcast_to(rows.inputs.informative, rows.count), rows.weights
    if not seen.any():
        raise EmptyError(f"the data are empty: nothing that {story.name} draws is seen in any row")
    n_obs = float(np.count_nonzero(seen) if counts is None else binding.count(counts) @ seen)

    program: Program = rows.program
    make_source: Callable[..., StoryRows] = StoryRows
    if rows.inputs.plan.integrated:
        units = PackedUnits(rows, counts)
        weighs_units = weights is not None and rows.inputs.groups and not binding.sampling
        notes = (_WEIGHTED_UNITS,) if weighs_units else ()
        restricted = bool(binding.reml or trace.model.smooths)
        integral = integral_of(units, story.quadrature, notes, for_reml=restricted)
        program = integral.program(story.quadrature or (story.points if integral.choices else 1))
        parts, make_source = units.parts, functools.partial(GroupedRows, integral=integral)
    elif program.is_extended or trace.sequencing:
        parts = tuple(part for _, part in rows.pieces)
    else:
        summary = sufficient.summary(rows.inputs, counts) or pooling.pooled(rows, counts)
        parts = tuple(part for _, part in rows.pieces) if summary is None else (summary,)
    source = make_source(
        data=data,
        given=given,
        parts=parts,
        trace=trace,
        weights=weights,
        given_rows=given_rows,
        packed_rows=rows,
    )
    return Problem(trace.model, program, source, n_obs, binding, binding.is_doubtful(weights))


def require_independent_rows(trace: StoryTrace) -> None:
    """Raise if the rows of an extended likelihood depend on one another."""
    if trace.sequencing:
        raise ModelError("expected_rows counts independent rows, but these follow one another")
    for variable in (variable for variable in trace.variables.values() if variable.shared):
        raise ModelError(
            f"expected_rows counts independent rows, but these share the latent {variable.name!r}. "
            "Make it a parameter with a prior."
        )


def require_whole_sequences(binding: Binding) -> None:
    """Raise for an option that would take rows out of sequences."""
    if binding.missing == "drop":
        raise ModelError(
            'missing="drop" would join the rows on either side of a gap in a sequence. If that is '
            "what you mean, take those rows out of the table."
        )


def _is_empty(trace: StoryTrace, data: Dataset, given: Dataset, binding: Binding) -> bool:
    """Whether there are no rows, or none with a weight."""
    if not any(data[name].values.shape[0] for name in trace.present):
        return True
    try:
        binding.read_weights(given, row_count(data, trace.present), "row")
    except EmptyError:
        return True
    return False


def _without_rows(trace: StoryTrace, data: Dataset, given: Dataset, binding: Binding) -> Problem:
    """The problem of an extended likelihood that has seen no row, which is a result too."""
    if trace.model.needs_rows:
        raise EmptyError("the data are empty, and a formula needs rows to learn from")
    data = data.take(trace.present, np.arange(0))
    # With no rows there is nothing to integrate, so any continuous latents are held.
    latents = (v.name for v in trace.variables.values() if v.role == "latent" and not v.discrete)
    rows = PackedRows(RowInputs(trace, data, 0, held=dict.fromkeys(latents)))
    parts = tuple(part for _, part in rows.pieces)
    source = StoryRows(
        data=data,
        given=given,
        parts=parts,
        trace=trace,
        weights=None,
        given_rows=0,
        packed_rows=rows,
    )
    return Problem(trace.model, rows.program, source, 0.0, binding, False)


def learnt_trace(
    trace: StoryTrace, data: Dataset, weights: np.ndarray | None, binding: Binding
) -> StoryTrace:
    """The trace of the story whose formulas have learnt from these rows, if they had not yet."""
    if not trace.model.needs_rows:
        return trace
    rows = rows_that_count(trace, lambda: [(data, weights)], binding, Hosts())
    return trace.model.learnt_from(rows).trace(data)


def _kept_rows(trace: StoryTrace, data: Dataset, count: int, drop: bool) -> np.ndarray:
    """The rows to fit. A row in which nothing is seen must not make up a unit, or join two."""
    inputs, kept = RowInputs(trace, data, count, drop=True), np.ones(count, bool)
    if trace.group_columns and inputs.informative.any():
        kept &= inputs.informative
    if drop and inputs.dropped is not None:
        kept &= ~inputs.dropped
    if not kept.any():
        raise EmptyError("every row lacks something that it needs, so the data are empty")
    return np.flatnonzero(kept)


def _folded(trace: StoryTrace, data: Dataset, weights: np.ndarray | None) -> PackedRows | None:
    """The distinct rows, each weighted by its count, or None if folding them does not help."""
    if folded := fold([data[name] for name in trace.present], weights):
        columns, counts = folded
        # An error must name one of the user's rows, so it is left for the unfolded rows to raise.
        with contextlib.suppress(DataError):
            distinct = Dataset({column.name: column for column in columns})
            return PackedRows(RowInputs(trace, distinct, len(counts)), counts)
    return None
