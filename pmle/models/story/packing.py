"""Cut rows into padded pieces of a few standard shapes, so that new data rarely recompile."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from pmle.dist.observed import SparseRow
from pmle.models.pieces import bucket
from pmle.models.problem import Part
from pmle.numerics.compiling import on_cpu

_FEWEST_ROWS = 32
_CHUNK_ROWS = 1024
"""A chunk's intermediate arrays should stay in the processor's cache."""
_CHUNK_CELLS = 2**20
PIECE_CHUNKS = 64


def chunk_rows(cost: int) -> int:
    """How many rows a chunk should hold, if each is this much work."""
    budget = _CHUNK_CELLS * (1 if on_cpu() else 16) // cost
    return int(np.clip(bucket(budget) // 2, 1, _CHUNK_ROWS * (1 if on_cpu() else 256)))


def take(array: Any, rows: np.ndarray) -> Any:
    """The cells of these rows, in the shape of `rows`."""
    if isinstance(array, np.ndarray):
        return array[rows]
    own = _sparse_rows(array[rows.ravel()], bucket(np.diff(array.indptr).max(), 16))
    return SparseRow(*(half.reshape((*rows.shape, -1)) for half in own))


def _sparse_rows(matrix: Any, width: int) -> SparseRow:
    lengths = np.diff(matrix.indptr)
    used = np.arange(width) < lengths[:, None]
    positions, counts = np.zeros(used.shape, np.int32), np.zeros(used.shape)
    positions[used], counts[used] = matrix.indices, matrix.data
    return SparseRow(positions, counts)


def _groups(arrays: dict[str, Any], count: int) -> Iterator[tuple[Any, int]]:
    """Sets of rows that are packed together, each with the width of its sparse cells."""
    sparse = [
        np.diff(array.indptr) for array in arrays.values() if not isinstance(array, np.ndarray)
    ]
    if not sparse:
        yield range(count), 0
        return
    # Rows of like length go together, so that one long row does not pad all the others.
    lengths = np.max(sparse, axis=0)
    widths = 4 ** np.ceil(np.log(np.maximum(lengths, 16)) / np.log(4) - 1e-9).astype(int)
    if len(lengths) * lengths.max() < _CHUNK_CELLS:
        widths[:] = widths.max()
    for width in np.unique(widths):
        yield np.flatnonzero(widths == width), int(width)


def pack(
    arrays: dict[str, Any], weights: np.ndarray | None, count: int, cost: int
) -> Iterator[tuple[Any, Part]]:
    """Pieces of the rows, each with the rows that it holds. `cost` is the work for one row.

    Padding repeats a real row with weight 0. A full piece of dense cells is a view, not a copy.
    """
    for rows, width in _groups(arrays, count):
        chunk = chunk_rows(cost * max(width, 1))
        if len(rows) <= chunk:
            shape: tuple[int, ...] = (min(bucket(len(rows), _FEWEST_ROWS), chunk),)
        else:
            needed = -(-len(rows) // chunk)
            shape = (4 if needed <= 4 else 16 if needed <= 16 else PIECE_CHUNKS, chunk)
        size = int(np.prod(shape))
        for start in range(0, len(rows), size):
            own = rows[start : start + size]
            yield own, _piece(arrays, weights, own, shape, width)


def _piece(
    arrays: dict[str, Any], weights: Any, rows: Any, shape: tuple[int, ...], width: int
) -> Part:
    size, index = (
        int(np.prod(shape)),
        slice(rows.start, rows.stop) if isinstance(rows, range) else rows,
    )

    def padded(array: np.ndarray, filler: Any = None) -> np.ndarray:
        if len(array) < size:
            whole = np.empty((size, *array.shape[1:]), array.dtype)
            whole[: len(array)], whole[len(array) :] = array, array[0] if filler is None else filler
            array = whole
        return array.reshape(shape + array.shape[1:])

    cells = {
        name: padded(array[index])
        if isinstance(array, np.ndarray)
        else SparseRow(*map(padded, _sparse_rows(array[index], width)))
        for name, array in arrays.items()
    }
    own = np.broadcast_to(1.0, len(rows)) if weights is None else weights[index]
    return Part(cells, padded(own, 0.0), np.int64(-(-len(rows) // shape[1])) if shape[1:] else None)
