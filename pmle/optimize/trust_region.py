"""A trust-region Newton minimiser, as pure step functions and as an optax transformation.

The subproblem is solved from an eigendecomposition of the scaled Hessian, by a grid search for the
Levenberg-Marquardt damping. The hard case, at a saddle, is handled as by Moré and Sorensen.
"""

import inspect
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.flatten_util import ravel_pytree

from pmle.numerics.arrays import EitherArray, PyTree, Scalar, choose, namespace, surely
from pmle.optimize.objective import LOSS_ROUNDING

# A coordinate's scale keeps at least this fraction of its value from one step to the next.
_SCALE_DECAY = 0.5
# One optax update gives up after this many rejected steps, when the radius is down to rounding.
_MAX_TRIALS = 40
# The dampings to try, as fractions of |gradient| / radius, go down to rounding error and then 0.
_DAMPING_GRID = np.append(1.5 ** -np.arange(95.0), 0.0)[:, None]
# An eigenvalue within this many machine epsilons of 0, relative to the largest, is rounding error.
_EIGENVALUE_NOISE = 8
# These are thresholds on the agreement, the ratio of the actual to the predicted reduction. A step
# is accepted above the first, and the other two select the next radius.
_ACCEPTABLE, _FAIR, _GOOD = 1e-4, 0.25, 0.75
# The next radius is the last step's length times one of these factors.
_POOR_FACTOR, _FAIR_FACTOR, _GOOD_FACTOR = 0.4, 1.5, 3.0
# In nats. A reduction below this, plus the loss's rounding error, may have few correct digits. It
# is then estimated from the gradients instead.
_SMALL_REDUCTION = 1e-3
# That estimate confirms the quadratic model if its agreement lies between `_GOOD` and this.
_MAX_SLOPE_AGREEMENT = 1.5


class Region(NamedTuple):
    """The last accepted point, the quadratic model there, and the step now proposed from it.

    Checkpoints hold the names of this class and its fields.
    """

    point: EitherArray
    value: Scalar
    grad: EitherArray
    hessian: EitherArray
    scale: EitherArray
    """About the square root of each coordinate's curvature. The radius bounds |scale * step|."""
    radius: Scalar
    step: EitherArray
    predicted: Scalar
    """The reduction in the loss that the model predicts for the step."""


def initial_state(size: int) -> Region:
    """Return an initial region, which accepts any first point whose derivatives are finite."""
    zeros, inf = np.zeros(size), np.float64(np.inf)
    return Region(zeros, inf, zeros, np.zeros((size, size)), zeros, np.float64(0), zeros, inf)


def _positive_scales(region: Region) -> EitherArray:
    """Return the coordinates' scales, with any 0 replaced by a scale from the mixed derivatives.

    For example, b has no gradient or curvature of its own in a exp(b x) at a = 0.
    """
    xp, known = namespace(region.grad), region.scale > 0
    if surely(known.all()):
        return region.scale
    crossed = (abs(region.hessian) / xp.where(known, region.scale, np.inf)).max(axis=1)
    return xp.where(known, region.scale, crossed + (crossed == 0))


def _damped_step(curvatures: EitherArray, slopes: EitherArray, radius: Scalar) -> EitherArray:
    """Return the model's minimum within the radius, along the Hessian's eigenvectors."""
    xp = namespace(slopes)
    lowest = xp.minimum(curvatures[0], 0.0)
    # The damping need not be exact: a grid finds a step within a factor 1.5 of the radius.
    damping = _DAMPING_GRID.astype(slopes.dtype) * (xp.sqrt(slopes @ slopes) / radius)
    steps = -slopes / ((curvatures - lowest + (slopes == 0)) + damping)
    step = steps[xp.maximum(((steps * steps).sum(axis=1) <= radius * radius).sum() - 1, 0)]
    # At a saddle the gradient gives no direction, so the rest of the radius is spent along the
    # eigenvector of the most negative curvature.
    remaining = xp.sqrt(xp.maximum(radius * radius - step[1:] @ step[1:], 0.0))
    escapes = (np.arange(len(step)) == 0) & (lowest < 0)
    return xp.where(escapes, choose(slopes[0] > 0, -remaining, remaining), step)


