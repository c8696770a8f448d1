"""Arrange a story's latents into a `Design`, according to how their groupings nest."""

import itertools
import math
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from pmle.errors import ModelError, listing
from pmle.latents.design import BLOCK, Design, LatentGroup, Relation, joined
from pmle.latents.groups import ROW
from pmle.models.story.packed.inputs import RowInputs
from pmle.models.story.variables import Variable, column_of, grouping_of, grouping_of_series

MOST_DIMENSIONS = 100
"""The most coordinates in one row. Each takes a Hessian-vector product in every Newton step."""
MOST_VALUES = 4096
"""The most joint values of the finite levels. Every row is evaluated at each of them."""
_SEQUENCE = "sequence"
"""The key of the grouping into sequences."""


def arrange(inputs: RowInputs, within: Relation) -> tuple[Design, dict[str, np.ndarray]]:
    """The design, and each row's group in each of its groupings."""
    latents = [inputs.trace.variables[name] for name in inputs.plan.integrated]
    groups = inputs.groups | {ROW: np.arange(inputs.count)}

    def nests(finer: LatentGroup, coarser: LatentGroup) -> bool:
        linked = finer.series or finer.key
        return linked in (ROW, coarser.key) or (linked, coarser.key) in within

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
    has_series = any(level.series for level in continuous)
    while crossed and not has_series and all(nests(crossed[0], other) for other in crossed):
        nested.append(crossed.pop(0))
    crossed.sort(key=lambda level: -level.size * (groups[level.key].max() + 1))
    design = Design(tuple(inside), tuple(nested), tuple(crossed), tuple(outside))
    if design.continuous and inputs.plan.links.are_hidden:
        design, groups[_SEQUENCE] = replace(design, linked=_SEQUENCE), inputs.sequences.codes
    if crossed:
        groups[BLOCK] = joined([groups[level.series or level.key] for level in crossed])
    _check_limits(design)
    return design, groups


def _level(grouping: str, latents: list[Variable]) -> LatentGroup:
    """The level of these latents, which are all finite or all continuous."""
    names = tuple(latent.name for latent in latents)
    if latents[0].discrete:
        return LatentGroup(grouping, names, math.prod(v.value_count for v in latents), ())
    normal = tuple(latent.normal for latent in latents for _ in range(latent.coordinates))
    series = grouping_of_series(latents[0]) if latents[0].along else None
    return LatentGroup(grouping, names, len(normal), normal, series)


def _describe(levels: Collection[LatentGroup]) -> str:
    def where(level: LatentGroup) -> str:
        if level.series:
            return "along a column"
        return "a row" if level.key == ROW else f"per {column_of(level.key)!r}"

    return listing(f"{name!r} ({where(level)})" for level in levels for name in level.names)


def _check_limits(design: Design) -> None:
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
