"""Wald, profile and bootstrap intervals, against closed forms and established tools."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, stats

import pmle
from pmle import dist
from pmle.fitting.record import estimation_of
from pmle.inference.resampling import label_switching
from tests.helpers import quiet_fit, reference
from tests.reference_models import INDEPENDENT

X = np.random.default_rng(0).normal(5, 2, 60)
normal = pmle.iid(dist.Normal)


def reference_fit(name):
    case, data = reference(name)
    outcome, params, family, options, levels = INDEPENDENT[name]
    model = pmle.story(params, levels=levels)(lambda p, row: row.draw(outcome, family(p, row)))
    return pmle.fit(model, data, **options), case["extras"], data


def check_profiles(fit, extras):
    for name, ends in extras["profile_95"].items():
        found = pmle.profile(fit, name)
        assert_allclose(np.transpose([found.lower, found.upper]), ends, rtol=1e-4, err_msg=name)


@pytest.mark.parametrize(
    "name", ["horsekicks_poisson", "quine_negbin", "snow_gamma", "snow_normal", "sp500_student_t"]
)
def test_reference_profiles(name):
    check_profiles(*reference_fit(name)[:2])


def test_birth_weight():
    fit, extras, data = reference_fit("birthwt_logistic")
    check_profiles(fit, extras)
    assert_allclose(
        pmle.wald(fit, "beta", robust=True).stderr, extras["hc0_stderr"]["beta"], rtol=1e-4
    )
    test = pmle.lr_test(pmle.fit(fit.model.fix({"beta[3]": 0, "beta[4]": 0}), data), fit)
    expected = extras["lr_test"]
    assert_allclose(
        [test.statistic, test.df, test.p_value],
        [expected[k] for k in ("statistic", "df", "p_value")],
        rtol=1e-4,
    )


def test_weldons_dice():
    fit, extras, data = reference_fit("dice_binomial")
    check_profiles(fit, extras)
    test = pmle.lr_test(pmle.fit(fit.model.fix({"p": 1 / 3}), data, weights="freq"), fit)
    assert_allclose(
        [test.statistic, test.p_value],
        [extras["lr_test"][k] for k in ("statistic", "p_value")],
        rtol=1e-4,
    )


def test_challenger():
    fit, extras, _ = reference_fit("challenger_logistic")
    check_profiles(fit, extras)
    cold = pmle.wald(
        fit, lambda p: jax.nn.sigmoid(p["beta"] @ jnp.array([1, 31])), within=pmle.unit_interval()
    )
    assert_allclose(
        [cold.value, cold.stderr], list(extras["probability_at_31F"].values()), rtol=1e-4
    )
    assert 0 < cold.lower < cold.upper < 1


def test_clusters():
    fit, extras, _ = reference_fit("epilepsy_poisson_cluster")
    assert_allclose(
        pmle.wald(fit, "beta", robust=True).stderr, extras["hc0_stderr"]["beta"], rtol=1e-4
    )
    assert_allclose(
        pmle.wald(fit, "beta", cluster="subject").stderr,
        extras["cluster_stderr"]["beta"],
        rtol=1e-4,
    )


def test_return_level():
    fit, extras, _ = reference_fit("portpirie_gev")
    check_profiles(fit, extras)
    flood, expected = (
        pmle.profile(fit, lambda p: dist.GEV(**p).quantile(0.99)),
        extras["return_level_100"],
    )
    got = [flood.value, flood.stderr, flood.lower, flood.upper]
    assert_allclose(
        got, [expected["estimate"], expected["stderr"], *expected["profile_95"]], rtol=1e-4
    )


def test_wald_shapes_and_closed_forms():
    fit, z = pmle.fit(normal, X), stats.norm.ppf(0.95)
    every = pmle.wald(fit, level=0.9)
    assert_allclose(
        [every.lower["loc"], every.upper["scale"]],
        [X.mean() - z * X.std() / 60**0.5, X.std() * np.exp(z / 120**0.5)],
    )
    assert pd.DataFrame(every.to_dict()).shape == pl.DataFrame(every.to_dict()).shape == (2, 5)
    k = np.array([[0.0, 1, 2]])
    band = pmle.wald(fit, lambda p: p["loc"] + k * p["scale"])
    assert_allclose(band.stderr, X.std() * np.sqrt((1 + k**2 / 2) / 60))
    assert band.names[2] == "value[0,2]" and "95% lower" in str(band)

    counts = np.arange(60) % 3
    weighted, repeated = pmle.fit(normal, X, weights=counts), pmle.fit(normal, np.repeat(X, counts))
    for a, b in (
        ({"robust": True},) * 2,
        ({"cluster": np.arange(60) // 6}, {"cluster": np.repeat(np.arange(60) // 6, counts)}),
    ):
        assert_allclose(
            pmle.wald(weighted, "scale", **a).stderr, pmle.wald(repeated, "scale", **b).stderr
        )


def test_profiles_on_an_edge():
    coin = pmle.profile(pmle.fit(pmle.iid(dist.Bernoulli), [0] * 10), "prob")
    mean = pmle.story({"mu": pmle.positive()})(
        lambda p, row: row.draw("y", dist.Normal(p["mu"], 1))
    )
    mean = pmle.profile(pmle.fit(mean, [-1, -0.5, -0.5, 0]), "mu")
    assert_allclose(
        [coin.lower, coin.upper, mean.lower, mean.upper], [0, 0.17475, 0, 0.60017], atol=1e-5
    )
    width = pmle.profile(pmle.fit(pmle.iid(dist.Uniform, low=0), [0.2, 0.7, 3.1]), "high")
    assert_allclose(
        [width.lower, width.upper], [3.1, 3.1 * np.exp(stats.chi2.ppf(0.95, 1) / 6)], rtol=1e-6
    )


def test_profiles_of_simplex_entries():
    counts = np.array([2, 3, 5, 0])
    die = pmle.story({"p": pmle.simplex(4)})(lambda p, row: row.draw("x", dist.Categorical(p["p"])))
    found = pmle.profile(pmle.fit(die, np.repeat(range(4), counts)), "p")
    for k, count in enumerate(counts):

        def excess(p, count=count):
            return (
                stats.binom.logpmf(count, 10, count / 10)
                - stats.binom.logpmf(count, 10, p)
                - 1.920729410347062
            )

        ends = [
            count and optimize.brentq(excess, 1e-9, count / 10),
            optimize.brentq(excess, count / 10, 0.999),
        ]
        assert_allclose([found.lower[k], found.upper[k]], ends, rtol=1e-5)


def test_profiles_with_an_open_end():
    y = [3, 4, 5, 4, 3, 5, 4, 4]
    size = pmle.profile(quiet_fit(pmle.iid(dist.NegativeBinomial), y), "size")
    at_end = stats.nbinom.logpmf(y, size.lower, size.lower / (size.lower + 4)).sum()
    assert size.upper == np.inf and "end of its range" in str(size)
    assert_allclose(at_end, -13.509298 - 1.920729, atol=1e-5)

    slope = pmle.story({"b": pmle.real()})(
        lambda p, row: row.draw("y", dist.Bernoulli(logit=p["b"] * row["x"]))
    )
    found = pmle.profile(quiet_fit(slope, {"x": [-1, 1, -1, 1], "y": [0, 1, 0, 1]}), "b")
    assert_allclose(
        [4 * np.log1p(np.exp(-found.lower)), found.upper], [1.920729, np.inf], rtol=1e-6
    )


def heterozygosity(p):
    return 2 * p["q"] * (1 - p["q"])


@pmle.story({"q": pmle.unit_interval()})
def alleles(p, row):
    row.draw("count", dist.Binomial(40, p["q"]))


@pytest.mark.parametrize("count", [12, 13, 14, 17, 20])
def test_a_profile_reaches_a_turning_point_of_its_quantity(count):
    def excess(q):
        drop = stats.binom.logpmf(count, 40, count / 40) - stats.binom.logpmf(count, 40, q)
        return drop - stats.chi2.ppf(0.95, 1) / 2

    low, high = (optimize.brentq(excess, count / 40, end) for end in (0.01, 0.99))
    expected = heterozygosity({"q": np.array([low, min(high, 0.5)])})
    found = pmle.profile(pmle.fit(alleles, {"count": [count]}), heterozygosity)
    assert_allclose([found.lower, found.upper], expected, atol=1e-6)


@pytest.mark.parametrize("power", [8, 40])
def test_a_profile_of_a_tiny_probability_is_the_parameters_own_transformed(power):
    fit = pmle.fit(alleles, {"count": [12]})
    plain, found = pmle.profile(fit, "q"), pmle.profile(fit, lambda p: p["q"] ** power)
    assert_allclose([found.lower, found.upper], np.power([plain.lower, plain.upper], power), 1e-5)


def test_a_quantity_with_steps_gets_no_interval_of_zero_width():
    fit = pmle.fit(alleles, {"count": [17]})

    def expected_count(p):
        return jnp.round(40 * p["q"])

    normal = pmle.wald(fit, expected_count)
    assert np.isnan(normal.stderr) and "pmle.bootstrap" in normal.notes[0]
    with pytest.warns(pmle.FitWarning, match="moves in steps"):
        found = pmle.profile(fit, expected_count)
    assert np.isnan([found.lower, found.upper]).all()


def test_a_profile_tells_of_a_better_optimum():
    fit = pmle.fit(pmle.iid(dist.Cauchy, scale=1), [-2, -2.2, 2, 2.1, 2.2], init={"loc": -2})
    with pytest.warns(pmle.FitWarning, match="better optimum"):
        pmle.profile(fit, "loc")


def test_bootstrap_replicates_are_the_resampled_estimates():
    fit = pmle.fit(normal, X)
    for options in ({}, {"parametric": True}, {"cluster": np.arange(60)}):
        found = pmle.bootstrap(fit, n=600, **options)
        assert found.converged.all() and found.draws["loc"].shape == (600,)
        assert_allclose(found.stderr["loc"], X.std() / 60**0.5, rtol=0.1)
        assert_allclose(found.lower["loc"], np.quantile(found.draws["loc"], 0.025))
    assert_array_equal(pmle.bootstrap(fit, "loc", n=600, **options).draws, found.draws["loc"])
    halves = pmle.bootstrap(fit, "loc", n=50, cluster=np.arange(60) // 30).draws
    assert (
        np.abs(halves[:, None] - [X[:30].mean(), X.mean(), X[30:].mean()]).min(axis=1).max() < 1e-7
    )


def test_bootstrap_with_frequencies_and_failures():
    coin = pmle.fit(pmle.iid(dist.Bernoulli), [0, 1], weights=[18, 2])
    found = pmle.bootstrap(coin, "prob", n=100)
    assert_allclose(found.draws * 20, np.round(found.draws * 20), atol=1e-6)
    assert_array_equal(found.status == "boundary", found.draws == 0)
    with pytest.warns(pmle.FitWarning, match="replicates did not converge"):
        found = pmle.bootstrap(pmle.fit(normal, [1.0, 2.0, 4.0]), n=30)
    assert "unbounded" in found.status and "did not converge" in str(found)


def test_the_bootstrap_says_when_its_quantity_is_undefined():
    fit = pmle.fit(pmle.iid(dist.Poisson), [1, 2, 6, 7, 3, 5])
    with pytest.warns(pmle.FitWarning, match=r"is NaN in \d+ of 50 replicates"):
        pmle.bootstrap(fit, lambda p: jnp.log(p["rate"] - 3.9), n=50)


def test_label_switching():
    @pmle.story({"w": pmle.unit_interval(), "mu": pmle.real(2), "sd": pmle.positive()})
    def mixture(p, row):
        row.draw("x", dist.Normal(p["mu"][row.latent("z", dist.Bernoulli(p["w"]))], p["sd"]))

    fit = pmle.fit(mixture, [-1, -0.5, 0, 0.5, 1, 4, 4.5, 5, 5.5, 6])
    with pytest.warns(pmle.FitWarning, match="unidentified"):  # a resample from one component
        assert pmle.bootstrap(fit, "mu", n=100).stderr.max() < 0.6
    estimation, (first, second) = estimation_of(fit), fit.params["mu"]
    with jax.enable_x64():
        swaps = label_switching.symmetries(estimation.problem(), estimation.verdict.z)
    swapped = np.array([[0.3, second, first, 1]])
    aligned = label_switching.align(swapped, estimation.values, estimation.errors, swaps)
    assert_allclose(aligned, [[0.7, first, second, 1]])


def test_refusals():
    total = pmle.log_joint({"mu": pmle.real()})(lambda p, x: -jnp.sum((x - p["mu"]) ** 2))
    terms = pmle.log_joint({"mu": pmle.real()})(lambda p, x: -((x - p["mu"]) ** 2))
    censored = pmle.story({"r": pmle.positive()})(
        lambda p, row: row.draw("t", dist.Exponential(p["r"]), right_censored=row["c"])
    )
    for call, message in (
        (lambda: pmle.bootstrap(pmle.fit(terms, X)), "cluster="),
        (lambda: pmle.bootstrap(pmle.fit(total, X)), "one total"),
        (lambda: pmle.wald(pmle.fit(total, X), robust=True), "one total"),
        (
            lambda: pmle.bootstrap(
                pmle.fit(censored, {"t": [1.0, 2], "c": [0, 1]}), parametric=True
            ),
            "censored",
        ),
        (lambda: pmle.wald(pmle.fit(normal, X), "mean"), "'loc'"),
        (lambda: pmle.wald(pmle.fit(normal, X), level=95), "0.95"),
        (lambda: pmle.profile(quiet_fit(normal, [1.0])), "unbounded"),
    ):
        with pytest.raises(pmle.ModelError, match=message):
            call()
