"""Rows joined into units by the latents that they share."""

import copy
import dataclasses
import functools
from typing import Self

import numpy as np

from pmle.errors import DataError, ModelError, listing
from pmle.latents import design as designs
from pmle.latents.groups import ROW, firsts
from pmle.models.problem import Part, Parts, Piece
from pmle.models.story import packing
from pmle.models.story.integral.arranging import arrange
from pmle.models.story.integral.chunks import Chunks
from pmle.models.story.integral.program import UnitProgram
from pmle.models.story.rows import PackedRows
from pmle.models.story.variables import column_of, key


class PackedUnits:
    """Rows whose plan holds latents. `weights` has one entry a row, equal within each unit."""

    def __init__(
        self,
        rows: PackedRows,
        weights: np.ndarray | None = None,
        nesting: designs.Relation | None = None,
    ) -> None:
        self.rows, self.inputs = rows, rows.inputs
        cells = rows.inputs
        self.within = designs.relation(cells.groups)
        if nesting is not None:
            self.within &= nesting
        self.design, self.groups = arrange(cells, self.within)
        self.units = self.groups[self.design.unit]
        self.firsts = firsts(self.units)
        self.weights = np.ones(len(self.firsts)) if weights is None else weights[self.firsts]
        if weights is not None:
            self.require_constant(weights, "weights", "A weight counts a whole unit")

    def with_parts(self, parts: Parts, weights: np.ndarray) -> Self:
        """The same units with other values or weights, which these parts hold."""
        other = copy.copy(self)
        other.parts, other.weights = list(parts), weights
        return other

    def require_constant(self, values: np.ndarray, what: str, why: str) -> None:
        """Refuse values a row that vary within a unit."""
        for row in np.flatnonzero(values != values[self.firsts][self.units])[:1]:
            first, origin = self.firsts[self.units[row]], self.rows.origin
            raise DataError(
                f"{what} must not vary among rows that share latents, but rows {origin[first]} "
                f"and {origin[row]} differ ({self.describe(first)}). {why}."
            )

    def describe(self, row: int) -> str:
        """A phrase that points to a row's unit."""
        design, data = self.design, self.inputs.data
        shared = [level.key for level in design.continuous + design.outside if level.key != ROW]
        if not shared:
            return f"row {self.rows.origin[row]}"
        return data[column_of(shared[-1])].describe((int(row),))

    def program(self, points: int) -> UnitProgram:
        """The program that integrates with this many points a dimension."""
        return UnitProgram(self.rows.program, self.design, points)

    @functools.cached_property
    def chunks(self) -> Chunks:
        """The units, packed."""
        design = self.design
        values = np.prod([level.size for level in design.inside + design.outside], dtype=int)
        cost = self.rows.program.cost * values * (1 + design.dimensions) ** 2
        return Chunks(design, self.groups, packing.chunk_rows(cost))

    @functools.cached_property
    def parts(self) -> list[Part]:
        """Padded pieces of the units."""
        return self.chunks.parts(self.inputs.arrays, self.weights)

    @property
    def pieces(self) -> list[Piece]:
        """The parts, each with the units that it holds."""
        return list(zip(self.chunks.places(self.design.unit), self.parts, strict=True))

    def rows_alone(self) -> PackedRows:
        """The rows as if they shared nothing, which shows their own faults with no integral."""
        plan, variables = self.inputs.plan, self.inputs.trace.variables
        finite = tuple(name for name in plan.integrated if variables[name].discrete)
        # On its own, a row sums over the finite latents that it would share.
        alone, masks = copy.copy(self.inputs), {key(name, "seen") for name in finite}
        alone.arrays = {cell: own for cell, own in alone.arrays.items() if cell not in masks}
        alone.plan = dataclasses.replace(
            plan,
            summed=plan.summed + finite,
            cells=tuple(sorted(alone.arrays)),
            integrated=tuple(name for name in plan.integrated if name not in finite),
        )
        return PackedRows(alone.trace, alone)

    def failure(self, row: int, *, impossible: bool) -> ValueError:
        """The error for a unit whose latents have no posterior."""
        names, where = listing(map(repr, self.inputs.plan.integrated)), self.describe(row)
        if impossible:
            return DataError(f"no value of {names} makes all the rows of a unit possible ({where})")
        return ModelError(
            f"{names} cannot be integrated out, as no smooth peak was found ({where}). The story "
            "must be twice differentiable in its continuous latents, and valid at all their values."
        )
