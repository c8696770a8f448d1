"""Workloads whose rows follow one another in time."""

import numpy as np
from contenders import Workload, ours
from scipy import optimize, special


def learning_data(rng, share):
    """Subjects who choose between two options, of which the better one changes every 40 trials."""
    rows = []
    for subject in range(max(int(40 * share), 8)):
        rate, greed = special.expit(rng.normal(-0.8, 0.5)), rng.lognormal(1.3, 0.3)
        q = np.full(2, 0.5)
        for trial in range(rng.integers(150, 251)):
            k = int(rng.random() < special.expit(greed * (q[1] - q[0])))
            reward = float(rng.random() < (0.75 if k == trial // 40 % 2 else 0.25))
            q[k] += rate * (reward - q[k])
            rows.append((subject, trial, k, reward))
    columns = map(np.array, zip(*rows, strict=True))
    return dict(zip(["subject", "trial", "choice", "reward"], columns, strict=True))


def learn(row, rate, greed):
    import jax.numpy as jnp

    from pmle import dist

    q = row.previous("q", jnp.full(2, 0.5))
    k = row.draw("choice", dist.Categorical(logits=greed * q))
    row.carry("q", q.at[k].add(rate * (row["reward"] - q[k])))


def learning_pmle(data):
    import pmle

    params = {"rate": pmle.unit_interval(), "greed": pmle.positive()}

    @pmle.story(params, sequence="subject", order="trial")
    def learner(p, row):
        learn(row, p["rate"], p["greed"])

    def run():
        fits = pmle.fit_each(learner, data, by="subject", starts=1)
        assert fits.converged.all() and fits.stderr
        return fits.log_likelihood.sum

    return run


def learning_scipy(data):
    def loss(p, choices, rewards):
        q, total = np.full(2, 0.5), 0.0
        for k, reward in zip(choices, rewards, strict=True):
            total += np.logaddexp(0, p[1] * (q[1 - k] - q[k]))
            q[k] += p[0] * (reward - q[k])
        return total

    def run():
        subjects = (data["subject"] == subject for subject in np.unique(data["subject"]))
        rows = ((data["choice"][own], data["reward"][own]) for own in subjects)
        fits = [optimize.minimize(loss, [0.5, 1], own, bounds=[(0, 1), (0, None)]) for own in rows]
        return lambda: -sum(fit.fun for fit in fits)

    return run


def learners_pmle(pmle, dist, data):
    import jax

    @pmle.story({"mean": pmle.real(2), "sd": pmle.positive(2)}, sequence="subject", order="trial")
    def learners(p, row):
        u = row.latent("u", dist.Normal(p["mean"], p["sd"]), per="subject")
        learn(row, jax.nn.sigmoid(u[0]), jax.numpy.exp(u[1]))

    return learners, data, None


def garch_data(rng, share):
    returns, variance = rng.standard_normal(int(100_000 * share)), 1.0
    for t, z in enumerate(returns):
        returns[t] = variance**0.5 * z
        variance = 0.05 + 0.1 * returns[t] ** 2 + 0.85 * variance
    return returns


def garch_pmle(pmle, dist, returns):
    import jax.numpy as jnp

    share = pmle.unit_interval()

    @pmle.story({"mu": pmle.real(), "omega": pmle.positive(), "alpha": share, "beta": share})
    def garch(p, row):
        variance = row.previous("variance", p["omega"] + p["alpha"] + p["beta"])
        shock = row.draw("r", dist.Normal(p["mu"], jnp.sqrt(variance))) - p["mu"]
        row.carry("variance", p["omega"] + p["alpha"] * shock**2 + p["beta"] * variance)

    return garch, {"r": returns}, None


def garch_arch(returns):
    from arch import arch_model

    def run():
        result = arch_model(returns).fit(disp="off", cov_type="classic", backcast=1.0)
        assert result.std_err.all()
        return lambda: result.loglikelihood

    return run


SEQUENCES = {
    "learning": Workload(
        "Q-learning, 40 subjects of about 200 trials, a fit each",
        learning_data,
        {"pmle": learning_pmle, "SciPy": learning_scipy},
        5,
    ),
    "learners": Workload(
        "the same in one fit, with two effects a subject, first fit",
        learning_data,
        {"pmle": ours(learners_pmle, starts=1)},
        measure="first",
    ),
    "garch": Workload(
        "GARCH(1,1), 100,000 steps",
        garch_data,
        {"pmle": ours(garch_pmle, starts=1), "arch": garch_arch},
        1,
    ),
    "garch-tenfold": Workload(
        "GARCH(1,1), 1M steps",
        lambda rng, share: garch_data(rng, 10 * share),
        {"pmle": ours(garch_pmle, starts=1)},
    ),
}
