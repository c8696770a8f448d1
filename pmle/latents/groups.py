"""Groupings of rows, each held as an array that gives every row's group number."""

import numpy as np

from pmle.data.column import Column

ROW = "row"
"""The key of the grouping in which each row is its own group."""


def counted(column: Column) -> np.ndarray:
    """Each row's group number, in the order of the column's labels and skipping unused ones."""
    codes = column.groups()
    return (np.cumsum(np.bincount(codes) > 0) - 1)[codes]


def firsts(groups: np.ndarray) -> np.ndarray:
    """The first row of each group."""
    found = np.full(groups.max() + 1, len(groups))
    np.minimum.at(found, groups, np.arange(len(groups)))
    return found


def strays(groups: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Which rows differ in their values from the first row of their group."""
    return (values != values[firsts(groups)[groups]]).reshape(len(groups), -1).any(axis=1)


def lies_within(groups: np.ndarray, others: np.ndarray) -> bool:
    """Whether each of the groups lies in one of the others."""
    return not strays(groups, others).any()
