"""Latents along time and space, against dense normal densities, R's fits and exact integrals."""

import datetime

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import linalg, optimize, sparse, special, stats

import pmle
from pmle import dist
from tests.helpers import named, quiet_fit
from tests.reference_tables import from_r

SCALES = {"step": pmle.positive(), "noise": pmle.positive()}


def walk(order):
    @pmle.story(SCALES | {"shift": pmle.real()})
    def level(p, row):
        level = row.latent("level", dist.RandomWalk(p["step"], order), along="year")
        row.draw("flow", dist.Normal(level + p["shift"], p["noise"]))

    return level


LOCAL_LEVEL = walk(1).fix({"shift": 0.0})


@pytest.fixture(scope="module")
def nile():
    """Cobb (1978)."""
    return from_r("datasets", "Nile", "year=time flow=value")


def test_the_level_of_the_nile(nile, tmp_path):
    """Against R's arima on the differences, and its KalmanSmooth."""
    fit = pmle.fit(LOCAL_LEVEL, nile.sample(frac=1, random_state=0))
    assert_allclose(fit.log_likelihood, -632.545625103, rtol=0, atol=1e-8)
    sds, errors = (np.array([x["step"], x["noise"]]) for x in (fit.params, fit.stderr))
    assert_allclose(sds**2, [1469.17636, 15098.5183], rtol=1e-6)
    assert_allclose(2 * sds * errors, [1280.375, 3145.548], rtol=1e-4)
    effects = fit.effects("level")
    assert effects.names[0] == "level[1871]"
    assert_allclose(effects.value[:2], [1111.668674, 1110.857988], rtol=1e-8)
    assert_allclose(effects.stderr[-2:] ** 2, [3242.92387, 4032.17235], rtol=1e-6)

    fit.save(tmp_path / "nile.pmle")
    loaded = pmle.load(tmp_path / "nile.pmle", LOCAL_LEVEL)
    forecast = loaded.posterior("flow", {"year": [1980]})
    assert_allclose(forecast.mean, effects.value[-1])
    assert_allclose(forecast.sd**2, 4032.17235 + 10 * 1469.17636 + 15098.5183, rtol=1e-6)
    with pytest.raises(pmle.ModelError, match="other log-densities"):
        pmle.load(tmp_path / "nile.pmle", walk(2).fix({"shift": 0.0}))

    interval = pmle.profile(fit, "step")
    for end in (interval.lower, interval.upper):
        there = pmle.fit(LOCAL_LEVEL.fix({"step": float(end)}), nile)
        assert_allclose(2 * (fit.log_likelihood - there.log_likelihood), 3.841459, atol=1e-3)
    assert 0.5 < pmle.bootstrap(fit, "noise", parametric=True, n=8).stderr / errors[1] < 2
    with pytest.raises(pmle.ModelError, match="flat prior"):
        fit.sample({"year": [1980]})
    with pytest.raises(pmle.ModelError, match="no typical value"):
        pmle.wald(fit, pmle.prediction("flow"))
    with pytest.raises(pmle.DataError, match="held numbers in the fit"):
        fit.posterior("level", {"year": [datetime.date(1980, 1, 1)]})


def test_the_verdicts_of_a_walk(nile):
    beside_intercept = quiet_fit(walk(1), nile)
    assert named(beside_intercept, "unidentified") == {"shift"}
    assert_allclose(beside_intercept.stderr["noise"], 12.79968, rtol=1e-5)
    no_walk = pmle.fit(pmle.iid(dist.Normal), nile["flow"].to_numpy())
    with pytest.raises(pmle.ModelError, match=r"random walks \(none, against order 1 in 1 series"):
        pmle.lr_test(no_walk, beside_intercept)
    with pytest.raises(pmle.ModelError, match="differ in their random walks"):
        pmle.compare({"constant": no_walk, "walk": beside_intercept})

    flow = 900 + 100 * np.cos(2.0 * np.arange(100))
    constant = pmle.fit(LOCAL_LEVEL, nile.assign(flow=flow))
    assert named(constant, "boundary") == {"step"}
    assert_allclose(constant.params["noise"], flow.std(ddof=1), rtol=1e-6)


def test_counts_that_are_all_zero_leave_a_walk_without_a_level():
    @pmle.story({"step": pmle.positive()})
    def counts(p, row):
        level = row.latent("level", dist.RandomWalk(p["step"]), along="day", per="trap")
        row.draw("count", dist.Poisson(log_rate=level))

    with pytest.raises(pmle.ModelError, match="counts that are all 0"):
        pmle.fit(counts, {"trap": [1, 1, 2, 2], "day": [1, 2, 1, 2], "count": [3, 9, 0, 0]})


