"""One-sided limits, grids and groups, against a Poisson rate's profile in closed form."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import pmle

COUNTS, MODEL = np.array([1, 2, 6, 7]), pmle.iid(pmle.dist.Poisson)


def drop(rate, counts=COUNTS):
    return len(counts) * special.kl_div(np.mean(counts), rate)


@pytest.mark.parametrize(("side", "bracket"), [("upper", (4, 20)), ("lower", (0.1, 4))])
def test_one_sided_limits(side, bracket):
    limit = optimize.brentq(lambda rate: drop(rate) - stats.norm.ppf(0.9) ** 2 / 2, *bracket)
    found = pmle.profile(pmle.fit(MODEL, COUNTS), "rate", level=0.9, side=side)
    assert_allclose([found.lower, found.upper], [0, limit] if side == "upper" else [limit, np.inf])


@pytest.mark.parametrize("counts", [COUNTS, 0 * COUNTS])
def test_a_grid(counts):
    grid = np.array([9, 0.01, 4, 2.5, 1e-30, 1e4])
    values, drops = pmle.profile(pmle.fit(MODEL, counts), "rate", grid=grid).curves["rate"]
    assert values.tolist() == grid.tolist()
    assert_allclose(drops, drop(grid, counts), rtol=1e-6, atol=1e-9)


@pmle.log_joint({"signal": pmle.positive(), "background": pmle.positive()})
def search(p, data):
    rate = p["signal"] * data["exposure"] + p["background"]
    return pmle.dist.Poisson(rate).log_prob(data["n"])


@pytest.mark.parametrize("unit", [1e8, 1.0, 1e-6, 1e-45])
def test_limits_on_a_bound_in_any_units(unit):
    # With no count in the second channel, the profile falls by 1 for each unit of signal.
    fit = pmle.fit(search, {"n": [6, 0], "exposure": [0.0, 1 / unit]})
    limit, powers = stats.norm.ppf(0.95) ** 2 / 2, np.array([0.5, 1, 2])
    assert_allclose(pmle.profile(fit, "signal", side="upper").upper, limit * unit, 1e-6)
    found = pmle.profile(fit, lambda p: p["signal"] ** powers, side="upper")
    assert_allclose(found.upper, (limit * unit) ** powers, 1e-6)


def test_a_square_on_a_bound_is_not_taken_for_a_constant():
    @pmle.story({"shares": pmle.simplex(3)})
    def die(p, row):
        row.draw("x", pmle.dist.Categorical(p["shares"]))

    fit = pmle.fit(die, [0, 1, 1, 0, 1, 1])
    found = pmle.profile(fit, lambda p: p["shares"][2] ** 2)
    assert np.isnan(found.stderr)
    assert_allclose(found.upper, np.expm1(-stats.chi2.ppf(0.95, 1) / 12) ** 2, 1e-6)


def test_groups_are_stacked():
    fits = pmle.fit_each(MODEL, {"x": [*COUNTS, *(2 * COUNTS)], "g": [*"aaaabbbb"]}, by="g")
    upper = pmle.profile(fits, "rate").upper
    assert_allclose([drop(upper[0]), drop(upper[1], 2 * COUNTS)], stats.chi2.ppf(0.95, 1) / 2, 1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"side": "left"}, "side must be"),
        ({"side": "upper", "level": 0.4}, "above 0.5"),
        ({"grid": [-1, 1]}, "grid has -1, but rate lies between 0 and inf"),
        ({"grid": {"rat": [1]}}, "not profiled"),
        ({"grid": [np.nan]}, "finite numbers"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(pmle.ModelError, match=message):
        pmle.profile(pmle.fit(MODEL, COUNTS), **options)
