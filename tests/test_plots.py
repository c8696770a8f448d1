"""Each picture draws the right numbers on the Axes that it is given."""

import matplotlib
import matplotlib.figure
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import pmle
from pmle import dist

matplotlib.use("Agg")
X = np.random.default_rng(0).normal(5, 2, 60)
NAME = r"$\cost$"


@pytest.fixture(scope="module")
def fit():
    model = pmle.story({"loc": pmle.real(), "scale": pmle.positive()})(
        lambda p, row: row.draw(NAME, dist.Normal(**p))
    )
    return pmle.fit(model, X)


@pytest.fixture
def ax():
    figure = matplotlib.figure.Figure()
    yield figure.subplots()
    figure.draw_without_rendering()  # which fails if the user's text is read as mathematics


def test_density_and_qq(fit, ax):
    assert pmle.plot.density(fit, ax=ax) is ax
    x, y = ax.lines[-1].get_data()
    assert_allclose(y, stats.norm.pdf(x, X.mean(), X.std()), rtol=1e-3)
    assert_allclose(pmle.plot.qq(fit, ax=ax).lines[-1].get_ydata(), np.sort(stats.zscore(X)))


def test_counts_in_a_log_joint(ax):
    y = np.random.default_rng(0).poisson(2, 2000)
    model = pmle.log_joint({"rate": pmle.positive()})(
        lambda p, d: dist.Poisson(**p).log_prob(d["y"])
    )
    fit = pmle.fit(model, {"y": y})
    k, mass = pmle.plot.density(fit, ax=ax).lines[-1].get_data()
    assert_allclose(mass, stats.poisson.pmf(k, y.mean()))
    assert stats.kstest(pmle.plot.qq(fit, ax=ax).lines[-1].get_ydata(), "norm").pvalue > 0.01


@pytest.mark.parametrize(
    ("counts", "shown"), [([1, 1, 2, 4], range(6)), ([0, 1, 1, 2], range(4))], ids=["no 0", "a 0"]
)
def test_the_mass_of_counts_goes_one_beyond_the_data_but_not_the_support(counts, shown, ax):
    fit = pmle.fit(pmle.iid(dist.Poisson), counts)
    k, mass = pmle.plot.density(fit, ax=ax).lines[-1].get_data()
    assert_allclose(k, shown)
    assert_allclose(mass, stats.poisson.pmf(shown, np.mean(counts)))


def test_likelihood_pictures(fit, ax):
    assert len(pmle.plot.trace(fit, ax=ax).lines[0].get_ydata()) == fit.steps + 1
    ax.clear()
    x, y = pmle.plot.profile(fit, "loc", ax=ax).lines[0].get_data()
    assert_allclose(y, -30 * np.log1p((x - X.mean()) ** 2 / X.var()), atol=0.01)
    loc, scale = (
        pmle.plot.contour(fit, "loc", "scale", ax=ax).collections[0].get_paths()[2].vertices.T
    )
    assert_allclose(
        fit.log_likelihood - stats.norm.logpdf(X[:, None], loc, scale).sum(0),
        -np.log(0.05),
        rtol=0.03,
    )
    assert [t.get_text() for t in pmle.plot.estimates(fit, ax=ax).get_yticklabels()] == fit.names


def test_a_one_sided_profile_from_an_edge_crosses_its_line_at_the_limit(ax):
    limit = pmle.profile(pmle.fit(pmle.iid(dist.Poisson), [0, 0, 0, 0]), side="upper")
    curve, line = pmle.plot.profile(limit, ax=ax).lines
    assert_allclose(curve.get_ydata(), -4 * curve.get_xdata(), atol=1e-5)
    assert_allclose(line.get_ydata(), -4 * limit.upper["rate"], rtol=1e-4)
    assert line.get_label() == "95% upper limit"


def test_the_estimates_of_each_group(ax):
    fits = pmle.fit_each(pmle.iid(dist.Poisson), {"x": [1, 3, 5, 9], "g": list("aabb")}, by="g")
    assert_allclose(pmle.plot.estimates(fits, ax=ax).lines[0].get_xdata(), [2, 7])
    assert [tick.get_text() for tick in ax.get_yticklabels()] == ["a: rate", "b: rate"]
    for of_groups in (fits, pmle.profile(fits)):
        with pytest.raises(pmle.ModelError, match="one group at a time"):
            pmle.plot.profile(of_groups, ax=ax)


def test_the_curve_of_a_formula_names_its_link(ax):
    model = pmle.regression(dist.Poisson, "y", rate="~ x")
    fit = pmle.fit(model, {"x": [0, 0, 1, 1], "y": [1, 3, 5, 9]})
    heights = pmle.plot.curve(fit, "rate", "x", ax=ax).lines[0].get_ydata()
    assert_allclose(heights[[0, -1]], np.log([2, 7]), rtol=1e-6)
    assert ax.get_ylabel() == "log(rate)"


