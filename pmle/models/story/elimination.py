"""Variable elimination: sum a product of factors over finite variables, one variable at a time."""

import functools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from pmle.errors import ModelError, listing
from pmle.numerics.logspace import log_sum_exp

LARGEST_TABLE = 2**16
"""The most joint values of the unseen variables that one table may hold, for one row."""

Scope = tuple[str, ...]


class Factor(NamedTuple):
    """Log-probabilities with one axis for each variable of `scope`."""

    scope: Scope
    table: Array


def schedule(
    scopes: Sequence[Scope], sizes: Mapping[str, int], keep: Collection[str] = ()
) -> tuple[list[str], int]:
    """A cheap order in which to sum out all but `keep`, and the cells of all its tables."""
    groups = [set(scope) for scope in scopes]
    left, order, work = [name for name in sizes if name not in keep], [], 0

    def joined(name: str) -> set[str]:
        return set().union(*(group for group in groups if name in group))

    def cells(group: Collection[str]) -> int:
        return math.prod(sizes[name] for name in group)

    def checked(group: Collection[str]) -> int:
        if cells(group) > LARGEST_TABLE:
            names = listing((repr(name) for name in sizes if name in group), 40)
            raise ModelError(
                f"summing out needs a table of {cells(group):,} joint values of {names}, and the "
                f"limit is {LARGEST_TABLE:,}. Let fewer unseen variables meet in one draw."
            )
        return cells(group)

    while left:
        name = min(left, key=lambda name: cells(joined(name)))
        group = joined(name)
        work += checked(group)
        groups = [*(other for other in groups if name not in other), group - {name}]
        left.remove(name)
        order.append(name)
    return order, work + checked(keep)


def _product(factors: Sequence[Factor], scope: Scope) -> Array:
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
