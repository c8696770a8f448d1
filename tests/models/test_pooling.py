"""Sparse Multinomial rows that are merged into pools, against SciPy's sum over the rows."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse, special, stats

import pmle
from pmle import dist
from pmle.fitting.record import estimation_of

ROWS = 300


def documents(words, length=None):
    rng = np.random.default_rng(0)
    topic, chances = rng.integers(0, 3, ROWS), rng.dirichlet(np.full(words, 5), 3)
    counts = rng.multinomial(length or rng.integers(0, 60, ROWS), chances[topic])
    return {"text": sparse.csr_array(counts), "topic": topic}, counts


def naive_bayes(prior=None, n=None):
    @pmle.story({"topic": pmle.simplex(3), "words": pmle.simplex((3, "text"), prior=prior)})
    def bayes(p, row):
        topic = row.draw("topic", dist.Categorical(p["topic"]))
        row.draw("text", dist.Multinomial(p["words"][topic], n=n))

    return bayes


def is_pooled(fit):
    return sum(part.weights.size for part in estimation_of(fit).problem().rows.parts) == 4


def joint_logs(fit, counts):
    each = stats.multinomial.logpmf(
        counts[:, None], counts.sum(axis=1)[:, None], fit.params["words"]
    )
    return each + np.log(fit.params["topic"])


def test_weighted_counting_with_its_errors():
    (data, counts), weights = documents(4), np.arange(ROWS) % 3 + 1
    fit = pmle.fit(naive_bayes(), data, weights=weights, weighting="frequency")
    totals = (np.eye(3)[data["topic"]] * weights[:, None]).T @ counts
    n = totals.sum(axis=1, keepdims=True)
    assert is_pooled(fit) and fit.status == "regular"
    assert_allclose(fit.params["words"], totals / n, rtol=1e-8)
    assert_allclose(fit.stderr["words"], np.sqrt(totals * (n - totals) / n**3), rtol=1e-6)
    terms = joint_logs(fit, counts)[np.arange(ROWS), data["topic"]]
    assert_allclose(fit.log_likelihood, weights @ terms, rtol=1e-12)

    # A row with no label has a sum over the topics, which is not linear in its counts.
    data["topic"] = np.where(np.arange(ROWS) % 2, data["topic"], np.nan)
    fit = pmle.fit(naive_bayes(), data, starts=1)
    logs = joint_logs(fit, counts)
    labelled = logs[np.arange(1, ROWS, 2), data["topic"][1::2].astype(int)]
    assert_allclose(fit.log_likelihood, labelled.sum() + special.logsumexp(logs[::2], 1).sum())


def test_smoothed_counting_of_many_words():
    data, counts = documents(400)
    fit = pmle.fit(naive_bayes(dist.Dirichlet(2.0)), data)
    totals = np.eye(3)[data["topic"]].T @ counts + 1
    assert is_pooled(fit) and fit.status == "regular"
    assert_allclose(fit.params["words"], totals / totals.sum(axis=1, keepdims=True), rtol=1e-9)


def test_rows_that_are_impossible_do_not_hide_in_an_average():
    model, (data, counts) = naive_bayes(n=20), documents(4, 20)
    assert is_pooled(pmle.fit(model, data))
    pair = np.flatnonzero((data["topic"] == 0) & (counts[:, 0] > 0))[1:3]
    for change in ([[1, 0, 0, 0], [-1, 0, 0, 0]], [[-0.5, 0.5, 0, 0], [0.5, -0.5, 0, 0]]):
        wrong = counts.astype(float)
        wrong[pair] += change
        with pytest.raises(pmle.DataError, match=f"row {pair[0]}"):
            pmle.fit(model, data | {"text": sparse.csr_array(wrong)})
