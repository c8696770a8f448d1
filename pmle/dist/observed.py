"""The log-likelihood of a value that may be censored, partly missing or sparse, and sampling one.

This is all that a story needs from a distribution, be it pmle's or any object with `log_prob`.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pmle.dist import Distribution, HiddenMarkov, Multinomial, traits
from pmle.dist.traits import HasLogProb
from pmle.errors import DataError, ModelError
from pmle.numerics.arrays import EitherArray


class SparseRow(NamedTuple):
    """A vector's non-zero entries and their positions, padded with zeros."""

    positions: EitherArray
    counts: EitherArray

    def dense(self, size: int) -> Array:
        """The whole vector."""
        return jnp.zeros(size).at[self.positions.astype(jnp.uint32)].add(self.counts)


class PooledCounts(NamedTuple):
    """What a Multinomial's average log-likelihood needs to know about many vectors of counts."""

    mean: EitherArray
    log_coefficient: EitherArray
    """The average log of the multinomial coefficient."""
    total: EitherArray
    """The sum of each vector, or NaN if those differ."""


def value_shape(name: str, family: HasLogProb, column: tuple[int, ...] | None) -> tuple[int, ...]:
    """The shape of a row's value: the column's if there is one, which the family must fit."""
    if column is not None and isinstance(family, HiddenMarkov):
        if len(column) < family._support_ndim:
            raise DataError(f"a HiddenMarkov draws a whole sequence, so {name!r} needs one a row")
        return column
    event = column[-1:] if column and _any_length(family) else getattr(family, "event_shape", ())
    described = (*getattr(family, "batch_shape", ()), *event)
    if column is None:
        return described
    sizes = itertools.zip_longest(described[::-1], column[::-1], fillvalue=1)
    if len(column) < traits.event_ndim(family) or any(a not in (1, b) for a, b in sizes):
        raise DataError(
            f"a row of {name!r} has shape {column}, but its {type(family).__name__} describes "
            f"shape {described}"
        )
    return column


def _any_length(family: HasLogProb) -> bool:
    """Whether it is a Dirichlet with a single `alpha`, which suits vectors of any length."""
    return isinstance(family, Distribution) and np.ndim(vars(family).get("alpha", [0])) == 0


def allows_partial(family: HasLogProb) -> bool:
    """Whether some elements of a value can be marginalised."""
    return not traits.event_ndim(family) or hasattr(family, "_log_prob_partial")


def method(family: HasLogProb, name: str) -> Callable[..., Array]:
    """A method that censoring needs."""
    if not hasattr(family, name):
        raise ModelError(
            f"censoring needs {name}, which {type(family).__name__} lacks: use pmle.dist"
        )
    return getattr(family, name)


def term(
    family: HasLogProb, x: Array, seen: Array | None, flag: Array | None, upper: Array | None
) -> Array:
    """The log-likelihood of what is known about one value.

    `seen` marks the elements that are observed, and is None if all are. Where `flag` is 1 the value
    is censored on the right, and with `upper` it lies between x and that.
    """
    is_scalar = seen is not None and not seen.ndim and not traits.event_ndim(family)
    if seen is not None and is_scalar and isinstance(family, Distribution):
        # An unseen value is a stand-in, whose derivatives may be NaN. This keeps them out.
        family = jax.tree.map(
            lambda a: jnp.where(seen, a, jax.lax.stop_gradient(a)), family._as_arrays()
        )
    if seen is not None and seen.ndim and traits.event_ndim(family):
        return method(family, "_log_prob_partial")(x, seen).sum()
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


def _exact(family: HasLogProb, x: Array, wanted: Array) -> Array:
    """`log_prob` where it is wanted. An open end elsewhere is kept away from its formula."""
    return traits.log_prob(family, jnp.where(wanted | jnp.isfinite(x), x, jnp.nan))


def pooled_term(family: HasLogProb, pooled: PooledCounts) -> Array:
    """The average log-likelihood of the vectors in a pool."""
    assert isinstance(family, Multinomial)
    return family._log_prob_pooled(*pooled)


def sparse_term(family: HasLogProb, row: SparseRow, size: int) -> Array:
    """The log-likelihood of a sparse vector, with work only for its non-zero entries."""
    if hasattr(family, "_log_prob_sparse"):
        return family._log_prob_sparse(*row)
    if traits.event_ndim(family) or not isinstance(family, Distribution):
        return traits.log_prob(family, row.dense(size)).sum()
    family = family._broadcast((size,))
    # Start from a vector of zeros, and correct the terms of the entries that are not.
    zeros = family.log_prob(0.0)
    possible = jnp.where(jnp.isneginf(zeros), 0.0, zeros)
    at = row.positions.astype(jnp.uint32)
    at_counts = jax.tree.map(lambda argument: argument[at], family).log_prob(row.counts)
    total = possible.sum() + jnp.where(row.counts != 0, at_counts - possible[at], 0.0).sum()
    # An entry that cannot be 0 must be among the row's non-zero ones.
    unmet = jnp.isneginf(zeros).sum() - (jnp.isneginf(zeros)[at] & (row.counts != 0)).sum()
    return jnp.where(unmet > 0, -jnp.inf, total)


def sample(name: str, family: HasLogProb, key: Array, shape: tuple[int, ...]) -> Array:
    """One value of this shape."""
    if not hasattr(family, "sample"):
        raise ModelError(
            f"{name!r} cannot be sampled: {type(family).__name__} has no sample method"
        )
    if isinstance(family, HiddenMarkov) and family._length(None) is None:
        return family.sample(key, shape[: len(shape) - family.emission._support_ndim])
    batch = shape[: len(shape) - traits.event_ndim(family)]
    given = tuple(getattr(family, "batch_shape", ()))
    broadcasts = len(given) <= len(batch) and not isinstance(family, HiddenMarkov)
    if isinstance(family, Distribution) and broadcasts:
        return (family if given == batch else family._broadcast(batch)).sample(key)
    return family.sample(key, batch[: max(len(batch) - len(given), 0)]).reshape(shape)
