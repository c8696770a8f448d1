"""Arrange a story's latents into a `Design`, by how their groupings lie within one another."""

import itertools
import math
from collections.abc import Collection, Mapping

import numpy as np

from pmle.errors import ModelError, listing
from pmle.latents.design import BLOCK, Design, LatentGroup, Relation, joined, latents_in_blocks
from pmle.latents.groups import ROW
from pmle.models.story.inputs import RowInputs
from pmle.models.story.variables import column_of, grouping_of

MOST_CROSSED = 2000
MOST_PAIRS = 4_000_000
MOST_DIMENSIONS = 100
MOST_VALUES = 4096


def _told(levels: Collection[LatentGroup]) -> str:
    return listing(
        f"{name!r} ({'a row' if own.key == ROW else f'per {column_of(own.key)!r}'})"
        for own in levels
        for name in own.names
    )


def arrange(cells: RowInputs, within: Relation) -> tuple[Design, dict[str, np.ndarray]]:
    """The design, and each row's group in each of its groupings."""
    variables, groups = cells.trace.variables, cells.groups | {ROW: np.arange(cells.count)}

    def inner(a: LatentGroup, b: LatentGroup) -> bool:
        return a.key in (ROW, b.key) or (a.key, b.key) in within

    def levels(finite: bool) -> list[LatentGroup]:
        own = [
            variables[name] for name in cells.plan.integrated if variables[name].discrete == finite
        ]
        found = []
        for key in dict.fromkeys(map(grouping_of, own)):
            same = [variable for variable in own if grouping_of(variable) == key]
            size = (
                math.prod(v.value_count for v in same)
                if finite
                else sum(v.coordinates for v in same)
            )
            normal = tuple(v.normal for v in same for _ in range(0 if finite else v.coordinates))
            found.append(LatentGroup(key, tuple(variable.name for variable in same), size, normal))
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
