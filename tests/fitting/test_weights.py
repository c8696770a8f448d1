"""Sampling weights, and the remark on weights that may be such."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

import pmle
from pmle import dist

rng = np.random.default_rng(0)
X = np.column_stack([np.ones(400), rng.normal(size=400)])
DATA = {
    "X": X,
    "y": X @ [1, 2] + rng.normal(size=400),
    "w": rng.exponential(10, 400),
    "g": np.arange(400) % 2,
}


@pmle.story({"b": pmle.real(2)})
def line(p, row):
    row.draw("y", dist.Normal(row["X"] @ p["b"], 1.0))


@pmle.log_joint({"b": pmle.real(2)})
def joint(p, data):
    return dist.Normal(data["X"] @ p["b"], 1.0).log_prob(data["y"])


def weighted_least_squares(w, rows=slice(None)):
    X, y, w = DATA["X"][rows], DATA["y"][rows], w[rows]
    bread = np.linalg.inv(X.T @ (w[:, None] * X))
    b = bread @ X.T @ (w * y)
    scores = X * (w * (y - X @ b))[:, None]
    return b, bread @ scores.T @ scores @ bread


@pytest.fixture(scope="module")
def fit():
    return pmle.fit(line, DATA, weights="w", weighting="sampling")


@pytest.mark.parametrize("model", [line, joint])
@pytest.mark.parametrize("w", [DATA["w"], 1e-6 * DATA["w"], 1e6 * DATA["w"], DATA["w"] - 2])
def test_errors_are_the_sandwich_with_squared_weights(model, w):
    fit, (b, cov) = (
        pmle.fit(model, DATA, weights=w, weighting="sampling"),
        weighted_least_squares(w),
    )
    assert fit.status == "regular" and not fit.findings and fit.n_obs == 400
    assert_allclose(fit.params["b"], b)
    assert_allclose(fit.cov, cov)
    assert_allclose(pmle.wald(fit, robust=True).stderr["b"], np.sqrt(np.diag(cov)))
    assert np.isnan([fit.aic, fit.bic]).all() and "sandwich" in str(fit) and "AIC" not in str(fit)


def test_the_bootstrap_resamples_rows_with_their_weights(fit):
    assert_allclose(pmle.bootstrap(fit, n=400).stderr["b"], fit.stderr["b"], rtol=0.15)


def test_what_needs_a_likelihood_is_refused(fit):
    for call in (
        pmle.profile,
        pmle.log_evidence,
        lambda fit: pmle.lr_test(fit, fit),
        lambda fit: pmle.compare({"a": fit}),
        lambda fit: pmle.bootstrap(fit, parametric=True),
        lambda fit: pmle.plot.contour(fit, "b[0]", "b[1]"),
    ):
        with pytest.raises(pmle.ModelError, match='weighting="sampling"'):
            call(fit)


def test_sampling_weights_survive_saving_and_grouping(fit, tmp_path):
    fit.save(tmp_path / "fit")
    for copy in (pmle.load(tmp_path / "fit", line), pickle.loads(pickle.dumps(fit))):
        assert copy.summary() == fit.summary()
    rejoined = pmle.load(tmp_path / "fit", line, DATA)
    assert_allclose(pmle.wald(rejoined, cluster=np.arange(400)).stderr["b"], fit.stderr["b"])
    pmle.fit_each(line, DATA, "g", weights="w", weighting="sampling").save(tmp_path / "fits")
    cov = weighted_least_squares(DATA["w"], DATA["g"] == 1)[1]
    assert_allclose(pmle.load(tmp_path / "fits", line)[1].cov, cov)


def test_fractional_weights_get_a_remark_unless_their_kind_is_named():
    def kinds(model=line, **options):
        return [found.kind for found in pmle.fit(model, DATA, **options).findings]

    assert kinds(weights="w") == kinds(joint, weights="w") == ["weights"]
    assert kinds(weights="w", weighting="frequency") == kinds(weights=np.ceil(DATA["w"])) == []
    assert "Weights:" in str(pmle.fit_each(line, DATA, "g", weights="w")[0])
    assert "800 observations" in str(pmle.fit(joint, DATA, weights=np.full(400, 2)))


def test_bad_weightings_are_named():
    with pytest.raises(pmle.ModelError, match="weighting must be"):
        pmle.fit(line, DATA, weights="w", weighting="survey")
    with pytest.raises(pmle.ModelError, match="needs weights="):
        pmle.fit(line, DATA, weighting="sampling")
    with pytest.raises(pmle.DataError, match=r'row 0 is -.*weighting="sampling"'):
        pmle.fit(line, DATA, weights=-DATA["w"])
