"""Run a story's function on abstract values, and record it as a graph.

The graph takes the parameters and one row's values. For each variable it gives what the story
declared: the family, any censoring flag, or the term of `row.add`. A family of pmle's own is
recorded by its arguments. Any other runs a user's code, so its methods are recorded too.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pmle.data.dataset import Dataset, absent_error
from pmle.data.labels import are_numbers
from pmle.data.text import Text, check_outcomes
from pmle.dist import Distribution, observed, traits
from pmle.errors import DataError, ModelError
from pmle.models.story import coordinates
from pmle.models.story.row import Declared, Row
from pmle.models.story.variables import Form, Variable
from pmle.models.tracing import checks
from pmle.models.tracing.overflow import Span, span_of
from pmle.models.tracing.reading import Input, Inputs, Reader, Reading

SAMPLING = ("sample",)
SUMMARIES = ("mean", "variance", "_log_tails")
"""Methods of a user's family that are slow to trace, so only a call that needs them does."""

_DTYPES = {"b": np.bool_, "i": np.int64}

Recording = Reading["Script"]


class _AnyText(Text):
    """Text of which nothing is known, not even its levels."""

    def __eq__(self, other: object) -> Array:  # type: ignore[override]
        return self._codes == 0


class Script:
    """What a story reads and declares, for columns of certain forms and levels."""

    def __init__(self, model: Any, methods: tuple[str, ...]) -> None:
        self.model, self.methods = model, methods
        """The model, with the levels that it has met; and the further methods to record."""
        self.variables: dict[str, Variable] = {}
        self.forms: dict[str, Form] = {}
        """The form of each column, from the data, the model's memory or else a guess."""
        self.met: dict[str, Form | None] = {}
        """The same without the guesses."""
        self.looked_for: dict[str, None] = {}
        self.reads: dict[tuple[str, bool], None] = {}
        """The covariates, and whether each is read as a code."""
        self.coded: dict[str, None] = {}
        self.mixes = False
        self.failures: dict[tuple[str, str], str] = {}
        """Why a method of a variable's family could not be recorded."""

    def span(self, data: Dataset, wanted: Input) -> Span | None:
        """The range of an input's values in these data."""
        name, variable = str(wanted.column), self.variables.get(str(wanted.column))
        if variable is not None and variable.outcomes is not None:
            return variable.outcomes[0], variable.outcomes[-1]
        if wanted.part == "code" or self.forms.get(name, Form((), "f")).kind == "U":
            return 0, len(self.model.levels.get(name, ()))
        known = name in self.looked_for and name in data and not data[name].sparse
        return span_of(data[name].values) if known else None


def form_met(model: Any, data: Dataset, name: str) -> Form | None:
    """The form of a column in these data, or else in those that the model was fitted to."""
    if name in data:
        return Form.of(data[name])
    known = model.forms.get(name)
    return known and Form(known.shape, known.kind.replace("s", "f"))


