"""`Design`: a formula with what it has learnt from data, which makes it a function of any rows."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.sparse import csr_array, hstack

from pmle import dist
from pmle.data.dataset import Dataset
from pmle.data.labels import Label
from pmle.data.text import Text
from pmle.errors import DataError, ModelError, listing, suggestion
from pmle.models.formula import functions
from pmle.models.formula.aliasing import estimable
from pmle.models.formula.contrasts import (
    INTERCEPT,
    Categorical,
    Coded,
    Numeric,
    Term,
    code_terms,
    code_variable,
    inner,
    label_of,
)
from pmle.models.formula.functions import Knowledge, Source
from pmle.models.formula.linear import Linear
from pmle.models.formula.syntax import Expression, Name
from pmle.models.formula.terms import Formula, RandomTerm, SmoothTerm
from pmle.numerics.arrays import Params
from pmle.params.declarations import CurveLatent, Declaration, covariance, positive, real
from pmle.params.layout import leaves


@dataclass(frozen=True)
class Effect:
    """A normal latent that each group draws once, and that multiplies some columns."""

    latent: str
    parameter: str
    """The dotted name of its sd, or of its covariance if it has several columns."""
    per: str
    group_columns: tuple[str, ...]
    labels: tuple[str, ...]
    terms: tuple[Term, ...] = field(repr=False)
    span: slice = field(repr=False)
    """Which of the columns of `terms` are its own."""

    def declaration(self) -> Declaration:
        """The declaration of its parameter."""
        return positive() if len(self.labels) == 1 else covariance(self.parameter)

    def family(self, spread: Array) -> dist.Distribution:
        """Its distribution, given the value of its parameter."""
        if len(self.labels) == 1:
            return dist.Normal(0.0, spread)
        return dist.MultivariateNormal(np.zeros(len(self.labels)), spread)


@dataclass(frozen=True)
class Smooth:
    """One curve of an `s` term, which has one for each level if it is `by` a factor."""

    label: str
    """Its name within the formula."""
    straight: tuple[str, ...]
    """The labels that the coefficients of its straight part have, if it has any."""
    coef: str
    """The dotted name of the vector that holds those."""
    latent: str
    """The dotted name of the curve's coefficients, in units of their sd."""
    parameter: str
    """The dotted name of that sd."""
    width: int


