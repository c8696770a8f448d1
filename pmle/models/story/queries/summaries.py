"""Summaries of one row's posterior, in JAX: a mixture over its points and its summed variables."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.stats import norm

from pmle.dist import LogNormal, MultivariateNormal, Normal, traits
from pmle.errors import ModelError
from pmle.latents.rules import GRIDS
from pmle.models.pieces import over_chunks
from pmle.models.problem import Part
from pmle.models.story.elimination import Scope
from pmle.models.story.program import RowProgram
from pmle.models.story.replay import Replay
from pmle.models.story.variables import key
from pmle.numerics.inversion import first_true
from pmle.numerics.logspace import log_sum_exp, to_line

Each = Callable[[Callable[[Any], Any]], Any]


class _Mixture:
    """A row's points, each with every value of the summed variables `scope`, on one axis."""

    def __init__(
        self, program: RowProgram, params: Any, cells: dict[str, Any], scope: Scope
    ) -> None:
        self.program, self.params, self.scope = program, params, scope
        self.points = {c[6:]: cells.pop(c) for c in list(cells) if c.startswith("point ")}
        logs = cells.pop("logs")
        self.cells, self._count = program.complete(cells), len(logs)
        tables = self._at_points(lambda cells: program.row_table(params, cells, scope).ravel())
        totals = log_sum_exp(tables)
        if self.points:
            given = jnp.where(jnp.isfinite(totals)[:, None], tables - totals[:, None], -jnp.inf)
            logs = logs[:, None] + (given if scope else 0.0)
        else:
            logs = tables
        self.weights = jnp.exp(logs - log_sum_exp(logs.ravel())).ravel()
        """NaN if the row is impossible."""

    def _at_points(self, function: Callable[[dict[str, Any]], Any]) -> Any:
        return jax.vmap(lambda point: function(self.cells | point), axis_size=self._count)(
            self.points
        )

    def each(self, function: Callable[[Replay], Any]) -> Any:
        """`function` of the story's run for each component, stacked."""

        def one(cells: dict[str, Any]) -> Any:
            return function(Replay(self.program.trace, self.params, cells))

        values = self._at_points(lambda cells: self.program.over(self.scope, one, cells))
        skipped = 1 + len(self.scope)
        return jax.tree.map(lambda v: v.reshape(self.weights.shape + v.shape[skipped:]), values)


def piece_table(program: RowProgram, keep: Scope, params: Any, part: Part) -> Array:
    """Each row's joint probabilities of the finite variables `keep`; NaN if it is impossible."""
    summed = tuple(name for name in keep if name in program.sizes)

    def table(cells: dict[str, Any]) -> Array:
        mixture = _Mixture(program, params, cells, summed)
        probs = mixture.weights.reshape(-1, *(program.sizes.get(name, 1) for name in keep))
        for axis, name in enumerate(keep, 1):
            if name not in summed:
                options = program.options(name)
                same = mixture.points[key(name, "value")][:, None] == options
                same = same.reshape(len(probs), len(options), -1).all(axis=-1)
                probs *= jnp.expand_dims(same, tuple({*range(1, probs.ndim)} - {axis}))
        return probs.sum(axis=0)

    return over_chunks(jax.vmap(table), part)


def _average(weights: Array, values: Array) -> Array:
    shaped = weights.reshape(weights.shape + (1,) * (values.ndim - weights.ndim))
    return jnp.where(shaped > 0, shaped * values, 0.0).sum(axis=0)


def _moments(weights: Array, values: Array) -> tuple[Array, Array, Array]:
    """The mean, the variance, and whether the next two moments are a normal's."""
    mean = _average(weights, values)
    second, third, fourth = (_average(weights, (values - mean) ** k) for k in (2, 3, 4))
    excess = jnp.abs(third) * second**0.5 + jnp.abs(fourth - 3 * second**2)
    return mean, second, excess <= 1e-6 * second**2


def _quantile(tails: Callable[[Array], Any], at: Array) -> Array:
    def reached(x: Array) -> Array:
        below, above = tails(x)
        there = jnp.where(
            at > 0.5, above <= (1 - at) * (1 + 1e-13), (below >= at * (1 - 1e-13)) & (below > 0)
        )
        return jnp.where(jnp.isnan(below), x > 1, there)

    found = first_true(reached, jnp.full(at.shape, -jnp.inf), jnp.full(at.shape, jnp.inf))
    return jnp.where(jnp.abs(found) < 1e-300, 0.0, found)


def _elements(family: Any) -> Any:
    """The distribution of each element on its own."""
    if isinstance(family, MultivariateNormal):
        return Normal(family.loc, jnp.sqrt(family.variance()))
    if traits.event_ndim(family):
        raise ModelError(f"a {type(family).__name__} has no cdf or quantile")
    return family


