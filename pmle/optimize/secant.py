"""BFGS steps for when the Hessian is about the identity already, and costly to take again."""

from typing import Any, NamedTuple

import numpy as np

from pmle.numerics.arrays import choose


class Secant(NamedTuple):
    """The last accepted point, the estimate of the inverse Hessian, and the proposed step."""

    point: Any
    value: Any
    grad: Any
    inverse: Any
    step: Any
    predicted: Any


def blank(size: int) -> Secant:
    """A state that accepts any first point whose gradient is finite."""
    zeros, inf = np.zeros(size), np.float64(np.inf)
    return Secant(zeros, inf, zeros, np.eye(size), zeros, inf)


def advance(state: Secant, value: Any, grad: Any, reach: Any) -> Secant:
    """Accept the proposed step or cut it back, given the slope at its end, and propose the next."""
    accept = (value <= state.value + 1e-13 * abs(value)) & (abs(value + grad.sum()) < np.inf)
    step, change = state.step, grad - state.grad
    bend = (step * change).sum()
    pulled = (state.inverse * change).sum(axis=1) / bend
    weighted = (1 + (change * pulled).sum()) / bend * step - pulled
    update = step[:, None] * weighted - pulled[:, None] * step
    inverse = choose(accept & (bend > 0), state.inverse + update, state.inverse)
    onward = -(inverse * grad).sum(axis=1)
    excess = (abs(onward) / reach).max()
    moved = Secant(
        state.point + step, value, grad, inverse, onward / choose(excess > 1, excess, 1.0), 0.0
    )
    state = choose(accept, moved, state._replace(step=0.3 * step))
    return state._replace(predicted=-0.5 * (state.grad * state.step).sum())
