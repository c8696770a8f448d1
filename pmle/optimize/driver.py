"""The one loop that climbs an objective. Steppers give steps; the driver owns everything else.

On a CPU, pmle's own steps run in NumPy: compiling them would take longer than most whole fits.
On an accelerator, in a batch, or with a user's optimiser, the loop is compiled. It then returns to
Python a few times a second, for the progress bar and Ctrl-C, which never changes the result.
"""

import time
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pmle.optimize.objective import Loss, Objective
from pmle.optimize.progress import Progress
from pmle.optimize.steps import Frame, Newton, QuasiNewton, State, Stepper
from pmle.optimize.trust_region import Region

LONGEST_LOOP = 128
"""The most steps in one call of a compiled loop, which fixes the length of its trace."""
REACH = 5.0
"""How far a log or logit may move in a step. Beyond lie plateaus with no slope to return by."""
_LOOP_SECONDS = 0.2
_FIRST_LOOP_WORK = 2e6
"""About how many operations the first call of a loop may take, before any has been timed."""
_STEPS_BETWEEN_CHECKS = 100
_SLOW_SHARE = 0.02
"""A climb that gains less than this share of what its slope promises is going nowhere."""
_NARROW = 1e8
"""A valley is too narrow to follow once one step's reach is this many of its widths."""
_NARROW_GAIN = 10.0
"""In nats. A climb that still gains this much between checks goes on, however narrow its valley."""


def take_steps(
    loss: Loss, stepper: Stepper[State], state: State, frame: Frame, most: Array
) -> tuple[State, Array]:
    """Up to `most` steps as a JAX loop. Returns the state, and [steps, stopped, each loss]."""

    def step(carry: tuple[State, int, bool, Array]) -> tuple[State, int, bool, Array]:
        state, count, _, trace = carry
        state, value, stop = stepper.step(loss, state, frame)
        return state, count + 1, stop, trace.at[count].set(value)

    state, count, stop, trace = jax.lax.while_loop(
        lambda carry: (carry[1] < most) & ~carry[2],
        step,
        (state, 0, False, jnp.zeros(LONGEST_LOOP)),
    )
    return state, jnp.concatenate([jnp.array([count, stop], float), trace])


def reach(curved: np.ndarray, basis: np.ndarray) -> np.ndarray:
    """How far along each column of the basis one step may go."""
    return REACH / np.abs(basis[..., curved, :]).max(axis=-2, initial=1e-300)


