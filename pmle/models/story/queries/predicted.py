"""The means of some rows as a function of the parameters, which gives predictions their errors.

If the rows name no group, that function is exact. If they do, their effects' posterior moves with
the parameters, and the function is the first-order expansion that includes that move. The variance
of a prediction is then the delta method's, plus that of the effects given the parameters (Kass and
Steffey, 1989).
"""

import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.sparse import csr_array

from pmle.data.dataset import Dataset
from pmle.errors import ModelError, listing
from pmle.latents.covariance import Covariance
from pmle.models.definition import Labels
from pmle.models.pieces import over_chunks
from pmle.models.problem import Part
from pmle.models.story.integral.effects import Effects
from pmle.models.story.packed.inputs import RowInputs
from pmle.models.story.program import RowProgram
from pmle.models.story.queries.means import Mean
from pmle.models.story.queries.query import Query, QueryRow
from pmle.models.story.sequence.links import Context
from pmle.models.story.trace import StoryTrace
from pmle.models.story.variables import FIRST, Cells, Variable, column_of, grouping_of_series, key
from pmle.numerics.arrays import Params
from pmle.params.layout import leaves


class Predicted(NamedTuple):
    """Values for some rows, which lie on axis 0 of each array."""

    function: Callable[[Params], Array]
    low: np.ndarray
    high: np.ndarray
    """The ends of each value's range."""
    axes: tuple[Labels, ...] = ()
    """The labels along each axis of one row's value."""
    effects: tuple[csr_array, Covariance] | None = None
    """The slopes of the flat values in the effects' coordinates, and their covariance."""
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class _WeightedSum:
    """The elements of some latents, times the numbers that a row has as its `at`, added up."""

    latents: tuple[str, ...]

    def in_row(self, program: RowProgram, params: Params, row: QueryRow) -> Array:
        """Its value at the row's only point."""
        point = {cell: values[0] for cell, values in row["points"].items()}
        outcomes = program.replay(params, row["cells"] | point).outcomes
        return row["at"] @ jnp.concatenate([outcomes[name].ravel() for name in self.latents])


@dataclass(frozen=True, eq=False, kw_only=True)
class Predictor:
    """A fitted story, and some rows to predict."""

    trace: StoryTrace
    data: Dataset
    count: int
    params: Params
    given: Collection[str]
    """The groupings whose columns say which group a row is in."""
    known: Callable[[], Effects | None]
    """What gives the fit's effects, with their slopes."""

    def mean(self, name: str, *, average: bool) -> Predicted:
        """A variable's mean. Effects of other groupings are integrated out, or at their centre."""
        mean = Mean.of(self.trace, name)
        query = self._query(mean.parents, name, average=average)
        (low, high), affine = mean.ranges(query), mean.is_affine(query)
        if self._own(query.rows.inputs):
            results = query.each(_piece_slopes, mean, affine=affine)
            function, effects = self._expansion(query, results, low.shape)
        else:
            function, effects = _exact(query, mean, affine=affine), None
        return Predicted(function, low, high, mean.axes(self.trace), effects, self._notes(query))

    def weighted_sum(self, latents: Sequence[str], weights: np.ndarray) -> Predicted:
        """The sum of some normal effects of given groupings, with each row's weights on them."""
        query, far = self._query(latents, None, average=False), np.full(self.count, np.inf)
        results = query.each(_piece_slopes, _WeightedSum(tuple(latents)), at=weights, affine=True)
        function, effects = self._expansion(query, results, far.shape)
        return Predicted(function, -far, far, effects=effects)

    def _own(self, inputs: RowInputs) -> list[str]:
        """The effects that are needed, of the groupings that the rows give."""
        variables = self.trace.variables
        return [name for name in inputs.plan.integrated if self._is_given(variables[name])]

    def _is_given(self, latent: Variable) -> bool:
        return latent.shared and set(latent.group_columns) <= set(self.given)

    def _query(self, needs: Sequence[str], hidden: str | None, *, average: bool) -> Query:
        trace, data, count = self.trace, self.data, self.count
        others = [v for v in trace.variables.values() if v.shared and not self._is_given(v)]
        # A group's class has no centre, so it is always averaged over.
        held = dict.fromkeys(v.name for v in others if v.coordinates and not average)
        groups = {grouping_of_series(v): np.arange(count) for v in others if v.name not in held}
        ignored = [hidden] if hidden else []
        context = Context.apart(count) if trace.sequencing else None
        read = functools.partial(RowInputs, trace, data, count, ignored=ignored, context=context)
        inputs = read(needs=needs, held=held, groups=groups)
        if inputs.pasts_read() or key(FIRST, "value") in inputs.arrays:
            raise ModelError(
                f"{hidden!r} depends on the rows before it, which prediction does not follow: use "
                "fit.predict or fit.forecast, or name a linear"
            )
        for walk in (v for v in others if v.is_walk and inputs.active[v.name].any()):
            raise ModelError(
                f"{walk.name!r} is a random walk, which has no typical value: give "
                f"{listing(map(repr, walk.group_columns))} in the data, at= or by="
            )
        known = self.known() if self._own(inputs) else None
        if known is not None and known.has_classes:
            classes = listing(repr(name) for name in known.integrated if name not in known.places)
            raise ModelError(
                f"{classes} is finite, so a prediction for a named group has no standard error: "
                f"leave out {listing(map(repr, self.given))}, or use fit.posterior"
            )
        ask = functools.partial(Query, trace, self.params, data, count, known, hidden=ignored)
        return ask(needs=needs, held=held, groups=groups, context=context)

    def _notes(self, query: Query) -> tuple[str, ...]:
        inputs, variables = query.rows.inputs, self.trace.variables
        shared = [name for name in inputs.plan.integrated if variables[name].shared]
        held = [name for name in variables if key(name, "centre") in inputs.arrays]
        own = self._own(inputs)
        return effect_notes(own, held, [name for name in shared if name not in own])

    def _expansion(
        self, query: Query, results: tuple[np.ndarray, np.ndarray, Cells], shape: tuple[int, ...]
    ) -> tuple[Callable[[Params], Array], tuple[csr_array, Covariance]]:
        """The `function` and `effects` of `Predicted`, from the results of `_piece_slopes`."""
        (values, direct, by_cell), posterior = results, query.latent_posterior
        assert posterior is not None
        slopes = (
            _in_coordinates(query, by_cell, list(map(column_of, by_cell))) @ posterior.mode_slopes()
        )
        slopes += direct.reshape(slopes.shape)

        def function(params: Params) -> Array:
            fitted = leaves(self.params)
            steps = [jnp.ravel(value - fitted[name]) for name, value in leaves(params).items()]
            return (values.ravel() + slopes @ jnp.concatenate(steps)).reshape(shape)

        own = _in_coordinates(query, by_cell, self._own(query.rows.inputs))
        return function, (own, posterior.covariances[0])


