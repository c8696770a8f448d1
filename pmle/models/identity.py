"""What a saved fit keeps of its model: what it learnt from data, and its outline.

A file holds no code, so `pmle.load` is given the model again and must check that it is the same.
The outline is compared here, and the log-densities in `probing`. The keys are part of the format.
"""

import dataclasses
from typing import Any

import numpy as np

from pmle.errors import ModelError, listing
from pmle.models import probing
from pmle.models.definition import Definition
from pmle.models.formula.design import Design
from pmle.models.formula.functions import Knowledge
from pmle.models.formula.linear import Linear
from pmle.models.story.definition import StoryDefinition
from pmle.models.story.variables import Form

_SEQUENCING = "sequence, order and condition_on"
_UNUSED = {"use of expected_rows": False, _SEQUENCING: (None, None, 0)}
"""What the outline says of the options that older files do not mention."""


def _outline(model: Definition) -> dict[str, object]:
    """The facts that two models must share in order to be the same."""
    layout, story = model.layout(), model if isinstance(model, StoryDefinition) else None
    return {
        "kind": "story" if story else "log_joint",
        "parameters": {
            name: (
                block.declaration.kind,
                block.shape,
                float(block.declaration.low),
                float(block.declaration.high),
            )
            for name, block in layout.blocks.items()
        },
        "fixed entries": {
            layout.names[i]: layout.fixed[i].item()
            for i in np.flatnonzero(~layout.free & ~layout.latent)
        },
        "hidden draws": sorted(story.hidden) if story else [],
        "quadrature": story.quadrature if story else None,
        "use of expected_rows": model.expected_rows is not None,
        _SEQUENCING: dataclasses.astuple(story.sequencing) if story else _UNUSED[_SEQUENCING],
    }


def describe(model: Definition) -> dict[str, object]:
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
        "designs": {name: _design_record(design) for name, design in model.designs.items()},
    }


def _design_record(design: Design) -> dict[str, object]:
    """What a formula learnt from its data. Its text is only ever compared, and never parsed."""
    knowledge = design.knowledge
    return {
        "formula": design.formula.text,
        "levels": dict(knowledge.levels),
        "categorical": knowledge.categorical,
        "elements": dict(knowledge.elements),
        "states": dict(knowledge.states),
        "means": dict(design.means),
        "dependencies": dict(design.dependencies),
        "empty_levels": dict(design.empty_levels),
    }


def aliasing_record(model: Definition) -> dict[str, tuple[object, object]]:
    """What each formula learnt from one group's rows."""
    designs = model.designs.items()
    return {name: (dict(one.dependencies), dict(one.empty_levels)) for name, one in designs}


def with_aliasing(model: Definition, record: dict[str, Any]) -> Definition:
    """The model of one group, from that of all and its `aliasing_record`."""
    own = {
        name: dataclasses.replace(model.designs[name], dependencies=found, empty_levels=empty)
        for name, (found, empty) in record.items()
    }
    return model.replace(designs=model.designs | own)


def _designs(linears: dict[str, Linear], records: dict[str, dict[str, Any]]) -> dict[str, Design]:
    """The saved designs of these formulas. Raises if other formulas were saved."""
    expected = {name: record["formula"] for name, record in records.items()}
    if (found := {name: linear.formula.text for name, linear in linears.items()}) != expected:
        raise ModelError(f"its formulas must be {expected}, not {found}")
    return {
        name: Design(
            name,
            linears[name],
            Knowledge(saved["levels"], saved["categorical"], saved["elements"], saved["states"]),
            saved["means"],
            saved["dependencies"],
            saved["empty_levels"],
            learnt=True,
        )
        for name, saved in records.items()
    }


def restore(model: Definition, saved: dict[str, Any], probe: probing.Probe) -> Definition:
    """The model with the saved one's levels and forms. Raises if it differs from the saved one."""
    for name in model.levels.keys() & saved["levels"].keys():
        if model.levels[name] != saved["levels"][name]:
            raise ModelError(
                f"the levels of {name!r} were {listing(map(repr, saved['levels'][name]))}"
            )
    model = model.afresh().replace(
        levels=model.levels | saved["levels"],
        unordered=frozenset(saved["unordered"]),
        elements=saved["elements"],
        modes=None,
        designs=_designs(model.linears, saved.get("designs", {})),
    )
    for name in set(model.axes) - {*model.levels, *model.elements}:
        raise ModelError(f"the saved one has no axis {name!r}")
    for what, found in _outline(model).items():
        expected = (_UNUSED | saved["outline"])[what]
        reordered = isinstance(found, dict) and what == "parameters" and [*expected] != [*found]
        if expected != found or reordered:
            raise ModelError(f"its {what} must be {expected}, not {found}")
    if isinstance(model, StoryDefinition):
        forms = {name: Form(*form) for name, form in saved["forms"].items()}
        model = model.replace(forms=forms, points=saved["points"])
    if not probing.matches(model, probe):
        raise ModelError("it has the same parameters, but gives other log-densities")
    model.freeze()
    return model
