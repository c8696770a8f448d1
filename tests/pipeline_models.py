"""Models and data for the tests of pipelines, which other processes import too."""

import numpy as np

import pmle
from pmle import dist


@pmle.story({"base": pmle.real("arm"), "slope": pmle.real()})
def trial(p, row):
    row.draw("y", dist.Poisson(log_rate=p["base"][row.code("arm")] + p["slope"] * row["x"]))


def trial_rows(count):
    """Sorted by arm, so that no stretch of rows has all the levels."""
    rng = np.random.default_rng(0)
    arm, x = np.sort(rng.integers(0, 3, count))[::-1], rng.standard_normal(count)
    y = rng.poisson(np.exp(0.3 * arm + 0.5 * x)).astype(float)
    y[-7] = np.nan
    return {"arm": np.array(["a", "b", "c"])[arm], "x": x, "y": y, "w": 1.0 + (x > 1)}


@pmle.story({"mean": pmle.real(), "sd": pmle.positive()}, quadrature=1)
def litters(p, row):
    u = row.latent("u", dist.Normal(p["mean"], p["sd"]), per="litter")
    row.draw("y", dist.Poisson(log_rate=u))


def litter_rows(count):
    rng = np.random.default_rng(0)
    litter = np.sort(rng.integers(0, count // 5, count))
    y = rng.poisson(np.exp(1 + 0.5 * rng.standard_normal(count // 5)[litter]))
    return {"litter": np.array([f"L{k}" for k in litter]), "y": y}


def summary(fit):
    """The numbers in which two fits of the same data must agree."""
    table = fit.to_dict()
    return [fit.log_likelihood, fit.n_obs, *table["value"], *table["stderr"]]
