"""Make a formula's `Design` from data, in two steps.

`outline` needs only the columns' types and levels, and gives a design with which the model can be
traced. The trace shows which rows count. `learn` then takes knots, centres and means from those
rows, and `with_aliasing` finds the columns that they cannot tell apart.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np
import scipy.sparse
from scipy.sparse import csr_array

from pmle.data.column import Column
from pmle.data.dataset import Dataset, absent_error
from pmle.data.labels import Label, sort_of
from pmle.errors import DataError, EmptyError, ModelError
from pmle.models.formula import functions
from pmle.models.formula.aliasing import RowSpace, row_space
from pmle.models.formula.bases import Distinct
from pmle.models.formula.design import Design
from pmle.models.formula.functions import BASES, CONSTANTS, Knowledge
from pmle.models.formula.linear import Linear
from pmle.models.formula.syntax import Call, Expression, Name, walk
from pmle.models.formula.terms import Formula
from pmle.models.hosts import Hosts

Result = TypeVar("Result")

_PIECE_ROWS = 2**15
"""Rows are read in pieces of at most this many, which bounds the memory."""
_FEW_LEVELS = 10
"""Text with more levels than this, most of which are numbers, may be numbers that were misread."""


class Counted(NamedTuple):
    """Some rows in memory, and how often each counts. None is for all of them once."""

    data: Dataset
    weights: np.ndarray | None = None


@dataclass(frozen=True)
class Rows:
    """The rows from which a design learns, which may come in blocks and lie in other processes."""

    blocks: Callable[[Design], Iterable[Counted]]
    hosts: Hosts = dataclasses.field(default_factory=Hosts)

    @staticmethod
    def of(data: Dataset, weights: np.ndarray | None = None) -> "Rows":
        """Rows in memory that are the same for every design."""
        return Rows(lambda _: [Counted(data, weights)])

    def pieces(self, design: Design) -> Iterator[tuple[Dataset, np.ndarray]]:
        """This process's rows that count and have all the design's columns, with their weights."""
        for data, weights in self.blocks(design):
            columns = [data[name] for name in design.columns]
            weights = np.ones(len(columns[0].values)) if weights is None else weights
            for column in columns:
                if len(column.values) != len(weights):
                    raise DataError(f"its columns differ in length, {column.name!r} among them")
            rows = np.flatnonzero((weights != 0) & design.complete(data))
            # Each piece spans the block, so that it has most levels even if the rows are sorted.
            step = -(-len(rows) // _PIECE_ROWS)
            for some in (rows[first::step] for first in range(step)):
                yield data.take(design.columns, some), weights[some]

    def each(
        self, design: Design, function: Callable[[Dataset, np.ndarray], Result]
    ) -> list[Result]:
        """A function's result for each piece of each process."""
        with self.hosts.together():
            local = [function(*piece) for piece in self.pieces(design)]
        if results := [result for shared in self.hosts.share(local) for result in shared]:
            return results
        raise EmptyError("no row has all its columns, so the data are empty")


@contextlib.contextmanager
def _blaming(place: str) -> Iterator[None]:
    """Say where an error arose."""
    try:
        yield
    except (DataError, ModelError) as error:
        raise type(error)(f"in {place}, {error}") from None


def _blaming_formula(name: str, formula: Formula) -> contextlib.AbstractContextManager[None]:
    return _blaming(f"the formula of {name!r}, ~ {formula.text}")


