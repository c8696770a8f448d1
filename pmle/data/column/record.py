"""`Column`, which holds one column's values and can describe a cell in an error message."""

import dataclasses
import datetime
import functools
import itertools
import re
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse

from pmle.data.labels import PeriodText, lookup_key, positions
from pmle.errors import DataError, listing

_WRITTEN_AS_DATE = re.compile(r"\d{4}-\d\d-\d\d\b")
_WRITTEN_AS_NUMBER = re.compile(r"[\s$€£<>+-]*[.,]?\d")
_UNKNOWN = -2
"""The code of a label that is not among the levels. A missing cell has -1."""
_MOST_SORTED = 4096
"""Up to this many values, sorting finds the distinct ones about as fast as counting does."""


@dataclass(frozen=True, eq=False)
class Column:
    """Numbers (NaN where missing), or text or dates as positions in `labels` (-1 if missing)."""

    name: str
    values: Any
    """A NumPy array with the rows on its first axis, or a SciPy CSR array."""
    labels: tuple[Any, ...] | None = None
    text: bool = False
    ordered: bool = False
    """Whether the order of `labels` was chosen by the user."""
    elements: tuple[Hashable, ...] | None = None
    """For a 2-D column that was made from a table, the names of the table's columns."""
    ragged: bool = False
    """Whether the rows had different lengths, and were padded with missing cells."""
    rounded: bool = False
    """Whether whole numbers lost digits when they were converted to floats to allow for NaN."""
    given_kind: str | None = None
    """"i" or "b" for whole numbers or booleans that are held as floats, to make room for NaN."""
    single: bool = False
    """Whether the numbers came in single precision."""
    origin: np.ndarray | None = None
    """Each row's place in the user's data, if some were left out."""

    @property
    def sparse(self) -> bool:
        """Whether the values are a SciPy CSR array."""
        return not isinstance(self.values, np.ndarray)

    @property
    def kind(self) -> str:
        """Booleans are "b", integers "i", other numbers "f", text "U" and a sparse matrix "s"."""
        if self.sparse or self.text:
            return "s" if self.sparse else "U"
        return self.given_kind or self.values.dtype.kind.replace("u", "f")

    @functools.cached_property
    def missing(self) -> np.ndarray | None:
        """Which cells are missing, or None if none is."""
        if self.sparse or not (self.text or self.values.dtype.kind == "f") or not self.values.size:
            return None
        lowest = self.values.min()  # NaN if any is, in one pass and with no temporary array
        if self.text:
            return self.values < 0 if lowest < 0 else None
        return np.isnan(self.values) if np.isnan(lowest) else None

    @functools.cached_property
    def levels(self) -> tuple[Any, ...]:
        """The labels of a text or categorical column, or else the sorted distinct values."""
        if self.labels is not None:
            return self.labels
        if self.sparse:
            raise DataError(f"column {self.name!r} is sparse, so it has no levels")
        if self.rounded:
            raise DataError(
                f"column {self.name!r} has missing cells and whole numbers beyond 2^53, or ones "
                "beyond 64 bits, which would merge as labels: convert it to text"
            )
        if self.kind == "b":
            return (False, True)
        seen = _distinct(self.values if self.missing is None else self.values[~self.missing])
        return tuple(int(v) if float(v).is_integer() else v for v in seen.tolist())

    def codes(self, levels: Sequence[object]) -> np.ndarray:
        """Each cell's position among `levels`, and -1 where it is missing."""
        labels = self.levels
        if self.text:
            index = self.values
        else:
            index = np.searchsorted(np.sort(np.array(labels, self.values.dtype)), self.values)
            labels = tuple(sorted(labels))
        position = positions(levels)
        if self.text and labels and not isinstance(labels[0], str):
            labels = tuple(map(lookup_key, labels))
        codes = np.array([*(position.get(label, _UNKNOWN) for label in labels), -1])[index]
        if codes.size and codes.min() == _UNKNOWN:
            cell = tuple(np.argwhere(codes == _UNKNOWN)[0])
            raise DataError(
                f"{self.describe(cell)}, which is not among its levels: "
                f"{listing(map(repr, levels))}"
            )
        return codes

    def describe(self, cell: tuple[int, ...]) -> str:
        """A phrase that says where a cell is and what it holds."""
        value = self.values[cell]
        if np.ndim(value):
            return f"column {self.name!r}, row {self._row(cell)} is {value}"
        if self.text:
            value = np.nan if value < 0 else (self.labels or ())[value]
        held = "is missing (NaN)" if value != value else f"is {_shown(np.asarray(value).item())}"
        row = f", row {self._row(cell)}" if cell else ""
        inner = [self.elements[cell[1]]] if self.elements and cell[1:] else map(int, cell[1:])
        element = f", element {listing(map(repr, inner))}" if cell[1:] else ""
        return f"column {self.name!r}{row}{element} {held}"

    def why_text(self) -> str:
        """If this looks like numbers or dates that were read as text, a sentence on the cause."""
        labels = self.labels or ()
        if not (self.text and labels and type(labels[0]) is str):
            return ""
        if all(map(_WRITTEN_AS_DATE.match, labels)):
            return " Its cells are dates written as text: convert the column to dates."
        like_numbers = np.array([bool(_WRITTEN_AS_NUMBER.match(label)) for label in labels])
        if 2 * like_numbers[self.values[self.values >= 0]].sum() < (self.values >= 0).sum():
            return ""
        unreadable = np.array([*(not _is_number(label) for label in labels), False])
        for cell in np.argwhere(unreadable[self.values])[:1]:
            return (
                f" It looks like numbers, but {self.describe(tuple(cell))}: mend or remove such "
                "cells, and convert the column to numbers."
            )
        return " Its cells are numbers written as text: convert the column to numbers."

    def _row(self, cell: tuple[int, ...]) -> int:
        return int(cell[0] if self.origin is None else self.origin[cell[0]])

    def take(self, rows: np.ndarray) -> "Column":
        """The same column with only these rows."""
        origin = rows if self.origin is None else self.origin[rows]
        return dataclasses.replace(self, values=self.values[rows], origin=origin)

    def at_origins(self, origins: np.ndarray) -> "Column":
        """The same column with only the rows that have these places in the user's data."""
        return self.take(origins if self.origin is None else np.searchsorted(self.origin, origins))

    def widened(self, shape: tuple[int, ...]) -> "Column":
        """The column with its rows padded to this shape with missing cells, if they are shorter."""
        values = self.values
        if values.shape[1:2] >= shape[:1]:
            return self
        full = np.full((len(values), *shape), -1 if self.text else np.nan)
        if values.ndim > 1:
            full[:, : values.shape[1]] = values
        return dataclasses.replace(self, values=full, ragged=values.ndim > 1)

    def as_missing_text(self) -> "Column":
        """A column in which every cell is missing, as text."""
        return dataclasses.replace(
            self, values=np.full(self.values.shape, -1), labels=(), text=True
        )

    def compact(self) -> "Column":
        """The same column without text labels that do not occur, unless the user listed them."""
        if self.ordered or not self.text:
            return self
        used = np.isin(np.arange(len(self.levels)), self.values)
        labels = tuple(itertools.compress(self.levels, used))
        position = np.append(np.cumsum(used) - 1, -1)
        return dataclasses.replace(self, values=position[self.values], labels=labels)

    def groups(self, levels: Sequence[object] | None = None) -> np.ndarray:
        """Each row's group, counted from 0 in the order of the levels."""
        if self.sparse or self.values.ndim != 1:
            raise DataError(f"column {self.name!r} must hold one label a row to form groups")
        if self.missing is not None:
            raise DataError(f"{self.describe((int(self.missing.argmax()),))}, so it is in no group")
        return self.codes(self.levels if levels is None else levels)

    def as_given(self) -> np.ndarray:
        """The values as the user would write them."""
        if not self.text:
            return self.values.copy()
        labels = [each.period if isinstance(each, PeriodText) else each for each in self.levels]
        return np.array(labels if self.missing is None else [*labels, None])[self.values]


