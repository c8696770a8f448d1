"""Naive Bayes on real email, with add-one smoothing as a prior. See data/README.md."""

from pathlib import Path

import numpy as np
import pandas as pd

import pmle
from pmle import dist

smooth = dist.Beta(2, 2)


@pmle.story(
    {
        "spam": pmle.unit_interval(prior=smooth),
        "has": pmle.unit_interval(("kind", "features"), prior=smooth),
    },
    levels={"kind": ["ham", "spam"]},
)
def message(p, row):
    row.draw("kind", dist.Bernoulli(p["spam"]))
    row.draw("features", dist.Bernoulli(p["has"][row.code("kind")]))


email = pd.read_csv(Path(__file__).parent / "data/email.csv")
train, test = (
    {"kind": half["kind"], "features": half.drop(columns="kind")}
    for half in (email[::2], email[1::2])
)
fit = pmle.fit(message, train)
print(fit, end="\n\n")
chance = fit.posterior("kind", test).probs[:, 1]
for kind in ("ham", "spam"):
    print(f"Mean chance of spam, for held-out {kind}: {np.mean(chance[test['kind'] == kind]):.2f}")
