"""Convert a list, an array, a series or a table into a `Column`."""

import collections
import dataclasses
import datetime
import decimal
import numbers
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import narwhals as nw
import numpy as np
import scipy.sparse

from pmle.data.column.record import Column
from pmle.data.labels import Label, as_label, lookup_key
from pmle.errors import DataError

LARGEST_COPY = 1 << 20
"""Arrays below this many bytes are copied, so that editing them later cannot change a fit."""
_LARGEST_EXACT = 2**53
"""Beyond this, floats skip some whole numbers."""

_SORTS = {
    "numbers": numbers.Real | np.bool_ | decimal.Decimal,
    "text": str,
    "dates": datetime.date,
    "durations": datetime.timedelta,
}


def to_column(name: Any, source: Any) -> Column:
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
    if hasattr(getattr(source, "dtype", None), "pyarrow_dtype"):  # pandas, backed by Arrow
        source = sys.modules["pyarrow"].array(source)
    if hasattr(source, "to_pylist") and not hasattr(source, "schema"):  # a bare Arrow array
        source = sys.modules["pyarrow"].chunked_array(
            getattr(source, "chunks", [source]), source.type
        )
    elif hasattr(source, "isna") and not hasattr(source, "iloc"):  # a pandas array or index
        source = sys.modules["pandas"].Series(source)
    wrapped = nw.from_native(source, allow_series=True, eager_only=True, pass_through=True)
    if isinstance(wrapped, nw.Series):
        return _from_series(name, wrapped)
    if isinstance(wrapped, nw.DataFrame):
        columns = [to_column(key, wrapped.get_column(key).to_native()) for key in wrapped.columns]
        return _side_by_side(name, columns)
    return _from_array(name, np.asarray(source))


def _side_by_side(name: str, columns: list[Column]) -> Column:
    """Numeric columns joined into one 2-D column."""
    for column in columns:
        if column.text or column.values.ndim != 1:
            raise DataError(
                f"column {column.name!r} of {name!r} must hold one number a row.{column.why_text()}"
            )
    if not columns:
        raise DataError(f"{name!r} is a table with no columns")
    return Column(
        name,
        np.stack([column.values for column in columns], axis=1),
        elements=tuple(column.name for column in columns),
        single=any(column.single for column in columns),
    )


def _from_array(name: str, array: np.ndarray) -> Column:
    kind = array.dtype.kind
    if kind in "biuf":
        dtype: type = {"b": bool, "f": np.float64}.get(kind, np.int64)
        if array.dtype == np.uint64 and array.max(initial=0) >= 2**63:
            dtype = np.uint64
        # A new view escapes JAX's cache of converted arrays, which may hold this one as float32.
        values: np.ndarray = array.astype(dtype, copy=array.nbytes < LARGEST_COPY).view()
        return Column(name, values, single=kind == "f" and array.itemsize < 8)
    if kind in "US":
        labels, codes = np.unique(array.astype(str), return_inverse=True)
        return Column(name, codes.reshape(array.shape), tuple(labels.tolist()), text=True)
    if kind in "Mm":
        times = np.unique(array[~np.isnat(array)])
        codes = np.where(np.isnat(array), -1, np.searchsorted(times, array))
        return _dated(name, codes, times if kind == "M" else times.astype("m8[us]"))
    if kind in "OT":
        return _from_objects(name, array.astype(object))
    raise DataError(f"column {name!r} has type {array.dtype}: convert it to numbers or text")


def _dated(name: str, codes: np.ndarray, dates: Sequence[object] | np.ndarray) -> Column:
    labels = tuple(map(as_label, dates))
    if len(set(labels)) < len(labels):
        raise DataError(
            f"column {name!r} has times under a microsecond apart: convert it to whole numbers"
        )
    return Column(name, codes, labels, text=True)


def _from_list(name: str, items: Sequence[object]) -> Column:
    try:
        array = np.array(items)
    except ValueError:
        return _from_sequences(name, items)
    # NumPy would turn the numbers in a list with text into text, round huge whole numbers, and
    # turn booleans beside NaN into floats.
    lossy = array.dtype.kind == "U"
    if array.dtype == float:
        gaps = array.ndim == 1 and np.isnan(array).any()
        lossy = _beyond_floats(array) or bool(gaps and bool in set(map(type, items)))
    return _from_array(name, np.array(items, dtype=object) if lossy else array)


def _beyond_floats(array: np.ndarray) -> bool:
    return bool((np.abs(array) >= _LARGEST_EXACT).any())


