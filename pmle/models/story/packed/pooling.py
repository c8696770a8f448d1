"""Merge rows that differ only in their sparse Multinomial counts.

The log-likelihood is linear in the counts, apart from a constant. So rows that agree in all their
other cells, such as the documents of one topic, are exactly one weighted row of average counts.
"""

import numpy as np
from scipy.sparse import csr_array
from scipy.special import gammaln

from pmle.dist.observed import PooledCounts
from pmle.models.pieces import bucket
from pmle.models.problem import Part
from pmle.models.story.packed.inputs import RowInputs
from pmle.models.story.packed.packing import PackedRows
from pmle.models.story.variables import key

_FEWEST_ROWS = 256
"""Fewer rows than this are so quick to evaluate that they are left as they are."""
_MOST_CELLS = 2**25
"""Pools are evaluated all at once, so their computation may hold at most this many numbers."""


def pooled(rows: PackedRows, weights: np.ndarray | None) -> Part | None:
    """One row for each pool, if that is exact and leaves fewer numbers than the sparse rows had."""
    arrays = rows.inputs.arrays
    counts = {cell: array for cell, array in arrays.items() if not isinstance(array, np.ndarray)}
    others = {cell: array for cell, array in arrays.items() if isinstance(array, np.ndarray)}
    if not counts or rows.count < _FEWEST_ROWS or not counts.keys() <= _linear_cells(rows.inputs):
        return None
    weights = np.ones(rows.count) if weights is None else weights
    width = sum(matrix.shape[1] for matrix in counts.values())
    stored = sum(matrix.nnz for matrix in counts.values())
    most = min(stored, _MOST_CELLS // rows.program.cost) // width
    if weights.min() <= 0 or (found := _pools(list(others.values()), rows.count, most)) is None:
        return None
    firsts, pool = found
    totals = np.bincount(pool, weights)
    # The padding repeats the first pool, with weight 0.
    kept = np.pad(np.arange(len(firsts)), (0, bucket(len(firsts)) - len(firsts)))
    cells: dict[str, np.ndarray | PooledCounts] = {c: a[firsts[kept]] for c, a in others.items()}
    for cell, matrix in counts.items():
        if (fields := _averages(matrix, pool, firsts, weights / totals[pool])) is None:
            return None
        cells[cell] = PooledCounts(*(field[kept] for field in fields))
    return Part(cells, np.pad(totals, (0, len(kept) - len(totals))))


def _linear_cells(inputs: RowInputs) -> set[str]:
    """The cells of the Multinomial draws that a row's log-likelihood is linear in.

    Nothing may depend on such a draw, and nothing that it depends on may be summed out.
    """
    trace = inputs.trace
    unseen = {
        name
        for name in inputs.plan.summed
        if key(name, "value") not in inputs.arrays or key(name, "free") in inputs.arrays
    }
    used = {parent for name in trace.variables for parent in trace.all_parents(name)}
    return {
        key(name, "value")
        for name, variable in trace.variables.items()
        if variable.builtin and variable.family == "Multinomial" and name not in used
        if not unseen.intersection(trace.all_parents(name))
    }


def _pools(arrays: list[np.ndarray], count: int, most: int) -> tuple[np.ndarray, np.ndarray] | None:
    """Each pool's first row and each row's pool, or None if there are more pools than `most`."""
    firsts, pool = np.zeros(1, int), np.zeros(count, int)
    for column in (column for array in arrays for column in array.reshape(count, -1).T):
        if len(firsts) > most:
            break
        values, codes = np.unique(column, return_inverse=True)
        _, firsts, pool = np.unique(pool * len(values) + codes, True, True)
    return (firsts, pool) if len(firsts) <= most else None


def _averages(
    matrix: csr_array, pool: np.ndarray, firsts: np.ndarray, shares: np.ndarray
) -> PooledCounts | None:
    """The summary of every pool, given each row's share of its pool. None unless all are counts."""
    # Most counts are 1, which needs no check and has the factorial 1.
    entries = np.flatnonzero(matrix.data != 1)
    counts = matrix.data[entries]
    if (counts != np.abs(np.floor(counts))).any():
        return None
    mean = csr_array((shares, (pool, np.arange(len(pool))))) @ matrix
    totals = matrix.sum(axis=1)
    rows = np.repeat(np.arange(len(pool)), np.diff(np.searchsorted(entries, matrix.indptr)))
    factorials = np.bincount(rows, gammaln(counts + 1), len(pool))
    coefficients = np.bincount(pool, shares * (gammaln(totals + 1) - factorials))
    differing = np.bincount(pool, totals != totals[firsts][pool]) > 0
    return PooledCounts(mean.toarray(), coefficients, np.where(differing, np.nan, totals[firsts]))
