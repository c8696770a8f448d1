"""What a workload is, and the two ways to make a contender that several workloads share.

A contender is `setup(data) -> run`, where `run()` does one whole fit from NumPy arrays and returns
a function that gives the log-likelihood reached. Only `run` is timed. pmle's time includes its
standard errors and verdict.
"""

import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path


@dataclass
class Workload:
    title: str
    data: object  # (rng, share of the full size) -> data
    contenders: dict  # name -> setup; pmle first
    target: float | None = None  # the least ratio of the best peer's time to pmle's
    measure: str = "warm"
    same_likelihood: bool = True  # false if the peer's is an approximation, or is not given


def ours(build, uses=None, **options):
    """pmle as a contender. `build(pmle, dist, data)` gives the model, its data and its start.

    `uses(pmle, fit, table)` gives named functions whose first calls are timed as well.
    """

    def setup(data):
        import pmle

        model, table, init = build(pmle, pmle.dist, data)

        def run():
            fit = pmle.fit(model, table, init=init, **options)
            assert fit.status == "regular" and fit.stderr
            run.uses = uses(pmle, fit, table) if uses else {}
            return lambda: fit.log_likelihood

        return run

    return setup


def in_r(model, package, columns=lambda data: data):
    """A model of peers.R, which times itself so that starting R and reading data do not count."""

    def setup(data):
        import pandas as pd

        if not shutil.which("Rscript"):
            raise ModuleNotFoundError("R")

        def run():
            with tempfile.NamedTemporaryFile(suffix=".csv") as file:
                pd.DataFrame(columns(data)).to_csv(file.name, index=False)
                script = Path(__file__).with_name("peers.R")
                command = ["Rscript", script, model, package, file.name]
                done = subprocess.run(command, capture_output=True, text=True, check=False)
            if done.returncode == 3:
                raise ModuleNotFoundError(package)
            done.check_returncode()
            run.seconds, reached = map(float, done.stdout.split()[-2:])
            return lambda: reached

        return run

    return setup
