import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import pmle
from pmle import dist

X = np.random.default_rng(0).gamma(3, 2, 80)
COUNTS = np.random.default_rng(0).negative_binomial(3, 0.4, 80)
normal, gamma = pmle.iid(dist.Normal), pmle.iid(dist.Gamma)


def test_compare():
    fits = {"normal": pmle.fit(normal, X[::-1]), "gamma": pmle.fit(gamma, X)}
    table = pd.DataFrame(pmle.compare(fits).to_dict())
    gap = fits["normal"].aic - fits["gamma"].aic
    assert list(table["model"]) == ["gamma", "normal"] and "regular" in str(pmle.compare(fits))
    assert_allclose([table["delta_aic"][1], table["weight"][1]], [gap, 1 / (1 + np.exp(gap / 2))])
    for other in (
        pmle.fit(normal, np.log(X)),
        pmle.fit(normal, X[1:]),
        pmle.fit(normal, X, weights=X),
    ):
        with pytest.raises(pmle.DataError, match="different data"):
            pmle.compare({"a": other, "b": fits["gamma"]})


def test_likelihood_ratio():
    full, null = pmle.fit(normal, X), pmle.fit(normal.fix({"loc": 5}), X)
    test, statistic = pmle.lr_test(null, full), 80 * np.log(np.mean((X - 5) ** 2) / X.var())
    assert_allclose(
        [test.statistic, test.df, test.p_value], [statistic, 1, stats.chi2.sf(statistic, 1)]
    )
    with pytest.raises(pmle.ModelError, match="more free parameters"):
        pmle.lr_test(full, null)


def test_a_null_on_an_edge_is_warned_of():
    @pmle.story({"zero": pmle.unit_interval(), "rate": pmle.positive()})
    def inflated(p, row):
        row.draw("x", dist.ZeroInflated(p["zero"], dist.Poisson(p["rate"])))

    with pytest.warns(pmle.FitWarning, match="edge of the range of zero"):
        pmle.lr_test(pmle.fit(inflated.fix({"zero": 0}), COUNTS), pmle.fit(inflated, COUNTS))
    with pytest.warns(pmle.FitWarning, match="edge of the range of size"):
        pmle.lr_test(
            *(
                pmle.fit(pmle.iid(family), COUNTS)
                for family in (dist.Poisson, dist.NegativeBinomial)
            )
        )


def test_cross_validation():
    found = pmle.cross_validate(normal, X, folds=4)
    rest = [X[found.fold != k] for k in found.fold]
    truth = stats.norm.logpdf(X, [x.mean() for x in rest], [x.std() for x in rest])
    assert list(np.bincount(found.fold)) == [20] * 4 and "folds" in str(found)
    assert_allclose(
        [*found.log_prob, found.mean, found.stderr], [*truth, truth.mean(), stats.sem(truth)]
    )


@pytest.mark.parametrize(
    ("family", "declare", "prior", "draw"),
    [
        (dist.Poisson, pmle.positive, dist.Gamma(2, 3), lambda rng, n: rng.poisson(4, n)),
        (
            dist.Categorical,
            lambda prior: pmle.simplex(3, prior=prior),
            dist.Dirichlet([2, 3, 2]),
            lambda rng, n: rng.integers(0, 3, n),
        ),
    ],
)
def test_evidence_approaches_the_exact_value(family, declare, prior, draw):
    model = pmle.story({"v": declare(prior=prior)})(lambda p, row: row.draw("x", family(p["v"])))
    samples = [draw(np.random.default_rng(0), n) for n in (30, 3000)]
    small, large = (
        abs(pmle.log_evidence(pmle.fit(model, x)) - pmle.conjugate(prior, family, x).log_evidence)
        for x in samples
    )
    assert large < small / 30 and large < 2e-3


def test_evidence_needs_priors_and_renormalises_them():
    with pytest.raises(pmle.ModelError, match="loc, scale"):
        pmle.log_evidence(pmle.fit(normal, X))
    half = pmle.story({"mu": pmle.positive(prior=dist.Normal(0, 9))})(
        lambda p, row: row.draw("x", dist.Normal(p["mu"], 3))
    )
    exact = pmle.conjugate(dist.Normal(0, 9), dist.Normal, X, scale=3).log_evidence + np.log(2)
    assert_allclose(pmle.log_evidence(pmle.fit(half, X)), exact)


def test_constraint_terms_count_in_a_test_as_in_a_profile():
    """130 events are seen, on a background that is known to be 100 +- 10."""

    @pmle.log_joint({"s": pmle.real(init=10.0), "b": pmle.positive(prior=dist.Normal(100, 10))})
    def events(p, data):
        return dist.Poisson(p["s"] + p["b"]).log_prob(data)

    full, null = pmle.fit(events, [130]), pmle.fit(events.fix({"s": 0.0}), [130])
    background = np.sqrt(130 * 100)
    deviance = 2 * (130 * np.log(130 / background) - 130 + background)
    test = pmle.lr_test(null, full)
    assert_allclose(test.statistic, deviance + (background - 100) ** 2 / 100)
    assert_allclose(pmle.profile(full, "s", level=1 - test.p_value).lower, 0, atol=1e-4)
    with pytest.warns(pmle.FitWarning, match="fitted with a prior"):
        other = pmle.lr_test(pmle.fit(events.fix({"b": 90.0}), [130]), full)
    assert_allclose(other.statistic, 0, atol=1e-9)


def test_fits_with_other_censoring_get_a_warning():
    def lifetimes(flag):
        @pmle.story({"rate": pmle.positive()})
        def story(p, row):
            row.draw("t", dist.Exponential(p["rate"]), right_censored=row[flag])

        return story

    data = {"t": [1.0, 2.0, 4.0], "lost": [0, 0, 1], "copy": [0, 0, 1], "moved": [1, 0, 1]}
    lost, copy, moved = (pmle.fit(lifetimes(flag), data) for flag in ("lost", "copy", "moved"))
    pmle.compare({"lost": lost, "copy": copy})
    with pytest.warns(pmle.FitWarning, match="censoring from different columns"):
        pmle.compare({"lost": lost, "moved": moved})


def test_fits_that_read_dates_can_be_compared():
    @pmle.story({"rate": pmle.positive("day")})
    def daily(p, row):
        row.draw("y", dist.Poisson(p["rate"][row.code("day")]))

    data = {"y": [1, 3, 6, 8], "day": np.array(["2020-01-01"] * 2 + ["2020-01-02"] * 2, "M8[D]")}
    test = pmle.lr_test(pmle.fit(pmle.iid(dist.Poisson), data["y"]), pmle.fit(daily, data))
    assert_allclose(test.statistic, 2 * (4 * np.log(2 / 4.5) + 14 * np.log(7 / 4.5)))
