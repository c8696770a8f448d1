"""Run a story forwards."""

import itertools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pmle.data.dataset import Dataset
from pmle.dist import observed, traits
from pmle.errors import ModelError
from pmle.latents.groups import ROW
from pmle.models.pieces import over_chunks
from pmle.models.problem import Part
from pmle.models.story import coordinates
from pmle.models.story.inputs import RowInputs
from pmle.models.story.program import RowProgram
from pmle.models.story.replay import Replay
from pmle.models.story.rows import PackedRows
from pmle.models.story.trace import StoryTrace
from pmle.models.story.variables import Variable, grouping_of, key
from pmle.models.tracing import checks, graph


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Sources:
    """The columns behind each index, as a result of compiled code."""

    tags: tuple[graph.Tags, ...]


class _Sampler(Replay):
    """Draws each variable with a key that depends on its row alone, or on its group."""

    def __init__(self, trace: StoryTrace, params: Any, cells: dict[str, Any], seed: Array) -> None:
        self.seed = seed
        self.valid: dict[str, Array] = {}
        super().__init__(trace, params, cells)

    def outcome(self, variable: Variable) -> Array:
        name, family = variable.name, self.families[variable.name]
        own = jax.random.fold_in(self.seed, len(self.outcomes))
        own = jax.random.fold_in(own, self.cells[key(grouping_of(variable), "unit")])
        if variable.role == "latent" and (drawn := coordinates.sample(family, own, variable.shape)):
            value, self.valid[name] = drawn
            return value
        value = observed.sample(name, family, own, variable.shape)
        value = value.astype(float).reshape(variable.shape)
        self.valid[name] = ~jnp.isnan(traits.log_prob(family, value)).any()
        return value


def _draw_piece(program: RowProgram, params: Any, seeds: Array, part: Part) -> Any:
    def draw(cells: dict[str, Any], seed: Array) -> Any:
        sampler = _Sampler(program.trace, params, program.complete(cells), jax.random.key(seed))
        drawn = {key(name, "value"): value for name, value in sampler.outcomes.items()}
        sites, sources = program.indices(cells | drawn, {*program.trace.present, *sampler.outcomes})
        return sampler.outcomes, sampler.valid, sites, _Sources(tuple(sources))

    return over_chunks(jax.vmap(lambda cells: jax.vmap(draw, (None, 0))(cells, seeds)), part)


def _flag_piece(program: RowProgram, params: Any, part: Part) -> Any:
    def censored(cells: dict[str, Any]) -> Any:
        flags = Replay(program.trace, params, program.complete(cells)).flags
        return {name: jnp.any(flag) for name, flag in flags.items() if flag is not None}

    return over_chunks(jax.vmap(censored), part)


def flags(rows: PackedRows, params: Any) -> dict[str, np.ndarray]:
    """For each draw that may be right-censored, the rows in which it is."""
    return rows.each(_flag_piece, params)


def draw_rows(trace: StoryTrace, data: Dataset, count: int) -> PackedRows:
    """Rows that hold the covariates that sampling needs, and each row's place in each grouping."""
    if any(variable.role == "add" for variable in trace.variables.values()):
        raise ModelError(
            f"{trace.model.name} uses row.add, which gives a density but no way to draw from it"
        )
    cells = RowInputs(trace, data, count, covariates_only=True)
    for grouping, own in (cells.groups | {ROW: np.arange(count)}).items():
        cells.arrays[key(grouping, "unit")] = own
    return PackedRows(trace, cells)


def draw(rows: PackedRows, params: Any, seeds: np.ndarray) -> dict[str, np.ndarray]:
    """Each variable's outcomes, with the rows on axis 0 and the seeds on axis 1."""
    outcomes, valid, sites, sources = rows.each(_draw_piece, params, seeds)
    checks.check_indices(sites, sources.tags)
    for name in rows.trace.variables:
        for row in np.flatnonzero(~valid[name].all(axis=1))[:1]:
            raise ModelError(
                f"{name!r} cannot be drawn in row {row}: the arguments of "
                f"its {rows.trace.variables[name].family} are out of range there"
            )
    return outcomes


def sample(trace: StoryTrace, params: Any, data: Dataset, count: int, seed: int) -> dict[str, Any]:
    """The columns that were given and a draw of every variable, in the user's labels."""
    draws = draw(draw_rows(trace, data, count), params, np.array([seed], np.int64))
    outcomes = {name: own[:, 0] for name, own in draws.items()}
    uppers = {variable.upper for variable in trace.variables.values()}
    table = {
        name: data.as_given(name)
        for name in data.names
        if name not in trace.variables and name not in uppers
    }
    for name, variable in trace.variables.items():
        values = outcomes[name].astype(int) if variable.discrete else outcomes[name]
        table[name] = np.array(trace.model.levels[name])[values] if variable.levelled else values
        if variable.upper is not None:
            table[variable.upper] = table[name].copy()
    return table | _uncensored(trace, params, table, count)


def _uncensored(
    trace: StoryTrace, params: Any, table: dict[str, Any], count: int
) -> dict[str, Any]:
    """New values for the columns that only mark censoring, which say that there is none."""
    others = {parent for parents in trace.parents.values() for parent in parents} | set(
        trace.variables
    )
    markers = list(
        {p: None for parents in trace.flag_parents.values() for p in parents if p not in others}
    )
    if not markers:
        return {}
    model = trace.model
    choices = [
        model.levels.get(name) or (False, True) if trace.forms[name].kind in "Ub" else (0, 1, 2)
        for name in markers
    ]
    for values in itertools.product(*choices):
        marks = {
            name: np.full((count, *trace.forms[name].shape), value)
            for name, value in zip(markers, values, strict=True)
        }
        data = Dataset(table | marks)
        marked = model.read(data)[0]
        rows = PackedRows(marked, RowInputs(marked, data, count, covariates_only=True))
        if not any(own.any() for own in flags(rows, params).values()):
            return marks
    raise ModelError(f"no value of {markers} was found that marks a sample as uncensored")
