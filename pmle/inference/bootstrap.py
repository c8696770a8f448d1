"""The bootstrap: by unit, by cluster, or from the fitted story."""

import collections
import dataclasses
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from pmle.errors import DataError, FitWarning, ModelError
from pmle.fitting import batch
from pmle.fitting.driver import Driver
from pmle.fitting.mixtures import is_mixture
from pmle.fitting.objective import Objective
from pmle.fitting.options import NEWTON_STEPS, Options
from pmle.fitting.result import Fit
from pmle.fitting.search import Search
from pmle.fitting.verdict import CONVERGED
from pmle.inference import labels
from pmle.inference.estimates import (
    Estimates,
    Quantity,
    check_level,
    cluster_notes,
    require_likelihood,
    require_maximum,
)
from pmle.inference.profile import inner_point
from pmle.models.bound import Part
from pmle.models.hosts import Hosts
from pmle.models.story.story import Story
from pmle.numerics.settings import in_threads, pmle_settings

Parts = tuple[Part, ...]


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Bootstrap(Estimates):
    """Percentile intervals, with the replicates that they came from."""

    status: np.ndarray
    """Each replicate's status."""
    _draws: np.ndarray

    @property
    def draws(self) -> Any:
        """Every replicate's estimate, shaped like `value` with the replicates on a first axis."""
        return self._shaped(self._draws)

    @property
    def converged(self) -> np.ndarray:
        """Which replicates reached a maximum."""
        return np.isin(self.status, CONVERGED)


def bootstrap(
    fit: Fit,
    of: Any = None,
    *,
    level: float = 0.95,
    n: int = 1000,
    parametric: bool = False,
    cluster: Any = None,
    seed: int = 0,
) -> Bootstrap:
    """Refit to `n` resampled data sets, as a batch, and read off percentile intervals.

    It resamples units, or whole clusters (a column's name or an array; a log_joint needs one), or
    with `parametric` draws new data from the fitted story. Each replicate starts at the fit, and
    a mixture's components are matched to the fit's. Replicates that do not converge are counted
    and warned of: the errors leave them out, and so do the intervals, except for those that
    diverged, which lie beyond one end.
    """
    check_level(level)
    if not isinstance(n, int | np.integer) or n < 2:
        raise ModelError(f"n must be a whole number of replicates from 2, not {n!r}")
    with pmle_settings():
        quantity = Quantity(fit, of)
        require_maximum(fit, "the bootstrap")
        values, status = _Replicates(fit, parametric, cluster, seed).solve(n)
        driver, z = Driver(Objective(fit._problem)), inner_point(fit)
        if is_mixture(driver):
            swaps = labels.symmetries(driver, z)
            values = labels.align(values, fit._values, fit._errors, swaps)
        draws, value = quantity.at(values), quantity.value

    converged, notes = np.isin(status, CONVERGED), []
    ranked = converged | (status == "diverged")
    errors = (
        draws[converged].std(axis=0, ddof=1) if converged.sum() > 1 else np.full_like(value, np.nan)
    )
    ends = (
        np.quantile(draws[ranked], [0.5 - level / 2, 0.5 + level / 2], axis=0)
        if converged.sum() > 1
        else (errors, errors)
    )
    if not converged.all():
        told = ", ".join(
            f"{count} {own}"
            for own, count in collections.Counter(status[~converged].tolist()).items()
        )
        notes.append(
            f"{n - converged.sum()} of {n} replicates did not converge ({told}): see .status."
        )
        warnings.warn(notes[0], FitWarning, 2)
    kind = (
        "parametric"
        if parametric
        else "resampling units"
        if cluster is None
        else "resampling clusters"
    )
    return Bootstrap(
        **quantity.columns(stderr=errors, lower=ends[0], upper=ends[1]),
        level=level,
        method=f"Bootstrap percentile intervals ({kind}, {n:,} replicates)",
        notes=notes + cluster_notes(fit, cluster),
        status=status,
        _draws=draws,
    )


