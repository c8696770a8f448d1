"""What lies behind a `Model`: its function and parameters, and what it has learnt from data."""

import copy
import dataclasses
import functools
import importlib
import pickle
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import cloudpickle
import numpy as np

from pmle.data.binding import Binding
from pmle.data.column import Column
from pmle.data.dataset import Crossed, Dataset, View, describe_columns
from pmle.data.labels import are_numbers, as_label, sort_of
from pmle.errors import DataError, ModelError, listing
from pmle.models.formula import learning
from pmle.models.formula.design import Design, Smooth
from pmle.models.formula.linear import Linear
from pmle.models.priors import LogPrior, parameters_of, trace_prior
from pmle.models.problem import Problem
from pmle.models.program import Graphs
from pmle.models.row_count import ExpectedRows, trace_expected_rows
from pmle.models.traces import Reference, Traces
from pmle.models.tracing.reading import Input, Inputs, Notes, Reader, Reading
from pmle.models.tracing.traced import Memo, Traced, trace
from pmle.numerics.arrays import Params, PyTree
from pmle.params.declarations import Latent, declare
from pmle.params.layout import Layout, leaves
from pmle.params.modules import set_aside
from pmle.params.trees import map_named

_MOST_LAYOUTS = 16
"""For how many sets of levels a model remembers the layout of its parameters."""

Labels = tuple[Any, ...]
"""The labels along an axis: text, numbers or dates."""
Levels = Mapping[str, Sequence[object]]
"""The option `levels`: for some columns, their labels in order."""


class Recent:
    """What a model's copies remember between calls. None of it depends on the function's values."""

    def __init__(self) -> None:
        self.inputs: dict[Input, PyTree] = {}
        """What the function read last, which it is likely to read again."""
        self.layouts, self.constrain = Memo(_MOST_LAYOUTS), Memo(_MOST_LAYOUTS)

    def __reduce__(self) -> tuple[object, ...]:
        return Recent, ()


