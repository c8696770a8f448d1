"""What every kind of model has in common."""

import copy
import dataclasses
import functools
import importlib
import pickle
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Self

import cloudpickle
import numpy as np

from pmle.data.binding import Binding
from pmle.data.column import Column
from pmle.data.dataset import Dataset, View, as_dataset, describe_columns
from pmle.data.labels import are_numbers, as_label
from pmle.errors import DataError, ModelError, listing
from pmle.models.bound import Bound
from pmle.models.priors import trace_prior
from pmle.models.program import Graphs
from pmle.models.traces import Reference, Traces
from pmle.models.tracing.reading import Input, Inputs, Reader, Reading
from pmle.models.tracing.traced import Memo, Traced, trace
from pmle.numerics.settings import pmle_settings
from pmle.params.declarations import declare
from pmle.params.layout import Layout, leaves

_MOST_LAYOUTS = 16

Levels = Mapping[str, Sequence[Any]]


class Recent:
    """What a model's copies remember between calls. None of it depends on the function's values."""

    def __init__(self) -> None:
        self.inputs: dict[Input, Any] = {}
        """What the function read last, which it is likely to read again."""
        self.layouts, self.constrain = Memo(_MOST_LAYOUTS), Memo(_MOST_LAYOUTS)

    def __reduce__(self) -> tuple[Any, ...]:
        return Recent, ()


