"""The rows' share of the loss, where a `Marginal` integrates the latents out on the host.

The gradient is exact. As in TMB, second derivatives are its central differences, since exact ones
would need entries of the latents' covariance that the sparse factor does not give.
"""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pmle.models.marginal import Marginal
from pmle.models.program import Program
from pmle.optimize.differences.gradients import GradientDifferences
from pmle.params.layout import leaves


def _chain_rule(
    program: Program, z: Array, direction: Array, gradient: Array, change: Array
) -> tuple[Array, Array]:
    """A gradient in the scalars and its change along a direction, as the same two in z."""

    def scalars(z: Array) -> Array:
        values = leaves(program.constrain(z))
        return jnp.concatenate([values[name].ravel() for name in program.layout.blocks])

    def in_z(z: Array, gradient: Array) -> Array:
        return jax.vjp(scalars, z)[1](gradient)[0]

    return jax.jvp(in_z, (z, gradient), (direction, change))


class MarginalLoss:
    """The loss of one problem's rows. Each method packs its results as `objective`'s kernels do."""

    def __init__(self, marginal: Marginal, program: Program) -> None:
        self._marginal, self._program, self._layout = marginal, program, program.layout
        self._axes = np.eye(self._layout.size)
        self._differences = GradientDifferences(self._first_order, self._layout.is_log_scale)
        self._gradient: tuple[np.ndarray, np.ndarray] | None = None
        self._slopes: tuple[np.ndarray, np.ndarray] | None = None
        """Each of these two is a point, and the last result for it."""
        self._may_absorb = marginal.has_flat_prior and program.is_linear()
        self._absorbed = np.full(self._layout.size, np.nan)
        """The start of each coefficient that a flat prior absorbs, and NaN for the others. The loss
        is always taken there, since far away its rounding error would look like a slope."""

    def blas_threads(self) -> contextlib.AbstractContextManager[None]:
        """The context in which to call the other methods."""
        return self._marginal.laplaces[0].pattern.blas_threads()

    def _free(self, gradient: np.ndarray) -> np.ndarray:
        """A gradient in the scalars, without those that are fixed where it may not be finite."""
        return np.where(np.isnan(self._layout.fixed), gradient, 0.0)

    def _first_order(self, z: np.ndarray) -> np.ndarray:
        if self._gradient is None or not np.array_equal(z, self._gradient[0]):
            at = np.where(moves := np.isnan(self._absorbed), z, self._absorbed)
            value, gradient = self._marginal.value_and_gradient(self._layout.values(at))
            in_z = self._free(gradient) @ self._layout.derivatives(at, self._axes) * moves
            self._gradient = z.copy(), -np.append(value, in_z)
        return self._gradient[1]

    def packed(self, z: np.ndarray, basis: np.ndarray | None) -> np.ndarray:
        """The loss, its gradient, and its Hessian times any basis."""
        first = self._first_order(z)
        if basis is None:
            return first
        value, gradient, hessian = self._differences.derivatives(z, self._axes)
        self._gradient = z.copy(), first
        if self._may_absorb and np.isfinite(first).all():
            is_flat = ~(hessian.any(axis=0) | self._layout.is_log_scale)
            self._may_absorb, self._absorbed = False, np.where(is_flat, z, np.nan)
        return np.concatenate([value, gradient, hessian @ basis], axis=None)

    def products(self, z: np.ndarray, directions: np.ndarray) -> np.ndarray:
        """The Hessian times some columns."""
        if directions.shape[1] >= len(z):
            return self.packed(z, directions)[1 + len(z) :].reshape(directions.shape)
        return self._differences.hessian_times(z, directions)

    def joint(self, z: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """What `restricted.Joint` gives. `columns` stacks the offsets and the directions.

        The mode is extrapolated linearly from that at z. The density is flat there, so an error of
        second order in the mode leaves it exact to the third.
        """
        layout, laplace, size = self._layout, self._marginal.laplaces[0], len(z)
        if (peak := laplace.peak(layout.values(z))) is None:
            return np.full(1 + size + size**2, np.nan)
        if self._slopes is None or not np.array_equal(z, self._slopes[0]):
            self._slopes = z.copy(), laplace.slopes(peak, layout.derivatives(z, self._axes))
        slopes, chain_rule = self._slopes[1], self._program.compiled(_chain_rule)
        packed = np.zeros(1 + size + size**2)
        for k, (offset, direction) in enumerate(zip(*columns.mT, strict=True)):
            if k and not direction.any():
                continue
            move = [layout.derivatives(z + offset, direction[:, None])[:, 0], slopes @ direction]
            value, in_theta, in_u, theta_change, u_change = laplace.density.second_order(
                layout.values(z + offset), peak.u + slopes @ offset, self._marginal.weights, move
            )
            direct = chain_rule(z + offset, direction, *map(self._free, (in_theta, theta_change)))
            packed[1 + size + k :: size] = np.asarray(direct[1]) + u_change @ slopes
            if not k:
                packed[: 1 + size] = np.append(value, np.asarray(direct[0]) + in_u @ slopes)
        return -packed
