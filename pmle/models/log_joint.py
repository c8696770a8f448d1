"""Models written as one JAX function of the whole data set."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import sparse

from pmle.data.binding import Binding
from pmle.data.column import Column
from pmle.data.dataset import BARE, Dataset
from pmle.data.text import Text
from pmle.dist import traits
from pmle.dist.guards import recording_uses
from pmle.errors import DataError, ModelError
from pmle.models import explain
from pmle.models.definition import Definition, Levels
from pmle.models.model import Model
from pmle.models.priors import LogPrior
from pmle.models.problem import Part, Problem, RowSource, Units
from pmle.models.program import Graphs, Program
from pmle.models.tracing import checks, graph
from pmle.models.tracing.operators import careful_operators
from pmle.models.tracing.overflow import Span, span_of
from pmle.models.tracing.reading import Input, Inputs, Reader, Reading
from pmle.models.tracing.traced import Traced
from pmle.numerics.arrays import Params


def log_joint(
    params: Mapping[str, Any],
    *,
    log_prior: LogPrior | None = None,
    levels: Levels | None = None,
) -> Callable[[Callable[..., Any]], Model]:
    """Make a model of a JAX function `f(p, data)` that returns a scalar or a vector of terms.

    The function always gets the whole data, never cut, padded or reordered.

    Args:
        params: each parameter's declaration, such as `pmle.positive()`, by name. It may be nested.
        log_prior: a function of `p`, for priors that tie parameters together.
        levels: for some columns, their labels in order.

    Returns:
        A decorator that turns the function into a `Model`.

    >>> import pmle
    >>> @pmle.log_joint({"rate": pmle.positive()})
    ... def arrivals(p, data):
    ...     return pmle.dist.Poisson(p["rate"]).log_prob(data["count"])
    >>> print(pmle.fit(arrivals, {"count": [1, 2, 6]}).params["rate"].round(9))
    3.0
    """
    if callable(params):
        raise ModelError('log_joint needs the parameters: @pmle.log_joint({"mu": pmle.real()})')
    return lambda function: Model(LogJoint.of(function, params, log_prior, levels))


class DataView:
    """The data as a log_joint sees them."""

    def __init__(self, names: tuple[Any, ...], read: Callable[[Any, bool], Any]) -> None:
        self._names, self._read = names, read

    def __getitem__(self, name: Any) -> Any:
        if isinstance(name, list):
            return jnp.stack([self[one] for one in name], axis=-1)
        return self._read(name, False)

    def code(self, name: Any) -> jax.Array:
        """The position of each of a column's values among its levels, for indexing."""
        return self._read(name, True)

    def get(self, name: Any, default: Any = None) -> Any:
        """A column, or `default` if the data lack it."""
        return self[name] if name in self._names else default

    def keys(self) -> tuple[Any, ...]:
        """The names of the columns."""
        return self._names

    def __iter__(self) -> Iterator[Any]:
        return iter(self._names)

    def __len__(self) -> NoReturn:
        raise ModelError('len(data) could mean rows or columns: use len(data["a column"])')


class _Script:
    """What a log_joint reads, from columns of certain shapes and levels."""

    def __init__(self, model: "LogJoint", names: tuple[Any, ...], bare: bool) -> None:
        self.model, self.names, self.bare = model, names, bare
        self.forms: dict[Any, Any] = {}
        self.texts: set[Any] = set()
        self.coded: dict[Any, None] = {}
        self.likes: dict[Input, Any] = {}
        """The shapes and types of the arrays, as the data have them."""
        self.mixes = False

    def call(
        self, params: Params, array: Callable[[Input], Any], data: Dataset | None
    ) -> jax.Array:
        """The user's function, given the array for each thing that it reads."""

        def read(name: Any, coded: bool) -> Any:
            values, model = array(Input(name, "code" if coded else "value")), self.model
            if coded or name not in self.texts:
                return values
            column = None if data is None else data[name]
            return Text(name, values, model.levels[name], name not in model.unordered, column)

        view = read(BARE, False) if self.bare else DataView(self.names, read)
        result = self.model.function(params, view)
        if not isinstance(result, jax.Array | np.ndarray | int | float):
            raise ModelError(
                f"{self.model.name} must return log-density terms, not {type(result).__name__}"
            )
        return jnp.asarray(result, float)

    def meet(self, wanted: Input, data: Dataset) -> None:
        """Take note of a column that the function reads."""
        name, column = wanted.column, data[wanted.column]
        if column.text:
            self.texts.add(name)
        if wanted.part == "code" or column.text:
            self.coded[name], self.model = None, self.model.with_levels(data, [name])
        self.forms[name], array = _form(column), self.model._array(column, wanted)
        self.likes[wanted] = jax.tree.map(
            lambda own: jax.ShapeDtypeStruct(own.shape, own.dtype), array
        )

    def span(self, data: Dataset, wanted: Input) -> Span | None:
        """The range of an input's values in these data."""
        if wanted.part == "code" or wanted.column in self.texts:
            return 0, len(self.model.levels[wanted.column])
        column = data[wanted.column]
        return None if column.sparse else span_of(column.values)

    def suits(self, model: "LogJoint", data: Dataset) -> bool:
        """Whether these data have the same columns, of the same shapes and levels."""
        if (data.names, data.bare) != (self.names, self.bare):
            return False
        same = all(_form(data[name]) == form for name, form in self.forms.items())
        return same and self.model.coding(self.forms) == model.with_levels(data, self.coded).coding(
            self.forms
        )


