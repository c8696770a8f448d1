"""The wait for Old Faithful, as a mixture of two normals. See data/README.md."""

from pathlib import Path

import pandas as pd

import pmle
from pmle import dist


@pmle.story({"share": pmle.simplex(2), "mean": pmle.real(2), "sd": pmle.positive(2)})
def geyser(p, row):
    kind = row.latent("kind", dist.Categorical(p["share"]))
    row.draw("waiting", dist.Normal(p["mean"][kind], p["sd"][kind]))


fit = pmle.fit(geyser, pd.read_csv(Path(__file__).parent / "data/faithful.csv"))
print(fit, fit.posterior("kind", {"waiting": [55, 67, 80]}), geyser.to_dot(), sep="\n\n")
