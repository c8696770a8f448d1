"""Maximise while springs hold some quantities near chosen values.

Wherever the springs let a quantity settle, the other parameters are at their best for that value.
So each result lies exactly on the profile, though not exactly at the value that was aimed for.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pmle.fitting.diagnosis import diagnose
from pmle.fitting.driver import Driver
from pmle.fitting.objective import Objective, View
from pmle.fitting.result import Fit
from pmle.inference.estimates import Quantity
from pmle.models.bound import Part
from pmle.models.tracing.traced import Traced, trace
from pmle.numerics.logspace import to_line
from pmle.params.layout import leaves
from pmle.params.transforms import link

_STEPS = 500


class Springs(NamedTuple):
    """Which entries of a quantity are held, near what, how loosely, and their ranges."""

    index: Any
    target: Any
    width: Any
    low: Any
    high: Any
    quantity: Traced | None
    """The quantity as a function of the flat scalars; None if it is those scalars."""


class _Pinned(View):
    """A program with one more kind of part: springs."""

    def terms(self, params: Any, arrays: Any) -> Array:
        if not isinstance(arrays, Springs):
            return self.base.terms(params, arrays)
        named = leaves(params)
        values = jnp.concatenate([named[name].ravel() for name in self.layout.blocks])
        values = (values if arrays.quantity is None else arrays.quantity(values))[arrays.index]
        return (
            -0.5 * ((to_line(values, arrays.low, arrays.high) - arrays.target) / arrays.width) ** 2
        )


class Settled(NamedTuple):
    """Where the held quantities settled, on their log or logit scales, and the objective's drop."""

    z: np.ndarray
    links: np.ndarray
    drop: float
    trusted: bool


class Pinner:
    """Profiles the entries of one quantity of a fit."""

    def __init__(self, fit: Fit, quantity: Quantity) -> None:
        self.fit, self.quantity, self.bound = fit, quantity, fit._problem
        self.program, self._traced = _Pinned(self.bound.program), None
        if quantity.function is None:
            self.index, self._flat = quantity.index, quantity.flat
        else:
            self.index, self._flat = np.arange(len(quantity.names)), jax.jit(quantity.flat)
            self._traced = trace(quantity.flat, fit._values)

    def links(self, z: np.ndarray) -> np.ndarray:
        """The quantity at z, each entry on its log or logit scale."""
        return link(
            np.asarray(self._flat(self.fit._layout.values(z))),
            self.quantity.low,
            self.quantity.high,
        )

    def settle(self, z: np.ndarray, entries: list[int], target: Any, width: Any) -> Settled:
        """Climb from z while springs of this width pull these entries towards `target`."""
        quantity, target, width = self.quantity, np.array(target, float), np.array(width, float)
        springs = Springs(
            self.index[entries],
            target,
            width,
            quantity.low[entries],
            quantity.high[entries],
            self._traced,
        )
        driver = Driver(
            Objective(self.bound, (*self.bound.parts, Part(springs, None)), self.program)
        )
        point = driver.climb(z, _STEPS)
        if point.value == np.inf:
            return Settled(z, target, np.nan, False)
        verdict = diagnose(driver, point)
        links = self.links(verdict.z)[entries]
        drop = (
            verdict.value - 0.5 * np.sum(((links - target) / width) ** 2) - self.fit._verdict.value
        )
        # A point that was moved exactly onto an edge has no slope to start the next climb from.
        onward = (
            point.z
            if np.abs(verdict.z[self.fit._layout.curved]).max(initial=0) > 300
            else verdict.z
        )
        return Settled(
            onward, links, float(drop), verdict.status not in ("unfinished", "unbounded")
        )
