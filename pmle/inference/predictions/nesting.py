"""Columns that are constant within groups, as a patient's sex is. A named group keeps its own."""

from collections.abc import Mapping, Sequence

import numpy as np

from pmle.data.column import Column
from pmle.data.dataset import Dataset
from pmle.data.labels import lookup_key, positions


def own_values(
    training: Dataset, groups: Mapping[str, Column], names: Sequence[str]
) -> dict[str, tuple[np.ndarray, Column]]:
    """For each named column that is constant within the training groups, its values in new rows.

    Args:
        training: the rows that were fitted.
        groups: the columns that say which group each new row is in.
        names: the columns to look at.

    Returns:
        By name, the new rows whose group has been seen with a value, and those values.
    """
    sizes = [len(training[part].levels) + 1 for part in groups]
    seen = np.ravel_multi_index([_codes(training[part], training[part]) for part in groups], sizes)
    asked = np.ravel_multi_index(
        [_codes(new, training[part]) for part, new in groups.items()], sizes
    )
    found = {}
    for name, column in ((name, training[name]) for name in names if not training[name].sparse):
        rows = np.arange(len(seen))
        if column.missing is not None:
            rows = rows[~column.missing.reshape(len(rows), -1).any(axis=1)]
        keys, first, group = np.unique(seen[rows], return_index=True, return_inverse=True)
        own = rows[first]
        if np.array_equal(column.values[rows], column.values[own[group]]):
            known = np.flatnonzero(np.isin(asked, keys))
            found[name] = known, column.take(own[np.searchsorted(keys, asked[known])])
    return found


def agree(column: Column, other: Column) -> np.ndarray:
    """In which rows two columns have the same label."""
    return _codes(column, other) == _codes(other, other)


def _codes(column: Column, known: Column) -> np.ndarray:
    """Each row's position among another column's levels, counted from 1, or 0 if it has none."""
    position = positions(known.levels)
    codes = [position.get(lookup_key(level), -1) + 1 for level in column.levels]
    return np.array([*codes, 0])[column.codes(column.levels)]
