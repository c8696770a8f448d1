"""Split data by group, and stack the groups into batches of one shape."""

import contextlib
import dataclasses
import functools
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from pmle.data.binding import Binding
from pmle.data.column import Column
from pmle.data.dataset import Dataset, View
from pmle.errors import DataError
from pmle.fitting.many import batch
from pmle.models.definition import Definition
from pmle.models.pieces import bucket
from pmle.models.problem import Part, Parts, Problem
from pmle.models.program import Program
from pmle.models.story.packed.inputs import RowInputs
from pmle.models.story.packed.packing import PackedRows
from pmle.models.story.sequence.links import Context
from pmle.models.story.sequence.ordering import read_sequences, require_one_weight
from pmle.models.story.trace import StoryTrace

if TYPE_CHECKING:
    import pandas as pd

LARGEST_PADDED = 4096
"""A larger group has enough work in it to be fitted on its own."""


@dataclass(eq=False)
class Labels:
    """The groups' labels in sorted order, and the columns that they came from, if any."""

    by: Any
    names: tuple[str, ...] | None
    labels: list[Any]


class Grouping(Labels):
    """The groups that `by` forms, in sorted order, and the rows of each."""

    def __init__(self, data: Dataset, by: Any) -> None:
        named = (
            isinstance(by, list | tuple)
            and by
            and all(isinstance(n, str) and n in data for n in by)
        )
        if isinstance(by, str) or named:
            self.names = (by,) if isinstance(by, str) else tuple(by)
            columns = [data[name] for name in self.names]
        else:
            self.names, columns = None, [data.option(by, "by")]
        if len({column.values.shape for column in columns}) > 1 or not columns[0].values.size:
            raise DataError(
                "by must give one label for each row of the data, and they have none or "
                "differ in length"
            )
        levels = [sorted(column.levels) for column in columns]
        codes = [column.groups(known) for column, known in zip(columns, levels, strict=True)]
        keys = np.ravel_multi_index(codes, tuple(map(len, levels)))
        self.order = np.argsort(keys, kind="stable")
        keys = keys[self.order]
        self.starts = np.flatnonzero(np.append(True, keys[1:] != keys[:-1]))
        self.sizes = np.diff(self.starts, append=len(keys))
        places = np.unravel_index(keys[self.starts], tuple(map(len, levels)))
        labels = [
            [known[k] for k in place.tolist()] for known, place in zip(levels, places, strict=True)
        ]
        self.labels = list(zip(*labels, strict=True)) if named else labels[0]
        self.by = list(by) if named else by

    def rows(self, group: int) -> np.ndarray:
        """The rows of one group, in the data's order."""
        return self.order[self.starts[group] : self.starts[group] + self.sizes[group]]


class Subset(View):
    """Some rows of a data set. A column is cut when it is first read."""

    def __init__(self, whole: Dataset, rows: np.ndarray, count: int) -> None:
        super().__init__(whole, functools.partial(_some_rows, whole, rows, count))
        self.sources, self.rows_if_empty = [], len(rows)
        self._rows, self._count = rows, count

    def indexes(self) -> list["pd.Index"]:
        return [index[self._rows] for index in self._whole.indexes() if len(index) == self._count]

    def option(self, given: object, what: str) -> Column:
        """An option for these rows, which may also be given for all the rows of the whole."""
        if isinstance(given, str):
            return self[given]
        if (column := super().option(given, what)).values.shape == (self._count,):
            return self._whole.option(given, what).take(self._rows)
        return dataclasses.replace(column, origin=self._rows)


def _some_rows(whole: Dataset, rows: np.ndarray, count: int, name: Any) -> Column:
    column = whole[name]
    if column.values.shape[:1] not in ((), (count,)):
        raise DataError(f"column {name!r} has {column.values.shape[0]} rows, but by has {count}")
    return column.take(rows) if column.values.ndim else column


@dataclass(frozen=True)
class Stack:
    """Groups with data of one shape on a leading axis, which repeats the last to fill a block."""

    program: Program
    groups: np.ndarray
    parts: Parts
    count: int
    n_obs: np.ndarray
    suggested: dict[str, np.ndarray]
    """Start values from each group's own rows."""


