"""One column of data as NumPy, whatever it came from."""

import dataclasses
import decimal
import functools
import itertools
import numbers
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import narwhals as nw
import numpy as np
import scipy.sparse

from pmle.errors import DataError, listing

# Small arrays are copied, so that a Fit does not change when its data are edited afterwards.
_LARGEST_COPY = 1 << 20


@dataclass(frozen=True, eq=False)
class Column:
    """Numbers (NaN where missing), or text as positions in `labels` (-1 where missing)."""

    name: str
    values: Any
    labels: tuple[Any, ...] | None = None
    text: bool = False
    ordered: bool = False
    """Whether the order of `labels` was chosen by the user."""
    elements: tuple[Any, ...] | None = None
    """The names of a 2-D column's own columns."""
    ragged: bool = False
    rounded: bool = False
    """Whether whole numbers lost digits, in becoming floats to make room for missing cells."""
    origin: np.ndarray | None = None
    """Each row's place in the user's data, if some were left out."""

    @property
    def sparse(self) -> bool:
        """Whether the values are a SciPy CSR array."""
        return not isinstance(self.values, np.ndarray)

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
        """A categorical's own levels, else the sorted values."""
        if self.labels is not None:
            return self.labels
        if self.sparse:
            raise DataError(f"column {self.name!r} is sparse, so it has no levels")
        if self.rounded:
            raise DataError(
                f"column {self.name!r} has missing cells and whole numbers beyond 2^53, which "
                "would merge as labels: convert it to text"
            )
        if self.values.dtype == bool:
            return (False, True)
        seen = _distinct(self.values if self.missing is None else self.values[~self.missing])
        return tuple(int(v) if float(v).is_integer() else v for v in seen.tolist())

    def codes(self, levels: Sequence[Any]) -> np.ndarray:
        """Each cell's position among `levels`, and -1 where it is missing."""
        own = self.levels
        if self.text:
            index = self.values
        else:
            index = np.searchsorted(np.sort(own), self.values)
            own = tuple(sorted(own))
        position = {label: k for k, label in enumerate(levels)}
        codes = np.array([*(position.get(label, -2) for label in own), -1])[index]
        if codes.size and codes.min() == -2:
            cell = tuple(np.argwhere(codes == -2)[0])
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
        held = "is missing (NaN)" if value != value else f"is {np.asarray(value).item()!r}"
        row = f", row {self._row(cell)}" if cell else ""
        inner = [self.elements[cell[1]]] if self.elements and cell[1:] else map(int, cell[1:])
        element = f", element {listing(map(repr, inner))}" if cell[1:] else ""
        return f"column {self.name!r}{row}{element} {held}"

    def _row(self, cell: tuple[int, ...]) -> int:
        return int(cell[0] if self.origin is None else self.origin[cell[0]])

    def take(self, rows: np.ndarray) -> "Column":
        """The same column with only these rows."""
        origin = rows if self.origin is None else self.origin[rows]
        return dataclasses.replace(self, values=self.values[rows], origin=origin)

    def widened(self, shape: tuple[int, ...]) -> "Column":
        """A block of vectors that are all missing, or all short, padded to rows of this shape."""
        values = self.values
        if values.shape[1:2] >= shape[:1]:
            return self
        full = np.full((len(values), *shape), -1 if self.text else np.nan)
        if values.ndim > 1:
            full[:, : values.shape[1]] = values
        return dataclasses.replace(self, values=full, ragged=values.ndim > 1)

    def compact(self) -> "Column":
        """The same column without text labels that do not occur, unless the user listed them."""
        if self.ordered or not self.text:
            return self
        used = np.isin(np.arange(len(self.levels)), self.values)
        labels = tuple(itertools.compress(self.levels, used))
        position = np.append(np.cumsum(used) - 1, -1)
        return dataclasses.replace(self, values=position[self.values], labels=labels)

    def groups(self, levels: Sequence[Any] | None = None) -> np.ndarray:
        """Each row's group, counted from 0 in the order of the levels."""
        if self.sparse or self.values.ndim != 1:
            raise DataError(f"column {self.name!r} must hold one label a row to form groups")
        if self.missing is not None:
            raise DataError(f"{self.describe((int(self.missing.argmax()),))}, so it is in no group")
        return self.codes(self.levels if levels is None else levels)

    def as_given(self) -> Any:
        """The values as the user would write them."""
        if not self.text:
            return self.values.copy()
        labels = np.array(self.levels if self.missing is None else [*self.levels, None])
        return labels[self.values]


