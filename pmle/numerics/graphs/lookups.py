"""Write lookups in short axes as selections.

Under `vmap`, `q[k]` and `q.at[k].add(x)` become gathers and scatters, and so do their derivatives.
On a CPU each of those is a loop of its own, which is slow to compile and to run. A selection fuses
with the arithmetic around it.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from pmle.numerics.graphs.jaxprs import Graph, array_type
from pmle.numerics.graphs.rewriting import input_types

_LONGEST_AXIS = 8
"""A selection reads every entry of the axis, so longer ones are still looked up."""


def as_selection(equation: JaxprEqn) -> Graph | None:
    """A graph of selections that does what the equation does, if it is such a lookup."""
    if (rule := _RULES.get(equation.primitive.name)) is None:
        return None

    def select(*given: Array) -> Array | None:
        result = rule(equation, *given)
        return None if result is None else result.reshape(array_type(equation.outvars[0]).shape)

    graph = jax.make_jaxpr(select)(*input_types(equation))
    return graph if graph.out_avals else None


def _select(table: Array, starts: dict[int, Array], sizes: Sequence[int]) -> Array | None:
    """A slice that is one entry of some short axes, and all of the others."""
    shape = np.shape(table)
    axes = [axis for axis, size in enumerate(sizes) if size < shape[axis]]
    if any(sizes[axis] > 1 or shape[axis] > _LONGEST_AXIS or axis not in starts for axis in axes):
        return None
    for axis in axes:
        entries = [lax.index_in_dim(table, k, axis) for k in range(shape[axis])]
        table = entries[0]
        for k, entry in enumerate(entries[1:], 1):
            table = lax.select(starts[axis] >= k, entry, table)
    return table


def _dynamic_slice(equation: JaxprEqn, table: Array, *starts: Array) -> Array | None:
    return _select(table, dict(enumerate(starts)), equation.params["slice_sizes"])


def _gather(equation: JaxprEqn, table: Array, index: Array) -> Array | None:
    numbers, clips = equation.params["dimension_numbers"], lax.GatherScatterMode.CLIP
    is_one = np.size(index) == len(numbers.start_index_map) and not numbers.operand_batching_dims
    if not is_one or equation.params["mode"] not in (
        clips,
        lax.GatherScatterMode.PROMISE_IN_BOUNDS,
    ):
        return None
    starts = dict(zip(numbers.start_index_map, jnp.ravel(index), strict=True))
    return _select(table, starts, equation.params["slice_sizes"])


def _scatter(equation: JaxprEqn, table: Array, index: Array, update: Array) -> Array | None:
    numbers, shape = equation.params["dimension_numbers"], np.shape(table)
    axes = numbers.scatter_dims_to_operand_dims
    window = tuple(size for axis, size in enumerate(shape) if axis not in axes)
    is_one = np.size(index) == len(axes) > 0 and np.shape(update) == window
    drops = equation.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP
    if not (is_one and drops and max(shape[axis] for axis in axes) <= _LONGEST_AXIS):
        return None
    starts = zip(axes, jnp.ravel(index), strict=True)
    chosen = functools.reduce(jnp.logical_and, (np.indices(shape)[axis] == k for axis, k in starts))
    update = jnp.expand_dims(update, axes)
    return jnp.where(
        chosen, table + update if equation.primitive.name != "scatter" else update, table
    )


_RULES: dict[str, Callable[..., Array | None]] = {
    "dynamic_slice": _dynamic_slice,
    "gather": _gather,
    "scatter": _scatter,
    "scatter-add": _scatter,
}
