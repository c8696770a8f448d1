"""Under `vmap`, have a CPU take an iterative function's cases a few at a time.

A batched loop runs until its slowest case has finished, and its arrays outgrow the cache.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_batching import custom_vmap, sequential_vmap

from pmle.numerics.arrays import PyTree
from pmle.numerics.compiling import guarded, on_cpu
from pmle.numerics.settings import pmle_settings


def in_turns(function: Callable[..., PyTree], at_once: int) -> Callable[..., PyTree]:
    """The same function, which `vmap` gives at most this many cases at once on a CPU."""
    if not on_cpu():
        return guarded(function)
    batched = custom_vmap(guarded(function))

    @batched.def_vmap
    @pmle_settings()
    def _(count: int, is_mapped: PyTree, *arguments: PyTree) -> tuple[PyTree, PyTree]:
        leaves, structure = jax.tree.flatten(arguments)
        marks, turns = jax.tree.leaves(is_mapped), -(-count // at_once)
        # The last turn is filled up with repeats, since a shorter one would be compiled separately.
        width = -(-count // max(turns, 1))

        @sequential_vmap
        def every_case(leaves: list[Array]) -> PyTree:
            def one(k: Array) -> PyTree:
                own = (leaf[k] if mark else leaf for leaf, mark in zip(leaves, marks, strict=True))
                return function(*jax.tree.unflatten(structure, own))

            cases = jnp.minimum(jnp.arange(turns * width), count - 1).reshape(turns, width)
            results = jax.lax.map(guarded(jax.vmap(one)), cases)
            return jax.tree.map(lambda r: r.reshape(turns * width, *r.shape[2:])[:count], results)

        results = every_case(leaves)
        return results, jax.tree.map(lambda _: True, results)

    return batched
