"""`StoryDefinition`, which does the work of a `Story`: it traces, binds and answers queries."""

import dataclasses
import functools
import re
import warnings
from collections.abc import Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from pmle.data.binding import Binding
from pmle.data.dataset import Dataset, Unnamed, as_dataset
from pmle.errors import DataError, FitWarning, ModelError, listing, suggestion
from pmle.models.definition import Definition, Recent
from pmle.models.formula.learning import Rows
from pmle.models.problem import Problem, by_unit
from pmle.models.program import Program
from pmle.models.row_count import draw_counts
from pmle.models.story import recording
from pmle.models.story.bound.binding import bind, require_columns
from pmle.models.story.bound.sources import units_of_terms
from pmle.models.story.integral.effects import Effects
from pmle.models.story.integral.sparse import integral_of
from pmle.models.story.integral.units import PackedUnits
from pmle.models.story.packed.inputs import RowInputs, row_count
from pmle.models.story.packed.packing import PackedRows
from pmle.models.story.queries import means, posterior, sampling
from pmle.models.story.queries.posterior import Posterior
from pmle.models.story.recording import Recording
from pmle.models.story.sequence import forecast, history
from pmle.models.story.sequence.ordering import Sequencing
from pmle.models.story.trace import StoryTrace
from pmle.models.story.variables import Form, Variable, grouping_of_series
from pmle.models.table import Table
from pmle.models.tracing.reading import Names
from pmle.models.tracing.traced import Traced
from pmle.numerics.arrays import Params
from pmle.numerics.settings import pmle_settings
from pmle.params.trees import map_named

_Settings = tuple[dict[str, Form], tuple[str, ...], Names]
"""A trace's known forms, its recorded methods, and the integer columns that it took as floats."""


