"""BFGS steps for when the Hessian is about the identity already, and costly to take again."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array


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


def advance(state: Secant, value: Array, grad: Array, reach: Array) -> Secant:
    """Accept the proposed step or cut it back, given the slope at its end, and propose the next."""
    accept = (value <= state.value + 1e-13 * jnp.abs(value)) & jnp.isfinite(value + grad.sum())
    step, change = state.step, grad - state.grad
    bend = jnp.sum(step * change)
    pulled = jnp.sum(state.inverse * change, axis=1) / bend
    update = (1 + jnp.sum(change * pulled)) / bend * jnp.outer(step, step)
    update -= jnp.outer(step, pulled) + jnp.outer(pulled, step)
    inverse = jnp.where(accept & (bend > 0), state.inverse + update, state.inverse)
    onward = -jnp.sum(inverse * grad, axis=1)
    onward /= jnp.maximum(1.0, jnp.max(jnp.abs(onward) / reach))
    grad, step = jnp.where(accept, grad, state.grad), jnp.where(accept, onward, 0.3 * step)
    return Secant(
        jnp.where(accept, state.point + state.step, state.point),
        jnp.where(accept, value, state.value),
        grad,
        inverse,
        step,
        -0.5 * jnp.sum(grad * step),
    )
