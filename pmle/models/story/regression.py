"""`pmle.regression`: the story of one draw, whose arguments may follow formulas."""

import dataclasses
import itertools
import math
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array

from pmle import dist
from pmle.data.dataset import Dataset
from pmle.dist import support
from pmle.errors import DataError, ModelError
from pmle.models.definition import Levels
from pmle.models.formula.linear import Linear, linear
from pmle.models.story.definition import StoryDefinition
from pmle.models.story.iid import constant, free_arguments, keyword_only, require_family
from pmle.models.story.row import Row
from pmle.models.story.story import Story, checked_quadrature
from pmle.models.story.trace import StoryTrace
from pmle.numerics.arrays import Params
from pmle.params.declarations import Declaration, ordered

_ON_LINK_SCALE = {"prob": "logit", "rate": "log_rate"}
"""Keyword-only arguments that take another's linear predictor as it is, and so lose no digits."""
_FORMULA_SIGNS = re.compile(r"[~+*|:]|\w\(|^[01]$")


@dataclass(frozen=True, eq=False)
class _Draw:
    """The story's function. It is a class and not a closure, so that it can be pickled."""

    family: type[dist.Distribution]
    outcome: str
    right_censored: str | None
    known: dict[str, object]
    """The arguments that are values, or the names of columns."""
    linked: dict[str, tuple[float, float]]
    """The range of each argument that follows a formula."""

    @property
    def __name__(self) -> str:
        return self.family.__name__

    def __call__(self, p: Params, row: Row) -> None:
        given = {name: row[v] if isinstance(v, str) else v for name, v in self.known.items()}
        given |= {name: value for name, value in p.items() if name not in self.linked}
        keywords = keyword_only(self.family)
        for name, (low, high) in self.linked.items():
            if _ON_LINK_SCALE.get(name) in keywords:
                given[_ON_LINK_SCALE[name]] = row.linear(name)
            else:
                given[name] = _inverse_link(row.linear(name), low, high)
        row.draw(self.outcome, self.family(**given), right_censored=self.right_censored)


def _inverse_link(value: Array, low: float, high: float) -> Array:
    """Any real number mapped into a range, by the inverse of the identity, the log or the logit."""
    if math.isinf(low):
        return value if math.isinf(high) else high - jnp.exp(-value)
    share = jnp.exp(value) if math.isinf(high) else jax.nn.sigmoid(value)
    if low == 0 and high in (1, math.inf):
        return share
    return low + (share if math.isinf(high) else (high - low) * share)


def _link_text(name: str, low: float, high: float) -> str:
    """The link of an argument that has this range, such as "log(rate)"."""
    if math.isinf(low):
        return name if math.isinf(high) else f"-log({high:g} - {name})"
    above = f"{name} - {low:g}" if low else name
    if math.isinf(high):
        return f"log({above})"
    return f"logit({name})" if (low, high) == (0, 1) else f"logit(({above}) / {high - low:g})"


@dataclass(frozen=True, eq=False, repr=False)
class Regression(StoryDefinition):
    """The story of `regression`."""

    function: _Draw
    kind = "Regression"

    def read(
        self, data: Dataset, skipped: Collection[str] = (), methods: tuple[str, ...] = ()
    ) -> tuple[StoryTrace, Dataset]:
        """Refuse text that was meant as a formula, but has been taken for a column's name."""
        draw = self.function
        for name, text in {"the outcome": draw.outcome, **draw.known}.items():
            absent = isinstance(text, str) and text not in data and text not in self.forms
            if absent and not data.bare and _FORMULA_SIGNS.search(str(text)):
                if "~" not in str(text) and name not in draw.known:
                    raise DataError(
                        f"{name} is {text!r}, which is not a column. An outcome cannot be a "
                        "formula: compute it as a new column of the data, and give its name."
                    )
                example = name if name in draw.known else next(iter(draw.family.ranges))
                raise DataError(
                    f"{name} is {text!r}, which is not a column. The outcome is a column's name, "
                    f'and a formula begins with ~, as in regression(dist.{self.name}, "y", '
                    f'{example}="~ {str(text).rpartition("~")[2].strip()}").'
                )
        return super().read(data, skipped, methods)

    def link_text(self, name: str) -> str:
        return _link_text(name, *self.function.linked[name])

    def with_axes(self, data: Dataset) -> Self:
        """The model that also has a cutpoint between each two levels of the outcome."""
        model, outcome = self, self.function.outcome
        for name, declared in self.declarations.items():
            if declared.kind == "ordered" and name not in model.elements:
                model = model.with_levels(data, [outcome])
                if len(levels := model.levels[outcome]) < 2:
                    raise DataError(
                        f"{name} need an outcome of two levels, and {outcome!r} lacks them"
                    )
                between = tuple(f"{below}|{above}" for below, above in itertools.pairwise(levels))
                model = model.replace(elements=model.elements | {name: between})
        return super(Regression, model).with_axes(data)


