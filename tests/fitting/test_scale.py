"""Shortcuts for many rows or many groups give the answer and the verdict of the plain fit."""

import gc
import pickle
import weakref

import numpy as np
import optax
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import pmle
from pmle import dist
from tests.helpers import named, numbers, problem_of, quiet_fit

NORMAL = {"loc": pmle.real(), "scale": pmle.positive()}
normal = pmle.story(NORMAL)(lambda p, row: row.draw("y", dist.Normal(**p)))


@pmle.story(
    {"b": pmle.real("g"), "slope": pmle.real(prior=dist.Normal(0, 1e6)), "sd": pmle.positive()}
)
def shifted(p, row):
    row.draw("y", dist.Normal(p["b"][row.code("g")] + p["slope"] * row["x"], p["sd"]))


@pytest.mark.parametrize("rare", [False, True])
def test_sorted_rows_and_a_level_that_occurs_once(rare):
    rng, n = np.random.default_rng(0), 150_001
    x, g = np.sort(rng.normal(50, 10, n)), np.arange(n) * 2 // n
    g[-1] = 2 if rare else 1
    data = {"x": x, "g": g, "y": g + 0.3 * x + rng.normal(size=n)}
    fit = pmle.fit(shifted, data)
    design = np.column_stack([np.eye(2 + rare)[g], x])
    best, (rss,), *_ = np.linalg.lstsq(design, data["y"])
    errors = np.sqrt(rss / n * np.diag(np.linalg.inv(design.T @ design)))
    assert (fit.status, fit.n_obs) == ("regular", n)
    assert_allclose([*fit.params["b"], fit.params["slope"]], best, rtol=0, atol=1e-6 * errors.min())
    assert_allclose([*fit.stderr["b"], fit.stderr["slope"]], errors, rtol=1e-5)
    assert_allclose(
        [fit.log_likelihood, fit.log_prob(data).sum()],
        -n / 2 * np.log(2 * np.pi * np.e * rss / n),
        rtol=1e-12,
    )


def test_one_row_decides_the_verdict():
    rng, n = np.random.default_rng(0), 140_000
    model = pmle.story({"b": pmle.real("X")})(
        lambda p, row: row.draw("y", dist.Bernoulli(logit=row["X"] @ p["b"]))
    )
    data = {
        "X": np.column_stack([np.ones(n), rng.normal(size=n), np.arange(n) == 77]),
        "y": rng.random(n) < 0.5,
    }
    assert named(quiet_fit(model, data), "diverged") == {"b[2]"}
    data["X"][:, 2] = rng.normal(size=n)
    fit = pmle.fit(model, data)
    assert_allclose(
        pmle.fit(model, data, optimizer=optax.lbfgs()).params["b"], fit.params["b"], atol=1e-7
    )
    with pytest.raises(pmle.DataError, match="row 139999 is 2"):
        pmle.fit(model, data | {"y": np.append(data["y"][:-1], 2)})


def test_equal_rows_fold():
    y = np.random.default_rng(0).poisson(3, 50_000).astype(float)
    y[::7] = np.nan
    fit = pmle.fit(pmle.iid(dist.Poisson), y)
    assert problem_of(fit).rows.parts[0].weights.size == 32 and fit.n_obs == np.isfinite(y).sum()
    assert_allclose(
        [fit.params["rate"], fit.log_likelihood], [np.nanmean(y), fit.log_prob(y).sum()]
    )


@pytest.mark.parametrize(
    "family", [dist.Normal, dist.LogNormal, dist.Gamma, dist.InverseGamma, dist.Exponential]
)
def test_sufficient_statistics(family):
    rng = np.random.default_rng(0)
    x, weights = rng.gamma(3, 2e5, 3000), rng.integers(1, 4, 3000)
    x[5] = np.nan
    fit = pmle.fit(pmle.iid(family), x, weights=weights)
    declared = {name: pmle.real() if name == "loc" else pmle.positive() for name in fit.params}
    plain = pmle.log_joint(declared)(lambda p, x: family(**p).log_prob(x))
    plain = pmle.fit(plain, np.delete(x, 5), weights=np.delete(weights, 5), init=fit)
    assert problem_of(fit).rows.parts[0].weights.size <= 2 and fit.n_obs == plain.n_obs
    assert_allclose(
        [fit.log_likelihood, *numbers(fit)],
        [plain.log_likelihood, *numbers(plain)],
        rtol=1e-10,
    )


