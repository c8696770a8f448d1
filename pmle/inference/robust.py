"""The options `robust` and `cluster`, which choose between the curvature and a sandwich."""

from typing import NamedTuple

import numpy as np

from pmle.errors import ModelError
from pmle.fitting import sandwich
from pmle.fitting.estimation import Estimation


class Covariance(NamedTuple):
    """The chosen covariance of the estimates."""

    factor: np.ndarray | None
    """What turns the curvature's root into the sandwich's; None if there is no sandwich."""
    phrase: str = ""
    """The end of a table's title."""
    notes: tuple[str, ...] = ()

    def root(self, curvature_root: np.ndarray) -> np.ndarray:
        """A quantity's root under this covariance."""
        return curvature_root if self.factor is None else curvature_root @ self.factor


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
    factor, count = sandwich.sandwich_factor(problem, z, estimation.error_root(), cluster)
    notes = ["No small-sample factor is applied.", *sandwich.cluster_notes(problem, cluster)]
    if estimation.integrated.any():
        notes.append("The degrees of freedom are the model's, and do not allow for the sandwich.")
    kind = "sandwich errors" if cluster is None else f"errors from {count:,} clusters"
    return Covariance(factor, f" with {kind}", tuple(notes))
