"""The workloads of speed.py. Each makes its data, and gives each contender a function to time."""

import tempfile
import warnings

import numpy as np
from contenders import Workload, in_r, ours
from refits import REFITS, gamma_data, minuit_fit
from scipy import special, stats
from sequences import SEQUENCES
from small_data import SMALL_DATA
from sparse_latents import SPARSE_LATENTS


def gamma_minuit(x):
    import iminuit  # noqa: F401 (importing it is not part of the time)

    def run():
        minuit = minuit_fit(x)
        return lambda: -minuit.fval

    return run


def voigt_data(rng, _):
    return 0.3 + rng.standard_normal(2000) + 0.5 * rng.standard_cauchy(2000)


def voigt_terms(x, centre, sigma, gamma):
    return np.log(special.voigt_profile(x - centre, sigma, gamma))


def voigt_pmle(x):
    import pmle

    params = {"centre": pmle.real(), "sigma": pmle.positive(), "gamma": pmle.positive()}
    model = pmle.log_joint(params, derivatives="numeric")(lambda p, x: voigt_terms(x, **p))

    def run():
        fit = pmle.fit(model, x, init={"centre": 0.0, "sigma": 1.0, "gamma": 1.0})
        assert fit.stderr
        return lambda: fit.log_likelihood

    return run


def voigt_minuit(x):
    from iminuit import Minuit

    def run():
        minuit = Minuit(lambda *values: -voigt_terms(x, *values).sum(), 0.0, 1.0, 1.0)
        minuit.errordef, minuit.limits[1:] = Minuit.LIKELIHOOD, (0, None)
        minuit.migrad().hesse()
        return lambda: -minuit.fval

    return run


def gamma_numpyro(x):
    import jax
    import numpyro
    from numpyro import distributions, infer

    numpyro.enable_x64()

    def model(x):
        positive = distributions.constraints.positive
        shape = numpyro.param("shape", x.mean() ** 2 / x.var(), constraint=positive)
        rate = numpyro.param("rate", x.mean() / x.var(), constraint=positive)
        numpyro.sample("x", distributions.Gamma(shape, rate), obs=x)

    def run():
        svi = infer.SVI(model, lambda x: None, numpyro.optim.Minimize(), infer.Trace_ELBO())
        loss = float(jax.jit(svi.update)(svi.init(jax.random.key(0), x), x)[1])
        return lambda: -loss

    return run


def covariates(rng, rows, count):
    """An intercept and correlated columns on scales from 0.01 to 100, with a linear predictor."""
    X = rng.standard_normal((rows, count))
    X += rng.standard_normal((rows, 1)) + 1
    X[:, 0] = 1
    eta = X @ (rng.standard_normal(count) / count**0.5)
    X[:, 1:] *= np.geomspace(0.01, 100, count - 1)
    return X, eta


def logistic_data(rng, share):
    X, eta = covariates(rng, int(1e6 * share), 20)
    return {"X": X, "y": (rng.random(len(X)) < special.expit(eta)).astype(float)}


def logistic_pmle(pmle, dist, data):
    @pmle.story({"beta": pmle.real("X")})
    def logistic(p, row):
        row.draw("y", dist.Bernoulli(logit=row["X"] @ p["beta"]))

    return logistic, data, None


def logistic_peer(make):
    def setup(data):
        estimator = make()

        def run():
            beta = estimator.fit(data["X"], data["y"]).coef_.ravel()
            return lambda: special.log_expit((2 * data["y"] - 1) * (data["X"] @ beta)).sum()

        return run

    return setup


def newton_cholesky():
    from sklearn.linear_model import LogisticRegression

    return LogisticRegression(C=np.inf, solver="newton-cholesky", fit_intercept=False, tol=1e-5)


def glum():
    from glum import GeneralizedLinearRegressor

    return GeneralizedLinearRegressor(
        family="binomial", alpha=0, fit_intercept=False, gradient_tol=1e-5
    )


def negbin_data(rng, share):
    X, eta = covariates(rng, int(1e6 * share), 10)
    return {"X": X, "y": rng.negative_binomial(2, 2 / (2 + np.exp(1 + eta / 2)))}


