"""Sum and broadcast values between the nested groupings of one chunk.

For a random intercept with the indicator matrix Z, `down` multiplies by Z and `up` by Z'.
"""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from pmle.latents.groups import ROW


class Tree:
    """One chunk's groupings, as JAX arrays. All values have the groups on their first axis.

    By each grouping's key, `chunk["used"]` says which groups are real and not padding,
    `chunk["group"]` gives each row's group, and `chunk["first"]` gives each group's first row.
    """

    def __init__(self, chunk: Mapping[str, Mapping[str, Array]]) -> None:
        self.used, self._group, self._first = chunk["used"], chunk["group"], chunk["first"]

    def parents(self, finer: str, coarser: str) -> Array:
        """The group of the coarser grouping that each group of the finer lies in."""
        of_rows = self._group[coarser]
        return of_rows if finer == ROW else self.first(of_rows, finer)

    def first(self, values: Array, key: str) -> Array:
        """From one value for each row, the value at each group's first row."""
        return values if key == ROW else take(values, self._first[key])

    def masked(self, values: Array, key: str, other: ArrayLike = 0.0) -> Array:
        """The values, with `other` in place of those of the padding."""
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
        return values if finer == coarser else take(values, self.parents(finer, coarser))


def take(values: Array, index: Array) -> Array:
    """`values[index]`, for an index that is known to be in range."""
    return jnp.asarray(values).at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def select(which: Array, chosen: Array, other: ArrayLike) -> Array:
    """Like `jnp.where`, but the condition is aligned with the leading axes."""
    return jnp.where(which.reshape(which.shape + (1,) * (chosen.ndim - which.ndim)), chosen, other)
