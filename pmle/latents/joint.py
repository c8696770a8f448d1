"""A chunk's joint density in its continuous latents, and the search for its peak."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from pmle.latents.design import Design, LatentGroup
from pmle.latents.factors import Factors
from pmle.latents.groups import ROW
from pmle.latents.tree import Tree, select
from pmle.numerics.logspace import log_sum_exp

START = 1e-3
"""Where the search for a peak begins: beside 0, where symmetry may leave no slope."""
_MOST_STEPS = 150


def sum_out(
    tree: Tree, table: Array, at: str, levels: Sequence[LatentGroup]
) -> tuple[Array, list[Array]]:
    """Sum a table over finite levels. It has an axis for each, and the groups of `at` last.

    Also gives each level's log-probabilities given the coarser ones, with its groups first.
    """
    table, conditionals = jnp.moveaxis(table, -1, 0), []
    for level in levels:
        joint, at = tree.up(table, at, level.key), level.key
        table = log_sum_exp(joint, -1)
        conditionals.append(joint - table[..., None])
    return table, conditionals


class Local(NamedTuple):
    """Each atom's log-density, with its slope and minus its Hessian in its own coordinates."""

    value: Array
    slope: Array
    bend: Array


class Peak(NamedTuple):
    """Where the joint density is highest, and each block's outcome."""

    point: Array
    local: Local
    outcome: Array
    """0 if the peak was found, -inf if the block is impossible, and NaN if the search failed."""


class _Search(NamedTuple):
    point: Array
    local: Local
    step: Array
    gain: Array
    damping: Array
    done: Array
    outcome: Array
    count: Any


@dataclass(frozen=True, eq=False)
class Joint:
    """The joint log-density of a chunk's rows and continuous latents.

    An atom is a smallest set of rows that is independent of the others given those latents. A point
    holds each atom's own coordinates.
    """

    design: Design
    tree: Tree
    params: Any
    of_rows: Callable[[Any, Array], Array]
    """From the parameters and each row's coordinates to its log-density, with the rows on the last
    axis and an axis for each of the design's inside groups before it."""

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of a point."""
        return len(self.tree.used[self.design.atom]), self.design.dimensions

    def frozen(self) -> Self:
        """The same density, with no derivative in the parameters."""
        return dataclasses.replace(self, params=jax.lax.stop_gradient(self.params))

    def by_block(self, values: Array) -> Array:
        """The atoms' values, summed within each block."""
        return self.tree.up(values, self.design.atom, self.design.block)

    def by_atom(self, values: Array) -> Array:
        """Each block's value, for each of its atoms."""
        return self.tree.down(values, self.design.block, self.design.atom)

    def summed(self, point: Array) -> tuple[Array, list[Array]]:
        """Each atom's log-density, and the inside latents' conditional log-probabilities."""
        table = self.of_rows(self.params, self.tree.down(point, self.design.atom, ROW))
        return sum_out(self.tree, table, ROW, self.design.inside)

    def value(self, point: Array) -> Array:
        """Each atom's log-density."""
        return self.summed(point)[0]

    def slope(self, point: Array) -> tuple[Array, Array]:
        """Each atom's slope, and its log-density."""
        value, back = jax.vjp(self.value, point)
        return back(jnp.ones_like(value))[0], value

    def local(self, point: Array) -> Local:
        """The atoms are independent, so one derivative a coordinate gives all their Hessians."""

        def along(unit: Array) -> tuple[Array, Array, Array]:
            tangent = jnp.broadcast_to(unit, point.shape)
            slope, bend, value = jax.jvp(self.slope, (point,), (tangent,), has_aux=True)
            return value, slope, -bend

        return Local(*jax.vmap(along, out_axes=(None, None, 1))(jnp.eye(self.shape[1])))

    def factors(self, bend: Array, usable: Any = None) -> Factors:
        """The curvature's factors, with a harmless one for the blocks that are not `usable`."""
        if usable is not None:
            bend = select(self.by_atom(usable), bend, jnp.eye(self.shape[1]))
        return Factors(self.tree, self.design, bend)

    def peak(self, start: Array, free: Array | None = None) -> Peak:
        """Newton's method with Marquardt's damping, each block at its own pace.

        Only the coordinates that are `free` move. The result has no derivative in the parameters.
        """
        count, (atoms, size) = len(self.tree.used[self.design.block]), self.shape
        zeros = jnp.zeros(self.shape)
        blank = Local(jnp.full(atoms, -jnp.inf), zeros, jnp.tile(jnp.eye(size), (atoms, 1, 1)))
        unused, outcome = ~self.tree.used[self.design.block], jnp.full(count, jnp.nan)
        state = jax.lax.while_loop(
            lambda state: (state.count < _MOST_STEPS) & ~state.done.all(),
            functools.partial(self.frozen()._advance, free),
            _Search(start, blank, zeros, outcome, jnp.zeros(count), unused, outcome, 0),
        )
        found = self.by_atom(state.outcome == 0)
        return Peak(state.point + select(found, state.step, 0.0), state.local, state.outcome)

    def _advance(self, free: Array | None, old: _Search) -> _Search:
        trial, identity = old.point + old.step, jnp.eye(self.shape[1])
        new = self.local(trial)
        size = jnp.abs(new.slope).sum(axis=1) + jnp.abs(new.bend).sum(axis=(1, 2))
        level, before, size = self.by_block(jnp.stack([new.value, old.local.value, size], 1)).T
        # A step that promises very little is taken on trust, since rounding could hide its gain.
        better = (level >= before) | (old.gain < 1e-4 + 1e-12 * jnp.abs(before))
        taken = jnp.isfinite(level + size) & better & ~old.done
        choose = functools.partial(select, self.by_atom(taken))
        point, local = jax.tree.map(choose, (trial, new), (old.point, old.local))

        eased = jnp.where(old.damping > 0.005, old.damping / 10, 0.0)
        damping = jnp.where(taken | old.done, eased, jnp.maximum(10 * old.damping, 0.3))
        slope, bend = local.slope, local.bend
        bend += self.by_atom(damping)[:, None, None] * (jnp.abs(bend) + 0.01) * identity
        if free is not None:
            slope, bend = slope * free, jnp.where(free[:, None] & free[..., None], bend, identity)
        step = self.factors(bend).solve(slope)
        gain = self.by_block((slope * step).sum(axis=1))

        noise = (gain < 1e-6 + 1e-20 * jnp.abs(level)) & (gain > old.gain / 4)
        found = taken & (damping == 0) & ((gain < 1e-14) | noise)
        hopeless = (old.count == 0) & ~taken
        outcome = jnp.where(
            found, 0.0, jnp.where(hopeless & (level < 0) & jnp.isinf(level), level, old.outcome)
        )
        step = select(self.by_atom(old.done), old.step, step)
        done = old.done | found | hopeless
        return _Search(point, local, step, gain, damping, done, outcome, old.count + 1)

    def follow(self, peak: Peak) -> Array:
        """The mode u(params), in a form that JAX can differentiate.

        The search ran under `stop_gradient`. A Newton step with the curvature held constant leaves
        the value as it is and makes du/dparams exact, and a second does so for the next derivative.
        """
        found = peak.outcome == 0
        factors, point = self.factors(peak.local.bend, found), peak.point
        for _ in range(2):
            point += factors.solve(select(self.by_atom(found), self.slope(point)[0], 0.0))
        return point