@dataclass(frozen=True, eq=False, repr=False)
class Definition(ABC):
    """A model's state. Each change makes a new one, so a user's model never changes."""

    function: Callable[..., Any]
    declarations: Params
    log_prior: LogPrior | None
    levels: dict[str, Labels]
    """The labels of each coded column, as the user listed them or as the data had them."""
    axes: tuple[str, ...]
    """The names of the declarations' axes, whose sizes come from levels or from the data."""
    unordered: frozenset[str] = frozenset()
    """The columns whose levels are merely sorted, since nobody gave their order."""
    elements: dict[str, Labels] = field(default_factory=dict)
    """The labels of the second axis of each column that is itself a table."""
    designs: dict[str, Design] = field(default_factory=dict)
    """For each `linear` among the declarations, its design, once the model has met data."""
    fixed: tuple[Mapping[str, object], ...] = ()
    modes: np.ndarray | None = None
    """In a fit's model, the values of the declarations that were integrated out, end to end."""
    expected_rows: ExpectedRows | None = None
    """In an extended likelihood, the mean number of rows as a function of the parameters."""
    recent: Recent = field(default_factory=Recent)
    traces: Traces = field(default_factory=Traces)
    is_numeric: ClassVar[bool] = False
    """Whether the user's functions may be NumPy code, which cannot be traced."""
    kind: ClassVar[str]
    """What the model's repr calls it."""

    @classmethod
    def of(
        cls,
        function: Callable[..., object],
        params: Mapping[str, object],
        log_prior: LogPrior | None = None,
        levels: Levels | None = None,
    ) -> Self:
        """A definition from the user's arguments, which are checked."""
        if not callable(function) or not (log_prior is None or callable(log_prior)):
            raise ModelError("a model and its log_prior must be functions")
        declarations = declare(set_aside(params))
        axes = (axis for one in leaves(declarations).values() for axis in one.shape)
        named_axes = tuple(dict.fromkeys(axis for axis in axes if isinstance(axis, str)))
        checked = {name: checked_levels(name, given) for name, given in (levels or {}).items()}
        return cls(function, declarations, log_prior, checked, named_axes)._checked()

    @property
    def name(self) -> str:
        """The name of the model's function."""
        return getattr(self.function, "__name__", "model")

    @property
    def linears(self) -> dict[str, Linear]:
        """The declarations that are formulas, by their dotted names."""
        declared = leaves(self.declarations).items()
        return {name: one for name, one in declared if isinstance(one, Linear)}

    @property
    def latents(self) -> list[str]:
        """The dotted names of the declarations that are `pmle.latent`."""
        return [name for name, one in leaves(self.declarations).items() if isinstance(one, Latent)]

    @property
    def groupings(self) -> dict[str, tuple[str, ...]]:
        """For each grouping of a formula that combines several columns, those columns."""
        terms = (term for linear in self.linears.values() for term in linear.formula.random)
        return {term.per: term.group_columns for term in terms if len(term.group_columns) > 1}

    @property
    def smooths(self) -> list[Smooth]:
        """The curves of all its formulas, once it has met data."""
        return [smooth for design in self.designs.values() for smooth in design.smooths]

    def scalars_of(self, smooth: Smooth) -> np.ndarray:
        """The positions of a smooth's straight part, if that is free, and of its curve."""
        layout, names = self.layout(), [f"{smooth.coef}[{label}]" for label in smooth.straight]
        straight = [k for k in np.flatnonzero(layout.free) if layout.names[k] in names]
        return np.append(np.array(straight, int), layout.locate(smooth.latent, "a smooth"))

    def link_text(self, name: str) -> str:
        """What the linear predictor of this name stands for, such as "log(rate)"."""
        return name

    def formulas(self) -> list[str]:
        """Each linear predictor, as the summary states it."""
        return [
            f"{self.link_text(name)} ~ {linear.formula.text}"
            for name, linear in self.linears.items()
        ]

    def fix(self, values: Mapping[str, object]) -> Self:
        """The model in which these parameters are held constant too."""
        fixed = (*self.fixed, copy.deepcopy(values))
        return self.afresh().replace(fixed=fixed, recent=Recent())._checked()

    @abstractmethod
    def terms(self, params: Mapping[str, object], data: Dataset) -> np.ndarray:
        """The log-likelihood terms of the data at these parameter values."""

    @abstractmethod
    def bind(self, data: Dataset, binding: Binding) -> Problem:
        """Check data that are in memory, and join them to a compiled form of the model."""

    @abstractmethod
    def _settings_of(self, reading: Reading[Any]) -> object:
        """What `_trace_again` needs in order to repeat this trace without any data."""

    @abstractmethod
    def _trace_again(self, settings: Any) -> Traced:
        """The function as it is now, traced as it was before."""

    def afresh(self) -> Self:
        """The model for one call, which will trace the function as it is now."""
        return self.replace(traces=Traces())

    def for_new_fit(self) -> Self:
        """The model for one fit. It keeps levels and knots, but not which columns are aliased."""
        designs = {name: design.without_rows() for name, design in self.designs.items()}
        return self.afresh().replace(designs=designs, modes=None)

    def starting_from(self, values: Mapping[str, object] | None) -> Self:
        """The model, told of values at which it runs, in case binding it has to call it."""
        return self

    def for_some_rows(self) -> Self:
        """The model for a part of its rows. It learns again only which columns are aliased."""
        designs = {
            name: dataclasses.replace(design.without_rows(), means=design.means)
            for name, design in self.designs.items()
        }
        return self.replace(designs=designs)

    def freeze(self) -> None:
        """From now on, stand for the function as it has been traced."""
        if not (traces := self.traces).readings:
            return
        # The earliest traces may have been made before the rows that count were known.
        earliest = traces.readings[::-1]
        final = (one for one in earliest if one.notes.model.coding(()) == self.coding(()))
        graphs = self.graphs((first := next(final, earliest[0])).traced)
        traces.reference = Reference(self._settings_of(first), graphs.fingerprints(), self.designs)

    def require_unchanged(self) -> None:
        """Raise if the model is a fit's, and its function no longer is what was fitted."""
        if (reference := self.traces.reference) is None:
            return
        cause = None
        try:
            now = self.afresh().replace(designs=reference.designs)
            graphs = now.graphs(now._trace_again(reference.settings))
            pairs = zip(graphs.fingerprints(), reference.fingerprints, strict=True)
            if all(current.matches(fitted) for current, fitted in pairs):
                return
        except (DataError, ModelError) as error:
            cause = error
        raise ModelError(
            f"{self.name} has changed since it was fitted, or a global, closure or helper that it "
            "reads has, and this call needs to trace it again. Undo the change, or fit again."
        ) from cause

    def traced_again(self, earlier: Traced) -> Traced:
        """A new trace of the function, for the same form of data as one of this model's traces."""
        reading = self.traces.find(lambda one: one.traced.structure is earlier.structure)
        assert reading is not None
        return self._trace_again(self._settings_of(reading))

    def reader(self, run: Callable[[Params, Inputs], tuple[object, Notes]]) -> Reader[Notes]:
        """What traces `run`, which calls the user's function and notes what it reads."""
        layout = self.layout()
        return Reader(self.name, run, layout.tree(np.zeros(layout.count)), self.recent.inputs)

    def reading(
        self, suits: Callable[[Reading[Notes]], bool], read: Callable[[], Reading[Notes]]
    ) -> Reading[Notes]:
        """An earlier trace that suits, or else a new one."""
        if (reading := self.traces.find(suits)) is None:
            self.require_unchanged()
            self.traces.keep(reading := read())
            self.recent.inputs = reading.inputs
        return reading

    def prior(self) -> Traced | None:
        """The sum of the priors, as a function of the parameters."""
        layout, priors = self.layout(), self.traces.priors
        if layout not in priors:
            self.require_unchanged()
            prior = trace_prior(layout, self.log_prior)
            for name in parameters_of(prior, layout) & set(self.latents):
                raise ModelError(
                    f"log_prior reads the latent {name}, whose density belongs in the function"
                )
            priors[layout] = prior
        return priors[layout]

    def traced_expected_rows(self) -> Traced | None:
        """The graph of `expected_rows`, if the likelihood is extended."""
        if self.expected_rows is None:
            return None
        layout, known = self.layout(), self.traces.expected_rows
        if layout not in known:
            self.require_unchanged()
            known[layout] = trace_expected_rows(layout, self.expected_rows)
        return known[layout]

    def graphs(self, function: Traced) -> Graphs:
        """A trace of the function, with those of the parameters' constraints and priors."""
        layout = self.layout()
        constrain = self.recent.constrain.get(
            layout, lambda: trace(layout.constrain, np.zeros(layout.size))
        )
        return Graphs(constrain, self.prior(), function, self.traced_expected_rows())

    def start_values(
        self, data: Dataset, rows: np.ndarray | None, weights: np.ndarray | None
    ) -> dict[str, np.ndarray]:
        """Start values that the model reads off the data, for each set of rows on a first axis.

        With `rows` None there is one set, of all the rows. `weights` is shaped like `rows`.
        """
        return {}

    def without(self, data: Dataset, names: Sequence[str]) -> Dataset:
        """The data, for a model that must not mistake these columns for its own."""
        return data

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed."""
        return dataclasses.replace(self, **changes)

    def _checked(self) -> Self:
        """Report a bad `init` or `fix` at once, unless the shapes have to wait for data."""
        sized = all(name in self.levels or name in self.elements for name in self.axes)
        if sized and self.designs.keys() == self.linears.keys():
            self.layout()
        return self

    def layout(self) -> Layout:
        """The parameters laid end to end. Every named axis must have its labels by now."""
        labels = self.elements | self.levels
        # The types matter to the names: False equals 0.
        key = tuple((labels[name], type(labels[name][0])) for name in self.axes)
        designs = self.designs.values()
        entries = {name: axis for design in designs for name, axis in design.axes().items()}
        aliased = tuple(name for design in designs for name in design.aliased_names())

        def expanded(name: str, declared: object) -> object:
            return self.designs[name].declarations() if isinstance(declared, Linear) else declared

        def make() -> Layout:
            declarations = map_named(expanded, self.declarations)
            axes = (labels | entries).__getitem__
            return Layout(declarations, axes, self.fixed, aliased, self.modes)

        modes = None if self.modes is None else self.modes.tobytes()
        return self.recent.layouts.get((key, *entries.items(), aliased, modes), make)

    def with_levels(self, data: Dataset, names: Iterable[str]) -> Self:
        """The model that also knows the levels of these columns."""
        new = [name for name in names if name not in self.levels]
        if not new:
            return self
        for name in new:
            if any(sort_of(label) == "duration" for label in data[name].levels[:1]):
                raise DataError(
                    f"column {name!r} holds durations, which a model cannot read: convert it to "
                    "numbers in a unit of your choice, such as days or seconds"
                )
        return self.replace(
            levels=self.levels | {name: data[name].levels for name in new},
            unordered=self.unordered | {name for name in new if not data[name].ordered},
        )

    def with_designs(self, data: Dataset) -> Self:
        """The model that has a design for each formula. A new one has yet to learn from rows."""
        if self.designs or not (linears := self.linears):
            return self
        designs = {
            name: learning.outline(name, linear, data, self.levels)
            for name, linear in linears.items()
        }
        factors = dict.fromkeys(name for design in designs.values() for name in design.factors)
        return self.with_levels(data, factors).replace(designs=designs)

    @property
    def needs_rows(self) -> bool:
        """Whether its designs have yet to learn from rows."""
        return not all(design.learnt for design in self.designs.values())

    def learnt_from(self, rows: learning.Rows, *, to_fit: bool = True) -> Self:
        """The model whose designs have learnt from these rows, and for a fit, what is aliased."""
        if not self.needs_rows:
            return self
        layout, designs = self.layout(), {}
        # A prior tells apart the coefficients that the rows cannot.
        with_prior = parameters_of(self.prior(), layout) if to_fit else ()
        for name, design in self.designs.items():
            designs[name] = design = learning.learn(design, rows)
            if to_fit and design.labels and design.coef not in with_prior:
                free = layout.free[layout.blocks[design.coef].scalars]
                designs[name] = learning.with_aliasing(design, rows, free)
        return self.replace(designs=designs)

    def with_axes(self, data: Dataset) -> Self:
        """The model that knows the labels of all its named axes, and of its formulas' columns."""
        model = self.with_designs(data)
        for name in self.axes:
            if name in model.levels or name in model.elements:
                continue
            if name not in data:
                raise ModelError(
                    f"the axis {name!r} has no size: it is neither in levels= nor a "
                    f"column of the data. {describe_columns(name, data.names)}"
                )
            column = data[name]
            if column.values.ndim == 2 and not column.text:
                labels = column.elements or tuple(range(column.values.shape[1]))
                model = model.replace(elements=model.elements | {name: labels})
            else:
                model = model.with_levels(data, [name])
            if not (model.elements | model.levels)[name]:
                raise ModelError(f"the axis {name!r} has no size: that column is empty")
        return model

    def with_elements(self, data: Dataset, names: Iterable[Hashable]) -> Self:
        """The model that also knows the names within those of these columns that are tables."""
        found = {name: data[name].elements for name in names if name not in self.levels}
        new = {
            name: labels for name, labels in found.items() if labels and name not in self.elements
        }
        return self.replace(elements=self.elements | new) if new else self

    def coding(self, columns: Iterable[str]) -> list[object]:
        """All that a trace of the model bakes in about its axes and these columns' levels."""
        levels = [(self.levels.get(n), n in self.unordered) for n in (*self.axes, *columns)]
        knowledge = [design.knowledge for design in self.designs.values()]
        return [*levels, *map(self.elements.get, self.axes), *knowledge]

    def conformed(self, data: Dataset) -> Dataset:
        """The data, with each column laid out as the model knows it, and with its groupings."""
        view = View(data, functools.partial(_conform, self.levels, self.elements, data))
        return Crossed(view, groupings) if (groupings := self.groupings) else view

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[object, ...]:
        # A decorated function's name now means the model, so it is found through that. One that
        # another process could not import goes by value.
        state = dict(vars(self))
        function = self.function
        place = getattr(function, "__module__", ""), getattr(function, "__qualname__", "")
        named = getattr(getattr(sys.modules.get(place[0]), place[1], None), "_definition", None)
        if isinstance(named, Definition) and named.function is function and place[0] != "__main__":
            state["function"] = _ByName(place)
        return _restore, (type(self), cloudpickle.dumps(state))


