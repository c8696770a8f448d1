"""A story's structure, found by tracing it: its variables, its covariates, what depends on what."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pmle.data.column import Column
from pmle.data.dataset import Dataset
from pmle.data.text import Text, check_outcomes
from pmle.dist import HiddenMarkov, Mixture
from pmle.errors import DataError, ModelError
from pmle.models import checks, graph
from pmle.models.story import coordinates, families
from pmle.models.story.families import SparseRow
from pmle.models.story.row import Declared, Reader, Variable, absent_error
from pmle.params.declarations import map_named
from pmle.params.layout import Layout, leaves


@dataclass(frozen=True)
class Form:
    """What a row of a column looks like."""

    shape: tuple[int, ...]
    kind: str
    """NumPy's letter for its type, "U" for text or "s" for sparse."""

    @staticmethod
    def of(column: Column) -> "Form":
        """The form of a column."""
        if not column.values.ndim:
            raise DataError(f"column {column.name!r} is a single value: a story needs one a row")
        kind = "s" if column.sparse else "U" if column.text else column.values.dtype.kind
        return Form(column.values.shape[1:], kind)

    @property
    def dtype(self) -> type:
        """The type that a covariate of this form has in a story."""
        return {"b": bool, "i": np.int64, "U": np.int64}.get(self.kind, np.float64)


class _AnyText(Text):
    """Text of which nothing is known, not even its levels."""

    def __eq__(self, other: object) -> Array:  # type: ignore[override]
        return self._codes == 0


class _Discovery(Reader):
    """Runs the story on made-up values, to learn what it reads and declares."""

    def __init__(self, model: Any, data: Dataset, as_text: frozenset[str]) -> None:
        super().__init__(model)
        self.data, self.as_text = data, as_text
        self.forms: dict[str, Form] = {}
        self.reads: dict[tuple[str, bool], None] = {}
        self.looked_for: dict[str, None] = {}
        self.coded: dict[str, None] = {}
        self.mixes = False

    def _form(self, name: str) -> Form | None:
        """The form of a column in these data, or else in those that the model was fitted to."""
        self.looked_for[name] = None
        if name in self.data:
            self.forms[name] = Form.of(self.data[name])
        elif name in self.model._forms:
            known = self.model._forms[name]
            self.forms[name] = Form(known.shape, known.kind.replace("s", "f"))
        return self.forms.get(name)

    def levels(self, name: str) -> tuple[Any, ...]:
        if name not in self.model._levels and name not in self.data:
            raise absent_error(name, self.data.names)
        self.coded[name] = None
        self.model = self.model._with_levels(self.data, [name])
        return self.model._levels[name]

    def covariate(self, name: str, coded: bool) -> Any:
        if self._form(name) is None:
            labels, elements = self.model._levels.get(name), self.model._elements.get(name)
            text = name in self.as_text or (labels and isinstance(labels[0], str))
            self.forms[name] = Form((len(elements),) if elements else (), "U" if text else "f")
        form = self.forms[name]
        self.reads[name, coded] = None
        if (coded or form.kind == "U") and name in self.data:
            self.levels(name)
        value = jnp.zeros(form.shape, np.int64 if coded else form.dtype)
        return present(self, name, coded, form, value)

    def outcome(self, declared: Declared) -> tuple[Variable, Array]:
        name, family = declared.name, declared.family
        if (name, False) in self.reads or (name, True) in self.reads:
            raise ModelError(f"the story reads {name!r} before it draws it")
        latent = declared.latent or name in self.model._hidden
        form = self.model._forms.get(name) if latent else self._form(name)
        for column in (declared.per, None if latent else declared.upper):
            if column is not None:
                self._form(column)
        shape = families.value_shape(name, family, form.shape if form else None)
        takes_labels = getattr(family, "_outcomes", None) or families.outcomes(family)
        if form and form.kind == "U" and not latent:
            self.levels(name)
        levels = self.model._levels.get(name)
        levelled = levels is not None and self._levelled(name, family, levels, bool(takes_labels))
        self.mixes |= isinstance(family, Mixture | HiddenMarkov)
        variable = Variable(
            name,
            "latent" if latent else "draw",
            shape,
            families.is_discrete(family),
            families.outcomes(family),
            levelled,
            families.allows_partial(family),
            sparse=not latent and form is not None and form.kind == "s",
            censored=not latent and (declared.flag is not None or declared.upper is not None),
            upper=None if latent else declared.upper,
            per=declared.per,
            family=type(family).__name__,
            own_family=type(family).__module__.startswith("pmle."),
            coordinates=coordinates.count(family, shape),
            normal=coordinates.is_normal(family),
        )
        if variable.censored and (levelled or variable.sparse or families.event_ndim(family)):
            raise ModelError(f"{name!r} cannot be censored: it is not a plain number")
        return variable, jnp.zeros(shape)

    def _levelled(
        self, name: str, family: Any, levels: tuple[Any, ...], takes_labels: bool
    ) -> bool:
        """Whether the family's outcome k stands for level k."""
        ordered, text = name not in self.model._unordered, isinstance(levels[0], str)
        if hasattr(family, "_outcomes") and (text or family._outcomes):
            binary = families.outcomes(family) == range(2) and set(levels) < {0, 1}
            if not binary:
                check_outcomes(name, family, levels, ordered or not text)
            return not binary
        if text and not takes_labels:
            check_outcomes(name, family, levels, ordered)
        if text and families.outcomes(family) != range(len(levels)):
            raise ModelError(
                f"{name!r} has {len(levels)} levels, unlike its {type(family).__name__}"
            )
        return text

    def added(self, name: str, term: Array) -> None:
        pass


