"""How often 5% tests reject a true hypothesis, and 95% bands cover the truth, by simulation.

python benchmarks/calibration.py [--sets 400] [design ...]
"""

import argparse
import itertools
import warnings

import jax.numpy as jnp
import numpy as np
from tabulate import tabulate

import pmle
from pmle import dist, prediction

FEWEST_REFITS = 19
"""With this many, the least simulated p-value is exactly 5%."""


def rejects(what, p_value):
    return what, 5, np.mean(np.asarray(p_value) <= 0.05)


def covers(what, found, truth, over=np.mean):
    return what, 95, over((found.lower <= truth) & (truth <= found.upper))


@pmle.story(
    {"height": pmle.positive(init=8), "life": pmle.positive(init=2), "floor": pmle.real(init=1)}
)
def decay(p, row):
    mean = p["floor"] + p["height"] * jnp.exp(-row["time"] / p["life"])
    row.draw("y", dist.Normal(mean, row["error"]))


def curve(rng):
    """decay, 12 points with known errors"""
    time, error = np.linspace(0, 11, 12), np.linspace(0.5, 0.2, 12)
    truth = 1 + 8 * np.exp(-time / 2)
    fit = pmle.fit(decay, {"time": time, "error": error, "y": rng.normal(truth, error)}, starts=1)
    band, seed = prediction("y", at={"time": time}), rng.integers(2**31)
    shape = pmle.goodness_of_fit(fit, kind="anderson", n=FEWEST_REFITS, seed=seed)
    return [
        rejects("Pearson's chi-square", pmle.goodness_of_fit(fit).p_value),
        rejects("Anderson-Darling", shape.p_value),
        covers("band", pmle.wald(fit, band), truth),
        covers("simultaneous band", pmle.wald(fit, band, adjust="simultaneous"), truth, np.all),
    ]


POISSON = pmle.regression(dist.Poisson, "y", rate="~ arm + x")


def counts(rng):
    """Poisson regression, 60 rows"""
    arm, x = np.tile(["a", "b", "c"], 20), np.linspace(-1, 1, 60)
    fit = pmle.fit(POISSON, {"arm": arm, "x": x, "y": rng.poisson(np.exp(1.2 + 0.6 * x))})
    pairs = pmle.wald(fit, prediction("y", by="arm").pairs(), adjust="holm")
    band = pmle.wald(fit, prediction("y", at={"x": [-1, 0, 1]}, by="x"))
    return [
        rejects("`anova`", pmle.anova(fit)["p_value"][0]),
        rejects("any pair of means, after Holm", pairs.p_value.min()),
        covers("band", band, np.exp(1.2 + 0.6 * np.array([-1, 0, 1]))),
    ]


SPLIT_PLOT = pmle.regression(dist.Normal, "y", loc="~ variety + dose + (1 | block / variety)")


def split_plot(rng):
    """the oats' design less 8 rows, by REML"""
    cells = np.array(list(itertools.product(range(6), range(3), range(4))))
    block, variety, dose = cells[rng.permutation(72)[8:]].T
    of_block, of_plot = rng.normal(0, 14, 6), rng.normal(0, 10, (6, 3))
    y = rng.normal(80 + 15 * dose + of_block[block] + of_plot[block, variety], 13)
    data = {"block": block, "variety": np.array(list("abc"))[variety], "dose": dose, "y": y}
    fit = pmle.fit(SPLIT_PLOT, data, reml="loc")
    means = prediction("loc", at={"dose": 0}, by="variety")
    blocks = prediction("loc", at={"dose": 0}, by="block")
    return [
        rejects("`anova` of the plots' factor", pmle.anova(fit)["p_value"][0]),
        covers("marginal means", pmle.wald(fit, means), 80),
        covers("each block's own mean", pmle.wald(fit, blocks), 80 + of_block),
    ]


DESIGNS = {design.__name__: design for design in (curve, counts, split_plot)}


def simulate(design, sets):
    """A row of the table for each of a design's tests and bands."""
    rng = np.random.default_rng(0)
    results = zip(*(design(rng) for _ in range(sets)), strict=True)
    for k, each in enumerate(results):
        (what, *_), (nominal, *_), shares = zip(*each, strict=True)
        yield ["" if k else design.__doc__, what, nominal, 100 * np.mean(shares)]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sets", type=int, default=400)
    parser.add_argument("designs", nargs="*", default=DESIGNS, help=", ".join(DESIGNS))
    arguments = parser.parse_args()
    # A variance is often estimated as 0 in so small a design. Those fits count too.
    warnings.simplefilter("ignore", pmle.FitWarning)
    rows = [row for name in arguments.designs for row in simulate(DESIGNS[name], arguments.sets)]
    print(tabulate(rows, ["design", "test or band", "nominal %", "found %"], "github", ".1f"))


if __name__ == "__main__":
    main()
