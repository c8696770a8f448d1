"""The one loop that climbs an objective. Optimisers give steps; the driver owns everything else.

The loop is compiled, and returns to Python a few times a second, for the progress bar and Ctrl-C.
How it is cut into such stretches never changes the result.
"""

import time
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from pmle.fitting import objective as losses
from pmle.fitting.objective import Objective
from pmle.fitting.progress import Progress
from pmle.models.bound import Part, Program
from pmle.numerics import trust_region

_LONGEST_STRETCH = 128
_STRETCH_SECONDS = 0.2
REACH = 5.0
"""How far a log or logit may move in a step. Beyond it lie plateaus with no slope to come back by."""
_NEGLIGIBLE_GAIN = 5e-15


class Frame(NamedTuple):
    """The coordinates u of a climb, z = origin + basis u, and a penalty |spring (u - rest)|^2 / 2.

    These are arguments of the compiled loop, so freezing, whitening or tethering the parameters
    compiles nothing. A frozen direction is a column of zeros. A vector is a diagonal basis.
    """

    origin: Any
    basis: Any
    reach: Any = None
    spring: Any = None
    rest: Any = None

    def position(self, u: Any) -> Any:
        """The z at coordinates u."""
        return self.origin + (self.basis @ u if self.basis.ndim == 2 else self.basis * u)


@dataclass(frozen=True)
class Newton:
    """Steps with the trust region, from one value, gradient and Hessian each."""

    def start(self, size: int) -> Any:
        """The state before the first evaluation."""
        return trust_region.blank(size)

    def step(
        self, program: Program, region: Any, frame: Frame, parts: Any
    ) -> tuple[Any, Array, Array]:
        """The next state, the loss, and whether to stop."""
        u = region.point + region.step
        level, grad, bends = losses.curvature(program, frame.position(u), frame.basis, parts)
        return self.absorb(region, frame, level, grad, bends)

    def absorb(
        self, region: Any, frame: Frame, level: Array, grad: Array, bends: Array
    ) -> tuple[Any, Array, Array]:
        """The rest of a step, once the loss's derivatives are known."""
        stretch = frame.spring @ (region.point + region.step - frame.rest)
        region = trust_region.advance(
            region,
            level + 0.5 * jnp.sum(stretch**2),
            grad @ frame.basis + stretch @ frame.spring,
            frame.basis.T @ bends + frame.spring.T @ frame.spring,
            frame.reach,
        )
        return region, region.value, ~(region.predicted > _NEGLIGIBLE_GAIN)


class Walk(NamedTuple):
    """The state of a climb with any optax transformation."""

    point: Any
    inner: Any
    best_point: Any
    best_value: Any
    gain: Any


@dataclass(frozen=True)
class Transformation:
    """Steps with any optax transformation, scaled by a gain that halves at each NaN."""

    optimizer: Any

    def start(self, size: int) -> Walk:
        """The state before the first evaluation."""
        # Through NumPy, so that weak types cannot make the second stretch compile again.
        inner = jax.tree.map(_strong, self.optimizer.init(jnp.zeros(size)))
        return Walk(np.zeros(size), inner, np.zeros(size), np.float64(np.inf), np.float64(1))

    def step(
        self, program: Program, walk: Walk, frame: Frame, parts: Any
    ) -> tuple[Walk, Array, Array]:
        """The next state, the loss, and whether to stop."""
        whole = losses.differentiable(program, parts)

        def loss(u: Array) -> Array:
            level = whole(frame.position(u))
            return jnp.where(jnp.isfinite(level), level, jnp.inf)

        level, grad = jax.value_and_grad(loss)(walk.point)
        finite = jnp.isfinite(level) & jnp.isfinite(grad).all()
        updates, inner = optax.with_extra_args_support(self.optimizer).update(
            grad, walk.inner, walk.point, value=level, grad=grad, value_fn=loss
        )
        # Among values equal to rounding, the later point is the closer one.
        best = finite & (level <= walk.best_value + 4e-16 * jnp.abs(level))
        onward = Walk(
            walk.point + walk.gain * updates,
            inner,
            jnp.where(best, walk.point, walk.best_point),
            jnp.where(best, jnp.minimum(level, walk.best_value), walk.best_value),
            walk.gain,
        )
        fresh = self.optimizer.init(walk.best_point)
        back = walk._replace(point=walk.best_point, inner=fresh, gain=walk.gain / 2)
        walk = jax.tree.map(lambda a, b: jnp.where(finite, a, b), onward, back)
        still = finite & (jnp.abs(grad).max() == 0)
        return walk, jnp.where(finite, level, walk.best_value), still


def _strong(leaf: Any) -> Any:
    return np.asarray(leaf) if getattr(leaf, "weak_type", False) else leaf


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
        (state, 0, False, jnp.zeros(_LONGEST_STRETCH)),
    )
    return state, jnp.concatenate([jnp.array([count, stop], float), trace])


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

    def __init__(self, objective: Objective, progress: Progress | None = None) -> None:
        self.objective, self.progress = objective, progress or Progress(show=False)
        self.layout, self.size = objective.layout, objective.size
        work = (objective.cells + self.size) * (1 + min(self.size, 500)) + min(self.size, 500) ** 3
        self._stretch = int(np.clip(2e6 // (work + 1), 1, _LONGEST_STRETCH))

    def run(
        self, stepper: Any, state: Any, frame: Frame, steps: int
    ) -> tuple[Any, list[float], bool]:
        """Take up to `steps` steps. Returns the state, the losses, and whether it stopped early."""
        compiled = self.objective.program.compiled(stretch, stepper)
        trace: list[float] = []
        stopped = False
        while len(trace) < steps and not stopped:
            began, most = time.perf_counter(), min(self._stretch, steps - len(trace))
            state, report = compiled(state, frame, self.objective.parts, np.int64(most))
            report = np.asarray(report)
            count, stopped = int(report[0]), bool(report[1])
            trace += report[2 : 2 + count].tolist()
            pace = _STRETCH_SECONDS * count / (time.perf_counter() - began)
            self._stretch = int(max(1, min(pace, 4 * self._stretch, _LONGEST_STRETCH)))
            self.progress.update(count, -trace[-1])
        return state, trace, stopped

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
        moves = np.abs(full[self.layout.curved]).max(axis=0, initial=1e-300)
        return Frame(z, full, REACH / moves, spring, rest)

    def climb(
        self, z: np.ndarray, steps: int, basis: np.ndarray | None = None, tether: Any = None
    ) -> Point:
        """A Newton climb, perhaps within `basis`, perhaps with a tether (spring, rest) in it."""
        frame, count = self.frame(z, basis, tether), self.size if basis is None else basis.shape[1]
        region, trace, stopped = self.run(Newton(), Newton().start(self.size), frame, steps + 1)
        hessian = np.asarray(region.hessian)[:count, :count]
        return Point(
            frame.position(np.asarray(region.point)),
            trace[-1],
            np.asarray(region.grad)[:count],
            hessian / 2 + hessian.T / 2,
            tuple(trace),
            stopped,
        )

    def look(self, z: np.ndarray, basis: np.ndarray | None = None) -> Point:
        """The loss and its first two derivatives at z, along `basis`."""
        return self.climb(z, 0, basis)
