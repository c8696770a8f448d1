"""A stopping rule for a user's optax transformation, which has none of its own.

The optimiser runs in rounds that double in length. After each, the Newton decrement says how many
standard errors are left to go. It costs a Hessian, which is why it is not taken at every step.
"""

from collections.abc import Callable

import numpy as np

from pmle.optimize.driver import Driver
from pmle.optimize.steps import Frame, OptaxStepper

_MOST_IDLE_ROUNDS = 24
"""The most rounds in a row without progress. As many halvings leave 1e-7 of the learning rate."""
_NEAR, _MOST_IDLE_ROUNDS_WHEN_NEAR = 1e-5, 3
"""Within this many standard errors of the maximum, a few idle rounds are enough to stop."""
_ROUNDING = 1e-15
"""A gain below this fraction of the loss is in its last digits, and is not progress."""
_NEARER = 0.9
"""A round also makes progress if it cuts the Newton decrement to this fraction of its lowest."""
_OVERSHOOT = 1e3
"""A rise in the loss of this many times its rounding error shows that the steps are too long."""


def run_in_rounds(
    driver: Driver,
    stepper: OptaxStepper,
    z: np.ndarray,
    steps: int,
    decrement_at: Callable[[np.ndarray], float],
) -> tuple[np.ndarray, list[float], bool]:
    """Step from z until the Newton decrement is within the stepper's tolerance, or stops falling.

    If a round overshoots and makes no progress, the next starts from the best point with updates
    of half the size. Returns the best point, the losses, and False if the steps ran out.
    """
    state, frame = stepper.start(z), Frame.plain(driver.size)
    trace: list[float] = []
    lowest, nearest, idle, length = np.inf, np.inf, 0, stepper.first_round
    while len(trace) <= steps:
        most = min(length, steps + 1 - len(trace))
        state, losses, stopped = driver.run(stepper, state, frame, most)
        trace += losses
        z, best = np.asarray(state.best_point), float(state.best_value)
        decrement, rounding = decrement_at(z), _ROUNDING * abs(best)
        idle = 0 if best < lowest - rounding or decrement < _NEARER * nearest else idle + 1
        patience = _MOST_IDLE_ROUNDS_WHEN_NEAR if decrement < _NEAR else _MOST_IDLE_ROUNDS
        if stopped or decrement < stepper.tolerance or idle >= patience:
            return z, trace, True
        if idle and max(losses) > best + _OVERSHOOT * rounding:
            state = state._replace(point=z, inner=stepper.start(z).inner, gain=state.gain / 2)
        lowest, nearest = min(lowest, best), min(nearest, decrement)
        length = min(2 * length, stepper.longest_round)
    return z, trace, False
