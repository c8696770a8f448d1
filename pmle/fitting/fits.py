"""The record of one fit a group."""

import collections
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from pmle.data.dataset import Dataset
from pmle.errors import DataError, ModelError, suggestion
from pmle.fitting.batch import Batch
from pmle.fitting.grouping import Grouping, Subset
from pmle.fitting.report import Report, Reported, number
from pmle.fitting.result import Fit, frozen
from pmle.fitting.verdict import CONVERGED, Finding, Verdict
from pmle.models.bound import Priors
from pmle.models.model import Model
from pmle.models.story.posterior import Posterior
from pmle.params.layout import Layout

_SHOWN_GROUPS = 20
_SHOWN_PARAMETERS = 6


class Results:
    """The regular fits as arrays, and the others as `Fit`s."""

    def __init__(
        self,
        model: Model,
        layout: Layout,
        data: Dataset,
        weights: Any,
        groups: Grouping,
        missing: str,
    ) -> None:
        self.model, self.layout, self.data, self.weights = model, layout, data, weights
        self.groups, self.missing = groups, missing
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

    def data_of(self, group: int) -> tuple[Dataset, dict[str, Any]]:
        """One group's data, and the options to bind them with."""
        rows = self.groups.rows(group)
        weights = None if self.weights is None else self.weights[rows]
        return Subset(self.data, rows, len(self.groups.order)), {
            "weights": weights,
            "missing": self.missing,
        }

    def fail(self, group: int, reason: str) -> None:
        """Record a group that cannot be fitted."""
        found = Finding("failed", self.layout.names, reason)
        size = self.layout.size
        verdict = Verdict(np.full(size, np.nan), np.nan, (found,), np.zeros((size, 0)))
        self.others[group] = self._record(group, verdict, np.nan, np.nan, np.array([np.nan]))

    @functools.cached_property
    def log_priors(self) -> np.ndarray:
        """The log-prior of each regular fit."""
        with jax.enable_x64():
            priors = Priors(self.layout, self.model._log_prior)
            if not priors.has_prior:
                return np.zeros(len(self.z))
            return np.asarray(
                jax.jit(jax.vmap(lambda z: priors.log_prior(self.layout.constrain(z))))(self.z)
            )

    def _record(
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
        )
        vars(fit)["_layout"] = self.layout
        return fit

    def fit(self, group: int) -> Fit:
        """One group's fit."""
        if not self.regular[group]:
            return self.others[group]
        trace, verdict = (
            self.traces[group],
            Verdict(self.z[group], self.value[group], (), self.root[group]),
        )
        return self._record(
            group, verdict, self.log_priors[group], self.n_obs[group], -trace[~np.isnan(trace)]
        )

    def stacked(self, regular: np.ndarray, read: Callable[[Fit], Any]) -> np.ndarray:
        """A quantity for all groups, given its values for the regular ones."""
        values = np.array(regular)
        for group, fit in self.others.items():
            values[group] = read(fit)
        return frozen(values)


