"""One observed variable of a fit, with its fitted distribution in each row."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from pmle.dist import traits
from pmle.errors import ModelError, listing
from pmle.fitting.record import Fit, estimation_of
from pmle.models import explain
from pmle.models.definition import Labels
from pmle.models.log_joint import WholeData
from pmle.models.story.queries import sampling
from pmle.models.story.sources import StoryRows
from pmle.models.story.variables import key
from pmle.numerics.arrays import Params
from pmle.numerics.settings import pmle_settings


@dataclass(frozen=True)
class Outcome:
    """Each value lies from `low` to `high`. `cdf` takes points with the rows on the last axis."""

    name: str
    low: np.ndarray
    high: np.ndarray
    weights: np.ndarray
    discrete: bool
    cdf: Callable[[np.ndarray], np.ndarray]
    labels: Labels | None = None


def _choose(name: str | None, names: list[str]) -> str:
    if name in names or (name is None and len(names) == 1):
        return name or names[0]
    if not names:
        raise ModelError(
            "this picture needs a column of single values that is drawn from a family of pmle.dist"
        )
    raise ModelError(f"name the variable to show: one of {listing(map(repr, names))}")


def outcome(fit: Fit, name: str | None) -> Outcome:
    """The variable of that name, or the only one."""
    with pmle_settings():
        source = estimation_of(fit).problem().rows
        source.require_in_memory()
        if isinstance(source, StoryRows):
            return _of_story(source, fit.params, name)
        assert isinstance(source, WholeData)
        return _of_log_joint(source, fit.params, name)


def _of_story(source: StoryRows, params: Params, name: str | None) -> Outcome:
    trace, rows, order = source.trace, source.rows, list(source.trace.variables)
    name = _choose(
        name, [v.name for v in trace.variables.values() if v.role == "draw" and not v.shape]
    )
    variable, arrays = trace.variables[name], rows.inputs.arrays
    low = arrays[key(name, "value")]
    high = arrays.get(key(name, "upper"), low)
    if variable.censored and variable.upper is None:
        flags = sampling.flags(rows, params)[name]
        low, high = np.where(flags, low + variable.discrete, low), np.where(flags, np.inf, low)
    missing = (
        source.data[name].missing if variable.upper is None else np.isinf(low) & np.isinf(high)
    )
    seen = np.arange(rows.count) if missing is None else np.flatnonzero(~missing)
    # Each variable is judged given those that come before it in the story.
    hidden = {*order[order.index(name) + 1 :]}
    if any(other.per for other in trace.variables.values()):
        # A group's effect would be drawn towards the very value that is being judged.
        hidden |= {name, variable.upper or name}
    data = source.data.take([column for column in trace.present if column not in hidden], seen)
    posterior = trace.model.posterior(params, name, data, None)

    def by_code(x: np.ndarray) -> np.ndarray:
        return (posterior.probs * (np.arange(len(posterior.labels)) <= x[..., None])).sum(axis=-1)

    return Outcome(
        name,
        low[seen],
        high[seen],
        source.row_weights()[seen],
        variable.discrete,
        by_code if variable.levelled else posterior.cdf,
        trace.labels(name) if variable.levelled else None,
    )


def _of_log_joint(source: WholeData, params: Params, name: str | None) -> Outcome:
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

    def cdf(points: np.ndarray) -> np.ndarray:
        with pmle_settings():
            return np.exp(
                family.log_cdf(np.broadcast_to(points, np.broadcast_shapes(points.shape, x.shape)))
            )

    aligned = weights is not None and weights.shape == x.shape
    return Outcome(name, x, x, weights if aligned else np.ones(len(x)), family.discrete, cdf)
