"""optax's contract, and checkpoints of a user's optimiser."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pmle
from pmle import dist
from pmle.fitting.storage import archive
from tests.helpers import quiet_fit

Y = np.linspace(0.5, 1.5, 10)


@pmle.story({"mu": pmle.real()})
def mean(p, row):
    row.draw("y", dist.Normal(p["mu"], 1.0))


@pytest.mark.parametrize("options", [{}, {"batch_size": 5}])
def test_params_are_the_coordinates(options):
    optimizer = optax.chain(optax.sgd(0.03), optax.keep_params_nonnegative())
    fit = pmle.fit(mean, Y, optimizer=optimizer, init={"mu": 3.0}, **options)
    assert_allclose(fit.params["mu"], 1, rtol=1e-4)


@pytest.mark.parametrize("options", [{}, {"batch_size": 5}])
def test_a_random_key_in_the_state_is_resumed(options, tmp_path):
    options = options | {"optimizer": optax.noisy_sgd(0.01, key=0)}
    quiet_fit(mean, Y, max_steps=2, checkpoint=tmp_path / "c", **options)
    resumed = quiet_fit(mean, Y, max_steps=6, checkpoint=tmp_path / "c", **options)
    assert_array_equal(resumed.trace, quiet_fit(mean, Y, max_steps=6, **options).trace)


def test_an_optimizer_that_cannot_take_a_vector_is_refused():
    with pytest.raises(pmle.ModelError, match="the optimizer failed on one vector"):
        pmle.fit(mean, Y, optimizer=optax.lookahead(optax.sgd(0.1), 5, 0.5))


def test_trust_region_ignores_keywords_that_it_does_not_need():
    def loss(x, centre):
        return jnp.sum((x - centre) ** 2)

    x, optimizer = jnp.zeros(1), pmle.trust_region()
    step, _ = optimizer.update(x, optimizer.init(x), x, value_fn=loss, centre=0.25, batch=None)
    assert_allclose(step, 0.25, rtol=1e-6)


def test_a_checkpoint_of_another_schedule_is_refused(tmp_path):
    def run(factor):
        optimizer = optax.sgd(optax.piecewise_constant_schedule(0.001, {50: factor}))
        return quiet_fit(mean, Y, optimizer=optimizer, max_steps=60, checkpoint=tmp_path / "c")

    assert_array_equal(run(0.1).trace, run(0.1).trace)
    with pytest.raises(pmle.ModelError, match="optimiser differs"):
        run(10.0)


def test_a_checkpoint_resumes_where_last_bits_differ(tmp_path):
    path = tmp_path / "c"
    pmle.fit(mean, Y, init={"mu": 3.0}, checkpoint=path)
    content = archive.read(path, "checkpoint")[1]
    content["runs"][0]["losses"][0] = 123.0  # which only a resumed fit can report
    archive.write(path, "checkpoint", content)
    nearly = {"mu": np.nextafter(3.0, 4.0)}
    assert pmle.fit(mean, Y, init=nearly, checkpoint=path).trace[0] == -123
    assert pmle.fit(mean, Y, init={"mu": 3.1}, checkpoint=path).trace[0] != -123


def test_a_checkpoint_that_cannot_be_written_only_warns(tmp_path):
    with pytest.warns(pmle.FitWarning, match="checkpoint could not be written") as told:
        fit = pmle.fit(mean, Y, checkpoint=tmp_path / "no such folder" / "c")
    assert len(told) == 1 and fit.status == "regular"
