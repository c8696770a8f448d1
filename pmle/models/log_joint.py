"""Models written as one JAX function of the whole data set."""

import functools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn, Self, cast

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
from pmle.errors import DataError, ModelError, listing
from pmle.models import explain, linearity
from pmle.models.definition import Definition, Levels
from pmle.models.formula.design import Design, find_design
from pmle.models.formula.learning import Counted, Rows
from pmle.models.latent_arrays import LatentArrays
from pmle.models.model import Model
from pmle.models.priors import LogPrior
from pmle.models.problem import LEAST_SAVING, Part, Problem, RowSource, Units
from pmle.models.program import Graphs, Program
from pmle.models.tracing import checks, graph
from pmle.models.tracing.operators import careful_operators
from pmle.models.tracing.overflow import Span, span_of
from pmle.models.tracing.reading import Input, Inputs, Reader, Reading
from pmle.models.tracing.traced import Traced, trace
from pmle.numerics.arrays import Params, PyTree

Names = tuple[Hashable, ...]
ColumnArray = np.ndarray | jax.Array | sparse.BCOO


def log_joint(
    params: Mapping[str, object],
    *,
    log_prior: LogPrior | None = None,
    levels: Levels | None = None,
) -> Callable[[Callable[..., object]], Model]:
    """Make a model of a JAX function `f(p, data)` that returns a scalar or a vector of terms.

    The function always gets the whole data, never cut, padded or reordered.

    Args:
        params: each parameter's declaration, such as `pmle.positive()`, by name. It may be nested.
            An array that is declared with `pmle.latent` is integrated out.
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

    def decorate(function: Callable[..., object]) -> Model:
        model = LogJoint.of(function, params, log_prior, levels)
        for name, linear in model.linears.items():
            for term in linear.formula.random:
                raise ModelError(
                    f"the formula of {name!r} has a random term for {term.per!r}, which a "
                    "log_joint cannot integrate out: write the model as a story"
                )
        return Model(model)

    return decorate


class DataView:
    """The data as a log_joint sees them."""

    def __init__(
        self,
        names: Names,
        read: Callable[[Hashable, bool], Any],
        linear: Callable[["DataView", str], jax.Array],
    ) -> None:
        self._names, self._read, self._linear = names, read, linear

    def __getitem__(self, name: Hashable | list[Hashable]) -> Any:
        if isinstance(name, list):
            return jnp.stack([self[one] for one in name], axis=-1)
        return self._read(name, False)

    def code(self, name: Hashable) -> jax.Array:
        """The position of each of a column's values among its levels, for indexing."""
        return self._read(name, True)

    def linear(self, name: str) -> jax.Array:
        """The vector of a linear predictor that is declared with `pmle.linear`."""
        return self._linear(self, name)

    def get(self, name: Hashable, default: object = None) -> Any:
        """A column, or `default` if the data lack it."""
        return self[name] if name in self._names else default

    def keys(self) -> Names:
        """The names of the columns."""
        return self._names

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self._names)

    def __len__(self) -> NoReturn:
        raise ModelError('len(data) could mean rows or columns: use len(data["a column"])')


class _Form(NamedTuple):
    """All that a trace depends on about one column."""

    shape: tuple[int, ...]
    dtype: np.dtype
    text: bool
    stored: int
    """How many entries it holds if it is sparse, and otherwise 0."""

    @staticmethod
    def of(column: Column) -> "_Form":
        values = column.values
        return _Form(values.shape, values.dtype, column.text, values.nnz if column.sparse else 0)


