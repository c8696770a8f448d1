"""Textbook answers, edges and limits, and the families of vectors."""

import itertools

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import pmle
from pmle import dist
from tests.helpers import Rayleigh

COV = np.array([[2.0, 0.6], [0.6, 1.0]])


def test_cats():
    cats, fair = dist.Categorical([0.5] + [0.1] * 5), dist.Categorical(np.full(6, 1 / 6))
    got = [cats.expect(lambda k: k + 1), fair.mean() + 1, cats.expect(lambda k: 2 ** (k + 1))]
    assert_allclose(got, [2.5, 3.5, 13.4])
    assert_allclose(cats.expect(lambda k: jnp.arange(1, 7)[k]), 2.5)
    got = [cats.entropy(), dist.kl(fair, cats), dist.kl(cats, fair)]
    assert_allclose(got, [1.497866, 0.242586, 0.293893], atol=1e-6)


def test_textbook_entropy_divergence_and_form():
    got = [
        dist.Bernoulli(0.3).entropy(),
        dist.Normal(0, 0.1).entropy(),
        dist.kl(dist.Gamma(2, 3), dist.Gamma(4, 1)),
    ]
    assert_allclose(got, [0.610864, -0.883647, 0.551742], atol=1e-6)
    assert_allclose(dist.Normal(1, 2).natural_params(), [1 / 4, -1 / 8])
    assert_allclose(dist.Normal(1, 2).sufficient_stats(3), [3, 9])
    assert not hasattr(dist.Cauchy(0, 1), "natural_params")


@pytest.mark.parametrize(
    ("make", "peer", "first", "second"),
    [
        (dist.Normal, stats.norm, (1, 2), (0, 3)),
        (dist.Laplace, stats.laplace, (1, 2), (0, 3)),
        (dist.Cauchy, stats.cauchy, (1, 2), (0, 3)),
        (dist.Logistic, stats.logistic, (1, 2), (0, 3)),
        (dist.Beta, stats.beta, (2, 2), (3, 1.5)),
        (dist.Exponential, lambda r: stats.expon(scale=1 / r), (2,), (3,)),
        (dist.InverseGamma, lambda a, s: stats.invgamma(a, scale=s), (3, 2), (2, 5)),
        (dist.Weibull, lambda k, s: stats.weibull_min(k, scale=s), (3, 2), (2, 5)),
        (dist.Poisson, stats.poisson, (2,), (3,)),
        (dist.Geometric, lambda p: stats.geom(p, loc=-1), (0.6,), (0.3,)),
    ],
)
def test_divergences(make, peer, first, second):
    p, q = peer(*first), peer(*second)
    method = "logpmf" if hasattr(p.dist, "pmf") else "logpdf"
    ends = {} if make is not dist.Laplace else {"lb": -200, "ub": 200}  # SciPy's log underflows
    truth = p.expect(lambda x: getattr(p, method)(x) - getattr(q, method)(x), **ends)
    assert_allclose(dist.kl(make(*first), make(*second)), truth, rtol=1e-6)


def test_divergence_across_supports():
    assert dist.kl(dist.Poisson(1), dist.Binomial(500, 0.002)) == np.inf
    assert_allclose(dist.kl(dist.Uniform(0, 1), dist.Exponential(2)), 1 - np.log(2))


def test_expect_meets_jumps_singularities_batches_and_jit():
    normals = dist.Normal([0.0, 1e3], [1.0, 1e-2])
    assert_allclose(
        normals.expect(lambda x: x > np.array([1.3, 1e3])), [stats.norm.sf(1.3), 0.5], rtol=1e-9
    )
    assert_allclose(dist.Beta(0.1, 0.1).expect(lambda x: x * x), 0.11 / 0.24, rtol=1e-9)
    slope = jax.jit(jax.grad(lambda rate: dist.Poisson(rate).expect(lambda k: k * k)))
    assert_allclose(slope(3.0), 7)
    assert_allclose(
        jax.grad(lambda s: dist.Gamma(2.5, s).quantile(0.9))(2.0), stats.gamma(2.5).ppf(0.9)
    )


