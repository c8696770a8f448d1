"""Run a story's function on abstract values, and record it as a JAX graph.

The graph takes the parameters and one row's values. For each variable it gives what the story
declared: the family and any censoring flag, or the term of `row.add`. A built-in family is recorded
by its arguments alone. Any other family runs the user's code, so its methods are recorded too.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from pmle.data.column import Column
from pmle.data.dataset import Dataset, absent_error
from pmle.data.labels import Label, are_numbers
from pmle.data.text import Text, UnknownText, check_outcomes
from pmle.dist import Distribution, observed, traits
from pmle.errors import DataError, ModelError
from pmle.models.formula.design import Effect, find_design
from pmle.models.story import coordinates
from pmle.models.story.row import Declared, Family, Row
from pmle.models.story.sequence.memory import Kinds, Memory
from pmle.models.story.sequence.ordering import Sequencing
from pmle.models.story.variables import Form, Variable
from pmle.models.tracing import checks
from pmle.models.tracing.overflow import Span, span_of
from pmle.models.tracing.reading import Input, Inputs, Names, Reader, Reading
from pmle.numerics.arrays import Params
from pmle.params.modules import restored

if TYPE_CHECKING:
    from pmle.models.story.definition import StoryDefinition

# These methods of a user's family are slow to trace, so only a call that needs them records them.
SAMPLING = ("sample",)
SUMMARIES = ("bounds", "mean", "variance", "_log_tails")

_DTYPES = {"b": np.bool_, "i": np.int64}
_MOST_RUNS = 8
"""How many times a story is run before the types of its carries must have settled."""

Recording = Reading["Notes"]


class Notes:
    """What a story read and declared in one run. The dicts of None serve as ordered sets."""

    def __init__(self, model: "StoryDefinition", methods: tuple[str, ...]) -> None:
        self.model = model
        """The model, which gains the levels of each coded column that the story reads."""
        self.methods = methods
        """The optional methods that are recorded for a family that is not built in."""
        self.variables: dict[str, Variable] = {}
        self.forms: dict[str, Form] = {}
        """The form of each column, taken from the data, from an earlier fit, or else guessed."""
        self.known_forms: dict[str, Form | None] = {}
        """The same, with None in place of each guess."""
        self.looked_for: dict[str, None] = {}
        """The columns that the story asked for, whether or not the data have them."""
        self.reads: dict[tuple[str, bool], None] = {}
        """Each covariate's name, and whether it is read as a code."""
        self.coded: dict[str, None] = {}
        """The columns whose levels the graph depends on."""
        self.mixes = False
        """Whether any family is a mixture."""
        self.failures: dict[tuple[str, str], str] = {}
        """For a variable and a method of its family, why the method could not be recorded."""
        self.carries: dict[str, str | None] = {}
        """For each carry, the variable or covariate whose value it is, if it is one's."""
        self.sequencing: Sequencing | None = None
        """How the rows follow one another, unless they are independent."""

    def span(self, data: Dataset, wanted: Input) -> Span | None:
        """The range of an input's values in these data, for the check on integer overflow."""
        name = self.carries.get(wanted.column) or str(wanted.column)
        variable = self.variables.get(name)
        if variable is not None and variable.outcomes is not None:
            return variable.outcomes[0], variable.outcomes[-1]
        if wanted.part == "code" or self.forms.get(name, Form((), "f")).kind == "U":
            return 0, len(self.model.levels.get(name, ()))
        known = name in self.looked_for and name in data and not data[name].sparse
        return span_of(data[name].values) if known else None


def _known_form(model: "StoryDefinition", data: Dataset, name: str) -> Form | None:
    """The form of a column in these data, or else in those that the model was fitted to."""
    if name in data:
        return Form.of(data[name])
    fitted = model.forms.get(name)
    return fitted and Form(fitted.shape, fitted.kind.replace("s", "f"))


