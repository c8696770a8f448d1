"""A story as a JAX function from a chunk of units to their marginal log-likelihoods.

For each value of the outside finite latents, the continuous latents are integrated out by Laplace's
approximation or adaptive Gauss-Hermite quadrature. The results are then summed over those values.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pmle.latents.design import Design, LatentGroup
from pmle.latents.groups import ROW
from pmle.latents.integrate import integrals
from pmle.latents.joint import START, Joint, sum_out
from pmle.latents.kinks import kinked
from pmle.latents.rules import MOST_POINTS, SEQUENCE_POINTS, Rule, hermite
from pmle.latents.tree import Tree, select, take
from pmle.models.pieces import over_chunks
from pmle.models.problem import Part
from pmle.models.program import Graphs, Program
from pmle.models.story.integral.chunks import Chunk
from pmle.models.story.program import Result, RowProgram
from pmle.models.story.sequence import recursion
from pmle.models.story.variables import Cells, key
from pmle.models.tracing.modes import Modes
from pmle.numerics.arrays import ArrayT, Params

_MODE_SEARCH_EFFORT = 10
"""About how many evaluations of a row it takes to find the latents' mode."""
_QUADRATIC_TOLERANCE = 1e-10
"""A log-density that differs from its quadratic expansion by less than this share is normal."""


def names_of(levels: Sequence[LatentGroup]) -> tuple[str, ...]:
    """The latents of some finite levels in the order of a table's axes, the coarsest first."""
    return tuple(name for level in levels[::-1] for name in level.names)


