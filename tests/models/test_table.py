import numpy as np
import pytest
from numpy.testing import assert_allclose

import pmle

LABELS = {"x": ["cat", "dog", "bird", "human"], "y": [0, 1]}
TABLE = pmle.Table([[0.04, 0.32], [0.2, 0.04], [0.1, 0.1], [0.1, 0.1]], LABELS)


def test_textbook():
    got = [TABLE.prob(y=1), TABLE.given(y=1).prob(x="cat"), TABLE.entropy()]
    assert_allclose(got, [0.56, 0.571429, 1.865051], atol=1e-6)
    assert_allclose(TABLE.marginal("y", "x").probs, TABLE.probs.T)
    assert not TABLE.independent("x", "y") and "human" in str(TABLE)
    product = np.outer(TABLE.marginal("x").probs, TABLE.marginal("y").probs)
    assert pmle.Table(product, LABELS).independent("x", "y")


def test_errors():
    with pytest.raises(pmle.DataError, match="'cat'"):
        TABLE.prob(x="cats")
    with pytest.raises(pmle.ModelError, match="sum"):
        pmle.Table([0.5, 0.6], {"y": [0, 1]})
    with pytest.raises(pmle.DataError, match="probability 0"):
        pmle.Table([0, 1], {"y": [0, 1]}).given(y=0)
