"""A column's type, container and order do not change the answer."""

import datetime

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pmle
from pmle import dist
from pmle.data.labels import rough_form

AT_ONE = {"b": 1.0}


def mean_of(expression):
    return pmle.story({"b": pmle.real()})(
        lambda p, row: row.draw("y", dist.Normal(p["b"] * expression(row), 1.0))
    )


def evaluated(expression, **columns):
    """The value in each row, by a story; which a log_joint must match."""
    values = mean_of(expression).predict(AT_ONE, "y", columns)
    joint = pmle.log_joint({"b": pmle.real()})(lambda p, data: p["b"] * expression(data))
    assert_allclose(joint.log_prob(AT_ONE, columns), values, rtol=1e-14)
    return values


BIG = [3, 4_000_000_000]
WHOLE_NUMBERS = {
    "square": (lambda r: r["x"] ** 2, BIG, [9, 1.6e19]),
    "product in a where": (lambda r: jnp.where(r["x"] > 3, r["x"] * r["x"], 0), BIG, [0, 1.6e19]),
    "comparison of a square": (lambda r: r["x"] ** 2 > 10, BIG, [0, 1]),
    "power": (lambda r: 10 ** r["x"], [2, 25], [100, 1e25]),
    "negative exponent": (lambda r: 2 ** -r["x"], [1, 3], [0.5, 0.125]),
    "reciprocal": (lambda r: r["x"] ** -1, [1, 4], [1, 0.25]),
    "exact remainder": (lambda r: r["x"] * r["x"] % 7, [2, 2**31 - 1], [4, (2**31 - 1) ** 2 % 7]),
    "exact difference": (lambda r: (r["x"] - 2**60) ** 2, [2**60 + 1, 2**60 + 3], [1, 9]),
    "bits": (lambda r: r["x"] >> 1 & 1, [2, 5], [1, 0]),
    "index and power": (lambda r: jnp.arange(4.0)[r["x"]] * 10 ** r["x"], [1, 3], [10, 3000]),
}


@pytest.mark.parametrize("case", WHOLE_NUMBERS)
def test_whole_numbers_are_exact_and_never_wrap(case):
    expression, x, expected = WHOLE_NUMBERS[case]
    assert_allclose(evaluated(expression, x=x), expected, rtol=1e-14)


def test_whole_numbers_do_not_wrap_in_a_loop_or_on_new_rows():
    def squares(p, data):
        return jax.lax.scan(lambda total, x: (total + p["b"] * x * 0 + x * x, 0), 0.0, data)[0]

    assert_allclose(pmle.log_joint({"b": pmle.real()})(squares).log_prob(AT_ONE, BIG), 1.6e19)
    fit = pmle.fit(mean_of(lambda r: r["x"] ** 2), {"x": [1, 2], "y": [1.0, 4.0]})
    assert_allclose(fit.predict("y", {"x": BIG}), [9, 1.6e19])
    assert_allclose(fit.predict("y", {"x": [1.5]}), [2.25])


def test_a_constant_index_past_the_end_is_refused():
    def line(last):
        @pmle.story({"b": pmle.real(2)})
        def story(p, row):
            row.draw("y", dist.Normal(p["b"][0] + p["b"][..., last] * row["x"], 1.0))

        return story

    data = {"x": [0.0, 1.0, 2.0], "y": [1.0, 3.0, 5.0]}
    with pytest.raises(pmle.ModelError, match="index 2 is out of bounds for axis 0 with size 2"):
        pmle.fit(line(2), data)
    fit = pmle.fit(line(-1), data)
    assert_allclose(fit.params["b"], [1, 2])
    with pytest.raises(pmle.ModelError, match="index -3 is out of bounds"):
        pmle.wald(fit, lambda p: p["b"][-3])


def test_an_index_that_would_wrap_is_refused():
    with pytest.raises(pmle.DataError, match=r"'x' that could pass the limit"):
        evaluated(lambda r: jnp.arange(3.0)[r["x"] ** 2 % 3], x=BIG)


BOOLEANS = {
    "sum": (lambda r: r["a"] + r["c"], [0, 1, 1, 2]),
    "difference": (lambda r: r["a"] - r["c"], [0, -1, 1, 0]),
    "comparisons": (lambda r: (r["a"] > 0) + (r["c"] == 1) + True, [1, 2, 2, 3]),
    "dot product": (lambda r: jnp.einsum("...i,...i", r[["a", "c"]], r[["a", "c"]]), [0, 1, 1, 2]),
    "logic": (lambda r: ~r["a"] & r["c"], [0, 1, 0, 0]),
    "sum as a flag": (lambda r: ~(r["a"] + r["c"]) | (r["a"] + r["c"]) & r["c"], [1, 1, 0, 1]),
}


