"""A grouping by several columns at once, as one column of text."""

from collections.abc import Sequence

import numpy as np

from pmle.data.column import Column, shared_length
from pmle.data.labels import lookup_key
from pmle.errors import DataError


def crossed(name: str, columns: Sequence[Column]) -> Column:
    """The column with a label, such as "north:oats", for each combination that occurs."""
    for column in columns:
        if column.sparse or column.values.ndim != 1:
            raise DataError(f"column {column.name!r} must hold one label a row to form groups")
    count = shared_length({column.name: len(column.values) for column in columns})
    rows = np.ones(count, bool)
    for column in columns:
        rows &= column.missing is None or ~column.missing
    groups, labels = np.zeros(np.count_nonzero(rows), int), [""]
    for column in columns:
        levels = column.labels if column.text and column.labels else column.levels
        codes = column.values if column.text else column.codes(levels)
        pairs, groups = np.unique(groups * len(levels) + codes[rows], return_inverse=True)
        texts = list(map(_text, levels))
        labels = [f"{labels[k // len(texts)]}:{texts[k % len(texts)]}" for k in pairs.tolist()]
    values = np.full(count, -1)
    values[rows] = groups
    joined = tuple(label.removeprefix(":") for label in labels)
    return Column(name, values, joined, text=True, origin=columns[0].origin)


def _text(label: object) -> str:
    """A label as text, in quotes if two combinations could otherwise read the same."""
    text = str(lookup_key(label)).removesuffix("" if isinstance(label, str) else " 00:00:00")
    return repr(text) if ":" in text else text
