"""`pmle.maximize` under `jit`, `vmap` and `grad`, against closed forms and statsmodels."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose

import pmle
from pmle import dist
from tests.helpers import quick_jit

rng = np.random.default_rng(0)
X = rng.normal(size=30)
Y = 1.0 * (X + rng.logistic(size=30) > 0)
SITES = np.arange(30) % 5
HEIGHTS = 2 * rng.normal(size=5)[SITES] + rng.normal(size=30)


@pytest.fixture(autouse=True)
def x64():
    with jax.enable_x64():
        yield


def with_first(values, first):
    return np.append(first, values[1:])


def test_each_data_set_gets_its_maximum_or_is_not_regular():
    model = pmle.regression(dist.Bernoulli, "y", prob="~ x")
    good = {"plain": (X, Y), "ill-conditioned": (1e6 + X, Y), "tiny units": (1e-9 * X, Y)}
    bad = {
        "separated": (X, 1.0 * (X > 0)),
        "partly separated": (1.0 * (X > 1), np.where(X > 1, 1.0, Y)),
        "one outcome": (X, 0 * Y),
        "unidentified": (np.full(30, 0.3), Y),
        "unused": (0 * X, Y),
        "NaN covariate": (with_first(X, np.nan), Y),
        "infinite covariate": (with_first(X, np.inf), Y),
        "NaN outcome": (X, with_first(Y, np.nan)),
        "outside the support": (X, with_first(Y, 2)),
        "fraction": (X, with_first(Y, 0.5)),
    }
    # Seven copies of each take more than one turn, of which the last is not full.
    x, y = np.tile(np.transpose([*good.values(), *bad.values()], (1, 0, 2)), (1, 7, 1))
    traced = quick_jit(jax.vmap(lambda x, y: pmle.maximize(model, {"x": x, "y": y}))).trace(x, y)
    assert "callback" not in str(traced.jaxpr)
    best = traced.lower().compile()(x, y)
    assert best.regular.tolist() == 7 * ([True] * len(good) + [False] * len(bad))
    logit = sm.Logit(Y, sm.add_constant(X)).fit(disp=False, tol=1e-12)
    assert_allclose(best.log_likelihood[:3], logit.llf, rtol=1e-9)
    coef = best.params["prob"]["coef"]
    assert_allclose(coef[0], logit.params, rtol=1e-8)
    assert_allclose(coef[1:3, 1], logit.params[1] * np.array([1, 1e9]), rtol=1e-6)
    assert np.isnan(coef[-5:]).all()


@pmle.log_joint({"mean": pmle.real("site", prior=dist.Normal(0.0, 2.0)), "excess": pmle.positive()})
def heights(p, data):
    variance = data["known"] + p["excess"]
    return dist.Normal(p["mean"][data.code("site")], jnp.sqrt(variance)).log_prob(data["y"])


def test_derivatives_of_a_log_joints_maximum_are_those_of_its_closed_form():
    data = {"site": 10 * SITES, "y": HEIGHTS, "known": 0.5}
    model = heights.fix({"excess": 0.25})
    fit = pmle.fit(model, data)

    def by_formula(y, known):
        mean = y.reshape(-1, 5).sum(axis=0) / (6 + (known + 0.25) / 4)
        return mean[1] + dist.Normal(mean[SITES], jnp.sqrt(known + 0.25)).log_prob(y).sum()

    def by_climbing(y, known):
        best = pmle.maximize(model, {"site": 10 * SITES, "y": y, "known": known}, init=fit)
        return best.params["mean"][1] + best.log_likelihood

    def derivatives(function):
        return quick_jit(lambda *at: jax.jvp(jax.value_and_grad(function, (0, 1)), at, at))

    found, expected = (derivatives(f)(HEIGHTS, 0.5) for f in (by_climbing, by_formula))
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-8, atol=1e-10), found, expected)


def test_levels_come_from_a_fit_and_starts_may_be_traced():
    data = {"site": 10 * SITES, "y": HEIGHTS, "known": 0.1}
    fit = pmle.fit(heights, data)
    with pytest.raises(pmle.ModelError, match="'site' is traced, but its levels must be known"):
        quick_jit(lambda data: pmle.maximize(heights, data))(data)
    climb = quick_jit(lambda data, init: pmle.maximize(fit.model, data, init=init))
    start = {"mean": np.ones(5), "excess": 3.0}
    best = climb(data, start)
    assert best.regular and best.log_likelihood == pytest.approx(fit.log_likelihood)
    assert_allclose(best.params["mean"], fit.params["mean"], rtol=1e-7)

    on_edge = climb(data | {"known": 50.0}, start)
    assert not on_edge.regular and on_edge.params["excess"] < 1e-6
    assert not climb(data | {"site": with_first(data["site"], 41)}, start).regular
    assert not climb(data, start | {"excess": -1.0}).regular


def test_random_effects_have_the_closed_form_of_a_balanced_design():
    model = pmle.regression(dist.Normal, "y", loc="~ (1 | site)", quadrature=1)
    sites = np.array(list("abcde"))[SITES]
    best = quick_jit(lambda y: pmle.maximize(model, {"site": sites, "y": y}))(HEIGHTS)
    within = HEIGHTS.reshape(-1, 5).var(axis=0, ddof=1).mean()
    between = HEIGHTS.reshape(-1, 5).mean(axis=0).var() - within / 6
    assert best.regular
    assert_allclose(
        [best.params["scale"], best.params["loc"]["sd(site)"]], np.sqrt([within, between])
    )


def test_a_markov_chain_gives_its_transition_frequencies():
    @pmle.story({"up": pmle.unit_interval(2)}, sequence="site", condition_on=1)
    def chain(p, row):
        row.draw("y", dist.Bernoulli(p["up"][row.previous("y", 0)]))

    best = quick_jit(jax.vmap(lambda y: pmle.maximize(chain, {"site": SITES, "y": y})))(
        np.array([Y, with_first(Y, 2)], int)
    )
    assert best.regular.tolist() == [True, False]
    assert_allclose(best.params["up"][0], [Y[5:][Y[:-5] == k].mean() for k in (0, 1)])
    with pytest.raises(pmle.ModelError, match="'site' is traced, but the rows' sequences"):
        quick_jit(lambda data: pmle.maximize(chain, data))({"site": SITES, "y": Y})


def test_sparse_latents_are_fitted_on_the_host():
    @pmle.log_joint({"sd": pmle.positive(), "u": pmle.latent(30)})
    def noisy(p, y):
        return dist.Normal(0.0, p["sd"]).log_prob(p["u"]) + dist.Normal(p["u"], 1.0).log_prob(y)

    best = jax.vmap(lambda y: pmle.maximize(noisy, y))(np.array([HEIGHTS, with_first(X, np.nan)]))
    assert best.regular.tolist() == [True, False]
    assert best.params.keys() == {"sd"}
    assert best.params["sd"][0] ** 2 == pytest.approx(np.mean(HEIGHTS**2) - 1)
    with pytest.raises(pmle.ModelError, match="no derivatives for noisy"):
        jax.grad(lambda y: pmle.maximize(noisy, y).log_likelihood)(HEIGHTS)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("~ (1 | site)", "'site' is traced, but the groups that share 'loc.site' must be known"),
        ("~ factor(site)", "'site' is traced, but its levels must be known"),
        ("~ ns(x, 3)", r"'x' is traced, but ns\(x, 3\) learns from it"),
        ("~ (1 | fixed)", "cannot find how many points the integral over loc.fixed needs"),
    ],
)
def test_what_traced_data_cannot_say_is_refused(formula, message):
    model = pmle.regression(dist.Normal, "y", loc=formula)
    with pytest.raises(pmle.ModelError, match=message):
        quick_jit(lambda data: pmle.maximize(model, data | {"fixed": SITES}))(
            {"site": SITES, "x": X, "y": HEIGHTS}
        )


def test_it_needs_64_bits():
    with jax.enable_x64(False), pytest.raises(pmle.ModelError, match="64-bit mode"):
        pmle.maximize(pmle.iid(dist.Normal), X)


def test_a_fit_restores_the_order_of_channels_that_jit_sorted():
    @pmle.log_joint({"rate": pmle.positive(2)})
    def channels(p, data):
        pairs = zip(p["rate"], data.values(), strict=True)
        return sum(dist.Poisson(rate).log_prob(each["count"]).sum() for rate, each in pairs)

    runs = {"near": {"count": np.array([9, 12, 6])}, "far": {"count": np.array([3, 2])}}
    fit = pmle.fit(channels, runs)
    with jax.enable_x64():
        best = jax.jit(lambda runs: pmle.maximize(channels, runs, init=fit))(runs)
    np.testing.assert_allclose(best.params["rate"], [9, 2.5], rtol=1e-8)
