"""Every kind of table gives the same columns."""

import datetime

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import pmle
from pmle.data.dataset import Dataset

RAW = {
    "count": [1, 2, None, 5],
    "x": [0.5, None, 1.5, 2.0],
    "flag": [True, False, None, True],
    "whole": [True, False, False, True],
    "arm": ["b", None, "a", "b"],
    "day": [datetime.date(2020, 1, 1)] * 4,
}
TABLES = {
    "lists": RAW,
    "pandas": pd.DataFrame(RAW),
    "nullable": pd.DataFrame(RAW).convert_dtypes(),
    "arrow-backed": pd.DataFrame(RAW).convert_dtypes(dtype_backend="pyarrow"),
    "series": dict(pd.DataFrame(RAW).convert_dtypes()),
    "extension-arrays": {k: v.array for k, v in pd.DataFrame(RAW).convert_dtypes().items()},
    "polars": pl.DataFrame(RAW),
    "arrow": pa.table(RAW),
    "arrow-arrays": {name: pa.array(values) for name, values in RAW.items()},
}


@pytest.mark.parametrize("kind", TABLES)
def test_columns(kind):
    data = Dataset(TABLES[kind])
    assert_array_equal(data["count"].values, [1, 2, np.nan, 5])
    assert_array_equal(data["x"].values, [0.5, np.nan, 1.5, 2])
    assert_array_equal(data["flag"].values, [1, 0, np.nan, 1])
    assert data["whole"].values.dtype == bool
    assert data["arm"].levels == ("a", "b") and list(data["arm"].values) == [1, -1, 0, 1]
    assert list(data["count"].codes([5, 2, 1])) == [2, 1, -1, 0]
    assert data["day"].levels == (datetime.date(2020, 1, 1),)


@pytest.mark.parametrize(
    "column",
    [
        pd.Categorical(["low", "high"], categories=["low", "mid", "high"]),
        pl.Series(["low", "high"], dtype=pl.Enum(["low", "mid", "high"])),
        pa.DictionaryArray.from_arrays([0, 2], ["low", "mid", "high"], ordered=True),
    ],
    ids=["pandas", "polars", "arrow"],
)
def test_a_categorical_keeps_its_order(column):
    read = Dataset({"size": column})["size"]
    assert (read.levels, list(read.values), read.ordered) == (("low", "mid", "high"), [0, 2], True)


def test_named_axes_and_coding_of_new_data():
    @pmle.log_joint({"beta": pmle.real("X"), "shift": pmle.real("arm")})
    def model(p, data):
        return -((data["y"] - data["X"] @ p["beta"] - p["shift"][data.code("arm")]) ** 2)

    X = pd.DataFrame(np.random.default_rng(0).normal(size=(8, 2)), columns=["age", "dose"])
    data = {"X": X, "arm": list("ab") * 4, "y": X @ [2, 3] + [0, 1] * 4, "unread": object()}
    fit = pmle.fit(model, data)
    assert fit.names == ["beta[age]", "beta[dose]", "shift[a]", "shift[b]"]
    assert fit.model.levels == {"arm": ("a", "b")} and not model.levels
    assert_allclose(fit.log_prob({"X": [[0, 0]], "arm": ["b"], "y": [3]}), [-4])
    assert_allclose(
        pmle.fit(model, data | {"X": scipy.sparse.csr_matrix(X)}).params["beta"], [2, 3]
    )
    with pytest.raises(pmle.DataError, match="row 0 is 'c'"):
        fit.log_prob({"X": [[0, 0]], "arm": ["c"], "y": [3]})
    assert_array_equal(fit.log_prob(data | {"X": X[["dose", "age"]]}), fit.log_prob(data))
    with pytest.raises(pmle.DataError, match="dose, height, but the model's are age, dose"):
        fit.log_prob(data | {"X": X[["dose", "age"]].rename(columns={"age": "height"})})


@pytest.mark.parametrize(
    "make", [list, pa.array, pl.Series, lambda cells: pd.array(cells, "Int64")]
)
def test_large_labels_beside_missing_cells_do_not_merge(make):
    column = Dataset({"id": make([2**60, None, 2**60 + 1])})["id"]
    assert list(column.missing) == [False, True, False]
    with pytest.raises(pmle.DataError, match=r"'id' has missing cells and whole numbers beyond"):
        column.codes([2**60])
