"""A continuous latent as a function of unconstrained coordinates, over which it is integrated.

A location-scale latent is its location plus its scale times a standard variable, which is the
non-centred parametrisation. That loses no digits as the scale falls, and still holds at a scale of
0. Any other latent goes through a log, a logit or a softmax, and its density gains the Jacobian.

These maps are separate from those of `pmle.params.transforms` for two reasons. A latent's bounds
may be traced arrays that vary by row, where a parameter's are known constants. The formulas also
differ: an upper bound gives `high - exp(z)` here and `high - exp(-z)` there, and two bounds round
differently. Saved fits hold both kinds of coordinates, so neither set of maps can change.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from pmle import dist
from pmle.dist import traits
from pmle.dist.processes import Element
from pmle.dist.support import is_traced
from pmle.models.story.row import Family
from pmle.numerics.logspace import log_sigmoid, log_softmax, sigmoid
from pmle.numerics.special import LOG_SQRT_2PI, log_normal_tail

_LOCATION_SCALE = (
    dist.Normal,
    dist.LogNormal,
    dist.Laplace,
    dist.StudentT,
    dist.Cauchy,
    dist.Logistic,
    dist.Gumbel,
)
_NORMAL_NAMES = ("Normal", "LogNormal", "MultivariateNormal")
"""These are matched by name, so that another library's normal families count too."""
_ZERO_PIVOT = 1e-15
"""A Cholesky pivot below this fraction of its diagonal entry is rounding error, and counts as 0."""
_NEGATIVE_PIVOT = 1e7
"""So does one that is negative by up to this many times as much, since errors add up. A more
negative pivot means that the matrix is no covariance, and gives NaN."""


def count(family: Family, shape: tuple[int, ...]) -> int:
    """How many coordinates a value has, or 0 if it cannot be integrated over."""
    if traits.on_simplex(family):
        return math.prod(shape[:-1]) * (shape[-1] - 1)
    support = traits.element_support(family)
    constrained = getattr(support, "event_dim", 0) or isinstance(family, dist.HiddenMarkov)
    has_atoms = isinstance(family, dist.Clipped | dist.ZeroInflated) or traits.is_discrete(family)
    return 0 if constrained or has_atoms else math.prod(shape)


def is_normal(family: Family) -> bool:
    """Whether the family's coordinates have a normal density."""
    return type(family).__name__ in _NORMAL_NAMES or type(family) is dist.Laplace


def standard_density(z: Array) -> Array:
    """The log-density of independent standard normals."""
    return jnp.sum(-0.5 * z**2 - LOG_SQRT_2PI)


def _semidefinite_cholesky(cov: Array) -> Array:
    """The outer-product Cholesky algorithm, in which a zero pivot gives a column of zeros."""
    columns, size = [], cov.shape[-1]
    slack = _ZERO_PIVOT * jnp.diagonal(cov, axis1=-2, axis2=-1)
    for k in range(size):
        pivot = cov[..., k, k]
        zero = (pivot <= slack[..., k]) & (pivot >= -_NEGATIVE_PIVOT * slack[..., k])
        scale = jnp.where(zero, 0.0, jax.lax.rsqrt(jnp.where(zero, 1.0, pivot)))
        columns.append(jnp.where(np.arange(size) >= k, cov[..., k] * scale[..., None], 0.0))
        cov = cov - columns[-1][..., :, None] * columns[-1][..., None, :]
    return jnp.stack(columns, axis=-1)


def _between(z: Array, low: ArrayLike, high: ArrayLike) -> tuple[Array, Array]:
    """A value between the bounds, by the identity, a log or a logit, and its log-Jacobian."""
    # With constant bounds, NumPy can tell which maps are needed and leave the others uncompiled.
    xp = jnp if is_traced(low, high) else np
    has_low, has_high = xp.isfinite(low), xp.isfinite(high)
    floor, ceiling = xp.where(has_low, low, 0.0), xp.where(has_high, high, 0.0)
    both, one = has_low & has_high, has_low ^ has_high
    value, log_jacobian = z, jnp.zeros_like(z)
    if xp is jnp or one.any():
        distance = jnp.exp(jnp.where(one, z, 0.0))
        value = jnp.where(one, jnp.where(has_low, floor + distance, ceiling - distance), value)
        log_jacobian = jnp.where(one, z, log_jacobian)
    if xp is jnp or both.any():
        width = jnp.where(both, ceiling - floor, 1.0)
        value = jnp.where(both, floor + width * sigmoid(z), value)
        of_logit = jnp.log(width) + log_sigmoid(z) + log_sigmoid(-z)
        log_jacobian = jnp.where(both, of_logit, log_jacobian)
    return value, log_jacobian


def place(family: Family, z: Array, shape: tuple[int, ...]) -> tuple[Array, Array]:
    """The latent's value at the flat coordinates z, and the log-density of those coordinates."""
    if isinstance(family, Element):  # Its density is a term of its series, and not of a row.
        return family.scale * z[0] + z[1:].sum(), jnp.where(family.scale >= 0, 0.0, jnp.nan)
    if traits.on_simplex(family):
        logits = z.reshape((*shape[:-1], -1))
        logs = log_softmax(jnp.concatenate([logits, jnp.zeros((*shape[:-1], 1))], axis=-1))
        return jnp.exp(logs), traits.log_prob(family, jnp.exp(logs)).sum() + logs.sum()
    z = z.reshape(shape)
    # The tests are on the exact type, because a subclass may have another density.
    if type(family) is dist.MultivariateNormal:
        normal = traits.with_array_arguments(family)
        value = normal.loc + (_semidefinite_cholesky(normal.cov) * z[..., None, :]).sum(-1)
        return value, standard_density(z)
    if not (isinstance(family, _LOCATION_SCALE) and type(family) in _LOCATION_SCALE):
        value, log_jacobian = _between(z, *traits.bounds(family))
        return value, traits.log_prob(family, value).sum() + log_jacobian.sum()

    family = traits.with_array_arguments(family)
    if is_normal(family):
        density = standard_density(z)
    elif isinstance(family, dist.StudentT):
        density = dist.StudentT(family.df, 0.0, 1.0).log_prob(z).sum()
    else:
        density = type(family)(0.0, 1.0).log_prob(z).sum()
    if isinstance(family, dist.Laplace):
        # The kink in this density would stop Newton's method, so the coordinate is a normal score,
        # which is mapped through the normal cdf and the Laplace quantile function.
        sign = jnp.where(z < 0, -1.0, 1.0)
        z = -sign * (log_normal_tail(sign * z) + math.log(2))
    value = family.loc + family.scale * z
    density += jnp.where((family.scale >= 0).all(), 0.0, jnp.nan)
    return jnp.exp(value) if isinstance(family, dist.LogNormal) else value, density


def centre(family: Family, shape: tuple[int, ...]) -> Array:
    """A typical value: the one at coordinates of 0 if the family has a location, else the mean."""
    if type(family) in _LOCATION_SCALE:
        return place(family, jnp.zeros(math.prod(shape)), shape)[0]
    return jnp.broadcast_to(traits.moment(family, "mean"), shape)


def sample(family: Family, key: Array, shape: tuple[int, ...]) -> tuple[Array, Array] | None:
    """A draw through normal coordinates, which allows a scale of 0, and whether it is valid.

    The result is None for a family whose coordinates are not normal.
    """
    if not (isinstance(family, dist.Distribution) and is_normal(family)):
        return None
    value, density = place(family, jax.random.normal(key, (math.prod(shape),)), shape)
    return value, ~jnp.isnan(value + density).any()