class _ColumnsRead:
    """The columns that a log_joint read while it was traced, and in what way."""

    def __init__(self, model: "LogJoint", names: Names, bare: bool) -> None:
        self.model, self.names, self.bare = model, names, bare
        self.forms: dict[str, _Form] = {}
        self.texts: set[str] = set()
        self.coded: dict[str, None] = {}
        """The columns that were read as positions among their levels, in order."""
        self.likes: dict[Input, jax.ShapeDtypeStruct | sparse.BCOO] = {}
        """The shapes and types of the arrays, as the data have them."""
        self.mixes = self.wide = False

    def call(
        self, params: Params, array: Callable[[Input], ColumnArray], data: Dataset | None
    ) -> jax.Array:
        """The user's function, given the array for each thing that it reads."""

        def read(name: Any, coded: bool) -> ColumnArray | Text:
            values, model = array(Input(name, "code" if coded else "value")), self.model
            if coded or name not in self.texts:
                return values
            column = None if data is None else data[name]
            ordered = name not in model.unordered
            return Text(name, cast(jax.Array, values), model.levels[name], ordered, column)

        def linear(view: DataView, name: str) -> jax.Array:
            design = find_design(self.model.designs, name)
            value = design.value(params, design.traced_source(view.__getitem__, view.code, 1))
            return value if value.ndim else jnp.broadcast_to(value, self._row_count(data))

        view = read(BARE, False) if self.bare else DataView(self.names, read, linear)
        result = self.model.function(params, view)
        if not isinstance(result, jax.Array | np.ndarray | int | float):
            raise ModelError(
                f"{self.model.name} must return log-density terms, not {type(result).__name__}"
            )
        return jnp.asarray(result, float)

    def _row_count(self, data: Dataset | None) -> int:
        """The length of the first column that was read, or else of the data's first."""
        for name in cast(tuple[str, ...], self.names):
            if data is not None and not any(form.shape for form in self.forms.values()):
                self.forms[name] = _Form.of(data[name])
        return next((form.shape[0] for form in self.forms.values() if form.shape), 0)

    def note(self, wanted: Input, data: Dataset) -> None:
        """Take note of a column that the function reads."""
        name, column = wanted.column, data[wanted.column]
        if column.text:
            self.texts.add(name)
        if wanted.part == "code" or column.text:
            self.coded[name], self.model = None, self.model.with_levels(data, [name])
        self.forms[name], array = _Form.of(column), self.model._array(column, wanted)
        self.likes[wanted] = jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), array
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
        if any(_Form.of(data[name]) != form for name, form in self.forms.items()):
            return False
        model = model.with_levels(data, self.coded)
        return model.coding(self.forms) == self.model.coding(self.forms)


