"""A formula's columns, against R's `model.matrix` and its bases. Nothing here is compiled."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import pmle
from pmle.data.dataset import Dataset
from pmle.models.formula import learning
from pmle.models.hosts import Hosts
from pmle.numerics.settings import pmle_settings

CELLS = pd.DataFrame(
    itertools.product("pqr", "uv", [1.0, 2.5, 3.0], [1, 2, 4]), columns=["a", "b", "x", "z"]
)


def design_of(formula, table=CELLS, rows=None, levels=None):
    design = learning.outline("mu", pmle.linear(formula), Dataset(table), levels or {})
    rows = rows or learning.Rows.of(Dataset(table))
    return learning.with_aliasing(
        learning.learn(design, rows), rows, np.ones(len(design.labels), bool)
    )


def matrix(design, table):
    return design.matrix(Dataset(table)).toarray()


def column_named(label, table):
    """The product that a coefficient's name spells out."""
    product = np.ones(len(table))
    for name, _, level in (part.partition("[") for part in label.split(":")):
        if name != "Intercept":
            product = product * (table[name] == level[:-1] if level else table[name])
    return product


# The names are those of R 4's model.matrix, in its order.
@pytest.mark.parametrize(
    ("formula", "labels"),
    [
        ("~ a*b + x", "Intercept a[q] a[r] b[v] x a[q]:b[v] a[r]:b[v]"),
        ("a/x", "Intercept a[q] a[r] a[p]:x a[q]:x a[r]:x"),
        ("0 + a:b", "a[p]:b[u] a[q]:b[u] a[r]:b[u] a[p]:b[v] a[q]:b[v] a[r]:b[v]"),
        ("x:a + a - 1", "a[p] a[q] a[r] x:a[p] x:a[q] x:a[r]"),
        ("(a + b + x)^2 - a:b", "Intercept a[q] a[r] b[v] x a[q]:x a[r]:x b[v]:x"),
        ("b %in% a + a", "Intercept a[q] a[r] b[v]:a[p] b[v]:a[q] b[v]:a[r]"),
        ("0 + x + a + b", "x a[p] a[q] a[r] b[v]"),
    ],
)
def test_terms_are_coded_and_ordered_as_in_r(formula, labels):
    design = design_of(formula)
    assert list(design.labels) == labels.split()
    expected = np.transpose([column_named(label, CELLS) for label in design.labels])
    assert_allclose(matrix(design, CELLS), expected)
    assert not design.aliased.any()


@pytest.mark.parametrize(
    "formula",
    [
        "x + a * poly(z, 2) * b + log(z)",
        '0 + poly(x, 2):relevel(a, "r"):poly(z, 2):b',
        "I(x > 2) / a + factor(z):x + offset(z)",
    ],
)
def test_the_traced_value_is_the_matrix_times_the_coefficients(formula):
    design = design_of(formula)
    coef = np.random.default_rng(0).normal(size=len(design.labels))
    with pmle_settings():
        source = design.source(Dataset(CELLS))
        value = jax.jit(lambda coef: design.value({"mu": {"coef": coef}}, source))(coef)
    offset = CELLS["z"] * ("offset" in formula)
    assert_allclose(value, matrix(design, CELLS) @ coef + offset, atol=1e-12)


# Each basis is learnt from the same x, and R's predict() gives its columns at 3 and at 12.
@pytest.mark.parametrize(
    ("call", "expected"),
    [
        ("scale(x)", [[-0.23889864], [2.40736319]]),
        ("poly(x, 2, raw = TRUE)", [[3, 9], [12, 144]]),
        (
            "poly(x, 3)",
            [[-0.0902952, -0.29405558, 0.37680708], [0.90989776, 1.4968127, 2.99178935]],
        ),
        (
            "bs(x, df = 5)",
            [
                [0.07086168, 0.63888435, 0.27887619, 0.01137778, 0],
                [0, -0.018, 0.34335, -1.92495937, 2.59960937],
            ],
        ),
        (
            "bs(x, knots = c(2, 5), degree = 2)",
            [[0.26666667, 0.69166667, 0.04166667, 0], [0, 0.1, -1.06, 1.96]],
        ),
        (
            "ns(x, 3)",
            [[0.05291839, 0.59039465, -0.35305907], [-0.61982826, 0.46330991, 1.15651835]],
        ),
        (
            "ns(x, knots = 4, Boundary.knots = c(1, 8))",
            [[0.42005938, -0.23267848], [-0.1657273, 2.19637192]],
        ),
    ],
)
def test_bases_keep_their_knots_for_new_rows(call, expected):
    design = design_of(f"0 + {call}", {"x": [0, 1, 1.5, 2, 4, 5, 7, 10]})
    assert_allclose(matrix(design, {"x": [3, 12]}), expected, atol=1e-8)


def test_functions_conditions_and_odd_names():
    table = CELLS.rename(columns={"x": "mass (kg)"}).assign(tall=CELLS["z"] > 1)
    design = design_of(
        '0 + I(-`mass (kg)`^2) + log(z + 1) + pmax(z, 2) + sin(pi * z/8) + ifelse(a == "q", z, 0)',
        table,
    )
    x, z = CELLS["x"], CELLS["z"]
    expected = -(x**2), np.log(z + 1), np.maximum(z, 2), np.sin(np.pi * z / 8), z * (table.a == "q")
    assert_allclose(matrix(design, table).T, expected)
    assert design_of("tall + `mass (kg)`", table).labels[1:] == ("tall[True]", "mass (kg)")


