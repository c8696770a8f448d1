"""A two-parameter item-response model of five LSAT items. See data/README.md."""

from pathlib import Path

import pandas as pd

import pmle
from pmle import dist


@pmle.story({"slope": pmle.positive("answers"), "difficulty": pmle.real("answers")})
def items(p, row):
    ability = row.latent("ability", dist.Normal(0.0, 1.0))
    row.draw("answers", dist.Bernoulli(logit=p["slope"] * (ability - p["difficulty"])))


patterns = pd.read_csv(Path(__file__).parent / "data/lsat.csv")
fit = pmle.fit(items, {"answers": patterns.drop(columns="people")}, weights=patterns["people"])
print(fit, end="\n\n")
print("None right, all right, and two right of the three that were tried:")
print(fit.posterior("ability", {"answers": [[0] * 5, [1] * 5, [1, 0, 1, None, None]]}))
