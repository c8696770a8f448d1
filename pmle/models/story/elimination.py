"""Variable elimination: sum a product of factors over finite variables, one variable at a time.

This is the sum-product algorithm for exact inference in a graphical model, on the log scale. The
order is chosen greedily by the min-weight heuristic: the next variable is the one whose elimination
needs the smallest table.
"""

import functools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from pmle.errors import ModelError, listing
from pmle.numerics.logspace import log_sum_exp

LARGEST_TABLE = 2**16
"""The most entries in one table. Every row has such a table, so this bounds time and memory."""
_NAMES_SHOWN = 40
"""An error lists this many variables, which is more than it takes to overflow a table."""

Scope = tuple[str, ...]
"""The variables that a factor depends on, in the order of its axes."""


class Factor(NamedTuple):
    """Log-probabilities with one axis for each variable of `scope`."""

    scope: Scope
    table: Array


def schedule(
    scopes: Sequence[Scope], sizes: Mapping[str, int], keep: Collection[str] = ()
) -> tuple[list[str], int]:
    """An order in which to sum out all variables but `keep`, and the total size of its tables."""
    factors = [set(scope) for scope in scopes]
    remaining, order, work = [name for name in sizes if name not in keep], [], 0

    def clique(name: str) -> set[str]:
        """The variable, and all those that share a factor with it."""
        return set().union(*(factor for factor in factors if name in factor))

    def size(variables: Collection[str]) -> int:
        return math.prod(sizes[name] for name in variables)

    def checked_size(variables: Collection[str]) -> int:
        if (entries := size(variables)) > LARGEST_TABLE:
            names = listing((repr(name) for name in sizes if name in variables), _NAMES_SHOWN)
            raise ModelError(
                f"summing out needs a table of {entries:,} joint values of {names}, and the "
                f"limit is {LARGEST_TABLE:,}. Let fewer unseen variables meet in one draw."
            )
        return entries

    while remaining:
        name = min(remaining, key=lambda name: size(clique(name)))
        joined = clique(name)
        work += checked_size(joined)
        factors = [*(factor for factor in factors if name not in factor), joined - {name}]
        remaining.remove(name)
        order.append(name)
    return order, work + checked_size(keep)


def _product(factors: Sequence[Factor], scope: Scope) -> Array:
    """The log of the factors' product, with an axis for each variable of `scope`."""

    def aligned(factor: Factor) -> Array:
        table = factor.table.transpose([factor.scope.index(v) for v in scope if v in factor.scope])
        return jnp.expand_dims(table, [k for k, v in enumerate(scope) if v not in factor.scope])

    return functools.reduce(jnp.add, map(aligned, factors), jnp.zeros((1,) * len(scope)))


def eliminate(factors: Sequence[Factor], order: Sequence[str], keep: Scope = ()) -> Array:
    """The log of the factors' product, summed over `order`, with an axis for each of `keep`."""
    for name in order:
        touched = [factor for factor in factors if name in factor.scope]
        rest = tuple(dict.fromkeys(v for factor in touched for v in factor.scope if v != name))
        summed = Factor(rest, log_sum_exp(_product(touched, (name, *rest)), 0))
        factors = [*(factor for factor in factors if name not in factor.scope), summed]
    return _product(factors, keep)
