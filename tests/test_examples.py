"""Each example's answer agrees with a closed form, another package or the simulated truth."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, optimize, special, stats

from tests.helpers import numbers, reference

ROOT = Path(__file__).resolve().parent.parent


# Each check takes the global ran of the example of its name, and what that printed.


def assert_near_truth(fit, truth):
    for name, value in truth.items():
        assert np.all(np.abs(fit.params[name] - np.asarray(value)) < 3.5 * fit.stderr[name]), name


def check_brand_loyalty(ran, printed):
    """Against the same likelihood as a loop, whose slope must vanish at the estimates."""
    rows, brands, fit = ran["purchases"], ran["BRANDS"], ran["fit"]
    prices = np.column_stack([rows[brand] for brand in brands])
    chosen = np.equal.outer(rows["brand"], brands)

    def log_likelihood(values):
        *appeal, price, loyalty, memory = values
        habits = np.full(prices.shape, 0.25)
        for t in np.flatnonzero(np.diff(rows["household"]) == 0):
            habits[t + 1] = memory * habits[t] + (1 - memory) * chosen[t]
        return special.log_softmax(appeal + price * prices + loyalty * habits, axis=1)[chosen].sum()

    estimates = fit.to_dict()["value"]
    assert_allclose(fit.log_likelihood, log_likelihood(estimates))
    assert_allclose(optimize.approx_fprime(estimates, log_likelihood), 0, atol=1e-3)


def check_coin_posterior(ran, printed):
    for n, line in zip((10, 30, 50), printed.splitlines()[2:], strict=True):
        heads = ran["flips"][:n].sum()
        beta = stats.beta(2 + heads, 2 + n - heads)
        expected = [n, heads, heads / n, (heads + 1) / (n + 2), beta.mean(), *beta.interval(0.95)]
        assert_allclose(np.array(re.findall(r"[\d.]+", line)[:7], float), expected, atol=6e-4)


def check_coin_then_die(ran, printed):
    coin, roll = np.asarray(ran["rolls"]["coin"]), np.asarray(ran["rolls"]["roll"])
    counts = np.array([np.bincount(roll[coin == side], minlength=7)[1:] for side in "TH"])
    assert_allclose(ran["fit"].params["bias"], np.mean(coin == "H"), rtol=1e-5)
    assert_allclose(ran["fit"].params["dice"], counts / counts.sum(1, keepdims=True), rtol=1e-5)
    assert re.findall(r"Status: (\w+)", printed) == ["regular", "regular", "unidentified"]
    assert_near_truth(ran["partial"], {"bias": 0.4, "dice": [[1 / 6] * 6, [0.1] * 5 + [0.5]]})


def check_discriminant_analysis(ran, printed):
    species = ran["iris"].groupby("species")
    assert_allclose(ran["fit"].params["mean"], species.mean(), rtol=1e-5)
    residuals = ran["data"]["size"] - species.transform("mean")
    assert_allclose(ran["fit"].params["cov"], residuals.cov(ddof=0), rtol=1e-4)
    assert "147 of 150" in printed


def check_discoveries(ran, printed):
    """Against mgcv's gam(count ~ s(year), family = poisson, method = "REML")."""
    assert_allclose(ran["fit"].log_likelihood, -207.114049, atol=1e-5)
    assert_allclose(ran["fit"].edf["rate.s(year)"], 3.769164, rtol=1e-5)
    assert_allclose(np.log(ran["rates"].value[[0, -1]]), [0.7505273, 0.1402165], rtol=1e-5)
    assert Path("discoveries.png").exists()


def check_hidden_markov(ran, printed):
    """Against the best start of hmmlearn 0.3.3's PoissonHMM, with equal initial probabilities."""
    assert_allclose(ran["fit"].log_likelihood, -206.168380, atol=1e-5)
    assert_allclose(np.sort(ran["fit"].params["rate"]), [2.478547, 5.765415], rtol=1e-4)