@pytest.mark.parametrize("case", BOOLEANS)
def test_booleans_add_as_numbers_and_still_serve_as_flags(case):
    expression, expected = BOOLEANS[case]
    a, c = [False, False, True, True], [False, True, False, True]
    assert_array_equal(evaluated(expression, a=a, c=c), expected)


@pytest.mark.parametrize("dtype", [bool, np.int8, np.uint8, np.int64])
def test_a_flag_is_negated_in_any_type(dtype):
    @pmle.log_joint({})
    def flags(p, data):
        a, b = data["a"], data["b"]
        return 1.0 * ~a + 2.0 * (~a & ~b) + 4.0 * (a & ~b) + 8.0 * (~a | b) + jnp.where(~b, 16, 0)

    data = {"a": np.array([0, 0, 1, 1], dtype), "b": np.array([0, 1, 0, 1], dtype)}
    assert_array_equal(flags.log_prob({}, data), [27, 9, 20, 8])


def test_a_bit_mask_is_still_negated_bit_by_bit():
    masked = pmle.log_joint({})(lambda p, data: 1.0 * (7 & ~data["mask"]))
    assert_array_equal(masked.log_prob({}, {"mask": [0, 1, 2, 6]}), [7, 6, 5, 1])


def test_a_sum_of_booleans_censors():
    @pmle.story({"rate": pmle.positive()})
    def lost(p, row):
        row.draw("t", dist.Exponential(p["rate"]), right_censored=row["moved"] + row["alive"])

    data = {"t": [1.0, 2, 5], "moved": [False, True, True], "alive": [False, False, True]}
    assert_allclose(pmle.fit(lost, data).params["rate"], 1 / 8)


def test_numbers_are_not_compared_with_text():
    model = mean_of(lambda r: (r["g"] == "1") + 0 * r["g"])
    with pytest.raises(pmle.DataError, match="column 'g' holds numbers, but is compared with"):
        pmle.fit(model, {"g": [0, 1], "y": [1.0, 2.0]})
    fit = pmle.fit(mean_of(lambda r: r["g"] == "b"), {"g": ["a", "b"], "y": [0.0, 2.0]})
    with pytest.raises(pmle.DataError, match="column 'g' holds numbers"):
        fit.predict("y", {"g": [0, 1]})
    with pytest.raises(pmle.DataError, match="column 'g', row 0 is missing"):
        fit.predict("y", {"g": [None]})


@pmle.story({"rate": pmle.positive(2)})
def waits(p, row):
    row.draw("t", dist.Exponential(p["rate"][row["arm"]]), right_censored=~row["event"])


@pytest.mark.parametrize("table", [dict, pl.DataFrame, pa.table, pa.record_batch, pd.DataFrame])
def test_an_index_and_a_flag_with_gaps_keep_their_types(table):
    data = {
        "arm": [0, 0, None, 1, 1, 1],
        "event": [True, False, True, None, True, True],
        "t": [1.0, 2, 3, 4, 5, 6],
    }
    data = table(data).convert_dtypes() if table is pd.DataFrame else table(data)
    assert_allclose(pmle.fit(waits, data, missing="drop").params["rate"], [1 / 3, 2 / 11])


@pmle.story({"mean": pmle.real("g")})
def group_means(p, row):
    row.draw("y", dist.Normal(p["mean"][row.code("g")], 1.0))


Y = [1.0, 2.0, 6.0]
DAYS = [datetime.date(2020, 1, 1), datetime.date(2020, 1, 1), datetime.date(2021, 5, 1)]
LABELS = {
    "intervals": pd.cut(pd.Series(Y), 2),
    "dates": DAYS,
    "polars dates": pl.Series(DAYS),
    "timestamps": pd.to_datetime(DAYS),
    "zoned times": pd.Series(pd.to_datetime(DAYS).tz_localize("Asia/Tokyo")),
    "datetime64": np.array(DAYS, "M8[ns]"),
    "months": pd.Series(pd.to_datetime(DAYS).to_period("M")),
    "huge ids": np.array([7, 7, 2**63 + 5], np.uint64),
    "int128": pl.Series([7, 7, 8], dtype=pl.Int128),
    "string views": pa.array(["a", "a", "b"], pa.string_view()),
    "unordered dictionary": pa.DictionaryArray.from_arrays([1, 1, 0], ["b", "a"]),
    "arrow in pandas": pd.Series(["a", "a", "b"], dtype=pd.ArrowDtype(pa.string())),
}


