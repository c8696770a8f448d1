"""Which family describes a winter's snowfall in Grand Rapids? The record is in data/README.md."""

from pathlib import Path

import numpy as np

import pmle
from pmle import dist

winters = np.genfromtxt(Path(__file__).parent / "data/snowfall.csv", delimiter=",", names=True)


@pmle.log_joint({"shape": pmle.positive(), "scale": pmle.positive()})
def gamma(p, data):
    return dist.Gamma(p["shape"], p["scale"]).log_prob(data["inches"])


@pmle.story({"rate": pmle.positive()})
def exponential(p, row):
    row.draw("inches", dist.Exponential(p["rate"]))


@pmle.story({"mean": pmle.real(), "sd": pmle.positive()})
def normal(p, row):
    row.draw("inches", dist.Normal(p["mean"], p["sd"]))


fits = {model.name: pmle.fit(model, winters) for model in (gamma, exponential, normal)}
ax = None
for fit in fits.values():
    print(fit, end="\n\n\n")
    ax = pmle.plot.density(fit, ax=ax)
print(pmle.compare(fits))

ax.set_title("A winter's snowfall in Grand Rapids, 1893-2011")
ax.figure.savefig("snowfall.png")
print("\nThe picture is in snowfall.png.")
