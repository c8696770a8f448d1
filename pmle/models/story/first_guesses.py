"""Start values for `iid`, by the method of moments or from quantiles.

Each rule works on several weighted samples at once, because `fit_each` needs a start for each
group. The values need only be near the optimum, and inside the range that the data allow.
"""

import functools
import math
from collections.abc import Callable

import numpy as np

from pmle import dist

_TIE = 1e-12
"""A cumulative weight within this share of a quartile's is taken to equal it, despite rounding."""
_START_DF = 5.0
"""The degrees of freedom at which a Student's t starts: heavy tails, but a finite variance."""
_MARGIN = 0.1
"""In standard deviations, how far outside the data an estimated end of the support starts."""

Guess = dict[str, np.ndarray]
"""For each of a family's arguments, a value for each sample. It is not finite if there is none."""


class Samples:
    """Samples on axis 0 and their values on axis 1. A value of weight 0 is padding."""

    def __init__(self, values: np.ndarray, weights: np.ndarray) -> None:
        self.weights = weights.reshape(weights.shape + (1,) * (values.ndim - 2))
        self.values = values

    def map(self, function: Callable[[np.ndarray], np.ndarray]) -> "Samples":
        """The same samples, transformed."""
        return Samples(function(self.values), self.weights)

    def _average(self, values: np.ndarray) -> np.ndarray:
        return (values * self.weights).sum(axis=1) / self.weights.sum(axis=1)

    @functools.cached_property
    def mean(self) -> np.ndarray:
        """Each sample's mean."""
        return self._average(self.values)

    @functools.cached_property
    def sd(self) -> np.ndarray:
        """Each sample's standard deviation, with divisor n."""
        return np.sqrt(self._average((self.values - self.mean[:, None]) ** 2))

    @property
    def least(self) -> np.ndarray:
        """Each sample's least value."""
        return self.values.min(axis=1)

    def quartiles(self) -> list[np.ndarray]:
        """The three quartiles. One that falls between two values is their midpoint."""
        order = np.argsort(self.values, axis=1)
        values = np.take_along_axis(self.values, order, 1)
        below = np.take_along_axis(self.weights, order, 1).cumsum(axis=1)

        def first_above(share: float) -> np.ndarray:
            place = (below > share * below[:, -1:]).argmax(axis=1, keepdims=True)
            return np.take_along_axis(values, place, 1)[:, 0]

        return [(first_above(q - _TIE) + first_above(q + _TIE)) / 2 for q in (0.25, 0.5, 0.75)]


def _robust(x: Samples) -> Guess:
    """The median and half the interquartile range, for families with heavy tails."""
    low, middle, high = x.quartiles()
    scale = np.where(high > low, (high - low) / 2, x.sd)
    return {"loc": middle, "scale": scale, "df": np.full_like(middle, _START_DF)}


def _moments(x: Samples) -> Guess:
    return {"loc": x.mean, "scale": x.sd}


def _gamma(x: Samples) -> Guess:
    """The usual closed-form approximation to the maximum-likelihood shape."""
    gap = np.log(x.mean) - x.map(np.log).mean
    shape = (3 - gap + np.sqrt((gap - 3) ** 2 + 24 * gap)) / (12 * gap)
    return {"shape": shape, "scale": x.mean / shape}


def _inverse_gamma(x: Samples) -> Guess:
    guess = _gamma(x.map(np.reciprocal))
    return guess | {"scale": 1 / guess["scale"]}


def _weibull(x: Samples) -> Guess:
    """The moments of the logs, whose negatives have a Gumbel distribution."""
    logs = x.map(np.log)
    shape = math.pi / math.sqrt(6) / logs.sd
    return {"shape": shape, "scale": np.exp(logs.mean + np.euler_gamma / shape)}


def _gumbel(x: Samples) -> Guess:
    """The moments: the scale is sqrt(6) / pi times the sd, and the mean is 0.577 scales up."""
    return {"loc": x.mean - 0.45 * x.sd, "scale": 0.78 * x.sd}


def _beta(x: Samples) -> Guess:
    total = x.mean * (1 - x.mean) / x.sd**2 - 1
    return {"a": total * x.mean, "b": total * (1 - x.mean)}


def _uniform(x: Samples) -> Guess:
    return {"low": x.least - _MARGIN * x.sd, "high": x.values.max(axis=1) + _MARGIN * x.sd}


def _multivariate_normal(x: Samples) -> Guess:
    return {"loc": x.mean, "cov": x.sd[..., None] ** 2 * np.eye(x.sd.shape[-1])}


RULES: dict[type, Callable[[Samples], Guess]] = {
    dist.Normal: _moments,
    dist.Logistic: _robust,
    dist.Cauchy: _robust,
    dist.Laplace: _robust,
    dist.StudentT: _robust,
    dist.Gumbel: _gumbel,
    dist.GEV: _gumbel,
    dist.LogNormal: lambda x: _moments(x.map(np.log)),
    dist.Gamma: _gamma,
    dist.InverseGamma: _inverse_gamma,
    dist.Weibull: _weibull,
    dist.Beta: _beta,
    dist.Exponential: lambda x: {"rate": 1 / x.mean},
    dist.Poisson: lambda x: {"rate": x.mean},
    dist.Geometric: lambda x: {"prob": 1 / (1 + x.mean)},
    dist.NegativeBinomial: lambda x: {"rate": x.mean},
    dist.Pareto: lambda x: {"minimum": 0.9 * x.least},
    dist.Uniform: _uniform,
    dist.GeneralizedPareto: lambda x: {"loc": x.least - _MARGIN * x.sd, "scale": x.sd},
    dist.MultivariateNormal: _multivariate_normal,
}
SET_BY_EXTREMES = (dist.Uniform, dist.Pareto, dist.GeneralizedPareto)
"""The families whose start must allow for the most extreme values of all."""


def guess(family: type, values: np.ndarray, weights: np.ndarray) -> Guess:
    """The family's arguments for each sample. Values that are not finite do not count."""
    usable = np.isfinite(values).all(axis=tuple(range(2, values.ndim))) & (weights != 0)
    if not usable.all():
        # A usable value replaces each of the others, so that no extreme or log is spoilt.
        place = np.where(usable, np.arange(usable.shape[1]), usable.argmax(axis=1)[:, None])
        values = values[np.arange(len(values))[:, None], place]
    with np.errstate(all="ignore"):
        return RULES[family](Samples(values.astype(float, copy=False), np.abs(weights) * usable))
