"""Fits of stories that unfold in time, and all that is done with a fit."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pyarrow.dataset
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import optimize, signal, special

import pmle
from pmle import dist
from pmle.data import stream
from tests.helpers import numbers, reference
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


def test_a_multistate_model_matches_msm():
    case, table = reference("../analyses/cav_multistate")
    answers = case["reference"]
    origins, ends = np.array([[move["from"] - 1, move["to"] - 1] for move in answers["q"]]).T

    @pmle.story({"q": pmle.positive(7, init=0.1)}, sequence="PTNUM", order="years", condition_on=1)
    def cav(p, row):
        rates = jnp.zeros((4, 4)).at[origins, ends].set(p["q"])
        wait = row["years"] - row.previous("years", 0.0)
        moves = jax.scipy.linalg.expm(wait * (rates - jnp.diag(rates.sum(axis=1))))
        probs, state = moves[row.previous("state", 1) - 1], row["state"]
        row.add(jnp.log(jnp.where(state == 4, probs @ rates[:, 3], probs[state - 1])))

    fit = pmle.fit(cav, table)
    expected = [move[column] for column in ("estimate", "se") for move in answers["q"]]
    assert_allclose(numbers(fit), expected, rtol=1e-3)
    assert_allclose([fit.log_likelihood, fit.n_obs], [answers["loglik"], 2846 - 622], atol=1e-5)


def autoregression(**options):
    @pmle.story(
        {"mu": pmle.linear("x"), "phi": pmle.real(), "sd": pmle.positive()},
        condition_on=1,
        **options,
    )
    def autoregression(p, row):
        row.draw("y", dist.Normal(row.linear("mu") + p["phi"] * row.previous("y", 0.0), p["sd"]))

    return autoregression


def least_squares(table):
    """The same regression in statsmodels, and the rows that it has."""
    table = table.sort_values("trial")
    rows = table.assign(lag=table.groupby("subject").y.shift()).dropna(subset="lag")
    return sm.OLS(rows.y, sm.add_constant(rows[["x", "lag"]])), rows


@pytest.fixture(scope="module")
def panel():
    table = switching_rows(np.random.default_rng(0).integers(1, 12, 30))
    return table, pmle.fit(autoregression(**BY_SUBJECT), table)


def test_a_panel_autoregression_is_least_squares_with_errors_by_sequence(panel):
    (table, fit), (model, rows) = panel, least_squares(panel[0])
    options = {"groups": pd.factorize(rows.subject)[0], "use_correction": False}
    expected = model.fit(cov_type="cluster", cov_kwds=options)
    assert_allclose(numbers(fit)[:3], expected.params, atol=1e-8)
    assert_allclose([fit.log_likelihood, fit.n_obs], [expected.llf, len(rows)])
    assert fit.n_starts == 1 and "30 sequences" in str(fit)
    for choice in ({"robust": True}, {"cluster": "subject"}):
        errors = pmle.wald(fit, **choice).to_dict()["stderr"]
        assert_allclose(errors[:3], expected.bse, rtol=1e-6)
    assert_allclose(fit.residuals(kind="response"), expected.resid.reindex(table.index), atol=1e-7)
    with pytest.raises(pmle.DataError, match="cluster must not vary within a sequence"):
        pmle.wald(fit, cluster="trial")
    with pytest.raises(pmle.ModelError, match="depends on the rows before it"):
        pmle.wald(fit, pmle.prediction("y"))


def test_both_bootstraps_and_folds_go_by_sequence(panel):
    table, fit = panel
    robust = pmle.wald(fit, "phi", robust=True).stderr
    assert_allclose(pmle.bootstrap(fit, "phi", n=400).stderr, robust, rtol=0.15)
    simulated = pmle.bootstrap(fit, "phi", n=400, parametric=True)
    assert_allclose(simulated.stderr, fit.stderr["phi"], rtol=0.15)
    held_out = pmle.cross_validate(fit.model, table, folds=2)
    kept = table.subject.isin(np.unique(table.subject)[held_out.fold == 1])
    expected = pmle.fit(fit.model, table[kept]).log_prob(table[~kept])
    assert_allclose(held_out.log_prob[held_out.fold == 0], expected, atol=1e-6)


def test_a_weight_repeats_a_sequence(panel):
    table, fit = panel
    weights = table.subject.str[1:].astype(int) % 3
    again = table[weights == 2].assign(subject=lambda rows: rows.subject + "'")
    expected = pmle.fit(fit.model, pd.concat([table[weights > 0], again]))
    weighted = pmle.fit(fit.model, table, weights=weights)
    assert_allclose(
        [*numbers(weighted), weighted.n_obs], [*numbers(expected), expected.n_obs], 1e-6
    )


def test_forecasts_continue_each_sequence(panel):
    table, fit = panel
    (a, b), phi, sd = fit.params["mu"]["coef"], fit.params["phi"], fit.params["sd"]
    first = a + 9 * b + phi * np.array([rows.y.iloc[-1] for rows in subjects(table)])
    means = np.column_stack([first, a - 5 * b + phi * first])
    ahead = fit.forecast("y", {"x": [9.0, -5.0]}, n=10_000)
    assert_allclose(ahead.mean, means.ravel(), atol=0.045)
    assert_allclose(ahead.sd, np.tile([sd, sd * np.hypot(1, phi)], 30), rtol=0.03)
    assert_allclose(ahead.cdf(ahead.quantile(0.1)), 0.1)
    future = {"subject": ["s07", "s02", "s07"], "trial": [21, 20, 20], "x": [-5.0, 9.0, 9.0]}
    found = fit.forecast("y", future, n=10_000).mean
    assert_allclose(found, means[[7, 2, 7], [1, 0, 0]], atol=0.045)
    for rows, message in [
        (3, "reads the column 'x'.*table of the future rows"),
        (future | {"trial": [21, 0, 20]}, "not after the last fitted row"),
        (future | {"subject": ["s07", "new", "s07"]}, "'new', which is not a fitted sequence"),
    ]:
        with pytest.raises(pmle.DataError, match=message):
            fit.forecast("y", rows)


def test_a_forecast_simulates_the_blank_rows_at_a_sequences_end(panel):
    table, fit = panel
    longest = table.subject[table.trial.idxmax()]
    blank = (table.subject == longest) & (table.trial >= table.trial.max() - 1)
    fit = pmle.fit(fit.model, table.assign(y=table.y.mask(blank) + 3 * table.trial))
    (a, b), phi, sd = fit.params["mu"]["coef"], fit.params["phi"], fit.params["sd"]
    means, sds = [], []
    for rows in subjects(table.assign(y=table.y + 3 * table.trial)):
        gap = 2 * (rows.subject.iloc[0] == longest)
        mean = rows.y.iloc[-1 - gap]
        for x in [*rows.x.iloc[len(rows) - gap :], 9.0]:
            mean = a + b * x + phi * mean
        means.append(mean)
        sds.append(sd * np.linalg.norm(phi ** np.arange(gap + 1)))
    ahead = fit.forecast("y", {"x": [9.0]}, n=10_000)
    assert_allclose((ahead.mean - means) / sds, 0, atol=0.04)
    assert_allclose(ahead.sd, sds, rtol=0.03)


def test_a_sequence_that_lacks_its_given_rows_has_no_forecast():
    @pmle.story({"sd": pmle.positive(init=0.1)}, sequence="id", condition_on=2)
    def trend(p, row):
        last = row.previous("y", jnp.nan)
        row.draw("y", dist.Normal(2 * last - row.previous("older", jnp.nan), p["sd"]))
        row.carry("older", last)

    y = [1.0, 2.0, 3.01, 7.0, 9.0, None, None, 5.0, 4.0, None]
    fit = pmle.fit(trend, {"id": list("aaabcccddd"), "y": y})
    assert_allclose(fit.forecast("y", 2).mean, [4.02, 5.03, *[np.nan] * 4, 2, 1], atol=0.003)
    assert_allclose(fit.forecast("y", {"id": list("dba")}).mean, [2, np.nan, 4.02], atol=0.003)
    with pytest.raises(pmle.DataError, match="no sequence here can be forecast"):
        fit.forecast("y", {"id": ["b"]})


def test_few_sequences_are_noted_by_the_sandwich_and_by_resampling(panel):
    table, fit = panel
    few = table[table.subject < "s15"]
    for errors in (lambda fit: pmle.wald(fit, robust=True), lambda fit: pmle.bootstrap(fit, n=400)):
        assert "With only" not in str(errors(fit))
        assert "only 15 units" in str(errors(pmle.fit(fit.model, few)))
    repeated = pmle.fit(fit.model, few, weights=np.full(len(few), 3))
    assert "With only" not in str(pmle.wald(repeated, robust=True))


def test_fits_are_compared_on_the_rows_that_they_model(panel):
    (table, fit), (model, rows) = panel, least_squares(panel[0])
    static = pmle.fit(pmle.regression(dist.Normal, "y", loc="~ x"), rows)
    expected = model.fit().compare_lr_test(sm.OLS(rows.y, sm.add_constant(rows.x)).fit())[0]
    assert_allclose(pmle.lr_test(static, fit).statistic, expected, atol=1e-7)
    backwards = pmle.fit(fit.model, table.assign(trial=-table.trial))
    with pytest.raises(pmle.DataError, match=r"different data.*condition_on"):
        pmle.compare({"forwards": fit, "backwards": backwards})


def test_periods_order_a_fit_its_forecast_and_its_samples(panel, tmp_path):
    table, plain = panel
    table = table.assign(trial=[pd.Period("1999Q3") + trial for trial in table.trial])
    pmle.fit(plain.model, table).save(tmp_path / "fit.pmle")
    fit = pmle.load(tmp_path / "fit.pmle", plain.model, table)
    assert_allclose(numbers(fit), numbers(plain))
    assert pmle.fit(fit.model, fit.sample(table)).n_obs == fit.n_obs
    quarters = pd.period_range("2030Q1", periods=2, freq="Q")[::-1]
    ahead = fit.forecast("y", {"trial": quarters, "x": [-5.0, 9.0]}, n=10_000).mean.reshape(-1, 2)
    expected = plain.forecast("y", {"x": [9.0, -5.0]}, n=10_000).mean.reshape(-1, 2)
    assert_allclose(ahead[:, ::-1], expected, atol=0.07)
    with pytest.raises(pmle.DataError, match="held periods of Q-DEC in the fit"):
        fit.forecast("y", {"trial": [1000], "x": [0.0]})


def test_a_saved_fit_knows_its_sequences(panel, tmp_path):
    table, fit = panel
    fit.save(path := tmp_path / "panel.pmle")
    loaded = pmle.load(path, autoregression(**BY_SUBJECT))
    assert_allclose(loaded.predict("y", table), fit.predict("y", table))
    with pytest.raises(pmle.ModelError, match="sequence, order and condition_on must be"):
        pmle.load(path, autoregression(sequence="subject"))

    @pmle.story(fit.model._definition.declarations, condition_on=1, **BY_SUBJECT)
    def other(p, row):
        row.draw("y", dist.Normal(row.linear("mu") - p["phi"] * row.previous("y", 0.0), p["sd"]))

    with pytest.raises(pmle.ModelError, match="other log-densities"):
        pmle.load(path, other)


def test_streamed_sequences_and_minibatches_give_the_same_fit(panel, tmp_path, monkeypatch):
    table, fit = panel
    table.sort_values("subject").to_parquet(tmp_path / "panel.parquet")
    monkeypatch.setattr(stream.Source, "block_rows", lambda *_: 40)
    streamed = pmle.fit(fit.model, pyarrow.dataset.dataset(tmp_path))
    for other in (streamed, pmle.fit(fit.model, table, batch_size=8, devices=1)):
        assert_allclose([*numbers(other), other.n_obs], [*numbers(fit), fit.n_obs], rtol=1e-5)
    robust = [pmle.wald(each, "phi", robust=True).stderr for each in (streamed, fit)]
    assert_allclose(*robust, rtol=1e-5)


def test_one_sequence_has_robust_errors_by_row_and_is_not_resampled():
    table = switching_rows([60])
    fit = pmle.fit(autoregression(order="trial"), table)
    expected = least_squares(table)[0].fit(cov_type="HC0").bse
    assert_allclose(pmle.wald(fit, robust=True).to_dict()["stderr"][:3], expected, rtol=1e-6)
    with pytest.raises(pmle.DataError, match="resampling takes whole sequences"):
        pmle.bootstrap(fit)
    with pytest.raises(pmle.DataError, match="cross-validation takes whole sequences"):
        pmle.cross_validate(fit.model, table)


def test_a_given_row_may_have_no_derivative():
    @pmle.story({"variance": pmle.positive()}, condition_on=1)
    def wiener(p, row):
        wait = row["t"] - row.previous("t", row["t"])
        row.draw("y", dist.Normal(row.previous("y", 0.0), jnp.sqrt(p["variance"] * wait)))

    fit = pmle.fit(wiener, {"t": [0.0, 1.0, 5.0], "y": [3.0, 4.0, 0.0]}, starts=1)
    assert_allclose(fit.params["variance"], (1 + 16 / 4) / 2)


def test_a_long_moving_average_is_at_its_least_squares():
    @pmle.story({"theta": pmle.interval(-1, 1), "sd": pmle.positive()})
    def moving_average(p, row):
        mean = p["theta"] * row.previous("error", 0.0)
        row.carry("error", row.draw("y", dist.Normal(mean, p["sd"])) - mean)

    y = signal.lfilter([2, 1], 1, np.random.default_rng(0).normal(size=40_000))
    best = optimize.least_squares(
        lambda theta: signal.lfilter([1], [1, *theta], y), 0.4, ftol=1e-14
    )
    sd = best.fun.std()
    errors = [sd / np.linalg.norm(best.jac), sd / np.sqrt(2 * len(y))]
    fit = pmle.fit(moving_average, y, starts=1)
    assert_allclose(numbers(fit)[:2], [best.x[0], np.sqrt(np.mean(best.fun**2))], rtol=1e-6)
    assert_allclose(numbers(fit)[2:], errors, rtol=0.02)


def test_each_subject_is_fitted_as_by_scipy():
    table = choices([100, 120, 90, 128])
    fits = pmle.fit_each(learner, table, by="subject", starts=1)
    for k, rows in enumerate(subjects(table)):
        best = optimize.minimize(
            lambda p, rows=rows: -learning_terms(rows, *p).sum(),
            [0.5, 2.0],
            bounds=[(0, 1), (0, 50)],
            tol=1e-12,
        )
        assert_allclose([fits.params["alpha"][k], fits.params["beta"][k]], best.x, rtol=1e-4)
        assert_allclose([fits.log_likelihood[k], fits.n_obs[k]], [-best.fun, len(rows)])
    assert_allclose(fits.log_prob(table).sum(), fits.log_likelihood.sum())


def test_a_hierarchical_learner_is_at_the_maximum_of_its_integral():
    table, u = choices([30, 22, 17, 32, 25]), np.linspace(-6, 5, 601)
    fit = pmle.fit(learners.fix({"sd": 0.7}), table, starts=1)

    def joint(rows, a, beta):
        terms = learning_terms(rows, special.expit(u), beta).sum(axis=0)
        return terms + special.log_softmax(-0.5 * ((u - a) / 0.7) ** 2)

    def loss(p):
        return -sum(special.logsumexp(joint(rows, *p)) for rows in subjects(table))

    best = optimize.minimize(loss, [0.0, 3.0])
    assert_allclose([fit.params["a"], fit.params["beta"]], best.x, atol=1e-4)
    assert_allclose(fit.log_likelihood, -best.fun, atol=1e-6)
    shares = np.array([special.softmax(joint(rows, *best.x)) for rows in subjects(table)])
    assert_allclose(fit.effects("u").value, shares @ u, atol=1e-4)
    one_more = [pd.concat([rows, rows.tail(1)]) for rows in subjects(table)]
    chances = [chance_of_1(rows, special.expit(u), best.x[1])[-1] for rows in one_more]
    ahead = fit.forecast("choice", {"reward": [1.0]}, n=20_000)
    assert_allclose(ahead.probs[:, 1], (shares * chances).sum(axis=1), atol=0.012)


def test_a_chain_is_forecast_from_its_last_state_and_has_residuals_one_step_ahead():
    table = switching_rows([5, 1, 4])
    fit, residuals, states = pmle.fit(switching.fix(SWITCHING), table), {}, []
    for rows in subjects(table):
        paths, means, moves, of_y, signs = switching_paths(rows)
        weights = special.softmax(np.cumsum(moves + of_y + signs, axis=1) - of_y - signs, axis=0)
        residuals |= (rows.y - (weights * means).sum(axis=0)).to_dict()
        last = special.softmax((moves + of_y + signs).sum(axis=1)) @ paths[:, -1]
        states.append(last * special.expit(0.5) + (1 - last) * special.expit(-1.0))
    assert_allclose(fit.residuals("y", kind="response"), pd.Series(residuals).sort_index())
    assert_allclose(fit.forecast("state", {"x": [0.0]}, n=20_000).mean, states, atol=0.012)
