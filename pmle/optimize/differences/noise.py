"""Measure the noise of a loss: the scatter of its values about a smooth curve.

It may be rounding error, the tolerance of a solver or an integral, or random numbers.
"""

from collections.abc import Callable

import numpy as np

_PLACES = np.array([0.17, 0.36, 0.51, 0.72, 0.83, 1.0])
"""Shares of a move. They are uneven, so that they cannot fall in step with a grid of floats."""
_RESIDUALS = np.linalg.svd(np.vander(_PLACES, 4))[0][:, 4:]
"""Orthonormal combinations of the values at those places that are 0 for any cubic."""
_ONE_SIDED = 30.0
"""A side that is this many times as rough as the other has a kink or a jump, which is no noise."""
_LARGEST_QUANTUM = 1e-2
"""In nats. A loss that changes in larger steps than this is a step function, and is not rounded."""


def measure(
    loss: Callable[[np.ndarray], float], z: np.ndarray, move: np.ndarray, negligible: float
) -> float:
    """The standard deviation of the noise between z - move and z + move.

    One side is enough if the noise there is `negligible`.
    """
    values, scatters = np.zeros(0), []
    for sign in (1, -1):
        side = np.array([loss(z + sign * place * move) for place in _PLACES])
        if np.isfinite(side).all():
            values = np.append(values, side)
            scatters.append(float(np.sqrt(np.mean(((side - side[0]) @ _RESIDUALS) ** 2))))
            if scatters[0] < negligible and np.diff(side).all():
                break
    if not scatters:
        return 0.0
    least, most = min(scatters), max(scatters)
    scatter = least if most > _ONE_SIDED * least else float(np.mean(scatters))
    # A loss that is rounded to a few digits can be level on a whole side.
    gaps = np.diff(np.sort(values))
    quantum = gaps.min(where=gaps > 0, initial=np.inf)
    return max(scatter, quantum / 3) if not gaps.all() and quantum < _LARGEST_QUANTUM else scatter
