"""The table of values and intervals that `wald`, `profile`, `bootstrap` and `Fit.effects` give."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeAlias, TypeVar

import numpy as np
import scipy.sparse

from pmle.fitting.report import MOST_ROWS, Report, Reported, estimate_table, left_out
from pmle.numerics.arrays import PyTree
from pmle.params.modules import restored
from pmle.params.trees import map_named

Root: TypeAlias = np.ndarray | scipy.sparse.csr_array
"""A row for each entry of a quantity. Its outer product is one part of their covariance."""


class Entries(Protocol):
    """What a table is of, as a flat vector."""

    @property
    def names(self) -> list[str]:
        """The name of each entry."""

    @property
    def places(self) -> PyTree:
        """Shaped like what was asked for, with each entry's position in the vector."""

    @property
    def value(self) -> np.ndarray:
        """The vector."""


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Estimates(Reported):
    """Values with standard errors, interval ends and any tests, shaped like what was asked for.

    For `Fits`, each has the groups on a first axis.

    >>> import pmle
    >>> rate = pmle.wald(pmle.fit(pmle.iid(pmle.dist.Poisson), [1, 2, 6, 7]), "rate", null=2)
    >>> print(rate.value.round(2), rate.lower.round(2), rate.upper.round(2), rate.p_value.round(4))
    4.0 2.45 6.53 0.0455
    """

    names: list[str]
    """The flat name of each entry."""
    level: float
    method: str
    notes: Sequence[str] = ()
    """What to bear in mind about these intervals."""
    _places: PyTree
    _flat: dict[str, np.ndarray]
    """The columns of `to_dict`, with the entries on the last axis."""
    _df: float | np.ndarray = np.inf
    _roots: Sequence[Root] = ()
    """Without any, the entries count as uncorrelated."""
    _nulls: float | np.ndarray = np.nan
    _groups: Mapping[str, list[Any]] = field(default_factory=dict)
    """For `Fits`, the columns that label the groups."""

    def _shaped(self, flat: float | np.ndarray) -> PyTree:
        if np.ndim(flat) == 0:
            flat = np.full(self._flat["value"].shape, flat)
        return restored(map_named(lambda _, at: np.asarray(flat)[..., at][()], self._places))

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

    @property
    def df(self) -> PyTree:
        """Satterthwaite's degrees of freedom after REML. Otherwise they are infinite."""
        return self._shaped(self._df)

    @property
    def statistic(self) -> PyTree:
        """(value - null) / stderr, which is z or t. It is NaN where there is no null."""
        return self._shaped(self._flat.get("statistic", np.nan))

    @property
    def p_value(self) -> PyTree:
        """Two-sided p-values, after any adjustment. They are NaN where there is no null."""
        return self._shaped(self._flat.get("p_value", np.nan))

    @functools.cached_property
    def cov(self) -> np.ndarray:
        """The covariance of the entries, in the order of `names`."""
        errors = self._flat["stderr"]
        products = errors[..., None] * errors[..., None, :]
        if not self._roots:
            return products * np.eye(len(self.names))
        total = sum(
            root @ root.mT if isinstance(root, np.ndarray) else (root @ root.T).toarray()
            for root in self._roots
        )
        return np.where(np.isnan(products), np.nan, total)

    def to_dict(self) -> dict[str, list[Any]]:
        """One row an entry, for pandas or Polars.

        The columns are `name`, `value`, `stderr`, `lower` and `upper`, and with a null also
        `statistic`, `df` and `p_value`. For `Fits`, the groups' columns come first.
        """
        count = len(self._flat["value"]) if self._groups else 1
        numbers = {name: column.ravel().tolist() for name, column in self._flat.items()}
        own = {"name": list(self.names) * count} | numbers
        return {
            f"{name}_" if name in own else name: [label for label in labels for _ in self.names]
            for name, labels in self._groups.items()
        } | own

    def _report(self) -> Report:
        shown = {name: column.ravel()[:MOST_ROWS] for name, column in self._flat.items()}
        for name, column in {"df": self._df, "null": self._nulls}.items():
            shown[name] = np.broadcast_to(column, self._flat["value"].shape).ravel()[:MOST_ROWS]
        names = list(itertools.islice(row_names(self), MOST_ROWS))
        lines = [*left_out(self._flat["value"].size, MOST_ROWS, "to_dict()"), *self.notes]
        return Report(self.method, *estimate_table("quantity", names, shown, self.level), lines)


def row_names(table: Estimates) -> Iterator[str]:
    """The name of each row of `to_dict`, after its group if there are several."""
    if not table._groups:
        return iter(table.names)
    groups = (", ".join(map(str, labels)) for labels in zip(*table._groups.values(), strict=True))
    return (f"{group}: {name}" for group in groups for name in table.names)


def fields_of(
    entries: Entries,
    errors: np.ndarray,
    ends: Sequence[np.ndarray],
    tests: Mapping[str, np.ndarray] | None = None,
) -> dict[str, Any]:
    """The fields of `Estimates` that say what its entries are, and hold their numbers."""
    flat = {"value": entries.value, "stderr": errors, "lower": ends[0], "upper": ends[1]}
    return {"names": entries.names, "_places": entries.places, "_flat": {**flat, **(tests or {})}}


Table = TypeVar("Table", bound=Estimates)


def stacked(tables: Sequence[Table | None], groups: Mapping[str, list[Any]]) -> Table:
    """The tables of some groups as one, with NaN for a group that has none."""
    known = {k: table for k, table in enumerate(tables) if table is not None}
    first = next(iter(known.values()))
    shape = (len(tables), len(first.names))
    flat, df = {name: np.full(shape, np.nan) for name in first._flat}, np.full(shape, np.nan)
    width = max(sum(root.shape[1] for root in table._roots) for table in known.values())
    roots = np.zeros((*shape, width))
    for k, table in known.items():
        df[k] = table._df
        for name, column in table._flat.items():
            flat[name][k] = column
        if table._roots:
            own = np.hstack([r if isinstance(r, np.ndarray) else r.toarray() for r in table._roots])
            roots[k, :, : own.shape[1]] = own
    return dataclasses.replace(
        first, _flat=flat, _df=df, _roots=[roots] if width else [], _groups=groups
    )