def test_a_walk_of_order_two_interpolates_and_forecasts():
    """Dates count in days, and may be repeated, unsorted or absent."""
    rng, days = np.random.default_rng(0), np.array([9, 3, 4, 4, 7, 12, 13, 10])
    flow, start = rng.normal(days, 1.0), pd.Timestamp("2024-02-20")
    model = walk(2).fix({"shift": 0.0, "step": 0.7, "noise": 1.3})
    fit = pmle.fit(model, {"year": start + pd.to_timedelta(days, "D"), "flow": flow})

    seen, steps = np.eye(18)[days] / 1.3, np.diff(np.eye(18), 2, axis=0) / 0.7
    cov = np.linalg.inv(seen.T @ seen + steps.T @ steps)
    mode = cov @ seen.T @ flow / 1.3
    joint = stats.norm.logpdf(flow, mode[days], 1.3).sum()
    joint += stats.norm.logpdf(np.diff(mode, 2), 0, 0.7).sum()
    assert_allclose(fit.log_likelihood, joint + np.linalg.slogdet(2 * np.pi * cov)[1] / 2)
    asked = np.array([17, 0, 5, 4, 13, 15])
    posterior = fit.posterior("level", {"year": start + pd.to_timedelta(asked, "D")})
    assert_allclose(posterior.mean, mode[asked])
    assert_allclose(posterior.sd**2, cov.diagonal()[asked])
    with pytest.raises(pmle.DataError, match="is text, but it held dates in the fit"):
        fit.posterior("level", {"year": ["2024-03-01"]})


def test_autoregressive_errors_beside_a_random_intercept():
    """Against nlme's lme with corAR1, on the data of Potthoff and Roy (1964)."""

    @pmle.story(
        {
            "mu": pmle.linear("age * sex + (1 | child)"),
            "rho": pmle.interval(-1, 1),
            "sd": pmle.positive(),
            "noise": pmle.positive(),
        }
    )
    def growth(p, row):
        error = row.latent("error", dist.AR1(p["rho"], p["sd"]), along="visit", per="child")
        row.draw("distance", dist.Normal(row.linear("mu") + error, p["noise"]))

    data = from_r("nlme", "Orthodont", "distance age child=Subject Sex")
    data["visit"] = data["age"] // 2
    fit = pmle.fit(growth.fix({"noise": 1e-4}), data, reml="mu")
    assert_allclose(fit.log_likelihood, -216.854056, rtol=0, atol=1e-5)
    assert_allclose([fit.params["rho"], fit.params["sd"]], [-0.0375331, 1.3731], atol=1e-4)
    assert_allclose(fit.stderr["mu"]["coef"][2:], [1.514928, 0.1190527], rtol=1e-4)
    rng, child = np.random.default_rng(1), np.arange(108) // 4
    smooth = 3 * rng.normal(size=27)[child] + np.convolve(rng.normal(size=109), [1, 1], "valid")
    assert named(pmle.fit(growth, data.assign(distance=smooth)), "boundary") == {"noise"}
    with pytest.raises(pmle.ModelError, match="make it about 1e-4"):
        pmle.fit(growth.fix({"noise": 1e-6}), data)


def test_a_simulated_series_is_unrelated_to_numpys_draws_with_the_same_seed():
    @pmle.story({"sd": pmle.positive()})
    def series(p, row):
        row.draw("y", dist.Normal(row.latent("e", dist.AR1(0.3, p["sd"]), along="time"), 0.5))

    errors = series.sample({"sd": 1.0}, {"time": np.arange(400)}, seed=0)["e"]
    covariate = np.random.default_rng(0).normal(size=400)
    assert abs(np.corrcoef(covariate, errors)[0, 1]) < 3 / 400**0.5