def negbin_pmle(pmle, dist, data):
    import jax.numpy as jnp

    @pmle.story({"beta": pmle.real("X"), "size": pmle.positive()})
    def counts(p, row):
        row.draw("y", dist.NegativeBinomial(jnp.exp(row["X"] @ p["beta"]), p["size"]))

    return counts, data, None


def negbin_statsmodels(data):
    from statsmodels.discrete.discrete_model import NegativeBinomial

    def run():
        model = NegativeBinomial(data["y"], data["X"], check_rank=False)
        result = model.fit(
            method="newton", disp=False, tol=1e-5, optim_kwds_prelim={"method": "newton"}
        )
        assert result.bse.all()
        return lambda: result.llf

    return run


LOOPED = 200  # SciPy fits this many of the groups, and its time is scaled up to all of them


def weibull_data(rng, share):
    count = int(10_000 * share)
    group = np.repeat(np.arange(count), rng.integers(80, 121, count))
    x = rng.uniform(1, 100, count)[group] * rng.weibull(rng.uniform(0.8, 4, count)[group])
    return x, group


def weibull_pmle(data):
    import pmle

    def run():
        fits = pmle.fit_each(pmle.iid(pmle.dist.Weibull), *data)
        assert fits.converged.all() and fits.stderr
        return lambda: fits.log_likelihood[:LOOPED].sum()

    return run


def weibull_scipy(data):
    x, group = data
    samples = np.split(x, np.flatnonzero(np.diff(group)) + 1)

    def run():
        fits = [stats.weibull_min.fit(sample, floc=0) for sample in samples[:LOOPED]]
        return lambda: sum(
            stats.weibull_min.logpdf(s, *f).sum() for s, f in zip(samples, fits, strict=False)
        )

    run.scale = len(samples) / LOOPED
    return run


def mixture_data(rng, share):
    means, sds = rng.normal(0, 1.5, (5, 4)), rng.uniform(0.7, 1.3, (5, 4))
    part = rng.choice(5, int(250_000 * share), p=[0.3, 0.25, 0.2, 0.15, 0.1])
    return rng.normal(means[part], sds[part]), means + rng.normal(0, 0.7, (5, 4))


def mixture_pmle(pmle, dist, data):
    @pmle.story({"w": pmle.simplex(5), "mean": pmle.real((5, 4)), "sd": pmle.positive((5, 4))})
    def mixture(p, row):
        z = row.latent("z", dist.Categorical(p["w"]))
        row.draw("x", dist.Normal(p["mean"][z], p["sd"][z]))

    return mixture, data[0], {"w": np.full(5, 0.2), "mean": data[1], "sd": 1.0}


def mixture_sklearn(data):
    from sklearn.mixture import GaussianMixture

    x, means = data
    start = {
        "weights_init": np.full(5, 0.2),
        "means_init": means,
        "precisions_init": np.ones((5, 4)),
    }

    def run():
        model = GaussianMixture(
            5, covariance_type="diag", tol=1e-3 / len(x), reg_covar=0, max_iter=5000,
            init_params="random_from_data", **start,
        ).fit(x)  # fmt: skip
        return lambda: model.score(x) * len(x)

    return run


MARKOV_START = {
    "move": np.full((3, 3), 0.1) + 0.7 * np.eye(3),
    "mean": np.array([-1.0, 0.5, 4]),
    "sd": np.ones(3),
}


def markov_data(rng, share):
    moves = np.cumsum([[0.9, 0.07, 0.03], [0.05, 0.9, 0.05], [0.04, 0.06, 0.9]], axis=1)
    states = [0]
    for u in rng.random(int(100_000 * share) - 1):
        states.append(int(np.searchsorted(moves[states[-1], :2], u)))
    return rng.normal(np.array([0, 1.5, 3])[states], np.array([1, 0.8, 1.2])[states])


def markov_pmle(pmle, dist, x):
    @pmle.log_joint({"move": pmle.simplex((3, 3)), "mean": pmle.real(3), "sd": pmle.positive(3)})
    def chain(p, x):
        return dist.HiddenMarkov(
            np.full(3, 1 / 3), p["move"], dist.Normal(p["mean"], p["sd"])
        ).log_prob(x)

    return chain, x, MARKOV_START


