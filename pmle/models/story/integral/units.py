"""`PackedUnits`: rows that are joined into independent units by the latents that they share."""

import copy
import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Self

import numpy as np

from pmle.errors import DataError, ModelError, listing
from pmle.latents.design import Relation, relation
from pmle.latents.groups import firsts
from pmle.models.problem import Parts, Piece
from pmle.models.story.integral.arranging import arrange
from pmle.models.story.integral.chunks import Chunks
from pmle.models.story.integral.density import StoryTerms
from pmle.models.story.integral.effects import Effects
from pmle.models.story.integral.vector import LatentVector
from pmle.models.story.packed.chunking import chunk_rows
from pmle.models.story.packed.packing import PackedRows
from pmle.models.story.sequence.lanes import ROOMIER
from pmle.models.story.variables import grouping_of, key

_HINTS = {
    "RandomWalk": "A random walk starts from a flat prior, so each of its series needs data that "
    "fix its level (counts that are all 0 do not), and two walks cannot be added.",
    "AR1": "An AR1 needs rho between -1 and 1, and not below 0 if a gap in time is not whole.",
}
"""Other reasons why the latents of some families may have no peak."""


class PackedUnits:
    """Rows whose plan has integrated latents, arranged into units and packed into chunks.

    Args:
        rows: the rows.
        weights: one for each row, equal within each unit.
        nesting: the nesting that a fit found. A few new rows may look nested by chance, and only
            what was nested in the fit too is then treated so.
    """

    def __init__(
        self, rows: PackedRows, weights: np.ndarray | None = None, nesting: Relation | None = None
    ) -> None:
        self.rows, self.inputs = rows, rows.inputs
        self.within = relation(self.inputs.groups)
        if nesting is not None:
            self.within &= nesting
        self.design, self.groups = arrange(self.inputs, self.within)
        self._unit_of_row = self.groups[self.design.unit]
        self.first_rows = firsts(self._unit_of_row)
        """The first row of each unit."""
        count = len(self.first_rows)
        self.weights = np.ones(count) if weights is None else weights[self.first_rows]
        if weights is not None:
            self.require_constant(weights, "weights", "A weight counts a whole unit")

    def with_parts(self, parts: Parts, weights: np.ndarray) -> Self:
        """The same units with other values or weights, which these parts hold."""
        other = copy.copy(self)
        if self.design.crossed:
            other.terms = self.terms
        other.parts, other.weights = parts, weights
        return other

    def require_constant(self, values: np.ndarray, what: str, why: str) -> None:
        """Raise if these values, of which each row has one, vary within a unit."""
        first, origin = self.first_rows[self._unit_of_row], self.rows.origin
        for row in np.flatnonzero(values != values[first])[:1]:
            raise DataError(
                f"{what} must not vary among rows that share latents, but rows {origin[first[row]]}"
                f" and {origin[row]} differ ({self.describe(first[row])}). {why}."
            )

    def describe(self, row: int) -> str:
        """A phrase that points to a row's unit, for an error."""
        design = self.design
        variables = self.inputs.trace.variables
        latents = (variables[level.names[0]] for level in design.continuous + design.outside)
        if not (columns := [latent.group_columns[0] for latent in latents if latent.shared]):
            return f"row {self.rows.origin[row]}"
        return self.inputs.data[columns[-1]].describe((int(row),))

    @functools.cached_property
    def chunks(self) -> Chunks:
        """Which units each chunk holds. A sparse H takes them all at once."""
        design = self.design
        if design.crossed:
            return self.in_chunks(self.inputs.count)
        finite_values = math.prod(level.size for level in design.inside + design.outside)
        # A row is computed for each finite value, together with its gradient and Hessian.
        cost = self.rows.program.cost * finite_values * (1 + design.dimensions) ** 2
        return self.in_chunks(chunk_rows(cost) * (ROOMIER if self.inputs.plan.links else 1))

    def in_chunks(self, most_rows: int, shuffle: np.ndarray | None = None) -> Chunks:
        """Another way to cut them into chunks. The arguments are those of `Chunks`."""
        links = self.inputs.plan.links
        sequences, has_chain = self.inputs.sequences if links else None, bool(links.chain)
        return Chunks(self.design, self.groups, most_rows, shuffle, sequences, has_chain=has_chain)

    @functools.cached_property
    def parts(self) -> Parts:
        """The padded arrays that the program reads."""
        return self.chunks.parts(self.inputs.arrays, self.weights)

    @functools.cached_property
    def terms(self) -> StoryTerms:
        """If H is sparse, which latents each term of the density reads."""
        return StoryTerms(self, LatentVector(self.inputs, self.design, self.groups))

    @property
    def pieces(self) -> list[Piece]:
        """The parts, each with the units that it holds."""
        return self.chunks.pieces(self.design.unit, self.parts)

    def independent_rows(self) -> PackedRows:
        """The rows as if they shared nothing, in which faults can be found without an integral."""
        plan, variables = self.inputs.plan, self.inputs.trace.variables
        finite = tuple(name for name in plan.integrated if variables[name].discrete)
        # Each row then sums over the finite latents itself, so each has their terms.
        inputs, masks = copy.copy(self.inputs), {key(name, "seen") for name in finite}
        inputs.arrays = {cell: array for cell, array in inputs.arrays.items() if cell not in masks}
        inputs.plan = dataclasses.replace(
            plan,
            summed=plan.summed + finite,
            cells=tuple(sorted(inputs.arrays)),
            integrated=tuple(name for name in plan.integrated if name not in finite),
        )
        return PackedRows(inputs)

    def rows_given(self, effects: Effects | None, along: Mapping[str, np.ndarray]) -> PackedRows:
        """The independent rows, with groups at these modes and other latents at their centres.

        `along` has the cells that hold any latents along a column elsewhere.
        """
        inputs = self.independent_rows().inputs
        inputs.arrays |= along
        for name in inputs.plan.integrated:
            variable = inputs.trace.variables[name]
            if variable.per is not None and variable.along is None:
                held = np.zeros((inputs.count, variable.coordinates))
                if effects is not None:
                    groups = inputs.groups[grouping_of(variable)]
                    held = effects.means[0][effects.places[name]][groups]
                inputs.arrays[key(name, "coordinates")] = held
        terms = tuple(name for name in inputs.plan.terms if name not in inputs.plan.integrated)
        inputs.plan = dataclasses.replace(
            inputs.plan, terms=terms, cells=tuple(sorted(inputs.arrays))
        )
        return PackedRows(inputs, self.rows.weights)

    def failure(self, row: int | None, *, impossible: bool) -> ValueError:
        """The error for a unit that is impossible, or in which no mode was found.

        `row` is one of its rows, or None if the unit is not known.
        """
        names = listing(map(repr, self.inputs.plan.integrated))
        where = "" if row is None else f" ({self.describe(row)})"
        if impossible:
            return DataError(f"no value of {names} makes all the rows of a unit possible{where}")
        variables = self.inputs.trace.variables
        families = {variables[name].family for name in self.inputs.plan.integrated}
        hints = "".join(f" {hint}" for family, hint in _HINTS.items() if family in families)
        return ModelError(
            f"{names} cannot be integrated out, as no smooth peak was found{where}. The story "
            "must be twice differentiable in its continuous latents, and valid at all their values."
            f"{hints}"
        )
