"""A joint distribution of finite variables, written out in full."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

import numpy as np
from scipy.special import entr
from tabulate import tabulate

from pmle.data.labels import are_numbers
from pmle.errors import DataError, ModelError, suggestion
from pmle.models.definition import checked_levels

_MOST_ROWS = 60


class Table:
    """Probabilities with one axis a variable, in the order of `labels`.

    >>> pets = Table([[0.1, 0.3], [0.4, 0.2]], {"pet": ["cat", "dog"], "indoors": [0, 1]})
    >>> round(pets.given(indoors=1).prob(pet="cat"), 9)
    0.6
    """

    def __init__(self, probs: Any, labels: Mapping[str, Sequence[Any]]) -> None:
        self._labels = {name: checked_levels(name, own) for name, own in labels.items()}
        self._probs = np.array(probs, dtype=float)
        self._probs.flags.writeable = False
        shape = tuple(map(len, self._labels.values()))
        if self._probs.shape != shape:
            raise ModelError(
                f"the labels describe shape {shape}, but probs has {self._probs.shape}"
            )
        if not (self._probs >= 0).all() or abs(self._probs.sum() - 1) > 1e-6:
            raise ModelError(
                "a Table's probabilities must not be negative and must sum to 1, but the least is "
                f"{self._probs.min():g} and the sum {self._probs.sum():g}"
            )

    @property
    def probs(self) -> np.ndarray:
        """The probabilities."""
        return self._probs

    @property
    def labels(self) -> Mapping[str, tuple[Any, ...]]:
        """Each variable's labels, in the order of the axes."""
        return MappingProxyType(self._labels)

    def _axis(self, name: str) -> int:
        if name not in self._labels:
            raise ModelError(
                f"the table has no variable {name!r}. {suggestion(name, self._labels)}"
            )
        return list(self._labels).index(name)

    def _slice(self, values: Mapping[str, Any]) -> np.ndarray:
        index: list[Any] = [slice(None)] * self._probs.ndim
        for name, label in values.items():
            axis, known = self._axis(name), self._labels[name]
            if label not in known:
                raise DataError(f"{name!r} has no level {label!r}. {suggestion(label, known)}")
            index[axis] = known.index(label)
        return self._probs[tuple(index)]

    def prob(self, /, **values: Any) -> float:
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

    def given(self, /, **values: Any) -> "Table":
        """The distribution of the other variables, given these values."""
        probs = self._slice(values)
        if probs.sum() == 0:
            raise DataError(f"{values} has probability 0, so nothing can be conditioned on it")
        rest = {name: own for name, own in self._labels.items() if name not in values}
        return Table(probs / probs.sum(), rest)

    def entropy(self) -> float:
        """The joint entropy, in nats."""
        return float(entr(self._probs).sum())

    def independent(self, a: str, b: str) -> bool:
        """Whether the two variables' joint is the product of their marginals, to rounding."""
        joint = self.marginal(a, b).probs
        product = np.outer(joint.sum(axis=1), joint.sum(axis=0)) / joint.sum()
        return bool(np.allclose(joint, product, rtol=1e-9, atol=0))

    def to_dict(self) -> dict[str, list[Any]]:
        """A column a variable and `prob`, ready for pandas or Polars."""
        cells = np.indices(self._probs.shape).reshape(self._probs.ndim, self._probs.size)
        pairs = zip(self._labels.items(), cells, strict=True)
        columns = {name: [own[k] for k in index] for (name, own), index in pairs}
        return columns | {
            "prob" if "prob" not in columns else "probability": self._probs.ravel().tolist()
        }

    def __repr__(self) -> str:
        columns = {name: own[:_MOST_ROWS] for name, own in self.to_dict().items()}
        text = [k for k, own in enumerate(columns.values()) if not are_numbers(own)]
        table = tabulate(columns, "keys", disable_numparse=text)
        rest = self._probs.size - _MOST_ROWS
        return table + (f"\n... and {rest:,} more" if rest > 0 else "")