def test_the_first_level_is_the_baseline():
    ordered = CELLS.assign(a=pd.Categorical(CELLS["a"], ["r", "p", "q"], ordered=True))
    assert design_of("a", ordered).labels[1:] == ("a[p]", "a[q]")
    assert design_of("z", levels={"z": (4, 1, 2)}).labels[1:] == ("z[1]", "z[2]")
    assert design_of("factor(z)").labels[1:] == ("factor(z)[2]", "factor(z)[4]")
    assert_allclose(matrix(design_of('relevel(a, "q")'), {"a": ["q", "r"]}), [[1, 0, 0], [1, 0, 1]])


def test_random_terms_name_their_parameters_and_latents():
    design = design_of("(1 | a/b) + (x || z) + (0 + x + z | b)")
    assert [(effect.parameter, effect.latent) for effect in design.effects] == [
        ("mu.sd(a)", "mu.a"),
        ("mu.sd(a:b)", "mu.a:b"),
        ("mu.sd(z)", "mu.z"),
        ("mu.sd(x|z)", "mu.x|z"),
        ("mu.cov(b)", "mu.b"),
    ]


@pytest.mark.parametrize("seed", range(5))
def test_a_column_is_aliased_if_it_adds_nothing_to_the_rank(seed):
    rng = np.random.default_rng(seed)
    table = CELLS.sample(14, random_state=seed).assign(w=lambda t: 1e6 * (t["x"] - t["z"]))
    table["tiny"] = 1e-12 * rng.normal(size=len(table))
    design = design_of("tiny + x + z + w + a * b * x", table)
    columns = matrix(design, table)
    unit = columns / np.maximum(np.abs(columns).max(axis=0), 1e-300)
    ranks = [np.linalg.matrix_rank(unit[:, : k + 1], 1e-9) for k in range(unit.shape[1])]
    assert design.aliased.tolist() == (np.diff(ranks, prepend=0) == 0).tolist()
    assert not design.inestimable(Dataset(table), len(table)).any()
    assert design.inestimable(Dataset(table.assign(w=table["w"] + 1e5)), len(table)).all()


def test_one_row_in_many_breaks_a_dependency():
    x = np.random.default_rng(0).normal(size=100_000)
    assert design_of("x + w", {"x": x, "w": x.astype(np.float32)}).aliased.tolist() == [0, 0, 1]
    other = np.where(np.arange(len(x)) == 77_777, 0.0, x)
    assert not design_of("x + w", {"x": x, "w": other}).aliased.any()


def test_processes_learn_what_one_would_from_all_the_rows():
    barrier, posted = threading.Barrier(2, timeout=30), [None, None]

    def learn(rank):
        class Threads(Hosts):
            def share(self, value):
                posted[rank] = value
                barrier.wait()
                values = list(posted)
                barrier.wait()
                return values

        own = Dataset(CELLS[(CELLS["z"] > 1) == rank])
        rows = learning.Rows(lambda _: [learning.Counted(own)], Threads(several=True))
        return design_of(formula, rows=rows)

    formula = "a + poly(z, 2) + z + ns(x, 2)"
    whole = design_of(formula)
    with ThreadPoolExecutor(2) as pool:
        for design in pool.map(learn, (0, 1)):
            assert design.aliased_names() == ["mu.coef[z]"]
            assert_allclose(matrix(design, CELLS), matrix(whole, CELLS), atol=1e-12)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ x", r"takes no outcome.*'~ x'"),
        ("x + + ", r"ends too early"),
        ("x + body mass", r"backticks.*\n  x \+ body mass\n {11}\^"),
        ("x + (1 | g", r"brackets do not match"),
        ("x^2", r"write I\(x\^2\)"),
        ("2 * x", r"write I\(2 \* x\)"),
        ("x + 1 | g", r"needs brackets"),
        ("x:(1 | g)", r"\(1 \| g\) can only be added"),
        ("a + te(x, z)", r"te\(x, z\) is a smooth of several"),
        ("np.log(x)", r"np.log\(x\) calls np.log.*Did you mean log"),
        ("open('file')", r"calls open, which a formula cannot"),
        ("poly(x, 0)", r"poly\(x, 0\) is wrong: its degree"),
        ("bs(x, dof = 4)", r"does not match bs\(x, df"),
        ("x + .", r"does not stand for the other columns"),
        ("x + 'body mass'", r"backticks"),
    ],
)
def test_a_wrong_formula_is_refused_when_it_is_declared(formula, message):
    with pytest.raises(pmle.ModelError, match=message):
        pmle.linear(formula)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("x + A", r"~ x \+ A, the data have no column 'A'. Did you mean 'a'"),
        ("log(a)", r"in log\(a\), column 'a' must hold numbers"),
        ("log(x - 1)", r"log\(x - 1\) is not finite where column 'x', row 0 is 1.0"),
        ("poly(x, 3)", r"in poly\(x, 3\), it needs 4 distinct values"),
        ('relevel(a, "s")', r"'a' has no level 's'"),
        ("same", r"same has only the level 'k'"),
        ("day", r"column 'day' holds dates"),
        ("misread", r"looks like numbers, but column 'misread', row 0 is 'n/a'"),
        ("(1 | a) + (x | a)", r"two random terms give each 'a' its own Intercept"),
    ],
)
def test_a_formula_that_does_not_suit_the_data_names_the_term(formula, message):
    numbers = ["n/a", *(f"{k}.5" for k in range(len(CELLS) - 1))]
    table = CELLS.assign(same="k", day=pd.date_range("2020", periods=len(CELLS)), misread=numbers)
    with pytest.raises((pmle.DataError, pmle.ModelError), match=message):
        design_of(formula, table)
