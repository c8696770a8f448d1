"""The rows' share of the loss, where a `Marginal` integrates the latents out on the host.

The gradient is exact. As in TMB, second derivatives are its central differences, since exact ones
would need entries of the latents' covariance that the sparse factor does not give.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pmle.models.marginal import Marginal
from pmle.models.program import Program
from pmle.params.layout import leaves

_STEP = 1e-3
"""In widths. A direction's width is its standard error given the others, unless that is longer than
1 in a log or a logit, or than the size of any other coordinate."""
_WIDTH_RANGE, _MOST_ATTEMPTS = 10.0, 6
"""A difference is taken again if it shows that the width was wrong by more than this factor."""
_SLIGHT = 1e-4
"""In nats over a coordinate's size. A smaller slope or curvature may be all rounding error, as it
is for an intercept beside a random walk."""
_LONG_STEPS, _AGREEMENT = (0.02, 0.04), 0.01
"""Such a curvature counts only if differences over these shares of the size agree this well."""
_SHRINKAGE = 1e-2
"""A width over which the gradient is not finite is multiplied by this."""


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
        self._widths = np.full(self._layout.size, np.inf)
        """Each coordinate's, at the last Hessian."""
        self._gradient: tuple[np.ndarray, np.ndarray] | None = None
        self._hessian: tuple[np.ndarray, np.ndarray] | None = None
        self._slopes: tuple[np.ndarray, np.ndarray] | None = None
        """Each of these three is a point, and the last result for it."""

    def _free(self, gradient: np.ndarray) -> np.ndarray:
        """A gradient in the scalars, without those that are fixed where it may not be finite."""
        return np.where(np.isnan(self._layout.fixed), gradient, 0.0)

    def _first_order(self, z: np.ndarray) -> np.ndarray:
        if self._gradient is None or not np.array_equal(z, self._gradient[0]):
            value, gradient = self._marginal.value_and_gradient(self._layout.values(z))
            in_z = self._free(gradient) @ self._layout.derivatives(z, self._axes)
            self._gradient = z.copy(), -np.append(value, in_z)
        return self._gradient[1]

    def _sizes(self, z: np.ndarray) -> np.ndarray:
        return np.where(self._layout.is_log_scale, 1.0, np.maximum(np.abs(z), 1.0))

    def _difference(self, z: np.ndarray, direction: np.ndarray, step: float) -> np.ndarray:
        ahead, behind = (self._first_order(z + move * direction)[1:] for move in (step, -step))
        return (ahead - behind) / (2 * step)

    def _along(
        self, z: np.ndarray, direction: np.ndarray, width: float
    ) -> tuple[np.ndarray, float]:
        """The Hessian times a direction, and the width that was used, given a guess at that."""
        longest = 1 / np.abs(direction / self._sizes(z)).max()
        width = min(width, longest)
        for _ in range(_MOST_ATTEMPTS):
            used, product = width, self._difference(z, direction, _STEP * width)
            if not np.isfinite(product).all():
                width = longest = _SHRINKAGE * used
                continue
            width = min(abs(direction @ product) ** -0.5, longest)
            if 1 / _WIDTH_RANGE < width / used < _WIDTH_RANGE:
                break
        return product, used

    def _whole_hessian(self, z: np.ndarray) -> np.ndarray:
        if self._hessian is None or not np.array_equal(z, self._hessian[0]):
            found = [self._along(z, *each) for each in zip(self._axes, self._widths, strict=True)]
            products, widths = map(np.array, zip(*found, strict=True))
            sizes, is_noise = self._sizes(z), np.zeros(len(z), bool)
            for k in np.flatnonzero(np.abs(products.diagonal()) * sizes**2 < _SLIGHT):
                near, far = (self._difference(z, self._axes[k], x * sizes[k]) for x in _LONG_STEPS)
                if np.isfinite(near + far).all():
                    products[k] = near
                    is_noise[k] = abs(near[k] - far[k]) >= _AGREEMENT * abs(far[k])
            products[is_noise] = products[:, is_noise] = 0.0
            self._widths = np.fmin(np.abs(products.diagonal()) ** -0.5, np.inf)
            # Of an entry's two estimates, the one from the step that changed the loss more has less
            # rounding error. It matters for a variance that has gone to 0.
            trust = np.maximum(widths**2 * np.abs(products.diagonal()), np.finfo(float).tiny)
            share = trust[:, None] / (trust[:, None] + trust)
            self._hessian = z.copy(), share * products + (share * products).T
        return self._hessian[1]

    def packed(self, z: np.ndarray, basis: np.ndarray | None) -> np.ndarray:
        """The loss, its gradient, and its Hessian times any basis."""
        first = self._first_order(z)
        if basis is None or not basis.size:
            return first.copy()
        if not np.isfinite(first).all():
            return np.append(first, np.full(basis.size, np.nan))
        # Where the curvature is only rounding error, so is a slight slope. It must not be followed.
        hessian, slight = self._whole_hessian(z), np.abs(first[1:]) * self._sizes(z) < _SLIGHT
        gradient = np.where(slight & ~hessian.any(axis=0), 0.0, first[1:])
        return np.concatenate([first[:1], gradient, hessian @ basis], axis=None)

    def products(self, z: np.ndarray, directions: np.ndarray) -> np.ndarray:
        """The Hessian times some columns."""
        if directions.shape[1] >= len(z):
            return self._whole_hessian(z) @ directions
        columns = (self._along(z, d, np.inf)[0] if d.any() else 0 * d for d in directions.T)
        return np.transpose(list(columns))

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
