"""What the file of a `Fit` or a `Fits` holds. `loading` reads it back."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from pmle.data.binding import Binding
from pmle.data.dataset import as_dataset
from pmle.errors import DataError
from pmle.fitting import archive
from pmle.models import identity, probing
from pmle.numerics.settings import pmle_settings

GROUP_FIELDS = ("regular", "z", "root", "value", "n_obs")
FIT_FIELDS = ("log_likelihood", "log_prior", "n_obs", "trace", "n_starts", "n_agreed")
_LARGEST_SAVED = 1000
"""Beyond this many parameters, a file has standard errors only if they were asked for."""


class Saved(NamedTuple):
    """Where a fit was loaded from, and what it needs to be saved again."""

    path: str
    probe: dict[str, Any]
    weighted: bool
    """Whether it had an array of weights, which a file does not keep."""


def _column_name(given: Any, data: Any) -> str | None:
    """The column that an option is, if it was given by its name or as that column itself."""
    name = given if isinstance(given, str) else getattr(given, "name", None)
    if name is given:
        return name
    table = as_dataset(data)
    try:
        own = isinstance(name, str) and np.array_equal(table[name].as_given(), given)
    except DataError:  # such as a year that was taken from a column of dates, and kept its name
        return None
    return name if own else None


def write(path: Any, kind: str, fit: Any, binding: Binding, record: Any) -> None:
    """Write a record, with the model of this fit and the way in which data were joined to it."""
    weights, saved = binding.weights, fit._saved
    if saved is None:
        with pmle_settings():
            bound = fit._joined
            probe = probing.probe(fit.model, fit._verdict.z, bound.columns(), bare=bound.data.bare)
        saved = Saved("", probe, False)
    header = {
        "model": identity.describe(fit.model),
        "probe": saved.probe,
        "weights": _column_name(weights, fit.data) or weights is not None or saved.weighted,
        "missing": binding.missing,
        "weighting": binding.weighting,
    }
    archive.write(path, kind, header | {kind: record})


def fit_record(fit: Any) -> dict[str, Any]:
    """What a file says of one fit. `values` repeats `z` on the user's scale, for a migration."""
    verdict, effects = fit._verdict, fit._effects
    root = vars(fit).get("_root", verdict.root)
    if root is None and fit._saved is None and fit._layout.size <= _LARGEST_SAVED:
        root = fit._root
    scores = fit._score_root if root is not None else None
    return {name: getattr(fit, name) for name in FIT_FIELDS} | {
        "notes": fit._notes,
        "values": fit._values,
        "z": verdict.z,
        "loss": verdict.value,
        "findings": [dataclasses.astuple(found) for found in verdict.findings],
        "root": root,
        "score_root": scores,
        "flat": verdict.flat,
        "effects": effects and vars(effects) | {"within": sorted(effects.within)},
    }


def groups_record(results: Any) -> dict[str, Any]:
    """What a file says of the fits of all groups."""
    traces = [np.zeros(0) if own is None else own[~np.isnan(own)] for own in results.traces]
    groups = results.groups
    return {name: getattr(results, name) for name in GROUP_FIELDS} | {
        "values": results.layout.values(results.z),
        "labels": groups.labels,
        "remarks": [dataclasses.astuple(found) for found in results.remarks],
        "by": groups.by if groups.names else _column_name(groups.by, results.data),
        "traces": np.concatenate(traces),
        "lengths": np.array([len(own) for own in traces]),
        "others": {group: fit_record(fit) for group, fit in results.others.items()},
    }
