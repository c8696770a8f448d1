"""The scaled forward-backward algorithm for long hidden Markov chains, in parallel blocks.

A single time step is too little work for one loop iteration. The T steps are therefore cut into
about sqrt(T) blocks, which lie along the last axis of every array. One pass multiplies out each
block's matrices, and a short loop over those products gives the probabilities at the blocks' ends.
From there, the usual forward and backward passes run in all the blocks at once.

All of it is on the linear scale, where a state can underflow. `is_accurate` says if that matters.
"""

import functools
import math
import operator
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import cond, scan, stop_gradient

from pmle.numerics.logspace import safe_log

_FLOOR_POWER = 0.125
"""If all transitions exceed this power of the smallest float, then every state is reached far more
easily from the likeliest state than from one that has underflowed. A power of 0.25 would do for
the value, but second derivatives would overflow."""
_AGREEMENT = 4
"""Two bounds on a log-likelihood are equal if they differ by at most this many rounding errors."""
_LANES = 16
"""The number of blocks is a multiple of this, so that they fill a CPU's vector registers."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Chain:
    """A chain in blocks, or the derivatives in one. The last blocks end in padding."""

    transition: Array
    """Of shape (K, K, 1), or (steps, K, K, blocks) for the move that follows each step."""
    evidence: Array
    """log p(x[t] | state), of shape (steps, K, blocks). The first includes log p(state)."""
    length: int = field(metadata={"static": True})


def in_blocks(log_initial: Array, transition: Array, evidence: Array) -> Chain:
    """Cut a chain into blocks, given a (K, K) or (T - 1, K, K) transition and (K, T) evidence."""
    length = evidence.shape[1]
    blocks = _LANES * math.ceil(math.sqrt(length) / _LANES)
    steps = math.ceil(length / blocks)

    def cut(array: Array, filler: float) -> Array:
        padding = [(0, 0)] * (array.ndim - 1) + [(0, blocks * steps - array.shape[-1])]
        padded = jnp.pad(array, padding, constant_values=filler)
        return jnp.moveaxis(padded.reshape(*array.shape[:-1], blocks, steps), -1, 0)

    moves = (
        transition[..., None] if transition.ndim == 2 else cut(jnp.moveaxis(transition, 0, -1), 1)
    )
    return Chain(moves, cut(evidence, 0).at[0, :, 0].add(log_initial), length)


def in_order(chain: Chain) -> tuple[Array, Array]:
    """The transition and the evidence in their shapes before `in_blocks`."""

    def joined(array: Array, length: int) -> Array:
        return jnp.moveaxis(array, 0, -1).reshape(*array.shape[1:-1], -1)[..., :length]

    evidence = joined(chain.evidence, chain.length)
    if chain.transition.ndim == 3:
        return chain.transition[..., 0], evidence
    return jnp.moveaxis(joined(chain.transition, chain.length - 1), -1, 0), evidence


def _sum(terms: Iterable[Array]) -> Array:
    """A sum that is written out, since XLA does not vectorise a reduction over a short axis."""
    return functools.reduce(operator.add, terms)


def _inverse(total: Array) -> Array:
    """1 / total, but 1 for the total of 0 that an impossible sequence has."""
    return 1 / jnp.where(total > 0, total, 1.0)


_Step = tuple[Array, Array | None, Array]
"""The likelihoods, the transition if it varies, and the position within the blocks."""


class _Passes:
    """The passes over one chain. Making it runs the first, which multiplies out the blocks."""

    def __init__(self, chain: Chain) -> None:
        self.chain = chain
        steps, self.states, blocks = chain.evidence.shape
        self._moves_left = chain.length - 1 - steps * np.arange(blocks)
        top = functools.reduce(jnp.maximum, jnp.unstack(stop_gradient(chain.evidence), axis=1))
        top = jnp.where(jnp.isfinite(top), top, 0.0)
        timed = chain.transition if chain.transition.ndim == 4 else None
        self._steps = jnp.exp(chain.evidence - top[:, None]), timed, jnp.arange(steps)

        def multiply(carry: tuple[Array, Array], step: _Step) -> tuple[tuple[Array, Array], Array]:
            product = self._moved(carry[0] * (step[0] * carry[1]), step)
            total = _sum(stop_gradient(product).reshape(-1, blocks))
            return (product, _inverse(total)), carry[1]

        identity = jnp.eye(self.states, dtype=top.dtype)[..., None] + jnp.zeros_like(top[0])
        # The later passes use the same scales, which are constants, so each pass is linear.
        (products, _), self._scales = scan(multiply, (identity, jnp.ones_like(top[0])), self._steps)
        self._products = jnp.moveaxis(products, -1, 0)
        self._entries, totals = self._across(self._products, reverse=False)
        self.log_likelihood = safe_log(totals).sum() + (top - jnp.log(self._scales)).sum()

    def _transition(self, step: _Step) -> tuple[Array, Array]:
        """The transition after a step, and the blocks in which the sequence goes on beyond it."""
        return self.chain.transition if step[1] is None else step[1], step[2] < self._moves_left

    def _moved(self, weights: Array, step: _Step) -> Array:
        """The states' weights after a step's transition. They may have a leading axis."""
        move, goes_on = self._transition(step)
        after = _sum(weights[..., k, None, :] * move[k] for k in range(self.states))
        return jnp.where(goes_on, after, weights)

    def _across(self, products: Array, *, reverse: bool) -> tuple[Array, Array]:
        """The scaled vector that enters each block, and its sum after that block."""

        def cross(vector: Array, product: Array) -> tuple[Array, tuple[Array, Array]]:
            after = (vector[:, None] * product).sum(axis=0)
            return after * _inverse(after.sum()), (vector, after.sum())

        vectors, totals = scan(cross, jnp.ones_like(products[0, 0]), products, reverse=reverse)[1]
        return vectors.T, totals

    def gradient(self) -> Chain:
        """The forward and backward passes. The slope in the evidence is p(state | sequence)."""

        def forward(ahead: Array, inputs: tuple[_Step, Array]) -> tuple[Array, Array]:
            step, scale = inputs
            filtered = ahead * (step[0] * scale)
            return self._moved(filtered, step), filtered

        def backward(
            carry: tuple[Array, Array], inputs: tuple[_Step, Array, Array]
        ) -> tuple[tuple[Array, Array], tuple[Array, Array | None]]:
            (behind, slopes), (step, scale, filtered) = carry, inputs
            move, goes_on = self._transition(step)
            before = _sum(move[:, k] * behind[k] for k in range(self.states))
            before = jnp.where(goes_on, before, behind)
            slope = jnp.where(goes_on, filtered[:, None] * behind, 0.0)
            carry = before * (step[0] * scale), slopes + slope
            return carry, (filtered * before, None if step[1] is None else slope)

        ends, filtered = scan(forward, self._entries, (self._steps, self._scales))
        exits, _ = self._across(self._products.mT, reverse=True)
        start = exits * _inverse(_sum(exits * ends)), jnp.zeros_like(exits[:, None] * exits)
        inputs = self._steps, self._scales, filtered
        (_, slopes), (smoothed, timed) = scan(backward, start, inputs, reverse=True)
        slopes = slopes.sum(axis=-1, keepdims=True) if timed is None else timed
        return Chain(slopes, smoothed, self.chain.length)


def log_likelihood(chain: Chain) -> Array:
    """Return log p(sequence)."""
    return _Passes(chain).log_likelihood


def forward_backward(chain: Chain) -> tuple[Array, Chain]:
    """Return log p(sequence) and its gradient."""
    passes = _Passes(chain)
    return passes.log_likelihood, passes.gradient()


def is_accurate(chain: Chain) -> Array:
    """Whether the linear scale loses nothing of the likelihood to underflow.

    If some transitions are impossible or nearly so, a state that underflows may be needed later.
    The computed likelihood is then a lower bound. Raising those transitions to a floor gives an
    upper bound that underflow cannot harm, and the two must agree.
    """
    floats = jnp.finfo(chain.evidence.dtype)
    floor = floats.tiny**_FLOOR_POWER

    def bounds_agree() -> Array:
        def with_floor(least: Array) -> Array:
            return log_likelihood(replace(chain, transition=jnp.maximum(chain.transition, least)))

        lower, upper = jax.lax.map(with_floor, jnp.array([0, floor], floats.dtype))
        return jnp.abs(upper - lower) <= _AGREEMENT * floats.eps * jnp.abs(upper)

    return cond(chain.transition.min() > floor, lambda: jnp.array(True), bounds_agree)
