"""Normal-theory intervals and tests: the delta method, and sandwich and cluster errors."""

import functools
import itertools
from collections.abc import Iterator
from typing import Literal

import numpy as np

from pmle.errors import ModelError, listing
from pmle.fitting.estimates import Estimates, fields_of
from pmle.fitting.groups.fits import Fits
from pmle.fitting.record import Fit
from pmle.fitting.report import counted, wald_ends, wald_tests
from pmle.inference.multiplicity import LargestStatistic, distinct_tests, holm
from pmle.inference.quantity import Null, Of, Quantity
from pmle.inference.requirements import check_level, require_estimates
from pmle.inference.robust import chosen_covariance
from pmle.inference.stacking import for_each_group
from pmle.numerics.settings import pmle_settings
from pmle.params.declarations import Declaration


def wald(
    fit: Fit | Fits,
    of: Of = None,
    *,
    level: float = 0.95,
    robust: bool = False,
    cluster: object = None,
    within: Declaration | None = None,
    null: Null = None,
    adjust: Literal["holm", "simultaneous"] | None = None,
) -> Estimates:
    """Intervals of estimate +- z standard errors, on each parameter's log or logit scale.

    After REML, t with Satterthwaite's degrees of freedom takes the place of z.

    Args:
        fit: the result of `pmle.fit`, or of `pmle.fit_each` for a result in each group.
        of: a parameter's name, a JAX function of `p` (by the delta method), a prediction, or None
            for all.
        level: the intervals' coverage.
        robust: whether to use sandwich errors. They have no small-sample factor.
        cluster: a column's name or an array. The sandwich then sums the scores by cluster first.
        within: a range, such as `pmle.unit_interval()`, for a derived quantity's interval.
        null: the value to test each entry against, as one number, an array, or a dict by name. It
            is 0 by default for a formula's coefficients and for pairs of predictions.
        adjust: "holm" adjusts the p-values for their number. "simultaneous" uses the distribution
            of the largest statistic, and widens the intervals so that all cover at once.

    Returns:
        `Estimates`, shaped like what was asked for.

    >>> import pmle
    >>> fit = pmle.fit(pmle.iid(pmle.dist.Exponential), [1.0, 2.0, 2.0, 3.0])
    >>> mean = pmle.wald(fit, lambda p: 1 / p["rate"])
    >>> print(mean.value.round(6), mean.stderr.round(6))
    2.0 1.0
    """
    check_level(level)
    if adjust not in (None, "holm", "simultaneous"):
        raise ModelError(f'adjust must be "holm", "simultaneous" or None, not {adjust!r}')
    if isinstance(fit, Fits):
        return for_each_group(
            fit,
            functools.partial(
                wald,
                of=of,
                level=level,
                robust=robust,
                cluster=cluster,
                within=within,
                null=null,
                adjust=adjust,
            ),
        )
    estimation = require_estimates(fit)
    with pmle_settings():
        quantity = Quantity(estimation, of)
        nulls, covariance = quantity.nulls(null), chosen_covariance(estimation, robust, cluster)
        errors, values = quantity.errors(covariance), quantity.value
        roots, vanishes = quantity.roots(covariance), covariance.vanishes(quantity.curvature_root)
        lacks_slope = quantity.lacks_slope(errors) & ~vanishes
    low, high = (quantity.low, quantity.high) if within is None else _range(within, quantity)
    on_edge = quantity.is_edge(nulls)
    notes = [*covariance.notes, *quantity.notes, *_gaps(quantity, errors, lacks_slope, on_edge)]
    if unknown := listing(itertools.compress(quantity.names, vanishes)):
        notes.append(
            f"The sandwich is degenerate, and would give {unknown} an error of 0: too few clusters "
            "or units determine that."
        )
    errors = np.where(lacks_slope | vanishes, np.nan, errors)
    df = estimation.df(quantity.curvature_root)
    tests, levels = {}, np.full(len(values), level)
    if not np.isnan(nulls).all():
        tests = wald_tests(np.where(on_edge, np.nan, values - nulls), errors, df)
    if adjust == "holm":
        if not tests:
            raise ModelError('adjust="holm" adjusts p-values, so it needs null=')
        made = ~np.isnan(tests["p_value"])
        each, test_of = distinct_tests(tests["statistic"][made], [root[made] for root in roots])
        tests["p_value"][made] = holm(tests["p_value"][made][each])[test_of]
        count = counted(len(each), "test" if len(each) == made.sum() else "distinct test")
        notes.append(f"The p-values have Holm's adjustment for {count}. The intervals have none.")
    elif adjust and (varies := (errors > 0) & np.isfinite(errors)).any():
        root = np.hstack([roots[0], quantity.dense_effects_spread()])[varies]
        each, _ = distinct_tests(np.zeros(len(root)), [root])
        largest = LargestStatistic(root[np.sort(each)])
        levels[varies] = largest.levels(level, df[varies])
        if tests:
            tests["p_value"][varies] = largest.p_value(tests["statistic"][varies], df[varies])
        what = "intervals and p-values" if tests else "intervals"
        notes.append(f"The {what} are simultaneous over {counted(varies.sum(), 'value')}.")
    ends = wald_ends(values, errors, low, high, levels, df)
    return Estimates(
        **fields_of(quantity, errors, ends, tests),
        level=level,
        method=f"Wald intervals{covariance.phrase}",
        notes=notes,
        _df=df,
        _roots=roots,
        _nulls=nulls,
    )


def _gaps(
    quantity: Quantity, errors: np.ndarray, lacks_slope: np.ndarray, on_edge: np.ndarray
) -> Iterator[str]:
    """Why some entries have no error or no test."""

    def those(mask: np.ndarray) -> str:
        return listing(itertools.compress(quantity.names, mask))

    missing = np.isnan(errors) & ~quantity.aliased & ~np.isnan(quantity.value)
    status = quantity.estimation.verdict.status
    if missing.any() and status == "regular":
        yield (
            f"The delta method gives no error for {those(missing)}, whose slope is not finite or "
            "is lost in noise. Use pmle.bootstrap."
        )
    elif missing.any():
        yield f"The fit's status is {status}, so some errors do not exist: see its findings."
    if (undefined := np.isnan(quantity.value) & ~quantity.aliased).any():
        yield f"There is no value of {those(undefined)} at the estimates."
    if quantity.aliased.any():
        yield f"The data cannot determine {those(quantity.aliased)}, as a column is aliased."
    if lacks_slope.any():
        yield (
            f"The delta method gives no error for {those(lacks_slope)}, whose slope is 0 on a step "
            "or at a turning point. Use pmle.bootstrap."
        )
    if on_edge.any():
        yield (
            f"The null is not inside the range of {those(on_edge)}, so a Wald test does not apply. "
            "On an edge, use pmle.lr_test."
        )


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