def _in_coordinates(query: Query, by_cell: Cells, latents: Sequence[str]) -> csr_array:
    """Each flat value's slopes in some latents, with a column for each entry of their mode."""
    posterior = query.latent_posterior
    assert posterior is not None
    cells, vector = [key(name, "coordinates") for name in latents], posterior.vector

    def of_latents(of_rows: np.ndarray) -> np.ndarray:
        split = posterior.program.coordinate_cells(of_rows[query.asking, None])
        return np.concatenate([split[cell] for cell in cells], axis=-1)

    slopes = np.concatenate([by_cell[cell] for cell in cells], -1) * of_latents(vector.loadings)
    columns = np.broadcast_to(of_latents(vector.row_places), slopes.shape)
    starts = np.arange(0, slopes.size + 1, slopes.shape[-1])
    size = (len(starts) - 1, posterior.means.shape[1])
    return csr_array((slopes.ravel(), columns.ravel(), starts), size)


def posterior_root(query: Query, mean: Mean) -> csr_array | None:
    """A root of a latent's covariance among the rows, by the normal approximation if it has one."""
    posterior = query.latent_posterior
    if posterior is None or posterior.design.values > 1:
        return None
    by_cell = query.each(_piece_slopes, mean, affine=True)[2]
    slopes = _in_coordinates(query, by_cell, list(map(column_of, by_cell)))
    return posterior.covariances[0].times_root(slopes)


def effect_notes(
    own: Sequence[str], held: Sequence[str], averaged: Sequence[str]
) -> tuple[str, ...]:
    """Sentences on what became of the effects that a prediction depends on."""
    ways = {
        "The errors include those of the effects": own,
        "At the centre of their prior": held,
        "Averaged over the effects": averaged,
    }
    return tuple(f"{text}: {listing(names)}." for text, names in ways.items() if names)


def _exact(query: Query, mean: Mean, *, affine: bool) -> Callable[[Params], Array]:
    # Standard normal points serve all values of the parameters, but others were fitted to one.
    reweighted = query.latent_posterior is not None
    program, batches = query.rows.program, list(query.batches(affine=affine and not reweighted))
    batches = [[(rows, jax.device_put(part)) for rows, part in pieces] for pieces in batches]

    def in_row(params: Params, row: QueryRow) -> Array:
        row = _without_far_points(row)
        if reweighted:
            now, then = (_log_densities(program, at, row) for at in (params, query.params))
            row["log_weights"] += now - then
        return mean.in_row(program, params, row)

    def function(params: Params) -> Array:
        of_part = functools.partial(over_chunks, jax.vmap(functools.partial(in_row, params)))
        results = []
        for pieces in batches:
            values = jnp.concatenate([of_part(part)[: len(rows)] for rows, part in pieces])
            results.append(values[np.argsort(np.concatenate([rows for rows, _ in pieces]))])
        return jnp.concatenate(results)

    return function


def _without_far_points(row: QueryRow) -> QueryRow:
    """The row with its best point in place of those of weight 0, where a gradient may be NaN."""
    logs = row["log_weights"]
    kept = jnp.where(jnp.isfinite(logs), jnp.arange(len(logs)), logs.argmax())
    return row | {"points": {cell: values[kept] for cell, values in row["points"].items()}}


def _log_densities(program: RowProgram, params: Params, row: QueryRow) -> Array:
    """The joint log-density of what the row shows and each of its points."""
    cells = program.complete(row["cells"])
    return jax.vmap(lambda point: program.row_term(params, cells | point))(row["points"])


def _piece_slopes(
    program: RowProgram, target: Mean | _WeightedSum, params: Params, part: Part
) -> tuple[Array, Array, Cells]:
    """Each row's flat value, and its slopes in the scalars and in each latent's coordinates."""

    def of_row(row: QueryRow) -> tuple[Array, Array, Cells]:
        row = _without_far_points(row)
        points = row["points"]

        def moved(step: Array, shifts: Cells) -> tuple[Array, Array]:
            shifted = points | {cell: points[cell] + shift for cell, shift in shifts.items()}
            there = jax.tree.map(jnp.add, params, program.layout.tree(step))
            value = target.in_row(program, there, row | {"points": shifted}).ravel()
            return value, value

        continuous = (cell for cell in points if cell.startswith("coordinates:"))
        shifts = {cell: jnp.zeros(points[cell].shape[1]) for cell in continuous}
        differentiate = jax.jacrev(moved, (0, 1), has_aux=True)
        slopes, value = differentiate(jnp.zeros(program.layout.count), shifts)
        return value, *slopes

    return over_chunks(jax.vmap(of_row), part)
