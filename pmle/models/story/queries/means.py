"""A variable's mean in one row, in JAX, and what that mean depends on."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from pmle.dist import traits
from pmle.models.definition import Labels
from pmle.models.pieces import gather, over_chunks
from pmle.models.problem import Part
from pmle.models.program import Graphs, shared
from pmle.models.story.elimination import Scope
from pmle.models.story.program import RowProgram
from pmle.models.story.queries.query import Query, QueryRow
from pmle.models.story.queries.summaries import Mixture, average
from pmle.models.story.replay import RecordedFamily, Replay
from pmle.models.story.trace import StoryTrace
from pmle.models.story.variables import FIRST, Cells, column_of, key
from pmle.models.tracing import graph
from pmle.numerics.arrays import Params
from pmle.numerics.logspace import log_softmax

Kind = Literal["mean", "probabilities"]
_PARAMETER, _COORDINATE = object(), object()
"""The tags of all the parameters, and of all the latents' coordinates. A column's is its name."""


@dataclass(frozen=True)
class Mean:
    """The mean of a variable, or the probability of each of its levels."""

    name: str
    kind: Kind
    parents: tuple[str, ...] = ()
    """The covariates and variables that it reads. Those that only the spread reads are left out."""
    known_ends: tuple[bool, bool] = (False, False)
    """Whether each end of its range follows from the covariates alone."""
    affine: bool = False
    """Whether it is affine in the coordinates of the continuous latents."""

    @classmethod
    def of(cls, trace: StoryTrace, name: str) -> Self:
        """What is predicted for a variable."""
        variable = trace.variables[name]
        # An outcome of 0 or 1 has the probability of 1 as its mean.
        labelled = (variable.levelled or variable.categories) and trace.labels(name) != (0, 1)
        bare = cls(name, "probabilities" if labelled else "mean")
        return shared(trace.key).get(bare, functools.partial(bare._analysed, trace))

    def _analysed(self, trace: StoryTrace) -> Self:
        def outputs(run: Callable[[Cells], Replay], point: Cells) -> list[ArrayLike]:
            def at(point: Cells) -> Array:
                return self._given_parents(run(point))

            slope = jax.jvp(at, (point,), (jax.tree.map(jnp.ones_like, point),))[1] if point else 0
            replay = run({})
            return [self._given_parents(replay), *self._range(replay), slope]

        read, low, high, of_slope = _sources(trace, outputs)
        covariates = dict.fromkeys(trace.covariates)
        names = (*covariates, *trace.variables, FIRST, *trace.carries)
        parents = tuple(n for n in names if n in read and n != self.name)
        known_ends = low <= covariates.keys(), high <= covariates.keys()
        return type(self)(self.name, self.kind, parents, known_ends, _COORDINATE not in of_slope)

    def _given_parents(self, replay: Replay) -> Array:
        family, variable = replay.families[self.name], replay.trace.variables[self.name]
        if self.kind == "mean":
            return jnp.broadcast_to(family.mean(), variable.shape).astype(float)
        values = jnp.array(variable.outcomes, float)[(...,) + (None,) * len(variable.shape)]
        logs = jax.vmap(family.log_prob, out_axes=-1)(values + jnp.zeros(variable.shape))
        return jnp.exp(logs)

    def _range(self, replay: Replay) -> list[Array]:
        family, variable = replay.families[self.name], replay.trace.variables[self.name]
        if self.kind == "probabilities":
            shape = (*variable.shape, len(variable.outcomes or ()))
            return [jnp.zeros(shape), jnp.ones(shape)]
        ends = family.bounds() if isinstance(family, RecordedFamily) else traits.bounds(family)
        return [jnp.full(variable.shape, end, float) for end in ends]

    def _value(self, replay: Replay) -> Array:
        """The same for a variable that has a value in each component of a row's posterior."""
        value, outcomes = replay.outcomes[self.name], replay.trace.variables[self.name].outcomes
        return value if self.kind == "mean" else 1.0 * (value[..., None] == np.array(outcomes))

    def _components(self, program: RowProgram, params: Params, row: QueryRow) -> list[Array]:
        """The probability of each value of what the row leaves unknown, and the mean given it."""
        name, plan = self.name, program.plan
        # A variable is itself summed or integrated over if the row shows something that follows it.
        function = self._value if name in plan.summed + plan.integrated else self._given_parents
        scope: Scope = (name,) if name in plan.summed else program.summed_parents(name)
        if scope:
            mixture = Mixture(program, params, row, scope)
            return [mixture.weights, mixture.each(function)]

        def at(point: Cells) -> Array:
            return function(program.replay(params, row["cells"] | point))

        if not row["points"]:
            return [jnp.ones(1), at({})[None]]
        return [jnp.exp(log_softmax(row["log_weights"])), jax.vmap(at)(row["points"])]

    def in_row(self, program: RowProgram, params: Params, row: QueryRow) -> Array:
        """Its value in one row, or NaN if the row is impossible."""
        weights, means = self._components(program, params, row)
        return jnp.where(jnp.isnan(weights).any(), jnp.nan, average(weights, means))

    def in_rows(self, query: Query) -> np.ndarray:
        """Its value in each of a query's rows."""
        return query.each(_piece_means, self)

    def with_variance(self, query: Query) -> list[np.ndarray]:
        """The same, and its variance over what each row leaves unknown."""
        return query.each(_piece_moments, self)

    def is_affine(self, query: Query) -> bool:
        """Whether its value at the mean of each row's points is its mean over them."""
        plan, variables = query.rows.program.plan, query.trace.variables
        latents = [variables[name] for name in plan.integrated if name != self.name]
        plain = [v for v in latents if v.role == "latent" and v.coordinates]
        return self.affine and not plan.summed and len(plain) == len(plan.integrated)

    def axes(self, trace: StoryTrace) -> tuple[Labels, ...]:
        """The labels along each axis of its value in one row."""
        shape, elements = trace.variables[self.name].shape, trace.model.elements.get(self.name)
        axes = (elements,) if elements else tuple(tuple(range(size)) for size in shape)
        return axes if self.kind == "mean" else (*axes, trace.labels(self.name))

    def ranges(self, query: Query) -> list[np.ndarray]:
        """Its least and greatest possible values in each of a query's rows."""
        compiled = query.rows.program.compiled(_piece_ranges, self)
        ends = gather(query.rows.pieces, functools.partial(compiled, query.params))
        pairs = zip(ends, self.known_ends, (-np.inf, np.inf), strict=True)
        return [np.where(known, end[query.asking], far) for end, known, far in pairs]


