"""The functions of a formula that learn from the data: `scale`, `poly`, `bs` and `ns`, as in R.

Each class takes the arguments that follow x in R. What it learns is a tuple of numbers, its
*state*, which a saved fit keeps.
"""

import math
from abc import ABC, abstractmethod
from types import ModuleType
from typing import NamedTuple

import numpy as np

from pmle.errors import DataError, ModelError
from pmle.numerics.arrays import EitherArray

State = tuple[float, ...]
Numbers = float | tuple[float, ...]

_MOST_COLUMNS = 200
_FEW_BREAKS = 32
"""Up to this many breaks, comparing a value with each is quicker than a binary search."""


class Distinct(NamedTuple):
    """A variable's distinct values in order, and how many rows have each."""

    values: np.ndarray
    counts: np.ndarray

    def quantiles(self, shares: np.ndarray) -> np.ndarray:
        """The quantiles that `np.quantile` would give for all the rows."""
        ends = np.cumsum(self.counts)
        place = shares * (ends[-1] - 1)
        below, above = (
            self.values[np.searchsorted(ends, rank, side="right")]
            for rank in (np.floor(place), np.ceil(place))
        )
        return below + (above - below) * (place % 1)


class Basis(ABC):
    """A function from one number to `width` columns."""

    width = 1

    @abstractmethod
    def learn(self, x: Distinct) -> State:
        """The state for these values."""

    @abstractmethod
    def columns(self, x: EitherArray, state: State, xp: ModuleType) -> EitherArray:
        """The columns along the last axis, on which x has length 1."""


def whole(name: str, value: object, least: int) -> int:
    """An argument that counts columns, as an integer."""
    if not (isinstance(value, float | int) and value % 1 == 0 and least <= value <= _MOST_COLUMNS):
        raise ModelError(f"its {name} must be a whole number from {least} to {_MOST_COLUMNS}")
    return int(value)


def _require_distinct(x: Distinct, least: int) -> None:
    if len(x.values) < least:
        raise DataError(f"it needs {least} distinct values, and the data have {len(x.values)}")


class Scale(Basis):
    """x less its mean, over its standard deviation. Either may be a number, or FALSE for none."""

    def __init__(self, center: float = True, scale: float = True) -> None:
        if not isinstance(center, float | bool) or not isinstance(scale, float | bool):
            raise ModelError("its center and scale must each be TRUE, FALSE or a number")
        self.center, self.scale = center, scale

    def learn(self, x: Distinct) -> State:
        center = np.average(x.values, weights=x.counts) if self.center is True else self.center
        if self.scale is not True:
            return float(center), 1.0 if self.scale is False else self.scale
        _require_distinct(x, 2)
        return float(center), math.sqrt(x.counts @ (x.values - center) ** 2 / (x.counts.sum() - 1))

    def columns(self, x: EitherArray, state: State, xp: ModuleType) -> EitherArray:
        return (x - state[0]) / state[1]


class Polynomial(Basis):
    """Polynomials that are orthonormal over the rows, or with `raw` the powers of x.

    They follow the recurrence `b[k+1] p[k+1] = (x - a[k]) p[k] - b[k] p[k-1]`, with `p[0] = 1 /
    b[0]`. The state is all of a, and then all of b.
    """

    def __init__(self, degree: float = 1, *, raw: float = False) -> None:
        self.width, self.raw = whole("degree", degree, 1), raw

    def learn(self, x: Distinct) -> State:
        if self.raw:
            return ()
        _require_distinct(x, self.width + 1)
        a, b = [], [math.sqrt(x.counts.sum())]
        previous, current = np.zeros(len(x.values)), np.full(len(x.values), 1 / b[0])
        for _ in range(self.width):
            a.append(float(x.counts @ (x.values * current**2)))
            following = (x.values - a[-1]) * current - b[-1] * previous
            b.append(math.sqrt(x.counts @ following**2))
            previous, current = current, following / b[-1]
        return (*a, *b)

    def columns(self, x: EitherArray, state: State, xp: ModuleType) -> EitherArray:
        if self.raw:
            return xp.concatenate([x ** (k + 1) for k in range(self.width)], axis=-1)
        a, b = state[: self.width], state[self.width :]
        found: list[EitherArray | float] = [0.0, 1 / b[0]]
        for k in range(self.width):
            found.append(((x - a[k]) * found[-1] - b[k] * found[-2]) / b[k + 1])
        return xp.concatenate(found[2:], axis=-1)


