"""Probabilities, moments, cdfs and quantiles of one row's posterior, in JAX.

The posterior is a finite mixture, with a component for each point of the integrated latents and
each value of the summed variables. A draw keeps its family within each component. A continuous
latent has only its value there, so its cdf is smoothed with a Gaussian kernel.
"""

from collections.abc import Callable
from typing import Literal, cast

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.stats import norm

from pmle.dist import Distribution, LogNormal, MultivariateNormal, Normal, traits
from pmle.errors import ModelError
from pmle.latents.rules import GRIDS
from pmle.models.pieces import over_chunks
from pmle.models.problem import Part
from pmle.models.story.elimination import Scope
from pmle.models.story.program import Result, RowProgram
from pmle.models.story.queries.query import QueryRow
from pmle.models.story.replay import Replay
from pmle.models.story.variables import Cells, key
from pmle.numerics.arrays import Params, PyTree
from pmle.numerics.inversion import first_true
from pmle.numerics.logspace import log_sum_exp, to_line

_NORMAL_MOMENTS = 1e-6
"""Points count as normal if their |skewness| and |excess kurtosis| add up to less than this."""
_EQUAL_SCALES = 1e-20
"""Scales count as equal if their variance is below this share of their squared mean."""
_LEVEL_SLACK = 1e-13
"""A tail within this share of a quantile's level has reached it, since a sum rounds by as much."""
_TINY = 1e-300
"""A quantile smaller than this is 0, and a kernel is at least this wide to avoid 0 / 0."""
_BANDWIDTH = 0.8
"""The kernel's standard deviation, in steps of the grid. It is just enough to hide those steps."""
_FARTHEST = 40
"""In standard deviations. A normal's tail is 0 beyond this, and clipping there avoids inf * 0."""

_NORMAL_FAMILIES: dict[str, type[Normal | LogNormal]] = {
    "Normal": Normal,
    "MultivariateNormal": Normal,
    "LogNormal": LogNormal,
}
"""The family of one element, for the families whose mixtures `_collapsed` can simplify."""

Summary = Literal["probs", "mean", "variance", "cdf", "log_odds", "quantile"]
"""The log-odds of the cdf keep the digits of both tails."""
_Components = Callable[[Callable[[Distribution], PyTree]], PyTree]
"""It applies a function to a variable's family in each component, and stacks the results."""


class Mixture:
    """A row's posterior. Its components are its points, each with every value of `scope`."""

    def __init__(self, program: RowProgram, params: Params, row: QueryRow, scope: Scope) -> None:
        self.program, self.params, self.scope = program, params, scope
        self.cells, self.points = program.complete(row["cells"]), row["points"]
        self._point_count = len(row["log_weights"])
        logs = self._at_points(lambda cells: program.row_table(params, cells, scope).ravel())
        if self.points:
            # The points' weights already hold the row's likelihood, so each point's table only
            # divides its weight among the values of `scope`.
            totals = log_sum_exp(logs)
            given = jnp.where(jnp.isfinite(totals)[:, None], logs - totals[:, None], -jnp.inf)
            logs = row["log_weights"][:, None] + (given if scope else 0.0)
        self.weights = jnp.exp(logs - log_sum_exp(logs.ravel())).ravel()
        """Each component's probability. They are NaN if the row is impossible."""

    def _at_points(self, function: Callable[[Cells], Result]) -> Result:
        mapped = jax.vmap(lambda point: function(self.cells | point), axis_size=self._point_count)
        return mapped(self.points)

    def each(self, function: Callable[[Replay], Result]) -> Result:
        """`function` of the story's run in each component, stacked on one axis."""

        def of_cells(cells: Cells) -> Result:
            return function(Replay(self.program.trace, self.params, cells))

        tables = self._at_points(lambda cells: self.program.tabulate(self.scope, of_cells, cells))
        leading = 1 + len(self.scope)
        return jax.tree.map(lambda x: x.reshape(self.weights.shape + x.shape[leading:]), tables)


