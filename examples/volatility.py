"""How risky are the next days of an exchange rate? GARCH(1,1), on the data in data/README.md."""

from pathlib import Path

import jax.numpy as jnp
import numpy as np

import pmle
from pmle import dist

days = np.genfromtxt(Path(__file__).parent / "data/mark_pound.csv", names=True)
mean, variance = days["change"].mean(), days["change"].var()


@pmle.story(
    {
        "mu": pmle.real(),
        "omega": pmle.positive(),
        "alpha": pmle.unit_interval(),
        "beta": pmle.unit_interval(),
    }
)
def garch(p, row):
    # Before the first day, both are taken to be the mean squared residual.
    start = variance + (mean - p["mu"]) ** 2
    shock, last = row.previous("shock", start), row.previous("variance", start)
    today = p["omega"] + p["alpha"] * shock + p["beta"] * last
    change = row.draw("change", dist.Normal(p["mu"], jnp.sqrt(today)))
    row.carry("shock", (change - p["mu"]) ** 2)
    row.carry("variance", today)


fit = pmle.fit(garch, days)
print(fit, end="\n\n\n")

# The residuals have long tails, so the errors that do not trust the normal family are larger.
print(f"The residuals' kurtosis is {np.mean(fit.residuals(kind='pearson') ** 4):.1f}, not 3.\n")
print(pmle.wald(fit, robust=True), end="\n\n\n")

ahead = fit.forecast("change", 4, n=50_000)
print("day    sd   1% quantile")
for day, (sd, loss) in enumerate(zip(ahead.sd, ahead.quantile(0.01), strict=True), 1):
    print(f"{day:3}  {sd:.2f}  {loss:12.2f}")
