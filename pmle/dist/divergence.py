"""Kullback-Leibler divergences."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import digamma

from pmle.dist.base import Distribution, stack
from pmle.dist.bounded import Beta
from pmle.dist.categorical import Multinomial
from pmle.dist.counts import Geometric, Poisson
from pmle.dist.location_scale import Cauchy, Laplace, LocationScale, Normal
from pmle.dist.multivariate import Dirichlet, MultivariateNormal, whitening
from pmle.dist.positive import Exponential, Gamma, InverseGamma, LogNormal, Weibull
from pmle.errors import ModelError
from pmle.numerics.logspace import safe_log, safe_log1m, times_log
from pmle.numerics.special import log_gamma


def _weighted_log_ratio(weight: Array, log_p: Array, log_q: Array) -> Array:
    return times_log(weight, log_p) - times_log(weight, log_q)


def _scale_divergence(log_ratio: Array) -> Array:
    """r - 1 - log(r), given the log of a ratio r of scales."""
    return jnp.expm1(log_ratio) - log_ratio


def _normal(p: LocationScale, q: LocationScale) -> Array:
    from_scales = _scale_divergence(2 * jnp.log(p.scale / q.scale))
    return 0.5 * (from_scales + ((p.loc - q.loc) / q.scale) ** 2)


def _gamma(a: Array, b: Array, ratio: Array) -> Array:
    return (a - b) * digamma(a) - log_gamma(a) + log_gamma(b) - b * jnp.log(ratio) + a * (ratio - 1)


def _dirichlet(p: Dirichlet, q: Dirichlet) -> Array:
    mean_logs = digamma(p.alpha) - digamma(p.alpha.sum(axis=-1, keepdims=True))
    return q.log_normalizer() - p.log_normalizer() + ((p.alpha - q.alpha) * mean_logs).sum(-1)


def _multivariate_normal(p: MultivariateNormal, q: MultivariateNormal) -> Array:
    inverse, _ = whitening(q.cov)
    trace = jnp.sum((inverse @ jnp.linalg.cholesky(p.cov)) ** 2, axis=(-2, -1))
    return 0.5 * trace - q.log_prob(p.loc) - p.entropy()


def _multinomial(p: Multinomial, q: Multinomial) -> Array:
    if p.n is None:
        raise ModelError("a Multinomial needs n for a divergence")
    each = _weighted_log_ratio(p.probs, safe_log(p.probs), safe_log(q.probs)).sum(axis=-1)
    return p.n * each if q.n is None else jnp.where(p.n == q.n, p.n * each, jnp.inf)


def _laplace(p: Laplace, q: Laplace) -> Array:
    gap = jnp.abs(p.loc - q.loc)
    return (p.scale * jnp.exp(-gap / p.scale) + gap) / q.scale + jnp.log(q.scale / p.scale) - 1


def _weibull(p: Weibull, q: Weibull) -> Array:
    shift, ratio = q.shape * jnp.log(p.scale / q.scale), q.shape / p.shape
    tail = jnp.exp(shift + log_gamma(ratio + 1))
    return tail - 1 - shift - jnp.log(ratio) + (ratio - 1) * np.euler_gamma


_CLOSED_FORMS: dict[type, Callable[..., Array]] = {
    Normal: _normal,
    LogNormal: _normal,
    MultivariateNormal: _multivariate_normal,
    Exponential: lambda p, q: _scale_divergence(jnp.log(q.rate / p.rate)),
    Gamma: lambda p, q: _gamma(p.shape, q.shape, p.scale / q.scale),
    InverseGamma: lambda p, q: _gamma(p.shape, q.shape, q.scale / p.scale),
    Weibull: _weibull,
    Laplace: _laplace,
    Cauchy: lambda p, q: jnp.log1p(
        ((p.scale - q.scale) ** 2 + (p.loc - q.loc) ** 2) / (4 * p.scale * q.scale)
    ),
    Dirichlet: _dirichlet,
    Beta: lambda p, q: _dirichlet(Dirichlet(stack(p.a, p.b)), Dirichlet(stack(q.a, q.b))),
    Multinomial: _multinomial,
    Poisson: lambda p, q: _weighted_log_ratio(p.rate, p.log_rate, q.log_rate) + q.rate - p.rate,
    Geometric: lambda p, q: (
        jnp.log(p.prob / q.prob)
        + _weighted_log_ratio(p.mean(), safe_log1m(p.prob), safe_log1m(q.prob))
    ),
}


def kl(p: Distribution, q: Distribution) -> Array:
    """Compute the Kullback-Leibler divergence KL(p || q) = E_p[log p - log q].

    It uses a closed form where there is one, and `p.expect` otherwise.

    Args:
        p: The distribution under which the expectation is taken.
        q: A distribution with the same event shape, which is discrete exactly if `p` is.

    Returns:
        The divergence in nats, over both batches. It is infinite where p has mass that q lacks.

    Example:
        >>> float(kl(Normal(0.0, 1.0), Normal(2.0, 1.0)))
        2.0
    """
    if p.discrete != q.discrete or p.event_shape != q.event_shape:
        raise ModelError(
            f"{type(p).__name__} and {type(q).__name__} describe different kinds of value, "
            "so they have no divergence"
        )
    if type(p) is type(q) and type(p) in _CLOSED_FORMS:
        return _CLOSED_FORMS[type(p)](p._as_arrays(), q._as_arrays())
    shape = np.broadcast_shapes(p.batch_shape, q.batch_shape)
    wide = p if shape == p.batch_shape else p._broadcast(shape)
    value = wide.expect(lambda x: p.log_prob(x) - q.log_prob(x))
    # Mass that q lacks may lie too far out for the sum or the quadrature to meet it.
    beyond = jnp.asarray(p.support.high) > jnp.asarray(q.support.high)
    before = jnp.asarray(p.support.low) < jnp.asarray(q.support.low)
    if p.discrete:
        beyond &= p.log_sf(q.support.high) > -jnp.inf
        before &= p.log_cdf(jnp.asarray(q.support.low) - 1) > -jnp.inf
    return jnp.where(beyond | before, jnp.inf, value)
