"""Text inside a traced model. JAX cannot hold it, and would call every comparison False."""

from collections.abc import Iterable
from typing import Any, NoReturn

import jax.numpy as jnp
from jax import Array

from pmle.errors import DataError, ModelError, suggestion


class Text:
    """Text values that can be compared with a label, and refuse everything else."""

    __array_ufunc__ = None
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, name: str, codes: Any, levels: tuple[Any, ...], ordered: bool) -> None:
        self._name, self._codes, self._levels, self._ordered = name, codes, levels, ordered

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the column."""
        return self._codes.shape

    def __len__(self) -> int:
        return len(self._codes)

    def __getitem__(self, index: Any) -> "Text":
        return Text(self._name, self._codes[index], self._levels, self._ordered)

    def __eq__(self, other: object) -> Array:  # type: ignore[override]
        if isinstance(other, Text):
            own = {label: k for k, label in enumerate(self._levels)}
            return self._codes == jnp.array([own.get(v, -1) for v in other._levels])[other._codes]
        if not isinstance(other, str):
            self._refuse()
        if other not in self._levels:
            raise DataError(
                f"{self._name!r} has no level {other!r}. {suggestion(other, self._levels)} "
                "If it is a level that these data lack, list it in levels=."
            )
        return self._codes == self._levels.index(other)

    def __ne__(self, other: object) -> Array:  # type: ignore[override]
        return ~(self == other)

    def isin(self, labels: Iterable[str]) -> Array:
        """Whether each value is one of these labels."""
        return jnp.any(jnp.stack([self == label for label in labels]), axis=0)

    def as_outcome(self, family: Any) -> Any:
        """The codes, for a family whose outcomes are these levels."""
        check_outcomes(self._name, family, self._levels, self._ordered)
        return self._codes

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise ModelError(
            f"{self._name!r} is text, not a number: compare it with a label "
            f"(== {(*self._levels, '...')[0]!r}), or index with .code({self._name!r})"
        )

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __neg__ = __abs__ = _refuse
    __truediv__ = __rtruediv__ = __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = _refuse
    __pow__ = __rpow__ = __matmul__ = __rmatmul__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse
    __bool__ = __int__ = __float__ = __index__ = __array__ = __jax_array__ = astype = _refuse


def check_outcomes(name: str, family: Any, levels: tuple[Any, ...], ordered: bool) -> None:
    """Refuse levels that cannot stand for the family's outcomes 0..K-1."""
    kind, called = getattr(family, "_outcomes", None), type(family).__name__
    if kind is None:
        raise DataError(
            f"column {name!r} is text (such as {levels[0]!r}), but a {called} describes numbers"
        )
    if kind == "ordered" and not ordered:
        raise ModelError(
            f"{name!r} is text, and a {called} needs the order of its levels: "
            f"pass levels={{{name!r}: {list(levels)!r}}}, lowest first"
        )
    count = getattr(family, "emission", family).support.high + 1
    if isinstance(count, int) and count != len(levels):
        raise ModelError(
            f"{name!r} has {len(levels)} levels, but its {called} has {count} outcomes: "
            "list them all in levels="
        )
