"""Cut rows into padded pieces of a few standard shapes, so that new data rarely compile again.

A *piece* is the argument of one call of compiled code. A large piece stacks several *chunks*, which
that code takes one after another, so that its intermediate arrays stay small.
"""

import math
from collections.abc import Iterator

import jax
import numpy as np
from scipy.sparse import csr_array

from pmle.dist.observed import SparseRow
from pmle.models.pieces import bucket
from pmle.models.problem import Part, Piece
from pmle.models.story.variables import RowArray
from pmle.numerics.arrays import PyTree
from pmle.numerics.compiling import on_cpu

_FEWEST_ROWS = 32
"""A piece is padded to at least this many rows, so that all small data share one shape."""
_CHUNK_ROWS, _CHUNK_CELLS = 1024, 2**20
"""The most rows, and the most numbers, in a chunk. Its arrays then stay in a CPU's cache."""
_DEVICE_ROWS, _DEVICE_CELLS = 2**18, 2**24
"""The same limits on an accelerator, which needs large chunks to be kept busy."""
PIECE_CHUNKS = 64
"""The most chunks in a piece. More rows than that make several pieces of the same shape."""
_CHUNK_COUNTS = (4, 16, PIECE_CHUNKS)
"""The numbers of chunks to which a piece is padded. Each is compiled separately."""
_TOY_SHAPE = (24, 256)
"""The chunks, and the rows in each, of an extended likelihood's data that are no larger. Simulated
data sets differ in length, and compiled code loops over as many chunks as are in use."""
_LEAST_WIDTH, _WIDTH_RATIO = 16, 4
"""A sparse row is padded to at least this many entries, and to a power of this ratio."""
_LOG_SLACK = 1e-9
"""This is taken from a logarithm before rounding it up, so that an exact power stays as it is."""


def chunk_rows(cost: int) -> int:
    """How many rows a chunk should hold, if each row's computation holds `cost` numbers."""
    rows, cells = (_CHUNK_ROWS, _CHUNK_CELLS) if on_cpu() else (_DEVICE_ROWS, _DEVICE_CELLS)
    return int(np.clip(bucket(cells // cost) // 2, 1, rows))


def take(array: RowArray, rows: np.ndarray) -> np.ndarray | SparseRow:
    """One cell of these rows, with the axes of `rows` first."""
    if not isinstance(array, csr_array):
        return array[rows]
    flat = _sparse_rows(array[rows.ravel()], bucket(np.diff(array.indptr).max(), _LEAST_WIDTH))
    return SparseRow(*(field.reshape((*rows.shape, -1)) for field in flat))


def _sparse_rows(matrix: csr_array, width: int) -> SparseRow:
    """Each row's non-zero entries and their positions, padded with zeros to this width."""
    used = np.arange(width) < np.diff(matrix.indptr)[:, None]
    positions, counts = np.zeros(used.shape, np.int32), np.zeros(used.shape)
    positions[used], counts[used] = matrix.indices, matrix.data
    return SparseRow(positions, counts)


def _by_width(arrays: PyTree, count: int) -> Iterator[tuple[range | np.ndarray, int]]:
    """Sets of rows that are packed together, each with the width of its sparse cells.

    Rows of similar length go together, so that one long row does not pad all the others.
    """
    sparse = [array for array in jax.tree.leaves(arrays) if not isinstance(array, np.ndarray)]
    if not sparse:
        yield range(count), 1
        return
    lengths = np.max([np.diff(matrix.indptr) for matrix in sparse], axis=0)
    powers = np.log(np.maximum(lengths, _LEAST_WIDTH)) / np.log(_WIDTH_RATIO)
    widths = _WIDTH_RATIO ** np.ceil(powers - _LOG_SLACK).astype(int)
    if len(lengths) * lengths.max() < _CHUNK_CELLS:  # Padding is then cheaper than compiling twice.
        widths[:] = widths.max()
    for width in np.unique(widths):
        yield np.flatnonzero(widths == width), int(width)


def pack(
    arrays: PyTree, weights: np.ndarray | None, count: int, cost: int, *, one_shape: bool = False
) -> list[Piece]:
    """Cut a pytree of `RowArray`s into pieces. `cost` is as for `chunk_rows`.

    With `one_shape`, all data from none to some thousands of rows get the same shape.
    """
    pieces = []
    for rows, width in _by_width(arrays, count):
        chunk = chunk_rows(cost * width)
        shape: tuple[int, ...] = _TOY_SHAPE[0], min(_TOY_SHAPE[1], chunk)
        if one_shape and len(rows) <= math.prod(shape):
            pieces.append((rows, _part(arrays, weights, rows, shape, width)))
            continue
        if len(rows) <= chunk:
            shape = (min(bucket(len(rows), _FEWEST_ROWS), chunk),)
        else:
            shape = (
                next((n for n in _CHUNK_COUNTS if n * chunk >= len(rows)), PIECE_CHUNKS),
                chunk,
            )
        size = math.prod(shape)
        for start in range(0, len(rows), size):
            chosen = rows[start : start + size]
            pieces.append((chosen, _part(arrays, weights, chosen, shape, width)))
    return pieces


def _part(
    arrays: PyTree,
    weights: np.ndarray | None,
    rows: range | np.ndarray,
    shape: tuple[int, ...],
    width: int,
) -> Part:
    """These rows in this shape. The padding repeats the first row, with weight 0."""
    size = math.prod(shape)
    # With a slice, a full piece of dense cells is a view of the data and not a copy.
    index = slice(rows.start, rows.stop) if isinstance(rows, range) else rows

    def padded(array: np.ndarray, filler: float | None = None) -> np.ndarray:
        if len(array) < size:
            whole = np.zeros((size, *array.shape[1:]), array.dtype)
            if len(array):
                whole[: len(array)] = array
                whole[len(array) :] = array[0] if filler is None else filler
            array = whole
        return array.reshape(shape + array.shape[1:])

    def cell(array: RowArray) -> np.ndarray | SparseRow:
        if isinstance(array, np.ndarray):
            return padded(array[index])
        return jax.tree.map(padded, _sparse_rows(array[index], width))

    row_weights = np.broadcast_to(1.0, len(rows)) if weights is None else weights[index]
    chunks = np.int64(math.ceil(len(rows) / shape[1])) if len(shape) > 1 else None
    return Part(jax.tree.map(cell, arrays), padded(row_weights, 0.0), chunks)
