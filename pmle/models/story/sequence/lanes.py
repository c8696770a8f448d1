"""Pack whole sequences side by side, so that one step of a loop serves many of them.

A *lane* holds one sequence or several end to end, and all the lanes of a chunk have the same number
of steps. Arrays in lanes have the steps on axis 0 and the lanes on axis 1. The padding repeats a
sequence's first row, which reads nothing from the step before it.
"""

import math

import jax
import numpy as np

from pmle.models.pieces import bucket, next_fit, padded_size
from pmle.models.problem import Part, Piece
from pmle.models.story.packed.chunking import PIECE_CHUNKS, chunk_rows, take
from pmle.models.story.sequence.ordering import Sequences
from pmle.numerics.arrays import PyTree

ROOMIER = 4
"""A chunk of sequences has this many times the usual rows, since a step takes only one a lane."""
_FEWEST_LANES, _MOST_CELLS = 8, 2**22
"""Even long sequences go this many side by side, as long as a chunk has at most so many numbers."""


def in_lanes(
    sequences: Sequences, chosen: np.ndarray, steps: int, *, apart: bool = False
) -> np.ndarray:
    """The rows of these sequences, with a lane in each column and -1 for padding.

    With `apart`, each sequence has a lane of its own.
    """
    lengths, rows = sequences.lengths[chosen], sequences.rows_of(chosen)
    lanes = np.arange(len(chosen)) if apart else next_fit(lengths, steps)
    starts = np.cumsum(lengths) - lengths
    starts -= starts[np.searchsorted(lanes, lanes)]
    table = np.full((steps, lanes[-1] + 1), -1)
    table[np.repeat(starts, lengths) + sequences.steps[rows], np.repeat(lanes, lengths)] = rows
    return table


def pack(
    arrays: PyTree,
    weights: np.ndarray | None,
    sequences: Sequences,
    cost: int,
    chosen: np.ndarray | None = None,
    chunk_size: int | None = None,
) -> list[Piece]:
    """Cut the rows of all the sequences, or of those `chosen`, into pieces in lanes.

    `cost` is as for `chunk_rows`. A `chunk_size` says about how many rows a chunk is to have.
    """
    chosen = np.arange(sequences.count) if chosen is None else chosen
    steps = padded_size(sequences.lengths[chosen].max())
    table = in_lanes(sequences, chosen, steps)
    fewest = min(_FEWEST_LANES, _MOST_CELLS // (cost * steps))
    most = chunk_size // steps if chunk_size else max(ROOMIER * chunk_rows(cost) // steps, fewest)
    width = min(bucket(table.shape[1]), bucket(most))
    count = math.ceil(table.shape[1] / width)
    size = min(bucket(count), PIECE_CHUNKS)
    padding = math.ceil(count / size) * size * width - table.shape[1]
    table = np.pad(table, [(0, 0), (0, padding)], constant_values=-1)
    chunks, pieces = table.reshape(steps, -1, width).swapaxes(0, 1), list[Piece]()
    for start in range(0, count, size):
        rows = chunks[start : start + size] if count > 1 else chunks[0]
        filled = np.where(rows < 0, table[0, 0], rows)
        counts = (rows >= 0) * (1.0 if weights is None else weights[filled])
        part = Part(
            jax.tree.map(lambda array, filled=filled: take(array, filled), arrays),
            counts.reshape(*rows.shape[:-2], -1),
            np.int64(min(size, count - start)) if count > 1 else None,
        )
        pieces.append((rows.ravel(), part))
    return pieces
