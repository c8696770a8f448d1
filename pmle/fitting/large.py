"""Models whose Hessian is too large to form: L-BFGS, and a verdict from Hessian-vector products."""

import functools
from typing import Any, NamedTuple

import numpy as np
import optax

from pmle.errors import ModelError
from pmle.fitting import counting
from pmle.fitting.driver import REACH, Driver, Point
from pmle.fitting.objective import Objective
from pmle.fitting.quadratic import FLAT, MARGIN, NEGLIGIBLE, PROBES, TOLERANCE, principal
from pmle.fitting.steppers import Frame, Transformation
from pmle.fitting.verdict import Verdict, finding, unfinished
from pmle.fitting.walking import walk

LARGEST_DENSE = 500
"""The most free coordinates for which a fit forms the Hessian."""
LARGEST_COVARIANCE = 10_000
_MOST_PRODUCTS = 1000
_UNRESOLVED = 1e-10
"""A scaled curvature below this is beyond conjugate gradients until its direction is stretched."""
_MOST_STRETCHES = 24
"""A faint direction takes one or two, and each costs a solve."""
_NUDGE = 1e-7
"""A relative move, which gives a curved ridge a scaled curvature far above `_UNRESOLVED`."""
_RUNNING = 1e-3
"""A last Newton step above this share of a value shows that the value has not settled."""
_COLUMNS = 32
"""How many products are taken side by side for standard errors, which bounds the memory."""


@functools.cache
def _lbfgs() -> Any:
    return optax.lbfgs(memory_size=20)


class Solution(NamedTuple):
    """Conjugate gradients' solution so far, or a direction that does not curve up."""

    x: np.ndarray
    solved: bool
    failing: np.ndarray | None = None


class Curvature:
    """The Hessian at a point, as products, in coordinates scaled to about unit curvature.

    Scaling each coordinate leaves some combinations of them faint, as for a year and its square.
    The coordinates are then stretched along those too.
    """

    def __init__(self, objective: Objective, z: np.ndarray, scale: np.ndarray) -> None:
        self.objective, self.z, self.scale = objective, z, scale
        self.value, self.grad = objective.slope(z)
        self._stretches: list[tuple[np.ndarray, float]] = []
        self.crowded = False
        """Whether there proved to be too many faint directions to tell if one is flat."""

    def move(self, v: np.ndarray) -> np.ndarray:
        """The move in z that v stands for."""
        for direction, factor in reversed(self._stretches):
            v = v + (factor - 1) * (direction @ v) * direction
        return self.scale * v

    def _slopes(self, grad: np.ndarray) -> np.ndarray:
        """A gradient in z, in these coordinates."""
        v = self.scale * grad
        for direction, factor in self._stretches:
            v = v + (factor - 1) * (direction @ v) * direction
        return v

    def times(self, v: np.ndarray) -> np.ndarray:
        """The scaled Hessian times v."""
        return self._slopes(self.objective.hessian_times(self.z, self.move(v)[:, None])[:, 0])

    def equilibrate(self, rounds: int) -> None:
        """Rescale until every row of the Hessian has about length 1, judged by random products."""
        rng, active = np.random.default_rng(0), self.scale > 0
        for _ in range(rounds):
            rows = np.sqrt(
                np.mean(
                    [self.times(rng.choice([-1.0, 1.0], len(self.z))) ** 2 for _ in range(4)],
                    axis=0,
                )
            )
            self.scale = self.scale / np.sqrt(
                np.where(active & (rows > 1e-150) & (rows < np.inf), rows, 1.0)
            )

    def solve(self, target: np.ndarray, tolerance: float, most: int = _MOST_PRODUCTS) -> Solution:
        """Conjugate gradients. Unlike a library's, this reports where the curvature fails."""
        x, residual, direction = np.zeros_like(target), target.copy(), target.copy()
        size = goal = residual @ residual
        for _ in range(most):
            if size <= tolerance**2 * goal:
                return Solution(x, True)
            product = self.times(direction)
            bend = direction @ product
            plain = self.move(direction) / self.scale
            if not bend > max(_UNRESOLVED * (direction @ direction), FLAT * (plain @ plain)):
                return Solution(x, False, direction / np.linalg.norm(direction))
            x, residual = x + size / bend * direction, residual - size / bend * product
            size, before = residual @ residual, size
            direction = residual + size / before * direction
        return Solution(x, False)

    @functools.cached_property
    def failing_direction(self) -> np.ndarray | None:
        """A move that does not curve up, if solving for a random target meets one.

        A direction that curves up faintly is stretched, and the solve begins again. If it is the
        near miss of a flat one, the next solve comes nearer to that, until no curvature is left.
        """
        rng = np.random.default_rng(1)  # an old target is orthogonal to what it left unfound
        while (direction := self.solve(rng.standard_normal(len(self.z)), 1e-4).failing) is not None:
            move, bend = self.move(direction), direction @ self.times(direction)
            length = np.linalg.norm(move / self.scale)
            self.crowded = len(self._stretches) == _MOST_STRETCHES
            if self.crowded or not (bend > FLAT * length**2 and self.lasts(move, bend)):
                self._stretches = []
                return move / length
            self._stretches.append((direction, 1 / np.sqrt(bend)))
        return None

    def newton(self, most: int = _MOST_PRODUCTS) -> tuple[np.ndarray, float, Solution]:
        """The Newton step, and its length in standard errors."""
        solution = self.solve(-self._slopes(self.grad), 1e-3, most)
        step = self.move(solution.x)
        return step, float(np.sqrt(max(-self.grad @ step, 0.0))), solution

    def finds_faint(self) -> bool:
        """Look for faint directions, which a Newton step misses. Whether there are new ones."""
        known = len(self._stretches)
        return self.failing_direction is None and len(self._stretches) > known

    def lasts(self, move: np.ndarray, bend: float) -> bool:
        """Whether a faint curvature along a move is still there after a nudge of the point.

        Rounding error is not. Nor is the curvature along a curved ridge, which is proportional to
        the distance from its crest.
        """
        sizes = np.maximum(np.abs(self.z), self.objective.layout.curved)
        nudge = np.minimum(_NUDGE * sizes, NEGLIGIBLE * self.scale)
        nudge *= np.random.default_rng(2).standard_normal(len(nudge))
        return all(
            abs(move @ self.objective.hessian_times(z, move[:, None])[:, 0] / bend - 1) < TOLERANCE
            for z in (self.z + nudge, self.z - nudge)
        )


