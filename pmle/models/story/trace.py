"""`StoryTrace`: a recorded story for some data, and the dependencies among its variables.

The dependencies are found by data-flow analysis. Each input of the story's graph is tagged with its
column or parameter, and the tags that reach a variable's term are that variable's parents.
"""

import copy
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr
from jax.typing import ArrayLike

from pmle.data.dataset import Dataset
from pmle.data.labels import Label
from pmle.dist import traits
from pmle.errors import ModelError
from pmle.models.program import Graphs, shared
from pmle.models.story.packed import times
from pmle.models.story.recording import Recording
from pmle.models.story.replay import Replay
from pmle.models.story.variables import FIRST, Cells, Form, column_of, key
from pmle.models.tracing import graph
from pmle.numerics.arrays import Params
from pmle.params.layout import leaves
from pmle.params.trees import map_named

if TYPE_CHECKING:
    from pmle.models.story.definition import StoryDefinition


@dataclass(frozen=True)
class _ParameterTag:
    """The tag of a parameter. A column's tag is its bare name, which a parameter may have too."""

    name: str


class _Dependencies(NamedTuple):
    """What each variable's distribution depends on."""

    jaxpr: ClosedJaxpr
    """The graph from the constants, parameters and cells to each variable's term and flag, and
    then to what the row leaves in each carry."""
    tags: list[graph.Tags]
    """The parameter or column behind each input of `jaxpr`."""
    parents: dict[str, list[str]]
    """The covariates and variables that each variable's term, or each carry, depends on.

    `FIRST` and the previous values of carries count as covariates.
    """
    flag_parents: dict[str, list[str]]
    """Those that its censoring flag depends on."""
    parameters: dict[str, list[str]]


