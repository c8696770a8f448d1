"""The Cholesky factorisation H = L L' of a sparse matrix, batch by batch, and what it gives.

For a supernode whose panel is A over C, R is the inverse of A's Cholesky factor and G = C R'. Its
elimination subtracts G G' from the entries among its neighbours.
"""

import functools

import numpy as np
from scipy.linalg import lapack, solve_triangular
from scipy.sparse import csr_array, hstack

from pmle.latents.sparse.plan import Plan


@functools.lru_cache(256)
def _triangle(size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The rows and columns of a lower triangle, and each entry of the square's position in it."""
    rows, columns = np.tril_indices(size)
    square = np.empty((size, size), np.int32)
    square[rows, columns] = square[columns, rows] = np.arange(len(rows))
    return rows, columns, square


def _times(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The product of two batches of matrices. NumPy's own is slow for an inner size of 1."""
    return a * b if a.shape[-1] == 1 else a @ b


class Cholesky:
    """The factor of the matrix that is in the plan's slots of `flat`, which it overwrites.

    Raises:
        LinAlgError: if the matrix is not positive definite.
    """

    def __init__(self, plan: Plan, flat: np.ndarray) -> None:
        self.plan, diagonal = plan, flat[plan.diagonal]
        flat[plan.padded_pivots], flat[plan.spare] = 1.0, 0.0
        self._steps: list[tuple[np.ndarray, np.ndarray]] = []
        """R and G for each batch."""
        pivots = np.empty(plan.size + 1)
        for batch in plan.batches:
            panels, k = batch.panels(flat), batch.pivots.shape[1]
            if not (panels[:, 0, 0] > 0).all():
                raise np.linalg.LinAlgError
            own = panels[:, :k]
            lower = np.sqrt(own) if k == 1 else np.linalg.cholesky(own)
            root = 1 / lower if k == 1 else np.linalg.inv(lower)
            cross = _times(panels[:, k:], root.mT)
            rows, columns, _ = _triangle(cross.shape[1])
            if k == 1:
                update = cross[..., 0].take(rows, axis=1) * cross[..., 0].take(columns, axis=1)
            else:
                update = (cross @ cross.mT)[:, rows, columns]
            np.subtract.at(flat, batch.updated.ravel(), update.ravel())
            pivots[batch.pivots] = lower.diagonal(axis1=1, axis2=2)
            self._steps.append((root, cross))
        self._tail, failed = plan.tail(flat), 0
        if plan.tail_size:
            self._tail, failed = lapack.dpotrf(self._tail, overwrite_a=True, clean=False)
        self._in_tail = slice(plan.size - plan.tail_size, plan.size)
        pivots[self._in_tail] = self._tail.diagonal()
        self.pivots = pivots[plan.rank]
        """The diagonal of L, for each variable."""
        if failed or not np.isfinite(self.pivots).all():
            raise np.linalg.LinAlgError
        self.shares = self.pivots**2 / diagonal
        """What is left of each diagonal entry when its turn comes. Near 0, H is singular."""

    def _by_rank(self, columns: np.ndarray) -> np.ndarray:
        ordered = columns.reshape(len(columns), -1)[self.plan.order]
        return np.vstack([ordered, np.zeros((1, ordered.shape[1]))])

    def _solve_tail(self, columns: np.ndarray, *, forward: bool) -> np.ndarray:
        return solve_triangular(self._tail, columns, trans=int(forward), check_finite=False)

    def _backward(self, x: np.ndarray) -> np.ndarray:
        x[self._in_tail] = self._solve_tail(x[self._in_tail], forward=False)
        for batch, (root, cross) in zip(self.plan.batches[::-1], self._steps[::-1], strict=True):
            rest = x[batch.pivots] - cross.mT @ x.take(batch.neighbours, axis=0)
            x[batch.pivots] = _times(root.mT, rest)
        return x[self.plan.rank]

    def solve(self, columns: np.ndarray) -> np.ndarray:
        """inverse(H) times a vector or a matrix."""
        x = self._by_rank(columns)
        for batch, (root, cross) in zip(self.plan.batches, self._steps, strict=True):
            x[batch.pivots] = own = _times(root, x[batch.pivots])
            updates = _times(cross, own).reshape(-1, x.shape[1])
            for column, update in zip(x.T, updates.T, strict=True):
                np.subtract.at(column, batch.neighbours.ravel(), update)
        x[self._in_tail] = self._solve_tail(x[self._in_tail], forward=True)
        return self._backward(x).reshape(columns.shape)

    def correlate(self, noise: np.ndarray) -> np.ndarray:
        """From columns of uncorrelated noise of variance 1, columns of covariance inverse(H)."""
        return self._backward(self._by_rank(noise)).reshape(noise.shape)

    def selected_inverse(self) -> np.ndarray:
        """The entries of inverse(H) in the plan's slots, by Takahashi's recursion."""
        plan, flat = self.plan, np.zeros(self.plan.spare + 1)
        if plan.tail_size:
            plan.tail(flat)[:] = self._tail
            lapack.dpotri(plan.tail(flat), overwrite_c=True)
        for batch, (root, cross) in zip(plan.batches[::-1], self._steps[::-1], strict=True):
            panels, (m, k) = batch.panels(flat), cross.shape[1:]
            gain, among = (
                _times(cross, root),
                flat.take(batch.updated).take(_triangle(m)[2], axis=1),
            )
            panels[:, k:] = below = -(among @ gain)
            panels[:, :k] = _times(root.mT, root) - gain.mT @ below
        return flat

    @functools.cached_property
    def _sparse(self) -> tuple[csr_array, csr_array]:
        """All the R' and all the G', each as one matrix over the ranks."""
        size = self.plan.size

        def whole(blocks: list[np.ndarray], columns: list[np.ndarray]) -> csr_array:
            entries: list[list[np.ndarray]] = [[np.zeros(0), *[np.zeros(0, int)] * 2]]
            for batch, block, ranks in zip(self.plan.batches, blocks, columns, strict=True):
                arrays = np.broadcast_arrays(block, batch.pivots[:, :, None], ranks[:, None])
                entries.append([array[np.maximum(*arrays[1:]) < size] for array in arrays])
            values, *places = map(np.concatenate, zip(*entries, strict=True))
            return csr_array((values, tuple(places)), (size, size))

        batches = self.plan.batches
        return (
            whole([root.mT for root, _ in self._steps], [each.pivots for each in batches]),
            whole([cross.mT for _, cross in self._steps], [each.neighbours for each in batches]),
        )

    def times_root(self, slopes: csr_array) -> csr_array:
        """A sparse matrix times the inverse of L', which is a square root of inverse(H)."""
        (roots, crosses), before = self._sparse, self._in_tail.start
        rest = slopes[:, self.plan.order]
        done, tail = csr_array(rest.shape), rest[:, before:].toarray()
        # Each pass carries what is left from some supernodes on to their neighbours.
        while (own := rest @ roots).nnz:
            done, rest = done + own, -(own @ crosses)
            tail += rest[:, before:].toarray()
        tail = self._solve_tail(tail.T, forward=True).T
        return hstack([done[:, :before], csr_array(tail)], format="csr")
