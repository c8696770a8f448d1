"""Queries about rows in sequences, given the rows before them.

If all that passes from row to row is known, each row gets its previous values as cells and is
answered like any other. Otherwise those values join the points of the row's posterior, which
then run over the shared latents and the previous state of the chain.
"""

import copy
import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Mapping
from typing import TypedDict, Unpack

import jax
import numpy as np
from jax import Array
from scipy.special import log_softmax

from pmle.data.dataset import Dataset
from pmle.errors import DataError
from pmle.models.pieces import gather, over_chunks
from pmle.models.problem import Part
from pmle.models.story.integral.effects import Effects
from pmle.models.story.packed import chunking
from pmle.models.story.packed.inputs import RowInputs
from pmle.models.story.packed.packing import PackedRows
from pmle.models.story.program import RowProgram
from pmle.models.story.queries.query import Query
from pmle.models.story.sequence import recursion
from pmle.models.story.sequence.links import NO_LINKS, Context
from pmle.models.story.sequence.ordering import read_sequences
from pmle.models.story.trace import StoryTrace
from pmle.models.story.variables import Variable, key
from pmle.numerics.arrays import Params, PyTree

Points = dict[str, np.ndarray]
"""Cells with the rows on axis 0 and their points on axis 1."""


class _Options(TypedDict, total=False):
    """The options that `Query` and `RowInputs` both take."""

    held: Mapping[str, np.ndarray | None] | None
    shown: Collection[str]
    groups: Mapping[str, np.ndarray] | None


def ask(
    trace: StoryTrace,
    params: Params,
    data: Dataset,
    count: int,
    known: Effects | None,
    *,
    wanted: Collection[str] = (),
    needs: Collection[str] = (),
    hidden: Collection[str] = (),
    among: np.ndarray | None = None,
    **options: Unpack[_Options],
) -> Query:
    """The `Query` of these arguments, for a story of any kind. `among` picks some of the rows."""
    query = functools.partial(Query, trace, params, data, count, known, **options)
    if not trace.sequencing:
        assert among is None
        return query(wanted=wanted, needs=needs, hidden=hidden)
    asked = np.True_ if among is None else np.isin(np.arange(count), among)
    sequences = read_sequences(trace.model, data, count)
    context = Context(sequences, sequences.steps, pasts={}, asked=asked)
    read = functools.partial(RowInputs, trace, data, count, **options)
    alone = read(wanted=wanted, needs=needs, ignored=hidden, context=context)
    whole = dataclasses.replace(context, pasts=None, reads=alone.pasts_read())
    latents = [name for name in (*wanted, *alone.plan.integrated) if _is_latent(trace, name)]
    history = read(wanted=latents, context=whole)
    if not history.plan.links.are_hidden:
        context = dataclasses.replace(context, pasts=PackedRows(history).pasts(params))
        return query(wanted=wanted, needs=needs, hidden=hidden, context=context)
    if wanted and all(_is_latent(trace, name) for name in wanted):
        smoothed = query(wanted=latents, context=whole)
        is_shared = all(trace.variables[name].shared for name in wanted)
        return smoothed if is_shared or not history.plan.links.chain else _Smoothed(smoothed)
    for name in set(alone.plan.integrated) - set(history.plan.integrated):
        raise DataError(
            f"{name!r} cannot be inferred from the rest of its row while something unseen passes "
            "from row to row: leave out the columns that depend on it, or use residuals"
        )
    return _OneStepAhead(query(wanted=latents, hidden=hidden, context=whole), alone)


def given_rows(trace: StoryTrace, variable: Variable, data: Dataset, count: int) -> np.ndarray:
    """The rows in which `condition_on` takes a variable as given, so that it has no model."""
    if not trace.sequencing or not trace.sequencing.condition_on or variable.role != "draw":
        return np.zeros(count, bool)
    return read_sequences(trace.model, data, count).steps < trace.sequencing.condition_on


def _is_latent(trace: StoryTrace, name: str) -> bool:
    return trace.variables[name].role == "latent"


def along_points(query: Query, rows: np.ndarray, *functions: Callable[..., PyTree]) -> list[PyTree]:
    """For some rows of a query on whole sequences: their points, and `recursion`'s results there.

    The list has the points' cells, their log-weights, and then a result for each function.
    """
    sequences = query.rows.inputs.sequences
    members = np.sort(sequences.rows_of(np.unique(sequences.codes[rows])))
    is_moved = query.rows.inputs.plan.links.are_hidden
    points, logs = query.points(members if is_moved else rows)
    results = [
        query.rows.along_sequences(function, query.params, members, points if is_moved else {})
        for function in functions
    ]
    pick = functools.partial(jax.tree.map, lambda x: x[np.searchsorted(members, rows)])
    return [*(pick([points, logs]) if is_moved else [points, logs]), *pick(results)]


