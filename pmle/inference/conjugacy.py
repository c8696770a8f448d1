"""Exact Bayesian updating, for priors that are conjugate to their family."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from jax.typing import ArrayLike

from pmle import dist
from pmle.data.column import Column
from pmle.data.dataset import Dataset
from pmle.data.text import check_outcomes
from pmle.dist import Distribution
from pmle.dist.categorical import DirichletMultinomial
from pmle.errors import DataError, ModelError
from pmle.fitting.report import Report, Reported, fixed
from pmle.models.explain import support_error
from pmle.numerics.settings import pmle_settings


@dataclass(frozen=True, repr=False)
class Conjugate(Reported):
    """The result of `conjugate`."""

    posterior: Distribution
    """The parameter's distribution given the data, in the prior's family."""
    log_evidence: float
    """The log probability of the data in the order given, with the parameter integrated out."""
    predictive: Distribution
    """The distribution of one more observation."""

    def to_dict(self) -> dict[str, list[Any]]:
        """One row: the posterior's arguments and the log evidence."""
        arguments = {name: [np.asarray(v).tolist()] for name, v in vars(self.posterior).items()}
        return arguments | {"log_evidence": [self.log_evidence]}

    def _report(self) -> Report:
        lines = [f"Posterior: {self.posterior}", f"Predictive: {self.predictive}"]
        return Report(
            "Conjugate update", [], [], [*lines, f"Log evidence: {fixed(self.log_evidence, 6)}"]
        )


Update = tuple[Distribution, Distribution]
"""The posterior and the predictive."""


def _coin(
    prior: dist.Beta, x: np.ndarray, n: np.ndarray | int = 1
) -> tuple[dist.Beta, dist.Bernoulli]:
    a, b = float(prior.a + x.sum()), float(prior.b + (n - x).sum())
    return dist.Beta(a, b), dist.Bernoulli(a / (a + b))


def _binomial(prior: dist.Beta, x: np.ndarray, n: np.ndarray) -> Update:
    posterior, _ = _coin(prior, x, n)
    return posterior, dist.BetaBinomial(n, posterior.a, posterior.b)


def _die(prior: dist.Dirichlet, x: np.ndarray) -> Update:
    alpha = np.asarray(prior.alpha, float) + np.bincount(x.astype(int), minlength=len(prior.alpha))
    return dist.Dirichlet(alpha), dist.Categorical(alpha / alpha.sum())


def _multinomial(prior: dist.Dirichlet, x: np.ndarray, n: ArrayLike | None = None) -> Update:
    alpha = np.asarray(prior.alpha, float) + x.sum(axis=0)
    return dist.Dirichlet(alpha), DirichletMultinomial(alpha, n)


def _gamma(prior: dist.Gamma, events: float, exposure: float) -> dist.Gamma:
    return dist.Gamma(float(prior.shape + events), float(1 / (1 / prior.scale + exposure)))


def _poisson(prior: dist.Gamma, x: np.ndarray) -> Update:
    rate = _gamma(prior, x.sum(), len(x))
    return rate, dist.NegativeBinomial(rate.shape * rate.scale, rate.shape)


def _exponential(prior: dist.Gamma, x: np.ndarray) -> Update:
    rate = _gamma(prior, len(x), x.sum())
    return rate, dist.GeneralizedPareto(0.0, 1 / (rate.shape * rate.scale), 1 / rate.shape)


def _normal(prior: dist.Normal, x: np.ndarray, scale: np.ndarray) -> Update:
    weights = np.broadcast_to(1 / np.square(scale), x.shape)
    variance = 1 / (1 / prior.scale**2 + weights.sum())
    loc = float(prior.loc + variance * weights @ (x - prior.loc))
    return dist.Normal(loc, float(variance**0.5)), dist.Normal(
        loc, np.sqrt(variance + np.square(scale))
    )


