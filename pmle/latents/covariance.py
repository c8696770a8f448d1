"""The conditional covariance of the latents at their mode, as for lme4's `condVar`.

It is the inverse of H, which is too large to form. A nested design holds a sparse square root of
it, and any other holds H itself.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from pmle.latents.sparse.cholesky import Cholesky
from pmle.latents.sparse.laplace import Pattern
from pmle.latents.sparse.ordering import TooDense

_ROWS_AT_ONCE = 4096
"""The root is gathered for this many rows at a time, to bound the memory."""
_JITTER = 1e-14
"""The least share of a variance that is left given other coordinates, whatever rounding says."""


class Covariance(ABC):
    """The covariance of a vector of latents."""

    size: int

    @abstractmethod
    def times_root(self, slopes: sparse.csr_array) -> sparse.csr_array:
        """A square root of the covariance of `slopes` times the vector."""

    def among(self, index: np.ndarray) -> np.ndarray:
        """For each row of `index`, the covariance matrix of those coordinates."""
        size, each = index.shape[1], sparse.eye_array(self.size, format="csr")
        cov = np.zeros((len(index), size, size))
        for start in range(0, len(index), _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            distinct, inverse = np.unique(index[rows], return_inverse=True)
            root = self.times_root(each[distinct])
            roots = [root[coordinates] for coordinates in inverse.reshape(-1, size).T]
            for i, j in zip(*np.tril_indices(size), strict=True):
                cov[rows, i, j] = cov[rows, j, i] = roots[i].multiply(roots[j]).sum(axis=1)
        return cov

    def row_roots(self, index: np.ndarray) -> np.ndarray:
        """The Cholesky factors of the results of `among`."""
        distinct, inverse = np.unique(index, axis=0, return_inverse=True)
        cov = self.among(distinct)
        roots, floors = np.zeros(cov.shape), _JITTER * cov.diagonal(axis1=1, axis2=2)
        for k in range(index.shape[1]):
            roots[:, k, k] = pivot = np.sqrt(np.maximum(cov[:, k, k], floors[:, k]))
            roots[:, k + 1 :, k] = cov[:, k + 1 :, k] / pivot[:, None]
            cov -= roots[:, :, None, k] * roots[:, None, :, k]
        return roots[inverse]


class Root(Covariance):
    """The covariance R R', for a sparse matrix R."""

    def __init__(self, matrix: sparse.csr_array) -> None:
        self.matrix, self.size = matrix, matrix.shape[0]

    def times_root(self, slopes: sparse.csr_array) -> sparse.csr_array:
        return slopes @ self.matrix


class Precision(Covariance):
    """The inverse of a sparse matrix."""

    def __init__(self, matrix: sparse.csr_array) -> None:
        self.matrix, self.size = matrix, matrix.shape[0]

    def _factorised(self, rows: np.ndarray, columns: np.ndarray) -> tuple[Pattern, Cholesky]:
        """The factor on a pattern that begins with these places."""
        own = self.matrix.tocoo()
        places = np.append(rows, own.row), np.append(columns, own.col)
        pattern = Pattern(*places, np.zeros(self.size, int))
        return pattern, pattern.factor(np.append(np.zeros(len(rows)), own.data), pattern.free)

    @functools.cached_property
    def factor(self) -> Cholesky:
        """The matrix's Cholesky factor."""
        return self._factorised(np.zeros(0, int), np.zeros(0, int))[1]

    def times_root(self, slopes: sparse.csr_array) -> sparse.csr_array:
        return self.factor.times_root(slopes)

    def among(self, index: np.ndarray) -> np.ndarray:
        rows, columns = np.broadcast_arrays(index[:, :, None], index[:, None])
        try:
            pattern, factor = self._factorised(rows.ravel(), columns.ravel())
        except TooDense:  # These rows link many latents that the fit's rows did not.
            return super().among(index)
        return pattern.inverse(factor)[: rows.size].reshape(rows.shape)


@dataclass
class Extended(Covariance):
    """Latents of which a fit knows some. The others are normal given those.

    A new latent's conditional mean moves with the known ones that it is linked to, so their
    uncertainty is passed on to it.
    """

    known: Covariance
    places: np.ndarray
    """Each latent's place in `known`, or -1 if it is new."""
    new: Covariance
    """The covariance of the new latents given the known, with the identity for the known."""
    precision: sparse.csr_array
    """H, of which the entries between a known and a new latent are read."""

    def __post_init__(self) -> None:
        self.size, self._is_new = len(self.places), self.places < 0
        self._only_new = sparse.diags_array(1.0 * self._is_new)
        self._links = sparse.diags_array(1.0 - self._is_new) @ self.precision @ self._only_new

    def times_root(self, slopes: sparse.csr_array) -> sparse.csr_array:
        own = self.new.times_root((slopes @ self._only_new).tocsr())
        if own.nnz and self._links.nnz:
            linked = np.flatnonzero(np.diff((links := self._links.tocsr()).indptr))
            pulls = own @ self.new.times_root(links[linked]).T
            slopes = slopes - pulls @ sparse.eye_array(self.size, format="csr")[linked]
        old = np.flatnonzero(~self._is_new)
        shape = self.size, self.known.size
        to_known = sparse.csr_array((np.ones(len(old)), (old, self.places[old])), shape)
        return sparse.hstack([own, self.known.times_root(slopes @ to_known)], format="csr")

    def among(self, index: np.ndarray) -> np.ndarray:
        is_new, cov = self._is_new[index], np.zeros((*index.shape, index.shape[1]))
        linked = is_new.any(axis=1) & (self._links.nnz > 0)
        cov[linked] = super().among(index[linked])
        of_known = np.maximum(self.places[index], 0)
        for part, places, its in ((self.new, index, is_new), (self.known, of_known, ~is_new)):
            if (rows := its.any(axis=1) & ~linked).any():
                cov[rows] += part.among(places[rows]) * its[rows, :, None] * its[rows, None]
        return cov


def inverse_root(matrix: sparse.csr_array, levels: Sequence[tuple[int, int]]) -> sparse.csr_array:
    """A sparse R for which R R' is the inverse of a nested design's H, as `factors` finds it.

    Each of `levels` is a number of groups and the number of coordinates in each, finest first.
    """
    if not levels:
        return matrix
    count, size = levels[0]
    end = count * size
    leading, blocks = matrix[:end, :end].tocoo(), np.zeros((count, size, size))
    blocks[leading.row // size, leading.row % size, leading.col % size] = leading.data
    roots = np.linalg.inv(np.linalg.cholesky(blocks)).mT
    root = sparse.bsr_array((roots, np.arange(count), np.arange(count + 1)))
    cross = root.T.tocsr() @ matrix[:end, end:]
    rest = inverse_root((matrix[end:, end:] - cross.T @ cross).tocsr(), levels[1:])
    return sparse.block_array([[root, -(root @ cross @ rest)], [None, rest]], format="csr")
