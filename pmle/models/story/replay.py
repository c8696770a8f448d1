"""Play a recorded story back, one variable after another, on one row's cells."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pmle.dist import Distribution, observed
from pmle.dist.observed import SparseRow
from pmle.dist.support import SIMPLEX, Support
from pmle.errors import ModelError
from pmle.models.story import coordinates
from pmle.models.story.variables import Variable, key
from pmle.models.tracing.reading import Input
from pmle.models.tracing.traced import Traced


class RecordedFamily:
    """A user's family, or another library's, whose methods are parts of the story's graph."""

    _support_ndim = 0

    def __init__(self, variable: Variable, call: Callable[..., Any]) -> None:
        self._variable, self._call = variable, call
        self.event_shape = variable.shape[len(variable.shape) - variable.event_ndim :]

    @functools.cached_property
    def support(self) -> Support | None:
        """The range of a continuous variable."""
        if self._variable.on_simplex:
            return SIMPLEX
        return Support(*self._call("bounds")) if self._variable.coordinates else None

    def log_prob(self, x: Array) -> Array:
        """The log density or mass at x."""
        return self._call("log_prob", value=x)

    def log_sf(self, x: Array) -> Array:
        """log P(X > x)."""
        return self._call("log_sf", value=x)

    def log_prob_between(self, a: Array, b: Array) -> Array:
        """log P(a <= X <= b)."""
        return self._call("log_prob_between", value=a, upper=b)

    def sample(self, key: Array, _: tuple[int, ...]) -> Array:
        """One value of the variable."""
        return self._call("sample", key=jax.random.key_data(key))

    def mean(self) -> Array:
        """E[X]."""
        return self._call("mean")

    def variance(self) -> Array:
        """Var[X]."""
        return self._call("variance")

    def _log_tails(self, x: Array) -> tuple[Array, Array]:
        return self._call("_log_tails", value=x)

    def _log_prob_partial(self, x: Array, seen: Array) -> Array:
        return self._call("_log_prob_partial", value=x, seen=seen)


class Replay:
    """One run of a story on a row's cells. It keeps each variable's family, flag and value."""

    def __init__(self, trace: Any, params: Any, cells: dict[str, Any]) -> None:
        self.trace, self.params, self.cells = trace, params, cells
        self.families: dict[str, Any] = {}
        self.arguments: dict[str, Distribution | None] = {}
        """Each family as the story made it, if it is a `Distribution`."""
        self.flags: dict[str, Array | None] = {}
        self.outcomes: dict[str, Array] = {}
        self._terms: dict[str, Array] = {}
        self._values: dict[Input, Any] = {
            wanted: _dense(cells.get(key(wanted.column, wanted.part)), like)
            if wanted.part in ("value", "code")
            else np.zeros(like.shape, like.dtype)
            for wanted, like in trace.graph_inputs.items()
        }
        for name, variable in trace.variables.items():
            if variable.role == "add":
                self._terms[name] = self._call(name, "term")
                continue
            self.arguments[name], self.flags[name] = self._call(name, "declared")
            family: Any = self.arguments[name]
            if not variable.builtin:
                family = RecordedFamily(variable, functools.partial(self._call, name))
            self.families[name] = family
            self.outcomes[name] = self._values[Input(name, "value")] = self.outcome(variable)

    def _call(self, name: str, result: str, **given: Array) -> Any:
        """One result of the graph, at the values so far and with any inputs given anew."""
        if (name, result) in self.trace.failures:
            raise ModelError(self.trace.failures[name, result])
        values = dict(self._values)
        for part, value in given.items():
            wanted = Input(name, part)
            values[wanted] = jnp.broadcast_to(value, self.trace.graph_inputs[wanted].shape)
        traced: Traced = self.trace.graphs.function
        return traced.part(name, result)(self.params, list(values.values()))

    def outcome(self, variable: Variable) -> Array:
        """The variable's value: its cell, or the value at its coordinates if it has those."""
        name, cells = variable.name, self.cells
        if (point := cells.get(key(name, "coordinates"))) is None:
            return self._values[Input(name, "value")]
        value, term = coordinates.place(self.families[name], point, variable.shape)
        if key(name, "free") in cells:  # nothing depends on it here, so it must integrate to 1
            term = jnp.where(cells[key(name, "free")], coordinates.standard_density(point), term)
        self._terms[name] = jnp.where(cells.get(key(name, "seen"), True), term, 0.0)
        return value

    def term(self, name: str) -> Array:
        """A variable's share of the row's log-likelihood."""
        if name in self._terms:
            return self._terms[name]
        variable, family = self.trace.variables[name], self.families[name]
        value, seen, upper = (
            self.cells.get(key(name, part)) for part in ("value", "seen", "upper")
        )
        if isinstance(value, SparseRow):
            return observed.sparse_term(family, value, variable.shape[0])
        flag = self.flags[name] if variable.censored else None
        return observed.term(family, self.outcomes[name], seen, flag, upper)


def _dense(cell: Any, like: jax.ShapeDtypeStruct) -> Any:
    return cell.dense(like.shape[0]) if isinstance(cell, SparseRow) else cell
