"""What is exported stays exported, and is documented."""

import inspect
import subprocess
import sys

import pytest

import pmle

RELEASED = {
    "pmle": "DataError Estimates Finding Fit FitWarning Fits Model ModelError Posterior Story "
    "Table anova bootstrap compare conjugate correlation covariance cross_validate dist fit "
    "fit_each goodness_of_fit iid interval latent linear load log_evidence log_joint lr_test "
    "maximize ordered "
    "positive prediction profile real regression simplex story trust_region unit_interval wald "
    "wald_test",
    "plot": "contour curve density estimates profile qq residuals trace",
    "sklearn": "Classifier Density Regressor",
    "dist": "AR1 Bernoulli Beta BetaBinomial Binomial Categorical Cauchy Clipped Dirichlet "
    "Distribution Exponential GEV Gamma GeneralizedPareto Geometric Gumbel HiddenMarkov "
    "InverseGamma Laplace LogNormal Logistic MarkovField Mixture Multinomial MultivariateNormal "
    "NegativeBinomial Normal Normalized OrderedLogistic Pareto Poisson RandomWalk StudentT "
    "Support Truncated Uniform Weibull ZeroInflated kl",
}


@pytest.mark.parametrize("name", RELEASED)
def test_names_and_docstrings(name):
    module = pmle if name == "pmle" else getattr(pmle, name)
    assert sorted(module.__all__) == RELEASED[name].split()
    for public in (getattr(module, exported) for exported in module.__all__):
        assert public.__doc__, public
        for member, value in inspect.getmembers(public) if inspect.isclass(public) else ():
            code = getattr(value, "fget", getattr(value, "func", value))
            ours = inspect.isfunction(code) and code.__module__.startswith("pmle.")
            if ours and not member.startswith("_"):
                assert inspect.getdoc(value) or member == "support", (public, member)


def test_importing_needs_no_extra():
    extras = "{'formulae', 'lark', 'matplotlib', 'pandas', 'pyarrow', 'sklearn'}"
    code = f"import sys, pmle; assert not {extras} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", code], check=True)
