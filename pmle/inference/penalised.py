"""Find points on a profile by the quadratic penalty method.

A penalty pulls some entries of a quantity towards a target, and all the parameters are refitted.
Wherever those entries then settle, the other parameters are at their best for that value. So each
result lies exactly on the profile, though not exactly at the target.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pmle.errors import DataError, ModelError
from pmle.fitting.estimation import NEAR_EDGE
from pmle.fitting.solve import refit
from pmle.inference.quantity import Quantity
from pmle.models.tracing.traced import Traced, trace
from pmle.numerics.arrays import Params
from pmle.numerics.logspace import to_line
from pmle.params.layout import Layout, leaves
from pmle.params.transforms import link

_ON_EDGE = 300.0
"""A log or logit beyond this was moved exactly onto its edge, and has no slope to start from."""


class QuadraticPenalty(NamedTuple):
    """A normal log-density for some entries of a quantity, on their log or logit scales."""

    entries: np.ndarray
    target: np.ndarray
    width: np.ndarray
    low: np.ndarray
    high: np.ndarray
    quantity: Traced | None
    """The quantity as a function of the flat scalars; None if `entries` picks from those."""

    def log_density(self, layout: Layout, params: Params) -> jax.Array:
        named = leaves(params)
        values = jnp.concatenate([named[name].ravel() for name in layout.blocks])
        values = (values if self.quantity is None else self.quantity(values))[self.entries]
        return -0.5 * jnp.sum(
            ((to_line(values, self.low, self.high) - self.target) / self.width) ** 2
        )


class ProfilePoint(NamedTuple):
    """One point on a profile."""

    z: np.ndarray
    """The free coordinates, from which a neighbouring point can be sought."""
    links: np.ndarray
    """Where the entries settled, on their log or logit scales."""
    drop: float
    """How far the objective is below the fit's; NaN if the refit failed."""
    trusted: bool
    """Whether the refit reached its highest value."""


class Profiler:
    """Finds points on the profile of one quantity of a fit."""

    def __init__(self, quantity: Quantity) -> None:
        self.quantity, self.estimation = quantity, quantity.estimation
        self._problem, derived = self.estimation.problem(), quantity.function is not None
        self._flat = jax.jit(quantity.flat) if derived else quantity.flat
        self._traced = trace(quantity.flat, self.estimation.values) if derived else None

    def links(self, z: np.ndarray) -> np.ndarray:
        """The quantity at z, each entry on its log or logit scale."""
        values = np.asarray(self._flat(self.estimation.layout.values(z)))
        return link(values, self.quantity.low, self.quantity.high)

    def near(
        self,
        z: np.ndarray,
        entries: list[int],
        target: Sequence[float] | np.ndarray,
        width: Sequence[float] | np.ndarray,
    ) -> ProfilePoint:
        """Refit from z, with a penalty of this width that pulls these entries towards `target`."""
        quantity, layout = self.quantity, self.estimation.layout
        target, width = np.array(target, float), np.array(width, float)
        ends = quantity.low[entries], quantity.high[entries]
        penalty = QuadraticPenalty(quantity.index[entries], target, width, *ends, self._traced)
        try:
            verdict = refit(self._problem.replace(penalty=penalty), z)
        except (DataError, ModelError):
            return ProfilePoint(z, target, np.nan, trusted=False)
        links = self.links(verdict.z)[entries]
        loss = verdict.value - 0.5 * np.sum(((links - target) / width) ** 2)
        on_edge = layout.is_log_scale & (np.abs(verdict.z) > _ON_EDGE)
        onward = layout.from_edge(verdict.z, NEAR_EDGE) if on_edge.any() else verdict.z
        trusted = verdict.status not in ("unfinished", "unbounded")
        return ProfilePoint(onward, links, float(loss - self.estimation.verdict.value), trusted)