def _range(family: type[dist.Distribution], name: str) -> tuple[float, float]:
    """The range of an argument that is to follow a formula."""
    allowed = family.ranges[name]
    if allowed is None or allowed.discrete or allowed.ndim:
        raise ModelError(
            f"{family.__name__}'s {name} cannot follow a formula, which gives one real number a "
            "row. Write a story that builds it from several of pmle.linear."
        )
    if isinstance(allowed, support.Extended):
        return -math.inf, math.inf
    declared = constant(family, name, name, "regression")
    return declared.low, declared.high


def regression(
    family: type[dist.Distribution],
    outcome: str,
    *,
    right_censored: str | None = None,
    levels: Levels | None = None,
    quadrature: int | None = None,
    **arguments: object,
) -> Story:
    """Make the story of one draw from a family, any of whose arguments may follow a formula.

    Args:
        family: a class of `pmle.dist`, such as `dist.Poisson`, or a subclass of your own.
        outcome: the column that is drawn.
        right_censored: a column that is true where the outcome is only known to exceed its value.
        levels: for some columns, their labels in order. The first is a factor's baseline.
        quadrature: as in `story`.
        arguments: the family's. Text that begins with ~ is a `linear` of the argument's name. Its
            link is the identity for a real argument, the log for a positive one, and the logit for
            a probability. Other text names a column, and a number is known. An argument that is
            left out is a fitted constant. Fitted cutpoints take the place of the intercept.

    Returns:
        A `Story`, whose parameters are named as the family's arguments.

    >>> import pmle
    >>> model = regression(dist.Poisson, "count", rate="~ arm")
    >>> fit = pmle.fit(model, {"arm": ["a", "a", "b", "b"], "count": [1, 3, 5, 7]})
    >>> fit.predict("count", {"arm": ["a", "b"]}).round(6)
    array([2., 6.])
    """
    require_family(family, "regression")
    if not isinstance(outcome, str) or not isinstance(right_censored, str | None):
        raise ModelError("the outcome and right_censored of a regression are names of columns")
    params: dict[str, Declaration] = {
        name: ordered(name)
        if isinstance(family.ranges[name], support.Increasing)
        else constant(family, name, outcome, "regression")
        for name in free_arguments(family, arguments)
    }
    for name, given in arguments.items():
        if isinstance(given, str) and given.lstrip().startswith("~"):
            params[name] = linear(given)
        elif isinstance(given, Linear):
            params[name] = given
        elif isinstance(given, Declaration):
            raise ModelError(f"leave out {name}= to fit it, or write a story to declare it")
    for name, one in params.items():
        if isinstance(one, Linear) and outcome in one.formula.columns:
            raise ModelError(f"the formula of {name!r} cannot use the outcome, {outcome!r}")
    known = {name: given for name, given in arguments.items() if name not in params}
    linked = {name: _range(family, name) for name in params if isinstance(params[name], Linear)}

    cutpoints = next((name for name in params if params[name].kind == "ordered"), None)
    location = next((name for name, x in family.ranges.items() if x is support.REAL), "")
    if cutpoints is not None and isinstance(declared := params.get(location), Linear):
        params[location] = dataclasses.replace(declared, cutpoints=cutpoints)
    elif cutpoints is not None and location in params:
        del params[location]
        known[location] = 0.0

    in_order = {name: params[name] for name in family.ranges if name in params}
    draw = _Draw(family, outcome, right_censored, known, linked)
    definition = Regression.of(draw, in_order, None, levels)
    return Story(definition.replace(quadrature=checked_quadrature(quadrature)))
