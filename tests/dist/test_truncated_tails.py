"""Truncation so far in a tail that a difference of log probabilities has no digits left."""

import functools

import jax
import mpmath as mp
import numpy as np
import pytest
from numpy import inf
from numpy.testing import assert_allclose
from scipy.special import log_softmax

import pmle
from pmle import dist
from tests.dist.test_harness import exact_derivatives
from tests.helpers import Rayleigh


class Halving(dist.Distribution):
    """A count with no exponential form."""

    support = dist.Support(0, discrete=True)

    def log_prob(self, x):
        return -(x + 1) * np.log(2)

    def log_sf(self, x):
        return self.log_prob(x)


def normal_mass(a, b, loc, scale):
    a, b = (a - loc) / scale, (b - loc) / scale
    return mp.ncdf(-a) - mp.ncdf(-b) if a > 0 else mp.ncdf(b) - mp.ncdf(a)


def poisson(k, log_rate):
    return mp.exp(k * log_rate) / mp.factorial(k)


def poisson_mass(a, b, log_rate):
    return mp.fsum(poisson(a + j, log_rate) for j in range(int(min(b - a, 60)) + 1))


def check(evaluate, truth, rows):
    """A value and two derivatives at rows of (low, high, x, *arguments), all of them traced."""

    def slopes(*inputs):
        value, gradient = jax.value_and_grad(evaluate)(*inputs)
        return gradient, (value, gradient)

    rows = np.array(rows, dtype=float)
    run = jax.jit(jax.vmap(jax.jacfwd(slopes, has_aux=True)))
    hessians, (values, gradients) = run(rows[:, 3:], *rows[:, :3].T)
    for i, (low, high, x, *arguments) in enumerate(rows):
        with mp.workdps(120):
            exact = functools.partial(truth, mp.mpf(low), mp.mpf(high))
            value, gradient, hessian = exact_derivatives(exact, x, arguments)
        size, where = np.abs(arguments), str(rows[i])
        assert_allclose(values[i], value, rtol=1e-10, atol=1e-10, err_msg=where)
        for got, want in (
            (gradients[i] * size, gradient * size),
            (hessians[i] * np.outer(size, size), hessian * np.outer(size, size)),
        ):
            floor = 1e-7 * np.abs(gradient * size).max()
            assert_allclose(got, want, rtol=1e-7, atol=floor, err_msg=where)


def test_normal_in_either_tail_with_one_end_or_two():
    ridge = [(0, inf, 0.3, -(10.0**k), 10 ** (k / 2)) for k in (1, 3, 5, 5.5, 6, 8, 12, 20)]
    others = [
        (1, inf, 1 + 3e-9, -1e9, 1),
        (-inf, 2, 2 - 3e-5, 1e5, 1),
        (0, 1, 0.3, 1e12, 1e6),
        (0, 1, 0.3, -1e12, 1e8),
        (-1e9, 1e9, 1, 0.5, 2),
    ]
    check(
        lambda p, low, high, x: dist.Truncated(dist.Normal(*p), low, high).log_prob(x),
        lambda low, high, x, *p: mp.log(mp.npdf(x, *p) / normal_mass(low, high, *p)),
        ridge + others,
    )


def test_derivatives_of_a_tail():
    check(
        lambda p, low, _, x: dist.Truncated(Rayleigh(*p), low).log_cdf(x),
        lambda low, _, x, scale: mp.log(-mp.expm1((low**2 - x**2) / (2 * scale**2))),
        [(low, inf, low + 3 / low, 2) for low in (1, 1e2, 1e3, 1e6)],
    )


def test_poisson_derivatives():
    rows = [(0, 50, 49, log_rate) for log_rate in (5, 11, 13, 20, 60, 800)]
    rows += [(0, 2, 1, 13), (0, 1, 0, 40), (5, inf, 6, -1e6), (1e9, inf, 1e9 + 1, 1)]
    check(
        lambda p, low, high, x: dist.Truncated(dist.Poisson(log_rate=p[0]), low, high).log_prob(x),
        lambda low, high, x, p: mp.log(poisson(x, p) / poisson_mass(low, high, p)),
        rows,
    )


