"""For formulas that serve both NumPy on the host and JAX inside compiled code."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def namespace(array: Any) -> Any:
    """`numpy` or `jax.numpy`, whichever the array belongs to."""
    return jnp if isinstance(array, jax.Array) else np


def choose(condition: Any, chosen: Any, otherwise: Any) -> Any:
    """One of two pytrees, by a scalar condition that may be traced."""
    if isinstance(condition, jax.Array):
        return jax.tree.map(lambda a, b: jnp.where(condition, a, b), chosen, otherwise)
    return chosen if condition else otherwise