def _conform(levels: Levels, elements: Levels, data: Dataset, name: Any) -> Column:
    """A column whose elements are in the model's order, and that is text if the model's is."""
    column, labels = data[name], levels.get(name)
    blank = column.kind == "f" and column.missing is not None and column.missing.all()
    if blank and labels and not are_numbers(labels) and column.values.ndim == 1:
        return column.as_missing_text()
    known, given = elements.get(name) or labels, column.elements
    if not (known and given and given != known and set(known) & set(given)):
        return column
    if not set(known) <= set(given):
        raise DataError(
            f"{name!r} has the columns {listing(given)}, but the model's are {listing(known)}"
        )
    order = [given.index(element) for element in known]
    return dataclasses.replace(column, values=column.values[:, order], elements=tuple(known))


class _ByName:
    """Pickles as the function inside the model of that name."""

    def __init__(self, place: tuple[str, str]) -> None:
        self.place = place

    def __reduce__(self) -> tuple[object, ...]:
        return _find_function, self.place


def _find_function(module: str, name: str) -> Callable[..., object]:
    return getattr(importlib.import_module(module), name)._definition.function


def _restore(kind: type[Definition], state: bytes) -> Definition:
    return kind(**pickle.loads(state))


def checked_levels(name: str, given: object) -> Labels:
    """Labels as a tuple of distinct Python values."""
    if isinstance(given, str | set | frozenset) or not isinstance(given, Iterable):
        raise ModelError(f"the levels of {name!r} must be a list of labels, not {given!r}")
    labels = tuple(map(as_label, given))
    if not labels or len(set(labels)) < len(labels):
        raise ModelError(f"the levels of {name!r} must be distinct, and at least one: {labels}")
    return labels
