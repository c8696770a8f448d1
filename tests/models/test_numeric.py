"""Log-joints in NumPy and SciPy, with derivatives="numeric"."""

import math
import pickle

import jax
import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import pmle
from pmle import dist
from tests.helpers import quiet_fit

U = np.random.default_rng(0).normal(size=200)
NORMAL, INIT = {"mean": pmle.real(), "sd": pmle.positive()}, {"mean": 1.0, "sd": 2.0}
ERRORS = U.std() / np.sqrt([200, 400])


def numeric(function, params=NORMAL, **options):
    return pmle.log_joint(params, derivatives="numeric", **options)(function)


def normal_terms(x, mean, sd):
    return -0.5 * ((x - mean) / sd) ** 2 - math.log(sd)


def flat(values):
    return np.concatenate([np.ravel(value) for value in values.values()])


normal = numeric(lambda p, data: normal_terms(data["x"], **p))


def test_a_voigt_profile_against_mpmath_with_nothing_compiled(caplog):
    x = U[:30] + 0.5 * np.random.default_rng(1).standard_cauchy(30)
    model = numeric(
        lambda p, x: np.log(special.voigt_profile(x, p["sigma"], p["gamma"])),
        {"sigma": pmle.positive(), "gamma": pmle.positive()},
    )
    with jax.log_compiles():
        fit = pmle.fit(model, x)
    assert "Compiling" not in caplog.text

    def total(sigma, gamma):
        ws = [mpmath.mpc(each, gamma) / (sigma * mpmath.sqrt(2)) for each in x]
        heights = ((mpmath.exp(-w * w) * mpmath.erfc(-1j * w)).real for w in ws)
        return sum(mpmath.log(h / (sigma * mpmath.sqrt(2 * mpmath.pi))) for h in heights)

    def derivative(*orders):
        return float(mpmath.diff(total, flat(fit.params).tolist(), orders))

    mixed = derivative(1, 1)
    cov = np.linalg.inv(-np.array([[derivative(2, 0), mixed], [mixed, derivative(0, 2)]]))
    assert_allclose(flat(fit.stderr), np.sqrt(cov.diagonal()), rtol=1e-4)
    assert_allclose(flat(fit.stderr) * [derivative(1, 0), derivative(0, 1)], 0, atol=1e-5)


@pytest.mark.parametrize(("unit", "offset"), [(1e-12, 0), (1e12, 0), (1, 1e9), (1e-9, 1e-6)])
def test_errors_in_any_units(unit, offset):
    fit = pmle.fit(normal, {"x": offset + unit * U}, init=INIT)
    assert (fit.status, fit.findings) == ("regular", ())
    assert_allclose(flat(fit.stderr), unit * ERRORS, rtol=1e-5)


def test_errors_of_nearly_collinear_columns():
    X = np.vander(np.linspace(1990, 2020, 200), 3)
    model = numeric(lambda p, y: normal_terms(y, X @ p["b"], 1), {"b": pmle.real(3)})
    errors = np.linalg.norm(np.linalg.inv(np.linalg.qr(X, "r")), axis=1)
    assert_allclose(pmle.fit(model, U, init={"b": 0.0}).stderr["b"], errors, rtol=1e-5)


def test_errors_in_a_narrow_curved_valley():
    def valley(p, data):
        along = p["a"] - 20
        return -0.5 * (along**2 + 1e5 * (p["b"] - 30 - along - along**2) ** 2)

    model = numeric(valley, {"a": pmle.real(), "b": pmle.real()})
    fit = pmle.fit(model, {}, init={"a": 20.1, "b": 30.0})
    assert_allclose(flat(fit.stderr), [1, (1 + 1e-5) ** 0.5], rtol=1e-4)


@pytest.mark.parametrize(
    ("status", "names", "terms"),
    [
        ("boundary", ("b",), lambda a, b: normal_terms(U / 2, a, math.sqrt(1 + b))),
        ("unidentified", ("a", "b"), lambda a, b: normal_terms(U + 3, a * b, 1)),
        ("nonsmooth", ("a",), lambda a, b: -abs(U[:51] - a) / b - math.log(b)),
        ("unbounded", ("b",), lambda a, b: normal_terms(np.full(5, 3.0), a, b)),
        ("diverged", ("a",), lambda a, b: normal_terms(U, 0, b) - np.logaddexp(0, -a)),
    ],
)
def test_each_kind_of_verdict(status, names, terms):
    model = numeric(lambda p, _: terms(**p), {"a": pmle.real(), "b": pmle.positive()})
    fit = quiet_fit(model, {}, init={"a": 1.0, "b": 1.0}, starts=1)
    assert [(found.kind, found.parameters) for found in fit.findings] == [(status, names)]


