"""Profile-likelihood intervals."""

import warnings
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

import numpy as np
from scipy.optimize import brentq

from pmle.errors import FitWarning, listing
from pmle.fitting.objective import Objective
from pmle.fitting.result import Fit
from pmle.inference.estimates import (
    Estimates,
    Quantity,
    check_level,
    require_likelihood,
    require_maximum,
)
from pmle.inference.pinning import Pinner, Settled
from pmle.numerics.settings import pmle_settings
from pmle.params.transforms import link_slope, unlink

_MOST_STRIDES = 60
_BETTER = 1e-4


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Profile(Estimates):
    """Profile intervals, with the curves that they were read from."""

    curves: dict[str, tuple[np.ndarray, np.ndarray]]
    """For each name: its values, and how far the maximised objective is below the fit's there."""


def profile(fit: Fit, of: Any = None, *, level: float = 0.95) -> Profile:
    """The values at which the best objective is within half a chi-squared quantile of the fit's.

    `of` is a parameter's name, a JAX function of `p`, or None for all. Where the objective never
    falls that far, the interval runs to the end of the range. It warns if it finds a better
    optimum than the fit's. A prior counts as part of the objective.
    """
    check_level(level)
    with pmle_settings():
        quantity = Quantity(fit, of)
        require_likelihood(fit, "a profile")
        require_maximum(fit, "a profile")
        pinner, errors = Pinner(fit, quantity), quantity.errors(fit._spread)
        walks = [
            _Walk(pinner, k, errors[k], NormalDist().inv_cdf(0.5 + level / 2))
            for k in range(len(errors))
        ]
        ends = np.array([[walk.end(side) for side in (-1, 1)] for walk in walks]).reshape(-1, 2)

    def those(test: Any) -> str:
        return listing(name for name, walk in zip(quantity.names, walks, strict=True) if test(walk))

    warned = []
    if better := those(lambda walk: walk.best < -_BETTER):
        gain = -min(walk.best for walk in walks)
        warned.append(
            f"Profiling {better} found a better optimum than the fit's, by {gain:.4g}: refit with "
            "more starts, and profile again."
        )
    if doubtful := those(lambda walk: not walk.trusted):
        warned.append(
            f"Some refits for {doubtful} did not reach a maximum, so the interval may be too short."
        )
    for message in warned:
        warnings.warn(message, FitWarning, 2)
    if open_ended := those(lambda walk: walk.open):
        warned.append(f"The interval of {open_ended} runs to the end of its range.")
    curves = {name: walk.curve() for name, walk in zip(quantity.names, walks, strict=True)}
    columns = quantity.columns(stderr=errors, lower=ends[:, 0], upper=ends[:, 1])
    return Profile(
        **columns, level=level, method="Profile-likelihood intervals", notes=warned, curves=curves
    )


def inner_point(fit: Fit) -> np.ndarray:
    """The fit's coordinates, with those on an edge brought back to where they have a slope."""
    layout, z = fit._layout, fit._verdict.z
    ran = {
        name for f in fit.findings if f.kind in ("boundary", "diverged") for name in f.parameters
    }
    moved, inner = z.copy(), layout.from_edge(z, 16.0)
    for block, transform, span in layout.parts():
        named = np.array(
            [layout.names[i] in ran for i in range(block.scalars.start, block.scalars.stop)]
        )
        own = named[transform.owners] | (named.any() and block.declaration.kind == "simplex")
        moved[span] = np.where(own, inner[span], z[span])
    return moved if Objective(fit._problem).value(moved) < fit._verdict.value + 0.01 else z


class _Walk:
    """The profile of one entry, traced outwards from the estimate on its log or logit scale."""

    def __init__(self, pinner: Pinner, entry: int, error: float, critical: float) -> None:
        quantity, z = pinner.quantity, inner_point(pinner.fit)
        self.pinner, self.entry, self.critical = pinner, entry, critical
        self.value, self.range = quantity.value[entry], (quantity.low[entry], quantity.high[entry])
        self.bounded, self.fixed = np.isfinite(self.range).any(), error == 0
        self.start = Settled(z, pinner.links(z)[[entry]], 0.0, True)
        scale = error * link_slope(self.value, *self.range)
        guess = 1.0 if self.bounded else 0.01 * abs(self.value) or 0.01
        self.scale = min(scale, 2.0 if self.bounded else np.inf) if 0 < scale < np.inf else guess
        self.points: list[Settled] = []
        self.open, self.trusted, self.best = False, True, 0.0

    def _settle(self, near: Settled, target: float, width: float) -> Settled:
        point = self.pinner.settle(near.z, [self.entry], [target], [width])
        self.points.append(point)
        self.best = min(self.best, point.drop)
        self.trusted &= point.trusted or point.drop < self.critical**2 / 2
        return point

    def _excess(self, point: Settled) -> float:
        return np.sqrt(2 * max(point.drop, 0.0)) - self.critical

    def end(self, side: int) -> float:
        """The interval's end on one side."""
        limit = self.range[side > 0]
        if self.fixed or self.value == limit:
            return self.value
        last, stride, level = self.start, self.scale / 2, 0
        for _ in range(_MOST_STRIDES):
            here, width = last.links[0], stride / 10
            point = self._settle(last, here + side * stride, width)
            if np.isnan(point.drop):
                self.trusted = False
                return np.nan
            if self._excess(point) >= 0:
                return self._solve(last, point, here + side * stride, side, width)
            moved, rise = abs(point.links[0] - here), abs(point.drop - last.drop)
            if moved < 1e-7 * self.scale and stride > self.scale:
                return float(
                    unlink(point.links, *self.range)[0]
                )  # a wall, or the quantity's own limit
            level = level + 1 if rise < 1e-5 and side * here > 0 and moved > stride / 2 else 0
            if level > (1 if self.bounded and abs(here) > 12 else 12) or (
                self.bounded and side * here > 36 + abs(self.start.links[0])
            ):
                break
            stride *= 2 if self._excess(point) - self._excess(last) < 0.25 else 1
            last, stride = point, min(stride, 3.0 if self.bounded else np.inf)
        self.open = True
        return limit

    def _solve(
        self, inside: Settled, outside: Settled, far: float, side: int, width: float
    ) -> float:
        """Find the target at which the spring settles on the critical level."""
        near = inside.links[0]
        known = {far: outside}

        def excess(target: float) -> float:
            if target not in known:
                known[target] = self._settle(inside, target, width)
            return self._excess(known[target])

        root = brentq(excess, near, far, xtol=1e-7 * width) if excess(near) < 0 else near
        excess(root)
        return float(unlink(known[root].links, *self.range)[0])

    def curve(self) -> tuple[np.ndarray, np.ndarray]:
        """The values that were visited, in order, and the drop at each."""
        values = unlink(np.array([point.links[0] for point in self.points]), *self.range)
        values, first = np.unique(np.append(self.value, values), return_index=True)
        return values, np.array([0.0, *(point.drop for point in self.points)])[first]
