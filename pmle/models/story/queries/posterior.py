"""Inverse probability: one variable, or a table of them, given what a row shows."""

from collections.abc import Callable
from typing import Any

import numpy as np
from tabulate import tabulate

from pmle.data.labels import are_numbers
from pmle.errors import DataError, ModelError
from pmle.models.story.elimination import Scope
from pmle.models.story.queries import summaries
from pmle.models.story.queries.query import Query
from pmle.numerics.settings import pmle_settings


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
        if not are_numbers(self.labels):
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


def prediction(posterior: Posterior) -> np.ndarray:
    """In each row, the most probable label of a text variable, or else its mean."""
    if posterior._labels is not None and not are_numbers(posterior._labels):
        return np.array(posterior._labels)[posterior.probs.argmax(axis=-1)]
    return posterior.mean


def in_order(answers: list[tuple[np.ndarray, np.ndarray]], axis: int = 0) -> np.ndarray:
    """One array from the answers for several sets of rows, each given after its row numbers."""
    rows, values = zip(*answers, strict=True)
    return np.concatenate(values, axis).take(np.argsort(np.concatenate(rows)), axis)


def interleaved(parts: list[tuple[np.ndarray, Posterior]]) -> Posterior:
    """One posterior from those of several sets of rows, each given after its row numbers."""
    first = parts[0][1]
    if first._probs is not None:
        probs = in_order([(rows, part.probs) for rows, part in parts])
        return Posterior(first._name, first._labels, probs)
    shape = (sum(len(rows) for rows, _ in parts), *first.mean.shape[1:])

    def ask(what: str, at: Any) -> np.ndarray:
        at = np.broadcast_to(at, np.broadcast_shapes(np.shape(at), shape))
        axis = at.ndim - len(shape)
        return in_order(
            [(rows, part._ask(what, at.take(rows, axis))) for rows, part in parts], axis
        )

    return Posterior(first._name, None, None, ask)


def table(query: Query, keep: Scope) -> np.ndarray:
    """The joint probabilities of the finite variables `keep`, in each row."""
    probs, data = query.each(summaries.piece_table, keep), query.data
    for row in np.flatnonzero(np.isnan(probs).reshape(query.count, -1).any(axis=1))[:1]:
        told = "; ".join(
            data[name].describe((int(row),))
            for name in query.trace.present
            if name not in keep and not data[name].sparse
        )
        raise DataError(
            f"row {row} is impossible at these parameters, so nothing follows from it ({told})"
        )
    return probs


def posterior(query: Query, name: str) -> Posterior:
    """The posterior of the variable that the query wants."""
    trace, program = query.trace, query.rows.program
    variable, labels = trace.variables[name], trace.labels(name)
    if variable.discrete and name in (*program.sizes, *program.plan.integrated):
        options = program.options(name)[..., None] == np.array(variable.outcomes)
        return Posterior(name, labels, np.tensordot(table(query, (name,)), options, 1))
    if query.latent_posterior is None:
        table(query, ())

    def ask(what: str, at: Any) -> np.ndarray:
        shape = (query.count, *variable.shape)
        at = np.broadcast_to(at, np.broadcast_shapes(np.shape(at), shape))
        with pmle_settings():
            points = at.reshape((-1, *shape)).swapaxes(0, 1)
            results = query.each(summaries.piece_summary, name, what, query.shape, at=points)
        return results.swapaxes(0, 1).reshape(at.shape)

    if variable.outcomes is not None:
        outcomes = np.array(variable.outcomes, float).reshape((-1, 1) + (1,) * len(variable.shape))
        return Posterior(name, labels, np.moveaxis(ask("probs", outcomes), 0, -1))
    return Posterior(name, None, None, ask)