def _flat(points: Points, logs: np.ndarray) -> tuple[Points, np.ndarray]:
    """Join all the axes of the log-weights but the first. The cells broadcast against those."""

    def flat(array: np.ndarray) -> np.ndarray:
        of_value = array.shape[logs.ndim :]
        return np.broadcast_to(array, logs.shape + of_value).reshape(len(logs), -1, *of_value)

    return {cell: flat(array) for cell, array in points.items()}, flat(logs)


class _WithPasts(Query):
    """Independent rows whose points hold previous values, from a query on whole sequences."""

    def __init__(self, history: Query, inputs: RowInputs, states: int) -> None:
        vars(self).update(vars(history))
        self._history, self.rows = history, PackedRows(inputs)
        self.asking = self.asked
        self.shape = (*history.shape[:2], history.shape[2] * states)
        self.row_cost = math.ceil(history.rows.count / inputs.count)


class _OneStepAhead(_WithPasts):
    """Each row given the rows before it, and the rest of its own."""

    def __init__(self, history: Query, inputs: RowInputs) -> None:
        self._of_rows = np.zeros(inputs.count, int)
        super().__init__(history, inputs, history.rows.program.states)
        self._of_rows[self.asking] = history.asking

    def points(self, rows: np.ndarray) -> tuple[Points, np.ndarray]:
        history = self._history
        before = history.rows.inputs.sequences.before[self._of_rows[rows]]
        functions = [recursion.left, recursion.filtered][: 1 + (history.rows.program.states > 1)]
        points, logs, left, *filtered = along_points(history, before, *functions)
        points = {cell: values[:, :, None] for cell, values in points.items()} | left
        if not filtered:
            return _flat(points, logs[..., None])
        # A first row has no previous state, so all of them are alike.
        is_first = history.rows.inputs.sequences.steps[self._of_rows[rows]] == 0
        states = np.where(is_first[:, None, None], 0.0, filtered[0])
        points, inputs = _flat(points, states)[0], self.rows.inputs
        if inputs.informative.any():
            arrays = {"cells": inputs.take(rows).arrays, "points": points}
            pieces = chunking.pack(arrays, None, len(rows), self.rows.program.cost * states[0].size)
            compiled = self.rows.program.compiled_for_few(_row_terms)
            terms = gather(pieces, functools.partial(compiled, self.params)).reshape(states.shape)
            states = np.where(states > -np.inf, states + terms, states)
        with np.errstate(invalid="ignore"):
            weights = logs[..., None] + log_softmax(states, axis=-1)
        return points, np.where(logs[..., None] > -np.inf, weights, -np.inf).reshape(len(rows), -1)


def _row_terms(program: RowProgram, params: Params, part: Part) -> Array:
    """The log-likelihood of each row at each of its points."""

    def of_row(row: PyTree) -> Array:
        return jax.vmap(lambda point: program.row_term(params, row["cells"] | point))(row["points"])

    return over_chunks(jax.vmap(of_row), part)


class _Smoothed(_WithPasts):
    """Each row given its whole sequence. Its points also run over its own state of the chain."""

    def __init__(self, history: Query) -> None:
        inputs = copy.copy(history.rows.inputs)
        plan, chain = inputs.plan, inputs.plan.links.chain
        inputs.plan = dataclasses.replace(
            plan,
            summed=tuple(name for name in plan.summed if name not in chain),
            integrated=plan.integrated + chain,
            links=NO_LINKS,
        )
        super().__init__(history, inputs, history.rows.program.states**2)

    def points(self, rows: np.ndarray) -> tuple[Points, np.ndarray]:
        history, program = self._history, self._history.rows.program
        points, logs, pairs = along_points(history, rows, recursion.smoothed)
        left = along_points(history, history.rows.inputs.sequences.before[rows], recursion.left)[2]
        points = {cell: values[:, :, None, None] for cell, values in points.items()}
        points |= {cell: values[:, :, :, None] for cell, values in left.items()}
        chain = program.plan.links.chain
        states = np.unravel_index(np.arange(program.states), [program.sizes[n] for n in chain])
        for name, index in zip(chain, states, strict=True):
            points[key(name, "value")] = program.values_of(name)[index][None, None, None]
        logs = logs[..., None, None]
        with np.errstate(divide="ignore", invalid="ignore"):
            return _flat(points, np.where(logs > -np.inf, logs + np.log(pairs), -np.inf))
