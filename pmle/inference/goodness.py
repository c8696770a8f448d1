"""Test whether a fit's data could have come from it."""

import functools
import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy.special import chdtrc, log_ndtr

from pmle.errors import FitWarning, ModelError
from pmle.fitting import residuals
from pmle.fitting.estimation import Estimation
from pmle.fitting.outcome import Outcome, of_log_joint, of_story, outcome
from pmle.fitting.record import Fit, estimation_of
from pmle.fitting.report import Report, Reported, fixed
from pmle.fitting.smoothness import smoothness
from pmle.inference.requirements import require_likelihood, require_maximum
from pmle.inference.resampling.replicates import Simulation, fit_replicates, replicate_rows
from pmle.models.log_joint.rows import WholeData
from pmle.models.problem import RowSource
from pmle.models.story.bound.sources import StoryRows
from pmle.models.story.integral.sparse import integral_of
from pmle.models.story.integral.units import PackedUnits
from pmle.models.story.packed.inputs import RowInputs, row_count
from pmle.models.story.packed.packing import PackedRows
from pmle.numerics.arrays import Params
from pmle.numerics.settings import pmle_settings
from pmle.verdict.findings import CONVERGED

Kind = Literal["pearson", "anderson"]
_TITLES = {
    "pearson": "Pearson's chi-square",
    "anderson": "Anderson-Darling test of the quantile residuals",
}
_USUAL_REFITS = 999
_STEP = 1e-3
"""In standard errors. The step over which the slopes of the means and spreads are taken."""
_NO_SLOPE = 1e-4
"""Moving the parameters by a standard error moves the rows by about 1 sd in all, if they bear on
those parameters. A change below this is none."""
_SPARSE = 1.0
"""If most expected counts are below this, the chi-squared distribution is a poor guide."""
_TIE = 1e-9
"""A simulated statistic within this share of the observed one equals it."""


@dataclass(frozen=True, repr=False)
class GoodnessOfFit(Reported):
    """The result of `goodness_of_fit`."""

    statistic: float
    df: float
    """The values, less the parameters that their means depend on; NaN for "anderson"."""
    p_value: float
    method: str
    notes: tuple[str, ...]

    def to_dict(self) -> dict[str, list[float]]:
        """One row, ready for pandas or Polars."""
        return {"statistic": [self.statistic], "df": [self.df], "p_value": [self.p_value]}

    def _report(self) -> Report:
        df = "-" if math.isnan(self.df) else f"{self.df:.10g}"
        row = [fixed(self.statistic, 4), df, f"{self.p_value:.4g}"]
        return Report(self.method, ["statistic", "df", "p-value"], [row], self.notes)


def goodness_of_fit(
    fit: Fit,
    name: str | None = None,
    *,
    kind: Kind = "pearson",
    n: int | None = None,
    seed: int = 0,
) -> GoodnessOfFit:
    """Test whether one draw's values could have come from the fitted model.

    Args:
        fit: the result of `pmle.fit`.
        name: the draw, which may be left out if there is only one.
        kind: "pearson" sums the squared Pearson residuals, and needs a family that fixes its
            spread, as known errors and counts do. "anderson" compares the quantile residuals with
            a standard normal, and suits any family.
        n: how many simulated refits give the p-value. By default it comes from the chi-squared
            distribution. That does not hold for "anderson", for binary or labelled outcomes, or for
            models with effects, so those take 999 refits.
        seed: the same seed gives the same refits.

    Returns:
        The `statistic`, its `df` and the `p_value`.

    >>> import pmle
    >>> model = pmle.iid(pmle.dist.Normal, scale="error")
    >>> fit = pmle.fit(model, {"x": [9.0, 10.0, 11.0], "error": [0.5, 0.5, 0.5]})
    >>> test = pmle.goodness_of_fit(fit)
    >>> print(round(test.statistic, 6), test.df, round(test.p_value, 4))
    8.0 2 0.0183
    """
    if kind not in _TITLES:
        raise ModelError(f'kind must be "pearson" or "anderson", not {kind!r}')
    if n is not None and (type(n) is bool or not isinstance(n, int | np.integer) or n < 1):
        raise ModelError(f"n must be a whole number of simulated refits from 1, not {n!r}")
    require_likelihood(fit, "a test of fit")
    require_maximum(fit, "a test of fit")
    estimation, notes = estimation_of(fit), []
    with pmle_settings():
        seen = outcome(estimation, name, given_effects=True, vectors=True)
        _require_testable(estimation, seen, kind)
        df, free_spread = _degrees_of_freedom(fit, seen) if kind == "pearson" else (math.nan, False)
        rng = np.random.default_rng(seed)
        measure = _pearson if kind == "pearson" else functools.partial(_anderson, rng=rng)
        statistic = measure(seen)
        if math.isnan(statistic):
            raise ModelError(f'{seen.name!r} has no finite mean and sd: use kind="anderson"')
        if n is None and kind == "pearson" and _follows_chi_squared(estimation, seen):
            p_value = float(chdtrc(df, statistic))
            notes += _doubts(fit, seen, free_spread=free_spread)
        else:
            simulated = _simulated(fit, seen.name, measure, n or _USUAL_REFITS, seed)
            larger = np.count_nonzero(simulated >= statistic * (1 - _TIE))
            p_value = (1 + int(larger)) / (1 + len(simulated))
            notes.append(f"The p-value is from {len(simulated):,} simulated refits.")
    return GoodnessOfFit(statistic, df, p_value, f"{_TITLES[kind]}: {seen.name}", tuple(notes))


