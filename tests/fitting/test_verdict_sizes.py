"""The verdict does not depend on how many rows there are, nor on the scale of their weights."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import pmle
from pmle import dist
from tests.helpers import named, quiet_fit

B, SD = {"b": pmle.real("X")}, {"sd": pmle.positive()}


def model(make, params):
    return pmle.log_joint(params)(lambda p, d: make(p, d).log_prob(d["y"]))


def story(make, params):
    return pmle.story(params)(lambda p, row: row.draw("y", make(p, row)))


def design(*columns):
    return np.column_stack([np.ones(len(columns[0])), *columns])


def normal_maximum(X, y):
    residuals = y - X @ np.linalg.lstsq(X, y)[0]
    return stats.norm(0, residuals.std()).logpdf(residuals).sum()


linear = story(lambda p, d: dist.Normal(d["X"] @ p["b"], p["sd"]), B | SD)
logit = model(lambda p, d: dist.Bernoulli(logit=d["X"] @ p["b"]), B)
poisson = story(lambda p, d: dist.Poisson(log_rate=d["X"] @ p["b"]), B)
median = model(lambda p, d: dist.Laplace(d["X"] @ p["b"], p["sd"]), B | SD)
uniform = model(lambda p, d: dist.Uniform(0, p["top"]), {"top": pmle.positive()})
panel = story(
    lambda p, row: dist.Normal(p["m"][row.code("g")] + row["X"] @ p["b"], p["sd"]),
    {"m": pmle.real("g")} | B | SD,
)


@pytest.mark.parametrize("n", [100, 10_000, 200_000])
def test_an_intercept_with_every_dummy(n):
    rng = np.random.default_rng(0)
    X = design(rng.normal(size=(n, 2)), np.eye(3)[rng.integers(0, 3, n)])
    y = X.sum(axis=1) + rng.normal(size=n)
    fit = quiet_fit(linear, {"X": X, "y": y})
    assert (fit.status, fit.n_params) == ("unidentified", 6)
    assert named(fit, "unidentified") == {"b[0]", "b[3]", "b[4]", "b[5]"}
    assert np.abs(fit.params["b"]).max() < 100
    assert_allclose(fit.log_likelihood, normal_maximum(X[:, 1:], y), rtol=1e-11)


@pytest.mark.parametrize("fitted", [logit, poisson])
def test_every_dummy_in_other_families(fitted):
    rng = np.random.default_rng(0)
    g = rng.integers(0, 5, 20_000)
    y = 1.0 * (rng.random(len(g)) < special.expit(g - 2))
    fit = quiet_fit(fitted, {"X": design(np.eye(5)[g]), "y": y})
    means = (np.bincount(g, y) / np.bincount(g))[g]
    family = stats.bernoulli if fitted is logit else stats.poisson
    assert (fit.status, fit.n_params) == ("unidentified", 5)
    assert np.abs(fit.params["b"]).max() < 100
    assert_allclose(fit.log_likelihood, family.logpmf(y, means).sum(), rtol=1e-11)


@pytest.mark.parametrize("family", [dist.Weibull, dist.Gamma])
def test_ties_at_an_edge_of_infinite_density(family):
    params = {"shape": pmle.positive(), "scale": pmle.positive(), "loc": pmle.real()}
    shifted = pmle.log_joint(params)(
        lambda p, y: family(p["shape"], p["scale"]).log_prob(y - p["loc"])
    )
    y, counts = 0.75 + np.arange(7) / 2, np.array([25, 40, 30, 15, 8, 3, 1])
    for data, weights in (y, counts), (y, 1e6 * counts), (np.repeat(y, counts), None):
        assert named(quiet_fit(shifted, data, weights=weights), "unbounded") == {"loc"}


@pytest.mark.parametrize("weight", [1e-8, 1e-4, 1, 100, 1e6, 1e10])
def test_weights_on_any_scale(weight):
    def fit(fitted, **data):
        return quiet_fit(fitted, data, weights=np.full(len(data["y"]), float(weight)))

    x = np.array([-3.0, -2, -1, 1, 2, 3])
    plain = fit(logit, X=design(x), y=[0, 0, 1, 0, 1, 1])
    chances = special.expit(design(x) @ plain.params["b"])
    information = weight * design(x).T * chances * (1 - chances) @ design(x)
    assert plain.status == "regular"
    assert_allclose(plain.cov.diagonal(), np.linalg.inv(information).diagonal(), rtol=1e-6)
    assert_allclose([plain.log_likelihood, plain.trace[-1]], -2.876484 * weight, rtol=1e-6)
    separated = fit(logit, X=design([1.0, 2, 3, 3, 4, 5]), y=[0, 0, 0, 1, 1, 1])
    assert named(separated, "diverged") == {"b[0]", "b[1]"}
    assert fit(linear, X=design(x), y=0.3 + 0.7 * x).status == "unbounded"
    edge = fit(uniform, y=[0.2, 0.7, 3.1])
    assert edge.status == "boundary"
    assert_allclose(edge.log_likelihood, -3 * np.log(3.1) * weight, rtol=1e-9)


@pytest.mark.parametrize("repeats", [1, 100])
def test_a_climb_that_lands_on_a_kink(repeats):
    rng = np.random.default_rng(0)
    X = design(rng.normal(size=42)[21:])
    y = X @ [1, 2] + rng.laplace(size=21)
    fit = pmle.fit(median, {"X": np.repeat(X, repeats, axis=0), "y": np.repeat(y, repeats)})
    dual = optimize.linprog(-y, A_eq=X.T, b_eq=np.zeros(2), bounds=(-1, 1))
    assert fit.status == "nonsmooth"
    assert_allclose(fit.params["sd"], -dual.fun / 21, rtol=1e-7)


def test_fixed_effects_with_a_year_and_its_square():
    rng, g = np.random.default_rng(0), np.arange(3000) // 5
    x = np.arange(3000) % 5 + 1.0 * rng.integers(0, 3, 600)[g]
    y = rng.normal(size=600)[g] + 0.3 * x + rng.normal(size=3000)
    rows = np.column_stack([x, x**2, y])
    within = rows - rows.reshape(600, 5, 3).mean(axis=1)[g]
    best, (rss,), *_ = np.linalg.lstsq(within[:, :2], within[:, 2])
    error = np.sqrt(rss / 3000 * np.linalg.inv(within[:, :2].T @ within[:, :2])[1, 1])

    years = np.column_stack([x + 2015, (x + 2015) ** 2])
    fit = pmle.fit(panel, {"g": g, "X": years, "y": y})
    assert fit.status == "regular"
    assert_allclose([fit.params["b"][1], fit.stderr["b"][1]], [best[1], error], rtol=1e-6)
    fit = quiet_fit(panel, {"g": g, "X": design(years), "y": y})
    assert fit.status == "unidentified" and np.isnan(fit.stderr["b"][0])
    assert_allclose(fit.stderr["b"][2], error, rtol=1e-6)


def test_a_random_intercept_that_explains_everything():
    @pmle.story({"mean": pmle.real(), "between": pmle.positive()} | SD)
    def mixed(p, row):
        level = row.latent("level", dist.Normal(p["mean"], p["between"]), per="g")
        row.draw("y", dist.Normal(level, p["sd"]))

    g = np.arange(60) // 5
    y = np.random.default_rng(1).normal(size=12)[g]
    assert named(quiet_fit(mixed, {"g": g, "y": y}, starts=1), "unbounded") == {"sd"}
