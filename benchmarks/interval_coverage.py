"""How often each kind of 95% interval covers the truth, by simulation.

python benchmarks/interval_coverage.py [--sets 1000] [--replicates 199]
"""

import argparse
import multiprocessing
import warnings

import jax.numpy as jnp
import numpy as np
from tabulate import tabulate

import pmle
from pmle import dist


@pmle.story({"a": pmle.real(), "b": pmle.real()})
def logistic(p, row):
    row.draw("y", dist.Bernoulli(logit=p["a"] + p["b"] * row["x"]))


@pmle.story({"a": pmle.real(), "b": pmle.real()})
def poisson(p, row):
    row.draw("y", dist.Poisson(jnp.exp(p["a"] + p["b"] * row["x"])))


def binary(rng):
    x = rng.standard_normal(60)
    return {"x": x, "y": rng.random(60) < 1 / (1 + np.exp(0.3 - x))}


def overdispersed(rng):
    x = rng.standard_normal(100)
    return {"x": x, "y": rng.poisson(np.exp(1 + 0.5 * x) * rng.gamma(2, 0.5, 100))}


# title -> the model, a data set, the parameter and its true value
SETTINGS = {
    "gamma shape, n = 20": (pmle.iid(dist.Gamma), lambda rng: rng.gamma(2, 3, 20), "shape", 2.0),
    "logistic slope, n = 60": (logistic, binary, "b", 1.0),
    "Poisson slope, overdispersed data, n = 100": (poisson, overdispersed, "b", 0.5),
}


def intervals(fit, name, replicates, seed):
    return {
        "Wald": pmle.wald(fit, name),
        "sandwich": pmle.wald(fit, name, robust=True),
        "profile": pmle.profile(fit, name),
        "bootstrap": pmle.bootstrap(fit, name, n=replicates, seed=seed),
        "parametric bootstrap": pmle.bootstrap(fit, name, n=replicates, seed=seed, parametric=True),
    }


def simulate(title, sets, replicates):
    """The percentage of data sets that each kind of interval covers."""
    warnings.simplefilter("ignore", pmle.FitWarning)
    model, draw, name, truth = SETTINGS[title]
    rng, covered = np.random.default_rng(0), []
    for seed in range(sets):
        found = intervals(pmle.fit(model, draw(rng)), name, replicates, seed)
        covered.append([ends.lower <= truth <= ends.upper for ends in found.values()])
    return {"% covered": title} | dict(zip(found, 100 * np.mean(covered, axis=0), strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sets", type=int, default=1000)
    parser.add_argument("--replicates", type=int, default=199)
    arguments = parser.parse_args()
    jobs = [(title, arguments.sets, arguments.replicates) for title in SETTINGS]
    with multiprocessing.get_context("spawn").Pool(len(jobs)) as pool:
        print(tabulate(pool.starmap(simulate, jobs), "keys", "github", floatfmt=".1f"))


if __name__ == "__main__":
    main()
