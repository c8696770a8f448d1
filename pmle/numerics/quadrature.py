"""Adaptive Gauss-Legendre integration of a batch of integrands, inside compiled code."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

# Each panel has this many Gauss-Legendre nodes, which is exact for polynomials up to degree 25.
_NODES = 13
# The number of bisections is fixed, because compiled code needs static shapes.
_BISECTIONS = 48


def _lobatto(count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the nodes and weights of the Gauss-Lobatto rule on [-1, 1]."""
    legendre = np.polynomial.Legendre.basis(count - 1)
    nodes = np.concatenate([[-1.0], np.sort(legendre.deriv().roots().real), [1.0]])
    return nodes, 2 / (count * (count - 1) * legendre(nodes) ** 2)


def panel_integrals(
    integrand: Callable[[Array], Array],
    left: Array,
    right: Array,
    rule: tuple[np.ndarray, np.ndarray] | None = None,
) -> Array:
    """Integrate over each panel. The panels, and the integrand's points, run along axis 0."""
    nodes, weights = rule or np.polynomial.legendre.leggauss(_NODES)
    half = (right - left) / 2
    points = left + half * (1 + jnp.asarray(nodes, left.dtype).reshape((-1,) + (1,) * left.ndim))
    values = integrand(points.reshape((-1, *left.shape[1:])))
    values = values.reshape((len(nodes), len(left), *values.shape[1:]))
    sums = jnp.tensordot(jnp.asarray(weights, left.dtype), values, 1)
    return sums * half.reshape(half.shape + (1,) * (sums.ndim - half.ndim))


def refine(integrand: Callable[[Array], Array], edges: Array) -> Array:
    """Add edges by repeatedly bisecting the panel of largest error, to isolate jumps and kinks."""

    def halve_worst(round_: Array, edges: Array) -> Array:
        left, right = edges[:-1], edges[1:]
        # The Gauss-Lobatto rule has nodes on the ends, so it also detects a jump close to an edge.
        gap = panel_integrals(integrand, left, right) - panel_integrals(
            integrand, left, right, _lobatto(_NODES - 1)
        )
        error = jnp.nan_to_num(jnp.abs(gap)).reshape((*left.shape, -1)).sum(-1)
        worst = jnp.argmax(error, axis=0, keepdims=True)
        middle = jnp.take_along_axis((left + right) / 2, worst, axis=0)
        return jnp.sort(edges.at[-1].set(middle[0]), axis=0)

    spare = jnp.repeat(edges[-1:], _BISECTIONS, axis=0)
    refined = jax.lax.fori_loop(0, _BISECTIONS, halve_worst, jnp.concatenate([edges, spare]))
    return jax.lax.stop_gradient(refined)
