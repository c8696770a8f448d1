"""Residuals against closed forms and SciPy, for every way in which a value can be seen."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import pmle
from pmle import dist
from tests.helpers import Rayleigh

RNG = np.random.default_rng(0)
X = np.linspace(0, 2, 30)


@pmle.story({"a": pmle.real(), "b": pmle.real()})
def decay(p, row):
    row.draw("y", dist.Normal(p["a"] * jnp.exp(-p["b"] * row["x"]), row["error"]))


def within(residuals, low, high):
    levels = stats.norm.cdf(residuals)
    return ((low - 1e-12 <= levels) & (levels <= high + 1e-12)).all() and np.ptp(levels - low) > 0


def test_rows_keep_their_places_and_outliers_their_size():
    data = pd.DataFrame({"x": X, "y": 3 * np.exp(-X) + RNG.normal(0, 0.1, 30), "error": 0.1})
    data.loc[3, "y"], data.loc[5, "x"], data.loc[20, "y"], data.loc[25, "y"] = None, None, 9, -9
    weights = np.r_[0, 2, np.ones(28)]
    fit = pmle.fit(decay, data, missing="drop", weights=weights)
    gaps = np.where(weights, data.y - fit.params["a"] * np.exp(-fit.params["b"] * data.x), np.nan)
    assert gaps[20] > 8 and gaps[25] < -8
    assert_allclose(fit.residuals(kind="response"), gaps)
    assert_allclose(fit.residuals("y", kind="pearson"), gaps / 0.1)
    assert_allclose(fit.residuals(), gaps / 0.1)
    with pytest.raises(pmle.ModelError, match="not 'deviance'"):
        fit.residuals(kind="deviance")
    with pytest.raises(pmle.ModelError, match="one of 'y', not 'x'"):
        fit.residuals("x")


def test_a_count_is_drawn_within_its_step():
    y = RNG.poisson(3, 40)
    log_joint = pmle.log_joint({"rate": pmle.positive()})(
        lambda p, d: dist.Poisson(**p).log_prob(d["x"])
    )
    for model in (pmle.iid(dist.Poisson), log_joint):
        fit = pmle.fit(model, {"x": y})
        assert within(fit.residuals(), *stats.poisson.cdf([y - 1, y], y.mean()))
        assert (fit.residuals(seed=1) == fit.residuals(seed=1)).all()
        assert (fit.residuals(seed=1) != fit.residuals()).all()
        assert_allclose(fit.residuals(kind="pearson"), (y - y.mean()) / y.mean() ** 0.5, atol=1e-8)


def test_the_draws_within_steps_are_unrelated_to_numpys_with_the_same_seed():
    rng = np.random.default_rng(0)
    x, y = rng.uniform(size=400), rng.poisson(0.3, 400)
    residuals = pmle.fit(pmle.iid(dist.Poisson), {"x": y}).residuals(seed=0)
    assert abs(np.corrcoef(x, residuals)[0, 1]) < 3 / 400**0.5


def test_censored_and_clipped_values_are_drawn_within_their_range():
    @pmle.story({"rate": pmle.positive(), "loc": pmle.real()})
    def both(p, row):
        row.draw("time", dist.Exponential(p["rate"]), right_censored=row["alive"])
        row.draw("spent", dist.Clipped(dist.Normal(p["loc"], 1.0), low=0.0))

    time, spent = np.minimum(RNG.exponential(1, 40), 1.0), np.maximum(RNG.normal(size=40), 0)
    fit = pmle.fit(both, {"time": time, "alive": time == 1, "spent": spent})
    cdf = stats.expon.cdf(time * fit.params["rate"])
    assert within(fit.residuals("time"), cdf, np.where(time == 1, 1, cdf))
    assert (np.isnan(fit.residuals("time", kind="response")) == (time == 1)).all()
    cdf = stats.norm.cdf(spent - fit.params["loc"])
    assert within(fit.residuals("spent"), np.where(spent == 0, 0, cdf), cdf)


def test_text_vectors_and_a_family_of_the_users():
    params = {"scale": pmle.positive(), "prob": pmle.unit_interval(), "loc": pmle.real(2)}

    @pmle.story(params, levels={"answer": ["no", "yes"]})
    def story(p, row):
        row.draw("speed", Rayleigh(p["scale"]))
        row.draw("answer", dist.Bernoulli(p["prob"]))
        row.draw("pair", dist.Normal(p["loc"], 2.0))

    speed, yes, pair = RNG.rayleigh(2, 20), np.arange(20) < 5, RNG.normal(size=(20, 2))
    pair[0, 1] = np.nan
    fit = pmle.fit(story, {"speed": speed, "answer": np.where(yes, "yes", "no"), "pair": pair})
    truth = stats.rayleigh(scale=fit.params["scale"])
    assert_allclose(fit.residuals("speed"), stats.norm.ppf(truth.cdf(speed)))
    assert_allclose(fit.residuals("speed", kind="pearson"), (speed - truth.mean()) / truth.std())
    assert_allclose(fit.residuals("answer", kind="response"), yes - 0.25)
    assert within(fit.residuals("answer"), 0.75 * yes, 0.75 + 0.25 * yes)
    assert_allclose(fit.residuals("pair"), (pair - np.nanmean(pair, axis=0)) / 2, atol=1e-8)


def test_one_of_several_groups_has_a_residual_for_each_of_its_own_rows():
    data = {"x": X, "y": np.exp(-X) + RNG.normal(0, 0.1, 30), "error": np.full(30, 0.1)}
    own = pmle.fit(decay, {name: column[1::2] for name, column in data.items()})
    fits = pmle.fit_each(decay, data, by=np.arange(30) % 2)
    assert_allclose(fits[1].residuals(), own.residuals(), atol=1e-6)


def test_errors_that_are_effects_leave_no_residuals_and_a_warning():
    @pmle.story({"sd": pmle.positive()})
    def correlated(p, row):
        row.draw("y", dist.Normal(row.latent("error", dist.AR1(0.5, p["sd"]), along="t"), 1e-4))

    fit = pmle.fit(correlated, {"t": np.arange(30), "y": np.sin(5 * X)})
    with pytest.warns(pmle.FitWarning, match="see fit.effects"):
        fit.residuals()
    assert_allclose(fit.effects("error").value, np.sin(5 * X), atol=1e-6)
