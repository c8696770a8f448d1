"""Data on disk, read a block of rows at a time: an Arrow dataset, or memory-mapped arrays."""

import math
import mmap
import sys
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import scipy.sparse

from pmle.data.column import shared_length, to_column
from pmle.errors import EmptyError

if TYPE_CHECKING:
    import pyarrow.dataset

BLOCK_CELLS = 2**22
"""About how many cells of the columns in use are in memory at once."""
_ROW_STEP = 2**16
"""A block's number of rows is rounded down to a multiple of this, if it is at least as large."""
_HEAD = 16
"""This many rows are read to find a column's type and shape."""


def is_arrow_dataset(data: object) -> bool:
    """Whether the data are a `pyarrow.dataset.Dataset`."""
    return isinstance(data, getattr(sys.modules.get("pyarrow.dataset"), "Dataset", ()))


class Source(ABC):
    """Data that can be read in blocks of rows, any number of times."""

    names: tuple[Hashable, ...]

    @abstractmethod
    def count(self, names: Sequence[Hashable]) -> int:
        """How many rows these columns have."""

    @abstractmethod
    def read(self, names: Sequence[Hashable], rows: int) -> Iterator[dict[Hashable, Any]]:
        """These columns, this many rows at a time."""

    @abstractmethod
    def head(self, name: Hashable) -> object:
        """A few of a column's first rows, which show its type and shape."""

    def block_rows(self, names: Sequence[Hashable]) -> int:
        """How many rows of these columns make a block."""
        shapes = (to_column(name, self.head(name)).values.shape[1:] for name in names)
        rows = max(BLOCK_CELLS // sum(map(math.prod, shapes)), 1)
        return rows // _ROW_STEP * _ROW_STEP or rows


class ArrowSource(Source):
    """An Arrow dataset, such as a folder of Parquet files."""

    def __init__(self, dataset: "pyarrow.dataset.Dataset") -> None:
        self._dataset, self.names = dataset, tuple(dataset.schema.names)
        # By default Arrow reads far ahead of the block that is being worked on.
        self._options: dict[str, object] = {"batch_readahead": 2, "fragment_readahead": 1}
        formats = sys.modules["pyarrow.dataset"]
        if isinstance(getattr(dataset, "format", None), formats.ParquetFileFormat):
            scan = formats.ParquetFragmentScanOptions(pre_buffer=False)
            self._options["fragment_scan_options"] = scan
        self._count = dataset.count_rows(**self._options)
        if not self._count:
            raise EmptyError("the data are empty: they have no rows")

    def count(self, names: Sequence[Hashable]) -> int:
        return self._count

    def head(self, name: Hashable) -> object:
        for batch in self._dataset.to_batches(columns=[name], **self._options):
            for first in np.flatnonzero(batch[name].is_valid())[:1]:
                return batch[name].slice(first, _HEAD)
        return self._dataset.head(_HEAD, columns=[name], **self._options)[name]

    def read(self, names: Sequence[Hashable], rows: int) -> Iterator[dict[Hashable, Any]]:
        arrow = sys.modules["pyarrow"]
        waiting: list[pyarrow.RecordBatch] = []
        count = 0
        for batch in self._dataset.to_batches(columns=list(names), **self._options):
            waiting, count = [*waiting, batch], count + len(batch)
            while count >= rows:
                table = arrow.Table.from_batches(waiting)
                waiting, count = table.slice(rows).to_batches(), count - rows
                yield {name: table[name].slice(0, rows) for name in names}
        if count:
            table = arrow.Table.from_batches(waiting)
            yield {name: table[name] for name in names}


class ArraySource(Source):
    """Arrays of one length, of which some are mapped from files."""

    def __init__(self, arrays: Mapping[Any, Any]) -> None:
        self._arrays, self.names = dict(arrays), tuple(arrays)

    def _array(self, name: Hashable) -> Any:
        """A column in a form whose rows can be sliced."""
        if scipy.sparse.issparse(self._arrays[name]):
            self._arrays[name] = self._arrays[name].tocsr()
        return self._arrays[name]

    def count(self, names: Sequence[Hashable]) -> int:
        lengths = {}
        for name in names:
            array = self._arrays[name]
            lengths[name] = array.shape[0] if hasattr(array, "shape") else len(array)
        return shared_length(lengths)

    def head(self, name: Hashable) -> object:
        return self._array(name)[:_HEAD]

    def read(self, names: Sequence[Hashable], rows: int) -> Iterator[dict[Hashable, Any]]:
        for start in range(0, self.count(names), rows):
            yield {name: self._array(name)[start : start + rows] for name in names}
            for name in names:
                _release(self._arrays[name])


def _release(array: object) -> None:
    """Free the memory of a mapped file's pages, unless they may hold unsaved changes."""
    if isinstance(array, np.memmap) and array.mode != "c" and hasattr(mmap, "MADV_DONTNEED"):
        while isinstance(array, np.ndarray):
            array = array.base
        if isinstance(array, mmap.mmap):
            array.madvise(mmap.MADV_DONTNEED)


def on_disk(data: object) -> bool:
    """Whether the data are an Arrow dataset, or hold a memory-mapped array."""
    columns = data.values() if isinstance(data, Mapping) else [data]
    return is_arrow_dataset(data) or any(isinstance(column, np.memmap) for column in columns)


def source_of(data: Any) -> Source | None:
    """The data as a source, if they are on disk."""
    if is_arrow_dataset(data):
        return ArrowSource(data)
    if isinstance(data, np.memmap) and data.dtype.names:
        return ArraySource({name: data[name] for name in data.dtype.names})
    return ArraySource(data) if on_disk(data) else None
