"""Fits with continuous and shared latents, against R's and against closed forms."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import pmle
from pmle import dist
from tests.helpers import named, reference
from tests.reference_models import assert_matches, eta


def herds(quadrature):
    @pmle.story({"beta": pmle.real(4), "sd": pmle.positive()}, quadrature=quadrature)
    def cbpp(p, row):
        u = row.latent("u", dist.Normal(0.0, p["sd"]), per="herd")
        logit = eta(p["beta"], row, "1 period=P2 period=P3 period=P4") + u
        row.draw("incidence", dist.Binomial(row["size"], logit=logit))

    return cbpp


@pytest.mark.parametrize(
    ("name", "quadrature", "told"),
    [("cbpp_glmm_laplace", 1, "Laplace"), ("cbpp_glmm_quadrature", None, "15-point")],
)
def test_cbpp(name, quadrature, told):
    case, data = reference(name)
    fit = pmle.fit(herds(quadrature), data.sample(frac=1, random_state=0))
    assert_matches(fit, case)
    assert told in fit.summary() and not fit.findings and fit.n_obs == 56


def test_sleepstudy():
    case, data = reference("sleepstudy_lmm")
    params = {"beta": pmle.real(2), "sd": pmle.positive(2), "sigma": pmle.positive()}

    @pmle.story(params | {"corr": pmle.interval(-1, 1)})
    def sleep(p, row):
        cov = jnp.outer(p["sd"], p["sd"]) * jnp.array([[1, p["corr"]], [p["corr"], 1]])
        b = row.latent("b", dist.MultivariateNormal(p["beta"], cov), per="subject")
        row.draw("reaction", dist.Normal(b[0] + b[1] * row["days"], p["sigma"]))

    fit = pmle.fit(sleep, data)
    assert_matches(fit, case)
    assert "exactly" in fit.summary()
    effects = fit.posterior("b", {"subject": ["S308", "S309", "S310", "new"]}).mean
    modes = [*case["extras"]["conditional_modes_S308_S309_S310"], [0, 0]]
    assert_allclose(effects - fit.params["beta"], modes, atol=1e-5)


def test_grouseticks():
    case, data = reference("grouseticks_glmm")

    @pmle.story({"beta": pmle.real(4), "sd": pmle.positive(3)})
    def grouse(p, row):
        log_rate = eta(p["beta"], row, "1 year=Y96 year=Y97 height")
        for k, per in enumerate([None, "brood", "location"]):
            log_rate += row.latent(f"u{k}", dist.Normal(0.0, p["sd"][k]), per=per)
        row.draw("ticks", dist.Poisson(log_rate=log_rate))

    fit = pmle.fit(grouse, data)
    assert_matches(fit, case)
    assert named(fit, "quadrature") == {"sd[0]", "sd[1]", "sd[2]"}


@pmle.story({"mean": pmle.real(), "between": pmle.positive(), "within": pmle.positive()})
def one_way(p, row):
    u = row.latent("u", dist.Normal(p["mean"], p["between"]), per="g")
    row.draw("y", dist.Normal(u, p["within"]))


def test_zero_variance():
    data = {"g": list("aaabbbccc"), "y": [1.0, 2, 3] * 3}
    fit = pmle.fit(one_way, data)
    assert fit.status == "boundary" and named(fit, "boundary") == {"between"}
    assert fit.params["between"] == 0 and np.isnan(fit.stderr["between"])
    found = fit.params["mean"], fit.stderr["mean"], fit.params["within"], fit.log_likelihood
    assert_allclose(found, [2, 0.272166, 0.816497, -10.945854], atol=1e-6)
    assert_allclose(fit.predict("y", {"g": ["a", "z"]}), 2)
    assert_allclose(fit.sample({"g": [1, 2]})["u"], 2)


@pytest.fixture(scope="module")
def ragged():
    rng = np.random.default_rng(0)
    g = rng.permutation(np.repeat(np.arange(30), rng.integers(1, 9, 30)))
    y = 5 + 2 * rng.standard_normal(30)[g] + rng.standard_normal(len(g))
    return pd.DataFrame({"g": [f"g{k:02}" for k in g], "y": y})


def group_terms(values, data):
    mean, between, within = values
    return np.array(
        [
            stats.multivariate_normal.logpdf(
                y, np.full(len(y), mean), between**2 + within**2 * np.eye(len(y))
            )
            for _, y in data.groupby("g")["y"]
        ]
    )


def test_inference_goes_by_unit(ragged):
    fit = pmle.fit(one_way, ragged)
    values = np.array(fit.to_dict()["value"])
    assert_allclose(fit.log_prob(ragged), group_terms(values, ragged), atol=1e-9)

    scores = optimize.approx_fprime(values, lambda v: group_terms(v, ragged), 1e-7)
    assert_allclose(scores.sum(axis=0), 0, atol=1e-4)
    sandwich = np.sqrt(np.diag(fit.cov @ scores.T @ scores @ fit.cov))
    for options in ({"robust": True}, {"cluster": "g"}):
        assert_allclose(pmle.wald(fit, **options).to_dict()["stderr"], sandwich, rtol=1e-5)
    with pytest.raises(pmle.DataError, match="cluster must not vary among rows that share"):
        pmle.wald(fit, cluster=np.arange(len(ragged)))

    # Resampling rows would give about half this error.
    assert_allclose(pmle.bootstrap(fit, "mean", n=200).stderr, sandwich[0], rtol=0.2)

    folds = pmle.cross_validate(one_way, ragged, folds=3)
    out = ragged["g"].isin(np.unique(ragged["g"])[folds.fold == 0])
    held = group_terms(pmle.fit(one_way, ragged[~out]).to_dict()["value"], ragged[out])
    assert_allclose(folds.log_prob[folds.fold == 0], held, atol=1e-6)

    twice = ragged["g"] < "g10"
    copied = pd.concat([ragged, ragged[twice].assign(g=lambda rows: rows["g"] + "'")])
    weighted = pmle.fit(one_way, ragged, weights=1 + twice)
    assert_allclose(weighted.log_likelihood, pmle.fit(one_way, copied).log_likelihood)
    assert weighted.n_obs == len(copied)
    with pytest.raises(pmle.DataError, match="weights must not vary among rows that share"):
        pmle.fit(one_way, ragged, weights=1 + np.arange(len(ragged)) % 2)

    # A seen group is predicted as seen, whatever the new rows hold, and a new one from the prior.
    (mean, between, within), outcomes = values, ragged["y"][ragged["g"] == "g03"]
    variance = 1 / (1 / between**2 + len(outcomes) / within**2)
    centre = [variance * (mean / between**2 + outcomes.sum() / within**2), mean]
    truth = stats.norm(centre, np.sqrt(np.array([variance, between**2]) + within**2))
    posterior = fit.posterior("y", {"g": ["g03", "new"], "y": [100.0, 100.0]})
    assert_allclose([posterior.mean, posterior.sd], [truth.mean(), truth.std()])
    assert_allclose(posterior.quantile(0.9), truth.ppf(0.9))
    assert_allclose(fit.posterior("u", ragged).mean[outcomes.index], centre[0])
    with pytest.raises(pmle.DataError, match="labels like 'g00'"):
        fit.predict("y", {"g": [3]})


def test_gamma_poisson_is_a_negative_binomial():
    @pmle.story({"rate": pmle.positive(), "size": pmle.positive()})
    def frailty(p, row):
        v = row.latent("v", dist.Gamma(p["size"], 1 / p["size"]))
        row.draw("y", dist.Poisson(p["rate"] * v))

    y = np.random.default_rng(0).negative_binomial(0.8, 0.2, 2000)
    fit, exact = pmle.fit(frailty, {"y": y}), pmle.fit(pmle.iid(dist.NegativeBinomial), y)
    rate, size = fit.params["rate"], fit.params["size"]
    truth = stats.nbinom.logpmf(y, size, size / (size + rate)).sum()
    assert_allclose([fit.log_likelihood, exact.log_likelihood], truth, rtol=0, atol=2e-6)
    assert_allclose(fit.cov, exact.cov, rtol=1e-5, atol=1e-8)
    assert fit.status == "regular" and not fit.findings

    counts = np.array([0, 3, 40])
    posterior = fit.posterior("v", {"y": counts})
    gamma = stats.gamma(size + counts, scale=1 / (size + rate))
    assert_allclose([posterior.mean, posterior.sd], [gamma.mean(), gamma.std()], rtol=1e-7)
    assert_allclose(posterior.cdf(gamma.ppf([[0.05], [0.7]])), [[0.05] * 3, [0.7] * 3], atol=2e-4)


def test_crossed_groupings():
    @pmle.story({"mean": pmle.real(), "sd": pmle.positive(3)})
    def crossed(p, row):
        a = row.latent("a", dist.Normal(0.0, p["sd"][0]), per="person")
        b = row.latent("b", dist.Normal(0.0, p["sd"][1]), per="item")
        row.draw("y", dist.Normal(p["mean"] + a + b, p["sd"][2]))

    rng = np.random.default_rng(0)
    person, item = rng.integers(0, 25, 120), rng.integers(0, 8, 120)
    data = crossed.sample({"mean": 1, "sd": [1, 2, 0.5]}, {"person": person, "item": item})

    def cov(sd, person, item):
        return sd[0] ** 2 * (person == person[:, None]) + sd[1] ** 2 * (item == item[:, None])

    def level(v):
        whole = cov(v[1:], person, item) + v[3] ** 2 * np.eye(120)
        return stats.multivariate_normal.logpdf(data["y"], np.full(120, v[0]), whole)

    fit = pmle.fit(crossed, data)
    v = np.array(fit.to_dict()["value"])
    assert_allclose(fit.log_likelihood, level(v), rtol=0, atol=1e-8)
    steps = 1e-3 * np.eye(4)
    bends = [
        [level(v + a + b) - level(v + a - b) - level(v - a + b) + level(v - a - b) for a in steps]
        for b in steps
    ]
    assert_allclose(np.diag(fit.cov), np.diag(np.linalg.inv(-np.array(bends) / 4e-6)), rtol=1e-4)

    new = {"person": np.array([0, 1, 99, 99]), "item": np.array([3, 50, 2, 51])}
    joint = cov(v[1:], np.append(person, new["person"]), np.append(item, new["item"]))
    joint += v[3] ** 2 * np.eye(124)
    gain = joint[120:, :120] @ np.linalg.inv(joint[:120, :120])
    posterior = fit.posterior("y", new)
    assert_allclose(posterior.mean, v[0] + gain @ (data["y"] - v[0]), atol=1e-8)
    assert_allclose(posterior.sd**2, np.diag(joint[120:, 120:] - gain @ joint[:120, 120:]))

    # A ring joins all its latents, but has a small factor. Random pairs have a dense one.
    ring = {"person": np.arange(6000) // 2, "item": (np.arange(6000) + 1) % 6000 // 2}
    terms = crossed.log_prob({"mean": 0, "sd": [1, 1, 1]}, ring | {"y": np.zeros(6000)})
    variances = 3 + 2 * np.cos(2 * np.pi * np.arange(6000) / 6000)
    assert_allclose(terms, [-np.log(2 * np.pi * variances).sum() / 2], rtol=1e-12)
    person, item = rng.integers(0, 15_000, (2, 300_000))
    with pytest.raises(pmle.ModelError, match=r"'a' \(15,000\).*limit is 120,000,000.*coarsen"):
        pmle.fit(crossed, {"person": person, "item": item, "y": np.cos(item + person)})


def test_occupancy_with_a_detection_effect():
    @pmle.story({"psi": pmle.unit_interval(), "mean": pmle.real(), "sd": pmle.positive()})
    def occupancy(p, row):
        there = row.latent("there", dist.Bernoulli(p["psi"]), per="site")
        u = row.latent("u", dist.Normal(p["mean"], p["sd"]), per="site")
        row.draw("seen", dist.Bernoulli(there / (1 + jnp.exp(-u))))

    truth = {"psi": 0.6, "mean": 0.3, "sd": 1.0}
    data = occupancy.sample(truth, {"site": np.repeat(np.arange(100), 10)}, seed=1)
    assert (np.ptp(data["u"].reshape(100, 10), axis=1) == 0).all()
    hits, (x, w) = data["seen"].reshape(100, 10).sum(axis=1), special.roots_hermitenorm(150)

    def joint(v):
        chance = special.expit(v[1] + v[2] * x)[:, None]
        there = v[0] * (w / w.sum()) @ (chance**hits * (1 - chance) ** (10 - hits))
        return there, there + (1 - v[0]) * (hits == 0)

    fit = pmle.fit(occupancy, data, starts=2)
    v = fit.to_dict()["value"]
    assert_allclose(fit.log_likelihood, np.log(joint(v)[1]).sum(), rtol=0, atol=2e-6)
    slopes = optimize.approx_fprime(v, lambda v: np.log(joint(v)[1]).sum())
    assert_allclose(slopes, 0, atol=1e-4)
    probs = fit.posterior("there", {"site": np.arange(101)}).probs[:, 1]
    assert_allclose(probs, [*np.divide(*joint(v)), v[0]], atol=1e-7)
