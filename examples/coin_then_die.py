"""Flip a coin, then roll the die that it picks: seen, partly seen and hidden. Simulated data."""

import warnings

import numpy as np

import pmle
from pmle import dist


@pmle.story(
    {"bias": pmle.unit_interval(), "dice": pmle.simplex(("coin", "roll"))},
    levels={"coin": ["T", "H"], "roll": range(1, 7)},
)
def two_dice(p, row):
    row.draw("coin", dist.Bernoulli(p["bias"]))
    row.draw("roll", dist.Categorical(p["dice"][row.code("coin")]))


rolls = two_dice.sample({"bias": 0.4, "dice": [[1 / 6] * 6, [0.1] * 5 + [0.5]]}, 1000)
fit = pmle.fit(two_dice, rolls)
print(fit, fit.posterior("coin", {"roll": [1, 6]}), sep="\n\n", end="\n\n")

partly = rolls | {"coin": np.where(np.arange(1000) < 300, rolls["coin"], None)}
partial = pmle.fit(two_dice, partly)
print(partial, end="\n\n")

with warnings.catch_warnings(action="ignore", category=pmle.FitWarning):
    print(pmle.fit(two_dice.hide("coin"), rolls))  # one die's rolls cannot reveal two dice
