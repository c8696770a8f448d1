"""The kinds of step that the driver can take. Each makes one evaluation of the objective a step."""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from pmle.errors import ModelError
from pmle.fitting import losses
from pmle.fitting.objective import Objective
from pmle.models.program import Program
from pmle.models.tracing.traced import Traced, trace
from pmle.numerics import secant, trust_region
from pmle.numerics.arrays import choose

Step = tuple[Any, Array, Array]
"""The next state, the loss, and whether to stop."""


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

    @staticmethod
    def plain(size: int) -> "Frame":
        """The frame in which u is z itself, as an optimiser that looks at its `params` expects."""
        return Frame(np.zeros(size), np.ones(size))

    def position(self, u: Any) -> Any:
        """The z at coordinates u."""
        return self.origin + (self.basis @ u if self.basis.ndim == 2 else self.basis * u)


@dataclass(frozen=True)
class Newton:
    """Steps with the trust region, from a value, gradient and Hessian each."""

    order = 2

    def start(self, size: int) -> Any:
        """The state before the first evaluation."""
        return trust_region.blank(size)

    def step(self, program: Program, region: Any, frame: Frame, parts: Any) -> Step:
        """Evaluate the proposed point, and propose the next."""
        z = frame.position(region.point + region.step)
        return self._absorb(region, frame, *losses.curvature(program, z, frame.basis, parts))

    def step_on_host(self, objective: Objective, region: Any, frame: Frame) -> Step:
        """The same in NumPy."""
        z = frame.position(region.point + region.step)
        return self._absorb(region, frame, *objective.derivatives(z, frame.basis))

    def _absorb(self, region: Any, frame: Frame, level: Array, grad: Array, bends: Array) -> Step:
        """The rest of a step, once the loss's derivatives are known."""
        stretch = frame.spring @ (region.point + region.step - frame.rest)
        region = trust_region.advance(
            region,
            level + 0.5 * (stretch @ stretch),
            grad @ frame.basis + stretch @ frame.spring,
            frame.basis.T @ bends + frame.spring.T @ frame.spring,
            frame.reach,
        )
        return region, region.value, ~(region.predicted > 5e-15)


@dataclass(frozen=True)
class QuasiNewton:
    """Steps with gradients alone, in a basis where the Hessian is near the identity.

    It stops a little short, since the verdict's Hessian gives the last step for free.
    """

    order = 1

    def start(self, size: int) -> Any:
        """The state before the first evaluation."""
        return secant.blank(size)

    def step(self, program: Program, state: Any, frame: Frame, parts: Any) -> Step:
        """Evaluate the proposed point, and propose the next."""
        z = frame.position(state.point + state.step)
        return self._absorb(state, frame, *losses.slope(program, z, parts))

    def step_on_host(self, objective: Objective, state: Any, frame: Frame) -> Step:
        """The same in NumPy."""
        z = frame.position(state.point + state.step)
        return self._absorb(state, frame, *objective.derivatives(z))

    def _absorb(self, state: Any, frame: Frame, level: Array, grad: Array) -> Step:
        """The rest of a step, once the loss's gradient is known."""
        state = secant.advance(state, level, grad @ frame.basis, frame.reach)
        return state, state.value, ~(state.predicted > 2e-8)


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
    order: ClassVar[int | None] = None
    rounds: ClassVar[tuple[int, int]] = (16, 512)
    """The steps of the first round and of the longest, between which the distance left is taken."""
    close: ClassVar[float] = 1e-8
    """The distance, in standard errors, at which to stop."""

    def start(self, point: np.ndarray) -> Walk:
        """The state before the first evaluation."""
        # Through NumPy, so that weak types cannot make the second stretch compile again.
        inner = jax.tree.map(_strong, self.optimizer.init(jnp.asarray(point)))
        return Walk(point, inner, point, np.float64(np.inf), np.float64(1))

    def step(self, program: Program, walk: Walk, frame: Frame, parts: Any) -> Step:
        """Evaluate the current point, and move on."""
        return self._step(losses.differentiable(program, parts), walk, frame)

    def step_on_host(self, objective: Objective, walk: Walk, frame: Frame) -> Step:
        """The same for an objective that cannot be compiled whole."""
        with jax.disable_jit():
            return self._step(objective.as_function(), walk, frame)

    def _on_a_bowl(self, walk: Walk) -> Walk:
        size = len(walk.point)
        centre = np.cos(np.arange(size))
        return self._step(lambda z: jnp.cosh(z - centre).sum(), walk, Frame.plain(size))[0]

    def traced(self, size: int) -> Traced:
        """One step as a graph, with all of any schedule. Raises if the optimiser cannot take it."""
        try:
            return trace(self._on_a_bowl, self.start(np.zeros(size)))
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise ModelError(
                f"the optimizer failed on one vector of {size} parameters, which pmle gives it "
                "with the keywords value, grad and value_fn. One that needs parameters of its "
                f"own type, as optax.lookahead does, cannot be used ({error!r})"
            ) from error

    def signature(self, size: int) -> list[float]:
        """Where a few steps down a fixed bowl lead, which tells rates and first states apart."""
        walk, step, places = self.start(np.zeros(size)), jax.jit(self._on_a_bowl), []
        for _ in range(4):
            walk = step(walk)
            places.append(float(np.asarray(walk.point) @ np.cos(np.arange(size))))
        return places

    def _step(self, whole: losses.Loss, walk: Walk, frame: Frame) -> Step:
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
        walk = choose(finite, onward, back)
        still = finite & (jnp.abs(grad).max() == 0)
        return walk, jnp.where(finite, level, walk.best_value), still


def _strong(leaf: Any) -> Any:
    return np.asarray(leaf) if getattr(leaf, "weak_type", False) else leaf
