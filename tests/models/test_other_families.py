"""NumPyro's families and a user's own get the same care as pmle's."""

import pickle

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as nd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import pmle
from pmle import dist
from tests.pipeline_models import summary

rng = np.random.default_rng(0)
X = rng.normal(size=100)
GRADE = np.digitize(2 * X + rng.logistic(size=100), [-1, 1])


def ordinal(family, **options):
    return pmle.story({"b": pmle.real(), "cuts": pmle.ordered(2)}, **options)(
        lambda p, row: row.draw("y", family(p["b"] * row["x"], p["cuts"]))
    )


def test_an_ordinal_outcome_needs_its_order_and_is_recoded():
    words = ["low", "mid", "high"]
    with pytest.raises(pmle.ModelError, match="needs the order of its levels"):
        pmle.fit(ordinal(nd.OrderedLogistic), {"x": X, "y": np.array(words)[GRADE]})
    expected = summary(pmle.fit(ordinal(dist.OrderedLogistic), {"x": X, "y": GRADE}))
    for levels in (words, [1, 2, 3]):
        model = ordinal(nd.OrderedLogistic, levels={"y": levels})
        fit = pmle.fit(model, {"x": X, "y": np.array(levels)[GRADE]})
        assert_allclose(summary(fit), expected, rtol=1e-6)


def test_a_binary_text_outcome_needs_its_order():
    coin = pmle.story({"p": pmle.unit_interval()})(lambda p, r: r.draw("y", nd.Bernoulli(p["p"])))
    with pytest.raises(pmle.ModelError, match="needs the order of its levels"):
        pmle.fit(coin, {"y": ["alive", "dead", "dead"]})


def test_a_mixture_gets_several_starts():
    @pmle.story({"w": pmle.simplex(2), "mu": pmle.real(2)})
    def blend(p, row):
        row.draw("y", nd.MixtureSameFamily(nd.Categorical(p["w"]), nd.Normal(p["mu"], 1.0)))

    fit = pmle.fit(blend, {"y": [-0.5, 0.5, 19, 20, 21]})
    assert fit.n_starts > 1
    assert_allclose(np.sort(fit.params["mu"]), [0, 20], atol=1e-6)


def mean_with(declaration):
    return pmle.story({"mu": declaration})(lambda p, row: row.draw("y", dist.Normal(p["mu"], 1.0)))


def test_a_prior_holds_within_its_support():
    prior = nd.Exponential(1.0, validate_args=False)
    fit = pmle.fit(mean_with(pmle.real(prior=prior, init=1.0)), {"y": [-1.0, -2.0]})
    assert fit.status == "boundary" and 0 <= fit.params["mu"] < 1e-6


def test_the_evidence_renormalises_a_prior_to_its_range():
    fits = [
        pmle.fit(mean_with(pmle.positive(prior=family(0.0, 5.0))), {"y": [6.0, 8.0]})
        for family in (nd.Normal, dist.Normal)
    ]
    assert_allclose(*map(pmle.log_evidence, fits))


def test_any_object_with_a_log_prob_serves():
    class Plain:
        def __init__(self, rate):
            self.log_prob = lambda x: jnp.log(rate) - rate * x
            self.log_sf = lambda x: -rate * x

    @pmle.story({"rate": pmle.positive()})
    def waits(p, row):
        row.draw("t", Plain(p["rate"]), right_censored="open")

    fit = pmle.fit(waits, {"t": [1.0, 3.0], "open": [0, 1]})
    assert_allclose(fit.params["rate"], 0.25)
    with pytest.raises(pmle.ModelError, match="Plain has no sample method"):
        fit.sample({"open": [0]})


def test_a_family_of_ones_own_pickles_predicts_and_samples():
    class Rayleigh(dist.Distribution):
        ranges = {"scale": dist.Support(0, open=True)}
        support = dist.Support(0, open=True)

        def log_prob(self, x):
            return jnp.log(x / self.scale**2) - (x / self.scale) ** 2 / 2

        def log_sf(self, x):
            return -((x / self.scale) ** 2) / 2

    fit = pmle.fit(pickle.loads(pickle.dumps(pmle.iid(Rayleigh))), [1.0, 1.0, 2.0])
    truth, posterior = stats.rayleigh(scale=1), fit.posterior("x", {})
    assert_allclose([*posterior.mean, *posterior.quantile(0.9)], [truth.mean(), truth.ppf(0.9)])
    assert stats.kstest(fit.sample(500)["x"], truth.cdf).pvalue > 0.01
    with pytest.raises(pmle.DataError, match=r"row 1 is -1\.0, which is outside the support"):
        pmle.fit(fit.model, [1.0, -1.0])
