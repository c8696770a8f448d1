"""`pmle.story` and `Story`: one description of a row that serves to fit, sample and infer."""

import importlib.util
import shutil
from collections.abc import Callable, Mapping
from typing import Self

import numpy as np

from pmle.data.dataset import as_dataset
from pmle.errors import DataError, ModelError
from pmle.latents.rules import MOST_POINTS
from pmle.models.definition import Levels
from pmle.models.model import Model
from pmle.models.priors import LogPrior
from pmle.models.row_count import ExpectedRows
from pmle.models.story.definition import StoryDefinition
from pmle.models.story.queries import diagram
from pmle.models.story.queries.posterior import Posterior, prediction
from pmle.models.story.row import Row
from pmle.models.story.sequence.ordering import Sequencing
from pmle.models.table import Table
from pmle.numerics.arrays import Params


def story(
    params: Mapping[str, object],
    *,
    log_prior: LogPrior | None = None,
    levels: Levels | None = None,
    quadrature: int | None = None,
    expected_rows: ExpectedRows | None = None,
    sequence: str | None = None,
    order: str | None = None,
    condition_on: int = 0,
) -> Callable[[Callable[[Params, Row], object]], "Story"]:
    """Make a model of a function `f(p, row)` that tells how one row of the data came about.

    Latents and missing cells are summed or integrated out.

    Args:
        params: each parameter's declaration, such as `pmle.positive()`, by name. It may be nested.
        log_prior: a function of `p`, for priors that tie parameters together.
        levels: for some variables, their labels in order.
        quadrature: the number of adaptive Gauss-Hermite points for each dimension of the continuous
            latents, where 1 is Laplace's approximation. By default, if a unit has at most two such
            dimensions, points are added until the answer stops changing. With more dimensions, the
            default is Laplace's approximation.
        expected_rows: a function of `p`, for an extended likelihood. The number of rows is then
            Poisson with this mean, and the log-likelihood gains n log(mean) - mean.
        sequence: for a story that reads `row.previous`, the column that says which sequence a row
            is in. By default the table is one sequence.
        order: a column of numbers, dates, durations or periods that puts each sequence's rows in
            order, if the table does not.
        condition_on: the draws of each sequence's first so many rows are taken as given.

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
    if not (expected_rows is None or callable(expected_rows)):
        raise ModelError('expected_rows must be a function of p, such as lambda p: p["yield"]')
    points, sequencing = checked_quadrature(quadrature), Sequencing(sequence, order, condition_on)
    return lambda function: Story(
        StoryDefinition.of(function, params, log_prior, levels).replace(
            quadrature=points, expected_rows=expected_rows, sequencing=sequencing
        )
    )


def checked_quadrature(quadrature: int | None) -> int | None:
    """The option `quadrature` as a Python integer, unless it is None."""
    whole = type(quadrature) is not bool and isinstance(quadrature, int | np.integer)
    if quadrature is not None and not (whole and 1 <= quadrature <= MOST_POINTS):
        raise ModelError(
            f"quadrature must be a whole number from 1 to {MOST_POINTS}, not {quadrature!r}"
        )
    return None if quadrature is None else int(quadrature)


class Story(Model):
    """A model that is written for one row of the data. Make one with `pmle.story` or `pmle.iid`.

    Its methods work at any parameter values, which they take as `params`. A `Fit` has the same
    methods without that argument.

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
    """

    _definition: StoryDefinition

    def hide(self, *names: str) -> Self:
        """Treat some draws as latents, whatever the data hold.

        Args:
            names: the draws that are never to be seen.

        Returns:
            A new story. This one is unchanged.

        >>> import pmle
        >>> @pmle.story({"rain": pmle.unit_interval()})
        ... def lawn(p, row):
        ...     rain = row.draw("rain", pmle.dist.Bernoulli(p["rain"]))
        ...     row.draw("wet", pmle.dist.Bernoulli(0.2 + 0.6 * rain))
        >>> print(pmle.fit(lawn.hide("rain"), {"wet": [0, 1]}).params["rain"].round(6))
        0.5
        """
        story = self._definition.afresh()
        return type(self)(story.replace(hidden=story.hidden | set(names)))

    def sample(
        self, params: Mapping[str, object], n_or_covariates: object = None, *, seed: int = 0
    ) -> dict[str, np.ndarray]:
        """Draw new rows, in a form that `pmle.fit` takes.

        Args:
            params: a value for each parameter that is not fixed.
            n_or_covariates: the number of rows or, if the story has covariates, a table of them.
                If it is left out, a story with `expected_rows` draws the number.
            seed: the same seed gives the same rows.

        Returns:
            The given columns, and one for each draw and each latent. The values are in your
            labels, and none is censored.

        >>> import pmle
        >>> pmle.iid(pmle.dist.Exponential).sample({"rate": 2.0}, 10)["x"].shape
        (10,)
        """
        return self._definition.afresh().sample(params, n_or_covariates, seed)

    def posterior(self, params: Mapping[str, object], name: str, data: object) -> Posterior:
        """The distribution of one variable in each row, given the other columns of `data`.

        Args:
            params: a value for each parameter that is not fixed.
            name: a draw or a latent. A row's value of it is ignored in that row's answer.
            data: the rows. Draws that they lack are marginalised, and rows that share a latent
                inform one another.

        Returns:
            A `Posterior`, whose arrays have the rows on their first axis.

        >>> import pmle
        >>> counts = pmle.iid(pmle.dist.Poisson, rate="exposure")
        >>> counts.posterior({}, "x", {"exposure": [4.0, 9.0]}).sd.round(6)
        array([2., 3.])
        """
        return self._definition.afresh().posterior(params, name, data, None)

    def predict(self, params: Mapping[str, object], name: str, data: object) -> np.ndarray:
        """Predict one variable in each row from the other columns of `data`.

        Args:
            params: a value for each parameter that is not fixed.
            name: a draw or a latent.
            data: the rows, as for `posterior`.

        Returns:
            For each row, the most probable label of a text variable, or else the posterior mean.

        >>> import pmle
        >>> successes = pmle.iid(pmle.dist.Binomial, n="trials")
        >>> successes.predict({"prob": 0.25}, "x", {"trials": [4, 8]}).round(6)
        array([1., 2.])
        """
        return prediction(self.posterior(params, name, data))

    def joint(
        self, params: Mapping[str, object], *names: str, given: Mapping[str, object] | None = None
    ) -> Table:
        """The joint distribution of some finite variables in one new row.

        Args:
            params: a value for each parameter that is not fixed.
            names: the variables, in the order of the table's axes.
            given: one value for each covariate, and for any variable to condition on.

        Returns:
            A `Table` of probabilities.

        >>> import pmle
        >>> heads = pmle.iid(pmle.dist.Binomial, n=2)
        >>> round(heads.joint({"prob": 0.5}, "x").prob(x=2), 6)
        0.25
        """
        return self._definition.afresh().joint(params, names, dict(given or {}), None)

    def to_dot(self, data: object = None) -> str:
        """Draw the story as a graphical model.

        Args:
            data: some rows. They are needed only to give a covariate its shape.

        Returns:
            Text in Graphviz's DOT language.

        >>> import pmle
        >>> print(pmle.iid(pmle.dist.Poisson).to_dot().splitlines()[0])
        digraph "Poisson" {
        """
        return diagram.to_dot(self._definition.outline(as_dataset(data)))

    def _repr_svg_(self) -> str | None:
        if not (importlib.util.find_spec("graphviz") and shutil.which("dot")):
            return None
        try:
            dot = self.to_dot()
        except (DataError, ModelError):  # The story cannot be traced without data.
            return None
        return importlib.import_module("graphviz").Source(dot).pipe(format="svg", encoding="utf-8")
