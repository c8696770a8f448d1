"""A trust-region Newton method that minimises, as pure steps and as an optax transformation."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.flatten_util import ravel_pytree

_MEMORY = 0.5  # how much of a coordinate's scale outlives a step
_MOST_TRIALS = 40


class Region(NamedTuple):
    """The last accepted point, the quadratic model there, and the step now proposed from it."""

    point: Any
    value: Any
    grad: Any
    hessian: Any
    scale: Any
    radius: Any
    step: Any
    predicted: Any


def blank(size: int) -> Region:
    """A region that accepts any first point whose derivatives are finite."""
    zeros, inf = np.zeros(size), np.float64(np.inf)
    return Region(zeros, inf, zeros, np.zeros((size, size)), zeros, np.float64(0), zeros, inf)


def propose(region: Region, reach: Any) -> Region:
    """Minimise the model within the radius, moving no coordinate farther than its `reach`."""
    radius, eps = region.radius, jnp.finfo(region.grad.dtype).eps
    scale = jnp.maximum(region.scale, radius / reach)
    scale = jnp.where(scale > 0, scale, 1.0)
    curvatures, axes = jnp.linalg.eigh(
        region.hessian / scale[:, None] / scale[None, :], symmetrize_input=True
    )
    slopes = (region.grad / scale) @ axes
    # Curvature within rounding of 0 is noise of either sign, which must not set a direction.
    noise = 8 * eps * jnp.abs(curvatures).max()
    curvatures = jnp.where(jnp.abs(curvatures) < noise, noise, curvatures)
    lowest = jnp.minimum(curvatures[0], 0.0)

    # The damping need not be exact: a grid finds a step within a factor 1.5 of the radius.
    ladder = jnp.asarray(np.append(1.5 ** -np.arange(95.0), 0.0), slopes.dtype)
    damping = ladder * (jnp.sqrt(jnp.sum(slopes**2)) / radius)
    steps = jnp.where(slopes == 0, 0.0, -slopes / ((curvatures - lowest) + damping[:, None]))
    lengths = jnp.sqrt(jnp.sum(steps**2, axis=1))
    step = steps[jnp.maximum(jnp.sum(lengths <= radius) - 1, 0)]
    # On a saddle the slope points nowhere: spend the rest of the radius going down its far side.
    spare = jnp.sqrt(jnp.maximum(radius**2 - jnp.sum(step[1:] ** 2), 0.0))
    escapes = (jnp.arange(len(step)) == 0) & (lowest < 0)
    step = jnp.where(escapes, jnp.where(slopes > 0, -spare, spare), step)
    predicted = -jnp.sum(step * (slopes + 0.5 * curvatures * step))
    return region._replace(scale=scale, step=axes @ step / scale, predicted=predicted)


def _agreement(region: Region, value: Array, grad: Array) -> Array:
    """The fall that the proposed step brought, as a share of the predicted fall."""
    fall = region.value - value
    # Near the optimum the fall drowns in rounding, but the slopes at both ends still measure it.
    by_slopes = -0.5 * jnp.sum((region.grad + grad) * region.step) / region.predicted
    small = jnp.maximum(region.predicted, jnp.abs(fall)) < 1e-3 + 1e-14 * jnp.abs(value)
    smooth = small & (by_slopes > 0.75) & (by_slopes < 1.5)
    return jnp.where(smooth, 1.0, jnp.where(jnp.isfinite(value), fall / region.predicted, 0.0))


def _resized(region: Region, agreement: Array) -> Array:
    length = jnp.sqrt(jnp.sum((region.step * region.scale) ** 2))
    return length * jnp.where(agreement > 0.75, 3.0, jnp.where(agreement > 0.25, 1.5, 0.4))


def _centred(region: Region, point: Array, value: Array, grad: Array, hessian: Array) -> Region:
    """The region moved to a new point. Scales follow the curvature up at once, and down slowly."""
    size = jnp.sqrt(1 + jnp.abs(value))
    scale = jnp.maximum(jnp.sqrt(jnp.abs(jnp.diagonal(hessian))), jnp.abs(grad) / size)
    radius = jnp.where(jnp.isfinite(region.value), region.radius, size)
    scale = jnp.maximum(scale, _MEMORY * region.scale)
    return region._replace(
        point=point, value=value, grad=grad, hessian=hessian, scale=scale, radius=radius
    )


def advance(region: Region, value: Array, grad: Array, hessian: Array, reach: Array) -> Region:
    """Accept or reject the proposed step, given the derivatives at its end, and propose the next.

    One evaluation a call keeps a compiled loop down to one copy of the model.
    """
    finite = jnp.isfinite(value + jnp.sum(grad * 0) + jnp.sum(hessian * 0))
    agreement = jnp.where(jnp.isfinite(region.value), _agreement(region, value, grad), 1.0)
    agreement = jnp.where(finite, agreement, 0.0)
    region = region._replace(radius=_resized(region, agreement))
    moved = _centred(region, region.point + region.step, value, grad, hessian)
    region = jax.tree.map(lambda new, old: jnp.where(agreement > 1e-4, new, old), moved, region)
    return propose(region, reach)


class TrustRegionState(NamedTuple):
    """What `trust_region` carries between updates."""

    scale: Array
    radius: Array


class TrustRegion(optax.GradientTransformationExtraArgs):
    """The type of `trust_region()`, by which the driver knows to step with `advance`."""


def _init(params: Any) -> TrustRegionState:
    point, _ = ravel_pytree(params)
    return TrustRegionState(jnp.zeros_like(point), jnp.zeros((), point.dtype))


def _update(
    updates: Any,
    state: TrustRegionState,
    params: Any,
    *,
    value_fn: Callable[..., Array],
    **extra: Any,
) -> tuple[Any, TrustRegionState]:
    point, unravel = ravel_pytree(params)
    keywords = {name: item for name, item in extra.items() if name not in ("value", "grad")}

    def loss(x: Array) -> Array:
        return value_fn(unravel(x), **keywords)

    value, grad = jax.value_and_grad(loss)(point)
    zero = jnp.zeros_like(value)
    known = jnp.where(state.radius > 0, value, jnp.inf)
    region = Region(point, known, grad, None, state.scale, state.radius, point * 0, zero)
    region = _centred(region, point, value, grad, jax.hessian(loss)(point))

    def attempt(carry: tuple[Region, Array, Array]) -> tuple[Region, Array, Array]:
        region = propose(carry[0], jnp.inf)
        agreement = _agreement(region, *jax.value_and_grad(loss)(point + region.step))
        return region._replace(radius=_resized(region, agreement)), agreement > 1e-4, carry[2] + 1

    region, accepted, _ = jax.lax.while_loop(
        lambda carry: ~carry[1] & (carry[2] < _MOST_TRIALS),
        attempt,
        (region, jnp.array(False), jnp.array(0)),
    )
    step = jnp.where(accepted, region.step, 0.0)
    return unravel(step), TrustRegionState(region.scale, jnp.where(accepted, region.radius, 0.0))


def trust_region() -> optax.GradientTransformationExtraArgs:
    """pmle's default optimiser: Newton's method inside a trust region, with nothing to tune.

    Each step minimises the quadratic model of the loss within a radius, measured in units of each
    coordinate's own curvature, so the parameters' scales do not matter. It follows negative
    curvature off saddles, and shrinks the radius when the loss is NaN or disappoints.

    As an optax transformation it minimises, and `update` needs `value_fn`, like `optax.lbfgs`:

    >>> def loss(x):
    ...     return jnp.sum((x - 0.5) ** 2)
    >>> optimizer, x = trust_region(), jnp.zeros(2)
    >>> updates, _ = optimizer.update(jax.grad(loss)(x), optimizer.init(x), x, value_fn=loss)
    >>> print(optax.apply_updates(x, updates).round(5))
    [0.5 0.5]
    """
    return TrustRegion(_init, _update)
