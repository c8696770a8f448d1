"""Types and helpers for formulas that run both in NumPy and in compiled JAX code."""

from types import ModuleType
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

PyTree = Any
"""Any nesting of containers and arrays that `jax.tree` can traverse."""

Params = dict[str, Any]
"""A model's parameters by name. Each entry is a leaf or a further nesting of parameters."""

EitherArray = np.ndarray | jax.Array
"""A NumPy or JAX array."""

Scalar = float | EitherArray
"""A single number, which may be held in an array with no axes."""

ArrayT = TypeVar("ArrayT", np.ndarray, jax.Array)
"""A NumPy or JAX array, where the result is of the same kind as the input."""


def namespace(array: object) -> ModuleType:
    """Return `jax.numpy` for a JAX array, and `numpy` for anything else."""
    return np if type(array) is np.ndarray or not isinstance(array, jax.Array) else jnp


def surely(condition: ArrayLike) -> bool:
    """Whether a scalar condition is known to hold now, so that a formula can take a shortcut."""
    return condition is np.True_


def choose(condition: ArrayLike, chosen: PyTree, otherwise: PyTree) -> PyTree:
    """Select one of two pytrees by a scalar condition, which may be traced."""
    if type(condition) is not np.bool_ and isinstance(condition, jax.Array):
        return jax.tree.map(lambda a, b: jnp.where(condition, a, b), chosen, otherwise)
    return chosen if condition else otherwise
