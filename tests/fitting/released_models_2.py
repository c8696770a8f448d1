"""The models and data behind the files that release 0.2.0 wrote into `format_2`.

Those files were written once. They must open in every later release, so never change this module's
models or data, and never write the files again.
"""

import datetime
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from scipy import stats

import pmle
from pmle import dist


class Case(NamedTuple):
    model: pmle.Model
    data: dict
    options: dict
    """Those of `fit`, or of `fit_each` if they include `by`."""
    predicted: str | None = None
    """The variable whose prediction for the rows `new` is recorded, with its errors."""
    new: dict | None = None


@pmle.story({"step": pmle.positive(), "noise": pmle.positive()})
def drifting(p, row):
    level = row.latent("level", dist.RandomWalk(p["step"]), along="day")
    row.draw("y", dist.Normal(level, p["noise"]))


@pmle.log_joint({"mean": pmle.real(), "sd": pmle.positive(), "u": pmle.latent(6)})
def by_hand(p, data):
    effects = dist.Normal(p["mean"], p["sd"]).log_prob(p["u"]).sum()
    return effects + dist.Normal(p["u"][data["site"]], 1.0).log_prob(data["y"]).sum()


@pmle.story(
    {"phi": pmle.real(), "sd": pmle.positive()}, sequence="site", order="day", condition_on=1
)
def autoregression(p, row):
    row.draw("y", dist.Normal(p["phi"] * row.previous("y", 0.0), p["sd"]))


@pmle.story({"total": pmle.positive(), "slope": pmle.real()}, expected_rows=lambda p: p["total"])
def extended(p, row):
    row.draw("x", dist.Normalized(lambda x: p["slope"] * jnp.sqrt(x), 0.0, 4.0))


@pmle.log_joint({"loc": pmle.real(), "scale": pmle.positive()}, derivatives="numeric")
def in_scipy(p, data):
    return stats.logistic.logpdf(data["near"]["y"], p["loc"], p["scale"])


def cases():
    # RandomState's streams are frozen across NumPy's releases, and Generator's are not.
    rng = np.random.RandomState(0)
    site, x, soil = np.arange(60) // 10, rng.uniform(0, 4, 60), np.tile(["clay", "sand"], 30)
    y = 2 * rng.randn(6)[site] + (1 + rng.randn(6)[site]) * x + rng.randn(60)
    days = [datetime.date(2020, 1, 1) + datetime.timedelta(2 * k) for k in range(60)]
    table = {"site": site, "x": x, "soil": soil, "sandy": soil == "sand", "day": days, "y": y}
    table |= {"count": rng.poisson(np.exp(2 + np.sin(2 * x))), "share": rng.uniform(1, 3, 60)}
    new = {"site": [2, 99], "x": [1.0, 3.0], "soil": ["clay", "sand"], "sandy": [False, True]}
    mixed = pmle.regression(dist.Normal, "y", loc="~ poly(x, 2) + soil + sandy + (x | site)")
    line = pmle.regression(dist.Normal, "y", loc="~ x")
    smooth = pmle.regression(dist.Poisson, "count", rate="~ s(x, k=6)")
    return {
        "formula": Case(mixed, table, {"reml": "loc"}, "y", new),
        "smooth": Case(smooth, table, {"reml": "rate"}, "count", new),
        "survey": Case(line, table, {"weights": "share", "weighting": "sampling"}, "y", new),
        "groups": Case(line, table, {"by": "soil"}),
        "walk": Case(drifting, table, {}, "y", {"day": [days[5], datetime.date(2020, 6, 1)]}),
        "latent": Case(by_hand, table, {}),
        "sequence": Case(autoregression, table, {}),
        "extended": Case(extended, table, {}),
        "numeric": Case(in_scipy, {"near": {"y": y}}, {}),
    }


def figures(fit, case):
    """What is recorded of a fit."""
    table = pmle.wald(fit).to_dict()
    found = {name: table[name] for name in ("value", "stderr", "upper")}
    found["log_likelihood"] = fit.log_likelihood
    if case.predicted:
        means = pmle.wald(fit, pmle.prediction(case.predicted, case.new))
        found |= {"prediction": means.value, "lower": means.lower}
    return {name: np.asarray(values, float).tolist() for name, values in found.items()}
