"""Wald tests and their adjustments, against statsmodels, SciPy and closed forms."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import stats
from statsmodels.stats.multitest import multipletests

import pmle
from pmle import dist
from pmle.inference.multiplicity import LargestStatistic
from tests.helpers import quiet_fit

POISSON = pmle.iid(dist.Poisson)


@pmle.story({"mean": pmle.real("soil"), "sd": pmle.positive()})
def means(p, row):
    row.draw("y", dist.Normal(p["mean"][row.code("soil")], p["sd"]))


def pairs(p):
    first, second = np.triu_indices(4, 1)
    return p["mean"][first] - p["mean"][second]


@pytest.fixture(scope="module")
def plots():
    rng = np.random.default_rng(0)
    soil = np.repeat(["clay", "loam", "peat", "sand"], [8, 12, 9, 11])
    x = rng.normal(size=40)
    y = (soil == "loam") + 0.5 * x + rng.normal(size=40)
    count = rng.poisson(np.exp(1 + 0.4 * x + 0.5 * (soil == "peat")))
    return pd.DataFrame({"soil": soil, "x": x, "y": y, "count": count, "farm": np.arange(40) % 10})


@pytest.fixture(scope="module")
def counts(plots):
    return pmle.fit(pmle.regression(dist.Poisson, "count", rate="~ soil * x"), plots)


@pytest.fixture(scope="module")
def one_way(plots):
    return pmle.fit(means, plots, reml="mean")


def test_coefficients_have_z_tests_by_default(counts, plots):
    ours, theirs = pmle.wald(counts), smf.poisson("count ~ soil * x", plots).fit(disp=0)
    assert_allclose(ours.statistic["rate"]["coef"], theirs.tvalues, rtol=1e-6)
    assert_allclose(ours.to_dict()["p_value"], theirs.pvalues, rtol=1e-5)
    assert_allclose(ours.cov, theirs.cov_params(), rtol=1e-6, atol=1e-10)
    assert np.isinf(ours.df["rate"]["coef"]).all()
    holm = pmle.wald(counts, "rate.coef", adjust="holm")
    assert_allclose(holm.p_value, multipletests(theirs.pvalues, method="holm")[1], rtol=1e-5)
    assert_allclose(holm.lower, ours.lower["rate"]["coef"])


def test_columns_come_only_with_a_null(one_way):
    plain = pmle.wald(one_way)
    assert list(plain.to_dict()) == ["name", "value", "stderr", "lower", "upper"]
    assert np.isnan(plain.p_value["mean"]).all()
    tested = pmle.wald(one_way, null={"mean[loam]": 1.0, "sd": 0})
    assert list(tested.to_dict())[5:] == ["statistic", "df", "p_value"]
    assert np.isnan(tested.to_dict()["p_value"]).tolist() == [True, False, True, True, True]
    assert "not inside the range of sd" in str(tested)
    assert "null" in str(tested).splitlines()[2]
    assert str(pickle.loads(pickle.dumps(tested))) == str(tested)
    for options in (
        {"null": [1, 2]},
        {"null": {"men": 1}},
        {"adjust": "tukey"},
        {"adjust": "holm"},
    ):
        with pytest.raises(pmle.ModelError, match=r"null|adjust"):
            pmle.wald(one_way, "mean", **options)


@pytest.mark.parametrize("cluster", [None, "farm"])
def test_a_joint_test_matches_statsmodels(counts, plots, cluster):
    clusters = {"groups": plots["farm"], "use_correction": False}
    options = {"cov_type": "cluster", "cov_kwds": clusters} if cluster else {}
    theirs = smf.poisson("count ~ soil * x", plots).fit(disp=0, **options)
    expected = theirs.wald_test((np.eye(8)[5:], np.full(3, 0.1)), scalar=True)
    ours = pmle.wald_test(counts, lambda p: p["rate"]["coef"][5:], null=0.1, cluster=cluster)
    assert (ours.df, ours.denominator_df) == (3, np.inf)
    assert_allclose([ours.statistic, ours.p_value], [expected.statistic, expected.pvalue], 1e-5)


def test_a_joint_test_counts_redundant_entries_once(one_way, plots):
    test = pmle.wald_test(one_way, pairs)
    expected = stats.f_oneway(*(y for _, y in plots.groupby("soil").y))
    assert_allclose(
        [test.statistic, test.df, test.denominator_df, test.p_value],
        [expected.statistic, 3, 36, expected.pvalue],
        rtol=1e-5,
    )
    with pytest.raises(pmle.ModelError, match="no parameters can meet this null"):
        pmle.wald_test(one_way, pairs, null=1.0)
    ratios = pmle.wald_test(one_way, lambda p: (10 + p["mean"]) / (10 + p["mean"][0]), null=1)
    assert ratios.df == 3
    with pytest.raises(pmle.ModelError, match="nothing to test"):
        pmle.wald_test(one_way, lambda p: p["sd"] - p["sd"])
    with pytest.raises(pmle.ModelError, match="edge of the range of sd"):
        pmle.wald_test(one_way, "sd")
    with pytest.raises(pmle.DataError, match="too few independent units or clusters"):
        pmle.wald_test(one_way, pairs, cluster=np.arange(40) % 3)


def test_a_sandwich_of_one_cluster_a_level_gives_no_errors(counts, one_way):
    table = pmle.wald(counts, "rate.coef", cluster="soil")
    assert np.isnan([table.stderr, table.p_value]).all()
    assert len(pmle.wald(one_way, robust=True).notes) == 2
    assert "degenerate" in str(table) and "only 4 clusters" in str(table)


def test_anova_of_two_fits_points_to_lr_test(counts):
    with pytest.raises(pmle.ModelError, match=r"use pmle\.lr_test"):
        pmle.anova(counts, counts)


def test_holm_counts_a_test_and_its_mirror_image_once(one_way):
    once = pmle.wald(one_way, pairs, null=0, adjust="holm")
    twice = pmle.wald(one_way, lambda p: [pairs(p), -pairs(p)], null=0, adjust="holm")
    assert_allclose(twice.p_value, [once.p_value] * 2)


def test_type_two_tests_with_an_empty_cell(plots):
    data = plots.assign(wet=plots["farm"] % 2 == 0).query("not (wet and soil == 'sand')")
    fit = pmle.fit(pmle.regression(dist.Normal, "y", loc="~ soil * wet"), data, reml="loc")
    formulas = "wet", "soil", "soil + wet", "C(soil + wet.astype(str))"
    wet, soil, both, cells = (smf.ols(f"y ~ {formula}", data).fit() for formula in formulas)
    gains = [(wet.ssr - both.ssr) / 3, soil.ssr - both.ssr, (both.ssr - cells.ssr) / 2]
    table = pmle.anova(fit)
    assert table["df"] == [3, 1, 2]
    assert_allclose(table["statistic"], np.array(gains) / cells.scale, rtol=1e-6)
    coefficients = pmle.wald(fit, lambda p: 2 * p["loc"]["coef"], null=0)
    assert np.isnan(coefficients.p_value).tolist() == [False] * 7 + [True]
    assert pmle.wald_test(fit, "loc.coef").df == 7
    assert "aliased" in str(fit).splitlines()[11]
    swapped = pmle.fit(pmle.regression(dist.Normal, "y", loc="~ wet * soil"), data, reml="loc")
    assert_allclose(pmle.compare({"a": fit, "b": swapped}).to_dict()["aic"], fit.aic)


def test_anova_names_each_formulas_terms(plots, one_way):
    fit = pmle.fit(pmle.regression(dist.Normal, "y", loc="~ soil", scale="~ x"), plots)
    assert pmle.anova(fit)["term"] == ["loc.soil", "scale.x"]
    assert_allclose(pmle.anova(fit, "scale")["p_value"], pmle.wald(fit, "scale.coef[x]").p_value)
    with pytest.raises(pmle.ModelError, match="terms of a formula"):
        pmle.anova(one_way)


def test_simultaneous_pairs_are_tukeys(plots):
    even = plots.groupby("soil").head(8)
    ours = pmle.wald(pmle.fit(means, even, reml="mean"), pairs, null=0, adjust="simultaneous")
    theirs, upper = stats.tukey_hsd(*(y for _, y in even.groupby("soil").y)), np.triu_indices(4, 1)
    assert_allclose(ours.p_value, theirs.pvalue[upper], rtol=1e-3)
    assert_allclose(ours.lower, theirs.confidence_interval().low[upper], atol=1e-4)


@pytest.mark.parametrize("count", [1, 3, 40])
def test_independent_statistics_have_sidaks_adjustment(count):
    largest, z = LargestStatistic(np.eye(count)), np.array([0.5, 2.5, 3.5, 5.0, 8.0])
    expected = -np.expm1(count * np.log1p(-2 * stats.norm.sf(z)))
    assert_allclose(largest.p_value(z, np.full(5, np.inf)), expected, rtol=0.03)
    assert_allclose(largest.levels(0.9, np.array([np.inf])) ** count, 0.9, atol=1e-3)


def test_a_band_for_a_whole_line_is_scheffes():
    angles, df = np.linspace(0, np.pi, 300), np.linspace(3, 50, 300)
    levels = LargestStatistic(np.stack([np.cos(angles), np.sin(angles)], 1)).levels(0.95, df)
    assert_allclose(stats.t.isf((1 - levels) / 2, df) ** 2, 2 * stats.f.ppf(0.95, 2, df), rtol=1e-3)


@pytest.mark.parametrize(
    ("function", "labels"),
    [
        (lambda m: jnp.exp(m), "clay loam peat sand"),
        (lambda m: jax.nn.softmax(m - m.mean()), "clay loam peat sand"),
        (lambda m: m[1:] - m[0], "loam peat sand"),
        (lambda m: jnp.where(m > 0, m, -m)[::-1], "sand peat loam clay"),
        (lambda m: m[:2, None] - m[2:], "clay,peat clay,sand loam,peat loam,sand"),
        (lambda m: jnp.diff(m) + m[1:], "0 1 2"),
        (lambda m: jnp.sort(m), "0 1 2 3"),
        (lambda m: np.eye(4)[::-1] @ m, "0 1 2 3"),
    ],
)
def test_a_function_keeps_the_labels_that_still_apply(one_way, function, labels):
    table = pmle.wald(one_way, lambda p: {"f": function(p["mean"]) / p["sd"]})
    assert table.names == [f"f[{label}]" for label in labels.split()]


def test_an_unidentified_fit_gives_errors_for_what_it_determines(plots):
    @pmle.story({"a": pmle.real(init=1), "b": pmle.real(init=1), "sd": pmle.positive()})
    def product(p, row):
        row.draw("y", dist.Normal(p["a"] * p["b"] * row["x"], p["sd"]))

    fit, line = quiet_fit(product, plots), sm.OLS(plots["y"], plots["x"]).fit()
    assert fit.status == "unidentified"
    # Where a = b, their sum has no slope along the ridge, and yet it is not determined.
    table = pmle.wald(fit, lambda p: [p["a"] * p["b"], p["a"] + p["b"], p["a"]])
    assert_allclose(table.stderr, [line.bse["x"] * np.sqrt(39 / 40), np.nan, np.nan], rtol=1e-6)


def test_each_groups_results_are_stacked():
    data = {"x": [1, 3, 5, 9, 7, -1, 0, 0], "site": list("aabbbcdd")}
    with pytest.warns(pmle.FitWarning):
        fits = pmle.fit_each(POISSON, data, by="site")
    for name in ("n_obs", "aic", "bic"):
        assert_allclose(getattr(fits, name), [getattr(fit, name) for fit in fits.values()])
    table = pmle.wald(fits, lambda p: {"log": jnp.log(p["rate"])}, null=0)
    assert_allclose(table.stderr["log"], [4**-0.5, 21**-0.5, np.nan, np.nan], rtol=1e-6)
    assert_allclose(table.cov[:2, 0, 0], [1 / 4, 1 / 21], rtol=1e-6)
    assert (
        table.p_value["log"][1]
        == pmle.wald(fits["b"], lambda p: jnp.log(p["rate"]), null=0).p_value
    )
    assert pd.DataFrame(table.to_dict())["site"].tolist() == list("abcd")
    assert "For 'c': No result, as this fit failed" in str(table)
    assert str(fits["c"]).startswith("Poisson: no fit\n\nFailed: ")
    with pytest.raises(pmle.ModelError, match="not a parameter"):
        pmle.wald(fits, "rat")


def test_a_bootstrap_has_the_covariance_of_its_draws():
    table = pmle.bootstrap(pmle.fit(pmle.iid(dist.Normal), [1.0, 2.0, 4.0, 9.0, 3.0, 5.0]), n=30)
    assert_allclose(table.cov, np.cov([table.draws["loc"], table.draws["scale"]]))
