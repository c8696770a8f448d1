"""How did the rate of great discoveries change over a century? The record is in data/README.md."""

from pathlib import Path

import numpy as np

import pmle
from pmle import dist

years = np.genfromtxt(Path(__file__).parent / "data/discoveries.csv", delimiter=",", names=True)

fit = pmle.fit(pmle.regression(dist.Poisson, "count", rate="~ s(year)"), years, reml="rate")
print(fit, end="\n\n\n")
print(pmle.anova(fit), end="\n\n\n")
rates = pmle.wald(fit, pmle.prediction("count", at={"year": [1860, 1890, 1930, 1959]}))
print(rates)

ax = pmle.plot.curve(fit, "count", "year")
ax.set_title("Great inventions and discoveries a year, 1860-1959")
ax.figure.savefig("discoveries.png")
print("\nThe picture is in discoveries.png.")
