"""A first fit with latents compiles little, and its differenced Hessians give exact answers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import pmle
from pmle import dist
from pmle.models.tracing.graph import equations
from pmle.numerics import compiling
from tests.helpers import named, quiet_fit

GROUPS, EACH = 12, 5


@pytest.fixture
def graph_sizes(monkeypatch):
    """The number of equations in each graph that pmle compiles."""
    sizes, runs_briefly = [], compiling._runs_briefly

    def counted(jaxpr, runs):
        sizes.append(sum(1 for _ in equations(jaxpr)))
        return runs_briefly(jaxpr, runs)

    monkeypatch.setattr(compiling, "_runs_briefly", counted)
    return sizes


def balanced(between, units=1.0):
    """Groups whose means have this standard deviation, with a covariate that varies within them."""
    rng = np.random.default_rng(3)
    noise = rng.standard_normal((GROUPS, EACH))
    y = noise - noise.mean(axis=1, keepdims=True) + between * rng.standard_normal((GROUPS, 1))
    x = np.tile(np.arange(EACH) - 2.0, GROUPS)
    return {"group": np.arange(GROUPS).repeat(EACH), "x": units * x, "y": y.ravel() + 0.3 * x}


@pmle.story({"base": pmle.real(), "slope": pmle.real(), "sd": pmle.positive(2)})
def one_way(p, row):
    effect = row.latent("effect", dist.Normal(p["base"], p["sd"][0]), per="group")
    row.draw("y", dist.Normal(effect + p["slope"] * row["x"], p["sd"][1]))


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the bounds are those of a CPU")
def test_a_first_fit_compiles_two_small_programs(graph_sizes):
    @pmle.story({"beta": pmle.real(2), "sd": pmle.positive()})
    def counts(p, row):
        effect = row.latent("effect", dist.Normal(p["beta"][0], p["sd"]), per="group")
        row.draw("visits", dist.Poisson(jnp.exp(effect + p["beta"][1] * row["x"])))

    data = balanced(1.0)
    data["visits"] = np.random.default_rng(0).poisson(np.exp(data.pop("y") / 2 + 1))
    assert pmle.fit(counts, data).status == "regular"
    assert len(graph_sizes) == 2 and sum(graph_sizes) < 4000


@pytest.mark.parametrize(("units", "shift"), [(1, 0), (1e-9, 0), (1e9, 0), (1, 1e5)])
def test_errors_match_the_closed_form_in_any_units(units, shift):
    data = balanced(2.0, units)
    x, y = data["x"].reshape(GROUPS, EACH), data["y"].reshape(GROUPS, EACH)
    slope, means = np.sum(x * y) / np.sum(x * x), y.mean(axis=1, keepdims=True)
    within = np.sum((y - means - slope * x) ** 2) / (GROUPS * (EACH - 1))
    of_slope = within / np.sum(x * x)

    fit = pmle.fit(one_way, data | {"x": data["x"] + shift})
    assert fit.status == "regular"
    assert_allclose(fit.params["slope"], slope, rtol=1e-7)
    assert_allclose(fit.stderr["slope"] ** 2, of_slope, rtol=1e-6)
    assert_allclose(fit.stderr["base"] ** 2, means.var() / GROUPS + shift**2 * of_slope, rtol=1e-6)
    assert_allclose(fit.stderr["sd"][1] ** 2, within / (2 * GROUPS * (EACH - 1)), rtol=1e-6)


def test_a_variance_of_zero_is_a_boundary():
    fit = quiet_fit(one_way, balanced(0.05))
    assert fit.status == "boundary" and named(fit, "boundary") == {"sd[0]"}


def test_a_constant_covariate_is_unidentified():
    fit = quiet_fit(one_way, balanced(2.0) | {"x": np.full(GROUPS * EACH, 3.0)})
    assert fit.status == "unidentified" and named(fit, "unidentified") == {"base", "slope"}
