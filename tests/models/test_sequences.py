"""Stories that unfold in time, at given parameter values, against loops and brute force."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import linalg, special, stats

import pmle
from pmle import dist
from tests.helpers import compiled_names
from tests.models.sequence_models import (
    BY_SUBJECT,
    SWITCHING,
    chance_of_1,
    choices,
    learner,
    learners,
    learning_terms,
    subjects,
    switching,
    switching_paths,
    switching_rows,
)

LEARNING = {"alpha": 0.3, "beta": 2.5}


def in_row_order(table, of_subject):
    """Values for each subject's rows in time, put in the order of the table."""
    parts = [pd.Series(of_subject(rows), rows.index) for rows in subjects(table)]
    return pd.concat(parts).loc[table.index].to_numpy()


def ar1(**options):
    @pmle.story({"phi": pmle.real()}, **options)
    def ar1(p, row):
        row.draw("y", dist.Normal(p["phi"] * row.previous("y", 0.0), 1.0))

    return ar1


def test_ragged_shuffled_sequences_have_a_term_each_and_predictions_by_row():
    table = choices([7, 1, 12, 3, 9])
    expected = [learning_terms(rows, **LEARNING).sum() for rows in subjects(table)]
    assert_allclose(learner.log_prob(LEARNING, table), expected)
    chances = in_row_order(table, lambda rows: chance_of_1(rows, **LEARNING))
    assert_allclose(learner.posterior(LEARNING, "choice", table).probs[:, 1], chances)

    dated = table.assign(trial=pd.Timestamp("2020-02-25") + pd.to_timedelta(table.trial, "D"))
    assert_allclose(learner.log_prob(LEARNING, dated), expected)


FISCAL_MONTHS = [11, 12, 1, 2]
TIMES = {
    "periods": pd.period_range("0999-11", periods=4, freq="M"),
    "durations": pd.to_timedelta([-1, 2, 10, 10.001], "s"),
    "NumPy durations": np.array([0, 5000, 20000, 10**15], "m8[ns]"),
    "clocks going back": pd.date_range(
        "2020-10-25 02:00+02:00", periods=4, freq="30min"
    ).tz_convert("Europe/Berlin"),
}


@pytest.mark.parametrize("times", TIMES.values(), ids=TIMES)
def test_rows_are_ordered_by_any_kind_of_time(times):
    y, shuffle = np.array([1.0, 2.0, 4.0, 8.0]), [2, 0, 3, 1]
    expected = stats.norm.logpdf(y, [0.0, 0.3, 0.6, 1.2])[shuffle]
    for column in (times[shuffle], list(times[shuffle])):
        found = ar1(order="t").log_prob({"phi": 0.3}, {"t": column, "y": y[shuffle]})
        assert_allclose(found, expected)


def test_numbers_in_another_order_need_levels():
    y, months = [1.0, 2.0, 4.0, 8.0], pd.Categorical(FISCAL_MONTHS, FISCAL_MONTHS, ordered=True)
    with pytest.raises(pmle.DataError, match="not in their numeric order"):
        ar1(order="t").log_prob({"phi": 0.3}, {"t": months, "y": y})
    found = ar1(order="t", levels={"t": FISCAL_MONTHS}).log_prob(
        {"phi": 0.3}, {"t": months, "y": y}
    )
    assert_allclose(found, stats.norm.logpdf(y, [0.0, 0.3, 0.6, 1.2]))


def test_durations_are_neither_numbers_nor_factors():
    table = {"x": TIMES["durations"], "y": [1.0, 2.0, 4.0, 8.0]}
    for model in (pmle.iid(dist.Exponential), pmle.regression(dist.Normal, "y", loc="~ x")):
        with pytest.raises(pmle.DataError, match="'x' holds durations"):
            pmle.fit(model, table)


def test_one_sequence_has_a_term_a_row_and_similar_lengths_compile_once():
    table = choices([100])
    expected = in_row_order(table, lambda rows: learning_terms(rows, **LEARNING))
    assert_allclose(learner.log_prob(LEARNING, table), expected)
    with compiled_names() as compiled:
        for length in (70, 101, 128):
            learner.log_prob(LEARNING, choices([length]))
    assert compiled == []


def test_many_sequences_in_several_chunks():
    rng = np.random.default_rng(0)
    codes = np.repeat(np.arange(3000), rng.integers(1, 9, 3000))
    y = rng.normal(size=len(codes))
    terms = stats.norm.logpdf(y, 0.5 * np.roll(y, 1) * (codes == np.roll(codes, 1)))
    found = ar1(sequence="id").log_prob({"phi": 0.5}, {"id": codes, "y": y})
    assert_allclose(found, np.bincount(codes, terms))


