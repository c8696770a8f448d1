"""Normal-theory intervals: the delta method, and sandwich and cluster errors."""

from typing import Any

import numpy as np

from pmle.errors import ModelError
from pmle.fitting import sandwich
from pmle.fitting.report import wald_ends
from pmle.fitting.result import Fit
from pmle.inference.estimates import Estimates, Quantity, check_level, cluster_notes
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
            scores, count = sandwich.score_root(fit._problem, fit._verdict.z, fit._root, cluster)
            spread = fit._curvature_spread @ scores
            method += (
                " with sandwich errors"
                if cluster is None
                else f" with errors from {count:,} clusters"
            )
            notes.append("No small-sample factor is applied.")
            notes += cluster_notes(fit, cluster)
        elif fit._binding.sampling:
            method += " with sandwich errors"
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
