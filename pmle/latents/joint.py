"""A chunk's joint log-density in its continuous latents, and the search for its mode.

This is what TMB calls the inner problem. `Joint.peak` finds the mode by Newton's method with
Levenberg-Marquardt damping. `Joint.follow` gives the mode its derivatives in the parameters by
implicit differentiation, so JAX never differentiates through the search.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from pmle.latents.design import Design, LatentGroup
from pmle.latents.factors import Factors
from pmle.latents.groups import ROW
from pmle.latents.tree import Tree, select
from pmle.numerics.arrays import Params
from pmle.numerics.logspace import log_sum_exp

START = 1e-3
"""Where each coordinate starts. At exactly 0, symmetry may make the gradient vanish."""
FAR_STARTS = (-2.5, 2.5)
"""Values of the coordinates from which the search for the mode is repeated, to find other modes."""
OTHER_MODE = 1e-4
"""In nats. An integral that moves this much with the start of that search has several modes."""
_MOST_STEPS = 150
"""After this many Newton steps, accepted or not, the search has failed."""

# These tolerances are on the squared Newton decrement g' inverse(H) g, which is twice the gain in
# log-density that a step predicts. A relative one is a fraction of the block's |log-density|.
_CONVERGED = 1e-22
"""Below this, the mode is within 1e-11 conditional standard deviations."""
_NOISE, _NOISE_RELATIVE = 1e-6, 1e-20
"""Below this, a decrement that has stopped shrinking is rounding error, and the search ends."""
_LEAST_SHRINKAGE = 4
"""A decrement has stopped shrinking if a step divides it by less than this."""
_TRUSTED, _TRUSTED_RELATIVE = 1e-4, 1e-12
"""Below this, a step is accepted even if the density falls, since rounding could hide its gain."""

# Damping adds `damping * (|H| + _DIAGONAL_FLOOR)` to the diagonal of each atom's part of H.
_FIRST_DAMPING = 0.3
"""The least damping after a rejected step."""
_DAMPING_FACTOR = 10
"""A rejected step multiplies the damping by this, and an accepted one divides it."""
_LEAST_DAMPING = 0.005
"""From this damping or less, an accepted step returns to the plain Newton method."""
_DIAGONAL_FLOOR = 0.01
"""This curvature lets the damping act on a coordinate in which the log-density is linear."""


def sum_out(
    tree: Tree, table: Array, at: str, levels: Sequence[LatentGroup]
) -> tuple[Array, list[Array]]:
    """Sum finite levels out of a table of log-densities, from the finest to the coarsest.

    The table has an axis for each level, and a last axis for the groups of the grouping `at`. The
    second result holds each level's log-probabilities given the coarser levels, with its groups on
    the first axis.
    """
    table, conditionals = jnp.moveaxis(table, -1, 0), []
    for level in levels:
        joint, at = tree.up(table, at, level.key), level.key
        table = log_sum_exp(joint, -1)
        conditionals.append(joint - table[..., None])
    return table, conditionals


class Local(NamedTuple):
    """Each atom's log-density, gradient (`slope`) and negative Hessian (`bend`) at a point."""

    value: Array
    slope: Array
    bend: Array


def local_of(terms: Callable[[Array], Array], point: Array) -> Local:
    """The `Local` of terms that each depend only on their own row of the point.

    One Hessian-vector product for each coordinate then gives the Hessians of all the terms.
    """

    def slope(point: Array) -> tuple[Array, Array]:
        value, pullback = jax.vjp(terms, point)
        return pullback(jnp.ones_like(value))[0], value

    def derivatives_along(direction: Array) -> tuple[Array, Array, Array]:
        tangent = jnp.broadcast_to(direction, point.shape)
        gradient, bend, value = jax.jvp(slope, (point,), (tangent,), has_aux=True)
        return value, gradient, -bend

    return Local(*jax.vmap(derivatives_along, out_axes=(None, None, 1))(jnp.eye(point.shape[1])))


class Peak(NamedTuple):
    """The mode of the joint density, and how the search ended in each block."""

    point: Array
    local: Local
    failure: Array
    """0 if the mode was found, -inf if the density is 0 at the start, and otherwise NaN."""


class _Search(NamedTuple):
    """The state of the Newton search: the last accepted point, and the step to try from it."""

    point: Array
    local: Local
    step: Array
    decrement: Array
    damping: Array
    done: Array
    failure: Array
    iteration: Array | int


