"""Pack whole units into chunks of one shape.

The rows of a chunk lie end to end, each with the place of its group in every grouping. So ragged
groups cost no padding, and one compiled program serves them all.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from pmle.latents.design import Design
from pmle.latents.groups import ROW, firsts
from pmle.models.pieces import bucket
from pmle.models.problem import Part
from pmle.models.story import packing

_FEW_CROSSED = 64


def _room(count: int, small: int) -> int:
    """A standard size: a power of two if small, and otherwise within an eighth of the count."""
    step = bucket(count, 8) // (1 if count <= small else 16)
    return -(-int(count) // step) * step


class Chunks:
    """Which rows and groups each chunk holds. `shuffle` gives each unit another turn."""

    def __init__(
        self,
        design: Design,
        groups: Mapping[str, np.ndarray],
        most_rows: int,
        shuffle: np.ndarray | None = None,
    ) -> None:
        self.design, self.groups = design, groups
        self._firsts = {key: firsts(own) for key, own in groups.items()}
        owners = {key: groups[design.unit][own] for key, own in self._firsts.items()}
        if shuffle is not None:
            owners = {key: shuffle[own] for key, own in owners.items()}
        limits = {level.key: _FEW_CROSSED for level in design.crossed}
        counts = {key: np.bincount(owners[key]) for key in (ROW, *limits)}
        chunk_of = _fill(counts, limits | {ROW: most_rows})
        self.count = int(chunk_of[-1]) + 1
        self.members: dict[str, np.ndarray] = {}
        """For each grouping, the groups in each chunk, padded with -1."""
        self._places: dict[str, np.ndarray] = {}
        for key, units in owners.items():
            order, chunk = np.argsort(units, kind="stable"), chunk_of[units]
            sizes = np.bincount(chunk)
            place = self._places[key] = np.empty(len(units), np.int32)
            place[order] = np.arange(len(units)) - (np.cumsum(sizes) - sizes)[chunk[order]]
            small = _FEW_CROSSED if key in limits else 1024 if self.count == 1 else 64
            self.members[key] = np.full((self.count, _room(sizes.max(), small)), -1)
            self.members[key][chunk, place] = np.arange(len(units))
        pieces = max(-(-self.count // packing.PIECE_CHUNKS), 2 if self.count > 4 else 1)
        self._pieces = np.array_split(np.arange(self.count), pieces)

    def parts(self, arrays: Mapping[str, Any], weights: np.ndarray | None) -> list[Part]:
        """The rows' cells, with a weight a unit. Padding repeats a chunk's first row."""
        return [self._part(own, arrays, weights) for own in self._pieces]

    def places(self, key: str) -> list[np.ndarray]:
        """For each part, the group of this grouping that each of its results belongs to."""
        return [self.members[key][own].ravel() for own in self._pieces]

    def _part(self, own: np.ndarray, arrays: Mapping[str, Any], weights: Any) -> Part:
        padded = np.resize(own, bucket(len(self._pieces[0])))
        chunks = padded if self.count > 1 else 0
        members = {key: table[chunks] for key, table in self.members.items()}
        rows = np.where(members[ROW] < 0, members[ROW][..., :1], members[ROW])
        shared = [key for key in members if key != ROW]
        chunk = {
            "cells": {cell: packing.take(array, rows) for cell, array in arrays.items()},
            "used": {key: table >= 0 for key, table in members.items()},
            "group": {key: self._places[key][self.groups[key][rows]] for key in shared},
            "first": {
                key: self._places[ROW][self._firsts[key][members[key]]] * (members[key] >= 0)
                for key in shared
            },
        }
        units = members[self.design.unit]
        own_weights = (units >= 0) * (1.0 if weights is None else weights[units])
        return Part(chunk, own_weights, np.int64(len(own)) if self.count > 1 else None)


def _fill(counts: Mapping[str, np.ndarray], limits: Mapping[str, int]) -> np.ndarray:
    """Each unit's chunk, filling one after another. No limit is below the largest unit's count."""
    totals = {key: np.append(0, np.cumsum(own)) for key, own in counts.items()}
    rooms = {key: max(limits[key], own.max()) for key, own in counts.items()}
    ends = [0]
    while ends[-1] < len(counts[ROW]):
        reach = (own.searchsorted(own[ends[-1]] + rooms[k], "right") for k, own in totals.items())
        ends.append(int(min(reach)) - 1)
    return np.repeat(np.arange(len(ends) - 1), np.diff(ends))
