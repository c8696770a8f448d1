"""`Fit.log_density` against closed forms, and under a sampler."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from numpyro.infer import MCMC, NUTS
from scipy import optimize, special, stats

import pmle
from pmle import dist
from tests.helpers import quick_jit

rng = np.random.default_rng(0)
COUNTS = {"n": [3, 0, 5, 2, None], "face": [0, 2, 2, None, 1], "times": [1, 2, 1, 3, 2]}
RATE, FACES = stats.gamma(2 + 14, scale=1 / (0.5 + 7)), stats.dirichlet([2 + 1, 2 + 2, 2 + 3])


@pytest.fixture(autouse=True)
def x64():
    with jax.enable_x64():
        yield


@pmle.story(
    {
        "rate": pmle.positive(prior=dist.Gamma(2.0, 2.0)),
        "gain": pmle.positive(prior=dist.Gamma(3.0, 1.0)),
        "faces": pmle.simplex(3, prior=dist.Dirichlet(np.full(3, 2.0))),
    }
)
def tallies(p, row):
    row.draw("n", dist.Poisson(p["gain"] * p["rate"]))
    row.draw("face", dist.Categorical(p["faces"]))


@pytest.fixture(scope="module")
def conjugate():
    return pmle.fit(tallies.fix({"gain": 1.0}), COUNTS, weights="times")


def test_it_is_the_conjugate_posterior(conjugate):
    density, points = conjugate.log_density(), rng.normal(size=(6, 3))
    p = density.params(points)
    assert density.names == ["rate", "faces[0]", "faces[1]"] and (p["gain"] == 1).all()
    posterior = RATE.logpdf(p["rate"]) + FACES.logpdf(p["faces"].T)
    jacobian = np.log(p["rate"]) + np.log(p["faces"]).sum(axis=1)
    assert np.ptp(np.asarray(quick_jit(jax.vmap(density))(points)) - posterior - jacobian) < 1e-10

    plain = conjugate.log_density(jacobian=False)
    assert plain(plain.mode) == pytest.approx(conjugate.log_likelihood + conjugate.log_prior)
    assert_allclose(plain.params(plain.mode)["faces"], np.array([2, 3, 4]) / 9)
    assert_allclose(plain.cov, np.linalg.inv(-quick_jit(jax.hessian(plain))(plain.mode)), atol=1e-7)


def test_numpyros_nuts_draws_from_it():
    model = pmle.log_joint({"rate": pmle.positive(prior=dist.Gamma(2.0, 2.0))})(
        lambda p, counts: dist.Poisson(p["rate"]).log_prob(counts)
    )
    density = pmle.fit(model, [3, 0, 0, 5, 2, 2, 2]).log_density()
    kernel = NUTS(
        potential_fn=lambda z: -density(z),
        inverse_mass_matrix=density.cov,
        dense_mass=True,
        adapt_step_size=False,
        adapt_mass_matrix=False,
        step_size=0.7,
    )
    sampler = MCMC(kernel, num_warmup=0, num_samples=8000, progress_bar=False)
    # One compiled program is far quicker than NumPyro's many small ones.
    draws = quick_jit(
        lambda key: sampler.run(key, init_params=density.mode) or sampler.get_samples()
    )
    rates = density.params(np.asarray(draws(jax.random.key(0))))["rate"]
    assert stats.kstest(rates, RATE.cdf).statistic < 0.03


def test_a_finite_latent_is_summed_out():
    @pmle.story({"mu": pmle.ordered(2, init=[-1.0, 1.0])})
    def mixture(p, row):
        row.draw("y", dist.Normal(p["mu"][row.latent("z", dist.Bernoulli(0.3))], 1.0))

    y = rng.normal(size=3000) + 4 * (rng.random(3000) < 0.3)  # enough rows for several chunks

    def by_hand(z):
        terms = stats.norm.logpdf(y[:, None], [z[0], z[0] + np.exp(z[1])])
        return special.logsumexp(terms, axis=1, b=[0.7, 0.3]).sum() + z[1]

    density, z = pmle.fit(mixture, {"y": y}, starts=1).log_density(), np.array([0.5, 1.0])
    value, grad = quick_jit(jax.value_and_grad(density))(z)
    assert value == pytest.approx(by_hand(z), rel=1e-12)
    assert_allclose(grad, optimize.approx_fprime(z, by_hand, 1e-7), rtol=1e-5)


def test_crossed_effects_of_a_loaded_reml_fit_are_integrated_out_on_the_host(tmp_path):
    a, b = np.arange(30) % 6, np.arange(30) // 6
    y = rng.normal(size=6)[a] + 2 * rng.normal(size=5)[b] + 0.5 * rng.normal(size=30)
    model, data = pmle.regression(dist.Normal, "y", loc="~ (1|a) + (1|b)"), {"a": a, "b": b, "y": y}
    pmle.fit(model, data, reml="loc").save(tmp_path / "crossed.pmle")
    with pytest.raises(pmle.DataError, match="holds no training rows"):
        pmle.load(tmp_path / "crossed.pmle", model).log_density()
    density = pmle.load(tmp_path / "crossed.pmle", model, data).log_density(jacobian=False)

    def by_hand(z):
        alike = np.array([a == a[:, None], b == b[:, None], np.eye(30)])
        return stats.multivariate_normal.logpdf(y - z[0], cov=alike.T @ np.exp(2 * z[1:]))

    points = density.mode + 0.3 * rng.normal(size=(2, 4))
    for z, value, grad in zip(points, *jax.vmap(jax.value_and_grad(density))(points), strict=True):
        assert value == pytest.approx(by_hand(z), rel=1e-12)
        assert_allclose(grad, optimize.approx_fprime(z, by_hand, 1e-7), atol=1e-4)
    assert np.isnan(density(np.full(4, np.nan)))


def test_a_smooths_curve_is_integrated_out():
    x = np.linspace(0, 6, 40)
    model = pmle.regression(dist.Normal, "y", loc="~ s(x, k=5)")
    fit = pmle.fit(model, {"x": x, "y": np.sin(x) + 0.2 * rng.normal(size=40)})
    density = fit.log_density(jacobian=False)
    assert density(density.mode) == pytest.approx(fit.log_likelihood)
    curvature = -quick_jit(jax.hessian(density))(density.mode)
    assert_allclose(np.linalg.inv(curvature).diagonal(), density.cov.diagonal(), rtol=1e-3)


def test_an_estimate_on_an_edge_still_gives_a_sampler_a_start():
    fit = pmle.fit(pmle.iid(dist.Bernoulli), [0, 0, 0])
    with pytest.warns(pmle.FitWarning, match="no error for prob"):
        density = fit.log_density()
    assert density.cov == 1 and quick_jit(jax.grad(density))(density.mode) == pytest.approx(
        1, abs=1e-3
    )


def test_misuse_is_named(conjugate):
    density = conjugate.log_density()
    with pytest.raises(pmle.ModelError, match=r"3 coordinates \(rate, faces"):
        density(np.zeros(2))
    with pytest.raises(pmle.ModelError, match=r"jax\.vmap"):
        density(np.zeros((2, 3)))
    with pytest.raises(pmle.ModelError, match="needs a true likelihood"):
        pmle.fit(conjugate.model, COUNTS, weights="times", weighting="sampling").log_density()
    for call in (conjugate.log_density, lambda: density(np.zeros(3))):
        with jax.enable_x64(False), pytest.raises(pmle.ModelError, match="64-bit mode"):
            call()
