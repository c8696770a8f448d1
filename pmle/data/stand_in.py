"""Columns whose values JAX is tracing, so that only their shapes and types are known."""

import functools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pmle.data.column import Column
from pmle.data.dataset import BARE, Dataset, View
from pmle.data.labels import are_numbers
from pmle.data.nesting import flattened
from pmle.errors import DataError, ModelError, listing
from pmle.numerics.arrays import EitherArray

_LARGEST_WHOLE = 2**30
"""Arithmetic on traced whole numbers is checked for overflow as if they ranged up to this.
JAX computes an index in 32 bits, so a wider range would refuse every index."""


def is_traced(tree: object) -> bool:
    """Whether it holds a value that JAX is tracing."""
    if isinstance(tree, Mapping):
        return any(map(is_traced, tree.values()))
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


@dataclass(frozen=True, eq=False, kw_only=True)
class StandIn(Column):
    """A column with made-up `values`, on which a model is traced in place of the `actual` ones."""

    actual: EitherArray

    @staticmethod
    def of(name: Any, actual: EitherArray) -> "StandIn":
        """The stand-in for an array."""
        if jnp.issubdtype(actual.dtype, jnp.floating):
            values: np.ndarray = np.zeros(actual.shape)
        elif jnp.issubdtype(actual.dtype, jnp.integer):
            values = np.resize([-_LARGEST_WHOLE, _LARGEST_WHOLE], actual.shape)
        elif actual.dtype == bool:
            values = np.zeros(actual.shape, bool)
        else:
            raise DataError(f"column {name!r} has type {actual.dtype}: convert it to real numbers")
        return StandIn(name, values, actual=actual.astype(values.dtype))

    def refuse(self, needed: str, remedy: str = "") -> NoReturn:
        """Raise, because the model's very structure depends on this column's values."""
        if isinstance(self.actual, np.ndarray):
            cell = tuple(np.argwhere(np.isnan(self.actual))[0])
            raise DataError(f"{Column(self.name, self.actual).describe(cell)}, but {needed}")
        raise ModelError(
            f"column {self.name!r} is traced, but {needed}. Close over it as a NumPy array, in "
            f"place of passing it through jit or vmap{remedy}."
        )

    @functools.cached_property
    def levels(self) -> tuple[Any, ...]:
        if self.kind == "b":
            return False, True
        self.refuse(
            "its levels must be known", "; or give levels=, or a fit of this model as init="
        )

    def codes(self, levels: Sequence[object]) -> np.ndarray:
        return np.zeros(self.values.shape, int)

    def actual_codes(self, levels: Sequence[Any]) -> Array:
        """Each actual value's position among the levels, or -1 if it is none of them."""
        if not are_numbers(levels):
            self.refuse(f"its levels are {listing(map(repr, levels))}")
        order = np.argsort(labels := np.array(levels))
        places = jnp.asarray(order)[jnp.searchsorted(labels[order], self.actual)]
        return jnp.where(jnp.asarray(labels)[places] == self.actual, places, -1)

    def is_in_range(self) -> Array:
        """Whether any whole numbers are small enough for the check on overflow to have held."""
        return jnp.all(jnp.abs(self.actual) <= _LARGEST_WHOLE if self.kind == "i" else True)


def with_stand_ins(arrays: object, order: Sequence[Hashable] = ()) -> Dataset:
    """The data with a `StandIn` for each column of numbers that is traced or has a NaN.

    A NaN is then no missing cell, so that a result does not depend on whether it was traced.
    JAX sorts a dict's keys, so the columns are put back in the `order` given, if it has them all.
    """

    def given(name: Hashable, source: Any) -> object:
        return StandIn.of(name, jnp.asarray(source)) if is_traced(source) else source

    if isinstance(arrays, Mapping):
        columns = flattened(arrays)
        names = [name for name in order if name in columns]
        names = names if len(names) == len(columns) else list(columns)
        data = Dataset({name: given(name, columns[name]) for name in names})
    else:
        data = Dataset(given(BARE, arrays))

    def read(name: Hashable) -> Column:
        column = data[name]
        return column if column.text or column.missing is None else StandIn.of(name, column.values)

    return View(data, read)