class _Recorder:
    """The `Listener` behind the row in one run of the story."""

    def __init__(
        self,
        notes: Notes,
        data: Dataset,
        as_text: frozenset[str],
        params: Params,
        inputs: Inputs,
        kinds: Kinds,
    ) -> None:
        self.params, self.memory = params, Memory(inputs, kinds)
        self.notes, self.data, self.as_text, self.inputs = notes, data, as_text, inputs
        self.outcomes: dict[str, Array] = {}
        """Each variable's value as its family counts it."""
        self.results: dict[str, dict[str, object]] = {}
        """The outputs of the graph, by variable and then by method."""
        self.effects: set[str] = set()
        """The latents that formulas have declared. A story may ask for a predictor many times."""

    def _input(
        self, name: str, part: str, shape: tuple[int, ...], dtype: DTypeLike = float
    ) -> Array:
        return self.inputs.get(Input(name, part), jax.ShapeDtypeStruct(shape, np.dtype(dtype)))

    def _look_for(self, name: str) -> Form | None:
        """Note that the story asks for a column, and return its form if that is known."""
        notes = self.notes
        notes.looked_for[name] = None
        form = notes.known_forms[name] = _known_form(notes.model, self.data, name)
        if form:
            notes.forms[name] = form
        return form

    def _column(self, name: str) -> Column | None:
        """The column that an error about this name should quote. A latent has none."""
        return self.data[name] if name in self.notes.looked_for and name in self.data else None

    def _levels(self, name: str) -> tuple[Label, ...]:
        """A column's levels, which the model learns from the data if it does not know them."""
        notes = self.notes
        if name not in notes.model.levels and name not in self.data:
            raise absent_error(name, self.data.names)
        notes.coded[name] = None
        notes.model = notes.model.with_levels(self.data, [name])
        return notes.model.levels[name]

    def _text(self, name: str, codes: Array) -> Text:
        model, column = self.notes.model, self._column(name)
        if name not in model.levels:
            return UnknownText(name, codes, (), True)
        return Text(name, codes, model.levels[name], name not in model.unordered, column)

    def _read(self, name: str, *, coded: bool) -> Form:
        """Note that the story reads a covariate, and return its form, which may be a guess."""
        notes = self.notes
        if (form := self._look_for(name)) is None:
            labels, elements = notes.model.levels.get(name), notes.model.elements.get(name)
            text = name in self.as_text or (labels and not are_numbers(labels))
            form = Form((len(elements),) if elements else (), "U" if text else "f")
        notes.forms[name], notes.reads[name, coded] = form, None
        if (coded or form.kind == "U") and name in self.data:
            self._levels(name)
        return form

    def value(self, name: str) -> Array | Text:
        if variable := self._declared(name):
            value = self.outcomes[name]
            if variable.levelled:
                levels, codes = self.notes.model.levels[name], value.astype(int)
                if not are_numbers(levels):
                    return self._text(name, codes)
                # Multiplying by 1 turns boolean levels into integers.
                value = jnp.take(np.array(levels) * 1, codes, mode="clip")
            if variable.discrete and (not variable.levelled or value.dtype != float):
                value = value.astype(self.inputs.dtype(name, np.int64))
        else:
            form = self._read(name, coded=False)
            if form.kind == "U":
                return self._text(name, self._input(name, "value", form.shape, np.int64))
            dtype = self.inputs.dtype(name, _DTYPES.get(form.kind, float))
            value = self._input(name, "value", form.shape, dtype)
        known = self.notes.known_forms[name] or (variable and variable.role == "latent")
        return self.inputs.numeric(name, value) if known else self.inputs.stand_in(value)

    def code(self, name: str) -> Array:
        if (variable := self._declared(name)) is None:
            return self._input(name, "code", self._read(name, coded=True).shape, np.int64)
        outcome = self.outcomes[name]
        if variable.levelled or (variable.outcomes and name not in self.notes.model.levels):
            return outcome.astype(int) - (variable.outcomes or range(1)).start
        matches = outcome[..., None] == jnp.asarray(self._levels(name), float)
        return jnp.where(matches.any(axis=-1), matches.argmax(axis=-1), -1)

    def linear(self, name: str) -> Array:
        def draw(effect: Effect, family: Family) -> Array:
            if effect.latent not in self.effects:
                self.effects.add(effect.latent)
                self.declare(Declared(effect.latent, family, latent=True, per=effect.per))
            return self.outcomes[effect.latent]

        design = find_design(self.notes.model.designs, name)
        return design.value(self.params, design.traced_source(self.value, self.code, 0), draw)

    def finish(self) -> Kinds:
        """Record what the row leaves for the next one, and return the types of that."""
        notes, memory, options = self.notes, self.memory, self.notes.model.sequencing

        def is_known(name: str) -> bool:
            declared = name in self.outcomes or name in notes.forms or name in notes.model.forms
            return declared or name in self.data

        values, kinds = memory.finish(is_known, self.value)
        self.results |= {carry: {"left": value} for carry, value in values.items()}
        for name, carries in memory.read.items():
            notes.carries |= dict.fromkeys(carries, None if name in memory.carried else name)
        if memory.is_used or options != Sequencing():
            notes.sequencing = options
            for name in options.columns:
                if name in notes.variables:
                    raise ModelError(
                        f"{name!r} says which row follows which, so it cannot be drawn. For the "
                        "times of events, draw the waits between them."
                    )
                self._look_for(name)
        return kinds

    def _declared(self, name: str) -> Variable | None:
        """The draw or latent of this name. Any other name is taken to be a covariate's."""
        return self.notes.variables[name] if name in self.outcomes else None

    def add(self, term: Array) -> None:
        variables = self.notes.variables
        name = f"row.add #{1 + sum(variable.role == 'add' for variable in variables.values())}"
        variables[name], self.results[name] = Variable(name, "add"), {"term": term}

    def declare(self, declared: Declared) -> None:
        name, family, notes = declared.name, declared.family, self.notes
        if name in notes.variables:
            raise ModelError(f"the story declares {name!r} twice")
        if (name, False) in notes.reads or (name, True) in notes.reads:
            raise ModelError(f"the story reads {name!r} before it draws it")
        variable = notes.variables[name] = self._variable(declared)
        notes.mixes |= traits.is_mixture(family)
        self.outcomes[name] = self._input(name, "value", variable.shape)
        pytree = traits.as_result(family) if isinstance(family, Distribution) else None
        self.results[name] = {"declared": (pytree, declared.flag)}
        if not variable.builtin:
            self.results[name] |= self._methods(variable, family)

    def _variable(self, declared: Declared) -> Variable:
        name, family, notes = declared.name, declared.family, self.notes
        latent = declared.latent or name in notes.model.hidden
        upper, process = None if latent else declared.upper, declared.process
        if latent:
            form = notes.known_forms[name] = notes.model.forms.get(name)
        else:
            form = self._look_for(name)
        parts = notes.model.groupings.get(declared.per or "", ())
        for column in (*parts, declared.per, declared.along, upper):
            if column is not None:
                self._look_for(column)
        shape = observed.value_shape(name, family, form.shape if form else None)
        if form and form.kind == "U" and not latent:
            self._levels(name)
        variable = Variable(
            name,
            "latent" if latent else "draw",
            shape,
            discrete=traits.is_discrete(family),
            outcomes=traits.outcomes(family),
            categories=traits.has_categories(family),
            levelled=self._stands_for_levels(name, family),
            partial=observed.allows_partial(family),
            sparse=not latent and form is not None and form.kind == "s",
            censored=not latent and (declared.flag is not None or upper is not None),
            upper=upper,
            per=declared.per,
            family=process.kind if process else type(family).__name__,
            builtin=traits.is_builtin(family),
            event_ndim=traits.event_ndim(family),
            on_simplex=traits.on_simplex(family),
            coordinates=1 + process.order if process else coordinates.count(family, shape),
            normal=bool(process) or coordinates.is_normal(family),
            along=declared.along,
            process=process,
        )
        if variable.censored and (variable.levelled or variable.sparse or variable.event_ndim):
            raise ModelError(f"{name!r} cannot be censored: it is not a plain number")
        return variable

    def _stands_for_levels(self, name: str, family: Family) -> bool:
        """Whether the family's outcome k stands for level k of the variable."""
        model = self.notes.model
        if (levels := model.levels.get(name)) is None:
            return False
        numeric = are_numbers(levels)
        # A binary column that happens to hold only ones has the single level 1, which is outcome 1.
        one_outcome_seen = traits.outcomes(family) == range(2) and set(levels) < {0, 1}
        if numeric and (one_outcome_seen or not traits.has_categories(family)):
            return False
        ordered = numeric or name not in model.unordered
        check_outcomes(name, family, levels, ordered, self._column(name))
        return True

    def _methods(self, variable: Variable, family: Family) -> dict[str, object]:
        """Call the methods of a family that is not built in, so that the graph holds them."""
        name, shape, x = variable.name, variable.shape, self.outcomes[variable.name]

        def sample() -> Array:
            key = jax.random.wrap_key_data(self._input(name, "key", (2,), np.uint32))
            return observed.sample(name, family, key, shape).reshape(shape)

        methods: dict[str, Callable[[], object]] = {
            "bounds": lambda: tuple(jnp.asarray(end, float) for end in traits.bounds(family)),
            "log_sf": lambda: observed.method(family, "log_sf")(x),
            "log_prob_between": lambda: observed.method(family, "log_prob_between")(
                x, self._input(name, "upper", shape)
            ),
            "_log_prob_partial": lambda: traits.log_prob_partial(
                cast(Distribution, family), x, self._input(name, "seen", shape, bool)
            ),
            "sample": sample,
            "mean": lambda: traits.moment(family, "mean"),
            "variance": lambda: traits.moment(family, "variance"),
            "_log_tails": lambda: traits.log_tails(family, x),
        }
        needed = dict.fromkeys(self.notes.methods, True) | {
            "bounds": variable.coordinates > 0 or "bounds" in self.notes.methods,
            "log_sf": variable.censored and variable.upper is None,
            "log_prob_between": variable.upper is not None,
            "_log_prob_partial": variable.partial and variable.event_ndim > 0,
        }
        results: dict[str, object] = {"log_prob": traits.log_prob(family, x)}
        for method in filter(needed.get, methods):
            try:
                with checks.tracing(f"{method} of {variable.family}"):
                    results[method] = methods[method]()
            except (DataError, ModelError, NotImplementedError) as error:
                # The method may never be called, so the error is kept for `Replay` to raise.
                reason = str(error) or f"{variable.family} has no {method}"
                self.notes.failures[name, method] = reason
        return results


