"""Real data sets as log_joints, with no start values or rescaling, against established tools."""

import jax
import jax.numpy as jnp
import pytest

import pmle
from pmle import dist
from tests.helpers import reference
from tests.reference_models import INDEPENDENT, LIFETIME, POSITIVE, REAL, assert_matches, lifetime


@pytest.mark.parametrize("name", INDEPENDENT)
def test_independent_rows(name):
    case, data = reference(name)
    outcome, params, family, options, levels = INDEPENDENT[name]
    model = pmle.log_joint(params, levels=levels)(lambda p, d: family(p, d).log_prob(d[outcome]))
    assert_matches(pmle.fit(model, data, **options), case)


@pmle.log_joint(LIFETIME)
def lung_weibull(p, d):
    time = lifetime(p, d)
    return jnp.where(d["event"] == 1, time.log_prob(d["time"]), time.log_sf(d["time"]))


@pmle.log_joint({"mu": REAL, "omega": POSITIVE, "alpha": POSITIVE, "beta": POSITIVE})
def dem2gbp_garch(p, d):
    def step(variance, square):
        return p["omega"] + p["alpha"] * square + p["beta"] * variance, variance

    squares = (d["ret"] - p["mu"]) ** 2
    _, variances = jax.lax.scan(step, step(squares.mean(), squares.mean())[0], squares)
    return dist.Normal(p["mu"], jnp.sqrt(variances)).log_prob(d["ret"])


@pmle.log_joint({"mean": REAL, "phi": pmle.interval(-1, 1), "sigma": POSITIVE})
def lakehuron_ar1(p, d):
    gap = d["level"] - p["mean"]
    first = dist.Normal(0, p["sigma"] / jnp.sqrt(1 - p["phi"] ** 2)).log_prob(gap[:1])
    return jnp.append(first, dist.Normal(p["phi"] * gap[:-1], p["sigma"]).log_prob(gap[1:]))


@pytest.mark.parametrize(
    "model", [lung_weibull, dem2gbp_garch, lakehuron_ar1], ids=lambda m: m.name
)
def test_censoring_and_time_series(model):
    case, data = reference(model.name)
    assert_matches(pmle.fit(model, data), case)
