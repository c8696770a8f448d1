"""Correct the operators that silently give a wrong answer in a model.

In JAX, booleans add as a logical OR, `~` turns a flag that is stored as 0 or 1 into -1 or -2, a
number compared with text is plain False, and `b[2]` of two entries is `b[1]`. These mistakes cannot
all be seen in the graph, and a wrapper around the values could not be used as an index or given to
`lax`. So the operators of JAX's tracers are wrapped. They act differently only in the thread that
traces a model, while it does, and never for JAX's own code.
"""

import contextlib
import contextvars
import functools
import sys
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pmle.errors import TypeMismatch, listing

Operator = Callable[..., object]


@dataclass
class Operands:
    """The values that the operators treat specially, by `id`. Holding them keeps the ids unique."""

    columns: dict[int, tuple[object, object]] = field(default_factory=dict)
    """Numeric columns, with their names."""
    guessing: bool = False
    """Whether a number stands in for a column that the data lack, which may be text."""
    counts: dict[int, object] = field(default_factory=dict)
    """Sums of booleans, which still serve as flags: true if any of their terms is."""
    negated: dict[int, tuple[object, object]] = field(default_factory=dict)
    """Each result of `~` on whole numbers, with the one that flips all their bits."""


_current: contextvars.ContextVar[Operands | None] = contextvars.ContextVar("operands", default=None)


@contextlib.contextmanager
def careful_operators() -> Iterator[Operands]:
    """Within this, the operators of traced values are corrected."""
    _install()
    token = _current.set(operands := Operands())
    try:
        yield operands
    finally:
        _current.reset(token)


def as_flag(value: Any) -> Any:
    """A sum of booleans as a boolean. Any other value stays as it is."""
    operands = _current.get()
    return value != 0 if operands is not None and id(value) in operands.counts else value


def _is_boolean(value: object) -> bool:
    return isinstance(value, bool) or getattr(value, "dtype", None) == np.bool_


def _are_flags(operands: Operands, *values: object) -> bool:
    """Whether each value is a boolean or a sum of booleans."""
    return all(_is_boolean(value) or id(value) in operands.counts for value in values)


def _arithmetic(operands: Operands, operator: Operator, first: Array, *rest: object) -> object:
    logical = _are_flags(operands, first, *rest)
    result = operator(first.astype(int) if logical else first, *rest)
    if logical:
        operands.counts[id(result)] = result
    return result


def _product(operands: Operands, operator: Operator, *values: Array) -> object:
    if all(map(_is_boolean, values)):
        return operator(*values)
    return _arithmetic(operands, operator, *values)


def _logical(operands: Operands, operator: Operator, first: Array, *rest: object) -> object:
    if not _are_flags(operands, first, *rest):
        return operator(first, *rest)
    return operator(as_flag(first), *map(as_flag, rest))


def _negation(operands: Operands, operator: Operator, value: Array) -> object:
    """`~`, which takes the whole numbers 0 and 1 for False and True."""
    flipped = _logical(operands, operator, value)
    if _are_flags(operands, value):
        return flipped
    result = jnp.where(value >> 1 == 0, value ^ 1, cast(Array, flipped))
    operands.negated[id(result)] = result, flipped
    return result


def _conjunction(operands: Operands, operator: Operator, *values: Array) -> object:
    """`&`. In `bits & ~mask` all the bits of the mask are flipped, whatever its value."""
    negated = [operands.negated.get(id(value)) for value in values]
    if negated.count(None) == 1 and not any(_are_flags(operands, value) for value in values):
        return operator(*(pair[1] if pair else v for v, pair in zip(values, negated, strict=True)))
    return _logical(operands, operator, *values)


def _comparison(operands: Operands, operator: Operator, value: Array, other: object) -> object:
    known = [operands.columns[id(value)]] if id(value) in operands.columns else []
    if not (isinstance(other, str) and (known or (operands.columns and not operands.guessing))):
        return operator(value, other)
    names = dict.fromkeys(repr(name) for _, name in known or operands.columns.values())
    what = f"column {listing(names)}" if known else f"a value computed from {listing(names)}"
    raise TypeMismatch(
        f"{what} holds numbers, but is compared with the text {other!r}, which no number equals. "
        "Compare it with a number, or give the column as text."
    )


def _lookup(operands: Operands, operator: Operator, value: Array, index: object) -> object:
    """`value[index]`, where a whole number past the end raises NumPy's `IndexError`."""
    result, entries = operator(value, index), index if isinstance(index, tuple) else (index,)
    if not any(map(_is_boolean, entries)):
        plain = (int, np.integer, types.NoneType, types.EllipsisType)
        stand_in = np.broadcast_to(0, value.shape)
        stand_in[tuple(entry if isinstance(entry, plain) else slice(None) for entry in entries)]
    return result


@functools.cache
def _install() -> None:
    def wrap(name: str, careful: Operator) -> None:
        operator = getattr(jax.core.Tracer, name)

        def method(*values: Array) -> object:
            operands = _current.get()
            if operands is None or sys._getframe(1).f_globals.get("__name__", "")[:4] == "jax.":
                return operator(*values)
            return careful(operands, operator, *values)

        setattr(jax.core.Tracer, name, method)

    replacements: dict[tuple[str, ...], Operator] = {
        ("add", "radd", "sub", "rsub", "matmul", "rmatmul", "neg"): _arithmetic,
        ("mul", "rmul"): _product,
        ("and", "rand"): _conjunction,
        ("or", "ror", "xor", "rxor"): _logical,
        ("invert",): _negation,
        ("getitem",): _lookup,
        ("eq", "ne"): _comparison,
    }
    for names, careful in replacements.items():
        for name in names:
            wrap(f"__{name}__", careful)
