"""Which family describes a winter's snowfall in Grand Rapids? See data/README.md for the record."""

from pathlib import Path

import numpy as np

import pmle
from pmle import dist

winters = np.genfromtxt(Path(__file__).parent / "data/snowfall.csv", delimiter=",", names=True)


@pmle.log_joint({"shape": pmle.positive(), "scale": pmle.positive()})
def gamma(p, data):
    return dist.Gamma(p["shape"], p["scale"]).log_prob(data["inches"])


@pmle.log_joint({"rate": pmle.positive()})
def exponential(p, data):
    return dist.Exponential(p["rate"]).log_prob(data["inches"])


@pmle.log_joint({"mean": pmle.real(), "sd": pmle.positive()})
def normal(p, data):
    return dist.Normal(p["mean"], p["sd"]).log_prob(data["inches"])


fits = {model.name: pmle.fit(model, winters) for model in (gamma, exponential, normal)}
for fit in fits.values():
    print(fit, end="\n\n\n")
