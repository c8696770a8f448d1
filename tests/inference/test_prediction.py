"""Predictions and effects against closed forms: least squares, BLUPs and log-normal means."""

import functools
import itertools

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import block_diag
from scipy.special import expit

import pmle
from pmle import dist, prediction
from pmle.numerics.settings import pmle_settings

RNG = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {
        "arm": pd.Categorical(RNG.choice(["low", "mid", "high"], 60), ["low", "mid", "high"]),
        "old": RNG.random(60) < 0.3,
        "x": RNG.normal(1, 1, 60),
        "site": np.repeat(list("abcdefghij"), 6),
    }
)
SITE = np.repeat(np.arange(10), 6)
TABLE["count"] = RNG.poisson(np.exp(0.5 + 0.3 * TABLE.x + RNG.normal(0, 0.7, 10)[SITE]))
TABLE["y"] = RNG.normal(0, 2, 10)[SITE] + RNG.normal(1, 1, 10)[SITE] * TABLE.x + RNG.normal(size=60)


def same(found, expected, rtol=1e-6):
    assert_allclose([found.value, found.stderr], [expected.value, expected.stderr], rtol)


@pytest.fixture(scope="module")
def counts():
    return pmle.fit(pmle.regression(dist.Poisson, "count", rate="~ arm + old + x"), TABLE)


def test_a_grid_and_its_marginal_means(counts):
    coef, cov = counts.params["rate"]["coef"], counts.cov
    cells = itertools.product(range(3), range(2))
    design = np.array([[1, arm == 1, arm == 2, old, TABLE.x.mean()] for arm, old in cells])
    rates, errors = np.exp(design @ coef), np.sqrt(np.diag(design @ cov @ design.T))

    grid = pmle.wald(counts, prediction("count"))
    assert grid.names[:2] == ["count[arm=low, old=False]", "count[arm=low, old=True]"]
    assert_allclose([grid.value, grid.stderr], [rates, rates * errors])
    assert_allclose(grid.lower, rates * np.exp(-1.959963985 * errors))

    average = np.kron(np.eye(3), [0.5, 0.5])
    means, slopes = pmle.wald(counts, prediction("count", by="arm")), average * rates @ design
    assert_allclose(means.value, average @ rates)
    assert_allclose(means.cov, slopes @ cov @ slopes.T)

    pairs = pmle.wald(counts, prediction("rate", by="arm").pairs())
    assert pairs.names[0] == "rate[arm=low] - rate[arm=mid]"
    same(
        pairs,
        pmle.wald(counts, lambda p: -jnp.array([[1, 0], [0, 1], [-1, 1]]) @ p["rate"]["coef"][1:3]),
    )


def test_the_users_rows_at_other_values(counts):
    rows = pmle.wald(counts, prediction("count", TABLE[::-1]))
    assert_allclose(rows.value, counts.predict("count", TABLE)[::-1])
    found = pmle.wald(counts, prediction("count", TABLE, at={"x": [2, 0]}, by=["x", "arm"]))
    each = (TABLE.assign(mean=counts.predict("count", TABLE.assign(x=x))) for x in (2, 0))
    assert_allclose(
        found.value, np.ravel([t.groupby("arm", observed=True)["mean"].mean() for t in each])
    )
    assert found.names[1] == "count[x=2, arm=mid]"


def test_a_profile_and_a_bootstrap_take_a_prediction(counts):
    of = prediction("count", at={"arm": "low", "old": False, "x": 0})
    intercept = pmle.profile(counts, "rate.coef[Intercept]")
    assert_allclose(pmle.profile(counts, of).upper, np.exp(intercept.upper), 1e-4)
    found, logs = (pmle.bootstrap(counts, x, n=20) for x in (of, "rate.coef[Intercept]"))
    assert_allclose(found.draws[:, 0], np.exp(logs.draws))