@dataclass(frozen=True, eq=False, repr=False)
class StoryDefinition(Definition):
    """A model made by `story`. `Story` documents the methods that have the same names there.

    Where a method takes `known`, that is a fit's posterior for the groups that it has seen.
    """

    hidden: frozenset[str] = frozenset()
    """The draws that are treated as latents."""
    forms: dict[str, Form] = field(default_factory=dict)
    """The forms of the columns that it has seen, for when later data lack them."""
    quadrature: int | None = None
    """The number of quadrature points that the user asked for."""
    points: int = 1
    """The number that its fit settled on, if the user did not ask for one."""
    sequencing: Sequencing = field(default_factory=Sequencing)
    kind = "Story"

    def _checked(self) -> Self:
        for name in self.latents:
            raise ModelError(
                f"{name} is declared with pmle.latent, which is for a log_joint. In a story, draw "
                "it with row.latent."
            )
        return super()._checked()

    def sample(
        self, params: Mapping[str, object], n_or_covariates: object, seed: int
    ) -> dict[str, np.ndarray]:
        if n_or_covariates is None:
            return self._sample_with_count(params, seed)
        n = int(n_or_covariates) if isinstance(n_or_covariates, int | np.integer) else None
        if n is not None and n < 1:
            raise ModelError(f"cannot sample {n_or_covariates} rows")
        with pmle_settings():
            data = Dataset(n_or_covariates if n is None else self.sequencing.of_one_sequence(n))
            trace, data, values = self._prepare(params, data, methods=recording.SAMPLING)
            return sampling.sample(trace, values, data, n or _length(trace, data), seed)

    def _sample_with_count(self, params: Mapping[str, object], seed: int) -> dict[str, np.ndarray]:
        """A Poisson number of rows, which may be none."""
        if self.expected_rows is None:
            raise ModelError(
                "sample needs a number of rows or a table of covariates, unless the story has "
                "expected_rows"
            )
        with pmle_settings():
            trace, data, values = self._prepare(params, Dataset({}), methods=recording.SAMPLING)
            rows = sampling.covariate_rows(trace, data, 1)
            expected = float(rows.program.compiled(Program.expected_rows)(values))
            count = int(draw_counts(expected, np.random.default_rng(seed % 2**64), 1)[0])
            table = sampling.sample(trace, values, data, max(count, 1), seed)
        return {name: column[:count] for name, column in table.items()}

    def posterior(
        self, params: Mapping[str, object], name: str, data: object, known: Effects | None
    ) -> Posterior:
        with pmle_settings():
            trace, data, count = self.asked_about(name, as_dataset(data))
            variable = _require_variable(trace, name)
            values = trace.layout.tree(trace.layout.complete(params))
            given = history.given_rows(trace, variable, data, count)
            # A query needs a row. If all are given, they are answered and then blanked.
            among = np.flatnonzero(~given) if given.any() and not given.all() else None
            ask = functools.partial(
                history.ask, trace, values, data, count, known, hidden=[name], among=among
            )
            try:
                query = ask(wanted=[name])
            except DataError as lack:
                # The rows may still have all that the mean reads.
                if variable.role != "draw" or variable.outcomes is not None:
                    raise
                mean = means.Mean.of(trace, name)
                query = ask(needs=mean.parents)
                result = posterior.mean_alone(name, mean.in_rows(query), lack)
            else:
                result = posterior.posterior(query, name)
            if among is not None:
                result = posterior.among_unknown(result, ~given, variable.shape)
            else:
                result = posterior.unknown_in(result, given)
            used = [other for other, rows in query.rows.inputs.active.items() if rows.any()]
            return posterior.unknown_in(result, _inestimable(trace, data, [name, *used]))

    def forecast(
        self,
        fitted: PackedRows,
        params: Params,
        known: Effects | None,
        name: str,
        future: object,
        paths: int,
        seed: int,
    ) -> Posterior:
        """`Fit.forecast`, given the fit's rows."""
        if not fitted.trace.sequencing:
            raise ModelError(
                f"forecast continues sequences, but the rows of {self.name} do not follow one "
                "another: use fit.posterior on the new rows"
            )
        _require_variable(fitted.trace, name)
        is_count = isinstance(future, int | float | np.number)
        for what, count in {"steps": future if is_count else 1, "n": paths}.items():
            if isinstance(count, bool) or not isinstance(count, int | np.integer) or count < 1:
                raise ModelError(f"{what} must be a whole number from 1, not {count!r}")
        rows = int(future) if isinstance(future, int | np.integer) else as_dataset(future)
        return forecast.forecast(fitted, params, known, name, rows, paths, seed)

    def asked_about(self, name: str, data: Dataset) -> tuple[StoryTrace, Dataset, int]:
        """The results of `read` for rows in which `name` is to be inferred, and their number."""
        trace, data = self._read_for_query(data, [name], recording.SUMMARIES)
        if data.names and not trace.present and name not in data and trace.looked_for != [name]:
            raise DataError(
                f"the data have none of the story's columns: {listing(map(repr, trace.looked_for))}"
            )
        _refuse_misspelling(trace, data)
        return trace, data, _length(trace, data)

    def joint(
        self,
        params: Mapping[str, object],
        names: tuple[str, ...],
        given: dict[str, object],
        known: Effects | None,
    ) -> Table:
        if not names or len(set(names)) < len(names) or given.keys() & set(names):
            raise ModelError("joint needs the names of distinct variables, none of them in given=")
        with pmle_settings():
            columns = {name: [value] for name, value in given.items()}
            one_row = Dataset(self.sequencing.of_one_sequence(1) | columns)
            trace, data, values = self._prepare(params, one_row)
            for name in given.keys() - set(trace.looked_for):
                _require_variable(trace, name)
            for variable in (_require_variable(trace, name) for name in names):
                if variable.outcomes is None or variable.shape:
                    raise ModelError(
                        f"a table needs single finite variables, which {variable.name!r} is not"
                    )
            # The row belongs to a new group in each grouping whose column is not given.
            groups = {
                grouping_of_series(variable): np.zeros(1, int)
                for variable in trace.variables.values()
                if variable.shared and variable.group_columns[0] not in data
            }
            ask = functools.partial(history.ask, trace, values, data, 1, known)
            query = ask(wanted=names, shown=given, groups=groups)
            probs = posterior.table(query, names)
            return Table(probs[0], {name: trace.labels(name) for name in names})

    def terms(self, params: Mapping[str, object], data: Dataset) -> np.ndarray:
        trace, data, values = self._prepare(params, data)
        if not trace.present.keys() & trace.variables.keys():
            require_columns(trace, data)
        _refuse_misspelling(trace, data)
        rows = PackedRows(RowInputs(trace, data, _length(trace, data)))
        if not rows.inputs.plan.integrated:
            return by_unit(rows.terms(values), units_of_terms(rows))
        terms = integral_of(units := PackedUnits(rows), self.quadrature).terms(values, self.points)
        return by_unit(terms, units_of_terms(rows, units))

    def bind(self, data: Dataset, binding: Binding) -> Problem:
        return bind(self, data, binding)

    def trace(self, data: Dataset, methods: tuple[str, ...] = ()) -> StoryTrace:
        """The story's structure for these data, with these optional `methods` recorded too."""
        model = self.with_axes(data)
        reading = model.reading(
            lambda earlier: recording.suits(earlier, model, data, methods),
            lambda: recording.reader(model, data, methods).read(
                lambda notes, wanted: notes.span(data, wanted)
            ),
        )
        return StoryTrace(reading, model, data)

    def read(
        self, data: Dataset, skipped: Collection[str] = (), methods: tuple[str, ...] = ()
    ) -> tuple[StoryTrace, Dataset]:
        """The trace for the user's data, and those data under the names that the story reads.

        A bare array stands for the one column that the story reads, apart from those `skipped`.
        """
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

    def _read_for_query(
        self, data: Dataset, skipped: Collection[str], methods: tuple[str, ...]
    ) -> tuple[StoryTrace, Dataset]:
        """The results of `read`. Formulas that were never fitted take their knots from the data."""
        trace, data = self.read(data, skipped, methods)
        if trace.model.needs_rows:
            trace = trace.model.learnt_from(Rows.of(data), to_fit=False).trace(data, methods)
        return trace, data

    def _prepare(
        self,
        params: Mapping[str, object],
        data: Dataset,
        skipped: Collection[str] = (),
        methods: tuple[str, ...] = (),
    ) -> tuple[StoryTrace, Dataset, Params]:
        """The results of `read`, and the checked values of all parameters, fixed ones included."""
        trace, data = self._read_for_query(data, skipped, methods)
        if (rows := np.flatnonzero(_inestimable(trace, data, trace.variables))).size:
            warnings.warn(
                f"The fit cannot estimate a formula in row {listing(rows)}, so the answer there "
                "rests on aliased coefficients, which are merely held at 0.",
                FitWarning,
                stacklevel=2,
            )
        return trace, data, trace.layout.tree(trace.layout.complete(params))

    def outline(self, data: Dataset) -> StoryTrace:
        """A trace that needs no data. A named axis that the data do not give has two elements.

        A column of a formula that they do not give is taken to hold numbers.
        """
        unknown = [name for name in self.axes if name not in data]
        elements = dict.fromkeys(unknown, (0, 1)) | self.elements
        read = (name for linear in self.linears.values() for name in linear.formula.columns)
        stand_ins = {
            name: data[name] if name in data else self.levels.get(name, (0, 1)) for name in read
        }
        model = self.afresh().replace(elements=elements).with_designs(Dataset(stand_ins))
        model, data = model.with_axes(data), model.conformed(data)
        if model.elements != self.elements or model.needs_rows:
            # Inits, priors and fixed values were written for the true sizes, and may not fit these.
            bare = map_named(
                lambda _, declared: dataclasses.replace(declared, init=None, prior=None),
                self.declarations,
            )
            model = model.replace(recent=Recent(), fixed=(), declarations=bare)
        with pmle_settings():
            trace = model.trace(data)
            # An absent text column is traced as numbers, which equal no text, so it seems unused.
            if unused := frozenset(trace.unused()):
                again = recording.reader(model, data, as_text=unused).exactly(frozenset())
                trace = StoryTrace(again, model, data)
            return trace

    def _settings_of(self, reading: Recording) -> _Settings:
        forms = {name: form for name, form in reading.notes.known_forms.items() if form}
        return forms, reading.notes.methods, reading.floats

    def _trace_again(self, settings: _Settings) -> Traced:
        forms, methods, floats = settings
        reader = recording.reader(self.replace(forms=forms), Dataset({}), methods)
        return reader.exactly(floats).traced


