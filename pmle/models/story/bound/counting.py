"""The rows of a story from which its formulas learn: those in which their values matter."""

import functools
from collections.abc import Callable, Iterable

import numpy as np

from pmle.data.binding import Binding
from pmle.data.dataset import Dataset
from pmle.models.formula.design import Design
from pmle.models.formula.learning import Counted, Rows
from pmle.models.hosts import Hosts
from pmle.models.story.packed.inputs import RowInputs, row_count
from pmle.models.story.trace import StoryTrace

Weighted = tuple[Dataset, np.ndarray | None]
"""Rows in memory, and their weights if they have any."""


def rows_that_count(
    trace: StoryTrace, blocks: Callable[[], Iterable[Weighted]], binding: Binding, hosts: Hosts
) -> Rows:
    """For each design, the rows that are fitted and in which something seen depends on it."""

    def counted(design: Design) -> Iterable[Counted]:
        for data, weights in blocks():
            counts = _uses(trace, data, design)
            if weights is not None:
                counts = counts * binding.repeats(weights)
            yield Counted(data, counts)

    return Rows(counted, hosts)


def _uses(trace: StoryTrace, data: Dataset, design: Design) -> np.ndarray:
    """1 for each row whose log-likelihood depends on the design's coefficients, and 0 elsewhere."""
    count = row_count(data, trace.present)
    if not trace.sequencing and all(data[name].missing is None for name in trace.present):
        return np.ones(count)
    inputs = RowInputs(trace, data, count, drop=True)
    users = [rows for name, rows in inputs.active.items() if design.coef in trace.parameters[name]]
    used = functools.reduce(np.logical_or, users or [inputs.informative])
    return np.ones(count) * (used if inputs.dropped is None else used & ~inputs.dropped)
