"""The quicker forms of lookups, short arrays and recurrences give what JAX's own do."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from pmle.numerics import chains, recurrences
from pmle.numerics.graphs import scalars
from pmle.numerics.logspace import log_softmax, log_sum_exp, times_log


@pytest.mark.parametrize(
    "function",
    [
        lambda table, k: table[k],
        lambda table, k: table[:, k],
        lambda table, k: table[k, 1 - k],
        lambda table, k: jnp.take_along_axis(table[0], k[None], 0, mode="clip"),
        lambda table, k: table.at[k].add(table[1]),
        lambda table, k: table.at[:, k].set(table[:, 0]),
        lambda table, k: table.at[k, 1 - k].add(0.5),
        lambda table, k: table.at[k].set(0.5),
    ],
)
def test_a_selection_is_the_lookup(function):
    table, indices = jnp.arange(12.0).reshape(3, 4), np.arange(-5, 6)
    closed = jax.make_jaxpr(function)(table, indices[0])
    selecting = jax.vmap(lambda k: scalars.evaluate(closed, closed.consts, table, k)[0])
    expected = jax.jit(jax.vmap(function, (None, 0)))(table, indices)
    assert_array_equal(jax.jit(selecting)(indices), expected)
    graph = str(jax.make_jaxpr(selecting)(indices))
    assert "gather" not in graph and "scatter" not in graph


@pytest.mark.parametrize(
    "function",
    [
        lambda x: log_softmax(x * x.T) * jnp.argmax(x, 0) + x.max(1, keepdims=True),
        lambda x: log_sum_exp(jnp.concatenate([x[1, 1:], x[:, 0] ** 2])) * (x > 0).all(1).any(),
        lambda x: times_log(jnp.array([0.0, 2.0]), x.ravel()[::2]) @ jnp.sin(x.T).sum(0),
    ],
)
def test_scalars_have_the_values_and_derivatives_of_their_arrays(function):
    def on_scalars(x):
        closed = jax.make_jaxpr(function)(x)
        return scalars.evaluate(closed, closed.consts, x)[0]

    def results(function):
        return jax.vmap(lambda x: (function(x), jax.hessian(function)(x)))

    tables = np.random.default_rng(0).normal(size=(5, 2, 2))
    tables[0], tables[1, 0, 0], tables[2, 1, 1] = 1.0, -np.inf, np.nan
    with jax.enable_x64():
        (values, curvatures), expected = (
            jax.jit(results(f))(tables) for f in (on_scalars, function)
        )
    assert_allclose(values, expected[0], rtol=1e-14)
    assert_allclose(curvatures[3:], expected[1][3:], rtol=1e-12, atol=1e-14)


def test_a_recurrence_has_the_derivatives_of_its_loop():
    inputs = np.random.default_rng(0).normal(size=(7, 3))

    def by_scan(step, start, inputs):
        return jax.lax.scan(lambda state, each: (step(state, each), state), start, inputs)[1]

    def curvature(states):
        def total(p):
            def step(state, x):
                return jnp.stack([jnp.tanh(p[0] * state[1] + x), p[1] * state[0] * state[1] + x])

            return jnp.sin(states(step, jnp.ones((2, 3)), inputs)).sum()

        with jax.enable_x64():
            return jax.jit(jax.hessian(total))(np.array([0.7, -0.4]))

    assert_allclose(curvature(recurrences.states), curvature(by_scan), rtol=1e-12)


def test_a_long_chain_has_the_gradient_of_its_loop(monkeypatch):
    rng, restarts = np.random.default_rng(0), np.isin(np.arange(9), [0, 5])
    logs, slopes = rng.normal(size=(9, 3, 3)), rng.normal(size=(9, 3, 3, 2))
    logs[2, :, 1], logs[3, 1], logs[:, 0, 2] = -np.inf, np.nan, -np.inf

    def derivatives(implicit):
        def total(p):
            moves = logs + jnp.tanh(slopes @ p)
            return jnp.sin(chains.filtered(moves, restarts, implicit=implicit)[1]).sum()

        with jax.enable_x64():
            return np.hstack(jax.jit(jax.value_and_grad(total))(np.ones(2)))

    monkeypatch.setattr(chains, "LONG_STEPS", 1)
    assert_allclose(derivatives(True), derivatives(False), rtol=1e-12, equal_nan=False)