class LogJoint(Definition):
    """A model made by `log_joint`."""

    kind = "LogJoint"

    def _reader(
        self, new_notes: Callable[[], _ColumnsRead], data: Dataset | None
    ) -> Reader[_ColumnsRead]:
        """What traces the function. With no data, the notes must know its columns already."""

        def run(params: Params, inputs: Inputs) -> tuple[jax.Array, _ColumnsRead]:
            def array(wanted: Input) -> ColumnArray:
                if data is not None and wanted not in notes.likes:
                    notes.note(wanted, data)
                name, like = wanted.column, notes.likes[wanted]
                if wanted.part == "code" or name in notes.texts or isinstance(like, sparse.BCOO):
                    return inputs.get(wanted, like)
                like = jax.ShapeDtypeStruct(like.shape, inputs.dtype(name, like.dtype))
                return inputs.numeric(name, inputs.get(wanted, like))

            notes = new_notes()
            try:
                with recording_uses() as uses:
                    terms = notes.call(params, array, data)
            finally:
                if notes.forms and all(form.shape[:1] == (0,) for form in notes.forms.values()):
                    raise DataError(
                        f"the data are empty: column {next(iter(notes.forms))!r} has no rows"
                    )
            notes.mixes = any(traits.is_mixture(family) for family, *_ in uses)
            notes.wide = any(traits.is_long_chain(family, x) for family, x, _ in uses)
            return terms, notes

        return self.reader(run)

    def _settings_of(self, reading: Reading[_ColumnsRead]) -> object:
        return vars(reading.notes) | {"model": None}, reading.floats

    def _trace_again(self, settings: Any) -> Traced:
        columns_read = _ColumnsRead(self, (), False)
        vars(columns_read).update(settings[0], model=self)
        return self._reader(lambda: columns_read, None).exactly(settings[1]).traced

    def _program(self, data: Dataset) -> "_Program":
        model = self.with_axes(data)

        def suits(reading: Reading[_ColumnsRead]) -> bool:
            span = functools.partial(reading.notes.span, data)
            return reading.notes.suits(model, data) and reading.wraps(span) is None

        def read() -> Reading[_ColumnsRead]:
            reader = model._reader(lambda: _ColumnsRead(model, data.names, data.bare), data)
            return reader.read(lambda notes, wanted: notes.span(data, wanted))

        reading = model.reading(suits, read)
        model = model.with_levels(data, reading.notes.coded)
        return _Program(model.with_elements(data, reading.notes.forms), reading)

    def terms(
        self, params: Mapping[str, object], data: Dataset, *, joint: bool = False
    ) -> np.ndarray:
        """The terms, or the one total if latents are integrated out. `joint` holds them instead."""
        columns = self.conformed(data)
        model = self.with_designs(columns).learnt_from(Rows.of(columns), to_fit=False)
        problem = model.bind(data, Binding())
        values = problem.layout.tree(problem.layout.complete(params))
        return cast(WholeData, problem.rows).joint_terms(values) if joint else problem.terms(values)

    def bind(self, data: Dataset, binding: Binding) -> Problem:
        _check_missing(binding.missing)
        given, data = data, self.conformed(data)
        program = self._program(data)
        if binding.weights is not None and self.latents:
            raise ModelError(
                f"weights multiply terms, but integrating out {listing(self.latents)} leaves only "
                "one: multiply the rows' terms by a column within the function"
            )
        if binding.weights is not None and not program.shape:
            raise ModelError(
                f"weights multiply terms, but {self.name} returns one total: leave out the sum"
            )
        n_obs = program.shape[0] if program.shape and not self.latents else math.nan
        if (weights := binding.read_weights(given, math.prod(program.shape), "term")) is not None:
            n_obs = float(binding.count(weights).sum())
        if program.model.needs_rows:
            rows = _rows_that_count(data, None if weights is None else binding.repeats(weights))
            program = program.model.learnt_from(rows)._program(data)
        arrays = [program.model._array(data[read.column], read) for read in program.inputs]
        if program.index_sources:
            sites = program.compiled(_Program.indices)(arrays)
            checks.check_indices(sites, program.index_sources)
        whole = WholeData(
            data=data,
            given=given,
            parts=(Part(arrays, weights),),
            integral=LatentArrays(program, arrays) if self.latents else None,
            program=program,
        )
        return Problem(program.model, program, whole, n_obs, binding, binding.is_doubtful(weights))

    def resolved(
        self, data: Dataset, some: Dataset, weights: np.ndarray | None, binding: Binding
    ) -> tuple["LogJoint", list[Column]]:
        """The model with the levels of the whole data, and the columns that `some` rows read."""
        _check_missing(binding.missing)
        rows = _rows_that_count(data, None if weights is None else binding.repeats(weights))
        model = self.with_axes(data).learnt_from(rows)
        columns_read = model.afresh()._program(some).columns_read
        model = model.with_levels(data, columns_read.coded).with_elements(data, columns_read.forms)
        return model, [data[name] for name in columns_read.forms]

    def _array(self, column: Column, wanted: Input) -> ColumnArray:
        """The array in which the function gets a column."""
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


def _rows_that_count(data: Dataset, repeats: np.ndarray | None) -> Rows:
    """The rows from which formulas learn. Weights count only if there is a term for each row."""

    def counted(design: Design) -> list[Counted]:
        by_row = repeats is not None and len(repeats) == len(data[design.columns[0]].values)
        return [Counted(data, repeats if by_row else None)]

    return Rows(counted)


def _check_missing(missing: str) -> None:
    if missing != "error":
        raise ModelError(
            'a log_joint always gets the whole data, so missing="drop" does not apply: '
            "drop the rows first, or write the model as a story"
        )