class LogJoint(Definition):
    """A model made by `log_joint`."""

    kind = "LogJoint"

    def _trace(self, script: Callable[[], _Script], data: Dataset | None) -> Reader[_Script]:
        def run(params: Params, inputs: Inputs) -> tuple[jax.Array, _Script]:
            def array(wanted: Input) -> Any:
                if data is not None and wanted not in notes.likes:
                    notes.meet(wanted, data)
                name, like = wanted.column, notes.likes[wanted]
                if wanted.part == "code" or name in notes.texts or isinstance(like, sparse.BCOO):
                    return inputs.get(wanted, like)
                like = jax.ShapeDtypeStruct(like.shape, inputs.dtype(name, like.dtype))
                return inputs.numeric(name, inputs.get(wanted, like))

            notes = script()
            try:
                with recording_uses() as uses:
                    terms = notes.call(params, array, data)
            finally:
                if notes.forms and all(form[0][:1] == (0,) for form in notes.forms.values()):
                    raise DataError(
                        f"the data are empty: column {next(iter(notes.forms))!r} has no rows"
                    )
            notes.mixes = any(traits.is_mixture(family) for family, *_ in uses)
            return terms, notes

        return self.reader(run)

    def _settings_of(self, reading: Reading[_Script]) -> Any:
        return vars(reading.notes) | {"model": None}, reading.floats

    def _trace_again(self, settings: Any) -> Traced:
        script = _Script(self, (), False)
        vars(script).update(settings[0], model=self)
        return self._trace(lambda: script, None).exactly(settings[1]).traced

    def _program(self, data: Dataset) -> "_Program":
        model = self.with_axes(data)

        def suits(reading: Reading[_Script]) -> bool:
            script = reading.notes
            return (
                script.suits(model, data)
                and reading.wraps(lambda own: script.span(data, own)) is None
            )

        def read() -> Reading[_Script]:
            reader = model._trace(lambda: _Script(model, data.names, data.bare), data)
            return reader.read(lambda script, own: script.span(data, own))

        reading = model.reading(suits, read)
        model = model.with_levels(data, reading.notes.coded)
        return _Program(model.with_elements(data, reading.notes.forms), reading)

    def bind(self, data: Dataset, binding: Binding) -> Problem:
        _check_missing(binding.missing)
        given, data = data, self.conformed(data)
        program = self._program(data)
        arrays = [program.model._array(data[own.column], own) for own in program.inputs]
        if program.index_sources:
            sites = program.compiled(_Program.indices)(arrays)
            checks.check_indices(sites, program.index_sources)
        if binding.weights is not None and not program.shape:
            raise ModelError(
                f"weights multiply terms, but {self.name} returns one total: leave out the sum"
            )
        n_obs = program.shape[0] if program.shape else math.nan
        if (weights := binding.read_weights(given, math.prod(program.shape), "term")) is not None:
            n_obs = float(binding.count(weights).sum())
        rows = WholeData(data=data, given=given, parts=(Part(arrays, weights),), program=program)
        return Problem(program.model, program, rows, n_obs, binding, binding.is_doubtful(weights))

    def resolved(
        self, data: Dataset, some: Dataset, missing: str
    ) -> tuple["LogJoint", list[Column]]:
        """The model with the levels of the whole data, and the columns that `some` rows read."""
        _check_missing(missing)
        model = self.with_axes(data)
        script = model.afresh()._program(some).script
        model = model.with_levels(data, script.coded).with_elements(data, script.forms)
        return model, [data[name] for name in script.forms]

    def _array(self, column: Column, wanted: Input) -> Any:
        if wanted.part == "code" or column.text:
            if column.missing is not None:
                where = column.describe(tuple(np.argwhere(column.missing)[0]))
                raise DataError(f"{where}, so it has no level: drop or fill such rows")
            return column.codes(self.levels[column.name])
        if column.ragged:
            raise DataError(
                f"the rows of {column.name!r} differ in length, and a log_joint's data are never "
                "padded: pass separate columns in a dict, or write the model as a story"
            )
        if column.sparse:
            return sparse.BCOO.from_scipy_sparse(column.values)
        return column.values


def _check_missing(missing: str) -> None:
    if missing != "error":
        raise ModelError(
            'a log_joint always gets the whole data, so missing="drop" does not apply: '
            "drop the rows first, or write the model as a story"
        )


def _form(column: Column) -> Any:
    values = column.values
    return values.shape, values.dtype, column.text, column.sparse and values.nnz