def story_stacks(
    trace: StoryTrace,
    data: Dataset,
    weights: np.ndarray,
    grouping: Grouping,
    groups: np.ndarray,
    drop: bool,
) -> Iterator[Stack]:
    """Padded stacks of these groups. A group with faulty data is found by halving, and left out."""
    groups = groups[grouping.sizes[groups] <= LARGEST_PADDED]
    if not len(groups):
        return
    sizes = grouping.sizes[groups]
    firsts = np.cumsum(sizes) - sizes
    rows = grouping.order[
        np.arange(sizes.sum()) + np.repeat(grouping.starts[groups] - firsts, sizes)
    ]
    try:
        subset, context = Subset(data, rows, len(weights)), None
        if trace.sequencing:
            within = np.repeat(np.arange(len(groups)), sizes)
            context = Context.of(read_sequences(trace.model, subset, len(rows), within))
            require_one_weight(context.sequences, weights[rows], trace.model, subset)
        cells = RowInputs(trace, subset, len(rows), drop=drop, context=context)
        program = PackedRows(cells).program
    except DataError:
        for half in np.array_split(groups, 2) if len(groups) > 1 else ():
            yield from story_stacks(trace, data, weights, grouping, half, drop)
        return
    if cells.plan.integrated or not all(
        isinstance(array, np.ndarray) for array in cells.arrays.values()
    ):
        return
    counted = weights[rows] if cells.dropped is None else weights[rows] * ~cells.dropped
    n_obs = np.add.reduceat(counted * cells.informative, firsts)
    # Groups within a factor of two in size share a batch, and are padded to the largest of them.
    classes = np.ceil(np.log2(np.maximum(sizes, 16)))
    for kind in np.unique(classes):
        members = np.flatnonzero((classes == kind) & (n_obs > 0))
        members = members[np.argsort(sizes[members], kind="stable")]
        if not len(members):
            continue
        step = bucket(int(sizes[members[-1]]), 16) // 8
        width = -(-sizes[members[-1]] // step) * step
        count = batch.block_size(width, program.layout.size, len(members))
        for start in range(0, len(members), count):
            block = members[start : start + count]
            filled = block[np.minimum(np.arange(count), len(block) - 1)]
            used = np.arange(width) < sizes[filled, None]
            index = firsts[filled, None] + np.arange(width) * used
            index = index if context is None else context.sequences.in_order[index]
            # Linked rows are in lanes, and each group has one.
            lanes = index[..., None] if cells.plan.links else index
            part = Part(
                {cell: array[lanes] for cell, array in cells.arrays.items()}, counted[index] * used
            )
            suggested = trace.model.start_values(cells.data, index, part.weights)
            yield Stack(program, groups[block], (part,), count, n_obs[block], suggested)


def log_joint_stacks(
    model: Definition, data: Dataset, weights: np.ndarray | None, grouping: Grouping
) -> Iterator[Stack]:
    """Stacks of the groups of equal size, since a log_joint's data are never padded."""
    alike: dict[Hashable, list[tuple[int, Problem]]] = {}
    for group in range(len(grouping.labels)):
        rows = grouping.rows(group)
        binding = Binding(None if weights is None else weights[rows])
        with contextlib.suppress(DataError):  # which comes again when the group is fitted alone
            problem = model.bind(Subset(data, rows, len(grouping.order)), binding)
            kind = problem.program.graphs.function, batch.shape_of(problem.rows.parts)
            alike.setdefault(kind, []).append((group, problem))
    for members in alike.values():
        first, program = members[0][0], members[0][1].program
        count = batch.block_size(int(grouping.sizes[first]), program.layout.size, len(members))
        for start in range(0, len(members), count):
            groups, problems = zip(*members[start : start + count], strict=True)
            parts = batch.stack([problem.rows.parts for problem in problems], count)
            n_obs = np.array([problem.n_obs for problem in problems])
            yield Stack(program, np.array(groups), parts, count, n_obs, {})
