"""The residuals of a fit, one for each row of the user's data."""

from typing import Literal, get_args

import numpy as np

from pmle.errors import ModelError, listing
from pmle.fitting.estimation import Estimation
from pmle.fitting.outcome import Outcome, outcome
from pmle.models.story.bound.sources import StoryRows

ResidualKind = Literal["quantile", "pearson", "response"]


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
    return result
