"""Cross-validation."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np

from pmle.data.binding import Binding
from pmle.data.dataset import as_dataset
from pmle.errors import DataError, FitWarning, ModelError
from pmle.fitting.reml import solve_in_stages
from pmle.fitting.report import Report, Reported, number
from pmle.fitting.search.first_point import first_points
from pmle.fitting.search.options import Options
from pmle.models.model import definition_of
from pmle.models.program import Program
from pmle.models.story.story import Story
from pmle.numerics.settings import pmle_settings
from pmle.verdict.findings import CONVERGED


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


def cross_validate(story: Story, data: object, *, folds: int = 5, seed: int = 0) -> CrossValidation:
    """The log-likelihood of each unit under a fit to the other folds.

    With `expected_rows`, each row also gets an equal share of the Poisson term for the count.

    Args:
        story: made by `story`, `iid` or `regression`.
        data: anything that `pmle.fit` takes.
        folds: how many parts to split the units into.
        seed: the same seed gives the same folds, so two stories can be compared unit by unit.

    Returns:
        Each unit's `log_prob` and `fold`, with their `mean` and its `stderr`.

    >>> import pmle
    >>> held_out = pmle.cross_validate(pmle.iid(pmle.dist.Exponential), [1.0, 1.0, 1.0], folds=3)
    >>> round(held_out.mean, 6)
    -1.0
    """
    if not isinstance(story, Story):
        raise ModelError(
            "cross_validate needs a story, whose units are independent by construction"
        )
    with pmle_settings():
        whole = definition_of(story).for_new_fit().bind(as_dataset(data), Binding())
        units = whole.rows.units()
        units.require_independent("cross-validation")
        fold = _assign(len(units.weights), folds, seed)
        (start,), (given,) = first_points(whole.layout, None, whole.rows.start_values())
        whole.rows.check_early(whole.params(start))
        held_out, status = np.zeros(len(fold)), []
        for k in range(folds):
            weights = units.weights * (fold != k)
            if whole.program.is_extended:  # These rows must stand for the whole count.
                weights *= units.weights.sum() / weights.sum()
            rows = whole.rows.with_parts(units.reweighted(weights), weights)
            solution = solve_in_stages(whole.replace(rows=rows), start, given, Options(seed=seed))
            solved = solution.objective.problem
            params = solved.layout.tree(solution.objective.values(solution.verdict.z))
            held_out[fold == k] = solved.terms(params)[fold == k]
            if whole.program.is_extended:
                expected = float(whole.program.compiled(Program.expected_rows)(params))
                held_out[fold == k] += np.log(expected) - expected / len(fold)
            status.append(solution.verdict.status)
    if failed := [name for name in status if name not in CONVERGED]:
        warnings.warn(
            f"{len(failed)} of {folds} folds did not converge ({', '.join(failed)})", FitWarning, 2
        )
    return CrossValidation(held_out, fold, tuple(status))


def _assign(count: int, folds: int, seed: int) -> np.ndarray:
    """A random fold for each of `count` units."""
    if count < 2:
        raise DataError(
            "cross-validation holds out whole units, and these data are only one: rows that "
            "share a latent, directly or through crossed groupings, cannot be parted"
        )
    if not isinstance(folds, int | np.integer) or not 2 <= folds <= count:
        raise ModelError(f"folds must be a whole number from 2 to the {count} units, not {folds!r}")
    return np.random.default_rng(seed).permutation(count) % folds