@pytest.mark.parametrize(
    ("base", "low", "log_weight"),
    [
        (dist.Geometric(1e-6), 1e15, lambda k: k * mp.log1p(-1e-6)),
        (dist.Binomial(1e9, logit=2.0), 4e8, lambda k: mp.log(mp.binomial(1e9, k)) + 2 * k),
        (
            dist.NegativeBinomial(2.0, 3.0),
            1e12,
            lambda k: mp.log((k + 1) * (k + 2)) + k * mp.log(mp.mpf(2) / 5),
        ),
        (
            dist.ZeroInflated(0.3, dist.Poisson(1e20)),
            1,
            lambda k: k * mp.log(1e20) - mp.loggamma(k + 1),
        ),
    ],
    ids=["Geometric", "Binomial", "NegativeBinomial", "ZeroInflated"],
)
def test_counts(base, low, log_weight):
    k = low + np.arange(41.0)
    with mp.workdps(60):
        logs = [log_weight(mp.mpf(x)) for x in k]
        want = log_softmax([float(value - logs[0]) for value in logs])
    assert_allclose(dist.Truncated(base, low, k[-1]).log_prob(k), want, rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize(
    ("base", "low", "high", "x", "log_tail"),
    [
        (dist.Exponential(2.0), 1e12, None, 1e12 + 1, lambda x: -2 * x),
        (dist.Gamma(2.0, 1.0), 1e12, None, 1e12 + 1, lambda x: mp.log1p(x) - x),
        (dist.Weibull(3.0, 1.0), 1e4, None, 1e4 + 1e-8, lambda x: -(x**3)),
        (dist.Gumbel(30.0, 1.0), None, 0.0, -1e-13, lambda x: -mp.exp(30 - x)),
        (
            dist.LogNormal(-2e12, 1e6),
            1.0,
            None,
            7.0,
            lambda x: mp.log(mp.ncdf(-(mp.log(x) + 2e12) / 1e6)),
        ),
        (
            dist.Mixture([0.3, 0.7], dist.Exponential([2.0, 1.0])),
            1e12,
            None,
            1e12 + 1,
            lambda x: mp.log(0.3 * mp.exp(-2 * x) + 0.7 * mp.exp(-x)),
        ),
    ],
    ids=["Exponential", "Gamma", "Weibull", "Gumbel", "LogNormal", "Mixture"],
)
def test_densities(base, low, high, x, log_tail):
    with mp.workdps(60):
        tail = log_tail(mp.mpf(x)) - log_tail(mp.mpf(high if low is None else low))
        want = tail + mp.log(abs(mp.diff(log_tail, x)))
    assert_allclose(dist.Truncated(base, low, high).log_prob(x), float(want), rtol=1e-10)


def test_a_mixture_with_mass_at_both_ends():
    apart = dist.Mixture([0.3, 0.7], dist.Normal([-2e6, 2e6], 1e3))
    with mp.workdps(60):
        density = 0.3 * mp.npdf(0.9, -2e6, 1e3) + 0.7 * mp.npdf(0.9, 2e6, 1e3)
        want = mp.log(density / normal_mass(mp.mpf(-1), mp.mpf(1), 2e6, 1e3))
    assert_allclose(dist.Truncated(apart, -1, 1).log_prob(0.9), float(want), rtol=1e-9)


def test_intervals_of_a_count():
    family = dist.Truncated(dist.Geometric(0.5), 1e15)
    starts, stops = 1e15 + np.array([-3, 1.5, 4, 4]), 1e15 + np.array([0, 3.5, inf, 3])
    found = family.log_prob_between(starts, stops)
    assert_allclose(np.exp(found), [1 / 2, 3 / 16, 1 / 16, 0], rtol=1e-10)


def test_edges_and_quantiles_of_a_density():
    family = dist.Truncated(dist.Normal(-1e9, 1.0), 0.0)
    x = np.array([-inf, -5, 0, 2e-9, 1e200, inf, np.nan])
    assert_allclose(family.log_sf(x), [0, 0, 0, -2, -inf, -inf, np.nan], rtol=1e-10)
    assert_allclose(family.quantile(0.5), np.log(2) / 1e9, rtol=1e-10)


def test_lost_digits_give_nan():
    family = dist.Truncated(Halving(), np.array([1e3, 1e15]))
    assert_allclose(family.log_prob(family.low), [-np.log(2), np.nan], rtol=1e-10)
    assert_allclose(family.quantile(0.6), [1e3 + 1, np.nan])


def test_float32():
    with jax.enable_x64(False):
        found = dist.Truncated(dist.Normal(-1e8, 1.0), 0.0).log_prob(2e-8)
    assert_allclose(found, np.log(1e8) - 2, rtol=1e-6)


def test_a_normal_fitted_to_exponential_data_diverges_below_its_limit():
    y = np.random.default_rng(1).gamma(0.85, 2.0, 200)

    @pmle.log_joint({"loc": pmle.real(), "scale": pmle.positive()})
    def model(p, y):
        return dist.Truncated(dist.Normal(p["loc"], p["scale"]), 0.0).log_prob(y)

    with pytest.warns(pmle.FitWarning):
        fit = pmle.fit(model, y, starts=1)
    assert fit.status == "diverged"
    limit = -len(y) * (np.log(y.mean()) + 1)
    assert limit - 1e-4 < fit.log_likelihood <= limit