def test_series_with_uneven_times_and_a_scale_for_each_kind():
    @pmle.story({"rho": pmle.unit_interval(), "sd": pmle.positive(2)})
    def series(p, row):
        prior = dist.AR1(p["rho"] ** (1 + row["kind"]), p["sd"][row["kind"]])
        row.draw("y", dist.Normal(row.latent("e", prior, along="time", per="unit"), 0.5))

    rng, unit = np.random.default_rng(1), np.append(np.arange(60) % 6, [0, 1, 1, 6, 6])
    table = pd.DataFrame({"unit": unit, "kind": unit % 2, "time": rng.integers(0, 40, 65) / 4})
    table.loc[60:62, "time"] = -0.3, 4.1, 12.0
    data = pd.DataFrame(series.sample({"rho": 0.8, "sd": [1.0, 2.0]}, table))
    fitted, new = data[:60], data[60:].reset_index(drop=True)

    def cov(rho, *sd):
        time, kind = table["time"].to_numpy(), unit % 2
        alike = (rho ** (1 + kind)) ** np.abs(time - time[:, None]) * (unit == unit[:, None])
        return np.array(sd)[kind] ** 2 * alike + 0.25 * np.eye(65)

    def level(v):
        return stats.multivariate_normal.logpdf(fitted["y"], cov=cov(*v)[:60, :60])

    fit = pmle.fit(series, fitted)
    v = np.array(fit.to_dict()["value"])
    assert_allclose(fit.log_likelihood, level(v))
    assert_allclose(optimize.approx_fprime(v, level), 0, atol=1e-4)
    assert_allclose(fit.log_prob(fitted).sum(), level(v))

    # Each new row of the new unit is predicted from its other one.
    whole, y = cov(*v), data["y"].to_numpy()
    posterior = fit.posterior("y", new.assign(y=new["y"].where(new["unit"] == 6)))
    for k in range(5):
        given = [*range(60), *{3: [64], 4: [63]}.get(k, [])]
        gain = np.linalg.solve(whole[np.ix_(given, given)], whole[given, 60 + k])
        assert_allclose(posterior.mean[k], gain @ y[given], atol=1e-9)
        assert_allclose(posterior.sd[k] ** 2, whole[60 + k, 60 + k] - gain @ whole[given, 60 + k])


PATH = sparse.diags_array([np.ones(14)] * 2, offsets=[-1, 1])
NEIGHBOURS = sparse.kronsum(PATH, PATH)
COUNTS = sparse.diags_array(NEIGHBOURS.sum(axis=1))
DISTRICTS = [f"d{k}" for k in range(225)]


@pmle.story(
    {"mean": pmle.real(), "tau": pmle.positive(), "rho": pmle.unit_interval()},
    levels={"district": DISTRICTS},
)
def cases(p, row):
    field = dist.MarkovField([COUNTS, NEIGHBOURS], [p["tau"], -p["tau"] * p["rho"]])
    row.draw("y", dist.Poisson(jnp.exp(p["mean"] + row.latent("u", field, along="district"))))


def test_counts_on_a_lattice():
    data = cases.sample({"mean": 2.0, "tau": 1.0, "rho": 0.9}, {"district": DISTRICTS})
    root = linalg.cholesky((COUNTS - 0.9 * NEIGHBOURS).toarray())
    assert stats.kstest(root @ data["u"], "norm").pvalue > 0.01
    y, seen = data["y"], np.arange(225) != 17

    def laplace(v):
        precision, u = v[1] * (COUNTS - v[2] * NEIGHBOURS).toarray(), np.log(y + 1.0) - v[0]
        for _ in range(9):
            rate = seen * np.exp(v[0] + u)
            bend = precision + np.diag(rate)
            u = u + linalg.solve(bend, seen * y - rate - precision @ u, assume_a="pos")
        joint = seen @ stats.poisson.logpmf(y, np.exp(v[0] + u)) - u @ precision @ u / 2
        return joint + (np.linalg.slogdet(precision)[1] - np.linalg.slogdet(bend)[1]) / 2, u, bend

    fit = pmle.fit(cases, {"district": DISTRICTS[::-1], "y": np.where(seen, y, np.nan)[::-1]})
    v = np.array(fit.to_dict()["value"])
    level, mode, bend = laplace(v)
    assert fit.status == "regular" and not fit.findings
    assert_allclose(fit.log_likelihood, level, rtol=0, atol=1e-8)
    slopes = [laplace(v + step)[0] - laplace(v - step)[0] for step in 1e-5 * np.eye(3)]
    assert_allclose(np.array(slopes) / 2e-5, 0, atol=1e-4)
    effects = fit.effects("u")
    assert_allclose(effects.value, mode, atol=1e-8)
    assert_allclose(effects.cov, np.linalg.inv(bend), atol=1e-8)

    with pytest.raises(pmle.ModelError, match="intrinsic CAR"):
        pmle.fit(cases.fix({"mean": 2.0, "tau": 1.0, "rho": 1.0}), data)


def test_a_poor_approximation_is_reported():
    """With a correlation of 0 the integrals are of one dimension, and so known exactly."""

    @pmle.story({"mean": pmle.real(), "sd": pmle.positive()})
    def trials(p, row):
        u = row.latent("u", dist.AR1(0.0, p["sd"]), along="time")
        row.draw("y", dist.Binomial(4, logit=p["mean"] + u))

    data = trials.sample({"mean": -1.0, "sd": 1.0}, {"time": np.arange(3000)})
    fit, (x, w) = pmle.fit(trials, data), special.roots_hermitenorm(60)

    def exact(v):
        chances = stats.binom.pmf(np.arange(5)[:, None], 4, special.expit(v[0] + v[1] * x))
        return np.bincount(data["y"]) @ np.log(chances @ w / w.sum())

    v = fit.to_dict()["value"]
    shift = (optimize.minimize(lambda v: -exact(v), v).x[1] - v[1]) / fit.stderr["sd"]
    (remark,) = fit.findings
    assert remark.kind == "quadrature" and "sd is too low by about" in remark.message
    assert_allclose(float(remark.message.split("about ")[1].split()[0]), shift, rtol=0.25)
    error = float(str(fit).split("error of about")[1].split()[0])
    assert_allclose(error, exact(v) - fit.log_likelihood, rtol=0.25)