def propose(region: Region, limits: EitherArray | float) -> Region:
    """Minimise the model within the radius, moving no coordinate farther than its limit."""
    xp, radius = namespace(region.grad), region.radius
    scale = xp.maximum(_positive_scales(region), radius / limits)
    halved = region.hessian / scale[:, None] / scale / 2
    curvatures, axes = xp.linalg.eigh(halved + halved.T)
    slopes = (region.grad / scale) @ axes
    # Curvature within rounding of 0 is noise of either sign, which must not set a direction.
    noise = (
        _EIGENVALUE_NOISE * xp.finfo(slopes.dtype).eps * xp.maximum(-curvatures[0], curvatures[-1])
    )
    if not surely(curvatures[0] > noise):
        curvatures = xp.where(abs(curvatures) < noise, noise, curvatures)
    step = -slopes / curvatures
    if not (surely(curvatures[0] > 0) and surely(step @ step < radius * radius)):
        step = _damped_step(curvatures, slopes, radius)
    predicted = -step @ (slopes + 0.5 * curvatures * step)
    step = axes @ step / scale
    if not surely(region.grad.all()):
        # A coordinate that the model does not involve must not move by the others' rounding error.
        unused = (region.grad == 0) & ~region.hessian.any(axis=0)
        step, scale = xp.where(unused, 0.0, step), xp.where(unused, region.scale, scale)
    return region._replace(scale=scale, step=step, predicted=predicted)


def _agreement(region: Region, value: EitherArray, grad: EitherArray) -> Scalar:
    """Return the ratio of the actual reduction in the loss to the predicted reduction."""
    xp, reduction = namespace(grad), region.value - value
    # Near the optimum, rounding hides the reduction. The trapezoid rule on the slopes recovers it.
    by_slopes = -0.5 * ((region.grad + grad) @ region.step) / region.predicted
    small = _SMALL_REDUCTION + LOSS_ROUNDING * xp.abs(value)
    smooth = (
        (region.predicted < small)
        & (xp.abs(reduction) < small)
        & (by_slopes > _GOOD)
        & (by_slopes < _MAX_SLOPE_AGREEMENT)
    )
    return choose(xp.abs(value) < np.inf, choose(smooth, 1.0, reduction / region.predicted), 0.0)


def _next_radius(region: Region, agreement: Scalar) -> Scalar:
    scaled = region.step * region.scale
    return (scaled @ scaled) ** 0.5 * choose(
        agreement > _GOOD, _GOOD_FACTOR, choose(agreement > _FAIR, _FAIR_FACTOR, _POOR_FACTOR)
    )


def _centred(
    region: Region, point: EitherArray, value: EitherArray, grad: EitherArray, hessian: EitherArray
) -> Region:
    """Move the region to a new point. Scales rise with the curvature at once, but fall slowly."""
    xp = namespace(grad)
    first_radius = (1 + xp.abs(value)) ** 0.5
    scale = xp.maximum(xp.sqrt(abs(hessian.diagonal())), abs(grad) / first_radius)
    scale = xp.maximum(scale, _SCALE_DECAY * region.scale)
    radius = choose(region.value < np.inf, region.radius, first_radius)
    return Region(point, value, grad, hessian, scale, radius, region.step, region.predicted)


def advance(
    region: Region,
    value: EitherArray,
    grad: EitherArray,
    hessian: EitherArray,
    limits: EitherArray | float,
) -> Region:
    """Accept or reject the proposed step, given the derivatives at its end, and propose the next.

    It takes NumPy or JAX arrays. Each call needs only one evaluation of the loss, so a compiled
    loop contains only one copy of the model.
    """
    xp = namespace(grad)
    finite = xp.abs(value) + xp.abs(grad).max() + xp.abs(hessian).max() < np.inf
    agreement = choose(
        finite, choose(region.value < np.inf, _agreement(region, value, grad), 1.0), 0.0
    )
    region = region._replace(radius=_next_radius(region, agreement))
    moved = _centred(region, region.point + region.step, value, grad, hessian)
    return propose(choose(agreement > _ACCEPTABLE, moved, region), limits)


