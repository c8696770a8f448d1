"""Standard sizes for padded pieces of data, and the way back from pieces to one array."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from pmle.models.problem import Part, Piece
from pmle.numerics.arrays import PyTree

_LEAST_SIZE = 8
"""A chunk has room for at least this many groups of each grouping."""
_SIZE_STEPS = 16
"""A larger size is rounded up to a multiple of the next power of two, divided by this."""


def bucket(count: int, least: int = 1) -> int:
    """The next power of two."""
    return max(least, 1 << max(int(count) - 1, 0).bit_length())


def padded_size(count: int, small: int = 1024) -> int:
    """The next standard size: a power of two up to `small`, and beyond that at most 1/8 more."""
    step = bucket(count, _LEAST_SIZE) // (1 if count <= small else _SIZE_STEPS)
    return math.ceil(count / step) * step


def next_fit(sizes: np.ndarray, most_rows: int) -> np.ndarray:
    """Each unit's chunk, by next-fit bin packing: a chunk ends when the next unit does not fit.

    `sizes` gives each unit's rows. The limit is raised if the largest unit needs that.
    """
    total, room, ends = np.append(0, np.cumsum(sizes)), max(most_rows, sizes.max()), [0]
    while ends[-1] < len(sizes):
        ends.append(int(total.searchsorted(total[ends[-1]] + room, "right")) - 1)
    return np.repeat(np.arange(len(ends) - 1), np.diff(ends))


def over_chunks(function: Callable[[PyTree], PyTree], part: Part) -> PyTree:
    """`function(arrays of a chunk)` for all of a piece, in JAX, with the chunks end to end."""
    # `vmap` needs an array from which to count the rows, also if the model reads no column.
    arrays = part.arrays | {"": part.weights}
    if part.chunks is None:
        return function(arrays)
    results = jax.lax.map(function, arrays)
    return jax.tree.map(
        lambda array: array.reshape((array.shape[0] * array.shape[1], *array.shape[2:])), results
    )


def over_used_chunks(function: Callable[[PyTree], PyTree], part: Part) -> PyTree:
    """Like `over_chunks`, for a costly function. Chunks that are all padding give zeros."""
    function = jax.jit(function)

    def if_used(arrays: PyTree) -> PyTree:
        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(function, arrays))
        return jax.lax.cond(arrays[""].any(), function, lambda _: zeros, arrays)

    return over_chunks(function if part.chunks is None else if_used, part)


def gather(pieces: list[Piece], function: Callable[[Part], PyTree]) -> PyTree:
    """The results of `function` for each piece, put in order. A place of -1 is padding."""

    def unpadded(places: range | np.ndarray, part: Part) -> PyTree:
        return jax.tree.map(lambda result: np.asarray(result)[: len(places)], function(part))

    results = [unpadded(*piece) for piece in pieces]
    joined = jax.tree.map(lambda *each: np.concatenate(each), *results)
    if isinstance(pieces[0][0], range):
        return joined
    places = np.concatenate([places for places, _ in pieces])
    order = np.argsort(places)[np.count_nonzero(places < 0) :]
    return jax.tree.map(lambda result: result[order], joined)
