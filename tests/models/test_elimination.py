"""Summing out equals brute force; and networks, vectors, sequences and sparse rows at scale."""

import itertools

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose
from scipy import stats

import pmle
from pmle import dist


@pytest.mark.parametrize("seed", range(6))
def test_random_networks_with_missing_cells(seed):
    rng = np.random.default_rng(seed)
    sizes = rng.integers(2, 4, 5)
    parents = [np.flatnonzero(rng.random(k) < 0.6) for k in range(5)]
    hidden = rng.random(5) < [0.3, 0.3, 0.3, 0.3, 0]
    tables = {f"t{k}": rng.dirichlet(np.ones(sizes[k]), tuple(sizes[parents[k]])) for k in range(5)}

    @pmle.story({name: pmle.simplex(table.shape) for name, table in tables.items()})
    def network(p, row):
        values = []
        for k in range(5):
            family = dist.Categorical(p[f"t{k}"][tuple(values[j] for j in parents[k])])
            values.append((row.latent if hidden[k] else row.draw)(f"v{k}", family))

    cells = np.where(hidden | (rng.random((30, 5)) < 0.3), np.nan, rng.integers(0, sizes, (30, 5)))
    data = {f"v{k}": cells[:, k] for k in range(5)}
    worlds = np.array(list(itertools.product(*map(range, sizes))))
    joint = np.prod(
        [tables[f"t{k}"][tuple(worlds[:, [*parents[k], k]].T)] for k in range(5)], axis=0
    )
    agrees = np.isnan(cells[:, None]) | (cells[:, None] == worlds)
    assert_allclose(network.log_prob(tables, data), np.log(agrees.all(axis=2) @ joint), atol=1e-12)
    k = seed % 5
    weights = (np.delete(agrees, k, axis=2).all(axis=2) * joint) @ np.eye(sizes[k])[worlds[:, k]]
    assert_allclose(
        network.posterior(tables, f"v{k}", data).probs, weights / weights.sum(axis=1, keepdims=True)
    )


def test_a_chain_of_fifty_latents_equals_a_hidden_markov_model():
    params = {"move": pmle.simplex((2, 2)), "mu": pmle.real(2)}

    @pmle.story(params)
    def unrolled(p, row):
        state = 0
        for t in range(50):
            state = row.latent(f"z{t}", dist.Categorical(p["move"][state]))
            row.draw(f"y{t}", dist.Normal(p["mu"][state], 1))

    @pmle.story(params)
    def rolled(p, row):
        row.draw("y", dist.HiddenMarkov(p["move"][0], p["move"], dist.Normal(p["mu"], 1)))

    truth = {"move": [[0.9, 0.1], [0.2, 0.8]], "mu": [0, 2]}
    y = np.random.default_rng(0).normal(1, 1.5, (7, 50))
    columns = {f"y{t}": y[:, t] for t in range(50)}
    assert_allclose(unrolled.log_prob(truth, columns), rolled.log_prob(truth, y))
    ragged = rolled.log_prob(truth, [list(y[0, :20]), list(y[1])])
    assert_allclose(ragged, [rolled.log_prob(truth, y[:1, :20])[0], rolled.log_prob(truth, y)[1]])


def test_a_table_past_the_limit_is_refused():
    @pmle.story({})
    def tangle(p, row):
        row.draw(
            "y", dist.Normal(sum(row.latent(f"z{k}", dist.Bernoulli(0.5)) for k in range(30)), 1)
        )

    with pytest.raises(pmle.ModelError, match=r"'z0'.*'z29'.*limit"):
        tangle.log_prob({}, [1.0])


def test_missing_elements_of_a_vector_that_something_depends_on():
    @pmle.story({"p": pmle.unit_interval(3)})
    def total(p, row):
        row.draw("y", dist.Normal(row.draw("x", dist.Bernoulli(p["p"])) @ jnp.arange(1, 4), 1))

    got = total.log_prob({"p": [0.2, 0.5, 0.9]}, {"x": [[1, None, 0]], "y": [2.5]})
    assert_allclose(got, np.log(0.02 * stats.norm.pdf(2.5, [1, 3]).mean()))


@pytest.mark.parametrize("seed", range(3))
def test_a_storys_own_sample_recovers_its_parameters(seed):
    @pmle.story(
        {"w": pmle.unit_interval(), "mu": pmle.ordered(2), "b": pmle.real(), "k": pmle.positive()}
    )
    def tale(p, row):
        z = row.draw("z", dist.Bernoulli(p["w"]))
        x = row.draw("x", dist.Normal(p["mu"][z], 1))
        row.draw("y", dist.Weibull(p["k"], jnp.exp(p["b"] * x + z)))

    rng = np.random.default_rng(seed)
    truth = {
        "w": rng.uniform(0.3, 0.7),
        "mu": np.array([0, 2]) + rng.normal(),
        "b": rng.normal() / 3,
        "k": 2,
    }
    sample = tale.sample(truth, 1500, seed=seed)
    fit = pmle.fit(tale, sample | {"z": np.where(rng.random(1500) < 0.8, np.nan, sample["z"])})
    assert fit.status == "regular"
    assert all(
        np.all(np.abs(fit.params[name] - truth[name]) < 3.5 * fit.stderr[name]) for name in truth
    )


@pytest.mark.parametrize("words", [12, 700])
def test_naive_bayes_on_sparse_documents(words):
    rng = np.random.default_rng(0)
    topic = rng.integers(0, 2, 300)
    counts = rng.poisson(rng.gamma(0.3, 1, (2, words))[topic])
    prior = pmle.unit_interval(prior=dist.Beta(2, 2))

    @pmle.story({"topic": prior, "words": pmle.simplex((2, "text"), prior=dist.Dirichlet(2))})
    def by_count(p, row):
        row.draw(
            "text", dist.Multinomial(p["words"][row.draw("topic", dist.Bernoulli(p["topic"]))])
        )

    @pmle.story({"topic": prior, "words": pmle.unit_interval((2, "text"), prior=dist.Beta(2, 2))})
    def by_presence(p, row):
        row.draw("text", dist.Bernoulli(p["words"][row.draw("topic", dist.Bernoulli(p["topic"]))]))

    for model, dense in (by_count, counts), (by_presence, counts > 0):
        fit = pmle.fit(model, {"topic": topic, "text": scipy.sparse.csr_matrix(dense)})
        totals = np.eye(2)[topic].T @ dense
        divisor = totals.sum(axis=1) + words if model is by_count else np.bincount(topic) + 2
        assert fit.status == "regular"
        assert_allclose(fit.params["words"], (totals + 1) / divisor[:, None], rtol=1e-6)
        assert_allclose(fit.params["topic"], (topic.sum() + 1) / 302, rtol=1e-6)
        assert_allclose(fit.log_prob({"topic": topic, "text": dense}).sum(), fit.log_likelihood)
