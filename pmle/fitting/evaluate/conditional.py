"""After REML: the integrated parameters' errors given the others, and their degrees of freedom."""

from typing import NamedTuple

import numpy as np

_LARGEST_DF = 1e9
"""More degrees of freedom than this come from rounding error in a variance that is known."""


class Conditional(NamedTuple):
    """The covariance of the integrated coordinates given the others, and its own uncertainty."""

    root: np.ndarray
    """Columns whose outer product is that covariance."""
    changes: np.ndarray
    """The covariance's derivative along each independent direction of the others' error, for one
    standard error. Each is a matrix in the basis in which the covariance is the identity."""

    def joined(self, root: np.ndarray, integrated: np.ndarray) -> np.ndarray:
        """A root for all the coordinates: this one's columns, then `root`'s for the others."""
        own = np.zeros((len(root), len(self.root)))
        own[integrated] = self.root
        return np.hstack([own, np.where(integrated[:, None], 0.0, root)])

    def df(self, rows: np.ndarray) -> np.ndarray:
        """Satterthwaite's 2 v² / var(v), for the variance v of each of some quantities.

        A row holds a quantity's slopes along the columns of `joined`.
        """
        with np.errstate(all="ignore"):
            own = rows[:, : len(self.root)] / np.linalg.norm(rows, axis=1, keepdims=True)
            shares = [np.vecdot(own @ change, own) for change in self.changes]
            df = 2 / sum(np.square(shares), np.zeros(len(rows)))
        return np.where(df > _LARGEST_DF, np.inf, df)
