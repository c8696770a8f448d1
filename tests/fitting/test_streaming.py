"""Data on disk and minibatches, against the plain fit."""

import numpy as np
import optax
import pyarrow as pa
import pyarrow.dataset as ds
import pytest
from numpy.testing import assert_allclose

import pmle
from pmle import dist
from pmle.data import stream
from pmle.models.story.stream import source
from tests.helpers import named, problem_of, quiet_fit
from tests.pipeline_models import litter_rows, litters, summary, trial, trial_rows


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(stream, "BLOCK_CELLS", 1500)
    monkeypatch.setattr(source, "_SAMPLE_ROWS", 400)
    monkeypatch.setattr(source, "_PREVIEW_ROWS", 100)


def parquet(columns, folder):
    sizes = {"max_rows_per_file": 700, "max_rows_per_group": 300, "preserve_order": True}
    ds.write_dataset(pa.table(columns), folder, format="parquet", **sizes)
    return ds.dataset(folder)


def test_parquet_gives_the_same_fit(tmp_path):
    data = trial_rows(2000)
    plain, fit = (pmle.fit(trial, rows, weights="w") for rows in (data, parquet(data, tmp_path)))
    assert problem_of(fit).rows.streamed and fit.status == "regular" and fit.names == plain.names
    assert_allclose(summary(fit), summary(plain), rtol=1e-5)
    assert_allclose(*(pmle.wald(each, "slope", robust=True).stderr for each in (fit, plain)), 1e-5)
    assert_allclose(*(pmle.profile(each, "slope").upper for each in (fit, plain)), 1e-6)
    with pytest.raises(pmle.ModelError, match="streamed from disk"):
        pmle.bootstrap(fit)
    walked = pmle.fit(trial, fit.data, weights="w", optimizer=optax.lbfgs(), init=fit)
    assert_allclose(summary(walked), summary(plain), rtol=1e-5)


def test_comparisons_see_every_streamed_row(tmp_path):
    data, null = trial_rows(2000), trial.fix({"slope": 0})
    streamed, plain = pmle.fit(trial, parquet(data, tmp_path)), pmle.fit(null, data)
    gain = pmle.fit(trial, data).log_likelihood - plain.log_likelihood
    assert_allclose(pmle.lr_test(plain, streamed).statistic, 2 * gain)
    data["y"][1234] += 1
    with pytest.raises(pmle.DataError, match="different data"):
        pmle.lr_test(pmle.fit(null, data), streamed)


def test_rows_that_change_after_the_fit_are_refused(tmp_path):
    data = trial_rows(2000)
    mapped = np.memmap(tmp_path / "x", float, "w+", shape=2000)
    mapped[:] = data["x"]
    unread = np.memmap(tmp_path / "unread", float, "w+", shape=5000)
    fit = pmle.fit(trial, data | {"x": mapped, "unread": unread})
    mapped[:10] += 1
    with pytest.raises(pmle.DataError, match="not the data of this fit"):
        pmle.profile(fit)


def test_vectors_missing_from_whole_blocks(tmp_path):
    model = pmle.story({"b": pmle.real(2)})(
        lambda p, row: row.draw("y", dist.Normal(row["X"] @ p["b"], 1.0))
    )
    X, y = np.hsplit(np.random.default_rng(0).standard_normal((2000, 3)), [2])
    data = parquet({"X": [None] * 600 + X[600:].tolist(), "y": y[:, 0]}, tmp_path)
    fit = pmle.fit(model, data, missing="drop")
    assert_allclose(fit.params["b"], np.linalg.lstsq(X[600:], y[600:, 0])[0], atol=1e-7)


def test_streamed_faults_and_verdicts(tmp_path):
    data = trial_rows(2000)
    data["y"][data["arm"] == "b"] = 0
    fit = quiet_fit(trial, parquet(data, tmp_path / "zeros"), starts=1)
    assert fit.status == "diverged" and named(fit, "diverged") == {"base[b]"}
    data["x"][1234] = np.nan
    gap = parquet(data, tmp_path / "gap")
    with pytest.raises(pmle.DataError, match="'x', row 1234 is missing"):
        pmle.fit(trial, gap)
    assert quiet_fit(trial, gap, missing="drop", max_steps=0).n_obs == 1998


def test_mapped_arrays(tmp_path):
    np.save(tmp_path / "x.npy", x := np.random.default_rng(0).normal(3, 2, 5000).astype("f4"))
    fit = pmle.fit(pmle.iid(dist.Normal), np.load(tmp_path / "x.npy", mmap_mode="r"))
    assert problem_of(fit).rows.streamed and fit.n_obs == 5000
    assert_allclose(list(fit.params.values()), [x.mean(dtype=float), x.std(dtype=float)])


def test_streamed_groups(tmp_path):
    data = litter_rows(2400)
    plain, fit = (pmle.fit(litters, rows) for rows in (data, parquet(data, tmp_path / "sorted")))
    assert problem_of(fit).rows.streamed
    assert_allclose(summary(fit), summary(plain), rtol=1e-6)
    rows = {"litter": ["L1", "L470", "new"]}
    assert_allclose(fit.predict("y", rows), plain.predict("y", rows), rtol=1e-6)
    rolled = {name: np.roll(column, 1) for name, column in data.items()}
    with pytest.raises(pmle.DataError, match="Sort the data"):
        pmle.fit(litters, parquet(rolled, tmp_path / "unsorted"))


@pytest.mark.parametrize("optimizer", [optax.adam(0.01), optax.sgd(2e-5), None])
def test_minibatches_reach_the_maximum(optimizer):
    data = trial_rows(2000)
    fit = pmle.fit(trial, data, batch_size=64, optimizer=optimizer)
    assert fit.status == "regular"
    assert_allclose(summary(fit), summary(pmle.fit(trial, data)), rtol=1e-4)


def test_minibatches_are_judged_on_all_the_data():
    data, options = litter_rows(2400), {"batch_size": 32, "optimizer": optax.sgd(1e-6)}
    fit = quiet_fit(litters, data, max_steps=2, **options)
    assert fit.status == "unfinished" and (np.diff(fit.trace) > 0).all()
    assert_allclose(fit.log_likelihood, fit.log_prob(data).sum())
    with pytest.raises(pmle.ModelError, match="batch_size does not apply"):
        pmle.fit(pmle.log_joint({})(lambda p, x: x), [1.0], batch_size=2)


def test_a_crossed_design_is_one_batch():
    rng, (a, b) = np.random.default_rng(0), np.divmod(np.arange(48), 6)
    data = {
        "a": a,
        "b": b,
        "y": rng.normal(size=8)[a] + rng.normal(size=6)[b] + rng.normal(size=48),
    }
    model = pmle.regression(pmle.dist.Normal, "y", loc="~ (1 | a) + (1 | b)")
    batched = pmle.fit(model, data, batch_size=4)
    assert_allclose(batched.log_likelihood, pmle.fit(model, data).log_likelihood, atol=1e-6)
