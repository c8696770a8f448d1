"""Why a climb stops while there is still a slope: a collapse, a wall, or a kink."""

import numpy as np
from scipy.optimize import minimize

from pmle.optimize import nonsmooth
from pmle.optimize.driver import Driver, Point
from pmle.optimize.objective import Objective
from pmle.params.layout import Layout
from pmle.verdict.scales import CLIFF

_FLOAT_LIMIT = 4e-15
_MOST_TANGLED = 12
_STEPS = 300
_ASIDE = 0.1
"""A move in widths that leaves a kink well behind, yet stays by the same maximum."""
_NEAREST = 1e-16
"""A gap to an edge, in widths, that counts as none. At 0, floats would resolve gaps of 1e-308."""
_SLIGHT = 1e-3
"""The least gain that counts as an edge comes 100 times nearer. A shape of 0.9998 gives as much."""


def moved_by(layout: Layout, z: np.ndarray, coordinates: np.ndarray) -> np.ndarray:
    """The scalars that these coordinates set."""
    changes = layout.derivatives(z, np.eye(layout.size)[:, coordinates])
    return np.union1d(np.flatnonzero(changes.any(axis=1)), layout.owners[coordinates])


def at_float_limits(layout: Layout, point: Point, widths: np.ndarray) -> np.ndarray:
    """The coordinates that have reached the limits of floating point."""
    changes = np.abs(layout.derivatives(point.z, np.diag(widths)))[
        layout.owners, range(layout.size)
    ]
    unresolved = changes < _FLOAT_LIMIT * np.abs(layout.values(point.z)[layout.owners])
    extreme = layout.curved & ((np.abs(point.z) > 100) | (widths < 1e-7))
    return unresolved | extreme | (np.abs(point.grad) > 1e60)


def _steady(losses: list[float], least: float = 0.05) -> bool:
    """Whether equal steps back each cost about the same, and more than `least`."""
    costs = np.diff(losses)
    return bool(np.isfinite(costs).all() and costs.min() > max(least, costs.max() / 2))


def _singular_edge(objective: Objective, point: Point, i: int, width: float) -> bool:
    """Whether the support ends just ahead in a coordinate, with a density that is infinite there.

    The objective then gains the same for each factor by which the gap to the edge shrinks.
    """

    def loss(back: float) -> float:
        z = point.z.copy()
        z[i] += np.sign(point.grad[i]) * back
        return objective.value(z)

    finest = np.spacing(abs(point.z[i]))
    gap = 1e3 * max(width, finest)
    if loss(-gap) < np.inf:
        return False
    while gap > max(finest, _NEAREST * width) and loss(-gap / 10) == np.inf:
        gap /= 10
    return _steady([loss(times * max(gap, finest)) for times in (1e1, 1e3, 1e5)], _SLIGHT)


def collapse(driver: Driver, point: Point, widths: np.ndarray, *, stuck: bool) -> np.ndarray | None:
    """The scalars in which the objective grows without limit, if it does.

    It does if it gains steadily for each factor e in some parameter, right up to where floats run
    out or, if `stuck`, up to where nothing else explains the stall.
    """
    layout, z = driver.layout, point.z
    huge = (np.abs(z) > 1e30) & (np.abs(point.grad * z) > 1e-3)
    if huge.any() or point.value < -1e60:
        return layout.owners[huge if huge.any() else np.abs(z) == np.abs(z).max()]
    for i in np.flatnonzero(np.abs(point.grad) * widths > 1e-3):
        if _singular_edge(driver.objective, point, int(i), widths[i]):
            return layout.owners[[i]]
    exhausted = at_float_limits(layout, point, widths)
    if not (exhausted.any() or stuck):
        return None
    distances = np.where(layout.curved, np.abs(z), 0.0)
    for i in np.argsort(-distances)[: min(6, np.count_nonzero(distances > 3))]:
        others, path = np.delete(np.eye(len(z)), i, axis=1), [point]
        for _ in range(5 if exhausted.any() else 3):  # rounding spoils the first steps back
            start = path[-1].z - 2 * np.sign(z[i]) * np.eye(len(z))[i]
            path.append(_rejoin(driver, path, start, others))
        losses = [step.value for step in path]
        if _steady(losses[-3:]) and (
            exhausted.any() or losses[1] - losses[0] > 0.9 * (losses[2] - losses[1])
        ):
            with np.errstate(invalid="ignore"):
                moves = np.abs(layout.links(path[-1].z) - layout.links(path[-2].z))
            bounded = np.isfinite(layout.low) | np.isfinite(layout.high)
            return np.union1d(
                np.flatnonzero(bounded & layout.free & (moves > 0.5)), layout.owners[[i]]
            )
    return None


