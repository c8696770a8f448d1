"""Continuous families of vectors."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import digamma

from pmle.dist.base import Distribution, Shape, Value, shape_of
from pmle.dist.support import Covariances, Simplex, Support, Vectors
from pmle.errors import ModelError
from pmle.numerics.logspace import safe_log, times_log
from pmle.numerics.special import LOG_SQRT_2PI, log_gamma


def whitening(cov: Array) -> tuple[Array, Array]:
    """The inverse of a covariance's Cholesky factor, and half its log-determinant."""
    root = jnp.linalg.cholesky(cov)
    identity = jnp.broadcast_to(jnp.eye(cov.shape[-1], dtype=cov.dtype), cov.shape)
    inverse = jax.scipy.linalg.solve_triangular(root, identity, lower=True)
    return inverse, jnp.log(jnp.diagonal(root, axis1=-2, axis2=-1)).sum(axis=-1)


def _apply(matrix: Array, vector: Array) -> Array:
    return jnp.einsum("...ij,...j->...i", matrix, vector)


def _log_kernel(cov: Array, residual: Array) -> Array:
    # Inverting the factor once is far cheaper than a triangular solve for each row.
    inverse, half_log_det = whitening(cov)
    return -0.5 * jnp.sum(_apply(inverse, residual) ** 2, axis=-1) - half_log_det


class MultivariateNormal(Distribution):
    """The normal distribution of vectors.

    Args:
        loc: The mean, of shape (..., d).
        cov: The positive definite covariance matrix, of shape (..., d, d).

    Example:
        >>> print(MultivariateNormal([0.0, 0.0], [[1.0, 0.5], [0.5, 4.0]]).variance())
        [1. 4.]
    """

    ranges = {"loc": Vectors(), "cov": Covariances()}
    support = Vectors()
    _support_ndim = 1
    loc: Value
    cov: Value

    def __init__(self, loc: Value, cov: Value) -> None:
        super().__init__(loc=loc, cov=cov)
        if shape_of(cov)[-2:] != self.event_shape * 2:
            raise ModelError(
                f"MultivariateNormal's loc has shape {shape_of(loc)}, but cov {shape_of(cov)}"
            )

    @property
    def event_shape(self) -> Shape:
        return shape_of(self.loc)[-1:]

    def log_prob(self, x: Value) -> Array:
        if x.shape[-1:] != self.event_shape:
            raise ModelError(
                f"MultivariateNormal has {self.event_shape[0]} elements, but got {x.shape[-1]}"
            )
        return _log_kernel(self.cov, x - self.loc) - x.shape[-1] * LOG_SQRT_2PI

    def _log_prob_partial(self, x: Array, seen: Array) -> Array:
        """The marginal log density of the elements of x that are `seen`."""
        family = self._as_arrays()
        both = seen[..., :, None] & seen[..., None, :]
        cov = jnp.where(both, family.cov, jnp.eye(x.shape[-1]))
        return _log_kernel(cov, jnp.where(seen, x - family.loc, 0.0)) - seen.sum(-1) * LOG_SQRT_2PI

    def sample(self, key: Array, shape: Shape = ()) -> Array:
        noise = jax.random.normal(key, shape + self.batch_shape + self.event_shape)
        return self.loc + _apply(jnp.linalg.cholesky(self.cov), noise)

    def mean(self) -> Array:
        return self.loc

    def variance(self) -> Array:
        return jnp.diagonal(self.cov, axis1=-2, axis2=-1)

    def mode(self) -> Array:
        return self.loc

    def entropy(self) -> Array:
        return whitening(self.cov)[1] + self.event_shape[0] * (0.5 + LOG_SQRT_2PI)

    def natural_params(self) -> Array:
        """cov^-1 loc, then the entries of -cov^-1 / 2."""
        precision = jnp.broadcast_to(
            jnp.linalg.inv(self.cov), self.batch_shape + self.event_shape * 2
        )
        quadratic = -0.5 * precision.reshape((*self.batch_shape, -1))
        return jnp.concatenate([_apply(precision, self.loc), quadratic], axis=-1)

    def sufficient_stats(self, x: Value) -> Array:
        """x, then the entries of x x'."""
        outer = x[..., :, None] * x[..., None, :]
        return jnp.concatenate([x, outer.reshape((*x.shape[:-1], -1))], axis=-1)

    def log_normalizer(self) -> Array:
        """(loc' cov^-1 loc + log det cov) / 2."""
        return -_log_kernel(self.cov, self.loc)

    def log_base_measure(self, x: Value) -> Array:
        """-d log sqrt(2 pi)."""
        return jnp.full(x.shape[:-1], -x.shape[-1] * LOG_SQRT_2PI)


