"""`pmle.load`."""

import os
from typing import Any

import numpy as np

from pmle.data.binding import Binding
from pmle.data.dataset import Dataset
from pmle.errors import DataError, ModelError
from pmle.fitting.estimation import Computed, Estimation, Saved, frozen
from pmle.fitting.evaluate.conditional import Conditional, Curves
from pmle.fitting.groups.fits import Fits
from pmle.fitting.groups.grouping import Grouping, Labels
from pmle.fitting.groups.results import Results
from pmle.fitting.record import Fit, estimation_of
from pmle.fitting.storage import archive
from pmle.models import identity, probing
from pmle.models.definition import Recent
from pmle.models.model import Model, definition_of, redefined
from pmle.models.story.integral.effects import Effects
from pmle.numerics.settings import pmle_settings
from pmle.params.modules import is_any_kept, with_every_leaf
from pmle.verdict.findings import Finding, Verdict

Record = dict[str, Any]


def load(path: str | os.PathLike[str], model: Model, data: object = None) -> Fit | Fits:
    """Open what `Fit.save` or `Fits.save` wrote.

    Args:
        path: the file.
        model: the model that was fitted, since the file holds no code.
        data: the training data. They are needed only for what refits or reads the rows: profiles,
            robust errors, the bootstrap, comparisons and plots.

    Returns:
        The `Fit` or `Fits`, which prints, predicts, samples and gives Wald intervals. A cut,
        foreign or newer file, another model or other data raise a `ValueError`.

    >>> import pmle, tempfile
    >>> model = pmle.iid(pmle.dist.Poisson)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     pmle.fit(model, [1, 2, 6]).save(f"{folder}/counts.pmle")
    ...     print(pmle.load(f"{folder}/counts.pmle", model).params["rate"].round(6))
    3.0
    """
    definition_of(model)  # This raises if it is not a model.
    kind, content = archive.read(path, "fit", "fits")
    result: Fit | Fits
    with pmle_settings():
        try:
            if content["version"] == 1:
                content = _from_format_1(kind, content)
            saved = Saved(str(path), content["probe"], content["weights"] is True)
            model = _matched(model, content, saved)
            # True stands for an array of weights that was not kept.
            binding = Binding(
                content["weights"] or None,
                content["weighting"],
                content["missing"],
                content["reml"],
            )
            if kind == "fits":
                result = Fits(_results(content["fits"], model, data, binding, saved))
            else:
                result = _fit(content["fit"], model, data, binding, saved)
                if content["fit"]["root"] is not None:
                    repr(result)  # The summary reads every field, so it finds any damage now.
        except (AttributeError, KeyError, TypeError, IndexError) as error:
            raise ValueError(f"{path} is damaged: {error!r}") from error
    if data is not None and not saved.weighted:
        fits = [result] if isinstance(result, Fit) else result.values()
        if (fit := next((fit for fit in fits if fit.status != "failed"), None)) is not None:
            estimation_of(fit).joined()  # which refuses other data
    return result


def _from_format_1(kind: str, content: Record) -> Record:
    """The same content in format 2, with blanks for what that added, such as REML."""
    record = content[kind]
    for fit in [record] if kind == "fit" else record["others"].values():
        fit.update(score_root=None, equivalents=(), rivals=(), conditional=None, group_counts={})
        fit.update(start_note="", curves=None)
        if fit["effects"]:
            fit["effects"].update(slopes=None, precisions=[], nodes={})
    record["remarks"], content["weighting"], content["reml"] = [], None, ()
    content["probe"] = probing.from_format_1(content["probe"])
    return content


def _matched(model: Model, content: Record, saved: Saved) -> Model:
    definition = definition_of(model)
    try:
        if is_any_kept(definition.declarations, content["model"]["outline"]["parameters"]):
            declarations = with_every_leaf(definition.declarations)
            definition = definition.replace(declarations=declarations, recent=Recent())
        return redefined(model, identity.restore(definition, content["model"], saved.probe))
    except (DataError, ModelError) as error:
        raise ModelError(
            f"{saved.path} holds a fit of {content['model']['name']}, and {model.name} does not "
            f"match that model: {error}"
        ) from None


def _effects(record: Record) -> Effects:
    return Effects(
        labels=record["labels"],
        within=frozenset(record["within"]),
        integrated=record["held"],
        places=record["places"],
        means=record["means"],
        roots=record["roots"],
        frame=record["frame"],
        tables=record["tables"],
        slopes=record["slopes"],
        precisions=record["precisions"],
        nodes=record["nodes"],
    )


def _fit(record: Record, model: Model, data: object, binding: Binding, saved: Saved) -> Fit:
    findings = tuple(Finding(*found) for found in record["findings"])
    effects = record["effects"] and _effects(record["effects"])
    curves = Curves(**record["curves"]) if record.get("curves") else None
    conditional = record["conditional"] and Conditional(**record["conditional"], curves=curves)
    if (latent := definition_of(model).layout().latent).any():
        model = redefined(model, definition_of(model).replace(modes=record["values"][latent]))
    estimation = Estimation(
        definition_of(model),
        data,
        binding,
        Verdict(
            record["z"],
            record["loss"],
            findings,
            record["root"],
            record["flat"],
            record["equivalents"],
            record["rivals"],
        ),
        Computed(effects, sandwich_factor=record["score_root"], conditional=conditional),
        record["notes"],
        has_effects=effects is not None,
        start_note=record["start_note"],
        saved=saved,
        group_counts=record["group_counts"],
        n_obs=record["n_obs"],
    )
    return Fit(
        model,
        data,
        record["log_likelihood"],
        record["log_prior"],
        record["n_obs"],
        frozen(record["trace"]),
        record["n_starts"],
        record["n_agreed"],
        estimation,
    )


def _results(record: Record, model: Model, data: object, binding: Binding, saved: Saved) -> Results:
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
    if saved.weighted:
        table = None
    results = Results(model, table, groups, binding, saved)
    results.regular, results.z, results.root = record["regular"], record["z"], record["root"]
    results.value, results.n_obs = record["value"], record["n_obs"]
    results.remarks = tuple(Finding(*found) for found in record["remarks"])
    results.traces = np.split(record["traces"], np.cumsum(record["lengths"])[:-1])
    for group, other in record["others"].items():
        own = identity.with_aliasing(
            definition_of(model), record.get("aliasing", {}).get(group, {})
        )
        results.others[group] = _fit(other, redefined(model, own), *results.data_of(group), saved)
    return results