# (prior, family) -> the update, the family's unknown argument, and those that must be known
_PAIRS: dict[tuple[type, type], tuple[Callable[..., Update], str, set[str]]] = {
    (dist.Beta, dist.Bernoulli): (_coin, "prob", set()),
    (dist.Beta, dist.Binomial): (_binomial, "prob", {"n"}),
    (dist.Dirichlet, dist.Categorical): (_die, "probs", set()),
    (dist.Dirichlet, dist.Multinomial): (_multinomial, "probs", set()),
    (dist.Gamma, dist.Poisson): (_poisson, "rate", set()),
    (dist.Gamma, dist.Exponential): (_exponential, "rate", set()),
    (dist.Normal, dist.Normal): (_normal, "loc", {"scale"}),
}


def conjugate(prior: Distribution, family: type, data: object, **known: ArrayLike) -> Conjugate:
    """The exact posterior, evidence and predictive for independent draws from `family`.

    The pairs are Beta with Bernoulli or Binomial (`n=`), Dirichlet with Categorical or
    Multinomial, Gamma with Poisson or Exponential (on the rate), and Normal with Normal (`scale=`).

    Args:
        prior: the distribution of the family's unknown argument.
        family: a class of `pmle.dist`.
        data: one column. Missing values are left out.
        known: the family's other arguments, each one number or one for each row.

    Returns:
        The `posterior`, the `predictive` and the `log_evidence`.

    >>> conjugate(dist.Beta(2, 2), dist.Bernoulli, [1, 0, 0]).posterior
    Beta(a=3.0, b=4.0)
    """
    if not isinstance(family, type) or (type(prior), family) not in _PAIRS:
        pairs = ", ".join(f"{a.__name__} with {b.__name__}" for a, b in _PAIRS)
        raise ModelError(
            f"a {type(prior).__name__} prior is not conjugate to "
            f"{getattr(family, '__name__', family)}. The pairs are: {pairs}."
        )
    update, unknown, needed = _PAIRS[type(prior), family]
    if known.keys() - ({"n"} if family is dist.Multinomial else set()) != needed:
        takes = " and ".join(f"{name}=" for name in needed) or "no known argument"
        raise ModelError(f"conjugate with {family.__name__} takes {takes}, not {sorted(known)}")
    if prior.batch_shape:
        raise ModelError(f"the prior must be one distribution, not a batch of {prior.batch_shape}")
    with pmle_settings():
        prior = type(prior)(**{name: np.asarray(v, float)[()] for name, v in vars(prior).items()})
        x, seen = _observations(data, family(**{unknown: prior.mean()}, **known))
        rows = {name: np.asarray(v)[seen] if np.ndim(v) else v for name, v in known.items()}
        posterior, predictive = update(prior, x, **rows)
        # Bayes' rule holds at every value of the parameter, so take one where nothing is small.
        at = posterior.mean()
        likelihood = family(**{unknown: at}, **rows).log_prob(x).sum()
        return Conjugate(
            posterior, float(likelihood + prior.log_prob(at) - posterior.log_prob(at)), predictive
        )


def _observations(data: object, family: Distribution) -> tuple[np.ndarray, np.ndarray]:
    """The checked values that are not missing, and which rows those are."""
    table = Dataset(data)
    if len(table.names) != 1:
        raise DataError(f"conjugate takes one column, not {list(table.names)}")
    column = table[table.names[0]]
    if column.text:
        check_outcomes(column.name, family, column.levels, column.ordered, column)
    x = column.values.toarray() if column.sparse else column.values.astype(float)
    x = x if column.missing is None else np.where(column.missing, np.nan, x)
    if x.size == 0 or x.shape == family.event_shape:
        x = x.reshape((-1, *family.event_shape))
    if x.shape[1:] != family.event_shape or family.batch_shape not in ((), x.shape[:1]):
        raise DataError(f"data of shape {x.shape} do not suit {family!r}")
    seen = ~np.isnan(x).all(axis=tuple(range(1, x.ndim)))
    for row in np.flatnonzero(seen & ~np.isfinite(family.log_prob(x)))[:1]:
        raise support_error(family, Column(column.name, x).describe((int(row),)))
    return x[seen], seen
