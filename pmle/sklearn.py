"""scikit-learn estimators around any story. They need the extra `sklearn`.

The story reads a table's columns by name. A bare array, such as most transformers give, is its
column "X", and `X` as a whole is there under that name for a numeric table too.
"""

import contextlib
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin, DensityMixin, RegressorMixin
from sklearn.utils import Tags
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data

from pmle.data.column import to_column
from pmle.data.dataset import Dataset
from pmle.errors import DataError, ModelError
from pmle.fitting.fit import fit
from pmle.fitting.record import Fit
from pmle.models.model import definition_of, redefined
from pmle.models.story.definition import StoryDefinition
from pmle.models.story.iid import NAME, Iid
from pmle.models.story.story import Story

__all__ = ["Classifier", "Density", "Regressor"]

_FEATURES = "X"

Features = Any
"""What scikit-learn calls X: an array, a sparse matrix, a table, or a dict of columns."""


class _Estimator(BaseEstimator):
    story: Story
    options: Mapping[str, Any] | None
    fit_: Fit

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.string = tags.input_tags.sparse = True
        # A missing draw is summed over, but a missing covariate is an error.
        with contextlib.suppress(DataError, ModelError):
            tags.input_tags.allow_nan = not self._definition().outline(Dataset({})).reads
        return tags

    def _definition(self) -> StoryDefinition:
        definition = definition_of(self.story) if isinstance(self.story, Story) else None
        if not isinstance(definition, StoryDefinition):
            raise ModelError(f"{type(self).__name__} needs a story, not {self.story!r}")
        return definition

    def _columns(self, X: Features, *, reset: bool = False) -> dict[str, object]:
        if not reset:
            check_is_fitted(self)
        table = Dataset(X)
        if not isinstance(X, Mapping):
            validate_data(self, X, reset=reset, skip_check_array=True)
        if table.bare:
            return {_FEATURES: X}
        whole = {} if isinstance(X, Mapping) else {_FEATURES: X}
        return whole | {name: X[name] for name in table.names}

    def _fit(self, story: StoryDefinition, data: object, sample_weight: ArrayLike | None) -> Self:
        weights = {} if sample_weight is None else {"weights": np.asarray(sample_weight)}
        self.fit_ = fit(redefined(self.story, story), data, **{**(self.options or {}), **weights})
        return self


class Density(DensityMixin, _Estimator):
    """The density of a story's draws.

    A story that reads one column, such as `pmle.iid`, takes a bare array whatever that is called.

    Args:
        story: a model made by `pmle.story` or `pmle.iid`.
        options: keywords for `pmle.fit`, whose result is kept as `fit_`.

    >>> import pmle
    >>> density = Density(pmle.iid(pmle.dist.Exponential)).fit([[0.5], [1.5]])
    >>> round(density.score([[2.0]]), 6)
    -2.0
    """

    def __init__(self, story: Story, *, options: Mapping[str, Any] | None = None) -> None:
        self.story, self.options = story, options

    def _data(self, X: Features, *, reset: bool = False) -> object:
        columns, story = self._columns(X, reset=reset), self._definition()
        if not (Dataset(X).bare or isinstance(story, Iid)):
            return columns
        # scikit-learn has single values as a column, where a story has them as a vector.
        if isinstance(story, Iid) and story.axes and not isinstance(X, Mapping):
            return {NAME: X}
        return np.asarray(X)[:, 0] if np.shape(X)[1:] == (1,) and _FEATURES not in story.axes else X

    def fit(self, X: Features, y: object = None, sample_weight: ArrayLike | None = None) -> Self:
        """Fit the story to X."""
        return self._fit(self._definition(), self._data(X, reset=True), sample_weight)

    def score_samples(self, X: Features) -> np.ndarray:
        """The log-likelihood of each row, or of each unit where rows share latents."""
        data = self._data(X)
        return self.fit_.log_prob(data)

    def score(self, X: Features, y: object = None) -> float:
        """The mean of `score_samples`."""
        return float(self.score_samples(X).mean())


class _Supervised(_Estimator):
    def __init__(
        self, story: Story, target: str = "y", *, options: Mapping[str, Any] | None = None
    ) -> None:
        self.story, self.target, self.options = story, target, options

    def _features(self, X: Features) -> dict[str, object]:
        return {name: column for name, column in self._columns(X).items() if name != self.target}


class Regressor(RegressorMixin, _Supervised):
    """Predicts the mean of the story's draw `target`, which is y.

    Args:
        story: a model made by `pmle.story`.
        target: the name of the draw that y holds.
        options: keywords for `pmle.fit`, whose result is kept as `fit_`.

    >>> import pmle
    >>> @pmle.story({"rate": pmle.positive()})
    ... def faults(p, row):
    ...     row.draw("y", pmle.dist.Poisson(p["rate"] * row["hours"]))
    >>> regressor = Regressor(faults).fit({"hours": [1.0, 3.0]}, [3, 5])
    >>> regressor.predict({"hours": [10.0]}).round(6)
    array([20.])
    """

    def fit(self, X: Features, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Fit the story to X and y."""
        y = column_or_1d(y, warn=True) if np.shape(y)[1:] == (1,) else y
        data = self._columns(X, reset=True) | {self.target: to_column(self.target, y)}
        return self._fit(self._definition(), data, sample_weight)

    def predict(self, X: Features) -> np.ndarray:
        """The mean of the target in each row."""
        data = self._features(X)
        return self.fit_.posterior(self.target, data).mean


class Classifier(ClassifierMixin, _Supervised):
    """Predicts the story's finite draw `target`, which is y, whether it is drawn first or last.

    Outcome k of the draw is `classes_[k]`, the sorted labels, unless the story's `levels` or a
    categorical y give another order, as an ordinal family needs.

    Args:
        story: a model made by `pmle.story`.
        target: the name of the draw that y holds.
        options: keywords for `pmle.fit`, whose result is kept as `fit_`.

    >>> import pmle
    >>> @pmle.story({"slope": pmle.real()})
    ... def passes(p, row):
    ...     row.draw("y", pmle.dist.Bernoulli(logit=p["slope"] * row["x"]))
    >>> classifier = Classifier(passes).fit({"x": [-2.0, -1.0, 1.0, 2.0]}, [0, 1, 0, 1])
    >>> classifier.predict({"x": [-3.0, 3.0]})
    array([0, 1])
    """

    def fit(self, X: Features, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Fit the story to X and the labels y."""
        story, target = self._definition(), self.target
        labels = column_or_1d(y, warn=True)
        check_classification_targets(labels)
        if target not in story.levels:
            column = to_column(target, y)
            column = column if column.ordered else to_column(target, np.unique(labels))
            # Two labels need no order, since the other one only mirrors the parameters.
            unordered = column.text and not column.ordered and len(column.levels) > 2
            story = story.replace(
                levels=story.levels | {target: column.levels},
                unordered=story.unordered | ({target} if unordered else set()),
            )
        self.classes_ = np.array(
            sorted(story.levels[target]), labels.dtype if labels.dtype.kind != "U" else None
        )
        return self._fit(story, self._columns(X, reset=True) | {target: labels}, sample_weight)

    def predict_proba(self, X: Features) -> np.ndarray:
        """The probability of each of `classes_` in each row."""
        data = self._features(X)
        posterior = self.fit_.posterior(self.target, data)
        return posterior.probs[
            :, [posterior.labels.index(label) for label in self.classes_.tolist()]
        ]

    def predict(self, X: Features) -> np.ndarray:
        """The most probable class in each row."""
        best = self.predict_proba(X).argmax(axis=1)
        return self.classes_[best]