def outline(
    name: str, linear: Linear, data: Dataset, given_levels: Mapping[str, tuple[Label, ...]]
) -> Design:
    """The design for columns of these types and levels. Its bases have learnt nothing yet."""
    levels: dict[str, tuple[Label, ...]] = {}
    elements: dict[str, tuple[object, ...]] = {}
    categorical: dict[str, None] = {}

    def read(column_name: str, as_labels: bool) -> None:
        if column_name not in data:
            raise absent_error(column_name, data.names)
        column = data[column_name]
        _check_shape(column, 1 if as_labels else 2)
        if as_labels:
            levels[column_name] = given_levels.get(column_name) or column.levels
            if not levels[column_name]:
                raise EmptyError(f"column {column_name!r} is empty")
        else:
            require_numbers(column)
            elements[column_name] = column.elements or tuple(range(*column.values.shape[1:] or [0]))

    def read_all(expression: Expression) -> None:
        with _blaming(str(expression)):
            for column_name, as_labels in functions.reads(expression):
                if column_name in data or column_name not in CONSTANTS:
                    read(column_name, as_labels)

    with _blaming_formula(name, formula := linear.formula):
        for variable in formula.variables:
            if factor := functions.as_factor(variable):
                read(factor.column, True)
            elif isinstance(variable, Name):
                as_labels = variable.name in given_levels or _is_factor(data[variable.name])
                categorical |= {variable.name: None} if as_labels else {}
                read(variable.name, as_labels)
            else:
                read_all(functions.as_condition(variable) or variable)
        for offset in formula.offsets:
            read_all(offset)
        design = Design(name, linear, Knowledge(levels, tuple(categorical), elements, {}))
        for offset in filter(design.knowledge.column_labels, formula.offsets):
            raise DataError(f"offset({offset}) must be one number in each row")
        design.axes()  # which refuses terms that cannot be coded or named
    return design


def _check_shape(column: Column, most_axes: int) -> None:
    if column.sparse or not 1 <= column.values.ndim <= most_axes:
        wanted = "one label" if most_axes == 1 else "a number or a dense vector"
        raise DataError(f"column {column.name!r} must hold {wanted} in each row")


def require_numbers(column: Column) -> None:
    """Raise if a column that a formula computes with holds labels."""
    if column.text:
        raise DataError(f"column {column.name!r} must hold numbers, not labels.{column.why_text()}")


def _is_factor(column: Column) -> bool:
    """Whether a column has levels. Raises if it seems that it was meant to hold numbers."""
    if not column.text:
        return column.values.ndim == 1 and (column.kind == "b" or column.labels is not None)
    levels, remedy = column.levels, f"For a level of each value, write factor({Name(column.name)})."
    if column.ordered or not levels or sort_of(levels[0]) == "duration":
        return True  # A model refuses durations when it takes their levels.
    if not isinstance(levels[0], str):
        raise DataError(
            f"column {column.name!r} holds dates. For a trend, convert it to numbers, such as days "
            f"since the first. {remedy}"
        )
    # Whole numbers are often codes. With fractions or a stray word, they are misread measurements.
    digits = [label.strip().lstrip("+-") for label in levels]
    numbers = sum(text.replace(".", "", 1).replace(",", "").isdecimal() for text in digits)
    if numbers > max(_FEW_LEVELS, 0.8 * len(levels)) and not all(map(str.isdecimal, digits)):
        raise DataError(f"column {column.name!r} is text.{column.why_text()} {remedy}")
    return True


def _finite(design: Design, expression: Expression, data: Dataset) -> np.ndarray:
    """An expression's value in some rows. Raises for a row in which it is not finite."""
    with np.errstate(all="ignore"):
        values = np.asarray(design.knowledge.evaluate(expression, design.source(data)))
    for row, *_ in np.argwhere(~np.isfinite(np.atleast_2d(values)))[:1]:
        names = dict.fromkeys(name for name, _ in functions.reads(expression) if name in data)
        cells = "; ".join(data[name].describe((int(row),)) for name in names)
        raise DataError(f"{expression} is not finite where {cells}. Mend or remove such rows.")
    return values


def _distinct(values: np.ndarray, weights: np.ndarray) -> Distinct:
    distinct, index = np.unique(values, return_inverse=True)
    return Distinct(distinct, np.bincount(index, weights))