def _inestimable(trace: StoryTrace, data: Dataset, variables: Iterable[str]) -> np.ndarray:
    """The rows in which these variables depend on a formula that the fit cannot estimate there."""
    parameters = {parameter for name in variables for parameter in trace.parameters[name]}
    masks = (
        design.inestimable(data, _length(trace, data))
        for design in trace.model.designs.values()
        if design.dependencies and design.coef in parameters
    )
    return functools.reduce(np.logical_or, masks, np.array(False))


def _require_variable(trace: StoryTrace, name: str) -> Variable:
    names = [variable.name for variable in trace.variables.values() if variable.role != "add"]
    if name not in names:
        raise ModelError(f"the story has no variable {name!r}. {suggestion(name, names)}")
    return trace.variables[name]


def _refuse_misspelling(trace: StoryTrace, data: Dataset) -> None:
    """Raise if a column differs from one of the story's only in case or punctuation.

    An absent draw is marginalised, so such a slip would otherwise give a wrong answer in silence.
    """

    def plain(name: Hashable) -> str:
        return re.sub(r"[\W_]", "", str(name)).casefold()

    unread = {plain(name): name for name in data.names if name not in trace.looked_for}
    for name in trace.looked_for:
        if name not in data and (near := unread.get(plain(name))) not in (None, *trace.variables):
            raise DataError(f"the data have no column {name!r}, but {near!r}: rename or drop it")


def _length(trace: StoryTrace, data: Dataset) -> int:
    """How many rows the data have."""
    return row_count(data, trace.present or data.names[:1]) if data.names else data.rows_if_empty