def test_a_hand_written_story_needs_no_column_of_the_spread(tmp_path):
    @pmle.story({"level": pmle.real(10), "slope": pmle.real()})
    def line(p, row):
        row.draw("y", dist.Normal(p["level"][row["index"]] + p["slope"] * row["x"], row["error"]))

    weights = RNG.integers(1, 4, 60)
    fit = pmle.fit(line, TABLE.assign(index=SITE, error=1 + SITE), weights=weights)
    x = np.average(TABLE.x, weights=weights)
    expected = pmle.wald(fit, lambda p: p["level"] + p["slope"] * x)
    same(pmle.wald(fit, prediction("y")), expected)
    rows = {"index": np.arange(10), "x": np.full(10, x)}
    assert_allclose(fit.predict("y", rows), expected.value)
    with pytest.raises(pmle.DataError, match="no column 'error'"):
        _ = fit.posterior("y", rows).sd

    fit.save(tmp_path / "line.pmle")
    loaded = pmle.load(tmp_path / "line.pmle", line)
    same(pmle.wald(loaded, prediction("y", rows)), expected)
    with pytest.raises(pmle.DataError, match="unless at= gives it"):
        pmle.wald(loaded, prediction("y"))


def test_what_the_design_cannot_estimate_is_nan():
    table = TABLE[(TABLE.arm != "high") | ~TABLE.old]
    fit = pmle.fit(pmle.regression(dist.Normal, "y", loc="~ arm * old"), table)
    cells = table.groupby(["arm", "old"], observed=True).y.mean().to_numpy()
    grid = pmle.wald(fit, prediction("y"))
    assert_allclose(grid.value, [*cells, np.nan])
    assert np.isnan(grid.stderr).tolist() == [False] * 5 + [True]
    pairs = pmle.wald(fit, prediction("loc", by="arm").pairs())
    assert_allclose(pairs.value, [cells[:2].mean() - cells[2:4].mean(), np.nan, np.nan])


def test_each_level_of_a_labelled_draw_has_a_probability():
    # The second column repeats the first, less a constant that the cutpoints absorb.
    model = pmle.regression(dist.OrderedLogistic, "arm", loc="~ x + I(x - 1)")
    fit = pmle.fit(model, TABLE)
    found = pmle.wald(fit, prediction("arm", at={"x": [0, 3]}))
    below = expit(fit.params["cutpoints"] - fit.params["loc"]["coef"][0] * np.array([[0], [3]]))
    assert_allclose(found.value, np.diff(below, prepend=0, append=1))
    assert found.names[:2] == ["arm[x=0, low]", "arm[x=0, mid]"]
    assert ((found.lower > 0) & (found.upper < 1)).all()


def test_a_log_joint_has_linears_but_no_draws():
    @pmle.log_joint({"mu": pmle.linear("x")})
    def line(p, data):
        return dist.Normal(data.linear("mu"), 1.0).log_prob(data["y"])

    fit = pmle.fit(line, TABLE)
    found = pmle.wald(fit, prediction("mu"))
    assert_allclose([found.value[0], found.stderr[0]], [TABLE.y.mean(), 60**-0.5])
    with pytest.raises(pmle.ModelError, match="log_joint"):
        pmle.wald(fit, prediction("y"))


MIXED = pmle.regression(dist.Normal, "y", loc="~ x + (x | site)")
X = np.c_[np.ones(60), TABLE.x]
Z = block_diag(*X.reshape(10, 6, 2))


@pytest.fixture(scope="module")
def mixed():
    return pmle.fit(MIXED, TABLE)


def blups(p):
    """The mean and covariance of all the sites' effects, given the data."""
    prior = jnp.kron(jnp.eye(10), p["loc"]["cov(site)"])
    cov = jnp.linalg.inv(jnp.linalg.inv(prior) + Z.T @ Z / p["scale"] ** 2)
    return cov @ Z.T @ (TABLE.y.to_numpy() - X @ p["loc"]["coef"]) / p["scale"] ** 2, cov


def blups_at_estimates(fit):
    with pmle_settings():
        return map(np.asarray, blups(fit.params))