class _Recorder:
    """Stands behind the row in one run of the story."""

    def __init__(
        self, script: Script, data: Dataset, as_text: frozenset[str], inputs: Inputs
    ) -> None:
        self.script, self.data, self.as_text, self.inputs = script, data, as_text, inputs
        self.outcomes: dict[str, Array] = {}
        """Each variable's value as its family counts it."""
        self.results: dict[str, dict[str, Any]] = {}

    def _input(self, name: str, part: str, shape: tuple[int, ...], dtype: Any = float) -> Array:
        return self.inputs.get(Input(name, part), jax.ShapeDtypeStruct(shape, np.dtype(dtype)))

    def _look_for(self, name: str) -> Form | None:
        script = self.script
        script.looked_for[name], script.met[name] = None, form_met(script.model, self.data, name)
        if form := script.met[name]:
            script.forms[name] = form
        return form

    def _levels(self, name: str) -> tuple[Any, ...]:
        script = self.script
        if name not in script.model.levels and name not in self.data:
            raise absent_error(name, self.data.names)
        script.coded[name], script.model = None, script.model.with_levels(self.data, [name])
        return script.model.levels[name]

    def _text(self, name: str, codes: Array) -> Text:
        model, column = (
            self.script.model,
            self.data[name] if name in self.script.looked_for and name in self.data else None,
        )
        if name not in model.levels:
            return _AnyText(name, codes, (), True)
        return Text(name, codes, model.levels[name], name not in model.unordered, column)

    def _covariate(self, name: str, coded: bool) -> Any:
        script = self.script
        if (form := self._look_for(name)) is None:
            labels, elements = script.model.levels.get(name), script.model.elements.get(name)
            text = name in self.as_text or (labels and not are_numbers(labels))
            form = Form((len(elements),) if elements else (), "U" if text else "f")
        script.forms[name], script.reads[name, coded] = form, None
        if (coded or form.kind == "U") and name in self.data:
            self._levels(name)
        if coded:
            return self._input(name, "code", form.shape, np.int64)
        if form.kind == "U":
            return self._text(name, self._input(name, "value", form.shape, np.int64))
        dtype = self.inputs.dtype(name, _DTYPES.get(form.kind, float))
        value = self._input(name, "value", form.shape, dtype)
        return self.inputs.numeric(name, value) if script.met[name] else self.inputs.stand_in(value)

    def value(self, name: str) -> Any:
        if name not in self.outcomes:
            return self._covariate(name, coded=False)
        variable, value = self.script.variables[name], self.outcomes[name]
        if variable.levelled:
            levels, codes = self.script.model.levels[name], value.astype(int)
            if not are_numbers(levels):
                return self._text(name, codes)
            value = jnp.take(np.array(levels) * 1, codes, mode="clip")
        if variable.discrete and (not variable.levelled or value.dtype != float):
            value = value.astype(self.inputs.dtype(name, np.int64))
        known = self.script.met[name] or variable.role == "latent"
        return self.inputs.numeric(name, value) if known else self.inputs.stand_in(value)

    def code(self, name: str) -> Array:
        if name not in self.outcomes:
            return self._covariate(name, coded=True)
        variable, outcome = self.script.variables[name], self.outcomes[name]
        if variable.levelled or (variable.outcomes and name not in self.script.model.levels):
            return outcome.astype(int) - (variable.outcomes or range(1)).start
        matches = outcome[..., None] == jnp.asarray(self._levels(name), float)
        return jnp.where(matches.any(axis=-1), matches.argmax(axis=-1), -1)

    def add(self, term: Array) -> None:
        variables = self.script.variables
        name = f"row.add #{1 + sum(own.role == 'add' for own in variables.values())}"
        variables[name], self.results[name] = Variable(name, "add"), {"term": term}

    def declare(self, declared: Declared) -> None:
        name, family, script = declared.name, declared.family, self.script
        if name in script.variables:
            raise ModelError(f"the story declares {name!r} twice")
        if (name, False) in script.reads or (name, True) in script.reads:
            raise ModelError(f"the story reads {name!r} before it draws it")
        variable = script.variables[name] = self._variable(declared)
        script.mixes |= traits.is_mixture(family)
        self.outcomes[name] = self._input(name, "value", variable.shape)
        arguments = (
            traits.with_array_arguments(family) if isinstance(family, Distribution) else None
        )
        self.results[name] = {"declared": (arguments, declared.flag)}
        if not variable.builtin:
            self.results[name] |= self._methods(variable, family)

    def _variable(self, declared: Declared) -> Variable:
        name, family, script = declared.name, declared.family, self.script
        latent = declared.latent or name in script.model.hidden
        if latent:
            form = script.met[name] = script.model.forms.get(name)
        else:
            form = self._look_for(name)
        for column in (declared.per, None if latent else declared.upper):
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
            censored=not latent and (declared.flag is not None or declared.upper is not None),
            upper=None if latent else declared.upper,
            per=declared.per,
            family=type(family).__name__,
            builtin=traits.is_builtin(family),
            event_ndim=traits.event_ndim(family),
            on_simplex=traits.on_simplex(family),
            coordinates=coordinates.count(family, shape),
            normal=coordinates.is_normal(family),
        )
        if variable.censored and (variable.levelled or variable.sparse or variable.event_ndim):
            raise ModelError(f"{name!r} cannot be censored: it is not a plain number")
        return variable

    def _stands_for_levels(self, name: str, family: Any) -> bool:
        """Whether the family's outcome k stands for level k of the variable."""
        model = self.script.model
        if (levels := model.levels.get(name)) is None:
            return False
        numeric = are_numbers(levels)
        one_outcome_seen = traits.outcomes(family) == range(2) and set(levels) < {0, 1}
        if numeric and (one_outcome_seen or not traits.has_categories(family)):
            return False
        column = self.data[name] if name in self.script.looked_for and name in self.data else None
        check_outcomes(name, family, levels, numeric or name not in model.unordered, column)
        return True

    def _methods(self, variable: Variable, family: Any) -> dict[str, Any]:
        """The results of a family's methods, at the variable's value."""
        name, shape, x = variable.name, variable.shape, self.outcomes[variable.name]

        def summary(method: str, *at: Array) -> Any:
            if not isinstance(family, Distribution):
                raise ModelError(f"the posterior of {name!r} needs a family from pmle.dist")
            return getattr(family, method)(*at)

        def sample() -> Array:
            key = jax.random.wrap_key_data(self._input(name, "key", (2,), np.uint32))
            return observed.sample(name, family, key, shape).reshape(shape)

        methods: dict[str, Callable[[], Any]] = {
            "bounds": lambda: tuple(jnp.asarray(end, float) for end in traits.bounds(family)),
            "log_sf": lambda: observed.method(family, "log_sf")(x),
            "log_prob_between": lambda: observed.method(family, "log_prob_between")(
                x, self._input(name, "upper", shape)
            ),
            "_log_prob_partial": lambda: traits.log_prob_partial(
                family, x, self._input(name, "seen", shape, bool)
            ),
            "sample": sample,
            "mean": lambda: summary("mean"),
            "variance": lambda: summary("variance"),
            "_log_tails": lambda: summary("_log_tails", x),
        }
        needed = {
            "bounds": variable.coordinates > 0,
            "log_sf": variable.censored and variable.upper is None,
            "log_prob_between": variable.upper is not None,
            "_log_prob_partial": variable.partial and variable.event_ndim > 0,
        }
        results = {"log_prob": traits.log_prob(family, x)}
        for method in (own for own in methods if needed.get(own, own in self.script.methods)):
            try:
                with checks.tracing(f"{method} of {variable.family}"):
                    results[method] = methods[method]()
            except (DataError, ModelError, NotImplementedError) as error:
                # A family need not have a method that nothing goes on to call.
                self.script.failures[name, method] = (
                    str(error) or f"{variable.family} has no {method}"
                )
        return results