class TrustRegionState(NamedTuple):
    """What `trust_region` carries between updates."""

    scale: EitherArray
    radius: Array


class TrustRegion(optax.GradientTransformationExtraArgs):
    """The type of `trust_region()`, by which the driver knows to step with `advance`."""


def _init(params: PyTree) -> TrustRegionState:
    point, _ = ravel_pytree(params)
    return TrustRegionState(jnp.zeros_like(point), jnp.zeros((), point.dtype))


def _accepted_keywords(
    function: Callable[..., Array], extra: dict[str, object]
) -> dict[str, object]:
    """Select the keywords that `function` accepts, since `optax.chain` passes on all of them."""
    parameters = list(inspect.signature(function).parameters.values())[1:]
    if any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters):
        return {name: item for name, item in extra.items() if name not in ("value", "grad")}
    return {
        parameter.name: extra[parameter.name] for parameter in parameters if parameter.name in extra
    }


def _update(
    updates: PyTree,
    state: TrustRegionState,
    params: PyTree,
    *,
    value_fn: Callable[..., Array],
    **extra: object,
) -> tuple[PyTree, TrustRegionState]:
    point, unravel = ravel_pytree(params)
    keywords = _accepted_keywords(value_fn, extra)

    def loss(x: Array) -> Array:
        return value_fn(unravel(x), **keywords)

    value, grad = jax.value_and_grad(loss)(point)
    zero = jnp.zeros_like(value)
    # A radius of 0 means a fresh start, for which an infinite loss makes `_centred` choose one.
    known = jnp.where(state.radius > 0, value, jnp.inf)
    hessian = jax.hessian(loss)(point)
    region = Region(point, known, grad, hessian, state.scale, state.radius, point * 0, zero)
    region = _centred(region, point, value, grad, hessian)

    def attempt(carry: tuple[Region, Array, Array]) -> tuple[Region, Array, Array]:
        region = propose(carry[0], jnp.inf)
        agreement = _agreement(region, *jax.value_and_grad(loss)(point + region.step))
        region = region._replace(radius=_next_radius(region, agreement))
        return region, jnp.asarray(agreement > _ACCEPTABLE), carry[2] + 1

    region, accepted, _ = jax.lax.while_loop(
        lambda carry: ~carry[1] & (carry[2] < _MAX_TRIALS),
        attempt,
        (region, jnp.array(False), jnp.array(0)),
    )
    step = jnp.where(accepted, region.step, 0.0)
    return unravel(step), TrustRegionState(region.scale, jnp.where(accepted, region.radius, 0.0))


def trust_region() -> optax.GradientTransformationExtraArgs:
    """pmle's default optimiser: Newton's method inside a trust region, with nothing to tune.

    Each step minimises the quadratic model of the loss within a radius, measured in units of each
    coordinate's own curvature, so the parameters' scales do not matter. It follows negative
    curvature away from saddles, and shrinks the radius when the loss is NaN or falls too little.

    It takes no arguments. Pass it as `optimizer=` to have `pmle.fit` form the Hessian however many
    parameters there are, or use it by itself like any other optax optimiser.

    Returns:
        An optax transformation that minimises. Its `update` needs `value_fn`, like `optax.lbfgs`.

    >>> import jax, jax.numpy as jnp, optax, pmle
    >>> def loss(x):
    ...     return jnp.sum((x - 0.5) ** 2)
    >>> optimizer, x = pmle.trust_region(), jnp.zeros(2)
    >>> updates, _ = optimizer.update(jax.grad(loss)(x), optimizer.init(x), x, value_fn=loss)
    >>> print(optax.apply_updates(x, updates).round(5))
    [0.5 0.5]
    """
    return TrustRegion(_init, _update)
