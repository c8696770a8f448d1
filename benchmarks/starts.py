"""How often a fit with no start values reaches the best maximum, on seeded problems in wild units.

    python benchmarks/starts.py [FAMILY ...] [--seeds N] [--first-seed K] [--scipy]

Each problem is simulated from known values. The best maximum is taken to be the highest that any
contender reaches, a climb from the true values included. A fit that falls short of it by more than
0.01 is *silent* if it is `regular`, has no remark, and more than one start agreed. With `--scipy`,
`curve_fit` runs from its default start on the least-squares problems, and `differential_evolution`
on all, within given bounds: a factor of 30 around each true size, or the covariate's range.
"""

import argparse
import time
import warnings
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import optimize, signal, stats
from tabulate import tabulate

import pmle
from pmle import dist

ROWS = 100
REAL, POSITIVE = pmle.real(), pmle.positive()


class Case(NamedTuple):
    """One simulated problem. `places` are the parameters that lie in the covariate's range."""

    model: pmle.Model
    data: dict
    truth: dict
    loss: Callable
    curve: Callable | None = None
    places: tuple = ()
    positives: tuple = ()


def units(rng, *, shifted=True):
    """A covariate such as nanometres or Unix times, its origin and span, and an outcome's size."""
    origin, unit = [(0, 1), (0, 10), (0, 3e-9), (0, 4e6), (400, 300), (1950, 70), (1.7e9, 6e5)][
        rng.integers(7 if shifted else 4)
    ]
    t = np.linspace(0, 1, ROWS) if rng.random() < 0.5 else np.sort(rng.random(ROWS))
    return origin + unit * t, origin, unit, 10.0 ** rng.integers(-8, 9)


def curve_family(curve, declared, places=(), family="normal"):
    """A decorator that turns a function of a generator into a family of curve fits."""
    names = list(declared)
    positives = tuple(name for name in names if declared[name] is POSITIVE)

    @pmle.story(declared if family == "poisson" else declared | {"sd": POSITIVE})
    def model(p, row):
        mean = curve(jnp, row["x"], *(p[name] for name in names))
        row.draw("y", dist.Poisson(mean) if family == "poisson" else dist.Normal(mean, p["sd"]))

    def decorate(simulate):
        def case(rng):
            x, values, sd = simulate(rng)
            mean, truth = curve(np, x, *values), dict(zip(names, values, strict=True))
            if family == "poisson":
                y = rng.poisson(mean)

                def deviance(v):
                    return -stats.poisson.logpmf(y, curve(np, x, *v)).sum()

                return Case(model, {"x": x, "y": y}, truth, deviance, None, places, positives)
            y = mean + sd * rng.standard_normal(len(x))

            def loss(v):
                variance = np.mean((y - curve(np, x, *v[: len(names)])) ** 2)
                return len(x) / 2 * (np.log(2 * np.pi * variance) + 1)

            return Case(model, {"x": x, "y": y}, truth | {"sd": sd}, loss, curve, places, positives)

        return case

    return decorate


def bell(xp, x, height, centre, width):
    return height * xp.exp(-0.5 * ((x - centre) / width) ** 2)


def three_bells(xp, x, base, *v):
    return base + bell(xp, x, *v[:3]) + bell(xp, x, *v[3:6]) + bell(xp, x, *v[6:])


@curve_family(
    lambda xp, x, b, a, m, s: b + bell(xp, x, a, m, s),
    {"b": REAL, "a": REAL, "m": REAL, "s": POSITIVE},
    ("m",),
)
def peak(rng):
    x, origin, unit, size = units(rng)
    centre, width = origin + unit * rng.uniform(0.1, 0.9), unit * rng.uniform(0.015, 0.1)
    return x, (size * rng.normal(), size * rng.choice([-1, 1]), centre, width), size * 0.1


@curve_family(
    lambda xp, x, b, a, m, g: b + a / (1 + ((x - m) / g) ** 2),
    {"b": POSITIVE, "a": POSITIVE, "m": REAL, "g": POSITIVE},
    ("m",),
    "poisson",
)
def counted_line(rng):
    x, origin, unit, _ = units(rng)
    base, centre = 10 ** rng.uniform(0.5, 4), origin + unit * rng.uniform(0.1, 0.9)
    return x, (base, base**0.5 * rng.uniform(6, 30), centre, unit * rng.uniform(0.01, 0.06)), None