def piece_table(program: RowProgram, keep: Scope, params: Params, part: Part) -> Array:
    """Each row's joint probabilities of the finite variables `keep`, or NaN if it is impossible."""
    summed = tuple(name for name in keep if name in program.sizes)

    def table(row: QueryRow) -> Array:
        mixture = Mixture(program, params, row, summed)
        probs = mixture.weights.reshape(-1, *(program.sizes.get(name, 1) for name in keep))
        for axis, name in enumerate(keep, 1):
            if name not in summed:  # Each point has one value of it, which gets the point's weight.
                values = program.values_of(name)
                same = mixture.points[key(name, "value")][:, None] == values
                same = same.reshape(len(probs), len(values), -1).all(axis=-1)
                probs *= jnp.expand_dims(same, tuple({*range(1, probs.ndim)} - {axis}))
        return probs.sum(axis=0)

    return over_chunks(jax.vmap(table), part)


def piece_summary(
    program: RowProgram,
    name: str,
    what: Summary,
    point_shape: tuple[int, int, int],
    params: Params,
    part: Part,
) -> Array:
    """A summary of one variable's posterior in each row, for each of the row's arguments `at`."""

    def of_row(row: QueryRow) -> Array:
        mixture = Mixture(program, params, row, program.summed_parents(name))

        def summarise(at: Array) -> Array:
            if name in program.plan.integrated:
                value = _of_latent(mixture, name, point_shape, what, at)
            else:
                value = _of_draw(mixture, name, what, at)
            shape = jnp.broadcast_shapes(value.shape, at.shape)
            value = jnp.where(jnp.isnan(mixture.weights).any(), jnp.nan, value)
            return jnp.broadcast_to(value, shape).reshape(at.shape)

        return jax.vmap(summarise)(row["at"])

    return over_chunks(jax.vmap(of_row), part)


def average(weights: Array, values: Array) -> Array:
    """The weighted sum along axis 0, in which a value of weight 0 may be NaN or infinite."""
    shaped = weights.reshape(weights.shape + (1,) * (values.ndim - weights.ndim))
    return jnp.where(shaped > 0, shaped * values, 0.0).sum(axis=0)


def _moments(weights: Array, values: Array) -> tuple[Array, Array, Array]:
    """The mean, the variance, and whether the third and fourth moments are a normal's."""
    mean = average(weights, values)
    second, third, fourth = (average(weights, (values - mean) ** k) for k in (2, 3, 4))
    excess = jnp.abs(third) * second**0.5 + jnp.abs(fourth - 3 * second**2)
    return mean, second, excess <= _NORMAL_MOMENTS * second**2


def _quantile(tails: Callable[[Array], Array | tuple[Array, ...]], level: Array) -> Array:
    """The least x with cdf(x) >= level, by bisection. `tails(x)` gives cdf(x) and 1 - cdf(x)."""

    def reached(x: Array) -> Array:
        below, above = tails(x)
        # The smaller tail has all its digits, so that is the one to compare.
        by_upper = above <= (1 - level) * (1 + _LEVEL_SLACK)
        by_lower = (below >= level * (1 - _LEVEL_SLACK)) & (below > 0)
        # A cdf fails only at extreme arguments, where the side tells the answer.
        return jnp.where(jnp.isnan(below), x > 1, jnp.where(level > 0.5, by_upper, by_lower))

    found = first_true(reached, jnp.full(level.shape, -jnp.inf), jnp.full(level.shape, jnp.inf))
    return jnp.where(jnp.abs(found) < _TINY, 0.0, found)


def _marginal(family: Distribution) -> Distribution:
    """The distribution of each element by itself."""
    if isinstance(family, MultivariateNormal):
        return Normal(family.loc, jnp.sqrt(family.variance()))
    if traits.event_ndim(family):
        raise ModelError(f"a {type(family).__name__} has no cdf or quantile")
    return family


def _collapsed(
    weights: Array, components: _Components, kind: type[Normal | LogNormal]
) -> _Components:
    """Replace normals that have one scale and normally distributed locations by their sum.

    That mixture is exactly one normal, which a coarse grid of points would only approximate.
    """

    def arguments(family: Distribution) -> list[Array]:
        normal = cast(Normal, _marginal(family))
        return jnp.broadcast_arrays(normal.loc, normal.scale)

    loc, scale = components(arguments)
    mean, variance, is_normal = _moments(weights, loc)
    mean_scale, scale_variance, _ = _moments(weights, scale)
    is_normal &= scale_variance <= _EQUAL_SCALES * mean_scale**2
    loc = jnp.where(is_normal, mean, loc)
    scale = jnp.where(is_normal, (variance + mean_scale**2) ** 0.5, scale)
    return lambda function: jax.vmap(lambda *pair: function(kind(*pair)))(loc, scale)


