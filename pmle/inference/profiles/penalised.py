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
from pmle.fitting.edges import SMALL_COST, just_inside, well_inside
from pmle.fitting.evaluate.objective import ModelObjective
from pmle.fitting.solve import refit
from pmle.inference.profiles.continuation import Accuracy, Maximum, Prediction, correct
from pmle.inference.quantity import Quantity, compiled
from pmle.models.tracing.traced import Traced, trace
from pmle.numerics.arrays import EitherArray
from pmle.numerics.logspace import to_line
from pmle.optimize.differences.gradients import GradientDifferences
from pmle.optimize.driver import MAX_LOG_STEP
from pmle.params.layout import leaves
from pmle.params.transforms import link, link_slope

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


class _ByDifferences:
    """What `_OnFunction` is, for a quantity of which JAX has no second derivatives."""

    def __init__(
        self, quantity: Quantity, entries: list[int], target: np.ndarray, width: np.ndarray
    ) -> None:
        self._quantity, self._entries, self.target, self.width = quantity, entries, target, width
        self._differences = GradientDifferences(self._first_order, quantity.layout.is_log_scale)

    def _first_order(self, z: np.ndarray) -> np.ndarray:
        quantity, entries, layout = self._quantity, self._entries, self._quantity.layout
        values, ends = layout.values(z), (quantity.low[entries], quantity.high[entries])
        chosen = quantity.at(values[None])[0, entries]
        residuals = (link(chosen, *ends) - self.target) / self.width
        pulls = residuals / self.width * link_slope(chosen, *ends)
        slopes = np.where(layout.free, quantity.slopes_at(values)[entries], 0.0)
        grad = pulls @ slopes @ layout.derivatives(z, np.eye(len(z)))
        return np.append(residuals @ residuals / 2, grad)

    def added_to(
        self, packed: np.ndarray, z: np.ndarray, columns: EitherArray | None
    ) -> np.ndarray:
        with np.errstate(all="ignore"):
            own = self._differences.derivatives(z, None if columns is None else np.asarray(columns))
            return packed + np.concatenate(own, axis=None)


_Pull = _OnCoordinates | _OnFunction | _ByDifferences


def _height(penalty: _Pull, links: np.ndarray) -> float:
    """The penalty's value, where its entries have these logs or logits."""
    residuals = (links - penalty.target) / penalty.width
    return residuals @ residuals / 2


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
    slopes: np.ndarray | None = None
    """At a smooth maximum, the derivatives of `drop` in `links`. The penalty's pull gives them."""
    root: np.ndarray | None = None
    """At a smooth maximum, a square root of the inverse Hessian."""
    width: np.ndarray | float = np.inf
    """The width of the penalty whose curvature is part of that Hessian."""