def present(reader: Reader, name: str, coded: bool, form: Form, value: Any) -> Any:
    """A covariate's cell as the story sees it."""
    if isinstance(value, SparseRow):
        return value.dense(form.shape[0])
    if coded or form.kind != "U":
        return value
    return (
        reader.text(name, value)
        if name in reader.model._levels
        else _AnyText(name, value, (), True)
    )


def key(name: str, part: str) -> str:
    """The name of one of a row's cells, such as a column's "value", "code", "seen" or "upper"."""
    return f"{part}:{name}"


def column_of(cell: str) -> str:
    """The column that a cell belongs to."""
    return cell.partition(":")[2]


class Replay(Reader):
    """Runs the story on one row's cells, and keeps each variable's declaration and term."""

    def __init__(self, sketch: "Sketch", cells: dict[str, Any]) -> None:
        super().__init__(sketch.model)
        self.sketch, self.cells = sketch, cells
        self.declared: dict[str, Declared] = {}
        self._terms: dict[str, Array] = {}

    def covariate(self, name: str, coded: bool) -> Any:
        form = self.sketch.forms[name]
        return present(self, name, coded, form, self.cells[key(name, "code" if coded else "value")])

    def outcome(self, declared: Declared) -> tuple[Variable, Array]:
        name, cells = declared.name, self.cells
        variable, value = self.sketch.variables[name], cells[key(name, "value")]
        self.declared[name] = declared
        if (point := cells.get(key(name, "coordinates"))) is not None:
            value, term = coordinates.place(declared.family, point, variable.shape)
            if key(name, "free") in cells:  # nothing depends on it here, so it must integrate to 1
                term = jnp.where(
                    cells[key(name, "free")], coordinates.standard_density(point), term
                )
            self._terms[name] = jnp.where(cells.get(key(name, "seen"), True), term, 0.0)
        return variable, value.dense(variable.shape[0]) if isinstance(value, SparseRow) else value

    def added(self, name: str, term: Array) -> None:
        self._terms[name] = term

    def term(self, name: str) -> Array:
        """A variable's share of the row's log-likelihood."""
        if name in self._terms:
            return self._terms[name]
        variable, declared = self.variables[name], self.declared[name]
        value, seen, upper = (
            self.cells.get(key(name, part)) for part in ("value", "seen", "upper")
        )
        if isinstance(value, SparseRow):
            return families.sparse_term(declared.family, value, variable.shape[0])
        flag = declared.flag if variable.censored else None
        return families.term(declared.family, self.outcomes[name], seen, flag, upper)