def test_effects_and_residuals_are_given_the_blups(mixed):
    mean, cov = blups_at_estimates(mixed)
    found = mixed.effects("loc.site")
    assert found.names[:3] == ["loc.site[a,Intercept]", "loc.site[a,x]", "loc.site[b,Intercept]"]
    assert_allclose(found.value, mean.reshape(10, 2))
    assert_allclose(found.cov, cov, atol=1e-9)
    gaps = TABLE.y - X @ mixed.params["loc"]["coef"] - Z @ mean
    assert_allclose(mixed.residuals(), gaps / mixed.params["scale"])
    with pytest.raises(pmle.ModelError, match=r"Did you mean 'loc\.site'"):
        mixed.effects("site")


def test_a_groups_error_includes_its_effects_and_how_they_move(mixed, tmp_path):
    moving = pmle.wald(mixed, lambda p: X @ p["loc"]["coef"] + Z @ blups(p)[0])
    _, cov = blups_at_estimates(mixed)
    mixed.save(tmp_path / "mixed.pmle")
    loaded = pmle.load(tmp_path / "mixed.pmle", MIXED)
    for fit, name in ((mixed, "y"), (loaded, "loc")):
        found = pmle.wald(fit, prediction(name, TABLE))
        assert_allclose(found.value, moving.value)
        assert_allclose(found.cov, moving.cov + Z @ cov @ Z.T, atol=1e-8)
    assert_allclose(loaded.effects("loc.site").value, mixed.effects("loc.site").value)
    for method in (pmle.profile, pmle.bootstrap):
        with pytest.raises(pmle.ModelError, match="named group's effects"):
            method(mixed, prediction("y", TABLE))


def test_a_new_group_has_its_prior_and_a_typical_one_no_effect(mixed):
    intercept = pmle.wald(mixed, lambda p: p["loc"]["coef"][:1])
    same(pmle.wald(mixed, prediction("y", at={"x": 0})), intercept)
    new = pmle.wald(mixed, prediction("y", at={"x": 0, "site": "new"}))
    variance = intercept.stderr**2 + mixed.params["loc"]["cov(site)"][0, 0]
    assert_allclose([new.value, new.stderr], [intercept.value, variance**0.5])


def test_a_variance_of_0_counts_as_known():
    y = np.tile([1.0, 2.0, 0.0, 4.0, 3.0, 2.0], 10)
    fit = pmle.fit(MIXED, TABLE.assign(y=y, x=np.tile(np.arange(6.0), 10)))
    assert fit.status == "boundary"
    for options in ({"by": "site"}, {"effects": "average"}):
        found = pmle.wald(fit, prediction("y", **options))
        assert_allclose(found.stderr, fit.params["scale"] / 60**0.5, 1e-4)


def test_effects_are_averaged_through_the_link():
    params = {"mu": pmle.real(), "sd": pmle.positive(), "shape": pmle.positive()}

    @pmle.story(params, levels={"site": list("jihgfedcba")})
    def visits(p, row):
        site = row.latent("u", dist.Normal(p["mu"], p["sd"]), per="site")
        own = row.latent("frailty", dist.Gamma(p["shape"], 0.2))
        row.draw("count", dist.Poisson(jnp.exp(site)))
        row.draw("other", dist.Poisson(own))

    fit = pmle.fit(visits, TABLE.assign(other=RNG.negative_binomial(2, 0.3, 60)))
    sites = fit.posterior("u", {"site": list("jihgfedcba")})
    assert_allclose([fit.effects("u").value, fit.effects("u").stderr], [sites.mean, sites.sd])
    wald = functools.partial(pmle.wald, fit)
    same(wald(prediction("count")), wald(lambda p: jnp.exp(p["mu"])[None]))
    average = wald(lambda p: jnp.exp(p["mu"] + p["sd"] ** 2 / 2)[None])
    same(wald(prediction("count", effects="average")), average)
    same(wald(prediction("other")), wald(lambda p: dist.Gamma(p["shape"], 0.2).mean()[None]), 1e-5)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("cont", {}, "Did you mean 'count'"),
        ("count", {"at": {"arms": "low"}}, "Did you mean 'arm'"),
        ("count", {"at": {"arm": "none"}}, "not among its levels"),
        ("rate", {"at": {"arm": "none"}}, "not among its levels"),
        ("rate", {"at": {"x": "big"}}, "must hold numbers"),
        ("count", {"at": {"x": []}}, "one value or a list"),
        ("count", {"at": {"x": [1, None]}}, "missing value"),
        ("count", {"by": "site"}, "not a column that the model reads"),
        ("count", {"by": "count"}, "what is predicted"),
        ("count", {"effects": "marginal"}, "not 'marginal'"),
        ("count", {"data": TABLE[["arm", "x"]]}, "no column 'old'"),
        ("count", {"data": TABLE.rename(columns={"old": "Old"}), "by": "arm"}, "but 'Old'"),
        ("rate", {"data": {"arm": "low", "old": True, "x": 1}}, "single value"),
        ("rate", {"data": TABLE.assign(x=TABLE.x.where(SITE < 9))}, "row 54 is missing"),
    ],
)
def test_a_wrong_request_is_named(counts, name, options, message):
    with pytest.raises(ValueError, match=message):
        pmle.wald(counts, prediction(name, **options))


