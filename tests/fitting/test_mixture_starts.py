"""Mixtures on raw units reach the optimum that a start at the truth reaches, with no help."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm
from numpy.testing import assert_allclose

import pmle
from pmle import dist

RNG = np.random.default_rng(1)
MEANS = np.array([5000, 5400, 5900, 6500])
PART = RNG.choice(4, 400, p=[0.4, 0.3, 0.2, 0.1])
X = RNG.normal(MEANS[PART], 100)


def check(model, data, truth):
    fit = pmle.fit(model, data)
    assert fit.status == "regular" and fit.n_agreed > 1
    best = pmle.fit(model, data, init=truth, starts=1)
    assert_allclose(fit.log_likelihood, best.log_likelihood, rtol=0, atol=1e-6)


@pytest.mark.parametrize("declare", [pmle.real, pmle.ordered])
def test_four_components(declare):
    @pmle.story({"w": pmle.simplex(4), "mean": declare(4), "sd": pmle.positive(4)})
    def mixture(p, row):
        k = row.latent("k", dist.Categorical(p["w"]))
        row.draw("x", dist.Normal(p["mean"][k], p["sd"][k]))

    check(mixture, X, {"mean": MEANS, "sd": 100})


def test_densities_added_by_hand_that_underflow_at_the_default_start():
    params = {name: pmle.real() for name in "ab"} | {name: pmle.positive() for name in "st"}

    @pmle.log_joint({"w": pmle.unit_interval(), **params})
    def mixture(p, x):
        first, second = norm.pdf(x, p["a"], p["s"]), norm.pdf(x, p["b"], p["t"])
        return jnp.log(p["w"] * first + (1 - p["w"]) * second)

    check(mixture, X[PART % 2 == 0], {"a": 5000, "b": 5900, "s": 100, "t": 100})


def test_mixture_of_regressions():
    @pmle.story({"w": pmle.unit_interval(), "b": pmle.real((2, 2)), "sd": pmle.positive()})
    def lines(p, row):
        b = p["b"][row.latent("k", dist.Bernoulli(p["w"]))]
        row.draw("y", dist.Normal(b[0] + b[1] * row["x"], p["sd"]))

    rng, truth = np.random.default_rng(0), {"w": 0.4, "b": [[500, -1], [300, 2]], "sd": 10}
    check(lines, lines.sample(truth, {"x": rng.uniform(0, 100, 200)}), truth)


def test_a_latent_count_that_scales_a_mean():
    @pmle.story({"chance": pmle.unit_interval(), "size": pmle.positive(), "sd": pmle.positive()})
    def quanta(p, row):
        count = row.latent("count", dist.Binomial(20, p["chance"]))
        row.draw("y", dist.Normal(p["size"] * count, p["sd"]))

    rng = np.random.default_rng(3)
    y = 7 * (rng.binomial(20, 0.2, 200) + 0.15 * rng.normal(size=200))
    assert_allclose(pmle.fit(quanta, {"y": y}).log_likelihood, -673.79, atol=0.01)
