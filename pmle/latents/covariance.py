"""The conditional covariance of the latents at their mode, as a sparse square root.

The covariance is the inverse of H, as for lme4's `condVar`. This module does the block Cholesky
elimination of `factors` in SciPy, for all the data at once and without derivatives.
"""

from collections.abc import Sequence

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

_MOST_CELLS = 2**22
"""About how many nonzero entries of the root are gathered at once, to bound the memory."""
_JITTER = 1e-14
"""The fraction added to each variance, so that rounding cannot make a covariance indefinite."""


def _inverse_roots(blocks: np.ndarray) -> np.ndarray:
    return np.linalg.inv(np.linalg.cholesky(blocks)).mT


def inverse_root(matrix: sparse.csr_array, levels: Sequence[tuple[int, int]]) -> sparse.csr_array:
    """A sparse R for which R R' is the inverse of the matrix.

    Each of `levels` is a number of groups and the number of coordinates in each. A level must be
    block-diagonal in the Schur complement of the earlier ones. Each connected component of the last
    Schur complement is factorised as a dense matrix.
    """
    if not matrix.shape[0]:
        return matrix
    if not levels:
        components = connected_components(matrix, directed=False)[1]
        order = np.argsort(components, kind="stable")
        members = np.split(order, np.cumsum(np.bincount(components))[:-1])
        unsort = np.argsort(order)
        roots = [_inverse_roots(matrix[indices][:, indices].toarray()) for indices in members]
        return sparse.block_diag(list(map(sparse.coo_array, roots)), "csr")[unsort][:, unsort]
    count, size = levels[0]
    end = count * size
    leading, blocks = matrix[:end, :end].tocoo(), np.zeros((count, size, size))
    blocks[leading.row // size, leading.row % size, leading.col % size] = leading.data
    root = sparse.bsr_array((_inverse_roots(blocks), np.arange(count), np.arange(count + 1)))
    cross = root.T.tocsr() @ matrix[:end, end:]
    rest = inverse_root((matrix[end:, end:] - cross.T @ cross).tocsr(), levels[1:])
    return sparse.block_array([[root, -(root @ cross @ rest)], [None, rest]], format="csr")


def row_roots(root: sparse.csr_array, index: np.ndarray) -> np.ndarray:
    """For each row of `index`, the Cholesky factor of the covariance of those coordinates."""
    distinct, inverse = np.unique(index, axis=0, return_inverse=True)
    size, batch = index.shape[1], _MOST_CELLS // (1 + np.diff(root.indptr).max(initial=0))
    cov = np.zeros((len(distinct), size, size))
    for start in range(0, len(distinct), batch):
        rows = [root[coordinates] for coordinates in distinct[start : start + batch].T]
        for i, j in zip(*np.tril_indices(size), strict=True):
            cov[start : start + batch, i, j] = rows[i].multiply(rows[j]).sum(axis=1)
    return np.linalg.cholesky(cov * (1 + _JITTER * np.eye(size)))[inverse]
