"""The share of an integral that lies between two points, and the point at which a share ends."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient

from pmle.numerics.compiling import jit_anywhere
from pmle.numerics.logspace import log_sum_exp
from pmle.numerics.normalizing.integrand import Integrand
from pmle.numerics.normalizing.mesh import Mesh
from pmle.numerics.normalizing.panels import TANH_SINH, Panel, leading, take

_DEEPEST = 300.0
"""In nats below the total. A whole panel that is lower has a value but no derivative."""
_MOST_STEPS = 100
"""Of Newton's method for a quantile. It takes about six, unless it has to bisect."""
_STEP_POWER = 0.6
"""A step in the log of the distance that is below this power of epsilon is the last."""


class _Table(NamedTuple):
    """A mesh's panels from low to high, each with its lower edge and its log share."""

    f: Integrand
    mesh: Mesh
    edges: Array
    log_shares: Array

    @classmethod
    def of(cls, f: Integrand, mesh: Mesh) -> "_Table":
        """Put the panels in order, with the spare ones last."""
        is_used = mesh.half >= 0
        keys = stop_gradient(mesh.panels.side * mesh.panels.far), mesh.half, ~is_used
        order = jnp.lexsort(keys, axis=0)
        panels, is_used = jax.tree.map(lambda field: take(field, order), (mesh.panels, is_used))
        edges = panels.anchor + jnp.where(panels.side > 0, panels.near, -panels.far)
        floor = jnp.where(is_used, stop_gradient(mesh.log_total) - _DEEPEST, jnp.inf)
        log_shares = panels.log_mass(f, TANH_SINH, mesh.safe, floor) - mesh.log_total
        return cls(
            f,
            mesh._replace(panels=panels),
            jnp.where(is_used, stop_gradient(edges), jnp.nan),
            jnp.where(is_used, log_shares, -jnp.inf),
        )

    def _beside(self, column: Array, x: Array) -> Array:
        """A column of the table, with the axes that x has beyond the batch's."""
        return jnp.expand_dims(column, tuple(range(1, x.ndim + 2 - column.ndim)))

    def _panel(self, number: Array) -> Panel:
        return jax.tree.map(lambda field: take(field, number), self.mesh.panels)

    def _log_share(self, panel: Panel, near: Array, far: Array) -> Array:
        """The log share of the part of a panel between two distances, which may be empty."""
        is_empty = ~(near < far)
        near, far = jnp.where(is_empty, panel.near, near), jnp.where(is_empty, panel.far, far)
        log_mass = panel._replace(near=near, far=far).log_mass(self.f, TANH_SINH, self.mesh.safe)
        return jnp.where(is_empty, -jnp.inf, log_mass - self.mesh.log_total)

    def log_between(self, a: Array, b: Array) -> Array:
        """A sum of the parts of two panels and of all between them, so that nothing cancels."""
        ends = jnp.stack(jnp.broadcast_arrays(a, b, self.mesh.safe)[:2])
        numbers = jnp.maximum((ends >= self._beside(self.edges, ends)).sum(axis=0) - 1, 0)
        panels, is_finite = self._panel(numbers), jnp.isfinite(ends)[:, None]

        # Both ends are measured from the anchor of each one's panel, and confined to that panel.
        offsets = jnp.where(is_finite, ends[:, None], 0.0) - panels.anchor
        distances = jnp.where(
            is_finite, panels.side * offsets, panels.side * stop_gradient(ends)[:, None]
        )
        near, far = jnp.where(panels.side > 0, distances, distances[::-1])
        near = jnp.where(near > panels.near, near, panels.near)
        parts = self._log_share(panels, near, jnp.where(far < panels.far, far, panels.far))

        every = leading(np.arange(len(self.edges)), numbers[0])
        is_within = (every > numbers[0]) & (every < numbers[1])
        whole = jnp.where(is_within, self._beside(self.log_shares, numbers[0]), -jnp.inf)
        last = jnp.where(numbers[1] > numbers[0], parts[1], -jnp.inf)
        total = log_sum_exp(jnp.stack([parts[0], log_sum_exp(whole, 0), last]), 0)
        return jnp.where(jnp.isnan(ends).any(axis=0), jnp.nan, jnp.where(a < b, total, -jnp.inf))

    def point(self, log_p: Array, upper: Array) -> Array:
        """Find the panel in which a tail's share is reached, and then the place within it."""
        log_p, upper = jnp.broadcast_arrays(log_p, upper, self.mesh.safe)[:2]
        below, above = (
            self._beside(jax.lax.cumlogsumexp(self.log_shares, reverse=reverse), log_p)
            for reverse in (False, True)
        )
        number = jnp.where(upper, (above >= log_p).sum(axis=0) - 1, (below < log_p).sum(axis=0))
        before = jnp.where(upper, take(above, number + 1), take(below, jnp.maximum(number - 1, 0)))
        before = jnp.where(~upper & (number == 0), -jnp.inf, before)
        wanted = log_p + jnp.log(-jnp.expm1(before - log_p))
        panel, floats = self._panel(number), jnp.finfo(log_p.dtype)
        grows = (panel.side > 0) ^ upper  # Whether the tail's share grows with the distance.

        def improve(carry: tuple[Array, ...]) -> tuple[Array, ...]:
            """A step of Newton's method in the log of the distance, or else of bisection."""
            y, least, most, _, steps = carry
            distance = jnp.exp(y)
            log_share = self._log_share(
                panel, jnp.where(grows, panel.near, distance), jnp.where(grows, distance, panel.far)
            )
            excess = jnp.where(grows, log_share - wanted, wanted - log_share)
            least, most = jnp.where(excess <= 0, y, least), jnp.where(excess >= 0, y, most)
            slope = self.f(panel.place(distance)[0]) + y - self.mesh.log_total - log_share
            new = y - excess / jnp.exp(slope)
            new = jnp.where((new >= least) & (new <= most), new, (least + most) / 2)
            return new, least, most, jnp.abs(new - y), steps + 1

        def goes_on(carry: tuple[Array, ...]) -> Array:
            return (carry[3] > floats.eps**_STEP_POWER).any() & (carry[4] < _MOST_STEPS)

        least, most = (jnp.log(jnp.clip(d, floats.tiny, floats.max / 4)) for d in panel[2:4])
        y = jnp.log(jnp.where(jnp.isinf(panel.far), 2 * panel.near, (panel.near + panel.far) / 2))
        start: tuple[Array, ...] = y, least, most, jnp.ones_like(y), jnp.zeros((), int)
        return panel.place(jnp.exp(jax.lax.while_loop(goes_on, improve, start)[0]))[0]


@jit_anywhere
def log_between(f: Integrand, mesh: Mesh, a: Array, b: Array) -> Array:
    """The log share from a to b. Either may be infinite."""
    return _Table.of(f, mesh).log_between(a, b)


@jit_anywhere
def point(f: Integrand, mesh: Mesh, log_p: Array, upper: Array) -> Array:
    """Where the lower or upper tail has the share exp(log_p). It has no derivative."""
    return _Table.of(f, mesh).point(log_p, upper)
