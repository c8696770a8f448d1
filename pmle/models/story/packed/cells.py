"""Read the columns of draws and covariates into cells, and refuse the gaps that cannot be borne."""

import functools
from collections.abc import Callable, Mapping

import numpy as np
from scipy.sparse import csr_array

from pmle.data.column import Column
from pmle.data.dataset import Dataset, absent_error
from pmle.errors import DataError
from pmle.models.formula.design import Design
from pmle.models.story.sequence import ordering
from pmle.models.story.trace import StoryTrace
from pmle.models.story.variables import (
    Mask,
    RowArray,
    Variable,
    key,
)


def by_row(mask: Mask, reduce: Callable[..., Mask]) -> Mask:
    """A mask of elements, reduced to one entry a row by `np.any` or `np.all`."""
    return reduce(mask, axis=tuple(range(1, mask.ndim))) if mask.ndim > 1 else mask


def _filled(values: np.ndarray, missing: np.ndarray | None) -> np.ndarray:
    """The values, with the first one that is seen in each gap, so that no NaN enters a gradient."""
    if missing is None:
        return values
    first = np.unravel_index(np.argmin(missing), missing.shape)
    return np.where(missing, 0 if missing[first] else values[first], values)


def _checked_sparse(column: Column) -> csr_array:
    matrix = column.values
    for entry in np.flatnonzero(~np.isfinite(matrix.data))[:1]:
        row = int(np.searchsorted(matrix.indptr, entry, side="right")) - 1
        where = column.describe((row, int(matrix.indices[entry])))
        raise DataError(f"{where}, but a sparse column must be complete and finite")
    return matrix


class CellReader:
    """Reads a table for one story, and adds the cells to `arrays`.

    With `drop`, a row that lacks something is marked in `dropped`, instead of raising.
    """

    def __init__(self, trace: StoryTrace, data: Dataset, count: int, *, drop: bool) -> None:
        self.trace, self.data, self.count, self._drop = trace, data, count, drop
        self.arrays: dict[str, RowArray] = {}
        self.dropped: np.ndarray | None = None

    def draw(self, variable: Variable) -> tuple[RowArray, np.ndarray | None]:
        """A variable's values as its family counts them, and which are missing, if any is."""
        column = self.data[variable.name]
        if column.sparse:
            return _checked_sparse(column), None
        if variable.upper is not None:
            return self._read_interval(column, variable.upper)
        values = self._dense(variable.name, coded=variable.levelled)
        return values.astype(float, copy=False), column.missing

    def _dense(self, name: str, *, coded: bool) -> np.ndarray:
        """A column's values, or their positions among its levels, with the gaps filled."""
        column = self.data[name]
        values = column.codes(self.trace.model.levels[name]) if coded else column.values
        return _filled(values, column.missing)

    def _read_interval(self, lower: Column, name: str) -> tuple[np.ndarray, np.ndarray | None]:
        """Store the upper ends. Return the lower ends, and where both ends are open."""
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

    def covariate(self, name: str, needed: Mask, *, coded: bool) -> None:
        """Make the cell of a covariate, which must be present in the rows `needed`."""
        cell = key(name, "code" if coded else "value")
        if name not in self.data:
            # An absent column was traced as numbers. If the story compares it with text, that gives
            # a constant False, so a covariate that seems to be unused may well be needed.
            if needed.any() or name in self.trace.unused():
                raise absent_error(name, self.data.names)
            return
        column = self.data[name]
        if column.sparse:
            self.arrays[cell] = _checked_sparse(column)
            return
        if column.missing is not None and (rows := needed & by_row(column.missing, np.any)).any():
            self.refuse(name, column.missing, rows, "it is a covariate of something that is seen")
        self.arrays[cell] = self._dense(name, coded=coded or column.text)

    def mend_idle_rows(self, design: Design, needs: Mapping[str, Mask]) -> None:
        """Where a formula is not needed and not finite, give it the numbers of another row.

        A term that is masked out still spoils the gradient if it takes log(0), for example.
        """
        cells = {name: key(name, "value") for name in design.knowledge.elements}
        masks = (needs.get(name, np.False_) for name in cells)
        needed = functools.reduce(np.logical_or, masks, np.array(False))
        if (
            needed.all()
            or not needed.any()
            or not all(name in self.data for name in design.columns)
        ):
            return
        source = design.source(self.data)
        if (spoilt := ~needed & ~design.is_finite(source)).any():
            rows = np.where(spoilt, needed.argmax(), np.arange(self.count))
            self.arrays |= {c: self.arrays[c][rows] for c in cells.values() if c in self.arrays}

    def refuse(self, name: str, missing: np.ndarray, rows: Mask, why: str) -> None:
        """Mark these rows as dropped if that was asked for, or else raise for the first."""
        if self._drop:
            self.dropped = np.asarray(rows if self.dropped is None else self.dropped | rows)
            return
        row = int(np.argmax(rows))
        cell = (row, *map(int, np.argwhere(missing[row])[0])) if missing.ndim > 1 else (row,)
        if self.trace.sequencing:
            where = ordering.describe(self.trace.model, self.data, row)
            raise DataError(
                f"{self.data[name].describe(cell)}{where}, and {why}. Fill it in, take that row "
                "out, or begin another sequence after it."
            )
        raise DataError(
            f"{self.data[name].describe(cell)}, and {why}. Fill it in, or leave such rows out "
            f'({np.count_nonzero(rows):,} here): fit does that with missing="drop".'
        )