def _is_missing(item: object) -> bool:
    return (
        item is None
        or type(item).__name__ in ("NAType", "NaTType")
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
    items = [None if _is_missing(item) else item for item in cells.ravel().tolist()]
    types = set(map(type, items)) - {type(None)}
    if cells.ndim == 1 and any(issubclass(cls, list | tuple | np.ndarray) for cls in types):
        return _from_sequences(name, items)
    if not all(issubclass(cls, _SORTS["numbers"] | str) for cls in types):
        items = list(map(as_label, items))
    if _sort_of(name, items, cells.shape) == "numbers":
        return _from_numbers(name, items, cells.shape)
    labels = tuple(sorted({as_label(item) for item in set(items) - {None}}, key=lookup_key))  # type: ignore[arg-type]
    position: dict[object, int] = {label: k for k, label in enumerate(labels)}
    codes = np.array([position.get(item, -1) for item in items])
    return Column(name, codes.reshape(cells.shape), labels, text=True)


def _sort_of(name: str, items: Sequence[object], shape: tuple[int, ...]) -> str:
    """Whether most cells are "numbers", "text" or another of `_SORTS`. Raises if some are not."""
    types = collections.Counter(type(item) for item in items if item is not None)
    counts = {
        sort: sum(count for cls, count in types.items() if issubclass(cls, allowed))
        for sort, allowed in _SORTS.items()
    }
    sort = max(counts, key=counts.__getitem__)
    if counts[sort] < types.total():
        at = next(i for i, v in enumerate(items) if not (v is None or isinstance(v, _SORTS[sort])))
        row = np.unravel_index(at, shape)[0] if shape else 0
        rule = "a column holds either numbers or text"
        if isinstance(items[at], Mapping):
            rule = "records and nested dicts must be made a table first, as by pandas.DataFrame"
        raise DataError(f"column {name!r}, row {row} is {items[at]!r}: {rule}")
    return sort


def _from_numbers(name: str, items: Sequence[object], shape: tuple[int, ...]) -> Column:
    array = np.array([np.nan if item is None else item for item in items])
    array = (array.astype(float) if array.dtype == object else array).reshape(shape)
    types = set(map(type, items)) - {type(None)}
    if array.dtype.kind != "f" or not types:
        return _from_array(name, array)
    if all(issubclass(cls, bool | np.bool_) for cls in types):
        return _as_floats(name, array, "b")
    whole = all(issubclass(cls, numbers.Integral) for cls in types)
    return _as_floats(name, array, "i") if whole else _from_array(name, array)


def _as_floats(name: str, array: np.ndarray, kind: str) -> Column:
    """Whole numbers ("i") or booleans ("b") that are held as floats, usually because of NaN."""
    column = _from_array(name, array)
    if _beyond_floats(array):
        return dataclasses.replace(column, rounded=True)
    return dataclasses.replace(column, given_kind=kind)


def _from_series(name: str, series: nw.Series) -> Column:
    dtype = series.dtype
    if dtype in (nw.Date, nw.Datetime, nw.Duration):
        dates, seen = series.drop_nulls().unique().sort(), ~series.is_null().to_numpy()
        codes = np.full(len(series), -1)
        codes[seen] = np.searchsorted(dates.to_numpy(), series.drop_nulls().to_numpy())
        return _dated(name, codes, dates.to_list())
    if dtype.is_temporal():
        raise DataError(f"column {name!r} has type {dtype}: convert it to numbers or text")
    numeric = dtype.is_integer() or dtype.is_float() or dtype == nw.Boolean
    if numeric and dtype not in (nw.Int128, nw.UInt128):
        if not series.null_count():
            return _from_array(name, series.to_numpy())
        filled = series.fill_null(False if dtype == nw.Boolean else 0).to_numpy()
        array = np.where(series.is_null().to_numpy(), np.nan, filled)
        if dtype.is_float():
            return _from_array(name, array)
        return _as_floats(name, array, "i" if dtype.is_integer() else "b")
    column = _from_arrow(name, series) if series.implementation.is_pyarrow() else None
    column = column or _from_list(name, series.to_list())
    if (labels := _categories(series)) is None:
        return column
    text = column.text or (bool(labels) and isinstance(labels[0], str))
    if text and not column.text:  # every cell is missing
        column = column.as_missing_text()
    ordered = nw.is_ordered_categorical(series) or labels != tuple(sorted(labels))
    values = column.codes(labels) if text else column.values
    return dataclasses.replace(column, values=values, labels=labels, ordered=ordered)


def _from_arrow(name: str, series: nw.Series) -> Column | None:
    """Text, or vectors of floats, without making a Python object of each cell."""
    array, types = series.to_native().combine_chunks(), sys.modules["pyarrow"].types
    if types.is_fixed_size_list(array.type) and types.is_floating(array.type.value_type):
        cells = array.flatten().to_numpy(zero_copy_only=False)
        return None if array.null_count else _from_array(name, cells.reshape(len(array), -1))
    kind = array.type.value_type if types.is_dictionary(array.type) else array.type
    if not (types.is_string(kind) or types.is_large_string(kind) or types.is_string_view(kind)):
        return None
    if types.is_dictionary(array.type):
        array = array.dictionary.cast("large_string").take(array.indices)
    coded = array.cast("large_string").dictionary_encode()
    labels, rank = np.unique(np.array(coded.dictionary.to_pylist(), object), return_inverse=True)
    codes = np.append(rank, -1)[coded.indices.fill_null(-1).to_numpy()]
    return Column(name, codes, tuple(labels), text=True)


def _categories(series: nw.Series) -> tuple[Label, ...] | None:
    """All of a categorical's levels in their order, those that do not occur too.

    A Polars Categorical and an unordered Arrow dictionary have none: they list their values as
    they first occur.
    """
    native, library = series.to_native(), series.implementation
    if isinstance(series.dtype, nw.Enum):
        labels = series.dtype.categories
    elif series.dtype != nw.Categorical or library.is_polars():
        return None
    elif not library.is_pyarrow():
        labels = native.cat.categories
    elif native.type.ordered:
        labels = native.combine_chunks().dictionary.to_pylist()
    else:
        return None
    return tuple(as_label(label) for label in labels if label is not None)
