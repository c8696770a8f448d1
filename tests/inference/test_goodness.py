"""Tests of fit against SciPy's statistics and their known distributions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import pmle
from pmle import dist

X = np.linspace(0, 2, 25)


@pmle.story({"a": pmle.real(), "b": pmle.real()})
def line(p, row):
    row.draw("y", dist.Normal(p["a"] + p["b"] * row["x"], row["error"]))


def test_the_chi_square_of_known_errors_is_exact():
    error = 0.1 + 0.1 * X
    y = 1 + X + error * np.random.default_rng(0).normal(size=25)
    weights, y[3] = np.r_[3, np.ones(24)], np.nan
    fit = pmle.fit(line, {"x": X, "y": y, "error": error}, weights=weights)
    seen = ~np.isnan(y)
    chi2 = np.polyfit(X[seen], y[seen], 1, w=(weights**0.5 / error)[seen], full=True)[1][0]
    test = pmle.goodness_of_fit(fit)
    assert_allclose([test.statistic, test.df, test.p_value], [chi2, 24, stats.chi2.sf(chi2, 24)])
    simulated = pmle.goodness_of_fit(fit, n=400)
    assert abs(simulated.p_value - test.p_value) < 3 * 0.5 / 400**0.5
    assert "400 simulated refits" in str(simulated)


def test_rows_with_no_trials_add_no_degrees_of_freedom():
    n, x = np.array([20, 0, 30, 0, 0, 25, 0]), np.array([6, 0, 18, 0, 0, 9, 0])
    test = pmle.goodness_of_fit(pmle.fit(pmle.iid(dist.Binomial, n="n"), {"n": n, "x": x}))
    table = stats.chi2_contingency(np.array([x, n - x])[:, n > 0])
    assert_allclose([test.statistic, test.df, test.p_value], [table[0], 2, table[1]], rtol=1e-6)
    assert not test.notes


def test_anderson_darling_allows_for_the_fitted_parameters():
    x = np.random.default_rng(3).gamma(6, size=60)
    fit = pmle.fit(pmle.iid(dist.Normal), x)
    test = pmle.goodness_of_fit(fit, kind="anderson", n=400)
    known = {"loc": x.mean(), "scale": x.std()}
    exact = stats.goodness_of_fit(stats.norm, x, known_params=known, n_mc_samples=1, rng=0)
    assert_allclose(test.statistic, exact.statistic)
    composite = stats.goodness_of_fit(stats.norm, x, n_mc_samples=4000, rng=0).pvalue
    assert abs(test.p_value - composite) < 3 * (composite / 400) ** 0.5 + 1 / 400
    with pytest.raises(pmle.ModelError, match="spread of 'x' was fitted"):
        pmle.goodness_of_fit(fit)


def test_categories_are_tested_as_a_table():
    @pmle.story({"q": pmle.unit_interval()}, levels={"type": ["aa", "aA", "AA"]})
    def hardy_weinberg(p, row):
        q = p["q"]
        row.draw("type", dist.Categorical(jnp.array([q**2, 2 * q * (1 - q), (1 - q) ** 2])))

    counts, q = np.array([30, 42, 28]), 0.51
    fit = pmle.fit(hardy_weinberg, {"type": ["aa", "aA", "AA"]}, weights=counts)
    test = pmle.goodness_of_fit(fit, n=300)
    truth = stats.chisquare(counts, 100 * stats.binom.pmf([2, 1, 0], 2, q), ddof=1)
    assert_allclose([test.statistic, test.df], [truth.statistic, 1])
    assert abs(test.p_value - truth.pvalue) < 0.06


def test_binary_outcomes_are_always_simulated(monkeypatch):
    monkeypatch.setattr("pmle.inference.goodness._USUAL_REFITS", 20)

    @pmle.story({"a": pmle.real(), "b": pmle.real()})
    def logistic(p, row):
        row.draw("y", dist.Binomial(row["n"], jax.nn.sigmoid(p["a"] + p["b"] * row["x"])))

    for trials, simulated in ((1, True), (9, False)):
        data = logistic.sample({"a": 0.0, "b": 0.3}, {"x": X, "n": np.full(25, trials)})
        assert ("simulated" in str(pmle.goodness_of_fit(pmle.fit(logistic, data)))) == simulated


def test_what_cannot_be_tested_is_refused():
    data = {"x": X, "y": X**2, "error": np.ones(25)}
    fit = pmle.fit(line, data)
    with pytest.raises(pmle.ModelError, match="not 'chi2'"):
        pmle.goodness_of_fit(fit, kind="chi2")
    with pytest.raises(pmle.ModelError, match="whole number"):
        pmle.goodness_of_fit(fit, n=0)
    with pytest.raises(pmle.ModelError, match="nothing is left to test"):
        pmle.goodness_of_fit(pmle.fit(line, {name: data[name][:2] for name in data}))
    with pytest.raises(pmle.ModelError, match="true likelihood"):
        pmle.goodness_of_fit(pmle.fit(line, data, weights=1 + X, weighting="sampling"))

    @pmle.story({"rate": pmle.positive()})
    def censored(p, row):
        row.draw("x", dist.Exponential(p["rate"]), right_censored=row["alive"])

    with pytest.raises(pmle.ModelError, match="censored"):
        pmle.goodness_of_fit(pmle.fit(censored, {"x": 1 + X, "alive": X > 1}))
