"""A stand-in for a text column inside a traced model.

JAX arrays cannot hold text, and comparing one with a string is always False. `Text` holds integer
codes, and turns a comparison with a label into a comparison with that label's code.
"""

import datetime
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NoReturn

import jax.numpy as jnp
import numpy as np
from jax import Array

from pmle.data.column import Column
from pmle.data.labels import lookup_key, positions
from pmle.dist import traits
from pmle.errors import DataError, ModelError, TypeMismatch, suggestion


class Text:
    """Text values that can be compared with a label, and refuse everything else."""

    __array_ufunc__ = None
    __hash__ = None  # type: ignore[assignment]

    def __init__(
        self,
        name: str,
        codes: Array | np.ndarray,
        levels: tuple[Hashable, ...],
        ordered: bool,
        column: Column | None = None,
    ) -> None:
        self._name, self._codes, self._levels, self._ordered = name, codes, levels, ordered
        self._column = column

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the column."""
        return self._codes.shape

    def __len__(self) -> int:
        return len(self._codes)

    def __getitem__(self, index: Any) -> "Text":
        return Text(self._name, self._codes[index], self._levels, self._ordered, self._column)

    def __eq__(self, other: object) -> Array:  # type: ignore[override]
        if isinstance(other, Text):
            code_of = {label: k for k, label in enumerate(self._levels)}
            recoded = jnp.array([code_of.get(label, -1) for label in other._levels])
            return self._codes == recoded[other._codes]
        if not isinstance(other := lookup_key(other), str | datetime.date):
            self._refuse()
        if other not in (known := positions(self._levels)):
            raise DataError(
                f"{self._name!r} has no level {other!r}. {suggestion(other, self._levels)} "
                "If it is a level that these data lack, list it in levels=."
            )
        return self._codes == known[other]

    def __ne__(self, other: object) -> Array:  # type: ignore[override]
        return ~(self == other)

    def isin(self, labels: Iterable[str]) -> Array:
        """Whether each value is one of these labels."""
        return jnp.any(jnp.stack([self == label for label in labels]), axis=0)

    def as_outcome(self, family: object) -> Array | np.ndarray:
        """The codes, for a family whose outcomes are these levels."""
        check_outcomes(self._name, family, self._levels, self._ordered, self._column)
        return self._codes

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        first = (*self._levels, "...")[0]
        if not isinstance(first, str):
            raise TypeMismatch(
                f"column {self._name!r} holds dates, which serve only as labels: convert it to "
                "numbers, such as days since the first"
            )
        raise TypeMismatch(
            f"{self._name!r} is text, not a number: compare it with a label (== {first!r}), or "
            f"index with .code({self._name!r}).{_why_text(self._column)}"
        )

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __neg__ = __abs__ = _refuse
    __truediv__ = __rtruediv__ = __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = _refuse
    __pow__ = __rpow__ = __matmul__ = __rmatmul__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse
    __bool__ = __int__ = __float__ = __index__ = __array__ = __jax_array__ = astype = _refuse


class UnknownText(Text):
    """The stand-in for a text column whose levels are not known."""

    def __eq__(self, other: object) -> Array:  # type: ignore[override]
        return self._codes == 0


def text_parts(text: Text) -> tuple[Array | np.ndarray, tuple[Hashable, ...]]:
    """The codes of some text, and the levels that they count."""
    return text._codes, text._levels


def _why_text(column: Column | None) -> str:
    return "" if column is None else column.why_text()


def check_outcomes(
    name: str, family: object, levels: Sequence[object], ordered: bool, column: Column | None = None
) -> None:
    """Refuse levels that cannot stand for the family's outcomes 0..K-1."""
    kind, called = traits.label_order(family), type(family).__name__
    if kind is None:
        raise DataError(
            f"column {name!r} is text (such as {levels[0]!r}), but a {called} describes numbers."
            f"{_why_text(column)}"
        )
    if kind == "ordered" and not ordered:
        raise ModelError(
            f"{name!r} is text, and a {called} needs the order of its levels: "
            f"pass levels={{{name!r}: {list(levels)!r}}}, lowest first.{_why_text(column)}"
        )
    outcomes = traits.outcomes(getattr(family, "emission", family))
    if outcomes is not None and (count := outcomes.stop) != len(levels):
        raise ModelError(
            f"{name!r} has {len(levels)} levels, but its {called} has {count} outcomes: "
            "list them all in levels="
        )
