"""Models written as one JAX function of the whole data set."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import sparse

from pmle.data.column import Column
from pmle.data.dataset import BARE, Dataset, read_weights
from pmle.data.text import Text
from pmle.dist import HiddenMarkov, Mixture
from pmle.dist.guards import recording_uses
from pmle.errors import DataError, ModelError
from pmle.models import checks, explain, graph
from pmle.models.bound import Bound, Part, Program, Units
from pmle.models.model import Levels, Model

Read = tuple[Any, bool]
"""A column's name, and whether it is read as codes."""


def log_joint(
    params: Mapping[str, Any],
    *,
    log_prior: Callable[[Any], Any] | None = None,
    levels: Levels | None = None,
) -> Callable[[Callable[..., Any]], Model]:
    """Make a model of a JAX function `f(p, data)` that returns a scalar or a vector of terms.

    The function always gets the whole data, never cut, padded or reordered. `log_prior(p)` is for
    priors that tie parameters together. `levels` gives the order of a column's labels.

    >>> import pmle
    >>> @pmle.log_joint({"rate": pmle.positive()})
    ... def arrivals(p, data):
    ...     return pmle.dist.Poisson(p["rate"]).log_prob(data["count"])
    >>> print(pmle.fit(arrivals, {"count": [1, 2, 6]}).params["rate"].round(9))
    3.0
    """
    if callable(params):
        raise ModelError('log_joint needs the parameters: @pmle.log_joint({"mu": pmle.real()})')
    return lambda function: LogJoint(function, params, log_prior, levels)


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


