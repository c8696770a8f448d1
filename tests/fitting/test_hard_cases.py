"""Kinds of fault that users of other fitters have reported, each with a known answer."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.special import gammaln, logsumexp
from numpy.testing import assert_allclose
from scipy import optimize, stats

import pmle
from pmle import dist
from tests.helpers import named, quiet_fit

L = {"x": np.array([-3.0, -2, -1, 1, 2, 3]), "y": [0, 0, 1, 0, 1, 1]}
SCALES = [1e-6, 1.0, 1e6]


def model(function, **params):
    return pmle.log_joint(params)(function)


def family(make, **params):
    return model(lambda p, x: make(**p).log_prob(x), **params)


normal = family(dist.Normal, loc=pmle.real(), scale=pmle.positive())
laplace = family(dist.Laplace, loc=pmle.real(), scale=pmle.positive())
poisson_line = model(
    lambda p, d: dist.Poisson(log_rate=p["a"] + p["b"] * d["x"]).log_prob(d["y"]),
    a=pmle.real(),
    b=pmle.real(),
)
logit = model(lambda p, d: dist.Bernoulli(logit=d["X"] @ p["b"]).log_prob(d["y"]), b=pmle.real("X"))
linear = model(
    lambda p, d: dist.Normal(d["X"] @ p["b"], p["sd"]).log_prob(d["y"]),
    b=pmle.real("X"),
    sd=pmle.positive(),
)
median_line = model(
    lambda p, d: dist.Laplace(d["X"] @ p["b"], p["scale"]).log_prob(d["y"]),
    b=pmle.real("X"),
    scale=pmle.positive(),
)


def design(*columns):
    return np.column_stack([np.ones(len(columns[0])), *columns])


def two_normals(sd_shape):
    def terms(p, x):
        return logsumexp(jnp.log(p["w"]) + dist.Normal(p["mu"], p["sd"]).log_prob(x[:, None]), 1)

    return model(terms, w=pmle.simplex(2), mu=pmle.real(2), sd=pmle.positive(sd_shape))


@pytest.mark.parametrize("c", [1e-6, 1, 1e6, 1e13])
def test_units(c):
    fit = pmle.fit(poisson_line, {"x": c * np.arange(1.0, 7), "y": [1, 3, 2, 6, 9, 14]})
    assert fit.status == "regular"
    got = [fit.params["a"], fit.stderr["a"], fit.params["b"] * c, fit.stderr["b"] * c]
    assert_allclose(got, [-0.253247, 0.594792, 0.484639, 0.120237], atol=1e-6)
    assert_allclose(fit.log_likelihood, -10.470827, atol=1e-6)


@pytest.mark.parametrize(
    "terms",
    [
        lambda p, y: dist.Poisson(p["rate"]).log_prob(y),
        lambda p, y: y * jnp.log(p["rate"]) - p["rate"] - gammaln(y + 1),
    ],
)
def test_precision(terms):
    fit = pmle.fit(model(terms, rate=pmle.positive()), 1e8 + np.array([-1e4, 0, 1e4]))
    assert fit.status == "regular"
    assert_allclose(fit.params["rate"], 1e8, rtol=1e-12)
    assert_allclose([fit.stderr["rate"], fit.log_likelihood], [5773.50, -31.38784], rtol=1e-6)


def test_nan_on_the_way():
    def terms(p, d):
        e = jnp.exp(p["a"] + p["b"] * d["x"])
        return d["y"] * jnp.log(e / (1 + e)) + (1 - d["y"]) * jnp.log(1 - e / (1 + e))

    naive = model(terms, a=pmle.real(), b=pmle.real())
    for init in (None, {"b": 1.0}):
        fit = pmle.fit(naive, {"x": 1000 * L["x"], "y": L["y"]}, init=init)
        assert fit.status == "regular"
        got = [fit.params["a"], 1e3 * fit.params["b"], fit.log_likelihood]
        assert_allclose(got, [0, 0.7324875, -2.876484], atol=1e-6)


def test_false_alarms():
    lifted = model(
        lambda p, x: dist.Normal(**p).log_prob(x).sum() + 1e9,
        loc=pmle.real(),
        scale=pmle.positive(),
    )
    x = [1.0, 2, 4, 5]
    for fit in (pmle.fit(lifted, x), pmle.fit(normal, x, init={"loc": 3, "scale": 2.5**0.5})):
        assert fit.status == "regular"
        assert_allclose([fit.params["loc"], fit.params["scale"]], [3, 2.5**0.5], rtol=1e-9)


@pytest.mark.parametrize("degree", [2, 3])
def test_polynomial_in_calendar_years(degree):
    years = np.arange(2000.0, 2021)
    y = 3 + 0.2 * (years - 2008) ** 2 + np.random.default_rng(0).standard_normal(21)
    fit = pmle.fit(linear, {"X": np.vander(years, degree + 1), "y": y})
    centred = np.vander(years - 2010, degree + 1)
    best, (rss,), *_ = np.linalg.lstsq(centred, y)
    error = np.sqrt(rss / 21 * np.linalg.inv(centred.T @ centred)[0, 0])
    assert fit.status == "regular"
    assert_allclose([fit.params["b"][0], fit.stderr["b"][0]], [best[0], error], rtol=1e-6)
    assert_allclose(fit.params["sd"], np.sqrt(rss / 21), rtol=1e-7)


@pytest.mark.parametrize("seed", range(3))
def test_local_optimum(seed):
    cauchy = model(lambda p, x: dist.Cauchy(p["loc"], 1.0).log_prob(x), loc=pmle.real(init=-9))
    fit = pmle.fit(cauchy, [-10, -9.5, 8, 9, 10], starts=8, seed=seed)
    assert_allclose([fit.params["loc"], fit.log_likelihood], [8.8924, -18.828633], atol=1e-4)
    assert fit.status == "regular" and named(fit, "multimodal") == {"loc"}
    assert np.isfinite(fit.stderr["loc"])


def test_symmetric_start():
    x, mixture = [-1, -0.5, 0, 0.5, 1, 4, 4.5, 5, 5.5, 6], two_normals(())
    for starts in (None, 1):
        fit = pmle.fit(mixture, x, init={"mu": [2.5, 2.5]}, starts=starts)
        assert fit.status == "regular" and not fit.findings
        got = [*sorted(fit.params["mu"]), fit.params["sd"], fit.log_likelihood]
        assert_allclose(got, [0, 5, 0.70711, -17.65512], atol=1e-5)


def test_no_jacobian_is_added():
    mean = pmle.interval(0, 10, prior=dist.Uniform(0, 10))
    fit = pmle.fit(model(lambda p, y: dist.Normal(p["mu"], 1).log_prob(y), mu=mean), [1.0])
    assert_allclose([fit.params["mu"], fit.log_prior], [1, -np.log(10)], rtol=1e-9)


def test_edges():
    coin = family(dist.Bernoulli, prob=pmle.unit_interval())
    mean = model(lambda p, y: dist.Normal(p["prob"], 1).log_prob(y), prob=pmle.positive())
    for fitted, x, edge in (coin, [0] * 10, 0), (coin, [1] * 10, 1), (mean, [-1, -0.5, -0.5, 0], 0):
        fit = pmle.fit(fitted, x)
        assert (fit.status, fit.params["prob"], fit.n_params) == ("boundary", edge, 1)
        assert fit.converged and np.isnan(fit.stderr["prob"])


@pytest.mark.parametrize("counts", [[0, 2, 3, 5], [2, 3, 5, 0], [0, 4, 6, 0], [0, 0, 10, 0]])
def test_unseen_faces(counts, die=family(dist.Categorical, probs=pmle.simplex(4))):  # noqa: B008
    fit = pmle.fit(die, np.repeat(range(4), counts))
    p = np.array(counts) / 10
    assert (fit.status, fit.n_params) == ("boundary", 3)
    assert_allclose(fit.params["probs"], p, rtol=1e-8)
    assert_allclose(
        fit.stderr["probs"], np.where(p % 1, np.sqrt(p * (1 - p) / 10), np.nan), rtol=1e-6
    )


def test_a_plateau_is_not_an_edge():
    mean = model(lambda p, y: dist.Normal(p["mu"], 1).log_prob(y), mu=pmle.positive())
    fit = pmle.fit(mean, [1.0, 2.0], init={"mu": 1e-200}, starts=1)
    assert fit.status == "regular"
    assert_allclose(fit.params["mu"], 1.5)


@pytest.mark.parametrize("c", SCALES)
def test_kink(c):
    x = c * np.array([1.0, 2.5, 3.1, 7, 11])
    fit = pmle.fit(laplace, x)
    scale = np.abs(x - x[2]).mean()
    assert (fit.status, named(fit, "nonsmooth")) == ("nonsmooth", {"loc"})
    assert_allclose([fit.params["loc"], fit.params["scale"]], [x[2], scale], rtol=1e-7)
    assert_allclose([fit.stderr["loc"], fit.stderr["scale"]], [np.nan, scale / 5**0.5], rtol=1e-6)


@pytest.mark.parametrize("seed", range(3))
def test_median_regression(seed):
    rng = np.random.default_rng(seed)
    X = design(rng.normal(2000, 10, 61), rng.normal(0, 1e-3, 61), rng.random(61))
    y = X @ [1, 0.5, 300, -2] + rng.laplace(size=61)
    fit = pmle.fit(median_line, {"X": X, "y": y})
    dual = optimize.linprog(-y, A_eq=X.T, b_eq=np.zeros(4), bounds=(-1, 1))
    assert fit.status == "nonsmooth"
    assert_allclose(fit.params["scale"], -dual.fun / 61, rtol=1e-7)
    assert_allclose(fit.params["b"], -dual.eqlin.marginals, rtol=1e-4)


def test_lasso_names_only_the_zeros():
    lasso = model(
        lambda p, y: dist.Normal(p["b"], 1.0).log_prob(y), b=pmle.real(3, prior=dist.Laplace(0, 1))
    )
    fit = pmle.fit(lasso, [3.0, 0.4, -2.0])
    assert (fit.status, named(fit, "nonsmooth")) == ("nonsmooth", {"b[1]"})
    assert_allclose(fit.params["b"], [2, 0, -1], atol=1e-7)
    assert_allclose(fit.stderr["b"], [1, np.nan, 1])


@pytest.mark.parametrize("c", SCALES)
@pytest.mark.parametrize("x", [[1, 2, 3, 3, 4, 5], [-3, -2, -1, 1, 2, 3]])
def test_separation(c, x):
    with pytest.warns(pmle.FitWarning, match="prior") as caught:
        fit = pmle.fit(logit, {"X": design(c * np.array(x)), "y": [0, 0, 0, 1, 1, 1]})
    assert len(caught) == 1
    assert (fit.status, named(fit, "diverged")) == ("diverged", {"b[0]", "b[1]"})
    assert_allclose(fit.log_likelihood, -1.386294 if x[2] == x[3] else 0, atol=1e-6)


def test_one_separated_group_leaves_the_rest():
    X = design(np.append(L["x"], [0.5, 1]), [0] * 6 + [1, 1])
    fit = quiet_fit(logit, {"X": X, "y": [*L["y"], 1, 1]})
    assert (fit.status, named(fit, "diverged"), fit.n_params) == ("diverged", {"b[2]"}, 3)
    assert_allclose([fit.params["b"][1], fit.stderr["b"][0]], [0.732488, 1.040641], atol=1e-6)


def by_hand(p, y):
    r, m = p["size"], p["rate"]
    return (
        gammaln(y + r)
        - gammaln(r)
        - gammaln(y + 1)
        + r * jnp.log(r / (r + m))
        + y * jnp.log(m / (r + m))
    )


@pytest.mark.parametrize("terms", [lambda p, y: dist.NegativeBinomial(**p).log_prob(y), by_hand])
def test_limit_family(terms):
    y = [3, 4, 5, 4, 3, 5, 4, 4]
    fit = quiet_fit(model(terms, rate=pmle.positive(), size=pmle.positive()), y)
    assert (fit.status, named(fit, "diverged")) == ("diverged", {"size"})
    assert_allclose([fit.params["rate"], fit.stderr["rate"]], [4, 0.5**0.5], rtol=1e-5)
    limit = stats.poisson(4).logpmf(y).sum()
    if terms is by_hand:  # gammaln's own rounding, which pmle.dist avoids, sets the accuracy
        assert_allclose(fit.log_likelihood, limit, atol=1e-4)
    else:
        assert limit - 1e-9 < fit.log_likelihood < limit + 1e-12


@pytest.mark.parametrize("c", SCALES)
def test_collinear(c):
    fit = quiet_fit(logit, {"X": design(c * L["x"], 2 * L["x"]), "y": L["y"]})
    assert (fit.status, named(fit, "unidentified")) == ("unidentified", {"b[1]", "b[2]"})
    assert_allclose([fit.params["b"] @ [0, c, 2], fit.n_params], [0.732488, 2], atol=1e-6)
    assert_allclose(fit.stderr["b"], [1.040641, np.nan, np.nan], atol=1e-6)


@pytest.mark.parametrize("c", SCALES)
def test_curved_ridge_and_unused_parameter(c):
    params = {"a": pmle.real(), "b": pmle.real(), "sd": pmle.positive(), "unused": pmle.positive()}
    product = model(lambda p, y: dist.Normal(p["a"] * p["b"], p["sd"]).log_prob(y), **params)
    fit = quiet_fit(product, c * np.array([1.0, 2, 4, 5]))
    assert (named(fit, "unidentified"), fit.n_params) == ({"a", "b", "unused"}, 2)
    got = [fit.params["a"] * fit.params["b"], fit.stderr["sd"]]
    assert_allclose(got, [3 * c, c * (2.5 / 8) ** 0.5], rtol=1e-6)


@pytest.mark.parametrize("shift", [0, 70.3])
def test_collapsed_component(shift):
    x = shift + np.array([0] * 6 + [1.1, 2.3, 2.9, 4.2, 5.0])
    mixture = two_normals(2)
    fit = quiet_fit(mixture, x, init={"mu": [shift, shift + 3]}, starts=1)
    assert (fit.status, named(fit, "unbounded")) == ("unbounded", {"sd[0]"})
    # Left to itself it finds the proper local maximum, and tells of the collapse.
    fit = pmle.fit(mixture, x)
    assert fit.status == "regular" and fit.params["sd"].min() > 0.1 and named(fit, "collapse")


def test_other_collapses():
    x = np.arange(5.0)
    gamma = family(dist.Gamma, shape=pmle.positive(), scale=pmle.positive())
    planar = family(dist.MultivariateNormal, loc=pmle.real(2), cov=pmle.covariance(2))
    for fitted, data in (
        (normal, [4.2]),
        (normal, [0.0]),
        (laplace, [1.5] * 5),
        (gamma, [3.0, 3.0]),
        (linear, {"X": design(x), "y": 0.3 + 0.7 * x}),
        (planar, np.column_stack([x, 1 + 0.3 * x])),
        (model(lambda p, x: p["b"] * x, b=pmle.real()), x),
    ):
        assert quiet_fit(fitted, data).status == "unbounded", (fitted, data)


def test_moving_support():
    u = (np.arange(50) + 0.5) / 50
    gev = family(dist.GEV, loc=pmle.real(), scale=pmle.positive(), shape=pmle.real())
    fit = pmle.fit(gev, 5000 + 800 * ((-np.log(u)) ** -0.2 - 1) / 0.2)
    assert fit.status == "regular"
    assert_allclose(list(fit.params.values()), [4999.96, 788.52, 0.19956], rtol=3e-5)
    assert_allclose(fit.log_likelihood, -418.161066, atol=1e-6)


@pytest.mark.parametrize("c", SCALES)
def test_edges_of_the_support(c):
    x = c * np.array([0.2, 0.7, 3.1])
    fit = pmle.fit(
        model(lambda p, x: dist.Uniform(0, p["b"]).log_prob(x), b=pmle.positive(init=1)), x
    )
    assert (fit.status, named(fit, "boundary")) == ("boundary", {"b"})
    assert_allclose([fit.params["b"], fit.log_likelihood], [x[2], -3 * np.log(x[2])], rtol=1e-9)

    fit = pmle.fit(family(dist.Pareto, shape=pmle.positive(), minimum=pmle.positive()), x)
    shape = 1 / np.log(x / x[0]).mean()
    assert (fit.status, named(fit, "boundary")) == ("boundary", {"minimum"})
    assert_allclose(
        [*fit.params.values(), fit.stderr["shape"]], [shape, x[0], shape / 3**0.5], rtol=1e-7
    )


def test_oblique_edges_of_the_support():
    centred = model(
        lambda p, x: dist.Uniform(p["mid"] - p["half"], p["mid"] + p["half"]).log_prob(x),
        mid=pmle.real(),
        half=pmle.positive(),
    )
    fit = pmle.fit(centred, [10.2, 10.7, 13.1])
    assert (fit.status, named(fit, "boundary")) == ("boundary", {"mid", "half"})
    assert_allclose(list(fit.params.values()), [11.65, 1.45], rtol=1e-7)


def test_far_tail():
    tail = model(
        lambda p, x: dist.Truncated(dist.Normal(p["mu"], 1), 40).log_prob(x), mu=pmle.real()
    )
    fit = pmle.fit(tail, [40.01, 40.02, 40.03, 40.04])
    assert fit.status == "regular"
    assert_allclose(fit.params["mu"], 0.050, atol=1e-3)
    assert_allclose(fit.log_likelihood, 10.756517, atol=1e-6)


def test_zero_times_log_zero():
    exposed = model(
        lambda p, d: dist.Poisson(p["rate"] * d["t"]).log_prob(d["y"]), rate=pmle.positive()
    )
    fit = pmle.fit(exposed, {"t": [0, 1, 2], "y": [0, 2, 4]})
    assert_allclose([fit.params["rate"], fit.stderr["rate"]], [2, 0.816497], atol=1e-6)


def test_missing_derivative():
    def terms(p, d):
        t = dist.StudentT(**p)
        return t.log_prob(d["seen"]).sum() + t.log_sf(d["censored"])

    censored = model(terms, loc=pmle.real(), scale=pmle.positive(), df=pmle.positive())
    fit = pmle.fit(censored, {"seen": [-6, -1, -0.5, -0.2, 0, 0.1, 0.3, 0.6, 1], "censored": 3.0})
    assert fit.status == "regular" and np.isnan(fit.n_obs)
    got = [*fit.params.values(), fit.log_likelihood]
    assert_allclose(got, [0.05325, 0.44555, 0.76084, -17.143344], atol=1e-5)


def test_parameter_count():
    die = family(dist.Categorical, probs=pmle.simplex(3))
    fit = pmle.fit(die, [0, 1, 2], weights=[2, 3, 5])
    assert_allclose(
        [fit.n_params, fit.log_likelihood, fit.aic], [2, -10.296530, 24.593060], atol=1e-6
    )


def test_a_singular_edge_is_unbounded_not_a_boundary():
    x = np.random.default_rng(1).gamma(0.6, 2, 60) + 5
    params = {"a": pmle.positive(), "s": pmle.positive(), "c": pmle.real()}
    shifted = model(lambda p, x: dist.Gamma(p["a"], p["s"]).log_prob(x - p["c"]), **params)
    assert named(quiet_fit(shifted, x, starts=2), "unbounded") == {"c"}
    paired = model(
        lambda p, x: dist.MultivariateNormal(np.zeros(2), p["r"]).log_prob(x), r=pmle.correlation(2)
    )
    assert quiet_fit(paired, np.linspace([0.2, 0.2], [2, 2], 10)).status == "unbounded"


def test_a_change_point_between_rows_is_nonsmooth():
    step = model(
        lambda p, d: dist.Normal(jnp.where(d["t"] > p["at"], p["a"], p["b"]), 1).log_prob(d["y"]),
        **{name: pmle.real() for name in ("a", "b", "at")},
    )
    fit = quiet_fit(step, {"t": np.arange(1.0, 11), "y": [0] * 4 + [5] * 6})
    assert named(fit, "nonsmooth") == {"at"} and abs(fit.params["at"] - 4.5) < 1e-6


@pytest.mark.parametrize("unused", range(4))
def test_a_level_with_no_rows_stays_put(unused):
    rng = np.random.default_rng(unused)
    X, y = rng.normal(1, 1, (50, 4)), rng.normal(3, 1, 50)
    X[:, unused] = 0
    fit = quiet_fit(linear, {"X": X, "y": y})
    assert fit.status == "unidentified"
    assert fit.findings[0].parameters == (f"b[{unused}]",)
    assert_allclose(fit.params["b"], np.linalg.lstsq(X, y)[0], atol=1e-8)


decay = model(
    lambda p, d: dist.Normal(p["a"] * jnp.exp(p["b"] * d["x"]), 0.1).log_prob(d["y"]),
    a=pmle.real(),
    b=pmle.real(),
)


@pytest.mark.parametrize("unit", SCALES)
def test_a_parameter_that_another_switches_off_at_the_start(unit):
    x = np.linspace(0, 1, 20)
    fit = pmle.fit(decay, {"x": x * unit, "y": 3 * np.exp(-2 * x)}, max_steps=30)
    assert_allclose([fit.params["a"], fit.params["b"] * unit], [3, -2], rtol=1e-7)


def test_a_saturated_logit_does_not_make_small_units_a_collapse():
    both = model(
        lambda p, x: dist.Normal(0.0, p["sd"]).log_prob(x) + jnp.log(p["prob"]),
        sd=pmle.positive(),
        prob=pmle.unit_interval(init=1 - 1e-15),
    )
    fit = pmle.fit(both, 1e-6 * np.arange(1, 6))
    assert (fit.status, named(fit, "boundary")) == ("boundary", {"prob"})


@pytest.mark.parametrize("unit", [1e-3, 0.02, 1, 300])
def test_two_variances_of_which_only_the_sum_matters(unit):
    total = model(
        lambda p, x: dist.Normal(0.0, jnp.hypot(p["a"], p["b"])).log_prob(x),
        a=pmle.positive(),
        b=pmle.positive(),
    )
    x = unit * np.random.default_rng(0).normal(0, 47, 180)
    assert quiet_fit(total, x, init={"a": 0.5, "b": 1.0}, starts=1).status == "unidentified"
