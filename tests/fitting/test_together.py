"""Searches that share their compiled calls give what each would give alone."""

import functools
import threading

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import pmle
from pmle import dist
from pmle.fitting.many import together
from pmle.fitting.many.lockstep import Lockstep
from tests.helpers import quiet_fit


@pytest.fixture
def teams(monkeypatch):
    """The size of each team that is formed."""
    sizes = []
    monkeypatch.setattr(together, "Lockstep", lambda count: sizes.append(count) or Lockstep(count))
    return sizes


def test_irregular_groups_get_the_verdicts_of_a_loop(teams):
    @pmle.story({"a": pmle.real(), "b": pmle.real()})
    def logistic(p, row):
        row.draw("y", dist.Bernoulli(logit=p["a"] + p["b"] * row["x"]))

    rng, group = np.random.default_rng(0), np.repeat(np.arange(16), 10)
    x = np.where(group < 3, 2.0, rng.normal(size=160))
    y = (4 * x * (group >= 3) + rng.logistic(size=160) > 0).astype(float)
    y[-1] = 0.5
    with pytest.warns(pmle.FitWarning, match="did not converge"):
        fits = pmle.fit_each(logistic, {"x": x, "y": y}, group)
    assert teams and set(fits.status) == {"regular", "diverged", "unidentified", "failed"}
    for k in range(15):
        alone = quiet_fit(logistic, {"x": x[group == k], "y": y[group == k]})
        assert fits[k].findings == alone.findings
        assert_allclose(fits[k].log_likelihood, alone.log_likelihood, atol=1e-8)


def test_each_mixture_is_at_a_fixed_point_of_em(teams):
    @pmle.story({"mean": pmle.real(2)})
    def mixture(p, row):
        row.draw("x", dist.Normal(p["mean"][row.latent("z", dist.Bernoulli(0.3))], 1.0))

    rng = np.random.default_rng(0)
    x = rng.normal(4.0 * (rng.random((9, 30)) < 0.3))
    fits = pmle.fit_each(mixture, x.ravel(), np.repeat(np.arange(9), 30))
    means = fits.params["mean"]
    joint = stats.norm.logpdf(x[..., None], means[:, None]) + np.log([0.7, 0.3])
    shares = special.softmax(joint, axis=2)
    assert teams == [9]
    assert_allclose(means, (shares * x[..., None]).sum(axis=1) / shares.sum(axis=1), atol=1e-8)
    assert_allclose(fits.log_likelihood, special.logsumexp(joint, axis=2).sum(axis=1))
    for k, fit in fits.items():
        alone = pmle.fit(mixture, x[k])
        assert fit.findings == alone.findings
        assert_allclose(fit.stderr["mean"], alone.stderr["mean"], rtol=1e-6)


def test_random_intercepts_match_the_analysis_of_variance(teams, monkeypatch):
    monkeypatch.setattr(together, "_FEWEST_SLOW_TO_COMPILE", 2)

    @pmle.story({"between": pmle.positive(), "within": pmle.positive()})
    def intercepts(p, row):
        effect = row.latent("effect", dist.Normal(0.0, p["between"]), per="subject")
        row.draw("y", dist.Normal(effect, p["within"]))

    rng = np.random.default_rng(0)
    y = rng.normal(3 * rng.normal(size=(3, 6, 1)), size=(3, 6, 4))
    data = {"y": y.ravel(), "subject": np.arange(72) // 4}
    fits = pmle.fit_each(intercepts, data, np.arange(72) // 24)
    within = y.var(axis=2, ddof=1).mean(axis=1)
    between = (y.mean(axis=2) ** 2).mean(axis=1) - within / 4
    assert teams == [3] and set(fits.status) == {"regular"}
    assert_allclose(fits.params["within"] ** 2, within)
    assert_allclose(fits.params["between"] ** 2, between)


def test_replicates_on_a_boundary_keep_their_places(teams, monkeypatch):
    monkeypatch.setattr("pmle.inference.resampling.replicates._MOST_WAITING", 1)
    monkeypatch.setattr("pmle.fitting.many.batch._BLOCK_CELLS", 1000)
    fit = pmle.fit(pmle.iid(dist.Poisson), [0] * 9 + [1])
    found = pmle.bootstrap(fit, "rate", n=150)
    assert len(teams) > 1
    assert_allclose(found.draws * 10, np.round(found.draws * 10), atol=1e-6)
    assert_array_equal(found.status, np.where(found.draws == 0, "boundary", "regular"))


def test_tasks_share_their_calls():
    lockstep, sizes, results = Lockstep(3), [], {}

    def double(arguments):
        sizes.append(len(arguments))
        return 2 * np.array(arguments)

    def task(number):
        ask = functools.partial(lockstep.call, number, double)
        results[number] = functools.reduce(lambda x, _: ask(x), range(number + 1), np.array(5))

    lockstep.run(task)
    assert sizes == [3, 2, 1] and results == {0: 10, 1: 20, 2: 40}


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
@pytest.mark.parametrize("in_call", [False, True])
def test_an_error_ends_every_task(error, in_call):
    lockstep, before = Lockstep(4), threading.active_count()

    def fail(arguments):
        raise error

    def task(number):
        lockstep.call(number, np.array, np.zeros(1))
        if number == 2 and not in_call:
            raise error
        while True:
            lockstep.call(number, fail if in_call else np.array, np.zeros(1))

    with pytest.raises(error):
        lockstep.run(task)
    assert threading.active_count() == before
