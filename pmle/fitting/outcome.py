"""One observed variable of a fit, with its fitted distribution in each row.

Residuals, tests of fit and plots all start from here. Each variable is judged given those that come
before it in the story.
"""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy.special import expit, log_expit, ndtri_exp

from pmle.data.dataset import BARE, Dataset
from pmle.data.labels import are_numbers
from pmle.dist import traits
from pmle.errors import DataError, ModelError, listing
from pmle.fitting.estimation import Estimation
from pmle.models import explain
from pmle.models.definition import Labels
from pmle.models.log_joint.rows import WholeData
from pmle.models.story.bound.sources import StoryRows
from pmle.models.story.integral.effects import Effects
from pmle.models.story.packed.packing import PackedRows
from pmle.models.story.queries import posterior, sampling
from pmle.models.story.queries.query import Query
from pmle.models.story.recording import SUMMARIES
from pmle.models.story.sequence import history
from pmle.models.story.trace import StoryTrace
from pmle.models.story.variables import key
from pmle.numerics.arrays import Params
from pmle.numerics.settings import pmle_settings

Moment = Literal["mean", "sd"]
_LEAST_STEP = 1e-300
"""The nearest that a point comes to 0 from below, since compiled code rounds less to 0."""


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """The values of a variable in the rows that show it. Each lies from `low` to `high`."""

    name: str
    low: np.ndarray
    high: np.ndarray
    """Both are NaN for a vector's missing elements, and count the levels if there are `labels`."""
    weights: np.ndarray
    origin: np.ndarray
    """Each row's place in the data of the fit."""
    discrete: bool
    log_odds: Callable[[np.ndarray], np.ndarray]
    """log P(X <= x) - log P(X > x), for points that broadcast against `low`."""
    moment: Callable[[Moment], np.ndarray]
    labels: Labels | None = None
    probs: np.ndarray | None = None
    """If its outcomes are categories, the probability of each, on a last axis."""

    def cdf(self, x: np.ndarray) -> np.ndarray:
        """P(X <= x)."""
        return expit(self.log_odds(x))

    def repeated(self) -> np.ndarray:
        """The number of each row, as often as its whole weight says."""
        return np.repeat(np.arange(len(self.weights)), self.weights.astype(int))

    @property
    def values(self) -> np.ndarray:
        """The values as numbers, and NaN where they are censored."""
        if self.labels is None:
            return np.where(self.low == self.high, self.low, np.nan)
        numbers = np.append(_numbers(self.name, self.labels), np.nan)
        return numbers[np.nan_to_num(self.low, nan=-1).astype(int)]

    def quantile_residuals(
        self, rng: np.random.Generator, rows: np.ndarray | slice = slice(None)
    ) -> np.ndarray:
        """Dunn and Smyth's residuals: the normal score of a point within each value's step."""
        # Looking just below a measurement finds any mass at it, as on the edge of a `Clipped`.
        step = 1 if self.discrete else np.maximum(np.spacing(np.abs(self.low)), _LEAST_STEP)
        before = np.where(np.isinf(self.low), self.low, self.low - step)
        odds = self.log_odds(np.stack([before, self.high]))[:, rows]
        # A seed's own stream may be the very one from which the user simulated a covariate.
        share = rng.spawn(1)[0].random(odds.shape[1:])
        shares = np.log(np.stack([1 - share, share]))
        with np.errstate(invalid="ignore"):
            below, above = (np.logaddexp(*(shares + log_expit(side * odds))) for side in (1, -1))
        return np.sign(above - below) * ndtri_exp(np.minimum(below, above))


def _numbers(name: str, labels: Labels) -> np.ndarray:
    """The number that each level stands for. Two levels of text count as 0 and 1."""
    if not are_numbers(labels) and len(labels) > 2:
        raise ModelError(f'{name!r} is text, so it has no mean: use kind="quantile"')
    return np.array(labels if are_numbers(labels) else range(len(labels)), float)


def _choose(name: str | None, names: list[str]) -> str:
    if name in names or (name is None and len(names) == 1):
        return name or names[0]
    if not names:
        raise ModelError("this needs a column of values that is drawn from a family of pmle.dist")
    wrong = "" if name is None else f", not {name!r}"
    raise ModelError(f"name the variable to show: one of {listing(map(repr, names))}{wrong}")


def draw_named(trace: StoryTrace, name: str | None, *, vectors: bool = True) -> str:
    """The draw of that name, or the only one."""
    draws = [v for v in trace.variables.values() if v.role == "draw" and not v.sparse]
    return _choose(name, [draw.name for draw in draws if vectors or not draw.shape])


def outcome(
    estimation: Estimation, name: str | None, *, given_effects: bool, vectors: bool = False
) -> Outcome:
    """The variable of that name, or the only one. Effects are at their modes or integrated out."""
    with pmle_settings():
        source = estimation.problem().rows
        source.require_in_memory()
        params = estimation.layout.tree(estimation.values)
        if isinstance(source, StoryRows):
            if not source.rows.count:
                raise DataError("the data have no rows, so there is nothing to check the fit on")
            name = draw_named(source.trace, name, vectors=vectors)
            known = estimation.effects() if given_effects else None
            seen = of_story(source.rows, params, name, known)
            # The rows of one of several groups are numbered as they are in the whole table.
            numbers = source.given[BARE if source.given.bare else name].origin
            if numbers is None:
                return seen
            return dataclasses.replace(seen, origin=np.searchsorted(numbers, seen.origin))
        assert isinstance(source, WholeData)
        return of_log_joint(source, params, name)


