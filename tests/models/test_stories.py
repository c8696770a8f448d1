"""The textbook cases as stories, with whatever is hidden or missing."""

import pickle

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, stats

import pmle
from pmle import DataError, ModelError, dist
from tests.helpers import named, problem_of, quiet_fit

COUNTS = np.array([[4, 2, 2, 1, 2, 1], [1, 1, 1, 1, 1, 3]])
ROLLS = {"coin": ["T"] * 12 + ["H"] * 8, "roll": np.repeat(np.tile(range(1, 7), 2), COUNTS.ravel())}
TRUTH = {"bias": 0.4, "dice": COUNTS / COUNTS.sum(axis=1, keepdims=True)}
NORMAL = {"loc": pmle.real(), "scale": pmle.positive()}


@pmle.story(
    {"bias": pmle.unit_interval(), "dice": pmle.simplex(("coin", "roll"))},
    levels={"coin": ["T", "H"], "roll": range(1, 7)},
)
def two_dice(p, row):
    row.draw("coin", dist.Bernoulli(p["bias"]))
    row.draw("roll", dist.Categorical(p["dice"][row.code("coin")]))


@pmle.story({"a": pmle.real(), "b": pmle.real(), "sd": pmle.positive()})
def line(p, row):
    row.draw("y", dist.Normal(p["a"] + p["b"] * row["x"], p["sd"]))


def test_die_coin_and_normal():
    die = pmle.fit(pmle.iid(dist.Categorical), [1, 1, 2, 3, 4, 4, 4, 5, 6])
    assert_allclose(die.params["probs"], np.array([2, 1, 1, 3, 1, 1]) / 9, rtol=1e-9)
    assert die.names[5] == "probs[6]" and abs(die.log_likelihood + 15.092890) < 1e-6
    sixes = pmle.fit(pmle.iid(dist.Binomial, n="rolls"), {"sixes": [200], "rolls": [1000]})
    assert_allclose([sixes.params["prob"], sixes.stderr["prob"]], [0.2, 0.0126491], atol=1e-7)
    fit = pmle.fit(pmle.iid(dist.Normal), [1, 2, np.nan, 4, 5])
    assert_allclose(
        [*fit.params.values(), fit.log_likelihood, fit.n_obs],
        [3, 1.581139, -7.508336, 4],
        atol=1e-6,
    )
    nullable = pmle.fit(pmle.iid(dist.Poisson), pd.Series([1, 2, None, 5], dtype="Int64"))
    assert_allclose(nullable.params["rate"], 8 / 3)


def test_maps():
    coin = pmle.story({"p": pmle.unit_interval(prior=dist.Beta(2, 2))})(
        lambda p, row: row.draw("x", dist.Bernoulli(p["p"]))
    )
    assert_allclose(pmle.fit(coin, [1] * 3 + [0] * 7).params["p"], 1 / 3)
    die = pmle.story({"p": pmle.simplex(6, prior=dist.Dirichlet(2))})(
        lambda p, row: row.draw("x", dist.Categorical(p["p"]))
    )
    counts = np.array([2, 1, 1, 3, 1, 1])
    assert_allclose(pmle.fit(die, range(6), weights=counts).params["p"], (counts + 1) / 15)


def test_coin_seen_hidden_and_partly_seen():
    seen = pmle.fit(two_dice, ROLLS)
    assert_allclose([seen.params["bias"], seen.log_likelihood], [0.4, -46.914748], atol=1e-6)
    assert_allclose(seen.params["dice"], TRUTH["dice"])

    hidden = quiet_fit(two_dice.hide("coin"), ROLLS)
    assert (hidden.status, hidden.n_params) == ("unidentified", 5)
    assert_allclose(hidden.log_likelihood, -35.048474, atol=1e-6)
    assert named(hidden, "unidentified") == set(hidden.names)

    # With the roll always seen, the joint is p(roll) from all rows times p(coin | roll) from some.
    partly = pmle.fit(
        two_dice, {"coin": ROLLS["coin"] + [None] * 3, "roll": [*ROLLS["roll"], 6, 6, 1]}
    )
    rolls = (COUNTS.sum(axis=0) + [1, 0, 0, 0, 0, 2]) / 23  # noqa: RUF005
    assert_allclose(
        partly.joint("coin", "roll").probs, rolls * COUNTS / COUNTS.sum(axis=0), rtol=1e-8
    )
    assert_allclose(
        pickle.loads(pickle.dumps(partly)).predict("roll", {"coin": ["H"]}),
        partly.predict("roll", {"coin": ["H"]}),
    )


