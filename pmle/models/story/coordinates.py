"""A continuous latent as a function of coordinates on the whole line.

A location-scale latent is its location plus its scale times a standard one. That keeps every
digit as the scale falls, and still holds at a scale of 0. Any other goes through a log, a logit
or a softmax, with the Jacobian.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pmle import dist
from pmle.dist import traits
from pmle.dist.support import is_traced
from pmle.numerics.logspace import log_sigmoid, log_softmax, sigmoid
from pmle.numerics.special import LOG_SQRT_2PI, log_normal_tail

_SHIFTED = (dist.Normal, dist.StudentT, dist.Cauchy, dist.Logistic, dist.Gumbel)
_NORMAL = ("Normal", "LogNormal", "MultivariateNormal")


def count(family: Any, shape: tuple[int, ...]) -> int:
    """How many coordinates a value has; 0 if it cannot be integrated over."""
    if traits.on_simplex(family):
        return math.prod(shape[:-1]) * (shape[-1] - 1)
    support = traits.element_support(family)
    tied = getattr(support, "event_dim", 0) or isinstance(family, dist.HiddenMarkov)
    lumps = isinstance(family, dist.Clipped | dist.ZeroInflated) or traits.is_discrete(family)
    return 0 if tied or lumps else math.prod(shape)


def is_normal(family: Any) -> bool:
    """Whether its coordinates have a normal density."""
    return type(family).__name__ in _NORMAL or type(family) is dist.Laplace


def standard_density(z: Array) -> Array:
    """The log-density of independent standard normals."""
    return jnp.sum(-0.5 * z**2 - LOG_SQRT_2PI)


def _root(cov: Array) -> Array:
    """A Cholesky factor that allows for a singular matrix."""
    columns, size = [], cov.shape[-1]
    slack = 1e-15 * jnp.diagonal(cov, axis1=-2, axis2=-1)
    for k in range(size):
        pivot = cov[..., k, k]
        spent = (pivot <= slack[..., k]) & (pivot >= -1e7 * slack[..., k])
        scale = jnp.where(spent, 0.0, jax.lax.rsqrt(jnp.where(spent, 1.0, pivot)))
        columns.append(jnp.where(np.arange(size) >= k, cov[..., k] * scale[..., None], 0.0))
        cov = cov - columns[-1][..., :, None] * columns[-1][..., None, :]
    return jnp.stack(columns, axis=-1)


def _ranged(z: Array, low: Any, high: Any) -> tuple[Array, Array]:
    """A value between the ends, and the log of its slope."""
    xp = jnp if is_traced(low, high) else np
    above, below = xp.isfinite(low), xp.isfinite(high)
    low, high = xp.where(above, low, 0.0), xp.where(below, high, 0.0)
    both, one = above & below, above ^ below
    value, slope = z, jnp.zeros_like(z)
    if xp is jnp or one.any():
        far = jnp.exp(jnp.where(one, z, 0.0))
        value = jnp.where(one, jnp.where(above, low + far, high - far), value)
        slope = jnp.where(one, z, slope)
    if xp is jnp or both.any():
        width = jnp.where(both, high - low, 1.0)
        value = jnp.where(both, low + width * sigmoid(z), value)
        slope = jnp.where(both, jnp.log(width) + log_sigmoid(z) + log_sigmoid(-z), slope)
    return value, slope


def place(family: Any, z: Array, shape: tuple[int, ...]) -> tuple[Array, Array]:
    """The value at the flat coordinates z, and their log-density."""
    kind = type(family)
    if traits.on_simplex(family):
        logits = z.reshape((*shape[:-1], -1))
        logs = log_softmax(jnp.concatenate([logits, jnp.zeros((*shape[:-1], 1))], axis=-1))
        return jnp.exp(logs), traits.log_prob(family, jnp.exp(logs)).sum() + logs.sum()
    z = z.reshape(shape)
    if kind is dist.MultivariateNormal:
        family = traits.with_array_arguments(family)
        return family.loc + (_root(family.cov) * z[..., None, :]).sum(-1), standard_density(z)
    if kind not in (*_SHIFTED, dist.LogNormal, dist.Laplace):
        value, slope = _ranged(z, *traits.bounds(family))
        return value, traits.log_prob(family, value).sum() + slope.sum()

    family = traits.with_array_arguments(family)
    if is_normal(family):
        density = standard_density(z)
    else:
        unit = kind(family.df, 0.0, 1.0) if kind is dist.StudentT else kind(0.0, 1.0)
        density = unit.log_prob(z).sum()
    if kind is dist.Laplace:  # by its normal score, since a kink would stop Newton's method
        sign = jnp.where(z < 0, -1.0, 1.0)
        z = -sign * (log_normal_tail(sign * z) + math.log(2))
    value = family.loc + family.scale * z
    density += jnp.where((family.scale >= 0).all(), 0.0, jnp.nan)
    return jnp.exp(value) if kind is dist.LogNormal else value, density


def sample(family: Any, key: Array, shape: tuple[int, ...]) -> tuple[Array, Array] | None:
    """A value and whether it is valid, for a normal family, whose scale may be 0. Else None."""
    if not (isinstance(family, dist.Distribution) and is_normal(family)):
        return None
    value, density = place(family, jax.random.normal(key, (math.prod(shape),)), shape)
    return value, ~jnp.isnan(value + density).any()
