"""Adjustments for making many tests, or many intervals, at once."""

from collections.abc import Sequence

import numpy as np
import scipy
from scipy.special import chdtrc, fdtrc, ndtri, stdtr, stdtrit

from pmle.fitting.estimates import Root

_DIRECTIONS = 2**12, 2**17
"""The fewest and the most directions over which the largest statistic is averaged."""
_WORK, _CHUNK = 2**25, 2**21
"""About how many pairs of a direction and a statistic are looked at, in all and at a time."""
_BINS = 256
"""Directions with nearly the same largest share are taken together, in so many bins."""
_RANK_TOLERANCE = 1e-6
"""A singular value below this share of the largest moves no statistic noticeably."""
_FEWEST_EFFECTIVE = 100
"""A tail probability that rests on fewer directions gives way to Šidák's bound, which is near."""
_SAME_TEST = 1e-9
"""Statistics that are this close differ only by rounding."""
_MOST_SOLVED = 12
"""The level is solved for at most this many degrees of freedom, and interpolated between them."""


def joint_p_value(
    chi_squared: float | np.ndarray, rank: float, df: float | np.ndarray
) -> np.ndarray:
    """The p-value of a sum of `rank` squared statistics, whose variance has these df."""
    return np.where(np.isinf(df), chdtrc(rank, chi_squared), fdtrc(rank, df, chi_squared / rank))


def distinct_tests(statistics: np.ndarray, roots: Sequence[Root]) -> tuple[np.ndarray, np.ndarray]:
    """One entry for each test, and each entry's position among those.

    Entries are one test if they are the same statistic up to its sign, as the probabilities of an
    outcome's two levels give. `roots` are the parts of their covariance, and no variance is 0.
    """
    rng, errors = np.random.default_rng(0), np.sqrt(sum((root**2).sum(axis=1) for root in roots))
    along = sum(root @ rng.normal(size=root.shape[1]) for root in roots)
    keys = np.abs(np.c_[statistics, along / errors])
    order = np.argsort(keys.sum(axis=1), kind="stable")
    is_new = (np.abs(np.diff(keys[order], axis=0, prepend=-1)) > _SAME_TEST).any(axis=1)
    return order[is_new], (np.cumsum(is_new) - 1)[np.argsort(order)]


def holm(p_values: np.ndarray) -> np.ndarray:
    """Holm's step-down p-values."""
    order, adjusted = np.argsort(p_values), p_values.copy()
    adjusted[order] = np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1))
    return np.minimum(adjusted, 1.0)


class LargestStatistic:
    """The distribution of the largest |t| among correlated ones. For all pairs it is Tukey's.

    The statistics are A z / s, where z is standard normal in as many dimensions as their rank r.
    The largest is |z| / s times a *share* that depends only on the direction of z. Since
    (|z| / s)² / r has an F distribution, only the directions need to be sampled.

    Args:
        root: a row for each statistic, none of them 0, with their covariance as its outer product.
    """

    def __init__(self, root: np.ndarray) -> None:
        unit = root / np.linalg.norm(root, axis=1, keepdims=True)
        axes, sizes, _ = np.linalg.svd(unit, full_matrices=False)
        self._count, self._rank = len(root), int(np.sum(sizes > _RANK_TOLERANCE * sizes[0]))
        loadings = (axes * sizes)[:, : self._rank]
        total = int(np.clip(_WORK >> self._count.bit_length(), *_DIRECTIONS))
        step = min(total, max(_CHUNK >> self._count.bit_length(), 1))
        points, shares = scipy.stats.qmc.Sobol(self._rank, bits=52, rng=0), []
        for _ in range(total // step):
            z = ndtri(points.random(step))
            shares.append(np.abs(z @ loadings.T).max(axis=1) / np.linalg.norm(z, axis=1))
        counts, sums = (
            np.histogram(shares, _BINS, (0.0, 1.0 + _RANK_TOLERANCE), weights=weights)[0]
            for weights in (None, np.array(shares))
        )
        self._counts, self._shares = counts[counts > 0], sums[counts > 0] / counts[counts > 0]

    def p_value(self, statistic: np.ndarray, df: np.ndarray) -> np.ndarray:
        """The chance that the largest of all is beyond each of these statistics."""
        tails = joint_p_value((statistic[:, None] / self._shares) ** 2, self._rank, df[:, None])
        single = 2 * stdtr(df, -np.abs(statistic))
        with np.errstate(divide="ignore", invalid="ignore"):
            bound = -np.expm1(self._count * np.log1p(-single))
            effective = (tails @ self._counts) ** 2 / (tails**2 @ self._counts)
        mean = np.clip(tails @ self._counts / self._counts.sum(), single, bound)
        return np.where(effective > _FEWEST_EFFECTIVE, mean, bound)

    def levels(self, level: float, df: np.ndarray) -> np.ndarray:
        """The level that each interval needs, for all of them to cover at once with `level`."""

        def log_miss(df: float) -> float:
            def excess(log_single: float) -> float:
                critical = stdtrit(df, np.exp([log_single]) / 2)
                return self.p_value(critical, np.array([df]))[0] - (1 - level)

            ends = np.log([(1 - level) / (2 * self._count), 1 - level / 2])
            return scipy.optimize.brentq(excess, *ends)

        inverses = np.unique(1 / df)
        if len(inverses) > _MOST_SOLVED:
            inverses = np.linspace(inverses[0], inverses[-1], _MOST_SOLVED)
        solved = [log_miss(1 / inverse if inverse else np.inf) for inverse in inverses]
        return 1 - np.exp(np.interp(1 / df, inverses, solved))
