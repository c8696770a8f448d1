"""Recognise a saved fit's model by its log-densities on made-up rows.

A *probe* is a few synthetic rows, two sets of parameter values, and the model's *response*: its
terms and log-prior there. A file holds the probe in place of any training row. The probe's keys and
the order of the response are part of the format.
"""

import contextlib
import math
import zlib
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from pmle.data.column import Column
from pmle.data.dataset import Dataset
from pmle.data.nesting import flattened, nested
from pmle.models.definition import Definition
from pmle.models.log_joint.definition import LogJoint
from pmle.models.story.definition import StoryDefinition
from pmle.models.story.variables import FIRST, key
from pmle.numerics.arrays import Params
from pmle.numerics.compiling import jit

Probe = dict[str, Any]

_LEAST_ROWS, _MOST_ROWS, _MOST_CELLS = 3, 100, 2**16
"""A probe has as many rows as fit in this many cells, which keeps the file small."""
_MOST_SCANNED = 2**22
"""About this many cells of a column are enough to find its rough range."""
_MOST_TERMS = 1000
"""About this many terms are kept of a model that runs only on data of its full length."""
_EDGE_DISTANCE = 5.0
"""An estimate on a bound moves in to this coordinate, where the terms depend on it again."""
_EXTREME = 1e8
"""A log-density beyond this is far in a tail, where rounding differs more between releases."""
_OVERFLOW = 1e150
"""Log-densities beyond this count as equal: one evaluation may overflow where another does not."""
_TOLERANCE, _EXTREME_TOLERANCE = 1e-6, 1e-4
"""Relative differences that two evaluations of the same model stay within."""
_LEAST_SIZE = 0.1
"""Added to each log-density's size, in nats, so that one near 0 has an absolute tolerance."""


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


