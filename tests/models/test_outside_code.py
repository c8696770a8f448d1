"""Other people's code that never ends, or whose derivatives are not those of its values."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.ode import odeint
from numpy.testing import assert_allclose
from scipy import stats

import pmle
from pmle.numerics.graphs import metering
from tests.helpers import quiet_fit

X = np.random.default_rng(5).normal(size=200)
NORMAL, INIT = {"mean": pmle.real(), "sd": pmle.positive()}, {"mean": 0.0, "sd": 1.0}
T = np.linspace(0, 3, 10)

needs_the_hook = pytest.mark.skipif(sys.gettrace() is not None, reason="a debugger is tracing")


def numeric(function, params=NORMAL):
    return pmle.log_joint(params, derivatives="numeric")(function)


def normal_terms(p, x):
    return -0.5 * ((x - p["mean"]) / p["sd"]) ** 2 - np.log(p["sd"])


def test_steps_are_counted_within_scans_branches_and_batches():
    def doublings(x):
        return lax.while_loop(lambda y: y < 100, lambda y: 2 * y, x)

    def function():
        row = lambda total, x: (total + lax.cond(x > 0, doublings, jnp.abs, x), total)  # noqa: E731
        totals = lax.scan(row, 0.0, jnp.array([25.0, -1.0, 1.0]), reverse=True)[1]
        return jnp.append(totals, jax.vmap(doublings)(jnp.array([3.0, 60.0])))

    run = jax.jit(lambda limit: metering.in_jax(function, limit))
    result, steps = run(15.0)
    assert (result.tolist(), steps) == ([129, 128, 0, 192, 120], 7 + 2 + 6)
    assert np.isnan(run(14.0)[0]).all()


def test_odeint_needs_no_start():
    @pmle.log_joint({"k": pmle.positive()})
    def decay(p, y):
        return -0.5 * ((odeint(lambda y, t: -p["k"] * y, 1.0, T) - y) / 0.01) ** 2

    fit = pmle.fit(decay, y := np.exp(-0.7 * T))
    assert not fit.findings
    assert_allclose([fit.params["k"], fit.stderr["k"]], [0.7, 0.01 / np.linalg.norm(T * y)], 1e-4)


@needs_the_hook
def test_python_that_never_returns_at_some_points():
    def terms(p, x):
        while p["sd"] > 30:
            (lambda: None)()
        return normal_terms(p, x)

    fit = pmle.fit(numeric(terms), X)
    assert_allclose([fit.params["mean"], fit.params["sd"]], [X.mean(), X.std()], rtol=1e-6)


def test_a_climb_that_is_stopped_by_the_limit_has_found_no_edge(monkeypatch):
    monkeypatch.setattr(metering, "_CHEAP_OPERATIONS", 1e4)

    @pmle.log_joint({"k": pmle.positive()})
    def endless(p, data):
        count = lax.while_loop(lambda n: n < p["k"] * 10, lambda n: n + 1, 0.0)
        return -1e3 / p["k"] + 0 * count

    fit = quiet_fit(endless, {}, init={"k": 1.0})
    assert fit.status == "unfinished"
    assert "ever more steps" in fit.findings[0].message


@pytest.mark.parametrize(("factor", "kinds"), [(1, []), (1.04, ["precision"]), (2, ["unfinished"])])
def test_a_wrong_derivative_is_noticed(factor, kinds):
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, None), lambda _, slope: (factor * slope,))
    model = pmle.log_joint({"mean": pmle.real()})(lambda p, x: -((x - identity(p["mean"])) ** 2))
    fit = quiet_fit(model, X, init={"mean": 0.0})
    assert [found.kind for found in fit.findings] == kinds
    assert ("off by 2%" in str(fit)) == (factor == 1.04)


def test_a_curvature_that_stop_gradient_hides():
    def terms(p, x):
        return -((x - 0.9 * p["mean"] - 0.1 * lax.stop_gradient(p["mean"])) ** 2)

    fit = quiet_fit(pmle.log_joint({"mean": pmle.real()})(terms), X, init={"mean": 0.0})
    assert "disagree with its values" in fit.findings[0].message


def test_the_curvature_between_the_entries_of_a_table_is_no_error():
    table = stats.norm.pdf(grid := np.linspace(-6, 6, 5000))

    def terms(p, x):
        return np.log(np.interp((x - p["mean"]) / p["sd"], grid, table) / p["sd"])

    fit = pmle.fit(numeric(terms), X, init=INIT, starts=1)
    assert fit.status == "nonsmooth"
    assert_allclose(fit.params["mean"], X.mean(), atol=1e-3)


def test_terms_in_a_reused_array_and_in_a_masked_one():
    buffer = np.empty(len(X))
    fit = pmle.fit(numeric(lambda p, x: np.positive(normal_terms(p, x), buffer)), X, init=INIT)
    assert_allclose(pmle.wald(fit, robust=True).stderr["mean"], X.std() / 200**0.5, rtol=1e-5)
    with pytest.raises(pmle.ModelError, match=r"masked array.*filled"):
        pmle.fit(numeric(lambda p, x: normal_terms(p, np.ma.masked_less(x, 0))), X)


def test_a_quantity_that_is_rounded_or_random():
    fit, rng = pmle.fit(numeric(normal_terms), X, init=INIT), np.random.default_rng(0)
    rounded = pmle.wald(fit, lambda p: round(float(p["mean"]), 4))
    assert_allclose(rounded.stderr, X.std() / 200**0.5, rtol=0.01)
    random = pmle.wald(fit, lambda p: rng.normal(p["mean"], 0.01))
    assert np.isnan(random.stderr)
    assert "lost in noise" in random.notes[0]


def test_a_profile_that_is_stopped_by_the_limit_says_so(monkeypatch):
    monkeypatch.setattr(metering, "_CHEAP_OPERATIONS", 1e4)

    @pmle.log_joint({"k": pmle.positive()})
    def slow(p, data):
        count = lax.while_loop(lambda n: n < p["k"] * 10, lambda n: n + 1, 0.0)
        return -0.5 * (jnp.log(p["k"]) / 4) ** 2 + 0 * count

    with pytest.warns(pmle.FitWarning, match="too many steps"):
        found = pmle.profile(pmle.fit(slow, {}, init={"k": 1.1}))
    assert_allclose(np.log(found.lower["k"]), 4 * stats.norm.ppf(0.025), rtol=1e-4)
