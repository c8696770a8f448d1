"""What a story needs from a distribution, be it pmle's or any other object with `log_prob`."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pmle.dist import Distribution, HiddenMarkov, traits
from pmle.errors import DataError, ModelError


class SparseRow(NamedTuple):
    """A vector's non-zero entries and their positions, padded with zeros."""

    positions: Any
    counts: Any

    def dense(self, size: int) -> Array:
        """The whole vector."""
        return jnp.zeros(size).at[self.positions.astype(jnp.uint32)].add(self.counts)


def value_shape(name: str, family: Any, column: tuple[int, ...] | None) -> tuple[int, ...]:
    """The shape of a row's value: the column's if there is one, which the family must fit."""
    if column is not None and isinstance(family, HiddenMarkov):
        if len(column) < family._support_ndim:
            raise DataError(f"a HiddenMarkov draws a whole sequence, so {name!r} needs one a row")
        return column
    own = tuple(getattr(family, "batch_shape", ()))
    own += (
        column[-1:] if column and _any_length(family) else tuple(getattr(family, "event_shape", ()))
    )
    if column is None:
        return own
    padded = (1,) * (len(own) - len(column)) + column
    if len(column) < traits.event_ndim(family) or any(
        a not in (1, b) for a, b in zip(own[::-1], padded[::-1], strict=False)
    ):
        raise DataError(
            f"a row of {name!r} has shape {column}, but its {type(family).__name__} describes "
            f"shape {own}"
        )
    return column


def _any_length(family: Any) -> bool:
    return isinstance(family, Distribution) and np.ndim(vars(family).get("alpha", [0])) == 0


def allows_partial(family: Any) -> bool:
    """Whether some elements of a value can be marginalised."""
    return not traits.event_ndim(family) or hasattr(family, "_log_prob_partial")


def method(family: Any, name: str) -> Any:
    """A method that censoring needs."""
    if not hasattr(family, name):
        raise ModelError(
            f"censoring needs {name}, which {type(family).__name__} lacks: use pmle.dist"
        )
    return getattr(family, name)


def term(family: Any, x: Array, seen: Any, flag: Any, upper: Any) -> Array:
    """The log-likelihood of what is known about one value. `seen` is None if all of it is."""
    if (
        seen is not None
        and not seen.ndim
        and not traits.event_ndim(family)
        and isinstance(family, Distribution)
    ):
        # An unseen value is a stand-in, whose derivatives may be NaN. This keeps them out.
        family = jax.tree.map(
            lambda a: jnp.where(seen, a, jax.lax.stop_gradient(a)), family._as_arrays()
        )
    if seen is not None and seen.ndim and traits.event_ndim(family):
        return family._log_prob_partial(x, seen).sum()
    if upper is not None:
        exact = x == upper
        between = method(family, "log_prob_between")(jnp.where(exact, -jnp.inf, x), upper)
        value = jnp.where(exact, _exact(family, x, exact), between)
    elif flag is not None:
        value = jnp.where(flag == 1, method(family, "log_sf")(x), _exact(family, x, flag == 0))
        value = jnp.where((flag == 0) | (flag == 1), value, jnp.nan)
    else:
        value = traits.log_prob(family, x)
    return (value if seen is None else jnp.where(seen, value, 0.0)).sum()


def _exact(family: Any, x: Array, wanted: Array) -> Array:
    """`log_prob` where it is wanted. An open end elsewhere is kept away from its formula."""
    return traits.log_prob(family, jnp.where(wanted | jnp.isfinite(x), x, jnp.nan))


def sparse_term(family: Any, row: SparseRow, size: int) -> Array:
    """The log-likelihood of a sparse vector, with work only for its non-zero entries."""
    if hasattr(family, "_log_prob_sparse"):
        return family._log_prob_sparse(*row)
    if traits.event_ndim(family) or not isinstance(family, Distribution):
        return traits.log_prob(family, row.dense(size)).sum()
    family = family._broadcast((size,))
    zeros = family.log_prob(0.0)
    possible = jnp.where(jnp.isneginf(zeros), 0.0, zeros)
    at = row.positions.astype(jnp.uint32)
    own = jax.tree.map(lambda argument: argument[at], family).log_prob(row.counts) - possible[at]
    # An entry that cannot be 0 must be among the row's own.
    unmet = jnp.isneginf(zeros).sum() - (jnp.isneginf(zeros)[at] & (row.counts != 0)).sum()
    return jnp.where(
        unmet > 0, -jnp.inf, possible.sum() + jnp.where(row.counts != 0, own, 0.0).sum()
    )


def sample(name: str, family: Any, key: Array, shape: tuple[int, ...]) -> Array:
    """One value of this shape."""
    if not hasattr(family, "sample"):
        raise ModelError(
            f"{name!r} cannot be sampled: {type(family).__name__} has no sample method"
        )
    if isinstance(family, HiddenMarkov) and family._length(None) is None:
        return family.sample(key, shape[: len(shape) - family.emission._support_ndim])
    batch = shape[: len(shape) - traits.event_ndim(family)]
    own = tuple(getattr(family, "batch_shape", ()))
    if (
        isinstance(family, Distribution)
        and len(own) <= len(batch)
        and not isinstance(family, HiddenMarkov)
    ):
        return (family if own == batch else family._broadcast(batch)).sample(key)
    return family.sample(key, batch[: max(len(batch) - len(own), 0)]).reshape(shape)