def ragged():
    rng = np.random.default_rng(0)
    site = rng.permutation(np.repeat(np.arange(300), rng.integers(5, 60, 300)))
    return pd.DataFrame(
        {
            "site": site,
            "half": np.where(site % 2, "odd", "even"),
            "y": rng.normal(site, 1 + site / 10),
        }
    )


def test_each_group_gets_its_own_fit():
    data = ragged()
    fits, groups = pmle.fit_each(normal, data, "site"), data.groupby("site")["y"]
    assert fits.groups == list(range(300)) and fits.converged.all() and not fits._results.others
    assert_allclose(
        [fits.params["loc"], fits.params["scale"]], [groups.mean(), groups.std(ddof=0)], rtol=1e-8
    )
    assert_allclose(fits.stderr["loc"], groups.std(ddof=0) / groups.size() ** 0.5, rtol=1e-6)
    alone = pmle.fit(normal, data[data["site"] == 7])
    assert_allclose(
        [fits[7].bic, fits.log_likelihood[7], pmle.profile(fits[7], "loc").upper],
        [alone.bic, alone.log_likelihood, pmle.profile(alone, "loc").upper],
    )

    new = data[:6]
    assert_allclose(fits.predict("y", new), groups.mean()[new["site"]], rtol=1e-8)
    assert_allclose(fits.posterior("y", new).quantile(0.5), fits.predict("y", new))
    assert_allclose(fits.log_prob(new)[2], fits[new["site"][2]].log_prob(new[2:3]))
    assert pd.DataFrame(
        pickle.loads(
            pickle.dumps(pmle.fit_each(pmle.iid(dist.Normal), data[["half", "y"]], ["half"]))
        ).to_dict()
    ).shape == (2, 7)
    assert "300 regular" in str(fits)
    with pytest.raises(pmle.DataError, match="group 999"):
        fits.predict("y", {"site": [999]})


def test_a_bad_group_spoils_no_other():
    data = {
        "by": list("aaabbbcccdddee"),
        "g": [0, 0, 0, 0, 5, 0] + [0] * 8,
        "y": [1, 2, 6, 1, 2, 3, 4, 4, 4, 1, np.inf, 2, None, None],
    }
    indexed = pmle.story({"loc": pmle.real(1), "scale": pmle.positive()})(
        lambda p, row: row.draw("y", dist.Normal(p["loc"][row["g"]], p["scale"]))
    )
    with pytest.warns(pmle.FitWarning, match="4 of 5 groups") as caught:
        fits = pmle.fit_each(indexed, data, "by")
    assert len(caught) == 1 and list(fits.status) == [
        "regular",
        "failed",
        "unbounded",
        "failed",
        "failed",
    ]
    assert "index 5 in row 4" in fits["b"].findings[0].message and "row 10" in str(fits["d"])
    assert_allclose(fits.params["loc"][:2, 0], [3, np.nan])


def test_a_log_joint_is_never_padded():
    walk = pmle.log_joint({"sd": pmle.positive()})(
        lambda p, d: dist.Normal(d["y"][:-1], p["sd"]).log_prob(d["y"][1:])
    )
    fits = pmle.fit_each(walk, {"y": [0.0, 5, 1, 7, 3, 4, 4, 9]}, [1, 2, 1, 2, 1, 2, 3, 3])
    assert_allclose(fits.params["sd"] ** 2, [2.5, 6.5, 25])


def test_a_model_takes_its_compiled_code_with_it():
    model = pmle.story(NORMAL)(lambda p, row: row.draw("y", dist.Logistic(**p)))
    program = weakref.ref(problem_of(pmle.fit(model, [1.0, 2, 4])).program)
    del model
    gc.collect()
    assert program() is None


def test_the_compiled_loop_of_an_accelerator_gives_the_same_fit(monkeypatch):
    y = np.random.default_rng(0).logistic(50, 3, 140_000)
    model = pmle.story(NORMAL)(lambda p, row: row.draw("y", dist.Logistic(**p)))
    on_host = pmle.fit(model, y)
    monkeypatch.setattr("pmle.fitting.evaluate.objective.on_cpu", lambda: False)
    compiled = pmle.fit(model, y)
    assert compiled.status == "regular"
    assert_allclose([*numbers(compiled)], [*numbers(on_host)], rtol=1e-7)
