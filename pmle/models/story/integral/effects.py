"""What rows say about their groups' latents: the posterior, in a form that needs no rows.

For each value of the outside latents, the continuous ones are normal around their joint peak.
Tables then hold the rest: each finite level given the coarser ones, and, where one grouping has
one or two coordinates, how far the exact posterior departs from that normal on a grid.
"""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse

from pmle.data.column import Column
from pmle.data.labels import lookup_key, positions, sort_of, spelling
from pmle.errors import DataError, FitWarning
from pmle.latents.design import Relation
from pmle.latents.groups import firsts


@dataclass(frozen=True, eq=False)
class Effects:
    """The posterior of the shared latents, given the rows of a fit."""

    labels: dict[str, tuple[Any, ...]]
    """The groups of each grouping."""
    within: Relation
    integrated: tuple[str, ...]
    """The shared latents."""
    places: dict[str, np.ndarray]
    """For each continuous latent, where each group's coordinates are in `means` and `roots`."""
    means: np.ndarray
    """A row for each value of the outside latents."""
    roots: list[scipy.sparse.csr_array]
    """Likewise, a matrix whose product with its transpose is the covariance."""
    frame: tuple[str, ...]
    """The continuous latents over whose grid the tables run."""
    tables: dict[str, np.ndarray]
    """Log-probabilities with the groups on axis 0, by the kind of table and the grouping."""

    def find(self, key: str, column: Column, groups: np.ndarray) -> np.ndarray:
        """For each group of these rows, its place among the fit's, or -1 if it is new."""
        known, own = self.labels[key], labels_of(column, groups)
        if sort_of(known[0]) != sort_of(own[0]):
            raise DataError(
                f"{column.describe((0,))}, but the fitted groups have labels like {known[0]!r}"
            )
        places = positions(known)
        found = np.array([places.get(lookup_key(label), -1) for label in own])
        spelt = (
            {spelling(label): label for label in known} if column.text and found.min() < 0 else {}
        )
        for label in (own[k] for k in np.flatnonzero(found < 0) if spelling(own[k]) in spelt):
            warnings.warn(
                f"{label!r} in column {column.name!r} is taken as a new group, though the fit has "
                f"the group {spelt[spelling(label)]!r}",
                FitWarning,
                2,
            )
            break
        return found


def labels_of(column: Column, groups: np.ndarray) -> tuple[Any, ...]:
    """The label of each group."""
    return tuple(column.levels[k] for k in column.groups()[firsts(groups)].tolist())


def combined(blocks: list[Effects]) -> Effects:
    """The effects of blocks of rows that have no group in common."""
    first = blocks[0]
    if any(
        (own.integrated, own.frame, [*own.tables])
        != (first.integrated, first.frame, [*first.tables])
        for own in blocks
    ):
        raise DataError("the groupings nest differently in different blocks of the rows")
    starts = np.cumsum([0, *(own.means.shape[1] for own in blocks)])
    return Effects(
        {key: tuple(label for own in blocks for label in own.labels[key]) for key in first.labels},
        frozenset.intersection(*(own.within for own in blocks)),
        first.integrated,
        {
            name: np.vstack(
                [own.places[name] + at for own, at in zip(blocks, starts, strict=False)]
            )
            for name in first.places
        },
        np.hstack([own.means for own in blocks]),
        [
            scipy.sparse.csr_array(scipy.sparse.block_diag(roots))
            for roots in zip(*(own.roots for own in blocks), strict=True)
        ],
        first.frame,
        {name: np.concatenate([own.tables[name] for own in blocks]) for name in first.tables},
    )
