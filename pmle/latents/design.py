"""Which groupings are nested and which are crossed, and so the order of elimination."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import scipy.sparse
from scipy.sparse.csgraph import connected_components

from pmle.latents.groups import ROW, firsts, lies_within

BLOCK = "block"
"""The key of the grouping into blocks, in a crossed design."""
Relation = frozenset[tuple[str, str]]
"""The pairs of keys (a, b) for which grouping a is nested in grouping b."""


@dataclass(frozen=True)
class LatentGroup:
    """A level: either the continuous latents of one grouping, or its finite latents."""

    key: str
    names: tuple[str, ...]
    size: int
    """The number of coordinates in one group or, for finite latents, the number of joint values."""
    normal: tuple[bool, ...]
    """Whether each coordinate's prior is normal."""
    series: str | None = None
    """If the prior links the level's groups, the key of the grouping within which it does."""


@dataclass(frozen=True)
class Design:
    """The levels in the order in which they are summed or integrated out, finest first."""

    inside: tuple[LatentGroup, ...]
    """The finite levels that are summed out inside the integral, each nested in all later ones."""
    nested: tuple[LatentGroup, ...]
    """The continuous levels that are nested in all later ones."""
    crossed: tuple[LatentGroup, ...]
    """The other continuous levels, starting with the largest. If there are any, H is sparse."""
    outside: tuple[LatentGroup, ...]
    """The finite levels that are summed out after the integral. Each contains all earlier ones."""
    linked: str = ROW
    """The key of a grouping within which the latents act on rows through earlier rows."""

    @property
    def continuous(self) -> tuple[LatentGroup, ...]:
        """The continuous levels, in the order in which a row holds their coordinates."""
        return self.nested + self.crossed

    @property
    def dimensions(self) -> int:
        """How many coordinates one row has."""
        return sum(level.size for level in self.continuous)

    @property
    def values(self) -> int:
        """How many joint values one row's finite latents have."""
        return math.prod(level.size for level in self.inside + self.outside)

    @property
    def atom(self) -> str:
        """The key of the grouping into atoms, which are independent given continuous latents."""
        return self.inside[-1].key if self.inside else self.linked

    @property
    def block(self) -> str:
        """The key of the grouping into blocks, each of which has one integral."""
        return BLOCK if self.crossed else self.nested[-1].key if self.nested else ROW

    @property
    def unit(self) -> str:
        """The key of the grouping into units, which are independent of one another."""
        return self.outside[-1].key if self.outside else self.block


def joined(groups: Sequence[np.ndarray]) -> np.ndarray:
    """Each row's connected component, where rows that share any group are connected."""
    starts = np.cumsum([0, *(codes.max() + 1 for codes in groups)])
    ends = np.concatenate([codes + start for codes, start in zip(groups, starts, strict=False)])
    links = np.ones(len(ends), bool), (np.tile(groups[0], len(groups)), ends)
    graph = scipy.sparse.coo_array(links, shape=(starts[-1], starts[-1]))
    return connected_components(graph, directed=False)[1][groups[0]]


def relation(groups: Mapping[str, np.ndarray]) -> Relation:
    """The pairs (a, b) of groupings for which each group of a lies in one group of b."""
    pairs = itertools.permutations(groups, 2)
    return frozenset((a, b) for a, b in pairs if lies_within(groups[a], groups[b]))


def latents_in_blocks(
    levels: Sequence[LatentGroup], block: str, groups: Mapping[str, np.ndarray]
) -> np.ndarray:
    """How many coordinates these levels have in each block."""
    return np.sum(
        [level.size * np.bincount(groups[block][firsts(groups[level.key])]) for level in levels], 0
    )
