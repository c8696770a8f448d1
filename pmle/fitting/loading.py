"""`pmle.load`."""

import os
from typing import Any

import numpy as np

from pmle.data.binding import Binding
from pmle.data.dataset import Dataset
from pmle.errors import DataError, ModelError
from pmle.fitting import archive
from pmle.fitting.fit import check_model
from pmle.fitting.fits import Fits
from pmle.fitting.grouping import Grouping, Labels
from pmle.fitting.result import Fit, frozen
from pmle.fitting.results import Results
from pmle.fitting.saving import FIT_FIELDS, GROUP_FIELDS, Saved
from pmle.fitting.verdict import Finding, Verdict
from pmle.models import identity, probing
from pmle.models.model import Model
from pmle.models.story.integral.effects import Effects
from pmle.numerics.settings import pmle_settings


def load(path: str | os.PathLike[str], model: Model, data: Any = None) -> Fit | Fits:
    """Open what `Fit.save` or `Fits.save` wrote. The file holds no code, so give the model again.

    The result prints, predicts, samples and gives Wald intervals. Give the training `data` too for
    whatever refits or reads the rows: profiles, robust errors, the bootstrap, comparisons, plots.
    A cut, foreign or newer file, another model or other data raise a `ValueError`.
    """
    check_model(model)
    kind, content = archive.read(path, "fit", "fits")
    with pmle_settings():
        try:
            if content["version"] == 1:
                content = _from_format_1(kind, content)
            saved = Saved(str(path), content["probe"], content["weights"] is True)
            model = _matched(model, content, saved)
            # True stands for an array of weights that was not kept.
            weights = content["weights"] or None
            binding = Binding(weights, content["weighting"], content["missing"])
            if kind == "fit":
                result: Any = _fit(content["fit"], model, data, binding, saved)
            else:
                result = Fits(_results(content["fits"], model, data, binding, saved))
            if kind == "fit" and result._verdict.root is not None:
                repr(result)  # which meets every field
        except (AttributeError, KeyError, TypeError, IndexError) as error:
            raise ValueError(f"{path} is damaged: {error!r}") from error
    if data is not None and not saved.weighted:
        fits = [result] if kind == "fit" else result.values()
        fit = next((own for own in fits if own.status != "failed"), None)
        if fit is not None:
            fit._joined  # noqa: B018 - which refuses other data
    return result


def _from_format_1(kind: str, content: dict[str, Any]) -> dict[str, Any]:
    """The same content in format 2, which added sampling weights and remarks on all groups."""
    record = content[kind]
    for fit in [record] if kind == "fit" else record["others"].values():
        fit["score_root"] = None
    record["remarks"], content["weighting"] = [], None
    content["probe"] = probing.from_format_1(content["probe"])
    return content


def _matched(model: Model, content: dict[str, Any], saved: Saved) -> Model:
    try:
        return identity.restore(model, content["model"], saved.probe)
    except (DataError, ModelError) as error:
        raise ModelError(
            f"{saved.path} holds a fit of {content['model']['name']}, and {model.name} does not "
            f"match that model: {error}"
        ) from None


def _fit(record: dict[str, Any], model: Model, data: Any, binding: Binding, saved: Saved) -> Fit:
    findings = tuple(Finding(*found) for found in record["findings"])
    verdict = Verdict(record["z"], record["loss"], findings, record["root"], record["flat"])
    fields, effects = {name: record[name] for name in FIT_FIELDS}, record["effects"]
    fit = Fit(
        model,
        data,
        **fields,
        _verdict=verdict,
        _binding=binding,
        _notes=record["notes"],
        _saved=saved,
    )
    vars(fit)["_effects"] = effects and Effects(
        **effects | {"within": frozenset(effects["within"])}
    )
    if record["root"] is not None:
        vars(fit)["_score_root"] = record["score_root"]
    frozen(fit.trace)
    return fit


def _results(
    record: dict[str, Any], model: Model, data: Any, binding: Binding, saved: Saved
) -> Results:
    by, table = record["by"], None if data is None else Dataset(data)
    groups = Labels(by, by and ((by,) if isinstance(by, str) else tuple(by)), record["labels"])
    if table is not None:
        try:
            if by is None:
                raise DataError("its groups came from an array, which is not kept")
            if (groups := Grouping(table, by)).labels != record["labels"]:
                raise DataError("they have other groups")
        except DataError as error:
            raise DataError(f"these data cannot be joined to {saved.path}: {error}") from None
    if binding.weights is True:
        table = None
    results = Results(model, model._layout(), table, groups, binding, saved)
    vars(results).update({name: record[name] for name in GROUP_FIELDS})
    results.remarks = tuple(Finding(*found) for found in record["remarks"])
    results.traces = np.split(record["traces"], np.cumsum(record["lengths"])[:-1])
    for group, own in record["others"].items():
        results.others[group] = _fit(own, model, *results.data_of(group), saved)
    return results
