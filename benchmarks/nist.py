"""NIST's 27 nonlinear regressions from both starts or none, as normal likelihoods.

    python benchmarks/nist.py FOLDER [--no-init] [--lbfgs] [--starts N] [--seed N]

FOLDER holds one JSON file a problem, with the fields `model` (a Python expression in b1.. and the
data columns), `response`, `start1`, `start2`, `rss` and the columns. The expression is evaluated,
so use only files that you trust. A start counts if it reaches the certified residual sum of
squares to 1e-8, or to the rounding of the responses where that is coarser (Lanczos1).
"""

import argparse
import json
import time
import warnings
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import optax
from tabulate import tabulate

import pmle


def curve(problem, xp, b, data):
    names = {name: getattr(xp, name) for name in ("exp", "cos", "sin", "arctan", "pi")}
    names |= {f"b{i + 1}": b[i] for i in range(len(b))}
    return eval(problem["model"], names | {x: data[x] for x in ("x", "x1", "x2") if x in problem})


def run(problem, inits, options):
    data = {name: np.array(problem[name]) for name in ("x", "x1", "x2", "y") if name in problem}
    if problem["response"] == "log(y)":
        data["y"] = np.log(data["y"])

    @pmle.log_joint({"b": pmle.real(len(problem["start1"])), "sd": pmle.positive()})
    def regression(p, data):
        return pmle.dist.Normal(curve(problem, jnp, p["b"], data), p["sd"]).log_prob(data["y"])

    rounding = 4 * np.sqrt(problem["rss"]) * np.linalg.norm(np.spacing(data["y"]))
    for start in inits:
        init = None if start == "none" else {"b": problem[start]}
        fit = pmle.fit(regression, data, init=init, **options)
        rss = np.sum((data["y"] - curve(problem, np, fit.params["b"], data)) ** 2)
        reached = abs(rss - problem["rss"]) <= max(1e-8 * problem["rss"], rounding)
        yield start, bool(reached), rss / problem["rss"] - 1, fit.status, fit.steps, fit.n_starts


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--lbfgs", action="store_true", help="use optax.lbfgs, not the default")
    parser.add_argument("--starts", type=int, help="by default, as many as pmle chooses")
    parser.add_argument("--no-init", action="store_true", help="give no start values")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    options = {"starts": arguments.starts, "optimizer": optax.lbfgs() if arguments.lbfgs else None}
    inits = ["none"] if arguments.no_init else ["start1", "start2"]
    warnings.simplefilter("ignore")
    began = time.perf_counter()
    rows = [
        (path.stem, *row)
        for path in sorted(arguments.folder.glob("*.json"))
        for row in run(json.loads(path.read_text()), inits, options | {"seed": arguments.seed})
    ]
    headers = ["problem", "from", "reached", "RSS error", "status", "steps", "starts"]
    print(tabulate(rows, headers, floatfmt=".1e"))
    print(f"\n{sum(row[2] for row in rows)} of {len(rows)} in {time.perf_counter() - began:.0f} s")


if __name__ == "__main__":
    main()
