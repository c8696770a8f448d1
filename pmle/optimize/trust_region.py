"""A trust-region Newton method that minimises, as pure steps and as an optax transformation."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.flatten_util import ravel_pytree

from pmle.numerics.arrays import choose, namespace

_MEMORY = 0.5  # how much of a coordinate's scale outlives a step
_MOST_TRIALS = 40
_LADDER = np.append(1.5 ** -np.arange(95.0), 0.0)[:, None]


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


def _borrowed(region: Region) -> Any:
    """The scales. One that is 0, as b's is in a exp(b x) at a = 0, comes from the cross terms."""
    xp, known = namespace(region.grad), region.scale > 0
    crossed = (abs(region.hessian) / xp.where(known, region.scale, np.inf)).max(axis=1)
    return xp.where(known, region.scale, crossed + (crossed == 0))


def propose(region: Region, reach: Any) -> Region:
    """Minimise the model within the radius, moving no coordinate farther than its `reach`."""
    xp, radius = namespace(region.grad), region.radius
    scale = xp.maximum(_borrowed(region), radius / reach)
    hessian = region.hessian / scale[:, None] / scale
    curvatures, axes = xp.linalg.eigh(hessian / 2 + hessian.T / 2)
    slopes = (region.grad / scale) @ axes
    # Curvature within rounding of 0 is noise of either sign, which must not set a direction.
    noise = 8 * xp.finfo(slopes.dtype).eps * abs(curvatures).max()
    curvatures = xp.where(abs(curvatures) < noise, noise, curvatures)
    lowest = xp.minimum(curvatures[0], 0.0)

    # The damping need not be exact: a grid finds a step within a factor 1.5 of the radius.
    damping = _LADDER.astype(slopes.dtype) * (xp.sqrt(slopes @ slopes) / radius)
    steps = -slopes / ((curvatures - lowest + (slopes == 0)) + damping)
    step = steps[xp.maximum(((steps * steps).sum(axis=1) <= radius * radius).sum() - 1, 0)]
    # On a saddle the slope points nowhere: spend the rest of the radius going down its far side.
    spare = xp.sqrt(xp.maximum(radius * radius - step[1:] @ step[1:], 0.0))
    escapes = (np.arange(len(step)) == 0) & (lowest < 0)
    step = xp.where(escapes, choose(slopes[0] > 0, -spare, spare), step)
    predicted = -step @ (slopes + 0.5 * curvatures * step)
    # A coordinate that the model does not involve would take up the others' rounding error.
    idle = (region.grad == 0) & ~region.hessian.any(axis=0)
    step, scale = xp.where(idle, 0.0, axes @ step / scale), xp.where(idle, region.scale, scale)
    return region._replace(scale=scale, step=step, predicted=predicted)


def _agreement(region: Region, value: Any, grad: Any) -> Any:
    """The fall that the proposed step brought, as a share of the predicted fall."""
    fall = region.value - value
    # Near the optimum the fall drowns in rounding, but the slopes at both ends still measure it.
    by_slopes = -0.5 * ((region.grad + grad) @ region.step) / region.predicted
    small = 1e-3 + 1e-14 * abs(value)
    smooth = (
        (region.predicted < small) & (abs(fall) < small) & (by_slopes > 0.75) & (by_slopes < 1.5)
    )
    return choose(abs(value) < np.inf, choose(smooth, 1.0, fall / region.predicted), 0.0)


def _resized(region: Region, agreement: Any) -> Any:
    scaled = region.step * region.scale
    return (scaled @ scaled) ** 0.5 * choose(
        agreement > 0.75, 3.0, choose(agreement > 0.25, 1.5, 0.4)
    )


def _centred(region: Region, point: Any, value: Any, grad: Any, hessian: Any) -> Region:
    """The region moved to a new point. Scales follow the curvature up at once, and down slowly."""
    xp, size = namespace(grad), (1 + abs(value)) ** 0.5
    scale = xp.maximum(xp.sqrt(abs(hessian.diagonal())), abs(grad) / size)
    scale = xp.maximum(scale, _MEMORY * region.scale)
    radius = choose(region.value < np.inf, region.radius, size)
    return Region(point, value, grad, hessian, scale, radius, region.step, region.predicted)


def advance(region: Region, value: Any, grad: Any, hessian: Any, reach: Any) -> Region:
    """Accept or reject the proposed step, given the derivatives at its end, and propose the next.

    It takes NumPy or JAX arrays. One evaluation a call keeps a compiled loop down to one copy of
    the model.
    """
    finite = abs(value) + abs(grad).max() + abs(hessian).max() < np.inf
    agreement = choose(
        finite, choose(region.value < np.inf, _agreement(region, value, grad), 1.0), 0.0
    )
    region = region._replace(radius=_resized(region, agreement))
    moved = _centred(region, region.point + region.step, value, grad, hessian)
    return propose(choose(agreement > 1e-4, moved, region), reach)


class TrustRegionState(NamedTuple):
    """What `trust_region` carries between updates."""

    scale: Array
    radius: Array


class TrustRegion(optax.GradientTransformationExtraArgs):
    """The type of `trust_region()`, by which the driver knows to step with `advance`."""


def _init(params: Any) -> TrustRegionState:
    point, _ = ravel_pytree(params)
    return TrustRegionState(jnp.zeros_like(point), jnp.zeros((), point.dtype))


def _named_by(function: Callable[..., Array], extra: dict[str, Any]) -> dict[str, Any]:
    """The keywords that a function takes after its first argument. A chain passes on all others."""
    named = list(inspect.signature(function).parameters.values())[1:]
    if any(own.kind == own.VAR_KEYWORD for own in named):
        return {name: item for name, item in extra.items() if name not in ("value", "grad")}
    return {own.name: extra[own.name] for own in named if own.name in extra}


def _update(
    updates: Any,
    state: TrustRegionState,
    params: Any,
    *,
    value_fn: Callable[..., Array],
    **extra: Any,
) -> tuple[Any, TrustRegionState]:
    point, unravel = ravel_pytree(params)
    keywords = _named_by(value_fn, extra)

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
