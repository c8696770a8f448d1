"""Changes to a table that must not change its fit, on seeded random tables."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pytest
from numpy.testing import assert_allclose

import pmle
from pmle import dist
from tests.helpers import quiet_fit
from tests.pipeline_models import summary

seeds = pytest.mark.parametrize("seed", range(4))


@pmle.story({"base": pmle.real("arm"), "b": pmle.real(2), "sd": pmle.positive()})
def model(p, row):
    risks = row["smokes"] + row["drinks"]
    mean = p["base"][row.code("arm")] + p["b"][0] * risks + p["b"][1] * row["size"] ** 2
    row.draw("y", dist.Normal(mean, p["sd"]))


def table(seed, count=120):
    rng = np.random.default_rng(seed)
    smokes, drinks = rng.random((2, count)) < 0.5
    unit = 10 ** (3 * seed)  # the last makes squares that no integer holds
    size, arm = rng.integers(1, 12, count) * unit, rng.integers(0, 3, count)
    y = arm + 1.0 * smokes + drinks + (size / unit) ** 2 + rng.normal(size=count)
    columns = {"arm": np.array(list("abc"))[arm], "smokes": smokes, "drinks": drinks, "size": size}
    return pd.DataFrame(columns | {"y": y})


@seeds
def test_the_fit_is_least_squares(seed):
    data = table(seed)
    squares = data["size"].astype(float) ** 2
    X = np.column_stack([pd.get_dummies(data.arm), 1.0 * data.smokes + data.drinks, squares])
    scale = np.abs(X).max(axis=0)
    truth = np.linalg.lstsq(X / scale, data.y)[0] / scale
    assert_allclose(pmle.fit(model, data).to_dict()["value"][:5], truth, rtol=1e-7)


@seeds
def test_dtypes_and_containers(seed):
    data = table(seed)
    smallest = data.assign(size=pd.to_numeric(data["size"], downcast="unsigned"))
    expected = summary(pmle.fit(model, data))
    for other in (
        data.astype({"smokes": float, "drinks": "int8", "size": float, "arm": "category"}),
        data.astype(object),
        data.convert_dtypes(),
        data.convert_dtypes(dtype_backend="pyarrow"),
        data[data.columns[::-1]],
        smallest,
        data.to_dict("list"),
        data.to_records(index=False),
        pl.from_pandas(data).cast({"arm": pl.Categorical}),
        pa.Table.from_pandas(data),
    ):
        assert_allclose(summary(pmle.fit(model, other)), expected, rtol=1e-7)
    gap = pd.concat([data, pd.DataFrame({"y": [0.0]})], ignore_index=True).convert_dtypes()
    assert_allclose(summary(pmle.fit(model, gap, missing="drop")), expected, rtol=1e-7)


@seeds
def test_row_order(seed):
    data = table(seed)
    shuffled = data.sample(frac=1, random_state=seed)
    assert_allclose(summary(pmle.fit(model, shuffled)), summary(pmle.fit(model, data)), rtol=1e-7)


@seeds
def test_ten_times_the_rows(seed):
    data = table(seed)
    once, tenfold = pmle.fit(model, data), pmle.fit(model, pd.concat([data] * 10))
    assert_allclose(tenfold.to_dict()["value"], once.to_dict()["value"], rtol=1e-7)
    assert_allclose(10 * tenfold.cov.diagonal(), once.cov.diagonal(), rtol=1e-6)
    assert_allclose(tenfold.log_likelihood, 10 * once.log_likelihood)


@seeds
def test_weights_against_repeats(seed):
    data, weights = table(seed), np.random.default_rng(seed).integers(0, 4, 120)
    fits = (
        pmle.fit(model, data, weights=weights),
        pmle.fit(model, data.loc[data.index.repeat(weights)]),
    )
    assert_allclose(*map(summary, fits), rtol=1e-7)
    assert_allclose(*(pmle.wald(fit, "b", robust=True).stderr for fit in fits), rtol=1e-6)


def test_weights_against_repeats_where_the_start_matters():
    x, weights = np.array([0.0, 0.4, 0.9, 50.0, 50.5]), [1, 1, 1, 9, 8]
    cauchy = pmle.iid(dist.Cauchy, scale=1.0)
    fits = pmle.fit(cauchy, x, weights=weights), pmle.fit(cauchy, x.repeat(weights))
    assert_allclose(*map(summary, fits))


@seeds
@pytest.mark.parametrize("options", [{}, {"init": {"scale": 0.3}}])
def test_fit_each_against_a_loop(seed, options):
    """Cauchy likelihoods have several maxima, so the starts must agree too."""
    rng = np.random.default_rng(seed)
    group = np.repeat(np.arange(12), rng.integers(7, 16, 12))
    x = 100 * rng.normal(size=12)[group] + rng.standard_cauchy(len(group))
    x[rng.random(len(x)) < 0.15] = 0.01 * rng.normal()
    x += 0.1 * rng.normal(size=len(x))
    cauchy = pmle.iid(dist.Cauchy)
    fits = pmle.fit_each(cauchy, {"g": group, "x": x}, "g", **options)
    for k, fit in fits.items():
        alone = quiet_fit(cauchy, x[group == k], **options)
        assert fit.status == alone.status
        assert_allclose(summary(fit), summary(alone), rtol=1e-6)


@seeds
def test_streamed_against_in_memory(seed, tmp_path, monkeypatch):
    monkeypatch.setattr("pmle.data.stream.BLOCK_CELLS", 160)
    data = table(seed).sort_values("size").convert_dtypes().assign(w=np.arange(120) % 7 + 0.5)
    data.iloc[50, 1] = None
    data.to_parquet(tmp_path / "rows.parquet", index=False)
    options = {"missing": "drop", "weights": "w", "weighting": "sampling"}
    streamed = pmle.fit(model, ds.dataset(tmp_path), **options)
    assert_allclose(summary(streamed), summary(pmle.fit(model, data, **options)), rtol=1e-7)
    with pytest.raises(pmle.ModelError, match="streamed from disk"):
        pmle.bootstrap(streamed)