@dataclass(frozen=True, eq=False)
class Design:
    """A linear predictor's parameters, and the columns that they multiply."""

    name: str
    linear: Linear
    knowledge: Knowledge
    means: Mapping[str, float | np.ndarray] = field(default_factory=dict)
    """The mean of each column that is not a factor, over the rows that count."""
    dependencies: Mapping[int, np.ndarray] = field(default_factory=dict)
    """For each aliased column, a combination of it with earlier ones that is 0 in all those rows.
    If cutpoints stand for the intercept, the combination ends with an entry for that."""
    empty_levels: Mapping[str, tuple[Label, ...]] = field(default_factory=dict)
    """The levels that none of those rows has, for the factors that have any such."""
    learnt: bool = False
    """Whether it has met those rows. Until then it serves only to trace the model."""

    @property
    def formula(self) -> Formula:
        """The formula, expanded."""
        return self.linear.formula

    @property
    def coef(self) -> str:
        """The dotted name of the coefficients of the fixed terms."""
        return f"{self.name}.coef"

    @property
    def factors(self) -> Mapping[str, tuple[Label, ...]]:
        """The levels of each column that it reads as labels."""
        return self.knowledge.levels

    @property
    def columns(self) -> tuple[str, ...]:
        """The columns of the data that it reads, apart from its groupings."""
        return tuple({**self.knowledge.levels, **self.knowledge.elements})

    @property
    def computed(self) -> list[Expression]:
        """Its offsets, and its variables apart from the columns that are factors."""
        variables = (
            functions.as_condition(variable) or variable
            for variable in self.formula.variables
            if not functions.as_factor(variable)
            if not (isinstance(variable, Name) and variable.name in self.knowledge.categorical)
        )
        return [*variables, *self.formula.offsets]

    @functools.cached_property
    def terms(self) -> tuple[Term, ...]:
        """The fixed terms."""
        # A curve adds up to 0, so a coefficient that varies along one needs its mean too.
        numbers = (by for by in map(self._by, self.formula.smooths) if isinstance(by, Numeric))
        means = [(by.expression,) for by in numbers]
        products = sorted(dict.fromkeys([*self.formula.terms, *means]), key=len)
        if self.linear.cutpoints is None:
            return code_terms(products, self.knowledge)
        return code_terms(((), *products), self.knowledge, intercept=False)

    @functools.cached_property
    def labels(self) -> tuple[str, ...]:
        """The name of each coefficient."""
        return _labels(self.terms)

    @property
    def aliased(self) -> np.ndarray:
        """Which coefficients are held at 0, because earlier columns explain theirs."""
        return np.isin(np.arange(len(self.labels)), list(self.dependencies))

    def aliased_names(self) -> list[str]:
        """The flat names of those coefficients."""
        return [f"{self.coef}[{self.labels[k]}]" for k in sorted(self.dependencies)]

    def describe_dependency(self, column: int) -> str:
        """A sentence that says which columns explain an aliased one."""
        labels = (*self.labels, f"the {self.linear.cutpoints}")
        others = [labels[k] for k in np.flatnonzero(self.dependencies[column]) if k != column]
        how = f"follows from {listing(others, 5)}" if others else "is 0 in every row"
        if others == [INTERCEPT]:
            how = "is constant, to 7 digits. If it does vary, centre it with scale()"
        return f"The column {labels[column]} {how}."

    def describe_empty_levels(self) -> Iterator[str]:
        """Sentences on the levels that no row has, and on what serves as their baseline instead."""
        factors = [factor for term in self.terms for factor in term.factors]
        for name, empty in self.empty_levels.items():
            used = np.array([level not in empty for level in self.factors[name]])
            levels = (factor.stand_in(used) for factor in factors if factor.column == name)
            first = next((level for level in levels if level is not None), None)
            instead = "" if first is None else f", so {first!r} serves as the baseline"
            yield f"No row that counts has {name} = {listing(map(repr, empty), 4)}{instead}."

    def without_rows(self) -> "Design":
        """The design for a fit to other rows, which keeps only its levels, knots and centres."""
        return Design(self.name, self.linear, self.knowledge)

    @property
    def null_space(self) -> np.ndarray:
        """The `dependencies` as columns: directions in which the data say nothing."""
        return np.transpose(list(self.dependencies.values()))

    @functools.cached_property
    def effects(self) -> tuple[Effect, ...]:
        """The random effects."""
        effects = [effect for random in self.formula.random for effect in self._effects_of(random)]
        varying = Counter((effect.per, label) for effect in effects for label in effect.labels)
        for per, label in (key for key, times in varying.items() if times > 1):
            raise ModelError(
                f"two random terms give each {per!r} its own {label}. A term leaves the intercept "
                "out with 0 +, as in (1 | g) + (0 + x | g)."
            )
        return _told_apart(self.name, effects)

    def _effects_of(self, random: RandomTerm) -> Iterator[Effect]:
        terms, per = code_terms(random.terms, self.knowledge), random.per
        labels = _labels(terms)
        each = [slice(k, k + 1) for k in range(len(labels))]
        for span in [slice(0, len(labels))] if random.correlated else each:
            first, *others = labels[span]
            key = per if others or first == INTERCEPT else f"{first}|{per}"
            parameter = f"{self.name}.{'cov' if others else 'sd'}({key})"
            latent = f"{self.name}.{key}"
            yield Effect(latent, parameter, per, random.group_columns, labels[span], terms, span)

    @functools.cached_property
    def smooths(self) -> tuple[Smooth, ...]:
        """The curves of all its `s` terms."""
        smooths = tuple(one for term in self.formula.smooths for one in self._smooths_of(term))
        for label in (key for key, times in Counter(s.label for s in smooths).items() if times > 1):
            raise ModelError(f"two smooths would be named {label}: leave one out")
        return smooths

    def _by(self, term: SmoothTerm) -> Coded | None:
        by = None if term.by is None else code_variable(term.by, self.knowledge)
        if isinstance(by, Numeric) and by.labels:
            raise DataError(f"by={term.by} must be a factor or one number in each row")
        return dataclasses.replace(by, contrasts=False) if isinstance(by, Categorical) else by

    def _smooths_of(self, term: SmoothTerm) -> Iterator[Smooth]:
        by, width = self._by(term), len(self.knowledge.column_labels(term.curve))
        stem = str(term.straight) if by is None else f"{term.straight}:{label_of(by.expression)}"
        implied = isinstance(by, Numeric) and (term.by,) not in self.formula.terms
        mean = [label_of(by.expression)] if by and implied else []
        for label in [f"{stem}[{level}]" for level in by.labels] if by and by.labels else [stem]:
            latent, parameter = f"{self.name}.{label}", f"{self.name}.sd({label})"
            yield Smooth(label, (*mean, label), self.coef, latent, parameter, width)

    def declarations(self) -> dict[str, Declaration]:
        """Its parameters, by their names within its own. `axes` has the labels of their axes."""
        declared = {self.coef: real(self.coef, prior=self.linear.prior)} if self.labels else {}
        declared |= {effect.parameter: effect.declaration() for effect in self.effects}
        for smooth in self.smooths:
            declared[smooth.parameter] = positive()
            declared[smooth.latent] = CurveLatent("interval", (smooth.width,))
        return {name.removeprefix(f"{self.name}."): one for name, one in declared.items()}

    def axes(self) -> dict[str, tuple[str, ...]]:
        """The labels of each parameter's entries."""
        axes = {self.coef: self.labels} | {one.parameter: one.labels for one in self.effects}
        return axes | {one.latent: tuple(map(str, range(one.width))) for one in self.smooths}

    def value(
        self,
        params: Params,
        source: Source,
        draw: Callable[[Effect, dist.Distribution], Array] | None = None,
    ) -> Array:
        """The predictor in the rows of the source. `draw` gives each effect, or else it is 0."""
        values, knowledge = leaves(params), self.knowledge
        parts = [knowledge.evaluate(offset, source)[..., 0] for offset in self.formula.offsets]
        coef = values.get(self.coef, np.zeros(0))
        # The terms that have only numbers make one product, which keeps the graph small.
        if plain := [term for term in self.terms if term.coded and not term.factors]:
            places = [k for term in plain for k in range(term.span.start, term.span.stop)]
            parts.append(inner(self._columns(plain, source), _entries_at(coef, places)))
        for term in (term for term in self.terms if term.factors or not term.coded):
            parts.append(term.value(coef[term.span], knowledge, source))
        parts += [self._curve(term, values, source) for term in self.formula.smooths]
        if draw is not None:
            for effect in self.effects:
                drawn = draw(effect, effect.family(values[effect.parameter]))
                parts.append(self._contribution(effect, drawn, source))
        return functools.reduce(jnp.add, map(jnp.asarray, parts or [np.zeros(())]))

    def _curve(self, term: SmoothTerm, values: Mapping[str, Array], source: Source) -> Array:
        """What the curved part of a smooth adds to the predictor."""
        coef = [values[one.parameter] * values[one.latent] for one in self._smooths_of(term)]
        columns, by = self.knowledge.evaluate(term.curve, source), self._by(term)
        if isinstance(by, Categorical):
            codes = by.codes(self.knowledge, source)
            return inner(columns, jnp.take(jnp.stack(coef), codes, axis=0, mode="clip"))
        curve = inner(columns, coef[0])
        return curve * self.knowledge.evaluate(by.expression, source)[..., 0] if by else curve

    def _contribution(self, effect: Effect, drawn: Array, source: Source) -> Array:
        """What a value of an effect adds to the predictor."""
        if effect.labels == (INTERCEPT,):
            return drawn
        columns = self.effect_columns(effect, source)
        if len(effect.labels) == 1:
            return drawn * columns[..., 0]
        return (drawn * columns).sum(axis=-1)

    def effect_columns(self, effect: Effect, source: Source) -> Array:
        """The columns that an effect multiplies."""
        return self._columns(effect.terms, source)[..., effect.span]

    def _columns(self, terms: Sequence[Term], source: Source) -> Array:
        """Some terms' columns side by side."""
        columns = [term.columns(self.knowledge, source) for term in terms]
        rows = np.broadcast_shapes(*(part.shape[:-1] for part in columns))
        whole = [jnp.broadcast_to(part, (*rows, part.shape[-1])) for part in columns]
        return jnp.concatenate(whole, axis=-1)

    def source(self, data: Dataset) -> Source:
        """Rows in memory as a source. A missing label has the code -1."""
        codes = functools.cache(lambda name: data[name].codes(self.factors[name]))
        return Source(np, lambda name: data[name].values, codes)

    def traced_source(
        self, read: Callable[[str], Array | Text], code: Callable[[str], Array], row_axes: int
    ) -> Source:
        """A story's row, or with one of `row_axes` a log-joint's data, as a source."""

        def checked(name: str, values: Array | Text, width: int) -> Array:
            if isinstance(values, Text):
                raise DataError(f"column {name!r} is text, but {self.name!r} takes it as numbers")
            if (shape := values.shape[row_axes:]) != ((width,) if width else ()):
                raise DataError(
                    f"each row of column {name!r} has shape {shape}, but {self.name!r} takes "
                    f"{width or 'one'} value{'s' * (width > 1)} from it"
                )
            return values

        return Source(
            jnp,
            lambda name: checked(name, read(name), len(self.knowledge.elements[name])),
            lambda name: checked(name, code(name), 0),
        )

    def is_finite(self, source: Source) -> np.ndarray:
        """In which rows of a NumPy source all that it computes is finite."""
        with np.errstate(all="ignore"):
            values = [self.knowledge.evaluate(one, source) for one in self.computed]
        finite = (np.isfinite(value).all(axis=-1) for value in values)
        return functools.reduce(np.logical_and, finite, np.array(True))

    def matrix(self, data: Dataset, count: int | None = None) -> csr_array:
        """The fixed terms' design matrix for some complete rows, of which there are `count`."""
        if count is None:
            count = len(data[(*self.columns, *data.names)[0]].values)
        source = self.source(data)
        places, values = [np.zeros((count, 0), int)], [np.zeros((count, 0))]
        for term in self.terms:
            with np.errstate(all="ignore"):
                entries = term.entries(self.knowledge, source)
            shape = (count, entries.places.shape[-1])
            places.append(np.broadcast_to(term.span.start + entries.places, shape))
            values.append(np.broadcast_to(entries.values, shape))
        columns, stored = np.hstack(places), np.hstack(values)
        starts = columns.shape[1] * np.arange(count + 1)
        return csr_array((stored.ravel(), columns.ravel(), starts), (count, len(self.labels)))

    def inestimable(self, data: Dataset, count: int) -> np.ndarray:
        """Which of some rows have all its columns, and a value that the fit cannot determine."""
        if not self.dependencies or not all(name in data for name in self.columns):
            return np.zeros(count, bool)
        matrix = self.matrix(data, count)
        if self.linear.cutpoints is not None:
            matrix = hstack([matrix, csr_array(np.ones((count, 1)))], "csr")
        return self.complete(data) & ~estimable(matrix, self.null_space)

    def complete(self, data: Dataset) -> np.ndarray:
        """Which rows have all its columns."""
        gaps = (missing for name in self.columns if (missing := data[name].missing) is not None)
        rows = (~missing.reshape(len(missing), -1).any(axis=1) for missing in gaps)
        return functools.reduce(np.logical_and, rows, np.array(True))


