"""The order in which a sparse Cholesky factorisation eliminates its variables.

This is multiple minimum degree with supernodes. Each round eliminates many supernodes of low degree
that are not linked to one another, so that NumPy can treat them as one batch. What remains when the
graph has become small or dense is the *tail*, which LAPACK factorises as a dense matrix.
"""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

MOST_NUMBERS = 120_000_000
"""The most numbers in a factor and its plan. A fit holds about 25 bytes for each."""
_MOST_LINKS = 10_000_000
"""The graph may grow by this many links outside a likely tail. More would take too long."""
_CROWDED = 1000
"""A variable with more links than this is likely to end in the tail."""
_SMALL_TAIL = 150
"""LAPACK factorises this many variables in less time than one more round takes."""
_DENSE_SPEED = 100
"""LAPACK updates an entry about this many times as fast as a scattered update in NumPy does."""


class TooDense(MemoryError):
    """The factor would not fit in memory. `linked` of its variables could not be eliminated."""

    def __init__(self, size: int, linked: int, numbers: int) -> None:
        super().__init__(
            f"{linked:,} of the {size:,} latents are so closely linked that their Cholesky factor "
            f"would hold about {numbers:,} numbers, and the limit is {MOST_NUMBERS:,}"
        )


class Round(NamedTuple):
    """The supernodes of one round. Each is a row of both matrices, with a column a variable."""

    members: csr_array
    neighbours: csr_array
    """The later variables that it is linked to when it is eliminated."""


def _supernodes(graph: csr_array) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Sets of variables that have the same links: each one's first, each variable's, and sizes."""
    marks = np.random.default_rng(0).integers(2**63, size=graph.shape[0], dtype=np.uint64)
    hashes = np.add.reduceat(marks[graph.indices], graph.indptr[:-1])
    _, first, of_variable, sizes = np.unique(hashes, True, True, True)
    # Ties are later broken in the variables' own order, which suits a band or a lattice.
    order = np.argsort(first)
    return first[order], np.argsort(order)[of_variable], sizes[order]


def _unlinked(graph: csr_array, candidates: np.ndarray) -> np.ndarray:
    """A mask of the candidates that are not linked to an earlier chosen one."""
    taken, chosen = np.zeros(graph.shape[0], bool), np.zeros(len(candidates), bool)
    starts, ends = graph.indptr[candidates].tolist(), graph.indptr[candidates + 1].tolist()
    for k, variable in enumerate(candidates.tolist()):
        if not taken[variable]:
            chosen[k] = taken[graph.indices[starts[k] : ends[k]]] = True
    return chosen


def _relabelled(matrix: csr_array, labels: np.ndarray, size: int) -> csr_array:
    return csr_array((matrix.data, labels[matrix.indices], matrix.indptr), (matrix.shape[0], size))


def _links(graph: csr_array) -> int:
    """How many links there are, apart from those of a likely tail that would fit in memory."""
    counts = np.diff(graph.indptr)
    crowded = counts[counts > _CROWDED]
    return graph.nnz - int(crowded.sum()) * (len(crowded) ** 2 < MOST_NUMBERS)


def eliminate(graph: csr_array) -> tuple[list[Round], np.ndarray]:
    """The rounds and the tail for a symmetric boolean matrix whose diagonal is true."""
    size, numbers, room = graph.shape[0], 0, 2 * graph.nnz + _MOST_LINKS
    rounds, left = [], np.arange(size)
    while len(left) > _SMALL_TAIL and numbers < MOST_NUMBERS and _links(graph) <= room:
        first, of_variable, sizes = _supernodes(graph)
        degrees = np.diff(graph.indptr)[first] - sizes
        is_sparse = _DENSE_SPEED * degrees**2.0 < sizes * float(len(left)) ** 2
        candidates = np.flatnonzero(is_sparse & (degrees <= np.median(degrees)))
        if not len(candidates):
            break
        candidates = candidates[np.argsort(degrees[candidates], kind="stable")]
        picks = candidates[_unlinked(graph, first[candidates])]
        picks = picks[: 1 + np.searchsorted(np.cumsum(degrees[picks] ** 2), room)]
        k, m = sizes[picks], degrees[picks]
        numbers += int((k * (k + m) + m * m // 4).sum())

        position = np.full(len(first), -1)
        position[picks] = np.arange(len(picks))
        owner = position[of_variable]
        gone, kept = np.flatnonzero(owner >= 0), np.flatnonzero(owner < 0)
        members = csr_array((np.ones(len(gone), bool), (owner[gone], left[gone])), (len(k), size))
        neighbours = graph[first[picks]][:, kept]
        left = left[kept]
        rounds.append(Round(members, _relabelled(neighbours, left, size)))
        graph = graph[kept][:, kept] + neighbours.T.tocsr() @ neighbours
    if (numbers := numbers + len(left) ** 2) > MOST_NUMBERS:
        raise TooDense(size, len(left), numbers)
    return rounds, left
