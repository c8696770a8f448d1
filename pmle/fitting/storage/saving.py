"""What the file of a `Fit` or a `Fits` holds. `loading` reads it back.

Every key is written out here, so that renaming a field in the code cannot change the format.
"""

import os
from typing import TYPE_CHECKING

import numpy as np

from pmle.data.binding import Binding, column_name
from pmle.fitting.estimation import Estimation, Saved
from pmle.fitting.storage import archive
from pmle.models import identity, probing
from pmle.models.formula.design import Design
from pmle.models.story.integral.effects import Effects
from pmle.numerics.settings import pmle_settings
from pmle.verdict.findings import Finding

if TYPE_CHECKING:
    from pmle.fitting.groups.results import Results
    from pmle.fitting.record import Fit

_LARGEST_SAVED = 1000
"""Beyond this many parameters, a file has standard errors only if they were asked for."""
_MOST_SLOPES = 1_000_000
"""Beyond this many groups times parameters, the same holds for the slopes of the effects."""

Record = dict[str, object]


def write(
    path: str | os.PathLike[str],
    kind: str,
    fit: Estimation,
    binding: Binding,
    record: Record,
    designs: dict[str, Design] | None = None,
) -> None:
    """Write a record, with the model of this fit and the way in which data were joined to it.

    If the fit is one group's, `designs` are those of the whole data, which may alias less.
    """
    weights, saved = binding.weights, fit.saved
    model = fit.model.replace(designs=designs or fit.model.designs)
    if saved is None:
        ours, theirs = model.layout().scalar_of, fit.layout.scalar_of
        z = np.zeros(len(ours))
        z[np.isin(ours, theirs)] = fit.verdict.z[np.isin(theirs, ours)]
        with pmle_settings():
            rows = fit.joined().rows
            probe = probing.make_probe(model, z, rows.columns(), bare=rows.data.bare)
        saved = Saved("", probe, False)
    header = {
        "model": identity.describe(model),
        "probe": saved.probe,
        "weights": column_name(weights, fit.data) or weights is not None or saved.weighted,
        "missing": binding.missing,
        "weighting": binding.weighting,
        "reml": binding.reml,
    }
    archive.write(path, kind, header | {kind: record})


def _findings(findings: tuple[Finding, ...]) -> list[tuple[object, ...]]:
    return [(found.kind, found.parameters, found.message) for found in findings]


def _effects_record(effects: Effects) -> Record:
    return {
        "labels": effects.labels,
        "within": sorted(effects.within),
        "held": effects.integrated,
        "places": effects.places,
        "means": effects.means,
        "roots": effects.roots,
        "frame": effects.frame,
        "tables": effects.tables,
        "slopes": effects.slopes,
        "precisions": effects.precisions,
        "nodes": effects.nodes,
    }


def fit_record(fit: "Fit") -> Record:
    """What a file says of one fit. `values` repeats `z` on the user's scale, for a migration."""
    estimation = fit._estimation
    conditional = estimation.computed.conditional
    curves = None if conditional is None else conditional.curves
    affordable = estimation.saved is None and estimation.layout.size <= _LARGEST_SAVED
    few_slopes = sum(estimation.group_counts.values()) * estimation.layout.count <= _MOST_SLOPES
    verdict, effects = estimation.verdict, estimation.effects(slopes=affordable and few_slopes)
    has_root = affordable or verdict.root is not None or estimation.computed.root is not None
    return {
        "log_likelihood": fit.log_likelihood,
        "log_prior": fit.log_prior,
        "n_obs": fit.n_obs,
        "trace": fit.trace,
        "n_starts": fit.n_starts,
        "n_agreed": fit.n_agreed,
        "notes": estimation.notes,
        "start_note": estimation.start_note,
        "values": estimation.values,
        "z": verdict.z,
        "loss": verdict.value,
        "findings": _findings(verdict.findings),
        "root": estimation.root() if has_root else None,
        "score_root": estimation.sandwich_factor() if has_root else None,
        "flat": verdict.flat,
        "equivalents": verdict.equivalents,
        "rivals": verdict.rivals,
        "conditional": conditional and {"root": conditional.root, "changes": conditional.changes},
        "curves": curves and {"slopes": curves.slopes, "information": curves.information},
        "group_counts": estimation.group_counts,
        "effects": effects and _effects_record(effects),
    }


def groups_record(results: "Results") -> Record:
    """What a file says of the fits of all groups."""
    traces, groups = [trace[~np.isnan(trace)] for trace in results.traces], results.groups
    return {
        "regular": results.regular,
        "z": results.z,
        "root": results.root,
        "value": results.value,
        "n_obs": results.n_obs,
        "values": results.layout.values(results.z),
        "labels": groups.labels,
        "remarks": _findings(results.remarks),
        "by": groups.by if groups.names else column_name(groups.by, results.data),
        "traces": np.concatenate(traces),
        "lengths": np.array([len(trace) for trace in traces]),
        "others": {group: fit_record(fit) for group, fit in results.others.items()},
        "aliasing": {
            group: identity.aliasing_record(results.others[group]._estimation.model)
            for group in results.with_own_aliasing()
        },
    }
