"""What a saved fit keeps of its model: its coding, and enough to tell it from another."""

from typing import Any

import numpy as np

from pmle.errors import ModelError, listing
from pmle.models import probing
from pmle.models.model import Model
from pmle.models.story.story import Story
from pmle.models.story.variables import Form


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
    model = model._afresh()._replace(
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
    if not probing.answers(model, made):
        raise ModelError("it has the same parameters, but gives other log-densities")
    if model._traces.readings:
        model._freeze()
    return model
