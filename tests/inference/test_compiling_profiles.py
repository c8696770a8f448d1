"""A profile uses the model's compiled code as it is, and compiles at most its own quantity."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

import pmle
from pmle import dist
from tests.helpers import compilations, compiled_names

Y = np.random.default_rng(0).normal([[0.0], [3.0], [1.0], [5.0], [2.0], [-1.0]], 1.0, (6, 4))
DROP = stats.chi2.ppf(0.95, 1) / 2


@pytest.fixture(scope="module")
def mixed():
    @pmle.story({"mean": pmle.real(), "between": pmle.positive(), "within": pmle.positive()})
    def one_way(p, row):
        u = row.latent("u", dist.Normal(p["mean"], p["between"]), per="group")
        row.draw("y", dist.Normal(u, p["within"]))

    return pmle.fit(one_way, {"y": Y.ravel(), "group": np.arange(24) // 4})


def test_a_profile_of_a_mixed_models_parameter_compiles_nothing(mixed):
    with compilations() as seen:
        found = pmle.profile(mixed, "mean")
    assert not seen
    # The likelihood of the mean is that of the six group means, which are independent normals.
    reach = Y.mean(axis=1).std() * np.sqrt(np.expm1(DROP / 3))
    assert_allclose([found.lower, found.upper], [Y.mean() - reach, Y.mean() + reach], rtol=1e-7)


def test_a_profile_of_a_function_compiles_only_that_function_and_only_once(mixed):
    def ratio(factor):
        return pmle.profile(mixed, lambda p: factor * jnp.square(p["between"] / p["within"]))

    with compiled_names() as names:
        ratio(1.0)
    assert sorted(names) == ["_derivatives", "_flattened", "_jacobian"]
    with compilations() as seen:
        found = ratio(4.0)
    assert not seen

    within, between = Y.var(axis=1).sum() * 4, Y.mean(axis=1).var() * 24

    def loss(value):
        return 12 * np.log(within + between / (1 + value)) + 3 * np.log1p(value)

    ends = [
        optimize.brentq(lambda value: loss(value) - loss(found.value) - DROP, found.value, far)
        for far in (0.0, 1e4)
    ]
    assert_allclose([found.lower, found.upper], ends, rtol=1e-6)


def test_a_profile_with_a_prior_and_fixed_values_compiles_nothing():
    model = pmle.story({"mu": pmle.real(3, prior=dist.Normal(0.0, 1.0))})(
        lambda p, row: row.draw("y", dist.Normal(p["mu"][0] + p["mu"][2], 1.0))
    )
    fit = pmle.fit(model.fix({"mu[0]": 0.5}), {"y": Y[0]})
    with compilations() as seen:
        found = pmle.profile(fit, "mu")
    assert not seen
    centre = np.array([0.5, 0, (Y[0] - 0.5).sum() / 5])
    reach = np.sqrt(2 * DROP * np.array([0, 1, 1 / 5]))
    assert_allclose([found.lower, found.upper], [centre - reach, centre + reach], atol=1e-7)


def test_a_smooth_profile_of_many_rows_needs_no_full_refit(monkeypatch):
    rng = np.random.default_rng(0)
    x = rng.normal(1.0, 1.0, (5000, 5))
    y = x @ np.arange(5.0) + rng.standard_normal(5000)
    model = pmle.story({"b": pmle.real(5), "sd": pmle.positive()})(
        lambda p, row: row.draw("y", dist.Normal(row["x"] @ p["b"], p["sd"]))
    )
    fit = pmle.fit(model, {"x": x, "y": y})
    monkeypatch.delattr("pmle.inference.profiles.penalised.refit")
    with compilations() as seen:
        found = pmle.profile(fit, "b")
    assert not seen
    b, (squares,), *_ = np.linalg.lstsq(x, y)
    reach = np.sqrt(squares * np.linalg.inv(x.T @ x).diagonal() * np.expm1(2 * DROP / len(y)))
    assert_allclose([b - found.lower, found.upper - b], [reach, reach], rtol=1e-7)
