"""A user's JAX settings change neither the results nor whether there are any."""

import os
import subprocess
import sys

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from threadpoolctl import threadpool_info, threadpool_limits

import pmle
from pmle import dist
from pmle.numerics import blas

SETTINGS = {
    "rank promotion": lambda: jax.numpy_rank_promotion("raise"),
    "dtype promotion": lambda: jax.numpy_dtype_promotion("strict"),
    "debug_nans": lambda: jax.debug_nans(True),
    "debug_infs": lambda: jax.debug_infs(True),
    "disable_jit": jax.disable_jit,
    "rbg": lambda: jax.default_prng_impl("rbg"),
}


@pmle.story({"rate": pmle.positive(), "sd": pmle.positive()})
def litters(p, row):
    u = row.latent("u", dist.LogNormal(0.0, p["sd"]), per="g")
    row.draw("y", dist.Poisson(p["rate"] * u))


@pytest.mark.parametrize("setting", SETTINGS)
def test_results_are_the_same(setting):
    def results():
        rows = litters.sample({"rate": 20.0, "sd": 1.0}, {"g": np.arange(12) // 6})
        fits = pmle.fit_each(pmle.iid(dist.Poisson), {"g": rows["g"], "x": rows["y"]}, "g")
        return rows, fits.params["rate"], pmle.profile(fits[0], "rate").upper

    with SETTINGS[setting]():
        rows, rates, upper = results()
    assert len(set(rows["u"])) == 2 and upper == results()[2]
    assert_array_equal(rows["y"], results()[0]["y"])
    assert_allclose(rates, rows["y"].reshape(2, 6).mean(axis=1))


def test_debug_nans_stops_only_at_a_density_that_is_nan():
    with jax.disable_jit(), jax.debug_nans(True), jax.numpy_rank_promotion("raise"):
        assert_allclose(dist.Categorical([0.25, 0.75]).log_prob([0, 1]), np.log([0.25, 0.75]), 1e-6)
        with pytest.raises(FloatingPointError):
            jax.grad(lambda scale: dist.Normal(0.0, scale).log_prob(0.3))(-1.0)


def test_worker_threads_keep_the_default_device():
    code = """
import jax, jax.numpy as jnp
from pmle.numerics.settings import in_threads

with jax.default_device(jax.devices()[1]):
    assert in_threads(lambda _: jnp.zeros(1).device.id, range(3)) == [1, 1, 1]
"""
    devices = os.environ | {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"}
    subprocess.run([sys.executable, "-c", code], env=devices, check=True)


def test_overlapping_fits_give_blas_its_threads_back():
    def threads():
        return {each["num_threads"] for each in threadpool_info() if each["user_api"] == "blas"}

    with threadpool_limits(2, user_api="blas"):
        first, second = blas.one_thread_if(True), blas.one_thread_if(True)
        first.__enter__()
        second.__enter__()
        first.__exit__(None, None, None)
        assert threads() == {1}
        second.__exit__(None, None, None)
        assert threads() == {2}
