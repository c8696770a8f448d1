"""A story as a JAX function from a chunk of units to their log-likelihoods."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pmle.latents.design import Design, LatentGroup
from pmle.latents.groups import ROW
from pmle.latents.integrate import integrals
from pmle.latents.joint import START, Joint, sum_out
from pmle.latents.kinks import kinked
from pmle.latents.rules import MOST_POINTS, Rule, hermite
from pmle.latents.tree import Tree, select
from pmle.models.pieces import over_chunks
from pmle.models.problem import Part
from pmle.models.program import Graphs, Program
from pmle.models.story.program import RowProgram
from pmle.models.story.variables import key


def names_of(levels: Sequence[LatentGroup]) -> tuple[str, ...]:
    """The latents of finite levels in the order of a table's axes: the coarsest level first."""
    return tuple(name for level in levels[::-1] for name in level.names)


def over(row: RowProgram, levels: Sequence[LatentGroup], function: Callable[[Any], Any]) -> Any:
    """`function(cells)` at each joint value of finite levels, with a leading axis a level."""
    names, sizes = names_of(levels), tuple(level.size for level in levels[::-1])
    results = row.over(names, function, {})
    return jax.tree.map(lambda own: own.reshape(sizes + own.shape[len(names) :]), results)


def split(row: RowProgram, design: Design, point: Any) -> dict[str, Any]:
    """Coordinates on a last axis, as each latent's cell."""
    cells, start = {}, 0
    for name in (name for level in design.continuous for name in level.names):
        end = start + row.trace.variables[name].coordinates
        cells[key(name, "coordinates")], start = point[..., start:end], end
    return cells


def joint_of(
    row: RowProgram, design: Design, params: Any, chunk: Any, held: Mapping[str, Any]
) -> Joint:
    """A chunk's joint density, where the outside latents have the values `held`."""
    tree, row_term = Tree(chunk), row.traced_once(RowProgram.row_term)

    def of_rows(params: Any, point: Array) -> Array:
        cells = chunk["cells"] | split(row, design, point)

        def at(inside: Mapping[str, Any]) -> Array:
            def one(own: dict[str, Any]) -> Array:
                return row_term(params, {**own, **held, **inside})

            return jax.vmap(one, axis_size=len(tree.used[ROW]))(cells)

        return over(row, design.inside, at)

    return Joint(design, tree, params, of_rows)


class UnitProgram(Program):
    """A row's program, a design, and the points a dimension."""

    def __init__(self, row: RowProgram, design: Design, points: int) -> None:
        super().__init__(row.layout, row.graphs, (row.shared, design, points))
        self.row, self.design, self.points = row, design, points
        self.mixes, self.may_mix = row.mixes or bool(design.inside or design.outside), row.may_mix
        self.effort = 10 + points**design.dimensions if design.dimensions else 1
        self.slow_to_compile = design.dimensions > 0
        self.wide = bool(design.crossed) or points**design.dimensions > MOST_POINTS

    def using(self, graphs: Graphs) -> Self:
        other = super().using(graphs)
        other.row = self.row.using(graphs)
        return other

    def _units(self, params: Any, chunk: Any, blocks: Any) -> Any:
        """Each unit's term and any other results, given `blocks(joint)` for the integrals."""
        row, design = self.row, self.design

        def each(held: Any) -> Any:
            joint = joint_of(row, design, params, chunk, held)
            return blocks(joint) if design.dimensions else (joint.value(jnp.zeros(joint.shape)),)

        table, *others = over(row, design.outside, each)
        return sum_out(Tree(chunk), table, design.block, design.outside)[0], *others

    def terms(self, params: Any, arrays: Any) -> Array:
        def blocks(joint: Joint) -> tuple[Array]:
            peak = joint.peak(jnp.full(joint.shape, START))
            point, rule = joint.follow(peak), hermite(self.points) if self.points > 1 else None
            return (integrals(joint, point, joint.local(point), peak.outcome, rule),)

        return self._units(params, arrays, blocks)[0]

    def piece_terms(self, params: Any, rule: Rule | None, start: Array, part: Part) -> Array:
        """Each unit's term, and how far its density is from normal.

        Nothing here is differentiated, so a rule of any length runs without compiling again.
        """

        def blocks(joint: Joint) -> tuple[Array, Array]:
            point, _, outcome = joint.peak(jnp.full(joint.shape, start))
            local, move = joint.local(point), np.cos(1.0 + np.arange(joint.shape[1]))
            drop = local.bend @ move @ move / 2
            gap = joint.value(point + move) - local.value - local.slope @ move + drop
            gap = jnp.abs(gap) - 1e-10 * (jnp.abs(local.value) + jnp.abs(drop))
            gap = select(joint.by_atom(outcome == 0), jnp.where(gap <= 0, 0.0, 1.0), 0.0)
            bent = joint.tree.up(gap, self.design.atom, self.design.unit)
            return integrals(joint, point, local, outcome, rule), bent

        def chunk_terms(chunk: Any) -> Array:
            terms, *bent = self._units(params, chunk, blocks)
            count = bent[0].reshape(-1, len(terms)).sum(axis=0) if bent else jnp.zeros_like(terms)
            return jnp.stack([terms, count], axis=1)

        return over_chunks(chunk_terms, part)


def count_kinks(program: UnitProgram, params: Any, part: Part) -> Array:
    """How many kinks were found in each unit."""
    row, design = program.row, program.design

    def in_chunk(chunk: Any) -> Array:
        def each(held: Any) -> Array:
            joint = joint_of(row, design, params, chunk, held)
            return joint.tree.up(1.0 * kinked(joint), design.atom, design.unit)

        counts = over(row, design.outside, each)
        return counts.reshape(-1, counts.shape[-1]).sum(axis=0)

    return over_chunks(in_chunk, part)
