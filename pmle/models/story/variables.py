"""A story's variables, the forms of its columns, and the names of a row's cells.

A *cell* is one named input of a row's log-likelihood. Its name is `key(column, part)`, where the
part is one of these:

- "value": a covariate, or a variable's value as its family counts it.
- "code": the position of a covariate's value among its levels.
- "upper": the upper end of an interval-censored value.
- "seen": a mask that is false where the variable adds no term.
- "free": for a summed variable, the elements that are summed over. For a continuous latent, whether
  nothing in the row depends on it.
- "coordinates": a continuous latent on its unconstrained scale.
- "centre": its presence keeps a continuous latent at the centre of its prior.
- "given": a mask that is true where a draw is taken as given, in the first rows of a sequence.
- "resumed": in a forecast, whether the row is the first after those of the fit.
- "unit": in sampling, the number of the row or group, from which its random key is made.
"""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
from jax import Array
from scipy.sparse import csr_array

from pmle.data.column import Column
from pmle.dist.processes import Structure
from pmle.errors import DataError
from pmle.latents.groups import ROW

Cells = dict[str, Array]
"""One row's cells in JAX code. A sparse column has a `SparseRow` in place of an array."""
WHOLE = "whole:"
"""The key of the grouping that has all the rows in one group."""
RowArray = np.ndarray | csr_array
"""One cell of every row, with the rows on axis 0."""
Treatment = Literal["absent", "seen", "summed", "integrated", "held"]
"""What the likelihood does with a variable."""

Mask = np.ndarray | np.bool_
"""A boolean for each row, or a single one that holds for all rows."""
FIRST = "row.first"
"""The name of the covariate that marks the first row of each sequence."""


@dataclass(frozen=True)
class Variable:
    """What a story's trace shows about one draw, one latent or one term of `row.add`."""

    name: str
    role: Literal["draw", "latent", "add"]
    shape: tuple[int, ...] = ()
    discrete: bool = False
    outcomes: range | None = None
    """The values that each element can take, if there are finitely many."""
    categories: bool = False
    """Whether its outcomes only number some categories, as opposed to counting something."""
    levelled: bool = False
    """Whether outcome k stands for level k of the variable."""
    partial: bool = False
    """Whether some of its elements can be missing while others are seen."""
    sparse: bool = False
    censored: bool = False
    upper: str | None = None
    """The column that holds the upper ends of its intervals."""
    per: str | None = None
    """The column whose groups each share one draw."""
    family: str = ""
    builtin: bool = False
    """Whether the family and all its components come from `pmle.dist`."""
    event_ndim: int = 0
    """How many axes of `shape` the family treats as one value."""
    on_simplex: bool = False
    coordinates: int = 0
    """How many dimensions an integral over it has, which is 0 if it cannot be integrated over."""
    normal: bool = False
    """Whether those coordinates have a normal density."""
    along: str | None = None
    """The column whose values each have an element of one draw."""
    process: Structure | None = None
    """With `along`, how those elements depend on one another."""

    @property
    def group_columns(self) -> tuple[str, ...]:
        """The columns that say which rows share its value."""
        return tuple(filter(None, (self.per, self.along)))

    @property
    def shared(self) -> bool:
        """Whether it links several rows."""
        return bool(self.group_columns)

    @property
    def is_walk(self) -> bool:
        """Whether its prior is flat in some direction, and so has no centre and no samples."""
        return self.process is not None and self.process.order > 0

    @property
    def value_count(self) -> int:
        """How many values it can take, if it is finite."""
        return len(self.outcomes or ()) ** math.prod(self.shape)


@dataclass(frozen=True)
class Form:
    """The shape and type of one row of a column."""

    shape: tuple[int, ...]
    kind: str
    """The letter that `Column.kind` gives."""

    @staticmethod
    def of(column: Column) -> "Form":
        """The form of a column."""
        if not column.values.ndim:
            raise DataError(f"column {column.name!r} is a single value: a story needs one a row")
        return Form(column.values.shape[1:], column.kind)


def key(name: str, part: str) -> str:
    """The name of a cell or, with the part "group", of a column's grouping.

    It is a string because JAX sorts the keys of a dict, and because saved fits hold groupings.
    """
    return f"{part}:{name}"


def column_of(cell: str) -> str:
    """The column that a cell or a grouping belongs to."""
    return cell.partition(":")[2]


def grouping_of(variable: Variable) -> str:
    """The grouping in which each group has one value of the variable."""
    if variable.along:
        return key(variable.name, "element")
    return key(variable.per, "group") if variable.per else ROW


def grouping_of_series(variable: Variable) -> str:
    """The grouping in which each group has its own vector of a latent along a column."""
    return key(variable.per, "group") if variable.per else WHOLE
