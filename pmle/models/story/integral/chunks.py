"""Pack whole units into chunks of one shape.

The rows of a chunk lie end to end, and each has the position of its group in every grouping. Groups
of unequal size therefore need no padding, and one compiled program serves them all.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from jax import Array

from pmle.latents.design import Design, joined
from pmle.latents.groups import ROW, firsts
from pmle.models.pieces import bucket, next_fit, padded_size
from pmle.models.problem import Part, Parts, Piece
from pmle.models.story.packed import chunking
from pmle.models.story.sequence.lanes import in_lanes
from pmle.models.story.sequence.ordering import Sequences
from pmle.models.story.variables import RowArray
from pmle.numerics.arrays import PyTree

_SMALL, _SMALL_IF_CHEAP = 64, 1024
"""Up to this many groups, a chunk's size is rounded up to a power of two. The limit is higher for
one chunk of cheap rows, where compiling again costs more than the padding does."""
_FEW_VALUES = 10
"""A row is cheap with at most one continuous latent, and this many values of finite ones."""
_FEW_CHUNKS = 4
"""More chunks than this are split into at least two pieces, which run in threads. So are fewer, if
each takes a loop over time at hundreds of nodes."""
_WIDER = 2
"""A lane for each sequence is so much quicker that it is worth this many times the lanes."""

Chunk = dict[str, dict[str, Array]]
"""The rows' "cells", and for each grouping the arrays that `Tree` reads. Linked rows also have
"lanes": the "rows" at each step of each lane, and the flat "places" of the rows among those.
If each lane is to be summed as one sequence, it also says which steps are "used"."""


class Chunks:
    """Which rows and groups each chunk holds.

    Args:
        design: the arrangement of the latents.
        groups: each row's group, in each grouping.
        most_rows: the most rows in a chunk, unless one unit has more.
        shuffle: each unit's position in the order of packing, if not its own number.
        sequences: if the rows are linked, their sequences, none of which is then cut.
        has_chain: whether a hidden chain runs along those sequences.
    """

    def __init__(
        self,
        design: Design,
        groups: Mapping[str, np.ndarray],
        most_rows: int,
        shuffle: np.ndarray | None = None,
        sequences: Sequences | None = None,
        *,
        has_chain: bool = False,
    ) -> None:
        self.design, self.groups = design, groups
        self._sums_lanes = design.linked != ROW and not (
            has_chain or design.inside or design.crossed
        )
        """Whether a lane for each sequence would let quadrature use `recursion.totals`."""
        self._first_rows = {grouping: firsts(codes) for grouping, codes in groups.items()}
        unit_of_row = groups[design.unit]
        if sequences is not None:
            unit_of_row = joined([unit_of_row, sequences.codes])
        unit_of_row = unit_of_row if shuffle is None else shuffle[unit_of_row]
        unit_of = {grouping: unit_of_row[rows] for grouping, rows in self._first_rows.items()}
        chunk_of_unit = next_fit(np.bincount(unit_of[ROW]), most_rows)
        self.count = int(chunk_of_unit[-1]) + 1
        cheap_padding = self.count == 1 and design.dimensions <= 1 and design.values <= _FEW_VALUES
        self._members: dict[str, np.ndarray] = {}
        """For each grouping, the groups in each chunk, padded with -1."""
        self._positions: dict[str, np.ndarray] = {}
        """For each grouping, each group's position within its chunk."""
        for grouping, units in unit_of.items():
            order, chunk = np.argsort(units, kind="stable"), chunk_of_unit[units]
            sizes = np.bincount(chunk)
            position = self._positions[grouping] = np.empty(len(units), np.int32)
            position[order] = np.arange(len(units)) - (np.cumsum(sizes) - sizes)[chunk[order]]
            small = _SMALL_IF_CHEAP if cheap_padding else _SMALL
            self._members[grouping] = np.full((self.count, padded_size(sizes.max(), small)), -1)
            self._members[grouping][chunk, position] = np.arange(len(units))
        is_slow = design.linked != ROW and design.dimensions > 1
        fewest = 2 if self.count > (1 if is_slow else _FEW_CHUNKS) else 1
        pieces = max(math.ceil(self.count / chunking.PIECE_CHUNKS), fewest)
        self._piece_chunks = np.array_split(np.arange(self.count), pieces)
        self._lanes = sequences and self._in_lanes(sequences, chunk_of_unit[unit_of_row])

    def _in_lanes(self, sequences: Sequences, chunk_of_row: np.ndarray) -> dict[str, np.ndarray]:
        """The "lanes" of all the chunks."""
        steps, chunks = padded_size(sequences.lengths.max()), chunk_of_row[sequences.first_rows]
        members = np.split(np.argsort(chunks, kind="stable"), np.cumsum(np.bincount(chunks))[:-1])
        tables = [in_lanes(sequences, chosen, steps) for chosen in members]
        width, positions = max(table.shape[1] for table in tables), self._positions[ROW]
        most = max(map(len, members))
        apart = self._sums_lanes and most <= _WIDER * width
        if apart:
            width, tables = most, [in_lanes(sequences, each, steps, apart=True) for each in members]
        rows = np.empty((self.count, steps, width), np.int32)
        places, used = np.zeros(self._members[ROW].shape, np.int32), np.empty(rows.shape, bool)
        for k, table in enumerate(tables):
            table = np.pad(table, [(0, 0), (0, width - table.shape[1])], constant_values=-1)
            used[k], padding = table >= 0, np.where(table[0] < 0, table[0, 0], table[0])
            rows[k] = positions[np.where(used[k], table, padding)]
            places[k, rows[k][used[k]]] = np.flatnonzero(used[k])
        return {"rows": rows, "places": places} | ({"used": used} if apart else {})

    def members(self, grouping: str) -> np.ndarray:
        """The groups in the first chunk, padded with -1."""
        return self._members[grouping][0]

    def positions(self, grouping: str) -> np.ndarray:
        """Each group's position within its chunk."""
        return self._positions[grouping]

    def parts(self, arrays: Mapping[str, RowArray], weights: np.ndarray | None) -> Parts:
        """The rows' cells, with a weight for each unit. The padding repeats a chunk's first row."""
        return tuple(self._part(chunks, arrays, weights) for chunks in self._piece_chunks)

    def pieces(self, grouping: str, values: Sequence[PyTree]) -> list[Piece]:
        """Pair each part, or its results, with the groups of a grouping that it holds."""
        members = [self._members[grouping][chunks].ravel() for chunks in self._piece_chunks]
        return list(zip(members, values, strict=True))

    def _part(
        self, chunks: np.ndarray, arrays: Mapping[str, RowArray], weights: np.ndarray | None
    ) -> Part:
        stacked = self.count > 1
        # Data that fit in one chunk have no axis for the chunks, which a scalar index drops.
        index = np.resize(chunks, bucket(len(self._piece_chunks[0]))) if stacked else 0
        members = {grouping: table[index] for grouping, table in self._members.items()}
        rows = np.where(members[ROW] < 0, members[ROW][..., :1], members[ROW])
        used = {grouping: table >= 0 for grouping, table in members.items()}
        shared = [grouping for grouping in members if grouping != ROW]
        positions, first_rows = self._positions, self._first_rows
        chunk = {
            "cells": {cell: chunking.take(array, rows) for cell, array in arrays.items()},
            "used": used,
            "group": {name: positions[name][self.groups[name][rows]] for name in shared},
            "first": {
                name: positions[ROW][first_rows[name][members[name]]] * used[name]
                for name in shared
            },
        }
        if self._lanes:
            chunk["lanes"] = {name: table[index] for name, table in self._lanes.items()}
        unit = self.design.unit
        unit_weights = used[unit] * (1.0 if weights is None else weights[members[unit]])
        return Part(chunk, unit_weights, np.int64(len(chunks)) if stacked else None)
