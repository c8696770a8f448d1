"""The climb for a model whose Hessian is too large to form.

By default, runs of L-BFGS cover the distance, and truncated Newton (Newton-CG) steps finish.
"""

import functools

import numpy as np
import optax

from pmle.fitting.search.em import Improved
from pmle.optimize.driver import MAX_LOG_STEP, Driver
from pmle.optimize.objective import LOSS_ROUNDING, Objective
from pmle.optimize.rounds import run_in_rounds
from pmle.optimize.steps import Frame, OptaxStepper
from pmle.verdict.findings import Cause, Verdict
from pmle.verdict.hessian_free import MOST_PRODUCTS, CGResult, HessianOperator
from pmle.verdict.large import large_verdict

_LBFGS_MEMORY = 20
"""How many past steps L-BFGS keeps. Each takes two vectors of the model's size."""
_FIRST_LBFGS_STEPS = 25
"""The length of the first run of L-BFGS. Each later run is twice as long as the last."""
_FEWEST_PRODUCTS = 50
"""CG may take this many Hessian-vector products, or as many as a run of L-BFGS takes steps."""
_FULL_SCALING, _ROUGH_SCALING = 4, 3
"""Rounds of equilibration from scratch, for a climb or verdict and for a mere progress check."""
_SCALE_SLACK = 2.0
"""A scale that is right within this factor is as good as one from equilibration."""
_CONVERGED = 1e-6
"""In standard errors. The climb ends once the Newton decrement is below this."""
_MOST_HALVINGS = 20
"""The line search gives up once the step is down to about a millionth of its length."""
_LEAST_GAIN, _LEAST_RELATIVE_GAIN = 1e-13, 1e-15
"""In nats, and as a share of the loss. An iteration that gains less than their sum is idle."""
_MOST_IDLE = 3
"""After this many idle iterations in a row, the climb is left for the verdict to explain."""


def climb_and_judge(
    driver: Driver, begun: Improved, stepper: OptaxStepper | None, steps: int
) -> tuple[Verdict, tuple[float, ...]]:
    """Climb on from the EM steps, and return the verdict on the end and all the losses.

    With no `stepper`, pmle takes its own steps, and they continue the losses so far.
    """
    objective, ones = driver.objective, np.ones(driver.size)
    z, trace, scale = begun

    def decrement_at(z: np.ndarray) -> float:
        hessian = _equilibrated(objective, z, ones, _ROUGH_SCALING)
        _, decrement, cg = hessian.newton_step(_FEWEST_PRODUCTS)
        return decrement if cg.converged else np.inf

    if stepper is not None:
        z, trace, _ = run_in_rounds(driver, stepper, z, steps, decrement_at)
    hessian = None if scale is None else _if_equilibrated(objective, z, scale)
    hessian = hessian or _equilibrated(objective, z, ones, _FULL_SCALING)
    if stepper is None:
        hessian = _lbfgs_and_newton(driver, hessian, steps, trace)
    cause = Cause.NO_PROGRESS if len(trace) <= steps else Cause.OUT_OF_STEPS
    with np.errstate(all="ignore"):
        return large_verdict(hessian, cause), tuple(trace)


def _lbfgs_and_newton(
    driver: Driver, hessian: HessianOperator, steps: int, trace: list[float]
) -> HessianOperator:
    """Take a Newton step where CG finds one, and otherwise run L-BFGS. Losses go onto `trace`."""
    lbfgs, length, idle = OptaxStepper(_lbfgs()), _FIRST_LBFGS_STEPS, 0
    while len(trace) <= steps and idle < _MOST_IDLE:
        step, decrement, cg = hessian.newton_step(max(_FEWEST_PRODUCTS, length))
        if (idle or _may_miss_faint(hessian, decrement, cg)) and hessian.correct_for_faint():
            step, decrement, cg = hessian.newton_step()
        z = None
        if cg.converged and decrement < _CONVERGED:
            if (escape := hessian.saddle_direction()) is None:
                break
            z = _line_search(hessian, escape)
        elif cg.breakdown is None and (cg.converged or decrement < 1):
            z = _line_search(hessian, step)
        if z is None or not cg.converged:
            frame = Frame(hessian.z if z is None else z, hessian.scale)
            most = min(length, steps + 1 - len(trace)) + 1
            state, losses, _ = driver.run(lbfgs, lbfgs.start(np.zeros(driver.size)), frame, most)
            z, length = frame.position(np.asarray(state.best_point)), min(2 * length, MOST_PRODUCTS)
            trace += losses[1:-1]
        enough = hessian.value - _LEAST_RELATIVE_GAIN * abs(hessian.value) - _LEAST_GAIN
        hessian = _equilibrated(driver.objective, z, hessian.scale, rounds=1)
        idle = idle + 1 if hessian.value > enough else 0
        trace.append(hessian.value)
        driver.progress.update(1, -hessian.value)
    return hessian


@functools.cache
def _lbfgs() -> optax.GradientTransformation:
    """One shared instance, since each new one would compile a new loop."""
    return optax.lbfgs(memory_size=_LBFGS_MEMORY)


def _equilibrated(
    objective: Objective, z: np.ndarray, scale: np.ndarray, rounds: int
) -> HessianOperator:
    hessian = HessianOperator(objective, z, scale)
    hessian.equilibrate(rounds)
    return hessian


def _if_equilibrated(
    objective: Objective, z: np.ndarray, scale: np.ndarray
) -> HessianOperator | None:
    """The Hessian in this scale, unless a round of equilibration finds it much amiss.

    A scale from a formula has none of that round's sampling error, so CG converges sooner in it.
    """
    hessian = _equilibrated(objective, z, scale, rounds=1)
    correction, hessian.scale = hessian.scale / scale, scale
    return hessian if np.abs(np.log(correction)).max() < np.log(_SCALE_SLACK) else None


def _line_search(start: HessianOperator, move: np.ndarray) -> np.ndarray | None:
    """Backtrack along a move, and return the first point that is no worse than the start."""
    objective, highest = start.objective, start.value + LOSS_ROUNDING * abs(start.value)
    move = move / max(
        1.0, np.abs(move[objective.layout.is_log_scale]).max(initial=0) / MAX_LOG_STEP
    )
    for length in 0.5 ** np.arange(_MOST_HALVINGS):
        loss, grad = objective.value_and_grad(z := start.z + length * move)
        if loss <= highest and np.isfinite(grad).all():
            return z
    return None


def _may_miss_faint(hessian: HessianOperator, decrement: float, cg: CGResult) -> bool:
    """Whether CG finds no step left to take, or broke down at a small but positive curvature."""
    if cg.breakdown is None:
        return cg.converged and decrement < _CONVERGED
    return bool(cg.breakdown @ hessian.times(cg.breakdown) > 0)