def _distinct(values: np.ndarray) -> np.ndarray:
    """The sorted distinct values. Counting is much faster than sorting, where it applies."""
    if (
        values.dtype.kind == "i"
        and values.size > 4096
        and values.min() >= 0
        and values.max() < values.size
    ):
        return np.flatnonzero(np.bincount(values.ravel()))
    return np.unique(values)


def to_column(name: str, source: Any) -> Column:
    """Convert an array, list, series, table or sparse matrix."""
    if isinstance(source, Column):
        return dataclasses.replace(source, name=name)
    if isinstance(source, np.ma.MaskedArray):
        return _from_objects(name, np.array(source.tolist(), dtype=object))
    if isinstance(source, np.ndarray):
        return _from_array(name, np.asarray(source))
    if scipy.sparse.issparse(source):
        matrix = scipy.sparse.csr_array(source, dtype=float, copy=True)
        matrix.sum_duplicates()
        return Column(name, matrix)
    if isinstance(source, list | tuple | range):
        return _from_list(name, source)
    if hasattr(source, "to_pylist") and not hasattr(source, "schema"):  # a bare Arrow array
        source = sys.modules["pyarrow"].chunked_array(
            getattr(source, "chunks", [source]), source.type
        )
    elif hasattr(source, "isna") and not hasattr(source, "index"):  # a bare pandas array
        source = sys.modules["pandas"].Series(source)
    wrapped = nw.from_native(source, allow_series=True, eager_only=True, pass_through=True)
    if isinstance(wrapped, nw.Series):
        return _from_series(name, wrapped)
    if isinstance(wrapped, nw.DataFrame):
        return side_by_side(
            name, [to_column(own, wrapped.get_column(own)) for own in wrapped.columns]
        )
    return _from_array(name, np.asarray(source))


def shared_length(lengths: dict[Any, int]) -> int:
    """The one length of a story's columns, given each one's."""
    if len(set(lengths.values())) > 1:
        told = ", ".join(f"{name!r} has {length}" for name, length in lengths.items())
        raise DataError(f"a story needs columns of one length, but {told} rows")
    if 0 in lengths.values():
        raise DataError(f"the data are empty: column {next(iter(lengths))!r} has no rows")
    return next(iter(lengths.values()))


def side_by_side(name: str, columns: list[Column]) -> Column:
    """Numeric columns joined into one 2-D column."""
    for column in columns:
        if column.text or column.values.ndim != 1:
            raise DataError(f"column {column.name!r} of {name!r} must hold one number a row")
    if not columns:
        raise DataError(f"{name!r} is a table with no columns")
    values = np.stack([column.values for column in columns], axis=1)
    return Column(name, values, elements=tuple(column.name for column in columns))


def end_to_end(columns: list[Column]) -> Column:
    """The rows of several blocks of one column."""
    first = next((own for own in columns if own.text), columns[0])
    origin = np.concatenate([own.origin for own in columns])  # type: ignore[misc]
    if first.sparse:
        values = scipy.sparse.vstack([own.values for own in columns], "csr")
        return Column(first.name, values, origin=origin)
    widest = max(own.values.shape[1:] for own in columns)
    columns = [own.widened(widest) for own in columns]
    labels, arrays = None, [own.values for own in columns]
    if first.text:
        labels = tuple(dict.fromkeys(label for own in columns for label in own.levels))
        arrays = [own.codes(labels) for own in columns]
    return dataclasses.replace(first, values=np.concatenate(arrays), labels=labels, origin=origin)


def _from_array(name: str, array: np.ndarray) -> Column:
    kind = array.dtype.kind
    if kind in "biuf":
        dtype = {"b": bool, "f": np.float64}.get(kind, np.int64)
        return Column(name, array.astype(dtype, copy=array.nbytes < _LARGEST_COPY))
    if kind in "US":
        labels, codes = np.unique(array.astype(str), return_inverse=True)
        return Column(name, codes.reshape(array.shape), tuple(labels.tolist()), text=True)
    if kind in "OT":
        return _from_objects(name, array.astype(object))
    raise DataError(f"column {name!r} has type {array.dtype}: convert it to numbers or text")


def _from_list(name: str, items: Any) -> Column:
    try:
        array = np.array(items)
    except ValueError:
        return _from_sequences(name, items)
    # NumPy would turn the numbers and NaNs in a list with text into text.
    return _from_array(name, np.array(items, dtype=object) if array.dtype.kind == "U" else array)


def _is_missing(item: Any) -> bool:
    return (
        item is None
        or type(item).__name__ == "NAType"
        or (isinstance(item, float) and item != item)
    )


