"""The columns of a design matrix that each term has, with R's treatment contrasts and in R's order.

A term has a column for each combination of its variables' columns, with the first variable's
changing fastest. A factor's columns are the indicators of its levels, or of all but the baseline.
"""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from pmle.errors import DataError
from pmle.models.formula import functions
from pmle.models.formula.functions import Factor, Knowledge, Source
from pmle.models.formula.syntax import Expression, Name
from pmle.models.formula.terms import Product
from pmle.numerics.arrays import EitherArray

INTERCEPT = "Intercept"
MOST_COLUMNS = 10_000
"""Finding the aliased columns takes time that grows as the cube of their number."""


class Entries(NamedTuple):
    """The entries of a term that may not be 0, along the last axis of both arrays."""

    places: EitherArray
    """Their columns within the term."""
    values: EitherArray


@dataclass(frozen=True)
class Numeric:
    """A variable that is one number in each row, or several."""

    expression: Expression
    labels: tuple[object, ...]

    @property
    def width(self) -> int:
        return len(self.labels) or 1

    def entries(self, knowledge: Knowledge, source: Source) -> Entries:
        return Entries(np.arange(self.width), knowledge.evaluate(self.expression, source))


@dataclass(frozen=True)
class Categorical:
    """A variable that has one of some levels in each row."""

    expression: Expression
    column: str | None
    """The column that has the levels, or None if the variable is a condition."""
    levels: tuple[object, ...]
    baseline: int = 0
    """The position of the level that comes first."""
    contrasts: bool = True
    """Whether that level has no column, so that the others are compared with it."""

    @property
    def labels(self) -> tuple[object, ...]:
        others = (level for k, level in enumerate(self.levels) if k != self.baseline)
        return (self.levels[self.baseline], *others)[self.contrasts :]

    @property
    def width(self) -> int:
        return len(self.levels) - self.contrasts

    def stand_in(self, used: np.ndarray) -> object:
        """The level that serves as the baseline if that is not among those `used`, or else None."""
        if self.contrasts and not used[self.baseline]:
            return self.levels[int(np.argmax(used > 0))]
        return None

    def codes(self, knowledge: Knowledge, source: Source) -> EitherArray:
        """The position of each row's level, if the baseline comes first."""
        if self.column is None:
            condition = functions.as_condition(self.expression) or self.expression
            return knowledge.evaluate(condition, source)[..., 0].astype(int)
        code = source.codes(self.column)
        if self.baseline:
            code = source.xp.where(code == self.baseline, 0, code + (code < self.baseline))
        return code

    def entries(self, knowledge: Knowledge, source: Source) -> Entries:
        code = self.codes(knowledge, source)[..., None]
        if not self.contrasts:
            return Entries(code, np.ones(1))
        return Entries(source.xp.maximum(code - 1, 0), (code > 0).astype(float))


Coded = Numeric | Categorical


def label_of(variable: Expression) -> str:
    """A variable as the names of coefficients show it."""
    return variable.name if isinstance(variable, Name) else str(variable)


@dataclass(frozen=True)
class Term:
    """A term, and its columns in a design matrix."""

    label: str
    variables: tuple[str, ...]
    span: slice
    coded: tuple[Coded, ...] = field(repr=False)

    @property
    def width(self) -> int:
        """How many columns it has."""
        return self.span.stop - self.span.start

    @property
    def factors(self) -> list[Categorical]:
        """Those of its variables that have levels."""
        return [coded for coded in self.coded if isinstance(coded, Categorical)]

    def labels(self) -> list[str]:
        """The name of each column."""
        return [":".join(names) or INTERCEPT for names in self.crossings()]

    def crossings(self) -> list[tuple[str, ...]]:
        """For each column, the names of its variables' own columns whose product it is."""
        parts = [
            [f"{name}[{label}]" for label in coded.labels] or [name]
            for name, coded in zip(self.variables, self.coded, strict=True)
        ]
        return [names[::-1] for names in itertools.product(*parts[::-1])]

    def in_order_of_aliasing(self, used: Mapping[str, np.ndarray]) -> list[int]:
        """Its columns in the design, given which levels of each factor some row has.

        Those of a level that stands in for an empty baseline come last, so that they are the ones
        held at 0. The other coefficients are then those of data without the empty level.
        """
        last = {
            f"{name}[{level}]"
            for name, coded in zip(self.variables, self.coded, strict=True)
            if isinstance(coded, Categorical) and coded.column is not None
            if (level := coded.stand_in(used[coded.column])) is not None
        }
        is_last = [not last.isdisjoint(names) for names in self.crossings()]
        return (self.span.start + np.argsort(is_last, kind="stable")).tolist()

    def entries(self, knowledge: Knowledge, source: Source) -> Entries:
        """The entries in the rows of the source. An array that is the same in all has one axis."""
        return _product(self.coded, knowledge, source)

    def columns(self, knowledge: Knowledge, source: Source) -> EitherArray:
        """All its columns, along the last axis."""
        places, values = self.entries(knowledge, source)
        if places.shape[-1] == self.width:
            return values
        return ((places[..., None] == np.arange(self.width)) * values[..., None]).sum(axis=-2)

    def value(self, coef: Array, knowledge: Knowledge, source: Source) -> Array:
        """Its columns times its own coefficients, which the levels of its factors look up.

        That is several times quicker than multiplying by indicators, even for a few levels.
        """
        slowest_first, factors = self.coded[::-1], self.factors
        numbers = [coded for coded in self.coded if isinstance(coded, Numeric)]
        table = jnp.reshape(coef, [coded.width for coded in slowest_first])
        table = table.transpose([slowest_first.index(x) for x in (*factors, *numbers[::-1])])
        table = table.reshape(table.shape[: len(factors)] + (-1,) * bool(numbers))
        if any(factor.contrasts for factor in factors):
            baselines = [(int(factor.contrasts), 0) for factor in factors]
            table = jnp.pad(table, baselines + [(0, 0)] * bool(numbers))
        codes = tuple(factor.codes(knowledge, source) for factor in factors)
        # Codes are always in range, so this form spares a check of the indices.
        found = table.at[codes].get(mode="clip", wrap_negative_indices=False)
        return inner(_product(numbers, knowledge, source).values, found) if numbers else found