def test_a_named_group_keeps_the_columns_that_are_constant_within_it(tmp_path):
    table = TABLE.assign(coast=SITE % 3 == 0, area=np.sqrt(SITE))
    model = pmle.regression(dist.Normal, "y", loc="~ coast + area + x + (1 | site)")
    fit = pmle.fit(model, table)
    sites = table.drop_duplicates("site").assign(x=table.x.mean())
    found = pmle.wald(fit, prediction("y", at={"site": [*"abcdefghij", "new"]}, by="site"))
    new = fit.params["loc"]["coef"] @ [1, 0.5, table.area.mean(), table.x.mean()]
    assert_allclose(found.value, [*fit.predict("y", sites.drop(columns="y")), new])
    lines = pmle.plot.curve(fit, "loc", "x", by=["coast", "site"]).get_legend().get_texts()
    assert [text.get_text() for text in lines][5:7] == ["False, i", "True, a"]
    fit.save(tmp_path / "fit.pmle")
    with pytest.raises(pmle.DataError, match="if each site has its own coast, area, x"):
        pmle.wald(pmle.load(tmp_path / "fit.pmle", model), prediction("y", by="site"))


@pytest.mark.parametrize("random", ["(1 | region / site)", "(1 | region) + (1 | site)"])
def test_a_named_group_has_the_effects_of_those_that_it_lies_within(random):
    table = TABLE.assign(region=SITE // 3, y=TABLE.y + 4 * (SITE // 3))
    fit = pmle.fit(pmle.regression(dist.Normal, "y", loc=f"~ {random}"), table)
    (mean,), *sds = fit.params["loc"].values()
    shared = sum(sd**2 * (g[:, None] == g) for sd, g in zip(sds, [SITE // 3, SITE], strict=True))
    blups = shared @ np.linalg.solve(shared + fit.params["scale"] ** 2 * np.eye(60), table.y - mean)
    for by in "site", ["region", "site"]:
        assert_allclose(pmle.wald(fit, prediction("loc", by=by)).value, mean + blups[::6])
    with pytest.raises(pmle.DataError, match="each site lies within one region"):
        pmle.wald(fit, prediction("y", at={"site": ["a", "new"]}))
    assert "With only 4 units" in str(pmle.wald(fit, robust=True))


def test_rows_are_averaged_and_drawn_with_their_frequencies():
    table = TABLE.assign(n=np.arange(60) % 4, day=pd.date_range("2020-01-01", periods=60))
    model = pmle.regression(dist.Poisson, "count", rate="~ arm + old + x")
    fit, repeated = pmle.fit(model, table, weights="n"), TABLE.loc[table.index.repeat(table.n)]
    means = repeated.groupby("arm", observed=True)["count"].mean()
    assert_allclose(pmle.wald(fit, prediction("count", table, by="arm")).value, means, 1e-6)
    ax = pmle.plot.residuals(fit, over="day")
    days = np.repeat(table.day.to_numpy().astype("M8[D]").astype(float), table.n)
    assert_allclose(ax.lines[-1].get_xdata(), days)
    assert len(ax.get_xticks()) < 12