def test_intervals():
    mp.mp.dps = 160
    ends = np.array([[20, 21], [-21, -20], [-1, 2], [0.3, 0.3 + 1e-9], [-np.inf, np.inf], [1, 1]])
    truth = [float(mp.log(mp.ncdf(b) - mp.ncdf(a))) for a, b in ends]
    assert_allclose(dist.Normal(0, 1).log_prob_between(*ends.T), truth, rtol=1e-10)
    assert_allclose(
        np.exp(dist.Poisson(3).log_prob_between(2, 4)), stats.poisson(3).pmf([2, 3, 4]).sum()
    )
    slopes = jax.jacrev(
        lambda a: dist.Gamma(a, 1.0).log_prob_between([0, 1, 0], [1, np.inf, np.inf])
    )(2.0)
    assert np.isfinite(slopes).all() and slopes[2] == 0


def test_score_at_a_weight_of_zero():
    def score(w):
        return dist.Mixture([1 - w, w], dist.Normal([0.0, 3.0], 1.0)).log_prob([0.0, 3.0]).sum()

    assert_allclose(jax.grad(score)(0.0), 88.028, atol=1e-3)


@pytest.mark.parametrize(
    ("make", "x", "slope"),
    [
        (dist.Bernoulli, 0, -1),
        (lambda p: dist.Binomial(3, 1 - p), 3, -3),
        (lambda p: dist.Categorical([p, 1 - p]), 1, -1),
        (lambda p: dist.Multinomial([p, 1 - p]), [0, 4], -4),
        (lambda p: dist.Geometric(1 - p), 0, -1),
        (dist.Poisson, 0, -1),
        (lambda p: dist.NegativeBinomial(p, 2.0), 0, -1),
        (lambda p: dist.ZeroInflated(p, dist.Poisson(1.0)), 0, np.e - 1),
        (lambda p: dist.Mixture([0.5, 0.5], [dist.Uniform(0, 1 + p), dist.Uniform(0, 4)]), 3, 0),
    ],
)
def test_gradients_on_an_edge(make, x, slope):
    assert_allclose(jax.grad(lambda p: make(p).log_prob(x))(0.0), slope)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: dist.Normal(0, [1, -2]), r"scale is -2 at \[1\]"),
        (lambda: dist.Categorical([0.5, 0.6]), "sum to 1"),
        (lambda: dist.Bernoulli(0.5, logit=0), "exactly one"),
        (lambda: dist.Binomial(2.5, 0.5), "whole"),
        (lambda: dist.Uniform(2, 1), "below"),
        (lambda: dist.Normal([0, 0, 0], [1, 1]), "broadcast"),
        (lambda: dist.MultivariateNormal([0, 0], [[1, 2], [2, 1]]), "definite"),
        (lambda: dist.OrderedLogistic(0, [1, 0]), "increasing"),
        (lambda: dist.Mixture([0.5, 0.5], dist.Normal([0, 1, 2], 1)), "3 components"),
    ],
)
def test_arguments_out_of_range(make, message):
    with pytest.raises(pmle.ModelError, match=message):
        make()


def test_a_wrong_keyword_is_answered_with_the_right_ones():
    with pytest.raises(TypeError, match=r"Gamma has no argument 'rate'.*'shape', 'scale'"):
        dist.Gamma(2.0, rate=1.0)


def test_a_subclass_may_call_an_argument_family():
    class Shifted(dist.Distribution):
        ranges = {"family": None, "by": dist.Normal.ranges["loc"]}

        def __init__(self, family, by=0.0):
            super().__init__(family=family, by=by)

    assert Shifted(family=dist.Normal(0.0, 2.0), by=1.0).family.scale == 2.0


def test_arguments_are_kept_as_given():
    with jax.enable_x64(False):
        prior = dist.Normal(0.1, 1e-9)
        assert prior.log_prob(0.1).dtype == np.float32
    assert prior.loc == 0.1 and prior.log_prob(0.1).dtype == np.float64
    with pytest.raises(AttributeError):
        prior.loc = 0


