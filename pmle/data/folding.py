"""Merge equal rows into one row with a frequency weight.

Each row of whole numbers is read as the digits of one integer key, so that `np.bincount` finds the
distinct rows without sorting.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from pmle.data.column import Column

_FEWEST_ROWS = 1025
"""With fewer rows than this, merging saves too little to be worth the work."""
_SAMPLE_ROWS = 256
"""This many rows are checked first, which rules out most continuous columns cheaply."""
_SMALL_COUNTS = 16
"""For values from 0 to below this, 0 serves as the lower bound and the minimum is not needed."""
_WIDEST_ROW = 24
"""A column with more cells than this in each row has too many possible rows to count."""
_LARGEST_VALUE = 2**31
"""Floats beyond this size, infinite ones among them, are not converted to integers."""
_MOST_KEYS_PER_ROW = 4
"""The table of counts may have this many entries for each row of data, to bound its memory."""


def _whole_numbers(column: Column) -> tuple[np.ndarray, int, int] | None:
    """The cells as integers with a lower and an upper bound, or None if they are unsuitable.

    A missing float becomes an integer above all the others.
    """
    values = column.values
    if column.sparse or values.dtype.kind == "u" or values[0].size > _WIDEST_ROW:
        return None
    if values.dtype.kind == "f":
        for sample in (values[:_SAMPLE_ROWS], values):
            if np.any(np.floor(sample) < sample) or np.any(np.abs(sample) > _LARGEST_VALUE):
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
    """The distinct rows and their total weights, if that at least halves the number of rows."""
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
        # Starting from 0 saves a subtraction for the usual counts and codes.
        low = 0 if 0 <= low <= 1 else low
        for cells in values.T:
            starts, sizes = [*starts, low], [*sizes, high - low + 1]
            if math.prod(sizes) > _MOST_KEYS_PER_ROW * count:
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
        merged, cells = cells[:, :width], cells[:, width:]
        merged = merged.reshape((-1, *column.values.shape[1:])).astype(column.values.dtype)
        if column.missing is not None and not column.text:
            merged[merged == merged.max()] = np.nan
        folded.append(dataclasses.replace(column, values=merged, origin=None))
    return folded, totals[distinct].astype(float)
