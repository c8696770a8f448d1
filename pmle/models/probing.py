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
from pmle.models.definition import Definition
from pmle.models.story.definition import StoryDefinition
from pmle.models.story.variables import key
from pmle.numerics.compiling import jit

_ROWS = 100
_MOST_CELLS = 2**16
_EXTREME = 1e8
"""A log-density beyond this is far in a tail, where rounding differs more between releases."""
_TOLERANCE, _EXTREME_TOLERANCE = 1e-6, 1e-4
"""Relative differences that two evaluations of the same model stay within."""
_MOST_TERMS = 1000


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


def _made_up(model: Definition, column: Column, rows: int, rng: np.random.Generator) -> Any:
    """Rows across the column's levels or its rough range, which hold nothing else of its own."""
    shape = (rows, *column.values.shape[1:]) if column.values.ndim else ()
    order = rng.permutation(math.prod(shape)).reshape(shape)
    if levels := model.levels.get(column.name):
        made = np.array(levels)[order % len(levels)]
        return made.tolist() if made.dtype == object else made
    if column.kind in "sUb":
        return (order % 3 > 0).astype(int if column.sparse else bool)
    values = np.atleast_1d(column.values)
    values = values[:: 1 + values.size // 2**22].astype(float)
    whole = not (values[np.isfinite(values)] % 1).any()
    low, high = _rounded_range(values, whole=whole)
    # Every other value is near the low end, where most of a skewed column lies.
    made = low + (high - low) * rng.random(shape) ** (1 + 3 * (order % 2))
    return np.asarray(made.round() if whole else made).astype(int if column.kind == "i" else float)


def _story_terms(model: StoryDefinition, points: list[Any], data: Dataset) -> list[np.ndarray]:
    """Each variable's term in each row, with made-up latents; then a digest of what it reads."""
    count = len(data[data.names[0]].values)
    sketch, data = model.read(data)
    cells = {cell: np.stack([blank] * count) for cell, blank in sketch.blank_cells().items()}
    for name, variable in sketch.variables.items():
        if variable.role == "latent":
            cells[key(name, "value")] += 1 if variable.discrete else 0.3
    for name in sketch.present:
        column = data[name]
        codes = column.codes(model.levels[name]) if name in model.levels else None
        levelled = column.text or (name in sketch.variables and sketch.variables[name].levelled)
        for part, own in (("value", codes if levelled else column.values), ("code", codes)):
            if key(name, part) in cells:
                cells[key(name, part)][:] = own

    def terms(params: Any, cells: Any) -> Any:
        closed = sketch.jaxpr
        return jax.core.eval_jaxpr(closed.jaxpr, closed.consts, *sketch.arguments(params, cells))

    compiled = jit(jax.vmap(terms, (None, 0)))
    sharing = [(v.name, v.role, v.per, v.upper) for v in sketch.variables.values()]
    digest = zlib.crc32(repr((sharing, sorted(sketch.looked_for))).encode()) % 2**16
    return [np.concatenate([*map(np.ravel, compiled(own, cells)), [digest]]) for own in points]


def _repeated(rows: Any, length: int | None) -> Any:
    return rows if length is None else np.asarray(rows)[np.arange(length) % len(rows)]


def _response(model: Definition, made: dict[str, Any]) -> np.ndarray:
    """At each of the probe's points: the terms for its rows, and the log-prior."""
    layout, lengths = model.layout(), made.get("lengths", {})
    data = Dataset(
        {name: _repeated(own, lengths.get(name)) for name, own in made["columns"].items()}
    )
    points, data.bare = [layout.tree(own) for own in np.atleast_2d(made["values"])], made["bare"]
    log_prior = jax.jit(prior.__call__) if (prior := model.prior()) else lambda _: 0.0
    if made.get("refused"):
        terms = [np.zeros(0) for _ in points]
    elif isinstance(model, StoryDefinition):
        terms = _story_terms(model, points, data)
    else:
        terms = [np.ravel(model.terms(params, data)) for params in points]
        terms = [own[:: 1 + len(own) // _MOST_TERMS] if lengths else own for own in terms]
    return np.concatenate([np.append(t, log_prior(p)) for t, p in zip(terms, points, strict=True)])


def probe(
    model: Definition, z: np.ndarray, columns: Sequence[Column], *, bare: bool
) -> dict[str, Any]:
    """Made-up rows, a point near the start and one near z, and what the model makes of them."""
    layout, rng = model.layout(), np.random.default_rng(0)
    shift = 0.1 + 0.3 * np.cos(np.arange(layout.size)) ** 2
    near = layout.from_edge(z, 5.0) * (1 + 1e-3 * shift)
    values = np.stack([layout.values(own) for own in (layout.start()[0] + shift, near)])
    made: dict[str, Any] = {"values": values, "columns": {}, "bare": bare}

    width = sum(math.prod(own.values.shape[1:]) for own in columns)
    count = int(np.clip(_MOST_CELLS // max(width, 1), 3, _ROWS))
    made["columns"] = {own.name: _made_up(model, own, count, rng) for own in columns}
    # A log_joint may run only on data of its own lengths. The rows are then repeated to those.
    lengths = {own.name: own.values.shape[0] for own in columns if own.values.ndim}
    for attempt in (made, made | {"lengths": lengths}):
        with contextlib.suppress(Exception):  # the user's code may refuse these rows in any way
            return attempt | {"response": _response(model, attempt)}
    refused = made | {"columns": {}, "refused": True}
    return refused | {"response": _response(model, refused)}


def from_format_1(made: dict[str, Any]) -> dict[str, Any]:
    """A probe of format 1, with only its point near the estimates.

    Its other point can lie so far in a truncated family's tail that the recorded values are wrong.
    """
    values = np.atleast_2d(made["values"])
    response = np.split(made["response"], len(values))[-1]
    return made | {"values": values[-1:], "response": response, "refused": not made["columns"]}


def answers(model: Definition, made: dict[str, Any]) -> bool:
    """Whether the model gives a probe's log-densities."""
    response, expected = _response(model, made), made["response"]
    if response.shape != expected.shape:
        return False
    # A value that overflowed in one evaluation may be merely huge in another.
    found, wanted = (
        np.clip(own[~np.isnan(expected)], -1e150, 1e150) for own in (response, expected)
    )
    tolerance = np.where(np.abs(wanted) < _EXTREME, _TOLERANCE, _EXTREME_TOLERANCE)
    return bool(np.all(np.abs(found - wanted) <= tolerance * (np.abs(wanted) + 0.1)))