def test_a_kalman_filter_in_a_tuple_of_carries_is_the_multivariate_normal():
    move, noise = np.array([[0.9, 0.3], [0.0, 0.5]]), np.diag([0.2, 0.4])

    @pmle.story({"sd": pmle.positive()})
    def kalman(p, row):
        mean, cov = row.previous("belief", ([0, 0], jnp.eye(2)))
        variance = cov[0, 0] + p["sd"] ** 2
        y = row.draw("y", dist.Normal(mean[0], jnp.sqrt(variance)))
        gain = cov[:, 0] / variance
        mean, cov = mean + gain * (y - mean[0]), cov - jnp.outer(gain, cov[0])
        row.carry("belief", (move @ mean, move @ cov @ move.T + noise))

    y, covs = np.random.default_rng(0).normal(size=6), [np.eye(2)]
    for _ in y[1:]:
        covs.append(move @ covs[-1] @ move.T + noise)
    cov = 0.49 * np.eye(6)
    for s, t in itertools.product(range(6), repeat=2):
        cov[s, t] += (np.linalg.matrix_power(move, abs(s - t)) @ covs[min(s, t)])[0, 0]
    expected = stats.multivariate_normal(cov=cov).logpdf(y)
    assert_allclose(kalman.log_prob({"sd": 0.7}, y).sum(), expected)


def test_lags_of_covariates_counters_and_given_rows():
    @pmle.story({"b": pmle.real(3)}, condition_on=2)
    def lags(p, row):
        one, two = row.previous("y", jnp.nan), row.previous("older", jnp.nan)
        count = row.previous("count", 0)
        row.draw("y", dist.Normal(p["b"] @ jnp.array([one, two, row.previous("x", 0)]), count))
        row.carry("older", one)
        row.carry("count", count + 1)

    y, x = np.random.default_rng(0).normal(size=(2, 6))
    x[[0, -1]] = np.nan  # No modelled row reads these.
    expected = stats.norm.logpdf(y[2:], 0.5 * y[1:-1] - 0.2 * y[:-2] + x[1:-1], np.arange(2, 6))
    p = {"b": [0.5, -0.2, 1.0]}
    assert_allclose(lags.log_prob(p, {"y": y, "x": x}), [0, 0, *expected])
    ahead = lags.posterior(p, "y", {"y": y, "x": x})
    assert_allclose(ahead.mean, [np.nan, np.nan, *(0.5 * y[1:-1] - 0.2 * y[:-2] + x[1:-1])])
    assert_allclose(ahead.cdf([ahead.mean, ahead.mean + ahead.sd])[:, 2], stats.norm.cdf([0, 1]))
    drawn = lags.sample(p, {"y": y, "x": x})["y"]
    assert (drawn[:2] == y[:2]).all() and np.isfinite(drawn).all() and drawn[2] != y[2]


def test_a_switching_autoregression_against_every_path():
    table = switching_rows([5, 1, 4])
    enumerated = [switching_paths(rows) for rows in subjects(table)]
    totals = [special.logsumexp(sum(logs).sum(axis=1)) for _, _, *logs in enumerated]
    assert_allclose(switching.log_prob(SWITCHING, table), totals)

    def smoothed(rows):
        paths, _, *logs = switching_paths(rows)
        return special.softmax(sum(logs).sum(axis=1)) @ paths

    def one_step_ahead(rows):
        _, means, moves, of_y, signs = switching_paths(rows)
        weights = special.softmax(np.cumsum(moves + of_y + signs, axis=1) - of_y, axis=0)
        return (weights * means).sum(axis=0)

    state = switching.posterior(SWITCHING, "state", table)
    assert_allclose(state.probs[:, 1], in_row_order(table, smoothed))
    assert_allclose(switching.predict(SWITCHING, "y", table), in_row_order(table, one_step_ahead))


def test_a_finite_latent_read_as_previous_is_a_hidden_markov_model():
    initial, moves = np.array([0.2, 0.8, 0.0]), linalg.circulant([0.7, 0.0, 0.3])

    @pmle.story({"rate": pmle.positive(3)})
    def hidden(p, row):
        probs = jnp.where(row.first, initial, jnp.array(moves)[row.previous("state", 0)])
        row.draw("y", dist.Poisson(p["rate"][row.latent("state", dist.Categorical(probs))]))

    p, y = {"rate": np.array([1.0, 4.0, 9.0])}, np.array([2, 8, np.nan, 0, 5, 11, np.nan])
    with jax.enable_x64():
        family = dist.HiddenMarkov(initial, moves, dist.Poisson(p["rate"]))
        expected, smoothed = family.log_prob(y), family.smooth(y)
    assert_allclose(hidden.log_prob(p, y).sum(), expected)
    assert_allclose(hidden.posterior(p, "state", {"y": y}).probs, smoothed, atol=1e-14)
    states = hidden.sample(p, 4000)["state"]
    counts = pd.crosstab(states[:-1], states[1:], normalize="index")
    assert_allclose(counts, moves, atol=0.04)


