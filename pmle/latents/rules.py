"""Gauss-Hermite rules for the likelihood, and grids for the latents' conditional distribution.

All nodes are standardised: they are measured from the mode, in the standard deviations of the
normal approximation there.
"""

import functools
import itertools
from typing import NamedTuple

import numpy as np
from jax import Array
from scipy.special import ndtri, roots_hermitenorm

MOST_POINTS = 255
"""The most quadrature points for one coordinate that a user may ask for."""
MOST_NODES = 100_000
"""The most nodes in the product rule over one row's coordinates."""
LADDERS = {1: (1, 15, 31, 63, 127, 255, 351), 2: (1, 11, 21, 41, 81, 121)}
"""The numbers of points that are tried in turn, by dimension. The last is only a check."""
SEQUENCE_POINTS = 15
"""The first number to try if the integrand loops over a sequence, and so compiles slowly."""
_STRETCH = 6.0
"""For a latent that is not normal, a node z moves to s sinh(z / s), with s of this size."""
_LEAST_WEIGHT = 1e-308
"""The outermost weights of a long rule underflow. This floor keeps their logs finite."""


class Rule(NamedTuple):
    """Nodes and log-weights. Row 0 of each is for a normal latent, and row 1 for any other."""

    points: int | Array
    """The number of points. It is traced if the rule is an argument of a compiled function."""
    nodes: np.ndarray | Array
    weights: np.ndarray | Array


@functools.cache
def hermite(points: int) -> Rule:
    """The Gauss-Hermite rule with this many points, padded so that all rules have one shape.

    The weights include the factor exp(z² / 2), and are scaled so that the one-point rule has weight
    1, which is Laplace's approximation. A latent that is not normal has longer tails, so its nodes
    are stretched outwards. For a gamma of shape 0.3, 63 points then err by 1e-6 where the plain
    rule errs by 2e-4.
    """
    nodes, weights = roots_hermitenorm(points)
    logs = np.log(np.maximum(weights, _LEAST_WEIGHT) / np.sqrt(2 * np.pi)) + nodes**2 / 2
    tables = (
        [nodes, _STRETCH * np.sinh(nodes / _STRETCH)],
        [logs, logs + np.log(np.cosh(nodes / _STRETCH))],
    )
    padding = (0, 0), (0, LADDERS[1][-1] - points)
    return Rule(points, *(np.pad(table, padding) for table in tables))


GRIDS = {1: (201, 10.5), 2: (41, 7.0)}
"""By dimension, a grid's points on each axis and its reach. Saved fits rely on these values."""
_GRID_STRETCH = 3
"""Evenly spaced points z move to s sinh(z / s), with s of this size, to cover long tails."""
_HERMITE_POINTS = {0: 1, 3: 13, 4: 7, 5: 5}
"""By dimension, the points on each axis of a Gauss-Hermite grid of at most a few thousand."""
_SOBOL_POWER = 11
"""In more dimensions, the grid is 2 to this power Sobol points and their mirror images."""


@functools.cache
def grid(dimensions: int) -> tuple[np.ndarray, np.ndarray]:
    """A discrete approximation to a standard normal: its points as rows, and their log-weights."""
    if dimensions in GRIDS:
        count, reach = GRIDS[dimensions]
        even = np.linspace(-reach, reach, count) / _GRID_STRETCH
        line = _GRID_STRETCH * np.sinh(even)
        logs = np.log(np.cosh(even)) - line**2 / 2
    elif dimensions in _HERMITE_POINTS:
        line, weights = roots_hermitenorm(_HERMITE_POINTS[dimensions])
        logs = np.log(weights)
    else:
        from scipy.stats import qmc  # It is slow to import, and seldom needed.

        half = ndtri(qmc.Sobol(dimensions, rng=0).random_base2(_SOBOL_POWER))
        # Whitening makes the covariance of the points exactly the identity.
        half = half @ np.linalg.inv(np.linalg.cholesky(half.T @ half / len(half))).T
        return np.vstack([half, -half]), np.full(2 * len(half), -np.log(2 * len(half)))
    index = np.array(list(itertools.product(range(len(line)), repeat=dimensions)), int)
    logs = logs[index].sum(axis=1)
    return line[index], logs - np.logaddexp.reduce(logs)
