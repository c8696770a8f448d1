"""Likelihood-ratio tests and tables of information criteria."""

import itertools
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import chdtrc, softmax

from pmle.data import digest
from pmle.errors import DataError, FitWarning, ModelError, listing
from pmle.fitting.objective import Objective
from pmle.fitting.report import Report, Reported, fixed
from pmle.fitting.result import Fit
from pmle.inference.estimates import require_fit, require_likelihood
from pmle.models.program import Program
from pmle.numerics.settings import pmle_settings

_NEARBY = 0.01
"""How far from the estimates two priors are compared, relative to each coordinate."""


def _digests(fit: Fit) -> dict[Any, list[float]]:
    """The fingerprints of each column that a fit read, over all its blocks and processes."""
    bound, local = fit._problem, []
    for block in bound.blocks():
        weights = block.row_weights() if fit._binding.weights is not None else None
        local.append({own.name: digest.digests(own, weights) for own in block.columns()})
    blocks = [own for some in bound.hosts.share(local) for own in some]
    return {
        name: list(map(sum, itertools.zip_longest(*(own[name] for own in blocks), fillvalue=0.0)))
        for name in blocks[0]
    }


def _require_same_data(fits: Mapping[str, Fit]) -> None:
    with pmle_settings():
        found = {name: _digests(fit) for name, fit in fits.items()}
    kinds = digest.kinds(d for own in found.values() for some in own.values() for d in some)

    def read(name: str) -> tuple[dict[Any, list[int]], list[int]]:
        own = {column: [kinds[d] for d in some] for column, some in found[name].items()}
        return own, sorted(d for column in fits[name]._joined.outcomes() for d in own[column.name])

    (first, fit, (columns, outcomes)), *others = [(n, fit, read(n)) for n, fit in fits.items()]
    for name, other, (own, drawn) in others:
        everything = [{d for digests in side.values() for d in digests} for side in (columns, own)]
        if outcomes and drawn:
            same = outcomes == drawn
        elif outcomes or drawn:
            same = set(outcomes or drawn) <= everything[0] & everything[1]
        else:
            shared = [n for n in columns.keys() & own.keys() if len(columns[n]) == len(own[n]) == 1]
            same = bool(everything[0] & everything[1]) and all(columns[n] == own[n] for n in shared)
        counts = (
            ""
            if not abs(fit.n_obs - other.n_obs) > 1e-9 * fit.n_obs
            else f" ({fit.n_obs:g} and {other.n_obs:g} observations)"
        )
        if counts or not same:
            raise DataError(
                f"{first} and {name} were fitted to different data{counts}, so their likelihoods "
                "cannot be compared. Fit both to the same rows, outcomes and weights."
            )


def _doubts(fits: Mapping[str, Fit], *, priors_matter: bool = True) -> list[str]:
    doubts = []
    if short := [name for name, fit in fits.items() if fit.status in ("unfinished", "unbounded")]:
        doubts.append(f"The log-likelihood of {listing(short)} is not a maximum.")
    smoothed = [name for name, fit in fits.items() if fit._joined.program.has_prior]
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
    """
    fits = {"the smaller model": smaller, "the larger model": larger}
    for fit in fits.values():
        require_fit(fit)
        require_likelihood(fit, "lr_test")
    _require_same_data(fits)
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
    if statistic < -1e-5:
        doubts.append(
            "The larger model fits worse: it does not contain the smaller, or missed its "
            "best optimum."
        )
    if edges := _null_edges(smaller, larger):
        doubts.append(
            f"The null is on the edge of the range of {listing(edges)}, where the chi-squared "
            "approximation fails. For a single such parameter the p-value is about twice too large."
        )
    elif larger._joined.program.mixes and _more_components(smaller, larger):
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
    small, large = smaller._joined.program, larger._joined.program
    if not (small.has_prior and large.has_prior):
        return False
    rng = np.random.default_rng(0)

    def near(fit: Fit) -> np.ndarray:
        layout, z = fit._layout, fit._layout.from_edge(fit._verdict.z, 5.0)
        return layout.values(
            z
            + _NEARBY * np.where(layout.curved, 1.0, np.abs(z) + 1e-3) * rng.standard_normal(len(z))
        )

    with pmle_settings():
        for values in (smaller._values, near(smaller), near(smaller)):
            shared = dict(zip(smaller.names, values, strict=True))
            filled = [
                shared.get(name, own) for name, own in zip(larger.names, near(larger), strict=True)
            ]
            priors = [
                program.compiled(Program.log_prior)(program.layout.tree(np.array(own)))
                for program, own in ((small, values), (large, filled))
            ]
            if not np.isclose(priors[0], priors[1], rtol=1e-10, atol=1e-10):
                return False
    return True


def _more_components(smaller: Fit, larger: Fit) -> bool:
    def weights(fit: Fit) -> int:
        blocks = fit._layout.blocks.values()
        return sum(b.shape[-1] for b in blocks if b.declaration.kind == "simplex")

    return not smaller._joined.program.mixes or weights(larger) > weights(smaller)


def _null_edges(smaller: Fit, larger: Fit) -> list[str]:
    """The larger model's parameters that the smaller holds on an edge, openly or in effect."""
    layout, small = larger._layout, smaller._layout
    known = dict(zip(small.names, smaller._values, strict=True))
    held = {name for name, free in zip(small.names, small.free, strict=True) if not free}
    values = np.array([known.get(name, np.nan) for name in layout.names])
    on_edge = layout.free & ((values == layout.low) | (values == layout.high))
    if edges := [layout.names[i] for i in np.flatnonzero(on_edge) if layout.names[i] in held]:
        return edges
    # A parameter that the smaller model lacks may give it in the limit, as size does the Poisson.
    try:
        z, _ = layout.start(np.where(np.isnan(values), larger._values, values))
    except ModelError:
        z = larger._verdict.z
    with pmle_settings():
        objective = Objective(larger._problem)
        for i in np.flatnonzero(layout.curved & np.isnan(values[layout.owners]))[:20]:
            for limit in (-25.0, 25.0):
                moved = np.where(np.arange(len(z)) == i, limit, z)
                if (
                    abs(
                        objective.value(moved) + objective.log_prior(moved) + smaller.log_likelihood
                    )
                    < 1e-3
                ):
                    return [layout.names[layout.owners[i]]]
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
                str(cell) if own is None else fixed(cell, own)
                for cell, own in zip(row, decimals, strict=True)
            ]
            for row in zip(*self._columns.values(), strict=True)
        ]
        headers = ["model", "log-lik.", "params", "AIC", "dAIC", "weight", "BIC", "dBIC", "status"]
        return Report("Models by AIC, best first", headers, rows, self.notes)


def compare(fits: Mapping[str, Fit]) -> Comparison:
    """A table of named fits to the same data, with their differences and Akaike weights."""
    if not isinstance(fits, Mapping) or not fits:
        raise ModelError('compare takes a dict of fits by name, such as {"gamma": a, "normal": b}')
    for fit in fits.values():
        require_fit(fit)
        require_likelihood(fit, "compare")
    fits = dict(
        sorted(((str(name), fit) for name, fit in fits.items()), key=lambda item: item[1].aic)
    )
    _require_same_data(fits)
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