def _merged(weights: Array, each: Each, kind: Any) -> Each:
    """Normals of one scale at normal locations are one normal, however coarse the points."""
    loc, scale = each(lambda f: jnp.broadcast_arrays(_elements(f).loc, _elements(f).scale))
    mean, variance, normal = _moments(weights, loc)
    usual, spread, _ = _moments(weights, scale)
    normal &= spread <= 1e-20 * usual**2
    loc, scale = (
        jnp.where(normal, mean, loc),
        jnp.where(normal, (variance + usual**2) ** 0.5, scale),
    )
    return lambda function: jax.vmap(lambda *own: function(kind(*own)))(loc, scale)


def _of_observable(mixture: _Mixture, name: str, what: str, at: Array) -> Array:
    """Its own family, mixed over what is unseen."""
    weights, variable = mixture.weights, mixture.program.trace.variables[name]

    def families(function: Callable[[Any], Any]) -> Any:
        return mixture.each(lambda replay: function(replay.families[name]))

    if what == "probs":
        return _average(weights, families(lambda family: jnp.exp(family.log_prob(at))))
    if what in ("mean", "variance"):
        means = families(lambda family: family.mean())
        mean = _average(weights, means)
        if what == "mean":
            return mean
        return _average(weights, families(lambda family: family.variance()) + (means - mean) ** 2)
    kind = {"Normal": Normal, "MultivariateNormal": Normal, "LogNormal": LogNormal}.get(
        variable.family
    )
    each = (
        _merged(weights, families, kind)
        if kind and variable.builtin and mixture.points
        else families
    )

    def tails(x: Array) -> Array:
        logs = each(lambda family: traits.log_tails(_elements(family), x))
        return _average(weights, jnp.exp(jnp.stack(logs, axis=1)))

    return tails(at)[0] if what == "cdf" else _quantile(tails, at)


def _of_latent(
    mixture: _Mixture, name: str, counts: tuple[int, ...], what: str, at: Array
) -> Array:
    """A continuous latent. Its cdf smooths the points on the latent's own log or logit scale."""

    def placed(replay: Replay) -> Any:
        ends = traits.bounds(replay.families[name])
        return jnp.broadcast_arrays(replay.outcomes[name], *map(jnp.asarray, ends))

    values, low, high = mixture.each(placed)
    if what in ("mean", "variance"):
        return _moments(mixture.weights, values)[what == "variance"]

    def by_node(own: Array) -> Array:
        """With the nodes on axis 0, and the values of all finite variables on axis 1."""
        own = own.reshape((*counts[:2], -1, *own.shape[1:])).swapaxes(0, 1)
        return own.reshape((counts[1], -1, *own.shape[3:]))

    weights, lines, low, high = map(
        by_node, (mixture.weights, to_line(values, low, high), low, high)
    )
    centre, variance, normal = _moments(weights / weights.sum(axis=0), lines)
    width = variance**0.5
    if sides := [(side,) * k for k, (side, _) in GRIDS.items() if side**k == counts[1]]:
        on_grid = lines.reshape(sides[0] + lines.shape[1:])
        steps = jnp.array([jnp.gradient(on_grid, axis=k) for k in range(len(sides[0]))])
        step = jnp.nan_to_num(jnp.abs(steps)).max(axis=0).reshape(lines.shape)
        centre, width = jnp.where(normal, centre, lines), jnp.where(normal, width, 0.8 * step)

    def tails(x: Array) -> tuple[Array, ...]:
        s = (to_line(jnp.clip(x, low, high), low, high) - centre) / jnp.maximum(width, 1e-300)
        s = jnp.clip(s, -40, 40)
        # This term takes out the variance that smoothing adds.
        sharper = jnp.where(normal, 0.0, s * norm.pdf(s) / 2) if sides else 0.0
        both = norm.cdf(s) + sharper, norm.cdf(-s) - sharper
        return tuple(_average(weights, own).sum(axis=0).clip(0, 1) for own in both)

    return tails(at)[0] if what == "cdf" else _quantile(tails, at)


def piece_summary(
    program: RowProgram, name: str, what: str, counts: tuple[int, ...], params: Any, part: Part
) -> Array:
    """A variable's "mean", "variance", "cdf", "quantile" or "probs", at each row's points "at"."""

    def summary(cells: dict[str, Any]) -> Array:
        points = cells.pop("at")
        mixture = _Mixture(program, params, cells, program.summed_above(name))

        def summarise(at: Array) -> Array:
            if name in program.plan.integrated:
                value = _of_latent(mixture, name, counts, what, at)
            else:
                value = _of_observable(mixture, name, what, at)
            shape = jnp.broadcast_shapes(value.shape, at.shape)
            value = jnp.where(jnp.isnan(mixture.weights).any(), jnp.nan, value)
            return jnp.broadcast_to(value, shape).reshape(at.shape)

        return jax.vmap(summarise)(points)

    return over_chunks(jax.vmap(summary), part)
