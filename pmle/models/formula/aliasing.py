"""Find the columns of a design matrix that earlier columns explain, from its rows in pieces.

Only the triangular factor of some rows is kept. A piece adds to it just those rows that break the
dependencies found so far, so a tall matrix costs little more than one pass over its entries.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import scipy.linalg
from scipy.sparse import csr_array

_TOLERANCE = 1e-7
"""A column is explained if all but this share of its length is, as in R's `lm`."""
_ROW_TOLERANCE = 1e-6
"""A row breaks a dependency if it misses it by this share, which float32's rounding does not."""
_FEWEST_ADDED = 256
"""Up to this many rows, or twice as many as there are columns, join the factor at a time."""


class RowSpace(NamedTuple):
    """The span of some rows of a matrix whose columns have a root mean square of 1."""

    triangle: np.ndarray
    """A square, upper triangular R for which R'R is the rows' X'X."""
    rows: int

    @staticmethod
    def empty(width: int) -> "RowSpace":
        """The span of no rows."""
        return RowSpace(np.zeros((width, width)), 0)

    def joined(self, other: "RowSpace") -> "RowSpace":
        """The span of both. The other's `triangle` may be any matrix with the same X'X."""
        stacked = np.vstack([self.triangle, other.triangle])
        return RowSpace(np.asarray(np.linalg.qr(stacked, mode="r")), self.rows + other.rows)

    def dependencies(self) -> dict[int, np.ndarray]:
        """For each column that earlier ones explain, their combination with it that is 0."""
        whole, least = self.triangle, _TOLERANCE * math.sqrt(self.rows)
        kept = np.flatnonzero(np.linalg.norm(whole, axis=0) > least)
        q, r = scipy.linalg.qr(whole[:, kept]) if len(kept) else (whole, whole[:, :0])
        # An explained column is removed at once, or its rounding error would explain later ones.
        while len(small := np.flatnonzero(np.abs(np.diagonal(r)) <= least)):
            q, r = scipy.linalg.qr_delete(q, r, small[0], which="col", overwrite_qr=True)
            kept = np.delete(kept, small[0])
        explained, rank = np.setdiff1d(np.arange(len(whole)), kept), len(kept)
        vectors = np.eye(len(whole))[explained]
        projected = q[:, :rank].T @ whole[:, explained]
        vectors[:, kept] = -scipy.linalg.solve_triangular(r[:rank], projected).T
        # What is left of the columns that play no part is rounding error.
        vectors[np.abs(vectors) < _TOLERANCE * np.abs(vectors).max(axis=1, keepdims=True)] = 0
        return dict(zip(explained.tolist(), vectors, strict=True))


def row_space(pieces: Iterable[csr_array], width: int) -> RowSpace:
    """The span of all the rows. It reads no further once that has every dimension."""
    space, rng = RowSpace.empty(width), np.random.default_rng(0)
    null = np.eye(width)
    for piece in pieces:
        while len(null):
            # A row that breaks any dependency also breaks a random mixture of them.
            misses = np.abs(piece @ (rng.uniform(1, 2, len(null)) @ null))
            if not len(rows := np.flatnonzero(misses > _ROW_TOLERANCE)):
                break
            rows = rng.permutation(rows)[: max(_FEWEST_ADDED, 2 * width)]
            space, before = space.joined(RowSpace(piece[rows].toarray(), len(rows))), len(null)
            null = np.reshape(list(space.dependencies().values()), (-1, width))
            if len(null) >= before:
                break
        if not len(null):
            break
    return space


def estimable(
    gradients: np.ndarray | csr_array, null_space: np.ndarray, sizes: np.ndarray | None = None
) -> np.ndarray:
    """Which of some functions, given as rows of gradients, change along no null direction.

    If the gradients are what is left after terms have cancelled, `sizes` are those of the terms.
    """
    size = (abs(gradients) if sizes is None else sizes) @ np.abs(null_space)
    return np.asarray((np.abs(gradients @ null_space) <= _ROW_TOLERANCE * size).all(axis=-1))


def reordered(null_space: np.ndarray, order: Sequence[int]) -> dict[int, np.ndarray]:
    """The dependencies among the same columns, had they come in this order.

    Each is 1 in the column that earlier ones explain, and 0 in the other such columns.
    """
    vectors, places = null_space.T.copy(), np.full(null_space.shape[1], -1)
    for column in reversed(order):
        if not (weights := np.where(places < 0, np.abs(vectors[:, column]), 0)).any():
            continue
        places[chosen := weights.argmax()] = column
        pivot, others = vectors[chosen] / vectors[chosen, column], vectors[:, column] != 0
        left = vectors[others] - np.outer(vectors[others, column], pivot)
        vectors[others] = np.where(np.abs(left) > _ROW_TOLERANCE * np.abs(vectors[others]), left, 0)
        vectors[chosen] = pivot
    return dict(zip(places.tolist(), vectors, strict=True))