class _Program(Program):
    """A log_joint, traced for columns of certain shapes and levels."""

    by_hand = True

    def __init__(self, model: LogJoint, reading: Reading[_Script]) -> None:
        graphs, self.inputs = model.graphs(reading.traced), list(reading.inputs)
        super().__init__(model.layout(), graphs, (jax.tree.structure(graphs), *self.inputs))
        self.model: Any = model
        self.script: Any = reading.notes
        self.floats, self.mixes = reading.floats, reading.notes.mixes
        self.shape, self.may_mix, self.index_sources = self.shared.get(
            "checks", lambda: self._check(reading)
        )

    def using(self, graphs: Graphs) -> Self:
        other = super().using(graphs)
        other.model = other.script = None
        return other

    def _tags(self, arrays: list[Any]) -> list[graph.Tags]:
        """The column behind each input of the graph."""
        tags = [frozenset({explain.PARAMETER})] * self.graphs.constrain.structure.results.num_leaves
        for wanted, array in zip(self.inputs, arrays, strict=True):
            tags += [frozenset({wanted.column})] * len(jax.tree.leaves(array))
        return self.graphs.function.tags(tags)

    def _check(self, reading: Reading[_Script]) -> tuple[tuple[int, ...], bool, list[graph.Tags]]:
        """The shape of the terms, whether they may be a mixture's, and the indices' sources."""
        jaxpr, arrays = reading.traced.structure.jaxpr, list(reading.inputs.values())
        tall = {name for name, form in reading.notes.forms.items() if form[0][1:] == (1,)}
        checks.reject_stray_axes(jaxpr, self._tags(arrays), tall)
        sources: list[graph.Tags] = []
        if graph.has_index_sites(jaxpr):
            jax.eval_shape(lambda own: sources.extend(self._indices(own)[1]), arrays)
        return (
            self._checked_shape(jaxpr.outvars[0].aval.shape),
            graph.adds_densities(jaxpr),
            sources,
        )

    def call(self, params: Params, arrays: list[Any]) -> jax.Array:
        """The user's function itself, for a look at the families that it uses."""

        def array(wanted: Input) -> Any:
            own = arrays[self.inputs.index(wanted)]
            return (
                own.astype(float)
                if wanted.part == "value" and wanted.column in self.floats
                else own
            )

        self.model.require_unchanged()
        with careful_operators():
            return self.script.call(params, array, None)

    def _checked_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        if math.prod(shape) == 0:
            raise DataError(f"the data are empty: {self.model.name} returns no terms")
        if sum(size > 1 for size in shape) > 1:
            raise ModelError(
                f"{self.model.name} returns terms of shape {shape}, not a scalar or a vector. If "
                "a row has several, add them up with .sum(axis=-1); if not, an array of shape "
                "(n, 1) has met one of shape (n,)."
            )
        return (math.prod(shape),) if shape else ()

    def terms(self, params: Params, arrays: Any) -> jax.Array:
        return self.traced_once(_Program._terms)(params, arrays)

    def _terms(self, params: Params, arrays: Any) -> jax.Array:
        return self.graphs.function(params, arrays).reshape(-1)

    def indices(self, arrays: Any) -> list[graph.Site]:
        """Every index that comes from the data alone, with the length of its axis."""
        return self._indices(arrays)[0]

    def _indices(self, arrays: Any) -> tuple[list[graph.Site], list[graph.Tags]]:
        columns, function = {own.column for own in self.inputs}, self.graphs.function
        reader = graph.IndexReader(lambda tags: bool(tags) and tags <= columns)
        inputs = function.inputs(self.layout.tree(jnp.zeros(self.layout.count)), arrays)
        return reader.run(function.structure.jaxpr, inputs, self._tags(arrays))[1], reader.sources


@dataclass(frozen=True, eq=False, kw_only=True)
class WholeData(RowSource):
    """A log_joint's data, which are always one part."""

    program: _Program

    def units(self) -> Units:
        if not self.program.shape:
            raise ModelError(
                f"this needs a term for each unit, but {self.program.model.name} returns one "
                "total: leave out the sum"
            )
        (count,), (part,) = self.program.shape, self.parts

        def labels(given: Any, what: str) -> np.ndarray:
            return self.given.per_row(given, what, count, "term").groups()

        return Units(
            [(range(count), part)], np.ones(count) if part.weights is None else part.weights, labels
        )

    def columns(self) -> list[Column]:
        return [self.data[name] for name in self.program.script.forms]

    def terms(self, params: Params, points: int = 1) -> np.ndarray:
        terms = self.program.compiled(_Program.terms)(params, self.parts[0].arrays)
        return np.array(terms).reshape(self.program.shape)

    def uses(self, params: Params) -> list[explain.Use]:
        """Each family whose `log_prob` the function calls, with the values that it is given."""
        return explain.replay(self.program.call, params, self.parts[0].arrays)

    def explain(self, params: Params, *, edges_only: bool = False) -> None:
        weights = self.parts[0].weights
        terms, columns = self.terms(params), self.columns()
        bad = ~np.isfinite(terms) & (True if weights is None else weights != 0)
        uses = self.uses(params) if bad.any() else []
        explain.blame_uses(uses, columns, bad, edges_only=edges_only)
        if edges_only:
            return
        explain.blame_cells(columns, bad)
        explain.blame_arguments(uses)
        explain.blame_terms(self.program.model.name, terms, bad, columns)
