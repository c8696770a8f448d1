"""Made-up rows and parameters, by whose log-densities a saved fit tells its model from another."""

import contextlib
import math
import zlib
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from pmle.data.column import Column
from pmle.data.dataset import Dataset
from pmle.models.bound import Priors
from pmle.models.model import Model
from pmle.models.story.sketch import key
from pmle.models.story.story import Story
from pmle.numerics.compiling import jit

_ROWS = 100
_MOST_CELLS = 2**16
_EXTREME = 1e8
"""Beyond this a log-density is mostly rounding, which differs between machines and releases."""


def _rounded_range(values: np.ndarray, *, whole: bool) -> tuple[np.ndarray, np.ndarray]:
    """The ends of each element's range, rounded inwards to two digits of its length."""
    seen = np.isfinite(values)
    low, high = (
        values.min(0, where=seen, initial=np.inf),
        values.max(0, where=seen, initial=-np.inf),
    )
    low, high = np.where(seen.any(0), [low, high], 0.0)
    length = np.where(high > low, high - low, np.abs(low) + (low == 0))
    unit = np.maximum(10 ** (np.floor(np.log10(length)) - 1), whole)
    return np.ceil(low / unit) * unit, np.floor(high / unit) * unit


def _made_up(model: Model, column: Column, rows: int, rng: np.random.Generator) -> Any:
    """Rows across the column's levels or its rough range, which hold nothing else of its own."""
    shape = (rows, *column.values.shape[1:]) if column.values.ndim else ()
    order = rng.permutation(math.prod(shape)).reshape(shape)
    if levels := model._levels.get(column.name):
        return np.array(levels)[order % len(levels)]
    if column.sparse or column.text or column.values.dtype == bool:
        return (order % 3 > 0).astype(int if column.sparse else bool)
    values = np.atleast_1d(column.values)
    values = values[:: 1 + values.size // 2**22].astype(float)
    whole = not (values[np.isfinite(values)] % 1).any()
    low, high = _rounded_range(values, whole=whole)
    # Every other value is near the low end, where most of a skewed column lies.
    made = low + (high - low) * rng.random(shape) ** (1 + 3 * (order % 2))
    return np.asarray(made.round() if whole else made).astype(column.values.dtype)


def _story_terms(model: Story, points: list[Any], data: Dataset) -> list[np.ndarray]:
    """Each variable's term in each row, with made-up latents; then a digest of what it reads."""
    count = len(data[data.names[0]].values)
    sketch, data = model._read(data)
    cells = {cell: np.stack([blank] * count) for cell, blank in sketch.blank_cells().items()}
    for name, variable in sketch.variables.items():
        if variable.role == "latent":
            cells[key(name, "value")] += 1 if variable.discrete else 0.3
    for name in sketch.present:
        column = data[name]
        codes = column.codes(model._levels[name]) if name in model._levels else None
        levelled = column.text or (name in sketch.variables and sketch.variables[name].levelled)
        for part, own in (("value", codes if levelled else column.values), ("code", codes)):
            if key(name, part) in cells:
                cells[key(name, part)][:] = own

    def terms(params: Any, cells: Any) -> Any:
        closed = sketch.jaxpr
        return jax.core.eval_jaxpr(closed.jaxpr, closed.consts, *jax.tree.leaves((params, cells)))

    compiled = jit(jax.vmap(terms, (None, 0)))
    sharing = [(v.name, v.role, v.per, v.upper) for v in sketch.variables.values()]
    digest = zlib.crc32(repr((sharing, sorted(sketch.looked_for))).encode()) % 2**16
    return [np.concatenate([*map(np.ravel, compiled(own, cells)), [digest]]) for own in points]


def _response(model: Model, made: dict[str, Any]) -> np.ndarray:
    """At each of the probe's points: the terms for its rows, and the log-prior."""
    layout, data = model._layout(), Dataset(made["columns"])
    points, data.bare = [layout.tree(own) for own in np.atleast_2d(made["values"])], made["bare"]
    priors = Priors(layout, model._log_prior)
    log_prior = jax.jit(priors.log_prior) if priors.has_prior else lambda _: 0.0
    if not made["columns"]:
        terms = [np.zeros(0) for _ in points]
    elif isinstance(model, Story):
        terms = _story_terms(model, points, data)
    else:
        terms = [model._terms(params, data) for params in points]
    return np.concatenate([np.append(t, log_prior(p)) for t, p in zip(terms, points, strict=True)])


def probe(model: Model, z: np.ndarray, columns: Sequence[Column], *, bare: bool) -> dict[str, Any]:
    """Made-up rows, a point near the start and one near z, and what the model makes of them."""
    layout, rng = model._layout(), np.random.default_rng(0)
    shift = 0.1 + 0.3 * np.cos(np.arange(layout.size)) ** 2
    near = layout.from_edge(z, 5.0) * (1 + 1e-3 * shift)
    values = np.stack([layout.values(own) for own in (layout.start()[0] + shift, near)])
    made: dict[str, Any] = {"values": values, "columns": {}, "bare": bare}

    width = sum(math.prod(own.values.shape[1:]) for own in columns)
    lengths = [[int(np.clip(_MOST_CELLS // max(width, 1), 3, _ROWS))] * len(columns)]
    if sum(math.prod(own.values.shape) for own in columns) <= _MOST_CELLS:
        # A log_joint may run only on data of its own lengths.
        lengths.append([math.prod(own.values.shape[:1]) for own in columns])
    for counts in lengths:
        pairs = zip(columns, counts, strict=True)
        full = made | {"columns": {own.name: _made_up(model, own, n, rng) for own, n in pairs}}
        with contextlib.suppress(Exception):  # the user's code may refuse these rows in any way
            return full | {"response": _response(model, full)}
    return made | {"response": _response(model, made)}


def answers(model: Model, made: dict[str, Any]) -> bool:
    """Whether the model gives a probe's log-densities."""
    response, expected = _response(model, made), made["response"]
    telling = np.abs(expected) < _EXTREME
    return response.shape == expected.shape and np.allclose(
        response[telling], expected[telling], 1e-6, 1e-7
    )