class UnitProgram(Program):
    """A row's program, with the design of its latents and the points for each dimension."""

    def __init__(self, row: RowProgram, design: Design, points: int) -> None:
        super().__init__(row.layout, row.graphs, (row.shared, design, points))
        self.row, self.design, self.points = row, design, points
        self.mixes, self.may_mix = row.mixes or bool(design.inside or design.outside), row.may_mix
        nodes = points**design.dimensions
        self.effort = design.values * (_MODE_SEARCH_EFFORT + nodes if design.dimensions else 1)
        self.slow_to_compile = design.dimensions > 0 or design.values > 1
        self.loops = row.loops and design.linked != ROW
        self.wide, self.traceable = nodes > MOST_POINTS, not design.crossed

    def modes_of_terms(self) -> Modes:
        return self.row.modes_of_terms()

    def is_linear(self) -> bool:
        return self.row.is_linear()

    def using(self, graphs: Graphs) -> Self:
        other = super().using(graphs)
        other.row = self.row.using(graphs)
        return other

    def tabulate(
        self, levels: Sequence[LatentGroup], function: Callable[[Cells], Result]
    ) -> Result:
        """`function(cells)` at each joint value of finite levels, with a leading axis for each."""
        names, sizes = names_of(levels), tuple(level.size for level in levels[::-1])
        tables = self.row.tabulate(names, function, {})
        return jax.tree.map(lambda table: table.reshape(sizes + table.shape[len(names) :]), tables)

    def every_value(self, levels: Sequence[LatentGroup]) -> list[Cells]:
        """The cells for each joint value of finite levels, in the order of `tabulate`."""
        cells = [key(name, "value") for name in names_of(levels)]
        every = itertools.product(*map(self.row.values_of, names_of(levels)))
        return [dict(zip(cells, values, strict=True)) for values in every]

    def coordinate_cells(self, point: ArrayT) -> dict[str, ArrayT]:
        """Split the last axis of a row's coordinates into a cell for each continuous latent."""
        cells, start = {}, 0
        for name in (name for level in self.design.continuous for name in level.names):
            end = start + self.row.trace.variables[name].coordinates
            cells[key(name, "coordinates")], start = point[..., start:end], end
        return cells

    def joint(self, params: Params, chunk: Chunk, outside: Cells) -> Joint:
        """A chunk's joint density, given these values of the outside latents."""
        tree, row_term = Tree(chunk), self.row.traced_once(RowProgram.row_term)

        def of_rows(params: Params, point: Array) -> Array:
            rows = chunk["cells"] | self.coordinate_cells(point)

            def given(inside: Cells) -> Array:
                if self.row.plan.links:
                    return self._linked_terms(params, rows, outside | inside, chunk)

                def term(cells: Cells) -> Array:
                    return row_term(params, cells | outside | inside)

                return jax.vmap(term, axis_size=len(tree.used[ROW]))(rows)

            return self.tabulate(self.design.inside, given)

        if "used" in chunk.get("lanes", ()):
            at_points = functools.partial(self._lane_totals, chunk, outside)
            return Joint(self.design, tree, params, of_rows, at_points)
        return Joint(self.design, tree, params, of_rows)

    def _lane_totals(self, chunk: Chunk, outside: Cells, params: Params, points: Array) -> Array:
        """Each atom's log-density at each point, if each lane holds one sequence."""
        index, used = chunk["lanes"]["rows"], chunk["lanes"]["used"]
        atoms = take(Tree(chunk).parents(ROW, self.design.atom), index[0])
        cells = jax.tree.map(lambda array: take(array, index), chunk["cells"])
        cells |= {cell: jnp.broadcast_to(x, index.shape + x.shape) for cell, x in outside.items()}
        latents = self.coordinate_cells(take(points.swapaxes(0, 1), atoms))
        totals = self.row.traced_once(recursion.totals)(params, cells, latents, used)
        return jax.ops.segment_sum(totals, atoms, points.shape[1]).T

    def _linked_terms(self, params: Params, rows: Cells, common: Cells, chunk: Chunk) -> Array:
        """The terms of rows in sequences, given their own cells and some that all of them have."""
        index = chunk["lanes"]["rows"]
        cells = jax.tree.map(lambda array: take(array, index), rows)
        cells |= {cell: jnp.broadcast_to(x, index.shape + x.shape) for cell, x in common.items()}
        return Tree(chunk).masked(
            take(self.row.terms(params, cells), chunk["lanes"]["places"]), ROW
        )

    def _units(
        self, params: Params, chunk: Chunk, integrate: Callable[[Joint], tuple[Array, ...]]
    ) -> tuple[Array, ...]:
        """Each unit's term, given `integrate` for each block's; then that one's other results."""
        design = self.design

        def given(outside: Cells) -> tuple[Array, ...]:
            joint = self.joint(params, chunk, outside)
            return integrate(joint) if design.dimensions else (joint.value(jnp.zeros(joint.shape)),)

        table, *others = self.tabulate(design.outside, given)
        return sum_out(Tree(chunk), table, design.block, design.outside)[0], *others

    def terms(self, params: Params, arrays: Chunk) -> Array:
        def integrate(joint: Joint) -> tuple[Array]:
            peak = joint.peak(jnp.full(joint.shape, START))
            rule = hermite(self.points) if self.points > 1 else None
            if self.loops and self.points >= SEQUENCE_POINTS and self.design.dimensions > 1:
                # So long a rule hardly depends on where its nodes lie, so they need not move with
                # the parameters. That spares third derivatives of the loop.
                return (integrals(joint, peak.point, peak.local, peak.failure, rule),)
            mode = joint.follow(peak, self.highest_derivative)
            return (integrals(joint, mode, joint.local(mode), peak.failure, rule),)

        return self._units(params, arrays, integrate)[0]

    def joint_terms(self, params: Params, centre: Params, arrays: Chunk) -> Array:
        def at_mode(joint: Joint) -> tuple[Array]:
            mode, failure = joint.mode_from(centre)
            return (jnp.where(failure == 0, joint.by_block(joint.value(mode)), failure),)

        if self.design.outside or not self.design.dimensions:
            return self.terms(params, arrays)  # A sum over classes has no one mode to stay at.
        return self._units(params, arrays, at_mode)[0]

    def piece_terms(self, params: Params, rule: Rule | None, start: Array, part: Part) -> Array:
        """For each unit: its term, and how many of its atoms have a density that is not normal.

        Nothing here is differentiated, so a rule of any length runs without compiling again.
        """

        def integrate(joint: Joint) -> tuple[Array, Array]:
            mode, local, failure = joint.peak(jnp.full(joint.shape, start))
            # A normal log-density equals its quadratic expansion everywhere. One step tests that,
            # in a direction that no symmetry of the model is likely to favour.
            step = np.cos(1.0 + np.arange(joint.shape[1]))
            drop = local.bend @ step @ step / 2
            error = joint.value(mode + step) - local.value - local.slope @ step + drop
            excess = jnp.abs(error) - _QUADRATIC_TOLERANCE * (jnp.abs(local.value) + jnp.abs(drop))
            flagged = select(joint.by_atom(failure == 0), jnp.where(excess <= 0, 0.0, 1.0), 0.0)
            non_normal = joint.tree.up(flagged, self.design.atom, self.design.unit)
            return integrals(joint, mode, local, failure, rule), non_normal

        def chunk_terms(chunk: Chunk) -> Array:
            terms, *non_normal = self._units(params, chunk, integrate)
            count = _unit_totals(non_normal[0]) if non_normal else jnp.zeros_like(terms)
            return jnp.stack([terms, count], axis=1)

        return over_chunks(chunk_terms, part)

    def count_kinks(self, params: Params, part: Part) -> Array:
        """How many kinks were found in each unit's integrand."""
        design = self.design

        def in_chunk(chunk: Chunk) -> Array:
            def given(outside: Cells) -> Array:
                joint = self.joint(params, chunk, outside)
                mode = joint.peak(jnp.full(joint.shape, START)).point
                return joint.tree.up(1.0 * kinked(joint, mode), design.atom, design.unit)

            return _unit_totals(self.tabulate(design.outside, given))

        return over_chunks(in_chunk, part)


def _unit_totals(counts: Array) -> Array:
    """Sum over the values of the outside latents, which are on all axes but the last."""
    return counts.reshape(-1, counts.shape[-1]).sum(axis=0)
