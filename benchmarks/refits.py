"""Workloads that solve one small model many times: a profile, a contour and irregular groups."""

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


REFITS = {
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
