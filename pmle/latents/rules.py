"""The points at which a latent's coordinates are visited, measured from the peak in its widths."""

import functools
import itertools
from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtri, roots_hermitenorm

MOST_POINTS = 255
MOST_NODES = 100_000
LADDERS = {1: (1, 15, 31, 63, 127, 255, 351), 2: (1, 11, 21, 41, 81, 121)}
"""The points that are tried in one and in two dimensions. The last only checks the one before."""
_STRETCH = 6.0


class Rule(NamedTuple):
    """Nodes and log-weights: a first row for a normal latent, and a second for any other."""

    points: Any
    nodes: Any
    weights: Any


@functools.cache
def hermite(points: int) -> Rule:
    """The Gauss-Hermite rule, padded to one length and scaled so that one point has weight 1.

    A latent that is not normal has longer tails, so its nodes are stretched outwards. For a gamma
    of shape 0.3, 63 points then err by 1e-6 where the plain rule errs by 2e-4.
    """
    nodes, weights = roots_hermitenorm(points)
    logs = np.log(np.maximum(weights, 1e-308) / np.sqrt(2 * np.pi)) + nodes**2 / 2
    both = (
        [nodes, _STRETCH * np.sinh(nodes / _STRETCH)],
        [logs, logs + np.log(np.cosh(nodes / _STRETCH))],
    )
    padding = (0, 0), (0, LADDERS[1][-1] - points)
    return Rule(points, *(np.pad(own, padding) for own in both))


GRIDS = {1: (201, 10.5), 2: (41, 7.0)}
"""The points a side, and the reach, of the grid that holds a posterior. Saved fits rely on it."""


@functools.cache
def grid(dimensions: int) -> tuple[np.ndarray, np.ndarray]:
    """Points for a posterior, a row each, and their log-probabilities under a standard normal."""
    if dimensions in GRIDS:
        count, reach = GRIDS[dimensions]
        even = np.linspace(-reach, reach, count) / 3
        line = 3 * np.sinh(even)
        logs = np.log(np.cosh(even)) - line**2 / 2
    elif dimensions <= 5:
        line, weights = roots_hermitenorm({3: 13, 4: 7}.get(dimensions, 5))
        logs = np.log(weights)
    else:
        from scipy.stats import qmc  # slow to import, and seldom needed

        half = ndtri(qmc.Sobol(dimensions, rng=0).random_base2(11))
        half = half @ np.linalg.inv(np.linalg.cholesky(half.T @ half / len(half))).T
        return np.vstack([half, -half]), np.full(2 * len(half), -np.log(2 * len(half)))
    index = np.array(list(itertools.product(range(len(line)), repeat=dimensions)), int)
    logs = logs[index].sum(axis=1)
    return line[index], logs - np.logaddexp.reduce(logs)
