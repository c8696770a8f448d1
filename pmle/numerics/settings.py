"""The JAX settings that pmle works under, whatever the user's are. All are local to a thread."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import jax
import numpy as np

from pmle.errors import ModelError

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
    """Work in compiled float64, with a generator for which a seed always gives the same draws.

    Under `vmap`, only the threefry generator gives equal draws for equal keys. Rows that share a
    latent variable rely on that.
    """
    with (
        without_debug_checks(),
        jax.enable_x64(),
        jax.disable_jit(False),
        jax.default_prng_impl("threefry2x32"),
        jax.transfer_guard("allow"),
    ):
        yield


def require_x64(what: str) -> None:
    """Raise unless the caller works in 64 bits, as code that shares its traces with pmle must."""
    if jax.dtypes.canonicalize_dtype(float) != np.float64:
        raise ModelError(
            f'{what} needs JAX\'s 64-bit mode: call jax.config.update("jax_enable_x64", True) at '
            "the start of the program"
        )


def in_threads(function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """Map a function over the items in a thread pool, and return NumPy results in order.

    A compiled XLA loop uses only one core, so running several at once saves time.
    """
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