def test_residuals_are_not_shrunk_by_their_own_group(ax):
    @pmle.story({"sd": pmle.positive(2)})
    def pairs(p, row):
        u = row.latent("u", dist.Normal(0.0, p["sd"][0]), per="pair")
        row.draw("y", dist.Normal(u, p["sd"][1]))

    data = pairs.sample({"sd": [1.0, 1.0]}, {"pair": np.arange(60) // 2})
    fit = pmle.fit(pairs, data)
    residuals = pmle.plot.qq(fit, ax=ax).lines[-1].get_ydata()
    assert_allclose(residuals, np.sort(data["y"]) / np.hypot(*fit.params["sd"]), atol=1e-6)


def test_rounded_values_leave_no_gaps_in_the_histogram(fit, ax):
    x = np.repeat(np.arange(6.0), 10)
    bars = pmle.plot.density(pmle.fit(fit.model, x), ax=ax).patches
    assert_allclose([bar.get_height() for bar in bars], 1 / 6)


def test_a_contour_profiles_out_a_variance_that_reaches_its_edge(ax):
    # The second sample's extra variance is 0 wherever the first's variance is large enough.
    a, b = X[:30], 1.3 * X[30:] + 1
    model = pmle.log_joint({"mean": pmle.real(), "sd": pmle.positive(), "extra": pmle.positive()})(
        lambda p, d: (
            dist.Normal(p["mean"], p["sd"]).log_prob(d["a"])
            + dist.Normal(p["mean"], (p["sd"] ** 2 + p["extra"]) ** 0.5).log_prob(d["b"])
        )
    )
    fit = pmle.fit(model, {"a": a, "b": b})
    paths = pmle.plot.contour(fit, "mean", "sd", ax=ax).collections[0].get_paths()
    for path, level in zip(paths, [0.5, 0.9, 0.95, 0.99], strict=True):
        mean, sd = path.vertices.T
        total = np.maximum(sd, np.sqrt(np.mean((b[:, None] - mean) ** 2, axis=0)))
        best = stats.norm.logpdf(a[:, None], mean, sd) + stats.norm.logpdf(b[:, None], mean, total)
        assert_allclose(fit.log_likelihood - best.sum(0), -np.log1p(-level), 0.01, 0.01)
    assert (total == sd).any() and (total > sd).any()


def test_a_curve_has_its_band_its_bars_and_its_residuals(ax):
    @pmle.story({"slope": pmle.real("kind")})
    def rays(p, row):
        row.draw(NAME, dist.Normal(p["slope"][row.code("kind")] * row["x"], row["error"]))

    x, error, kind = np.linspace(1, 2, 60), np.linspace(1, 3, 60), np.tile(["_a", NAME], 30)
    fit = pmle.fit(rays, {NAME: np.where(x == 1, np.nan, X), "x": x, "error": error, "kind": kind})
    assert pmle.plot.curve(fit, NAME, "x", "kind", ax=ax) is ax
    slope, stderr = fit.params["slope"][0], fit.stderr["slope"][0]  # "$" sorts first
    at, heights = ax.lines[0].get_data()
    assert_allclose([at.min(), at.max(), *heights], [1, 2, *(slope * at)])
    band = ax.collections[0].get_paths()[0].vertices
    assert_allclose(np.abs(band[:, 1] / band[:, 0] - slope), stats.norm.ppf(0.975) * stderr)
    points, _, (bars,) = ax.containers[0]
    assert_allclose(points.get_data(), [x[1::2], X[1::2]])
    assert_allclose(np.ptp(bars.get_segments(), axis=1)[:, 1], 2 * error[1::2])
    pulls = ax.figure.axes[1].lines[-2].get_ydata()
    assert_allclose(pulls, ((X - slope * x) / error)[1::2])
    assert len(ax.get_legend().get_texts()) == 2
    with pytest.raises(pmle.ModelError, match="over names 'y'"):
        pmle.plot.curve(fit, NAME, "y", ax=ax)


def test_means_and_residuals_over_a_factor(ax):
    data = {"y": X, "arm": np.tile(["b", "a"], 30), "order": np.arange(60)}
    fit = pmle.fit(pmle.regression(dist.Normal, "y", loc="~ arm"), data)
    means = np.array([X[1::2].mean(), X[::2].mean()])
    pmle.plot.curve(fit, "y", "arm", ax=ax)
    assert_allclose(ax.lines[0].get_ydata(), means)
    assert not ax.containers[0].has_yerr
    for over, places in ((None, np.tile(means[::-1], 30)), ("order", data["order"])):
        drawn = pmle.plot.residuals(fit, over=over, ax=ax).lines[-1].get_data()
        assert_allclose(drawn, [places, fit.residuals()])