def _require_testable(estimation: Estimation, seen: Outcome, kind: Kind) -> None:
    source = estimation.problem().rows
    if (seen.low < seen.high).any():
        raise ModelError(
            f"{seen.name!r} is censored, so it has no test of fit: look at fit.residuals() or "
            "pmle.plot.qq"
        )
    if isinstance(source, StoryRows) and (variable := source.trace.variables[seen.name]).event_ndim:
        raise ModelError(
            f"the elements of a {variable.family} depend on each other, so {seen.name!r} has no "
            "test of fit: look at fit.residuals()"
        )
    if kind == "anderson" and (seen.weights % 1).any():
        raise ModelError('kind="anderson" needs weights that are whole numbers of rows')


def _has_categories(seen: Outcome) -> bool:
    return seen.probs is not None and seen.probs.shape[-1] > 2


def _pearson(seen: Outcome) -> float:
    """The sum of the squared Pearson residuals, or for categories the chi-square of their table."""
    seen_cells = ~np.isnan(seen.low)
    if not _has_categories(seen):
        squares = np.where(seen_cells, residuals.of_outcome(seen, "pearson") ** 2, 0.0)
        return float(seen.weights @ squares.reshape(len(squares), -1).sum(axis=1))
    observed, expected = _table(seen)
    return float(((observed - expected)[expected > 0] ** 2 / expected[expected > 0]).sum())


def _table(seen: Outcome) -> tuple[np.ndarray, np.ndarray]:
    """The observed and expected counts, with a row for each distinct set of probabilities."""
    cells = ~np.isnan(seen.low)
    assert seen.probs is not None
    probs, pattern = np.unique(seen.probs[cells], axis=0, return_inverse=True)
    observed, weights = np.zeros(probs.shape), (seen.weights * cells.T).T[cells]
    np.add.at(observed, (pattern, seen.low[cells].astype(int)), weights)
    return observed, observed.sum(axis=1, keepdims=True) * probs


def _anderson(seen: Outcome, rng: np.random.Generator) -> float:
    """A² = -n - mean((2i - 1) (log F(i-th least) + log(1 - F(i-th greatest))))."""
    scores = seen.quantile_residuals(rng, seen.repeated())
    scores = np.sort(scores[~np.isnan(scores)])
    odd = 2 * np.arange(len(scores)) + 1
    return float(-len(scores) - np.mean(odd * (log_ndtr(scores) + log_ndtr(-scores[::-1]))))


