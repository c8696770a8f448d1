"""Continue fitted sequences along simulated paths.

Each path starts from one draw of all that is unseen at a sequence's end: its shared latents and the
last state of its chain. The parameters are taken as known.
"""

import dataclasses

import numpy as np
from scipy.special import softmax

from pmle.data.column import Column, end_to_end
from pmle.data.dataset import Dataset, absent_error
from pmle.data.labels import lookup_key, positions
from pmle.errors import DataError, ModelError
from pmle.models.story.integral.effects import Effects
from pmle.models.story.packed.cells import by_row
from pmle.models.story.packed.inputs import RowInputs, row_count
from pmle.models.story.packed.packing import PackedRows
from pmle.models.story.queries import posterior, sampling
from pmle.models.story.queries.posterior import Posterior
from pmle.models.story.queries.query import Query
from pmle.models.story.recording import SAMPLING
from pmle.models.story.sequence import ordering, recursion
from pmle.models.story.sequence.history import Points, along_points
from pmle.models.story.sequence.links import Context
from pmle.models.story.sequence.ordering import Sequences
from pmle.models.story.trace import StoryTrace
from pmle.models.story.variables import FIRST, Variable, key
from pmle.numerics.arrays import Params

_BATCH_SEQUENCES = 64
"""The ends of this many sequences are found at a time, which bounds the memory."""


def forecast(
    fitted: PackedRows,
    params: Params,
    known: Effects | None,
    name: str,
    future: int | Dataset,
    paths: int,
    seed: int,
) -> Posterior:
    """A variable's distribution in some more steps of each sequence, or in a table of new rows."""
    past, rng = fitted.inputs.sequences, np.random.default_rng(seed % 2**64)
    _require_lasting_latents(fitted)
    data, origins, sequences = _future_rows(fitted, future)
    is_ready = ~_lacks_given_rows(fitted)[origins]
    if not is_ready.any():
        raise DataError(
            "no sequence here can be forecast: each ends, or has a gap, within the rows that "
            "condition_on takes as given"
        )
    if not is_ready.all():
        data, origins = data.take(data.names, np.flatnonzero(is_ready)), origins[is_ready]
        sequences = Sequences(np.unique(origins, return_inverse=True)[1], sequences.steps[is_ready])
    steps, count = past.lengths[origins] + sequences.steps, len(origins)
    if (is_blank := _blank_ends(fitted)).any():
        # The paths begin in those rows, whose draws are simulated like the later ones.
        trace, table = fitted.trace, fitted.inputs.data
        kept = np.flatnonzero(~is_blank)
        blank = np.flatnonzero(is_blank & np.isin(past.codes, origins))
        data = Dataset({n: end_to_end([data[n], table[n].take(blank)]) for n in data.names})
        origins, steps = np.append(origins, past.codes[blank]), np.append(steps, past.steps[blank])
        sequences = Sequences(np.unique(origins, return_inverse=True)[1], steps)
        fitted = PackedRows(RowInputs(trace, table.take(trace.present, kept), len(kept)))
    trace = fitted.trace.model.trace(data, SAMPLING)
    rows = sampling.covariate_rows(trace, data, len(origins), Context(sequences, steps))
    starts = _starts(fitted, params, known, np.unique(origins), paths, rng)
    cells = {key(FIRST, "resumed"): sequences.steps == 0}
    cells |= {sampling.PATH + cell: values[sequences.codes] for cell, values in starts.items()}
    for latent in (variable for variable in trace.variables.values() if variable.shared):
        cells[key(latent.name, "given")] = np.ones(len(origins), bool)
    rows.inputs.arrays |= cells
    draws = sampling.draw(PackedRows(rows.inputs), params, rng.integers(2**62, size=paths))
    result = posterior.of_samples(trace, name, draws[name][:count])
    return posterior.among_unknown(result, is_ready, trace.variables[name].shape)


def _carried_draws(trace: StoryTrace) -> list[Variable]:
    carried = {name for carry in trace.carries for name in trace.parents[carry]}
    return [v for v in trace.variables.values() if v.role == "draw" and v.name in carried]


def _lacks_given_rows(fitted: PackedRows) -> np.ndarray:
    """The sequences that have no modelled row, nor all the given values that one would need."""
    inputs, sequences = fitted.inputs, fitted.inputs.sequences
    is_complete = np.broadcast_to(inputs.given, inputs.count)
    for draw in _carried_draws(fitted.trace):
        if (missing := inputs.data[draw.name].missing) is not None:
            is_complete = is_complete & ~by_row(missing, np.any)
    complete, modelled = (
        np.bincount(sequences.codes, np.broadcast_to(rows, inputs.count))
        for rows in (is_complete, inputs.informative)
    )
    return (complete < fitted.trace.model.sequencing.condition_on) & (modelled == 0)


def _blank_ends(fitted: PackedRows) -> np.ndarray:
    """The last rows of sequences in which nothing is seen, if their draws cannot be summed over."""
    inputs, trace = fitted.inputs, fitted.trace
    has_memory = any(set(trace.parents[carry]) & set(trace.carries) for carry in trace.carries)
    if not any(has_memory or draw.outcomes is None for draw in _carried_draws(trace)):
        return np.zeros(inputs.count, bool)
    sequences = inputs.sequences
    return ~sequences.up_to(inputs.informative | inputs.given | (sequences.steps == 0))


