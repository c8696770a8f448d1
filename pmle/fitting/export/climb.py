"""One climb and the test for a regular maximum, wholly in JAX, with implicit derivatives."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from pmle.fitting.evaluate.losses import ModelLoss
from pmle.fitting.search.options import NEWTON_STEPS
from pmle.numerics.arrays import EitherArray, Scalar
from pmle.optimize.driver import take_steps
from pmle.optimize.steps import Frame, Newton, RidgePenalty
from pmle.verdict.regular import (
    NEGLIGIBLE,
    PROBE_MARGIN,
    PROBES,
    WEAK,
    Quadratic,
    predicts_gradient,
    quadratic_of,
)


class End(NamedTuple):
    """Where a climb ended."""

    z: Array
    root: Array
    """Columns whose outer product is the inverse Hessian; NaN unless it is `regular`."""
    regular: Array


class _Round(NamedTuple):
    """The state after some runs of Newton steps."""

    runs: Scalar
    z: EitherArray
    value: Scalar
    local: Quadratic
    lowest: Scalar
    """The least scaled curvature."""
    basis: EitherArray
    """The axes along which a further run would take the Hessian."""


def climb(loss: ModelLoss, start: Array, limits: np.ndarray) -> End:
    """Take Newton steps from the start, and test their end as `batch` does."""
    size = len(start)
    zeros, eye = np.zeros(size), np.eye(size)

    def run(last: _Round) -> _Round:
        frame = Frame(last.z, last.basis, limits, RidgePenalty(0 * eye, zeros))  # type: ignore[arg-type]
        most = jnp.where(last.runs == 0, NEWTON_STEPS + 1, 1)
        region, _ = take_steps(loss, Newton(), Newton.start(size), frame, most)
        local, lowest, axes = quadratic_of(region.value, region.grad, region.hessian, last.basis)
        z = frame.position(region.point)
        return _Round(last.runs + 1, z, region.value, local, lowest, local.root @ axes)

    def goes_on(last: _Round) -> ArrayLike:
        # A weak Hessian is taken again along its own axes, where no digits are lost. Doing so in
        # this loop keeps to one compiled copy of the model's second derivatives.
        return (last.runs == 0) | ((last.runs == 1) & (last.lowest > 0) & (last.lowest < WEAK))

    blank = _Round(0, start, 0.0, Quadratic(eye, zeros, 0.0), 0.0, eye)
    end = jax.lax.while_loop(goes_on, run, blank)
    local = end.local
    regular = _is_quadratic(loss, end, (end.lowest >= WEAK) & (local.distance <= NEGLIGIBLE))
    z = jnp.where(regular, end.z - local.root @ local.grad, end.z)
    z = jnp.where(jnp.isfinite(end.value), z, jnp.nan)
    return End(z, jnp.where(regular, local.root, jnp.nan), regular)


def _is_quadratic(loss: ModelLoss, end: _Round, is_near: ArrayLike) -> Array:
    """Whether the point is near its optimum, and its quadratic holds at one of the probes."""
    first_order = ModelLoss(loss.program.for_gradient(), loss.summands)

    def probe(state: tuple[Array, Array]) -> tuple[Array, Array]:
        length = jnp.maximum(jnp.array(PROBES)[state[0]], PROBE_MARGIN * end.local.distance)
        sides = jax.lax.map(
            lambda side: predicts_gradient(
                first_order.derivatives, end.z, end.value, end.local, side
            ),
            jnp.array([length, -length]),
        )
        return state[0] + 1, sides.all()

    def goes_on(state: tuple[Array, Array]) -> Array:
        return ~state[1] & is_near & (state[0] < len(PROBES))

    return jax.lax.while_loop(goes_on, probe, (jnp.array(0), jnp.array(False)))[1]


def follow(gradient: Callable[[Array], Array], end: End) -> Array:
    """The end's z, with the derivatives that keep `gradient` at 0 as what it closes over moves."""

    def solve(hessian_times: Callable[[Array], Array], right: Array) -> Array:
        return jax.lax.custom_linear_solve(
            hessian_times, right, lambda _, b: end.root @ (b @ end.root), symmetric=True
        )

    return jax.lax.custom_root(gradient, end.z, lambda _, z: z, solve)
