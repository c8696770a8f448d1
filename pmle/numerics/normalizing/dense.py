"""Take an integral again at very many points, to show a peak that its panels missed."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pmle.numerics.compiling import jit_anywhere
from pmle.numerics.normalizing.integrand import Integrand
from pmle.numerics.normalizing.panels import GAUSS, Panel, Rule, take

is_wanted = jax.make_user_context(default_value=False)
"""Code that is traced within `is_wanted(True)` takes all its integrals this way."""

_PIECES = 16
_BLOCK = Rule(
    (np.arange(_PIECES)[:, None] + GAUSS.nodes).ravel() / _PIECES,
    np.tile(GAUSS.weights, _PIECES) / _PIECES,
)
"""The 256 points that are evaluated at once."""
_BLOCKS, _BLOCKS_OF_A_BATCH = 256, 2**14
"""How many blocks the panels of an integral share, and the most for all integrals together."""


@jit_anywhere
def log_total(f: Integrand, panels: Panel, count: Array, safe: Array) -> Array:
    """The log of the integral over the first `count` panels. It has no derivative."""
    f, panels = jax.lax.stop_gradient((f, panels))
    each = jnp.maximum(
        min(_BLOCKS, _BLOCKS_OF_A_BATCH // max(math.prod(count.shape), 1)) // count, 1
    )

    def add(step: Array, total: Array) -> Array:
        number, block = jnp.divmod(step, each)
        panel = jax.tree.map(lambda field: take(field, number), panels)
        ends = jnp.stack([block, block + 1]) / each
        growth = jnp.where(panel.is_linear, 1.0, panel.far / panel.near) ** ends
        cuts = jnp.where(panel.is_linear, panel.far * ends, panel.near * growth)
        near, far = jnp.where(panel.is_power, jnp.stack([panel.near, panel.far]), cuts)
        mass = panel._replace(near=near, far=far).log_mass(f, _BLOCK, safe)
        counts = (number < count) & ~(panel.is_power & (block > 0))
        return jnp.where(counts, jnp.logaddexp(total, mass), total)

    return jax.lax.fori_loop(0, (each * count).max(initial=0), add, jnp.full_like(safe, -jnp.inf))
