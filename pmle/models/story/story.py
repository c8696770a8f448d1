"""`pmle.story`: one description that fits, samples and infers."""

import importlib.util
import shutil
from collections.abc import Callable, Mapping
from typing import Any, Self

import numpy as np

from pmle.data.dataset import as_dataset
from pmle.errors import DataError, ModelError
from pmle.latents.rules import MOST_POINTS
from pmle.models.definition import Levels
from pmle.models.model import Model
from pmle.models.priors import LogPrior
from pmle.models.story.definition import StoryDefinition
from pmle.models.story.queries import diagram
from pmle.models.story.queries.posterior import Posterior, prediction
from pmle.models.story.row import Row
from pmle.models.table import Table
from pmle.numerics.arrays import Params


def story(
    params: Mapping[str, object],
    *,
    log_prior: LogPrior | None = None,
    levels: Levels | None = None,
    quadrature: int | None = None,
) -> Callable[[Callable[[Params, Row], object]], "Story"]:
    """Make a model of a function `f(p, row)` that tells how one row of the data came about.

    Latents and missing cells are summed or integrated out.

    Args:
        params: each parameter's declaration, such as `pmle.positive()`, by name. It may be nested.
        log_prior: a function of `p`, for priors that tie parameters together.
        levels: for some variables, their labels in order.
        quadrature: the number of adaptive Gauss-Hermite points a continuous dimension, where 1 is
            Laplace's approximation. By default, if a unit has at most two such dimensions, points
            are added until the answer stops changing. With more, the default is Laplace's.

    Returns:
        A decorator that turns the function into a `Story`.

    >>> import pmle
    >>> @pmle.story({"rate": pmle.positive()})
    ... def arrivals(p, row):
    ...     row.draw("count", pmle.dist.Poisson(p["rate"]))
    >>> print(pmle.fit(arrivals, {"count": [1, 2, None, 6]}).params["rate"].round(9))
    3.0
    """
    if callable(params):
        raise ModelError('story needs the parameters: @pmle.story({"mu": pmle.real()})')
    counts = type(quadrature) is not bool and isinstance(quadrature, int | np.integer)
    if quadrature is not None and not (counts and 1 <= quadrature <= MOST_POINTS):
        raise ModelError(
            f"quadrature must be a whole number from 1 to {MOST_POINTS}, not {quadrature!r}"
        )
    points = None if quadrature is None else int(quadrature)
    return lambda function: Story(
        StoryDefinition.of(function, params, log_prior, levels).replace(quadrature=points)
    )


class Story(Model):
    """A model told one row at a time. Make one with `pmle.story` or `pmle.iid`.

    Its methods work at any parameter values, which they take as `params`: a value for each
    parameter that is not fixed. A `Fit` has each of them without that argument.

    >>> import pmle
    >>> @pmle.story({"rain": pmle.unit_interval()})
    ... def lawn(p, row):
    ...     rain = row.draw("rain", pmle.dist.Bernoulli(p["rain"]))
    ...     row.draw("wet", pmle.dist.Bernoulli(0.2 + 0.6 * rain))
    >>> lawn.posterior({"rain": 0.5}, "rain", {"wet": [1]}).probs.round(6)
    array([[0.2, 0.8]])
    >>> lawn.predict({"rain": 0.5}, "wet", {"rain": [0, 1]}).round(6)
    array([0.2, 0.8])
    >>> round(lawn.joint({"rain": 0.5}, "rain", "wet").prob(rain=1, wet=1), 6)
    0.4
    >>> sorted(lawn.sample({"rain": 0.5}, 10))
    ['rain', 'wet']
    """

    _definition: StoryDefinition

    def hide(self, *names: str) -> Self:
        """The same story, in which these draws are never seen, whatever the data hold."""
        story = self._definition.afresh()
        return type(self)(story.replace(hidden=story.hidden | set(names)))

    def sample(
        self, params: Mapping[str, object], n_or_covariates: object, *, seed: int = 0
    ) -> dict[str, Any]:
        """New rows, ready to be fitted.

        Args:
            n_or_covariates: the number of rows or, if the story has covariates, a table of them.
            seed: the same seed gives the same rows.

        Returns:
            The given columns and one for each variable, latents too, in your labels and uncensored.
        """
        return self._definition.afresh().sample(params, n_or_covariates, seed)

    def posterior(self, params: Mapping[str, object], name: str, data: object) -> Posterior:
        """The distribution of one variable in each row, given the other columns of `data`.

        Args:
            name: a draw or a latent. Each row's own cell of it is ignored.
            data: the rows. Draws that they lack are marginalised, and rows that share a latent
                inform one another.
        """
        return self._definition.afresh().posterior(params, name, data, None)

    def predict(self, params: Mapping[str, object], name: str, data: object) -> np.ndarray:
        """From each row's `posterior`: the most probable label of text, or else the mean."""
        return prediction(self.posterior(params, name, data))

    def joint(
        self, params: Mapping[str, object], *names: str, given: Mapping[str, object] | None = None
    ) -> Table:
        """The joint distribution of some finite variables, as a `Table`.

        Args:
            names: the variables, in the order of the table's axes.
            given: one value for each covariate, and for any variable to condition on.
        """
        return self._definition.afresh().joint(params, names, dict(given or {}), None)

    def to_dot(self, data: object = None) -> str:
        """The graphical model as DOT text. `data` is needed only to give a covariate its shape."""
        return diagram.to_dot(self._definition.outline(as_dataset(data)))

    def _repr_svg_(self) -> str | None:
        if not (importlib.util.find_spec("graphviz") and shutil.which("dot")):
            return None
        try:
            dot = self.to_dot()
        except DataError:  # it cannot be traced until it meets data
            return None
        return importlib.import_module("graphviz").Source(dot).pipe(format="svg", encoding="utf-8")
