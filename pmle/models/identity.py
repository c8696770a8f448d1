"""What a saved fit keeps of its model: its coding, and enough to tell it from another."""

from typing import Any

import numpy as np

from pmle.errors import ModelError, listing
from pmle.models import probing
from pmle.models.definition import Definition
from pmle.models.story.definition import StoryDefinition
from pmle.models.story.variables import Form


def _outline(model: Definition) -> dict[str, Any]:
    layout, story = model.layout(), model if isinstance(model, StoryDefinition) else None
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
        "hidden draws": sorted(story.hidden) if story else [],
        "quadrature": story.quadrature if story else None,
    }


def describe(model: Definition) -> dict[str, Any]:
    """A fitted model's outline, and all that it learnt from its data."""
    forms, points = (model.forms, model.points) if isinstance(model, StoryDefinition) else ({}, 1)
    return {
        "name": model.name,
        "outline": _outline(model),
        "levels": dict(model.levels),
        "unordered": list(model.unordered),
        "elements": dict(model.elements),
        "forms": {name: (form.shape, form.kind) for name, form in forms.items()},
        "points": points,
    }


def restore(model: Definition, saved: dict[str, Any], made: dict[str, Any]) -> Definition:
    """The model with the saved one's coding. Raises the first way in which it is another."""
    for name in model.levels.keys() & saved["levels"].keys():
        if model.levels[name] != saved["levels"][name]:
            raise ModelError(
                f"the levels of {name!r} were {listing(map(repr, saved['levels'][name]))}"
            )
    model = model.afresh().replace(
        levels=model.levels | saved["levels"],
        unordered=frozenset(saved["unordered"]),
        elements=saved["elements"],
    )
    for name in set(model.axes) - {*model.levels, *model.elements}:
        raise ModelError(f"the saved one has no axis {name!r}")
    for what, own in _outline(model).items():
        if (theirs := saved["outline"][what]) != own or (
            what == "parameters" and [*theirs] != [*own]
        ):
            raise ModelError(f"its {what} must be {theirs}, not {own}")
    if isinstance(model, StoryDefinition):
        forms = {name: Form(*form) for name, form in saved["forms"].items()}
        model = model.replace(forms=forms, points=saved["points"])
    if not probing.answers(model, made):
        raise ModelError("it has the same parameters, but gives other log-densities")
    model.freeze()
    return model
