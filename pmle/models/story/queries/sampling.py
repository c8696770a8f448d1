"""Draw new rows by ancestral sampling: each variable in turn, given the draws before it."""

import copy
import dataclasses
import functools
import itertools
from collections.abc import Mapping
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pmle.data.dataset import Dataset
from pmle.dist import observed, traits
from pmle.dist.generic import open_uniform
from pmle.dist.processes import Element
from pmle.dist.restricted import Truncated
from pmle.errors import ModelError
from pmle.latents.groups import ROW, firsts
from pmle.models.pieces import gather, over_chunks, over_used_chunks
from pmle.models.problem import Part
from pmle.models.story import coordinates
from pmle.models.story.integral.series import Series
from pmle.models.story.packed.inputs import RowInputs
from pmle.models.story.packed.packing import PackedRows
from pmle.models.story.program import RowProgram
from pmle.models.story.replay import Replay
from pmle.models.story.sequence import recursion
from pmle.models.story.sequence.links import Context
from pmle.models.story.trace import StoryTrace
from pmle.models.story.variables import FIRST, Cells, Variable, grouping_of, grouping_of_series, key
from pmle.models.tracing import checks, graph
from pmle.numerics.arrays import Params

PATH = "path:"
"""The prefix of a cell that has a value for each seed."""
_MOST_LISTED = 512
"""A truncated count with at most so many values is drawn from the list of their probabilities."""
_STATUS_CODES = (0, 1, 2)
"""The numbers that are tried in a censoring column. The usual codings are 0 and 1, or 1 and 2."""


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Sources:
    """The columns behind each index. The class is static, so that compiled code can return it."""

    tags: tuple[graph.Tags, ...]


_Draws = tuple[dict[str, Array], dict[str, Array], list[graph.Site], _Sources]
"""Each variable's value and whether it is valid, and the indices that were used."""


class _Sampler(Replay):
    """A run of the story that draws each variable.

    A draw's random key depends only on the seed, the variable, and the number of the row or group.
    The rows of a group therefore draw the same value of a shared latent, however they are packed.
    """

    def __init__(self, trace: StoryTrace, params: Params, cells: Cells, seed: Array) -> None:
        self.seed = seed
        self.valid: dict[str, Array] = {}
        super().__init__(trace, params, cells)

    def outcome(self, variable: Variable) -> Array:
        name, value = variable.name, self._draw(variable)
        if (given := self.cells.get(key(name, "given"))) is None:
            return value
        self.valid[name] |= given
        return jnp.where(given, super().outcome(variable), value)

    def _draw(self, variable: Variable) -> Array:
        name, shape, family = variable.name, variable.shape, self.families[variable.name]
        if variable.along:
            value, density = coordinates.place(family, self.cells[key(name, "coordinates")], shape)
            self.valid[name] = ~jnp.isnan(value + density)
            return value
        random_key = jax.random.fold_in(self.seed, len(self.outcomes))
        random_key = jax.random.fold_in(random_key, self.cells[key(grouping_of(variable), "unit")])
        if variable.role == "latent" and (drawn := coordinates.sample(family, random_key, shape)):
            value, self.valid[name] = drawn
            return value
        outcomes = variable.outcomes or ()
        if type(family) is Truncated and not shape and 0 < len(outcomes) <= _MOST_LISTED:
            value = _from_list(family, jnp.array(outcomes, float), random_key)
        else:
            value = observed.sample(name, family, random_key, shape).astype(float).reshape(shape)
        self.valid[name] = ~jnp.isnan(traits.log_prob(family, value)).any()
        return value


def _from_list(family: Truncated, outcomes: Array, random_key: Array) -> Array:
    """The draw that `family.sample` makes, without its slow search through the tails."""
    below = jnp.cumsum(jnp.exp(family.log_prob(outcomes)))
    return outcomes[jnp.sum(below < open_uniform(random_key, ()) * below[-1])]


