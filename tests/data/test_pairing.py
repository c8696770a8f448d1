"""Rows and columns are paired by their labels, and an edit after the fit is not read."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose

import pmle
from pmle import dist

rng = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {"x": rng.normal(size=30), "g": np.arange(30) // 5, "w": rng.integers(1, 5, 30)}
)
TABLE["y"] = 2 * TABLE.x + rng.normal(size=6)[TABLE.g] + rng.normal(size=30)


@pmle.story({"b": pmle.real()})
def line(p, row):
    row.draw("y", dist.Normal(p["b"] * row["x"], 1.0))


def test_series_in_another_order_are_refused():
    for y in (TABLE.y.sort_values(), TABLE.y.set_axis(TABLE.index + 1)):
        with pytest.raises(pmle.DataError, match="'x' and 'y' have different indexes"):
            pmle.fit(line, {"x": TABLE.x, "y": y})


def test_separate_samples_need_no_common_index():
    data = {"x": TABLE.x[:10], "y": TABLE.y[10:20]}
    x, y = (series.to_numpy() for series in data.values())
    assert_allclose(pmle.fit(line, data).params["b"], x @ y / (x @ x))


def test_options_are_aligned_by_their_index():
    other, fit = TABLE.sort_values("y"), pmle.fit(line, TABLE, weights="w")
    assert_allclose(pmle.fit(line, TABLE, weights=other.w).params["b"], fit.params["b"])
    assert_allclose(*(pmle.wald(fit, "b", cluster=by).stderr for by in ("g", other.g)))
    assert_allclose(*(pmle.fit_each(line, TABLE, by).params["b"] for by in ("g", other.g)))


def test_a_table_within_the_data_is_matched_by_its_names():
    model = pmle.story({"b": pmle.real(2)})(
        lambda p, r: r.draw("y", dist.Normal(r["X"] @ p["b"], 1.0))
    )
    fit = pmle.fit(model, {"X": TABLE[["x", "g"]], "y": TABLE.y})
    assert_allclose(fit.predict("y", {"X": TABLE[["g", "x"]]}), TABLE[["x", "g"]] @ fit.params["b"])


def test_values_in_a_series_are_matched_to_a_named_axis():
    model = pmle.story({"m": pmle.real("g")}, levels={"g": ["a", "b"]})(
        lambda p, row: row.draw("y", dist.Normal(p["m"][row.code("g")], 1.0))
    )
    assert_allclose(model.predict({"m": pd.Series({"b": 2, "a": 1})}, "y", {"g": ["a"]}), [1])


@pytest.mark.parametrize("kind", ["pandas", "polars", "arrays", "lists"])
def test_editing_a_small_table_does_not_reach_its_fit(kind):
    right = pmle.wald(pmle.fit(line, TABLE), "b", cluster="g").stderr
    table = {
        "pandas": TABLE.copy(),
        "polars": pl.from_pandas(TABLE),
        "arrays": {name: np.array(column) for name, column in TABLE.items()},
        "lists": TABLE.to_dict("list"),
    }[kind]
    fit = pmle.fit(line, table)
    if kind == "pandas":
        table.iloc[:] = table.sort_values("y")
    elif kind == "polars":
        table[0, "g"] = 3
    else:
        table["g"][0] = 3
    assert_allclose(pmle.wald(fit, "b", cluster="g").stderr, right)


@pytest.mark.parametrize("name", ["x", "g"])
def test_an_edit_to_a_large_array_is_noticed(name):
    table = {name: np.tile(column, 5000) for name, column in TABLE.items()}
    fit = pmle.fit(line, table)
    table[name][[7, 11]] = table[name][[11, 7]]
    with pytest.raises(pmle.DataError, match=f"'{name}' has been edited since the fit"):
        pmle.wald(fit, cluster="g")


@pytest.mark.parametrize("form", ["name", "whole", "shuffled whole", "group", "shuffled group"])
def test_a_groups_fit_finds_its_own_clusters(form):
    table = TABLE.assign(half=np.arange(30) % 2, w=np.arange(30) % 7 > 0)
    group = table[table.half == 1]
    cluster = {
        "name": "g",
        "whole": table.g.to_numpy(),
        "shuffled whole": table.g.sample(frac=1, random_state=0),
        "group": group.g.to_numpy(),
        "shuffled group": group.g.sample(frac=1, random_state=0),
    }[form]
    fits, alone = pmle.fit_each(line, table, by="half", weights="w"), pmle.fit(line, group[group.w])
    assert_allclose(
        pmle.wald(fits[1], "b", cluster=cluster).stderr, pmle.wald(alone, "b", cluster="g").stderr
    )
