"""The record of one fit a group."""

import collections
import functools
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np

from pmle.data.dataset import Dataset
from pmle.data.labels import lookup_key, positions
from pmle.errors import DataError, ModelError, listing, suggestion
from pmle.fitting.groups.grouping import Grouping, Subset
from pmle.fitting.groups.results import Results
from pmle.fitting.record import Fit, estimation_of
from pmle.fitting.report import Report, Reported, left_out, number
from pmle.fitting.storage import saving
from pmle.models.model import Model
from pmle.models.story.queries.posterior import Posterior, in_order, interleaved
from pmle.numerics.arrays import Params
from pmle.params.modules import restored
from pmle.verdict.findings import CONVERGED

_SHOWN_GROUPS = 20
_SHOWN_PARAMETERS = 6

Answer = TypeVar("Answer")


class Fits(Reported, Mapping[Any, Fit]):
    """Maps each group to its `Fit`, and stacks their results in the order of `groups`.

    `pmle.fit_each` makes it. The methods that take data send each row to its own group's fit. They
    find the group in the columns that were fitted by, or else in `by`.

    >>> import pmle
    >>> calls = {"x": [1, 3, 6, 8], "desk": ["east", "east", "west", "west"]}
    >>> fits = pmle.fit_each(pmle.iid(pmle.dist.Poisson), calls, by="desk")
    >>> fits.groups, fits.params["rate"].round(6), fits["west"].status
    (['east', 'west'], array([2., 7.]), 'regular')
    >>> fits.log_prob({"x": [0], "desk": ["west"]}).round(6)
    array([-7.])
    """

    def __init__(self, results: Results) -> None:
        self._results = results

    @functools.cached_property
    def _positions(self) -> dict[Any, int]:
        return positions(self._results.groups.labels)

    def __getitem__(self, group: Any) -> Fit:
        return self._results.fit(self._positions[lookup_key(group)])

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
        return results.stacked(
            results.layout.values(results.z), lambda fit: estimation_of(fit).values
        )

    @functools.cached_property
    def _errors(self) -> np.ndarray:
        results = self._results
        errors = np.linalg.norm(results.layout.derivatives(results.z, results.root), axis=-1)
        errors[:, results.layout.aliased] = np.nan
        return results.stacked(errors, lambda fit: estimation_of(fit).errors)

    @property
    def params(self) -> Params:
        """The estimates, shaped like the declarations with the groups on a first axis."""
        return restored(self._results.layout.shown(self._values.copy()))

    @property
    def stderr(self) -> Params:
        """The standard errors, shaped like `params`."""
        return restored(self._results.layout.shown(self._errors.copy()))

    @functools.cached_property
    def log_likelihood(self) -> np.ndarray:
        """Each group's log-likelihood."""
        results = self._results
        return results.stacked(-results.value - results.log_priors, lambda fit: fit.log_likelihood)

    @functools.cached_property
    def n_obs(self) -> np.ndarray:
        """Each group's number of observations."""
        return self._results.stacked(self._results.n_obs, lambda fit: fit.n_obs)

    @functools.cached_property
    def aic(self) -> np.ndarray:
        """Each group's `Fit.aic`."""
        regular = 2 * self._results.layout.size - 2 * self.log_likelihood
        return self._results.stacked(regular, lambda fit: fit.aic)

    @functools.cached_property
    def bic(self) -> np.ndarray:
        """Each group's `Fit.bic`."""
        regular = self._results.layout.size * np.log(self.n_obs) - 2 * self.log_likelihood
        return self._results.stacked(regular, lambda fit: fit.bic)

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
        columns = [
            *group_columns(self).items(),
            ("status", self.status.tolist()),
            ("log_likelihood", self.log_likelihood.tolist()),
        ]
        layout = self._results.layout
        for k, name in zip(np.flatnonzero(~layout.latent), layout.shown_names, strict=True):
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

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one file for `pmle.load`, with all that prediction needs and no training row."""
        results = self._results
        if (some := next((fit for fit in self.values() if fit.status != "failed"), None)) is None:
            raise DataError("every group failed, so there is nothing to save")
        record, designs = saving.groups_record(results), results.definition.designs
        saving.write(path, "fits", estimation_of(some), results.binding, record, designs)

    def _routed(
        self, data: object, by: object, ask: Callable[[Fit, Dataset], Answer]
    ) -> list[tuple[np.ndarray, Answer]]:
        """The rows of each group in these data, and its fit's answer for them."""
        known = self._results.groups
        if by is None and known.names is None:
            raise ModelError("these groups came from an array, so pass by= for the new rows too")
        table = Dataset(data)
        groups = Grouping(table, known.by if by is None else by)
        table = self._results.definition.without(table, groups.names or ())
        answers = []
        for k, label in enumerate(groups.labels):
            if lookup_key(label) not in self._positions:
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

    def log_prob(self, data: object, *, by: object = None) -> np.ndarray:
        """Each row's log-likelihood under its own group's fit."""
        answers = self._routed(data, by, lambda fit, rows: fit.log_prob(rows))
        if any(np.shape(terms) != rows.shape for rows, terms in answers):
            raise ModelError(
                "the model does not give one term a row: use each group's own log_prob"
            )
        return in_order(answers)

    def posterior(self, name: str, data: object, *, by: object = None) -> Posterior:
        """`Fit.posterior` for each row, under its own group's fit."""
        return interleaved(self._routed(data, by, lambda fit, rows: fit.posterior(name, rows)))

    def predict(self, name: str, data: object, *, by: object = None) -> np.ndarray:
        """`Fit.predict` for each row, under its own group's fit."""
        return in_order(self._routed(data, by, lambda fit, rows: fit.predict(name, rows)))

    def _report(self) -> Report:
        names = self._results.layout.shown_names[:_SHOWN_PARAMETERS]
        values, errors = (x[:, ~self._results.layout.latent] for x in (self._values, self._errors))
        rows = [
            [
                str(label),
                *(
                    f"{number(v, e)} ({number(e)})"
                    for v, e, _ in zip(values[k], errors[k], names, strict=False)
                ),
                number(self.log_likelihood[k]),
                self.status[k],
            ]
            for k, label in enumerate(self.groups[:_SHOWN_GROUPS])
        ]
        counts = ", ".join(
            f"{n:,} {status}" for status, n in collections.Counter(self.status.tolist()).items()
        )
        lines = [*left_out(len(self), _SHOWN_GROUPS, "to_dict()"), f"Status: {counts}"]
        lines += [f"{found.kind.capitalize()}: {found.message}" for found in self._results.remarks]
        if own := [repr(self.groups[k]) for k in self._results.with_own_aliasing()]:
            lines.append(
                f"Aliased: The groups {listing(own)} cannot determine some coefficients, which are "
                "held at 0. Read their others with the findings of each group's fit."
            )
        title = f"{self.model.name}: {len(self):,} fits, with standard errors in brackets"
        return Report(title, ["group", *names, "log-likelihood", "status"], rows, lines)


def group_columns(fits: Fits) -> dict[str, list[Any]]:
    """The groups' labels, in a column for each that they were fitted by."""
    groups = fits._results.groups
    several = isinstance(groups.by, list) and groups.names
    labels = zip(*groups.labels, strict=True) if several else [groups.labels]
    return dict(zip(groups.names or ["group"], map(list, labels), strict=True))