@curve_family(
    three_bells,
    {"b": REAL} | {f"{n}{k}": REAL if n == "m" else POSITIVE for k in "123" for n in "ams"},
    ("m1", "m2", "m3"),
)
def three_peaks(rng):
    x, origin, unit, size = units(rng)
    centres = origin + unit * (np.array([0.2, 0.5, 0.8]) + rng.uniform(-0.1, 0.1, 3))
    peaks = np.c_[size * rng.uniform(0.4, 1, 3), centres, unit * rng.uniform(0.02, 0.05, 3)]
    return x, (size * rng.normal(), *peaks.ravel()), size * 0.05


@curve_family(
    lambda xp, x, b, a, w, phase: b + a * xp.sin(w * x + phase),
    {"b": REAL, "a": POSITIVE, "w": POSITIVE, "phase": REAL},
)
def oscillation(rng):
    x, _, unit, size = units(rng)
    frequency = 2 * np.pi * rng.uniform(1, 30) / unit
    return x, (size * rng.normal(), size, frequency, rng.uniform(0, 6)), size * 0.5


@curve_family(
    lambda xp, x, a, life, period, phase: (
        a * xp.exp(-x / life) * xp.cos(2 * np.pi * x / period + phase)
    ),
    {"a": REAL, "life": POSITIVE, "period": POSITIVE, "phase": REAL},
)
def damped(rng):
    x, _, unit, size = units(rng, shifted=False)
    life, period = unit * rng.uniform(0.2, 1), unit / rng.uniform(2, 20)
    return x, (size, life, period, rng.uniform(0, 6)), size * 0.1


@curve_family(
    lambda xp, x, low, high, m, k: low + (high - low) * (1 + xp.tanh(k * (x - m) / 2)) / 2,
    {"low": REAL, "high": REAL, "m": REAL, "k": POSITIVE},
    ("m",),
)
def sigmoid(rng):
    x, origin, unit, size = units(rng)
    low, middle = size * rng.normal(), origin + unit * rng.uniform(0.2, 0.8)
    return (
        x,
        (low, low + size * rng.choice([-1, 1]), middle, rng.uniform(8, 50) / unit),
        size * 0.07,
    )


@curve_family(
    lambda xp, x, a, k, b, j: a * xp.exp(-k * x) + b * xp.exp(-j * x),
    {"a": REAL, "k": POSITIVE, "b": REAL, "j": POSITIVE},
)
def two_exponentials(rng):
    x, _, unit, size = units(rng, shifted=False)
    slow, other = rng.uniform(1, 3) / unit, size * rng.choice([-1, 0.5, 2])
    return x, (size, slow, other, slow * rng.uniform(4, 12)), size * 0.005


@curve_family(
    lambda xp, x, before, after, at: xp.where(x < at, before, after),
    {"before": REAL, "after": REAL, "at": REAL},
    ("at",),
)
def change_point(rng):
    x, origin, unit, size = units(rng)
    before = size * rng.normal()
    return x, (before, before + size, origin + unit * rng.uniform(0.1, 0.9)), size * 0.5


@curve_family(
    lambda xp, x, level, slope, change, at: (
        level + slope * (x - at) + change * xp.maximum(x - at, 0)
    ),
    {"level": REAL, "slope": REAL, "change": REAL, "at": REAL},
    ("at",),
)
def broken_stick(rng):
    x, origin, unit, size = units(rng)
    slope, change = size / unit * rng.normal(), size / unit * rng.choice([-3, 3])
    return (
        x,
        (size * rng.normal(), slope, change, origin + unit * rng.uniform(0.2, 0.8)),
        size * 0.1,
    )


def cauchy_location(rng):
    _, origin, unit, _ = units(rng)
    centre = origin + unit * rng.uniform(-30, 30)
    x = centre + unit * rng.choice([1, 3]) * rng.standard_cauchy(rng.choice([4, 6, 10, 30]))

    @pmle.story({"loc": REAL})
    def model(p, row):
        row.draw("x", dist.Cauchy(p["loc"], float(unit)))

    def loss(v):
        return -stats.cauchy.logpdf(x, v[0], unit).sum()

    best_row = x[np.argmin([loss([value]) for value in x])]
    return Case(model, {"x": x}, {"loc": best_row}, loss, None, ("loc",))


