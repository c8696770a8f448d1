"""The `row` that a story is given."""

from dataclasses import dataclass
from typing import Any, Protocol

import jax.numpy as jnp
from jax import Array

from pmle.errors import ModelError
from pmle.models.tracing.operators import as_flag


@dataclass(frozen=True)
class Declared:
    """One call of `row.draw` or `row.latent`."""

    name: str
    family: Any
    latent: bool = False
    flag: Array | None = None
    upper: str | None = None
    per: str | None = None


class Listener(Protocol):
    """What stands behind a row while its story is traced."""

    def value(self, name: str) -> Any:
        """A covariate, or a variable that has been declared."""

    def code(self, name: str) -> Array:
        """The position of that value among its levels."""

    def declare(self, declared: Declared) -> None:
        """Take note of a draw or a latent."""

    def add(self, term: Array) -> None:
        """Take note of a term of `row.add`."""


class Row:
    """One row of the data, as a story reads and writes it."""

    def __init__(self, listener: Listener) -> None:
        self._listener = listener

    def __getitem__(self, name: str | list[str]) -> Any:
        """A covariate: given, not modelled. A 2-D column, or a list of names, gives a vector."""
        if isinstance(name, list):
            return jnp.stack([self[one] for one in name], axis=-1)
        return self._listener.value(name)

    def code(self, name: str) -> Array:
        """The position of a covariate's or a drawn variable's value among its levels."""
        return self._listener.code(name)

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
        flag = None if flag is None else jnp.asarray(as_flag(flag))
        return self._declare(Declared(name, d, flag=flag, upper=upper))

    def latent(self, name: str, d: Any, *, per: str | None = None) -> Any:
        """Declare a variable with no column, which is summed or integrated out; return its value.

        With `per`, all rows that have the same value in that column share one draw, and `d` must
        be the same for all of them.
        """
        return self._declare(Declared(name, d, latent=True, per=per))

    def add(self, log_term: Any) -> None:
        """Add any other term to the row's log-density."""
        self._listener.add(jnp.sum(jnp.asarray(log_term, float)))

    def _declare(self, declared: Declared) -> Any:
        name = declared.name
        if not isinstance(name, str):
            raise ModelError(f"a variable's name must be text, not {name!r}")
        if isinstance(declared.family, type) or not hasattr(declared.family, "log_prob"):
            raise ModelError(f"{name!r} must be drawn from a distribution, not {declared.family!r}")
        self._listener.declare(declared)
        return self[name]
