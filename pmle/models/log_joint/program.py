"""A traced log-joint as a `Program`, with the checks on its graph."""

import functools
import math
from typing import TYPE_CHECKING, Self

import jax
import jax.numpy as jnp
import numpy as np

from pmle.errors import DataError, ModelError
from pmle.models import explain, linearity
from pmle.models.log_joint.columns import ColumnArray, ColumnsRead
from pmle.models.program import Graphs, Program
from pmle.models.tracing import checks, graph
from pmle.models.tracing.modes import Modes, has_loop
from pmle.models.tracing.operators import careful_operators
from pmle.models.tracing.reading import Input, Reading
from pmle.models.tracing.traced import trace
from pmle.numerics.arrays import Params, PyTree

if TYPE_CHECKING:
    from pmle.models.log_joint.definition import LogJoint


def checked_shape(name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    """The flat shape of a function's terms, which must be a scalar or a vector."""
    if math.prod(shape) == 0:
        raise DataError(f"the data are empty: {name} returns no terms")
    if sum(size > 1 for size in shape) > 1:
        raise ModelError(
            f"{name} returns terms of shape {shape}, not a scalar or a vector. If "
            "a row has several, add them up with .sum(axis=-1); if not, an array of shape "
            "(n, 1) has met one of shape (n,)."
        )
    return (math.prod(shape),) if shape else ()


class WholeProgram(Program):
    """A log_joint, traced for columns of certain shapes and levels."""

    by_hand = True

    def __init__(self, model: "LogJoint", reading: Reading[ColumnsRead]) -> None:
        graphs, self.inputs = model.graphs(reading.traced), list(reading.inputs)
        super().__init__(model.layout(), graphs, (jax.tree.structure(graphs), *self.inputs))
        self.model, self.columns_read, self.traceable = model, reading.notes, not model.latents
        self.floats, self.mixes, self.wide = reading.floats, reading.notes.mixes, reading.notes.wide
        self.shape, self.may_mix, self.index_sources = self.shared.get(
            "checks", lambda: self._check(reading)
        )

    def using(self, graphs: Graphs) -> Self:
        other = super().using(graphs)
        vars(other).update(model=None, columns_read=None)
        return other

    def _tags(self, arrays: PyTree) -> list[graph.Tags]:
        """The column behind each input of the graph."""
        tags = [frozenset({explain.PARAMETER})] * self.graphs.constrain.structure.results.num_leaves
        for wanted, array in zip(self.inputs, arrays, strict=True):
            tags += [frozenset({wanted.column})] * len(jax.tree.leaves(array))
        return self.graphs.function.tags(tags)

    def _check(
        self, reading: Reading[ColumnsRead]
    ) -> tuple[tuple[int, ...], bool, list[graph.Tags]]:
        """The shape of the terms, whether they may be a mixture's, and the indices' sources."""
        jaxpr, arrays = reading.traced.structure.jaxpr, list(reading.inputs.values())
        tall = {name for name, form in reading.notes.forms.items() if form.shape[1:] == (1,)}
        checks.reject_stray_axes(jaxpr, self._tags(arrays), tall)
        sources: list[graph.Tags] = []
        if graph.has_index_sites(jaxpr):
            jax.eval_shape(lambda traced: sources.extend(self._indices(traced)[1]), arrays)
        return (
            checked_shape(self.model.name, jaxpr.outvars[0].aval.shape),
            graph.adds_densities(jaxpr),
            sources,
        )

    def call(self, params: Params, arrays: PyTree) -> jax.Array:
        """The user's function itself, for a look at the families that it uses."""

        def array(wanted: Input) -> ColumnArray:
            values = arrays[self.inputs.index(wanted)]
            as_float = wanted.part == "value" and wanted.column in self.floats
            return values.astype(float) if as_float else values

        self.model.require_unchanged()
        with careful_operators():
            return self.columns_read.call(params, array, None)

    def modes_of_terms(self) -> Modes:
        return self.graphs.function.differentiability(len(self.layout.blocks))

    def is_linear(self) -> bool:
        return self.shared.get("linear", self._has_glm_terms)

    def _has_glm_terms(self) -> bool:
        if has_loop(self.graphs.function.structure.jaxpr):
            return False  # A solver is not linear, and is slow to trace again.
        params = self.layout.tree(np.zeros(self.layout.count))
        arrays = [self.columns_read.likes[wanted] for wanted in self.inputs]
        traced = trace(functools.partial(explain.with_uses, self.call), params, arrays)
        inputs = [linearity.CONSTANT] * len(traced.constants) + linearity.of_parameters(self.layout)
        inputs += [linearity.DATA] * len(jax.tree.leaves(arrays))
        outputs = linearity.forms(traced.structure.jaxpr, inputs)
        terms, uses = jax.tree.unflatten(traced.structure.results, outputs)
        return linearity.Is.TERM in terms.flags and all(
            linearity.suits_glm(family, x)
            and not linearity.may_conflict(family, has_prior=self.has_prior)
            for family, x in uses
        )

    def terms(self, params: Params, arrays: PyTree) -> jax.Array:
        return self.traced_once(WholeProgram._terms)(params, arrays)

    def _terms(self, params: Params, arrays: PyTree) -> jax.Array:
        return self.graphs.function(params, arrays).reshape(-1)

    def indices(self, arrays: PyTree) -> list[graph.Site]:
        """Every index that comes from the data alone, with the length of its axis."""
        return self._indices(arrays)[0]

    def _indices(self, arrays: PyTree) -> tuple[list[graph.Site], list[graph.Tags]]:
        columns, function = {wanted.column for wanted in self.inputs}, self.graphs.function
        reader = graph.IndexReader(lambda tags: bool(tags) and tags <= columns)
        inputs = function.inputs(self.layout.tree(jnp.zeros(self.layout.count)), arrays)
        return reader.run(function.structure.jaxpr, inputs, self._tags(arrays))[1], reader.sources