@pytest.mark.parametrize("kind", LABELS)
def test_labels_of_any_kind_form_groups_and_are_saved(kind, tmp_path):
    data = {"g": LABELS[kind], "y": Y}
    pmle.fit(group_means, data).save(tmp_path / "fit")
    assert_allclose(pmle.load(tmp_path / "fit", group_means).predict("y", data), [1.5, 1.5, 6])
    model = pmle.iid(dist.Poisson)
    pmle.fit_each(model, data, "g").save(tmp_path / "fits")
    fits = pmle.load(tmp_path / "fits", model)
    assert_allclose(fits.predict("x", {"g": data["g"]}), [1.5, 1.5, 6])
    assert_allclose(fits[fits.groups[1]].params["rate"], 6)


def test_a_day_is_the_same_label_in_every_library():
    fit = pmle.fit(group_means, {"g": pd.to_datetime(DAYS), "y": Y})
    assert_allclose(fit.predict("y", {"g": pl.Series(DAYS[2:])}), [6])
    with pytest.raises(pmle.DataError, match="'x' holds dates"):
        pmle.fit(mean_of(lambda r: r["x"] + 1), {"x": DAYS, "y": Y})


def test_an_unordered_dictionary_on_disk_gives_no_order(tmp_path):
    model = pmle.story({"p": pmle.unit_interval()})(
        lambda p, r: r.draw("y", dist.Bernoulli(p["p"]))
    )
    pl.DataFrame({"y": ["yes", "no"]}).cast(pl.Categorical).write_ipc(tmp_path / "rows")
    with pytest.raises(pmle.ModelError, match="needs the order of its levels"):
        pmle.fit(model, ds.dataset(tmp_path, format="ipc"))


def test_repeated_names_matter_only_if_they_are_read():
    table = pd.DataFrame([[0, 1.0, 5, 5], [1, 2.0, 5, 5]], columns=["g", "y", "z", "z"])
    assert_allclose(pmle.fit(group_means, table).params["mean"], [1, 2])
    with pytest.raises(pmle.DataError, match="several named 'z'"):
        pmle.fit(mean_of(lambda r: r["z"]), table)


def test_labels_that_look_alike_get_a_remark():
    data = {"g": ["f", "F ", "m", "m\xa0"], "y": [1.0, 2, 3, 4]}
    (found,) = pmle.fit(group_means, data).findings
    assert found.kind == "labels" and "'F ' and 'f', 'm' and 'm\\xa0'" in found.message
    fits = pmle.fit_each(pmle.iid(dist.Poisson), data, "g")
    assert [found.kind for found in fits["f"].findings] == ["labels"] and "Labels:" in repr(fits)
    assert not pmle.fit(group_means, data | {"g": list("abcd")}).findings


def test_a_table_prints_its_labels_as_they_are():
    labels = ["1.1", "1.10", "1e3", "007"]
    lines = repr(pmle.Table([0.25] * 4, {"v": labels})).splitlines()[2:]
    assert [line.split()[0] for line in lines] == labels


@pytest.mark.parametrize(
    ("label", "same", "other"),
    [
        ("(0, 10]", "(0.0, 10.0]", "(0, 1]"),
        ("007", "7", "70"),
        ("Ward 1.05", "ward1.05", "Ward 1.5"),
        (0.4, float(np.float32(0.4)), 0.4001),
        (10**9, 1e9, 1e9 + 1),
        (datetime.date(2020, 1, 4), pd.Timestamp("2020-01-04", tz="UTC"), datetime.date.max),
    ],
)
def test_a_new_group_is_recognised_as_a_known_one_in_another_form(label, same, other):
    assert rough_form(label) == rough_form(same) != rough_form(other)


@pytest.mark.parametrize("data", [[{"x": 1.0}, {"x": 2.0}], {"x": {0: 1.0, 1: 2.0}}])
def test_records_are_told_to_become_a_table(data):
    with pytest.raises(pmle.DataError, match="must be made a table first"):
        pmle.fit(pmle.iid(dist.Normal), data)
