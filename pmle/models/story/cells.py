"""Turn columns into the cells that a story's rows read, and decide what is to be summed over."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np

from pmle.data.column import Column
from pmle.data.dataset import Dataset
from pmle.errors import DataError, ModelError
from pmle.models.story.row import Variable, absent_error
from pmle.models.story.sketch import Sketch, key


@dataclass(frozen=True)
class Plan:
    """Which variables have a term, which of those are summed over, and which cells a row has."""

    terms: tuple[str, ...]
    summed: tuple[str, ...]
    cells: tuple[str, ...]


def row_count(data: Dataset, names: Collection[str]) -> int:
    """The length that these columns share."""
    lengths = {name: data[name].values.shape[0] for name in names}
    if len(set(lengths.values())) > 1:
        told = ", ".join(f"{name!r} has {length}" for name, length in lengths.items())
        raise DataError(f"a story needs columns of one length, but {told} rows")
    if 0 in lengths.values():
        raise DataError(f"the data are empty: column {next(iter(lengths))!r} has no rows")
    return next(iter(lengths.values()))


def _by_row(mask: np.ndarray, reduce: Any) -> np.ndarray:
    return reduce(mask, axis=tuple(range(1, mask.ndim))) if mask.ndim > 1 else mask


def _filled(values: np.ndarray, missing: np.ndarray | None) -> np.ndarray:
    """The values, with a harmless one from the column in each missing cell."""
    if missing is None:
        return values
    first = np.unravel_index(np.argmin(missing), missing.shape)
    return np.where(missing, 0 if missing[first] else values[first], values)


class Cells:
    """The cells of all rows, as arrays with the rows on axis 0.

    A variable is needed in a row if it, or anything that depends on it, is seen there. One that
    is not needed sums to 1 and is masked out. One that is needed but missing is summed over if it
    is finite, and is an error if not. `wanted` variables count as needed, and `ignored` ones as
    missing; `shown` latents are read from the data as if they were draws.
    """

    def __init__(
        self,
        sketch: Sketch,
        data: Dataset,
        count: int,
        *,
        wanted: Collection[str] = (),
        ignored: Collection[str] = (),
        shown: Collection[str] = (),
        drop: bool = False,
        covariates_only: bool = False,
    ) -> None:
        self.sketch, self.data, self.count, self.drop = sketch, data, count, drop
        self.arrays: dict[str, Any] = {}
        self.dropped: np.ndarray | None = None
        self.informative: Any = np.False_
        """Which rows have anything seen."""
        self._needed: dict[str, Any] = {}
        terms, summed = [], []
        for variable in reversed(sketch.variables.values()):
            name = variable.name
            if covariates_only:
                self._need(sketch.parents[name], np.True_)
                continue
            readable = (variable.role == "draw" or name in shown) and name not in ignored
            treatment = self._take(variable, readable and name in data, name in wanted)
            terms += [name] * (treatment != "absent")
            summed += [name] * (treatment == "summed")
        for name, coded in sketch.reads:
            self._covariate(name, coded)
        self.plan = Plan(tuple(terms[::-1]), tuple(summed[::-1]), tuple(sorted(self.arrays)))

    def _need(self, names: Collection[str], rows: Any) -> None:
        for name in names:
            self._needed[name] = self._needed.get(name, np.False_) | rows

    def _rows(self, mask: Any) -> np.ndarray:
        return np.broadcast_to(mask, (self.count,))

    def _take(self, variable: Variable, readable: bool, wanted: bool) -> str:
        """Make a variable's cells. Returns whether it is "absent", "seen" or "summed"."""
        name, sketch = variable.name, self.sketch
        if variable.role == "add":
            self._need(sketch.parents[name], np.True_)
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
        self._need(sketch.parents[name], needed)
        self._need(sketch.flag_parents[name], some)

        finite = variable.outcomes is not None
        unknown = lacks & below
        free = finite and (
            unknown.any() or (wanted and not variable.shape) or self._feeds_sparse(variable)
        )
        integrated = variable.role == "latent" and not readable and (variable.per or not finite)
        if integrated:
            return self._integrated(variable, needed)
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

    def _integrated(self, variable: Variable, needed: Any) -> str:
        if not needed.any():
            return "absent"
        if variable.discrete and variable.outcomes is None:
            raise ModelError(
                f"the latent {variable.name!r} has no fixed upper limit, so it cannot be summed "
                "over. Give it one: dist.Truncated(d, high=...)."
            )
        raise ModelError(f"the latent {variable.name!r} must be finite, with one draw a row")

    def _feeds_sparse(self, variable: Variable) -> bool:
        """Summing over a seen parent keeps a sparse draw's parameters from being copied a row."""
        sketch = self.sketch
        children = (
            sketch.variables[name] for name, own in sketch.parents.items() if variable.name in own
        )
        return not variable.shape and any(child.sparse for child in children)

    def _read(self, variable: Variable) -> tuple[Any, np.ndarray | None]:
        """A variable's values as its family counts them, and which are missing."""
        name, column = variable.name, self.data[variable.name]
        if column.sparse:
            return _checked_sparse(column), None
        if variable.upper is not None:
            return self._interval(column, variable.upper)
        values = (
            column.codes(self.sketch.model._levels[name]) if variable.levelled else column.values
        )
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
            if needed.any() or name in self.sketch.unused():
                raise absent_error(name, self.data.names)
            return
        column = self.data[name]
        self.sketch.model._check_elements(column)
        if column.sparse:
            self.arrays[cell] = _checked_sparse(column)
            return
        if column.missing is not None and (rows := needed & _by_row(column.missing, np.any)).any():
            self._refuse(name, column.missing, rows, "it is a covariate of something that is seen")
        values = (
            column.codes(self.sketch.model._levels[name]) if coded or column.text else column.values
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
