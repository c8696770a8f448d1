"""The record of a fit."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from pmle.data.dataset import as_dataset
from pmle.errors import ModelError
from pmle.fitting.effects import effects, latent_array
from pmle.fitting.estimates import Estimates
from pmle.fitting.estimation import Estimation
from pmle.fitting.export.density import LogDensity
from pmle.fitting.report import Report, Reported
from pmle.fitting.residuals import ResidualKind, residuals
from pmle.fitting.smoothness import curve_table, smoothness
from pmle.fitting.storage import saving
from pmle.fitting.summary import describe
from pmle.models.model import Model
from pmle.models.story.bound.sources import StoryRows
from pmle.models.story.definition import StoryDefinition
from pmle.models.story.queries.posterior import Posterior, prediction
from pmle.models.table import Table
from pmle.numerics.arrays import Params
from pmle.numerics.settings import pmle_settings
from pmle.params.modules import restored
from pmle.verdict.findings import CONVERGED, Finding


@dataclass(frozen=True, eq=False, repr=False)
class Fit(Reported):
    """Estimates, their uncertainty and the verdict, with the model and data that gave them.

    `print(fit)` shows the summary. Check `converged` before trusting the numbers.

    >>> import pmle
    >>> fit = pmle.fit(pmle.iid(pmle.dist.Poisson), [1, 2, 6, 7])
    >>> fit.status, float(fit.params["rate"].round(6)), float(fit.stderr["rate"].round(6))
    ('regular', 4.0, 1.0)

    The methods use the model at the estimates:

    >>> fit.log_prob([0]).round(6), fit.predict("x", {"id": [1, 2]}).shape, fit.sample(5)["x"].shape
    (array([-4.]), (2,), (5,))
    """

    model: Model
    """The model, with the levels found in the data."""
    data: Any
    """The data, as they were given; None if the fit was loaded without them."""
    log_likelihood: float
    log_prior: float
    n_obs: float
    """Rows or terms, counted with any frequency weights; NaN if a log_joint has one total."""
    trace: np.ndarray
    """The objective (log-likelihood plus log-prior) at the start and after each step."""
    n_starts: int
    n_agreed: int
    """How many of the starts reached this objective."""
    _estimation: Estimation

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one file for `pmle.load`, with all that prediction needs and no training row.

        A file at `path` is replaced only once the new one is whole. `pmle.load` has an example.
        """
        saving.write(
            path, "fit", self._estimation, self._estimation.binding, saving.fit_record(self)
        )

    @property
    def params(self) -> Params:
        """The estimates, nested and shaped like the declarations."""
        return restored(self._estimation.layout.shown(self._estimation.values.copy()))

    @property
    def stderr(self) -> Params:
        """Standard errors, shaped like `params`: 0 if fixed, NaN if a status finding names it."""
        return restored(self._estimation.layout.shown(self._estimation.errors.copy()))

    @property
    def names(self) -> list[str]:
        """The flat name of every scalar, in the order of `cov`."""
        return list(self._estimation.layout.shown_names)

    @property
    def cov(self) -> np.ndarray:
        """The covariance of the estimates, from the objective's curvature or else the sandwich."""
        spread = self._estimation.spread[~self._estimation.layout.latent]
        return spread @ spread.T

    @property
    def edf(self) -> dict[str, float]:
        """The effective degrees of freedom of each smooth, such as "mu.s(x)". A line has 1."""
        return {name: float(one.edf) for name, one in smoothness(self._estimation).items()}

    @property
    def status(self) -> str:
        """The verdict: "regular", "nonsmooth" or "boundary" if converged, else what went wrong."""
        return self._estimation.verdict.status

    @property
    def converged(self) -> bool:
        """Whether the estimates are a maximum."""
        return self.status in CONVERGED

    @property
    def findings(self) -> tuple[Finding, ...]:
        """What there is to know about this fit, each with its parameters and remedy."""
        return self._estimation.verdict.findings

    @property
    def steps(self) -> int:
        """The steps that the reported start took."""
        return len(self.trace) - 1

    @property
    def n_params(self) -> int:
        """Free parameters: those on an edge count, flat directions do not."""
        return self._estimation.layout.size - self._estimation.verdict.flat

    @property
    def aic(self) -> float:
        """2 n_params - 2 log_likelihood; NaN under sampling weights."""
        if self._estimation.binding.sampling:
            return math.nan
        return 2 * self.n_params - 2 * self.log_likelihood

    @property
    def bic(self) -> float:
        """n_params log(n_obs) - 2 log_likelihood; NaN under sampling weights, or with no rows."""
        if self._estimation.binding.sampling or not self.n_obs:
            return math.nan
        return self.n_params * math.log(self.n_obs) - 2 * self.log_likelihood

    def log_prob(self, data: object) -> np.ndarray:
        """The log-likelihood terms of any data, at the estimates."""
        with pmle_settings():
            return self._estimation.model.terms(self.params, as_dataset(data))

    def log_density(self, *, jacobian: bool = True) -> LogDensity:
        """The log-joint as a JAX function of one unconstrained vector z, for a sampler.

        It is the log-likelihood of the fit's rows, with latents summed or integrated out as in the
        fit, plus the log-prior. It needs JAX's 64-bit mode.

        Args:
            jacobian: whether to add the log-Jacobian of the map from z to the parameters. A sampler
                needs it, since the priors are densities of the parameters as they were declared.

        Returns:
            A function `density(z)`. Its `mode` and `cov` are the fit's on the scale of z, `names`
            labels the coordinates, and `params(z)` gives the parameters at a point or at many.

        >>> import jax, pmle
        >>> fit = pmle.fit(pmle.iid(pmle.dist.Poisson), [1, 2, 6, 7])
        >>> with jax.enable_x64():
        ...     density = fit.log_density(jacobian=False)
        ...     print(density.names, density.cov.round(6), f"{density(density.mode):.3f}")
        ['rate'] [[0.0625]] -9.617
        """
        return LogDensity(self._estimation, jacobian=jacobian)

    def _story(self, method: str) -> StoryDefinition:
        if not isinstance(model := self._estimation.model, StoryDefinition):
            raise ModelError(f"{method} needs a story; {model.name} is a log_joint")
        return model

    def sample(self, n_or_covariates: object = None, *, seed: int = 0) -> dict[str, Any]:
        """Simulated data, as `Story.sample` gives them at the estimates."""
        return self._story("sample").sample(self.params, n_or_covariates, seed)

    def posterior(self, name: str, data: object) -> Posterior:
        """The distribution of `name` in each row, as `Story.posterior` gives it at the estimates.

        A group that the fit has seen takes its shared latents from the training rows alone. A new
        one takes them from its rows in `data`, and so from the prior if those show no outcome.
        """
        return self._story("posterior").posterior(
            self.params, name, data, self._estimation.effects()
        )

    def predict(self, name: str, data: object) -> np.ndarray:
        """The best guess of `name` in each row, as `Story.predict` gives it at the estimates."""
        return prediction(self.posterior(name, data))

    def joint(self, *names: str, given: Mapping[str, object] | None = None) -> Table:
        """The table of some finite variables, as `Story.joint` gives it at the estimates."""
        return self._story("joint").joint(
            self.params, names, dict(given or {}), self._estimation.effects()
        )

    def forecast(
        self, name: str, steps_or_covariates: object, *, n: int = 2000, seed: int = 0
    ) -> Posterior:
        """Continue each fitted sequence along simulated paths, at the estimates.

        Args:
            name: a draw or a latent.
            steps_or_covariates: how many steps to add or, if the story has covariates, a table of
                the future rows. A table without the column of sequences continues each of them.
            n: how many paths to simulate.
            seed: the same seed gives the same paths.

        Returns:
            A `Posterior` with an entry for each sequence and step, a sequence's steps together. If
            the table names the sequences, the entries follow its rows.

        >>> import pmle
        >>> @pmle.story({"drift": pmle.real()}, condition_on=1)
        ... def walk(p, row):
        ...     row.draw("y", pmle.dist.Normal(row.previous("y", 0.0) + p["drift"], 0.1))
        >>> pmle.fit(walk, {"y": [0.0, 1.0, 2.0]}).forecast("y", 3).mean.round(1)
        array([3., 4., 5.])
        """
        story, estimation = self._story("forecast"), self._estimation
        with pmle_settings():
            source = estimation.problem().rows
            source.require_in_memory()
            assert isinstance(source, StoryRows)
            fitted = source.rows, estimation.params, estimation.effects()
            return story.forecast(*fitted, name, steps_or_covariates, n, seed)

    def effects(self, name: str) -> Estimates:
        """A continuous latent in each group, given the training rows, at the estimates.

        Args:
            name: the latent, such as "loc.site" for a formula's `(1 | site)`. A smooth's, such as
                "loc.s(x)", gives the coefficients of its curve. A log-joint's `pmle.latent` gives
                its mode, in its own shape.

        Returns:
            `Estimates` with the groups on the first axis, in the order of their levels. `value` and
            `stderr` are the mean and the sd of `posterior`. For a linear mixed model they are
            lme4's `ranef` and the root of its `condVar`.

        >>> import pmle
        >>> model = pmle.regression(pmle.dist.Normal, "y", loc="~ (1 | site)")
        >>> fit = pmle.fit(model, {"site": list("aabb"), "y": [0.0, 2.0, 4.0, 6.0]})
        >>> sites = fit.effects("loc.site")
        >>> print(sites.names, sites.value.round(4))
        ['loc.site[a]', 'loc.site[b]'] [-1.5  1.5]
        """
        if any(smooth.latent == name for smooth in self._estimation.model.smooths):
            return curve_table(self._estimation, name)
        with pmle_settings():
            if isinstance(model := self._estimation.model, StoryDefinition):
                return effects(self._estimation, model, name)
            return latent_array(self._estimation, name)

    def residuals(
        self, name: str | None = None, *, kind: ResidualKind = "quantile", seed: int = 0
    ) -> np.ndarray:
        """How far each row's value of a draw is from the fit, with random effects at their modes.

        Args:
            name: the draw, which may be left out if there is only one.
            kind: "response" is the value less its mean, and "pearson" divides that by its sd.
                "quantile" is the normal score of its fitted cdf, which is standard normal for any
                family if the model is right.
            seed: a count's or a censored value's quantile residual is drawn within its range.

        Returns:
            One residual for each row of the data. It is NaN where the value is missing or the row
            was left out, and for a censored value unless `kind` is "quantile".

        >>> import pmle
        >>> fit = pmle.fit(pmle.iid(pmle.dist.Poisson), [2, None, 6])
        >>> fit.residuals(kind="pearson").round(6)
        array([-1., nan,  1.])
        """
        return residuals(self._estimation, name, kind, seed)

    def to_dict(self) -> dict[str, list[Any]]:
        """The columns `name`, `value` and `stderr`, ready for pandas or Polars."""
        shown = ~self._estimation.layout.latent
        return {
            "name": self.names,
            "value": self._estimation.values[shown].tolist(),
            "stderr": self._estimation.errors[shown].tolist(),
        }

    def summary(self) -> str:
        """The table that `print(fit)` shows."""
        return self._report().text()

    def _report(self) -> Report:
        return describe(self, self._estimation)


def estimation_of(fit: object) -> Estimation:
    """What lies behind a fit. Anything else is refused."""
    if not isinstance(fit, Fit):
        raise ModelError(f"expected the result of pmle.fit, not {type(fit).__name__}")
    return fit._estimation
