"""Linear discriminant analysis of irises: a mean for each species, and one covariance for all."""

from pathlib import Path

import pandas as pd

import pmle
from pmle import dist


@pmle.story(
    {
        "share": pmle.simplex("species"),
        "mean": pmle.real(("species", "size")),
        "cov": pmle.covariance("size"),
    }
)
def flower(p, row):
    row.draw("species", dist.Categorical(p["share"]))
    row.draw("size", dist.MultivariateNormal(p["mean"][row.code("species")], p["cov"]))


iris = pd.read_csv(Path(__file__).parent / "data/iris.csv")
data = {"species": iris["species"], "size": iris.drop(columns="species")}
fit = pmle.fit(flower, data)
print(pmle.wald(fit, "mean"), end="\n\n")
print(
    f"{(fit.predict('species', data) == iris['species']).sum()} of {len(iris)} classified rightly\n"
)
print(fit.posterior("species", {"size": [[None, None, 4.9, 1.7]]}))  # only the petals measured
