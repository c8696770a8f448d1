"""Workloads that solve one small model many times: a profile, a contour, groups and toys."""

import math
import warnings

import numpy as np
from contenders import Workload
from small_data import from_r, sleepstudy


def gamma_data(rng, _):
    return rng.gamma(3.0, 20.0, 1000)


def minuit_fit(x):
    """A gamma's estimates and errors by iminuit."""
    from iminuit import Minuit

    logs = np.log(x)

    def loss(shape, scale):
        constant = math.lgamma(shape) + shape * math.log(scale)
        return len(x) * constant - np.sum((shape - 1) * logs - x / scale)

    minuit = Minuit(loss, shape=x.mean() ** 2 / x.var(), scale=x.var() / x.mean())
    minuit.errordef, minuit.limits = Minuit.LIKELIHOOD, (1e-9, None)
    return minuit.migrad().hesse()


def profile_pmle(x):
    import pmle

    fit = pmle.fit(pmle.iid(pmle.dist.Gamma), x)

    def run():
        pmle.profile(fit, "shape")
        return lambda: fit.log_likelihood

    return run


def profile_minuit(x):
    minuit = minuit_fit(x)

    def run():
        minuit.minos("shape", cl=0.95)
        return lambda: -minuit.fval

    return run


def contour_pmle(data):
    from matplotlib.figure import Figure

    import pmle
    import pmle.plot

    fit = pmle.fit(*sleepstudy(pmle, pmle.dist, data)[:2])

    def run():
        pmle.plot.contour(fit, "beta[1]", "sigma", ax=Figure().subplots())
        return lambda: fit.log_likelihood

    return run


def separated_data(rng, share):
    """Groups of 20 rows, in most of which the covariates predict the outcome perfectly."""
    group = np.arange(int(256 * share)).repeat(20)
    X = np.column_stack([np.ones(len(group)), rng.standard_normal((len(group), 2))])
    return {"X": X, "y": 1.0 * (X @ [0, 12, 6] + rng.logistic(size=len(group)) > 0)}, group


def separated_pmle(data):
    import pmle

    @pmle.story({"beta": pmle.real("X")})
    def logistic(p, row):
        row.draw("y", pmle.dist.Bernoulli(logit=row["X"] @ p["beta"]))

    def run():
        with warnings.catch_warnings(action="ignore"):
            fits = pmle.fit_each(logistic, *data)
        return fits.log_likelihood.sum

    return run


def toy_study(x):
    """A logistic regression, its fit, and a JAX function that simulates outcomes from a key."""
    import jax

    import pmle

    jax.config.update("jax_enable_x64", True)
    model = pmle.regression(pmle.dist.Bernoulli, "y", prob="~ x")

    def simulate(key):
        return jax.random.bernoulli(key, jax.nn.sigmoid(0.5 + x))

    return model, pmle.fit(model, {"x": x, "y": np.array(simulate(jax.random.key(1)))}), simulate


def toy_data(rng, share):
    return rng.standard_normal(100), int(10_000 * share)


def toys_in_jit(data):
    import jax

    import pmle

    (x, count), (model, fit, simulate) = data, toy_study(data[0])

    @jax.jit
    def study(key):
        def toy(key):
            return pmle.maximize(model, {"x": x, "y": simulate(key)}, init=fit)

        return jax.vmap(toy)(jax.random.split(key, count))

    def run():
        best = study(jax.random.key(0))
        assert best.regular.all()
        return best.log_likelihood.sum

    return run


def toys_by_fit_each(data):
    """The same data sets, which it is given ready-made."""
    import jax

    import pmle

    (x, count), (model, fit, simulate) = data, toy_study(data[0])
    y = np.ravel(jax.vmap(simulate)(jax.random.split(jax.random.key(0), count)))
    table, toy = {"x": np.tile(x, count), "y": y}, np.arange(count).repeat(len(x))

    def run():
        return pmle.fit_each(model, table, toy, init=fit).log_likelihood.sum

    return run


REFITS = {
    "toys": Workload(
        "10,000 logistic fits, simulated inside jit",
        toy_data,
        {"pmle": toys_in_jit, "fit_each": toys_by_fit_each},
        target=1,
    ),
    "profile": Workload(
        "profile of the gamma's shape", gamma_data, {"pmle": profile_pmle, "MINOS": profile_minuit}
    ),
    "contour": Workload(
        "contour of sleepstudy", lambda *_: from_r("lme4", "sleepstudy"), {"pmle": contour_pmle}
    ),
    "separated": Workload(
        "256 logistic fits, most separated", separated_data, {"pmle": separated_pmle}
    ),
}
