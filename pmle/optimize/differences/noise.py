"""Measure the noise of a loss: the scatter of its values about a smooth curve.

It may be rounding error, the tolerance of a solver or an integral, or random numbers.
"""

from collections.abc import Callable

import numpy as np

_PLACES = np.array([0.17, 0.36, 0.51, 0.72, 0.83, 1.0])
"""Shares of a move. They are uneven, so that they cannot fall in step with a grid of floats."""
_RESIDUALS = np.linalg.svd(np.vander(_PLACES, 4))[0][:, 4:]
"""Orthonormal combinations of the values at those places that are 0 for any cubic."""
_SHORTER, _VANISHING = 100.0, 10.0
"""Noise persists over a move that is shorter by the first factor. What falls by more than the
second is a part of the loss's shape, such as a kink or a jump."""
_LARGEST_QUANTUM = 1e-2
"""In nats. A loss that changes in larger steps than this is a step function, and is not rounded."""

Loss = Callable[[np.ndarray], float]


def _scatter(loss: Loss, z: np.ndarray, move: np.ndarray) -> tuple[float, np.ndarray]:
    """The scatter of the loss between z and z + move, and the gaps among its values there."""
    grid = 100 * np.spacing(np.abs(z) + np.abs(move))  # On this, every place is exactly a float.
    values = np.array([loss(z + place * grid * np.round(move / grid)) for place in _PLACES])
    if not np.isfinite(values).all():
        return 0.0, np.ones(1)
    residuals = (values - values[0]) @ _RESIDUALS
    return float(np.sqrt(np.mean(residuals**2))), np.diff(np.sort(values))


def measure(loss: Loss, z: np.ndarray, move: np.ndarray, negligible: float) -> float:
    """The standard deviation of the noise near z, as a difference over this move meets it."""
    scatter, gaps = _scatter(loss, z, move)
    if scatter < negligible and gaps.all():
        return scatter
    short, short_gaps = _scatter(loss, z, -move / _SHORTER)
    if short > scatter / _VANISHING:
        return float(np.hypot(short, scatter) / np.sqrt(2))
    if short_gaps.all():
        return short
    # The loss is level over the short move, as it is if it has been rounded to a few digits.
    other, other_gaps = _scatter(loss, z, -move)
    gaps = np.append(gaps, other_gaps)
    quantum = gaps.min(where=gaps > 0, initial=np.inf)
    return (
        max(scatter, other, quantum / 3 * (not gaps.all())) if quantum < _LARGEST_QUANTUM else 0.0
    )
