"""The verdict and the standard errors of a model whose Hessian is too large to form.

The verdict rests on one Newton step. Towards an optimum at a bound or at infinity that step stays
long, while the gain that it predicts fades. Kinks, collapses and edges of the support are not told
apart at this size.
"""

import numpy as np

from pmle.errors import ModelError
from pmle.optimize.objective import LOSS_ROUNDING, TINY, Objective
from pmle.verdict.findings import Cause, Verdict, findings_from, unfinished
from pmle.verdict.hessian_free import FAINT, HessianOperator, hessian_times
from pmle.verdict.regular import (
    FLAT,
    NEGLIGIBLE,
    PROBE_MARGIN,
    Quadratic,
    is_quadratic,
    principal_axes,
)

_STATIONARY = 1e-5
"""A scaled gradient shorter than this counts as zero, where a flat direction stops CG short."""
_LONG_LOG_STEP = 0.2
"""A last Newton step beyond this in a log or logit is heading for a bound. There it is about 1."""
_LONG_RELATIVE_STEP = 1e-3
"""A last Newton step above this share of a value shows that the value has not settled."""
_SHORTEST_STEP = 1e-12
"""In standard errors. A shorter Newton step is rounding error, and has no direction to test."""
_INVOLVED = 1e-3
"""A flat direction names the coordinates that it moves by more than this share of the most."""
_LARGEST_COVARIANCE = 10_000
"""The most coordinates for standard errors. A Hessian of this order takes 800 MB."""
_COLUMNS = 32
"""How many products are taken side by side for standard errors, which bounds the memory."""
_FLAT_SHARE = 1e-8
"""A coordinate with more than this share of its square in flat directions has no finite error."""


def large_verdict(hessian: HessianOperator, cause: Cause) -> Verdict:
    """The verdict on the operator's point. If that is no maximum, `cause` says why."""
    objective, layout, z = hessian.objective, hessian.objective.layout, hessian.z
    step, decrement, cg = hessian.newton_step()
    if (decrement <= NEGLIGIBLE or cg.breakdown is not None) and hessian.correct_for_faint():
        step, decrement, cg = hessian.newton_step()
    stationary = np.linalg.norm(hessian.scale * hessian.grad) < _STATIONARY
    if (
        not (cg.converged or (cg.breakdown is not None and stationary))
        or decrement > NEGLIGIBLE
        or hessian.saddle_direction() is not None
        or hessian.inconclusive
    ):
        return unfinished(layout, z, hessian.value, cause)

    bounded = np.isfinite(layout.low) | np.isfinite(layout.high)
    highest = hessian.value + LOSS_ROUNDING * abs(hessian.value)
    links = layout.links(z)
    move = np.nan_to_num(np.where(layout.free, layout.links(z + step) - links, 0.0))
    sides = np.sign(move) * (bounded & (np.abs(move) > _LONG_LOG_STEP))
    drifting = np.isin(layout.scalar_of, np.flatnonzero(sides))
    drifting |= layout.is_log_scale & (np.abs(step) > _LONG_LOG_STEP)
    if not _is_quadratic_along(hessian, np.where(drifting, 0.0, step)):
        relative = np.where(bounded, 0.0, np.abs(move) / (np.abs(links) + TINY))
        farther = objective.value(z + PROBE_MARGIN * step)
        if relative.max() <= _LONG_RELATIVE_STEP and farther <= highest:
            # Values that are large for another reason, such as a year's effect, hide a divergence.
            relative /= relative.max()
        sides += np.sign(move) * (relative > _LONG_RELATIVE_STEP)
        if not sides.any():
            return unfinished(layout, z, hessian.value, cause)
    finite = np.isfinite(np.where(sides > 0, layout.high, layout.low))
    masks = {Cause.AT_BOUND: (sides != 0) & finite, Cause.DIVERGENCE: (sides != 0) & ~finite}
    if (flat := hessian.singular_direction) is not None:
        shares = np.abs(flat) / hessian.scale
        involved = layout.scalar_of[shares > _INVOLVED * shares.max()]
        masks[Cause.FLAT] = np.isin(np.arange(layout.count), involved) & (sides == 0)
    for final in (layout.to_edge(z + step, np.where(finite, sides, 0)), z):
        if (value := objective.value(final)) <= highest:
            break
    return Verdict(final, value, findings_from(layout, masks), None, int(flat is not None))


def _is_quadratic_along(hessian: HessianOperator, step: np.ndarray) -> bool:
    """Whether the curvature along the Newton step holds at many times its length."""
    objective, z = hessian.objective, hessian.z
    length = np.sqrt(max(step @ hessian_times(objective, z, step), 0.0))
    if length < _SHORTEST_STEP:
        return True
    root = step[:, None] / length
    grad = hessian.grad @ root
    local = Quadratic(root, grad, max(length, abs(grad[0])))
    return bool(is_quadratic(objective.value_and_grad, z, hessian.value, local))


def covariance_root(objective: Objective, z: np.ndarray, held: np.ndarray) -> np.ndarray:
    """A matrix R for which R R' is the covariance of z, given the `held` coordinates."""
    size = objective.size
    if size > _LARGEST_COVARIANCE:
        raise ModelError(
            f"standard errors need the whole Hessian, which is formed for up to "
            f"{_LARGEST_COVARIANCE:,} free parameters; this model has {size:,}"
        )
    free = np.flatnonzero(~held)

    def times(columns: np.ndarray) -> np.ndarray:
        """The free coordinates' Hessian times the columns, in batches of one compiled shape."""
        result = np.empty_like(columns)
        for k in range(0, columns.shape[1], _COLUMNS):
            count, batch = min(_COLUMNS, columns.shape[1] - k), np.zeros((size, _COLUMNS))
            batch[free, :count] = columns[:, k : k + count]
            result[:, k : k + count] = objective.hessian_times(z, batch)[free, :count]
        return result

    hessian = times(np.eye(len(free)))
    scale = 1 / np.sqrt(np.abs(np.diagonal(hessian)) + TINY)
    curvatures, axes = principal_axes(
        scale[:, None] * hessian * scale,
        lambda columns: scale[:, None] * times(scale[:, None] * columns),
    )
    curving, widths = curvatures > FLAT, np.zeros(size)
    widths[free] = scale
    for k in np.flatnonzero(curving & (curvatures < FAINT)):
        move = np.zeros(size)
        move[free] = scale * axes[:, k]
        curving[k] = HessianOperator(objective, z, widths).is_real(move, curvatures[k])
    root = np.zeros((size, np.count_nonzero(curving)))
    root[free] = scale[:, None] * axes[:, curving] / np.sqrt(curvatures[curving])
    root[free[(axes[:, ~curving] ** 2).sum(axis=1) > _FLAT_SHARE]] = np.nan
    return root