class Model(ABC):
    """A description of how data came about. Make one with `pmle.log_joint` or `pmle.story`.

    A model is immutable and can be pickled. Each call uses its function as it stands then, with
    the globals, closures and helpers that it reads.
    """

    _function: Callable[..., Any]
    _declarations: Any
    _log_prior: Callable[[Any], Any] | None
    _levels: dict[str, tuple[Any, ...]]
    _unordered: frozenset[str]
    _elements: dict[str, tuple[Any, ...]]
    _fixed: tuple[Mapping[str, Any], ...]
    _recent: Recent
    _traces: Traces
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
            _recent=Recent(),
            _traces=Traces(),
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
        fixed = (*self._fixed, copy.deepcopy(values))
        model = self._afresh()._replace(_fixed=fixed, _recent=Recent())
        model._check_early()
        return model

    def log_prob(self, params: Mapping[str, Any], data: Any) -> np.ndarray:
        """The log-likelihood terms of the data at these parameter values."""
        with pmle_settings():
            return self._afresh()._terms(params, as_dataset(data))

    def _terms(self, params: Mapping[str, Any], data: Dataset) -> np.ndarray:
        bound = self._bind(data, Binding())
        return bound.terms(bound.layout.tree(bound.layout.complete(params)))

    @abstractmethod
    def _bind(self, data: Dataset, binding: Binding) -> Bound:
        """Check the data and join them to a compiled form of the model."""

    @abstractmethod
    def _settings_of(self, reading: Reading[Any]) -> Any:
        """What `_trace_again` needs in order to repeat this trace without any data."""

    @abstractmethod
    def _trace_again(self, settings: Any) -> Traced:
        """The function as it is now, traced as it was before."""

    def _afresh(self) -> Self:
        """The model for one call, which will trace the function as it is now."""
        return self._replace(_traces=Traces())

    def _freeze(self) -> None:
        """From now on, stand for the function as it has been traced."""
        traces = self._traces
        graphs = self._graphs((first := traces.readings[-1]).traced)
        prints = [own.fingerprint for own in graphs[1:] if own is not None]
        traces.reference = Reference(self._settings_of(first), prints)

    def _require_unchanged(self) -> None:
        """Raise if the model is a fit's, and its function no longer is what was fitted."""
        if (reference := self._traces.reference) is None:
            return
        cause = None
        try:
            now = self._afresh()
            graphs = now._graphs(now._trace_again(reference.settings))
            prints = [own.fingerprint for own in graphs[1:] if own is not None]
            if all(a.matches(b) for a, b in zip(prints, reference.fingerprints, strict=True)):
                return
        except (DataError, ModelError) as error:
            cause = error
        raise ModelError(
            f"{self.name} has changed since it was fitted, or a global, closure or helper that it "
            "reads has, and this call needs to trace it again. Undo the change, or fit again."
        ) from cause

    def _reader(self, run: Callable[[Any, Inputs], Any]) -> Reader[Any]:
        layout = self._layout()
        return Reader(self.name, run, layout.tree(np.zeros(layout.count)), self._recent.inputs)

    def _reading(
        self, suits: Callable[[Reading[Any]], bool], read: Callable[[], Reading[Any]]
    ) -> Reading[Any]:
        """An earlier trace that suits, or else a new one."""
        if (reading := self._traces.find(suits)) is None:
            self._require_unchanged()
            self._traces.keep(reading := read())
            self._recent.inputs = reading.inputs
        return reading

    def _prior(self) -> Traced | None:
        """The sum of the priors, as a function of the parameters."""
        layout, priors = self._layout(), self._traces.priors
        if layout not in priors:
            self._require_unchanged()
            priors[layout] = trace_prior(layout, self._log_prior)
        return priors[layout]

    def _graphs(self, function: Traced) -> Graphs:
        layout = self._layout()
        constrain = self._recent.constrain.get(
            layout, lambda: trace(layout.constrain, np.zeros(layout.size))
        )
        return Graphs(constrain, self._prior(), function)

    def _suggestion(
        self, data: Dataset, rows: np.ndarray | None, weights: np.ndarray | None
    ) -> dict[str, np.ndarray]:
        """Start values that the model reads off the data, for each set of rows on a first axis.

        With `rows` None there is one set, of all the rows. `weights` is shaped like `rows`.
        """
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
        # The types matter to the names: False equals 0.
        key = tuple((labels[name], type(labels[name][0])) for name in self._axes)
        return self._recent.layouts.get(
            key, lambda: Layout(self._declarations, labels.__getitem__, self._fixed)
        )

    def _with_levels(self, data: Dataset, names: Iterable[str]) -> Self:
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
                    f"column of the data. {describe_columns(name, data.names)}"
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

    def _with_elements(self, data: Dataset, names: Iterable[Any]) -> Self:
        """The model that also knows the names within those of these columns that are tables."""
        found = {name: data[name].elements for name in names if name not in self._levels}
        new = {name: own for name, own in found.items() if own and name not in self._elements}
        return self._replace(_elements=self._elements | new) if new else self

    def _coding(self, columns: Iterable[Any]) -> list[Any]:
        """All that a trace of the model bakes in about its axes and these columns' levels."""
        levels = [(self._levels.get(n), n in self._unordered) for n in (*self._axes, *columns)]
        return [*levels, *map(self._elements.get, self._axes)]

    def _conformed(self, data: Dataset) -> Dataset:
        """The data, with each column laid out as the model knows it."""
        return View(data, functools.partial(_conform, self._levels, self._elements, data))

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        # A decorated function's name now means the model, so it is found through that. One that
        # another process could not import goes by value.
        state: dict[str, Any] = dict(vars(self))
        function = self._function
        place = getattr(function, "__module__", ""), getattr(function, "__qualname__", "")
        named = getattr(sys.modules.get(place[0]), place[1], None)
        if isinstance(named, Model) and named._function is function and place[0] != "__main__":
            state["_function"] = _ByName(function, place)
        return _restore, (type(self), cloudpickle.dumps(state))


def _conform(levels: Levels, elements: Levels, data: Dataset, name: Any) -> Column:
    column, labels = data[name], levels.get(name)
    blank = column.kind == "f" and column.missing is not None and column.missing.all()
    if blank and labels and not are_numbers(labels) and column.values.ndim == 1:
        return column.as_missing_text()
    known, own = elements.get(name) or labels, column.elements
    if not (known and own and own != known and set(known) & set(own)):
        return column
    if not set(known) <= set(own):
        raise DataError(
            f"{name!r} has the columns {listing(own)}, but the model's are {listing(known)}"
        )
    order = [own.index(element) for element in known]
    return dataclasses.replace(column, values=column.values[:, order], elements=tuple(known))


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
    labels = tuple(map(as_label, given))
    if not labels or len(set(labels)) < len(labels):
        raise ModelError(f"the levels of {name!r} must be distinct, and at least one: {labels}")
    return labels
