"""The estimators inside scikit-learn's own machinery, against its own estimators."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import estimator_checks, get_tags

import pmle
from pmle import dist
from pmle.sklearn import Classifier, Density, Regressor

RNG = np.random.default_rng(0)
X = RNG.standard_normal((120, 2)) * [1, 50]
Y = 1 + X @ [1, 0.02] + RNG.standard_normal(120)
LABELS = np.where(Y > 1, "yes", "no")
TABLE = pd.DataFrame(X, columns=["dose", "age"])


def test_classifier_in_a_pipeline():
    @pmle.story({"a": pmle.real(), "b": pmle.real("X")})
    def logistic(p, row):
        row.draw("y", dist.Bernoulli(logit=p["a"] + row["X"] @ p["b"]))

    ours, theirs = (
        make_pipeline(StandardScaler(), estimator)
        for estimator in (Classifier(logistic), LogisticRegression(C=np.inf, tol=1e-12))
    )
    for labels in (LABELS, 5 + 2 * (Y > 1)):
        scores = [
            cross_val_score(estimator, X, labels, scoring="neg_log_loss")
            for estimator in (ours, theirs)
        ]
        assert_allclose(*scores, rtol=1e-5)
    assert (ours.fit(X, LABELS).predict(X) == theirs.fit(X, LABELS).predict(X)).all()
    with pytest.raises(NotFittedError):
        clone(ours[-1]).predict(X)


def test_generative_classifier_with_its_own_levels():
    params = {"share": pmle.simplex("kind"), "loc": pmle.real(("kind", "X"))}

    @pmle.story(params | {"sd": pmle.positive(("kind", "X"))}, levels={"kind": ["yes", "no"]})
    def bayes(p, row):
        row.draw("kind", dist.Categorical(p["share"]))
        row.draw("X", dist.Normal(p["loc"][row.code("kind")], p["sd"][row.code("kind")]))

    ours, theirs = (
        estimator.fit(TABLE, LABELS)
        for estimator in (Classifier(bayes, "kind"), GaussianNB(var_smoothing=0))
    )
    assert list(ours.classes_) == ["no", "yes"] and "loc[yes,age]" in ours.fit_.names
    assert_allclose(ours.predict_proba(TABLE), theirs.predict_proba(TABLE), atol=1e-7)


def test_regressor_in_a_grid_search():
    @pmle.story({"b": pmle.real(3), "sd": pmle.positive()})
    def line(p, row):
        row.draw("y", dist.Normal(p["b"][0] + row[["dose", "age"]] @ p["b"][1:], p["sd"]))

    weights, grid = RNG.integers(1, 4, 120), {"story": [line.fix({"b[2]": 0}), line]}
    search = GridSearchCV(Regressor(line), grid, cv=3).fit(TABLE, Y, sample_weight=weights)
    assert search.best_index_ == 1
    assert_allclose(search.predict(TABLE), LinearRegression().fit(X, Y, weights).predict(X))


def test_density():
    density = Density(pmle.iid(dist.Normal)).fit(X[:, :1])
    assert_allclose(density.score(X[:, :1]), -0.5 * np.log(2 * np.pi * np.e * X[:, 0].var()))
    assert np.isfinite(cross_val_score(density, TABLE[["dose"]], cv=3)).all()


def test_an_ordinal_target_keeps_its_order():
    @pmle.story({"b": pmle.real("X"), "cuts": pmle.ordered(2)})
    def graded(p, row):
        row.draw("y", dist.OrderedLogistic(row["X"] @ p["b"], p["cuts"]))

    grades = pd.Series(pd.cut(Y, [-np.inf, 0, 2, np.inf], labels=["low", "mid", "high"]))
    classifier = Classifier(graded).fit(X, grades)
    by_code = pmle.fit(graded, {"X": X, "y": grades.cat.codes})
    assert list(classifier.classes_) == ["high", "low", "mid"]
    probs = by_code.posterior("y", {"X": X}).probs
    assert_allclose(classifier.predict_proba(X), probs[:, [2, 0, 1]], atol=1e-8)
    with pytest.raises(pmle.ModelError, match="needs the order of its levels"):
        Classifier(graded).fit(X, grades.astype(str))


def test_a_density_of_vectors_takes_a_table():
    density = Density(pmle.iid(dist.MultivariateNormal)).fit(TABLE)
    assert_allclose(density.fit_.params["cov"], np.cov(X.T, bias=True), rtol=1e-7)


@pytest.mark.filterwarnings("ignore::pmle.FitWarning")
@pytest.mark.parametrize("check", ["check_estimators_pickle", "check_supervised_y_2d"])
def test_scikit_learns_own_checks(check):
    linear = pmle.story({"b": pmle.real("X")})(
        lambda p, row: row.draw("y", dist.Normal(row["X"] @ p["b"], 1.0))
    )
    getattr(estimator_checks, check)("Regressor", Regressor(linear))
    assert get_tags(Density(pmle.iid(dist.Normal))).input_tags.allow_nan