def markov_hmmlearn(x, move=MARKOV_START["move"]):
    from hmmlearn.hmm import GaussianHMM

    def run():
        model = GaussianHMM(
            3,
            n_iter=5000,
            tol=1e-3,
            params="tmc",
            init_params="",
            covars_prior=0,
            implementation="scaling",
        )
        model.startprob_, model.transmat_ = np.full(3, 1 / 3), move
        model.means_, model.covars_ = MARKOV_START["mean"][:, None], np.ones((3, 1))
        model.fit(x[:, None])
        return lambda: model.score(x[:, None])

    return run


ONWARD = np.roll(np.eye(3), 1, 1)


def cycle_data(rng, share):
    """A chain that can only stay or move on to the next state."""
    states = np.cumsum(rng.random(int(100_000 * share)) < 0.1) % 3
    return rng.normal(np.array([0, 1.5, 3])[states], np.array([1, 0.8, 1.2])[states])


def cycle_pmle(pmle, dist, x):
    @pmle.log_joint({"stay": pmle.unit_interval(3), "mean": pmle.real(3), "sd": pmle.positive(3)})
    def chain(p, x):
        move = p["stay"][:, None] * np.eye(3) + (1 - p["stay"][:, None]) * ONWARD
        emissions = dist.Normal(p["mean"], p["sd"])
        return dist.HiddenMarkov(np.full(3, 1 / 3), move, emissions).log_prob(x)

    return chain, x, {"stay": 0.8, "mean": MARKOV_START["mean"], "sd": 1.0}


def cycle_hmmlearn(x):
    return markov_hmmlearn(x, 0.8 * np.eye(3) + 0.2 * ONWARD)


def die_bincount(rolls):
    def run():
        counts = np.bincount(rolls)
        return lambda: counts @ np.log(counts / len(rolls))

    return run


def die_pmle(pmle, dist, rolls):
    @pmle.story({"probs": pmle.simplex(6)})
    def die(p, row):
        row.draw("roll", dist.Categorical(p["probs"]))

    return die, rolls, None


def births_data(rng, _):
    """The birth-weight regression if PMLE_REFERENCE has it, else data of its size."""
    import os

    if "PMLE_REFERENCE" not in os.environ:
        X, eta = covariates(rng, 189, 10)
        return {"X": X, "y": (rng.random(189) < special.expit(eta)).astype(float)}
    import pandas as pd

    table = pd.read_csv(f"{os.environ['PMLE_REFERENCE']}/birthwt_logistic/data.csv")
    X = pd.get_dummies(table.drop(columns="low")).drop(columns="race_white").assign(one=1)
    return {"X": X.to_numpy(float), "y": table["low"].to_numpy(float)}


def births_pmle(data):
    import pmle

    fit = pmle.fit(*logistic_pmle(pmle, pmle.dist, data)[:2])

    def run():
        with warnings.catch_warnings(action="ignore"):
            assert len(pmle.bootstrap(fit, n=1000).status) == 1000
        return lambda: fit.log_likelihood

    return run


def births_statsmodels(data):
    from statsmodels.discrete.discrete_model import Logit

    X, y = data["X"], data["y"]
    fit = Logit(y, X).fit(disp=False)

    def run():
        with warnings.catch_warnings(action="ignore"):
            for rows in np.random.default_rng(0).integers(0, len(y), (1000, len(y))):
                Logit(y[rows], X[rows], check_rank=False).fit(
                    fit.params, disp=False, skip_hessian=True
                )
        return lambda: fit.llf

    return run


def documents(labelled):
    def data(rng, share):
        import scipy.sparse

        words, count = int(20_000 * share), int(10_000 * share)
        chances = rng.gamma(2, 1, (2, words)) / np.arange(1, words + 1)
        topic = rng.integers(0, 2, count)
        rows = np.repeat(np.arange(count), rng.lognormal(4.5, 0.7, count).astype(int) + 1)
        picks = [rng.choice(words, len(rows), p=chance / chance.sum()) for chance in chances]
        text = scipy.sparse.csr_array(
            (np.ones(len(rows)), (rows, np.choose(topic[rows], picks))), (count, words)
        )
        return {"text": text, "topic": np.where(rng.random(count) < labelled, topic, np.nan)}

    return data


