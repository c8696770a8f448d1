"""The options that say how data are joined to a model: weights, missing values and REML."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from pmle.data.dataset import Dataset, as_dataset
from pmle.errors import DataError, EmptyError, ModelError

_WHOLE_TOLERANCE = 1e-12
"""A weight within this relative distance of a whole number is a count, up to rounding."""


def reml_names(reml: object) -> tuple[str, ...]:
    """The option `reml` as a tuple of names."""
    names = [reml] if isinstance(reml, str) else [] if reml is None or reml is False else reml
    if not (isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)):
        raise ModelError(
            "reml names the linear predictor or the real parameters to integrate out, as in "
            f'reml="loc" or reml=["intercept", "slope"], not {reml!r}'
        )
    return tuple(dict.fromkeys(names))


def column_name(given: object, data: object) -> str | None:
    """The column that an option is, if it was given by its name or as that column itself."""
    if given is None or isinstance(given, str):
        return given
    if not isinstance(name := getattr(given, "name", None), str):
        return None
    try:
        same = np.array_equal(as_dataset(data)[name].as_given(), np.asarray(given))
    except DataError:  # such as a year that was taken from a column of dates, and kept its name
        return None
    return name if same else None


@dataclass(frozen=True, eq=False)
class Binding:
    """The options `weights`, `weighting`, `missing` and `reml` of `fit`."""

    weights: Any = None
    """A column's name, or an array."""
    weighting: str | None = None
    missing: str = "error"
    reml: tuple[str, ...] = ()
    """The names of the parameters that are integrated out."""

    def __post_init__(self) -> None:
        if self.missing not in ("error", "drop"):
            raise ModelError(f'missing must be "error" or "drop", not {self.missing!r}')
        if not (self.weighting is None or str(self.weighting) in ("frequency", "sampling")):
            raise ModelError(f'weighting must be "frequency" or "sampling", not {self.weighting!r}')
        if self.sampling and self.weights is None:
            raise ModelError(
                'weighting="sampling" needs weights=. For sandwich errors without weights, use '
                "pmle.wald(fit, robust=True)."
            )
        if self.sampling and self.reml:
            raise ModelError('reml needs a true likelihood, and weighting="sampling" gives none')

    @property
    def sampling(self) -> bool:
        """Whether a weight says how much of a population one row stands for."""
        return self.weighting == "sampling"

    @property
    def columns(self) -> list[str]:
        """The column of the weights, if they were given by name."""
        return [self.weights] if isinstance(self.weights, str) else []

    def read_weights(self, data: Dataset, count: int, counted: str) -> np.ndarray | None:
        """Checked weights, one for each of `count` terms or rows."""
        if self.weights is None:
            return None
        column = data.per_row(self.weights, "weights", count, counted)
        if column.text:
            raise DataError(
                f"weights must be numbers, but column {column.name!r} is text.{column.why_text()}"
            )
        weights = column.values.astype(float)
        for row in np.flatnonzero(~np.isfinite(weights))[:1]:
            raise DataError(f"weights must be finite, but {column.describe((int(row),))}")
        for row in () if self.sampling else np.flatnonzero(weights < 0)[:1]:
            raise DataError(
                f"weights must be finite and not negative, but {column.describe((int(row),))}. "
                'Monte Carlo weights may be, with weighting="sampling".'
            )
        if not weights.any():
            raise EmptyError("every weight is 0, so the data are empty")
        return weights

    def count(self, weights: np.ndarray) -> np.ndarray:
        """The number of observations that each weight stands for. A sampling weight counts once."""
        return 1.0 * (weights != 0) if self.sampling else weights

    def repeats(self, weights: np.ndarray) -> np.ndarray:
        """How often each row counts in a column's quantiles: once, unless weights repeat it."""
        whole = np.allclose(weights, np.rint(weights), rtol=_WHOLE_TOLERANCE, atol=0)
        return np.rint(weights) if whole and not self.sampling else 1.0 * (weights != 0)

    def is_doubtful(self, weights: np.ndarray | None) -> bool:
        """Whether fractional weights are being read as counts because `weighting` was not given."""
        if weights is None or self.weighting is not None:
            return False
        return not np.allclose(weights, np.rint(weights), rtol=_WHOLE_TOLERANCE, atol=0)
