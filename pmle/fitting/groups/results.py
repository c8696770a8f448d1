"""The fits of all groups, kept as arrays where they are regular."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import numpy as np
from numpy.typing import ArrayLike

from pmle.data.binding import Binding, column_name
from pmle.data.dataset import Dataset
from pmle.errors import EmptyError
from pmle.fitting.estimation import Computed, Estimation, Saved, frozen
from pmle.fitting.groups.grouping import Grouping, Labels, Subset
from pmle.fitting.many.batch import Solutions
from pmle.fitting.record import Fit, estimation_of
from pmle.fitting.search.options import LARGEST_DENSE
from pmle.models.model import Model, definition_of
from pmle.models.problem import Problem
from pmle.models.tracing.traced import Traced
from pmle.numerics.arrays import Params
from pmle.numerics.settings import pmle_settings
from pmle.verdict.findings import Finding, Verdict


@jax.jit
def _each_log_prior(prior: Traced, params: Params) -> jax.Array:
    return jax.vmap(prior)(params)


class Results:
    """The regular fits as arrays with the groups on a first axis, and the others as `Fit`s."""

    def __init__(
        self,
        model: Model,
        data: Dataset | None,
        groups: Labels,
        binding: Binding,
        saved: Saved | None = None,
    ) -> None:
        self.model, self.definition, self.data = model, definition_of(model), data
        self.groups, self.binding, self.saved, self.weights = groups, binding, saved, None
        self.layout = self.definition.layout()
        if data is not None and isinstance(groups, Grouping):
            self.weights = binding.read_weights(data, len(groups.order), "row")
            self.data = self.definition.without(data, [*(groups.names or ()), *binding.columns])
        self.remarks: tuple[Finding, ...] = ()
        """Those that hold for all the regular fits."""
        count, size = len(groups.labels), self.layout.size
        self.regular, self.z = np.zeros(count, bool), np.zeros((count, size))
        self.root = np.zeros((count, size, size if size <= LARGEST_DENSE else 0))
        self.value, self.n_obs = np.zeros(count), np.zeros(count)
        self.traces = [np.zeros(0)] * count
        self.others: dict[int, Fit] = {}

    def keep(self, groups: np.ndarray, solved: Solutions, n_obs: np.ndarray) -> int:
        """Record the regular fits of a batch, and return how many they are."""
        fine = np.flatnonzero(solved.regular[: len(groups)])
        kept = groups[fine]
        self.regular[kept], self.n_obs[kept] = True, n_obs[fine]
        self.z[kept], self.root[kept] = solved.z[fine], solved.root[fine]
        self.value[kept] = solved.value[fine]
        for group, trace in zip(kept.tolist(), solved.traces[fine], strict=True):
            self.traces[group] = trace
        return len(kept)

    def data_of(self, group: int) -> tuple[Dataset | None, Binding]:
        """One group's data, if they are at hand, and the options to bind them with."""
        if self.data is None or not isinstance(self.groups, Grouping):
            return None, self.binding
        rows = self.groups.rows(group)
        weights = None if self.weights is None else self.weights[rows]
        subset = Subset(self.data, rows, len(self.groups.order))
        named = self._weights_column
        return subset, dataclasses.replace(self.binding, weights=named or weights)

    @functools.cached_property
    def _weights_column(self) -> str | None:
        return column_name(self.binding.weights, self.data)

    def problem(self, group: int) -> Problem:
        """The model joined to one group's data, which must be at hand."""
        data, binding = self.data_of(group)
        assert data is not None
        return self.definition.bind(data, binding)

    def own_problem(self, group: int) -> Problem:
        """The same, in which the columns that this group's rows cannot tell apart are aliased."""
        data, binding = self.data_of(group)
        assert data is not None
        try:
            return self.definition.for_some_rows().bind(data, binding)
        except EmptyError:  # A formula that none of these rows uses need not stop the others.
            return self.problem(group)

    def verdict(self, group: int) -> Verdict:
        """The verdict on a regular group."""
        return Verdict(self.z[group], self.value[group], self.remarks, self.root[group])

    def fail(self, group: int, reason: str) -> None:
        """Record a group that cannot be fitted."""
        found, size = Finding("failed", self.layout.shown_names, reason), self.layout.size
        verdict = Verdict(np.full(size, np.nan), np.nan, (found,), np.zeros((size, 0)))
        self.others[group] = self._fit_of(group, verdict, np.nan, np.nan, np.array([np.nan]))

    @functools.cached_property
    def log_priors(self) -> np.ndarray:
        """The log-prior of each regular fit."""
        with pmle_settings():
            if (prior := self.definition.prior()) is None:
                return np.zeros(len(self.z))
            return np.asarray(_each_log_prior(prior, self.layout.tree(self.layout.values(self.z))))

    def _fit_of(
        self, group: int, verdict: Verdict, log_prior: float, n_obs: float, trace: np.ndarray
    ) -> Fit:
        data, binding = self.data_of(group)
        estimation = Estimation(
            self.definition, data, binding, verdict, Computed(), saved=self.saved
        )
        numbers = float(-verdict.value - log_prior), float(log_prior), float(n_obs)
        return Fit(self.model, data, *numbers, frozen(trace), 1, 1, estimation)

    def fit(self, group: int) -> Fit:
        """One group's fit."""
        if not self.regular[group]:
            return self.others[group]
        trace = -self.traces[group][~np.isnan(self.traces[group])]
        return self._fit_of(
            group, self.verdict(group), self.log_priors[group], self.n_obs[group], trace
        )

    def with_own_aliasing(self) -> list[int]:
        """The groups in which other coefficients are aliased than in the whole data."""
        layouts = ((group, estimation_of(fit).layout) for group, fit in self.others.items())
        return [group for group, own in layouts if (own.aliased != self.layout.aliased).any()]

    def stacked(self, regular: np.ndarray, read: Callable[[Fit], ArrayLike]) -> np.ndarray:
        """A quantity for all groups, given its values for the regular ones."""
        values = np.array(regular)
        for group, fit in self.others.items():
            values[group] = read(fit)
        return frozen(values)