class Fits(Reported, Mapping[Any, Fit]):
    """Maps each group to its `Fit`, and stacks their results in the order of `groups`."""

    def __init__(self, results: Results) -> None:
        self._results = results

    @functools.cached_property
    def _positions(self) -> dict[Any, int]:
        return {label: k for k, label in enumerate(self._results.groups.labels)}

    def __getitem__(self, group: Any) -> Fit:
        return self._results.fit(self._positions[group])

    def __iter__(self) -> Iterator[Any]:
        return iter(self._results.groups.labels)

    def __len__(self) -> int:
        return len(self._results.groups.labels)

    @property
    def model(self) -> Model:
        """The model, with the levels found in the whole data."""
        return self._results.model

    @property
    def groups(self) -> list[Any]:
        """The groups' labels, sorted; tuples if `by` was a list of names."""
        return list(self)

    @functools.cached_property
    def _values(self) -> np.ndarray:
        results = self._results
        return results.stacked(results.layout.values(results.z), lambda fit: fit._values)

    @functools.cached_property
    def _errors(self) -> np.ndarray:
        results = self._results
        errors = np.linalg.norm(results.layout.derivatives(results.z, results.root), axis=-1)
        return results.stacked(errors, lambda fit: fit._errors)

    @property
    def params(self) -> Any:
        """The estimates, shaped like the declarations with the groups on a first axis."""
        return self._results.layout.tree(self._values.copy())

    @property
    def stderr(self) -> Any:
        """The standard errors, shaped like `params`."""
        return self._results.layout.tree(self._errors.copy())

    @functools.cached_property
    def log_likelihood(self) -> np.ndarray:
        """Each group's log-likelihood."""
        results = self._results
        return results.stacked(-results.value - results.log_priors, lambda fit: fit.log_likelihood)

    @functools.cached_property
    def status(self) -> np.ndarray:
        """Each group's status, which is "failed" if it could not be fitted."""
        return self._results.stacked(np.full(len(self), "regular", "U16"), lambda fit: fit.status)

    @property
    def converged(self) -> np.ndarray:
        """Whether each group's estimates are a maximum."""
        return np.isin(self.status, CONVERGED)

    def to_dict(self) -> dict[str, list[Any]]:
        """One row a group: its labels, status and log-likelihood, and each estimate and error."""
        groups = self._results.groups
        labels = (
            zip(*groups.labels, strict=True)
            if isinstance(groups.by, list) and groups.names
            else [groups.labels]
        )
        columns = [*zip(groups.names or ["group"], map(list, labels), strict=True)]
        columns += [
            ("status", self.status.tolist()),
            ("log_likelihood", self.log_likelihood.tolist()),
        ]
        for k, name in enumerate(self._results.layout.names):
            columns += [
                (name, self._values[:, k].tolist()),
                (f"{name}_stderr", self._errors[:, k].tolist()),
            ]
        table: dict[str, list[Any]] = {}
        for name, column in columns:
            while name in table:
                name += "_"
            table[name] = column
        return table

    def _routed(
        self, data: Any, by: Any, ask: Callable[[Fit, Dataset], Any]
    ) -> list[tuple[np.ndarray, Any]]:
        """The rows of each group in these data, and its fit's answer for them."""
        known = self._results.groups
        if by is None and known.names is None:
            raise ModelError("these groups came from an array, so pass by= for the new rows too")
        table = Dataset(data)
        groups = Grouping(table, known.by if by is None else by)
        table = self.model._without(table, groups.names or ())
        answers = []
        for k, label in enumerate(groups.labels):
            if label not in self._positions:
                raise DataError(
                    f"row {groups.rows(k)[0]} is in the group {label!r}, which was not fitted. "
                    f"{suggestion(label, self)}"
                )
            if (fit := self[label]).status == "failed":
                raise DataError(
                    f"row {groups.rows(k)[0]} is in the group {label!r}, whose fit failed: "
                    f"{fit.findings[0].message}"
                )
            answers.append(
                (groups.rows(k), ask(fit, Subset(table, groups.rows(k), len(groups.order))))
            )
        return answers

    def log_prob(self, data: Any, *, by: Any = None) -> np.ndarray:
        """Each row's log-likelihood under its own group's fit."""
        answers = self._routed(data, by, lambda fit, rows: fit.log_prob(rows))
        if any(np.shape(terms) != rows.shape for rows, terms in answers):
            raise ModelError(
                "the model does not give one term a row: use each group's own log_prob"
            )
        return _in_order(answers)

    def posterior(self, name: str, data: Any, *, by: Any = None) -> Posterior:
        """`Fit.posterior` for each row, under its own group's fit."""
        answers = self._routed(data, by, lambda fit, rows: fit.posterior(name, rows))
        first = answers[0][1]
        if first._probs is not None:
            return Posterior(
                name, first._labels, _in_order([(rows, own.probs) for rows, own in answers])
            )
        shape = (sum(len(rows) for rows, _ in answers), *first.mean.shape[1:])

        def ask(what: str, at: Any) -> np.ndarray:
            at = np.broadcast_to(at, np.broadcast_shapes(np.shape(at), shape))
            axis = at.ndim - len(shape)
            return _in_order(
                [(rows, own._ask(what, at.take(rows, axis))) for rows, own in answers], axis
            )

        return Posterior(name, None, None, ask)

    def predict(self, name: str, data: Any, *, by: Any = None) -> np.ndarray:
        """`Fit.predict` for each row, under its own group's fit."""
        return _in_order(self._routed(data, by, lambda fit, rows: fit.predict(name, rows)))

    def _report(self) -> Report:
        names = self._results.layout.names[:_SHOWN_PARAMETERS]
        rows = [
            [
                str(label),
                *(
                    f"{number(v, e)} ({number(e)})"
                    for v, e, _ in zip(self._values[k], self._errors[k], names, strict=False)
                ),
                number(self.log_likelihood[k]),
                self.status[k],
            ]
            for k, label in enumerate(self.groups[:_SHOWN_GROUPS])
        ]
        counts = ", ".join(
            f"{n:,} {status}" for status, n in collections.Counter(self.status.tolist()).items()
        )
        lines = [f"... and {len(self) - _SHOWN_GROUPS:,} more: see to_dict()."] * (
            len(self) > _SHOWN_GROUPS
        )
        title = f"{self.model.name}: {len(self):,} fits, with standard errors in brackets"
        return Report(
            title,
            ["group", *names, "log-likelihood", "status"],
            rows,
            [*lines, f"Status: {counts}"],
        )


def _in_order(answers: list[tuple[np.ndarray, np.ndarray]], axis: int = 0) -> np.ndarray:
    rows, values = zip(*answers, strict=True)
    return np.concatenate(values, axis).take(np.argsort(np.concatenate(rows)), axis)