def bayes_pmle(pmle, dist, data):
    smooth = dist.Dirichlet(2.0)

    @pmle.story(
        {"topic": pmle.simplex(2, prior=smooth), "words": pmle.simplex((2, "text"), prior=smooth)}
    )
    def bayes(p, row):
        row.draw(
            "text", dist.Multinomial(p["words"][row.draw("topic", dist.Categorical(p["topic"]))])
        )

    def run():
        fit = pmle.fit(bayes, data)
        assert fit.status == "regular"
        return lambda: checked(fit)

    def checked(fit):
        # The MAP is a fixed point of smoothed counting; with every label seen, the closed form.
        seen, topic = ~np.isnan(data["topic"]), np.nan_to_num(data["topic"]).astype(int)
        guess = special.softmax(
            data["text"] @ np.log(fit.params["words"].T) + np.log(fit.params["topic"]), axis=1
        )
        counts = (data["text"].T @ np.where(seen[:, None], np.eye(2)[topic], guess)).T + 1
        np.testing.assert_allclose(
            fit.params["words"], counts / counts.sum(1, keepdims=True), rtol=1e-6
        )
        return fit.log_likelihood

    return run


def bayes(data):
    import pmle

    return bayes_pmle(pmle, pmle.dist, data)


def bayes_sklearn(data):
    from sklearn.naive_bayes import MultinomialNB

    def run():
        MultinomialNB().fit(data["text"], data["topic"])
        return lambda: np.nan  # It gives no log-likelihood.

    return run


GAMMA = ours(lambda pmle, dist, x: (pmle.iid(dist.Gamma), x, None))
LOGISTIC = ours(logistic_pmle)


def mixed_data(rng, share):
    count, groups = int(1e5 * share), int(5000 * share)
    X = np.column_stack([np.ones(count), rng.standard_normal((count, 3))])
    group = rng.integers(0, groups, count)
    eta = X @ [-0.5, 0.8, -0.4, 0.2] + rng.standard_normal(groups)[group]
    return {"X": X, "group": group, "y": (rng.random(count) < special.expit(eta)).astype(float)}


def mixed_pmle(pmle, dist, data):
    @pmle.story({"beta": pmle.real("X"), "sd": pmle.positive()}, quadrature=1)
    def mixed(p, row):
        u = row.latent("u", dist.Normal(0.0, p["sd"]), per="group")
        row.draw("y", dist.Bernoulli(logit=row["X"] @ p["beta"] + u))

    return mixed, data, None


def mixed_r(package):
    def columns(data):
        return {"y": data["y"], "group": data["group"]} | {
            f"x{k}": data["X"][:, k] for k in (1, 2, 3)
        }

    return in_r("mixed", package, columns)


def formula_data(rng, share):
    count, groups = int(1e6 * share), int(2000 * share)
    kind, group, x = rng.integers(0, 50, count), rng.integers(0, groups, count), rng.random(count)
    mean = rng.normal(0, 0.3, 50)[kind] + x + rng.normal(0, 0.5, groups)[group]
    return {"kind": kind, "group": group, "x": x, "y": rng.normal(mean)}


def formula_pmle(pmle, dist, data):
    return pmle.regression(dist.Normal, "y", loc="~ factor(kind) + x + (1 | group)"), data, None


def formula_by_hand(pmle, dist, data):
    @pmle.story({"level": pmle.real("kind"), "slope": pmle.real(), "sd": pmle.positive(2)})
    def by_hand(p, row):
        u = row.latent("u", dist.Normal(0.0, p["sd"][0]), per="group")
        mean = p["level"][row.code("kind")] + p["slope"] * row["x"] + u
        row.draw("y", dist.Normal(mean, p["sd"][1]))

    return by_hand, data, None


