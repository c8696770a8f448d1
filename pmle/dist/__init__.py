"""Distributions as immutable pytrees, with accurate tails and second derivatives.

- `base` defines `Distribution`, and `support` defines the sets of values that it may take.
- `guards` wraps each family's methods, and `generic` supplies the methods that it leaves out.
- `location_scale`, `positive`, `bounded`, `extremes` and `multivariate` hold continuous families.
- `trials`, `counts` and `categorical` hold discrete families.
- `mixtures`, `restricted` and `hidden_markov` build families from other families.
- `normalized` makes a family of a density that is known up to its constant.
- `processes` holds the priors of latents that lie along time or space.
- `far_tails` computes the tail probabilities that `Truncated` needs, and `divergence` holds `kl`.
- `observed` gives the likelihood of a censored, partly missing or sparse value.
- `traits` answers questions about any distribution, including those of other libraries.
"""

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
from pmle.dist.normalized import Normalized
from pmle.dist.positive import Exponential, Gamma, InverseGamma, LogNormal, Pareto, Weibull
from pmle.dist.processes import AR1, MarkovField, RandomWalk
from pmle.dist.restricted import Clipped, Truncated
from pmle.dist.support import Support
from pmle.dist.trials import Bernoulli, BetaBinomial, Binomial

__all__ = [
    "AR1", "GEV", "Bernoulli", "Beta", "BetaBinomial", "Binomial", "Categorical", "Cauchy",
    "Clipped", "Dirichlet", "Distribution", "Exponential", "Gamma", "GeneralizedPareto",
    "Geometric", "Gumbel", "HiddenMarkov", "InverseGamma", "Laplace", "LogNormal", "Logistic",
    "MarkovField", "Mixture", "Multinomial", "MultivariateNormal", "NegativeBinomial", "Normal",
    "Normalized", "OrderedLogistic", "Pareto", "Poisson", "RandomWalk", "StudentT", "Support",
    "Truncated", "Uniform", "Weibull", "ZeroInflated", "kl",
]  # fmt: skip
