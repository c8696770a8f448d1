"""The JAX settings that pmle works under, whatever the user's are. All are local to a thread."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import jax
import numpy as np

Item = TypeVar("Item")
Result = TypeVar("Result")


@contextlib.contextmanager
def without_debug_checks() -> Iterator[None]:
    """Turn off the checks with which users debug their own code.

    pmle's formulas broadcast and promote types freely, keep NaN and infinity in branches that are
    not taken, and are tried on purpose at points where they are not finite.
    """
    with (
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
        jax.debug_nans(False),
        jax.debug_infs(False),
    ):
        yield


@contextlib.contextmanager
def pmle_settings() -> Iterator[None]:
    """Compiled float64, in which the same seed always gives the same draws.

    Under `vmap`, only the threefry generator gives equal keys equal draws. Rows that share a
    latent rely on that.
    """
    with (
        without_debug_checks(),
        jax.enable_x64(),
        jax.disable_jit(False),
        jax.default_prng_impl("threefry2x32"),
        jax.transfer_guard("allow"),
    ):
        yield


def in_threads(function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """The results in order, as NumPy. One XLA loop uses one core, so several run side by side."""
    device = jax.config.jax_default_device  # type: ignore[attr-defined]

    def run(item: Item) -> Result:
        with pmle_settings(), jax.default_device(device):
            return jax.tree.map(np.asarray, function(item))

    pool = ThreadPoolExecutor(
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    )
    try:
        return list(pool.map(run, items))
    finally:
        pool.shutdown(cancel_futures=True)
