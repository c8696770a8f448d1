"""A story's variables, the forms of its columns, and the names of a row's cells."""

import math
from dataclasses import dataclass

from pmle.data.column import Column
from pmle.errors import DataError
from pmle.latents.groups import ROW


@dataclass(frozen=True)
class Variable:
    """What a story's trace shows about one draw, latent or added term."""

    name: str
    role: str
    """"draw", "latent" or "add"."""
    shape: tuple[int, ...] = ()
    discrete: bool = False
    outcomes: range | None = None
    """The values of each element, if there are finitely many."""
    categories: bool = False
    """Whether its outcomes only number some categories."""
    levelled: bool = False
    """Whether outcome k stands for level k of the variable."""
    partial: bool = False
    """Whether some of its elements can be missing while others are seen."""
    sparse: bool = False
    censored: bool = False
    upper: str | None = None
    per: str | None = None
    family: str = ""
    builtin: bool = False
    """Whether the family, with all its components, is pmle's own."""
    event_ndim: int = 0
    """How many axes of `shape` the family ties together."""
    on_simplex: bool = False
    coordinates: int = 0
    """How many dimensions an integral over it has; 0 if it has none."""
    normal: bool = False
    """Whether those coordinates have a normal density."""

    @property
    def value_count(self) -> int:
        """How many values it has, if it is finite."""
        return len(self.outcomes or ()) ** math.prod(self.shape)


@dataclass(frozen=True)
class Form:
    """What a row of a column looks like."""

    shape: tuple[int, ...]
    kind: str
    """As `Column.kind`."""

    @staticmethod
    def of(column: Column) -> "Form":
        """The form of a column."""
        if not column.values.ndim:
            raise DataError(f"column {column.name!r} is a single value: a story needs one a row")
        return Form(column.values.shape[1:], column.kind)


def key(name: str, part: str) -> str:
    """The name of one of a row's cells, such as a column's "value", "code", "seen" or "upper"."""
    return f"{part}:{name}"


def column_of(cell: str) -> str:
    """The column that a cell belongs to."""
    return cell.partition(":")[2]


def grouping_of(variable: Variable) -> str:
    """The name of the grouping that has one draw of a variable a group."""
    return key(variable.per, "group") if variable.per else ROW