class Pieces(NamedTuple):
    """Columns that are polynomials between some breaks. The outermost pieces go on for ever."""

    breaks: np.ndarray
    origins: np.ndarray
    coefficients: np.ndarray
    """For each piece, each power of x less its origin, and each column."""

    def at(self, x: EitherArray, xp: ModuleType) -> EitherArray:
        """The columns along the last axis, on which x has length 1."""
        if len(self.breaks) <= _FEW_BREAKS:
            piece = (x >= self.breaks).sum(axis=-1)
        else:
            piece = xp.searchsorted(self.breaks, x[..., 0], side="right")
        distance = x - xp.take(self.origins, piece, mode="clip")[..., None]
        table = xp.take(self.coefficients, piece, axis=0, mode="clip")
        total = table[..., -1, :]
        for power in reversed(range(table.shape[-2] - 1)):
            total = total * distance + table[..., power, :]
        return total


class BSpline(Basis):
    """B-splines. The state is the knots, with the two boundary knots at its ends."""

    def __init__(
        self,
        df: float | None = None,
        knots: Numbers | None = None,
        degree: float = 3,
        intercept: float = False,
        Boundary_knots: Numbers | None = None,
    ) -> None:
        self.degree, self.intercept = whole("degree", degree, 1), bool(intercept)
        self.knots = None if knots is None else _sorted_numbers("knots", knots)
        self.ends = None
        if Boundary_knots is not None:
            self.ends = _sorted_numbers("Boundary.knots", Boundary_knots)
            if len(self.ends) != 2 or self.ends[0] == self.ends[1]:
                raise ModelError("its Boundary.knots must be two numbers, as in c(0, 10)")
        least = self._without_knots()
        if self.knots is not None:
            self.inner_knots = len(self.knots)
        else:
            self.inner_knots = 0 if df is None else whole("df", df, least) - least
        self.width = least + self.inner_knots

    def _without_knots(self) -> int:
        """How many columns it would have with no inner knot."""
        return self.degree + self.intercept

    def learn(self, x: Distinct) -> State:
        low, high = x.values[[0, -1]] if self.ends is None else self.ends
        inside = (low <= x.values) & (x.values <= high)
        _require_distinct(x := Distinct(x.values[inside], x.counts[inside]), 2)
        knots = self.knots
        if knots is None:
            knots = x.quantiles(np.linspace(0, 1, self.inner_knots + 2)[1:-1])
        elif knots[0] < low or knots[-1] > high:
            raise DataError(f"its knots must lie between {low:g} and {high:g}")
        return tuple(map(float, (low, *knots, high)))

    def _taylor(self, state: State, origins: np.ndarray) -> np.ndarray:
        """Each B-spline's coefficients about some points, as `Pieces` holds them."""
        from scipy import interpolate  # It is slow to import, and few models need it.

        knots = np.pad(state, self.degree, mode="edge")
        splines = interpolate.BSpline(knots, np.eye(len(knots) - self.degree - 1), self.degree)
        powers = [splines(origins, k) / math.factorial(k) for k in range(self.degree + 1)]
        return np.stack(powers, axis=1)[..., 0 if self.intercept else 1 :]

    def _pieces(self, state: State) -> Pieces:
        breaks = np.unique(state)
        middles = (breaks[:-1] + breaks[1:]) / 2
        return Pieces(breaks[1:-1], middles, self._taylor(state, middles))

    def columns(self, x: EitherArray, state: State, xp: ModuleType) -> EitherArray:
        return self._pieces(state).at(x, xp)


class NaturalSpline(BSpline):
    """Cubic splines that are straight beyond the boundary knots."""

    def __init__(
        self,
        df: float | None = None,
        knots: Numbers | None = None,
        intercept: float = False,
        Boundary_knots: Numbers | None = None,
    ) -> None:
        super().__init__(df, knots, 3, intercept, Boundary_knots)

    def _without_knots(self) -> int:
        return 1 + self.intercept

    def learn(self, x: Distinct) -> State:
        state = super().learn(x)
        if state[0] == state[1] or state[-2] == state[-1]:
            raise DataError(
                "a knot falls on the end of the range, where many values are tied: give knots=, "
                "or a smaller df"
            )
        return state

    def _pieces(self, state: State) -> Pieces:
        inner, (low, *_, high) = super()._pieces(state), state
        ends = self._taylor(state, np.array([low, high]))
        # These combinations of the B-splines have no curvature at either end.
        straight = np.linalg.qr(ends[:, 2].T, mode="complete").Q[:, 2:]
        ends[:, 2:] = 0
        coefficients = np.concatenate([ends[:1], inner.coefficients, ends[1:]]) @ straight
        return Pieces(np.unique(state), np.array([low, *inner.origins, high]), coefficients)


def _sorted_numbers(name: str, given: Numbers) -> np.ndarray:
    numbers = np.atleast_1d(given)
    if numbers.dtype != float or not 0 < len(numbers) <= _MOST_COLUMNS:
        raise ModelError(f"its {name} must be up to {_MOST_COLUMNS} numbers, as in c(2, 5)")
    return np.sort(numbers)
