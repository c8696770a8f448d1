"""`pmle.story`: one description that fits, samples and infers."""

import dataclasses
import importlib.util
import re
import shutil
from collections.abc import Callable, Collection, Mapping
from typing import Any, Self

import numpy as np

from pmle.data.binding import Binding
from pmle.data.dataset import Dataset, Unnamed, as_dataset
from pmle.errors import DataError, ModelError, listing, suggestion
from pmle.latents.rules import MOST_POINTS
from pmle.models.bound import Bound
from pmle.models.model import Levels, Model, Recent
from pmle.models.story import diagram, posterior, recording, sampling
from pmle.models.story.binding import bind, require_columns
from pmle.models.story.cells import Cells, row_count
from pmle.models.story.integral.effects import Effects
from pmle.models.story.integral.grouped import Grouped
from pmle.models.story.posterior import Posterior
from pmle.models.story.query import Query
from pmle.models.story.recording import Recording
from pmle.models.story.rows import Rows
from pmle.models.story.sketch import Sketch
from pmle.models.story.variables import Form, Variable, key
from pmle.models.table import Table
from pmle.models.tracing.traced import Traced
from pmle.numerics.settings import pmle_settings
from pmle.params.declarations import map_named


def story(
    params: Mapping[str, Any],
    *,
    log_prior: Callable[[Any], Any] | None = None,
    levels: Levels | None = None,
    quadrature: int | None = None,
) -> Callable[[Callable[..., Any]], "Story"]:
    """Make a model of a function `f(p, row)` that tells how one row of the data came about.

    Latents and missing cells are summed or integrated out. `log_prior(p)` is for priors that tie
    parameters together. `levels` gives the order of a variable's labels. `quadrature` is the
    number of adaptive Gauss-Hermite points a continuous dimension, and 1 is Laplace's
    approximation. By default points are added until the answer stops changing where a unit has at
    most two such dimensions, and it is Laplace's otherwise.

    >>> import pmle
    >>> @pmle.story({"rate": pmle.positive()})
    ... def arrivals(p, row):
    ...     row.draw("count", pmle.dist.Poisson(p["rate"]))
    >>> print(pmle.fit(arrivals, {"count": [1, 2, None, 6]}).params["rate"].round(9))
    3.0
    """
    if callable(params):
        raise ModelError('story needs the parameters: @pmle.story({"mu": pmle.real()})')
    counts = type(quadrature) is not bool and isinstance(quadrature, int | np.integer)
    if quadrature is not None and not (counts and 1 <= quadrature <= MOST_POINTS):
        raise ModelError(
            f"quadrature must be a whole number from 1 to {MOST_POINTS}, not {quadrature!r}"
        )
    points = None if quadrature is None else int(quadrature)
    return lambda function: Story(function, params, log_prior, levels)._replace(_quadrature=points)


