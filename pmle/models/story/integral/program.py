"""A story as a JAX function from a chunk of units to their log-likelihoods."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pmle.models.bound import Part
from pmle.models.pieces import over_chunks
from pmle.models.program import Graphs, Program
from pmle.models.story.groups import ROW
from pmle.models.story.integral import factors as algebra
from pmle.models.story.integral.chunks import Tree, select
from pmle.models.story.integral.design import Design
from pmle.models.story.integral.joint import Joint, Local, over, sum_out
from pmle.models.story.integral.rules import MOST_POINTS, Rule, hermite
from pmle.models.story.program import RowProgram
from pmle.numerics.logspace import log_sum_exp

START = 1e-3
"""Where the search for a peak begins: beside 0, where symmetry may leave no slope."""
_NEGLIGIBLE = 1e4
_MOST_AT_ONCE = 2**22


def quadrature(joint: Joint, point: Array, factors: Any, top: Array, rule: Rule) -> Array:
    """Each block's log of the rule's sum, around a peak where the atoms have the values `top`.

    Given the coarser levels, a level's groups are independent. So the product rule over all of a
    block's latents costs only the nodes of one row's own.
    """
    tree, design, variables = joint.tree, joint.design, joint.row.sketch.variables
    floor = jax.lax.stop_gradient(jnp.where(jnp.isfinite(top), top, 0.0)) - _NEGLIGIBLE
    # All nodes at once, if they fit: in a loop, jax 0.10 takes second derivatives without the
    # families' own rules, which keep more digits.
    at_once = isinstance(rule.points, int) and (
        rule.points**design.dimensions * len(tree.used[ROW]) <= _MOST_AT_ONCE
    )

    def atoms(move: Array) -> Array:
        # Far out, a value or its slope may overflow. Such a node is never differentiated.
        matters = joint.frozen().value(jax.lax.stop_gradient(point + move))
        matters = (matters > floor) & (matters < jnp.inf)
        return jnp.where(matters, joint.value(point + select(matters, move, 0.0)), floor)

    def level_sum(depth: int, later: Array) -> Array:
        step = factors.steps[depth]
        own, finer = step.level, design.nested[depth - 1].key if depth else design.atom
        each = [variables[name] for name in own.names]
        kinds = np.repeat([int(not v.normal) for v in each], [v.coordinates for v in each])

        def term(node: Array) -> Array:
            at = kinds, node // rule.points ** jnp.arange(own.size) % rule.points
            move = algebra.given(step, jnp.asarray(rule.nodes)[at][:, None], later)
            move = tree.down(move, own.key, finer)
            below = level_sum(depth - 1, move) if depth else atoms(move[..., 0])
            return tree.up(below, finer, own.key) + jnp.asarray(rule.weights)[at].sum()

        if at_once:
            return log_sum_exp(jax.vmap(term)(jnp.arange(rule.points**own.size)), 0)
        add = jax.checkpoint(lambda node, total: log_sum_exp(jnp.stack([total, term(node)]), 0))
        return jax.lax.fori_loop(0, rule.points**own.size, add, jnp.full(len(later), -1e300))

    return level_sum(len(design.nested) - 1, jnp.zeros((len(tree.used[design.block]), 0, 1)))


def integrals(joint: Joint, point: Array, local: Local, outcome: Array, rule: Rule | None) -> Array:
    """Each block's log-integral, by a rule or else by Laplace's approximation."""
    found = outcome == 0
    factors = joint.factors(local.bend, found)
    if rule is None:
        total = joint.by_block(local.value)
    else:
        total = quadrature(joint, point, factors, local.value, rule)
    return jnp.where(found, total + factors.log_volume(), outcome)


class UnitProgram(Program):
    """A row's program, a design, and the points a dimension."""

    def __init__(self, row: RowProgram, design: Design, points: int) -> None:
        super().__init__(row.layout, row.graphs, (row.shared, design, points))
        self.row, self.design, self.points = row, design, points
        self.mixes, self.may_mix = row.mixes or bool(design.inside or design.outside), row.may_mix
        self.effort = 10 + points**design.dimensions if design.dimensions else 1
        self.wide = bool(design.crossed) or points**design.dimensions > MOST_POINTS

    def using(self, graphs: Graphs) -> Self:
        other = super().using(graphs)
        other.row = self.row.using(graphs)
        return other

    def _units(self, params: Any, chunk: Any, blocks: Any) -> Any:
        """Each unit's term and any other results, given `blocks(joint)` for the integrals."""
        row, design = self.row, self.design

        def each(held: Any) -> Any:
            joint = Joint(row, design, params, chunk, held)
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
