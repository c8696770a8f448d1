"""Normal-theory intervals: the delta method, and sandwich and cluster errors."""

import numpy as np

from pmle.errors import ModelError, listing
from pmle.fitting import sandwich
from pmle.fitting.estimates import Estimates, fields_of
from pmle.fitting.record import Fit
from pmle.fitting.report import wald_ends
from pmle.inference.quantity import Of, Quantity
from pmle.inference.requirements import check_level, require_estimates
from pmle.numerics.settings import pmle_settings
from pmle.params.declarations import Declaration


def wald(
    fit: Fit,
    of: Of = None,
    *,
    level: float = 0.95,
    robust: bool = False,
    cluster: object = None,
    within: Declaration | None = None,
) -> Estimates:
    """Intervals of estimate +- z standard errors, on each parameter's log or logit scale.

    Args:
        fit: the result of `pmle.fit`.
        of: a parameter's name, a JAX function of `p` (by the delta method), or None for all.
        level: the intervals' coverage.
        robust: whether to use sandwich errors. They have no small-sample factor.
        cluster: a column's name or an array. The sandwich then sums the scores by cluster first.
        within: a range, such as `pmle.unit_interval()`, for a derived quantity's interval.

    Returns:
        `Estimates`, shaped like what was asked for.

    >>> import pmle
    >>> fit = pmle.fit(pmle.iid(pmle.dist.Exponential), [1.0, 2.0, 2.0, 3.0])
    >>> mean = pmle.wald(fit, lambda p: 1 / p["rate"])
    >>> print(mean.value.round(6), mean.stderr.round(6))
    2.0 1.0
    """
    check_level(level)
    estimation = require_estimates(fit)
    with pmle_settings():
        quantity = Quantity(estimation, of)
        method, notes, spread = "Wald intervals", [], estimation.spread
        if robust or cluster is not None:
            problem, z = estimation.problem(), estimation.verdict.z
            scores, count = sandwich.sandwich_factor(problem, z, estimation.root(), cluster)
            spread = estimation.curvature_spread @ scores
            notes += [
                "No small-sample factor is applied.",
                *sandwich.cluster_notes(problem, cluster),
            ]
        if cluster is not None:
            method += f" with errors from {count:,} clusters"
        elif robust or estimation.binding.sampling:
            method += " with sandwich errors"
        errors, values = quantity.errors(spread), quantity.value
        lacks_slope = quantity.lacks_slope(errors)
    low, high = (quantity.low, quantity.high) if within is None else _range(within, quantity)
    if np.isnan(errors).any():
        notes.append(
            f"The fit's status is {fit.status}, so some errors do not exist: see its findings."
        )
    if lacks_slope.any():
        errors = np.where(lacks_slope, np.nan, errors)
        names = listing(np.array(quantity.names)[lacks_slope])
        notes.append(
            f"The delta method gives no error for {names}, whose slope is 0 on a step or at a "
            "turning point. Use pmle.bootstrap."
        )
    ends = wald_ends(values, errors, low, high, level)
    return Estimates(**fields_of(quantity, errors, ends), level=level, method=method, notes=notes)


def _range(within: object, quantity: Quantity) -> tuple[np.ndarray, np.ndarray]:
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