def test_inverse_probability_and_sampling():
    posterior = two_dice.posterior(TRUTH, "coin", {"roll": [6, 1, None], "coin": ["T"] * 3})
    assert posterior.labels == ["T", "H"]
    assert_allclose(posterior.probs[:, 1], [0.75, 0.2, 0.4])
    assert list(two_dice.predict(TRUTH, "coin", [6, 1])) == ["H", "T"]
    rolls = two_dice.posterior(TRUTH, "roll", {"coin": ["H"]})
    assert_allclose([rolls.mean[0], rolls.cdf(2.5)[0], rolls.quantile(0.5)[0]], [33 / 8, 0.25, 4])
    assert_allclose(
        two_dice.log_prob(TRUTH, {"coin": ["H", None], "roll": [6, 6]}), np.log([0.15, 0.2])
    )

    sample = two_dice.sample(TRUTH, 20_000, seed=1)
    assert set(sample["coin"]) == {"T", "H"} and set(sample["roll"]) == set(range(1, 7))
    assert_array_equal(sample["roll"][:50], two_dice.sample(TRUTH, 50, seed=1)["roll"])
    fit = pmle.fit(two_dice, sample)
    assert (
        fit.n_obs == 20_000
        and np.abs((fit.params["dice"] - TRUTH["dice"]) / fit.stderr["dice"]).max() < 3.5
    )


def test_disease_and_urns():
    @pmle.story({})
    def screening(p, row):
        ill = row.latent("ill", dist.Bernoulli(0.01))
        row.draw("positive", dist.Bernoulli(jnp.where(ill, 0.95, 0.05)))

    @pmle.story({})
    def urns(p, row):
        urn = row.latent("urn", dist.Categorical(np.full(11, 1 / 11)))
        row.draw("black", dist.Binomial(10, urn / 10))
        row.draw("next", dist.Bernoulli(urn / 10))

    assert_allclose(
        screening.joint({}, "ill", given={"positive": 1}).prob(ill=1), 0.161017, atol=1e-6
    )
    assert_allclose(screening.joint({}, "positive", given={"ill": 1}).prob(positive=1), 0.95)
    got = [
        urns.joint({}, "black").prob(black=3),
        urns.posterior({}, "urn", {"black": [3]}).probs[0, 3],
        urns.predict({}, "next", {"black": [3]})[0],
    ]
    assert_allclose(got, [0.0827266, 0.293220, 0.333038], atol=1e-6)


def test_an_observable_is_mixed_over_the_latents():
    @pmle.story({"w": pmle.simplex(2), "mu": pmle.real(2), "sd": pmle.positive()})
    def mixture(p, row):
        row.draw("x", dist.Normal(p["mu"][row.latent("z", dist.Categorical(p["w"]))], p["sd"]))

    fit = pmle.fit(mixture, [-1, -0.5, 0, 0.5, 1, 4, 4.5, 5, 5.5, 6], init={"mu": [2.5, 2.5]})
    got = [*sorted(fit.params["mu"]), fit.params["sd"], fit.log_likelihood]
    assert_allclose(got, [0, 5, 0.70711, -17.65512], atol=1e-5)
    assert not fit.findings and "starts agreed" in str(fit)
    x = mixture.posterior({"w": [0.3, 0.7], "mu": [0, 5], "sd": 1}, "x", {})
    at = np.array([-1.0, 2, 6])
    assert_allclose([x.mean[0], x.sd[0]], [3.5, (1 + 0.21 * 25) ** 0.5])
    assert_allclose(x.cdf(at), 0.3 * stats.norm.cdf(at) + 0.7 * stats.norm.cdf(at, 5))
    assert_allclose(x.quantile(x.cdf(at)), at)


