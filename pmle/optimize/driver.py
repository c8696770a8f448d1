"""The one loop that minimises a loss. A stepper gives the steps, and the driver does the rest.

On a CPU, Newton and BFGS steps run in NumPy: compiling them would take longer than most whole fits.
On an accelerator, in a batch, or with a user's optimiser, the loop is compiled. It then returns to
Python a few times a second, for the progress bar and Ctrl-C, which never changes the result.
"""

import time
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from pmle.optimize.objective import TINY, Loss, Objective
from pmle.optimize.progress import Progress
from pmle.optimize.steps import Frame, Newton, QuasiNewton, RidgePenalty, State, Stepper
from pmle.optimize.trust_region import Region

MAX_LOG_STEP = 5.0
"""How far a log or logit may move in a step. A longer one can land where the gradient is 0."""
_UNLIMITED = 1e200
"""A step limit above this belongs to a direction that moves no log or logit."""
_BFGS_STEPS, _BFGS_STEPS_PER_COORDINATE = 31, 2
"""BFGS learns about one direction of the Hessian a step, so its budget grows with the dimension."""

LONGEST_LOOP = 128
"""The most steps in one call of a compiled loop, which fixes the length of its array of losses."""
_LOOP_SECONDS = 0.2
"""One call of a compiled loop aims to take this long, so that Ctrl-C is answered promptly."""
_FIRST_LOOP_WORK = 2e6
"""About how many operations the first call of a loop may take, before any has been timed."""
_MOST_HESSIAN_COLUMNS = 500
"""The estimate of a step's work counts at most this many, since larger models form no Hessian."""
_LOOP_GROWTH = 4
"""A call takes at most this many times the steps of the last, since short timings are noisy."""

_STEPS_BETWEEN_CHECKS = 100
"""After each run of this many Newton steps, the driver checks that they are still worth taking."""
_SLOW_SHARE = 0.02
"""A climb that gains less than this share of what its gradient predicts is stuck at a kink."""
_NARROW = 1e8
"""A valley is too narrow to follow once the limit on one step is this many times its width."""
_NARROW_GAIN = 10.0
"""In nats. A climb that still gains this much between checks goes on, however narrow its valley."""

_NEWTON = Newton()


def take_steps(
    loss: Loss, stepper: Stepper[State], state: State, frame: Frame, most: Array
) -> tuple[State, Array]:
    """Take up to `most` steps in a JAX loop.

    Returns the state and the vector [steps taken, whether it stopped, each loss]. These share one
    array because each array that comes back from an accelerator costs a transfer.
    """

    def step(carry: tuple[State, int, ArrayLike, Array]) -> tuple[State, int, ArrayLike, Array]:
        state, count, _, trace = carry
        state, value, stop = stepper.step(loss, state, frame)
        return state, count + 1, stop, trace.at[count].set(value)

    start: tuple[State, int, ArrayLike, Array] = state, 0, False, jnp.zeros(LONGEST_LOOP)
    state, count, stop, trace = jax.lax.while_loop(
        lambda carry: (carry[1] < most) & jnp.logical_not(carry[2]), step, start
    )
    return state, jnp.concatenate([jnp.array([count, stop], float), trace])


def step_limits(curved: np.ndarray, basis: np.ndarray) -> np.ndarray:
    """How far one step may go along each column of the basis. `curved` marks logs and logits."""
    return MAX_LOG_STEP / np.abs(basis[..., curved, :]).max(axis=-2, initial=TINY)


