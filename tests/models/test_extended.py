"""Extended likelihoods, against closed forms and SciPy."""

import jax.numpy as jnp
import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

import pmle
from pmle import dist
from pmle.data import stream
from pmle.models.story.stream import source
from tests.helpers import compiled_names, problem_of

PARAMS = {"n": pmle.positive(), "rate": pmle.positive()}
X = np.random.default_rng(0).exponential(0.5, 120)
HALF_CRITICAL = stats.norm.ppf(0.95) ** 2 / 2


def wait(p, row):
    row.draw("x", dist.Exponential(p["rate"]))


decays = pmle.story(PARAMS, expected_rows=lambda p: p["n"])(wait)
counting = decays.fix({"rate": 2.0})


def assert_closed_form(fit, x, weights=None):
    n, rate = len(x) if weights is None else weights.sum(), 1 / np.average(x, weights=weights)
    assert fit.status == "regular"
    assert_allclose([fit.params["n"], fit.params["rate"]], [n, rate], rtol=1e-6)
    assert_allclose([fit.stderr["n"], fit.stderr["rate"]], [n**0.5, rate / n**0.5], rtol=1e-5)
    assert_allclose(fit.log_likelihood, n * np.log(n * rate) - 2 * n, rtol=1e-10)
    assert_allclose(fit.aic, 4 - 2 * fit.log_likelihood)


@pytest.fixture(scope="module")
def fit():
    return pmle.fit(decays, {"x": X})


def test_the_count_is_poisson(fit):
    assert_closed_form(fit, X)
    assert fit.log_prior == 0 and "extended maximum likelihood" in fit.summary()
    assert_allclose(fit.log_prob({"x": X}), stats.expon.logpdf(X, scale=X.mean()))
    upper = optimize.brentq(lambda n: n - 120 - 120 * np.log(n / 120) - HALF_CRITICAL, 120, 200)
    assert_allclose(pmle.profile(fit, "n", side="upper").upper, upper, rtol=1e-6)
    test = pmle.lr_test(pmle.fit(decays.fix({"n": 100}), {"x": X}), fit)
    assert_allclose(test.statistic, 2 * (120 * np.log(1.2) - 20))


def test_robust_errors_include_the_count(fit):
    errors = pmle.wald(fit, robust=True).stderr
    assert_allclose([errors["n"], errors["rate"]], [120**0.5, X.std() / X.mean() ** 2 / 120**0.5])


def test_weights_count_rows():
    weights = np.linspace(0.1, 3, len(X))
    assert_closed_form(pmle.fit(decays, X, weights=weights, weighting="frequency"), X, weights)
    weights[:5] *= -1
    sampled = pmle.fit(decays, X, weights=weights, weighting="sampling")
    expected = weights.sum(), np.linalg.norm(weights)
    assert_allclose([sampled.params["n"], sampled.stderr["n"]], expected, rtol=1e-6)


def test_a_row_with_nothing_seen_still_counts():
    fit = pmle.fit(decays, np.append(np.tile(X, 3), [np.nan] * 40))
    assert_allclose([fit.n_obs, *fit.params.values()], [400, 400, 1 / X.mean()], rtol=1e-6)


def test_shortcuts_keep_the_count():
    many = np.tile(X, 1200)
    assert_closed_form(pmle.fit(decays, many), many)
    whole = np.tile([1, 2, 2, 5], 1000)
    assert_closed_form(pmle.fit(decays, whole), whole)
    assert_closed_form(pmle.fit(decays, X, batch_size=16), X)
    assert_closed_form(pmle.fit(decays, X, devices=1), X)


def test_streamed_rows(monkeypatch):
    monkeypatch.setattr(stream, "BLOCK_CELLS", 500)
    monkeypatch.setattr(source, "_SAMPLE_ROWS", 400)
    monkeypatch.setattr(source, "_PREVIEW_ROWS", 100)
    x = np.tile(X, 20)
    fit = pmle.fit(decays, ds.dataset(pa.table({"x": x}).to_batches(100)))
    assert problem_of(fit).rows.streamed
    assert_closed_form(fit, x)
    assert_allclose(pmle.wald(fit, "n", robust=True).stderr, len(x) ** 0.5, rtol=1e-6)