def _along(
    objective: Objective, z: np.ndarray, value: float, move: np.ndarray
) -> np.ndarray | None:
    """The first point that is no worse, on halving the move."""
    move = move / max(1.0, np.abs(move[objective.layout.curved]).max(initial=0) / REACH)
    for length in 0.5 ** np.arange(20):
        level, grad = objective.slope(z + length * move)
        if level <= value + 1e-14 * abs(value) and np.isfinite(grad).all():
            return z + length * move
    return None


def fit_large(
    driver: Driver, z: np.ndarray, optimizer: Transformation | None, steps: int
) -> tuple[Verdict, Point]:
    """Climb and judge. By default L-BFGS does the distance, and Newton steps the last of it."""
    objective, size = driver.objective, driver.size
    z, trace = (z, []) if optimizer is not None else counting.improve(driver, z, steps)
    local = Curvature(objective, z, np.ones(size))

    def visit(z: np.ndarray, rounds: int) -> Curvature:
        local_ = Curvature(objective, z, local.scale)
        local_.equilibrate(rounds)
        return local_

    if optimizer is not None:

        def distance(z: np.ndarray) -> float:
            _, left, solution = visit(z, 3).newton(50)
            return left if solution.solved else np.inf

        z, trace, _ = walk(driver, optimizer, z, steps, distance)
    local, stepper, length, idle = visit(z, 4), Transformation(_lbfgs()), 25, 0
    while optimizer is None and len(trace) <= steps and idle < 3:
        step, left, solution = local.newton(max(50, length))
        onward = None
        if (idle or _at_rest(local, left, solution)) and local.finds_faint():
            step, left, solution = local.newton()
        if solution.solved and left < 1e-6:
            if (way := _saddle(local)) is None:
                break
            onward = _along(objective, local.z, local.value, way)
        elif solution.failing is None and (solution.solved or left < 1):
            onward = _along(objective, local.z, local.value, step)
        if onward is None or not solution.solved:
            frame = Frame(local.z if onward is None else onward, local.scale)
            state, losses, _ = driver.run(
                stepper,
                stepper.start(np.zeros(size)),
                frame,
                min(length, steps + 1 - len(trace)) + 1,
            )
            onward, length = (
                frame.position(np.asarray(state.best_point)),
                min(2 * length, _MOST_PRODUCTS),
            )
            trace += losses[1:-1]
        before, local = local.value, visit(onward, 1)
        idle = idle + 1 if local.value > before - 1e-15 * abs(before) - 1e-13 else 0
        trace.append(local.value)
        driver.progress.update(1, -local.value)
    point = Point(
        local.z, local.value, local.grad, np.zeros((0, 0)), tuple(trace), len(trace) <= steps
    )
    with np.errstate(all="ignore"):
        return _judge(local, "stall" if point.stopped else "steps"), point


def _at_rest(local: Curvature, left: float, solution: Solution) -> bool:
    """Whether conjugate gradients find no way on, or stop at a direction with little curvature."""
    if solution.failing is None:
        return solution.solved and left < 1e-6
    return bool(solution.failing @ local.times(solution.failing) > 0)


def _saddle(local: Curvature) -> np.ndarray | None:
    """A move that improves the objective from a stationary point, if one is found."""
    if (move := local.failing_direction) is None:
        return None
    return move if move @ local.objective.hessian_times(local.z, move[:, None]) < -1e-6 else None


def _judge(local: Curvature, cause: str) -> Verdict:
    objective, z = local.objective, local.z
    layout = objective.layout
    step, left, solution = local.newton()
    if (left <= NEGLIGIBLE or solution.failing is not None) and local.finds_faint():
        step, left, solution = local.newton()
    flat_only = solution.failing is not None and np.linalg.norm(local.scale * local.grad) < 1e-5
    if not (solution.solved or flat_only) or left > NEGLIGIBLE or _saddle(local) is not None:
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

    def predicted(times: float) -> bool:
        change = local.objective.slope(local.z + times * step)[1] - local.grad
        return bool(abs(change @ step / (times * left**2) - 1) < TOLERANCE)

    return any(predicted(t) and predicted(-t) for t in (max(p / left, MARGIN) for p in PROBES))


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
    for k in np.flatnonzero(firm & (curvatures < _UNRESOLVED)):
        move = np.zeros(size)
        move[free] = scale * axes[:, k]
        firm[k] = Curvature(objective, z, widths).lasts(move, curvatures[k])
    root = np.zeros((size, np.count_nonzero(firm)))
    root[~held] = scale[:, None] * axes[:, firm] / np.sqrt(curvatures[firm])
    # A coordinate that takes part in a direction without curvature has no finite error.
    root[free[(axes[:, ~firm] ** 2).sum(axis=1) > 1e-8]] = np.nan
    return root