def _draw_row(
    program: RowProgram, params: Params, cells: Cells, pasts: Cells, seed: Array, number: Array
) -> tuple[Cells, _Draws]:
    """What a row leaves in the carries, given their `pasts`, and its draws for one of the seeds."""
    trace, carries = program.trace, program.plan.links.carries
    paths = (cell for cell in cells if cell.startswith(PATH))
    cells = cells | {cell.removeprefix(PATH): cells[cell][number] for cell in paths}
    if (resumed := cells.get(key(FIRST, "resumed"))) is not None:
        pasts = {cell: jnp.where(resumed, cells[cell], value) for cell, value in pasts.items()}
    cells |= pasts
    sampler = _Sampler(trace, params, program.complete(cells), jax.random.key(seed))
    drawn = {key(name, "value"): value for name, value in sampler.outcomes.items()}
    sites, sources = program.indices(
        cells | drawn, {*trace.present, *trace.variables, FIRST, *carries}
    )
    for k in (k for k, tags in enumerate(sources) if tags & set(carries)):
        # A first value need not be a valid index, since `row.first` may mask its use.
        sites[k] = jnp.where(cells[key(FIRST, "value")], 0, sites[k][0]), sites[k][1]
    left = {key(carry, "value"): sampler.left(carry) for carry in carries}
    return left, (sampler.outcomes, sampler.valid, sites, _Sources(tuple(sources)))


def _draw_piece(program: RowProgram, params: Params, seeds: Array, part: Part) -> _Draws:
    def for_each_seed(pasts: Cells, cells: Cells) -> tuple[Cells, _Draws]:
        draw_row = functools.partial(_draw_row, program, params, cells)
        return jax.vmap(draw_row)(pasts, seeds, jnp.arange(len(seeds)))

    def in_lanes(cells: Cells) -> _Draws:
        shape = cells[key(FIRST, "value")].shape[1], len(seeds)
        start = recursion.blank_pasts(program, program.plan.links.carries, shape)
        return jax.lax.scan(jax.vmap(for_each_seed), start, cells)[1]

    if program.plan.links:
        return recursion.over_lanes(in_lanes, part)
    return over_used_chunks(jax.vmap(lambda cells: for_each_seed({}, cells)[1]), part)


def _dependence_piece(program: RowProgram, params: Params, part: Part) -> dict[str, Array]:
    def of_row(cells: Cells) -> dict[str, Array]:
        families = program.replay(params, cells).families.items()
        return {name: each.dependence for name, each in families if isinstance(each, Element)}

    return over_chunks(jax.vmap(of_row), part)


def _with_paths(
    rows: PackedRows, params: Params, seeds: np.ndarray, trends: Mapping[str, np.ndarray]
) -> PackedRows:
    """The rows with the coordinates of each latent along a column, drawn for each seed."""
    inputs, variables = copy.copy(rows.inputs), rows.trace.variables
    if not inputs.times:
        return rows
    dependence, inputs.arrays = rows.each(_dependence_piece, params), dict(inputs.arrays)
    for number, (name, times) in enumerate(inputs.times.items()):
        if variables[name].is_walk and name not in trends:
            raise ModelError(
                f"{name!r} is a random walk, which starts from a flat prior and so cannot be "
                "sampled. After a fit, posterior gives its forecasts."
            )
        groups = inputs.groups[grouping_of_series(variables[name])]
        series = Series(variables[name], groups, times, None, np.full(groups.max() + 1, -1))
        # These are spawned, as the user's covariates may well come from NumPy with the same seed.
        streams = [
            np.random.default_rng(np.random.SeedSequence(seed % 2**64, spawn_key=[number]))
            for seed in seeds.tolist()
        ]
        drawn = series.sample(dependence[name][firsts(groups)], streams)[series.of_rows, :, None]
        flat = trends.get(name, np.zeros((len(drawn), 0)))[:, None].repeat(len(seeds), axis=1)
        inputs.arrays[PATH + key(name, "coordinates")] = np.concatenate([drawn, flat], axis=2)
    return PackedRows(inputs)


def _flag_piece(program: RowProgram, params: Params, part: Part) -> dict[str, Array]:
    def censored(cells: Cells) -> dict[str, Array]:
        flags = program.replay(params, cells).flags
        return {name: jnp.any(flag) for name, flag in flags.items() if flag is not None}

    return over_chunks(jax.vmap(censored), part)


def flags(rows: PackedRows, params: Params) -> dict[str, np.ndarray]:
    """For each draw that may be right-censored, whether it is in each row."""
    if set(rows.trace.carries) & set().union(*rows.trace.flag_parents.values()):
        inputs = copy.copy(rows.inputs)
        inputs.arrays = inputs.arrays | rows.pasts(params)
        rows = PackedRows(inputs)
    return rows.each(_flag_piece, params)


