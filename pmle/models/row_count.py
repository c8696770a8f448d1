"""The Poisson count of rows in an extended likelihood.

With n rows where nu are expected, the log-likelihood gains n log(nu) - nu. Each row carries one
log(nu) under its own weight, so the term stays right however the rows are folded, sampled or shared
out. The -nu counts once, as a prior does.
"""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from pmle.errors import ModelError
from pmle.models.tracing import checks
from pmle.models.tracing.operators import careful_operators
from pmle.models.tracing.traced import Traced, trace
from pmle.numerics.arrays import Params
from pmle.params.layout import Layout
from pmle.params.modules import restored

ExpectedRows = Callable[[Params], ArrayLike]

_MOST_DRAWN = 1e9
"""More rows than this would not fit in memory."""


def trace_expected_rows(layout: Layout, function: ExpectedRows) -> Traced:
    """The option `expected_rows` as a graph, whose result is NaN where it would be negative."""

    def expected_rows(params: Params) -> Array:
        with careful_operators():
            result = function(restored(params))
        if result is None or jnp.size(jnp.asarray(result)) != 1:
            found = "None" if result is None else f"shape {jnp.shape(jnp.asarray(result))}"
            raise ModelError(f"expected_rows must return one number, the total, not {found}")
        expected = jnp.asarray(result, float).reshape(())
        return jnp.where(expected >= 0, expected, jnp.nan)

    with checks.tracing("expected_rows"):
        return trace(expected_rows, layout.tree(np.zeros(layout.count)))


def require_positive(expected: float) -> None:
    """Raise if this value of `expected_rows`, at a start, is what makes the data impossible."""
    if not 0 < expected < np.inf:
        raise ModelError(
            f"expected_rows is {_described(expected)} at the start, but must be positive. Declare "
            "the yields with pmle.positive(), or give an init at which their total is."
        )


def _described(expected: float) -> str:
    return "negative or NaN" if np.isnan(expected) else f"{expected:g}"


def draw_counts(expected: float, rng: np.random.Generator, size: int) -> np.ndarray:
    """The numbers of rows in `size` new data sets."""
    if not 0 <= expected <= _MOST_DRAWN:
        raise ModelError(f"no count can be drawn, since expected_rows is {_described(expected)}")
    return rng.poisson(expected, size)
