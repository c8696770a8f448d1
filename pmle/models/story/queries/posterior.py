"""`Posterior`, the distribution of one variable in each row, and the functions that make one."""

from collections.abc import Callable
from typing import TypeVar

import numpy as np
from numpy.typing import ArrayLike
from tabulate import tabulate

from pmle.data.labels import Label, are_numbers
from pmle.errors import DataError, ModelError
from pmle.models.story.elimination import Scope
from pmle.models.story.packed.inputs import describe_row
from pmle.models.story.queries import summaries
from pmle.models.story.queries.query import Query
from pmle.models.story.queries.summaries import Summary
from pmle.models.story.trace import StoryTrace
from pmle.numerics.settings import pmle_settings

_LEVEL_SLACK = 1e-12
"""A cumulative probability within this share of a quantile's level has reached it."""
_ROWS_SHOWN = 10
"""How many rows a posterior prints."""

_Value = TypeVar("_Value")
_Summarise = Callable[[Summary, np.ndarray], np.ndarray]
"""It computes a summary in each row, at arguments that broadcast against the rows."""
_NO_ARGUMENT = np.zeros(())
"""What is passed for a moment, which ignores the argument's value."""


class Posterior:
    """A variable's distribution in each row, given the rest of that row.

    A finite variable has `probs` and `labels`. A numeric one has `mean`, `sd`, `cdf` and
    `quantile`, for which a draw keeps its family, mixed over whatever is unseen. All the results
    are NumPy arrays. `Story.posterior` and `Fit.posterior` make one.

    >>> import pmle
    >>> coin = pmle.iid(pmle.dist.Bernoulli, prob="bias")
    >>> toss = coin.posterior({}, "x", {"bias": [0.5, 0.9]})
    >>> toss.labels
    [0, 1]
    >>> toss.probs.round(6)
    array([[0.5, 0.5],
           [0.1, 0.9]])
    >>> print(toss.mean.round(6), toss.sd.round(6))
    [0.5 0.9] [0.5 0.3]
    """

    def __init__(
        self,
        name: str,
        labels: tuple[Label, ...] | None,
        probs: np.ndarray | None,
        summarise: _Summarise | None = None,
    ) -> None:
        self._name, self._labels, self._probs = name, labels, probs
        self._summarise = summarise or self._from_probs

    def _if_finite(self, value: _Value | None) -> _Value:
        if value is None:
            raise ModelError(f"{self._name!r} is not finite: use mean, sd, cdf and quantile")
        return value

    @property
    def probs(self) -> np.ndarray:
        """The probability of each level in each row, with the levels on the last axis."""
        return self._if_finite(self._probs)

    @property
    def labels(self) -> list[Label]:
        """The levels, in the order of `probs`."""
        return list(self._if_finite(self._labels))

    @property
    def mean(self) -> np.ndarray:
        """The mean in each row."""
        return self._summarise("mean", _NO_ARGUMENT)

    @property
    def sd(self) -> np.ndarray:
        """The standard deviation in each row."""
        return np.sqrt(self._summarise("variance", _NO_ARGUMENT))

    def cdf(self, x: ArrayLike) -> np.ndarray:
        """The cumulative distribution function in each row.

        Args:
            x: a number, or an array that broadcasts against `mean`.

        Returns:
            P(variable <= x), in the broadcast shape.

        >>> import pmle
        >>> coin = pmle.iid(pmle.dist.Bernoulli, prob="bias")
        >>> coin.posterior({}, "x", {"bias": [0.5, 0.9]}).cdf(0).round(6)
        array([0.5, 0.1])
        """
        return self._summarise("cdf", np.asarray(x, float))

    def quantile(self, q: ArrayLike) -> np.ndarray:
        """The quantile function in each row.

        Args:
            q: a level from 0 to 1, or an array of them that broadcasts against `mean`.

        Returns:
            The smallest x with cdf(x) >= q, in the broadcast shape.

        >>> import pmle
        >>> coin = pmle.iid(pmle.dist.Bernoulli, prob="bias")
        >>> coin.posterior({}, "x", {"bias": [0.5, 0.9]}).quantile(0.25)
        array([0., 1.])
        """
        q = np.asarray(q, float)
        if not ((q >= 0) & (q <= 1)).all():
            raise ModelError(f"a quantile's level must lie between 0 and 1, not {q}")
        return self._summarise("quantile", q)

    def _from_probs(self, what: Summary, at: np.ndarray) -> np.ndarray:
        if not are_numbers(self.labels):
            raise ModelError(f"{self._name!r} is text, so it has no {what}: use probs and labels")
        order = np.argsort(np.array(self.labels))
        values, probs = np.array(self.labels, float)[order], self.probs[..., order]
        if what == "cdf":
            # The last term is NaN where the argument is, and 0 even where that is infinite.
            return (probs * (values <= at[..., None])).sum(axis=-1) + 0 * np.tanh(at)
        if what == "quantile":
            passed = (probs.cumsum(axis=-1) < at[..., None] * (1 - _LEVEL_SLACK)).sum(axis=-1)
            found = values[np.minimum(passed, len(values) - 1)]
            return np.where(np.isnan(probs[..., 0]), np.nan, found)
        mean = probs @ values
        return mean if what == "mean" else (probs * (values - mean[..., None]) ** 2).sum(axis=-1)

    def to_dict(self) -> dict[str, list[float]]:
        """The posterior as a table, ready for pandas or Polars.

        Returns:
            A column of probabilities for each level of a finite variable, or else the columns
            "mean" and "sd". An entry is itself a list if the variable is a vector.

        >>> import pmle
        >>> coin = pmle.iid(pmle.dist.Bernoulli, prob="bias")
        >>> list(coin.posterior({}, "x", {"bias": [0.5, 0.9]}).to_dict())
        ['0', '1']
        """
        if self._probs is None:
            return {"mean": self.mean.tolist(), "sd": self.sd.tolist()}
        return {str(label): self.probs[..., k].tolist() for k, label in enumerate(self.labels)}

    def __repr__(self) -> str:
        columns = self.to_dict()
        count = len(next(iter(columns.values())))
        head = {name: column[:_ROWS_SHOWN] for name, column in columns.items()}
        title = f"Posterior of {self._name!r} in {count:,} row{'s' * (count != 1)}"
        more = "\n..." if count > _ROWS_SHOWN else ""
        return f"{title}\n{tabulate(head, 'keys', showindex=True)}{more}"