def _is_number(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True


def _shown(value: object) -> str:
    return str(value) if isinstance(value, datetime.date | datetime.timedelta) else repr(value)


def _distinct(values: np.ndarray) -> np.ndarray:
    """The sorted distinct values. Counting is much faster than sorting, where it applies."""
    if (
        values.dtype.kind == "i"
        and values.size > _MOST_SORTED
        and values.min() >= 0
        and values.max() < values.size
    ):
        return np.flatnonzero(np.bincount(values.ravel()))
    return np.unique(values)


def shared_length(lengths: Mapping[Any, int]) -> int:
    """The length that a story's columns share. Raises if they differ or are empty."""
    if len(set(lengths.values())) > 1:
        listed = ", ".join(f"{name!r} has {length}" for name, length in lengths.items())
        raise DataError(f"a story needs columns of one length, but {listed} rows")
    if 0 in lengths.values():
        raise DataError(f"the data are empty: column {next(iter(lengths))!r} has no rows")
    return next(iter(lengths.values()))


def end_to_end(columns: list[Column]) -> Column:
    """Concatenate several blocks of rows of one column."""
    first = next((block for block in columns if block.text), columns[0])
    origin = np.concatenate([block.origin for block in columns])  # type: ignore[misc]
    if first.sparse:
        values = scipy.sparse.vstack([block.values for block in columns], "csr")
        return Column(first.name, values, origin=origin)
    widest = max(block.values.shape[1:] for block in columns)
    columns = [block.widened(widest) for block in columns]
    labels, arrays = None, [block.values for block in columns]
    if first.text:
        labels = tuple(dict.fromkeys(label for block in columns for label in block.levels))
        arrays = [block.codes(labels) for block in columns]
    values, kinds = np.concatenate(arrays), {block.kind for block in columns}
    kind = first.kind if len(kinds) == 1 and values.dtype == float else None
    return dataclasses.replace(first, values=values, labels=labels, given_kind=kind, origin=origin)
