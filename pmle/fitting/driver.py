"""The one loop that climbs an objective. Optimisers give steps; the driver owns everything else.

On a CPU, pmle's own steps run in NumPy: compiling them would take longer than most whole fits.
On an accelerator, in a batch, or with a user's optimiser, the loop is compiled. It then returns to
Python a few times a second, for the progress bar and Ctrl-C, which never changes the result.
"""

import time
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pmle.fitting.journal import Journal
from pmle.fitting.objective import Objective
from pmle.fitting.progress import Progress
from pmle.fitting.steppers import Frame, Newton, QuasiNewton
from pmle.models.bound import Part
from pmle.models.program import Program

LONGEST_STRETCH = 128
_STRETCH_SECONDS = 0.2
_ROUND = 100
REACH = 5.0
"""How far a log or logit may move in a step. Beyond lie plateaus with no slope to return by."""


def stretch(
    program: Program, stepper: Any, state: Any, frame: Frame, parts: tuple[Part, ...], most: Array
) -> tuple[Any, Array]:
    """Take up to `most` steps. Returns the state, and [steps, stopped, the loss at each]."""

    def step(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        state, count, _, trace = carry
        state, level, stop = stepper.step(program, state, frame, parts)
        return state, count + 1, stop, trace.at[count].set(level)

    state, count, stop, trace = jax.lax.while_loop(
        lambda carry: (carry[1] < most) & ~carry[2],
        step,
        (state, 0, False, jnp.zeros(LONGEST_STRETCH)),
    )
    return state, jnp.concatenate([jnp.array([count, stop], float), trace])


def reach(curved: np.ndarray, basis: np.ndarray) -> np.ndarray:
    """How far along each column of the basis one step may go."""
    return REACH / np.abs(basis[..., curved, :]).max(axis=-2, initial=1e-300)


def _crawls(region: Any, losses: list[float], frame: Frame) -> bool:
    """Whether a round of steps went nowhere: along a kink, or in a valley too narrow."""
    gain, scale = losses[len(losses) // 2] - losses[-1], np.asarray(region.scale)
    with np.errstate(all="ignore"):
        promise = np.sum((np.asarray(region.grad) / scale) ** 2) / 2
        narrow = np.any((frame.reach < 1e200) & (scale * frame.reach > 1e8))
    return bool(gain < 0.02 * promise or (narrow and gain < 10))


class Point(NamedTuple):
    """Where a Newton climb ended, with the loss's derivatives in the climb's own basis."""

    z: np.ndarray
    value: float
    grad: np.ndarray
    hessian: np.ndarray
    trace: tuple[float, ...] = ()
    stopped: bool = True
    """False if the steps ran out first."""


class Driver:
    """Runs climbs on one objective."""

    def __init__(
        self, objective: Objective, progress: Progress | None = None, journal: Journal | None = None
    ) -> None:
        self.objective, self.progress = objective, progress or Progress(show=False)
        self.layout, self.size, self.journal = objective.layout, objective.size, journal
        self.last_regular: tuple[bytes | None, Any] = None, None
        """The last point tested for a regular maximum, and the result, which is costly."""
        work = (objective.cells + self.size) * (1 + min(self.size, 500)) + min(self.size, 500) ** 3
        self._stretch = int(np.clip(2e6 // (work + 1), 1, LONGEST_STRETCH))

    def run(
        self, stepper: Any, state: Any, frame: Frame, steps: int
    ) -> tuple[Any, list[float], bool]:
        """Take up to `steps` steps. Returns the state, the losses, and whether it stopped early."""
        objective, journal = self.objective, self.journal
        plain = stepper.order is None and objective.compiles
        on_host = stepper.order == 0 or (objective.on_host and not plain)
        trace: list[float] = []
        stopped = False
        if journal is not None:
            state, trace, stopped = journal.begin(stepper, state, frame, steps)
        while len(trace) < steps and not stopped:
            if on_host:
                with np.errstate(all="ignore"):
                    state, level, stopped = stepper.step_on_host(objective, state, frame)
                losses = [float(level)]
            else:
                state, losses, stopped = self._compiled(stepper, state, frame, steps - len(trace))
            trace += losses
            if journal is not None:
                journal.record(state, trace, stopped)
            self.progress.update(len(losses), -trace[-1])
        return state, trace, bool(stopped)

    def _compiled(
        self, stepper: Any, state: Any, frame: Frame, steps: int
    ) -> tuple[Any, list[float], bool]:
        """As many of the steps as take a moment, in one compiled loop."""
        compiled, began = self.objective.program.compiled(stretch, stepper), time.perf_counter()
        most = np.int64(min(self._stretch, steps))
        state, report = compiled(state, frame, self.objective.parts, most)
        count, stopped, *losses = np.asarray(report).tolist()
        pace = _STRETCH_SECONDS * count / (time.perf_counter() - began)
        self._stretch = int(max(1, min(pace, 4 * self._stretch, LONGEST_STRETCH)))
        return state, losses[: int(count)], bool(stopped)

    def frame(self, z: np.ndarray, basis: np.ndarray | None = None, tether: Any = None) -> Frame:
        """The frame for a Newton climb from z within the span of `basis`."""
        size = self.size
        full, spring, rest = np.eye(size), np.zeros((size, size)), np.zeros(size)
        if basis is not None:
            full = np.zeros((size, size))
            full[:, : basis.shape[1]] = basis
        if tether is not None:
            rows, columns = tether[0].shape
            spring[:rows, :columns], rest[:columns] = tether
        return Frame(z, full, reach(self.layout.curved, full), spring, rest)

    def climb(
        self, z: np.ndarray, steps: int, basis: np.ndarray | None = None, tether: Any = None
    ) -> Point:
        """A Newton climb, perhaps within `basis`, perhaps with a tether (spring, rest) in it."""
        frame, count = self.frame(z, basis, tether), self.size if basis is None else basis.shape[1]
        region, stopped = Newton().start(self.size), False
        trace: list[float] = []
        while not stopped and len(trace) <= steps:
            most = min(_ROUND, steps + 1 - len(trace))
            region, losses, stopped = self.run(Newton(), region, frame, most)
            trace += losses
            stopped = stopped or (len(losses) == _ROUND and _crawls(region, losses, frame))
        hessian = np.asarray(region.hessian)[:count, :count]
        return Point(
            frame.position(np.asarray(region.point)),
            trace[-1],
            np.asarray(region.grad)[:count],
            hessian / 2 + hessian.T / 2,
            tuple(trace),
            stopped,
        )

    def glide(self, z: np.ndarray, root: np.ndarray, steps: int) -> tuple[np.ndarray, list[float]]:
        """A climb on gradients alone, where `root` whitens the Hessian well enough."""
        frame, stepper = Frame(z, root, reach(self.layout.curved, root)), QuasiNewton()
        state, trace, _ = self.run(stepper, stepper.start(self.size), frame, steps + 1)
        return frame.position(np.asarray(state.point)), trace

    def look(self, z: np.ndarray, basis: np.ndarray | None = None) -> Point:
        """The loss and its first two derivatives at z, along `basis`."""
        return self.climb(z, 0, basis)