def reader(
    model: Any, data: Dataset, methods: tuple[str, ...] = (), as_text: frozenset[str] = frozenset()
) -> Reader[Script]:
    """What traces the story for these data. Absent columns are numbers, except those `as_text`."""

    def run(params: Any, inputs: Inputs) -> tuple[Any, Script]:
        recorder = _Recorder(script := Script(model, methods), data, as_text, inputs)
        try:
            with checks.tracing(model.name):
                model.function(params, Row(recorder))
        except ModelError as error:
            # The stand-in for an absent covariate may be what failed.
            absent = [name for name, _ in script.reads if script.met[name] is None]
            cause = error.__cause__
            if absent and cause is not None and not isinstance(cause, jax.errors.JAXTypeError):
                raise absent_error(absent[-1], data.names) from error
            raise
        if not script.variables:
            raise ModelError(f"the story {model.name} draws nothing: use row.draw, not return")
        if unknown := model.hidden - script.variables.keys():
            raise ModelError(f"hide names {min(unknown)!r}, which the story does not draw")
        return recorder.results, script

    return model.reader(run)


def suits(recording: Recording, model: Any, data: Dataset, methods: tuple[str, ...]) -> bool:
    """Whether tracing the same function for these data would give the same results."""
    script = recording.notes
    if not (set(methods) <= set(script.methods) or all_builtin(script)):
        return False
    for name, form in script.met.items():
        now = form_met(model, data, name) if name in script.looked_for else model.forms.get(name)
        if now != form and not (now and form and _casts(recording, name, now, form)):
            return False
    model = model.with_levels(data, [name for name in script.coded if name in data])
    same_coding = model.coding(script.met) == script.model.coding(script.met)
    return same_coding and recording.wraps(lambda own: script.span(data, own)) is None


def all_builtin(script: Script) -> bool:
    """Whether all of a story's families are pmle's own."""
    return all(own.builtin or own.role == "add" for own in script.variables.values())


def _casts(recording: Recording, name: str, now: Form, then: Form) -> bool:
    """Whether the graph takes a column's values in a type that holds all those of this form."""
    traced = recording.inputs.get(Input(name, "value"))
    numbers = now.shape == then.shape and {now.kind, then.kind} <= set("bif")
    return numbers and (traced is None or np.can_cast(_DTYPES.get(now.kind, float), traced.dtype))
