"""A story as a JAX function from one row's cells to its log-likelihood.

Each term of the story becomes a factor: a table of its values over the summed variables that it
depends on. Variable elimination then sums the product of the factors over those variables.
"""

import functools
import itertools
import math
from collections.abc import Callable, Mapping
from typing import Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from pmle.dist.observed import SparseRow
from pmle.models import linearity
from pmle.models.pieces import over_chunks
from pmle.models.problem import Part
from pmle.models.program import Graphs, Program
from pmle.models.story import elimination
from pmle.models.story.elimination import Factor, Scope
from pmle.models.story.packed.inputs import Plan
from pmle.models.story.replay import Replay
from pmle.models.story.sequence import recursion
from pmle.models.story.trace import StoryTrace
from pmle.models.story.variables import Cells, column_of, key
from pmle.models.tracing import graph, modes
from pmle.numerics.arrays import Params, PyTree
from pmle.numerics.graphs import scalars

Result = TypeVar("Result")
"""A pytree of arrays, which a mapping function returns with more leading axes."""
Indices = tuple[list[graph.Site], list[graph.Tags]]
"""Each index that a story takes from the data, with its axis's length; and the columns behind."""


class RowProgram(Program):
    """A traced story, with a plan of which variables are read and which are summed over."""

    def __init__(self, trace: StoryTrace, plan: Plan) -> None:
        super().__init__(trace.layout, trace.graphs, (trace.key, plan))
        self.trace, self.plan = trace, plan
        variables = trace.variables
        self.sizes = {name: variables[name].value_count for name in plan.summed}
        self._continuous = [name for name in plan.integrated if not variables[name].discrete]
        held = (cell for cell in plan.cells if cell.startswith(("centre:", "coordinates:")))
        self._continuous += map(column_of, held)
        self.scopes: dict[str, Scope] = {
            name: self.summed_parents(name) + (name,) * (name in self.sizes) for name in plan.terms
        }
        self.order, work = elimination.schedule(list(self.scopes.values()), self.sizes)
        self.states = math.prod(self.sizes[name] for name in plan.links.chain)
        """How many states the hidden chain has."""
        self.cost = work + sum(
            math.prod(self.sizes[v] for v in scope)
            * (1 if variables[name].sparse else math.prod(variables[name].shape))
            for name, scope in self.scopes.items()
        )
        """About how many numbers one row's computation holds, which sets the size of a chunk."""
        read = [name for name in trace.covariates if name in trace.present]
        self.cost += sum(math.prod(trace.forms[name].shape) for name in read)
        blanks = trace.blank_cells() if plan.links else {}
        self.cost += sum(blanks[key(carry, "value")].size for carry in plan.links.carries)
        self.cost, self.effort = self.cost * self.states, self.states
        self.loops = bool(plan.links.chain or recursion.stages(trace, plan.links)[1])
        never_seen = any(key(name, "value") not in plan.cells for name in plan.summed)
        self.mixes = trace.mixes or never_seen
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

    def modes_of_terms(self) -> modes.Modes:
        carries = set(self.trace.carries) - self.trace.settled_carries()
        return modes.of_graph(self.trace.jaxpr, self.trace.moving({*self._continuous, *carries}))

    def is_linear(self) -> bool:
        if self.is_extended:
            return False
        return self.shared.get(("linear", self.has_prior), self._has_glm_draws)

    def _has_glm_draws(self) -> bool:
        function, variables = self.graphs.function, self.trace.variables
        if not set(self.plan.links.carries) <= self.trace.settled_carries():
            return False
        inputs = [linearity.CONSTANT] * len(function.constants)
        inputs += linearity.of_parameters(self.layout)
        for wanted, like in self.trace.graph_inputs.items():
            form = linearity.effect() if wanted.column in self._continuous else linearity.DATA
            inputs += [form] * len(jax.tree.leaves(like))
        outputs = linearity.forms(function.structure.jaxpr, inputs)
        for name, results in jax.tree.unflatten(function.structure.results, outputs).items():
            if name not in variables:  # It is a carry, which is as good as a covariate.
                continue
            if not variables[name].builtin:
                if linearity.Is.TERM not in results.get("term", results.get("log_prob")).flags:
                    return False
                continue
            family = results["declared"][0]
            is_plain = variables[name].role == "draw" and not self.mixes
            conflicts = is_plain and linearity.may_conflict(family, has_prior=self.has_prior)
            if conflicts or not linearity.suits_glm(family):
                return False
        return True

    def summed_parents(self, name: str) -> Scope:
        """The summed variables that a variable depends on, directly or by continuous latents."""
        found: list[str] = []
        for parent in self.trace.all_parents(name):
            found += self.summed_parents(parent) if parent in self._continuous else [parent]
        return tuple(parent for parent in dict.fromkeys(found) if parent in self.sizes)

    def values_of(self, name: str) -> np.ndarray:
        """Every value of a finite variable, along axis 0."""
        variable = self.trace.variables[name]
        every = itertools.product(variable.outcomes or (), repeat=math.prod(variable.shape))
        return np.array(list(every), float).reshape((-1, *variable.shape))

    def complete(self, cells: Cells) -> Cells:
        """A row's cells, with zeros for those that it lacks and does not need."""
        blank: PyTree = self.trace.blank_cells()
        for name in self._continuous:
            blank[key(name, "coordinates")] = np.zeros(self.trace.variables[name].coordinates)
        # `over_chunks` adds the weights under an empty name, and they are not a cell.
        return blank | {cell: value for cell, value in cells.items() if cell}

    def replay(self, params: Params, cells: Cells) -> Replay:
        """The story's run on one row's cells."""
        return Replay(self.trace, params, self.complete(cells))

    def tabulate(self, scope: Scope, function: Callable[[Cells], Result], cells: Cells) -> Result:
        """`function(cells)` at every joint value of the scope, with a leading axis a variable."""
        value_cells = [key(name, "value") for name in scope]

        def at(*values: PyTree) -> Result:
            return function(cells | dict(zip(value_cells, values, strict=True)))

        for axis in reversed(range(len(scope))):
            at = jax.vmap(at, tuple(0 if k == axis else None for k in range(len(scope))))
        return at(*map(self.values_of, scope))

    def factors(self, params: Params, cells: Cells) -> list[Factor]:
        """One factor for each term.

        The story is replayed once into a graph, and each factor evaluates only the part of that
        graph which its term needs.
        """
        cells = self.complete(cells)

        def terms(params: Params, cells: Cells) -> list[Array]:
            replay = Replay(self.trace, params, cells)
            return [replay.term(name) for name in self.plan.terms]

        jaxpr = jax.make_jaxpr(terms)(params, cells)
        factors = []
        for k, (name, scope) in enumerate(self.scopes.items()):
            term = graph.output(
                jaxpr, k, scalars.evaluate if self.plan.links else jax.core.eval_jaxpr
            )
            if (given := cells.get(key(name, "given"))) is not None:
                term = functools.partial(_unless, given, term)
            table = self.tabulate(scope, functools.partial(term, params), cells)
            if name in self.sizes and key(name, "value") in self.plan.cells:
                table = jnp.where(self._evidence(name, cells), table, -jnp.inf)
            elif name in self.sizes and (seen := cells.get(key(name, "seen"))) is not None:
                # A masked variable has the term 0 at every value. Keeping one makes it sum to 1.
                table = jnp.where(seen | (np.arange(self.sizes[name]) == 0), table, -jnp.inf)
            factors.append(Factor(scope, jnp.asarray(table)))
        return factors

    def _evidence(self, name: str, cells: Cells) -> Array:
        """Which values of a summed variable agree with what the row shows of it."""
        free = cells.get(key(name, "free"), False)
        agrees = (self.values_of(name) == cells[key(name, "value")]) | free
        return agrees.reshape(len(agrees), -1).all(axis=1)

    def row_term(self, params: Params, cells: Cells) -> Array:
        """The log-likelihood of one row."""
        return elimination.eliminate(self.factors(params, cells), self.order)

    def row_table(self, params: Params, cells: Cells, keep: Scope) -> Array:
        """The log joint density of what one row shows and each value of the variables `keep`."""
        order, _ = elimination.schedule(list(self.scopes.values()), self.sizes, keep)
        return elimination.eliminate(self.factors(params, cells), order, keep)

    def terms(self, params: Params, arrays: PyTree) -> Array:
        if not self.plan.links:
            return self.traced_once(RowProgram._row_terms)(params, arrays)
        # Implicit derivatives pay for the Hessian of carries and the gradient of a chain, but are
        # slow to compile within an integral.
        pays = bool(self.plan.links.chain) == (self.highest_derivative == 1)
        implicit = pays and not self.plan.integrated and self.has_hessian
        return self.traced_once(recursion.terms, implicit)(params, arrays).ravel()

    def _row_terms(self, params: Params, arrays: Cells) -> Array:
        return jax.vmap(self.row_term, (None, 0))(params, arrays)

    def piece_terms(self, params: Params, part: Part) -> Array:
        """The log-likelihood of each row of a piece."""
        terms = functools.partial(self.terms, params)
        if self.plan.links:
            stacked = part.chunks is not None
            return (jax.lax.map(terms, part.arrays) if stacked else terms(part.arrays)).ravel()
        return over_chunks(terms, part)

    # JAX clamps an index that is out of range, which would give a wrong answer in silence. The
    # methods below compute the indices that come from the data, so that they can be checked first.

    def indices(self, cells: Mapping[str, ArrayLike], known: set[str]) -> Indices:
        """The indices in one row that depend on the `known` columns alone."""
        trace = self.trace
        dense = {cell: value for cell, value in cells.items() if not isinstance(value, SparseRow)}
        arguments = trace.arguments(trace.blank_params, {**trace.blank_cells(), **dense})
        reader = graph.IndexReader(lambda tags: bool(tags) and tags <= known)
        _, sites = reader.run(trace.jaxpr, arguments, trace.tags)
        return [(i, jnp.broadcast_to(size, i.shape)) for i, size in sites], reader.sources

    def _row_indices(self, cells: Cells) -> Indices:
        """The indices in one row, with the unseen finite variables at their least and greatest."""
        unseen = (*self.plan.summed, *self.plan.integrated)
        finite = [name for name in unseen if name not in self._continuous]
        known = {*map(column_of, self.plan.cells), *finite} - set(self._continuous)
        sites: list[graph.Site] = []
        sources: list[graph.Tags] = []
        for end in (0, -1) if finite else (0,):
            extremes = {key(name, "value"): self.values_of(name)[end] for name in finite}
            new_sites, new_sources = self.indices(cells | extremes, known)
            sites, sources = sites + new_sites, sources + new_sources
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

        # Row by row, a constant index stays a scalar. XLA takes seconds to fold a column of them.
        def of_row(cells: Cells) -> Array:
            sites = self._row_indices(cells)[0]
            return jnp.array([((index >= 0) & (index < size)).all() for index, size in sites]).all()

        return over_chunks(jax.vmap(of_row), part).all()


def _unless(given: Array, term: Callable[..., Array], *arguments: PyTree) -> Array:
    """A term, or 0 if it is `given`. Such a term may be NaN, and so may its derivatives."""

    def guarded(value: ArrayLike) -> ArrayLike:
        moves = isinstance(value, jax.core.Tracer) and jnp.issubdtype(value.dtype, float)
        return jnp.where(given, jax.lax.stop_gradient(value), value) if moves else value

    return jnp.where(given, 0.0, term(*jax.tree.map(guarded, arguments)))
