"""Bad input gets an error that names the column, row, value or parameter."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import pmle
from pmle import DataError, ModelError, dist

Y = [1.2, 0.7, 0.1, 2.0]


def model(function, **params):
    return pmle.log_joint(params or {"mu": pmle.real()})(function)


gamma = model(
    lambda p, d: dist.Gamma(**p).log_prob(d["y"]), shape=pmle.positive(), scale=pmle.positive()
)
means = model(lambda p, d: dist.Normal(p["mu"][d["g"]], 1).log_prob(d["y"]), mu=pmle.real(3))


@pytest.mark.parametrize(
    ("y", "message"),
    [
        ([1.2, 0.7, -0.1, 2.0], r"'y', row 2 is -0.1.*support of Gamma"),
        ([1.2, 0.7, 0.0, 2.0], r"'y', row 2 is 0.0.*support of Gamma"),
        ([1.2, 0.7, np.nan, 2.0], r"'y', row 2 is missing"),
        ([1.2, 0.7, np.inf, 2.0], r"'y', row 2 is inf"),
        ([1.2, 0.7, "n/a", 2.0], r"'y', row 2 is 'n/a'"),
        (["1,2", "0,7"], r"'y' is text"),
        ([], "empty"),
    ],
)
def test_bad_values(y, message):
    with pytest.raises(DataError, match=message):
        pmle.fit(gamma, {"y": y})


def test_nan_that_only_the_gradient_sees():
    hidden = model(lambda p, y: -jnp.nansum((y - p["mu"]) ** 2))
    with pytest.raises(DataError, match="row 2"):
        pmle.fit(hidden, [1, 2, np.nan, 4, 5])
    handled = model(lambda p, y: -jnp.where(jnp.isnan(y), 0, (jnp.nan_to_num(y) - p["mu"]) ** 2))
    assert_allclose(pmle.fit(handled, [1, 2, np.nan, 4, 5]).params["mu"], 3)


def test_absent_column():
    with pytest.raises(DataError, match=r"no column 'y'.*'Y1'"):
        pmle.fit(gamma, {"Y1": Y})


@pytest.mark.parametrize(
    ("g", "message"), [([1, 1, 2, 3], "index 3 in row 3"), ([0, -1, 2, 1], "index -1 in row 1")]
)
def test_index_out_of_range(g, message):
    with pytest.raises(DataError, match=f"{message}.*'g'.*subtract 1"):
        pmle.fit(means, {"g": g, "y": Y})


@pytest.mark.parametrize(
    "lookup",
    [
        lambda mu, g: jnp.take(mu, g + 1),
        lambda mu, g: jax.vmap(lambda k: mu[k + 1])(g),
        lambda mu, g: jax.lax.scan(lambda total, k: (total + mu[0], mu[k + 1]), 0.0, g)[1],
    ],
    ids=["take", "vmap", "scan"],
)
def test_index_out_of_range_however_written(lookup):
    shifted = model(lambda p, d: -((lookup(p["mu"], d["g"]) - d["y"]) ** 2), mu=pmle.real(3))
    with pytest.raises(DataError, match="index 3 in row 2"):
        pmle.fit(shifted, {"g": [0, 1, 2, 0], "y": Y})
    assert_allclose(pmle.fit(shifted, {"g": [-1, 0, 1, 1], "y": Y}).params["mu"], [1.2, 0.7, 1.05])


def test_die_numbered_from_one():
    die = model(lambda p, d: dist.Categorical(p["p"]).log_prob(d["roll"]), p=pmle.simplex(6))
    with pytest.raises(DataError, match=r"'roll', row 1 is 6.*levels"):
        pmle.fit(die, {"roll": [1, 6, 2]})


@pytest.mark.parametrize("reduce", [lambda terms: terms, jnp.sum, lambda terms: terms.sum(axis=1)])
def test_stray_axis(reduce):
    line = model(lambda p, d: reduce(dist.Normal(p["mu"] * d["x"], 1).log_prob(d["y"])))
    with pytest.raises(DataError, match=r"'y' has shape \(4, 1\)"):
        pmle.fit(line, {"x": Y, "y": np.c_[Y]})


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda p, d: d["y"][:, None] * d["y"] * p["mu"], r"shape \(4, 4\)"),
        (lambda p, d: d["y"] if p["mu"] > 0 else -d["y"], "jnp.where"),
        (lambda p, d: np.exp(p["mu"]), "jax.numpy"),
        (lambda p, d: d["y"][d["y"] > 1] * p["mu"], "mask"),
        (lambda p, d: p["mean"], "'mean'"),
        (lambda p, d: None, "must return"),
        (lambda p, d: p["mu"] * d["sex"], "'sex' is text"),
        (lambda p, d: jnp.ones(2)[d["sex"]], r"\.code"),
        (lambda p, d: dist.Bernoulli(logit=p["mu"]).log_prob(d["sex"]), "order of its levels"),
        (lambda p, d: dist.Normal(0, -1 - p["mu"] ** 2).log_prob(d["y"]), "Normal's scale is -1"),
    ],
)
def test_mistakes_in_the_function(function, message):
    with pytest.raises(ModelError, match=message):
        pmle.fit(model(function), {"y": Y, "sex": list("fmfm")})


def test_unknown_and_missing_labels():
    compared = model(lambda p, d: -((p["mu"] - (d["sex"] == "female")) ** 2))
    with pytest.raises(DataError, match="Did you mean 'Female'"):
        pmle.fit(compared, {"sex": ["Female", "Male"]})
    with pytest.raises(DataError, match="'sex', row 1 is missing"):
        pmle.fit(compared, {"sex": ["female", None]})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": [1, 1, -2, 1]}, "row 2 is -2"),
        ({"weights": [1, 1]}, "4 entries"),
        ({"weights": [0] * 4}, "empty"),
        ({"weights": "w"}, "no column 'w'"),
        ({"init": {"shape": -1}}, "shape = -1"),
        ({"init": {"shape": 0}}, "shape = 0"),
        ({"init": {"shap": 1}}, "Did you mean 'shape'"),
        ({"init": {"shape": [1, 2]}}, "shape"),
        ({"starts": 0}, "starts"),
        ({"optimizer": "adam"}, "optax"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        pmle.fit(gamma, {"y": Y}, **options)
