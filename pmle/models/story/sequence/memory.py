"""Record `row.first`, `row.previous` and `row.carry` while a story is traced.

Each previous value is an input of the story's graph, and its next value is an output. A story reads
the first before it gives the second, so the input's type is at first a guess from the value for the
first row. The story is run again if the guess proves wrong.
"""

import datetime
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pmle.data.labels import Label, lookup_key
from pmle.data.text import Text, UnknownText, text_parts
from pmle.errors import ModelError, suggestion
from pmle.models.story.variables import FIRST
from pmle.models.tracing.reading import Input, Inputs
from pmle.numerics.arrays import PyTree


@dataclass(frozen=True)
class Kind:
    """The type of one carried array. Text is carried as its codes."""

    shape: tuple[int, ...]
    dtype: np.dtype
    levels: tuple[Hashable, ...] | None = None


Kinds = dict[str, Kind]
"""By carry. A carry is named as the story reads it, such as "row.previous('q')"."""


def _leaves(name: str, value: PyTree) -> dict[str, object]:
    """The arrays in a value by their carries' names. Tuples and dicts may hold several."""
    found = jax.tree.leaves_with_path(value, is_leaf=_is_one_value)
    return {f"row.previous({name!r}){jax.tree_util.keystr(path)}": leaf for path, leaf in found}


def _is_one_value(value: object) -> bool:
    return value is None or isinstance(value, list)


def _as_array(carry: str, value: object) -> Array:
    """Numbers as booleans, 64-bit integers or 64-bit floats."""
    try:
        array = jnp.asarray(value)
    except (TypeError, ValueError):
        raise ModelError(f"{carry} must be numbers, an array or a label, not {value!r}") from None
    kind = array.dtype.kind
    return array.astype(bool if kind == "b" else int if kind in "iu" else float)


class Memory:
    """What one run of a story reads from the row before, and leaves for the row after.

    `kinds` holds what earlier runs have found.
    """

    def __init__(self, inputs: Inputs, kinds: Kinds) -> None:
        self._inputs, self.kinds = inputs, dict(kinds)
        self.is_used = False
        self.read: dict[str, list[str]] = {}
        """For each name that is read as previous, its carries."""
        self.carried: dict[str, PyTree] = {}
        """The values given to `row.carry`."""

    def first(self) -> Array:
        """Whether the row is the first of its sequence."""
        self.is_used = True
        return self._inputs.get(Input(FIRST, "value"), jax.ShapeDtypeStruct((), bool))

    def previous(self, name: str, first: PyTree) -> PyTree:
        """The value in the row before, or `first`."""
        leaves = _leaves(name, first)
        if self.read.setdefault(name, list(leaves)) != list(leaves):
            raise ModelError(f"row.previous({name!r}, ...) is given first values of two structures")
        values = [self._previous(name, carry, leaf) for carry, leaf in leaves.items()]
        return jax.tree.unflatten(jax.tree.structure(first, is_leaf=_is_one_value), values)

    def _previous(self, name: str, carry: str, first: object) -> Array | Text:
        if isinstance(first, str | datetime.date | Text):
            return self._previous_text(name, carry, first)
        first = _as_array(carry, first)
        kind = self.kinds.setdefault(carry, Kind(first.shape, first.dtype))
        dtype = self._inputs.dtype(carry, jnp.promote_types(kind.dtype, first.dtype))
        self.kinds[carry] = Kind(_common_shape(carry, kind.shape, first.shape), dtype, kind.levels)
        return self._inputs.numeric(carry, self._unless_first(carry, first.astype(dtype)))

    def _previous_text(self, name: str, carry: str, first: Label | Text) -> Text:
        """Text whose levels are those of what is carried, and then any others of `first`."""
        codes, own = text_parts(first) if isinstance(first, Text) else (np.int64(0), (first,))
        kind = self.kinds.setdefault(carry, Kind(np.shape(codes), np.dtype(int), ()))
        if kind.levels is None:
            raise ModelError(f"{name!r} is a number, so its first value cannot be text")
        levels = tuple({lookup_key(label): label for label in (*kind.levels, *own)}.values())
        keys = list(map(lookup_key, levels))
        recoded = jnp.array([*(keys.index(lookup_key(label)) for label in own), 0])[codes]
        make = Text if kind.levels else UnknownText
        return make(name, self._unless_first(carry, recoded), levels or ("",), True)

    def _unless_first(self, carry: str, first: Array) -> Array:
        like = jax.ShapeDtypeStruct(self.kinds[carry].shape, self.kinds[carry].dtype)
        return jnp.where(self.first(), first, self._inputs.get(Input(carry, "value"), like))

    def carry(self, name: str, value: PyTree) -> None:
        """Leave a value for the next row."""
        if name in self.carried:
            raise ModelError(f"the story carries {name!r} twice")
        self.is_used, self.carried[name] = True, value

    def finish(
        self, is_known: Callable[[str], bool], value_of: Callable[[str], Array | Text]
    ) -> tuple[dict[str, Array], Kinds]:
        """Each carry's next value, and the kinds that another run should use.

        A name that is not carried must be known as a variable or a covariate.
        """
        values, kinds = {}, {}
        for name, carries in self.read.items():
            if not (name in self.carried or is_known(name)):
                hint = f" {suggestion(name, self.carried)}" if self.carried else ""
                raise ModelError(
                    f"{name!r} is read with row.previous but never set: the story does not carry "
                    f"or draw it, and the data have no such column.{hint}"
                )
            leaves = _leaves(name, self.carried[name] if name in self.carried else value_of(name))
            if list(leaves) != carries:
                raise ModelError(
                    f"{name!r} must have the same structure as its first value in row.previous: "
                    "both one array, or the same tuple or dict of them"
                )
            for carry, leaf in leaves.items():
                value, levels = text_parts(leaf) if isinstance(leaf, Text) else (leaf, None)
                value, old = _as_array(carry, value), self.kinds[carry]
                dtype = jnp.promote_types(old.dtype, value.dtype)
                shape = _common_shape(carry, old.shape, value.shape)
                kinds[carry] = replace(old, shape=shape, dtype=dtype, levels=levels)
                values[carry] = jnp.broadcast_to(value, shape).astype(dtype)
        return values, kinds


def _common_shape(carry: str, one: tuple[int, ...], other: tuple[int, ...]) -> tuple[int, ...]:
    """The shape of a carry. A single number may stand for an array of them."""
    if one and other and one != other:
        raise ModelError(f"{carry} must keep one shape in all the rows, but has {one} and {other}")
    return one or other
