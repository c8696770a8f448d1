"""What every kind of model has in common."""

import copy
import importlib
import pickle
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Self

import cloudpickle
import numpy as np

from pmle.data.column import Column
from pmle.data.dataset import Dataset, as_dataset
from pmle.errors import DataError, ModelError, listing
from pmle.models.bound import Bound
from pmle.numerics.settings import pmle_settings
from pmle.params.declarations import declare
from pmle.params.layout import Layout, leaves

_MOST_PROGRAMS = 16
_lock = threading.Lock()

Levels = Mapping[str, Sequence[Any]]


class Model(ABC):
    """A description of how data came about. Make one with `pmle.log_joint` or `pmle.story`.

    A model is immutable and can be pickled. It keeps what it has compiled.
    """

    _function: Callable[..., Any]
    _declarations: Any
    _log_prior: Callable[[Any], Any] | None
    _levels: dict[str, tuple[Any, ...]]
    _unordered: frozenset[str]
    _elements: dict[str, tuple[Any, ...]]
    _fixed: tuple[Mapping[str, Any], ...]
    _programs: list[Any]
    _axes: tuple[str, ...]

    def __init__(
        self,
        function: Callable[..., Any],
        params: Mapping[str, Any],
        log_prior: Callable[[Any], Any] | None,
        levels: Levels | None,
    ) -> None:
        if not callable(function) or not (log_prior is None or callable(log_prior)):
            raise ModelError("a model and its log_prior must be functions")
        vars(self).update(
            _function=function,
            _declarations=declare(params),
            _log_prior=log_prior,
            _levels={name: checked_levels(name, given) for name, given in (levels or {}).items()},
            _unordered=frozenset(),
            _elements={},
            _fixed=(),
            _programs=[],
            __doc__=function.__doc__,
        )
        axes = (axis for one in leaves(self._declarations).values() for axis in one.shape)
        vars(self)["_axes"] = tuple(dict.fromkeys(axis for axis in axes if isinstance(axis, str)))
        self._check_early()

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError("a model is immutable")

    def __repr__(self) -> str:
        return f"<pmle.{type(self).__name__} {self.name}({', '.join(leaves(self._declarations))})>"

    @property
    def name(self) -> str:
        """The name of the model's function."""
        return getattr(self._function, "__name__", "model")

    @property
    def levels(self) -> Mapping[str, tuple[Any, ...]]:
        """The levels of each coded column. A fit's model has those found in its data too."""
        return MappingProxyType(self._levels)

    def fix(self, values: Mapping[str, Any]) -> Self:
        """A model in which these parameters, or entries such as "beta[age]", are held constant."""
        model = self._replace(_fixed=(*self._fixed, copy.deepcopy(values)), _programs=[])
        model._check_early()
        return model

    def log_prob(self, params: Mapping[str, Any], data: Any) -> np.ndarray:
        """The log-likelihood terms of the data at these parameter values."""
        with pmle_settings():
            return self._terms(params, as_dataset(data))

    def _terms(self, params: Mapping[str, Any], data: Dataset) -> np.ndarray:
        bound = self._bind(data)
        return bound.terms(bound.layout.tree(bound.layout.complete(params)))

    @abstractmethod
    def _bind(self, data: Dataset, weights: Any = None, missing: str = "error") -> Bound:
        """Check the data and join them to a compiled form of the model."""

    def _suggestion(self, data: Dataset) -> dict[str, Any]:
        """Start values that the model can read off the data."""
        return {}

    def _without(self, data: Dataset, names: Sequence[str]) -> Dataset:
        """The data, for a model that must not mistake these columns for its own."""
        return data

    def _replace(self, **changes: Any) -> Self:
        model = object.__new__(type(self))
        vars(model).update(vars(self) | changes)
        return model

    def _check_early(self) -> None:
        """Report a bad `init` or `fix` at once, unless the shapes have to wait for data."""
        if all(name in self._levels or name in self._elements for name in self._axes):
            self._layout()

    def _layout(self) -> Layout:
        labels = self._elements | self._levels
        return Layout(self._declarations, labels.__getitem__, self._fixed)

    def _with_levels(self, data: Dataset, names: Sequence[str]) -> Self:
        """The model that also knows the levels of these columns."""
        new = [name for name in names if name not in self._levels]
        if not new:
            return self
        return self._replace(
            _levels=self._levels | {name: data[name].levels for name in new},
            _unordered=self._unordered | {name for name in new if not data[name].ordered},
        )

    def _with_axes(self, data: Dataset) -> Self:
        """The model that knows the labels of all its named axes."""
        model = self
        for name in self._axes:
            if name in self._levels or name in self._elements:
                continue
            if name not in data:
                raise ModelError(
                    f"the axis {name!r} has no size: it is neither in levels= nor a "
                    "column of the data"
                )
            column = data[name]
            if column.values.ndim == 2 and not column.text:
                labels = column.elements or tuple(range(column.values.shape[1]))
                model = model._replace(_elements=model._elements | {name: labels})
            else:
                model = model._with_levels(data, [name])
            if not (model._elements | model._levels)[name]:
                raise ModelError(f"the axis {name!r} has no size: that column is empty")
        return model

    def _coding(self, columns: Iterable[Any]) -> list[Any]:
        """All that a trace of the model bakes in about its axes and these columns' levels."""
        names = (*self._axes, *columns)
        return [(self._levels.get(n), self._elements.get(n), n in self._unordered) for n in names]

    def _check_elements(self, column: Column) -> None:
        """Refuse a 2-D column whose own columns are not those that label an axis."""
        known = self._elements.get(column.name) or self._levels.get(column.name)
        if (
            known
            and column.elements
            and column.elements != known
            and set(known) & set(column.elements)
        ):
            raise DataError(
                f"{column.name!r} has the columns {listing(column.elements)}, but the model's "
                f"are {listing(known)}, in that order"
            )

    def _remember(self, program: Any) -> None:
        with _lock:
            self._programs[:] = [program, *self._programs[: _MOST_PROGRAMS - 1]]

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        # A decorated function's name now means the model, so it is found through that. One that
        # another process could not import goes by value.
        state: dict[str, Any] = vars(self) | {"_programs": []}
        function = self._function
        place = getattr(function, "__module__", ""), getattr(function, "__qualname__", "")
        named = getattr(sys.modules.get(place[0]), place[1], None)
        if isinstance(named, Model) and named._function is function and place[0] != "__main__":
            state["_function"] = _ByName(function, place)
        return _restore, (type(self), cloudpickle.dumps(state))


class _ByName:
    """Pickles as the function inside the model of that name."""

    def __init__(self, function: Callable[..., Any], place: tuple[str, str]) -> None:
        self.function, self.place = function, place

    def __reduce__(self) -> tuple[Any, ...]:
        return _find_function, self.place


def _find_function(module: str, name: str) -> Callable[..., Any]:
    return getattr(importlib.import_module(module), name)._function


def _restore(cls: type, state: bytes) -> Model:
    model: Model = object.__new__(cls)
    vars(model).update(pickle.loads(state))
    return model


def checked_levels(name: str, given: Any) -> tuple[Any, ...]:
    """Labels as a tuple of distinct Python values."""
    if isinstance(given, str | set | frozenset) or not hasattr(given, "__iter__"):
        raise ModelError(f"the levels of {name!r} must be a list of labels, not {given!r}")
    labels = tuple(label.item() if hasattr(label, "item") else label for label in given)
    if not labels or len(set(labels)) < len(labels):
        raise ModelError(f"the levels of {name!r} must be distinct, and at least one: {labels}")
    return labels