def _is_creeping(region: Region, losses: list[float], limits: np.ndarray) -> bool:
    """Whether recent steps have only crept along a kink, or along a valley that is too narrow."""
    gain, scale = losses[len(losses) // 2] - losses[-1], np.asarray(region.scale)
    with np.errstate(all="ignore"):
        predicted = np.sum((np.asarray(region.grad) / scale) ** 2) / 2
        narrow = np.any((limits < _UNLIMITED) & (scale * limits > _NARROW))
    return bool(gain < _SLOW_SHARE * predicted or (narrow and gain < _NARROW_GAIN))


class Point(NamedTuple):
    """Where a climb ended. The gradient and the Hessian are in the basis of that climb."""

    z: np.ndarray
    value: float
    grad: np.ndarray
    hessian: np.ndarray
    trace: tuple[float, ...] = ()
    """The loss at the start and after each step."""
    stopped: bool = True
    """Whether the climb stopped by itself, before its steps ran out."""


class Recorder(Protocol):
    """A record of each run of steps, from which an interrupted search can resume."""

    def begin(
        self, name: str, state: State, frame: Frame, steps: int
    ) -> tuple[State, list[float], bool]:
        """The state that the next run had reached, its losses so far, and whether it stopped."""

    def record(self, state: State, losses: list[float], stopped: bool) -> None:
        """Note how far the current run has come."""


class Driver:
    """The runner of climbs on one objective, with their progress bar and checkpoint."""

    def __init__(
        self,
        objective: Objective,
        progress: Progress | None = None,
        checkpoint: Recorder | None = None,
    ) -> None:
        self.objective, self.progress = objective, progress or Progress(show=False)
        self.layout, self.size, self.checkpoint = objective.layout, objective.size, checkpoint
        columns = min(self.size, _MOST_HESSIAN_COLUMNS)
        work = (objective.cost + self.size) * (1 + columns) + columns**3
        self._loop_steps = int(max(1, min(_FIRST_LOOP_WORK // (work + 1), LONGEST_LOOP)))

    def run(
        self, stepper: Stepper[State], state: State, frame: Frame, steps: int
    ) -> tuple[State, list[float], bool]:
        """Take up to `steps` steps. Returns the state, the losses, and whether it stopped early.

        A stepper's first step only evaluates the start, so n moves take n + 1 steps.
        """
        objective, checkpoint, stopped = self.objective, self.checkpoint, False
        trace: list[float] = []
        if checkpoint is not None:
            # A run that was recorded in other units must not be taken for this one.
            units = "" if objective.unit == 1 else f" in units of {objective.unit:.8g} "
            name = stepper.saved_name + units
            state, trace, stopped = checkpoint.begin(name, state, frame, steps)
        while len(trace) < steps and not stopped:
            if stepper.steps_on_host(objective):
                with np.errstate(all="ignore"):
                    state, value, stop = stepper.step(objective, state, frame)
                losses, stopped = [float(value)], bool(stop)
            else:
                state, losses, stopped = self._loop(stepper, state, frame, steps - len(trace))
            trace += losses
            if checkpoint is not None:
                checkpoint.record(state, trace, stopped)
            self.progress.update(len(losses), -trace[-1] * objective.unit)
        return state, trace, bool(stopped)

    def _loop(
        self, stepper: Stepper[State], state: State, frame: Frame, steps: int
    ) -> tuple[State, list[float], bool]:
        """Take as many of the steps as fit in about `_LOOP_SECONDS`, in one compiled loop."""
        compiled, began = self.objective.compiled(take_steps, stepper), time.perf_counter()
        state, report = compiled(state, frame, np.int64(min(self._loop_steps, steps)))
        count, stopped, *losses = np.asarray(report).tolist()
        affordable = _LOOP_SECONDS * count / (time.perf_counter() - began)
        longest = min(_LOOP_GROWTH * self._loop_steps, LONGEST_LOOP)
        self._loop_steps = int(max(1, min(affordable, longest)))
        return state, losses[: int(count)], bool(stopped)

    def padded(self, array: np.ndarray) -> np.ndarray:
        """The array padded with zeros to `size` on each axis, so that one compiled shape serves."""
        result = np.zeros((self.size,) * array.ndim)
        result[tuple(map(slice, array.shape))] = array
        return result

    def newton(
        self,
        z: np.ndarray,
        steps: int,
        basis: np.ndarray | None = None,
        penalty: RidgePenalty | None = None,
        stepper: Newton = _NEWTON,
    ) -> Point:
        """Climb from z by trust-region Newton steps, within the span of `basis` if one is given."""
        basis = np.eye(self.size) if basis is None else basis
        root, centre = penalty or (np.zeros((0, 0)), np.zeros(0))
        square, count = self.padded(basis), basis.shape[1]
        limits = step_limits(self.layout.is_log_scale, square)
        frame = Frame(z, square, limits, RidgePenalty(self.padded(root), self.padded(centre)))
        region, stopped = Newton.start(self.size), False
        trace: list[float] = []
        while not stopped and len(trace) <= steps:
            most = min(_STEPS_BETWEEN_CHECKS, steps + 1 - len(trace))
            region, losses, stopped = self.run(stepper, region, frame, most)
            trace += losses
            if not stopped and len(losses) == _STEPS_BETWEEN_CHECKS:
                stopped = _is_creeping(region, losses, limits)
        end, grad = frame.position(np.asarray(region.point)), np.asarray(region.grad)[:count]
        hessian = np.asarray(region.hessian)[:count, :count]
        return Point(end, trace[-1], grad, hessian / 2 + hessian.T / 2, tuple(trace), stopped)

    def bfgs(self, z: np.ndarray, root: np.ndarray) -> tuple[np.ndarray, list[float]]:
        """Climb from z by BFGS, where root root' is near the inverse Hessian.

        Returns the last point and the losses.
        """
        frame = Frame(z, root, step_limits(self.layout.is_log_scale, root))
        steps = _BFGS_STEPS + _BFGS_STEPS_PER_COORDINATE * self.size
        state, trace, _ = self.run(QuasiNewton(), QuasiNewton.start(self.size), frame, steps)
        return frame.position(np.asarray(state.point)), trace

    def evaluate(self, z: np.ndarray, basis: np.ndarray | None = None) -> Point:
        """The loss and its first two derivatives at z, along `basis`."""
        return self.newton(z, 0, basis)
