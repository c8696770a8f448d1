"""Smooths agree with mgcv, stay at their fitted curves, and refuse what they cannot do."""

import functools

import numpy as np
import pandas as pd
import pyarrow
import pyarrow.dataset
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import pmle
from pmle import dist
from tests.helpers import named
from tests.reference_tables import from_r


def mcycle():
    """Silverman (1985)."""
    return from_r("MASS", "mcycle", "times y=accel")


def ozone():
    """Chambers, Cleveland, Kleiner and Tukey (1983)."""
    table = from_r("datasets", "airquality", "y=Ozone solar=Solar.R Wind Temp Month").dropna()
    return table.assign(late=table["month"] > 7)


def nottingham():
    """Anderson (1976)."""
    months = np.arange(240)
    return from_r("datasets", "nottem", "y=value").assign(month=months % 12 + 1, year=months // 12)


def penicillin():
    """Davies and Goldsmith (1972), with a made-up covariate that has an effect."""
    table = from_r("lme4", "Penicillin", "y=diameter plate sample")
    x = np.arange(144) * 37 % 101 / 100
    return table.assign(x=x, y=table["y"] + np.sin(6 * x))


def normal(formula, **others):
    return pmle.regression(dist.Normal, "y", loc=formula, **others)


CRASH = normal("~ s(times, k=20)")
NEW = {"times": [10.0, 20.0, 70.0]}


@functools.cache
def crash(reml="loc"):
    return pmle.fit(CRASH, mcycle(), reml=reml)


# From mgcv's gam(..., method="REML"): minus its criterion, each smooth's edf, and the linear
# predictor with its error in rows 1, 50 and 100.
@pytest.mark.parametrize(
    ("formula", "table", "log_likelihood", "edf", "values", "errors"),
    [
        (
            "~ s(times, k=20)",
            mcycle,
            -617.992176,
            {"loc.s(times)": 12.17618},
            [-0.7024506, -79.23469, 23.77521],
            [12.63879, 4.968389, 6.488909],
        ),
        (
            "~ late + s(temp, by=late, k=6)",
            ozone,
            -495.850250,
            {"loc.s(temp):late[False]": 2.388529, "loc.s(temp):late[True]": 2.067885},
            [18.89753, 61.59263, 28.86412],
            [5.003461, 4.285222, 4.125702],
        ),
        (
            "~ s(temp, by=wind, k=6)",
            ozone,
            -499.925774,
            {"loc.s(temp):wind": 4.110609},
            [41.58232, 52.87807, 31.05787],
            [3.822377, 4.358503, 3.198601],
        ),
        (
            "~ s(month, k=8, cyclic=(0.5, 12.5)) + s(year)",
            nottingham,
            -552.592078,
            {"loc.s(month)": 5.705717, "loc.s(year)": 1.611334},
            [38.8423, 39.26017, 46.25805],
            [0.4962833, 0.447762, 0.4161721],
        ),
    ],
    ids=["plain", "by a factor", "by a number", "cyclic"],
)
def test_reml_agrees_with_mgcv(formula, table, log_likelihood, edf, values, errors):
    fit = pmle.fit(normal(formula), rows := table(), reml="loc")
    band = pmle.wald(fit, pmle.prediction("loc", rows.iloc[[0, 49, 99]]))
    assert fit.status == "regular"
    assert_allclose(fit.log_likelihood, log_likelihood, atol=1e-5)
    assert fit.edf == pytest.approx(edf, rel=1e-5)
    assert_allclose([band.value, band.stderr], [values, errors], rtol=1e-5)


def test_maximum_likelihood_and_the_test_of_a_smooth_agree_with_mgcv():
    assert_allclose(crash(None).log_likelihood, -624.781514, atol=1e-5)
    assert_allclose(crash(None).edf["loc.s(times)"], 12.089557, rtol=1e-5)
    table = pmle.anova(crash())
    assert table["term"] == ["s(times)"]
    assert_allclose([*table["df"], *table["statistic"]], [14.592252, 32.30242], rtol=1e-3)
    assert_allclose(table["denominator_df"], crash().n_obs - 1 - crash().edf["loc.s(times)"])


def test_a_factor_beside_its_smooths_is_tested_as_in_mgcv():
    fit = pmle.fit(normal("~ late + s(temp, by=late, k=6)"), ozone(), reml="loc")
    assert_allclose(pmle.anova(fit)["statistic"][0], 1.059509, rtol=1e-4)
    band = pmle.wald(fit, pmle.prediction("y", ozone()))
    assert_allclose(band.df.max(), fit.n_obs - 2 - sum(fit.edf.values()))


def test_a_smooth_for_the_scale_agrees_with_mgcvs_gaulss():
    fit = pmle.fit(normal("~ s(times, k=20)", scale="~ s(times)"), mcycle(), reml=["loc", "scale"])
    assert_allclose(fit.log_likelihood, -587.274964, atol=1e-5)
    assert_allclose(list(fit.edf.values()), [14.382003, 7.150358], rtol=1e-5)
    band = pmle.wald(fit, pmle.prediction("scale", mcycle().iloc[[0, 49, 99]]))
    assert_allclose(band.stderr, [0.3320546, 0.1170314, 0.1665804], rtol=1e-5)


def test_a_smooth_beside_crossed_effects_agrees_with_mgcv():
    fit = pmle.fit(normal("~ s(x) + (1 | plate) + (1 | sample)"), penicillin(), reml="loc")
    assert_allclose(fit.log_likelihood, -173.843728, atol=1e-5)
    assert_allclose(fit.edf["loc.s(x)"], 5.447343, rtol=1e-5)
    band = pmle.wald(fit, pmle.prediction("y", penicillin().iloc[[0, 49, 99]]))
    assert_allclose(band.value, [26.02443, 20.82825, 23.52699], rtol=1e-6)
    # These errors also allow for those of the effects' variances, which mgcv takes as known.
    assert_allclose(band.stderr, [0.3068743, 0.2700624, 0.2612628], rtol=0.01)


def test_the_curve_is_a_latent_and_no_parameter():
    fit = crash()
    assert fit.names == ["loc.coef[Intercept]", "loc.coef[s(times)]", "loc.sd(s(times))", "scale"]
    assert list(fit.params["loc"]) == list(fit.stderr["loc"]) == ["coef", "sd(s(times))"]
    assert pmle.wald(fit).names == fit.to_dict()["name"] == fit.names
    assert fit.cov.shape == (fit.n_params, fit.n_params) == (4, 4)
    # At the REML estimate, the sd is the root mean square of the coefficients' posterior.
    curve = fit.effects("loc.s(times)")
    rms = np.sqrt(np.mean(curve.value**2 + curve.stderr**2))
    assert_allclose(rms, fit.params["loc"]["sd(s(times))"], rtol=1e-6)


def test_a_fit_stays_at_its_curve_and_so_does_its_file(tmp_path):
    crash().save(tmp_path / "crash.pmle")
    rows, band = mcycle(), pmle.wald(crash(), pmle.prediction("y", mcycle()))
    for fit in crash(), pmle.load(tmp_path / "crash.pmle", CRASH):
        scale = fit.params["scale"]
        assert_allclose(fit.predict("y", rows), band.value)
        assert_allclose(fit.log_prob(rows), stats.norm.logpdf(rows["y"], band.value, scale))
        assert stats.kstest((fit.sample(rows)["y"] - band.value) / scale, "norm").pvalue > 0.01
        assert_allclose(pmle.wald(fit, pmle.prediction("y", rows)).upper, band.upper)
        assert (str(fit), str(pmle.anova(fit))) == (str(crash()), str(pmle.anova(crash())))
    assert_allclose(crash().residuals(kind="response"), rows["y"] - band.value, atol=1e-9)


def test_each_simulated_refit_has_its_own_curve_near_the_fitted_one():
    band = pmle.wald(crash(), of := pmle.prediction("y", {"times": [20.0, 30.0]}))
    draws = pmle.bootstrap(crash(), of, parametric=True, n=8).draws
    assert (np.abs(draws - band.value) < 4 * band.stderr).all()
    assert (draws.std(axis=0) > band.stderr / 3).all()


def test_beyond_the_data_a_smooth_goes_straight_on():
    assert_allclose(np.diff(crash().predict("y", {"times": [57.6, 67.6, 77.6]}), 2), 0, atol=1e-9)


def test_a_straight_smooth_is_a_boundary_and_gives_least_squares():
    rows = mcycle()
    times, noise = rows["times"], np.resize([1.0, -1.0], len(rows))
    fit = pmle.fit(CRASH, rows.assign(y=2 * times + noise), reml="loc")
    line = stats.linregress(times, 2 * times + noise)
    assert (fit.status, named(fit, "boundary")) == ("boundary", {"loc.sd(s(times))"})
    assert fit.edf == pytest.approx({"loc.s(times)": 1.0})
    start = pmle.wald(fit, pmle.prediction("y", {"times": [0.0]}))
    assert_allclose([*start.value, *start.stderr], [line.intercept, line.intercept_stderr], 1e-6)


def test_a_curve_that_separates_the_outcomes_gets_a_remark():
    model, x = pmle.regression(dist.Bernoulli, "y", prob="~ s(x, k=5)"), np.linspace(-1, 1, 200)
    noise = np.random.default_rng(0).logistic(size=200)
    assert named(pmle.fit(model, {"x": x, "y": abs(x) < 0.4}), "quadrature") == {"prob.sd(s(x))"}
    assert not pmle.fit(model, {"x": x, "y": noise < 2 * np.cos(3 * x)}).findings


def test_units_streaming_and_groups_leave_a_smooth_as_it_is():
    rows = mcycle()
    scaled = rows.assign(times=1e9 * (rows["times"] + 1000), y=1e-7 * rows["y"])
    streamed = pyarrow.dataset.dataset(pyarrow.Table.from_pandas(rows))
    for data in scaled, streamed:
        assert pmle.fit(CRASH, data, reml="loc").edf == pytest.approx(crash().edf)
    both = pd.concat([rows.assign(side="a"), rows.assign(side="b", y=-rows["y"])])
    fits = pmle.fit_each(CRASH, both, by="side", reml="loc")
    assert_allclose(fits["b"].predict("y", NEW), -crash().predict("y", NEW), rtol=1e-6)


def test_a_log_joint_may_have_a_smooth():
    @pmle.log_joint({"mu": pmle.linear("s(times, 20)"), "sd": pmle.positive()})
    def by_hand(p, data):
        return dist.Normal(data.linear("mu"), p["sd"]).log_prob(data["y"])

    fit = pmle.fit(by_hand, mcycle(), reml="mu")
    assert_allclose(fit.log_likelihood, crash().log_likelihood)
    assert_allclose(fit.log_prob(mcycle()), crash().log_prob(mcycle()), rtol=1e-6)


def test_the_likelihood_ratio_against_a_line_is_known_to_be_on_an_edge():
    with pytest.warns(pmle.FitWarning, match=r"edge of the range of loc.sd\(s\(times\)\)"):
        pmle.lr_test(pmle.fit(normal("~ times"), mcycle()), crash(None))


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("s(x, z)", "a smooth of one variable"),
        ("s(x, bs='cr')", "does not match"),
        ("s(x, k=2)", "its k must be a whole number from 3"),
        ("s(x, cyclic=(24, 0))", "two ends of a period"),
        ("s(x):g", r"write s\(x, by=column\)"),
        ("log(s(x))", "only be added"),
        ("(s(x) | g)", r"write s\(x, by=g\)"),
    ],
)
def test_a_wrong_smooth_is_refused_when_it_is_declared(formula, message):
    with pytest.raises(pmle.ModelError, match=message):
        pmle.linear(formula)


def test_what_cannot_go_with_a_smooth_is_refused_by_name():
    rows = mcycle()
    refused = {
        "the data have 6: give k=6": lambda: pmle.fit(CRASH, rows[:6]),
        "two smooths": lambda: pmle.fit(normal("~ s(times) + s(times, k=5)"), rows),
        "only once the model is fitted": lambda: CRASH.sample(crash().params, rows),
        "no sandwich errors": lambda: pmle.wald(crash(), robust=True),
        "cannot be profiled": lambda: pmle.profile(crash(None), pmle.prediction("y", NEW)),
        "true likelihood": lambda: pmle.fit(CRASH, rows, weights="times", weighting="sampling"),
    }
    for message, call in refused.items():
        with pytest.raises(ValueError, match=message):
            call()
