"""The user's data as named columns, each converted only when it is first read."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import narwhals as nw
import numpy as np

from pmle.data import pairing
from pmle.data.column import LARGEST_COPY, Column, to_column
from pmle.data.crossing import crossed
from pmle.data.nesting import flattened, keys_within, path_of
from pmle.data.stream import is_arrow_dataset
from pmle.errors import DataError, listing, nearest

if TYPE_CHECKING:
    import pandas as pd
    import pyarrow.dataset

BARE = "data"
"""The name of the only column of a bare array."""


class Dataset:
    """A snapshot of a dict of columns, a table, or one bare array (an array with no name).

    Large arrays are not copied, so later edits do reach them. `Checksums` detects such edits.
    """

    bare = False
    rows_if_empty = 1
    """The number of rows to assume if there are no columns."""

    def __init__(self, data: Any) -> None:
        self._columns: dict[Hashable, Column] = {}
        self._read: Callable[[Any], Any]
        self.sources: list[object] = []
        """The arrays or the table that the columns come from."""
        if isinstance(data, np.ndarray) and data.dtype.names:
            data = {name: data[name] for name in data.dtype.names}
        if is_arrow_dataset(data):
            self._names = tuple(data.schema.names)
            self._read = functools.partial(_read_arrow_dataset, data)
        elif (table := _as_table(data)) is not None:
            self._names, self.sources = _column_names(table), [table]
            self._read = table.__getitem__
        else:
            self.bare = not (data is None or isinstance(data, Mapping))
            given = {BARE: data} if self.bare else flattened(data or {})
            columns = {name: _snapshot(given[name]) for name in given}
            self._names, self.sources = tuple(columns), list(columns.values())
            self._read = columns.__getitem__
        self._indexes: dict[Hashable, pd.Index] = {}

    @property
    def names(self) -> tuple[Any, ...]:
        """The names of the columns."""
        return self._names

    def __contains__(self, name: object) -> bool:
        return name in self.names

    def __getitem__(self, name: Hashable) -> Column:
        if name not in self._columns:
            self._columns[name] = self._convert(name)
        return self._columns[name]

    def _convert(self, name: Hashable) -> Column:
        if name not in self:
            raise absent_error(name, self.names)
        if self.names.count(name) > 1:
            raise DataError(f"the table's column names repeat: it has several named {name!r}")
        name = self.names[self.names.index(name)]  # which may know its place in nested dicts
        source = self._read(name)
        if len(self.sources) > 1 and (index := pairing.index_of(source)) is not None:
            for other, known in self._indexes.items():
                if path_of(other)[:-1] == path_of(name)[:-1]:
                    pairing.require_same_order(repr(other), known, repr(name), index)
            self._indexes[name] = index
        return to_column(name, source)

    def borrowed(self, least_bytes: int) -> dict[Hashable, np.ndarray]:
        """The large arrays, given or converted so far, that may share memory with the user's."""
        arrays = {name: column.values for name, column in self._columns.items() if not column.text}
        for name, source in zip(self.names, self.sources, strict=False):
            if type(source) is np.ndarray and not source.dtype.hasobject:
                arrays[name] = source
        return {
            name: array
            for name, array in arrays.items()
            if isinstance(array, np.ndarray) and array.nbytes >= least_bytes
        }

    def as_given(self, name: Hashable) -> np.ndarray:
        """A column as NumPy in the user's own labels, even one that a model could not read."""
        try:
            return self[name].as_given()
        except DataError:
            return np.asarray(self._read(name), object)

    def take(self, names: Iterable[Hashable], rows: np.ndarray) -> "Dataset":
        """These columns, with only these rows."""
        return Dataset({name: self[name].take(rows) for name in names})

    def indexes(self) -> list["pd.Index"]:
        """The pandas indexes of the rows, if the data came with any."""
        return [index for index in map(pairing.index_of, self.sources) if index is not None]

    def option(self, given: object, what: str) -> Column:
        """An option that is a column's name or an array. A Series is aligned by its index."""
        if isinstance(given, str):
            return self[given]
        column, index = to_column(what, given), pairing.index_of(given)
        if index is None:
            return column
        for known in self.indexes():
            if len(known) == len(index):
                order = pairing.alignment("the data", known, what, index)
                return dataclasses.replace(column, values=column.values[order])
        return column

    def per_row(self, given: object, what: str, count: int, counted: str) -> Column:
        """Like `option`, but it must have one entry for each of `count` rows or terms."""
        column = self.option(given, what)
        if column.values.shape != (count,):
            raise DataError(
                f"{what} must have {count} entries, one a {counted}, not shape "
                f"{column.values.shape}"
            )
        return column


