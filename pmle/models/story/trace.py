"""A recorded story with the columns that some data give it, and what in it depends on what."""

import copy
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from pmle.data.dataset import Dataset
from pmle.dist import traits
from pmle.errors import ModelError
from pmle.models.program import Graphs, shared
from pmle.models.story.recording import Recording
from pmle.models.story.replay import Replay
from pmle.models.story.variables import Form, column_of, key
from pmle.models.tracing import graph
from pmle.params.declarations import map_named
from pmle.params.layout import Layout, leaves


@dataclass(frozen=True)
class Parameter:
    """The tag of whatever depends on a parameter."""

    name: str


class Dependence(NamedTuple):
    """What each variable's distribution depends on."""

    jaxpr: Any
    """The graph from the constants, parameters and cells to each variable's term and flag."""
    tags: list[graph.Tags]
    """The parameter or column behind each input of `jaxpr`."""
    parents: dict[str, list[str]]
    flag_parents: dict[str, list[str]]
    parameters: dict[str, list[str]]


class StoryTrace:
    """The structure of a story, for data whose columns have certain forms and levels."""

    def __init__(self, recording: Recording, model: Any, data: Dataset) -> None:
        script = recording.notes
        self.variables, self.failures, self.mixes = script.variables, script.failures, script.mixes
        self.graph_inputs, self.reads = recording.inputs, list(script.reads)
        self.looked_for = list(script.looked_for)
        self.present = {name: Form.of(data[name]) for name in self.looked_for if name in data}
        self.forms = script.forms | self.present
        model = model.with_levels(data, [name for name in script.coded if name in data])
        self.model = model.with_elements(data, self.present).replace(
            forms=model.forms | self.present
        )
        """The model that knows the levels and forms found in these data."""
        self.layout: Layout = model.layout()
        self.params = self.layout.tree(np.zeros(self.layout.count))
        self.graphs: Graphs = model.graphs(recording.traced)
        self.key = (
            jax.tree.structure(self.graphs),
            *map(tuple, (self.variables.values(), self.graph_inputs, self.reads, self.looked_for)),
            tuple(self.failures.items()),
            tuple(self.present),
        )
        """All that code compiled for this trace depends on."""
        found = shared(self.key).get("dependence", self._dependence)
        self.jaxpr, self.tags, self.parents, self.flag_parents, self.parameters = found

    def using(self, graphs: Graphs) -> Self:
        """The same structure with other constants, for use in compiled code."""
        other = copy.copy(self)
        other.graphs, other.model = graphs, None
        return other

    def labels(self, name: str) -> tuple[Any, ...]:
        """The labels of a finite variable's outcomes."""
        variable = self.variables[name]
        return self.model.levels[name] if variable.levelled else tuple(variable.outcomes or ())

    def blank_cells(self) -> dict[str, Any]:
        """Dense cells of the right types for one row."""
        return {
            key(str(wanted.column), wanted.part): np.zeros(like.shape, like.dtype)
            for wanted, like in self.graph_inputs.items()
            if wanted.part in ("value", "code")
        }

    def arguments(self, params: Any, cells: dict[str, Any]) -> list[Any]:
        """The inputs of `jaxpr`, given dense cells for all of `blank_cells`."""
        typed = {
            cell: jax.numpy.asarray(cells[cell], own.dtype)
            for cell, own in self.blank_cells().items()
        }
        return jax.tree.leaves((self.graphs, params, typed))

    def _dependence(self) -> Dependence:
        """Trace a function from every value to each term, and follow the values through it."""

        def terms(graphs: Graphs, params: Any, cells: dict[str, Any]) -> list[Any]:
            replay, results = Replay(self.using(graphs), params, cells), []
            for name, variable in self.variables.items():
                if variable.role == "add":
                    results += [replay.term(name), 0]
                else:
                    term = traits.log_prob(replay.families[name], replay.outcomes[name])
                    results += [term, 0 if replay.flags[name] is None else replay.flags[name]]
            return results

        cells = self.blank_cells()
        jaxpr = jax.make_jaxpr(terms)(self.graphs, self.params, cells)
        owners = jax.tree.leaves(map_named(lambda name, _: name, self.params))
        tags: list[graph.Tags] = [graph.NOTHING] * len(jax.tree.leaves(self.graphs))
        tags += [frozenset({Parameter(name)}) for name in owners]
        tags += [frozenset({column_of(cell)}) for cell in sorted(cells)]
        sources = graph.propagate(jaxpr, tags)
        order = {name: k for k, name in enumerate([*self.looked_for, *self.variables])}

        def columns(tags: graph.Tags, own: str) -> list[str]:
            return sorted(
                (tag for tag in tags if tag in order and tag != own), key=order.__getitem__
            )

        found = Dependence(jaxpr, tags, {}, {}, {})
        for k, (name, variable) in enumerate(self.variables.items()):
            of_term, of_flag = sources[2 * k : 2 * k + 2]
            found.parents[name] = columns(of_term, name)
            found.flag_parents[name] = columns(of_flag, name) if variable.censored else []
            found.parameters[name] = [
                own for own in leaves(self.params) if Parameter(own) in of_term
            ]
            for parent in found.parents[name]:
                if parent in self.variables and self.variables[parent].censored:
                    raise ModelError(
                        f"{name!r} depends on {parent!r}, whose value censoring leaves unknown"
                    )
        return found

    def unused(self) -> list[str]:
        """The covariates that are read, but that nothing seems to depend on."""
        used = {p for own in (*self.parents.values(), *self.flag_parents.values()) for p in own}
        return [name for name, _ in self.reads if name not in used]