class Profiler:
    """Finds points on the profile of one quantity of a fit."""

    def __init__(self, quantity: Quantity, accuracy: Accuracy) -> None:
        self._accuracy = accuracy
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

    def peak(self, entries: list[int]) -> ProfilePoint:
        """The fit itself, as a point on the profile of these entries."""
        verdict = self.estimation.verdict
        if verdict.status != "regular":
            z = self.estimation.inner_point
            return ProfilePoint(z, self.links(z)[entries], 0.0, trusted=True)
        links, slopes = self.links(verdict.z)[entries], np.zeros(len(entries))
        return ProfilePoint(verdict.z, links, 0.0, trusted=True, slopes=slopes, root=verdict.root)

    @functools.cached_property
    def off_bounds(self) -> np.ndarray:
        """The fit's coordinates, with those on a bound moved in as far as a small cost allows."""
        verdict = self.estimation.verdict
        on_bounds = verdict.named(self.estimation.layout, "boundary")
        return well_inside(self._objective, verdict.z, on_bounds)

    def inwards(self, entry: int) -> float:
        """If the fit presses against an edge, how far an entry moves away for a small cost; or 0.

        This gives a scale to an estimate that the edge holds at 0.
        """
        z = self.estimation.verdict.z
        value, grad = self._objective.value_and_grad(z)
        with np.errstate(all="ignore"):
            moved = z + SMALL_COST * grad / (grad @ grad)
            if not abs(self._objective.value(moved) - value - SMALL_COST) < SMALL_COST / 2:
                return 0.0
            return float(np.nan_to_num(abs(self.links(moved)[entry] - self.links(z)[entry])))

    def at(self, z: np.ndarray, entries: list[int]) -> ProfilePoint:
        """Another maximum, as a point on the profile of these entries."""
        drop = self._objective.value(z) - self.estimation.verdict.value
        return ProfilePoint(z, self.links(z)[entries], drop, trusted=True)

    def near(
        self,
        start: ProfilePoint,
        entries: list[int],
        target: Sequence[float] | np.ndarray,
        width: Sequence[float] | np.ndarray,
    ) -> ProfilePoint:
        """Refit from a point, with a penalty of this width that pulls these entries to `target`."""
        quantity, layout = self.quantity, self.estimation.layout
        target, width = np.array(target, float), np.array(width, float)
        coordinates = self._coordinates[entries]
        penalty: _Pull = _OnCoordinates(coordinates, target, width)
        derived, function = coordinates.min() < 0, quantity.function
        if function is not None and function.differentiability().order < 2:
            penalty = _ByDifferences(quantity, entries, target, width)
        elif derived:
            ends = quantity.low[entries], quantity.high[entries]
            penalty = _OnFunction(self._traced, np.array(entries), target, width, *ends)
        try:
            z, loss, root, trusted = self._maximum(start, penalty)
        except (DataError, ModelError):
            return ProfilePoint(start.z, target, np.nan, trusted=False)
        if derived:
            # A narrow penalty magnifies a function's rounding error, so it cannot be subtracted.
            links, loss = self.links(z)[entries], self._objective.value(z)
        else:
            links = z[coordinates]
            loss -= _height(penalty, links)
        drop = float(loss - self.estimation.verdict.value)
        if root is not None:
            slopes = (target - links) / width / width
            return ProfilePoint(z, links, drop, True, slopes, root, width)
        on_edge = layout.is_log_scale & (np.abs(z) > _ON_EDGE)
        if on_edge.any():
            scalars = np.isin(np.arange(layout.count), layout.scalar_of[on_edge])
            z = just_inside(self._objective, z, scalars)
        return ProfilePoint(z, links, drop, trusted)

    def _maximum(self, start: ProfilePoint, penalty: _Pull) -> Maximum:
        """Predict the penalised maximum and correct that, or else climb and judge in full."""
        problem = self._problem.replace(penalty=penalty)
        quick = start.root is not None or self._accuracy.height_only
        if quick and (found := correct(problem, self._predicted(start, penalty), self._accuracy)):
            return found
        verdict = refit(problem, start.z)
        root = verdict.root if verdict.status == "regular" else None
        trusted = verdict.status not in ("unfinished", "unbounded")
        return Maximum(verdict.z, verdict.value, root, trusted)

    def _predicted(self, start: ProfilePoint, penalty: _Pull) -> Prediction:
        """The point along the profile's tangent at which the penalty should hold its entries."""
        if start.root is None or start.slopes is None or not isinstance(penalty, _OnCoordinates):
            return Prediction(start.z)
        # The tangent is the regression of all the coordinates on those that are pulled. The
        # profile's slope holds those short of their target.
        pulled = start.root[penalty.coordinates]
        shift = penalty.target - start.slopes * penalty.width**2 - start.links
        move = start.root @ (np.linalg.solve(pulled @ pulled.T, shift) @ pulled)
        if not np.abs(move[self._problem.layout.is_log_scale]).max(initial=0) < MAX_LOG_STEP:
            return Prediction(start.z)
        at_start = self.estimation.verdict.value + start.drop + _height(penalty, start.links)
        root = None if self._objective.cheap_hessian else _repenalised(start, penalty)
        return Prediction(start.z + move, at_start, root)


def _repenalised(start: ProfilePoint, penalty: _OnCoordinates) -> np.ndarray | None:
    """A point's root of the inverse Hessian, had it been found with this penalty's width."""
    assert start.root is not None
    pulled = start.root[penalty.coordinates].T
    new, old = pulled / penalty.width, pulled / start.width
    curvatures, axes = np.linalg.eigh(np.eye(len(pulled)) + new @ new.T - old @ old.T)
    return start.root @ axes / np.sqrt(curvatures) if curvatures[0] > 0 else None
