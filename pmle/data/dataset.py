"""The user's data as named columns, each converted only when it is first read."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import narwhals as nw
import numpy as np

from pmle.data.column import Column, to_column
from pmle.data.stream import is_arrow_dataset
from pmle.errors import DataError, EmptyError, suggestion

BARE = "data"
"""The name of the only column of a bare array."""


class _ArrowColumns:
    """An Arrow dataset, whose columns are read whole when they are asked for."""

    def __init__(self, dataset: Any) -> None:
        self._dataset, self.columns = dataset, dataset.schema.names

    def __getitem__(self, name: str) -> Any:
        return self._dataset.to_table(columns=[name])[name]


class Dataset:
    """A dict of columns, a table, or one bare array."""

    def __init__(self, data: Any) -> None:
        self.bare = False
        self._columns: dict[Any, Column] = {}
        self._source: Any = {} if data is None else data
        if isinstance(self._source, Mapping):
            self._source = dict(self._source)
        elif is_arrow_dataset(data):
            self._source = _ArrowColumns(data)
        elif isinstance(data, np.ndarray) and data.dtype.names:
            self._source = {name: data[name] for name in data.dtype.names}
        else:
            self._source = _as_table(data)
            if self._source is None:
                self.bare, self._source = True, {BARE: data}
        self.names = tuple(self._source if isinstance(self._source, dict) else self._source.columns)

    def __contains__(self, name: object) -> bool:
        return name in self.names

    def __getitem__(self, name: Any) -> Column:
        if name not in self._columns:
            if name not in self.names:
                raise DataError(f"the data have no column {name!r}. {suggestion(name, self.names)}")
            read: Callable[[Any], Any] = getattr(
                self._source, "get_column", self._source.__getitem__
            )
            self._columns[name] = to_column(name, read(name))
        return self._columns[name]

    def take(self, names: Iterable[Any], rows: np.ndarray) -> "Dataset":
        """These columns, with only these rows."""
        return Dataset({name: self[name].take(rows) for name in names})

    def per_row(self, given: Any, what: str, count: int, counted: str) -> Column:
        """An option that is a column's name or an array, with one entry for each row or term."""
        column = self[given] if isinstance(given, str) else to_column(what, given)
        if column.values.shape != (count,):
            raise DataError(
                f"{what} must have {count} entries, one a {counted}, not shape "
                f"{column.values.shape}"
            )
        return column


class Unnamed(Dataset):
    """A bare array that takes the first name asked for, other than those `skipped`."""

    def __init__(self, bare: Dataset, skipped: Collection[str]) -> None:
        super().__init__({})
        self._bare, self._skipped = bare, skipped

    def __contains__(self, name: object) -> bool:
        if not self.names and name not in self._skipped:
            self.names, self._source = (name,), {name: self._bare[BARE]}
        return name in self.names


def as_dataset(data: Any) -> Dataset:
    """The data as a `Dataset`, which they may be already."""
    return data if isinstance(data, Dataset) else Dataset(data)


def _as_table(data: Any) -> Any:
    if isinstance(data, np.ndarray | list | tuple):
        return None
    if isinstance(data, str) or hasattr(data, "__fspath__"):
        raise DataError(f"the data are the text {str(data)!r}: read the file into a table first")
    try:
        table = nw.from_native(data, pass_through=True)
    except nw.exceptions.DuplicateError as error:
        raise DataError(f"the table's column names repeat. {error}") from None
    if isinstance(table, nw.LazyFrame):
        raise DataError("the data are a lazy table: collect() it first")
    return table if isinstance(table, nw.DataFrame) else None


def read_weights(data: Dataset, given: Any, count: int, counted: str) -> np.ndarray:
    """Checked weights, one for each of `count` terms or rows."""
    column = data.per_row(given, "weights", count, counted)
    if column.text:
        raise DataError(f"weights must be numbers, but column {column.name!r} is text")
    weights = column.values.astype(float)
    bad = ~(np.isfinite(weights) & (weights >= 0))
    if bad.any():
        where = column.describe((int(bad.argmax()),))
        raise DataError(f"weights must be finite and not negative, but {where}")
    if not weights.any():
        raise EmptyError("every weight is 0, so the data are empty")
    return weights
