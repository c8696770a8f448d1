"""The kinds of step that the driver can take. Each makes one evaluation of the loss a step."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from pmle.numerics.arrays import EitherArray, choose
from pmle.optimize import secant, trust_region
from pmle.optimize.objective import Function, Loss, Objective
from pmle.optimize.secant import Secant
from pmle.optimize.trust_region import Region

_NEWTON_GAIN = 5e-15
"""In nats. Newton's method stops when it predicts less gain, about 1e-7 standard errors away."""
_BFGS_GAIN = 2e-8
"""In nats. BFGS stops sooner, since the verdict's Hessian then gives the last step for free."""
_ROUNDING = 4e-16
"""The relative difference within which two losses count as equal."""


class Frame(NamedTuple):
    """The coordinates u of a climb, z = origin + basis u, and a penalty |spring (u - rest)|^2 / 2.

    These are arguments of the compiled loop, so holding, whitening or penalising the parameters
    compiles nothing. A direction that is held is a column of zeros. A vector is a diagonal basis.
    """

    origin: Any
    basis: Any
    reach: Any = None
    """How far each coordinate may move in one step."""
    spring: Any = None
    rest: Any = None

    @staticmethod
    def plain(size: int) -> "Frame":
        """The frame in which u is z itself, as an optimiser that looks at its `params` expects."""
        return Frame(np.zeros(size), np.ones(size))

    def position(self, u: EitherArray) -> Any:
        """The z at coordinates u."""
        return self.origin + (self.basis @ u if self.basis.ndim == 2 else self.basis * u)


class Walk(NamedTuple):
    """The state of a climb with an optax transformation."""

    point: Any
    inner: optax.OptState
    best_point: Any
    best_value: Any
    gain: Any
    """A factor on the optimiser's updates, which is halved when they overshoot."""


State = TypeVar("State", Region, Secant, Walk)


class Stepper(ABC, Generic[State]):
    """One kind of step. A stepper is hashable, since it selects a compiled loop."""

    saved_name: ClassVar[str]
    """What a checkpoint calls it. It is part of the file format."""

    @abstractmethod
    def step(self, loss: Loss, state: State, frame: Frame) -> tuple[State, Any, Any]:
        """Take one step. Returns the next state, the loss, and whether to stop."""

    def steps_on_host(self, objective: Objective) -> bool:
        """Whether its steps are called one by one from Python, and not in a compiled loop."""
        return objective.on_host


@dataclass(frozen=True)
class Newton(Stepper[Region]):
    """Newton steps within a trust region, from a value, gradient and Hessian each."""

    saved_name = "Newton"
    start = staticmethod(trust_region.blank)

    def step(self, loss: Loss, state: Region, frame: Frame) -> tuple[Region, Any, Any]:
        proposed = state.point + state.step
        value, grad, products = loss.derivatives(frame.position(proposed), frame.basis)
        extension = frame.spring @ (proposed - frame.rest)
        state = trust_region.advance(
            state,
            value + 0.5 * (extension @ extension),
            grad @ frame.basis + extension @ frame.spring,
            frame.basis.T @ products + frame.spring.T @ frame.spring,
            frame.reach,
        )
        return state, state.value, ~(state.predicted > _NEWTON_GAIN)


@dataclass(frozen=True)
class QuasiNewton(Stepper[Secant]):
    """BFGS steps from gradients alone, in a basis where the Hessian is near the identity."""

    saved_name = "QuasiNewton"
    start = staticmethod(secant.blank)

    def step(self, loss: Loss, state: Secant, frame: Frame) -> tuple[Secant, Any, Any]:
        value, grad = loss.derivatives(frame.position(state.point + state.step))
        state = secant.advance(state, value, grad @ frame.basis, frame.reach)
        return state, state.value, ~(state.predicted > _BFGS_GAIN)


@dataclass(frozen=True)
class OptaxStepper(Stepper[Walk]):
    """Steps with any optax transformation. A NaN sends it back to its best point."""

    optimizer: optax.GradientTransformation
    saved_name = "Transformation"
    rounds: ClassVar[tuple[int, int]] = (16, 512)
    """The steps of the first round and of the longest, between which the distance left is taken."""
    close: ClassVar[float] = 1e-8
    """The distance from the maximum, in standard errors, at which to stop."""

    def start(self, point: np.ndarray) -> Walk:
        """The state before the first evaluation."""
        # Weakly typed arrays go through NumPy, or the loop would compile a second time.
        inner = jax.tree.map(
            lambda leaf: np.asarray(leaf) if getattr(leaf, "weak_type", False) else leaf,
            self.optimizer.init(jnp.asarray(point)),
        )
        return Walk(point, inner, point, np.float64(np.inf), np.float64(1))

    def steps_on_host(self, objective: Objective) -> bool:
        return not objective.traceable

    def step(self, loss: Loss, state: Walk, frame: Frame) -> tuple[Walk, Any, Any]:
        if not isinstance(loss, Objective):
            return self.descend(loss.as_function(), state, frame)
        with jax.disable_jit():  # so that a line search calls the host with concrete values
            return self.descend(loss.as_function(), state, frame)

    def descend(self, function: Function, walk: Walk, frame: Frame) -> tuple[Walk, Array, Array]:
        """One step on any JAX function."""

        def loss(u: Array) -> Array:
            value = function(frame.position(u))
            return jnp.where(jnp.isfinite(value), value, jnp.inf)

        value, grad = jax.value_and_grad(loss)(walk.point)
        finite = jnp.isfinite(value) & jnp.isfinite(grad).all()
        updates, inner = optax.with_extra_args_support(self.optimizer).update(
            grad, walk.inner, walk.point, value=value, grad=grad, value_fn=loss
        )
        # Among values that are equal but for rounding, the later point is the closer one.
        best = finite & (value <= walk.best_value + _ROUNDING * jnp.abs(value))
        onward = Walk(
            walk.point + walk.gain * updates,
            inner,
            jnp.where(best, walk.point, walk.best_point),
            jnp.where(best, jnp.minimum(value, walk.best_value), walk.best_value),
            walk.gain,
        )
        fresh = self.optimizer.init(walk.best_point)
        back = walk._replace(point=walk.best_point, inner=fresh, gain=walk.gain / 2)
        walk = choose(finite, onward, back)
        stationary = finite & (jnp.abs(grad).max() == 0)
        return walk, jnp.where(finite, value, walk.best_value), stationary
