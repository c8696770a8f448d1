"""`pmle.iid`: each value is one draw from a family."""

import inspect
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pmle import dist
from pmle.data.binding import Binding
from pmle.data.dataset import Dataset, Selection
from pmle.dist import support, traits
from pmle.errors import DataError, ModelError, suggestion
from pmle.models.problem import Problem
from pmle.models.story import first_guesses
from pmle.models.story.definition import StoryDefinition
from pmle.models.story.row import Row
from pmle.models.story.story import Story
from pmle.models.story.trace import StoryTrace
from pmle.params import declarations

NAME = "x"
_SAMPLE = 10_000


class _Draw:
    """The story's function. A class, so that it pickles."""

    def __init__(self, family: type[dist.Distribution], known: dict[str, Any]) -> None:
        self.family, self.known, self.__name__ = family, known, family.__name__

    def __call__(self, p: dict[str, Any], row: Row) -> None:
        known = {name: row[v] if isinstance(v, str) else v for name, v in self.known.items()}
        row.draw(NAME, self.family(**p, **known))


@dataclass(frozen=True, eq=False, repr=False)
class Iid(StoryDefinition):
    """The story of `iid`, whose one column may have any name."""

    function: _Draw
    kind = "Iid"

    def read(
        self, data: Dataset, skipped: Collection[str] = (), methods: tuple[str, ...] = ()
    ) -> tuple[StoryTrace, Dataset]:
        """A table's one column is the draw, whatever its name."""
        covariates = [name for name in self.function.known.values() if isinstance(name, str)]
        others = [name for name in data.names if name not in covariates]
        if NAME not in data and not data.bare and others:
            if len(others) > 1:
                raise DataError(
                    f"iid fits one column, but the data have {others}: pass data[{others[0]!r}], "
                    "or a 2-D array for a family of vectors"
                )
            data = Dataset({NAME: data[others[0]], **{name: data[name] for name in covariates}})
        return super().read(data, skipped, methods)

    def without(self, data: Dataset, names: Sequence[str]) -> Dataset:
        others = [n for n in data.names if n not in names or n in self.function.known.values()]
        return data if data.bare or NAME in data else Selection(data, others)

    def bind(self, data: Dataset, binding: Binding) -> Problem:
        return super().bind(self.without(data, binding.columns), binding)

    def suggestion(
        self, data: Dataset, rows: np.ndarray | None, weights: np.ndarray | None
    ) -> dict[str, np.ndarray]:
        column, family = data[NAME], self.function.family
        if family not in first_guesses.RULES or column.text or column.sparse:
            return {}
        if rows is None:
            rows = np.arange(0, len(column.values), 1 + len(column.values) // _SAMPLE)
            if family in first_guesses.SET_BY_EXTREMES and len(rows) < len(column.values):
                rows = np.append(rows, [np.nanargmin(column.values), np.nanargmax(column.values)])
            rows, weights = rows[None], None if weights is None else weights[rows[None]]
        weights = np.ones(rows.shape) if weights is None else weights
        values = column.values[rows]
        if not traits.event_ndim(family):  # a row of several values is several draws
            weights = np.repeat(weights, values[0, 0].size, axis=1)
            values = values.reshape(weights.shape)
        guess = first_guesses.guess(family, values, weights)
        return {name: own for name, own in guess.items() if name in self.declarations}


def _declaration(family: type, name: str, allowed: Any) -> Any:
    if isinstance(allowed, support.Covariances):
        return declarations.covariance(NAME)
    if isinstance(allowed, support.Simplex):
        return declarations.simplex(NAME)
    if allowed is None or allowed.discrete or isinstance(allowed, support.Increasing):
        raise ModelError(
            f"iid cannot estimate {family.__name__}'s {name}: pass {name}=, or write a story"
        )
    low = 0.0 if 0 < allowed.low < 1e-30 else allowed.low
    return declarations.interval(low, allowed.high, NAME if traits.event_ndim(family) else ())


def _make(family: Any, known: dict[str, Any]) -> Story:
    for name in known.keys() - family.ranges.keys():
        raise ModelError(
            f"{family.__name__} has no argument {name!r}. {suggestion(name, family.ranges)}"
        )
    # Keyword-only arguments are other ways to give the first ones, or are optional.
    signature = inspect.signature(family.__init__).parameters
    optional = {name for name, own in signature.items() if own.kind == own.KEYWORD_ONLY}
    replaced = (
        {name for name, own in signature.items() if own.default is None}
        if known.keys() & optional - {"n"}
        else set()
    )
    free = [name for name in family.ranges if name not in {*known, *optional, *replaced}]
    params = {name: _declaration(family, name, family.ranges[name]) for name in free}
    return Story(Iid.of(_Draw(family, known), params))


def iid(family: Any, **known: Any) -> Story:
    """The story "each value is one draw from this family", its parameters named as the family's.

    Args:
        family: a class of `pmle.dist`, such as `dist.Gamma`.
        known: any of its arguments that are not to be fitted, each a value or a column's name.

    Returns:
        A `Story` whose draw is called "x". Fit it to a bare array or a table of one column. Its
        start values come from the data.

    >>> import pmle
    >>> print(pmle.fit(iid(dist.Binomial, n=10), [2, 3, 4]).params["prob"].round(9))
    0.3
    """
    if dist.Distribution not in getattr(family, "__mro__", ()):
        raise ModelError(
            f"iid takes a family such as dist.Gamma, without arguments, not {family!r}"
        )
    return _make(family, known)
