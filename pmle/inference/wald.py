"""Normal-theory intervals: the delta method, and sandwich and cluster errors."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pmle.errors import DataError, ModelError
from pmle.fitting.report import wald_ends
from pmle.fitting.result import Fit
from pmle.inference.estimates import Estimates, Quantity, check_level
from pmle.models.bound import Bound, Part, Program
from pmle.models.pieces import gather
from pmle.numerics.settings import pmle_settings
from pmle.params.declarations import Declaration


def wald(
    fit: Fit,
    of: Any = None,
    *,
    level: float = 0.95,
    robust: bool = False,
    cluster: Any = None,
    within: Declaration | None = None,
) -> Estimates:
    """Estimate +- z standard errors, on each parameter's log or logit scale.

    `of` is a parameter's name, a JAX function of `p` (by the delta method), or None for all.
    `within=pmle.unit_interval()` keeps a derived quantity's interval in that range. `robust` gives
    sandwich errors, and `cluster` (a column's name or an array) sums the scores by cluster first.
    Neither has a small-sample factor.
    """
    check_level(level)
    with pmle_settings():
        quantity = Quantity(fit, of)
        method, notes, spread = "Wald intervals", [], fit._spread
        if robust or cluster is not None:
            spread, count = _sandwich(fit, cluster)
            method += (
                " with sandwich errors"
                if cluster is None
                else f" with errors from {count:,} clusters"
            )
            notes.append("No small-sample factor is applied.")
        errors, values = quantity.errors(spread), quantity.value
    low, high = (quantity.low, quantity.high) if within is None else _range(within, quantity)
    lower, upper = wald_ends(values, errors, low, high, level)
    if np.isnan(errors).any():
        notes.append(
            f"The fit's status is {fit.status}, so some errors do not exist: see its findings."
        )
    return Estimates(
        **quantity.columns(stderr=errors, lower=lower, upper=upper),
        level=level,
        method=method,
        notes=notes,
    )


def _range(within: Any, quantity: Quantity) -> tuple[np.ndarray, np.ndarray]:
    if not isinstance(within, Declaration) or within.kind != "interval":
        raise ModelError(
            "within must be pmle.positive(), pmle.unit_interval() or pmle.interval(...)"
        )
    for k in np.flatnonzero((quantity.value < within.low) | (quantity.value > within.high))[:1]:
        raise ModelError(
            f"{quantity.names[k]} is {quantity.value[k]:g}, which is not within {within.low:g} "
            f"and {within.high:g}"
        )
    return np.full_like(quantity.low, within.low), np.full_like(quantity.low, within.high)


def _scores(program: Program, z: Array, directions: Array, part: Part) -> Array:
    """Each unit's slope along each direction."""

    def chunk(arrays: Any) -> Array:
        def along(direction: Array) -> Array:
            return jax.jvp(
                lambda z: program.terms(program.layout.constrain(z), arrays), (z,), (direction,)
            )[1]

        return jax.vmap(along, 1, 1)(directions)

    return (
        chunk(part.arrays)
        if part.chunks is None
        else jnp.concatenate(jax.lax.map(chunk, part.arrays))
    )


def _sandwich(fit: Fit, cluster: Any) -> tuple[np.ndarray, int]:
    """Columns whose outer product is the sandwich covariance, and how many clusters there are."""
    bound = fit._problem
    if cluster is not None:
        bound.require_at_hand()
    root = np.hstack([np.nan_to_num(fit._root), np.zeros((len(fit._root), 1))])
    local = []
    for block in bound.blocks():
        sums = _score_sums(block, fit._verdict.z, root, cluster)
        local.append((np.linalg.qr(sums, mode="r"), len(sums)))
    factors, counts = zip(*itertools.chain(*bound.hosts.share(local)), strict=True)
    if sum(counts) < 2:
        raise DataError("robust errors need at least two independent units or clusters")
    return fit._spread @ np.transpose(np.linalg.qr(np.vstack(factors), mode="r")), sum(counts)


def _score_sums(bound: Bound, z: np.ndarray, root: np.ndarray, cluster: Any) -> np.ndarray:
    """Each unit's or cluster's score, scaled so that their outer products add up."""
    units, compiled = bound.units(), bound.program.compiled(_scores)
    scores = gather(units.pieces, lambda part: compiled(z, root, part))
    scores = np.where(units.weights[:, None] > 0, scores, 0.0)
    if cluster is None:
        return np.sqrt(units.weights)[:, None] * scores
    groups = units.labels(cluster, "cluster")
    sums = np.zeros((groups.max() + 1, root.shape[1]))
    np.add.at(sums, groups, units.weights[:, None] * scores)
    return sums[np.unique(groups[units.weights > 0])]