class Sketch:
    """The structure of a story, for data whose columns have certain forms and levels."""

    def __init__(self, model: Any, data: Dataset, as_text: frozenset[str] = frozenset()) -> None:
        self.layout: Layout = model._layout()
        self.params = self.layout.tree(np.zeros(self.layout.count))
        found = _Discovery(model, data, as_text)
        try:
            with checks.tracing(model.name):
                jax.eval_shape(found.run, self.params)
        except ModelError as error:
            # The made-up stand-in for an absent covariate may be what failed.
            absent = [
                name for name, _ in found.reads if name not in data and name not in model._forms
            ]
            if (
                absent
                and error.__cause__ is not None
                and not isinstance(error.__cause__, jax.errors.JAXTypeError)
            ):
                raise absent_error(absent[-1], data.names) from error
            raise
        if not found.variables:
            raise ModelError(f"the story {model.name} draws nothing: use row.draw, not return")
        if unknown := model._hidden - found.variables.keys():
            raise ModelError(f"hide names {min(unknown)!r}, which the story does not draw")
        self.variables, self.forms, self.reads = found.variables, found.forms, list(found.reads)
        self.looked_for, self.coded, self.mixes = (
            list(found.looked_for),
            list(found.coded),
            found.mixes,
        )
        self.present = {name: self.forms[name] for name in self.looked_for if name in data}
        self.model = found.model._replace(_forms=model._forms | self.present)
        self._recalled = {
            name: model._forms.get(name) for name in (*self.looked_for, *self.variables)
        }
        self.coding = self.model._coding(self._recalled)
        self.programs: dict[Any, Any] = {}
        self._find_parents()

    def suits(self, model: Any, data: Dataset) -> bool:
        """Whether these data have the same columns, of the same forms and levels."""
        present = {name: Form.of(data[name]) for name in self.looked_for if name in data}
        remembered = (name for name in self._recalled if name not in present)
        if present != self.present or any(
            model._forms.get(n) != self._recalled[n] for n in remembered
        ):
            return False
        return self.coding == self.resolve(model, data)._coding(self._recalled)

    def resolve(self, model: Any, data: Dataset) -> Any:
        """The model that knows the levels and forms found in these data."""
        model = model._with_levels(data, [name for name in self.coded if name in data])
        return model._replace(_forms=model._forms | self.present)

    def labels(self, name: str) -> tuple[Any, ...]:
        """The labels of a finite variable's outcomes."""
        variable = self.variables[name]
        return self.model._levels[name] if variable.levelled else tuple(variable.outcomes or ())

    def blank_cells(self) -> dict[str, Any]:
        """Dense cells of the right types for one row."""
        cells = {
            key(v.name, "value"): np.zeros(v.shape)
            for v in self.variables.values()
            if v.role != "add"
        }
        for name, coded in self.reads:
            form = self.forms[name]
            cells[key(name, "code" if coded else "value")] = np.zeros(
                form.shape, np.int64 if coded else form.dtype
            )
        return cells

    def _find_parents(self) -> None:
        """Trace a function from every value to each term, and follow the values through it."""

        def terms(params: Any, cells: dict[str, Any]) -> list[Any]:
            replay = Replay(self, cells)
            replay.run(params)
            results = []
            for name in self.variables:
                declared = replay.declared.get(name)
                own = (
                    replay.term(name)
                    if declared is None
                    else families.log_prob(declared.family, replay.outcomes[name])
                )
                results += [own, 0 if declared is None or declared.flag is None else declared.flag]
            return results

        cells = self.blank_cells()
        with checks.tracing(self.model.name):
            self.jaxpr = jax.make_jaxpr(terms)(self.params, cells)
        owners = jax.tree.leaves(map_named(lambda name, _: name, self.params))
        self.tags: list[graph.Tags] = [frozenset({Parameter(name)}) for name in owners]
        self.tags += [frozenset({column_of(cell)}) for cell in sorted(cells)]
        found = graph.propagate(self.jaxpr, self.tags)
        order = {name: k for k, name in enumerate([*self.looked_for, *self.variables])}

        def columns(tags: graph.Tags, own: str) -> list[str]:
            return sorted(
                (tag for tag in tags if tag in order and tag != own), key=order.__getitem__
            )

        self.parents = {name: columns(found[2 * k], name) for k, name in enumerate(self.variables)}
        self.flag_parents = {
            name: columns(found[2 * k + 1], name) if variable.censored else []
            for k, (name, variable) in enumerate(self.variables.items())
        }
        self.parameters = {
            name: [own for own in leaves(self.params) if Parameter(own) in found[2 * k]]
            for k, name in enumerate(self.variables)
        }
        for name, parents in self.parents.items():
            for parent in parents:
                if parent in self.variables and self.variables[parent].censored:
                    raise ModelError(
                        f"{name!r} depends on {parent!r}, whose value censoring leaves unknown"
                    )

    def unused(self) -> list[str]:
        """The covariates that are read, but that nothing seems to depend on."""
        used = {
            p for parents in (*self.parents.values(), *self.flag_parents.values()) for p in parents
        }
        return [name for name, _ in self.reads if name not in used]


@dataclass(frozen=True)
class Parameter:
    """The tag of whatever depends on a parameter."""

    name: str