def reader(
    model: "StoryDefinition",
    data: Dataset,
    methods: tuple[str, ...] = (),
    as_text: frozenset[str] = frozenset(),
) -> Reader[Notes]:
    """A `Reader` that traces the story for these data.

    An absent column is taken to hold numbers, unless it is named in `as_text`.
    """

    # The types of the carries depend on which whole numbers are taken as floats.
    known: dict[Names, Kinds] = {}

    def run(params: Params, inputs: Inputs) -> tuple[object, Notes]:
        kinds = known.setdefault(inputs.floats, {})
        for _ in range(_MOST_RUNS):
            recorder = run_once(params, inputs, kinds)
            kinds.update(found := recorder.finish())
            if found == recorder.memory.kinds:
                return recorder.results, recorder.notes
        raise ModelError(f"the carries of {model.name} have other types each time that it runs")

    def run_once(params: Params, inputs: Inputs, kinds: Kinds) -> _Recorder:
        notes = Notes(model, methods)
        recorder = _Recorder(notes, data, as_text, params, inputs, kinds)
        try:
            with checks.tracing(model.name):
                model.function(restored(params), Row(recorder))
        except ModelError as error:
            # The guessed form of an absent covariate may be what made the user's code fail.
            absent = [name for name, _ in notes.reads if notes.known_forms[name] is None]
            cause = error.__cause__
            if absent and cause is not None and not isinstance(cause, jax.errors.JAXTypeError):
                raise absent_error(absent[-1], data.names) from error
            raise
        if not notes.variables:
            raise ModelError(f"the story {model.name} draws nothing: use row.draw, not return")
        if unknown := model.hidden - notes.variables.keys():
            raise ModelError(f"hide names {min(unknown)!r}, which the story does not draw")
        return recorder

    return model.reader(run)


def suits(
    recording: Recording, model: "StoryDefinition", data: Dataset, methods: tuple[str, ...]
) -> bool:
    """Whether an earlier recording can serve for these data, so that no new trace is needed."""
    notes = recording.notes
    all_builtin = all(v.builtin or v.role == "add" for v in notes.variables.values())
    if not (all_builtin or set(methods) <= set(notes.methods)):
        return False
    for name, then in notes.known_forms.items():
        now = _known_form(model, data, name) if name in notes.looked_for else model.forms.get(name)
        if now != then and not (now and then and _casts(recording, name, now, then)):
            return False
    model = model.with_levels(data, [name for name in notes.coded if name in data])
    same_coding = model.coding(notes.known_forms) == notes.model.coding(notes.known_forms)
    return same_coding and recording.wraps(lambda wanted: notes.span(data, wanted)) is None


def _casts(recording: Recording, name: str, now: Form, then: Form) -> bool:
    """Whether a column's new type can be cast without loss to the type that the graph takes."""
    traced = recording.inputs.get(Input(name, "value"))
    numbers = now.shape == then.shape and {now.kind, then.kind} <= set("bif")
    return numbers and (traced is None or np.can_cast(_DTYPES.get(now.kind, float), traced.dtype))
