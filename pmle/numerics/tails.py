"""Incomplete gamma and beta functions on the log scale, differentiable in every argument.

On the log (gamma) or logit (beta) scale the density is log-concave. So the tail that lies away
from the mode is the density at its start times the integral of exp(-drop(s)) over s > 0, for a
convex `drop` that starts at 0. A fixed Gauss-Legendre rule takes that integral. Unlike a
continued fraction it has no loop to differentiate, and its cost does not grow with the shape.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pmle.numerics.logspace import from_tail
from pmle.numerics.special import log_beta, log_gamma_kernel

_NODES = 64

NEGLIGIBLE_DROP = 45.0
"""Once a log density has fallen by this many nats, the mass beyond is below float64's rounding."""

# The upper limit of integration, in units of log(1 + s / unit), is found by bisection from this
# bound. Eleven steps place it within 1/64, and a slightly long range does no harm.
_MAX_END, _END_BISECTIONS = 32.0, 11


def _log_integral(drop: Callable[[Array], Array], slope: Array, curvature: Array) -> Array:
    """log of the integral of exp(-drop(s)), given drop's first two derivatives at 0."""
    unit = jax.lax.stop_gradient(1 / (1 + slope + jnp.sqrt(curvature)))

    # Nodes are spread evenly in log(1 + s / unit), which serves slow and sudden decay alike.
    def halve(step: Array, end: Array) -> Array:
        shorter = end - _MAX_END / 2 * 0.5**step
        return jnp.where(drop(unit * jnp.expm1(shorter)) < NEGLIGIBLE_DROP, end, shorter)

    end = jax.lax.stop_gradient(
        jax.lax.fori_loop(0, _END_BISECTIONS, halve, jnp.full_like(unit, _MAX_END))
    )
    nodes, weights = (
        jnp.asarray(part, unit.dtype).reshape((-1,) + (1,) * unit.ndim)
        for part in np.polynomial.legendre.leggauss(_NODES)
    )
    t = end * (nodes + 1) / 2
    total = jnp.sum(weights * jnp.exp(t - drop(unit * jnp.expm1(t))), axis=0)
    return jnp.log(total) + jnp.log(unit * end / 2)


def log_gamma_tails(a: Array, x: Array) -> tuple[Array, Array]:
    """log P(a, x) and log Q(a, x), the regularised incomplete gamma functions, for x > 0."""
    a, x = jnp.broadcast_arrays(a, x)
    lower = x < a
    sign = jnp.where(lower, -1.0, 1.0)

    def drop(s: Array) -> Array:
        return x * jnp.expm1(sign * s) - a * sign * s

    return from_tail(lower, log_gamma_kernel(a, x) + _log_integral(drop, jnp.abs(x - a), x))


def log_beta_tails(a: Array, b: Array, log_x: Array, log_y: Array) -> tuple[Array, Array]:
    """log I(x; a, b) and log(1 - I), the regularised incomplete beta function.

    It takes the logs of both x and y = 1 - x, since either may be too small to recover.
    """
    a, b, log_x, log_y = jnp.broadcast_arrays(a, b, log_x, log_y)
    density = a * log_x + b * log_y - log_beta(a, b)
    lower = log_x - log_y < jnp.log(a / b)
    a, b = jnp.where(lower, a, b), jnp.where(lower, b, a)
    x, y = jnp.exp(jnp.where(lower, log_x, log_y)), jnp.exp(jnp.where(lower, log_y, log_x))
    # The drop has two equivalent forms, and each is accurate where the other suffers cancellation.
    mirrored = (x > 0.5) & (a > 1)
    sign = jnp.where(mirrored, 1.0, -1.0)
    share, power = jnp.where(mirrored, y, x), jnp.where(mirrored, b, a)

    def drop(s: Array) -> Array:
        return (a + b) * jnp.log1p(share * jnp.expm1(sign * s)) - power * sign * s

    return from_tail(lower, density + _log_integral(drop, jnp.abs(a * y - b * x), (a + b) * x * y))
