"""Profile-likelihood intervals."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
from numpy.typing import ArrayLike

from pmle.errors import FitWarning, ModelError, listing, suggestion
from pmle.fitting.estimates import Estimates, fields_of
from pmle.fitting.groups.fits import Fits
from pmle.fitting.record import Fit
from pmle.inference.profiles.continuation import for_interval
from pmle.inference.profiles.penalised import Profiler
from pmle.inference.profiles.walk import Walk
from pmle.inference.quantity import Of, Quantity
from pmle.inference.requirements import (
    check_level,
    require_estimates,
    require_likelihood,
    require_maximum,
    require_not_integrated,
)
from pmle.inference.stacking import for_each_group
from pmle.numerics.graphs import callbacks
from pmle.numerics.graphs.metering import TooManySteps
from pmle.numerics.settings import pmle_settings

BETTER = 1e-4
"""In nats. A profile that rises this far above the fit has found a better optimum."""
_SIDES = {"both": (-1, 1), "lower": (-1,), "upper": (1,)}


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Profile(Estimates):
    """Profile intervals, with the curves that they were read from."""

    curves: dict[str, tuple[np.ndarray, np.ndarray]]
    """For each name: its values, and how far the maximised objective is below the fit's there."""
    _side: str = "both"


Grid = ArrayLike | Mapping[str, ArrayLike] | None


def profile(
    fit: Fit | Fits, of: Of = None, *, level: float = 0.95, side: str = "both", grid: Grid = None
) -> Profile:
    """The values at which the best objective is within half a chi-squared quantile of the fit's.

    Where the objective never falls that far, the interval runs to the end of the range. A prior
    counts as part of the objective. It warns if it finds a better optimum than the fit's.

    Args:
        fit: the result of `pmle.fit`, or of `pmle.fit_each` to stack the groups' intervals.
        of: a parameter's name, a JAX function of `p`, a prediction, or None for all.
        level: the intervals' coverage.
        side: "upper" or "lower" for a one-sided limit, whose other end is that of the range.
        grid: the values at which to take the `curves`, or a dict of them by name.

    Returns:
        `Estimates` that also have the `curves`.

    >>> import pmle
    >>> rate = pmle.profile(pmle.fit(pmle.iid(pmle.dist.Poisson), [1, 2, 6, 7]), "rate")
    >>> print(rate.lower.round(3), rate.upper.round(3))
    2.346 6.292
    """
    check_level(level)
    if side not in _SIDES:
        raise ModelError(f"side must be 'both', 'upper' or 'lower', not {side!r}")
    if side != "both" and level <= 0.5:
        raise ModelError(f"a one-sided limit needs a level above 0.5, not {level:g}")
    if isinstance(fit, Fits):
        return for_each_group(fit, lambda one: profile(one, of, level=level, side=side, grid=grid))
    estimation = require_estimates(fit)
    with pmle_settings(), callbacks.failures() as failures:
        quantity = Quantity(estimation, of)
        quantity.require_no_effects("a profile")
        require_likelihood(fit, "a profile")
        require_maximum(fit, "a profile")
        require_not_integrated(quantity)
        grids, errors = _grids(quantity, grid), quantity.errors()
        critical = _critical(level, side)
        profiler = Profiler(quantity, for_interval(estimation.verdict.value + critical**2 / 2))
        lacks_slope = quantity.lacks_slope(errors)
        errors = np.where(lacks_slope, np.nan, errors)
        walks = [
            Walk(profiler, entry, error, critical, lacks_slope=lacks_slope[entry])
            for entry, error in enumerate(errors)
        ]
        ends = [
            np.array([walk.end(way) for walk in walks], float) if way in _SIDES[side] else limits
            for way, limits in ((-1, quantity.low), (1, quantity.high))
        ]
        by_name = dict(zip(quantity.names, walks, strict=True))
        curves = {name: walk.curve() for name, walk in by_name.items()}
        curves |= {name: (at, by_name[name].drops_at(at)) for name, at in grids.items()}

    def those(test: Callable[[Walk], bool]) -> str:
        return listing(name for name, walk in by_name.items() if test(walk))

    notes = []
    if better := those(lambda walk: walk.best < -BETTER):
        gain = -min(walk.best for walk in walks)
        notes.append(
            f"Profiling {better} found a better optimum than the fit's, by {gain:.4g}: refit with "
            "more starts, and profile again."
        )
    if doubtful := those(lambda walk: not walk.trusted):
        notes.append(
            f"Some refits for {doubtful} did not reach a maximum, so the interval may be too short."
        )
    was_stopped = any(isinstance(failure, TooManySteps) for failure in failures)
    if cut := those(lambda walk: was_stopped and walk.blocked):
        notes.append(
            f"The profile of {cut} ends where a loop in the model takes too many steps, so the "
            "interval is too short."
        )
    if stepped := those(lambda walk: walk.stepped):
        ends = [np.where([walk.stepped for walk in walks], np.nan, end) for end in ends]
        notes.append(
            f"{stepped} moves in steps, which a profile cannot follow: use pmle.bootstrap."
        )
    for message in notes:
        warnings.warn(message, FitWarning, 2)
    if spanning := those(lambda walk: walk.spans_rival):
        notes.append(f"The interval of {spanning} spans a rival maximum, and may have gaps.")
    elif not estimation.verdict.rivals and any(f.kind == "multimodal" for f in fit.findings):
        notes.append("The intervals describe this maximum only, and leave out its rival.")
    if open_ended := those(lambda walk: walk.open):
        notes.append(f"The interval of {open_ended} runs to the end of its range.")
    method = f"Profile-likelihood {'intervals' if side == 'both' else f'{side} limits, one-sided'}"
    return Profile(
        **fields_of(quantity, errors, ends),
        level=level,
        method=method,
        notes=notes,
        _roots=quantity.roots(),
        curves=curves,
        _side=side,
    )


def _critical(level: float, side: str) -> float:
    return NormalDist().inv_cdf(0.5 + level / 2 if side == "both" else level)


def threshold(result: Profile) -> tuple[float, str]:
    """How far the curves have fallen at the ends, and a name such as "95% upper limit"."""
    kind = "interval" if result._side == "both" else f"{result._side} limit"
    return _critical(result.level, result._side) ** 2 / 2, f"{100 * result.level:g}% {kind}"


def _grids(quantity: Quantity, grid: Grid) -> dict[str, np.ndarray]:
    """The checked values of the option `grid`, for each entry that has any."""
    if grid is None:
        return {}
    grids = {}
    by_name = grid if isinstance(grid, Mapping) else dict.fromkeys(quantity.names, grid)
    for name, given in by_name.items():
        if name not in quantity.names:
            hint = suggestion(name, quantity.names)
            raise ModelError(f"grid names {name!r}, which is not profiled. {hint}")
        values, entry = np.atleast_1d(given), quantity.names.index(name)
        if values.ndim > 1 or values.dtype.kind not in "iuf" or not np.isfinite(values).all():
            raise ModelError(f"grid must be a list of finite numbers, not {given!r}")
        low, high = quantity.low[entry], quantity.high[entry]
        for value in values[(values < low) | (values > high)]:
            raise ModelError(f"grid has {value:g}, but {name} lies between {low:g} and {high:g}")
        grids[name] = values.astype(float)
    return grids
