"""The table of values and intervals that `wald`, `profile` and `bootstrap` return."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from pmle.data.labels import describe_lookalikes
from pmle.fitting.estimation import Estimation
from pmle.fitting.report import MOST_ROWS, Report, Reported, estimate_rows, left_out
from pmle.inference.quantity import Quantity
from pmle.numerics.arrays import PyTree
from pmle.params.declarations import map_named


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Estimates(Reported):
    """Values with standard errors and interval ends, each shaped like what was asked for.

    >>> import pmle
    >>> rate = pmle.wald(pmle.fit(pmle.iid(pmle.dist.Poisson), [1, 2, 6, 7]), "rate")
    >>> print(rate.value.round(2), rate.lower.round(2), rate.upper.round(2))
    4.0 2.45 6.53
    """

    names: list[str]
    """The flat name of each entry."""
    level: float
    method: str
    notes: Sequence[str] = ()
    """What to bear in mind about these intervals."""
    _places: PyTree
    _flat: dict[str, np.ndarray]

    @classmethod
    def _of(
        cls, quantity: Quantity, errors: np.ndarray, ends: Sequence[np.ndarray], **fields: Any
    ) -> Self:
        flat = {"value": quantity.value, "stderr": errors, "lower": ends[0], "upper": ends[1]}
        return cls(names=quantity.names, _places=quantity.places, _flat=flat, **fields)

    def _shaped(self, flat: np.ndarray) -> PyTree:
        return map_named(lambda _, places: flat[..., places][()], self._places)

    @property
    def value(self) -> PyTree:
        """The estimates."""
        return self._shaped(self._flat["value"])

    @property
    def stderr(self) -> PyTree:
        """Their standard errors."""
        return self._shaped(self._flat["stderr"])

    @property
    def lower(self) -> PyTree:
        """The intervals' lower ends."""
        return self._shaped(self._flat["lower"])

    @property
    def upper(self) -> PyTree:
        """The intervals' upper ends."""
        return self._shaped(self._flat["upper"])

    def to_dict(self) -> dict[str, list[Any]]:
        """The columns `name`, `value`, `stderr`, `lower` and `upper`, for pandas or Polars."""
        numbers = {name: column.tolist() for name, column in self._flat.items()}
        return {"name": list(self.names)} | numbers

    def _report(self) -> Report:
        percent = f"{100 * self.level:g}%"
        headers = ["quantity", "estimate", "std. error", f"{percent} lower", f"{percent} upper"]
        lines = [*left_out(len(self.names), MOST_ROWS, "to_dict()"), *self.notes]
        return Report(self.method, headers, estimate_rows(self.names, *self._flat.values()), lines)


def cluster_notes(estimation: Estimation, cluster: object) -> list[str]:
    """A note if some clusters' labels differ only in case or spaces."""
    if cluster is None:
        return []
    column = estimation.joined().rows.given.option(cluster, "cluster")
    note = describe_lookalikes(column.name, column.labels or ())
    return [note] if note else []
