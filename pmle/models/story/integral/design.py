"""How the groupings of a story's latents lie within one another, and so the order of the work."""

import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse
from scipy.sparse.csgraph import connected_components

from pmle.errors import ModelError, listing
from pmle.models.story.cells import Cells
from pmle.models.story.groups import ROW, firsts, grouping_of, lies_within
from pmle.models.story.variables import column_of

BLOCK = "block"
"""The grouping into sets of rows that crossed latents join."""
MOST_CROSSED = 2000
MOST_PAIRS = 4_000_000
MOST_DIMENSIONS = 100
MOST_VALUES = 4096

Relation = frozenset[tuple[str, str]]


@dataclass(frozen=True)
class Level:
    """The continuous latents of one grouping, or its finite ones."""

    key: str
    names: tuple[str, ...]
    size: int
    """Their coordinates, or their joint values."""


@dataclass(frozen=True)
class Design:
    """The levels in the order in which they are summed or integrated out, finest first."""

    inside: tuple[Level, ...]
    """Finite, each within all that follow."""
    nested: tuple[Level, ...]
    """Continuous, each within all that follow."""
    crossed: tuple[Level, ...]
    """Continuous, the one with the most latents first."""
    outside: tuple[Level, ...]
    """Finite, each around all that came before."""

    @property
    def continuous(self) -> tuple[Level, ...]:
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


def _told(levels: Collection[Level]) -> str:
    return listing(
        f"{name!r} ({'a row' if own.key == ROW else f'per {column_of(own.key)!r}'})"
        for own in levels
        for name in own.names
    )


def arrange(cells: Cells, within: Relation) -> tuple[Design, dict[str, np.ndarray]]:
    """The design, and each row's group in each of its groupings."""
    variables, groups = cells.sketch.variables, cells.groups | {ROW: np.arange(cells.count)}

    def inner(a: Level, b: Level) -> bool:
        return a.key in (ROW, b.key) or (a.key, b.key) in within

    def levels(finite: bool) -> list[Level]:
        own = [variables[name] for name in cells.plan.held if variables[name].discrete == finite]
        found = []
        for key in dict.fromkeys(map(grouping_of, own)):
            same = [variable for variable in own if grouping_of(variable) == key]
            size = math.prod(v.values for v in same) if finite else sum(v.coordinates for v in same)
            found.append(Level(key, tuple(variable.name for variable in same), size))
        return sorted(found, key=lambda a: -sum(inner(a, b) for b in found))

    finite, rest = levels(True), levels(False)
    outside = [own for own in finite if all(inner(other, own) for other in rest)]
    inside = [own for own in finite if own not in outside]
    pairs = [*itertools.pairwise(finite), *itertools.product(inside, rest)]
    for pair in (pair for pair in pairs if not inner(*pair)):
        raise ModelError(
            f"the latents {_told(pair)} cannot be summed out together. The groups of a finite "
            "latent must nest with those of the other finite ones, and either lie within those "
            "of all the continuous ones or hold them all."
        )
    nested = []
    while rest and all(inner(rest[0], other) for other in rest):
        nested.append(rest.pop(0))
    rest.sort(key=lambda level: -level.size * (groups[level.key].max() + 1))
    design = Design(*map(tuple, (inside, nested, rest, outside)))
    if rest:
        groups[BLOCK] = joined([groups[level.key] for level in rest])
    _check_limits(design, groups)
    return design, groups


def latents_in_blocks(levels: Sequence[Level], block: str, groups: Mapping[str, np.ndarray]) -> Any:
    """How many coordinates these levels have in each block."""
    return sum(
        level.size * np.bincount(groups[block][firsts(groups[level.key])]) for level in levels
    )


def _check_limits(design: Design, groups: Mapping[str, np.ndarray]) -> None:
    finite = design.inside + design.outside
    if (values := math.prod(level.size for level in finite)) > MOST_VALUES:
        raise ModelError(
            f"the latents {_told(finite)} have {values:,} joint values, and the limit for those "
            f"that a group shares is {MOST_VALUES:,}"
        )
    if design.dimensions > MOST_DIMENSIONS:
        raise ModelError(
            f"the latents {_told(design.continuous)} have {design.dimensions:,} dimensions in "
            f"one row, and the limit is {MOST_DIMENSIONS}"
        )
    if design.crossed:
        most, others = (
            latents_in_blocks(own, BLOCK, groups)
            for own in (design.crossed[:1], design.crossed[1:])
        )
        for k in np.flatnonzero((others > MOST_CROSSED) | (most * others > MOST_PAIRS))[:1]:
            raise ModelError(
                f"the crossed groupings join {most[k] + others[k]:,} latents: {most[k]:,} of "
                f"{_told(design.crossed[:1])} and {others[k]:,} of {_told(design.crossed[1:])}. "
                f"The limit is {MOST_CROSSED:,} for the second count, and {MOST_PAIRS:,} for "
                "their product. If one grouping is meant to nest in another, give each of its "
                "groups a label of its own."
            )