def _degrees_of_freedom(fit: Fit, seen: Outcome) -> tuple[float, bool]:
    """The values less the parameters of their means, and whether a count's spread was fitted too.

    A measurement whose spread was fitted is refused.
    """
    estimation = estimation_of(fit)
    source, layout, z = estimation.problem().rows, estimation.layout, estimation.verdict.z
    cells, categorical = ~np.isnan(seen.low), _has_categories(seen)
    weights = (seen.weights * cells.T).T[cells]

    def moments(point: np.ndarray) -> np.ndarray:
        params = layout.tree(layout.values(point))
        if isinstance(source, StoryRows):
            there = of_story(source.rows, params, seen.name, estimation.effects())
        else:
            assert isinstance(source, WholeData)
            there = of_log_joint(source, params, seen.name)
        if categorical:
            assert there.probs is not None
            return np.sqrt(weights[:, None] * there.probs[cells]).reshape(1, -1)
        sd = seen.moment("sd")[cells]
        scale = np.sqrt(weights) / np.where(sd > 0, sd, np.inf)
        return scale * np.array([there.moment("mean")[cells], there.moment("sd")[cells]])

    steps = _STEP * np.nan_to_num(estimation.root()).T
    steps = steps[steps.any(axis=1)]
    idle, free_spread = 0, False
    if len(steps):
        slopes = np.array([moments(z + step) - moments(z - step) for step in steps]) / (2 * _STEP)
        slopes = np.nan_to_num(slopes)
        # These combinations of the parameters leave every mean as it is.
        sizes, directions = np.linalg.eigh(slopes[:, 0] @ slopes[:, 0].T)
        leave_means = directions[:, sizes < _NO_SLOPE**2]
        idle = leave_means.shape[1]
        free_spread = bool(np.linalg.norm(leave_means.T @ slopes[:, -1]) > _NO_SLOPE**0.5)
        if free_spread and not seen.discrete:
            raise ModelError(
                f"the spread of {seen.name!r} was fitted, which makes its chi-square about "
                'the number of rows whatever the data: use kind="anderson"'
            )
    # What is certain, such as 0 successes in 0 trials, cannot depart from the model.
    if categorical:
        expected = _table(seen)[1]
        count = np.count_nonzero(expected) - len(expected)
    else:
        count = weights[seen.moment("sd")[cells] != 0].sum()
    # A smooth counts by the effective degrees of freedom of its curve, and not as one sd.
    sds = [layout.blocks[smooth.parameter].scalars.start for smooth in estimation.model.smooths]
    curved = sum(one.curved for one in smoothness(estimation).values()) - layout.free[sds].sum()
    df = count - (fit.n_params - idle + curved)
    if df <= 0:
        raise ModelError(
            f"the model has as many parameters as {seen.name!r} has distinct values to match, so "
            "nothing is left to test"
        )
    return int(df) if df == int(df) else float(df), free_spread


def _follows_chi_squared(estimation: Estimation, seen: Outcome) -> bool:
    source = estimation.problem().rows
    binary = seen.discrete and (seen.cdf(np.ones(())) == 1).all()
    # The elements of a vector depend on each other through any latent of their row.
    linked = isinstance(source, StoryRows) and seen.low.ndim > 1 and source.rows.inputs.plan.summed
    return not (binary or _has_categories(seen) or linked or source.integral is not None)


def _doubts(fit: Fit, seen: Outcome, *, free_spread: bool) -> list[str]:
    """Why the chi-squared distribution may mislead here."""
    doubts = []
    if free_spread:
        doubts.append("The spread was fitted too, so simulate the p-value with n=999.")
    sd = seen.moment("sd")
    if seen.discrete and np.median(sd[sd != 0]) ** 2 < _SPARSE:
        doubts.append("Most expected counts are small, so simulate the p-value with n=999.")
    if fit.log_prior:
        doubts.append("The priors add neither to the statistic nor to its degrees of freedom.")
    return doubts


def _simulated(
    fit: Fit, name: str, measure: Callable[[Outcome], float], n: int, seed: int
) -> np.ndarray:
    """The statistic of each of n data sets that are drawn from the fit, against their own refit."""
    estimation = estimation_of(fit)
    source = estimation.problem().rows
    if not isinstance(source, StoryRows):
        raise ModelError("this p-value comes from simulated refits, and only a story can simulate")
    scheme = Simulation(source, estimation.params, fit.n_obs)
    values, status = fit_replicates(estimation, scheme, n, seed)

    def statistic(replicate: RowSource, params: Params) -> float:
        assert isinstance(replicate, StoryRows) and replicate.simulated is not None
        data, trace = replicate.simulated(), source.trace
        rows = PackedRows(RowInputs(trace, data, row_count(data, trace.present)))
        known = integral_of(PackedUnits(rows), None).effects(params) if rows.inputs.groups else None
        return measure(of_story(rows, params, name, known))

    # A refit that diverged, as a separated binary one does, still has fitted values.
    usable = np.isin(status, (*CONVERGED, "diverged"))
    replicates = zip(replicate_rows(scheme, n, seed), values, usable, strict=True)
    found = np.array(
        [statistic(rows, estimation.layout.tree(at)) for rows, at, use in replicates if use]
    )
    found = found[~np.isnan(found)]
    if len(found) < n:
        message = f"{n - len(found)} of {n} simulated refits did not converge, and are left out."
        warnings.warn(message, FitWarning, 3)
    return found
