"""`pmle.iid`: the story in which each value is an independent draw from one family."""

import inspect
from collections.abc import Collection, Sequence
from dataclasses import dataclass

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
from pmle.numerics.arrays import Params
from pmle.params import declarations

NAME = "x"
"""The name of the one draw."""
_GUESS_ROWS = 10_000
"""Start values come from at most this many evenly spaced rows, which is plenty for a start."""
_ZERO_BOUND = 1e-30
"""A positive lower bound below this is a family's way to exclude 0, and is declared as 0."""


class _Draw:
    """The story's function. It is a class and not a closure, so that it can be pickled."""

    def __init__(self, family: type[dist.Distribution], known: dict[str, object]) -> None:
        self.family, self.known, self.__name__ = family, known, family.__name__

    def __call__(self, p: Params, row: Row) -> None:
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
        """Take the table's one column that is not a covariate as the draw, whatever its name."""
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

    def start_values(
        self, data: Dataset, rows: np.ndarray | None, weights: np.ndarray | None
    ) -> dict[str, np.ndarray]:
        column, family = data[NAME], self.function.family
        if family not in first_guesses.RULES or column.text or column.sparse:
            return {}
        if rows is None:
            rows = np.arange(0, len(column.values), 1 + len(column.values) // _GUESS_ROWS)
            if family in first_guesses.SET_BY_EXTREMES and len(rows) < len(column.values):
                rows = np.append(rows, [np.nanargmin(column.values), np.nanargmax(column.values)])
            rows, weights = rows[None], None if weights is None else weights[rows[None]]
        weights = np.ones(rows.shape) if weights is None else weights
        values = column.values[rows]
        if not traits.event_ndim(family):  # A row of several values is then several draws.
            weights = np.repeat(weights, values[0, 0].size, axis=1)
            values = values.reshape(weights.shape)
        guess = first_guesses.guess(family, values, weights)
        return {name: start for name, start in guess.items() if name in self.declarations}


def require_family(family: object, caller: str) -> None:
    """Raise unless this is a class of distributions."""
    if dist.Distribution not in getattr(family, "__mro__", ()):
        raise ModelError(
            f"{caller} takes a family such as dist.Gamma, without arguments, not {family!r}"
        )
    if family is dist.Normalized:
        raise ModelError(
            f"{caller} cannot know the parameters of Normalized's log_f: write a story"
        )


def constant(
    family: type[dist.Distribution], name: str, draw: str, caller: str
) -> declarations.Declaration:
    """The declaration of a parameter that covers the range of one argument of a draw's family."""
    allowed = family.ranges[name]
    if isinstance(allowed, support.Covariances):
        return declarations.covariance(draw)
    if isinstance(allowed, support.Simplex):
        return declarations.simplex(draw)
    if allowed is None or allowed.discrete or isinstance(allowed, support.Increasing):
        raise ModelError(
            f"{caller} cannot estimate {family.__name__}'s {name}: pass {name}=, or write a story"
        )
    low = 0.0 if 0 < allowed.low < _ZERO_BOUND else allowed.low
    return declarations.interval(low, allowed.high, draw if traits.event_ndim(family) else ())


def keyword_only(family: type[dist.Distribution]) -> set[str]:
    """The arguments that the family takes only by name, such as `logit`."""
    arguments = inspect.signature(family.__init__).parameters.values()
    return {argument.name for argument in arguments if argument.kind == argument.KEYWORD_ONLY}


def free_arguments(family: type[dist.Distribution], known: dict[str, object]) -> list[str]:
    """The arguments of the family that are to be estimated."""
    for name in known.keys() - family.ranges.keys():
        raise ModelError(
            f"{family.__name__} has no argument {name!r}. {suggestion(name, family.ranges)}"
        )
    skipped = keyword_only(family)
    # Apart from the count `n`, a keyword-only argument is another way to give an argument whose
    # default is None. If the user gave one, that other argument is not estimated.
    if known.keys() & (skipped - {"n"}):
        arguments = inspect.signature(family.__init__).parameters.values()
        skipped |= {argument.name for argument in arguments if argument.default is None}
    return [name for name in family.ranges if name not in known and name not in skipped]


def iid(family: type[dist.Distribution], **known: object) -> Story:
    """Make the story in which each value is an independent draw from one family.

    Args:
        family: a class of `pmle.dist`, such as `dist.Gamma`.
        known: any of its arguments that are not to be fitted, each a value or a column's name.

    Returns:
        A `Story` whose draw is called "x", and whose parameters are named as the family's. Fit it
        to a bare array or to a table of one column. Its start values come from the data.

    >>> import pmle
    >>> print(pmle.fit(iid(dist.Binomial, n=10), [2, 3, 4]).params["prob"].round(9))
    0.3
    """
    require_family(family, "iid")
    params = {name: constant(family, name, NAME, "iid") for name in free_arguments(family, known)}
    return Story(Iid.of(_Draw(family, known), params))
