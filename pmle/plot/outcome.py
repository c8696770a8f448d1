"""One observed variable of a fit, with its fitted distribution in each row."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from pmle.errors import ModelError, listing
from pmle.fitting.result import Fit
from pmle.models import explain
from pmle.models.story import sampling
from pmle.models.story.story import Story
from pmle.models.story.variables import key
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
    labels: tuple[Any, ...] | None = None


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
        return (_of_story if isinstance(fit.model, Story) else _of_log_joint)(fit, name)


def _of_story(fit: Fit, name: str | None) -> Outcome:
    bound: Any = fit._problem
    bound.require_at_hand()
    sketch, rows, order = bound.sketch, bound.rows, list(bound.sketch.variables)
    name = _choose(
        name, [v.name for v in sketch.variables.values() if v.role == "draw" and not v.shape]
    )
    variable, arrays = sketch.variables[name], rows.cells.arrays
    low = arrays[key(name, "value")]
    high = arrays.get(key(name, "upper"), low)
    if variable.censored and variable.upper is None:
        flags = sampling.flags(rows, fit.params)[name]
        low, high = np.where(flags, low + variable.discrete, low), np.where(flags, np.inf, low)
    missing = bound.data[name].missing if variable.upper is None else np.isinf(low) & np.isinf(high)
    seen = np.arange(rows.count) if missing is None else np.flatnonzero(~missing)
    # Each variable is judged given those that come before it in the story.
    hidden = {*order[order.index(name) + 1 :]}
    if any(own.per for own in sketch.variables.values()):
        # A group's effect would be drawn towards the very value that is being judged.
        hidden |= {name, variable.upper or name}
    data = bound.data.take([own for own in sketch.present if own not in hidden], seen)
    posterior = bound.model._posterior(fit.params, name, data, None)

    def by_code(x: np.ndarray) -> np.ndarray:
        return (posterior.probs * (np.arange(len(posterior.labels)) <= x[..., None])).sum(axis=-1)

    return Outcome(
        name,
        low[seen],
        high[seen],
        bound.row_weights()[seen],
        variable.discrete,
        by_code if variable.levelled else posterior.cdf,
        sketch.labels(name) if variable.levelled else None,
    )


def _of_log_joint(fit: Fit, name: str | None) -> Outcome:
    bound = fit._problem
    arrays, weights, _ = bound.parts[0]
    found: dict[str, list[explain.Use]] = {}
    for use in explain.replay(bound.program.call, fit.params, arrays):
        for column in bound.columns():
            if (
                use.x.ndim == 1
                and not use.family._support_ndim
                and np.array_equal(column.values, use.x)
            ):
                found.setdefault(column.name, []).append(use)
    # A column with several densities is mixed or censored by hand, so none of them is its own.
    name = _choose(name, [own for own, uses in found.items() if len(uses) == 1])
    family, x = found[name][0].family, found[name][0].x

    def cdf(points: np.ndarray) -> np.ndarray:
        with pmle_settings():
            return np.exp(
                family.log_cdf(np.broadcast_to(points, np.broadcast_shapes(points.shape, x.shape)))
            )

    aligned = weights is not None and weights.shape == x.shape
    return Outcome(name, x, x, weights if aligned else np.ones(len(x)), family.discrete, cdf)
