"""Find, from its derivatives at random points, the part that each coordinate plays in a loss."""

from typing import NamedTuple

import numpy as np

from pmle.fitting.search.scatter.population import Points, Population, scaled_spectrum

_PUSHES = np.array([20.0, 30.0, -20.0, -30.0])
"""A log-scale is moved this far, to see whether the rest of the model then stops mattering."""
_SAME_SLOPE, _FADED = 1e-3, 1e-2
"""The relative change in a spread's own slope between two pushes, and what the others' keep."""
_CONVEX_ROUNDING, _CANCELLED = 1e-6, 1e-10
"""A scaled curvature above minus the first is not negative. Nor is one that is below the second
times the slope, since it comes from a difference with that."""
_CONVEX_SHARE = 0.97
"""A block of coordinates is linear if the loss is convex in it at this share of the points."""


class Roles(NamedTuple):
    """Masks of the coordinates. Those in none of them are nonlinear."""

    inert: np.ndarray
    """They have no slope anywhere, though like a change point they may matter."""
    spread: np.ndarray
    """They set the scale of the noise. Holding them leaves the ranking of curves as it is."""
    linear: np.ndarray
    """The loss is convex in them together, as in the amplitudes and offsets of a curve."""


def _spreads(population: Population, point: Points) -> np.ndarray:
    """The coordinates in which the loss, far out, rises in a straight line and ignores the rest."""
    size = point.z.shape[1]
    pushed = point.z + (_PUSHES[:, None, None] * np.eye(size)).reshape(-1, size)
    found = population.at(pushed, np.zeros(pushed.shape, int))
    near, far = found.grad.reshape(2, 2, size, size).swapaxes(0, 1)
    slope, later = near.diagonal(axis1=1, axis2=2), far.diagonal(axis1=1, axis2=2)
    is_straight = np.abs(later - slope) < _SAME_SLOPE * slope * [[1], [-1]]
    fades = (np.abs(far) <= _FADED * np.abs(near)) | np.eye(size, dtype=bool)
    return (is_straight & fades.all(axis=2)).any(axis=0) & (size > 1)


def _convex_share(probes: Points, block: np.ndarray) -> float:
    """At what share of the points the loss is convex in a block, of those where it curves."""
    curvatures = np.abs(probes.hessian.diagonal(axis1=1, axis2=2))
    used = block & (curvatures > _CANCELLED * np.abs(probes.grad))
    lowest = scaled_spectrum(probes.hessian, used)[0].min(axis=1, initial=1.0)
    return float(np.mean(lowest[used.any(axis=1)] > -_CONVEX_ROUNDING)) if used.any() else 0.0


def roles(population: Population, probes: Points, centre: Points) -> Roles:
    """The roles of the coordinates, given random points, and one point that fits tolerably."""
    inert = ~probes.grad.any(axis=0) & ~centre.grad[0].astype(bool)
    spread = _spreads(population, centre)
    linear, axes = np.zeros(len(inert), bool), np.eye(len(inert), dtype=bool)
    shares = np.array([_convex_share(probes, axis) for axis in axes])
    for i in np.argsort(-shares, kind="stable"):
        if shares[i] >= _CONVEX_SHARE and not (inert[i] or spread[i]):
            linear[i] = _convex_share(probes, linear | axes[i]) >= _CONVEX_SHARE
    return Roles(inert, spread, linear)
