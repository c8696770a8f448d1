"""Evaluate a recorded story on one row's cells, one variable after another.

Each variable's family is computed from the values of those before it, without running the user's
function again. A subclass can therefore choose each value as it goes, which is how sampling works.
"""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pmle.dist import Distribution, observed
from pmle.dist.observed import PooledCounts, SparseRow
from pmle.dist.support import SIMPLEX, Support
from pmle.errors import ModelError
from pmle.models.story import coordinates
from pmle.models.story.variables import Cells, Variable, key
from pmle.models.tracing.reading import Input
from pmle.numerics.arrays import Params, PyTree

if TYPE_CHECKING:
    from pmle.models.story.trace import StoryTrace


class RecordedFamily:
    """The stand-in for a family that is not built in. Its methods run parts of the story's graph.

    They have the names that `Distribution` uses, so that `pmle.dist.observed` can take either.
    """

    def __init__(self, variable: Variable, call: Callable[..., PyTree]) -> None:
        self._variable, self._call = variable, call
        self.event_shape = variable.shape[len(variable.shape) - variable.event_ndim :]

    @functools.cached_property
    def support(self) -> Support | None:
        """The range of a continuous variable."""
        if self._variable.on_simplex:
            return SIMPLEX
        return Support(*self.bounds()) if self._variable.coordinates else None

    def bounds(self) -> tuple[Array, Array]:
        """The ends of each element's range."""
        return self._call("bounds")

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
        """One value, in the shape with which the variable was recorded."""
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

    def __init__(self, trace: "StoryTrace", params: Params, cells: Cells) -> None:
        self.trace, self.params, self.cells = trace, params, cells
        self.families: dict[str, Distribution | RecordedFamily] = {}
        self.declared: dict[str, Distribution | None] = {}
        """Each family as the story made it, or None if it comes from another library."""
        self.flags: dict[str, Array | None] = {}
        """Whether each variable is right-censored, or None if it never is."""
        self.outcomes: dict[str, Array] = {}
        self._terms: dict[str, Array] = {}
        self._inputs = {
            wanted: self._input(wanted, like) for wanted, like in trace.graph_inputs.items()
        }
        for name, variable in trace.variables.items():
            if variable.role == "add":
                self._terms[name] = self._call(name, "term")
                continue
            family, self.flags[name] = self._call(name, "declared")
            self.declared[name] = family
            if not variable.builtin:
                family = RecordedFamily(variable, functools.partial(self._call, name))
            self.families[name] = family
            self.outcomes[name] = self._inputs[Input(name, "value")] = self.outcome(variable)

    def _input(self, wanted: Input, like: jax.ShapeDtypeStruct) -> PyTree:
        """An input of the graph. A method's other arguments are zeros until it is called."""
        if wanted.part not in ("value", "code"):
            return np.zeros(like.shape, like.dtype)
        cell = self.cells.get(key(wanted.column, wanted.part))
        if isinstance(cell, PooledCounts):
            return cell.mean  # Nothing depends on a pooled draw, so only its shape matters.
        return cell.dense(like.shape[0]) if isinstance(cell, SparseRow) else cell

    def _call(self, name: str, method: str, **arguments: Array) -> PyTree:
        """One output of the graph, at the values so far and with these inputs of the variable."""
        if (name, method) in self.trace.failures:
            raise ModelError(self.trace.failures[name, method])
        inputs = dict(self._inputs)
        for part, value in arguments.items():
            wanted = Input(name, part)
            inputs[wanted] = jnp.broadcast_to(value, self.trace.graph_inputs[wanted].shape)
        return self.trace.graphs.function.part(name, method)(self.params, list(inputs.values()))

    def outcome(self, variable: Variable) -> Array:
        """The variable's value. A continuous latent's is computed from its coordinates."""
        name, cells = variable.name, self.cells
        if key(name, "centre") in cells:
            return coordinates.centre(self.families[name], variable.shape)
        if (point := cells.get(key(name, "coordinates"))) is None:
            return self._inputs[Input(name, "value")]
        value, term = coordinates.place(self.families[name], point, variable.shape)
        if key(name, "free") in cells:
            # Where nothing depends on the latent, its integral must be 1. Quadrature gives exactly
            # that for a standard normal, and only approximately for the latent's true density.
            term = jnp.where(cells[key(name, "free")], coordinates.standard_density(point), term)
        self._terms[name] = jnp.where(cells.get(key(name, "seen"), True), term, 0.0)
        return value

    def left(self, carry: str) -> Array:
        """The value that the row leaves in a carry."""
        return self._call(carry, "left")

    def term(self, name: str) -> Array:
        """A variable's term of the row's log-likelihood."""
        if name in self._terms:
            return self._terms[name]
        variable, family = self.trace.variables[name], self.families[name]
        value, seen, upper = (
            self.cells.get(key(name, part)) for part in ("value", "seen", "upper")
        )
        if isinstance(value, PooledCounts):
            return observed.pooled_term(family, value)
        if isinstance(value, SparseRow):
            return observed.sparse_term(family, value, variable.shape[0])
        flag = self.flags[name] if variable.censored else None
        return observed.term(family, self.outcomes[name], seen, flag, upper)