def _of_draw(mixture: Mixture, name: str, what: Summary, at: Array) -> Array:
    """A summary of a variable that is not integrated over: its family, mixed over the rest."""
    weights, variable = mixture.weights, mixture.program.trace.variables[name]

    def families(function: Callable[[Distribution], PyTree]) -> PyTree:
        # A `RecordedFamily` has all the methods of a `Distribution` that are called here.
        return mixture.each(lambda replay: function(cast(Distribution, replay.families[name])))

    if what == "probs":
        return average(weights, families(lambda family: jnp.exp(family.log_prob(at))))
    if what in ("mean", "variance"):
        means = families(lambda family: family.mean())
        mean = average(weights, means)
        if what == "mean":
            return mean
        # This is the law of total variance.
        return average(weights, families(lambda family: family.variance()) + (means - mean) ** 2)
    components: _Components = families
    if variable.family in _NORMAL_FAMILIES and variable.builtin and mixture.points:
        components = _collapsed(weights, families, _NORMAL_FAMILIES[variable.family])

    def log_tails(x: Array) -> Array:
        return jnp.stack(components(lambda family: traits.log_tails(_marginal(family), x)), axis=1)

    def tails(x: Array) -> Array:
        return average(weights, jnp.exp(log_tails(x)))

    if what == "log_odds":
        logs = jnp.moveaxis(log_tails(at), 0, -1)
        below, above = log_sum_exp(jnp.where(weights > 0, logs + jnp.log(weights), -jnp.inf))
        return below - above
    return tails(at)[0] if what == "cdf" else _quantile(tails, at)


def _of_latent(
    mixture: Mixture, name: str, point_shape: tuple[int, int, int], what: Summary, at: Array
) -> Array:
    """A summary of a continuous latent. Its cdf is computed on its log or logit scale.

    There, the points for each value of the finite variables are replaced by one normal with their
    mean and variance. If they lie on a fine grid and are not normal, each gets a kernel instead.
    """

    def value_and_bounds(replay: Replay) -> list[Array]:
        bounds = traits.bounds(replay.families[name])
        return jnp.broadcast_arrays(replay.outcomes[name], *map(jnp.asarray, bounds))

    values, low, high = mixture.each(value_and_bounds)
    if what in ("mean", "variance"):
        mean, variance, _ = _moments(mixture.weights, values)
        return mean if what == "mean" else variance
    outside_count, node_count, _ = point_shape

    def by_node(array: Array) -> Array:
        """Put the nodes on axis 0, and the values of all the finite variables on axis 1."""
        array = array.reshape((outside_count, node_count, -1, *array.shape[1:])).swapaxes(0, 1)
        return array.reshape((node_count, -1, *array.shape[3:]))

    weights, unbounded, low, high = map(
        by_node, (mixture.weights, to_line(values, low, high), low, high)
    )
    centre, variance, is_normal = _moments(weights / weights.sum(axis=0), unbounded)
    width = variance**0.5
    grid = next(((side,) * k for k, (side, _) in GRIDS.items() if side**k == node_count), None)
    if grid is not None:
        on_grid = unbounded.reshape(grid + unbounded.shape[1:])
        steps = jnp.array([jnp.gradient(on_grid, axis=k) for k in range(len(grid))])
        step = jnp.nan_to_num(jnp.abs(steps)).max(axis=0).reshape(unbounded.shape)
        centre = jnp.where(is_normal, centre, unbounded)
        width = jnp.where(is_normal, width, _BANDWIDTH * step)

    def tails(x: Array) -> tuple[Array, ...]:
        z = (to_line(jnp.clip(x, low, high), low, high) - centre) / jnp.maximum(width, _TINY)
        z = jnp.clip(z, -_FARTHEST, _FARTHEST)
        # This term makes the kernel one of fourth order, so that smoothing adds no variance.
        correction = 0.0 if grid is None else jnp.where(is_normal, 0.0, z * norm.pdf(z) / 2)
        both = norm.cdf(z) + correction, norm.cdf(-z) - correction
        return tuple(average(weights, tail).sum(axis=0).clip(0, 1) for tail in both)

    return tails(at)[0] if what == "cdf" else _quantile(tails, at)
