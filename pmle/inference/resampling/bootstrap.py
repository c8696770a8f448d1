"""The percentile bootstrap: by unit, by cluster, or from the fitted story."""

import collections
import warnings
from dataclasses import dataclass

import numpy as np

from pmle.errors import FitWarning, ModelError
from pmle.fitting.estimates import Estimates, fields_of
from pmle.fitting.record import Fit, estimation_of
from pmle.fitting.search.mixtures import is_mixture
from pmle.inference.quantity import Of, Quantity
from pmle.inference.requirements import (
    check_level,
    require_estimates,
    require_likelihood,
    require_maximum,
)
from pmle.inference.resampling import label_switching
from pmle.inference.resampling.replicates import Resampling, Scheme, Simulation, fit_replicates
from pmle.inference.robust import cluster_notes, prior_notes
from pmle.models.story.bound.sources import StoryRows
from pmle.numerics.arrays import PyTree
from pmle.numerics.settings import pmle_settings
from pmle.verdict.findings import CONVERGED


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Bootstrap(Estimates):
    """Percentile intervals, with the replicates that they came from."""

    status: np.ndarray
    """Each replicate's status."""
    _draws: np.ndarray

    @property
    def draws(self) -> PyTree:
        """Every replicate's estimate, shaped like `value` with the replicates on a first axis."""
        return self._shaped(self._draws)

    @property
    def converged(self) -> np.ndarray:
        """Which replicates reached a maximum."""
        return np.isin(self.status, CONVERGED)


def bootstrap(
    fit: Fit,
    of: Of = None,
    *,
    level: float = 0.95,
    n: int = 1000,
    parametric: bool = False,
    cluster: object = None,
    seed: int = 0,
) -> Bootstrap:
    """Refit to `n` resampled data sets, and read off percentile intervals.

    Each replicate starts at the fit, and a mixture's components are matched to the fit's.
    Replicates that do not converge are counted and warned of. The errors leave them out. So do the
    intervals, except for those that diverged, which lie beyond one end. With `expected_rows`,
    each replicate has a Poisson number of rows.

    Args:
        fit: the result of `pmle.fit`.
        of: a parameter's name, a JAX function of `p`, a prediction, or None for all.
        level: the intervals' coverage.
        n: how many replicates to fit.
        parametric: whether to draw new data from the fitted story, in place of resampling units.
        cluster: a column's name or an array, to resample whole clusters. A log_joint needs one.
        seed: the same seed gives the same replicates.

    Returns:
        `Estimates` that also have each replicate's `draws` and `status`.

    >>> import pmle
    >>> fit = pmle.fit(pmle.iid(pmle.dist.Poisson), [1, 2, 6, 7, 3, 5])
    >>> pmle.bootstrap(fit, "rate", n=200).draws.shape
    (200,)
    """
    check_level(level)
    if not isinstance(n, int | np.integer) or n < 2:
        raise ModelError(f"n must be a whole number of replicates from 2, not {n!r}")
    estimation = require_estimates(fit)
    with pmle_settings():
        quantity = Quantity(estimation, of)
        quantity.require_no_effects("the bootstrap")
        require_maximum(fit, "the bootstrap")
        scheme, kind = _scheme(fit, parametric, cluster)
        values, status = fit_replicates(estimation, scheme, n, seed)
        if is_mixture(problem := estimation.problem()):
            swaps = label_switching.symmetries(problem, estimation.inner_point)
            values = label_switching.align(values, estimation.values, estimation.errors, swaps)
        draws = quantity.at(values)
        errors = np.full_like(quantity.value, np.nan)

    converged, ends, notes = np.isin(status, CONVERGED), [errors, errors], []
    root = errors[:, None]
    if converged.sum() > 1:
        root = (draws[converged] - draws[converged].mean(axis=0)).T / np.sqrt(converged.sum() - 1)
        errors, ranked = draws[converged].std(axis=0, ddof=1), converged | (status == "diverged")
        ends = list(np.quantile(draws[ranked], [0.5 - level / 2, 0.5 + level / 2], axis=0))
    errors, *ends = (np.where(quantity.aliased, np.nan, x) for x in (errors, *ends))
    if not converged.all():
        counts = collections.Counter(status[~converged].tolist())
        listed = ", ".join(f"{count} {name}" for name, count in counts.items())
        notes.append(
            f"{counts.total()} of {n} replicates did not converge ({listed}): see .status."
        )
    if (undefined := np.isnan(draws[converged]).any(axis=1)).any():
        notes.append(f"The quantity is NaN in {undefined.sum()} of {n} replicates: see .draws.")
    for message in notes:
        warnings.warn(message, FitWarning, 2)
    if isinstance(scheme, Resampling):
        notes += cluster_notes(problem, cluster, scheme.independent)
    notes += prior_notes(problem)
    return Bootstrap(
        **fields_of(quantity, errors, ends),
        level=level,
        method=f"Bootstrap percentile intervals ({kind}, {n:,} replicates)",
        notes=notes,
        status=status,
        _draws=draws,
        _roots=[root],
    )


def _scheme(fit: Fit, parametric: bool, cluster: object) -> tuple[Scheme, str]:
    """The way to make replicates, and what the table's title calls it."""
    problem = estimation_of(fit).problem()
    problem.rows.require_in_memory()
    if not parametric:
        kind = "resampling units" if cluster is None else "resampling clusters"
        return Resampling(problem, cluster), kind
    if cluster is not None or not isinstance(problem.rows, StoryRows):
        raise ModelError("a parametric bootstrap draws from a story, and takes no cluster")
    require_likelihood(fit, "a parametric bootstrap")
    return Simulation(problem.rows, estimation_of(fit).params, fit.n_obs), "parametric"
