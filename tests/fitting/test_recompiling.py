"""A small model compiles one program, and edits that leave its graph alone compile nothing."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import pmle
from pmle import dist
from tests.helpers import compilations, compiled_names

X, Y = np.random.default_rng(0).normal(1.0, 1.0, (2, 23))
DATA = {"x": X, "y": Y}

CELLS = {
    "story": """
@pmle.story({"intercept": pmle.real(), "gradient": pmle.real(), "noise": pmle.positive()})
def line(p, row):
    row.draw("y", dist.Normal(p["intercept"] + p["gradient"] * UNIT * row["x"], p["noise"]))
""",
    "log_joint": """
@pmle.log_joint({"intercept": pmle.real(), "gradient": pmle.real(), "noise": pmle.positive()})
def line(p, data):
    mean = p["intercept"] + p["gradient"] * UNIT * data["x"]
    return dist.Normal(mean, p["noise"]).log_prob(data["y"])
""",
}


@pytest.mark.parametrize("kind", CELLS)
def test_a_notebook_cell_compiles_once(kind):
    notebook = {"pmle": pmle, "dist": dist, "UNIT": 2.0}

    def check(intercept, unit):
        fit = pmle.fit(notebook["line"].fix({"intercept": intercept}), DATA)
        assert "Status: regular" in str(fit)
        assert_allclose(fit.params["gradient"], X @ (Y - intercept) / (X @ X) / unit)
        assert_allclose(fit.stderr["gradient"], fit.params["noise"] / np.sqrt(X @ X) / unit)

    with compiled_names() as names:
        exec(CELLS[kind], notebook)
        check(0.5, 2.0)
    assert len(names) == 1
    with compilations() as seen:
        exec(CELLS[kind], notebook)
        check(0.5, 2.0)
        for intercept in (-3.0, 0, 1):
            check(intercept, 2.0)
        notebook["UNIT"] = 5.0
        check(0.5, 5.0)
        exec(CELLS[kind].replace("UNIT", "7.0"), notebook)
        check(0.5, 7.0)
    assert not seen


def test_a_prior_adds_one_program_and_new_values_in_it_none():
    def check(scale):
        model = pmle.story({"centre": pmle.real(prior=dist.Normal(0.0, scale))})(
            lambda p, row: row.draw("y", dist.Normal(p["centre"], 1.0))
        )
        assert_allclose(pmle.fit(model, DATA).params["centre"], Y.sum() / (len(Y) + scale**-2))

    with compiled_names() as names:
        check(0.5)
    assert len(names) <= 2
    with compilations() as seen:
        check(3.0)
    assert not seen
