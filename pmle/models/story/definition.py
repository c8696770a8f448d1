"""What lies behind a `Story`: tracing it for some data, and answering questions with it."""

import dataclasses
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pmle.data.binding import Binding
from pmle.data.dataset import Dataset, Unnamed, as_dataset
from pmle.errors import DataError, ModelError, listing, suggestion
from pmle.models.definition import Definition, Recent
from pmle.models.problem import Problem
from pmle.models.story import recording
from pmle.models.story.binding import bind, require_columns
from pmle.models.story.inputs import RowInputs, row_count
from pmle.models.story.integral.accuracy import Quadrature
from pmle.models.story.integral.effects import Effects
from pmle.models.story.integral.units import PackedUnits
from pmle.models.story.queries import posterior, sampling
from pmle.models.story.queries.posterior import Posterior
from pmle.models.story.queries.query import Query
from pmle.models.story.recording import Recording
from pmle.models.story.rows import PackedRows
from pmle.models.story.trace import StoryTrace
from pmle.models.story.variables import Form, Variable, key
from pmle.models.table import Table
from pmle.models.tracing.traced import Traced
from pmle.numerics.arrays import Params
from pmle.numerics.settings import pmle_settings
from pmle.params.declarations import map_named


@dataclass(frozen=True, eq=False, repr=False)
class StoryDefinition(Definition):
    """A model made by `story`. Its methods with a `Story`'s names do that class's work."""

    hidden: frozenset[str] = frozenset()
    """The draws that are treated as latents."""
    forms: dict[str, Form] = field(default_factory=dict)
    """The forms of the columns that it has met, for when later data lack them."""
    quadrature: int | None = None
    points: int = 1
    """The points that its fit settled on, if they were left to choose."""
    kind = "Story"

    def sample(
        self, params: Mapping[str, object], n_or_covariates: Any, seed: int
    ) -> dict[str, Any]:
        counted = isinstance(n_or_covariates, int | np.integer)
        if counted and n_or_covariates < 1:
            raise ModelError(f"cannot sample {n_or_covariates} rows")
        with pmle_settings():
            data = Dataset({} if counted else n_or_covariates)
            trace, data, values = self._at(params, data, methods=recording.SAMPLING)
            count = int(n_or_covariates) if counted else _length(trace, data)
            return sampling.sample(trace, values, data, count, seed)

    def posterior(
        self, params: Mapping[str, object], name: str, data: object, known: Effects | None
    ) -> Posterior:
        with pmle_settings():
            trace, data, values = self._at(params, as_dataset(data), [name], recording.SUMMARIES)
            _variable(trace, name)
            if data.names and not trace.present and name not in data and trace.looked_for != [name]:
                raise DataError(
                    "the data have none of the story's columns: "
                    f"{listing(map(repr, trace.looked_for))}"
                )
            _refuse_misspelling(trace, data)
            count = _length(trace, data)
            query = Query(trace, values, data, count, known, wanted=[name], hidden=name)
            return posterior.posterior(query, name)

    def joint(
        self,
        params: Mapping[str, object],
        names: tuple[str, ...],
        given: dict[str, Any],
        known: Effects | None,
    ) -> Table:
        if not names or len(set(names)) < len(names) or given.keys() & set(names):
            raise ModelError("joint needs the names of distinct variables, none of them in given=")
        with pmle_settings():
            trace, data, values = self._at(
                params, Dataset({name: [v] for name, v in given.items()})
            )
            for name in given.keys() - set(trace.looked_for):
                _variable(trace, name)
            for variable in (_variable(trace, name) for name in names):
                if variable.outcomes is None or variable.shape:
                    raise ModelError(
                        f"a table needs single finite variables, which {variable.name!r} is not"
                    )
            # A group that is not given is a new one.
            pers = {v.per for v in trace.variables.values() if v.per and v.per not in given}
            groups = {key(per, "group"): np.zeros(1, int) for per in pers}
            query = Query(trace, values, data, 1, known, wanted=names, shown=given, groups=groups)
            probs = posterior.table(query, names)
            return Table(probs[0], {name: trace.labels(name) for name in names})

    def outline(self, data: Dataset) -> StoryTrace:
        """The structure, with made-up sizes for the axes that these data do not give."""
        unknown = [name for name in self.axes if name not in data]
        elements = dict.fromkeys(unknown, (0, 1)) | self.elements
        model = self.afresh().replace(elements=elements)
        model = model.with_axes(data)
        if model.elements != self.elements:
            model = model.replace(
                recent=Recent(),
                fixed=(),
                declarations=map_named(
                    lambda _, d: dataclasses.replace(d, init=None, prior=None), self.declarations
                ),
            )
        with pmle_settings():
            trace = model.trace(data)
            if unused := frozenset(trace.unused()):  # absent text compares as False
                again = recording.reader(model, data, as_text=unused).exactly(frozenset())
                trace = StoryTrace(again, model, data)
            return trace

    def _settings_of(self, reading: Recording) -> Any:
        script = reading.notes
        return (
            {name: form for name, form in script.met.items() if form},
            script.methods,
            reading.floats,
        )

    def _trace_again(self, settings: Any) -> Traced:
        forms, methods, floats = settings
        return (
            recording.reader(self.replace(forms=forms), Dataset({}), methods).exactly(floats).traced
        )

    def trace(self, data: Dataset, methods: tuple[str, ...] = ()) -> StoryTrace:
        """The structure for these data, with these further `methods` of a user's family."""
        model = self.with_axes(data)
        reading = model.reading(
            lambda own: recording.suits(own, model, data, methods),
            lambda: recording.reader(model, data, methods).read(
                lambda script, own: script.span(data, own)
            ),
        )
        return StoryTrace(reading, model, data)

    def read(
        self, data: Dataset, skipped: Collection[str] = (), methods: tuple[str, ...] = ()
    ) -> tuple[StoryTrace, Dataset]:
        """The trace, and the data with a bare array under the name of the column that is read."""
        bare, data = data.bare, self.conformed(Unnamed(data, skipped) if data.bare else data)
        trace = self.trace(data, methods)
        if not bare:
            return trace, data
        names = [name for name in trace.looked_for if name not in skipped]
        if len(names) != 1 and (skipped or not data.names or data.names[0] in trace.variables):
            raise DataError(
                f"{self.name} reads the columns {listing(map(repr, names))}, so it needs a dict or "
                "a table, not one bare array"
            )
        return trace, data

    def _at(
        self,
        params: Mapping[str, object],
        data: Dataset,
        skipped: Collection[str] = (),
        methods: tuple[str, ...] = (),
    ) -> tuple[StoryTrace, Dataset, Params]:
        """What `read` gives, and the values of all the parameters."""
        trace, data = self.read(data, skipped, methods)
        return trace, data, trace.layout.tree(trace.layout.complete(params))

    def terms(self, params: Mapping[str, object], data: Dataset) -> np.ndarray:
        trace, data, values = self._at(params, data)
        if not trace.present.keys() & trace.variables.keys():
            require_columns(trace, data)
        _refuse_misspelling(trace, data)
        rows = PackedRows(trace, RowInputs(trace, data, _length(trace, data)))
        if rows.inputs.plan.integrated:
            return Quadrature(PackedUnits(rows), self.quadrature).terms(values, self.points)
        return rows.terms(values)

    def bind(self, data: Dataset, binding: Binding) -> Problem:
        return bind(self, data, binding)


def _variable(trace: StoryTrace, name: str) -> Variable:
    if name not in trace.variables or trace.variables[name].role == "add":
        known = [own for own, variable in trace.variables.items() if variable.role != "add"]
        raise ModelError(f"the story has no variable {name!r}. {suggestion(name, known)}")
    return trace.variables[name]


def _refuse_misspelling(trace: StoryTrace, data: Dataset) -> None:
    """An absent draw is marginalised, so a slip in its column's name must not pass in silence."""

    def plain(name: Any) -> str:
        return re.sub(r"[\W_]", "", str(name)).casefold()

    spare = {plain(name): name for name in data.names if name not in trace.looked_for}
    for name in trace.looked_for:
        if name not in data and (near := spare.get(plain(name))) not in (None, *trace.variables):
            raise DataError(f"the data have no column {name!r}, but {near!r}: rename or drop it")


def _length(trace: StoryTrace, data: Dataset) -> int:
    """How many rows the data have."""
    return row_count(data, trace.present or data.names[:1]) if data.names else data.rows_if_empty
