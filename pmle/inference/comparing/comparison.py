"""Likelihood-ratio tests and tables of information criteria."""

import itertools
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import chdtrc, softmax

from pmle.errors import FitWarning, ModelError, listing
from pmle.fitting.estimation import Estimation
from pmle.fitting.evaluate.objective import ModelObjective
from pmle.fitting.record import Fit, estimation_of
from pmle.fitting.report import Report, Reported, fixed
from pmle.inference.comparing.same_data import require_same_data
from pmle.inference.requirements import require_likelihood
from pmle.models.program import Program
from pmle.numerics.settings import pmle_settings

_WORSE = 1e-5
"""A statistic more than this below 0 is no rounding error."""
_NEARBY, _NEAR_ZERO = 0.01, 1e-3
"""Two priors are compared this far from the estimates, as a share of each value plus this floor."""
_INSIDE = 5.0
"""A log or logit within this is far enough from its edge for a prior to be evaluated."""
_SAME_PRIOR = 1e-10
"""In nats, and as a share. Log-priors that differ by less are the same function."""
_LIMIT, _MOST_LIMITS = 25.0, 20
"""A log or logit that stands for its limit, and for how many parameters that is tried."""
_SAME_IN_LIMIT = 1e-3
"""In nats. A larger model that comes this near to the smaller in a limit has it on an edge."""


def _program(fit: Fit) -> Program:
    return estimation_of(fit).joined().program


def _doubts(fits: Mapping[str, Fit], *, priors_matter: bool = True) -> list[str]:
    doubts = []
    if short := [name for name, fit in fits.items() if fit.status in ("unfinished", "unbounded")]:
        doubts.append(f"The log-likelihood of {listing(short)} is not a maximum.")
    smoothed = [name for name, fit in fits.items() if _program(fit).has_prior]
    if smoothed and priors_matter:
        doubts.append(
            f"{listing(smoothed)} was fitted with a prior, which the usual theory does "
            "not allow for."
        )
    return doubts


def _warn(doubts: list[str]) -> None:
    if doubts:
        warnings.warn(" ".join(doubts), FitWarning, 3)


@dataclass(frozen=True, repr=False)
class LikelihoodRatio(Reported):
    """The result of `lr_test`."""

    statistic: float
    df: int
    p_value: float
    notes: tuple[str, ...]

    def to_dict(self) -> dict[str, list[Any]]:
        """One row, ready for pandas or Polars."""
        return {"statistic": [self.statistic], "df": [self.df], "p_value": [self.p_value]}

    def _report(self) -> Report:
        row = [fixed(self.statistic, 4), str(self.df), f"{self.p_value:.4g}"]
        return Report("Likelihood-ratio test", ["statistic", "df", "p-value"], [row], self.notes)


def lr_test(smaller: Fit, larger: Fit) -> LikelihoodRatio:
    """Test a model against a larger one that contains it, by the chi-squared approximation.

    Where both have the same priors, those count as constraint terms, as they do in `profile`. It
    refuses fits to different data, and warns where the approximation fails.

    Args:
        smaller: the fit of the null model.
        larger: the fit of a model that contains it, to the same data.

    Returns:
        The `statistic`, its `df` and the `p_value`.

    >>> import pmle
    >>> counts, poisson = [1, 2, 6, 7], pmle.iid(pmle.dist.Poisson)
    >>> test = pmle.lr_test(pmle.fit(poisson.fix({"rate": 2.0}), counts), pmle.fit(poisson, counts))
    >>> test.df, round(test.p_value, 4)
    (1, 0.0129)
    """
    fits = {"the smaller model": smaller, "the larger model": larger}
    for fit in fits.values():
        require_likelihood(fit, "lr_test")
    require_same_data(fits)
    df, constrained = larger.n_params - smaller.n_params, _same_priors(smaller, larger)
    statistic = 2 * (larger.log_likelihood - smaller.log_likelihood)
    if constrained:
        statistic += 2 * (larger.log_prior - smaller.log_prior)
    if df < 1:
        raise ModelError(
            f"lr_test(smaller, larger) needs more free parameters in the second fit, but they have "
            f"{smaller.n_params} and {larger.n_params}"
        )
    doubts = _doubts(fits, priors_matter=not constrained)
    if statistic < -_WORSE:
        doubts.append(
            "The larger model fits worse: it does not contain the smaller, or missed its "
            "best optimum."
        )
    if edges := _null_edges(smaller, larger):
        doubts.append(
            f"The null is on the edge of the range of {listing(edges)}, where the chi-squared "
            "approximation fails. For a single such parameter the p-value is about twice too large."
        )
    elif _program(larger).mixes and _more_components(smaller, larger):
        doubts.append(
            "The chi-squared approximation fails for the number of a mixture's components."
        )
    elif {smaller.status, larger.status} & {"boundary", "diverged"}:
        doubts.append(
            "A fit is on an edge or at infinity, where the chi-squared approximation is doubtful."
        )
    _warn(doubts)
    statistic = max(statistic, 0.0)
    return LikelihoodRatio(statistic, df, float(chdtrc(df, statistic)), tuple(doubts))


