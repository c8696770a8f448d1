"""Laplace's approximation and adaptive Gauss-Hermite quadrature, around the latents' mode.

Laplace's approximation to a block's log-integral is f(mode) - log det(H / 2π) / 2. Adaptive
quadrature replaces f(mode) by the log of a weighted sum of exp(f) over nodes that are centred on
the mode and scaled by the Cholesky factor of H. With one node the two agree, as for lme4's nAGQ=1.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pmle.latents.factors import Factors, back_substitute
from pmle.latents.groups import ROW
from pmle.latents.joint import Joint, Local
from pmle.latents.rules import Rule
from pmle.latents.tree import select
from pmle.numerics.logspace import log_sum_exp

_NEGLIGIBLE = 1e4
"""A node whose log-density is this far below the mode's adds nothing, and may overflow."""
_MOST_AT_ONCE = 2**22
"""The most pairs of a node and a row that are held in memory together."""
_NODES_IN_A_LOOP = 32
"""If the nodes take turns, so many go together through a loop over time, whose steps are small."""
_LOG_ZERO = -1e300
"""The log of an empty sum. It is finite so that its derivatives are not NaN."""


def quadrature(joint: Joint, point: Array, factors: Factors, at_mode: Array, rule: Rule) -> Array:
    """Each block's log of the quadrature sum. The mode is `point`, with log-densities `at_mode`.

    Given the coarser levels, a level's groups are independent, so the sums can be nested. The
    product rule over all of a block's latents then costs only points ** dimensions evaluations of
    each row, where `dimensions` counts the coordinates of one row.
    """
    tree, design = joint.tree, joint.design
    floor = jax.lax.stop_gradient(jnp.where(jnp.isfinite(at_mode), at_mode, 0.0)) - _NEGLIGIBLE
    # The nodes are evaluated at once if they fit in memory. In a loop, JAX 0.10 takes second
    # derivatives without the families' custom rules, which are more accurate.
    at_once = isinstance(rule.points, int) and (
        rule.points**design.dimensions * len(tree.used[ROW]) <= _MOST_AT_ONCE
    )

    def atom_values(offsets: Array) -> Array:
        # Far from the mode a value or its gradient may overflow, so such a node is masked first.
        matters = joint.frozen().values(jax.lax.stop_gradient(point + offsets))
        matters = (matters > floor) & (matters < jnp.inf)
        return jnp.where(matters, joint.values(point + select(matters, offsets, 0.0)), floor)

    def level_sum(depth: int, later: Array) -> Array:
        """Sum over the nodes of this level and the finer ones, at the coarser offsets `later`."""
        step = factors.steps[depth]
        level, finer = step.level, design.nested[depth - 1].key if depth else design.atom
        rule_rows, count = np.where(level.normal, 0, 1), rule.points**level.size

        def place(node: Array) -> tuple[Array, Array]:
            # The digits of `node` in base `points` pick a node for each coordinate.
            index = rule_rows, node // rule.points ** jnp.arange(level.size) % rule.points
            offset = back_substitute(step, jnp.asarray(rule.nodes)[index][:, None], later)
            return tree.down(offset, level.key, finer), jnp.asarray(rule.weights)[index].sum()

        def terms(nodes: Array) -> Array:
            offsets, weights = jax.vmap(place)(nodes)
            if depth:
                below = jax.vmap(functools.partial(level_sum, depth - 1))(offsets)
            else:
                below = atom_values(offsets[..., 0])
            return jax.vmap(lambda each: tree.up(each, finer, level.key))(below) + weights[:, None]

        if at_once:
            return log_sum_exp(terms(jnp.arange(count)), 0)
        batch = _NODES_IN_A_LOOP if joint.at_points and not depth else 1

        @jax.checkpoint
        def add(turn: Array, total: Array) -> Array:
            nodes = turn * batch + jnp.arange(batch)
            return log_sum_exp(
                jnp.vstack([total, select(nodes < count, terms(nodes), _LOG_ZERO)]), 0
            )

        return jax.lax.fori_loop(0, -(-count // batch), add, jnp.full(len(later), _LOG_ZERO))

    return level_sum(len(design.nested) - 1, jnp.zeros((len(tree.used[design.block]), 0, 1)))


def integrals(joint: Joint, point: Array, local: Local, failure: Array, rule: Rule | None) -> Array:
    """Each block's log-integral, by quadrature, or by Laplace's approximation if `rule` is None.

    A block whose mode was not found gets its `failure`, which is -inf or NaN.
    """
    found = failure == 0
    factors = joint.factors(local.bend, found)
    if rule is None:
        total = joint.by_block(local.value)
    else:
        total = quadrature(joint, point, factors, local.value, rule)
    return jnp.where(found, total + factors.log_volume(), failure)