class LogJoint(Model):
    """A model made by `log_joint`."""

    def _bind(self, data: Dataset, weights: Any = None, missing: str = "error") -> Bound:
        _check_missing(missing)
        model = self._with_axes(data)
        for program in self._programs:
            if program.suits(data):
                resolved = model._with_levels(data, program.coded)
                if program.coding == resolved._coding(program.forms):
                    break
        else:
            program = _Program(model, data)
            resolved = program.model
            self._remember(program)

        arrays = [resolved._array(data[name], coded) for name, coded in program.reads]
        if program.index_sources:
            sites = program.compiled(_Program.indices)(arrays)
            checks.check_indices(sites, program.index_sources)
        if weights is None:
            n_obs = program.shape[0] if program.shape else math.nan
        elif not program.shape:
            raise ModelError(
                f"weights multiply terms, but {self.name} returns one total: leave out the sum"
            )
        else:
            weights = read_weights(data, weights, program.shape[0], "term")
            n_obs = weights.sum()
        return _Bound(resolved, program, data, (Part(arrays, weights),), n_obs)

    def _resolved(self, data: Dataset, some: Dataset, missing: str) -> "LogJoint":
        """The model with the levels of the whole data, found by tracing `some` rows of them."""
        _check_missing(missing)
        model = self._with_axes(data)
        return model._with_levels(data, _Program(model, some).coded)

    def _array(self, column: Column, coded: bool) -> Any:
        if coded or column.text:
            if column.missing is not None:
                where = column.describe(tuple(np.argwhere(column.missing)[0]))
                raise DataError(f"{where}, so it has no level: drop or fill such rows")
            return column.codes(self._levels[column.name])
        if column.ragged:
            raise DataError(
                f"the rows of {column.name!r} differ in length, and a log_joint's data are never "
                "padded: pass separate columns in a dict, or write the model as a story"
            )
        if column.sparse:
            return sparse.BCOO.from_scipy_sparse(column.values)
        self._check_elements(column)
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

    def __init__(self, model: LogJoint, data: Dataset) -> None:
        super().__init__(model._layout(), model._log_prior)
        self.model, self.names, self.bare = model, data.names, data.bare
        self.reads: list[Read] = []
        self.texts: set[Any] = set()
        params = self.layout.tree(np.zeros(self.layout.count))
        with checks.tracing(model.name), recording_uses() as uses:
            jax.eval_shape(lambda p: self._discover(p, data), params)
        self.mixes = any(isinstance(family, Mixture | HiddenMarkov) for family, *_ in uses)
        self.coded = [name for name, coded in self.reads if coded or name in self.texts]
        self.forms = {name: _form(data[name]) for name, _ in self.reads}
        self.coding = self.model._coding(self.forms)

        arrays = [self.model._array(data[name], coded) for name, coded in self.reads]
        self._whole = jax.jit(self.call)
        with checks.tracing(model.name):
            self._jaxpr, result = jax.make_jaxpr(self._whole, return_shape=True)(params, arrays)
        self._tags = [frozenset({explain.PARAMETER})] * len(jax.tree.leaves(params)) + [
            frozenset({name})
            for (name, _), array in zip(self.reads, arrays, strict=True)
            for _ in jax.tree.leaves(array)
        ]
        tall = {name for name, form in self.forms.items() if form[0][1:] == (1,)}
        checks.reject_stray_axes(self._jaxpr, self._tags, tall)
        self.shape = self._checked_shape(result.shape)
        self.may_mix = graph.adds_densities(self._jaxpr)
        self.index_sources: list[graph.Tags] = []
        if graph.has_index_sites(self._jaxpr):
            jax.eval_shape(self.indices, arrays)

    def _discover(self, params: Any, data: Dataset) -> None:
        def read(name: Any, coded: bool) -> Any:
            column = data[name]
            if (name, coded) not in self.reads:
                self.reads.append((name, coded))
            if column.text:
                self.texts.add(name)
            if coded or column.text:
                self.model = self.model._with_levels(data, [name])
            array = self.model._array(column, coded)
            return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), array)

        try:
            self._call(params, read)
        finally:
            if self.reads and all(data[name].values.shape[:1] == (0,) for name, _ in self.reads):
                raise DataError(f"the data are empty: column {self.reads[0][0]!r} has no rows")

    def _call(self, params: Any, array: Callable[[Any, bool], Any]) -> Any:
        def read(name: Any, coded: bool) -> Any:
            values = array(name, coded)
            if coded or name not in self.texts:
                return values
            return Text(name, values, self.model._levels[name], name not in self.model._unordered)

        data = read(BARE, False) if self.bare else DataView(self.names, read)
        result = self.model._function(params, data)
        if not isinstance(result, jax.Array | np.ndarray | int | float):
            raise ModelError(
                f"{self.model.name} must return log-density terms, not {type(result).__name__}"
            )
        return jnp.asarray(result, float)

    def call(self, params: Any, arrays: list[Any]) -> jax.Array:
        """The user's function."""
        return self._call(params, lambda *read: arrays[self.reads.index(read)])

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

    def suits(self, data: Dataset) -> bool:
        """Whether these data have the columns and shapes that were traced."""
        same = data.names == self.names and data.bare == self.bare
        return same and all(_form(data[name]) == form for name, form in self.forms.items())

    def terms(self, params: Any, arrays: Any) -> jax.Array:
        return self._whole(params, arrays).reshape(-1)

    def indices(self, arrays: Any) -> list[graph.Site]:
        """Every index that comes from the data alone, with the length of its axis."""
        reader = graph.IndexReader(lambda tags: bool(tags) and tags <= self.forms.keys())
        params = self.layout.tree(jnp.zeros(self.layout.count))
        sites = reader.run(self._jaxpr, jax.tree.leaves((params, arrays)), self._tags)[1]
        self.index_sources = reader.sources
        return sites


@dataclass(frozen=True, eq=False)
class _Bound(Bound):
    def units(self) -> Units:
        if not self.program.shape:
            raise ModelError(
                f"this needs a term for each unit, but {self.model.name} returns one total: "
                "leave out the sum"
            )
        (count,), (part,) = self.program.shape, self.parts

        def labels(given: Any, what: str) -> np.ndarray:
            return self.data.per_row(given, what, count, "term").groups()

        return Units(
            [(range(count), part)], np.ones(count) if part.weights is None else part.weights, labels
        )

    def outcomes(self) -> list[Column]:
        return []

    def columns(self) -> list[Column]:
        return [self.data[name] for name in self.program.forms]

    def terms(self, params: Any) -> np.ndarray:
        terms = self.program.compiled(_Program.terms)(params, self.parts[0].arrays)
        return np.array(terms).reshape(self.program.shape)

    def explain(self, params: Any, *, edges_only: bool = False) -> None:
        arrays, weights, _ = self.parts[0]
        terms, columns = self.terms(params), self.columns()
        bad = ~np.isfinite(terms) & (True if weights is None else weights > 0)
        uses = explain.replay(self.program.call, params, arrays) if bad.any() else []
        explain.blame_uses(uses, columns, bad, edges_only=edges_only)
        if edges_only:
            return
        explain.blame_cells(columns, bad)
        explain.blame_arguments(uses)
        explain.blame_terms(self.model.name, terms, bad, columns)
