"""A recurrence x[t + 1] = f(x[t], inputs[t]), with derivatives whose loops are tiny.

XLA turns a loop into one fast piece of machine code only if its body is very small, and JAX's
derivative of a loop has a larger body at every order. By the implicit function theorem, each
derivative solves a linear recurrence whose coefficients can be computed for all the steps at once.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import custom_linear_solve, custom_root, scan, stop_gradient

from pmle.numerics.arrays import PyTree

MOST_NUMBERS = 4
"""These derivatives take a matrix for each step, so they suit only a state of so few numbers."""

Linear = Callable[[Array], Array]


def states(step: Callable[[Array, PyTree], Array], start: Array, inputs: PyTree) -> Array:
    """The state before each step, on axis 0. A state is a matrix whose columns are independent."""

    def run(*_: object) -> Array:
        return scan(lambda state, each: (step(state, each), state), start, inputs)[1]

    def error(every: Array) -> Array:
        return every - jnp.concatenate([start[None], jax.vmap(step)(every, inputs)[:-1]])

    blank = jnp.zeros((len(jax.tree.leaves(inputs)[0]), *start.shape))
    return custom_root(error, blank, run, _solve)


def _solve(linear: Linear, changes: Array) -> Array:
    """Invert x -> x[t] - A[t] x[t - 1], where A[0] is 0."""

    def column(unit: Array) -> Array:
        constant = jnp.broadcast_to(unit[:, None], changes.shape)
        return constant - linear(constant)

    matrices = stop_gradient(jax.vmap(column, out_axes=1)(jnp.eye(changes.shape[1])))

    def times(matrix: Array, vector: Array) -> Array:
        return sum((matrix[k] * vector[k] for k in range(1, len(vector))), matrix[0] * vector[0])

    def forward(_: Linear, right: Array) -> Array:
        def step(last: Array, each: tuple[Array, Array]) -> tuple[Array, Array]:
            return (each[1] + times(each[0], last),) * 2

        return scan(step, jnp.zeros_like(right[0]), (matrices, right))[1]

    def backward(_: Linear, right: Array) -> Array:
        def step(later: Array, each: tuple[Array, Array]) -> tuple[Array, Array]:
            return times(each[0], each[1] + later), each[1] + later

        transposed = matrices.swapaxes(1, 2)
        return scan(step, jnp.zeros_like(right[0]), (transposed, right), reverse=True)[1]

    return custom_linear_solve(linear, changes, forward, backward)
