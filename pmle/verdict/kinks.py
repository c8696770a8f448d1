"""Find a maximum at a kink, where the gradient jumps, as for a median or a lasso's zeros.

Such a point is stationary in Clarke's sense: 0 lies in the convex hull of the gradients around it.
"""

from typing import NamedTuple

import numpy as np

from pmle.optimize import nonsmooth
from pmle.optimize.driver import Point
from pmle.optimize.objective import Objective

START_OFFSETS = (0.0, 0.1)
"""In widths. Exactly on a kink the gradient need not lead uphill, so a second try starts aside."""
_SMALLEST_RADIUS, _LARGEST_RADIUS = 1e-8, 1e-4
"""In widths. Gradients are sampled within this range. Farther out, curvature looks like a kink."""
_RADIUS_DIGITS, _RADIUS_PER_NAT = 1e3, 1e-13
"""To clear rounding, the radius spans this many last digits of z, and this share of the loss."""
_LEAST_JUMP = 1e-3
"""In nats for each width. A coordinate whose sampled gradients differ by more has a kink."""
_ZERO_GRADIENT = 1e-4
"""In nats for each width. A combination of sampled gradients below this counts as zero."""
_FLAT_COST = 1e-6
"""In nats. A direction along the kink is flat if moving one width along it costs less."""


class Kink(NamedTuple):
    """A maximum at a kink."""

    coordinates: np.ndarray
    """A mask of the coordinates in which the gradient jumps."""
    flat_directions: np.ndarray
    """As columns, the moves in those coordinates that cost nothing."""


def _in_basis(objective: Objective, z: np.ndarray, basis: np.ndarray) -> nonsmooth.ValueAndGrad:
    def value_and_grad(u: np.ndarray) -> tuple[float, np.ndarray]:
        value, grad = objective.value_and_grad(z + basis @ u)
        return value, grad @ basis

    return value_and_grad


def climb_across_kinks(
    objective: Objective, z: np.ndarray, widths: np.ndarray, offset: float
) -> np.ndarray:
    """Climb by nonsmooth BFGS from about `offset` widths beside z. The end is no worse than z."""
    start = z + offset * widths * np.random.default_rng(0).standard_normal(len(z))
    if objective.value(start) == np.inf:
        return z
    end = start + widths * nonsmooth.bfgs(_in_basis(objective, start, np.diag(widths)), len(z))
    return end if objective.value(end) <= objective.value(z) else z


def kink_at(objective: Objective, point: Point, widths: np.ndarray) -> Kink | None:
    """The kink at the point, if it has one and is a maximum in the coordinates that it involves."""
    z, last_digit = point.z, float(np.max(np.spacing(np.abs(point.z)) / widths))
    radius = max(_SMALLEST_RADIUS, _RADIUS_DIGITS * last_digit, _RADIUS_PER_NAT * abs(point.value))

    def sample(basis: np.ndarray) -> tuple[np.ndarray, float]:
        return nonsmooth.sample_gradients(_in_basis(objective, z, basis), basis.shape[1], radius)

    jumps = np.ptp(sample(np.diag(widths))[0], axis=0) > _LEAST_JUMP
    if radius > _LARGEST_RADIUS or not jumps.any():
        return None
    basis = np.diag(widths)[:, jumps]
    grads, shortest = sample(basis)
    if not shortest < _ZERO_GRADIENT:
        return None
    # The directions in which all the gradients agree run along the kink.
    _, spread, axes = np.linalg.svd(grads - grads.mean(axis=0), full_matrices=False)
    flat = [
        move
        for move in (basis @ axes[spread < _ZERO_GRADIENT].T).T
        if min(objective.value(z + move), objective.value(z - move)) < point.value + _FLAT_COST
    ]
    return Kink(jumps, np.reshape(flat, (-1, len(z))).T)