class _Program(Program):
    """A log_joint, traced for columns of certain shapes and levels."""

    by_hand = True

    def __init__(self, model: LogJoint, reading: Reading[_ColumnsRead]) -> None:
        graphs, self.inputs = model.graphs(reading.traced), list(reading.inputs)
        super().__init__(model.layout(), graphs, (jax.tree.structure(graphs), *self.inputs))
        self.model, self.columns_read, self.traceable = model, reading.notes, not model.latents
        self.floats, self.mixes, self.wide = reading.floats, reading.notes.mixes, reading.notes.wide
        self.shape, self.may_mix, self.index_sources = self.shared.get(
            "checks", lambda: self._check(reading)
        )

    def using(self, graphs: Graphs) -> Self:
        other = super().using(graphs)
        vars(other).update(model=None, columns_read=None)
        return other

    def _tags(self, arrays: PyTree) -> list[graph.Tags]:
        """The column behind each input of the graph."""
        tags = [frozenset({explain.PARAMETER})] * self.graphs.constrain.structure.results.num_leaves
        for wanted, array in zip(self.inputs, arrays, strict=True):
            tags += [frozenset({wanted.column})] * len(jax.tree.leaves(array))
        return self.graphs.function.tags(tags)

    def _check(
        self, reading: Reading[_ColumnsRead]
    ) -> tuple[tuple[int, ...], bool, list[graph.Tags]]:
        """The shape of the terms, whether they may be a mixture's, and the indices' sources."""
        jaxpr, arrays = reading.traced.structure.jaxpr, list(reading.inputs.values())
        tall = {name for name, form in reading.notes.forms.items() if form.shape[1:] == (1,)}
        checks.reject_stray_axes(jaxpr, self._tags(arrays), tall)
        sources: list[graph.Tags] = []
        if graph.has_index_sites(jaxpr):
            jax.eval_shape(lambda traced: sources.extend(self._indices(traced)[1]), arrays)
        return (
            self._checked_shape(jaxpr.outvars[0].aval.shape),
            graph.adds_densities(jaxpr),
            sources,
        )

    def call(self, params: Params, arrays: PyTree) -> jax.Array:
        """The user's function itself, for a look at the families that it uses."""

        def array(wanted: Input) -> ColumnArray:
            values = arrays[self.inputs.index(wanted)]
            as_float = wanted.part == "value" and wanted.column in self.floats
            return values.astype(float) if as_float else values

        self.model.require_unchanged()
        with careful_operators():
            return self.columns_read.call(params, array, None)

    def is_linear(self) -> bool:
        return self.shared.get("linear", self._has_glm_terms)

    def _has_glm_terms(self) -> bool:
        params = self.layout.tree(np.zeros(self.layout.count))
        arrays = [self.columns_read.likes[wanted] for wanted in self.inputs]
        traced = trace(functools.partial(explain.with_uses, self.call), params, arrays)
        inputs = [linearity.CONSTANT] * len(traced.constants) + linearity.of_parameters(self.layout)
        inputs += [linearity.DATA] * len(jax.tree.leaves(arrays))
        outputs = linearity.forms(traced.structure.jaxpr, inputs)
        terms, uses = jax.tree.unflatten(traced.structure.results, outputs)
        return linearity.Is.TERM in terms.flags and all(
            linearity.suits_glm(family, x)
            and not linearity.may_conflict(family, has_prior=self.has_prior)
            for family, x in uses
        )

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

    def terms(self, params: Params, arrays: PyTree) -> jax.Array:
        return self.traced_once(_Program._terms)(params, arrays)

    def _terms(self, params: Params, arrays: PyTree) -> jax.Array:
        return self.graphs.function(params, arrays).reshape(-1)

    def indices(self, arrays: PyTree) -> list[graph.Site]:
        """Every index that comes from the data alone, with the length of its axis."""
        return self._indices(arrays)[0]

    def _indices(self, arrays: PyTree) -> tuple[list[graph.Site], list[graph.Tags]]:
        columns, function = {wanted.column for wanted in self.inputs}, self.graphs.function
        reader = graph.IndexReader(lambda tags: bool(tags) and tags <= columns)
        inputs = function.inputs(self.layout.tree(jnp.zeros(self.layout.count)), arrays)
        return reader.run(function.structure.jaxpr, inputs, self._tags(arrays))[1], reader.sources


