"""The climb for a model whose Hessian is too large to form.

By default L-BFGS covers the distance, and truncated Newton steps the last of it.
"""

import functools

import numpy as np
import optax

from pmle.optimize.driver import MAX_LOG_STEP, Driver, Point
from pmle.optimize.objective import Objective
from pmle.optimize.rounds import run_in_rounds
from pmle.optimize.steps import Frame, OptaxStepper
from pmle.verdict.findings import Verdict
from pmle.verdict.hessian_free import MOST_PRODUCTS, Curvature, Solution
from pmle.verdict.large import judge


@functools.cache
def _lbfgs() -> optax.GradientTransformation:
    return optax.lbfgs(memory_size=20)


def _along(
    objective: Objective, z: np.ndarray, value: float, move: np.ndarray
) -> np.ndarray | None:
    """The first point that is no worse, on halving the move."""
    move = move / max(1.0, np.abs(move[objective.layout.curved]).max(initial=0) / MAX_LOG_STEP)
    for length in 0.5 ** np.arange(20):
        level, grad = objective.value_and_grad(z + length * move)
        if level <= value + 1e-14 * abs(value) and np.isfinite(grad).all():
            return z + length * move
    return None


def climb_and_judge(
    driver: Driver, z: np.ndarray, optimizer: OptaxStepper | None, steps: int, trace: list[float]
) -> tuple[Verdict, Point]:
    """Go on from z, which the losses in `trace` led to, and give the verdict on the end."""
    objective, size = driver.objective, driver.size
    local = Curvature(objective, z, np.ones(size))

    def visit(z: np.ndarray, rounds: int) -> Curvature:
        local_ = Curvature(objective, z, local.scale)
        local_.equilibrate(rounds)
        return local_

    if optimizer is not None:

        def distance(z: np.ndarray) -> float:
            _, left, solution = visit(z, 3).newton(50)
            return left if solution.solved else np.inf

        z, trace, _ = run_in_rounds(driver, optimizer, z, steps, distance)
    local, stepper, length, idle = visit(z, 4), OptaxStepper(_lbfgs()), 25, 0
    while optimizer is None and len(trace) <= steps and idle < 3:
        step, left, solution = local.newton(max(50, length))
        onward = None
        if (idle or _at_rest(local, left, solution)) and local.finds_faint():
            step, left, solution = local.newton()
        if solution.solved and left < 1e-6:
            if (way := local.saddle_move()) is None:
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
                min(2 * length, MOST_PRODUCTS),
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
        return judge(local, "stall" if point.stopped else "steps"), point


def _at_rest(local: Curvature, left: float, solution: Solution) -> bool:
    """Whether conjugate gradients find no way on, or stop at a direction with little curvature."""
    if solution.failing is None:
        return solution.solved and left < 1e-6
    return bool(solution.failing @ local.times(solution.failing) > 0)