def test_exceptions_are_steps_taken_back_and_are_quoted_at_an_edge():
    def narrow(p, x):
        if not 9000 < p["mean"] < 9100:
            raise RuntimeError("off the table")
        return normal_terms(x, **p)

    fit = pmle.fit(numeric(narrow), 9099 + U, init={"mean": 9001.0, "sd": 1.0})
    assert_allclose(flat(fit.stderr), ERRORS, rtol=1e-5)
    assert pmle.profile(pickle.loads(pickle.dumps(fit)), "sd").lower < U.std()
    fit = pmle.fit(numeric(narrow), 9101 + U, init={"mean": 9001.0, "sd": 1.0}, starts=1)
    assert fit.status == "boundary" and "RuntimeError: off the table" in fit.findings[-1].message
    with pytest.raises(pmle.ModelError, match=r"RuntimeError: off the table.*give an init"):
        pmle.fit(numeric(narrow), U)


@pytest.mark.parametrize(("noise", "status"), [(1e-6, "regular"), (0.1, "unfinished")])
def test_noise_is_said(noise, status):
    rng = np.random.default_rng(0)
    model = numeric(lambda p, x: normal_terms(x, **p).sum() + noise * rng.normal())
    fit = quiet_fit(model, U, init=INIT)
    assert fit.status == status and "noise of about" in fit.findings[-1].message
    assert_allclose(flat(fit.stderr), ERRORS if fit.converged else np.nan, rtol=1e-3)


def test_inference_against_closed_forms(tmp_path):
    fit, sd = pmle.fit(normal, {"x": U}, init=INIT), U.std()
    robust = np.array([U - U.mean(), ((U - U.mean()) ** 2 - sd**2) / (2 * sd)]) / 200
    assert_allclose(flat(pmle.wald(fit, robust=True).stderr), np.linalg.norm(robust, axis=1), 1e-4)
    # This function of the parameters is SciPy's too.
    ratio = optimize.brentq(lambda r: 200 * (np.log(r) + 1 / r - 1) - stats.chi2.ppf(0.95, 1), 1, 2)
    found = pmle.profile(fit, lambda p: special.erf(p["sd"]))
    assert_allclose(found.upper, special.erf(sd * ratio**0.5), rtol=1e-4)
    slope = 2 * np.exp(-(sd**2)) / np.sqrt(np.pi)
    assert_allclose(pmle.wald(fit, lambda p: math.erf(p["sd"])).stderr, slope * ERRORS[1], 1e-4)
    assert_allclose(
        flat(pmle.bootstrap(fit, n=40, cluster=np.arange(200)).stderr), ERRORS, rtol=0.4
    )
    fit.save(path := tmp_path / "fit.pmle")
    assert_allclose(flat(pmle.load(path, normal, {"x": U}).stderr), ERRORS, rtol=1e-5)


def test_groups_weights_labels_and_priors():
    data = {"x": U, "g": np.where(U > 0, "up", "down"), "w": 1e-6 * (1 + np.arange(200) % 3)}
    fits = pmle.fit_each(normal, data, by="g", init=INIT)
    assert_allclose(fits.params["mean"], [U[U < 0].mean(), U[U > 0].mean()], rtol=1e-6)
    fit = pmle.fit(normal, data, weights="w", weighting="frequency", init=INIT)
    assert_allclose(fit.params["mean"], np.average(U, weights=data["w"]), atol=1e-6)
    model = numeric(
        lambda p, d: normal_terms(d["x"], p["mean"] * (d["g"] == "up"), 1),
        {"mean": pmle.real(prior=dist.Normal(0, 1))},
        log_prior=lambda p: stats.norm.logpdf(p["mean"]),
    )
    fit, count = pmle.fit(model, data, init={"mean": 0.0}), (U > 0).sum() + 2
    assert_allclose(
        [*flat(fit.params), *flat(fit.stderr)], [U[U > 0].sum() / count, count**-0.5], 1e-5
    )


def test_a_changed_global_is_noticed():
    shift = [0.0]
    fit = pmle.fit(numeric(lambda p, x: normal_terms(x + shift[0], **p)), U, init=INIT)
    shift[0] = 1.0
    with pytest.raises(pmle.DataError, match="the model has changed"):
        pmle.profile(fit)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pmle.fit(pmle.log_joint(NORMAL)(lambda p, x: stats.norm.logpdf(x)), U), "numeric"),
        (lambda: pmle.fit(normal, {"x": U}, reml="mean"), 'reml.*derivatives="numeric"'),
        (lambda: numeric(print, {"b": pmle.linear("~ x")}), "allows no pmle.latent or pmle.linear"),
        (lambda: pmle.fit(normal, {"x": [1, np.nan, 2]}), "column 'x', row 1"),
        (lambda: pmle.fit(normal, {"y": U}), "'x'"),
        (lambda: pmle.fit(numeric(lambda p, x: x.__isub__(1)), U), "read-only"),
        (lambda: pmle.fit(numeric(lambda p, x: None), U), "must return log-density terms"),
        (lambda: pmle.fit(normal, {"x": U}, init=INIT).residuals(), '"numeric" hides'),
        (lambda: pmle.log_joint(NORMAL, derivatives="numerical"), "derivatives must be"),
    ],
)
def test_refusals(call, message):
    with pytest.raises((pmle.ModelError, pmle.DataError), match=message):
        call()