@pmle.log_joint({"mean": REAL, "first": REAL, "second": REAL, "sd": POSITIVE})
def second_order(p, data):
    def step(earlier, y):
        shock = y - p["mean"] - p["first"] * earlier[0] - p["second"] * earlier[1]
        return (shock, earlier[0]), shock

    shocks = jax.lax.scan(step, (0.0, 0.0), data["x"])[1]
    return dist.Normal(0.0, p["sd"]).log_prob(shocks)


def moving_average(rng):
    size, roots = 10.0 ** rng.integers(-8, 9), rng.uniform(-0.8, 0.8, 2)
    truth = {"mean": size * rng.normal(0, 30), "first": roots.sum(), "second": roots.prod()}
    x = truth["mean"] + signal.lfilter([1, roots.sum(), roots.prod()], 1, rng.normal(0, size, ROWS))

    def loss(v):
        variance = np.mean(signal.lfilter([1], [1, v[1], v[2]], x - v[0]) ** 2)
        return ROWS / 2 * (np.log(2 * np.pi * variance) + 1)

    return Case(second_order, {"x": x}, truth | {"sd": size}, loss)


FAMILIES = {
    "peak": peak,
    "counted_line": counted_line,
    "three_peaks": three_peaks,
    "oscillation": oscillation,
    "damped": damped,
    "sigmoid": sigmoid,
    "two_exponentials": two_exponentials,
    "change_point": change_point,
    "broken_stick": broken_stick,
    "cauchy_location": cauchy_location,
    "moving_average": moving_average,
}


def by_curve_fit(case):
    if case.curve is None:
        return np.nan
    start, x, y = np.ones(len(case.truth) - 1), case.data["x"], case.data["y"]
    try:
        return -case.loss(optimize.curve_fit(lambda *v: case.curve(np, *v), x, y, start)[0])
    except RuntimeError:
        return -np.inf


def by_evolution(case):
    def bounds(name, value):
        if name in case.places:
            return case.data["x"].min(), case.data["x"].max()
        return abs(value) / 30 if name in case.positives else -30 * abs(value), 30 * abs(value)

    def loss(v):
        return np.nan_to_num(case.loss(v), nan=1e300, posinf=1e300)

    limits = [bounds(name, value) for name, value in case.truth.items() if name != "sd"]
    # Its default tolerance is relative, and a log-likelihood has no natural zero.
    return -optimize.differential_evolution(loss, limits, rng=0, tol=0, atol=1e-3, maxiter=300).fun


def timed(function, *arguments):
    began = time.process_time()
    return function(*arguments), time.process_time() - began


def run(name, seed, with_scipy):
    """Whether pmle reached the best, was silently wrong, and its time; then SciPy's results."""
    case = FAMILIES[name](np.random.default_rng(seed))
    fit, seconds = timed(pmle.fit, case.model, case.data)
    from_truth = pmle.fit(case.model, case.data, init=case.truth, starts=1).log_likelihood
    rivals = [timed(each, case) for each in (by_curve_fit, by_evolution) if with_scipy]
    best = np.nanmax([fit.log_likelihood, from_truth, *(found for found, _ in rivals)]) - 0.01
    reached = fit.log_likelihood >= best
    silent = not (reached or fit.findings or fit.n_agreed == 1)
    if not reached:
        print(f"{name} {seed}: {best - fit.log_likelihood:.3g} short, {fit.status}", flush=True)
    theirs = [(np.nan if np.isnan(found) else found >= best, spent) for found, spent in rivals]
    return reached, silent, seconds, *np.ravel(theirs)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("families", nargs="*", default=list(FAMILIES))
    parser.add_argument("--seeds", type=int, default=30)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--scipy", action="store_true")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    seeds, rows = range(arguments.first_seed, arguments.first_seed + arguments.seeds), []
    for name in arguments.families:
        results = np.array([run(name, seed, arguments.scipy) for seed in seeds], float)
        is_time = (np.arange(results.shape[1]) % 2 == 0) & (np.arange(results.shape[1]) > 0)
        rows.append([name, *np.where(is_time, np.median(results, 0), results.sum(0))])
    headers = ["family", "best", "silent", "CPU s", "curve_fit", "CPU s", "evolution", "CPU s"]
    print(tabulate(rows, headers, floatfmt=".3g"))
    print(f"\n{sum(row[1] for row in rows):.0f} of {len(rows) * len(seeds)} reached the best")


if __name__ == "__main__":
    main()
