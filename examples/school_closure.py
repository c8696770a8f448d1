"""A storm's snowfall, and whether it closes the schools, as one joint model. Simulated data."""

import numpy as np

import pmle
from pmle import dist


@pmle.story(
    {"shape": pmle.positive(), "scale": pmle.positive(), "a": pmle.real(), "b": pmle.real()}
)
def storm(p, row):
    inches = row.draw("inches", dist.Gamma(p["shape"], p["scale"]))
    row.draw("closed", dist.Bernoulli(logit=p["a"] + p["b"] * inches))


fit = pmle.fit(storm, storm.sample({"shape": 2, "scale": 2.5, "a": -4, "b": 0.6}, 300))
print(fit, end="\n\n")
print(
    "Chance of closing at 2, 6 and 12 inches:",
    fit.predict("closed", {"inches": [2, 6, 12]}).round(2),
)
print(
    "Share of all storms that close them:",
    np.mean(fit.sample(20_000)["closed"]).round(2),
    end="\n\n",
)
print(pmle.wald(fit, lambda p: {"inches at even odds": -p["a"] / p["b"]}))
