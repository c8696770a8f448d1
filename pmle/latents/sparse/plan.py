"""Where each entry of a sparse Cholesky factor lies in one flat vector. It is worked out once.

A supernode of k variables with m neighbours has a *panel* of k + m rows and k columns. Panels of
similar shape are padded and stacked into a *batch*. The dense tail follows the batches, and a last,
spare slot takes whatever the padding reads or writes. Variables are numbered by their `rank` in the
order of elimination, and only the lower triangle is held.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array, eye_array

from pmle.latents.sparse.ordering import eliminate

_BATCH_OVERHEAD = 20_000
"""One more batch takes as long as this many padded entries do."""
_BATCH_ENTRIES = 400_000
"""A larger batch is cut into several, so that its arrays stay in a CPU's cache."""


@dataclass
class Batch:
    """Supernodes that are eliminated together. The padding has the number of variables as rank."""

    pivots: np.ndarray
    """The ranks of each supernode's own variables."""
    neighbours: np.ndarray
    start: int
    """The slot at which its panels begin."""
    updated: np.ndarray
    """For each supernode, the slots of the lower triangle among its neighbours."""

    def panels(self, flat: np.ndarray) -> np.ndarray:
        """A view of its panels in a flat vector."""
        (count, k), m = self.pivots.shape, self.neighbours.shape[1]
        return flat[self.start : self.start + count * (k + m) * k].reshape(count, k + m, k)


def _split(nodes: np.ndarray, k: np.ndarray, m: np.ndarray) -> Iterator[np.ndarray]:
    """Cut a round's supernodes into batches, as long as a cut saves enough padding."""

    def entries(order: np.ndarray) -> np.ndarray:
        sides = np.maximum.accumulate(k[order]) + np.maximum.accumulate(m[order])
        return np.arange(1, len(order) + 1) * sides**2

    best, halves = _BATCH_OVERHEAD, None
    for sizes in (m, k) if len(nodes) > 1 else ():
        order = nodes[np.argsort(sizes[nodes], kind="stable")]
        before, after = entries(order), entries(order[::-1])[::-1]
        savings = before[-1] - before[:-1] - after[1:]
        if savings.max() > best:
            best, halves = savings.max(), np.split(order, [savings.argmax() + 1])
    if halves is None:
        yield from np.array_split(nodes, min(len(nodes), 1 + entries(nodes)[-1] // _BATCH_ENTRIES))
    else:
        for half in halves:
            yield from _split(half, k, m)


def _padded(matrix: csr_array, rank: np.ndarray) -> np.ndarray:
    """The ranks of each row's variables in rising order, padded on the right."""
    counts = np.diff(matrix.indptr)
    table = np.full((len(counts), counts.max()), len(rank))
    table[np.arange(table.shape[1]) < counts[:, None]] = rank[matrix.indices]
    return np.sort(table, axis=1)


class Plan:
    """The layout of the factor of any symmetric matrix that has entries at these places."""

    def __init__(self, size: int, rows: np.ndarray, columns: np.ndarray) -> None:
        links = csr_array((np.ones(len(rows), bool), (rows, columns)), (size, size))
        rounds, tail = eliminate(links + links.T + eye_array(size, dtype=bool, format="csr"))
        self.size, self.tail_size = size, len(tail)
        self.order = np.concatenate([*(each.members.indices for each in rounds), tail])
        """The variable of each rank."""
        self.rank = np.argsort(self.order)
        self.batches: list[Batch] = []
        self.tail_start = 0
        for members, neighbours in rounds:
            k, m = (np.diff(each.indptr).astype(np.int64) for each in (members, neighbours))
            for nodes in _split(np.arange(len(k)), k, m):
                own, others = (_padded(each[nodes], self.rank) for each in (members, neighbours))
                self.batches.append(Batch(own, others, self.tail_start, np.zeros(0)))
                self.tail_start += own.size * (own.shape[1] + others.shape[1])
        self.spare = self.tail_start + self.tail_size**2
        self._index_panels()
        for batch in self.batches:
            below, beside = np.tril_indices(batch.neighbours.shape[1])
            slots = self._slots(batch.neighbours[:, below], batch.neighbours[:, beside])
            batch.updated = slots.astype(np.int32)
        self.diagonal = self._slots(self.rank, self.rank)
        """The slot of each variable's diagonal entry."""

    def _index_panels(self) -> None:
        """Make a sorted table of the panels' rows, keyed by a panel's first rank and a row's."""
        self._first = np.zeros(self.size + 1, np.int64)
        """For each rank outside the tail, the first rank of its supernode."""
        keys, starts, ones = ([np.zeros(0, np.int64)] for _ in range(3))
        for batch in self.batches:
            rows, k = np.hstack([batch.pivots, batch.neighbours]), batch.pivots.shape[1]
            slots = batch.start + k * np.arange(rows.size).reshape(rows.shape)
            self._first[batch.pivots] = batch.pivots[:, :1]
            keys.append((batch.pivots[:, :1] * self.size + rows)[rows < self.size])
            starts.append(slots[rows < self.size])
            ones.append((slots[:, :k] + np.arange(k))[batch.pivots == self.size])
        order = np.argsort(flat := np.concatenate(keys))
        self._keys, self._row_starts = flat[order], np.concatenate(starts)[order]
        self.padded_pivots = np.concatenate(ones)

    def _slots(self, later: np.ndarray, earlier: np.ndarray) -> np.ndarray:
        """The slots of pairs of ranks."""
        before = self.size - self.tail_size
        slots = self.tail_start + (later - before) * self.tail_size + (earlier - before)
        in_panel = (earlier < before) & (later < self.size)
        column = earlier[in_panel]
        first = self._first[column]
        rows = np.searchsorted(self._keys, first * self.size + later[in_panel])
        slots[in_panel] = self._row_starts[rows] + column - first
        slots[later == self.size] = self.spare
        return slots

    def slots(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """The slots of entries that the plan was made for. (i, j) and (j, i) share one."""
        rows, columns = self.rank[rows], self.rank[columns]
        return self._slots(np.maximum(rows, columns), np.minimum(rows, columns))

    def tail(self, flat: np.ndarray) -> np.ndarray:
        """A view of the tail in a flat vector. It is an upper triangle in LAPACK's order."""
        return flat[self.tail_start : self.spare].reshape(self.tail_size, self.tail_size).T
