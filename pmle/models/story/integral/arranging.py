"""Arrange a story's latents into a `Design`, according to how their groupings nest."""

import itertools
import math
from collections.abc import Collection, Mapping

import numpy as np

from pmle.errors import ModelError, listing
from pmle.latents.design import BLOCK, Design, LatentGroup, Relation, joined, latents_in_blocks
from pmle.latents.groups import ROW
from pmle.models.story.inputs import RowInputs
from pmle.models.story.variables import Variable, column_of, grouping_of

MOST_CROSSED = 2000
"""The most coordinates of a crossed block outside its largest level, which form a dense matrix."""
MOST_PAIRS = 4_000_000
"""The most entries of the dense matrix that links those coordinates to the largest level's."""
MOST_DIMENSIONS = 100
"""The most coordinates in one row. Each takes a Hessian-vector product in every Newton step."""
MOST_VALUES = 4096
"""The most joint values of the finite levels. Every row is evaluated at each of them."""


def arrange(inputs: RowInputs, within: Relation) -> tuple[Design, dict[str, np.ndarray]]:
    """The design, and each row's group in each of its groupings."""
    latents = [inputs.trace.variables[name] for name in inputs.plan.integrated]
    groups = inputs.groups | {ROW: np.arange(inputs.count)}

    def nests(finer: LatentGroup, coarser: LatentGroup) -> bool:
        return finer.key in (ROW, coarser.key) or (finer.key, coarser.key) in within

    def finest_first(variables: list[Variable]) -> list[LatentGroup]:
        levels = [
            _level(grouping, [latent for latent in variables if grouping_of(latent) == grouping])
            for grouping in dict.fromkeys(map(grouping_of, variables))
        ]
        return sorted(levels, key=lambda level: -sum(nests(level, other) for other in levels))

    finite = finest_first([latent for latent in latents if latent.discrete])
    continuous = finest_first([latent for latent in latents if not latent.discrete])
    outside = [level for level in finite if all(nests(other, level) for other in continuous)]
    inside = [level for level in finite if level not in outside]
    for pair in (*itertools.pairwise(finite), *itertools.product(inside, continuous)):
        if not nests(*pair):
            raise ModelError(
                f"the latents {_describe(pair)} cannot be summed out together. The groups of a "
                "finite latent must nest with those of the other finite ones, and either lie "
                "within those of all the continuous ones or hold them all."
            )
    nested, crossed = [], continuous
    while crossed and all(nests(crossed[0], other) for other in crossed):
        nested.append(crossed.pop(0))
    crossed.sort(key=lambda level: -level.size * (groups[level.key].max() + 1))
    design = Design(*map(tuple, (inside, nested, crossed, outside)))
    if crossed:
        groups[BLOCK] = joined([groups[level.key] for level in crossed])
    _check_limits(design, groups)
    return design, groups


def _level(grouping: str, latents: list[Variable]) -> LatentGroup:
    """The level of these latents, which are all finite or all continuous."""
    names = tuple(latent.name for latent in latents)
    if latents[0].discrete:
        return LatentGroup(grouping, names, math.prod(v.value_count for v in latents), ())
    normal = tuple(latent.normal for latent in latents for _ in range(latent.coordinates))
    return LatentGroup(grouping, names, len(normal), normal)


def _describe(levels: Collection[LatentGroup]) -> str:
    return listing(
        f"{name!r} ({'a row' if level.key == ROW else f'per {column_of(level.key)!r}'})"
        for level in levels
        for name in level.names
    )


def _check_limits(design: Design, groups: Mapping[str, np.ndarray]) -> None:
    finite = design.inside + design.outside
    if (values := math.prod(level.size for level in finite)) > MOST_VALUES:
        raise ModelError(
            f"the latents {_describe(finite)} have {values:,} joint values, and the limit for "
            f"those that a group shares is {MOST_VALUES:,}"
        )
    if design.dimensions > MOST_DIMENSIONS:
        raise ModelError(
            f"the latents {_describe(design.continuous)} have {design.dimensions:,} dimensions in "
            f"one row, and the limit is {MOST_DIMENSIONS}"
        )
    if design.crossed:
        largest, rest = design.crossed[:1], design.crossed[1:]
        most, others = (latents_in_blocks(levels, BLOCK, groups) for levels in (largest, rest))
        for k in np.flatnonzero((others > MOST_CROSSED) | (most * others > MOST_PAIRS))[:1]:
            raise ModelError(
                f"the crossed groupings join {most[k] + others[k]:,} latents: {most[k]:,} of "
                f"{_describe(largest)} and {others[k]:,} of {_describe(rest)}. "
                f"The limit is {MOST_CROSSED:,} for the second count, and {MOST_PAIRS:,} for "
                "their product. If one grouping is meant to nest in another, give each of its "
                "groups a label of its own."
            )
