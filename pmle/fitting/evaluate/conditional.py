"""After REML or with smooths: the integrated parameters' errors, and their degrees of freedom."""

from typing import NamedTuple

import numpy as np

_SAME_DF = 1e-4
"""As a share. Degrees of freedom that are this close differ only by rounding."""
_LARGEST_DF = 1e9
"""More degrees of freedom than this come from rounding error in a variance that is known."""
_LEAST_SHARE = 1e-8
"""A smaller share of an error is rounding, and does not involve the integrated coordinates."""


class Curves(NamedTuple):
    """What is known of the smooths' curves at the estimates, beyond their covariance."""

    slopes: np.ndarray
    """The move of their mode with each coordinate on the real line that REML leaves in."""
    information: list[np.ndarray]
    """What the rows say of each smooth: of its straight part if that is free, then of its curve."""


class Conditional(NamedTuple):
    """The covariance of the integrated coordinates given the others, and its own uncertainty.

    The coordinates that `reml` names come first, and then those of any smooths' curves.
    """

    root: np.ndarray
    """Columns whose outer product is that covariance."""
    changes: np.ndarray
    """The covariance's derivative along each independent direction of the others' error, for one
    standard error. Each is a matrix in the basis in which the covariance is the identity."""
    curves: Curves | None = None

    def joined(self, root: np.ndarray, integrated: np.ndarray) -> np.ndarray:
        """A root for all the coordinates: this one's columns, then `root`'s for the others."""
        own = np.zeros((len(root), len(self.root)))
        own[integrated] = self.root[: np.count_nonzero(integrated)]
        return np.hstack([own, np.where(integrated[:, None], 0.0, root)])

    def curves_root(self, root: np.ndarray) -> np.ndarray:
        """The rows that the curves' coordinates would have in `joined`."""
        assert self.curves is not None
        slopes = self.curves.slopes
        return np.hstack([self.root[-len(slopes) :], slopes @ np.nan_to_num(root)])

    def df(self, rows: np.ndarray) -> np.ndarray:
        """Satterthwaite's 2 v² / var(v), for the variance v that each quantity has from `root`.

        A row holds a quantity's slopes along the columns of `joined`.
        """
        own = rows[:, : len(self.root)]
        with np.errstate(all="ignore"):
            size = np.linalg.norm(own, axis=1)
            shares = [np.vecdot(own @ change, own) / size**2 for change in self.changes]
            df = 2 / sum(np.square(shares), np.zeros(len(rows)))
        is_known = (df > _LARGEST_DF) | (size <= _LEAST_SHARE * np.linalg.norm(rows, axis=1))
        return np.where(is_known, np.inf, df)


def pooled_df(dfs: np.ndarray) -> float:
    """The denominator df of the F that has the mean of these independent t's squares.

    This is Fai and Cornelius's rule. It tends to 2 as any of them does, and stays there below.
    """
    if np.allclose(dfs, dfs[0], rtol=_SAME_DF):
        return float(dfs.mean())
    return 2.0 if dfs.min() <= 2 else float(2 + 1 / np.mean(1 / (dfs - 2)))
