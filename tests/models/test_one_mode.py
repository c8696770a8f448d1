"""Functions that JAX can differentiate in only one mode, or only once, and host callbacks."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental.ode import odeint
from jax.scipy.special import betainc, gammainc
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import pmle
from pmle import dist

RNG = np.random.default_rng(0)
T = np.linspace(0.2, 3, 24)
DATA = {"t": T, "y": 2 * np.exp(-0.7 * T) + 0.1 * RNG.normal(size=24), "g": np.arange(24) % 2}
PARAMS, INIT = {"a": pmle.positive(), "k": pmle.positive()}, {"a": 1.0, "k": 1.0}


@jax.custom_vjp
def reverse_exp(x):
    return jnp.exp(x)


reverse_exp.defvjp(lambda x: (reverse_exp(x), x), lambda x, g: (g * reverse_exp(x),))


def forward_exp(x):
    """The series of exp(x / 64), summed until its terms vanish, to the power of 64."""

    def add(state):
        total, term, n = state
        return total + term, term * x / 64 / n, n + 1

    start = jnp.zeros_like(x), jnp.ones_like(x), 1.0
    return (
        jax.lax.while_loop(lambda s: (jnp.abs(s[1]).max() > 1e-20) & (s[2] < 60), add, start)[0]
        ** 64
    )


def decay_story(exp):
    @pmle.story(PARAMS)
    def decay(p, row):
        row.draw("y", dist.Normal(p["a"] * exp(-p["k"] * row["t"]), 0.1))

    return decay


def closed_form(t, y):
    """The estimates, their covariance and the rows' scores, with derivatives by hand."""
    a, k = optimize.curve_fit(lambda t, a, k: a * np.exp(-k * t), t, y, xtol=1e-14, ftol=1e-14)[0]
    e = np.exp(-k * t)
    slopes, residuals = np.c_[e, -a * t * e], y - a * e
    bends = np.array([[0 * t, -t * e], [-t * e, a * t * t * e]]) @ residuals
    return (
        np.array([a, k]),
        0.01 * np.linalg.inv(slopes.T @ slopes - bends),
        slopes.T * residuals / 0.01,
    )


def flat(values):
    return np.array([values["a"], values["k"]])


ESTIMATES, COV, SCORES = closed_form(T, DATA["y"])


@pytest.fixture(scope="module", params=[reverse_exp, forward_exp], ids=["reverse", "forward"])
def fit(request):
    return pmle.fit(decay_story(request.param), DATA, init=INIT)


def test_estimates_and_both_kinds_of_error(fit):
    assert fit.status == "regular"
    assert_allclose(flat(fit.params), ESTIMATES, rtol=1e-6)
    assert_allclose(flat(fit.stderr), np.sqrt(COV.diagonal()), rtol=1e-5)
    robust = np.linalg.norm(COV @ SCORES, axis=1)
    assert_allclose(flat(pmle.wald(fit, robust=True).stderr), robust, rtol=1e-5)


def test_predictions_have_the_delta_method_errors(fit):
    t, (a, k) = np.linspace(0, 4, 9), ESTIMATES
    slopes = np.exp(-k * t)[:, None] * np.c_[np.ones(9), -a * t]
    found = pmle.wald(fit, pmle.prediction("y", at={"t": t}))
    assert_allclose(found.stderr, np.sqrt(np.vecdot(slopes @ COV, slopes)), rtol=1e-5)


def test_the_profile_of_a_function_that_has_the_same_mode(fit):
    exp = fit.model._definition.function.__closure__[0].cell_contents
    found = pmle.profile(fit, of=lambda p: exp(-p["k"]))
    for end in (found.lower, found.upper):
        shape = float(end) ** T
        residuals = DATA["y"] - shape * (shape @ DATA["y"]) / (shape @ shape)
        drop = fit.log_likelihood - stats.norm.logpdf(residuals, 0, 0.1).sum()
        assert_allclose(2 * drop, stats.chi2.ppf(0.95, 1), rtol=1e-3)


def test_groups_the_bootstrap_and_a_saved_file(fit, tmp_path):
    fits = pmle.fit_each(fit.model, DATA, by="g", init=INIT)
    for g in (0, 1):
        assert_allclose(flat(fits.params)[:, g], closed_form(T[g::2], DATA["y"][g::2])[0], 1e-6)
    spread = flat(pmle.bootstrap(fit, n=40).stderr) / np.linalg.norm(COV @ SCORES, axis=1)
    assert_allclose(spread, 1, atol=0.5)
    fit.save(path := tmp_path / "fit.pmle")
    assert_allclose(flat(pmle.load(path, fit.model).stderr), flat(fit.stderr))


def test_the_search_for_a_start_and_a_users_optimiser(fit):
    for options in ({}, {"optimizer": optax.adam(0.05), "init": INIT}):
        assert_allclose(flat(pmle.fit(fit.model, DATA, **options).params), ESTIMATES, rtol=1e-6)


