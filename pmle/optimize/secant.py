"""BFGS steps with a backtracking line search, in NumPy or JAX.

The estimate of the inverse Hessian starts as the identity, so the caller whitens the coordinates.
"""

from typing import NamedTuple

import numpy as np

from pmle.numerics.arrays import EitherArray, Scalar, choose, namespace

# A rise in the loss below this fraction of its size is rounding error, and the step is accepted.
_VALUE_ROUNDING = 1e-13
# A rejected step is shortened to this fraction of its length.
_BACKTRACK = 0.3


class Secant(NamedTuple):
    """The last accepted point, the estimate of the inverse Hessian, and the proposed step.

    Checkpoints hold the names of this class and its fields.
    """

    point: EitherArray
    value: Scalar
    grad: EitherArray
    inverse: EitherArray
    step: EitherArray
    predicted: Scalar
    """The reduction in the loss that the step is predicted to make."""


def initial_state(size: int) -> Secant:
    """Return an initial state, which accepts any first point whose gradient is finite."""
    zeros, inf = np.zeros(size), np.float64(np.inf)
    return Secant(zeros, inf, zeros, np.eye(size), zeros, inf)


def advance(
    state: Secant, value: EitherArray, grad: EitherArray, limits: EitherArray | float
) -> Secant:
    """Accept or shorten the proposed step, given the value and gradient at its end.

    The returned state proposes the next step, which moves no coordinate farther than its limit.
    """
    xp = namespace(grad)
    finite = xp.abs(value + grad.sum()) < np.inf
    accept = (value <= state.value + _VALUE_ROUNDING * xp.abs(value)) & finite
    # This is the rank-two BFGS update, which stays definite only if the curvature is positive.
    step, change = state.step, grad - state.grad
    curvature = (step * change).sum()
    implied_step = (state.inverse * change).sum(axis=1) / curvature
    weighted = (1 + (change * implied_step).sum()) / curvature * step - implied_step
    update = step[:, None] * weighted - implied_step[:, None] * step
    inverse = choose(accept & (curvature > 0), state.inverse + update, state.inverse)
    next_step = -(inverse * grad).sum(axis=1)
    excess = (xp.abs(next_step) / limits).max()
    moved = Secant(
        state.point + step, value, grad, inverse, next_step / choose(excess > 1, excess, 1.0), 0.0
    )
    state = choose(accept, moved, state._replace(step=_BACKTRACK * step))
    return state._replace(predicted=-0.5 * (state.grad * state.step).sum())
