"""Nested dicts of data, for simultaneous fits of several channels."""

import pickle

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import pmle
from pmle import dist

rng = np.random.default_rng(0)
COUNTS = {"ee": rng.poisson(4.0, 30), 2016: rng.poisson(8.0, 45)}
DATA = {"ee": {"n": COUNTS["ee"], "flux": 1.0}, 2016: {"n": pd.Series(COUNTS[2016]), "flux": 2.0}}
N, FLUX = np.concatenate(list(COUNTS.values())), np.repeat([1.0, 2.0], [30, 45])
RATE = N.sum() / FLUX.sum()


@pmle.log_joint({"rate": pmle.positive()})
def shared(p, data):
    channels = data.values()
    return jnp.concatenate([dist.Poisson(p["rate"] * c["flux"]).log_prob(c["n"]) for c in channels])


@pmle.log_joint({"rate": {name: pmle.positive() for name in ("ee", "2016")}})
def separate(p, data):
    terms = [dist.Poisson(p["rate"][str(name)]).log_prob(data[name]["n"]) for name in data]
    return jnp.concatenate(terms)


def test_channels_of_different_lengths_share_a_parameter():
    fit = pmle.fit(shared, DATA)
    assert fit.n_obs == 75
    assert fit.params["rate"] == pytest.approx(RATE)
    assert fit.stderr["rate"] == pytest.approx(np.sqrt(RATE / FLUX.sum()))
    sandwich = np.linalg.norm(N - RATE * FLUX) / FLUX.sum()
    assert pmle.wald(fit, "rate", robust=True).stderr == pytest.approx(sandwich, rel=0.01)
    resampled = pmle.bootstrap(fit, "rate", n=400, cluster=np.arange(75))
    assert resampled.stderr == pytest.approx(sandwich, rel=0.15)


def test_comparisons_tell_whether_the_channels_are_the_same():
    fit, each = pmle.fit(shared, DATA), pmle.fit(separate, DATA)
    means = np.repeat([counts.mean() for counts in COUNTS.values()], [30, 45])
    assert pmle.lr_test(fit, each).statistic == pytest.approx(2 * N @ np.log(means / (RATE * FLUX)))
    other = DATA | {"ee": {"n": COUNTS["ee"] + 1, "flux": 1.0}}
    with pytest.raises(pmle.DataError, match="different data"):
        pmle.lr_test(fit, pmle.fit(separate, other))


def test_a_saved_fit_knows_its_model_and_its_channels(tmp_path):
    fit, path = pmle.fit(shared, DATA), tmp_path / "channels.pmle"
    fit.save(path)
    assert str(pmle.load(path, shared, DATA)) == str(fit)
    assert pickle.loads(pickle.dumps(fit)).log_prob(DATA).sum() == pytest.approx(fit.log_likelihood)

    @pmle.log_joint({"rate": pmle.positive()})
    def without_flux(p, data):
        return jnp.concatenate([dist.Poisson(p["rate"]).log_prob(c["n"]) for c in data.values()])

    with pytest.raises(pmle.ModelError, match="other log-densities"):
        pmle.load(path, without_flux)


def test_faults_are_named_by_their_path():
    with pytest.raises(pmle.DataError, match=r"'ee.n', row 1 is -2"):
        pmle.fit(shared, DATA | {"ee": {"n": [1, -2, 3], "flux": 1.0}})
    with pytest.raises(pmle.DataError, match=r"no column 'ee.flux'"):
        pmle.fit(shared, DATA | {"ee": {"n": [1, 2]}})
    with pytest.raises(pmle.ModelError, match=r"give dict\(table\)"):
        pmle.fit(shared, {"ee": pd.DataFrame(DATA["ee"])})
    with pytest.raises(pmle.DataError, match=r"two columns .* 'ee.n'"):
        pmle.fit(shared, DATA | {"ee.n": [1]})

    @pmle.story({"rate": pmle.positive()})
    def one_row(p, row):
        row.draw("n", dist.Poisson(p["rate"] * row["ee"]["flux"]))

    with pytest.raises(pmle.DataError, match="Only a log_joint reads nested dicts"):
        pmle.fit(one_row, DATA)