def _rejoin(driver: Driver, path: list[Point], start: np.ndarray, others: np.ndarray) -> Point:
    """The best point with one coordinate held, or the start itself if it has no derivatives."""
    point = driver.newton(start, _STEPS, others)
    return (
        point
        if point.value < np.inf
        else path[-1]._replace(z=start, value=driver.objective.value(start))
    )


def walls(objective: Objective, point: Point, widths: np.ndarray) -> np.ndarray:
    """For each coordinate, the side (-1 or 1) on which the objective ends abruptly, or 0."""
    sides = np.zeros(objective.size)
    for i, width in enumerate(widths):
        for side in (-1, 1):
            z = point.z.copy()
            z[i] += side * max(1e-7 * width, 4 * np.spacing(abs(z[i])))
            if objective.value(z) > point.value + CLIFF:
                sides[i] = side
    # A wall that nothing presses against does not hold the maximum there.
    return sides * np.any(sides * point.grad * widths < -1e-6)


def follow_walls(
    driver: Driver, point: Point, widths: np.ndarray, sides: np.ndarray
) -> tuple[np.ndarray, bool]:
    """Climb along the walls. Returns the new point, and whether standing still proves a maximum."""
    objective, z, held = driver.objective, point.z, sides != 0
    unit = np.eye(len(z))
    pressed = sides * point.grad < 0
    z = driver.newton(z, _STEPS, unit[:, ~pressed]).z
    # If stepping back from one wall frees another coordinate, that wall is oblique.
    blocked = np.flatnonzero(held)
    tangled = any(
        objective.value(z + (1e-6 * sides[j] * unit[j] - 1e-3 * sides[i] * unit[i]) * widths)
        < point.value + 0.01
        for i in blocked
        for j in blocked[blocked != i]
    )
    if not tangled and (pressed == held).all():
        return z, True
    if len(z) > _MOST_TANGLED:
        return z, False
    rng = np.random.default_rng(0)
    for size in (1.0, 0.1, 1.0, 0.01, 1e-4):
        corners = size * np.vstack(
            [np.zeros(len(z)), np.linalg.qr(rng.standard_normal(unit.shape))[0]]
        )
        found = minimize(
            lambda u, z=z: min(objective.value(z + u * widths), 1e300),
            corners[0],
            method="Nelder-Mead",
            options={
                "initial_simplex": corners,
                "xatol": 1e-10,
                "fatol": 1e-11,
                "maxfev": 800 * len(z),
            },
        )
        z = z + found.x * widths
    return z, True


def _scaled(objective: Objective, z: np.ndarray, basis: np.ndarray) -> nonsmooth.ValueAndGrad:
    def slope(u: np.ndarray) -> tuple[float, np.ndarray]:
        level, grad = objective.value_and_grad(z + basis @ u)
        return level, grad @ basis

    return slope


def follow_kinks(
    objective: Objective, z: np.ndarray, widths: np.ndarray, *, aside: bool
) -> np.ndarray:
    """Climb on without assuming that the objective is smooth, from z or from a little aside.

    Exactly on a kink the gradient need not lead uphill, so a climb from there may never begin.
    """
    start = z + aside * _ASIDE * widths * np.random.default_rng(0).standard_normal(len(z))
    if objective.value(start) == np.inf:
        return z
    end = start + widths * nonsmooth.bfgs(_scaled(objective, start, np.diag(widths)), len(z))
    return end if objective.value(end) <= objective.value(z) else z


def kinks(
    objective: Objective, point: Point, widths: np.ndarray
) -> tuple[np.ndarray, np.ndarray] | None:
    """If the point is a maximum at a kink: its coordinates, and any level directions among them."""
    z, size = point.z, len(point.z)
    radius = max(
        1e-8, 1e3 * float(np.max(np.spacing(np.abs(z)) / widths)), 1e-13 * abs(point.value)
    )
    grads, _ = nonsmooth.sample_gradients(_scaled(objective, z, np.diag(widths)), size, radius)
    touched = np.ptp(grads, axis=0) > 1e-3
    if radius > 1e-4 or not touched.any():
        return None
    basis = np.diag(widths)[:, touched]
    grads, length = nonsmooth.sample_gradients(_scaled(objective, z, basis), basis.shape[1], radius)
    if not length < 1e-4:
        return None
    _, spread, axes = np.linalg.svd(grads - grads.mean(axis=0), full_matrices=False)
    along = (basis @ axes[spread < 1e-4].T).T
    level = [
        v for v in along if min(objective.value(z + v), objective.value(z - v)) < point.value + 1e-6
    ]
    return touched, np.reshape(level, (-1, size)).T
