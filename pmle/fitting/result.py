"""The record of a fit."""

import functools
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pmle.data.binding import Binding
from pmle.data.dataset import as_dataset
from pmle.errors import DataError, ModelError
from pmle.fitting import large, sandwich, saving
from pmle.fitting.objective import Objective
from pmle.fitting.report import Report, Reported, describe
from pmle.fitting.saving import Saved
from pmle.fitting.verdict import CONVERGED, STATUSES, Finding, Verdict
from pmle.models.bound import Bound
from pmle.models.hosts import Hosts
from pmle.models.model import Model
from pmle.models.story import scattered
from pmle.models.story.integral.effects import Effects
from pmle.models.story.posterior import Posterior
from pmle.models.story.story import Story
from pmle.models.table import Table
from pmle.numerics.settings import pmle_settings
from pmle.params.layout import Layout


def frozen(array: np.ndarray) -> np.ndarray:
    """The array, made read-only."""
    array.flags.writeable = False
    return array


@dataclass(frozen=True, eq=False, repr=False)
class Fit(Reported):
    """Estimates, their uncertainty and the verdict, with the model and data that gave them.

    `print(fit)` shows the summary. Check `converged` before trusting the numbers.
    """

    model: Model
    """The model, with the levels found in the data."""
    data: Any
    """The data, as they were given; None if the fit was loaded without them."""
    log_likelihood: float
    log_prior: float
    n_obs: float
    """Rows or terms, counted with any frequency weights; NaN if a log_joint returns one total."""
    trace: np.ndarray
    """The objective (log-likelihood plus log-prior) at the start and after each step."""
    n_starts: int
    n_agreed: int
    """How many of the starts reached this objective."""
    _verdict: Verdict
    _binding: Binding
    _bound: Bound | None = field(default=None)
    _notes: tuple[str, ...] = ()
    """Lines of the summary that say how latents were taken out, if any are shared or continuous."""
    _saved: Saved | None = None

    @property
    def _problem(self) -> Bound:
        """The model joined to its data, for work on the rows, which may have been edited since."""
        bound = self._joined
        if bound.scattered and not bound.hosts.several:
            self._require_same_objective(bound)
        if bound.checksums is not None:
            bound.checksums.require_unchanged()
        return bound

    @functools.cached_property
    def _joined(self) -> Bound:
        """The model joined to its data; joined again, and checked, after loading or unpickling."""
        if self._bound is not None:
            return self._bound
        if self._saved is not None and (self.data is None or self._saved.weighted):
            raise DataError(
                f"{self._source} holds no training rows, which this needs: give them to pmle.load, "
                "with any weights in the column that the fit named. Arrays of weights are not kept."
            )
        with pmle_settings():
            try:
                bound = scattered.bind(self.model, self.data, self._binding, Hosts())
            except DataError as error:
                raise DataError(f"these are not the data of {self._source}: {error}") from error
        self._require_same_objective(bound)
        return bound

    @property
    def _source(self) -> str:
        return "this fit" if self._saved is None else self._saved.path

    def _require_same_objective(self, bound: Bound) -> None:
        with pmle_settings():
            value, expected = Objective(bound).value(self._verdict.z), self._verdict.value
        if abs(value - expected) > 1e-5 + 1e-10 * abs(expected) and self.status != "unbounded":
            raise DataError(
                f"these are not the data of {self._source}: they give the objective {-value:.6f} "
                f"at its estimates, not {-expected:.6f}"
            )

    @functools.cached_property
    def _layout(self) -> Layout:
        return self.model._layout() if self._bound is None else self._bound.layout

    @functools.cached_property
    def _effects(self) -> Effects | None:
        """The posterior of the shared latents, given the training rows."""
        if not self._notes:
            return None
        with pmle_settings():
            return self._problem.effects(self.params)

    def __getstate__(self) -> dict[str, Any]:
        kept = (*self.__dataclass_fields__, "_effects", "_root", "_score_root")
        return {name: own for name, own in vars(self).items() if name in kept} | {"_bound": None}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one file for `pmle.load`, with all that prediction needs and no training row."""
        saving.write(path, "fit", self, self._binding, saving.fit_record(self))

    @functools.cached_property
    def _values(self) -> np.ndarray:
        return frozen(self._layout.values(self._verdict.z))

    @functools.cached_property
    def _flagged(self) -> np.ndarray:
        """Which scalars a status finding names."""
        named = {name for f in self.findings if f.kind in STATUSES for name in f.parameters}
        return np.array([name in named for name in self.names], bool)

    @functools.cached_property
    def _root(self) -> np.ndarray:
        """Columns whose outer product is the covariance of the free coordinates."""
        if self._verdict.root is not None:
            return self._verdict.root
        if self._saved is not None and self.data is None:
            raise DataError(
                f"{self._source} holds no standard errors, since a large model computes them on "
                "demand: read fit.stderr before saving, or give the training data to pmle.load"
            )
        at_edge = {
            n for f in self.findings if f.kind in ("boundary", "diverged") for n in f.parameters
        }
        held = np.array([self.names[i] in at_edge for i in self._layout.owners])
        with pmle_settings():
            return large.covariance_root(Objective(self._problem), self._verdict.z, held)

    @functools.cached_property
    def _score_root(self) -> np.ndarray | None:
        """Under sampling weights, what turns `_curvature_spread` into the sandwich's."""
        if not self._binding.sampling or self.status == "failed":
            return None
        with pmle_settings():
            return sandwich.score_root(self._problem, self._verdict.z, self._root)[0]

    @functools.cached_property
    def _spread(self) -> np.ndarray:
        """Columns whose outer product is `cov`."""
        spread = self._curvature_spread
        return spread if self._score_root is None else spread @ self._score_root

    @functools.cached_property
    def _curvature_spread(self) -> np.ndarray:
        """Columns whose outer product is the inverse Hessian, on the scale of the parameters."""
        layout, root = self._layout, self._root
        lost = np.isnan(root).any(axis=1)
        spread = layout.derivatives(
            self._verdict.z, np.hstack([np.nan_to_num(root), np.zeros((len(root), 1))])
        )
        spread[self._flagged] = spread[layout.owners[lost]] = np.nan
        return spread

    @functools.cached_property
    def _errors(self) -> np.ndarray:
        return frozen(np.linalg.norm(self._spread, axis=1))

    @property
    def params(self) -> Any:
        """The estimates, nested and shaped like the declarations."""
        return self._layout.tree(self._values.copy())

    @property
    def stderr(self) -> Any:
        """Standard errors, shaped like `params`: 0 if fixed, NaN if a status finding names it."""
        return self._layout.tree(self._errors.copy())

    @property
    def names(self) -> list[str]:
        """The flat name of every scalar, in the order of `cov`."""
        return list(self._layout.names)

    @property
    def cov(self) -> np.ndarray:
        """The covariance of the estimates, from the objective's curvature or else the sandwich."""
        return self._spread @ self._spread.T

    @property
    def status(self) -> str:
        """The verdict: "regular", "nonsmooth" or "boundary" if converged, else what went wrong."""
        return self._verdict.status

    @property
    def converged(self) -> bool:
        """Whether the estimates are a maximum."""
        return self.status in CONVERGED

    @property
    def findings(self) -> tuple[Finding, ...]:
        """What there is to know about this fit, each with its parameters and remedy."""
        return self._verdict.findings

    @property
    def steps(self) -> int:
        """The steps that the reported start took."""
        return len(self.trace) - 1

    @property
    def n_params(self) -> int:
        """Free parameters: those on an edge count, flat directions do not."""
        return self._layout.size - self._verdict.flat

    @property
    def aic(self) -> float:
        """2 n_params - 2 log_likelihood; NaN under sampling weights."""
        return math.nan if self._binding.sampling else 2 * self.n_params - 2 * self.log_likelihood

    @property
    def bic(self) -> float:
        """n_params log(n_obs) - 2 log_likelihood; NaN under sampling weights."""
        if self._binding.sampling:
            return math.nan
        return self.n_params * math.log(self.n_obs) - 2 * self.log_likelihood

    def log_prob(self, data: Any) -> np.ndarray:
        """The log-likelihood terms of any data, at the estimates."""
        with pmle_settings():
            return self.model._terms(self.params, as_dataset(data))

    def _story(self, method: str) -> Story:
        if not isinstance(self.model, Story):
            raise ModelError(f"{method} needs a story; {self.model.name} is a log_joint")
        return self.model

    def sample(self, n_or_covariates: Any, *, seed: int = 0) -> dict[str, Any]:
        """`Story.sample` at the estimates."""
        return self._story("sample")._sample(self.params, n_or_covariates, seed)

    def posterior(self, name: str, data: Any) -> Posterior:
        """`Story.posterior` at the estimates.

        A group that the fit has seen takes its shared latents from the training rows alone. A new
        one takes them from its rows in `data`, and so from the prior if those show no outcome.
        """
        return self._story("posterior")._posterior(self.params, name, data, self._effects)

    def predict(self, name: str, data: Any) -> np.ndarray:
        """`Story.predict` at the estimates."""
        return self.posterior(name, data)._prediction()

    def joint(self, *names: str, given: Mapping[str, Any] | None = None) -> Table:
        """`Story.joint` at the estimates."""
        return self._story("joint")._joint(self.params, names, dict(given or {}), self._effects)

    def to_dict(self) -> dict[str, list[Any]]:
        """The columns `name`, `value` and `stderr`, ready for pandas or Polars."""
        return {"name": self.names, "value": self._values.tolist(), "stderr": self._errors.tolist()}

    def summary(self) -> str:
        """The table that `print(fit)` shows."""
        return self._report().text()

    def _report(self) -> Report:
        return describe(self)
