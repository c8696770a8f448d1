"""Turn columns into the cells that a story's rows read, and decide what is to be summed over."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from pmle.data.column import Column, shared_length
from pmle.data.dataset import Dataset, absent_error
from pmle.errors import DataError, ModelError
from pmle.latents import groups as grouping
from pmle.models.story.trace import StoryTrace
from pmle.models.story.variables import Variable, grouping_of, key

_FEW_CLASSES = 64


@dataclass(frozen=True)
class Plan:
    """Which variables have a term, which of those are summed over, and which cells a row has."""

    terms: tuple[str, ...]
    summed: tuple[str, ...]
    cells: tuple[str, ...]
    integrated: tuple[str, ...] = ()
    """The latents that a row does not sum over itself: continuous ones, and shared ones."""


def row_count(data: Dataset, names: Collection[str]) -> int:
    """The length that these columns share."""
    return shared_length({name: data[name].values.shape[0] for name in names})


def _by_row(mask: np.ndarray, reduce: Any) -> np.ndarray:
    return reduce(mask, axis=tuple(range(1, mask.ndim))) if mask.ndim > 1 else mask


def _filled(values: np.ndarray, missing: np.ndarray | None) -> np.ndarray:
    """The values, with a harmless one from the column in each missing cell."""
    if missing is None:
        return values
    first = np.unravel_index(np.argmin(missing), missing.shape)
    return np.where(missing, 0 if missing[first] else values[first], values)


class RowInputs:
    """The cells of all rows, as arrays with the rows on axis 0.

    A variable is needed in a row if it, or anything that depends on it, is seen there. One that
    is not needed sums to 1 and is masked out. One that is needed but missing is summed over if it
    is finite, integrated out if it has no column, and otherwise an error. `wanted` variables count
    as needed, and `ignored` ones as missing; `shown` latents are read as if they were draws.
    """

    def __init__(
        self,
        trace: StoryTrace,
        data: Dataset,
        count: int,
        *,
        wanted: Collection[str] = (),
        ignored: Collection[str] = (),
        shown: Collection[str] = (),
        drop: bool = False,
        covariates_only: bool = False,
        groups: Mapping[str, np.ndarray] | None = None,
    ) -> None:
        self.trace, self.data, self.count, self.drop = trace, data, count, drop
        self.arrays: dict[str, Any] = {}
        self.dropped: np.ndarray | None = None
        self.informative: Any = np.False_
        """Which rows have anything seen."""
        self._needed: dict[str, Any] = {}
        self._given_groups = groups or {}
        self.groups: dict[str, np.ndarray] = {}
        """Each row's group, in each grouping that shares a latent."""
        treated: dict[str, str] = {}
        for variable in reversed(trace.variables.values()):
            name = variable.name
            if covariates_only:
                self._need(trace.parents[name], np.True_)
                if variable.per:
                    self._group(variable)
                continue
            readable = (variable.role == "draw" or name in shown) and name not in ignored
            treated[name] = self._take(variable, readable and name in data, name in wanted)
        for name, coded in trace.reads:
            self._covariate(name, coded)
        self._hold_classes(treated)
        for variable in trace.variables.values():
            if variable.per and not drop and (covariates_only or treated[variable.name] == "held"):
                self._check_shared(variable, treated)

        def names(*treatments: str) -> tuple[str, ...]:
            return tuple(name for name in reversed(treated) if treated[name] in treatments)

        terms, cells = names("seen", "summed", "held"), tuple(sorted(self.arrays))
        self.plan = Plan(terms, names("summed"), cells, names("held"))

    def _need(self, names: Collection[str], rows: Any) -> None:
        for name in names:
            self._needed[name] = self._needed.get(name, np.False_) | rows

    def _rows(self, mask: Any) -> np.ndarray:
        return np.broadcast_to(mask, (self.count,))

    def _take(self, variable: Variable, readable: bool, wanted: bool) -> str:
        """Make a variable's cells. Returns whether it is "absent", "seen", "summed" or "held"."""
        name, trace = variable.name, self.trace
        if variable.role == "add":
            self._need(trace.parents[name], np.True_)
            self.informative = np.True_
            return "seen"
        missing: Any
        values, missing = self._read(variable) if readable else (None, np.True_)
        whole = missing is None
        some = np.True_ if whole else ~_by_row(missing, np.all)
        lacks = np.False_ if whole else _by_row(missing, np.any)
        below = self._needed.get(name, np.False_)
        needed = some | below | wanted
        self.informative = self.informative | some
        finite = variable.outcomes is not None
        hidden = variable.role == "latent" or (variable.coordinates > 0 and below.any())
        if hidden and not readable and (variable.per or not finite):
            return self._hold(variable, needed) if needed.any() else "absent"
        self._need(trace.parents[name], needed)
        self._need(trace.flag_parents[name], some)

        unknown = lacks & below
        free = finite and (
            unknown.any() or (wanted and not variable.shape) or self._feeds_sparse(variable)
        )
        if not finite and unknown.any():
            why = "something that is seen depends on it. Only finite variables can be summed over"
            self._refuse(name, missing, unknown, why)
        if not readable and not free:
            return "absent"
        if values is not None:
            self.arrays[key(name, "value")] = values
        if free:
            if values is not None and not whole:
                self.arrays[key(name, "free")] = missing & needed.reshape(
                    (-1,) + (1,) * len(variable.shape)
                )
            if not needed.all():
                self.arrays[key(name, "seen")] = self._rows(needed)
            return "summed"
        if not whole:
            partly = some & lacks
            if partly.any() and not variable.partial:
                self._refuse(name, missing, partly, f"a {variable.family} cannot be seen in part")
            self.arrays[key(name, "seen")] = (
                ~missing if partly.any() and variable.partial else ~lacks
            )
        return "seen"

    def _hold(self, variable: Variable, needed: Any) -> str:
        name = variable.name
        if variable.discrete and variable.outcomes is None:
            raise ModelError(
                f"the latent {name!r} has no fixed upper limit, so it cannot be summed over. Give "
                "it one: dist.Truncated(d, high=...)."
            )
        if not (variable.discrete or variable.coordinates):
            raise ModelError(f"the latent {name!r} cannot be integrated out of a {variable.family}")
        if variable.per:
            groups = self._group(variable)
            needed = (np.bincount(groups, self._rows(needed)) > 0)[groups]
            # A group's one draw has its term in the group's first row.
            self.arrays[key(name, "seen")] = grouping.firsts(groups)[groups] == np.arange(
                self.count
            )
        elif not needed.all():
            self.arrays[key(name, "free")] = ~needed
        self._need(self.trace.parents[name], needed)
        return "held"

    def _group(self, variable: Variable) -> np.ndarray:
        name, per = grouping_of(variable), variable.per or ""
        if name in self._given_groups:
            self.groups[name] = self._given_groups[name]
        if name not in self.groups:
            if per not in self.data:
                raise absent_error(per, self.data.names)
            column = self.data[per]
            if column.missing is not None:
                why = f"it says which rows share {variable.name!r}"
                self._refuse(per, column.missing, _by_row(column.missing, np.any), why)
                return np.arange(self.count)
            self.groups[name] = grouping.counted(column)
        return self.groups[name]

    def _hold_classes(self, treated: dict[str, str]) -> None:
        """If no continuous latent is shared, integrate once for each value of the finite ones.

        Their mixture may have several peaks, while each of its parts has one.
        """
        variables, parents = self.trace.variables, self.trace.parents
        held = [variables[name] for name, own in treated.items() if own == "held"]
        continuous = {variable.name for variable in held if not variable.discrete}
        met = {p for name, own in parents.items() if continuous & {name, *own} for p in own}
        classes = [
            name
            for name, own in treated.items()
            if own == "summed" and name in met
            if not {key(name, "value"), key(name, "seen")} & self.arrays.keys()
        ]
        few = math.prod(variables[name].value_count for name in classes) <= _FEW_CLASSES
        if few and not any(variables[name].per for name in continuous):
            treated.update(dict.fromkeys(classes, "held"))

    def _check_shared(self, variable: Variable, treated: dict[str, str]) -> None:
        """Refuse a shared latent whose distribution varies among the rows that share it."""
        groups, per = self._group(variable), variable.per
        for name in self.trace.parents[variable.name]:
            parent = self.trace.variables.get(name)
            if parent is None or treated.get(name) == "seen":
                own = self.arrays.get(key(name, "value"), self.arrays.get(key(name, "code")))
            elif parent.per and treated.get(name, "held") == "held":
                own = self._group(parent)
                name = parent.per
            else:
                own = np.arange(self.count)
            if own is None:
                continue
            own = own if isinstance(own, np.ndarray) else own.toarray()
            strays = grouping.strays(groups, own) & self._needed.get(variable.name, True)
            for row in np.flatnonzero(strays)[:1]:
                raise DataError(
                    f"{variable.name!r} is drawn once for each {per!r}, so its distribution cannot "
                    f"depend on {name!r}, which varies or is unseen within a group "
                    f"({self.data[per].describe((int(row),))})"
                )

    def _feeds_sparse(self, variable: Variable) -> bool:
        """Summing over a seen parent keeps a sparse draw's parameters from being copied a row."""
        trace = self.trace
        children = (
            trace.variables[name] for name, own in trace.parents.items() if variable.name in own
        )
        return not variable.shape and any(child.sparse for child in children)

    def _read(self, variable: Variable) -> tuple[Any, np.ndarray | None]:
        """A variable's values as its family counts them, and which are missing."""
        name, column = variable.name, self.data[variable.name]
        if column.sparse:
            return _checked_sparse(column), None
        if variable.upper is not None:
            return self._interval(column, variable.upper)
        values = column.codes(self.trace.model.levels[name]) if variable.levelled else column.values
        return _filled(values, column.missing).astype(float, copy=False), column.missing

    def _interval(self, lower: Column, name: str) -> tuple[np.ndarray, np.ndarray | None]:
        upper = self.data[name]
        if upper.text or upper.values.shape != lower.values.shape:
            raise DataError(f"column {name!r} must be numbers shaped like {lower.name!r}")
        low = np.where(np.isnan(lower.values), -np.inf, lower.values)
        high = np.where(np.isnan(upper.values), np.inf, upper.values)
        for cell in map(tuple, np.argwhere(low > high)[:1]):
            raise DataError(f"{lower.describe(cell)}, above its upper end: {upper.describe(cell)}")
        self.arrays[key(lower.name, "upper")] = high
        missing = np.isneginf(low) & np.isposinf(high)
        return low, missing if missing.any() else None

    def _covariate(self, name: str, coded: bool) -> None:
        needed, cell = self._needed.get(name, np.False_), key(name, "code" if coded else "value")
        if name not in self.data:
            # Text that is absent compares as False with no trace, so "unused" cannot be trusted.
            if needed.any() or name in self.trace.unused():
                raise absent_error(name, self.data.names)
            return
        column = self.data[name]
        if column.sparse:
            self.arrays[cell] = _checked_sparse(column)
            return
        if column.missing is not None and (rows := needed & _by_row(column.missing, np.any)).any():
            self._refuse(name, column.missing, rows, "it is a covariate of something that is seen")
        values = (
            column.codes(self.trace.model.levels[name]) if coded or column.text else column.values
        )
        self.arrays[cell] = _filled(values, column.missing)

    def _refuse(self, name: str, missing: Any, rows: Any, why: str) -> None:
        """Drop these rows if that was asked for, or else raise."""
        if not np.ndim(missing):
            raise DataError(f"{name!r} is not given, but {why}")
        if self.drop:
            self.dropped = rows if self.dropped is None else self.dropped | rows
            return
        row = int(np.argmax(rows))
        cell = (row, *map(int, np.argwhere(missing[row])[0])) if missing.ndim > 1 else (row,)
        raise DataError(
            f"{self.data[name].describe(cell)}, and {why}. Fill it in, or leave such rows out "
            f'({np.count_nonzero(rows):,} here): fit does that with missing="drop".'
        )


def _checked_sparse(column: Column) -> Any:
    matrix = column.values
    for at in np.flatnonzero(~np.isfinite(matrix.data))[:1]:
        row = int(np.searchsorted(matrix.indptr, at, side="right")) - 1
        where = column.describe((row, int(matrix.indices[at])))
        raise DataError(f"{where}, but a sparse column must be complete and finite")
    return matrix