def test_each_group_has_its_own_count():
    sizes = np.array([20, 40, 60])
    data = {"x": X, "run": np.repeat([1, 2, 3], sizes)}
    fits = pmle.fit_each(decays, data, "run", init={"n": 30, "rate": 1})
    rates = [1 / x.mean() for x in np.split(X, [20, 60])]
    assert_allclose(fits.params["n"], sizes, rtol=1e-6)
    assert_allclose(fits.log_likelihood, sizes * (np.log(sizes * rates) - 2))


def test_cross_validation_scores_the_count():
    held_out = pmle.cross_validate(counting, X, folds=3)
    expected = stats.expon.logpdf(X, scale=0.5) + np.log(120) - 1
    assert_allclose(held_out.log_prob, expected, atol=1e-6)


@pytest.mark.parametrize("parametric", [False, True])
def test_bootstraps_draw_the_count(fit, parametric):
    draws = pmle.bootstrap(fit, n=400, parametric=parametric).draws
    assert_allclose(draws["n"], draws["n"].round(), atol=1e-3)
    assert_allclose([draws["n"].mean(), draws["n"].var()], 120, rtol=0.2)
    assert_allclose(draws["rate"].mean(), fit.params["rate"], rtol=0.03)


def test_toys_of_any_size_compile_once(fit):
    fit.sample()
    with compiled_names() as names:
        for seed, n in enumerate([8, 60, 64, 1000, 1050, 5000]):
            toy = decays.sample({"n": n, "rate": 2.0}, seed=seed)
            assert abs(len(toy["x"]) - n) < 4 * n**0.5
            assert_closed_form(pmle.fit(decays, toy, starts=1), toy["x"])
    assert not names
    sizes = [len(fit.sample(seed=seed)["x"]) for seed in range(100)]
    assert_allclose(np.std(sizes), 120**0.5, rtol=0.25)
    assert len(fit.sample(7)["x"]) == 7


def test_no_rows_give_an_upper_limit(tmp_path):
    nothing = counting.sample({"n": 1e-9})
    fit = pmle.fit(counting, nothing)
    assert (fit.status, fit.n_obs, fit.params["n"]) == ("boundary", 0, 0) and np.isnan(fit.bic)
    fit.save(tmp_path / "fit")
    loaded = pmle.load(tmp_path / "fit", counting, nothing)
    assert_allclose(pmle.profile(loaded, "n", side="upper").upper, HALF_CRITICAL, rtol=1e-6)
    three = pmle.fit(counting.fix({"n": 3}), nothing)
    with pytest.warns(pmle.FitWarning, match="on an edge"):
        assert_allclose([three.log_likelihood, pmle.lr_test(three, fit).statistic], [-3, 6])


def test_no_rows_of_a_finite_outcome():
    @pmle.story({"n": pmle.positive()}, expected_rows=lambda p: 2 + p["n"])
    def tagged(p, row):
        row.draw("tag", dist.Bernoulli(0.3))

    assert_allclose(pmle.fit(tagged, {"tag": []}).log_likelihood, -2)


def test_a_saved_fit_knows_its_expected_rows(fit, tmp_path):
    fit.save(tmp_path / "fit")
    assert_closed_form(pmle.load(tmp_path / "fit", decays), X)
    for expected_rows in (None, lambda p: 2 * p["n"]):
        with pytest.raises(pmle.ModelError):
            pmle.load(tmp_path / "fit", pmle.story(PARAMS, expected_rows=expected_rows)(wait))


def test_errors_that_leave_out_a_constraint_say_so():
    @pmle.story({"rate": pmle.positive(prior=dist.Normal(1.0, 0.1))})
    def constrained(p, row):
        row.draw("x", dist.Exponential(p["rate"]))

    x = [0.5, 1.0, 1.5]
    fit = pmle.fit(constrained, x)
    for result in pmle.wald(fit, robust=True), pmle.bootstrap(fit, n=20):
        assert result.stderr["rate"] < fit.stderr["rate"] / 5
        assert "its error is left out" in str(result)
    sampled = pmle.fit(constrained, x, weights=[1, 1, 1], weighting="sampling")
    assert [found.kind for found in sampled.findings] == ["weights"] and not fit.findings


