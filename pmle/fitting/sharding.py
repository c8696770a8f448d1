"""Deal chunks of units out to devices, and run a function on all the shares at once."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from pmle.models.bound import Part
from pmle.models.pieces import bucket

AXIS = "units"
SPLIT, WHOLE = PartitionSpec(AXIS), PartitionSpec()


def mesh_of(devices: Sequence[Any]) -> Mesh:
    """The devices in a line."""
    return Mesh(np.array(devices), (AXIS,))


def spread(arrays: Any, mesh: Mesh) -> Any:
    """Arrays on the devices, split along axis 0."""
    return jax.device_put(arrays, NamedSharding(mesh, SPLIT))


def dealt(part: Part, mesh: Mesh) -> Part:
    """A part with a first axis of devices, each with its own share of the chunks."""
    body, count = Part(part.arrays, part.weights), 1 if part.chunks is None else int(part.chunks)
    if part.chunks is None:
        body = jax.tree.map(lambda own: np.asarray(own)[None], body)
    places = np.arange(mesh.size * bucket(-(-count // mesh.size))).reshape(-1, mesh.size).T
    shares = jax.tree.map(lambda own: own[places % count], body)
    return spread(shares._replace(chunks=(places < count).sum(axis=1)), mesh)


def on_each(function: Callable[..., Any], mesh: Mesh, given: Any, result: Any) -> Any:
    """`function` on each device, where `given` and `result` say what is split."""
    return jax.shard_map(function, mesh=mesh, in_specs=given, out_specs=result, check_vma=False)
