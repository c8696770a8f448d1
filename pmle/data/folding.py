"""Fold equal rows into one row with a weight."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from pmle.data.column import Column

_FEWEST_ROWS = 1025
_GLANCE = 256
_SMALL_COUNTS = 16


def _whole_numbers(column: Column) -> tuple[np.ndarray, int, int] | None:
    """The cells as integers, with bounds below and above them; a missing cell is one above all."""
    values = column.values
    if column.sparse or values.dtype.kind == "u" or values[0].size > 24:
        return None
    if values.dtype.kind == "f":
        for sample in (values[:_GLANCE], values):
            if np.any(np.floor(sample) < sample) or np.any(np.abs(sample) > 2**31):
                return None
        top = np.fmax.reduce(values, axis=None, initial=0)
        values = (
            values if column.missing is None else np.where(column.missing, top + 1, values)
        ).astype(int)
    values = values.reshape(len(values), -1)
    # A negative number is huge as an unsigned one, so one pass bounds the usual counts and codes.
    if values.dtype == np.int64 and (top := int(values.view(np.uint64).max())) < _SMALL_COUNTS:
        return values, 0, top
    return values, int(values.min()), int(values.max())


def fold(
    columns: Sequence[Column], weights: np.ndarray | None
) -> tuple[list[Column], np.ndarray] | None:
    """The distinct rows and their total weights, if all cells are whole numbers and many repeat."""
    count = columns[0].values.shape[0]
    if count < _FEWEST_ROWS:
        return None
    keys: Any = None
    starts: list[int] = []
    sizes: list[int] = []
    for column in columns:
        if (whole := _whole_numbers(column)) is None:
            return None
        values, low, high = whole
        low = 0 if 0 <= low <= 1 else low  # which spares a pass over the usual counts and codes
        for cells in values.T:
            starts, sizes = [*starts, low], [*sizes, high - low + 1]
            if math.prod(sizes) > 4 * count:
                return None
            cells = cells - low if low else cells
            keys = cells if keys is None else keys * sizes[-1] + cells
    totals = np.bincount(keys, weights)
    distinct = np.flatnonzero(totals)
    if len(distinct) > count // 2:
        return None
    cells = np.stack(np.unravel_index(distinct, sizes), axis=1) + starts
    folded = []
    for column in columns:
        width = column.values[0].size
        own, cells = cells[:, :width], cells[:, width:]
        own = own.reshape((-1, *column.values.shape[1:])).astype(column.values.dtype)
        if column.missing is not None and not column.text:
            own[own == own.max()] = np.nan
        folded.append(dataclasses.replace(column, values=own, origin=None))
    return folded, totals[distinct].astype(float)
