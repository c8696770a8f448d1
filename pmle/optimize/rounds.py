"""Climbs with a user's optax transformation, which has no notion of being finished."""

from collections.abc import Callable

import numpy as np

from pmle.optimize.driver import Driver
from pmle.optimize.steps import Frame, OptaxStepper

_IDLE_ROUNDS = 24


def walk(
    driver: Driver,
    stepper: OptaxStepper,
    z: np.ndarray,
    steps: int,
    distance: Callable[[np.ndarray], float],
) -> tuple[np.ndarray, list[float], bool]:
    """Step in rounds until `distance(z)`, in standard errors, is tiny or stops falling.

    A round without progress means that the steps overshoot: the next starts from the best point
    with half the gain. Returns that point, the losses, and False if the steps ran out.
    """
    state, frame = stepper.start(z), Frame.plain(driver.size)
    trace: list[float] = []
    lowest, nearest, idle, length = np.inf, np.inf, 0, stepper.rounds[0]
    while len(trace) <= steps:
        state, losses, stopped = driver.run(
            stepper, state, frame, min(length, steps + 1 - len(trace))
        )
        trace += losses
        z, best = np.asarray(state.best_point), float(state.best_value)
        left = distance(z)
        noise = 1e-15 * abs(best)
        moved = best < lowest - noise or left < 0.9 * nearest
        idle = 0 if moved else idle + 1
        if stopped or left < stepper.close or idle >= (3 if left < 1e-5 else _IDLE_ROUNDS):
            return z, trace, True
        if idle and max(losses) > best + 1e3 * noise:
            state = state._replace(point=z, inner=stepper.start(z).inner, gain=state.gain / 2)
        lowest, nearest, length = (
            min(lowest, best),
            min(nearest, left),
            min(2 * length, stepper.rounds[1]),
        )
    return z, trace, False
