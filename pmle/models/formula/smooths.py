"""The term `s(x)`: a penalised spline, written as a straight part and a curve with a normal prior.

The penalty is the integral of the squared second derivative. The curve's columns are scaled so
that it is the sum of squares of their coefficients. Those are then independent normals with one sd,
which is estimated as a random effect's is (Wood, 2017, section 5.8). The bases are mgcv's: "tp" by
default, and "cc" with a period.
"""

from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np
import scipy.linalg

from pmle.errors import DataError, ModelError
from pmle.models.formula.bases import Basis, Distinct, Numbers, Pieces, State, whole
from pmle.numerics.arrays import EitherArray

if TYPE_CHECKING:
    from scipy.interpolate import CubicSpline

_MOST_KNOTS = 2000
"""Of more distinct values, this many evenly ranked ones make a thin-plate basis."""
_SAME_KNOT = 1e-7
"""Values that are closer than this share of their range are one knot."""


class Straight(Basis):
    """The straight part: x less its mean, over its root mean square about that."""

    def learn(self, x: Distinct) -> State:
        if len(x.values) < 2:
            raise DataError(f"it has only the value {x.values[0]:g}")
        mean = np.average(x.values, weights=x.counts)
        return float(mean), float(np.average((x.values - mean) ** 2, weights=x.counts) ** 0.5)

    def columns(self, x: EitherArray, state: State, xp: ModuleType) -> EitherArray:
        return (x - state[0]) / state[1]


class Curve(Basis):
    """The curved part: cubic splines that add up to 0 over the rows, the smoothest first.

    They are functions of x's standard score, so their sd does not depend on its units. The state is
    that of `Straight`, and then for each knot its score and the columns' values there.
    """

    def __init__(self, k: float, cyclic: Numbers | None = None) -> None:
        self.k = whole("k", k, 3 if cyclic is None else 4)
        self.width, self.period = self.k - 2, None if cyclic is None else _period(cyclic)

    def learn(self, x: Distinct) -> State:
        if self.period is not None:
            low, high = self.period
            wrapped, index = np.unique((x.values - low) % (high - low) + low, return_inverse=True)
            x = Distinct(wrapped, np.bincount(index, x.counts))
        mean, spread = Straight().learn(x)
        scores = (x.values - mean) / spread
        if self.period is None:
            knots = self._distinct(scores)
            knots = knots[np.linspace(0, len(knots) - 1, min(len(knots), _MOST_KNOTS), dtype=int)]
            values, penalty = _thin_plate(knots, self.k)
        else:
            distinct = self._distinct(np.union1d(scores, (self.period - mean) / spread))
            knots = np.quantile(distinct, np.linspace(0, 1, self.k))
            knots[-1] = (self.period[1] - mean) / spread
            values, penalty = self._cyclic(knots)
        columns = self._spline(knots, values)(scores)
        centres = np.average(columns, axis=0, weights=x.counts)
        columns -= centres
        axes = scipy.linalg.eigh((columns.T * x.counts) @ columns, penalty)[1][:, ::-1]
        values = (values - centres) @ axes
        values *= np.where(values[0] < 0, -1, 1)
        return mean, spread, *np.column_stack([knots, values]).ravel().tolist()

    def _distinct(self, scores: np.ndarray) -> np.ndarray:
        kept = scores[np.diff(scores, prepend=-np.inf) > _SAME_KNOT * np.ptp(scores)]
        if len(kept) < self.k:
            remedy = f"give k={len(kept)} or less" if len(kept) > 3 else "use it as a factor()"
            raise DataError(
                f"it needs k={self.k} distinct values, and the data have {len(kept)}: {remedy}"
            )
        return kept

    def _cyclic(self, knots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """At the knots, the periodic splines that are 1 at an inner one; and their penalty."""
        values = np.eye(self.k)[:, 1:-1]
        # The second derivative is linear between knots, so two Gauss points integrate its square.
        halves = np.repeat(np.diff(knots) / 2, 2)
        points = np.repeat(knots[:-1], 2) + halves * (1 + np.resize([-1, 1], len(halves)) / 3**0.5)
        bends = self._spline(knots, values)(points, 2)
        return values, (bends.T * halves) @ bends

    def _spline(self, knots: np.ndarray, values: np.ndarray) -> "CubicSpline":
        from scipy.interpolate import CubicSpline  # It is slow to import, and few models need it.

        if self.period is None:
            return CubicSpline(knots, values, bc_type="natural")
        return CubicSpline(knots, np.vstack([values[:-1], values[:1]]), bc_type="periodic")

    def columns(self, x: EitherArray, state: State, xp: ModuleType) -> EitherArray:
        table = np.reshape(state[2:], (-1, 1 + self.width))
        knots, score = table[:, 0], Straight().columns(x, state, xp)
        spline = self._spline(knots, table[:, 1:])
        inside = spline.c[::-1].swapaxes(0, 1)
        if self.period is not None:
            wrapped = (score - knots[0]) % (knots[-1] - knots[0]) + knots[0]
            return Pieces(knots[1:-1], knots[:-1], inside).at(wrapped, xp)
        beyond = np.zeros((2, *inside.shape[1:]))
        beyond[:, 0], beyond[:, 1] = spline(knots[[0, -1]]), spline(knots[[0, -1]], 1)
        coefficients = np.concatenate([beyond[:1], inside, beyond[1:]])
        return Pieces(knots, np.append(knots[0], knots), coefficients).at(score, xp)


def _thin_plate(knots: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """At the knots, the penalised columns of a thin-plate regression spline; and their penalty.

    In one dimension each is the natural cubic spline through these values.
    """
    # It is imported on first use, since it imports pandas.
    from formulae.transforms import ThinPlateRegressionSpline

    spline = ThinPlateRegressionSpline()
    try:
        values = spline(knots, df=k, center=False)
    except ValueError:
        raise DataError(
            "its values are too unevenly spread for this many columns: give a smaller k, or "
            "smooth a transform such as its log"
        ) from None
    return values[:, :-2], spline.penalty_matrix[:-2, :-2]


def _period(given: Numbers) -> np.ndarray:
    ends = np.atleast_1d(given)
    if ends.dtype != float or ends.shape != (2,) or not -np.inf < ends[0] < ends[1] < np.inf:
        raise ModelError("its cyclic must be the two ends of a period, as in cyclic=(0, 24)")
    return ends


def part(k: float | None = None, cyclic: Numbers | None = None) -> Basis:
    """The basis of a variable `s(x)`, which is a straight part, or `s(x, k=...)`, a curve."""
    return Straight() if k is None else Curve(k, cyclic)
