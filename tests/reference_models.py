"""The reference cases' models, written once for both a log_joint's data and a story's row."""

import jax.numpy as jnp
import numpy as np
from jax.nn import sigmoid
from numpy.testing import assert_allclose

import pmle
from pmle import dist

POSITIVE, REAL = pmle.positive(), pmle.real()


def eta(beta, d, terms):
    """A linear predictor from terms such as "1", "age" and "race=black"."""

    def value(term):
        name, _, label = term.partition("=")
        return 1.0 if term == "1" else d[name] == label if label else d[name]

    return sum(beta[k] * value(term) for k, term in enumerate(terms.split()))


def regression(outcome, terms, family, *, options=None, levels=None, **others):
    params = {"beta": pmle.real(len(terms.split())), **others}
    return (
        outcome,
        params,
        lambda p, d: family(eta(p["beta"], d, terms), p, d),
        options or {},
        levels,
    )


def plain(outcome, family, *, options=None, **params):
    return outcome, params, lambda p, d: family(**p), options or {}, None


def inflated(count, **others):
    terms = "1 fem=Women mar=Married kid5 phd ment"

    def family(e, p, d):
        return dist.ZeroInflated(sigmoid(eta(p["gamma"], d, terms)), count(jnp.exp(e), p))

    return regression("art", terms, family, gamma=pmle.real(6), **others)


def party(p, d):
    terms = "1 age economy blair hague kennedy europe gender=male"
    scores = [eta(p[name], d, terms) for name in ("beta_labour", "beta_libdem")]
    return dist.Categorical(logits=jnp.stack([0 * scores[0], *scores], axis=-1))


def logistic(e, p, d):
    return dist.Bernoulli(logit=e)


FREQ = {"weights": "freq"}
# name -> (outcome, parameters, (p, covariates) -> distribution, options of fit, levels)
INDEPENDENT = {
    "affairs_tobit": regression(
        "affairs", "1 age yearsmarried religiousness occupation rating",
        lambda e, p, d: dist.Clipped(dist.Normal(e, p["sigma"]), low=0), sigma=POSITIVE),
    "beps_multinomial": (
        "vote", {"beta_labour": pmle.real(8), "beta_libdem": pmle.real(8)}, party, {}, None),
    "biochemists_zinb": inflated(
        lambda mu, p: dist.NegativeBinomial(mu, p["theta"]), theta=POSITIVE),
    "biochemists_zip": inflated(lambda mu, p: dist.Poisson(mu)),
    "birthwt_logistic": regression(
        "low", "1 age lwt race=black race=other smoke ptl ht ui ftv", logistic),
    "challenger_logistic": regression("fail", "1 temperature", logistic),
    "dice_binomial": plain(
        "n56", lambda p: dist.Binomial(12, p), p=pmle.unit_interval(), options=FREQ),
    "dice_categorical": plain(
        "n56", lambda prob: dist.Categorical(prob), prob=pmle.simplex(11), options=FREQ),
    "epilepsy_poisson_cluster": regression(
        "y", "1 trt=progabide base age period", lambda e, p, d: dist.Poisson(log_rate=e)),
    "gasoline_beta": regression(
        "yield", f"1 {' '.join(f'batch=B0{k}' for k in range(1, 10))} temp",
        lambda e, p, d: dist.Beta(sigmoid(e) * p["phi"], sigmoid(-e) * p["phi"]), phi=POSITIVE),
    "horsekicks_poisson": plain("deaths", dist.Poisson, rate=POSITIVE, options=FREQ),
    "housing_ordered_logit": regression(
        "sat", "infl=Medium infl=High type=Apartment type=Atrium type=Terrace cont=High",
        lambda e, p, d: dist.OrderedLogistic(e, p["cut"]), cut=pmle.ordered(2), options=FREQ,
        levels={"sat": ["Low", "Medium", "High"]}),
    "insurance_poisson_offset": regression(
        "claims", "1 district=D2 district=D3 district=D4 group=1-1.5l group=1.5-2l group=>2l "
        "age=25-29 age=30-35 age=>35", lambda e, p, d: dist.Poisson(d["holders"] * jnp.exp(e))),
    "portpirie_gev": plain("sea_level", dist.GEV, loc=REAL, scale=POSITIVE, shape=REAL),
    "quine_negbin": regression(
        "days", "1 eth=N sex=M age=F1 age=F2 age=F3 lrn=SL",
        lambda e, p, d: dist.NegativeBinomial(jnp.exp(e), p["theta"]), theta=POSITIVE),
    "snow_gamma": plain(
        "snowfall", lambda shape, rate: dist.Gamma(shape, 1 / rate), shape=POSITIVE, rate=POSITIVE),
    "snow_normal": plain(
        "snowfall", lambda mean, sd: dist.Normal(mean, sd), mean=REAL, sd=POSITIVE),
    "sp500_student_t": plain("ret", dist.StudentT, loc=REAL, scale=POSITIVE, df=POSITIVE),
}  # fmt: skip


def lifetime(p, d):
    scale = jnp.exp(eta(p["beta"], d, "1 age sex=female ecog"))
    return dist.Weibull(1 / p["sigma"], scale)


LIFETIME = {"beta": pmle.real(4), "sigma": POSITIVE}


def assert_matches(fit, case, arrange=lambda values: values):
    """The log-likelihood to 1e-6, estimates to 1e-4 errors, and errors to 1e-4 relative."""
    assert fit.status == "regular"
    assert fit.n_params == case["extras"]["free_parameters"]
    assert_allclose(fit.log_likelihood, case["log_likelihood"], rtol=0, atol=1e-6)
    params, stderr = arrange(fit.params), arrange(fit.stderr)
    for name, errors in case["stderr"].items():
        assert np.abs((params[name] - case["estimates"][name]) / errors).max() < 1e-4, name
        assert_allclose(stderr[name], errors, rtol=1e-4, err_msg=name)