@pytest.mark.parametrize(
    ("family", "peer", "x"),
    [
        (dist.MultivariateNormal([1, 2], COV), stats.multivariate_normal([1, 2], COV), [0.5, 30]),
        (dist.Dirichlet([2, 2, 0.5]), stats.dirichlet([2, 2, 0.5]), [0.3, 0.7, 1e-100]),
        (dist.Multinomial([0.2, 0.3, 0.5], n=9), stats.multinomial(9, [0.2, 0.3, 0.5]), [0, 4, 5]),
    ],
    ids=["normal", "dirichlet", "multinomial"],
)
def test_vector_families(family, peer, x):
    truth = peer.logpmf(x) if family.discrete else peer.logpdf(x)
    assert_allclose([family.log_prob(x), family.entropy()], [truth, peer.entropy()], rtol=1e-10)
    rebuilt = family.natural_params() @ family.sufficient_stats(x) - family.log_normalizer()
    assert_allclose(rebuilt + family.log_base_measure(x), truth, rtol=1e-10)
    draws = family.sample(jax.random.key(0), (40_000,))
    assert_allclose([draws.mean(0), draws.var(0)], [family.mean(), family.variance()], rtol=0.04)
    assert_allclose(dist.kl(family, family), 0, atol=1e-12)

    arrays = family._as_arrays()
    leaves, shape = jax.tree.flatten(arrays)
    moved = jax.tree.unflatten(
        shape, [leaves[0] * 0 + jnp.arange(len(x)) - (len(x) - 1) / 2, *(0 * a for a in leaves[1:])]
    )
    _, (natural, normalizer) = jax.jvp(
        lambda f: (f.natural_params(), f.log_normalizer()), (arrays,), (moved,)
    )
    assert_allclose(family.sufficient_stats(draws).mean(0) @ natural, normalizer, atol=0.15)


def test_vector_hessians():
    def exact(a, b):
        return (a - 1) * mp.log(0.3) + (b - 1) * mp.log(0.7) - mp.log(mp.beta(a, b))

    truth = [[float(mp.diff(exact, (2, 2), (2 - i - j, i + j))) for j in (0, 1)] for i in (0, 1)]
    got = jax.hessian(lambda alpha: dist.Dirichlet(alpha).log_prob([0.3, 0.7]))(
        np.array([2.0, 2.0])
    )
    assert_allclose(got, truth, rtol=1e-10)
    got = jax.hessian(lambda loc: dist.MultivariateNormal(loc, COV).log_prob([1, 3]))(np.zeros(2))
    assert_allclose(got, -np.linalg.inv(COV), rtol=1e-10)


def test_a_users_family_gets_the_rest():
    custom, peer = Rayleigh(2.0), stats.rayleigh(scale=2)
    got = [custom.quantile(0.3), custom.log_cdf(1), custom.mean(), custom.log_prob(-1)]
    assert_allclose(got, [peer.ppf(0.3), peer.logcdf(1), peer.mean(), -np.inf])
    with pytest.raises(pmle.ModelError, match="Rayleigh's scale"):
        Rayleigh(-1)


def test_hidden_markov_against_enumeration():
    initial, move = np.array([0.6, 0.4, 0]), np.array([[0.7, 0.3, 0], [0, 0.5, 0.5], [0.2, 0, 0.8]])
    rates, x = np.array([1.0, 4, 9]), np.array([0, 5, np.nan, 8, 2])
    chain = dist.HiddenMarkov(initial, move, dist.Poisson(rates))
    paths = np.array(list(itertools.product(range(3), repeat=5)))
    joint = initial[paths[:, 0]] * move[paths[:, :-1], paths[:, 1:]].prod(axis=1)
    joint *= np.nanprod(stats.poisson.pmf(x, rates[paths]), axis=1)
    assert_allclose(chain.log_prob([x, x]), np.log(joint.sum()))
    assert_allclose(
        chain.smooth(x), np.tensordot(joint, np.eye(3)[paths], 1) / joint.sum(), atol=1e-14
    )
    assert list(chain.decode(x)) == list(paths[joint.argmax()])
    timed = dist.HiddenMarkov(
        initial, np.tile(move, (4, 1, 1)), dist.Poisson(np.tile(rates, (5, 1)))
    )
    assert_allclose(timed.log_prob(x), np.log(joint.sum()))

    long = chain.sample(jax.random.key(0), (100_000,))
    stationary = np.linalg.matrix_power(move, 500)[0]
    assert_allclose(long.mean(), stationary @ rates, rtol=0.02)
    slope = jax.grad(lambda m: dist.HiddenMarkov(initial, m, dist.Poisson(rates)).log_prob(long))(
        move
    )
    assert_allclose((slope * move).sum(), 99_999)  # the expected counts of all transitions