def _goes_nowhere(region: Region, losses: list[float], frame: Frame) -> bool:
    """Whether recent steps have only crept along a kink, or along a valley that is too narrow."""
    gain, scale = losses[len(losses) // 2] - losses[-1], np.asarray(region.scale)
    with np.errstate(all="ignore"):
        promise = np.sum((np.asarray(region.grad) / scale) ** 2) / 2
        narrow = np.any((frame.reach < 1e200) & (scale * frame.reach > _NARROW))
    return bool(gain < _SLOW_SHARE * promise or (narrow and gain < _NARROW_GAIN))


class Point(NamedTuple):
    """Where a climb ended, with the loss's derivatives in the climb's own basis."""

    z: np.ndarray
    value: float
    grad: np.ndarray
    hessian: np.ndarray
    trace: tuple[float, ...] = ()
    stopped: bool = True
    """False if the steps ran out first."""


class Recorder(Protocol):
    """Keeps each run of steps, so that a search that was cut off can go on."""

    def begin(
        self, name: str, state: State, frame: Frame, steps: int
    ) -> tuple[State, list[float], bool]:
        """The state that the next run had reached, its losses so far, and whether it stopped."""

    def record(self, state: State, losses: list[float], stopped: bool) -> None:
        """Note how far the current run has come."""


class Driver:
    """Runs climbs on one objective."""

    def __init__(
        self,
        objective: Objective,
        progress: Progress | None = None,
        checkpoint: Recorder | None = None,
    ) -> None:
        self.objective, self.progress = objective, progress or Progress(show=False)
        self.layout, self.size, self.checkpoint = objective.layout, objective.size, checkpoint
        columns = min(self.size, 500)
        work = (objective.cost + self.size) * (1 + columns) + columns**3
        self._loop_steps = int(np.clip(_FIRST_LOOP_WORK // (work + 1), 1, LONGEST_LOOP))

    def run(
        self, stepper: Stepper[State], state: State, frame: Frame, steps: int
    ) -> tuple[State, list[float], bool]:
        """Take up to `steps` steps. Returns the state, the losses, and whether it stopped early."""
        objective, checkpoint = self.objective, self.checkpoint
        on_host, stopped = stepper.steps_on_host(objective), False
        trace: list[float] = []
        if checkpoint is not None:
            # A run that was recorded in other units must not be taken for this one.
            units = "" if objective.unit == 1 else f" in units of {objective.unit:.8g} "
            state, trace, stopped = checkpoint.begin(
                stepper.saved_name + units, state, frame, steps
            )
        while len(trace) < steps and not stopped:
            if on_host:
                with np.errstate(all="ignore"):
                    state, value, stopped = stepper.step(objective, state, frame)
                losses = [float(value)]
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
        """As many of the steps as take a moment, in one compiled loop."""
        compiled, began = self.objective.compiled(take_steps, stepper), time.perf_counter()
        state, report = compiled(state, frame, np.int64(min(self._loop_steps, steps)))
        count, stopped, *losses = np.asarray(report).tolist()
        pace = _LOOP_SECONDS * count / (time.perf_counter() - began)
        self._loop_steps = int(max(1, min(pace, 4 * self._loop_steps, LONGEST_LOOP)))
        return state, losses[: int(count)], bool(stopped)

    def frame(
        self,
        z: np.ndarray,
        basis: np.ndarray | None = None,
        penalty: tuple[np.ndarray, np.ndarray] | None = None,
    ) -> Frame:
        """The frame for a Newton climb from z. Its matrices are padded to one compiled shape."""
        size = self.size
        square, spring, rest = np.eye(size), np.zeros((size, size)), np.zeros(size)
        if basis is not None:
            square = np.zeros((size, size))
            square[:, : basis.shape[1]] = basis
        if penalty is not None:
            rows, columns = penalty[0].shape
            spring[:rows, :columns], rest[:columns] = penalty
        return Frame(z, square, reach(self.layout.curved, square), spring, rest)

    def climb(
        self,
        z: np.ndarray,
        steps: int,
        basis: np.ndarray | None = None,
        penalty: tuple[np.ndarray, np.ndarray] | None = None,
    ) -> Point:
        """A Newton climb, perhaps within the span of `basis` and with a `Frame`'s penalty."""
        frame, count = self.frame(z, basis, penalty), self.size if basis is None else basis.shape[1]
        region, stopped = Newton.start(self.size), False
        trace: list[float] = []
        while not stopped and len(trace) <= steps:
            most = min(_STEPS_BETWEEN_CHECKS, steps + 1 - len(trace))
            region, losses, stopped = self.run(Newton(), region, frame, most)
            trace += losses
            if not stopped and len(losses) == _STEPS_BETWEEN_CHECKS:
                stopped = _goes_nowhere(region, losses, frame)
        hessian = np.asarray(region.hessian)[:count, :count]
        return Point(
            frame.position(np.asarray(region.point)),
            trace[-1],
            np.asarray(region.grad)[:count],
            hessian / 2 + hessian.T / 2,
            tuple(trace),
            stopped,
        )

    def bfgs(self, z: np.ndarray, root: np.ndarray) -> tuple[np.ndarray, list[float]]:
        """A climb on gradients alone, where `root` whitens the Hessian well enough."""
        frame, steps = Frame(z, root, reach(self.layout.curved, root)), 31 + 2 * self.size
        state, trace, _ = self.run(QuasiNewton(), QuasiNewton.start(self.size), frame, steps)
        return frame.position(np.asarray(state.point)), trace

    def evaluate(self, z: np.ndarray, basis: np.ndarray | None = None) -> Point:
        """The loss and its first two derivatives at z, along `basis`."""
        return self.climb(z, 0, basis)
