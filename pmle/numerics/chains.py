"""The scaled forward algorithm for long hidden Markov chains, as a blocked matrix product.

A single time step is too little work for one loop iteration. The T steps are therefore cut into
sqrt(T) blocks that are multiplied out in parallel, which leaves two short loops of wide vector
operations. The products are on the linear scale, so every transition probability must be positive:
a state whose probability underflows then cannot matter later.
"""

import math

import jax.numpy as jnp
from jax import Array
from jax.lax import scan, stop_gradient

from pmle.numerics.logspace import safe_log


def _product(factors: Array) -> tuple[Array, Array]:
    """Multiply out each block of the (steps, K, K, blocks) factors, rescaling at every step.

    Returns the rescaled products, and the log of the total scale that was divided out.
    """

    def multiply(previous: Array, factor: Array) -> tuple[Array, Array]:
        product = jnp.asarray(sum(previous[:, k, None] * factor[k] for k in range(len(factor))))
        total = stop_gradient(sum(product.reshape(-1, product.shape[-1])))
        scale = jnp.where(total > 0, total, 1.0)
        return product * (1 / scale), scale

    identity = jnp.broadcast_to(jnp.eye(factors.shape[1])[..., None], factors.shape[1:])
    product, scales = scan(multiply, identity, factors)
    return product, jnp.log(scales).sum()


def log_likelihood(initial: Array, transition: Array, evidence: Array) -> Array:
    """Return log p(sequence), given log p(x[t] | state) as `evidence` of shape (T, K)."""
    logs = jnp.concatenate([(evidence[0] + safe_log(initial))[None], evidence[1:]])
    top = stop_gradient(logs.max(axis=1, keepdims=True))
    top = jnp.where(jnp.isfinite(top), top, 0.0)
    likelihoods = jnp.exp(logs - top)
    count, states = len(evidence) - 1, evidence.shape[1]
    blocks = math.isqrt(count)
    steps = -(-count // blocks)

    def in_blocks(array: Array) -> Array:
        """Reshape the time axis to (steps, ..., blocks), with padding that keeps the total."""
        padding = [(0, blocks * steps - count)] + [(0, 0)] * (array.ndim - 1)
        padded = jnp.pad(array, padding, constant_values=1 / states if array.ndim == 3 else 1)
        return jnp.moveaxis(padded.reshape(blocks, steps, *array.shape[1:]), 0, -1)

    transitions = in_blocks(transition) if transition.ndim == 3 else transition[..., None]
    block_products, log_within = _product(transitions * in_blocks(likelihoods[1:])[:, None])
    whole, log_between = _product(jnp.moveaxis(block_products, -1, 0)[..., None])
    scaled = likelihoods[0] @ whole[..., 0].sum(axis=1)
    return safe_log(scaled) + log_within + log_between + top.sum()
