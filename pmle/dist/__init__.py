"""Distributions: small immutable pytrees, right in their tails and their second derivatives."""

from pmle.dist.base import Distribution
from pmle.dist.bounded import Beta, Uniform
from pmle.dist.categorical import Categorical, Multinomial, OrderedLogistic
from pmle.dist.counts import Geometric, NegativeBinomial, Poisson
from pmle.dist.divergence import kl
from pmle.dist.extremes import GEV, GeneralizedPareto, Gumbel
from pmle.dist.hidden_markov import HiddenMarkov
from pmle.dist.location_scale import Cauchy, Laplace, Logistic, Normal, StudentT
from pmle.dist.mixtures import Mixture, ZeroInflated
from pmle.dist.multivariate import Dirichlet, MultivariateNormal
from pmle.dist.positive import Exponential, Gamma, InverseGamma, LogNormal, Pareto, Weibull
from pmle.dist.restricted import Clipped, Truncated
from pmle.dist.support import Support
from pmle.dist.trials import Bernoulli, BetaBinomial, Binomial

__all__ = [
    "GEV", "Bernoulli", "Beta", "BetaBinomial", "Binomial", "Categorical", "Cauchy", "Clipped",
    "Dirichlet", "Distribution", "Exponential", "Gamma", "GeneralizedPareto", "Geometric", "Gumbel",
    "HiddenMarkov", "InverseGamma", "Laplace", "LogNormal", "Logistic", "Mixture", "Multinomial",
    "MultivariateNormal", "NegativeBinomial", "Normal", "OrderedLogistic", "Pareto", "Poisson",
    "StudentT", "Support", "Truncated", "Uniform", "Weibull", "ZeroInflated", "kl",
]  # fmt: skip
