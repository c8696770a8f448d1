"""Which sites hold a species that a visit can miss? The survey is simulated."""

import numpy as np

import pmle
from pmle import dist


@pmle.story({"base": pmle.real(), "forest": pmle.real(), "detect": pmle.unit_interval()})
def survey(p, row):
    suits = dist.Bernoulli(logit=p["base"] + p["forest"] * row["cover"])
    present = row.latent("present", suits, per="site")
    row.draw("seen", dist.Bernoulli(present * p["detect"]))


site = np.repeat(np.arange(200), 4)  # four visits to each
truth = {"base": -1.0, "forest": 3.0, "detect": 0.35}
visits = survey.sample(truth, {"site": site, "cover": site / 200})

fit = pmle.fit(survey, visits)
print(fit, end="\n\n")
sites = {"site": site[::4], "cover": visits["cover"][::4]}
print("Sites with a sighting:", visits["seen"].reshape(200, 4).any(axis=1).sum())
print(f"Expected to be occupied: {fit.predict('present', sites).sum():.0f}")
print("Truly occupied:", visits["present"][::4].sum())
