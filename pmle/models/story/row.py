"""The `row` that a story is given, and the variables that it declares through it."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from pmle.data.text import Text
from pmle.errors import DataError, ModelError, suggestion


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
    levelled: bool = False
    """Whether outcome k stands for level k of the variable."""
    partial: bool = False
    """Whether some of its elements can be missing while others are seen."""
    sparse: bool = False
    censored: bool = False
    upper: str | None = None
    per: str | None = None
    family: str = ""
    own_family: bool = False
    """Whether the family is one of pmle's own."""
    coordinates: int = 0
    """How many dimensions an integral over it has; 0 if it has none."""
    normal: bool = False
    """Whether those coordinates have a normal density."""

    @property
    def values(self) -> int:
        """How many values it has, if it is finite."""
        return len(self.outcomes or ()) ** math.prod(self.shape)


@dataclass(frozen=True)
class Declared:
    """One call of `row.draw` or `row.latent`."""

    name: str
    family: Any
    latent: bool = False
    flag: Any = None
    upper: str | None = None
    per: str | None = None


class Reader(ABC):
    """Supplies the values in one run of a story: made up, taken from data, or sampled."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.variables: dict[str, Variable] = {}
        self.outcomes: dict[str, Array] = {}
        self._added = 0

    def run(self, params: Any) -> None:
        """Tell the story once."""
        self.model._function(params, Row(self))

    @abstractmethod
    def covariate(self, name: str, coded: bool) -> Any:
        """A covariate's value, or its code."""

    @abstractmethod
    def outcome(self, declared: Declared) -> tuple[Variable, Array]:
        """A variable, and its value as its family counts it."""

    @abstractmethod
    def added(self, name: str, term: Array) -> None:
        """Take a term of `row.add`."""

    def text(self, name: str, codes: Array) -> Text:
        """Codes as the text that they stand for."""
        return Text(name, codes, self.model._levels[name], name not in self.model._unordered)

    def value(self, name: str) -> Any:
        """A declared variable as the story sees it: a label, a whole number or a float."""
        variable, outcome = self.variables[name], self.outcomes[name]
        if not variable.levelled:
            return outcome.astype(int) if variable.discrete else outcome
        levels, codes = self.model._levels[name], outcome.astype(int)
        if isinstance(levels[0], str):
            return self.text(name, codes)
        return jnp.take(jnp.asarray(np.array(levels) * 1), codes, mode="clip")

    def code(self, name: str) -> Array:
        """The position of a declared variable's value among its levels."""
        variable, outcome = self.variables[name], self.outcomes[name]
        if variable.levelled or (variable.outcomes and name not in self.model._levels):
            return outcome.astype(int) - (variable.outcomes or range(1)).start
        matches = outcome[..., None] == jnp.asarray(self.levels(name), float)
        return jnp.where(matches.any(axis=-1), matches.argmax(axis=-1), -1)

    def levels(self, name: str) -> tuple[Any, ...]:
        """The levels of a variable that is not finite, for `row.code`."""
        return self.model._levels[name]

    def declare(self, declared: Declared) -> Any:
        """Record a draw or a latent, and return its value."""
        name = declared.name
        if not isinstance(name, str):
            raise ModelError(f"a variable's name must be text, not {name!r}")
        if name in self.variables:
            raise ModelError(f"the story declares {name!r} twice")
        if isinstance(declared.family, type) or not hasattr(declared.family, "log_prob"):
            raise ModelError(f"{name!r} must be drawn from a distribution, not {declared.family!r}")
        self.variables[name], self.outcomes[name] = self.outcome(declared)
        return self.value(name)

    def add(self, term: Any) -> None:
        """Record a term of `row.add`."""
        self._added += 1
        name = f"row.add #{self._added}"
        self.variables[name] = Variable(name, "add")
        self.added(name, jnp.sum(jnp.asarray(term, float)))


class Row:
    """One row of the data, as a story reads and writes it."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader

    def __getitem__(self, name: str | list[str]) -> Any:
        """A covariate: given, not modelled. A 2-D column, or a list of names, gives a vector."""
        if isinstance(name, list):
            return jnp.stack([self[one] for one in name], axis=-1)
        reader = self._reader
        return reader.value(name) if name in reader.outcomes else reader.covariate(name, False)

    def code(self, name: str) -> Array:
        """The position of a covariate's or a drawn variable's value among its levels."""
        reader = self._reader
        return reader.code(name) if name in reader.outcomes else reader.covariate(name, True)

    def draw(
        self, name: str, d: Any, *, right_censored: Any = None, upper: str | None = None
    ) -> Any:
        """Declare that the column `name` is drawn from `d`, and return its value.

        Where `right_censored` holds, the variable is only known to exceed its column. With
        `upper`, it is known to lie between its column and that one, ends included: equal ends are
        an exact value, and a missing end is open.
        """
        if right_censored is not None and upper is not None:
            raise ModelError(f"{name!r} takes right_censored or upper, not both")
        if upper is not None and not isinstance(upper, str):
            raise ModelError(f"upper= of {name!r} must be the name of a column")
        flag = self[right_censored] if isinstance(right_censored, str) else right_censored
        flag = None if flag is None else jnp.asarray(flag)
        return self._reader.declare(Declared(name, d, flag=flag, upper=upper))

    def latent(self, name: str, d: Any, *, per: str | None = None) -> Any:
        """Declare a variable with no column, which is summed or integrated out; return its value.

        With `per`, all rows that have the same value in that column share one draw, and `d` must
        be the same for all of them.
        """
        return self._reader.declare(Declared(name, d, latent=True, per=per))

    def add(self, log_term: Any) -> None:
        """Add any other term to the row's log-density."""
        self._reader.add(log_term)


def absent_error(name: str, known: Any) -> DataError:
    """The error for a column that the story needs and the data lack."""
    return DataError(f"the data have no column {name!r}. {suggestion(name, known)}")
