"""Reaction times under sleep restriction, with a line for each subject. See data/README.md."""

from pathlib import Path

import pandas as pd

import pmle
from pmle import dist

TERMS = {"term": ["intercept", "days"]}


@pmle.story(
    {"beta": pmle.real("term"), "cov": pmle.covariance("term"), "sigma": pmle.positive()},
    levels=TERMS,
)
def sleep(p, row):
    line = row.latent("line", dist.MultivariateNormal(p["beta"], p["cov"]), per="subject")
    row.draw("reaction", dist.Normal(line[0] + line[1] * row["days"], p["sigma"]))


fit = pmle.fit(sleep, pd.read_csv(Path(__file__).parent / "data/sleepstudy.csv"))
print(fit, end="\n\n")
print("Day 9, for two subjects of the study and for a stranger:")
print(fit.posterior("reaction", {"subject": [308, 309, 0], "days": [9, 9, 9]}))