def _require_lasting_latents(fitted: PackedRows) -> None:
    """Raise for a shared latent whose value in a sequence's next row may be a new one."""
    inputs = fitted.inputs
    for latent in (variable for variable in fitted.trace.variables.values() if variable.shared):
        groups = inputs.groups.get(key(latent.per or "", "group"))
        if latent.along or (
            groups is not None and (groups != groups[inputs.sequences.before]).any()
        ):
            raise ModelError(
                f"forecast keeps each sequence's effects, but {latent.name!r} varies within one: "
                "use fit.posterior on the new rows"
            )


def _future_rows(
    fitted: PackedRows, future: int | Dataset
) -> tuple[Dataset, np.ndarray, Sequences]:
    """The new rows, the fitted sequence that each continues, and their own sequences.

    Rows that name no sequence continue every one. They all stay in their sequences' groups.
    """
    trace, data, past = fitted.trace, fitted.inputs.data, fitted.inputs.sequences
    model, (sequence, order) = trace.model, dataclasses.astuple(trace.model.sequencing)[:2]
    table = model.conformed(Dataset({}) if isinstance(future, int) else future)
    names = [name for name in trace.present if name in table and name not in trace.variables]
    count = future if isinstance(future, int) else row_count(table, names or table.names[:1])
    if sequence is not None and sequence in table:
        rows, origins = np.arange(count), _continued(data, past, table, sequence)
    else:
        rows, origins = np.tile(np.arange(count), past.count), np.arange(past.count).repeat(count)
    columns = {name: table[name].take(rows) for name in names}
    for name in trace.unit_columns:
        last = data[name].take(past.last_rows[origins])
        if name in columns and (columns[name].as_given() != last.as_given()).any():
            raise DataError(f"each sequence must stay in its group of {name!r} in a forecast")
        columns[name] = last
    read = set().union(*trace.parents.values())
    for name in (name for name in trace.covariates if name in read - columns.keys()):
        if not isinstance(future, int):
            raise absent_error(name, table.names)
        raise DataError(
            f"the story reads the column {name!r}, so forecast needs a table of the future rows in "
            "place of a number of steps"
        )
    if order is None or order not in table:
        return Dataset(columns), origins, Sequences(np.unique(origins, return_inverse=True)[1])
    rows_data = Dataset(columns | {order: _on_same_scale(columns[order], data[order])})
    sequences = ordering.read_sequences(model, rows_data, len(rows))
    assert sequences.times is not None and past.times is not None
    for row in np.flatnonzero(sequences.times <= past.times[past.last_rows[origins]])[:1]:
        raise DataError(
            f"{rows_data[order].describe((int(row),))}, which is not after the last fitted row"
            f"{ordering.describe(model, rows_data, row)}"
        )
    return rows_data, origins, sequences


def _on_same_scale(future: Column, past: Column) -> Column:
    """The future rows' column of order, in a form that can be compared with the fitted rows'."""
    if future.missing is not None:
        return future
    if (sort := ordering.sort_of_time(past)) != ordering.sort_of_time(future):
        raise DataError(f"{future.describe((0,))}, but it held {sort} in the fit")
    if sort != "text" or not past.ordered:
        return future
    levels = tuple(dict.fromkeys([*past.levels, *(future.levels if future.ordered else ())]))
    return dataclasses.replace(future, values=future.codes(levels), labels=levels, ordered=True)


def _continued(data: Dataset, past: Sequences, table: Dataset, sequence: str) -> np.ndarray:
    """The fitted sequence that each row of a table names."""
    column, known = table[sequence], positions(data[sequence].take(past.first_rows).as_given())
    found = np.array([known.get(lookup_key(label), -1) for label in column.levels])[column.groups()]
    for row in np.flatnonzero(found < 0)[:1]:
        raise DataError(
            f"{column.describe((int(row),))}, which is not a fitted sequence. To begin a new one, "
            "use sample."
        )
    return found


def _starts(
    fitted: PackedRows,
    params: Params,
    known: Effects | None,
    chosen: np.ndarray,
    paths: int,
    rng: np.random.Generator,
) -> Points:
    """For these sequences and each path: what the last row leaves, and the shared latents."""
    trace, past = fitted.trace, fitted.inputs.sequences
    shared = [variable.name for variable in trace.variables.values() if variable.shared]
    context = Context(past, past.steps, continues=np.isin(past.codes, chosen))
    query = Query(
        trace, params, fitted.inputs.data, fitted.count, known, wanted=shared, context=context
    )
    links, batches = query.rows.inputs.plan.links, []
    functions = [recursion.left, recursion.filtered][: bool(links) + bool(links.chain)]
    for start in range(0, len(chosen), _BATCH_SEQUENCES):
        last = past.last_rows[chosen[start : start + _BATCH_SEQUENCES]]
        points, logs, *results = along_points(query, last, *functions)
        logs = logs[..., None]
        if links.chain:
            logs = np.where(logs > -np.inf, logs + results[1], logs)
        shares = softmax(logs.reshape(len(last), -1), axis=1)
        picks = np.array([rng.choice(len(each), paths, p=each) for each in shares])
        row, (point, state) = np.arange(len(last))[:, None], np.divmod(picks, logs.shape[2])
        cells = [key(name, part) for name in shared for part in ("value", "coordinates")]
        drawn = {cell: points[cell][row, point] for cell in cells if cell in points}
        for cell, values in results[0].items() if links else ():
            drawn[cell] = values[row, point % values.shape[1], state]
        batches.append(drawn)
    return {cell: np.concatenate([batch[cell] for batch in batches]) for cell in batches[0]}
