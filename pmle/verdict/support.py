"""Find a maximum where the data touch an edge of the support, as for a uniform's upper end.

The loss jumps there, so the edge acts as a constraint that nobody declared. An edge along one
coordinate is handled as in an active-set method, and any other by Nelder-Mead.
"""

import itertools

import numpy as np
from scipy.optimize import minimize

from pmle.optimize.driver import Driver, Point
from pmle.optimize.objective import Objective
from pmle.verdict.scales import SUPPORT_JUMP

_PROBE_WIDTHS, _PROBE_DIGITS = 1e-7, 4
"""An edge is probed this many widths away, or this many units in the last place if that is more."""
_LEAST_PRESSURE = 1e-6
"""In nats for each width. A smaller gradient towards an edge does not hold the maximum there."""
_NEWTON_STEPS = 300
"""The budget for the climb along the edges, which starts near its end."""
_RETREAT, _ADVANCE = 1e-3, 1e-6
"""In widths. The test for an oblique edge backs away in one coordinate, and crosses in another."""
_INSIDE_COST = 0.01
"""In nats. If that move costs less than this, it has stayed inside the support."""

_MOST_SIMPLEX_COORDINATES = 12
"""Nelder-Mead is too slow and unreliable in more dimensions than this."""
_SIMPLEX_SIZES = (1.0, 0.1, 1.0, 0.01, 1e-4)
"""In widths. A simplex flattens against an edge, so it is restarted at each of these sizes."""
_SIMPLEX_TOLERANCES = {"xatol": 1e-10, "fatol": 1e-11}
"""In widths and in nats. They are tight because the loss is linear in the gap to an edge."""
_EVALUATIONS_PER_COORDINATE = 800
"""The budget of each restart, which is four times SciPy's default."""
_LARGEST_LOSS = 1e300
"""This stands in for an infinite loss, whose differences would be NaN."""


def edge_sides(objective: Objective, point: Point, widths: np.ndarray) -> np.ndarray:
    """For each coordinate, the side (-1 or 1) on which the support ends right here, or else 0."""
    sides = np.zeros(objective.size)
    for i, side in itertools.product(range(objective.size), (-1, 1)):
        z = point.z.copy()
        z[i] += side * max(_PROBE_WIDTHS * widths[i], _PROBE_DIGITS * np.spacing(abs(z[i])))
        if objective.value(z) > point.value + SUPPORT_JUMP:
            sides[i] = side
    return sides * np.any(sides * point.grad * widths < -_LEAST_PRESSURE)


def climb_along_edges(
    driver: Driver, point: Point, widths: np.ndarray, sides: np.ndarray
) -> tuple[np.ndarray, bool]:
    """Returns the best point found, and whether the search was thorough enough to prove it best."""
    objective, identity = driver.objective, np.eye(driver.size)
    active = sides * point.grad < 0
    z = driver.newton(point.z, _NEWTON_STEPS, identity[:, ~active]).z
    # If backing away in one coordinate lets another move on, they share an oblique edge.
    moves = (
        _ADVANCE * sides[j] * identity[j] - _RETREAT * sides[i] * identity[i]
        for i, j in itertools.permutations(np.flatnonzero(sides), 2)
    )
    oblique = any(objective.value(z + move * widths) < point.value + _INSIDE_COST for move in moves)
    if not oblique and (active == (sides != 0)).all():
        return z, True
    if len(z) > _MOST_SIMPLEX_COORDINATES:
        return z, False
    return _nelder_mead(objective, z, widths), True


def _nelder_mead(objective: Objective, z: np.ndarray, widths: np.ndarray) -> np.ndarray:
    """The point reached by several runs of Nelder-Mead, each from a randomly rotated simplex."""

    def loss(u: np.ndarray, origin: np.ndarray) -> float:
        return min(objective.value(origin + u * widths), _LARGEST_LOSS)

    rng, count = np.random.default_rng(0), len(z)
    for size in _SIMPLEX_SIZES:
        rotation = np.linalg.qr(rng.standard_normal((count, count)))[0]
        corners = size * np.vstack([np.zeros(count), rotation])
        options = {"initial_simplex": corners, "maxfev": _EVALUATIONS_PER_COORDINATE * count}
        found = minimize(
            loss, corners[0], (z,), "Nelder-Mead", options=options | _SIMPLEX_TOLERANCES
        )
        z = z + found.x * widths
    return z
