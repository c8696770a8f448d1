"""Estimates and errors against closed forms, over data scales from 1e-6 to 1e9."""

import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import pmle
from pmle import dist

seeded = settings(max_examples=25, derandomize=True, deadline=None, database=None)
rngs = st.integers(0, 2**31).map(np.random.default_rng)
scales = st.floats(-6, 9).map(lambda power: 10.0**power)
N = 40


def family(make, **params):
    return pmle.log_joint(params)(lambda p, x: make(**p).log_prob(x))


coin = family(dist.Bernoulli, prob=pmle.unit_interval())
smoothed_coin = family(dist.Bernoulli, prob=pmle.unit_interval(prior=dist.Beta(2, 3.5)))
die = family(dist.Categorical, probs=pmle.simplex(6))
smoothed_die = family(dist.Categorical, probs=pmle.simplex(6, prior=dist.Dirichlet([2.0] * 6)))
poisson = family(dist.Poisson, rate=pmle.positive())
exponential = family(dist.Exponential, rate=pmle.positive())
normal = family(dist.Normal, loc=pmle.real(), scale=pmle.positive())
vector = family(dist.MultivariateNormal, loc=pmle.real(3), cov=pmle.covariance(3))


@pmle.log_joint({"beta": pmle.real("X"), "sd": pmle.positive()})
def regression(p, data):
    return dist.Normal(data["X"] @ p["beta"], p["sd"]).log_prob(data["y"])


@pmle.log_joint(
    {"bias": pmle.unit_interval(), "dice": pmle.simplex(("coin", "roll"))},
    levels={"coin": ["T", "H"], "roll": range(1, 7)},
)
def two_dice(p, data):
    rolls = dist.Categorical(p["dice"][data.code("coin")]).log_prob(data.code("roll"))
    return dist.Bernoulli(p["bias"]).log_prob(data["coin"]) + rolls


def check(fit, rtol=1e-8, **truths):
    assert fit.status == "regular"
    for name, (value, error) in truths.items():
        assert_allclose(fit.params[name], value, rtol=rtol, err_msg=name)
        assert_allclose(fit.stderr[name], error, rtol=max(rtol, 1e-7), err_msg=name)


def shares(counts):
    total = np.sum(counts, axis=-1, keepdims=True)
    p = counts / total
    return p, np.sqrt(p * (1 - p) / total)


@seeded
@given(rngs, st.floats(0, 9))
def test_coins_and_dice(rng, power):
    counts = np.ceil(10**power * rng.random(6))
    for model, extra in (coin, [0, 0]), (smoothed_coin, [2.5, 1]):
        p, error = shares(counts[:2] + extra)
        check(pmle.fit(model, [0, 1], weights=counts[:2]), prob=(p[1], error[1]))
    for model, extra in (die, 0), (smoothed_die, 1):
        check(pmle.fit(model, np.arange(6), weights=counts), probs=shares(counts + extra))


def test_coin_then_die():
    counts = np.array([[4, 2, 2, 1, 2, 1], [1, 1, 1, 1, 1, 3]])
    rolls = np.repeat(np.tile(range(1, 7), 2), counts.ravel())
    fit = pmle.fit(two_dice, {"coin": ["T"] * 12 + ["H"] * 8, "roll": rolls})
    check(fit, bias=(0.4, (0.24 / 20) ** 0.5), dice=shares(counts))
    assert_allclose(fit.log_likelihood, -46.914748, atol=1e-6)
    assert (fit.names[0], fit.names[-1], fit.n_params) == ("bias", "dice[H,6]", 11)


@seeded
@given(rngs, scales)
def test_rates(rng, scale):
    y = rng.poisson(max(scale, 1.0), N)
    check(pmle.fit(poisson, y), rate=(y.mean(), (y.mean() / N) ** 0.5))
    x = rng.exponential(scale, N)
    check(pmle.fit(exponential, x), rate=(1 / x.mean(), 1 / x.mean() / N**0.5))


@seeded
@given(rngs, scales, st.sampled_from([1.0, -50.0, 1e4]))
def test_normal(rng, scale, shift):
    x = scale * rng.normal(shift, 1, N)
    sd = x.std()
    check(pmle.fit(normal, x), loc=(x.mean(), sd / N**0.5), scale=(sd, sd / (2 * N) ** 0.5))


@seeded
@given(rngs, scales, scales)
def test_multivariate_normal(rng, first, second):
    x = (rng.normal(3, 1, (N, 3)) @ rng.uniform(0.2, 1, (3, 3))) * [first, second, 1]
    cov = np.cov(x.T, ddof=0)
    errors = np.sqrt((cov**2 + np.outer(np.diag(cov), np.diag(cov))) / N)
    check(pmle.fit(vector, x), loc=(x.mean(axis=0), np.sqrt(np.diag(cov) / N)), cov=(cov, errors))


@seeded
@given(rngs, scales, scales)
def test_linear_regression(rng, x_scale, y_scale):
    X = np.column_stack([np.ones(N), rng.normal(5, 1, (N, 2))])
    y = X @ [4, -2, 3] + rng.normal(size=N)
    beta, (rss,), *_ = np.linalg.lstsq(X, y)
    sd, units = np.sqrt(rss / N), y_scale / np.array([1, x_scale, 1])
    check(
        pmle.fit(regression, {"X": X * [1, x_scale, 1], "y": y * y_scale}),
        beta=(beta * units, sd * np.sqrt(np.diag(np.linalg.inv(X.T @ X))) * units),
        sd=(sd * y_scale, sd * y_scale / (2 * N) ** 0.5),
    )


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.sgd(0.05),
        optax.sgd(50.0),
        optax.adam(0.1),
        optax.lbfgs(),
        optax.chain(pmle.trust_region()),
    ],
    ids=["sgd", "sgd-too-fast", "adam", "lbfgs", "trust-region-through-optax"],
)
def test_any_optax_transformation(optimizer):
    counts, x = np.array([2, 1, 1, 3, 1, 1]), np.array([1.0, 2, 4, 5])
    fit = pmle.fit(die, np.repeat(range(6), counts), optimizer=optimizer)
    check(fit, rtol=1e-6, probs=shares(counts))
    assert_allclose(fit.log_likelihood, -15.092890, atol=1e-6)
    fit = pmle.fit(normal, x, optimizer=optimizer)
    check(fit, rtol=1e-6, loc=(3, x.std() / 2), scale=(x.std(), x.std() / 8**0.5))


def test_sgd_is_textbook_gradient_ascent():
    with pytest.warns(pmle.FitWarning, match="max_steps"):
        fit = pmle.fit(poisson, [1, 2, 6], optimizer=optax.sgd(0.01), max_steps=2)
    z = 0.0
    for _ in range(2):
        z += 0.01 * (9 - 3 * np.exp(z))
    assert (fit.status, fit.steps, len(fit.trace)) == ("unfinished", 2, 3)
    assert_allclose(fit.params["rate"], np.exp(z), rtol=1e-12)
    assert np.isnan(fit.stderr["rate"])