def _sources(
    trace: StoryTrace, outputs: Callable[[Callable[[Cells], Replay], Cells], list[ArrayLike]]
) -> list[graph.Tags]:
    """What each of some outputs of one row depends on, as `StoryTrace` finds that for a term.

    `outputs` takes what runs the story with some more cells, and the cells of latents' coordinates.
    """

    def traced(graphs: Graphs, params: Params, cells: Cells, point: Cells) -> list[ArrayLike]:
        return outputs(lambda more: Replay(trace.using(graphs), params, cells | more), point)

    cells, latents = (
        trace.blank_cells(),
        (v for v in trace.variables.values() if v.role == "latent"),
    )
    point = {key(v.name, "coordinates"): np.zeros(v.coordinates) for v in latents if v.coordinates}
    jaxpr = jax.make_jaxpr(traced)(trace.graphs, trace.blank_params, cells, point)
    tags = [graph.NOTHING] * len(jax.tree.leaves(trace.graphs))
    tags += [frozenset({_PARAMETER})] * len(jax.tree.leaves(trace.blank_params))
    tags += [frozenset({column_of(cell)}) for cell in sorted(cells)]
    return graph.propagate(jaxpr, tags + [frozenset({_COORDINATE})] * len(point))


def has_measured_errors(trace: StoryTrace, name: str) -> bool:
    """Whether a measurement's variance is known, or reads a column of numbers that is its own."""
    if trace.variables[name].discrete or (name, "variance") in trace.failures:
        return False
    (read,) = _sources(trace, lambda run, _: [run({}).families[name].variance()])
    numbers = {column for column in trace.covariates if trace.forms[column].kind in "if"}
    own = numbers - trace.model.levels.keys() - set(Mean.of(trace, name).parents)
    return read <= set(trace.covariates) or bool(read & own)


def _piece_means(program: RowProgram, mean: Mean, params: Params, part: Part) -> Array:
    return over_chunks(jax.vmap(functools.partial(mean.in_row, program, params)), part)


def _piece_moments(program: RowProgram, mean: Mean, params: Params, part: Part) -> list[Array]:
    def of_row(row: QueryRow) -> list[Array]:
        weights, means = mean._components(program, params, row)
        centre = average(weights, means)
        return [centre, average(weights, (means - centre) ** 2)]

    return over_chunks(jax.vmap(of_row), part)


def _piece_ranges(program: RowProgram, mean: Mean, params: Params, part: Part) -> list[Array]:
    return over_chunks(jax.vmap(lambda cells: mean._range(program.replay(params, cells))), part)
