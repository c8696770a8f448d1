"""scikit-learn estimators around any story. They need the extra `sklearn`.

The story reads a table's columns by name. A bare array, such as most transformers give, is its
column "X", and `X` as a whole is there under that name for a numeric table too.
"""

import contextlib
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, DensityMixin, RegressorMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data

from pmle.data.column import to_column
from pmle.data.dataset import Dataset
from pmle.errors import DataError, ModelError
from pmle.fitting.fit import fit
from pmle.fitting.result import Fit
from pmle.models.story.iid import NAME, Iid
from pmle.models.story.story import Story

__all__ = ["Classifier", "Density", "Regressor"]

_FEATURES = "X"


class _Estimator(BaseEstimator):
    story: Story
    options: Mapping[str, Any] | None
    fit_: Fit

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.string = tags.input_tags.sparse = True
        # A missing draw is summed over, but a missing covariate is an error.
        with contextlib.suppress(AttributeError, DataError, ModelError):
            tags.input_tags.allow_nan = not self.story._outline(Dataset({})).reads
        return tags

    def _columns(self, X: Any, *, reset: bool = False) -> Any:
        if not reset:
            check_is_fitted(self)
        table = Dataset(X)
        if not isinstance(X, Mapping):
            validate_data(self, X, reset=reset, skip_check_array=True)
        if table.bare:
            return {_FEATURES: X}
        whole = {} if isinstance(X, Mapping) else {_FEATURES: X}
        return whole | {name: X[name] for name in table.names}

    def _fit(self, story: Any, data: Any, sample_weight: Any) -> Self:
        if not isinstance(story, Story):
            raise ModelError(f"{type(self).__name__} needs a story, not {story!r}")
        weights = {} if sample_weight is None else {"weights": np.asarray(sample_weight)}
        self.fit_ = fit(story, data, **{**(self.options or {}), **weights})
        return self


class Density(DensityMixin, _Estimator):
    """The density of a story's draws. `options` go to `pmle.fit`, whose result is `fit_`.

    A story that reads one column, such as `pmle.iid`, takes a bare array whatever that is called.
    """

    def __init__(self, story: Story, *, options: Mapping[str, Any] | None = None) -> None:
        self.story, self.options = story, options

    def _data(self, X: Any, *, reset: bool = False) -> Any:
        columns = self._columns(X, reset=reset)
        if not (Dataset(X).bare or isinstance(self.story, Iid)):
            return columns
        # scikit-learn has single values as a column, where a story has them as a vector.
        axes = getattr(self.story, "_axes", ())
        if isinstance(self.story, Iid) and axes and not isinstance(X, Mapping):
            return {NAME: X}
        return np.asarray(X)[:, 0] if np.shape(X)[1:] == (1,) and _FEATURES not in axes else X

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit the story to X."""
        return self._fit(self.story, self._data(X, reset=True), sample_weight)

    def score_samples(self, X: Any) -> np.ndarray:
        """The log-likelihood of each row, or of each unit where rows share latents."""
        data = self._data(X)
        return self.fit_.log_prob(data)

    def score(self, X: Any, y: Any = None) -> float:
        """The mean of `score_samples`."""
        return float(self.score_samples(X).mean())


class _Supervised(_Estimator):
    def __init__(
        self, story: Story, target: str = "y", *, options: Mapping[str, Any] | None = None
    ) -> None:
        self.story, self.target, self.options = story, target, options

    def _features(self, X: Any) -> dict[str, Any]:
        return {name: own for name, own in self._columns(X).items() if name != self.target}


class Regressor(RegressorMixin, _Supervised):
    """Predicts the mean of the story's draw `target`, which is y.

    `options` go to `pmle.fit`, whose result is `fit_`.
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the story to X and y."""
        y = column_or_1d(y, warn=True) if np.shape(y)[1:] == (1,) else y
        data = self._columns(X, reset=True) | {self.target: to_column(self.target, y)}
        return self._fit(self.story, data, sample_weight)

    def predict(self, X: Any) -> np.ndarray:
        """The mean of the target in each row."""
        data = self._features(X)
        return self.fit_.posterior(self.target, data).mean


class Classifier(ClassifierMixin, _Supervised):
    """Predicts the story's finite draw `target`, which is y, whether it is drawn first or last.

    Outcome k of the draw is `classes_[k]`, the sorted labels, unless the story's `levels` or a
    categorical y give another order, as an ordinal family needs. `options` go to `pmle.fit`, whose
    result is `fit_`.
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the story to X and the labels y."""
        given, story, target = y, self.story, self.target
        y = column_or_1d(y, warn=True)
        check_classification_targets(y)
        self.classes_ = np.unique(y)
        if isinstance(story, Story):
            if target not in story.levels:
                column = to_column(target, given)
                column = column if column.ordered else to_column(target, self.classes_)
                # Two labels need no order, since the other one only mirrors the parameters.
                unordered = column.text and not column.ordered and len(column.levels) > 2
                story = story._replace(
                    _levels=story._levels | {target: column.levels},
                    _unordered=story._unordered | ({target} if unordered else set()),
                )
            kind = self.classes_.dtype if y.dtype.kind != "U" else None
            self.classes_ = np.array(sorted(story.levels[target]), kind)
        return self._fit(story, self._columns(X, reset=True) | {self.target: y}, sample_weight)

    def predict_proba(self, X: Any) -> np.ndarray:
        """The probability of each of `classes_` in each row."""
        data = self._features(X)
        posterior = self.fit_.posterior(self.target, data)
        return posterior.probs[:, [posterior.labels.index(own) for own in self.classes_.tolist()]]

    def predict(self, X: Any) -> np.ndarray:
        """The most probable class in each row."""
        best = self.predict_proba(X).argmax(axis=1)
        return self.classes_[best]
