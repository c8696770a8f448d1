"""The forward algorithm for long chains, as products of matrices taken many blocks at a time.

One step is too little work for a loop iteration. Cutting T steps into sqrt(T) blocks that advance
side by side leaves two short loops of wide vector operations. It works on the linear scale, so it
needs every transition to be possible: no state that underflows can then matter later.
"""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.lax import scan, stop_gradient

from pmle.numerics.logspace import safe_log


def _product(factors: Array) -> tuple[Array, Array]:
    """The product of (steps, K, K, lanes) matrices in each lane, and the log of its scale."""

    def multiply(product: Any, factor: Array) -> tuple[Array, Array]:
        product = sum(product[:, k, None] * factor[k] for k in range(len(factor)))
        scale = stop_gradient(sum(product.reshape(-1, product.shape[-1])))
        scale = jnp.where(scale > 0, scale, 1.0)
        return product * (1 / scale), scale

    identity = jnp.broadcast_to(jnp.eye(factors.shape[1])[..., None], factors.shape[1:])
    product, scales = scan(multiply, identity, factors)
    return product, jnp.log(scales).sum()


def log_likelihood(initial: Array, transition: Array, evidence: Array) -> Array:
    """log p(sequence), from log p(x[t] | state) of shape (T, K)."""
    logs = jnp.concatenate([(evidence[0] + safe_log(initial))[None], evidence[1:]])
    top = stop_gradient(logs.max(axis=1, keepdims=True))
    top = jnp.where(jnp.isfinite(top), top, 0.0)
    chances = jnp.exp(logs - top)
    count, states = len(evidence) - 1, evidence.shape[1]
    lanes = math.isqrt(count)
    steps = -(-count // lanes)

    def in_blocks(array: Array) -> Array:
        """Time cut into (steps, ..., lanes). Padding with ones multiplies the total by 1."""
        padding = [(0, lanes * steps - count)] + [(0, 0)] * (array.ndim - 1)
        padded = jnp.pad(array, padding, constant_values=1 / states if array.ndim == 3 else 1)
        return jnp.moveaxis(padded.reshape(lanes, steps, *array.shape[1:]), 0, -1)

    moves = in_blocks(transition) if transition.ndim == 3 else transition[..., None]
    blocks, within = _product(moves * in_blocks(chances[1:])[:, None])
    whole, between = _product(jnp.moveaxis(blocks, -1, 0)[..., None])
    return safe_log(chances[0] @ whole[..., 0].sum(axis=1)) + within + between + top.sum()