def test_odeint():
    @pmle.log_joint(PARAMS)
    def decay(p, data):
        times = jnp.append(0.0, data["t"])
        path = odeint(lambda y, t, k: -k * y, p["a"], times, p["k"], mxstep=200)
        return dist.Normal(path[1:], 0.1).log_prob(data["y"])

    fit = pmle.fit(decay, DATA, init=INIT)
    assert_allclose(flat(fit.params), ESTIMATES, rtol=1e-6)
    assert_allclose(flat(fit.stderr), np.sqrt(COV.diagonal()), rtol=1e-4)


def random_levels(exp):
    @pmle.story({"a": pmle.real(), "k": pmle.positive()})
    def levels(p, row):
        level = row.latent("level", dist.Normal(p["a"], 0.3), per="g")
        row.draw("y", dist.Normal(level * exp(-p["k"] * row["t"]), 0.1))

    return levels


def test_random_effects_by_forward_mode():
    def loss(x):
        shapes = [np.exp(-x[1] * T[g::2]) for g in (0, 1)]
        normals = [
            stats.multivariate_normal(x[0] * s, 0.09 * np.outer(s, s) + np.eye(12) / 100)
            for s in shapes
        ]
        return -sum(normal.logpdf(DATA["y"][g::2]) for g, normal in enumerate(normals))

    best = optimize.minimize(loss, [2, 0.7], method="Nelder-Mead", tol=1e-10)
    fit = pmle.fit(random_levels(forward_exp), DATA, init=INIT)
    assert_allclose([*flat(fit.params), -fit.log_likelihood], [*best.x, best.fun], rtol=1e-5)


def test_what_needs_higher_derivatives_is_refused_by_name():
    with pytest.raises(pmle.ModelError, match=r"custom_vjp.*its latents.*ForwardMode"):
        pmle.fit(random_levels(reverse_exp), DATA)

    @pmle.log_joint({"a": pmle.real(), "k": pmle.positive()})
    def decay(p, data):
        return dist.Normal(p["a"], reverse_exp(p["k"])).log_prob(data["y"])

    with pytest.raises(pmle.ModelError, match=r"custom_vjp.*reml"):
        pmle.fit(decay, DATA, reml="a")


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (lambda x: betainc(x, 2.0, 0.5), "betainc"),
        (lambda x: jax.pure_callback(np.sqrt, jax.ShapeDtypeStruct((), float), x), "pure_callback"),
    ],
)
def test_an_operation_with_no_derivative_is_named(function, name):
    model = pmle.log_joint({"x": pmle.positive()})(
        lambda p, d: forward_exp(-function(p["x"])) * d["y"]
    )
    for call in (pmle.fit, lambda *given: pmle.fit_each(*given, by="g")):
        with pytest.raises(pmle.ModelError, match=rf'uses {name}, .*derivatives="numeric"'):
            call(model, DATA)


def test_a_primitive_with_only_a_first_derivative():
    model = pmle.log_joint({"shape": pmle.positive()})(
        lambda p, data: dist.Binomial(100, gammainc(p["shape"], 2.0)).log_prob(30)
    )
    fit = pmle.fit(model, {}, init={"shape": 1.0})
    shape = optimize.brentq(lambda a: special.gammainc(a, 2) - 0.3, 1, 9)
    slope = np.diff(special.gammainc([shape - 1e-5, shape + 1e-5], 2))[0] / 2e-5
    assert_allclose([fit.params["shape"], fit.stderr["shape"]], [shape, 0.0021**0.5 / -slope], 1e-5)


def through_host(host, count):
    """A model of log(1 + x) = y, whose log comes from the host and has a rule of its own."""

    @jax.custom_jvp
    def log1p(x):
        return jax.pure_callback(host, jax.ShapeDtypeStruct((), float), x, vmap_method="sequential")

    log1p.defjvp(lambda x, dx: (log1p(x[0]), dx[0] / (1 + x[0])))
    return pmle.log_joint({"x": pmle.real(count)})(
        lambda p, y: -0.5 * (jnp.stack([log1p(x) for x in p["x"]]) - y) ** 2 * 1e4
    )


def test_callbacks_get_float64_and_may_raise_at_trial_points():
    seen = set()

    def host(x):
        seen.add(x.dtype if x > -1 else "outside")
        if x <= -1:
            raise ValueError("math domain error")
        return np.log1p(x)

    y = np.linspace(-4, 1, 8)
    fit = pmle.fit(through_host(host, 8), y, init={"x": 0.0})
    assert seen == {np.dtype(float), "outside"}
    assert_allclose(fit.params["x"], np.expm1(y), rtol=1e-8)


def test_a_callback_that_always_raises_is_quoted():
    with pytest.raises(pmle.ModelError, match="callback in it raised KeyError: 'table'"):
        pmle.fit(through_host(lambda x: {}["table"], 1), np.zeros(1))


def test_an_equinox_error_is_a_step_taken_back(capfd):
    """Diffrax reports a solver that ran out of steps in this way."""

    @pmle.log_joint({"x": pmle.real()})
    def logged(p, data):
        return -1e4 * (jnp.log1p(eqx.error_if(p["x"], p["x"] <= -1, "too low")) + 4) ** 2

    assert_allclose(pmle.fit(logged, {}, init={"x": 0.0}).params["x"], np.expm1(-4), rtol=1e-8)
    assert np.isnan(logged.log_prob({"x": -2.0}, {}))
    assert capfd.readouterr() == ("", "")