def parquet_data(rng, share):
    """A folder of Parquet files, which goes when the process ends."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    folder = tempfile.TemporaryDirectory()
    for k in range(int(100 * share)):
        x = rng.standard_normal((3, 1_000_000), np.float32)
        y = rng.random(1_000_000) < special.expit(0.5 + x[0] - 0.5 * x[1] + 0.1 * x[2])
        table = pa.table({"x1": x[0], "x2": x[1], "x3": x[2], "y": y.astype(np.int8)})
        pq.write_table(table, f"{folder.name}/{k:03}.parquet", use_dictionary=False)
    return folder


def parquet_pmle(pmle, dist, folder):
    import pyarrow.dataset

    @pmle.story({"base": pmle.real(), "beta": pmle.real(3)})
    def logistic(p, row):
        row.draw("y", dist.Bernoulli(logit=p["base"] + row[["x1", "x2", "x3"]] @ p["beta"]))

    return logistic, pyarrow.dataset.dataset(folder.name), None


WORKLOADS = {
    "gamma": Workload(
        "gamma, 1,000 rows, refitted", gamma_data, {"pmle": GAMMA, "iminuit": gamma_minuit}, 1
    ),
    "first": Workload(
        "the same, first fit in a process",
        gamma_data,
        {"pmle": GAMMA, "NumPyro": gamma_numpyro},
        1.5,
        "first",
    ),
    "voigt": Workload(
        "Voigt profile in SciPy, 2,000 rows",
        voigt_data,
        {"pmle": voigt_pmle, "iminuit": voigt_minuit},
        0.333,
    ),
    **SMALL_DATA,
    **SPARSE_LATENTS,
    **SEQUENCES,
    **REFITS,
    "logistic": Workload(
        "logistic, 1M x 20",
        logistic_data,
        {
            "pmle": LOGISTIC,
            "scikit-learn": logistic_peer(newton_cholesky),
            "glum": logistic_peer(glum),
        },
        2,
    ),
    "negbin": Workload(
        "negative binomial, 1M x 10",
        negbin_data,
        {"pmle": ours(negbin_pmle), "statsmodels": negbin_statsmodels},
        5,
    ),
    "weibull": Workload(
        "10,000 Weibull fits", weibull_data, {"pmle": weibull_pmle, "SciPy": weibull_scipy}, 100
    ),
    "mixture": Workload(
        "5-part mixture, 250k x 4",
        mixture_data,
        {"pmle": ours(mixture_pmle, starts=1), "scikit-learn": mixture_sklearn},
        3,
    ),
    "mixture-search": Workload(
        "the same with the default search", mixture_data, {"pmle": ours(mixture_pmle)}
    ),
    "markov": Workload(
        "3-state HMM, 100k steps",
        markov_data,
        {"pmle": ours(markov_pmle, starts=1), "hmmlearn": markov_hmmlearn},
        1,
    ),
    "markov-search": Workload(
        "the same with the default search", markov_data, {"pmle": ours(markov_pmle)}
    ),
    "cycle": Workload(
        "3-state HMM with structural zeros",
        cycle_data,
        {"pmle": ours(cycle_pmle, starts=1), "hmmlearn": cycle_hmmlearn},
        1,
    ),
    "die": Workload(
        "a die, 10M rolls",
        lambda rng, share: rng.integers(0, 6, int(1e7 * share)),
        {"pmle": ours(die_pmle), "numpy.bincount": die_bincount},
        0.2,
    ),
    "bootstrap": Workload(
        "1,000 bootstrap replicates",
        births_data,
        {"pmle": births_pmle, "statsmodels": births_statsmodels},
        6,
    ),
    "mixed": Workload(
        "logistic, 100k rows in 5,000 groups, first fit",
        mixed_data,
        {"pmle": ours(mixed_pmle), "lme4": mixed_r("lme4"), "glmmTMB": mixed_r("glmmTMB")},
        3,
        "first",
    ),
    "mixed-tenfold": Workload(
        "the same, 1M rows in 50,000 groups",
        lambda rng, share: mixed_data(rng, 10 * share),
        {"pmle": ours(mixed_pmle)},
    ),
    "formula": Workload(
        "a formula, 1M rows, 50 levels and 2,000 groups, first fit",
        formula_data,
        {"pmle": ours(formula_pmle), "pmle by hand": ours(formula_by_hand)},
        0.67,
        "first",
    ),
    "tenfold": Workload(
        "logistic, 10M x 20", lambda rng, share: logistic_data(rng, 10 * share), {"pmle": LOGISTIC}
    ),
    "parquet": Workload(
        "logistic, 100M x 4, streamed from Parquet", parquet_data, {"pmle": ours(parquet_pmle)}
    ),
    "bayes": Workload(
        "naive Bayes, all labelled",
        documents(1.0),
        {"pmle": bayes, "scikit-learn": bayes_sklearn},
        0.1,
        same_likelihood=False,
    ),
    "bayes-partly": Workload("naive Bayes, 10% labelled", documents(0.1), {"pmle": bayes}),
}
