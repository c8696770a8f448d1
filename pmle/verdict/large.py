"""The verdict and the standard errors of a model whose Hessian is too large to form."""

import numpy as np

from pmle.errors import ModelError
from pmle.optimize.objective import Objective
from pmle.verdict.findings import Verdict, finding, unfinished
from pmle.verdict.hessian_free import UNRESOLVED, Curvature
from pmle.verdict.regular import FLAT, MARGIN, NEGLIGIBLE, Quadratic, is_quadratic, principal

LARGEST_COVARIANCE = 10_000
_RUNNING = 1e-3
"""A last Newton step above this share of a value shows that the value has not settled."""
_COLUMNS = 32
"""How many products are taken side by side for standard errors, which bounds the memory."""


def judge(local: Curvature, cause: str) -> Verdict:
    """The verdict on a point. If it is no maximum, `cause` says why the climb ended there."""
    objective, z = local.objective, local.z
    layout = objective.layout
    step, left, solution = local.newton()
    if (left <= NEGLIGIBLE or solution.failing is not None) and local.finds_faint():
        step, left, solution = local.newton()
    flat_only = solution.failing is not None and np.linalg.norm(local.scale * local.grad) < 1e-5
    if not (solution.solved or flat_only) or left > NEGLIGIBLE or local.saddle_move() is not None:
        return unfinished(layout, z, local.value, cause)
    if local.crowded:
        return unfinished(layout, z, local.value, cause)

    # Towards an optimum at infinity the Newton step stays long, while the gain it promises fades.
    bounded = np.isfinite(layout.low) | np.isfinite(layout.high)
    before, after = layout.links(z), layout.links(z + step)
    move = np.nan_to_num(np.where(layout.free, after - before, 0.0))
    sides = np.sign(move) * (bounded & (np.abs(move) > 0.2))
    running = np.isin(layout.owners, np.flatnonzero(sides))
    if not _quadratic_along(
        local, np.where(running | (layout.curved & (np.abs(step) > 0.2)), 0.0, step)
    ):
        relative = np.where(bounded, 0.0, np.abs(move) / (np.abs(before) + 1e-300))
        onward = objective.value(z + MARGIN * step)
        if relative.max() <= _RUNNING and onward <= local.value + 1e-14 * abs(local.value):
            # Values that are large for another reason, such as a year's effect, hide the run.
            relative /= relative.max()
        sides += np.sign(move) * (relative > _RUNNING)
        if not sides.any():
            return unfinished(layout, z, local.value, cause)
    finite = np.isfinite(np.where(sides > 0, layout.high, layout.low))
    causes = {"edge": (sides != 0) & finite, "runaway": (sides != 0) & ~finite}
    if (direction := local.failing_direction) is not None:
        shares = np.abs(direction) / local.scale
        causes["flat"] = np.isin(
            np.arange(layout.count), layout.owners[shares > 1e-3 * shares.max()]
        )
        causes["flat"] &= sides == 0
    findings = tuple(
        finding(layout, name, np.flatnonzero(on)) for name, on in causes.items() if on.any()
    )
    for final in (layout.to_edge(z + step, np.where(finite, sides, 0)), z):
        if (value := objective.value(final)) <= local.value + 1e-14 * abs(local.value):
            break
    return Verdict(final, value, findings, None, int(direction is not None))


def _quadratic_along(local: Curvature, step: np.ndarray) -> bool:
    """Whether the curvature along the Newton step holds at many times its length."""
    product = local.objective.hessian_times(local.z, step[:, None])[:, 0]
    left = np.sqrt(max(step @ product, 0.0))
    if left < 1e-12:
        return True
    root = step[:, None] / left
    grad = local.grad @ root
    along = Quadratic(root, grad, max(left, abs(grad[0])))
    return bool(is_quadratic(local.objective.value_and_grad, local.z, local.value, along))


def covariance_root(objective: Objective, z: np.ndarray, held: np.ndarray) -> np.ndarray:
    """Columns whose outer product is the covariance of z, given the `held` coordinates."""
    size = objective.size
    if size > LARGEST_COVARIANCE:
        raise ModelError(
            f"standard errors need the whole Hessian, which is formed for up to "
            f"{LARGEST_COVARIANCE:,} free parameters; this model has {size:,}"
        )
    free = np.flatnonzero(~held)

    def products(columns: np.ndarray) -> np.ndarray:
        result = np.empty_like(columns)
        for k in range(0, columns.shape[1], _COLUMNS):
            own, block = columns[:, k : k + _COLUMNS], np.zeros((size, _COLUMNS))
            block[free, : own.shape[1]] = own
            result[:, k : k + _COLUMNS] = objective.hessian_times(z, block)[free, : own.shape[1]]
        return result

    hessian = products(np.eye(len(free)))
    scale = 1 / np.sqrt(np.abs(np.diagonal(hessian)) + 1e-300)
    curvatures, axes = principal(
        scale[:, None] * hessian * scale,
        lambda own: scale[:, None] * products(scale[:, None] * own),
    )
    firm, widths = curvatures > FLAT, np.zeros(size)
    widths[free] = scale
    for k in np.flatnonzero(firm & (curvatures < UNRESOLVED)):
        move = np.zeros(size)
        move[free] = scale * axes[:, k]
        firm[k] = Curvature(objective, z, widths).lasts(move, curvatures[k])
    root = np.zeros((size, np.count_nonzero(firm)))
    root[~held] = scale[:, None] * axes[:, firm] / np.sqrt(curvatures[firm])
    # A coordinate that takes part in a direction without curvature has no finite error.
    root[free[(axes[:, ~firm] ** 2).sum(axis=1) > 1e-8]] = np.nan
    return root
