"""Were some decades more inventive? A two-state hidden Markov model. See data/README.md."""

from pathlib import Path

import pandas as pd

import pmle
from pmle import dist


def chain(p):
    return dist.HiddenMarkov([0.5, 0.5], p["move"], dist.Poisson(p["rate"]))


@pmle.log_joint({"move": pmle.simplex((2, 2)), "rate": pmle.positive(2)})
def eras(p, data):
    return chain(p).log_prob(data["count"])


years = pd.read_csv(Path(__file__).parent / "data/discoveries.csv")
fit = pmle.fit(eras, years)
busy = chain(fit.params).decode(years["count"].to_numpy()) == fit.params["rate"].argmax()
print(fit, end="\n\n")
print("Years in the busier state:", *years["year"][busy.tolist()].astype(int))