def covariate_rows(
    trace: StoryTrace, data: Dataset, count: int, context: Context | None = None
) -> PackedRows:
    """The rows that `draw` takes, which hold the covariates and each row's groups."""
    if any(variable.role == "add" for variable in trace.variables.values()):
        raise ModelError(
            f"{trace.model.name} uses row.add, which gives a density but no way to draw from it"
        )
    inputs = RowInputs(trace, data, count, covariates_only=True, context=context)
    for grouping, codes in (inputs.groups | {ROW: np.arange(count)}).items():
        inputs.arrays[key(grouping, "unit")] = codes
    return PackedRows(inputs)


def draw(
    rows: PackedRows,
    params: Params,
    seeds: np.ndarray,
    trends: Mapping[str, np.ndarray] | None = None,
) -> dict[str, np.ndarray]:
    """Each variable's outcomes, with the rows on axis 0 and the seeds on axis 1.

    `trends` gives each random walk the rows' coordinates that have a flat prior.
    """
    rows = _with_paths(rows, params, seeds, trends or {})
    compiled = rows.program.compiled_for_few if len(seeds) == 1 else rows.program.compiled
    outcomes, valid, sites, sources = gather(
        rows.pieces, functools.partial(compiled(_draw_piece), params, seeds)
    )
    checks.check_indices(sites, sources.tags)
    for name, variable in rows.trace.variables.items():
        for row in np.flatnonzero(~valid[name].all(axis=1))[:1]:
            raise ModelError(
                f"{name!r} cannot be drawn in row {row}: the arguments of "
                f"its {variable.family} are out of range there"
            )
    return outcomes


def with_draws(trace: StoryTrace, data: Dataset, draws: dict[str, np.ndarray], k: int) -> Dataset:
    """The data with replicate k of the results of `draw` in each cell that is not missing."""
    columns = {name: data[name] for name in trace.present}
    for name in (name for name in columns.keys() & draws.keys() if not columns[name].sparse):
        column, values, labels = columns[name], draws[name][:, k], None
        if column.text:
            values, labels = values.astype(int), trace.labels(name)
        elif trace.variables[name].levelled:
            values = np.array(trace.labels(name), float)[values.astype(int)]
        if column.missing is not None:
            values = np.where(column.missing, column.values, values)
        values = values.astype(column.values.dtype if trace.variables[name].discrete else float)
        columns[name] = dataclasses.replace(column, values=values, labels=labels)
    return Dataset(columns)


def sample(
    trace: StoryTrace, params: Params, data: Dataset, count: int, seed: int
) -> dict[str, np.ndarray]:
    """The columns that were given and a draw of every variable, in the user's labels."""
    draws = draw(covariate_rows(trace, data, count), params, np.array([seed], np.int64))
    replaced = {*trace.variables, *(variable.upper for variable in trace.variables.values())}
    table = {name: data.as_given(name) for name in data.names if name not in replaced}
    for name, variable in trace.variables.items():
        values = draws[name][:, 0].astype(int) if variable.discrete else draws[name][:, 0]
        table[name] = np.array(trace.model.levels[name])[values] if variable.levelled else values
        if variable.upper is not None:
            table[variable.upper] = table[name].copy()
    return table | _uncensored(trace, params, table, count)


def _uncensored(
    trace: StoryTrace, params: Params, table: dict[str, np.ndarray], count: int
) -> dict[str, np.ndarray]:
    """Values for the columns that only mark censoring, at which no row is censored.

    A story may compute its flag from them in any way, so the likely values are tried in turn.
    """
    modelled = {*trace.variables, *itertools.chain(*trace.parents.values())}
    flag_parents = dict.fromkeys(itertools.chain(*trace.flag_parents.values()))
    markers = [name for name in flag_parents if name not in modelled and name in trace.forms]
    if not markers:
        return {}
    levels, forms = trace.model.levels, trace.forms
    choices = [
        (levels.get(name) or (False, True)) if forms[name].kind in "Ub" else _STATUS_CODES
        for name in markers
    ]
    for values in itertools.product(*choices):
        marks = {
            name: np.full((count, *forms[name].shape), value)
            for name, value in zip(markers, values, strict=True)
        }
        data = Dataset(table | marks)
        inputs = RowInputs(trace.model.read(data)[0], data, count, covariates_only=True)
        if not any(censored.any() for censored in flags(PackedRows(inputs), params).values()):
            return marks
    raise ModelError(f"no value of {markers} was found that marks a sample as uncensored")
