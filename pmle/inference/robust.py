"""The options `robust` and `cluster`, which choose between the curvature and a sandwich."""

from typing import NamedTuple

import numpy as np

from pmle.data.labels import describe_lookalikes
from pmle.errors import ModelError
from pmle.fitting import sandwich
from pmle.fitting.estimation import Estimation
from pmle.fitting.report import counted
from pmle.models.problem import Problem

_CANCELLED = 1e-5
"""A share of the scores' size. A sandwich error below it is only what the optimiser left of 0."""
_FEW_CLUSTERS = 20
"""With fewer, tests from the sandwich or from resampling reject far too often."""


class Covariance(NamedTuple):
    """The chosen covariance of the estimates."""

    factor: np.ndarray | None
    """What turns the curvature's root into the sandwich's; None if there is no sandwich."""
    phrase: str = ""
    """The end of a table's title."""
    notes: tuple[str, ...] = ()
    least: float = 0.0
    """The least ratio of the sandwich's error to the curvature's that is not rounding error."""

    def root(self, curvature_root: np.ndarray) -> np.ndarray:
        """A quantity's root under this covariance."""
        return curvature_root if self.factor is None else curvature_root @ self.factor

    def vanishes(self, curvature_root: np.ndarray) -> np.ndarray:
        """Which entries have no sandwich error, as the estimates make all their scores 0."""
        ours, theirs = (
            np.linalg.norm(x, axis=1) for x in (self.root(curvature_root), curvature_root)
        )
        return ours < self.least * theirs


def chosen_covariance(estimation: Estimation, robust: bool, cluster: object) -> Covariance:
    """The covariance that these options ask for."""
    if cluster is None and not robust:
        phrase = " with sandwich errors" if estimation.binding.sampling else ""
        return Covariance(estimation.sandwich_factor(), phrase)
    if estimation.model.smooths:
        raise ModelError(
            "a smooth ties all the rows together, so it has no sandwich errors: use "
            "pmle.bootstrap, or a spline with fixed degrees of freedom, such as ns(x, 4)"
        )
    problem, z = estimation.problem(), estimation.verdict.z
    root = estimation.error_root()
    factor, count, size, independent = sandwich.sandwich_factor(problem, z, root, cluster)
    notes = ["No small-sample factor is applied."]
    unit = "unit" if cluster is None else "cluster"
    # Scores add up to 0, so they span one dimension less than their number.
    full_rank = min(count - 1, _rank(np.nan_to_num(root)))
    if np.linalg.matrix_rank(np.nan_to_num(factor), _CANCELLED * size) < full_rank:
        notes.append(
            f"The sandwich is degenerate, as when a coefficient rests on one {unit}. Errors that "
            "depend on it are too small."
        )
    notes += cluster_notes(problem, cluster, independent) + prior_notes(problem)
    if estimation.integrated.any():
        notes.append("The degrees of freedom are the model's, and do not allow for the sandwich.")
    kind = "sandwich errors" if cluster is None else f"errors from {count:,} clusters"
    return Covariance(factor, f" with {kind}", tuple(notes), _CANCELLED * size)


def cluster_notes(problem: Problem, cluster: object, count: float) -> list[str]:
    """Notes if `count` clusters or units are too few, or labels differ only in case or spaces."""
    notes: list[str] = []
    if cluster is not None:
        column = problem.rows.given.option(cluster, "cluster")
        notes += filter(None, [describe_lookalikes(column.name, column.labels or ())])
    if count < _FEW_CLUSTERS:
        few = counted(round(count), "unit" if cluster is None else "cluster")
        notes.append(f"With only {few}, the errors may be far too small.")
    return notes


def prior_notes(problem: Problem) -> list[str]:
    """A note if the model has a prior, which adds nothing to the spread of scores or replicates."""
    if not problem.program.has_prior:
        return []
    return ["Only the rows vary here. If a prior stands for a measurement, its error is left out."]


def _rank(root: np.ndarray) -> int:
    """In how many directions the estimates vary, whatever their units."""
    errors = np.linalg.norm(root, axis=1, keepdims=True)
    return int(np.linalg.matrix_rank(root / np.where(errors > 0, errors, 1.0)))