class View(Dataset):
    """Another data set's columns, each converted by `read(name)`."""

    def __init__(self, whole: Dataset, read: Callable[[Any], Column]) -> None:
        self.bare, self.sources, self._columns = whole.bare, whole.sources, {}
        self._whole, self._read, self.rows_if_empty = whole, read, whole.rows_if_empty

    @property
    def names(self) -> tuple[Any, ...]:
        return self._whole.names

    def __contains__(self, name: object) -> bool:
        return name in self._whole

    def _convert(self, name: Hashable) -> Column:
        return self._read(name)

    def as_given(self, name: Hashable) -> np.ndarray:
        try:
            return self[name].as_given()
        except DataError:
            return self._whole.as_given(name)


class Selection(View):
    """A data set that lists only some of its columns. The others can still be asked for."""

    def __init__(self, whole: Dataset, names: Iterable[Hashable]) -> None:
        super().__init__(whole, whole.__getitem__)
        self._names = tuple(names)

    @property
    def names(self) -> tuple[Any, ...]:
        return self._names

    def __contains__(self, name: object) -> bool:
        return name in self._names


class Crossed(View):
    """A data set that also has, without listing it, a column for each grouping by several."""

    def __init__(self, whole: Dataset, groupings: Mapping[str, Sequence[str]]) -> None:
        super().__init__(whole, whole.__getitem__)
        self._groupings = {
            name: parts for name, parts in groupings.items() if all(part in whole for part in parts)
        }

    def __contains__(self, name: object) -> bool:
        return name in self._groupings or name in self._whole

    def _convert(self, name: Hashable) -> Column:
        if isinstance(name, str) and name in self._groupings:
            return crossed(name, [self[part] for part in self._groupings[name]])
        return self._read(name)


class Unnamed(Dataset):
    """A bare array that takes the first name asked for, other than those `skipped`."""

    def __init__(self, bare: Dataset, skipped: Collection[str]) -> None:
        super().__init__({})
        self._bare, self._skipped = bare, skipped

    def __contains__(self, name: object) -> bool:
        if not self._names and name not in self._skipped:
            self._names = (name,)
        return name in self._names

    def _convert(self, name: Hashable) -> Column:
        if name not in self:
            raise absent_error(name, self.names)
        return to_column(name, self._bare[BARE])


def as_dataset(data: object) -> Dataset:
    """The data as a `Dataset`, which they may be already."""
    return data if isinstance(data, Dataset) else Dataset(data)


def _read_arrow_dataset(dataset: "pyarrow.dataset.Dataset", name: str) -> "pyarrow.ChunkedArray":
    return dataset.to_table(columns=[name])[name]


def _snapshot(source: Any) -> Any:
    """A copy that later edits do not reach, where one is cheap."""
    if isinstance(source, np.ndarray):
        return source.copy() if source.nbytes < LARGEST_COPY else source
    if isinstance(source, list):
        return source.copy()
    if hasattr(source, "iloc"):  # pandas
        return source.copy(deep=8 * source.size < LARGEST_COPY)
    return source.clone() if hasattr(source, "rechunk") and hasattr(source, "clone") else source


def _as_table(data: Any) -> Any:
    """A snapshot of a table whose columns are `table[name]`, or None for other data."""
    if data is None or isinstance(data, Mapping | np.ndarray | list | tuple):
        return None
    if isinstance(data, str) or hasattr(data, "__fspath__"):
        raise DataError(f"the data are the text {str(data)!r}: read the file into a table first")
    # pandas and Arrow allow a name to repeat, which matters only if that column is read.
    if not (hasattr(data, "column_names") or (hasattr(data, "iloc") and data.ndim == 2)):
        table = nw.from_native(data, pass_through=True)
        if isinstance(table, nw.LazyFrame):
            raise DataError("the data are a lazy table: collect() it first")
        if not isinstance(table, nw.DataFrame):
            return None
    return _snapshot(data)


def _column_names(table: Any) -> tuple[Hashable, ...]:
    return tuple(table.columns if hasattr(table, "dtypes") else table.column_names)


def describe_columns(wanted: object, names: Collection[Hashable]) -> str:
    """Sentences that list the columns, and point to the one that may have been meant."""
    if not names:
        return "They have no columns."
    known = f"The columns are {listing(map(repr, names), 20)}."
    for name in (name for name in names if isinstance(name, str)):
        for separator in (mark for mark in ";,\t| " if mark in name.strip()):
            if nearest(wanted, name.split(separator)) and name.count(separator) >= len(names):
                return f"{known} Was the file read with the wrong separator? It uses {separator!r}."
    near = nearest(wanted, names)
    return known if near is None else f"Did you mean {near!r}? {known}"


def absent_error(name: object, names: Collection[Hashable]) -> DataError:
    """The error for a column that is needed and that the data lack."""
    if keys := keys_within(names, (name,)):
        return DataError(
            f"{name!r} is a dict with the keys {listing(map(repr, keys))}, and not a column. Only "
            "a log_joint reads nested dicts: for a story, stack them in one table, with a column "
            "that says which each row came from."
        )
    return DataError(f"the data have no column {name!r}. {describe_columns(name, names)}")
