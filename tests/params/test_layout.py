"""Each declaration maps free coordinates one-to-one onto its range, whatever is fixed."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import pmle
from pmle.params.declarations import declare
from pmle.params.layout import Layout

CASES = [
    (pmle.real((2, 2)), {"v[0,1]": 7}, 3),
    (pmle.positive(3), {"v[1]": 0}, 2),
    (pmle.unit_interval(), {}, 1),
    (pmle.interval(-2, 5, 2), {}, 2),
    (pmle.interval(-np.inf, 5, 2), {}, 2),
    (pmle.simplex((2, 4)), {}, 6),
    (pmle.simplex((3, 3)), {"v[0,2]": 0, "v[1,0]": 1, "v[2,1]": 0.25}, 2),
    (pmle.ordered((2, 3)), {}, 6),
    (pmle.ordered(8), {"v[2]": -1, "v[5]": 1}, 6),
    (pmle.covariance(3, 2), {}, 12),
    (pmle.covariance(3), {"v[0,0]": 1, "v[0,2]": 0}, 4),
    (pmle.covariance(3), {"v[1,1]": 2}, 5),
    (pmle.correlation(4), {}, 6),
    (pmle.correlation(3), {"v[1,0]": 0.3}, 2),
]


def layout_of(params, *fixed):
    return Layout(declare(params), {}.__getitem__, fixed)


@pytest.mark.parametrize(("declaration", "fixed", "size"), CASES)
def test_round_trip(declaration, fixed, size):
    layout = layout_of({"v": declaration}, fixed)
    z = 0.4 * np.random.default_rng(0).standard_normal(size)
    values = layout.values(z)
    assert layout.size == size and layout.transforms[0].allows(values)
    assert all(values[layout.names.index(name)] == value for name, value in fixed.items())
    assert_allclose(layout.transforms[0].unconstrain(values), z, atol=1e-12)
    with jax.enable_x64():
        flat = jax.jit(lambda z: layout.constrain(z)["v"].ravel())
        assert_allclose(flat(z), values, atol=1e-14)
        jacobian = np.asarray(jax.jacfwd(flat)(z))
        inverse = layout.transforms[0].unconstrain
        back, log_det = jax.jit(lambda v, z: (inverse(v), layout.log_jacobian(z)))(values, z)
    assert_allclose(back, z, atol=1e-12)
    assert_allclose(log_det, np.linalg.slogdet(jacobian[layout.scalar_of])[1], atol=1e-12)
    assert_allclose(layout.derivatives(z, np.eye(size)), jacobian, atol=1e-14)
    assert np.linalg.matrix_rank(jacobian) == size


def test_names_follow_the_declarations():
    layout = layout_of({"z": pmle.real(), "net": [{"w": np.ones((1, 2))}], "a": [1.0, 2.0]})
    assert layout.names == ("z", "net.0.w[0,0]", "net.0.w[0,1]", "a[0]", "a[1]")
    start, _ = layout.start(layout.assign({"a[1]": 5, "net": [{"w": 3}]}, "init"))
    assert list(start) == [0, 3, 3, 1, 5]


def test_a_list_of_scalars_is_not_taken_for_one_array():
    @pmle.story({"normal": {"both": [pmle.real(), pmle.positive()]}})
    def normal(p, row):
        row.draw("x", pmle.dist.Normal(*p["normal"]["both"]))

    fit = pmle.fit(normal, [1.0, 5.0], init={"normal": {"both": [0.0, 1.0]}})
    assert_allclose(fit.params["normal"]["both"], [3, 2], rtol=1e-6)
    assert_allclose(fit.log_prob([3.0]), -np.log(2 * np.sqrt(2 * np.pi)), rtol=1e-6)


@pytest.mark.parametrize(
    ("params", "fixed", "message"),
    [
        ({"v": pmle.simplex(2, init=[0.5, 0.6])}, {}, "sum to 1"),
        ({"v": pmle.ordered(2, init=[1, 0])}, {}, "increase"),
        ({"v": pmle.covariance(2, init=[[1, 2], [2, 1]])}, {}, "positive definite"),
        ({"v": pmle.simplex(3)}, {"v[0]": 0.7, "v[1]": 0.7}, "sum to 1"),
        ({"v": pmle.positive()}, {"v": -1}, "v = -1"),
        ({"v": pmle.real(2)}, {"v[2]": 0}, r"v\[0\], v\[1\]"),
        ({"v": pmle.positive}, {}, r"pmle.positive\(\)"),
    ],
)
def test_values_out_of_range(params, fixed, message):
    with pytest.raises(pmle.ModelError, match=message):
        pmle.log_joint(params)(lambda p, d: 0.0).fix(fixed)