def _made_up(
    model: Definition, column: Column, rows: int, rng: np.random.Generator
) -> ArrayLike | list[object]:
    """Synthetic rows that reveal nothing of a column but its levels or its rough range."""
    shape = (rows, *column.values.shape[1:]) if column.values.ndim else ()
    order = rng.permutation(math.prod(shape)).reshape(shape)
    if levels := model.levels.get(column.name):
        made = np.array(levels)[order % len(levels)]
        return made.tolist() if made.dtype == object else made
    if column.kind in "sUb":
        return (order % 3 > 0).astype(int if column.sparse else bool)
    values = np.atleast_1d(column.values)
    values = values[:: 1 + values.size // _MOST_SCANNED].astype(float)
    whole = not (values[np.isfinite(values)] % 1).any()
    low, high = _rounded_range(values, whole=whole)
    # Every other value is near the low end, where most of a skewed column lies.
    made = low + (high - low) * rng.random(shape) ** (1 + 3 * (order % 2))
    return np.asarray(made.round() if whole else made).astype(int if column.kind == "i" else float)


def _story_terms(model: StoryDefinition, points: list[Params], data: Dataset) -> list[np.ndarray]:
    """Each variable's term in each row, with made-up latents; then a digest of what it reads."""
    count = len(data[data.names[0]].values)
    trace, data = model.read(data)
    cells = {cell: np.stack([blank] * count) for cell, blank in trace.blank_cells().items()}
    for name, variable in trace.variables.items():
        if variable.role == "latent":
            cells[key(name, "value")] += 1 if variable.discrete else 0.3
    for number, name in enumerate([FIRST, *trace.carries]):
        if (cell := cells.get(key(name, "value"))) is not None:
            # Each differs from the others, and whole ones are 0 or 1 so that they can be indices.
            made_up = np.cos((1 + number) * np.arange(cell.size)).reshape(cell.shape) ** 2
            cell[:] = 0.1 + made_up if cell.dtype == float else made_up > 0.6
    for name in trace.present:
        column = data[name]
        codes = column.codes(model.levels[name]) if name in model.levels else None
        levelled = column.text or (name in trace.variables and trace.variables[name].levelled)
        for part, values in (("value", codes if levelled else column.values), ("code", codes)):
            if key(name, part) in cells:
                cells[key(name, part)][:] = values

    def terms(params: Params, cells: dict[str, jax.Array]) -> list[jax.Array]:
        closed = trace.jaxpr
        return jax.core.eval_jaxpr(closed.jaxpr, closed.consts, *trace.arguments(params, cells))

    compiled = jit(jax.vmap(terms, (None, 0)))
    along = [variable for variable in trace.variables.values() if variable.along]
    sharing: list[object] = [(v.name, v.role, v.per, v.upper) for v in trace.variables.values()]
    sharing += [(v.name, v.family, v.along, repr(v.process)) for v in along]
    digest = zlib.crc32(repr((sharing, sorted(trace.looked_for))).encode()) % 2**16
    return [np.concatenate([*map(np.ravel, compiled(p, cells)), [digest]]) for p in points]


def _repeated(rows: np.ndarray, length: int | None) -> np.ndarray:
    return rows if length is None else np.asarray(rows)[np.arange(length) % len(rows)]


def _response(model: Definition, probe: Probe) -> np.ndarray:
    """At each of the probe's points: the rows' terms, any `expected_rows`, and the log-prior."""
    layout, lengths = model.layout(), probe.get("lengths", {})
    columns = flattened(probe["columns"]).items()
    data = Dataset({name: _repeated(rows, lengths.get(name)) for name, rows in columns})
    data.bare = probe["bare"]
    points = [layout.tree(values) for values in np.atleast_2d(probe["values"])]
    log_prior = jit(prior.__call__) if (prior := model.prior()) else lambda _: 0.0
    if probe.get("refused"):
        terms = [np.zeros(0) for _ in points]
    elif isinstance(model, StoryDefinition):
        terms = _story_terms(model, points, data)
    else:
        assert isinstance(model, LogJoint)
        terms = [np.ravel(model.terms(params, data, joint=True)) for params in points]
        terms = [t[:: 1 + len(t) // _MOST_TERMS] for t in terms] if lengths else terms
    if expected := model.traced_expected_rows():
        terms = [np.append(t, expected(p)) for t, p in zip(terms, points, strict=True)]
    return np.concatenate([np.append(t, log_prior(p)) for t, p in zip(terms, points, strict=True)])


def make_probe(model: Definition, z: np.ndarray, columns: Sequence[Column], *, bare: bool) -> Probe:
    """A probe with one point near the start, and one near the free coordinates z."""
    layout, rng = model.layout(), np.random.default_rng(0)
    # Each coordinate moves by a different amount, so that two swapped parameters are noticed.
    shift = 0.1 + 0.3 * np.cos(np.arange(layout.size)) ** 2
    near = layout.from_edge(z, _EDGE_DISTANCE) * (1 + 1e-3 * shift)
    values = np.stack([layout.values(layout.start()[0] + shift), layout.values(near)])
    width = sum(math.prod(column.values.shape[1:]) for column in columns)
    count = int(np.clip(_MOST_CELLS // max(width, 1), _LEAST_ROWS, _MOST_ROWS))
    rows = {column.name: _made_up(model, column, count, rng) for column in columns}
    probe: Probe = {"values": values, "columns": nested(rows), "bare": bare}

    # A log_joint may run only on data of its own lengths. The rows are then repeated to those.
    lengths = {column.name: column.values.shape[0] for column in columns if column.values.ndim}
    for attempt in (probe, probe | {"lengths": lengths}):
        with contextlib.suppress(Exception):  # the user's code may refuse these rows in any way
            return attempt | {"response": _response(model, attempt)}
    refused = probe | {"columns": {}, "refused": True}
    return refused | {"response": _response(model, refused)}


def from_format_1(probe: Probe) -> Probe:
    """A probe of format 1, with only its point near the estimates.

    Its other point can lie so far in a truncated family's tail that the recorded values are wrong.
    """
    values = np.atleast_2d(probe["values"])
    response = np.split(probe["response"], len(values))[-1]
    return probe | {"values": values[-1:], "response": response, "refused": not probe["columns"]}


def matches(model: Definition, probe: Probe) -> bool:
    """Whether the model gives a probe's log-densities."""
    found, expected = _response(model, probe), probe["response"]
    if found.shape != expected.shape:
        return False
    found, expected = np.clip([found, expected], -_OVERFLOW, _OVERFLOW)[:, ~np.isnan(expected)]
    tolerance = np.where(np.abs(expected) < _EXTREME, _TOLERANCE, _EXTREME_TOLERANCE)
    return bool(np.all(np.abs(found - expected) <= tolerance * (np.abs(expected) + _LEAST_SIZE)))