def prediction(posterior: Posterior) -> np.ndarray:
    """In each row, the most probable label of a text variable, or else its mean."""
    if posterior._labels is not None and not are_numbers(posterior._labels):
        best, unknown = posterior.probs.argmax(axis=-1), np.isnan(posterior.probs).any(axis=-1)
        labels = [*posterior._labels, None] if unknown.any() else posterior._labels
        return np.array(labels)[np.where(unknown, -1, best)]
    return posterior.mean


def log_odds(posterior: Posterior, x: np.ndarray) -> np.ndarray:
    """log P(draw <= x) - log P(draw > x) in each row, for a draw that is not finite."""
    return posterior._summarise("log_odds", x)


def mean_alone(name: str, mean: np.ndarray, lack: DataError) -> Posterior:
    """A posterior for rows that lack what the spread reads, which raises `lack` for all else."""

    def summarise(what: Summary, at: np.ndarray) -> np.ndarray:
        if what != "mean":
            raise lack
        return mean.copy()

    return Posterior(name, None, None, summarise)


def of_samples(trace: StoryTrace, name: str, draws: np.ndarray) -> Posterior:
    """The distribution of a variable's outcomes, which have rows on axis 0 and paths on axis 1."""
    if (outcomes := trace.variables[name].outcomes) is not None:
        probs = np.stack([(draws == outcome).mean(axis=1) for outcome in outcomes], axis=-1)
        return Posterior(name, trace.labels(name), probs)
    ascending, count = np.sort(np.moveaxis(draws, 1, -1)), draws.shape[1]

    def summarise(what: Summary, at: np.ndarray) -> np.ndarray:
        if what in ("mean", "variance"):
            return ascending.mean(axis=-1) if what == "mean" else ascending.var(axis=-1)
        at = _broadcast(at, ascending.shape[:-1])[..., None]
        if what == "cdf":
            return np.where(np.isnan(at[..., 0]), np.nan, (ascending <= at).mean(axis=-1))
        places = (np.ceil(at * count * (1 - _LEVEL_SLACK)) - 1).clip(0).astype(int)
        every = np.broadcast_to(ascending, (*at.shape[:-1], count))
        return np.take_along_axis(every, places, axis=-1)[..., 0]

    return Posterior(name, None, None, summarise)


def unknown_in(posterior: Posterior, rows: np.ndarray) -> Posterior:
    """The same posterior, but with NaN for all its results in the rows of this mask."""
    if not rows.any():
        return posterior

    def blanked(values: np.ndarray, own_axes: int) -> np.ndarray:
        return np.where(rows.reshape((-1,) + (1,) * (own_axes - 1)), np.nan, values)

    def summarise(what: Summary, at: np.ndarray) -> np.ndarray:
        return blanked(posterior._summarise(what, at), posterior.mean.ndim)

    probs = posterior._probs
    probs = None if probs is None else blanked(probs, probs.ndim)
    return Posterior(posterior._name, posterior._labels, probs, summarise)


