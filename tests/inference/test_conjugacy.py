import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, stats

import pmle
from pmle import dist

ROWS = [[1, 0, 3], [2, 2, 0], [0, 0, 1], [4, 1, 1]]
PAIRS = [
    (dist.Beta(2, 3), dist.Bernoulli, [1, 0, 0, 1], {}),
    (dist.Beta(2, 3), dist.Binomial, [1, 0, 5, 2], {"n": 5}),
    (dist.Dirichlet([1, 2, 3]), dist.Categorical, [0, 2, 2, 1], {}),
    (dist.Dirichlet([1, 2, 3]), dist.Multinomial, ROWS, {}),
    (dist.Gamma(2, 3), dist.Poisson, [0, 4, 2, 7], {}),
    (dist.Gamma(2, 3), dist.Exponential, [0.3, 1.2, 0.1, 2], {}),
    (dist.Normal(1, 2), dist.Normal, [0.3, 1.2, -4, 2], {"scale": 1.5}),
]


def test_textbook_evidence():
    coin = pmle.conjugate(dist.Beta(2, 2), dist.Bernoulli, [1] * 3 + [0] * 7)
    assert_allclose(
        [coin.posterior.a, coin.posterior.b, coin.log_evidence], [5, 9, -6.977748], atol=1e-6
    )
    die = pmle.conjugate(dist.Dirichlet([2] * 6), dist.Categorical, [0, 0, 1, 2, 3, 3, 3, 4, 5])
    assert_allclose(die.log_evidence, -17.090907, atol=1e-6)


@pytest.mark.parametrize(("prior", "family", "data", "known"), PAIRS)
def test_two_steps_equal_one(prior, family, data, known):
    whole = pmle.conjugate(prior, family, data, **known)
    first = pmle.conjugate(prior, family, data[:3], **known)
    second = pmle.conjugate(first.posterior, family, data[3:], **known)
    assert_allclose(jax.tree.leaves(second.posterior), jax.tree.leaves(whole.posterior))
    assert_allclose(first.log_evidence + second.log_evidence, whole.log_evidence)
    with jax.enable_x64():
        assert_allclose(first.predictive.log_prob(data[3]), second.log_evidence)
    assert abs(pmle.conjugate(prior, family, [], **known).log_evidence) < 1e-14


def test_the_update_prints_plain_numbers():
    update = pmle.conjugate(dist.Normal(0, 4), dist.Normal, [], scale=3.0)
    assert "Predictive: Normal(loc=0.0, scale=5.0)" in str(update)


def test_evidence_against_quadrature():
    x = [0.3, 1.2, 0.1, 2]
    truth, _ = integrate.quad(
        lambda r: stats.gamma.pdf(r, 2, scale=3) * r**4 * np.exp(-r * sum(x)), 0, 50
    )
    assert_allclose(
        pmle.conjugate(dist.Gamma(2, 3), dist.Exponential, x).log_evidence, np.log(truth)
    )


def test_errors():
    with pytest.raises(pmle.ModelError, match="Beta with Bernoulli"):
        pmle.conjugate(dist.Beta(1, 1), dist.Poisson, [1])
    with pytest.raises(pmle.ModelError, match="scale="):
        pmle.conjugate(dist.Normal(0, 1), dist.Normal, [1])
    with pytest.raises(pmle.DataError, match="row 1 is 2"):
        pmle.conjugate(dist.Beta(1, 1), dist.Bernoulli, [1, 2])