def test_missing_text_in_a_markov_chain_is_summed_over():
    @pmle.story({"wet": pmle.unit_interval(2)}, levels={"sky": ["dry", "wet"]})
    def weather(p, row):
        was_wet = row.previous("sky", "unknown") == "wet"
        row.draw("sky", dist.Bernoulli(jnp.where(was_wet, p["wet"][1], p["wet"][0])))

    p, days = {"wet": [0.2, 0.7]}, {"sky": ["wet", None, None, "dry", "wet", None]}
    moves = np.array([[0.8, 0.2], [0.3, 0.7]])
    gap = np.linalg.matrix_power(moves, 3)[1, 0]
    assert_allclose(np.exp(weather.log_prob(p, days)), [0.2, 1, 1, gap, 0.2, 1])
    wet = [0.2, 0.7, (moves @ moves)[1, 1], 1 - gap, 0.2, 0.7]
    assert_allclose(weather.posterior(p, "sky", days).probs[:, 1], wet)


def test_an_effect_in_a_carry_against_a_grid():
    p, table = {"a": -0.5, "sd": 0.8, "beta": 3.0}, choices([9, 4, 6])
    u = np.linspace(-7, 6, 801)
    prior = stats.norm.logpdf(u, -0.5, 0.8) + np.log(u[1] - u[0])

    def terms(rows):
        return learning_terms(rows, special.expit(u), 3.0)

    def one_step_ahead(rows):
        weights = special.softmax(prior + np.cumsum(terms(rows), axis=0) - terms(rows), axis=1)
        return (weights * chance_of_1(rows, special.expit(u), 3.0)).sum(axis=1)

    def effect(rows):
        return special.softmax(prior + terms(rows).sum(axis=0)) @ u

    totals = [special.logsumexp(prior + terms(rows).sum(axis=0)) for rows in subjects(table)]
    assert_allclose(learners.log_prob(p, table), totals, atol=1e-6)
    assert_allclose(learners.predict(p, "u", table), in_row_order(table, effect), atol=1e-6)
    found = learners.posterior(p, "choice", table).probs[:, 1]
    assert_allclose(found, in_row_order(table, one_step_ahead), atol=1e-6)


def test_a_new_groups_effect_is_learnt_from_earlier_rows_only():
    @pmle.story({"mu": pmle.linear("(1 | g)")}, sequence="g", condition_on=1)
    def panel(p, row):
        row.draw("y", dist.Normal(row.linear("mu") + 0.5 * row.previous("y", 0.0), 1.0))

    rows, p = {"g": list("aaaabb"), "y": [2.0, 3, 4.5, 0, 6, 1]}, {"coef": [0.0], "sd(g)": 1.0}
    expected = [np.nan, 1, 1.5 + 2 / 2, 2.25 + (2 + 3) / 3, np.nan, 3]
    assert_allclose(panel.predict({"mu": p}, "y", rows), expected, atol=1e-9)


def test_a_chain_beside_an_effect_against_every_path():
    @pmle.story({"shift": pmle.real()}, sequence="g")
    def both(p, row):
        u = row.latent("u", dist.Normal(0.0, 1.0), per="g")
        state = row.latent("state", dist.Bernoulli(0.2 + 0.6 * row.previous("state", 0.5)))
        row.draw("y", dist.Normal(u + p["shift"] * state, 1.0))

    rows, paths = {"g": list("aaab"), "y": [0.3, 2.0, -1.0, 0.5]}, np.ndindex(2, 2, 2)
    paths = np.array(list(paths))
    priors = stats.bernoulli.pmf(paths, 0.2 + 0.6 * np.insert(1.0 * paths, 0, 0.5, 1)[:, :3])
    given = stats.multivariate_normal(cov=np.eye(3) + 1).pdf(rows["y"][:3] - 1.5 * paths)
    joint = priors.prod(axis=1) * given
    assert_allclose(both.predict({"shift": 1.5}, "state", rows)[:3], joint @ paths / joint.sum())


