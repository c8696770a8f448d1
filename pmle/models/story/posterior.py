"""Inverse probability: one variable, or a table of them, given what a row shows."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from tabulate import tabulate

from pmle.dist import Distribution, MultivariateNormal, Normal
from pmle.errors import DataError, ModelError
from pmle.models.bound import Part
from pmle.models.story import packing
from pmle.models.story.elimination import Scope
from pmle.models.story.program import RowProgram
from pmle.models.story.rows import Rows
from pmle.models.story.sketch import Replay
from pmle.numerics.inversion import first_true
from pmle.numerics.logspace import log_sum_exp


class Posterior:
    """A variable's distribution in each row, given the rest of that row. It holds NumPy.

    A finite variable has `probs` and `labels`. A numeric one has `mean`, `sd`, `cdf` and
    `quantile`; an observable keeps its own family there, mixed over whatever is unseen.
    """

    def __init__(
        self, name: str, labels: tuple[Any, ...] | None, probs: Any, ask: Any = None
    ) -> None:
        self._name, self._labels, self._probs = name, labels, probs
        self._ask: Callable[[str, Any], Any] = ask or self._from_probs

    def _finite(self, value: Any) -> Any:
        if value is None:
            raise ModelError(f"{self._name!r} is not finite: use mean, sd, cdf and quantile")
        return value

    @property
    def probs(self) -> np.ndarray:
        """The probability of each level (last axis) in each row."""
        return self._finite(self._probs)

    @property
    def labels(self) -> list[Any]:
        """The levels, in the order of `probs`."""
        return list(self._finite(self._labels))

    @property
    def mean(self) -> np.ndarray:
        """The mean in each row."""
        return self._ask("mean", 0.0)

    @property
    def sd(self) -> np.ndarray:
        """The standard deviation in each row."""
        return np.sqrt(self._ask("variance", 0.0))

    def cdf(self, x: Any) -> np.ndarray:
        """P(variable <= x) in each row. `x` broadcasts against `mean`."""
        return self._ask("cdf", np.asarray(x, float))

    def quantile(self, q: Any) -> np.ndarray:
        """The smallest x with cdf(x) >= q in each row. `q` broadcasts against `mean`."""
        q = np.asarray(q, float)
        if not ((q >= 0) & (q <= 1)).all():
            raise ModelError(f"a quantile's level must lie between 0 and 1, not {q}")
        return self._ask("quantile", q)

    def _from_probs(self, what: str, at: Any) -> np.ndarray:
        if isinstance(self.labels[0], str):
            raise ModelError(f"{self._name!r} is text, so it has no {what}: use probs and labels")
        order = np.argsort(self.labels)
        values, probs = np.array(self.labels, float)[order], self.probs[..., order]
        if what == "cdf":
            return (probs * (values <= at[..., None])).sum(axis=-1) + 0 * np.tanh(at)
        if what == "quantile":
            passed = (probs.cumsum(axis=-1) < at[..., None] * (1 - 1e-12)).sum(axis=-1)
            return values[np.minimum(passed, len(values) - 1)]
        mean = probs @ values
        return mean if what == "mean" else (probs * (values - mean[..., None]) ** 2).sum(axis=-1)

    def _prediction(self) -> np.ndarray:
        if self._labels is not None and isinstance(self._labels[0], str):
            return np.array(self._labels)[self.probs.argmax(axis=-1)]
        return self.mean

    def to_dict(self) -> dict[str, list[Any]]:
        """A column for each level, or else `mean` and `sd`; ready for pandas or Polars."""
        if self._probs is None:
            return {"mean": self.mean.tolist(), "sd": self.sd.tolist()}
        return {str(label): self.probs[..., k].tolist() for k, label in enumerate(self.labels)}

    def __repr__(self) -> str:
        columns = self.to_dict()
        count = len(next(iter(columns.values())))
        head = tabulate({name: own[:10] for name, own in columns.items()}, "keys", showindex=True)
        return (
            f"Posterior of {self._name!r} in {count:,} row{'s' * (count != 1)}\n{head}"
            + "\n..." * (count > 10)
        )


def _piece_table(program: RowProgram, keep: Scope, params: Any, part: Part) -> Array:
    return packing.over_chunks(jax.vmap(lambda cells: program.row_table(params, cells, keep)), part)


def table(rows: Rows, params: Any, keep: Scope) -> np.ndarray:
    """The joint probabilities of the summed variables `keep`, in each row."""
    logs = rows.each(_piece_table, (keep,), params)
    axes = tuple(range(1, logs.ndim))
    top = logs.max(axis=axes, keepdims=True)
    for row in np.flatnonzero(~np.isfinite(top))[:1]:
        told = "; ".join(
            rows.cells.data[name].describe((int(row),))
            for name in rows.sketch.present
            if name not in keep and not rows.cells.data[name].sparse
        )
        raise DataError(
            f"row {row} is impossible at these parameters, so nothing follows from it ({told})"
        )
    probs = np.exp(logs - top)
    return probs / probs.sum(axis=axes, keepdims=True)


def mixed(
    what: str, weights: Array, each: Callable[[Callable[[Any], Any]], Any], at: Array
) -> Array:
    """A summary of a mixture. `each(f)` stacks `f(component)` along the axis of `weights`."""

    def average(values: Array) -> Array:
        shaped = weights.reshape(weights.shape + (1,) * (values.ndim - 1))
        return jnp.where(shaped > 0, shaped * values, 0.0).sum(axis=0)

    def tails(x: Array) -> Array:
        return jnp.exp(jnp.stack(each(lambda family: _elements(family)._log_tails(x)), axis=1))

    if what == "cdf":
        return average(tails(at))[0]
    if what == "probs":
        return average(each(lambda family: jnp.exp(family.log_prob(at))))
    if what == "quantile":

        def reached(x: Array) -> Array:
            below, above = average(tails(x))
            there = jnp.where(
                at > 0.5, above <= (1 - at) * (1 + 1e-13), (below >= at * (1 - 1e-13)) & (below > 0)
            )
            return jnp.where(jnp.isnan(below), x > 1, there)

        found = first_true(reached, jnp.full(at.shape, -jnp.inf), jnp.full(at.shape, jnp.inf))
        return jnp.where(jnp.abs(found) < 1e-300, 0.0, found)
    means = each(lambda family: family.mean())
    if what == "mean":
        return average(means)
    return average(each(lambda family: family.variance()) + (means - average(means)) ** 2)


def _elements(family: Any) -> Any:
    """The distribution of each element on its own."""
    if isinstance(family, MultivariateNormal):
        return Normal(family.loc, jnp.sqrt(family.variance()))
    if family._support_ndim:
        raise ModelError(f"a {type(family).__name__} has no cdf or quantile")
    return family


def _piece_summary(program: RowProgram, name: str, what: str, params: Any, part: Part) -> Array:
    """A summary of an observable: its own family, mixed over the summed variables above it."""
    scope = tuple(parent for parent in program.sketch.parents[name] if parent in program.sizes)

    def summary(cells: dict[str, Any]) -> Array:
        points = cells.pop("at")
        logs = program.row_table(params, cells, scope).ravel()

        def each(function: Callable[[Any], Any]) -> Any:
            def one(cells: dict[str, Any]) -> Any:
                replay = Replay(program.sketch, cells)
                replay.run(params)
                family = replay.declared[name].family
                if not isinstance(family, Distribution):
                    raise ModelError(f"the posterior of {name!r} needs a family from pmle.dist")
                return function(family)

            values = program.over(scope, one, program.complete(cells))
            return jax.tree.map(lambda v: v.reshape((len(logs), *v.shape[len(scope) :])), values)

        def summarise(at: Array) -> Array:
            value = mixed(what, jnp.exp(logs - log_sum_exp(logs)), each, at)
            return jnp.broadcast_to(value, jnp.broadcast_shapes(value.shape, at.shape)).reshape(
                at.shape
            )

        return jax.vmap(summarise)(points)

    return packing.over_chunks(jax.vmap(summary), part)


def posterior(rows: Rows, params: Any, name: str) -> Posterior:
    """The posterior of one variable. `rows` must have been made with that variable wanted."""
    sketch, program = rows.sketch, rows.program
    variable = sketch.variables[name]
    labels = sketch.labels(name)
    if name in program.sizes:
        options = program.options(name)[..., None] == np.array(variable.outcomes)
        return Posterior(name, labels, np.tensordot(table(rows, params, (name,)), options, 1))
    table(rows, params, ())

    def ask(what: str, at: Any) -> np.ndarray:
        shape = (rows.count, *variable.shape)
        at = np.broadcast_to(at, np.broadcast_shapes(np.shape(at), shape))
        with jax.enable_x64():
            points = at.reshape((-1, *shape)).swapaxes(0, 1)
            results = rows.each(_piece_summary, (name, what), params, at=points)
        return results.swapaxes(0, 1).reshape(at.shape)

    if variable.outcomes is not None:
        outcomes = np.array(variable.outcomes, float).reshape((-1, 1) + (1,) * len(variable.shape))
        return Posterior(name, labels, np.moveaxis(ask("probs", outcomes), 0, -1))
    return Posterior(name, None, None, ask)