def _entries_at(vector: Array, places: list[int]) -> Array:
    """Some entries in increasing order, as a slice if they are neighbours."""
    neighbours = places[-1] - places[0] == len(places) - 1
    return vector[places[0] : places[-1] + 1] if neighbours else vector[np.array(places)]


def _labels(terms: Sequence[Term]) -> tuple[str, ...]:
    labels = tuple(label for term in terms for label in term.labels())
    for label in (label for label, times in Counter(labels).items() if times > 1):
        raise ModelError(f"two coefficients would be named {label!r}: rename a column")
    return labels


def _told_apart(name: str, effects: list[Effect]) -> tuple[Effect, ...]:
    """The effects, with longer names for any of several columns that shares its short one."""
    shared = Counter(effect.latent for effect in effects)

    def renamed(effect: Effect) -> Effect:
        if shared[effect.latent] == 1 or len(effect.labels) == 1 or INTERCEPT in effect.labels:
            return effect
        key = f"{'+'.join(term.label for term in effect.terms)}|{effect.per}"
        return dataclasses.replace(effect, latent=f"{name}.{key}", parameter=f"{name}.cov({key})")

    return tuple(map(renamed, effects))


def find_design(designs: Mapping[str, Design], name: object) -> Design:
    """The design that a model's function asks for."""
    if not isinstance(name, str) or name not in designs:
        raise ModelError(
            f"{name!r} is not declared with pmle.linear(formula). {suggestion(name, designs)}"
        )
    return designs[name]