def test_a_class_for_each_sequence():
    @pmle.story({"phi": pmle.real(2)}, **BY_SUBJECT)
    def classes(p, row):
        kind = row.latent("kind", dist.Bernoulli(0.3), per="subject")
        y = row.draw("y", dist.Normal(row.previous("mean", 0), 1.0))
        row.carry("mean", p["phi"][kind] * y)

    table, phi = switching_rows([5, 1, 4]), np.array([[-0.5], [0.9]])
    ys = [rows.y.to_numpy() for rows in subjects(table)]
    logs = [stats.norm.logpdf(y, phi * np.append(0, y[:-1])).sum(axis=1) for y in ys]
    expected = special.logsumexp(logs, axis=1, b=[0.7, 0.3])
    assert_allclose(classes.log_prob({"phi": phi[:, 0]}, table), expected)


@pytest.mark.parametrize("lengths", [[5, 3, 4, 2], [16] + [2] * 15])
def test_an_effect_on_the_carries_of_several_sequences(lengths):
    @pmle.story({"phi": pmle.real()}, sequence="run", condition_on=1, quadrature=3)
    def drifting(p, row):
        u = row.latent("u", dist.Normal(0.0, 0.7), per="pair")
        mean, count = row.previous("state", (0.0, 0))
        y = row.draw("y", dist.Normal(mean + count, 1.0))
        row.carry("state", (u + p["phi"] * y, count + 1))

    run = np.repeat(np.arange(len(lengths)), lengths)
    table = pd.DataFrame({"run": run, "pair": run // 2, "y": np.sin(np.arange(len(run)))})
    runs = table.groupby("run")
    gaps = (table.y - 0.5 * runs.y.shift() - runs.cumcount()).dropna().groupby(table.pair)
    expected = [stats.multivariate_normal(cov=np.eye(len(x)) + 0.49).logpdf(x) for _, x in gaps]
    assert_allclose(drifting.log_prob({"phi": 0.5}, table), expected)


def test_crossed_effects_beside_a_lag_are_a_multivariate_normal():
    @pmle.story({"phi": pmle.real()}, **BY_SUBJECT)
    def crossed(p, row):
        a = row.latent("a", dist.Normal(0.0, 0.7), per="subject")
        b = row.latent("b", dist.Normal(0.0, 0.4), per="trial")
        row.draw("y", dist.Normal(a + b + p["phi"] * row.previous("y", 0.0), 1.0))

    table = switching_rows([5, 2, 4])
    gaps = table.y - 0.5 * in_row_order(table, lambda rows: rows.y.shift(fill_value=0))
    same = [np.equal.outer(*[table[name].to_numpy()] * 2) for name in ("subject", "trial")]
    expected = stats.multivariate_normal(cov=np.eye(11) + 0.49 * same[0] + 0.16 * same[1])
    assert_allclose(crossed.log_prob({"phi": 0.5}, table), [expected.logpdf(gaps)])


def test_capture_histories_are_given_their_first_capture():
    @pmle.story({"lives": pmle.unit_interval()}, sequence="bird", condition_on=1)
    def recapture(p, row):
        chance = jnp.where(row.first, 1.0, p["lives"] * row.previous("alive", 1))
        row.draw("seen", dist.Bernoulli(0.6 * row.latent("alive", dist.Bernoulli(chance))))

    rows = {"bird": list("aaabbbc"), "seen": [1, 0, 1, 1, 1, 0, 1]}
    expected = [0.7 * 0.4 * 0.7 * 0.6, 0.7 * 0.6 * (1 - 0.7 * 0.6), 1]
    assert_allclose(np.exp(recapture.log_prob({"lives": 0.7}, rows)), expected)


def test_a_hidden_count_is_sampled_from_its_truncated_moves():
    @pmle.story({"kept": pmle.unit_interval()}, sequence="site")
    def population(p, row):
        rate = 2 + p["kept"] * row.previous("count", 4.5)
        row.latent("count", dist.Truncated(dist.Poisson(rate), low=1, high=6))

    counts = population.sample({"kept": 0.7}, {"site": np.arange(40_000) // 2})["count"]
    values = np.arange(1, 7)
    moves = special.softmax(stats.poisson.logpmf(values, 2 + 0.7 * np.c_[[4.5, *values]]), axis=1)
    shares = pd.crosstab(counts[::2], counts[1::2], normalize=True)
    assert_allclose(shares, moves[0, :, None] * moves[1:], atol=0.006)


def test_given_rows_have_no_prediction():
    @pmle.story({"wet": pmle.unit_interval(2)}, levels={"sky": ["dry", "wet"]}, condition_on=1)
    def weather(p, row):
        row.draw("sky", dist.Bernoulli(p["wet"][row.previous("sky", 0)]))

    p, days = {"wet": [0.2, 0.7]}, ["wet", None, "dry", "wet"]
    assert_allclose(
        weather.posterior(p, "sky", {"sky": days}).probs[:, 1], [np.nan, 0.7, 0.55, 0.2]
    )
    assert weather.predict(p, "sky", {"sky": days}).tolist() == [None, "wet", "wet", "dry"]
    assert weather.predict(p, "sky", {"sky": days[:1]}).tolist() == [None]


def test_the_survivors_of_an_integer_autoregression_are_summed_over():
    @pmle.story({"kept": pmle.unit_interval(), "rate": pmle.positive()}, condition_on=1)
    def thinned(p, row):
        thinning = dist.Binomial(row.previous("x", 0), p["kept"])
        survivors = row.latent("survivors", dist.Truncated(thinning, high=8))
        row.add(dist.Poisson(p["rate"]).log_prob(row["x"] - survivors))

    x, k = np.array([3, 4, 2, 0, 0, 1, 5, 7, 6, 3]), np.c_[:9]
    moves = stats.binom.pmf(k, x[:-1], 0.4) * stats.poisson.pmf(x[1:] - k, 2.0)
    found = thinned.log_prob({"kept": 0.4, "rate": 2.0}, {"x": x})
    assert_allclose(np.exp(found[1:]), moves.sum(axis=0))


def test_a_gap_that_no_later_row_needs_is_marginalised():
    found = ar1().log_prob({"phi": 0.5}, [1.0, 2.0, None, None])
    assert_allclose(found, [*stats.norm.logpdf([1.0, 1.5]), 0, 0])


def never_set(p, row):
    row.draw("y", dist.Normal(row.previous("lvel", 0.0), 1.0))
    row.carry("level", p["phi"])


def continuous_chain(p, row):
    level = row.latent("level", dist.Normal(p["phi"] * row.previous("level", 0.0), 1.0))
    row.draw("y", dist.Normal(level, 1.0))


def long_memory(p, row):
    total = row.previous("total", 0) + row.latent("jump", dist.Bernoulli(0.5))
    row.draw("y", dist.Normal(p["phi"] * total, 1.0))
    row.carry("total", total)


def changing_shape(p, row):
    row.draw("y", dist.Normal(row.previous("pair", [0.0, 0.0])[0], 1.0))
    row.carry("pair", jnp.full(3, p["phi"]))


def index_from_one(p, row):
    row.draw("y", dist.Normal(jnp.full(2, p["phi"])[row.previous("arm", 0)], 1.0))


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (never_set, pmle.ModelError, "'lvel' is read with row.previous but never set.*'level'"),
        (continuous_chain, pmle.ModelError, "'level' is a continuous latent.*along="),
        (long_memory, pmle.ModelError, "'jump' is never seen.*more rows than the next"),
        (changing_shape, pmle.ModelError, r"one shape.*\(2,\) and \(3,\)"),
        (index_from_one, pmle.DataError, "index 2 in row 2.*out of range"),
    ],
)
def test_stories_that_cannot_unfold_are_refused(function, error, message):
    with pytest.raises(error, match=message):
        pmle.fit(pmle.story({"phi": pmle.real()})(function), {"y": [1.0, 2, 4], "arm": [1, 2, 1]})


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"t": [1, 2, 3, 3]}, {}, "order='t' has ties in the sequence id = b.*row 2.*row 3"),
        ({"t": [1, 2, None, 3]}, {}, "'t', row 2 is missing"),
        ({"t": ["1", "2", "1", "10"]}, {}, "order='t' is text.*numbers written as text"),
        ({"y": [1.0, 2.0, None, 1.0]}, {}, r"row 2 is missing \(NaN\) in the sequence id = b"),
        ({}, {"missing": "drop"}, 'missing="drop" would join'),
        ({}, {"weights": [1, 1, 0, 2]}, "weights vary in the sequence id = b"),
    ],
)
def test_tables_that_are_no_sequences_are_refused(change, options, message):
    table = {"id": list("aabb"), "t": [1, 2, 1, 2], "y": [1.0, 2.0, 0.0, 1.0]} | change
    with pytest.raises(ValueError, match=message):
        pmle.fit(ar1(sequence="id", order="t"), table, **options)


def test_a_missing_choice_that_the_values_remember_is_named():
    table = choices([4, 4])
    row = table.index[(table.subject == "s01") & (table.trial == 1)][0]
    table.loc[row, "choice"] = np.nan
    with pytest.raises(pmle.DataError, match=f"row {row} is missing.*subject = s01"):
        learner.log_prob(LEARNING, table)


def test_the_diagram_has_dashed_arrows_from_the_row_before():
    assert learner.to_dot().count("[style=dashed]") == 5
