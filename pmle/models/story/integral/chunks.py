"""Pack whole units into chunks of one shape, and move values among a chunk's groupings.

The rows of a chunk lie end to end, each with the place of its group in every grouping. So ragged
groups cost no padding, and one compiled program serves them all.
"""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pmle.models.bound import Part
from pmle.models.pieces import bucket
from pmle.models.story import packing
from pmle.models.story.groups import ROW, firsts
from pmle.models.story.integral.design import Design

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


class Tree:
    """One chunk's groupings, in JAX. Values have the groups on axis 0."""

    def __init__(self, chunk: Mapping[str, Any]) -> None:
        self.used, self._group, self._first = chunk["used"], chunk["group"], chunk["first"]

    def parents(self, finer: str, coarser: str) -> Array:
        """The group of the coarser grouping that each group of the finer lies in."""
        own = self._group[coarser]
        return own if finer == ROW else self.first(own, finer)

    def first(self, values: Array, key: str) -> Array:
        """Values a row, at each group's first row."""
        return values if key == ROW else _take(values, self._first[key])

    def masked(self, values: Array, key: str, other: Any = 0.0) -> Array:
        """The values, with another in each place that is padding."""
        return select(self.used[key], values, other)

    def up(self, values: Array, finer: str, coarser: str) -> Array:
        """The sum within each group of the coarser grouping."""
        values = self.masked(values, finer)
        if finer == coarser:
            return values
        parents, count = self.parents(finer, coarser), len(self.used[coarser])
        return jax.ops.segment_sum(values, parents, count, mode="promise_in_bounds")

    def down(self, values: Array, coarser: str, finer: str) -> Array:
        """Each group's value, for each group of the finer grouping within it."""
        return values if finer == coarser else _take(values, self.parents(finer, coarser))


def _take(values: Array, index: Array) -> Array:
    return jnp.asarray(values).at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def select(which: Array, chosen: Any, other: Any) -> Array:
    """`where`, with the condition on the leading axes."""
    return jnp.where(which.reshape(which.shape + (1,) * (chosen.ndim - which.ndim)), chosen, other)
