"""The residuals of a fit, one for each row of the user's data."""

import warnings
from typing import Literal, get_args

import numpy as np

from pmle.errors import FitWarning, ModelError, listing
from pmle.fitting.estimation import Estimation
from pmle.fitting.outcome import Outcome, outcome
from pmle.models.story.bound.sources import StoryRows

ResidualKind = Literal["quantile", "pearson", "response"]
_ABSORBED = 0.25
"""Quantile residuals whose root mean square is below this have gone into the effects."""


def of_outcome(seen: Outcome, kind: ResidualKind, seed: int = 0) -> np.ndarray:
    """The residuals of the rows that show the variable."""
    if kind == "quantile":
        return seen.quantile_residuals(np.random.default_rng(seed))
    gaps = seen.values - seen.moment("mean")
    if kind == "response":
        return gaps
    with np.errstate(divide="ignore", invalid="ignore"):
        # A value that was certain, such as 0 successes in 0 trials, is no departure.
        return np.where(gaps == 0, 0.0, gaps / seen.moment("sd"))


def residuals(
    estimation: Estimation, name: str | None, kind: ResidualKind, seed: int
) -> np.ndarray:
    """The residuals of all the rows, with NaN for those that do not count or show the variable."""
    if kind not in get_args(ResidualKind):
        raise ModelError(
            f"kind must be one of {listing(map(repr, get_args(ResidualKind)))}, not {kind!r}"
        )
    seen, source = (
        outcome(estimation, name, given_effects=True, vectors=True),
        estimation.problem().rows,
    )
    count = source.given_rows if isinstance(source, StoryRows) else len(seen.low)
    result = np.full((count, *seen.low.shape[1:]), np.nan)
    result[seen.origin] = of_outcome(seen, kind, seed)
    is_scored = kind == "quantile" and estimation.has_effects
    if is_scored and (size := np.sqrt(np.nanmean(result**2))) < _ABSORBED:
        warnings.warn(
            f"The residuals of {seen.name!r} have a size of {size:.2g}, and not about 1. Effects "
            "that follow every row, as autoregressive errors do, leave none: see fit.effects.",
            FitWarning,
            3,
        )
    return result
