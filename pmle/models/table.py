"""A joint distribution of finite variables, written out in full."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import entr
from tabulate import tabulate

from pmle.data.labels import are_numbers
from pmle.errors import DataError, ModelError, suggestion
from pmle.models.definition import Labels, Levels, checked_levels

_MOST_ROWS = 60
"""How many rows a table prints."""
_SUM_TOLERANCE = 1e-6
"""How far from 1 the probabilities may sum, which allows for single precision."""
_INDEPENDENCE_TOLERANCE = 1e-9
"""The relative difference between a joint and a product of marginals that counts as rounding."""


class Table:
    """Probabilities with one axis a variable, in the order of `labels`.

    Args:
        probs: an array of probabilities that sum to 1.
        labels: for each variable, the labels along its axis.

    >>> pets = Table([[0.1, 0.3], [0.4, 0.2]], {"pet": ["cat", "dog"], "indoors": [0, 1]})
    >>> round(pets.given(indoors=1).prob(pet="cat"), 9)
    0.6
    >>> pets.marginal("indoors").to_dict()
    {'indoors': [0, 1], 'prob': [0.5, 0.5]}
    >>> pets.independent("pet", "indoors"), round(pets.entropy(), 3)
    (False, 1.28)
    """

    def __init__(self, probs: ArrayLike, labels: Levels) -> None:
        self._labels = {name: checked_levels(name, given) for name, given in labels.items()}
        self._probs = np.array(probs, dtype=float)
        self._probs.flags.writeable = False
        shape = tuple(map(len, self._labels.values()))
        if self._probs.shape != shape:
            raise ModelError(
                f"the labels describe shape {shape}, but probs has {self._probs.shape}"
            )
        if not (self._probs >= 0).all() or abs(self._probs.sum() - 1) > _SUM_TOLERANCE:
            raise ModelError(
                "a Table's probabilities must not be negative and must sum to 1, but the least is "
                f"{self._probs.min():g} and the sum {self._probs.sum():g}"
            )

    @property
    def probs(self) -> np.ndarray:
        """The probabilities."""
        return self._probs

    @property
    def labels(self) -> Mapping[str, Labels]:
        """Each variable's labels, in the order of the axes."""
        return MappingProxyType(self._labels)

    def _axis(self, name: str) -> int:
        if name not in self._labels:
            raise ModelError(
                f"the table has no variable {name!r}. {suggestion(name, self._labels)}"
            )
        return list(self._labels).index(name)

    def _slice(self, values: Mapping[str, object]) -> np.ndarray:
        index: list[slice | int] = [slice(None)] * self._probs.ndim
        for name, label in values.items():
            axis, known = self._axis(name), self._labels[name]
            if label not in known:
                raise DataError(f"{name!r} has no level {label!r}. {suggestion(label, known)}")
            index[axis] = known.index(label)
        return self._probs[tuple(index)]

    def prob(self, /, **values: object) -> float:
        """The probability that these variables take these values."""
        return float(self._slice(values).sum())

    def marginal(self, *names: str) -> "Table":
        """The distribution of these variables, with their axes in this order."""
        axes = [self._axis(name) for name in names]
        if len(set(axes)) < len(axes):
            raise ModelError(f"a variable is named twice in {names}")
        probs = np.moveaxis(self._probs, axes, range(len(axes)))
        rest = tuple(range(len(axes), probs.ndim))
        return Table(probs.sum(axis=rest), {name: self._labels[name] for name in names})

    def given(self, /, **values: object) -> "Table":
        """The distribution of the other variables, given these values."""
        probs = self._slice(values)
        if probs.sum() == 0:
            raise DataError(f"{values} has probability 0, so nothing can be conditioned on it")
        rest = {name: labels for name, labels in self._labels.items() if name not in values}
        return Table(probs / probs.sum(), rest)

    def entropy(self) -> float:
        """The joint entropy, in nats."""
        return float(entr(self._probs).sum())

    def independent(self, a: str, b: str) -> bool:
        """Whether the two variables' joint is the product of their marginals, to rounding."""
        joint = self.marginal(a, b).probs
        product = np.outer(joint.sum(axis=1), joint.sum(axis=0)) / joint.sum()
        return bool(np.allclose(joint, product, rtol=_INDEPENDENCE_TOLERANCE, atol=0))

    def to_dict(self) -> dict[str, list[Any]]:
        """A column a variable and `prob`, ready for pandas or Polars."""
        cells = np.indices(self._probs.shape).reshape(self._probs.ndim, self._probs.size)
        pairs = zip(self._labels.items(), cells, strict=True)
        columns = {name: [labels[k] for k in index] for (name, labels), index in pairs}
        return columns | {
            "prob" if "prob" not in columns else "probability": self._probs.ravel().tolist()
        }

    def __repr__(self) -> str:
        columns = {name: column[:_MOST_ROWS] for name, column in self.to_dict().items()}
        text = [k for k, column in enumerate(columns.values()) if not are_numbers(column)]
        table = tabulate(columns, "keys", disable_numparse=text)
        rest = self._probs.size - _MOST_ROWS
        return table + (f"\n... and {rest:,} more" if rest > 0 else "")
