"""Laplace's approximation and adaptive Gauss-Hermite quadrature, around the latents' mode."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pmle.latents import factors as algebra
from pmle.latents.factors import Factors
from pmle.latents.groups import ROW
from pmle.latents.joint import Joint, Local
from pmle.latents.rules import Rule
from pmle.latents.tree import select
from pmle.numerics.logspace import log_sum_exp

_NEGLIGIBLE = 1e4
"""A node this many nats below the mode adds nothing, and its derivatives may overflow."""
_MOST_AT_ONCE = 2**22
"""The most pairs of a node and a row that are held in memory together."""


def quadrature(joint: Joint, point: Array, factors: Factors, top: Array, rule: Rule) -> Array:
    """Each block's log of the rule's sum, around a peak where the atoms have the values `top`.

    Given the coarser levels, a level's groups are independent. So the product rule over all of a
    block's latents costs only the nodes of one row's own.
    """
    tree, design = joint.tree, joint.design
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
        kinds = np.where(own.normal, 0, 1)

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
