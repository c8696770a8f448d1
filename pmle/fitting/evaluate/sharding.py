"""Deal chunks of units out to devices, and run a function on all the shares at once."""

from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from pmle.models.pieces import bucket
from pmle.models.problem import Part
from pmle.numerics.arrays import PyTree

AXIS = "units"
SPLIT, WHOLE = PartitionSpec(AXIS), PartitionSpec()


def mesh_of(devices: Sequence[jax.Device]) -> Mesh:
    """The devices in a line."""
    return Mesh(np.array(devices), (AXIS,))


def spread(arrays: PyTree, mesh: Mesh) -> PyTree:
    """Arrays on the devices, split along axis 0."""
    return jax.device_put(arrays, NamedSharding(mesh, SPLIT))


def dealt(part: Part, mesh: Mesh) -> Part:
    """A part with a first axis of devices, each with its own share of the chunks."""
    body, count = Part(part.arrays, part.weights), 1 if part.chunks is None else int(part.chunks)
    if part.chunks is None:
        body = jax.tree.map(lambda array: np.asarray(array)[None], body)
    places = np.arange(mesh.size * bucket(-(-count // mesh.size))).reshape(-1, mesh.size).T
    shares = jax.tree.map(lambda array: array[places % count], body)
    return spread(shares._replace(chunks=(places < count).sum(axis=1)), mesh)


def on_each(
    function: Callable[..., PyTree], mesh: Mesh, given: PyTree, result: PyTree
) -> Callable[..., PyTree]:
    """`function` on each device, where `given` and `result` say what is split."""
    return jax.shard_map(function, mesh=mesh, in_specs=given, out_specs=result, check_vma=False)
