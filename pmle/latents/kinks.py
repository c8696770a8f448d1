"""Look for a kink in the latents near their peak, which no rule here can integrate across."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pmle.latents.joint import START, Joint

_HALVINGS = 36
_DEEPEST = 5.0
"""A kink this many nats below the peak does no harm, such as that of a clipped probability."""


def kinked(joint: Joint) -> Array:
    """For each atom, whether its slope jumps on a line through the peak.

    Bisection keeps the half whose change of slope the curvature explains less. Over what is left
    at the end, a smooth slope hardly changes at all.
    """
    point, top, _ = joint.peak(jnp.full(joint.shape, START))
    move = np.cos(1.0 + np.arange(joint.shape[1]))
    move /= np.linalg.norm(move)
    reach = 2 / jnp.sqrt(jnp.maximum(top.bend @ move @ move, 1.0))

    def at(t: Array) -> Array:
        local = joint.local(point + t[:, None] * move)
        return jnp.stack([t, local.slope @ move, local.bend @ move @ move, local.value])

    def surprise(left: Array, right: Array) -> Array:
        expected = (right[0] - left[0]) * (left[2] + right[2]) / 2
        return jnp.nan_to_num(jnp.abs(right[1] - left[1] + expected), posinf=0.0)

    def halve(_: Array, ends: Array) -> Array:
        left, middle, right = ends[0], at(ends[:, 0].mean(axis=0)), ends[1]
        first = surprise(left, middle) > surprise(middle, right)
        return jnp.where(first, jnp.stack([left, middle]), jnp.stack([middle, right]))

    left, right = jax.lax.fori_loop(0, _HALVINGS, halve, jax.vmap(at)(jnp.stack([-reach, reach])))
    smooth = (right[0] - left[0]) * (jnp.abs(left[2]) + jnp.abs(right[2]))
    noise = 1e-3 / reach + 1e-6 * jnp.abs(left[1]) + 1e3 * smooth
    jumps = (surprise(left, right) > noise) & (left[3] > top.value - _DEEPEST)
    return jumps & joint.tree.used[joint.design.atom]