class Story(Model):
    """A model told one row at a time. Make one with `pmle.story` or `pmle.iid`.

    Its methods work at any parameter values; a `Fit` has each without the first argument.
    """

    _hidden: frozenset[str] = frozenset()
    _forms: dict[str, Form] = {}
    """The forms of the columns that it has met, for when later data lack them."""
    _quadrature: int | None = None
    _points: int = 1
    """The points that its fit settled on, if they were left to choose."""

    def hide(self, *names: str) -> Self:
        """The same story, in which these draws are never seen, whatever the data hold."""
        return self._afresh()._replace(_hidden=self._hidden | set(names))

    def sample(
        self, params: Mapping[str, Any], n_or_covariates: Any, *, seed: int = 0
    ) -> dict[str, Any]:
        """New rows, latents included, in your labels and uncensored: ready to be fitted.

        Give the number of rows or, if the story has covariates, a table of them.
        """
        return self._afresh()._sample(params, n_or_covariates, seed)

    def _sample(self, params: Mapping[str, Any], n_or_covariates: Any, seed: int) -> dict[str, Any]:
        counted = isinstance(n_or_covariates, int | np.integer)
        if counted and n_or_covariates < 1:
            raise ModelError(f"cannot sample {n_or_covariates} rows")
        with pmle_settings():
            data = Dataset({} if counted else n_or_covariates)
            sketch, data, values = self._at(params, data, methods=recording.SAMPLING)
            count = int(n_or_covariates) if counted else _length(sketch, data)
            return sampling.sample(sketch, values, data, count, seed)

    def posterior(self, params: Mapping[str, Any], name: str, data: Any) -> Posterior:
        """The distribution of one variable in each row, given the other columns of `data`.

        Draws that the data lack are marginalised, and the row's own cell of `name` is ignored.
        Rows that share a latent inform one another.
        """
        return self._afresh()._posterior(params, name, data, None)

    def _posterior(
        self, params: Mapping[str, Any], name: str, data: Any, known: Effects | None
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

    def predict(self, params: Mapping[str, Any], name: str, data: Any) -> np.ndarray:
        """In each row, the most probable label of a text variable, or else its mean."""
        return self.posterior(params, name, data)._prediction()

    def joint(
        self, params: Mapping[str, Any], *names: str, given: Mapping[str, Any] | None = None
    ) -> Table:
        """The joint distribution of finite variables, given one value for any others."""
        return self._afresh()._joint(params, names, dict(given or {}), None)

    def _joint(
        self,
        params: Mapping[str, Any],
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

    def to_dot(self, data: Any = None) -> str:
        """The graphical model as DOT text. `data` is needed only to give a covariate its shape."""
        return diagram.to_dot(self._outline(as_dataset(data)))

    def _outline(self, data: Dataset) -> Sketch:
        """The structure, with made-up sizes for the axes that these data do not give."""
        unknown = [name for name in self._axes if name not in data]
        elements = dict.fromkeys(unknown, (0, 1)) | self._elements
        model = self._afresh()._replace(_elements=elements)
        model = model._with_axes(data)
        if model._elements != self._elements:
            model = model._replace(
                _recent=Recent(),
                _fixed=(),
                _declarations=map_named(
                    lambda _, d: dataclasses.replace(d, init=None, prior=None), self._declarations
                ),
            )
        with pmle_settings():
            sketch = model._sketch(data)
            if unused := frozenset(sketch.unused()):  # absent text compares as False
                again = recording.reader(model, data, as_text=unused).exactly(frozenset())
                sketch = Sketch(again, model, data)
            return sketch

    def _repr_svg_(self) -> str | None:
        if not (importlib.util.find_spec("graphviz") and shutil.which("dot")):
            return None
        try:
            dot = self.to_dot()
        except DataError:  # it cannot be traced until it meets data
            return None
        return importlib.import_module("graphviz").Source(dot).pipe(format="svg", encoding="utf-8")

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
            recording.reader(self._replace(_forms=forms), Dataset({}), methods)
            .exactly(floats)
            .traced
        )

    def _sketch(self, data: Dataset, methods: tuple[str, ...] = ()) -> Sketch:
        """The structure for these data, with these further `methods` of a user's family."""
        model = self._with_axes(data)
        reading = model._reading(
            lambda own: recording.suits(own, model, data, methods),
            lambda: recording.reader(model, data, methods).read(
                lambda script, own: script.span(data, own)
            ),
        )
        return Sketch(reading, model, data)

    def _read(
        self, data: Dataset, skipped: Collection[str] = (), methods: tuple[str, ...] = ()
    ) -> tuple[Sketch, Dataset]:
        """The sketch, and the data with a bare array under the name of the column that is read."""
        bare, data = data.bare, self._conformed(Unnamed(data, skipped) if data.bare else data)
        sketch = self._sketch(data, methods)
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
        params: Mapping[str, Any],
        data: Dataset,
        skipped: Collection[str] = (),
        methods: tuple[str, ...] = (),
    ) -> tuple[Sketch, Dataset, Any]:
        sketch, data = self._read(data, skipped, methods)
        return sketch, data, sketch.layout.tree(sketch.layout.complete(params))

    def _terms(self, params: Mapping[str, Any], data: Dataset) -> np.ndarray:
        sketch, data, values = self._at(params, data)
        if not sketch.present.keys() & sketch.variables.keys():
            require_columns(sketch, data)
        _refuse_misspelling(sketch, data)
        rows = Rows(sketch, Cells(sketch, data, _length(sketch, data)))
        if rows.cells.plan.held:
            return Grouped(rows, self._quadrature).terms(values, self._points)
        return rows.terms(values)

    def _bind(self, data: Dataset, binding: Binding) -> Bound:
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
