"""The posterior of the shared latents (the random effects), in a form that needs no rows.

For each value of the outside finite latents, the continuous latents are approximated by a normal
distribution at their joint mode. Tables of log-probabilities hold the rest of the posterior.
"""

import warnings
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
import scipy.sparse

from pmle.data.column import Column
from pmle.data.labels import Label, lookup_key, positions, rough_form, sort_of
from pmle.errors import DataError, FitWarning
from pmle.latents.covariance import Covariance, Precision, Root
from pmle.latents.design import Relation
from pmle.latents.groups import firsts


class TableKey(NamedTuple):
    """What a table of the posterior holds for each group of a grouping.

    An "inside" or "outside" table is a finite level's distribution given the coarser levels. A
    "grid" table is the log-ratio of the exact posterior to the normal one at each node of a grid.
    That exists only if there is one continuous level, with one or two coordinates.
    """

    kind: Literal["inside", "outside", "grid"]
    grouping: str

    @property
    def saved_name(self) -> str:
        """The table's name in `Effects`, and so in saved fits."""
        return f"{self.kind} {self.grouping}"


@dataclass(frozen=True, eq=False)
class Effects:
    """The posterior of the shared latents, given the rows of a fit."""

    labels: dict[str, tuple[Label, ...]]
    """The groups of each grouping."""
    within: Relation
    integrated: tuple[str, ...]
    """The names of the shared latents."""
    places: dict[str, np.ndarray]
    """For each continuous latent, where each group's or node's coordinates are in `means`."""
    means: np.ndarray
    """The mode, with one row for each value of the outside latents."""
    roots: list[scipy.sparse.csr_array]
    """For each of those values, a matrix R for which R R' is the covariance, if they nest."""
    frame: tuple[str, ...]
    """The continuous latents that span the grid, on whose nodes the tables depend."""
    tables: dict[str, np.ndarray]
    """The tables by their `TableKey.saved_name`, with the groups on axis 0."""
    slopes: np.ndarray | None = None
    """The derivative of the mode in each scalar parameter, if it was asked for and `has_classes`
    is false."""
    precisions: list[scipy.sparse.csr_array] = field(default_factory=list)
    """In place of `roots`, the inverse of each covariance. Its size is linear in the latents."""
    nodes: dict[str, np.ndarray] = field(default_factory=dict)
    """For each latent along a column, the series and the time of each of its nodes."""

    def covariances(self) -> list[Covariance]:
        """The latents' covariance, for each value of the outside latents."""
        return [*map(Root, self.roots), *map(Precision, self.precisions)]

    @property
    def has_classes(self) -> bool:
        """Whether any shared latent is finite."""
        return len(self.places) < len(self.integrated)

    def find(self, grouping: str, column: Column, groups: np.ndarray) -> np.ndarray:
        """For each group of some new rows, its position among the fit's groups, or -1 if none."""
        fitted, labels = self.labels[grouping], labels_of(column, groups)
        if sort_of(fitted[0]) != sort_of(labels[0]):
            raise DataError(
                f"{column.describe((0,))}, but the fitted groups have labels like {fitted[0]!r}"
            )
        position = positions(fitted)
        found = np.array([position.get(lookup_key(label), -1) for label in labels])
        if found.min() < 0:
            similar = {rough_form(label): label for label in fitted}
            new = (labels[k] for k in np.flatnonzero(found < 0))
            if (label := next((x for x in new if rough_form(x) in similar), None)) is not None:
                warnings.warn(
                    f"{label!r} in column {column.name!r} is taken as a new group, though the fit "
                    f"has the group {similar[rough_form(label)]!r}",
                    FitWarning,
                    stacklevel=2,
                )
        return found


def labels_of(column: Column, groups: np.ndarray) -> tuple[Label, ...]:
    """The label of each group."""
    return tuple(column.levels[k] for k in column.groups()[firsts(groups)].tolist())


def _block_diagonals(lists: list[list[scipy.sparse.csr_array]]) -> list[scipy.sparse.csr_array]:
    matrices = zip(*lists, strict=True)
    return [scipy.sparse.csr_array(scipy.sparse.block_diag(each)) for each in matrices]


def combined(blocks: list[Effects]) -> Effects:
    """Join the effects of several blocks of rows, which have no group in common."""
    first = blocks[0]
    if len({(b.integrated, b.frame, tuple(b.tables), len(b.roots)) for b in blocks}) > 1:
        raise DataError("the groupings nest differently in different blocks of the rows")
    starts = np.cumsum([0, *(block.means.shape[1] for block in blocks[:-1])])
    slopes = [block.slopes for block in blocks if block.slopes is not None]
    return Effects(
        labels={
            grouping: tuple(label for block in blocks for label in block.labels[grouping])
            for grouping in first.labels
        },
        within=frozenset.intersection(*(block.within for block in blocks)),
        integrated=first.integrated,
        places={
            name: np.vstack([block.places[name] + starts[k] for k, block in enumerate(blocks)])
            for name in first.places
        },
        means=np.hstack([block.means for block in blocks]),
        roots=_block_diagonals([block.roots for block in blocks]),
        precisions=_block_diagonals([block.precisions for block in blocks]),
        frame=first.frame,
        tables={
            name: np.concatenate([block.tables[name] for block in blocks]) for name in first.tables
        },
        slopes=np.vstack(slopes) if slopes else None,
    )