class _Replicates:
    """Makes and fits the data sets of a bootstrap, a block at a time."""

    def __init__(self, fit: Fit, parametric: bool, cluster: Any, seed: int) -> None:
        fit._problem.require_at_hand()
        self.fit, self.bound, self.seed = (
            fit,
            dataclasses.replace(fit._problem, hosts=Hosts()),
            seed,
        )
        self.z = inner_point(fit)
        self.simulate: Callable[[np.ndarray], list[Parts]] | None = None
        if parametric:
            if cluster is not None or not isinstance(fit.model, Story):
                raise ModelError("a parametric bootstrap draws from a story, and takes no cluster")
            require_likelihood(fit, "a parametric bootstrap")
            self.simulate = self.bound.simulator(fit.params)  # type: ignore[attr-defined]
            self.terms = round(fit.n_obs)
            return
        if cluster is None and not isinstance(fit.model, Story):
            raise ModelError(
                "a log_joint's terms need not be independent, so resampling needs cluster=: the "
                "group of each term, such as np.arange(n) if each stands alone"
            )
        self.units = self.bound.units().trimmed()
        self.terms = len(self.units.weights)
        self.groups = (
            None
            if cluster is None
            else np.unique(self.units.labels(cluster, "cluster"), return_inverse=True)[1]
        )
        if (
            self.groups is None and fit._binding.sampling
        ):  # each unit is drawn whole, with its weight
            self.groups = np.cumsum(self.units.weights != 0).clip(1) - 1
        if (self.units.weights.sum() if self.groups is None else self.groups.max() + 1) < 2:
            raise DataError("resampling needs at least two independent units or clusters")

    def _weights(self, rng: np.random.Generator, count: int) -> np.ndarray:
        weights = self.units.weights
        if self.groups is None and (weights != 1).any():
            total = round(weights.sum())
            return rng.multinomial(total, weights / weights.sum(), count) * (weights.sum() / total)
        size = len(weights) if self.groups is None else self.groups.max() + 1
        picks = rng.integers(0, size, (count, size)) + size * np.arange(count)[:, None]
        counts = np.bincount(picks.ravel(), minlength=count * size).reshape(count, size)
        return weights * (counts if self.groups is None else counts[:, self.groups])

    def _block(self, number: int, count: int) -> tuple[np.ndarray, np.ndarray, list[Any]]:
        """One block's coordinates, which of them are final, and the data of the others."""
        rng, fit = np.random.default_rng([self.seed, number]), self.fit
        if self.simulate is None:
            weights = self._weights(rng, count)
            parts: Parts | None = self.units.reweighted(weights)

            def member(k: int) -> Parts:
                return self.units.reweighted(weights[k])
        else:
            members = self.simulate(rng.integers(2**62, size=count))
            member = members.__getitem__  # type: ignore[assignment]
            parts = (
                batch.stack(members, count) if len(set(map(batch.shape_of, members))) == 1 else None
            )
        z, regular = np.tile(self.z, (count, 1)), np.zeros(count, bool)
        if parts is not None and len(parts) <= 4 and len(self.z):
            block = batch.Block(self.bound.program, parts, count, shared=self.simulate is None)
            solved = block.solve(
                self.z, NEWTON_STEPS, fit._root if fit.status == "regular" else None
            )
            z, regular = solved.z, solved.regular
        return z, regular, [None if regular[k] else member(k) for k in range(count)]

    def solve(self, n: int) -> tuple[np.ndarray, np.ndarray]:
        """Each replicate's flat scalars and status."""
        count = batch.block_size(self.terms, 2, n)

        def run(number: int) -> tuple[np.ndarray, np.ndarray]:
            z, regular, members = self._block(number, count)
            status = np.full(count, "regular", "U16")
            for k in np.flatnonzero(~regular[: n - number * count]):
                z[k], status[k] = self._alone(
                    members[k], z[k] if self.fit.status == "regular" else self.z
                )
            return z, status

        blocks = [run(0), *in_threads(run, range(1, -(-n // count)))]  # the first one compiles
        z, status = (np.concatenate(own)[:n] for own in zip(*blocks, strict=True))
        return np.where((status == "failed")[:, None], np.nan, self.fit._layout.values(z)), status

    def _alone(self, parts: Parts, z: np.ndarray) -> tuple[np.ndarray, str]:
        search = Search(Driver(Objective(self.bound, parts)), Options(starts=1))
        try:
            verdict = search.run(z, np.ones(len(z), bool), dense=True).verdict
        except (DataError, ModelError):
            return z, "failed"
        return verdict.z, verdict.status