def test_censoring():
    @pmle.story({**NORMAL, "df": pmle.positive()})
    def heavy(p, row):
        row.draw("y", dist.StudentT(**p), right_censored=row["event"] == 0)

    data = {"y": [-6, -1, -0.5, -0.2, 0, 0.1, 0.3, 0.6, 1, 3], "event": [1] * 9 + [0]}
    fit = pmle.fit(heavy, data)
    assert_allclose(
        [*fit.params.values(), fit.log_likelihood],
        [0.05325, 0.44555, 0.76084, -17.143344],
        atol=1e-5,
    )
    assert list(fit.sample(3)["event"]) == [1] * 3

    binned = pmle.story(NORMAL)(lambda p, row: row.draw("lo", dist.Normal(**p), upper="hi"))
    ends = {"lo": [1, 2, None, 3, None], "hi": [1, 4, 0, None, None]}
    truth = [stats.norm.pdf(1), stats.norm.cdf(4) - stats.norm.cdf(2), 0.5, stats.norm.sf(3), 1]
    assert_allclose(binned.log_prob({"loc": 0, "scale": 1}, ends), np.log(truth))
    fit = pmle.fit(binned, ends)
    best = optimize.minimize(
        lambda v: -binned.log_prob({"loc": v[0], "scale": np.exp(v[1])}, ends).sum(), [0, 0]
    )
    assert fit.status == "regular" and abs(fit.log_likelihood + best.fun) < 1e-8
    with pytest.raises(DataError, match="row 1 is 5"):
        pmle.fit(binned, {"lo": [1, 5], "hi": [2, 4]})


def test_weights_missing_covariates_and_stray_axes():
    x, y = np.array([1.0, 2, 3, 4]), np.array([1.1, 2.3, 2.9, 4.2])
    weighted = pmle.fit(line, {"x": [*x, np.nan], "y": [*y, 9], "w": [3, 1, 1, 2, 0]}, weights="w")
    repeated = pmle.fit(line, {"x": np.repeat(x, [3, 1, 1, 2]), "y": np.repeat(y, [3, 1, 1, 2])})
    assert_allclose(
        [weighted.bic, *weighted.cov.ravel()], [repeated.bic, *repeated.cov.ravel()], atol=1e-12
    )

    gaps = {"x": [*x, None, None], "y": [*y, None, 7]}
    with pytest.raises(DataError, match=r"'x', row 5 is missing.*drop"):
        pmle.fit(line, gaps)
    for fit in (pmle.fit(line, gaps, missing="drop"), pmle.fit(line, {"x": x, "y": y[:, None]})):
        assert_allclose([fit.params["b"], fit.params["a"], fit.n_obs], [*np.polyfit(x, y, 1), 4])


def test_numpyro_distributions():
    other = pytest.importorskip("numpyro.distributions")

    @pmle.story({"k": pmle.positive(), "rate": pmle.positive(), "p": pmle.unit_interval()})
    def borrowed(p, row):
        row.draw("x", other.Gamma(p["k"], p["rate"]))
        row.draw("y", other.Bernoulli(p["p"]))

    x = np.random.default_rng(0).gamma(3, 2, 40)
    fit = pmle.fit(borrowed, {"x": x, "y": [1, 0, 0, 0, None] * 8})
    shape, _, scale = stats.gamma.fit(x, floc=0)
    assert_allclose(list(fit.params.values()), [shape, 1 / scale, 0.25], rtol=1e-7)
    with pytest.raises(DataError, match="'y', row 1 is 2"):
        pmle.fit(borrowed, {"x": x, "y": [1, 2, 0, 0, None] * 8})


@pytest.mark.parametrize(
    ("family", "peer", "x"),
    [
        (dist.Gamma, stats.gamma(3, scale=1e7), {"floc": 0}),
        (dist.Weibull, stats.weibull_min(8, scale=1e-4), {"floc": 0}),
        (dist.Cauchy, stats.cauchy(1e6, 2), {}),
        (dist.Uniform, stats.uniform(1e3, 5), {}),
    ],
)
def test_iid_matches_scipy(family, peer, x):
    values = peer.rvs(60, random_state=0)
    fit = pmle.fit(pmle.iid(family), pd.DataFrame({"any name": values}))
    assert fit.converged
    assert (
        -1e-8
        < fit.log_likelihood - peer.dist.logpdf(values, *peer.dist.fit(values, **x)).sum()
        < 1e-4
    )


