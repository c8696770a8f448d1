"""How the groupings of some latents lie within one another, and so the order of the work."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse
from scipy.sparse.csgraph import connected_components

from pmle.latents.groups import ROW, firsts, lies_within

BLOCK = "block"
"""The grouping into sets of rows that crossed latents join."""
Relation = frozenset[tuple[str, str]]


@dataclass(frozen=True)
class LatentGroup:
    """The continuous latents of one grouping, or its finite ones."""

    key: str
    names: tuple[str, ...]
    size: int
    """Their coordinates, or their joint values."""
    normal: tuple[bool, ...]
    """Whether each coordinate's prior is normal."""


@dataclass(frozen=True)
class Design:
    """The levels in the order in which they are summed or integrated out, finest first."""

    inside: tuple[LatentGroup, ...]
    """Finite, each within all that follow."""
    nested: tuple[LatentGroup, ...]
    """Continuous, each within all that follow."""
    crossed: tuple[LatentGroup, ...]
    """Continuous, the one with the most latents first."""
    outside: tuple[LatentGroup, ...]
    """Finite, each around all that came before."""

    @property
    def continuous(self) -> tuple[LatentGroup, ...]:
        """The levels whose coordinates a row has, in their order."""
        return self.nested + self.crossed

    @property
    def dimensions(self) -> int:
        """How many coordinates one row has."""
        return sum(level.size for level in self.continuous)

    @property
    def atom(self) -> str:
        """The finest grouping whose terms are independent, given the continuous latents."""
        return self.inside[-1].key if self.inside else ROW

    @property
    def block(self) -> str:
        """The grouping that has one integral a group."""
        return BLOCK if self.crossed else self.nested[-1].key if self.nested else ROW

    @property
    def unit(self) -> str:
        """The grouping into independent units."""
        return self.outside[-1].key if self.outside else self.block


def joined(groups: Sequence[np.ndarray]) -> np.ndarray:
    """Each row's set, where rows that share a group of any grouping are in one set."""
    starts = np.cumsum([0, *(own.max() + 1 for own in groups)])
    ends = np.concatenate([own + start for own, start in zip(groups, starts, strict=False)])
    links = np.ones(len(ends), bool), (np.tile(groups[0], len(groups)), ends)
    graph = scipy.sparse.coo_array(links, shape=(starts[-1], starts[-1]))
    return connected_components(graph, directed=False)[1][groups[0]]


def relation(groups: Mapping[str, np.ndarray]) -> Relation:
    """The pairs (a, b) of groupings for which each group of a lies in one group of b."""
    pairs = itertools.permutations(groups, 2)
    return frozenset((a, b) for a, b in pairs if lies_within(groups[a], groups[b]))


def latents_in_blocks(
    levels: Sequence[LatentGroup], block: str, groups: Mapping[str, np.ndarray]
) -> Any:
    """How many coordinates these levels have in each block."""
    return sum(
        level.size * np.bincount(groups[block][firsts(groups[level.key])]) for level in levels
    )