def of_story(rows: PackedRows, params: Params, name: str, known: Effects | None) -> Outcome:
    """A story's draw in these rows, given the effects if they are `known`."""
    trace, data, arrays = rows.trace, rows.inputs.data, rows.inputs.arrays
    variable, order = trace.variables[name], list(trace.variables)
    low = arrays[key(name, "value")]
    high = arrays.get(key(name, "upper"), low)
    if variable.censored and variable.upper is None:
        flags = sampling.flags(rows, params)[name]
        if variable.shape and flags.any():
            raise ModelError(f"{name!r} is a censored vector, which has no residuals")
        flags = flags.reshape(-1, *(1 for _ in variable.shape))
        low, high = np.where(flags, low + variable.discrete, low), np.where(flags, np.inf, low)
    missing = data[name].missing if variable.upper is None else np.isinf(low) & np.isinf(high)
    seen = np.arange(rows.count)
    if missing is not None:
        low, high = (np.where(missing, np.nan, end) for end in (low, high))
        seen = np.flatnonzero(~missing.reshape(rows.count, -1).all(axis=1))

    unseen, count, among = order[order.index(name) :], rows.count, None
    if trace.sequencing:
        # Later rows need all that a row shows, so it is hidden only from the row itself.
        seen = among = seen[~np.broadcast_to(rows.inputs.given, count)[seen]]
    else:
        kept = [column for column in trace.present if column not in (variable.upper, *unseen)]
        data, count, unseen = data.take(kept, seen), len(seen), []
    asked = trace.model.trace(data, SUMMARIES)
    held = _modes(asked, params, data, count, known)
    ask = functools.partial(history.ask, asked, params, data, count, None if held else known)
    query = ask(wanted=[name], hidden=unseen, among=among, held=held)
    fitted = posterior.posterior(query, name)
    labels = trace.labels(name) if variable.levelled else None
    log_odds, moment = (
        functools.partial(posterior.log_odds, fitted),
        functools.partial(getattr, fitted),
    )
    if variable.outcomes is not None:
        log_odds = functools.partial(_finite_log_odds, fitted.probs, np.array(variable.outcomes))
    if labels is not None:
        moment = functools.partial(_levelled_moment, fitted.probs, name, labels)
    return Outcome(
        name=name,
        low=low[seen],
        high=high[seen],
        weights=np.ones(len(seen)) if rows.weights is None else rows.weights[seen],
        origin=np.asarray(rows.origin)[seen],
        discrete=variable.discrete,
        log_odds=log_odds,
        moment=moment,
        labels=labels,
        probs=fitted.probs if variable.categories or variable.levelled else None,
    )


def _modes(
    trace: StoryTrace, params: Params, data: Dataset, count: int, known: Effects | None
) -> dict[str, np.ndarray]:
    """The coordinates of each row's effects at their mode. A group's class has no such point."""
    if known is None or known.has_classes:
        return {}
    query = Query(trace, params, data, count, known, wanted=known.integrated)
    latents = query.latent_posterior
    assert latents is not None
    modes = latents.program.coordinate_cells(latents.row_modes()[:, 0])
    return {name: modes[key(name, "coordinates")] for name in known.places}


def _finite_log_odds(probs: np.ndarray, values: np.ndarray, x: np.ndarray) -> np.ndarray:
    below, above = (probs * side(values, x[..., None]) for side in (np.less_equal, np.greater))
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.log(below.sum(axis=-1)) - np.log(above.sum(axis=-1))


def _levelled_moment(probs: np.ndarray, name: str, labels: Labels, what: Moment) -> np.ndarray:
    numbers = _numbers(name, labels)
    mean = probs @ numbers
    return mean if what == "mean" else np.sqrt((probs * (numbers - mean[..., None]) ** 2).sum(-1))


def of_log_joint(source: WholeData, params: Params, name: str | None) -> Outcome:
    """The column on which a log-joint calls one family's `log_prob`."""
    found: dict[str, list[explain.Use]] = {}
    for use in source.uses(params):
        single = use.x.ndim == 1 and not traits.event_ndim(use.family)
        for column in source.columns():
            if single and np.array_equal(column.values, use.x):
                found.setdefault(column.name, []).append(use)
    # A column with several densities is mixed or censored by hand, so none of them is its own.
    name = _choose(name, [column for column, uses in found.items() if len(uses) == 1])
    weights = source.parts[0].weights
    family, x = found[name][0].family, found[name][0].x

    def log_odds(points: np.ndarray) -> np.ndarray:
        with pmle_settings():
            return np.subtract(*traits.log_tails(family, points + np.zeros(x.shape)))

    def moment(what: Moment) -> np.ndarray:
        with pmle_settings():
            value = family.mean() if what == "mean" else family.variance() ** 0.5
            return np.broadcast_to(value, x.shape)

    return Outcome(
        name=name,
        low=x,
        high=x,
        weights=weights if weights is not None and weights.shape == x.shape else np.ones(len(x)),
        origin=np.arange(len(x)),
        discrete=family.discrete,
        log_odds=log_odds,
        moment=moment,
    )