def test_new_lengths_rarely_recompile():
    rng, model = (
        np.random.default_rng(0),
        pmle.story(NORMAL)(lambda p, row: row.draw("x", dist.Logistic(**p))),
    )
    shapes = {
        problem_of(pmle.fit(model, rng.logistic(size=n))).rows.parts[0].weights.shape
        for n in range(50, 251)
    }
    assert len(shapes) == 3


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"roll": [1]}, r"no column 'coin'.*hide"),
        ({"coin": ["H", "X"], "roll": [1, 2]}, "'coin', row 1 is 'X'"),
        ({"coin": ["H"] * 2000, "roll": [1] * 1999 + [7]}, "'roll', row 1999 is 7"),
        ({"coin": ["H"], "roll": [1, 2]}, "one length"),
        ({"coin": [None], "roll": [None]}, "empty"),
        ([1, 2], "not one bare array"),
    ],
)
def test_bad_data(data, message):
    with pytest.raises(DataError, match=message):
        pmle.fit(two_dice, data)


def test_values_outside_the_support_and_indices_out_of_range():
    for bad in (-0.1, 0.0):
        with pytest.raises(DataError, match=f"'x', row 2 is {bad}.*Gamma"):
            pmle.fit(pmle.iid(dist.Gamma), [1.2, 0.7, bad, 2.0])
    means = pmle.story({"mu": pmle.real(3)})(
        lambda p, row: row.draw("y", dist.Normal(p["mu"][row["g"]], 1))
    )
    with pytest.raises(DataError, match=r"index 3 in row 4.*subtract 1"):
        pmle.fit(means, {"g": [1, 1, 2, 2, 3, 3], "y": np.arange(6.0)})
    with pytest.raises(DataError, match="index -1"):
        means.sample({"mu": [0, 1, 2]}, {"g": [0, -1]})
    coded = pmle.story({"r": pmle.positive()})(
        lambda p, row: row.draw("t", dist.Exponential(p["r"]), right_censored=row["status"])
    )
    with pytest.raises(DataError, match="'status', row 1 is 2"):
        pmle.fit(coded, {"t": [1.0, 2], "status": [1, 2]})


def test_what_has_no_meaning_is_refused():
    def tell(function):
        return pmle.story({"mu": pmle.positive()})(function)

    def chain(p, row):
        row.draw("y", dist.Normal(row.draw("x", dist.Normal(p["mu"], 1)), 1))

    with pytest.raises(ModelError, match=r"row\.add"):
        tell(lambda p, row: row.add(-p["mu"])).sample({"mu": 1}, 3)
    with pytest.raises(ModelError, match="'n' has no fixed upper limit"):
        pmle.fit(
            tell(
                lambda p, row: row.draw("y", dist.Normal(row.latent("n", dist.Poisson(p["mu"])), 1))
            ),
            [1.0],
        )
    with pytest.raises(DataError, match="'x', row 1 is missing"):
        pmle.fit(tell(chain), {"x": [1, None], "y": [1, 2]})
    assert_allclose(pmle.fit(tell(chain), {"x": [1, None], "y": [1, None]}).params["mu"], 1)
    with pytest.raises(DataError, match="no column 'x'"):
        line.sample({"a": 0, "b": 1, "sd": 1}, 5)
    with pytest.raises(ModelError, match="order of its levels"):
        pmle.fit(tell(lambda p, row: row.draw("y", dist.Bernoulli(p["mu"]))), ["yes", "no"])
    with pytest.raises(ModelError, match="'cion'"):
        pmle.fit(two_dice.hide("cion"), ROLLS)


def test_diagram():
    @pmle.story({"beta": pmle.real("X"), "w": pmle.simplex(2)})
    def awkward(p, row):
        z = row.latent('z "<b>"', dist.Categorical(p["w"]))
        row.draw("y", dist.Normal(z + row["X"] @ p["beta"] + (row["sex"] == "f"), 1))

    dot = awkward.to_dot()
    ids = {
        line.split('label="')[1].split('", ')[0]: line.split()[0]
        for line in dot.splitlines()
        if "[label" in line
    }
    edges = {tuple(line.strip(" ;").split(" -> ")) for line in dot.splitlines() if "->" in line}
    z = r"z \"<b>\""
    assert edges == {
        (ids[a], ids[b]) for a, b in [("w", z), (z, "y"), ("X", "y"), ("sex", "y"), ("beta", "y")]
    }
    assert dot.count("filled") == 3 and "each row" in dot
