"""Find points on a profile by the quadratic penalty method.

A penalty pulls some entries of a quantity towards a target, and all the parameters are refitted.
Wherever those entries then settle, the other parameters are at their best for that value. So each
result lies exactly on the profile, though not exactly at the target.

A penalty is evaluated apart from the model, whose compiled code therefore serves as it is.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pmle.errors import DataError, ModelError
from pmle.fitting.estimation import NEAR_EDGE
from pmle.fitting.evaluate.objective import ModelObjective
from pmle.fitting.solve import refit
from pmle.inference.quantity import Quantity, compiled
from pmle.models.tracing.traced import Traced, trace
from pmle.numerics.arrays import EitherArray
from pmle.numerics.logspace import to_line
from pmle.params.layout import leaves
from pmle.params.transforms import link

_ON_EDGE = 300.0
"""A log or logit beyond this was moved exactly onto its edge, and has no slope to start from."""


class _OnCoordinates(NamedTuple):
    """The penalty on scalars whose logs or logits are coordinates of z, in closed form."""

    coordinates: np.ndarray
    target: np.ndarray
    width: np.ndarray

    def added_to(
        self, packed: np.ndarray, z: np.ndarray, columns: EitherArray | None
    ) -> np.ndarray:
        packed, size = packed.copy(), len(z)
        with np.errstate(all="ignore"):
            for k, target, width in zip(*self, strict=True):
                residual = (z[k] - target) / width
                packed[0] += residual**2 / 2
                packed[1 + k] += residual / width
                if columns is not None:
                    packed[1 + size :].reshape(size, -1)[k] += columns[k] / width**2
        return packed


class _OnFunction(NamedTuple):
    """The penalty on some entries of any function of z, on their log or logit scales."""

    function: Traced
    entries: np.ndarray
    target: np.ndarray
    width: np.ndarray
    low: np.ndarray
    high: np.ndarray

    def added_to(
        self, packed: np.ndarray, z: np.ndarray, columns: EitherArray | None
    ) -> np.ndarray:
        own = compiled(_derivatives, self.function)(*self[1:], z, columns)
        with np.errstate(all="ignore"):
            return packed + np.asarray(own)


def _derivatives(
    function: Traced,
    entries: Array,
    target: Array,
    width: Array,
    low: Array,
    high: Array,
    z: Array,
    columns: Array | None,
) -> Array:
    """The value of `_OnFunction`, its gradient, and its Hessian times any columns, end to end."""

    @jax.value_and_grad
    def penalty(z: Array) -> Array:
        return 0.5 * jnp.sum(((to_line(function(z)[entries], low, high) - target) / width) ** 2)

    def along(direction: Array) -> tuple[Array, ...]:
        (value, grad), (_, product) = jax.jvp(penalty, (z,), (direction,))
        return value, grad, product

    parts = penalty(z) if columns is None else jax.vmap(along, 1, (None, None, 1))(columns)
    return jnp.concatenate([part.ravel() for part in parts])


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
        self._problem, layout = self.estimation.problem(), self.estimation.layout
        self._objective = ModelObjective(self._problem)
        coordinates = np.full(layout.count, -1)
        for block, transform, span in layout.parts():
            if block.declaration.kind == "interval":
                coordinates[block.scalars][transform.scalar_of] = range(span.start, span.stop)
        plain = quantity.function is None
        self._coordinates = (
            coordinates[quantity.index] if plain else np.full(len(quantity.index), -1)
        )
        """For each entry, the coordinate of z that is its log or logit; -1 if there is none."""

    @functools.cached_property
    def _traced(self) -> Traced:
        """The quantity as a function of z."""

        def of_z(z: Array) -> EitherArray:
            named = leaves(self._problem.program.constrain(z))
            blocks = self.estimation.layout.blocks
            return self.quantity.flat(jnp.concatenate([named[name].ravel() for name in blocks]))

        return trace(of_z, self.estimation.verdict.z)

    def links(self, z: np.ndarray) -> np.ndarray:
        """The quantity at z, each entry on its log or logit scale."""
        values = self.quantity.at(self.estimation.layout.values(z)[None])[0]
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
        coordinates = self._coordinates[entries]
        penalty: _OnCoordinates | _OnFunction = _OnCoordinates(coordinates, target, width)
        if derived := (coordinates < 0).any():
            ends = quantity.low[entries], quantity.high[entries]
            penalty = _OnFunction(self._traced, np.array(entries), target, width, *ends)
        try:
            verdict = refit(self._problem.replace(penalty=penalty), z)
        except (DataError, ModelError):
            return ProfilePoint(z, target, np.nan, trusted=False)
        if derived:
            # A narrow penalty magnifies a function's rounding error, so it cannot be subtracted.
            links, loss = self.links(verdict.z)[entries], self._objective.value(verdict.z)
        else:
            links = verdict.z[coordinates]
            loss = verdict.value - 0.5 * np.sum(((links - target) / width) ** 2)
        on_edge = layout.is_log_scale & (np.abs(verdict.z) > _ON_EDGE)
        onward = layout.from_edge(verdict.z, NEAR_EDGE) if on_edge.any() else verdict.z
        trusted = verdict.status not in ("unfinished", "unbounded")
        return ProfilePoint(onward, links, float(loss - self.estimation.verdict.value), trusted)