def test_a_class_above_crossed_effects():
    @pmle.story({"share": pmle.unit_interval(), "gap": pmle.real(), "sd": pmle.positive()})
    def batches(p, row):
        is_high = row.latent("is_high", dist.Bernoulli(p["share"]), per="batch")
        a = row.latent("a", dist.Normal(0.0, p["sd"]), per="a_group")
        b = row.latent("b", dist.Normal(0.0, 0.5), per="b_group")
        row.draw("y", dist.Normal(p["gap"] * is_high + a + b, 1.0))

    batch, a, b = np.indices((30, 2, 3)).reshape(3, -1)
    table = {"batch": batch, "a_group": 2 * batch + a, "b_group": 3 * batch + b}
    truth = {"share": 0.4, "gap": 2.5, "sd": 0.8}
    data = batches.sample(truth, table)

    def level(v):
        cov = v[2] ** 2 * (a[:6] == a[:6, None]) + 0.25 * (b[:6] == b[:6, None]) + np.eye(6)
        low, high = (
            stats.multivariate_normal.pdf(data["y"].reshape(30, 6) - gap, cov=cov)
            for gap in (0, v[1])
        )
        return np.log((1 - v[0]) * low + v[0] * high).sum()

    fit = pmle.fit(batches, data, init=truth, starts=1)
    v = np.array(fit.to_dict()["value"])
    assert_allclose(fit.log_likelihood, level(v))
    assert_allclose(optimize.approx_fprime(v, level), 0, atol=1e-4)


@pytest.mark.parametrize(
    ("prior", "along", "time", "message"),
    [
        (lambda: dist.AR1(0.5, 1.0), None, [0, 1], "along=column"),
        (lambda: dist.Normal(0.0, 1.0), "time", [0, 1], "needs an AR1"),
        (lambda: dist.AR1(1.5, 1.0), "time", [0, 1], "rho is 1.5"),
        (lambda: dist.AR1(0.5, 1.0), "time", ["a", "b"], "needs an order"),
        (lambda: dist.AR1(0.5, 1.0), "time", [0, None], "row 1 is missing"),
        (lambda: dist.RandomWalk(1.0, 3), "time", [0, 1], "order must be 1 or 2"),
        (lambda: dist.RandomWalk(1.0, 2), "time", [0, 1.5], "row 1 is 1.5.*whole times"),
        (lambda: dist.RandomWalk(1.0, 2), "time", [1, 1], "at least two values"),
        (lambda: dist.MarkovField([np.eye(3)], [1.0]), "time", [0, 1], "3 rows.*2 levels"),
        (lambda: dist.MarkovField([np.tri(2)], [1.0]), "time", [0, 1], "must be symmetric"),
        (lambda: dist.MarkovField([np.eye(2)], [1.0, 2.0]), "time", [0, 1], "weights must be"),
    ],
)
def test_what_is_refused(prior, along, time, message):
    @pmle.story({"sd": pmle.positive()})
    def model(p, row):
        row.draw("y", dist.Normal(row.latent("u", prior(), along=along), p["sd"]))

    with pytest.raises((pmle.ModelError, pmle.DataError), match=message):
        pmle.fit(model, {"time": time, "y": [0.3, 0.1]})


def test_the_unit_of_time_only_rescales_a_correlation():
    @pmle.story({"rho": pmle.interval(-1, 1), "sd": pmle.positive()})
    def series(p, row):
        row.draw("y", dist.Normal(row.latent("u", dist.AR1(p["rho"], p["sd"]), along="t"), 0.5))

    t = np.arange(40)
    y = np.sin(t / 3) + np.random.default_rng(0).normal(0, 0.5, 40)
    days, seconds = (pmle.fit(series, {"t": unit * t, "y": y}) for unit in (1, 86400))
    assert seconds.params["rho"] > 0 and abs(seconds.log_likelihood - days.log_likelihood) < 1e-6
    assert abs(seconds.params["rho"] ** 86400 - days.params["rho"]) < 1e-5
    with pytest.raises(pmle.ModelError, match="in a smaller unit"):
        pmle.fit(series, {"t": t / 1440, "y": y})