def _learn_basis(design: Design, call: Call, rows: Rows) -> Design:
    """The design with the state of one more basis."""

    def summarise(data: Dataset, weights: np.ndarray) -> Distinct:
        values = np.broadcast_to(_finite(design, call.arguments[0], data)[..., 0], weights.shape)
        return _distinct(values, weights)

    with _blaming(str(call)):
        values, counts = map(np.concatenate, zip(*rows.each(design, summarise), strict=True))
        state = functions.basis_of(call).learn(_distinct(values, counts))
    states = {**design.knowledge.states, str(call): state}
    return dataclasses.replace(
        design, knowledge=dataclasses.replace(design.knowledge, states=states)
    )


def unlearnt_bases(design: Design) -> list[Call]:
    """The calls of bases that have yet to learn from rows, in the order in which they can."""
    parts = (inner for expression in design.computed for inner in walk(expression))
    calls = {str(part): part for part in parts if isinstance(part, Call) and part.function in BASES}
    return [call for text, call in calls.items() if text not in design.knowledge.states]


def learn(design: Design, rows: Rows) -> Design:
    """The design with any means and states of bases that it lacked, from these rows."""
    design = dataclasses.replace(design, learnt=True)
    if not design.columns:
        return design
    formula, computed = design.formula, design.computed
    numbers = [name for name in design.columns if name not in design.factors]

    def totals(data: Dataset, weights: np.ndarray) -> list[np.ndarray]:
        for expression in computed:
            _finite(design, expression, data)
        with np.errstate(invalid="ignore"):
            return [weights.sum(), *(weights @ data[name].values for name in numbers)]

    with _blaming_formula(design.name, formula):
        for call in unlearnt_bases(design):
            design = _learn_basis(design, call, rows)
        count, *sums = map(sum, zip(*rows.each(design, totals), strict=True))
    means = {name: total / count for name, total in zip(numbers, sums, strict=True)}
    return dataclasses.replace(design, means=design.means or means)


def with_aliasing(design: Design, rows: Rows, free: np.ndarray) -> Design:
    """The design that knows which of its `free` coefficients these rows cannot determine."""
    if not (design.columns and free.any()):
        return design
    width, implicit = len(design.labels), design.linear.cutpoints is not None

    def matrix(data: Dataset, weights: np.ndarray) -> csr_array:
        columns = [design.matrix(data, len(weights)), np.ones((len(weights), 1))]
        return scipy.sparse.hstack(list(map(csr_array, columns)), "csr")

    def totals(data: Dataset, weights: np.ndarray) -> list[np.ndarray]:
        codes = design.source(data).codes
        seen = [np.bincount(codes(name), minlength=len(x)) for name, x in design.factors.items()]
        return [np.array(len(weights)), matrix(data, weights).power(2).sum(axis=0), *seen]

    count, squares, *seen = map(sum, zip(*rows.each(design, totals), strict=True))
    times_seen = dict(zip(design.factors, map(np.asarray, seen), strict=True))
    columns = (k for term in design.terms for k in term.in_order_of_aliasing(times_seen))
    # An intercept that cutpoints stand for is tested first, and is stored last.
    order = np.array([width] * implicit + [k for k in columns if free[k]], int)
    scale = np.where(squares, np.sqrt(squares / count), 1.0)[order]
    unit = scipy.sparse.diags_array(1 / scale)
    pieces = (matrix(*piece)[:, order] @ unit for piece in rows.pieces(design))
    local = row_space(pieces, len(order))
    space = functools.reduce(RowSpace.joined, rows.hosts.share(local))
    dependencies = {}
    for place, vector in space.dependencies().items():
        dependencies[int(order[place])] = direction = np.zeros(width + implicit)
        direction[order] = vector * scale[place] / scale
    empty = {
        name: tuple(design.factors[name][k] for k in np.flatnonzero(times == 0))
        for name, times in times_seen.items()
        if not np.all(times)
    }
    return dataclasses.replace(design, dependencies=dependencies, empty_levels=empty)