def _same_priors(smaller: Fit, larger: Fit) -> bool:
    """Whether the larger model's prior is the smaller's, whatever its further parameters are."""
    if not (_program(smaller).has_prior and _program(larger).has_prior):
        return False
    rng = np.random.default_rng(0)

    def near(fit: Fit) -> np.ndarray:
        estimation = estimation_of(fit)
        layout, z = estimation.layout, estimation.layout.from_edge(estimation.verdict.z, _INSIDE)
        scale = _NEARBY * np.where(layout.is_log_scale, 1.0, np.abs(z) + _NEAR_ZERO)
        return layout.values(z + scale * rng.standard_normal(len(z)))

    def log_prior(fit: Fit, values: np.ndarray) -> float:
        program = _program(fit)
        return float(program.compiled(Program.log_prior)(program.layout.tree(values)))

    with pmle_settings():
        for values in (estimation_of(smaller).values, near(smaller), near(smaller)):
            shared = dict(zip(estimation_of(smaller).layout.names, values, strict=True))
            filled = np.array(
                list(map(shared.get, estimation_of(larger).layout.names, near(larger)))
            )
            priors = log_prior(smaller, values), log_prior(larger, filled)
            if not np.isclose(*priors, rtol=_SAME_PRIOR, atol=_SAME_PRIOR):
                return False
    return True


def _more_components(smaller: Fit, larger: Fit) -> bool:
    def weights(fit: Fit) -> int:
        blocks = estimation_of(fit).layout.blocks.values()
        return sum(block.shape[-1] for block in blocks if block.declaration.kind == "simplex")

    return not _program(smaller).mixes or weights(larger) > weights(smaller)


def _null_edges(smaller: Fit, larger: Fit) -> list[str]:
    """The larger model's parameters that the smaller holds on an edge, openly or in effect."""
    small, layout = estimation_of(smaller), estimation_of(larger).layout
    known = dict(zip(small.layout.names, small.values, strict=True))
    held = {
        name for name, free in zip(small.layout.names, small.layout.free, strict=True) if not free
    }
    values = np.array([known.get(name, np.nan) for name in layout.names])
    on_edge = layout.free & ((values == layout.low) | (values == layout.high))
    edges = [layout.names[i] for i in np.flatnonzero(on_edge) if layout.names[i] in held]
    sds = (smooth.parameter for smooth in estimation_of(larger).model.smooths)
    edges += [name for name in sds if name not in known and layout.free[layout.locate(name, "")]]
    return edges or _limits(estimation_of(larger), values, smaller.log_likelihood)


def _limits(larger: Estimation, values: np.ndarray, log_likelihood: float) -> list[str]:
    """A parameter that gives the smaller model in its limit, as a negative binomial's size does.

    `values` are the smaller model's estimates, with NaN for the parameters that it lacks.
    """
    layout = larger.layout
    try:
        z, _ = layout.start(np.where(np.isnan(values), larger.values, values))
    except ModelError:
        z = larger.verdict.z
    lacking = np.flatnonzero(layout.is_log_scale & np.isnan(values[layout.scalar_of]))
    with pmle_settings():
        objective = ModelObjective(larger.problem())
        for i, limit in itertools.product(lacking[:_MOST_LIMITS], (-_LIMIT, _LIMIT)):
            moved = np.where(np.arange(len(z)) == i, limit, z)
            reached = -objective.value(moved) - objective.log_prior(moved)
            if abs(reached - log_likelihood) < _SAME_IN_LIMIT:
                return [layout.names[layout.scalar_of[i]]]
    return []


@dataclass(frozen=True, repr=False)
class Comparison(Reported):
    """The result of `compare`. Index it by a column's name."""

    _columns: dict[str, list[Any]]
    notes: tuple[str, ...]

    def __getitem__(self, column: str) -> list[Any]:
        return list(self._columns[column])

    def to_dict(self) -> dict[str, list[Any]]:
        """One row a model, best AIC first, ready for pandas or Polars."""
        return {name: self[name] for name in self._columns}

    def _report(self) -> Report:
        decimals = [None, 3, None, 2, 2, 3, 2, 2, None]
        rows = [
            [
                str(cell) if places is None else fixed(cell, places)
                for cell, places in zip(row, decimals, strict=True)
            ]
            for row in zip(*self._columns.values(), strict=True)
        ]
        headers = ["model", "log-lik.", "params", "AIC", "dAIC", "weight", "BIC", "dBIC", "status"]
        return Report("Models by AIC, best first", headers, rows, self.notes)


def compare(fits: Mapping[str, Fit]) -> Comparison:
    """A table of named fits to the same data, with their differences and Akaike weights.

    Args:
        fits: the fits, by the names that the table is to show.

    Returns:
        A table with a row for each fit, best AIC first. Index it by a column's name.

    >>> import pmle
    >>> from pmle.dist import Exponential, Normal
    >>> waits = [0.1, 0.2, 0.4, 0.9, 1.5, 4.0]
    >>> fits = {f.__name__: pmle.fit(pmle.iid(f), waits) for f in (Normal, Exponential)}
    >>> pmle.compare(fits)["model"]
    ['Exponential', 'Normal']
    """
    if not isinstance(fits, Mapping) or not fits:
        raise ModelError('compare takes a dict of fits by name, such as {"gamma": a, "normal": b}')
    for fit in fits.values():
        require_likelihood(fit, "compare")
    fits = dict(
        sorted(((str(name), fit) for name, fit in fits.items()), key=lambda item: item[1].aic)
    )
    require_same_data(fits)
    _warn(doubts := _doubts(fits))

    def each(field: str) -> list[Any]:
        return [getattr(fit, field) for fit in fits.values()]

    aic, bic = np.array(each("aic")), np.array(each("bic"))
    columns = {
        "model": list(fits),
        "log_likelihood": each("log_likelihood"),
        "n_params": each("n_params"),
        "aic": each("aic"),
        "delta_aic": (aic - aic.min()).tolist(),
        "weight": softmax(-aic / 2).tolist(),
        "bic": each("bic"),
        "delta_bic": (bic - np.fmin.reduce(bic)).tolist(),
        "status": each("status"),
    }
    return Comparison(columns, tuple(doubts))
