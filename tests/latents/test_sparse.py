"""The sparse factorisation, against dense linear algebra."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

from pmle.latents.sparse.laplace import Pattern


def links(kind, rng):
    path = sparse.eye_array(24, k=1)
    pairs = rng.integers(0, [[300], [60]], (2, 900))
    crossed = sparse.coo_array((np.ones(900), (pairs[0], 300 + pairs[1])), (360, 360))
    return {
        "lattice": sparse.kronsum(path, path),
        "band": sum(sparse.eye_array(500, k=k) for k in range(1, 8)),
        "crossed pairs": sparse.kron(crossed + sparse.eye_array(360), np.ones((2, 2))),
        "blocks": sparse.block_diag([np.ones((k, k)) for k in rng.integers(1, 6, 150)]),
        "small": np.ones((5, 5)),
    }[kind]


@pytest.mark.parametrize("kind", ["lattice", "band", "crossed pairs", "blocks", "small"])
def test_the_factor_agrees_with_a_dense_one(kind):
    rng = np.random.default_rng(0)
    half = sparse.csr_array(links(kind, rng))
    half.data = rng.standard_normal(half.nnz)
    matrix = half + half.T
    matrix = (matrix + sparse.diags_array(abs(matrix).sum(axis=1) + 0.1)).tocoo()
    size, inverse = matrix.shape[0], np.linalg.inv(matrix.toarray())
    pattern = Pattern(matrix.row, matrix.col, np.zeros(size, int))
    factor = pattern.factor(matrix.data, pattern.free)

    assert_allclose(-2 * np.log(factor.pivots).sum(), np.linalg.slogdet(inverse)[1], rtol=1e-12)
    assert_allclose(pattern.inverse(factor), inverse[matrix.row, matrix.col], atol=1e-12)
    assert_allclose(factor.solve(np.eye(size)[:, :3]), inverse[:, :3], atol=1e-12)
    identity = sparse.eye_array(size, format="csr")
    for root in (factor.correlate(np.eye(size)), factor.times_root(identity).toarray()):
        assert_allclose(root @ root.T, inverse, atol=1e-12)
    with pytest.raises(np.linalg.LinAlgError):
        pattern.factor(matrix.data - 50.0 * (matrix.row == matrix.col), pattern.free)
