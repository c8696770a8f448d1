"""Cross-validation."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np

from pmle.data.binding import Binding
from pmle.data.dataset import as_dataset
from pmle.errors import DataError, FitWarning, ModelError
from pmle.fitting.driver import Driver
from pmle.fitting.first_point import first_points
from pmle.fitting.fit import solve
from pmle.fitting.large import LARGEST_DENSE
from pmle.fitting.objective import Objective
from pmle.fitting.options import Options
from pmle.fitting.progress import Progress
from pmle.fitting.report import Report, Reported, number
from pmle.fitting.search import Search
from pmle.fitting.verdict import CONVERGED
from pmle.models.story.story import Story
from pmle.numerics.settings import pmle_settings


@dataclass(frozen=True, repr=False, eq=False)
class CrossValidation(Reported):
    """The result of `cross_validate`."""

    log_prob: np.ndarray
    """Each unit's log-likelihood under the fit that left it out."""
    fold: np.ndarray
    """Each unit's fold."""
    status: tuple[str, ...]
    """The status of each fold's fit."""

    @property
    def mean(self) -> float:
        """The mean of `log_prob`. Higher is better."""
        return float(self.log_prob.mean())

    @property
    def stderr(self) -> float:
        """The standard error of `mean`, taking the units as independent."""
        with np.errstate(invalid="ignore"):
            return float(self.log_prob.std(ddof=1) / np.sqrt(len(self.log_prob)))

    def to_dict(self) -> dict[str, list[Any]]:
        """One row a unit, ready for pandas or Polars."""
        return {"fold": self.fold.tolist(), "log_prob": self.log_prob.tolist()}

    def _report(self) -> Report:
        row = [
            f"{len(self.log_prob):,}",
            str(len(self.status)),
            number(self.mean, self.stderr),
            number(self.stderr),
        ]
        headers = ["units", "folds", "mean log-likelihood", "std. error"]
        return Report(
            "Cross-validation",
            headers,
            [row],
            [f"Status of the folds: {', '.join(dict.fromkeys(self.status))}"],
        )


def cross_validate(story: Story, data: Any, *, folds: int = 5, seed: int = 0) -> CrossValidation:
    """The log-likelihood of each unit under a fit to the other folds.

    The same seed gives the same folds, so two stories can be compared unit by unit.
    """
    if not isinstance(story, Story):
        raise ModelError(
            "cross_validate needs a story, whose units are independent by construction"
        )
    with pmle_settings():
        bound = story._afresh()._bind(as_dataset(data), Binding())
        if bound.program.effort > 1:  # a fit to all the data settles how to integrate
            bound = solve(bound, None, Options(seed=seed), Progress(show=False), data)._problem
        units, layout = bound.units(), bound.layout
        count = len(units.weights)
        if count < 2:
            raise DataError(
                "cross-validation holds out whole units, and these data are only one: rows that "
                "share a latent, directly or through crossed groupings, cannot be parted"
            )
        if not isinstance(folds, int | np.integer) or not 2 <= folds <= count:
            raise ModelError(
                f"folds must be a whole number from 2 to the {count} units, not {folds!r}"
            )
        fold = np.random.default_rng(seed).permutation(count) % folds
        (z,), (given,) = first_points(layout, None, bound.suggestion())
        held_out, status = np.zeros(count), []
        for k in range(folds):
            driver = Driver(Objective(bound, units.reweighted(units.weights * (fold != k))))
            verdict = (
                Search(driver, Options(seed=seed))
                .run(z, given, dense=layout.size <= LARGEST_DENSE)
                .verdict
            )
            held_out[fold == k] = bound.terms(layout.tree(layout.values(verdict.z)))[fold == k]
            status.append(verdict.status)
    if failed := [own for own in status if own not in CONVERGED]:
        warnings.warn(
            f"{len(failed)} of {folds} folds did not converge ({', '.join(failed)})", FitWarning, 2
        )
    return CrossValidation(held_out, fold, tuple(status))
