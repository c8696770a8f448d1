"""`pmle.load`."""

import os
from typing import Any

import jax

from pmle.errors import DataError, ModelError
from pmle.fitting import archive
from pmle.fitting.fit import check_model
from pmle.fitting.fits import Fits
from pmle.fitting.result import Fit, Saved
from pmle.fitting.results import Results
from pmle.models import identity
from pmle.models.model import Model


def load(path: str | os.PathLike[str], model: Model, data: Any = None) -> Fit | Fits:
    """Open what `Fit.save` or `Fits.save` wrote. The file holds no code, so give the model again.

    The result prints, predicts, samples and gives Wald intervals. Give the training `data` too for
    whatever refits or reads the rows: profiles, robust errors, the bootstrap, comparisons, plots.
    A cut, foreign or newer file, another model or other data raise a `ValueError`.
    """
    check_model(model)
    kind, content = archive.read(path, "fit", "fits")
    with jax.enable_x64():
        try:
            saved = Saved(str(path), content["probe"], content["weights"] is True)
            model = _matched(model, content, saved)
            weights = content["weights"] if isinstance(content["weights"], str) else None
            binding = {"weights": weights, "missing": content["missing"]}
            if kind == "fit":
                result: Any = Fit._restored(content["fit"], model, data, binding, saved)
            else:
                result = Fits(Results.restored(content["fits"], model, data, binding, saved))
        except (KeyError, TypeError, IndexError) as error:
            raise ValueError(f"{path} is damaged: {error!r}") from error
    if data is not None and not saved.weighted:
        fits = [result] if kind == "fit" else result.values()
        fit = next((own for own in fits if own.status != "failed"), None)
        if fit is not None:
            fit._problem  # noqa: B018 - which refuses other data
    return result


def _matched(model: Model, content: dict[str, Any], saved: Saved) -> Model:
    try:
        return identity.restore(model, content["model"], saved.probe)
    except (DataError, ModelError) as error:
        raise ModelError(
            f"{saved.path} holds a fit of {content['model']['name']}, and {model.name} does not "
            f"match that model: {error}"
        ) from None