def _log_normalizer(alpha: Array) -> Array:
    return log_gamma(alpha).sum(axis=-1) - log_gamma(alpha.sum(axis=-1))


class _Concentrations(Support):
    """Positive vectors, or one number that stands for all the entries."""

    def reaches(self, x: Value, *, ends: bool = True) -> Value:
        inside = super().reaches(x, ends=ends)
        return inside.all(axis=-1) if inside.ndim else inside


class Dirichlet(Distribution):
    """Probability vectors with density proportional to prod(x^(alpha - 1)).

    Args:
        alpha: The concentrations, above 0, along the last axis. In a prior, a single number serves
            a vector of any length.

    Example:
        >>> print(Dirichlet([1.0, 3.0]).mean())
        [0.25 0.75]
    """

    ranges = {"alpha": _Concentrations(0.0, open=True)}
    support = Simplex(0.0, open=True)
    _support_ndim = 1
    alpha: Value

    def __init__(self, alpha: Value) -> None:
        super().__init__(alpha=alpha)

    @property
    def batch_shape(self) -> Shape:
        return shape_of(self.alpha)[:-1]

    @property
    def event_shape(self) -> Shape:
        if not shape_of(self.alpha):
            raise ModelError("a Dirichlet with a single alpha has no length: give it a vector")
        return shape_of(self.alpha)[-1:]

    def _broadcast(self, shape: Shape) -> "Dirichlet":
        return Dirichlet(jnp.broadcast_to(self._as_arrays().alpha, shape + self.event_shape))

    def log_prob(self, x: Value) -> Array:
        if self.alpha.ndim and x.shape[-1:] != self.event_shape:
            raise ModelError(f"Dirichlet has {self.event_shape[0]} entries, but got {x.shape[-1]}")
        alpha = jnp.broadcast_to(self.alpha, self.batch_shape + x.shape[-1:])
        return times_log(alpha - 1, safe_log(x)).sum(axis=-1) - _log_normalizer(alpha)

    def sample(self, key: Array, shape: Shape = ()) -> Array:
        alpha = jnp.broadcast_to(self.alpha, shape + self.batch_shape + self.event_shape)
        draws = jax.random.dirichlet(key, alpha)
        return jnp.maximum(draws, jnp.finfo(draws.dtype).tiny)

    def _total(self) -> Array:
        return jnp.broadcast_to(self.alpha, self.batch_shape + self.event_shape).sum(-1)[..., None]

    def mean(self) -> Array:
        return self.alpha / self._total()

    def variance(self) -> Array:
        return self.mean() * (1 - self.mean()) / (self._total() + 1)

    def mode(self) -> Array:
        excess = self.alpha - 1
        exists = (excess >= 0).all(axis=-1, keepdims=True)
        return jnp.where(exists, excess / (self._total() - self.event_shape[0]), jnp.nan)

    def entropy(self) -> Array:
        mean_logs = digamma(self.alpha) - digamma(self._total())
        return _log_normalizer(self.alpha) - ((self.alpha - 1) * mean_logs).sum(axis=-1)

    def natural_params(self) -> Array:
        """alpha - 1."""
        return self.alpha - 1

    def sufficient_stats(self, x: Value) -> Array:
        """log x."""
        return jnp.log(x)

    def log_normalizer(self) -> Array:
        """log B(alpha)."""
        return _log_normalizer(self.alpha)

    def log_base_measure(self, x: Value) -> Array:
        """0."""
        return jnp.zeros(x.shape[:-1])