def check_influenza(ran, printed):
    """Against SciPy's solver, with the curvature from differences of its log-likelihood."""

    def log_likelihood(beta, gamma, size):
        def change(t, y):
            return [-beta * y[0] * y[1] / 763, beta * y[0] * y[1] / 763 - gamma * y[1]]

        days = ran["outbreak"]["day"]
        mean = integrate.solve_ivp(change, (0, 14), [762, 1], "DOP853", days, rtol=1e-12).y[1]
        return stats.nbinom.logpmf(ran["outbreak"]["in_bed"], size, size / (size + mean)).sum()

    fit = ran["fit"]
    best, errors = (np.array([*values.values()]) for values in (fit.params, fit.stderr))
    assert_allclose(fit.log_likelihood, log_likelihood(*best), atol=1e-5)
    moves = 0.002 * np.diag(errors)

    def slopes(x):
        return np.array([log_likelihood(*x + m) - log_likelihood(*x - m) for m in moves]) / 0.004

    curvature = np.array([slopes(best - m) - slopes(best + m) for m in moves]) / 0.004
    assert_allclose(slopes(best), 0, atol=1e-3)
    assert_allclose(np.linalg.inv(curvature).diagonal(), 1, rtol=1e-3)


def check_inverse_probability(ran, printed):
    """Against Bayes' rule, written out."""
    ill = 0.01 * 0.95 / (0.01 * 0.95 + 0.99 * 0.05)
    share = np.arange(11) / 10
    urn = stats.binom.pmf(3, 10, share) / stats.binom.pmf(3, 10, share).sum()
    assert_allclose(ran["after_test"].probs, [1 - ill, ill])
    assert_allclose(ran["after_draws"].probs, urn, atol=1e-12)
    assert f"probability {urn @ share:.4f}" in printed


def check_item_response(ran, printed):
    """Against SciPy's maximum of the likelihood, integrated on a fixed Gauss-Hermite grid."""
    answers = ran["patterns"].drop(columns="people").to_numpy()
    ability, weight = np.polynomial.hermite_e.hermegauss(61)

    def loss(theta):
        right = special.expit(theta[:5] * (ability[:, None] - theta[5:]))
        chance = np.where(answers[:, None], right, 1 - right).prod(axis=2) @ weight / weight.sum()
        return -ran["patterns"]["people"].to_numpy() @ np.log(chance)

    best, fit = optimize.minimize(loss, np.repeat([1.0, -1.0], 5), jac="3-point"), ran["fit"]
    assert_allclose(fit.log_likelihood, -best.fun, atol=1e-5)
    assert_allclose([*fit.params["slope"], *fit.params["difficulty"]], best.x, atol=1e-3)


def check_loaded_die(ran, printed):
    counts = np.bincount(ran["rolls"])[1:]
    for fit in (ran["fit"], ran["ascent"]):
        assert_allclose(fit.params["face"], counts / 9, atol=2e-4)
    expected = stats.power_divergence(counts, lambda_="log-likelihood")
    assert_allclose([ran["test"].statistic, ran["test"].p_value], expected, rtol=1e-5)


def check_neural_network(ran, printed):
    """On new inputs, the network explains most of the function that the data came from."""
    x = np.random.default_rng(1).normal(size=(2000, 12))
    truth = np.sin(x[:, 0]) + 0.5 * x[:, 1] * x[:, 2]
    error = truth - np.asarray(ran["predict"](ran["fit"].params["net"], x))
    assert ran["fit"].converged and np.mean(error**2) < 0.3 * truth.var()


def check_nuts(ran, printed):
    """Against the conjugate posterior."""
    values, draws = ran["values"], ran["draws"]
    shape, scale = 2 + 7 / 2, 1 + 8 * values.var() / 2
    variance = stats.invgamma(shape, scale=scale)
    mean = stats.t(2 * shape, values.mean(), np.sqrt(scale / shape / 8))
    assert stats.kstest(draws["variance"], variance.cdf).statistic < 0.03
    assert stats.kstest(draws["mean"], mean.cdf).statistic < 0.03


def check_occupancy(ran, printed):
    fit, p = ran["fit"], ran["fit"].params
    assert_near_truth(fit, ran["truth"])
    seen = ran["visits"]["seen"].reshape(200, 4).sum(axis=1)
    prior = special.expit(p["base"] + p["forest"] * ran["sites"]["cover"])
    present = prior * p["detect"] ** seen * (1 - p["detect"]) ** (4 - seen)
    likelihood = present + (1 - prior) * (seen == 0)
    assert_allclose(fit.log_likelihood, np.log(likelihood).sum())
    assert f"occupied: {np.sum(present / likelihood):.0f}\n" in printed


