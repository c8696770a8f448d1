"""Look for a kink near the mode: a jump in the gradient, such as `abs` or `maximum` makes.

Laplace's approximation and Gauss-Hermite quadrature both assume a smooth log-density.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pmle.latents.joint import Joint

_REACH = 2
"""How far the search goes on each side of the mode, in standard deviations of at most 1."""
_HALVINGS = 36
"""Bisection narrows the interval to about 1e-11 of its length."""
_DEEPEST = 5.0
"""A kink this far below the mode in log-density does no harm, as with a clipped probability."""

# A jump in the slope counts only if it exceeds the sum of these three allowances.
_HARMLESS_JUMP = 1e-3
"""A jump that changes the log-density by this much over the whole reach is too small to matter."""
_ROUNDING = 1e-6
"""This fraction of the slope may be rounding error."""
_SMOOTH_MARGIN = 1e3
"""A smooth slope stays well within this multiple of the change that its curvature predicts."""


def kinked(joint: Joint, point: Array) -> Array:
    """For each atom, whether its slope jumps along one line through the mode at `point`.

    Bisection keeps the half in which the curvature explains less of the change of slope. A smooth
    slope hardly changes over the final interval, so a change that remains is a jump.
    """
    at_mode = joint.local(point)
    # The direction is arbitrary, but it moves every coordinate, and each by a different amount.
    direction = np.cos(1.0 + np.arange(joint.shape[1]))
    direction /= np.linalg.norm(direction)
    reach = _REACH / jnp.sqrt(jnp.maximum(at_mode.bend @ direction @ direction, 1.0))

    def probe(t: Array) -> Array:
        """The position t on the line, and the slope, curvature and log-density there."""
        local = joint.local(point + t[:, None] * direction)
        slope, curvature = local.slope @ direction, local.bend @ direction @ direction
        return jnp.stack([t, slope, curvature, local.value])

    def unexplained(left: Array, right: Array) -> Array:
        """The change of slope between two probes that their curvatures do not account for."""
        expected = (right[0] - left[0]) * (left[2] + right[2]) / 2
        return jnp.nan_to_num(jnp.abs(right[1] - left[1] + expected), posinf=0.0)

    def halve(_: Array, ends: Array) -> Array:
        left, middle, right = ends[0], probe(ends[:, 0].mean(axis=0)), ends[1]
        first = unexplained(left, middle) > unexplained(middle, right)
        return jnp.where(first, jnp.stack([left, middle]), jnp.stack([middle, right]))

    ends = jax.vmap(probe)(jnp.stack([-reach, reach]))
    left, right = jax.lax.fori_loop(0, _HALVINGS, halve, ends)
    smooth = (right[0] - left[0]) * (jnp.abs(left[2]) + jnp.abs(right[2]))
    allowance = _HARMLESS_JUMP / reach + _ROUNDING * jnp.abs(left[1]) + _SMOOTH_MARGIN * smooth
    jumps = (unexplained(left, right) > allowance) & (left[3] > at_mode.value - _DEEPEST)
    return jumps & joint.tree.used[joint.design.atom]