def test_a_limit_on_a_yield_that_a_mixture_holds_at_0():
    params = {"s": pmle.real(), "b": pmle.positive(prior=dist.Normal(100.0, 10.0))}

    @pmle.story(params, expected_rows=lambda p: p["s"] + p["b"])
    def search(p, row):
        shares = jnp.array([p["s"], p["b"]]) / (p["s"] + p["b"])
        row.draw("x", dist.Mixture(shares, [dist.Normal(5.0, 0.3), dist.Uniform(0.0, 10.0)]))

    x = np.delete(np.linspace(0.05, 9.95, 100), [48, 51])

    def profile(s):
        def loss(b):
            density = s * stats.norm.pdf(x, 5, 0.3) + b / 10
            return s + b - np.log(density).sum() - stats.norm.logpdf(b, 100, 10)

        return optimize.minimize_scalar(loss, (80, 100)).fun

    fit = pmle.fit(search, x, init={"s": 1, "b": 100})
    limit = pmle.profile(fit, "s", side="upper", grid=[0, 3])
    assert fit.status == "boundary"
    assert_allclose(profile(limit.upper) - profile(0), HALF_CRITICAL, rtol=1e-5)
    assert_allclose(limit.curves["s"][1], [0, profile(3) - profile(0)], atol=1e-5)


def test_expected_counts():
    """Both of the ways that the refusal names give back the truth, with its Fisher information."""
    t = np.array([1.0, 2.5, 0.3])
    n = 1.7 * t

    @pmle.story({"rate": pmle.positive()})
    def counts(p, row):
        row.draw("n", dist.Poisson(p["rate"] * row["t"]))

    @pmle.story({"rate": pmle.positive()})
    def by_hand(p, row):
        row.add(row["n"] * jnp.log(p["rate"] * row["t"]) - p["rate"] * row["t"])

    with pytest.raises(pmle.DataError, match=r"Asimov.*row\.add.*weights="):
        pmle.fit(counts, {"t": t, "n": n})
    split = {"t": np.tile(t, 2), "n": np.append(n // 1, n // 1 + 1), "w": [*1 - n % 1, *n % 1]}
    for fit in (
        pmle.fit(by_hand, {"t": t, "n": n}),
        pmle.fit(counts, split, weights="w", weighting="frequency"),
    ):
        assert_allclose([fit.params["rate"], fit.stderr["rate"] ** 2], [1.7, 1.7 / t.sum()], 1e-6)


def test_refusals(fit):
    plain = pmle.fit(pmle.iid(dist.Exponential), {"x": X})

    def extended(function, expected_rows):
        return pmle.fit(pmle.story(PARAMS, expected_rows=expected_rows)(function), data)

    def grouped(p, row):
        row.draw("x", dist.Normal(row.latent("u", dist.Normal(0.0, p["rate"]), per="run"), 1.0))

    data = {"x": X, "run": np.arange(len(X)) % 7}
    for call, message in [
        (lambda: pmle.story(PARAMS, expected_rows=100), "must be a function"),
        (lambda: extended(wait, lambda p: jnp.ones(2) * p["n"]), "one number"),
        (lambda: extended(wait, lambda p: -p["n"]), "must be positive"),
        (lambda: extended(wait, lambda p: p["yield"]), "expected_rows reads 'yield'"),
        (lambda: extended(grouped, lambda p: p["n"]), "share the latent 'u'"),
        (lambda: pmle.wald(fit, cluster=data["run"]), "cluster= does not apply"),
        (lambda: pmle.bootstrap(fit, cluster=data["run"]), "cluster= does not apply"),
        (lambda: pmle.lr_test(plain, fit), "has expected_rows"),
        (plain.sample, "needs a number of rows"),
    ]:
        with pytest.raises(pmle.ModelError, match=message):
            call()