def check_old_faithful(ran, printed):
    """Against the R package mclust 6.0.0."""
    p = ran["fit"].params
    assert_allclose(ran["fit"].log_likelihood, -1034.001750, atol=1e-5)
    found = np.array([p["share"], p["mean"], p["sd"]])[:, np.argsort(p["mean"])]
    expected = [[0.360886, 0.639114], [54.61486, 80.09107], [5.87122, 5.86773]]
    assert_allclose(found, expected, rtol=1e-4)


def check_random_slopes(ran, printed):
    """Against `lmer(reaction ~ days + (days | subject), REML = FALSE)` of lme4 1.1-31."""
    p = ran["fit"].params
    assert_allclose(ran["fit"].log_likelihood, -875.969672, atol=1e-5)
    found = [*p["beta"], *np.sqrt(np.diag(p["cov"])), p["sigma"]]
    assert_allclose(found, [251.4051, 10.46729, 23.78057, 5.716835, 25.59182], rtol=1e-4)


def check_school_closure(ran, printed):
    assert_near_truth(ran["fit"], {"shape": 2, "scale": 2.5, "a": -4, "b": 0.6})
    p = ran["fit"].params
    assert str(special.expit(p["a"] + p["b"] * np.array([2, 6, 12])).round(2)) in printed


def check_snowfall(ran, printed):
    inches = ran["winters"]["inches"]
    gamma, exponential, normal = (fit.params for fit in ran["fits"].values())
    shape, _, scale = stats.gamma.fit(inches, floc=0)
    assert_allclose([gamma["shape"], gamma["scale"]], [shape, scale], rtol=1e-5)
    assert_allclose(exponential["rate"], 1 / inches.mean(), rtol=1e-5)
    assert_allclose([normal["mean"], normal["sd"]], stats.norm.fit(inches), rtol=1e-5)
    assert Path("snowfall.png").exists()


def check_spam_filter(ran, printed):
    """Against add-one smoothing in closed form."""
    kinds = ran["train"]["features"].groupby(ran["train"]["kind"])
    sizes = kinds.size().to_numpy()
    assert_allclose(ran["fit"].params["spam"], (sizes[1] + 1) / (sizes.sum() + 2), rtol=1e-5)
    assert_allclose(ran["fit"].params["has"], (kinds.sum() + 1) / (sizes[:, None] + 2), rtol=1e-4)


def check_upper_limit(ran, printed):
    """Against SciPy, with the power law's constant in closed form."""
    mass, fit = ran["events"]["mass"], ran["fit"]

    def loss(others, signal):
        background, index, width = others
        falling = stats.truncpareto.pdf(mass, index - 1, 1.6, scale=100)
        density = signal * stats.norm.pdf(mass, 125, width) + background * falling
        return signal + background - np.log(density).sum() - stats.norm.logpdf(width, 2, 0.2)

    signal, *others = fit.params.values()
    assert_allclose(-loss(others, signal), fit.log_likelihood + fit.log_prior, rtol=1e-11)
    at_limit = optimize.minimize(loss, others, (ran["limit"].upper,), "Nelder-Mead").fun
    assert_allclose(2 * (at_limit - loss(others, signal)), stats.chi2.ppf(0.9, 1), rtol=1e-4)
    assert stats.kstest(mass, stats.truncpareto(3, 1.6, scale=100).cdf).pvalue > 0.01


def check_volatility(ran, printed):
    """Against fGarch's garchFit(~garch(1, 1)), with the errors of the observed information."""
    answers, fit = reference("dem2gbp_garch")[0], ran["fit"]
    assert_allclose([fit.log_likelihood, fit.n_obs], [answers["log_likelihood"], 1974], atol=1e-5)
    expected = [answers[part][name] for part in ("estimates", "stderr") for name in fit.names]
    assert_allclose(numbers(fit), expected, rtol=2e-5)
    assert_allclose(ran["ahead"].sd, [0.383396, 0.389542, 0.395347, 0.400836], rtol=0.01)


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.stem)
def test_example(path, capsys, monkeypatch, tmp_path):
    check = globals().get(f"check_{path.stem}")
    assert check, f"add check_{path.stem}, which tests this example's answer"
    monkeypatch.chdir(tmp_path)
    ran = runpy.run_path(str(path), run_name="__main__")
    printed = capsys.readouterr().out
    assert printed and "unfinished" not in printed
    check(ran, printed)