@dataclass(frozen=True, eq=False)
class Joint:
    """The joint log-density of a chunk's rows and continuous latents.

    A *point* is a value of the latents, held as a matrix with one row of coordinates for each atom.
    Atoms that share a latent each hold a copy of it, so a point is like Z u in lme4 rather than u.
    """

    design: Design
    tree: Tree
    params: Params
    of_rows: Callable[[Params, Array], Array]
    """Maps the parameters and each row's coordinates to each row's log-density. The result has an
    axis for each of the design's `inside` levels, and then one for the rows."""
    at_points: Callable[[Params, Array], Array] | None = None
    """If given, a quicker way to compute `values` from the parameters and the points."""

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
        if not self.design.inside and self.design.atom != ROW:
            return self.tree.up(table, ROW, self.design.atom), []
        return sum_out(self.tree, table, ROW, self.design.inside)

    def value(self, point: Array) -> Array:
        """Each atom's log-density."""
        return self.summed(point)[0]

    def values(self, points: Array) -> Array:
        """Each atom's log-density at several points, which are on the first axis."""
        return (
            self.at_points(self.params, points) if self.at_points else jax.vmap(self.value)(points)
        )

    def slope(self, point: Array) -> tuple[Array, Array]:
        """Each atom's gradient in its coordinates, and its log-density."""
        value, pullback = jax.vjp(self.value, point)
        return pullback(jnp.ones_like(value))[0], value

    def local(self, point: Array) -> Local:
        """Each atom's log-density, gradient and negative Hessian."""
        return local_of(self.value, point)

    def factors(self, bend: Array, usable: Array | None = None) -> Factors:
        """Factorise H. In the blocks that are not `usable`, identity matrices replace `bend`."""
        if usable is not None:
            bend = select(self.by_atom(usable), bend, jnp.eye(self.shape[1]))
        return Factors(self.tree, self.design, bend)

    def peak(self, start: Array, free: Array | None = None) -> Peak:
        """Find the mode by Newton's method. Each block is damped and stopped separately.

        Only the coordinates that are `free` move. The result has no derivative in anything.
        """
        count, (atoms, size) = len(self.tree.used[self.design.block]), self.shape
        zeros = jnp.zeros(self.shape)
        blank = Local(jnp.full(atoms, -jnp.inf), zeros, jnp.tile(jnp.eye(size), (atoms, 1, 1)))
        unused, failure = ~self.tree.used[self.design.block], jnp.full(count, jnp.nan)
        state = jax.lax.while_loop(
            lambda state: (state.iteration < _MOST_STEPS) & ~state.done.all(),
            functools.partial(self.frozen()._advance, free),
            _Search(start, blank, zeros, failure, jnp.zeros(count), unused, failure, 0),
        )
        return jax.lax.stop_gradient(Peak(state.point, state.local, state.failure))

    def _advance(self, free: Array | None, old: _Search) -> _Search:
        """Try the pending step, adjust the damping, find the next step and test convergence."""
        trial, identity = old.point + old.step, jnp.eye(self.shape[1])
        new = self.local(trial)
        # This sum is finite only if all the derivatives are.
        size = jnp.abs(new.slope).sum(axis=1) + jnp.abs(new.bend).sum(axis=(1, 2))
        value, before, size = self.by_block(jnp.stack([new.value, old.local.value, size], 1)).T
        trusted = old.decrement < _TRUSTED + _TRUSTED_RELATIVE * jnp.abs(before)
        accepted = jnp.isfinite(value + size) & ((value >= before) | trusted) & ~old.done
        choose = functools.partial(select, self.by_atom(accepted))
        point, local = jax.tree.map(choose, (trial, new), (old.point, old.local))

        lowered = jnp.where(old.damping > _LEAST_DAMPING, old.damping / _DAMPING_FACTOR, 0.0)
        raised = jnp.maximum(_DAMPING_FACTOR * old.damping, _FIRST_DAMPING)
        damping = jnp.where(accepted | old.done, lowered, raised)
        slope, bend = local.slope, local.bend
        bend += self.by_atom(damping)[:, None, None] * (jnp.abs(bend) + _DIAGONAL_FLOOR) * identity
        if free is not None:
            slope, bend = slope * free, jnp.where(free[:, None] & free[..., None], bend, identity)
        step = self.factors(bend).solve(slope)
        decrement = self.by_block((slope * step).sum(axis=1))

        small = decrement < _NOISE + _NOISE_RELATIVE * jnp.abs(value)
        only_noise = small & (decrement > old.decrement / _LEAST_SHRINKAGE)
        found = accepted & (damping == 0) & ((decrement < _CONVERGED) | only_noise)
        bad_start = (old.iteration == 0) & ~accepted
        failure = jnp.where(
            found, 0.0, jnp.where(bad_start & (value < 0) & jnp.isinf(value), value, old.failure)
        )
        step = select(self.by_atom(old.done), old.step, step)
        done = old.done | found | bad_start
        return _Search(point, local, step, decrement, damping, done, failure, old.iteration + 1)

    def follow(self, peak: Peak, order: int) -> Array:
        """The mode u(θ), in a form that JAX can differentiate `order` times.

        The search ran under `stop_gradient`. One Newton step with H held constant leaves the value
        as it is and makes du/dθ exact, by the implicit function theorem. A second step makes the
        second derivative exact too.
        """
        found = peak.failure == 0
        factors, point = self.factors(peak.local.bend, found), peak.point
        for _ in range(order):
            point += factors.solve(select(self.by_atom(found), self.slope(point)[0], 0.0))
        return point

    def mode_from(self, centre: Params) -> tuple[Array, Array]:
        """The mode, by one Newton step from that at other parameters, and each block's failure.

        The density is flat at the mode, so an error of second order there leaves it exact to the
        third.
        """
        peak = dataclasses.replace(self, params=centre).peak(jnp.full(self.shape, START))
        return self.follow(peak, 1), peak.failure
