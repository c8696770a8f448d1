"""Move values among the groupings of one chunk of rows."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pmle.latents.groups import ROW


class Tree:
    """One chunk's groupings, in JAX. Values have the groups on axis 0."""

    def __init__(self, chunk: Mapping[str, Any]) -> None:
        self.used, self._group, self._first = chunk["used"], chunk["group"], chunk["first"]

    def parents(self, finer: str, coarser: str) -> Array:
        """The group of the coarser grouping that each group of the finer lies in."""
        own = self._group[coarser]
        return own if finer == ROW else self.first(own, finer)

    def first(self, values: Array, key: str) -> Array:
        """Values a row, at each group's first row."""
        return values if key == ROW else _take(values, self._first[key])

    def masked(self, values: Array, key: str, other: Any = 0.0) -> Array:
        """The values, with another in each place that is padding."""
        return select(self.used[key], values, other)

    def up(self, values: Array, finer: str, coarser: str) -> Array:
        """The sum within each group of the coarser grouping."""
        values = self.masked(values, finer)
        if finer == coarser:
            return values
        parents, count = self.parents(finer, coarser), len(self.used[coarser])
        return jax.ops.segment_sum(values, parents, count, mode="promise_in_bounds")

    def down(self, values: Array, coarser: str, finer: str) -> Array:
        """Each group's value, for each group of the finer grouping within it."""
        return values if finer == coarser else _take(values, self.parents(finer, coarser))


def _take(values: Array, index: Array) -> Array:
    return jnp.asarray(values).at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def select(which: Array, chosen: Any, other: Any) -> Array:
    """`where`, with the condition on the leading axes."""
    return jnp.where(which.reshape(which.shape + (1,) * (chosen.ndim - which.ndim)), chosen, other)