class StoryTrace:
    """The structure of a story, for data whose columns have certain forms and levels.

    It has the attributes of `_Dependencies`, and most of those of the recording's `Notes`.
    """

    def __init__(self, recording: Recording, model: "StoryDefinition", data: Dataset) -> None:
        notes = recording.notes
        self.variables, self.failures, self.mixes = notes.variables, notes.failures, notes.mixes
        self.graph_inputs = recording.inputs
        self.reads, self.looked_for = list(notes.reads), list(notes.looked_for)
        self.covariates = [name for name, _ in self.reads]
        columns = (name for variable in self.variables.values() for name in variable.group_columns)
        self.group_columns = list(dict.fromkeys(columns))
        """The columns whose groups share a latent."""
        self.carries, self.sequencing = list(notes.carries), notes.sequencing
        sequence = [self.sequencing.sequence] if self.sequencing else []
        self.unit_columns = list(dict.fromkeys(filter(None, [*self.group_columns, *sequence])))
        """Those, and any column of sequences."""
        self.present = {name: Form.of(data[name]) for name in self.looked_for if name in data}
        """The forms of those columns of the story that the data have."""
        self.forms = notes.forms | self.present
        levelled = times.with_levels(self.variables.values(), data, model)
        model = model.with_levels(data, [*(n for n in notes.coded if n in data), *levelled])
        self.model = model.with_elements(data, self.present).replace(
            forms=model.forms | self.present
        )
        """The model that knows the levels and forms found in these data."""
        self.layout = model.layout()
        self.blank_params: Params = self.layout.tree(np.zeros(self.layout.count))
        self.graphs = model.graphs(recording.traced)
        self.key = (
            jax.tree.structure(self.graphs),
            *map(tuple, (self.variables.values(), self.graph_inputs, self.reads, self.looked_for)),
            tuple(self.failures.items()),
            tuple(self.present),
            self.sequencing,
        )
        """Everything that compiled code depends on. Traces with equal keys share that code."""
        found: _Dependencies = shared(self.key).get("dependence", self._dependencies)
        self.jaxpr, self.tags, self.parents, self.flag_parents, self.parameters = found

    def using(self, graphs: Graphs) -> Self:
        """The same structure with other constants, for use in compiled code."""
        other = copy.copy(self)
        other.graphs = graphs
        # Compiled code is cached, and must not keep the user's model alive.
        vars(other).pop("model", None)
        return other

    def labels(self, name: str) -> tuple[Label, ...]:
        """The labels of a finite variable's outcomes."""
        variable = self.variables[name]
        return self.model.levels[name] if variable.levelled else tuple(variable.outcomes or ())

    def all_parents(self, name: str) -> list[str]:
        """What a variable's distribution depends on, and then what its censoring depends on."""
        return self.parents[name] + self.flag_parents[name]

    def unused(self) -> list[str]:
        """The covariates that are read, but that no term or flag depends on."""
        used = {parent for name in self.parents for parent in self.all_parents(name)}
        return [name for name in self.covariates if name not in used]

    def moving(self, latents: Collection[str]) -> tuple[bool, ...]:
        """Which inputs of `jaxpr` are parameters, or belong to these latents."""
        return tuple(
            any(isinstance(tag, _ParameterTag) or tag in latents for tag in tags)
            for tags in self.tags
        )

    def settled_carries(self) -> set[str]:
        """The carries that depend on no parameter and no continuous latent, even through others."""
        moved = {v.name for v in self.variables.values() if v.role == "latent" and not v.discrete}
        moved.update(carry for carry in self.carries if self.parameters[carry])
        for _ in self.carries:
            moved.update([carry for carry in self.carries if moved & set(self.parents[carry])])
        return set(self.carries) - moved

    def blank_cells(self) -> dict[str, np.ndarray]:
        """One row's cells as dense zeros of the right shapes and types."""
        return {
            key(str(wanted.column), wanted.part): np.zeros(like.shape, like.dtype)
            for wanted, like in self.graph_inputs.items()
            if wanted.part in ("value", "code")
        }

    def arguments(self, params: Params, cells: Mapping[str, ArrayLike]) -> list[Array]:
        """The flat inputs of `jaxpr`, given a dense value for each of `blank_cells`."""
        blanks = self.blank_cells().items()
        typed = {cell: jnp.asarray(cells[cell], blank.dtype) for cell, blank in blanks}
        return jax.tree.leaves((self.graphs, params, typed))

    def _dependencies(self) -> _Dependencies:
        # Saved fits hold a probe of this graph's outputs, so their order must not change.
        def terms_and_flags(graphs: Graphs, params: Params, cells: Cells) -> list[ArrayLike]:
            replay = Replay(self.using(graphs), params, cells)
            results: list[ArrayLike] = []
            for name, variable in self.variables.items():
                if variable.role == "add":
                    results += [replay.term(name), 0]
                else:
                    term = traits.log_prob(replay.families[name], replay.outcomes[name])
                    results += [term, 0 if (flag := replay.flags[name]) is None else flag]
            return results + [x for carry in self.carries for x in (replay.left(carry), 0)]

        cells = self.blank_cells()
        jaxpr = jax.make_jaxpr(terms_and_flags)(self.graphs, self.blank_params, cells)
        leaf_names = jax.tree.leaves(map_named(lambda name, _: name, self.blank_params))
        tags: list[graph.Tags] = [graph.NOTHING] * len(jax.tree.leaves(self.graphs))
        tags += [frozenset({_ParameterTag(name)}) for name in leaf_names]
        tags += [frozenset({column_of(cell)}) for cell in sorted(cells)]
        output_tags = graph.propagate(jaxpr, tags)
        names = [*self.looked_for, *self.variables, FIRST, *self.carries]
        order = {name: k for k, name in enumerate(names)}

        def parents(reached: graph.Tags, child: str) -> list[str]:
            itself = {child} & self.variables.keys()
            return sorted((reached & order.keys()) - itself, key=order.__getitem__)

        found, parameters = _Dependencies(jaxpr, tags, {}, {}, {}), leaves(self.blank_params)
        for k, name in enumerate([*self.variables, *self.carries]):
            is_censored = name in self.variables and self.variables[name].censored
            of_term, of_flag = output_tags[2 * k : 2 * k + 2]
            found.parents[name] = parents(of_term, name)
            found.flag_parents[name] = parents(of_flag, name) if is_censored else []
            found.parameters[name] = [p for p in parameters if _ParameterTag(p) in of_term]
            for parent in found.parents[name]:
                if parent in self.variables and self.variables[parent].censored:
                    raise ModelError(
                        f"{name!r} depends on {parent!r}, whose value censoring leaves unknown"
                    )
        return found
