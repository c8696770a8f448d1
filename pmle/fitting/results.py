"""The fits of all groups, kept as arrays where they are regular."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from pmle.data.binding import Binding
from pmle.data.dataset import Dataset
from pmle.fitting.batch import Batch
from pmle.fitting.grouping import Grouping, Labels, Subset
from pmle.fitting.result import Fit, frozen
from pmle.fitting.saving import Saved
from pmle.fitting.verdict import Finding, Verdict
from pmle.models.model import Model
from pmle.models.tracing.traced import Traced
from pmle.numerics.settings import pmle_settings
from pmle.params.layout import Layout


@jax.jit
def _each_log_prior(prior: Traced, params: Any) -> jax.Array:
    return jax.vmap(prior)(params)


class Results:
    """The regular fits as arrays, and the others as `Fit`s."""

    def __init__(
        self,
        model: Model,
        layout: Layout,
        data: Dataset | None,
        groups: Labels,
        binding: Binding,
        saved: Saved | None = None,
    ) -> None:
        self.model, self.layout, self.data, self.groups = model, layout, data, groups
        self.binding, self.saved, self.weights = binding, saved, None
        if data is not None and isinstance(groups, Grouping):
            self.weights = binding.read_weights(data, len(groups.order), "row")
            self.data = model._without(data, [*(groups.names or ()), *binding.columns])
        self.remarks: tuple[Finding, ...] = ()
        """Those that hold for all the regular fits."""
        count, size = len(groups.labels), layout.size
        self.regular = np.zeros(count, bool)
        self.z, self.root = (
            np.zeros((count, size)),
            np.zeros((count, size, size if size <= 500 else 0)),
        )
        self.value, self.n_obs = np.zeros(count), np.zeros(count)
        self.traces: list[Any] = [None] * count
        self.others: dict[int, Fit] = {}

    def keep(self, groups: np.ndarray, solved: Batch, n_obs: np.ndarray) -> int:
        """Record the regular fits of a batch, and return how many they are."""
        fine = np.flatnonzero(solved.regular[: len(groups)])
        own = groups[fine]
        self.z[own], self.root[own], self.value[own] = (
            solved.z[fine],
            solved.root[fine],
            solved.value[fine],
        )
        self.regular[own], self.n_obs[own] = True, n_obs[fine]
        for group, trace in zip(own.tolist(), solved.traces[fine], strict=True):
            self.traces[group] = trace
        return len(own)

    def data_of(self, group: int) -> tuple[Any, Binding]:
        """One group's data, if they are at hand, and the options to bind them with."""
        if self.data is None or not isinstance(self.groups, Grouping):
            return None, self.binding
        rows = self.groups.rows(group)
        weights = None if self.weights is None else self.weights[rows]
        subset = Subset(self.data, rows, len(self.groups.order))
        return subset, dataclasses.replace(self.binding, weights=weights)

    def verdict(self, group: int) -> Verdict:
        """The verdict on a regular group."""
        return Verdict(self.z[group], self.value[group], self.remarks, self.root[group])

    def fail(self, group: int, reason: str) -> None:
        """Record a group that cannot be fitted."""
        found = Finding("failed", self.layout.names, reason)
        size = self.layout.size
        verdict = Verdict(np.full(size, np.nan), np.nan, (found,), np.zeros((size, 0)))
        self.others[group] = self._fit_of(group, verdict, np.nan, np.nan, np.array([np.nan]))

    @functools.cached_property
    def log_priors(self) -> np.ndarray:
        """The log-prior of each regular fit."""
        with pmle_settings():
            if (prior := self.model._prior()) is None:
                return np.zeros(len(self.z))
            return np.asarray(_each_log_prior(prior, self.layout.tree(self.layout.values(self.z))))

    def _fit_of(
        self, group: int, verdict: Verdict, log_prior: float, n_obs: float, trace: np.ndarray
    ) -> Fit:
        data, binding = self.data_of(group)
        fit = Fit(
            self.model,
            data,
            float(-verdict.value - log_prior),
            float(log_prior),
            float(n_obs),
            frozen(trace),
            1,
            1,
            verdict,
            binding,
            _saved=self.saved,
        )
        vars(fit)["_layout"] = self.layout
        return fit

    def fit(self, group: int) -> Fit:
        """One group's fit."""
        if not self.regular[group]:
            return self.others[group]
        trace, verdict = self.traces[group], self.verdict(group)
        return self._fit_of(
            group, verdict, self.log_priors[group], self.n_obs[group], -trace[~np.isnan(trace)]
        )

    def stacked(self, regular: np.ndarray, read: Callable[[Fit], Any]) -> np.ndarray:
        """A quantity for all groups, given its values for the regular ones."""
        values = np.array(regular)
        for group, fit in self.others.items():
            values[group] = read(fit)
        return frozen(values)
