"""Hold a regular maximum against the loss's own values, within half a standard error.

The test for a regular maximum trusts the derivatives. Those of other people's code may not be the
derivatives of its values: a custom rule may be wrong, and a loose solver's is that of the exact
solution. Or they may hold only for a tiny distance, as between the entries of a table.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pmle.optimize.driver import Point
from pmle.optimize.objective import LOSS_ROUNDING, Objective
from pmle.verdict.findings import Verdict

_SHORT = 0.05
"""In standard errors. The values are first read at this distance, and then at twice it."""
_PLACES = np.outer([-1, 1], [0.07, 0.13, 0.21, 0.26, 0.33, 0.39, 0.46, 0.5]).ravel()
"""If those disagree, polynomials of these degrees are fitted to the values at these places."""
_DEGREES = 6, 4, 3
_WALL = 1e3
"""In nats. A larger change marks impossible parameters, and tells nothing of the shape."""
_TOLERANCES = np.array([1e-2, 4e-3])
"""A slope in standard errors, and a share of the curvature, that are not worth a remark."""
_CERTAIN = 4.0
"""A disagreement counts if it is this many times what the polynomial's misfit could cause."""
_FADED = 0.05
"""One that falls to this share at the short distance is only the loss's higher derivatives."""
_MOST_DIRECTIONS = 12
"""With more coordinates than this, so many random directions are tried."""
_DESCENTS = 0.1, 0.01, 1e-3
"""In widths. The moves down the gradient, at a point where a climb has stalled."""
_LEAST_GAIN, _JUMP = 1e-7, 1.0
"""In nats. A smaller gain may be lost in rounding, and a larger rise is part of the model."""


class Disagreement(NamedTuple):
    """How far the values put the estimates, in standard errors, and the errors, as a share."""

    shift: float
    share: float


def _fitted(values: np.ndarray, degree: int) -> tuple[np.ndarray, np.ndarray]:
    """A polynomial's errors in the slope and the curvature, and their standard errors."""
    weights = np.linalg.pinv(powers := np.vander(_PLACES, degree + 1, increasing=True))
    misfit = np.linalg.norm(values - powers @ weights @ values) / np.sqrt(len(values) - degree - 1)
    weights = weights[1:3] * [[1], [2]]
    return weights @ values - [0, 1], misfit * np.linalg.norm(weights, axis=1)


def _along(change: Callable[[float], float], rounding: float) -> np.ndarray:
    """The errors in the slope and the curvature of a line on which they should be 0 and 1."""

    def errors(step: float) -> np.ndarray:
        ahead, behind = change(step), change(-step)
        return np.array([(ahead - behind) / (2 * step), (ahead + behind) / step**2 - 1])

    tolerances = _TOLERANCES + rounding / _SHORT**2
    if (np.abs(short := errors(_SHORT)) < tolerances).all():
        return np.zeros(2)
    short = (4 * short - errors(2 * _SHORT)) / 3
    if not (np.abs(short) > tolerances).any():
        return np.zeros(2)
    if not np.abs(values := np.array([change(place) for place in _PLACES])).max() < _WALL:
        return np.zeros(2)
    wide, doubt = min((_fitted(values, degree) for degree in _DEGREES), key=lambda fit: fit[1][1])
    counts = np.abs(wide) > tolerances + _CERTAIN * doubt
    return np.where(counts & (np.abs(short) > _FADED * np.abs(wide)), wide, 0.0)


def contradict_gradient(objective: Objective, point: Point) -> bool:
    """Whether the loss fails to fall over some short move, though both ends slope down."""
    sizes = np.where(objective.layout.is_log_scale, 1.0, np.maximum(np.abs(point.z), 1.0))
    with np.errstate(all="ignore"):
        widths = np.fmin(np.abs(point.hessian.diagonal()) ** -0.5, sizes)
        down = -widths * (slopes := point.grad * widths) / np.linalg.norm(slopes)
    least, found = _LEAST_GAIN + _CERTAIN * LOSS_ROUNDING * abs(point.value), False
    for move in (length * down for length in _DESCENTS if -length * down @ point.grad > least):
        value, grad = objective.value_and_grad(point.z + move)
        found |= bool(grad @ move < -least and 0 <= value - point.value < _JUMP)
    return found


def disagreement(loss: Callable[[np.ndarray], float], verdict: Verdict) -> Disagreement:
    """The worst that the values show along the axes of a regular verdict's covariance."""
    assert verdict.root is not None
    z, moves = verdict.z, verdict.root.T
    if len(moves) > _MOST_DIRECTIONS:
        signs = np.random.default_rng(0).choice([-1, 1], (_MOST_DIRECTIONS, len(moves)))
        moves = signs @ moves / np.sqrt(len(moves))
    centre = loss(z)

    def along(move: np.ndarray) -> np.ndarray:
        return _along(lambda step: loss(z + step * move) - centre, LOSS_ROUNDING * abs(centre))

    with np.errstate(all="ignore"):
        slopes, bends = np.transpose([along(move) for move in moves])
        shares = np.abs(np.sqrt(np.maximum(1 + bends, 0)) - 1)
    return Disagreement(float(np.linalg.norm(slopes)), float(shares.max()))
