"""A log-joint's latents are integrated out as closed forms and dense algebra say."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, stats

import pmle
from pmle import dist
from pmle.latents.sparse import sparsity
from pmle.numerics.settings import pmle_settings
from tests.reference_tables import from_r


@pmle.log_joint({"step": pmle.positive(), "noise": pmle.positive(), "level": pmle.latent("year")})
def local_level(p, data):
    steps = dist.Normal(0.0, p["step"]).log_prob(jnp.diff(p["level"])).sum()
    flows = dist.Normal(p["level"][data.code("year")], p["noise"]).log_prob(data["flow"])
    return steps + flows.sum()


@functools.cache
def nile():
    """Cobb (1978)."""
    return pmle.fit(local_level, from_r("datasets", "Nile", "year=time flow=value"))


def test_a_local_level_agrees_with_rs_arima():
    fit = nile()
    assert (fit.status, fit.names, list(fit.params)) == ("regular", *[["step", "noise"]] * 2)
    assert_allclose([fit.log_likelihood, fit.log_prob(fit.data)], -632.545625, atol=1e-5)
    variances = pmle.wald(fit, lambda p: jnp.array([p["step"], p["noise"]]) ** 2)
    assert_allclose(variances.value, [1469.176, 15098.52], rtol=1e-5)
    assert_allclose(variances.stderr, [1280.375, 3145.548], rtol=1e-3)


def test_the_effects_are_the_normal_posterior_and_are_saved(tmp_path):
    nile().save(tmp_path / "nile.pmle")
    step, noise = nile().params.values()
    differences = np.diff(np.eye(100), axis=0)
    cov = np.linalg.inv(differences.T @ differences / step**2 + np.eye(100) / noise**2)
    for fit in nile(), pmle.load(tmp_path / "nile.pmle", local_level):
        level = fit.effects("level")
        assert level.names[0] == "level[1871]"
        assert_allclose(level.value, cov @ nile().data["flow"] / noise**2)
        assert_allclose(level.stderr**2, cov.diagonal())
        assert_allclose(level.cov, cov, atol=1e-8)


def test_links_that_a_branch_hides_at_the_start_are_found():
    """The second term is off where the search starts, and `shared` is linked to every latent."""
    counts = np.random.default_rng(0).poisson(12.0, 20)

    def log_density(u, shared, sd):
        pulls = jnp.where(u > 1, (u - jnp.roll(u, 7)) ** 2 * (u - 1) ** 3, 0.0)
        rows = dist.Poisson(jnp.exp(u + shared / 10)).log_prob(counts) - pulls
        return (rows + dist.Normal(0.0, sd).log_prob(u)).sum() - shared**2 / 2

    @pmle.log_joint({"sd": pmle.positive(), "u": pmle.latent(20), "shared": pmle.latent()})
    def branching(p, data):
        return log_density(p["u"], p["shared"], p["sd"])

    def loss(x):
        return -log_density(x[:-1], x[-1], 2.0)

    with pmle_settings():
        both, hessian = jax.jit(jax.value_and_grad(loss)), jax.jit(jax.hessian(loss))
        mode = optimize.minimize(both, np.full(21, 2.0), jac=True, hess=hessian, method="trust-ncg")
        expected = -mode.fun - np.linalg.slogdet(np.array(hessian(mode.x)) / (2 * np.pi))[1] / 2
    assert_allclose(branching.log_prob({"sd": 2.0}, {"count": counts}), expected, atol=1e-4)


def test_reml_and_a_variance_of_zero_give_least_squares():
    @pmle.log_joint(
        {"mean": pmle.real(), "sd": pmle.positive(), "noise": pmle.positive(), "z": pmle.latent(4)}
    )
    def one_way(p, data):
        rows = dist.Normal(p["mean"] + p["sd"] * p["z"][data["group"]], p["noise"])
        return rows.log_prob(data["y"]).sum() + dist.Normal(0.0, 1.0).log_prob(p["z"]).sum()

    y = np.array([1.0, 5.0, 2.0, 4.5, 0.0, 6.0, 3.5, 2.5])
    fit = pmle.fit(one_way, {"group": np.arange(8) // 2, "y": y}, reml="mean")
    assert (fit.status, fit.params["sd"]) == ("boundary", pytest.approx(0, abs=1e-6))
    assert_allclose([fit.params["mean"], fit.stderr["mean"]], [y.mean(), stats.sem(y)], rtol=1e-5)


@pytest.mark.parametrize(("size", "density", "dense"), [(1, 1, 0), (9, 0.5, 0), (700, 0.003, 2)])
def test_products_give_the_links_and_the_entries_of_any_matrix(size, density, dense):
    matrix = scipy.sparse.random_array((size, size), density=density, rng=0).tolil()
    matrix[:dense] = 1.0
    matrix = (matrix + matrix.T + scipy.sparse.eye_array(size)).tocsr()
    links = sparsity.find_links(matrix.__matmul__, size)
    assert_array_equal(links.toarray(), matrix.toarray() != 0)
    rows, columns = links.nonzero()
    colouring = sparsity.Colouring.of(rows, columns, size)
    assert len(colouring.places) < 25
    for colour, places in enumerate(colouring.places):
        read = (matrix @ colouring.seed(colour))[colouring.sources[places]]
        assert_array_equal(read, matrix.toarray()[rows[places], columns[places]])


def test_what_cannot_be_done_is_refused_by_name(monkeypatch):
    def fit(function, sign=-1, **options):
        model = pmle.log_joint({"sd": pmle.positive(), "u": pmle.latent(200)}, **options)
        return pmle.fit(model(lambda p, y: sign * (function(p["u"]) ** 2).sum() / p["sd"]), [0.0])

    monkeypatch.setattr(sparsity, "MOST_ENTRIES", 1000)
    refused = {
        r"u \(200\) cannot be integrated out: .* cumsum": lambda: fit(jnp.cumsum),
        "no smooth peak": lambda: fit(lambda u: u[1:]),
        "not its negative": lambda: fit(jnp.diff, sign=1),
        "log_prior reads the latent u": lambda: fit(jnp.abs, log_prior=lambda p: p["u"]),
        "row.latent": lambda: pmle.story({"u": pmle.latent()})(lambda p, row: None),
        "cannot be fixed": lambda: nile().model.fix({"level": 0.0}),
        "use fit.effects": lambda: pmle.wald(nile(), lambda p: p["level"][0]),
        "independent units": lambda: pmle.wald(nile(), robust=True),
        "weights multiply terms": lambda: pmle.fit(local_level, nile().data, weights="flow"),
        "no latent 'levels'": lambda: nile().effects("levels"),
    }
    for message, call in refused.items():
        with pytest.raises(pmle.ModelError, match=message):
            call()