def among_unknown(posterior: Posterior, asked: np.ndarray, shape: tuple[int, ...]) -> Posterior:
    """The posterior of the rows of a mask, with NaN for the others. One value has this shape."""
    if asked.all():
        return posterior
    shape = (len(asked), *shape)

    def spread(values: np.ndarray, axis: int) -> np.ndarray:
        whole = np.full((*values.shape[:axis], len(asked), *values.shape[axis + 1 :]), np.nan)
        whole[(slice(None),) * axis + (asked,)] = values
        return whole

    def summarise(what: Summary, at: np.ndarray) -> np.ndarray:
        at = _broadcast(at, shape)
        axis = at.ndim - len(shape)
        return spread(posterior._summarise(what, at.compress(asked, axis)), axis)

    probs = None if posterior._probs is None else spread(posterior._probs, 0)
    return Posterior(posterior._name, posterior._labels, probs, summarise)


def in_order(answers: list[tuple[np.ndarray, np.ndarray]], axis: int = 0) -> np.ndarray:
    """Join the answers for several sets of rows, given as (row numbers, answer), in row order."""
    rows, values = zip(*answers, strict=True)
    return np.concatenate(values, axis).take(np.argsort(np.concatenate(rows)), axis)


def _broadcast(at: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    try:
        return np.broadcast_to(at, np.broadcast_shapes(at.shape, shape))
    except ValueError:
        raise ModelError(
            f"an argument of shape {at.shape} does not suit a posterior of shape {shape}. Give one "
            "number, or one for each row, or put several on a first axis, as in x[:, None]."
        ) from None


def interleaved(parts: list[tuple[np.ndarray, Posterior]]) -> Posterior:
    """Join the posteriors for several sets of rows, given as (row numbers, posterior)."""
    first = parts[0][1]
    if first._probs is not None:
        probs = in_order([(rows, part.probs) for rows, part in parts])
        return Posterior(first._name, first._labels, probs)
    shape = (sum(len(rows) for rows, _ in parts), *first.mean.shape[1:])

    def summarise(what: Summary, at: np.ndarray) -> np.ndarray:
        at = _broadcast(at, shape)
        axis = at.ndim - len(shape)
        answers = [(rows, part._summarise(what, at.take(rows, axis))) for rows, part in parts]
        return in_order(answers, axis)

    return Posterior(first._name, None, None, summarise)


def table(query: Query, keep: Scope) -> np.ndarray:
    """Each row's joint probabilities of the finite variables `keep`. An impossible row raises."""
    probs = query.each(summaries.piece_table, keep)
    for row in query.asked[np.isnan(probs).reshape(query.count, -1).any(axis=1)][:1]:
        given = [name for name in query.trace.present if name not in keep]
        shown = describe_row(query.data, given, int(row))
        raise DataError(
            f"row {row} is impossible at these parameters, so nothing follows from it ({shown})"
        )
    return probs


def posterior(query: Query, name: str) -> Posterior:
    """The posterior of the variable that the query wants."""
    trace, program = query.trace, query.rows.program
    variable, labels = trace.variables[name], trace.labels(name)
    if variable.discrete and name in (*program.plan.summed, *program.plan.integrated):
        # The table runs over the variable's joint values, and this gives each element's marginal.
        indicators = program.values_of(name)[..., None] == np.array(variable.outcomes)
        return Posterior(name, labels, np.tensordot(table(query, (name,)), indicators, 1))
    if query.latent_posterior is None:  # A `LatentPosterior` checks the rows for itself.
        table(query, ())

    def summarise(what: Summary, at: np.ndarray) -> np.ndarray:
        shape = (query.count, *variable.shape)
        at = _broadcast(at, shape)
        with pmle_settings():
            by_row = at.reshape((-1, *shape)).swapaxes(0, 1)
            results = query.each(summaries.piece_summary, name, what, query.shape, at=by_row)
        return results.swapaxes(0, 1).reshape(at.shape)

    if variable.outcomes is not None:
        outcomes = np.array(variable.outcomes, float).reshape((-1, 1) + (1,) * len(variable.shape))
        return Posterior(name, labels, np.moveaxis(summarise("probs", outcomes), 0, -1))
    return Posterior(name, None, None, summarise)