@dataclass(frozen=True, eq=False, kw_only=True)
class WholeData(RowSource):
    """A log_joint's data, which are always one part."""

    program: _Program
    integral: LatentArrays | None = None

    def units(self) -> Units:
        if self.integral is not None:
            raise ModelError(
                f"this needs independent units, but the latents of {self.program.model.name} tie "
                "all its terms together: use pmle.wald or pmle.profile"
            )
        if not self.program.shape:
            raise ModelError(
                f"this needs a term for each unit, but {self.program.model.name} returns one "
                "total: leave out the sum"
            )
        (count,), (part,) = self.program.shape, self.parts

        def labels(given: object, what: str) -> np.ndarray:
            return self.given.per_row(given, what, count, "term").groups()

        return Units(
            [(range(count), part)], np.ones(count) if part.weights is None else part.weights, labels
        )

    def sketch(self, problem: Problem, count: int, seed: int, at: Params | None) -> Problem:
        if self.integral is not None:
            return problem
        lengths = [(*column.values.shape, 1)[0] for column in self.columns()]
        length, weights = max(lengths, default=0), self.parts[0].weights
        if length < LEAST_SAVING * count or (weights is not None and len(weights) != length):
            return problem
        jaxpr = self.program.graphs.function.structure.jaxpr
        in_sequence = any(each.primitive.name == "scan" for each in graph.equations(jaxpr))
        rng = np.random.default_rng(seed)
        rows = np.arange(count) if in_sequence else np.sort(rng.choice(length, count, False))
        columns = zip(self.columns(), lengths, strict=True)
        fewer = {c.name: c.take(rows) if n == length else c for c, n in columns}
        data = Dataset(fewer[BARE] if self.data.bare else fewer)
        binding = Binding(weights=None if weights is None else np.abs(weights[rows]))
        try:
            return self.program.model.bind(data, binding)
        except (DataError, ModelError, TypeError, ValueError):
            return problem  # The function holds arrays of its own that have the whole length.

    def check_early(self, params: Params) -> None:
        # A search for a mode that fails is slow, so other starts are not tried for one.
        if self.integral is not None and np.isfinite(self.joint_terms(params)).all():
            self.integral.peak(params)

    def columns(self) -> list[Column]:
        return [self.data[name] for name in self.program.columns_read.forms]

    def terms(self, params: Params, points: int = 1) -> np.ndarray:
        if self.integral is None:
            return self.joint_terms(params)
        return self.integral.unit_terms(self.integral.scalars(params)).reshape(())

    def joint_terms(self, params: Params) -> np.ndarray:
        """What the function returns, with any latents at the values in `params`."""
        terms = self.program.compiled(_Program.terms)(params, self.parts[0].arrays)
        return np.array(terms).reshape(self.program.shape)

    def uses(self, params: Params) -> list[explain.Use]:
        """Each family whose `log_prob` the function calls, with the values that it is given."""
        return explain.replay(self.program.call, params, self.parts[0].arrays)

    def explain(self, params: Params, *, edges_only: bool = False) -> None:
        weights = self.parts[0].weights
        terms, columns = self.joint_terms(params), self.columns()
        bad = ~np.isfinite(terms) & (True if weights is None else weights != 0)
        uses = self.uses(params) if bad.any() else []
        explain.blame_uses(uses, columns, bad, edges_only=edges_only)
        if edges_only:
            return
        explain.blame_cells(columns, bad)
        explain.blame_arguments(uses)
        explain.blame_terms(self.program.model.name, terms, bad, columns)
        if self.integral is not None:
            self.integral.peak(params)  # which raises if there is none
