"""Long hidden Markov chains, which run in blocks, against forward-backward passes in logs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import logsumexp, softmax

from pmle import dist
from pmle.numerics import blocked_chains

LENGTH = 4099
MIXING = np.array([[0.8, 0.15, 0.05], [0.1, 0.7, 0.2], [0.3, 0.3, 0.4]])
CYCLE = np.array([[0.9, 0.1, 0], [0, 0.8, 0.2], [0.3, 0, 0.7]])
ONE_WAY = np.array([[0.99, 0.01, 0], [0, 0.99, 0.01], [0, 0, 1]])
FIRST, MEANS = np.array([1.0, 0, 0]), np.array([0.0, 2, 4])


def sequence(states):
    x = np.random.default_rng(0).normal(MEANS[np.repeat(states, LENGTH // len(states) + 1)])
    x[3::9] = np.nan
    return x[:LENGTH]


def exact(move, means, x):
    """The log-likelihood, the expected count of each transition, and the slope in the means."""
    residuals = x[:, None] - means
    seen = np.nan_to_num(-(residuals**2) / 2 - np.log(2 * np.pi) / 2)
    with np.errstate(divide="ignore"):
        ahead, moves = [np.log(FIRST) + seen[0]], np.broadcast_to(np.log(move), (LENGTH - 1, 3, 3))
    behind, total = [np.zeros(3)], 0.0
    for t in range(1, LENGTH):
        total += ahead[-1].max()
        last, after = ahead[-1] - ahead[-1].max(), behind[-1] - behind[-1].max()
        ahead.append(np.logaddexp.reduce(last[:, None] + moves[t - 1]) + seen[t])
        behind.append(np.logaddexp.reduce(moves[-t] + seen[-t] + after, axis=1))
    ahead, behind, total = np.array(ahead), np.array(behind[::-1]), total + logsumexp(ahead[-1])
    pairs = softmax(ahead[:-1, :, None] + moves + (seen + behind)[1:, None], axis=(1, 2))
    slope = np.nansum(softmax(ahead + behind, axis=1) * residuals, axis=0)
    return total, pairs if move.ndim == 3 else pairs.sum(axis=0), slope


def log_prob(move, means, x):
    return dist.HiddenMarkov(FIRST, move, dist.Normal(means, 1)).log_prob(x)


@jax.jit
def computed(move, means, x, direction):
    def first_order(t):
        moved = move * (1 + t * direction[0]), means + t * direction[1]
        total, slopes = jax.value_and_grad(log_prob, (0, 1))(*moved, x)
        return total, moved[0] * slopes[0], slopes[1]

    return jax.jvp(first_order, (0.0,), (1.0,))


@jax.jit
def in_blocks(move, x):
    evidence = jnp.nan_to_num(-((x - MEANS[:, None]) ** 2) / 2)
    return blocked_chains.is_accurate(blocked_chains.in_blocks(jnp.log(FIRST), move, evidence))


@pytest.mark.parametrize(
    ("move", "x", "linear"),
    [
        (MIXING, np.where(np.arange(LENGTH) % 77, sequence([0, 2, 1]), 400), True),
        (np.random.default_rng(1).dirichlet([1] * 3, (LENGTH - 1, 3)), sequence([1, 0]), True),
        (CYCLE, sequence([0, 1, 2, 0]), True),
        (ONE_WAY, sequence([0, 1, 2]), True),
        # The first state underflows early on, but the rest of the sequence shows that it held.
        (ONE_WAY, sequence([2, 0, 0, 0, 0, 0]), False),
    ],
    ids=["outliers", "varying", "cycle", "one way", "underflow"],
)
def test_value_and_two_derivatives(move, x, linear):
    assert in_blocks(move, x) == linear
    noise = np.random.default_rng(2).normal(size=move.shape)
    direction = noise - (move * noise).sum(axis=-1, keepdims=True), np.array([0.3, -0.2, 0.5])
    values, changes = computed(move, MEANS, x, direction)
    step = 1e-4
    up, down = (
        exact(move * (1 + t * direction[0]), MEANS + t * direction[1], x) for t in (step, -step)
    )
    for k, want in enumerate(exact(move, MEANS, x)):
        assert_allclose(values[k], want, rtol=1e-9 if k else 1e-12, atol=1e-9)
        change = (up[k] - down[k]) / (2 * step)
        assert_allclose(changes[k], change, rtol=1e-5, atol=1e-6 * np.abs(change).max())


def test_several_sequences_and_an_impossible_one():
    x = np.zeros((2, LENGTH))
    x[1, [5, 9]] = 1, 0
    for move, second in (
        ([[0.9, 0.1], [0, 1]], -np.inf),
        ([[0.9, 0.1], [0.5, 0.5]], np.log(0.05 / 0.81)),
    ):
        chain = dist.HiddenMarkov([1, 0], move, dist.Bernoulli([0.0, 1.0]))
        assert_allclose(chain.log_prob(x), (LENGTH - 1) * np.log(0.9) + np.array([0, second]))


def test_curvature_where_the_data_force_nearly_impossible_transitions():
    move = np.eye(3) + 1e-70 * (1 - np.eye(3))
    x = 100.0 * (np.arange(LENGTH) % 3)
    direction = np.zeros((3, 3)), np.ones(3)
    _, changes = computed(move, 100.0 * np.arange(3), x, direction)
    assert_allclose(changes[2], -np.bincount(np.arange(LENGTH) % 3))
