"""Real data sets as stories, with no start values, against established tools."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import pmle
from pmle import dist
from tests.helpers import reference
from tests.reference_models import INDEPENDENT, LIFETIME, assert_matches, lifetime


@pytest.mark.parametrize("name", INDEPENDENT)
def test_independent_rows(name):
    case, data = reference(name)
    outcome, params, family, options, levels = INDEPENDENT[name]
    model = pmle.story(params, levels=levels)(lambda p, row: row.draw(outcome, family(p, row)))
    assert_matches(pmle.fit(model, data, **options), case)


def test_censored_lifetimes():
    case, data = reference("lung_weibull")
    model = pmle.story(LIFETIME)(
        lambda p, row: row.draw("time", lifetime(p, row), right_censored=row["event"] == 0)
    )
    assert_matches(pmle.fit(model, data), case)


def upper(matrix):
    return matrix[np.triu_indices(len(matrix))]


def test_multivariate_normal_with_missing_cells():
    case, data = reference("airquality_mvn_missing")
    fit = pmle.fit(pmle.iid(dist.MultivariateNormal), {"x": data})
    assert_matches(fit, case, lambda v: {"mean": v["loc"], "cov": upper(v["cov"])})


def test_naive_bayes_with_missing_cells():
    case, data = reference("housevotes_naive_bayes")

    @pmle.story({"prior": pmle.simplex("party"), "yes": pmle.unit_interval(("party", "votes"))})
    def votes(p, row):
        row.draw("party", dist.Categorical(p["prior"]))
        row.draw("votes", dist.Bernoulli(p["yes"][row.code("party")]))

    table = {"party": data["party"], "votes": data.drop(columns="party")}
    fit = pmle.fit(votes, table)
    assert_matches(
        fit, case, lambda v: v | {"p_democrat": v["yes"][0], "p_republican": v["yes"][1]}
    )
    assert_allclose(
        fit.posterior("party", table).probs[:10, 0],
        case["extras"]["posterior_democrat_rows_1_to_10"],
        rtol=1e-6,
    )
    assert (fit.predict("party", table) == data["party"]).sum() == case["extras"][
        "correctly_classified"
    ]


@pmle.story({"weight": pmle.simplex(2), "mean": pmle.real(2), "sd": pmle.positive(2)})
def faithful_mixture_1d(p, row):
    z = row.latent("z", dist.Categorical(p["weight"]))
    row.draw("waiting", dist.Normal(p["mean"][z], p["sd"][z]))


@pmle.story(
    {"weight": pmle.simplex(2), "mean": pmle.real((2, "x")), "cov": pmle.covariance("x", 2)}
)
def faithful_mixture_2d(p, row):
    z = row.latent("z", dist.Categorical(p["weight"]))
    row.draw("x", dist.MultivariateNormal(p["mean"][z], p["cov"][z]))


@pmle.story({"weight": pmle.simplex(2), "p": pmle.unit_interval((2, "x"))})
def values_latent_class(p, row):
    row.draw("x", dist.Bernoulli(p["p"][row.latent("z", dist.Categorical(p["weight"]))]))


@pmle.log_joint({"rate": pmle.positive(2), "leave": pmle.unit_interval(2)})
def discoveries_poisson_hmm(p, data):
    a, b = p["leave"]
    moves = jnp.array([[1 - a, a], [b, 1 - b]])
    return dist.HiddenMarkov([0.5, 0.5], moves, dist.Poisson(p["rate"])).log_prob(data["count"])


@pytest.mark.parametrize(
    "model",
    [faithful_mixture_1d, faithful_mixture_2d, values_latent_class, discoveries_poisson_hmm],
    ids=lambda model: model.name,
)
def test_mixtures_from_every_seed(model):
    case, data = reference(model.name)
    data = {"x": data, **data}
    first = next(iter(case["estimates"]))
    for seed in range(10):
        fit = pmle.fit(model, data, seed=seed)
        order = np.argsort(fit.params[first])[np.argsort(np.argsort(case["estimates"][first]))]

        def arrange(values, order=order):
            values = {name: value[order] for name, value in values.items()}
            parts = {f"{name}{k + 1}": v[k] for name, v in values.items() for k in (0, 1)}
            return values | {name: upper(v) if np.ndim(v) == 2 else v for name, v in parts.items()}

        assert_matches(fit, case, arrange)
        assert fit.n_agreed > 1
    assert pmle.fit(model, data, seed=9).log_likelihood == fit.log_likelihood
