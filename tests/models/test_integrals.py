"""Integrals and posteriors at given parameters, against brute force."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, special, stats

import pmle
from pmle import dist
from pmle.data.binding import Binding
from pmle.data.dataset import Dataset
from pmle.models.model import definition_of
from pmle.numerics.settings import pmle_settings

X, W = special.roots_hermitenorm(80)
W = W / W.sum()


@pmle.story({})
def urns(p, row):
    urn = row.latent("urn", dist.Categorical(jnp.full(11, 1 / 11)), per="game")
    row.draw("black", dist.Bernoulli(urn / 10))


def test_one_urn_and_many_draws():
    data = {"game": [7] * 11, "black": [1, 1, 1, 0, 0, 0, 0, 0, 0, 0, None]}
    assert_allclose(np.exp(urns.log_prob({}, data)) * special.comb(10, 3), [0.0827266], atol=1e-7)
    assert_allclose(urns.posterior({}, "urn", data).probs[:, 3], 0.293220, atol=1e-6)
    u = np.arange(11) / 10

    def following(black, white):
        return u @ (weights := u**black * (1 - u) ** white) / weights.sum()

    # A row's own cell is left out, and the rest of its group counts.
    expected = [following(2, 7)] * 3 + [following(3, 6)] * 7 + [0.333038]
    assert_allclose(urns.predict({}, "black", data), expected, atol=1e-6)
    fit = pmle.fit(urns, data)
    assert_allclose(fit.predict("black", {"game": [7, 8]}), [0.333038, 0.5], atol=1e-6)
    assert_allclose(fit.joint("urn", given={"game": 7}).prob(urn=3), 0.293220, atol=1e-6)
    assert_allclose(fit.joint("urn", "black").prob(urn=3, black=1), 0.3 / 11)


def test_nested_quadrature_over_many_chunks():
    @pmle.story({}, quadrature=15)
    def pupils(p, row):
        school = row.latent("a", dist.Normal(0.2, 1.0), per="school")
        effect = row.latent("b", dist.Normal(school, 0.7), per="class")
        row.draw("y", dist.Bernoulli(logit=effect))

    rng = np.random.default_rng(0)
    classes = rng.integers(0, 2000, 7000)
    y = rng.integers(0, 2, 7000)
    hits, misses = (np.bincount(classes, counts, 2000)[:, None, None] for counts in (y, 1 - y))
    chance = special.expit(0.2 + X[:, None] + 0.7 * X)
    given_school = (chance**hits * (1 - chance) ** misses) @ W
    expected = np.log(given_school.reshape(500, 4, -1).prod(axis=1) @ W)
    found = pupils.log_prob({}, {"school": classes // 4, "class": classes, "y": y})
    assert_allclose(found, expected[np.unique(classes // 4)], atol=1e-7)


def test_finite_latents_within_a_continuous_one():
    @pmle.story({})
    def regions(p, row):
        u = row.latent("u", dist.Normal(0.0, 1.5), per="region")
        there = row.latent("there", dist.Bernoulli(logit=u), per="site")
        row.draw("seen", dist.Bernoulli(0.4 * there))

    data = {"region": [0] * 6, "site": [0, 0, 1, 1, 1, 2], "seen": [0, 0, 1, 0, 1, 0]}
    psi = special.expit(1.5 * X)
    sites = np.array([psi * 0.36 + 1 - psi, psi * 0.16 * 0.6, psi * 0.6 + 1 - psi])
    weights = W * sites.prod(axis=0)
    assert_allclose(regions.log_prob({}, data), np.log(weights.sum()), atol=1e-6)
    fit = pmle.fit(regions, data)
    first = weights @ (psi * 0.36 / sites[0]) / weights.sum()
    probs = fit.posterior("there", {"region": [0, 0, 0, 1], "site": [0, 1, 8, 9]})
    assert_allclose(probs.probs[:, 1], [first, 1, weights @ psi / weights.sum(), 0.5], atol=1e-7)


def test_a_class_and_an_effect_in_each_row():
    @pmle.story({})
    def classes(p, row):
        k = row.latent("k", dist.Bernoulli(0.3))
        x = row.draw("x", dist.Normal(10.0 * k, 1.0))
        row.draw("y", dist.Normal(x, 3.0))

    y = np.array([-1.0, 5.0, 12.0])
    parts = np.array([0.7, 0.3]) * stats.norm.pdf(y[:, None], [0, 10], 10**0.5)
    assert_allclose(classes.log_prob({}, {"y": y}), np.log(parts.sum(axis=1)))
    posterior, probs = classes.posterior({}, "x", {"y": y}), parts / parts.sum(axis=1)[:, None]
    given = stats.norm(0.1 * y[:, None] + [0, 9], 0.9**0.5)
    assert_allclose(posterior.cdf(1.0), (probs * given.cdf(1.0)).sum(axis=1), atol=1e-8)


@pytest.mark.parametrize(
    ("family", "reference"),
    [
        (dist.Beta(2.0, 3.0), stats.beta(2, 3)),
        (dist.StudentT(4.0, 1.0, 0.5), stats.t(4, 1, 0.5)),
        (dist.Truncated(dist.Normal(0.0, 1.0), high=0.5), stats.truncnorm(-np.inf, 0.5)),
    ],
)
def test_latents_of_other_families(family, reference):
    story = pmle.story({})(lambda p, row: row.draw("y", dist.Normal(row.latent("u", family), 0.4)))
    expected = integrate.quad(
        lambda u: reference.pdf(u) * stats.norm.pdf(0.3, u, 0.4), *reference.support()
    )[0]
    assert_allclose(story.log_prob({}, {"y": [0.3]}), np.log(expected), atol=1e-6)


def test_a_dirichlet_latent():
    @pmle.story({})
    def words(p, row):
        topic = row.latent("topic", dist.Dirichlet(jnp.array([1.0, 2.0, 3.0])), per="text")
        row.draw("word", dist.Categorical(topic))

    found = words.log_prob({}, {"text": [0, 0, 0], "word": [0, 2, 2]})
    assert_allclose(found, np.log(1 / 6 * 3 / 7 * 4 / 8), atol=1e-6)


def test_a_second_peak_is_a_finding():
    @pmle.story({})
    def squared(p, row):
        row.draw("y", dist.Normal(row.latent("u", dist.Normal(0.2, 1.0)) ** 2, 0.02))

    fit = pmle.fit(squared, {"y": [4.0, 5.0]})
    assert any("more than one peak" in found.message for found in fit.findings)


def test_what_cannot_be_integrated_is_refused():
    @pmle.story({"mean": pmle.real()})
    def varying(p, row):
        u = row.latent("u", dist.Normal(p["mean"] * row["x"], 1.0), per="g")
        row.draw("y", dist.Poisson(log_rate=u))

    data = {"g": ["a", "b", "b"], "x": [1.0, 2.0, 3.0], "y": [1, 2, 3]}
    for attempt in (lambda: pmle.fit(varying, data), lambda: varying.sample({"mean": 1}, data)):
        with pytest.raises(pmle.DataError, match=r"cannot depend on 'x'.*row 2 is 'b'"):
            attempt()
    with pytest.raises(pmle.DataError, match="column 'g', row 1 is missing"):
        pmle.fit(varying, data | {"g": ["a", None, "b"]})
    with pytest.raises(pmle.ModelError, match="quadrature must be a whole number"):
        pmle.story({}, quadrature=0)

    @pmle.story({})
    def raters(p, row):
        a, b = (row.latent(per[0], dist.Bernoulli(0.5), per=per) for per in ("rater", "item"))
        row.draw("y", dist.Bernoulli(0.2 + 0.3 * (a + b)))

    with pytest.raises(pmle.ModelError, match="cannot be summed out together"):
        raters.log_prob({}, {"rater": [0, 0, 1, 1], "item": [0, 1, 0, 1], "y": [0, 1, 1, 0]})


def test_a_peak_is_found_after_an_overshoot():
    """The curvature starts negative, and a damped step lands where exp(u) is astronomical."""

    @pmle.story({})
    def counts(p, row):
        row.draw("y", dist.Poisson(row["size"] * jnp.exp(row.latent("u", dist.Laplace(0.0, 1.0)))))

    y, size = (grid.reshape(-1, 1) for grid in np.mgrid[:30, 1:9])
    u = np.linspace(-20, 6, 26_001)
    logs = stats.poisson.logpmf(y, size * np.exp(u)) + stats.laplace.logpdf(u)
    found = counts.log_prob({}, {"y": y[:, 0], "size": size[:, 0]})
    assert_allclose(found, special.logsumexp(logs, b=1e-3, axis=1), atol=1e-4)


def test_a_kink_in_a_latent_gets_no_verdict():
    @pmle.story({"mean": pmle.real(), "scale": pmle.positive(2)}, quadrature=15)
    def medians(p, row):
        u = row.latent("u", dist.Normal(p["mean"], p["scale"][0]), per="g")
        row.draw("y", dist.Laplace(u, p["scale"][1]))

    data = medians.sample({"mean": 1.0, "scale": [2.0, 1.0]}, {"g": np.arange(30) // 3})
    with pytest.warns(pmle.FitWarning, match="kink in a continuous latent"):
        assert pmle.fit(medians, data).status == "unfinished"


def test_a_fold_or_replicate_checks_the_integrals_of_its_own_units():
    @pmle.story({"mean": pmle.real()}, quadrature=5)
    def partly_kinked(p, row):
        u = row.latent("u", dist.Normal(p["mean"], 1.0), per="g")
        row.draw("y", dist.Normal(u, 1.0))
        row.add(-9.0 * row["kinked"] * jnp.abs(u))

    data = {"g": [0, 0, 1, 1], "kinked": [1.0, 1.0, 0.0, 0.0], "y": [0.1, -0.2, 0.5, 0.3]}
    with pmle_settings():
        rows = definition_of(partly_kinked).afresh().bind(Dataset(data), Binding()).rows
        for weights in np.eye(2):
            fold = rows.with_parts(rows.units().reweighted(weights), weights)
            assert fold.integral.is_kinked({"mean": np.zeros(())}) == (weights[0] == 1)


def test_a_skewed_effect_of_a_new_group_is_not_taken_as_normal_in_silence():
    @pmle.story({})
    def visits(p, row):
        clinic = row.latent("v", dist.Normal(0.0, 0.5), per="clinic")
        patient = row.latent("u", dist.Gamma(1.0, 1.0), per="patient")
        row.draw("y", dist.Poisson(patient * jnp.exp(clinic)))

    with pytest.warns(pmle.FitWarning, match="distribution of 'u' is replaced by a normal"):
        visits.predict({}, "y", {"clinic": [0, 0], "patient": [0, 1]})