def _from_sequences(name: str, rows: Any) -> Column:
    """Rows of different lengths, padded with missing cells."""
    try:
        arrays = [None if _is_missing(row) else np.array(list(row), dtype=object) for row in rows]
        shapes = [array.shape for array in arrays if array is not None and array.size]
        cells = np.full((len(arrays), max(shapes)[0], *shapes[0][1:]), None)
        for cell, array in zip(cells, arrays, strict=True):
            if array is not None and array.size:
                cell[: len(array)] = array
    except (TypeError, ValueError):
        raise DataError(
            f"the rows of {name!r} differ in kind or shape; pass several arrays as a dict"
        ) from None
    return dataclasses.replace(_from_objects(name, cells), ragged=len(set(shapes)) > 1)


def _from_objects(name: str, cells: np.ndarray) -> Column:
    items = cells.ravel().tolist()
    if cells.ndim == 1 and any(isinstance(item, list | tuple | np.ndarray) for item in items):
        return _from_sequences(name, items)
    present = [item for item in items if not _is_missing(item)]
    text = bool(present) and isinstance(present[0], str)
    wanted = str if text else numbers.Real | np.bool_ | decimal.Decimal
    if not all(issubclass(kind, wanted) for kind in set(map(type, present))):
        at = next(i for i, v in enumerate(items) if not (_is_missing(v) or isinstance(v, wanted)))
        row = np.unravel_index(at, cells.shape)[0] if cells.ndim else 0
        raise DataError(
            f"column {name!r}, row {row} is {items[at]!r}: a column holds either numbers or text"
        )
    if text:
        labels = tuple(sorted(map(str, set(present))))
        position = {label: k for k, label in enumerate(labels)}
        codes = np.array([position[item] if isinstance(item, str) else -1 for item in items])
        return Column(name, codes.reshape(cells.shape), labels, text=True)
    array = np.array([np.nan if _is_missing(item) else item for item in items])
    array = (array.astype(float) if array.dtype == object else array).reshape(cells.shape)
    whole = len(present) < len(items) and all(isinstance(own, numbers.Integral) for own in present)
    return _from_floats(name, array, whole=whole)


def _from_floats(name: str, array: np.ndarray, *, whole: bool) -> Column:
    """Numbers that may have been `whole` before NaN was put among them."""
    rounded = whole and bool((np.abs(array) >= 2**53).any())
    return dataclasses.replace(_from_array(name, array), rounded=rounded)


def _from_series(name: str, series: nw.Series) -> Column:
    dtype = series.dtype
    if dtype.is_temporal():
        raise DataError(f"column {name!r} has type {dtype}: convert it to numbers or text")
    if dtype.is_integer() or dtype.is_float() or dtype == nw.Boolean:
        if not series.null_count():
            return _from_array(name, series.to_numpy())
        array = np.where(
            series.is_null().to_numpy(),
            np.nan,
            series.fill_null(False if dtype == nw.Boolean else 0).to_numpy(),
        )
        return _from_floats(name, array, whole=dtype.is_integer())
    column = _from_arrow(name, series) if series.implementation.is_pyarrow() else None
    column = column or _from_list(name, series.to_list())
    # The categories of a Polars Categorical are shared among columns and have no order.
    if dtype == nw.Enum or (dtype == nw.Categorical and not series.implementation.is_polars()):
        labels = _categories(series)
        ordered = nw.is_ordered_categorical(series) or labels != tuple(sorted(labels))
        values = column.codes(labels) if column.text else column.values
        return Column(name, values, labels, text=column.text, ordered=ordered)
    return column


def _from_arrow(name: str, series: nw.Series) -> Column | None:
    """Text, or vectors of floats, without making a Python object of each cell."""
    array, types = series.to_native().combine_chunks(), sys.modules["pyarrow"].types
    if types.is_fixed_size_list(array.type) and types.is_floating(array.type.value_type):
        cells = array.flatten().to_numpy(zero_copy_only=False)
        return None if array.null_count else _from_array(name, cells.reshape(len(array), -1))
    kind = array.type.value_type if types.is_dictionary(array.type) else array.type
    if not (types.is_string(kind) or types.is_large_string(kind)):
        return None
    coded = array.cast(kind).dictionary_encode()
    labels, rank = np.unique(np.array(coded.dictionary.to_pylist(), object), return_inverse=True)
    codes = np.append(rank, -1)[coded.indices.fill_null(-1).to_numpy()]
    return Column(name, codes, tuple(labels), text=True)


def _categories(series: nw.Series) -> tuple[Any, ...]:
    """All of a categorical's levels in their order, those that do not occur too."""
    native = series.to_native()
    if isinstance(series.dtype, nw.Enum):
        return tuple(series.dtype.categories)
    if series.implementation.is_pyarrow():
        return tuple(native.combine_chunks().dictionary.to_pylist())
    return tuple(native.astype("category").cat.categories.tolist())
