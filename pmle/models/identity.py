"""What a saved fit keeps of its model: its coding, and enough to tell it from another."""

import math
import zlib
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from pmle.data.column import Column
from pmle.data.dataset import Dataset
from pmle.errors import ModelError, listing
from pmle.models.bound import Priors
from pmle.models.model import Model
from pmle.models.story.sketch import Form, key
from pmle.models.story.story import Story

_ROWS = 3


def _made_up(model: Model, column: Column, shift: int) -> Any:
    """A few rows of the column's kind, which hold nothing of its own."""
    shape = (_ROWS, *column.values.shape[1:]) if column.values.ndim else ()
    count = np.arange(math.prod(shape)).reshape(shape) + shift
    if levels := model._levels.get(column.name):
        return np.array(levels)[count % len(levels)]
    if column.sparse or column.values.dtype.kind != "f":
        return (count % 3 > 0).astype(bool if column.values.dtype == bool else int)
    whole = not (column.values[:100] % 1 > 0).any()
    return np.ones(shape) * (count % 3 > 0) if whole else np.asarray(0.2 + 0.1 * (count % 7))


def _story_terms(model: Story, params: Any, data: Dataset) -> np.ndarray:
    """Each variable's term in each row, with made-up latents; then a digest of what it reads."""
    sketch, data = model._read(data)
    cells = {cell: np.stack([blank] * _ROWS) for cell, blank in sketch.blank_cells().items()}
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

    def terms(cells: Any) -> Any:
        closed = sketch.jaxpr
        return jax.core.eval_jaxpr(closed.jaxpr, closed.consts, *jax.tree.leaves((params, cells)))

    results = [np.ravel(own).astype(float) for own in jax.jit(jax.vmap(terms))(cells)]
    sharing = [(v.name, v.role, v.per, v.upper) for v in sketch.variables.values()]
    return np.concatenate(
        [*results, [zlib.crc32(repr((sharing, sorted(sketch.looked_for))).encode()) % 2**16]]
    )


def _response(model: Model, probe: dict[str, Any]) -> np.ndarray:
    """The model's log-prior, and its terms for the probe's rows."""
    layout = model._layout()
    params, data = layout.tree(probe["values"]), Dataset(probe["columns"])
    data.bare = probe["bare"]
    priors = Priors(layout, model._log_prior)
    prior = jax.jit(priors.log_prior)(params) if priors.has_prior else 0.0
    if not probe["columns"]:
        return np.array([prior])
    own = (
        _story_terms(model, params, data)
        if isinstance(model, Story)
        else model._terms(params, data)
    )
    return np.append(own, prior)


def probe(model: Model, columns: Sequence[Column], *, bare: bool) -> dict[str, Any]:
    """Made-up rows and parameters, and what the model makes of them."""
    layout = model._layout()
    made = {
        "values": layout.values(
            layout.start()[0] + 0.1 + 0.3 * np.cos(np.arange(layout.size)) ** 2
        ),
        "columns": {own.name: _made_up(model, own, k) for k, own in enumerate(columns)},
        "bare": bare,
    }
    try:
        return made | {"response": _response(model, made)}
    except ValueError:  # a log_joint may need its data's own lengths
        made["columns"] = {}
        return made | {"response": _response(model, made)}


def _outline(model: Model) -> dict[str, Any]:
    layout, story = model._layout(), isinstance(model, Story)
    return {
        "kind": "story" if story else "log_joint",
        "parameters": {
            name: (
                own.declaration.kind,
                own.shape,
                float(own.declaration.low),
                float(own.declaration.high),
            )
            for name, own in layout.blocks.items()
        },
        "fixed entries": {
            layout.names[i]: layout.fixed[i].item() for i in np.flatnonzero(~layout.free)
        },
        "hidden draws": sorted(getattr(model, "_hidden", ())),
        "quadrature": getattr(model, "_quadrature", None),
    }


def describe(model: Model) -> dict[str, Any]:
    """A fitted model's outline, and all that it learnt from its data."""
    forms = getattr(model, "_forms", {})
    return {
        "name": model.name,
        "outline": _outline(model),
        "levels": dict(model._levels),
        "unordered": list(model._unordered),
        "elements": dict(model._elements),
        "forms": {name: (form.shape, form.kind) for name, form in forms.items()},
        "points": getattr(model, "_points", 1),
    }


def restore(model: Model, saved: dict[str, Any], made: dict[str, Any]) -> Model:
    """The model with the saved one's coding. Raises the first way in which it is another."""
    for name in model._levels.keys() & saved["levels"].keys():
        if model._levels[name] != saved["levels"][name]:
            raise ModelError(
                f"the levels of {name!r} were {listing(map(repr, saved['levels'][name]))}"
            )
    model = model._replace(
        _levels=model._levels | saved["levels"],
        _unordered=frozenset(saved["unordered"]),
        _elements=saved["elements"],
    )
    for name in set(model._axes) - {*model._levels, *model._elements}:
        raise ModelError(f"the saved one has no axis {name!r}")
    for what, own in _outline(model).items():
        if (theirs := saved["outline"][what]) != own or (
            what == "parameters" and [*theirs] != [*own]
        ):
            raise ModelError(f"its {what} must be {theirs}, not {own}")
    if isinstance(model, Story):
        forms = {name: Form(*form) for name, form in saved["forms"].items()}
        model = model._replace(_forms=forms, _points=saved["points"])
    response = _response(model, made)
    if response.shape != made["response"].shape or not np.allclose(
        response, made["response"], 1e-7, 1e-9, equal_nan=True
    ):
        raise ModelError("it has the same parameters, but gives other log-densities")
    return model
