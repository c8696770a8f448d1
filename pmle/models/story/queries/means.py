"""A variable's mean in one row, in JAX, and what that mean depends on."""

import functools
from dataclasses import dataclass
from typing import Literal, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pmle.dist import traits
from pmle.errors import ModelError, suggestion
from pmle.models.pieces import gather, over_chunks
from pmle.models.problem import Part
from pmle.models.program import Graphs, shared
from pmle.models.story.elimination import Scope
from pmle.models.story.program import RowProgram
from pmle.models.story.queries.query import Query, QueryRow
from pmle.models.story.queries.summaries import Mixture, average
from pmle.models.story.replay import RecordedFamily, Replay
from pmle.models.story.trace import StoryTrace
from pmle.models.story.variables import Cells, column_of
from pmle.models.tracing import graph
from pmle.numerics.arrays import Params
from pmle.params.declarations import map_named

Kind = Literal["mean", "probabilities"]


@dataclass(frozen=True)
class Mean:
    """The mean of a variable, or the probability of each of its levels."""

    name: str
    kind: Kind
    parents: tuple[str, ...]
    """The covariates and variables that it reads. Those that only the spread reads are left out."""
    parameters: tuple[str, ...]
    """The parameters that it reads, other than through those variables."""
    known_ends: tuple[bool, bool]
    """Whether each end of its range follows from the covariates alone."""

    @classmethod
    def of(cls, trace: StoryTrace, name: str) -> Self:
        """What is predicted for this name."""
        names = [variable.name for variable in trace.variables.values() if variable.role != "add"]
        if name not in names:
            raise ModelError(f"the story has no variable {name!r}. {suggestion(name, names)}")
        variable, kind = trace.variables[name], "mean"
        # An outcome of 0 or 1 has the probability of 1 as its mean.
        if (variable.levelled or variable.categories) and trace.labels(name) != (0, 1):
            kind = "probabilities"
        analyse = functools.partial(cls._analysed, trace, name, kind)
        return shared(trace.key).get(("mean", name, kind), analyse)

    @classmethod
    def _analysed(cls, trace: StoryTrace, name: str, kind: Kind) -> Self:
        """Follow each parameter and column through the graph, as `StoryTrace` does for a term."""
        bare = cls(name, kind, (), (), (False, False))

        def outputs(graphs: Graphs, params: Params, cells: Cells) -> list[Array]:
            replay = Replay(trace.using(graphs), params, cells)
            return [bare._given_parents(replay), *bare._range(replay)]

        cells = trace.blank_cells()
        jaxpr = jax.make_jaxpr(outputs)(trace.graphs, trace.blank_params, cells)
        parameters = jax.tree.leaves(map_named(lambda name, _: name, trace.blank_params))
        tags = [graph.NOTHING] * len(jax.tree.leaves(trace.graphs))
        tags += [frozenset({("parameter", parameter)}) for parameter in parameters]
        tags += [frozenset({column_of(cell)}) for cell in sorted(cells)]
        read, low, high = graph.propagate(jaxpr, tags)
        covariates = read & set(trace.covariates)
        return cls(
            name,
            kind,
            tuple(
                other
                for other in (*dict.fromkeys(trace.covariates), *trace.variables)
                if other in read and other != name
            ),
            tuple(parameter for parameter in parameters if ("parameter", parameter) in read),
            (low <= covariates, high <= covariates),
        )

    def _given_parents(self, replay: Replay) -> Array:
        family, variable = replay.families[self.name], replay.trace.variables[self.name]
        if self.kind == "mean":
            return jnp.broadcast_to(family.mean(), variable.shape)
        values = jnp.array(variable.outcomes, float)[(...,) + (None,) * len(variable.shape)]
        logs = jax.vmap(family.log_prob, out_axes=-1)(values + jnp.zeros(variable.shape))
        return jnp.exp(logs)

    def _range(self, replay: Replay) -> list[Array]:
        family = replay.families[self.name]
        if self.kind == "probabilities":
            return [jnp.zeros(()), jnp.ones(())]
        ends = family.bounds() if isinstance(family, RecordedFamily) else traits.bounds(family)
        return [jnp.asarray(end, float) for end in ends]

    def _value(self, replay: Replay) -> Array:
        """The same for a variable that has a value in each component of a row's posterior."""
        value, outcomes = replay.outcomes[self.name], replay.trace.variables[self.name].outcomes
        return value if self.kind == "mean" else 1.0 * (value[..., None] == np.array(outcomes))

    def in_row(self, program: RowProgram, params: Params, row: QueryRow) -> Array:
        """Its value in one row, averaged over whatever the row leaves unknown."""
        name, plan = self.name, program.plan
        # A variable is itself summed or integrated over if the row shows something that follows it.
        function = self._value if name in plan.summed + plan.integrated else self._given_parents
        scope: Scope = (name,) if name in plan.summed else program.summed_parents(name)
        if not (scope or row["points"]):
            return function(program.replay(params, row["cells"]))
        mixture = Mixture(program, params, row, scope)
        means = average(mixture.weights, mixture.each(function))
        return jnp.where(jnp.isnan(mixture.weights).any(), jnp.nan, means)

    def in_rows(self, query: Query) -> np.ndarray:
        """Its value in each of a query's rows."""
        return query.each(_piece_means, self)

    def ranges(self, query: Query) -> list[np.ndarray]:
        """Its least and greatest possible values, in a shape that broadcasts against each row's."""
        compiled = query.rows.program.compiled(_piece_ranges, self)
        ends = gather(query.rows.pieces, functools.partial(compiled, query.params))
        pairs = zip(ends, self.known_ends, (-np.inf, np.inf), strict=True)
        return [np.where(known, end[query.asking], far) for end, known, far in pairs]


def _piece_means(program: RowProgram, mean: Mean, params: Params, part: Part) -> Array:
    return over_chunks(jax.vmap(functools.partial(mean.in_row, program, params)), part)


def _piece_ranges(program: RowProgram, mean: Mean, params: Params, part: Part) -> list[Array]:
    return over_chunks(jax.vmap(lambda cells: mean._range(program.replay(params, cells))), part)