def inner(columns: EitherArray, coef: Array) -> Array:
    """The sum of products along the last axis. A single column needs no sum."""
    if columns.shape[-1] == 1:
        return coef[..., 0] * columns[..., 0]
    return jnp.matmul(columns, coef) if coef.ndim == 1 else (coef * columns).sum(axis=-1)


def _product(variables: Sequence[Coded], knowledge: Knowledge, source: Source) -> Entries:
    """The entries of each combination of these variables' columns."""
    if not variables:
        return Entries(np.zeros(1, int), np.ones(1))
    (places, values), stride = variables[0].entries(knowledge, source), variables[0].width
    for coded in variables[1:]:
        slower = coded.entries(knowledge, source)
        places = _flat(stride * slower.places[..., :, None] + places[..., None, :])
        values = _flat(slower.values[..., :, None] * values[..., None, :])
        stride *= coded.width
    return Entries(places, values)


def _flat(array: EitherArray) -> EitherArray:
    return array.reshape((*array.shape[:-2], math.prod(array.shape[-2:])))


def code_variable(variable: Expression, knowledge: Knowledge) -> Coded:
    """A variable as numbers or as a factor."""
    factor = functions.as_factor(variable)
    if isinstance(variable, Name) and variable.name in knowledge.categorical:
        factor = Factor(variable.name)
    if factor is not None:
        column, levels = factor.column, knowledge.levels[factor.column]
        baseline = factor.baseline
        first = 0 if baseline is None else functions.position(column, baseline, levels)
        return Categorical(variable, column, levels, first)
    if (condition := functions.as_condition(variable)) is None:
        return Numeric(variable, knowledge.column_labels(variable))
    if knowledge.column_labels(condition):
        raise DataError(f"{variable} must be one condition, but it has several columns")
    return Categorical(variable, None, (False, True))


def code_terms(
    products: Sequence[Product], knowledge: Knowledge, *, intercept: bool = True
) -> tuple[Term, ...]:
    """The terms end to end. Without `intercept`, one that they include is left out.

    A factor loses its baseline if the rest of its term is within an earlier term. In a formula
    with no intercept, the first factor takes the intercept's place and keeps all its levels.
    """
    coded = functools.cache(lambda variable: code_variable(variable, knowledge))
    needs_intercept = () not in products
    terms: list[Term] = []
    earlier: list[set[Expression]] = [set()]
    for product in filter(None, products) if not intercept else products:
        variables = []
        for variable in map(coded, product):
            if isinstance(variable, Categorical):
                rest = set(product) - {variable.expression}
                if needs_intercept or not any(rest <= term for term in earlier):
                    variable, needs_intercept = replace(variable, contrasts=False), False
                if not variable.width:
                    raise DataError(
                        f"{variable.expression} has only the level {variable.levels[0]!r}, so "
                        "there is nothing to compare. Leave it out, or list the others in levels=."
                    )
            variables.append(variable)
        names, start = tuple(map(label_of, product)), terms[-1].span.stop if terms else 0
        end = start + math.prod(variable.width for variable in variables)
        terms.append(Term(":".join(names) or INTERCEPT, names, slice(start, end), (*variables,)))
        earlier.append(set(product))
        if end > MOST_COLUMNS:
            raise DataError(
                f"the term {terms[-1].label} makes it {end:,} columns, and the limit is "
                f"{MOST_COLUMNS:,}. A factor of very many levels can be a random term, (1 | name)."
            )
    return tuple(terms)
