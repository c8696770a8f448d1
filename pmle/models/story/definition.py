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
from pmle.models.story.cells import Cells, row_count
from pmle.models.story.integral.accuracy import Quadrature
from pmle.models.story.integral.effects import Effects
from pmle.models.story.integral.grouped import Grouped
from pmle.models.story.queries import posterior, sampling
from pmle.models.story.queries.posterior import Posterior
from pmle.models.story.queries.query import Query
from pmle.models.story.recording import Recording
from pmle.models.story.rows import Rows
from pmle.models.story.sketch import Sketch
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
            sketch, data, values = self._at(params, data, methods=recording.SAMPLING)
            count = int(n_or_covariates) if counted else _length(sketch, data)
            return sampling.sample(sketch, values, data, count, seed)

    def posterior(
        self, params: Mapping[str, object], name: str, data: object, known: Effects | None
    ) -> Posterior:
        with pmle_settings():
            sketch, data, values = self._at(params, as_dataset(data), [name], recording.SUMMARIES)
            _variable(sketch, name)
            if (
                data.names
                and not sketch.present
                and name not in data
                and sketch.looked_for != [name]
            ):
                raise DataError(
                    "the data have none of the story's columns: "
                    f"{listing(map(repr, sketch.looked_for))}"
                )
            _refuse_misspelling(sketch, data)
            count = _length(sketch, data)
            query = Query(sketch, values, data, count, known, wanted=[name], hidden=name)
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
            sketch, data, values = self._at(
                params, Dataset({name: [v] for name, v in given.items()})
            )
            for name in given.keys() - set(sketch.looked_for):
                _variable(sketch, name)
            for variable in (_variable(sketch, name) for name in names):
                if variable.outcomes is None or variable.shape:
                    raise ModelError(
                        f"a table needs single finite variables, which {variable.name!r} is not"
                    )
            # A group that is not given is a new one.
            pers = {v.per for v in sketch.variables.values() if v.per and v.per not in given}
            groups = {key(per, "group"): np.zeros(1, int) for per in pers}
            query = Query(sketch, values, data, 1, known, wanted=names, shown=given, groups=groups)
            probs = posterior.table(query, names)
            return Table(probs[0], {name: sketch.labels(name) for name in names})

    def outline(self, data: Dataset) -> Sketch:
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
            sketch = model.sketch(data)
            if unused := frozenset(sketch.unused()):  # absent text compares as False
                again = recording.reader(model, data, as_text=unused).exactly(frozenset())
                sketch = Sketch(again, model, data)
            return sketch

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

    def sketch(self, data: Dataset, methods: tuple[str, ...] = ()) -> Sketch:
        """The structure for these data, with these further `methods` of a user's family."""
        model = self.with_axes(data)
        reading = model.reading(
            lambda own: recording.suits(own, model, data, methods),
            lambda: recording.reader(model, data, methods).read(
                lambda script, own: script.span(data, own)
            ),
        )
        return Sketch(reading, model, data)

    def read(
        self, data: Dataset, skipped: Collection[str] = (), methods: tuple[str, ...] = ()
    ) -> tuple[Sketch, Dataset]:
        """The sketch, and the data with a bare array under the name of the column that is read."""
        bare, data = data.bare, self.conformed(Unnamed(data, skipped) if data.bare else data)
        sketch = self.sketch(data, methods)
        if not bare:
            return sketch, data
        names = [name for name in sketch.looked_for if name not in skipped]
        if len(names) != 1 and (skipped or not data.names or data.names[0] in sketch.variables):
            raise DataError(
                f"{self.name} reads the columns {listing(map(repr, names))}, so it needs a dict or "
                "a table, not one bare array"
            )
        return sketch, data

    def _at(
        self,
        params: Mapping[str, object],
        data: Dataset,
        skipped: Collection[str] = (),
        methods: tuple[str, ...] = (),
    ) -> tuple[Sketch, Dataset, Params]:
        """What `read` gives, and the values of all the parameters."""
        sketch, data = self.read(data, skipped, methods)
        return sketch, data, sketch.layout.tree(sketch.layout.complete(params))

    def terms(self, params: Mapping[str, object], data: Dataset) -> np.ndarray:
        sketch, data, values = self._at(params, data)
        if not sketch.present.keys() & sketch.variables.keys():
            require_columns(sketch, data)
        _refuse_misspelling(sketch, data)
        rows = Rows(sketch, Cells(sketch, data, _length(sketch, data)))
        if rows.cells.plan.held:
            return Quadrature(Grouped(rows), self.quadrature).terms(values, self.points)
        return rows.terms(values)

    def bind(self, data: Dataset, binding: Binding) -> Problem:
        return bind(self, data, binding)


def _variable(sketch: Sketch, name: str) -> Variable:
    if name not in sketch.variables or sketch.variables[name].role == "add":
        known = [own for own, variable in sketch.variables.items() if variable.role != "add"]
        raise ModelError(f"the story has no variable {name!r}. {suggestion(name, known)}")
    return sketch.variables[name]


def _refuse_misspelling(sketch: Sketch, data: Dataset) -> None:
    """An absent draw is marginalised, so a slip in its column's name must not pass in silence."""

    def plain(name: Any) -> str:
        return re.sub(r"[\W_]", "", str(name)).casefold()

    spare = {plain(name): name for name in data.names if name not in sketch.looked_for}
    for name in sketch.looked_for:
        if name not in data and (near := spare.get(plain(name))) not in (None, *sketch.variables):
            raise DataError(f"the data have no column {name!r}, but {near!r}: rename or drop it")


def _length(sketch: Sketch, data: Dataset) -> int:
    """How many rows the data have."""
    return row_count(data, sketch.present or data.names[:1]) if data.names else data.rows_if_empty
