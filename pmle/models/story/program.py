"""A story as a JAX function from one row's cells to its log-likelihood."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pmle.dist.observed import SparseRow
from pmle.models.pieces import over_chunks
from pmle.models.problem import Part
from pmle.models.program import Graphs, Program
from pmle.models.story import elimination
from pmle.models.story.elimination import Factor, Scope
from pmle.models.story.inputs import Plan
from pmle.models.story.replay import Replay
from pmle.models.story.trace import StoryTrace
from pmle.models.story.variables import column_of, key
from pmle.models.tracing import graph


class RowProgram(Program):
    """A trace with a plan: which variables are read from cells and which are summed over."""

    def __init__(self, trace: StoryTrace, plan: Plan) -> None:
        super().__init__(trace.layout, trace.graphs, (trace.key, plan))
        self.trace, self.plan = trace, plan
        variables = trace.variables
        self.sizes = {name: variables[name].value_count for name in plan.summed}
        self._continuous = [name for name in plan.integrated if not variables[name].discrete]
        self.scopes: dict[str, Scope] = {
            name: self.summed_above(name) + (name,) * (name in self.sizes) for name in plan.terms
        }
        self.order, work = elimination.schedule(list(self.scopes.values()), self.sizes)
        self.cost = work + sum(
            math.prod(self.sizes[v] for v in scope)
            * (1 if variables[name].sparse else math.prod(variables[name].shape))
            for name, scope in self.scopes.items()
        )
        dense = [name for name, _ in trace.reads if name in trace.present]
        self.cost += sum(math.prod(trace.forms[name].shape) for name in dense)
        self.mixes = trace.mixes or any(
            key(name, "value") not in plan.cells for name in plan.summed
        )
        self.by_hand = any(variable.role == "add" for variable in variables.values())
        self.may_mix = any(key(name, "free") in plan.cells for name in plan.summed) or (
            self.by_hand and graph.adds_densities(trace.jaxpr)
        )
        self.index_sources = self.shared.get("index sources", self._index_sources)
        """The columns behind each index that the story takes from the data."""

    def using(self, graphs: Graphs) -> Self:
        other = super().using(graphs)
        other.trace = self.trace.using(graphs)
        return other

    def summed_above(self, name: str) -> Scope:
        """The summed variables that a variable depends on, through continuous latents too."""
        found: list[str] = []
        for parent in (*self.trace.parents[name], *self.trace.flag_parents[name]):
            found += self.summed_above(parent) if parent in self._continuous else [parent]
        return tuple(own for own in dict.fromkeys(found) if own in self.sizes)

    def options(self, name: str) -> np.ndarray:
        """Every value of a finite variable, along axis 0."""
        variable = self.trace.variables[name]
        every = itertools.product(variable.outcomes or (), repeat=math.prod(variable.shape))
        return np.array(list(every), float).reshape((-1, *variable.shape))

    def complete(self, cells: dict[str, Any]) -> dict[str, Any]:
        """A row's cells, with stand-ins for what it lacks and nothing depends on."""
        blank = self.trace.blank_cells()
        for name in self._continuous:
            blank[key(name, "coordinates")] = np.zeros(self.trace.variables[name].coordinates)
        return blank | {cell: value for cell, value in cells.items() if cell}

    def over(
        self, scope: Scope, function: Callable[[dict[str, Any]], Any], cells: dict[str, Any]
    ) -> Any:
        """`function(cells)` at every joint value of the scope, with a leading axis for each."""

        def at(*values: Any) -> Any:
            return function(
                cells
                | {key(name, "value"): value for name, value in zip(scope, values, strict=True)}
            )

        for axis in reversed(range(len(scope))):
            at = jax.vmap(at, tuple(0 if k == axis else None for k in range(len(scope))))
        return at(*map(self.options, scope))

    def factors(self, params: Any, cells: dict[str, Any]) -> list[Factor]:
        """One factor for each term. The story is traced once, and each takes its own slice."""
        cells = self.complete(cells)

        def terms(params: Any, cells: dict[str, Any]) -> list[Array]:
            replay = Replay(self.trace, params, cells)
            return [replay.term(name) for name in self.plan.terms]

        jaxpr = jax.make_jaxpr(terms)(params, cells)
        factors = []
        for k, (name, scope) in enumerate(self.scopes.items()):
            table = self.over(scope, functools.partial(graph.output(jaxpr, k), params), cells)
            if name in self.sizes and key(name, "value") in self.plan.cells:
                table = jnp.where(self._agrees(name, cells), table, -jnp.inf)
            elif name in self.sizes and (seen := cells.get(key(name, "seen"))) is not None:
                table = jnp.where(seen | (np.arange(self.sizes[name]) == 0), table, -jnp.inf)
            factors.append(Factor(scope, jnp.asarray(table)))
        return factors

    def _agrees(self, name: str, cells: dict[str, Any]) -> Array:
        """Which values of a summed variable agree with what the row shows of it."""
        same = (self.options(name) == cells[key(name, "value")]) | cells.get(
            key(name, "free"), False
        )
        return same.reshape(len(same), -1).all(axis=1)

    def row_term(self, params: Any, cells: dict[str, Any]) -> Array:
        """The log-likelihood of one row."""
        return elimination.eliminate(self.factors(params, cells), self.order)

    def row_table(self, params: Any, cells: dict[str, Any], keep: Scope) -> Array:
        """The log joint of what one row shows and each value of the summed variables `keep`."""
        order, _ = elimination.schedule(list(self.scopes.values()), self.sizes, keep)
        return elimination.eliminate(self.factors(params, cells), order, keep)

    def terms(self, params: Any, arrays: Any) -> Array:
        return self.traced_once(RowProgram._row_terms)(params, arrays)

    def _row_terms(self, params: Any, arrays: Any) -> Array:
        return jax.vmap(self.row_term, (None, 0))(params, arrays)

    def piece_terms(self, params: Any, part: Part) -> Array:
        """The log-likelihood of each row of a piece."""
        return over_chunks(functools.partial(self.terms, params), part)

    def indices(
        self, cells: dict[str, Any], known: set[str]
    ) -> tuple[list[graph.Site], list[graph.Tags]]:
        """The indices in one row that depend on the `known` columns alone, and on which."""
        trace = self.trace
        dense = trace.blank_cells()
        dense |= {c: cells[c] for c in dense if c in cells and not isinstance(cells[c], SparseRow)}
        reader = graph.IndexReader(lambda tags: bool(tags) and tags <= known)
        _, sites = reader.run(trace.jaxpr, trace.arguments(trace.params, dense), trace.tags)
        return [(i, jnp.broadcast_to(n, i.shape)) for i, n in sites], reader.sources

    def _row_indices(self, cells: dict[str, Any]) -> tuple[list[graph.Site], list[graph.Tags]]:
        """The indices in one row, at both ends of what is summed over."""
        finite = [
            name for name in (*self.sizes, *self.plan.integrated) if name not in self._continuous
        ]
        known = {*map(column_of, self.plan.cells), *finite} - set(self._continuous)
        sites: list[graph.Site] = []
        sources: list[graph.Tags] = []
        for end in (0, -1) if finite else (0,):
            ends = {key(name, "value"): self.options(name)[end] for name in finite}
            own, tags = self.indices(cells | ends, known)
            sites, sources = sites + own, sources + tags
        return sites, sources

    def _index_sources(self) -> list[graph.Tags]:
        sources: list[graph.Tags] = []
        if graph.has_index_sites(self.trace.jaxpr):
            jax.eval_shape(
                lambda cells: sources.extend(self._row_indices(cells)[1]), self.trace.blank_cells()
            )
        return sources

    def piece_indices(self, part: Part) -> list[graph.Site]:
        """Each row's indices, with the lengths of their axes."""
        return over_chunks(jax.vmap(lambda cells: self._row_indices(cells)[0]), part)

    def piece_in_range(self, part: Part) -> Array:
        """Whether all the indices of a piece are in range."""
        return jnp.array([((i >= 0) & (i < n)).all() for i, n in self.piece_indices(part)]).all()
