"""An everyday slip gets a message that names it and says what to do."""

import io

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import pmle
from pmle import dist
from tests.helpers import quiet_fit


@pmle.story({"base": pmle.real("site"), "b": pmle.real()})
def line(p, row):
    row.draw("y", dist.Normal(p["base"][row.code("site")] + p["b"] * row["dose"], 1.0))


@pmle.story({"variance": pmle.positive(), "b": pmle.real()})
def frailty(p, row):
    u = row.latent("u", dist.Gamma(1 / p["variance"], p["variance"]), per="g")
    row.draw("y", dist.Poisson(u * jnp.exp(p["b"] * row["x"])))


COUNTS = {"g": [0, 0, 1, 1], "x": [0.0, 1.0, 0.0, 1.0], "y": [1, 2, 0, 4]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Site,dose,y\na,1,2", "Did you mean 'Site'. The columns are 'Site', 'dose', 'y'"),
        (" site,dose,y\na,1,2", "Did you mean ' site'"),
        ("site;dose;y\na;1;2", "wrong separator. It uses ';'"),
        ("site,dose,y\na,1,2\nb,#DIV/0!,3\na,2,2", "column 'dose', row 1 is '#DIV/0!'"),
        ('site,dose,y\na,1,2\nb,2,"1,000.5"', "column 'y', row 1 is '1,000.5'"),
        ("site,dose,y\nx,mg,cm\na,1,2\nb,2,1", "column 'dose', row 0 is 'mg'"),
        ("site,dose,y\na,1,2\nb,-inf,3\nb,2,1", "column 'dose', row 1 is -inf.*log of 0"),
    ],
)
def test_a_table_that_was_read_wrongly(text, message):
    with pytest.raises(ValueError, match=message):
        pmle.fit(line, pd.read_csv(io.StringIO(text)))


def test_one_cell_of_text_among_numbers():
    with pytest.raises(pmle.DataError, match="column 'dose', row 0 is 'mg'"):
        pmle.fit(line, {"site": list("aab"), "dose": ["mg", 1, 2], "y": [1, 2, 3]})


def test_an_option_of_the_model_given_to_fit():
    with pytest.raises(pmle.ModelError, match=r"@pmle.story\(params, quadrature="):
        pmle.fit(frailty, COUNTS, quadrature=5)
    with pytest.raises(TypeError, match="Did you mean 'weights'"):
        pmle.fit_each(frailty, COUNTS, "g", weight="x")


def test_ratings_that_count_from_1():
    rating = pmle.story({"cuts": pmle.ordered(2)})(
        lambda p, row: row.draw("stars", dist.OrderedLogistic(0.0, p["cuts"]))
    )
    with pytest.raises(pmle.DataError, match=r"row 2 is 3.*levels={'stars': \[1, 2, 3\]}"):
        pmle.fit(rating, {"stars": [1, 2, 3] * 500})


def test_faults_in_a_mixed_model_are_found_before_its_integral_compiles(monkeypatch):
    monkeypatch.delattr("pmle.models.story.integral.program.UnitProgram._units")
    with pytest.raises(pmle.ModelError, match=r"fixing variance at 0.*without that latent"):
        pmle.fit(frailty.fix({"variance": 0}), COUNTS)
    with pytest.raises(pmle.DataError, match="column 'x', row 3 is inf"):
        pmle.fit(frailty, COUNTS | {"x": [0, 1, 0, np.inf]})


def test_a_where_over_a_gap():
    @pmle.log_joint({"gain": pmle.unit_interval()})
    def smoothing(p, series):
        def step(level, y):
            gap = jnp.isnan(y)
            term = jnp.where(gap, 0.0, -((y - level) ** 2))
            return jnp.where(gap, level, level + p["gain"] * (y - level)), term

        return jax.lax.scan(step, 0.0, series)[1]

    with pytest.raises(pmle.DataError, match=r"row 2 is missing.*Replace the cell first"):
        pmle.fit(smoothing, [1.0, 2.0, None, 3.0])


@pytest.mark.parametrize("rate", [pmle.positive(), pmle.interval(1, 10)])
def test_a_negative_log_likelihood(rate):
    habit = pmle.log_joint({"rate": rate})(lambda p, y: -dist.Poisson(p["rate"]).log_prob(y))
    fit = quiet_fit(habit, [2, 3, 4])
    assert "negative log-likelihood" in fit.findings[-1].message
    assert max(map(len, str(fit).split())) < 20  # no number runs to hundreds of digits


def test_a_true_collapse_is_not_blamed_on_the_sign():
    normal = pmle.log_joint({"loc": pmle.real(), "scale": pmle.positive()})(
        lambda p, y: dist.Normal(**p).log_prob(y)
    )
    fit = quiet_fit(normal, [2.0, 2.0])
    assert fit.status == "unbounded" and "negative" not in str(fit)


def test_a_sample_keeps_the_columns_that_it_was_given():
    given = pd.DataFrame({"site": ["a"], "dose": [1.0], "id": ["p1"], "wait": pd.to_timedelta([1])})
    assert list(line.sample({"base": [0.0], "b": 1.0}, given)) == [*given, "y"]


def test_a_cdf_at_other_points_than_rows_says_how_to_ask():
    posterior = pmle.iid(dist.Exponential, rate="rate").posterior({}, "x", {"rate": [1.0, 2.0]})
    times = np.array([1.0, 2.0, 3.0])
    with pytest.raises(pmle.ModelError, match=r"shape \(3,\) does not suit .* x\[:, None\]"):
        posterior.cdf(times)
    assert np.allclose(posterior.cdf(times[:, None]), 1 - np.exp(-np.outer(times, [1, 2])))
