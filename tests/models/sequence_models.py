"""Stories that unfold in time, with their likelihoods written again in NumPy."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from scipy import special, stats

import pmle
from pmle import dist

BY_SUBJECT = {"sequence": "subject", "order": "trial"}


def learn(row, rate, greed):
    q = row.previous("q", jnp.full(2, 0.5))
    k = row.draw("choice", dist.Categorical(logits=greed * q))
    row.carry("q", q.at[k].add(rate * (row["reward"] - q[k])))


@pmle.story({"alpha": pmle.unit_interval(), "beta": pmle.positive()}, **BY_SUBJECT)
def learner(p, row):
    learn(row, p["alpha"], p["beta"])


@pmle.story({"a": pmle.real(), "sd": pmle.positive(), "beta": pmle.positive()}, **BY_SUBJECT)
def learners(p, row):
    u = row.latent("u", dist.Normal(p["a"], p["sd"]), per="subject")
    learn(row, jax.nn.sigmoid(u), p["beta"])


def choices(lengths, seed=0):
    """Subjects of these many trials, in shuffled rows."""
    rng, rows = np.random.default_rng(seed), []
    for subject, length in enumerate(lengths):
        q = np.full(2, 0.5)
        for trial in range(length):
            k = int(rng.random() < special.expit(4 * (q[1] - q[0])))
            reward = float(rng.random() < (0.8 if k == trial // 15 % 2 else 0.2))
            q[k] += 0.35 * (reward - q[k])
            rows.append((f"s{subject:02}", trial, k, reward))
    table = pd.DataFrame(rows, columns=["subject", "trial", "choice", "reward"])
    return table.sample(frac=1, random_state=seed).reset_index(drop=True)


def chance_of_1(rows, alpha, beta):
    """For one subject's rows in order, and an array of learning rates on the last axis."""
    q, chances = np.full((2, *np.shape(alpha)), 0.5), []
    for k, reward in zip(rows.choice, rows.reward, strict=True):
        chances.append(special.expit(beta * (q[1] - q[0])))
        q[k] += alpha * (reward - q[k])
    return np.array(chances)


def learning_terms(rows, alpha, beta):
    chances = chance_of_1(rows, alpha, beta)
    return stats.bernoulli.logpmf(rows.choice.to_numpy(), chances.T).T


def subjects(table):
    return [rows.sort_values("trial") for _, rows in table.groupby("subject")]


SWITCHING = {"mu": [-1.0, 1.5], "phi": 0.4, "stay": [1.0, 0.5], "push": 0.8}


@pmle.story(
    {"mu": pmle.real(2), "phi": pmle.real(), "stay": pmle.real(2), "push": pmle.real()},
    **BY_SUBJECT,
)
def switching(p, row):
    """Hamilton's autoregression, with a covariate in its transitions and a second sign."""
    before = row.previous("state", 0)
    odds = jnp.where(before == 1, p["stay"][1], -p["stay"][0]) + p["push"] * row["x"]
    state = row.latent("state", dist.Bernoulli(jnp.where(row.first, 0.3, jax.nn.sigmoid(odds))))
    y = row.draw("y", dist.Normal(p["mu"][state] + p["phi"] * row.previous("gap", 0.0), 1.0))
    row.draw("sign", dist.Bernoulli(0.2 + 0.5 * state))
    row.carry("gap", y - p["mu"][state])


def switching_rows(lengths):
    rng, table = np.random.default_rng(1), choices(lengths)[["subject", "trial"]]
    signs = np.where(table.trial == 1, np.nan, rng.integers(0, 2, len(table)))
    return table.assign(x=rng.normal(size=len(table)), y=rng.normal(size=len(table)), sign=signs)


def switching_paths(rows):
    """Every path of states; and in each row its mean of y, and the logs of its three factors."""
    p, paths = SWITCHING, np.array(list(itertools.product((0, 1), repeat=len(rows))))
    mu, (x, y, sign) = np.array(p["mu"])[paths], rows[["x", "y", "sign"]].to_numpy().T
    odds = np.where(np.roll(paths, 1, 1) == 1, p["stay"][1], -p["stay"][0]) + p["push"] * x
    first = np.arange(len(rows)) == 0
    means = mu + p["phi"] * np.where(first, 0.0, np.roll(y - mu, 1, 1))
    moves = stats.bernoulli.logpmf(paths, np.where(first, 0.3, special.expit(odds)))
    signs = np.nan_to_num(stats.bernoulli.logpmf(sign, 0.2 + 0.5 * paths))
    return paths, means, moves, stats.norm.logpdf(y, means), signs
