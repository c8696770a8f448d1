"""The covariance of all latents at their peak, as a sparse square root."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

_MOST_CELLS = 2**22


def _inverse_roots(blocks: np.ndarray) -> np.ndarray:
    return np.linalg.inv(np.linalg.cholesky(blocks)).mT


def inverse_root(matrix: sparse.csr_array, levels: Sequence[tuple[int, int]]) -> sparse.csr_array:
    """The R for which R R' is the inverse, by the elimination of `Factors`.

    Each of `levels` is a count of groups and their size, and is block-diagonal once the earlier
    ones are gone. What remains after them is taken as dense, within each connected set.
    """
    if not matrix.shape[0]:
        return matrix
    if not levels:
        sets = connected_components(matrix, directed=False)[1]
        order = np.argsort(sets, kind="stable")
        members, back = np.split(order, np.cumsum(np.bincount(sets))[:-1]), np.argsort(order)
        roots = [_inverse_roots(matrix[own][:, own].toarray()) for own in members]
        return sparse.block_diag(list(map(sparse.coo_array, roots)), "csr")[back][:, back]
    count, size = levels[0]
    end = count * size
    own, blocks = matrix[:end, :end].tocoo(), np.zeros((count, size, size))
    blocks[own.row // size, own.row % size, own.col % size] = own.data
    root = sparse.bsr_array((_inverse_roots(blocks), np.arange(count), np.arange(count + 1)))
    cross = root.T.tocsr() @ matrix[:end, end:]
    rest = inverse_root((matrix[end:, end:] - cross.T @ cross).tocsr(), levels[1:])
    return sparse.block_array([[root, -(root @ cross @ rest)], [None, rest]], format="csr")


def row_roots(root: sparse.csr_array, index: np.ndarray) -> np.ndarray:
    """For each row of `index`, the Cholesky factor of the covariance of those coordinates."""
    distinct, back = np.unique(index, axis=0, return_inverse=True)
    size, step = index.shape[1], _MOST_CELLS // (1 + np.diff(root.indptr).max(initial=0))
    cov = np.zeros((len(distinct), size, size))
    for start in range(0, len(distinct), step):
        rows = [root[own] for own in distinct[start : start + step].T]
        for i, j in zip(*np.tril_indices(size), strict=True):
            cov[start : start + step, i, j] = rows[i].multiply(rows[j]).sum(axis=1)
    return np.linalg.cholesky(cov * (1 + 1e-14 * np.eye(size)))[back]
