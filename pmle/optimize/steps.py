"""The kinds of step that the driver can take. Each makes one evaluation of the loss a step."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import ArrayLike

from pmle.numerics.arrays import EitherArray, Scalar, choose
from pmle.optimize import secant, trust_region
from pmle.optimize.objective import Function, Loss, Objective
from pmle.optimize.secant import Secant
from pmle.optimize.trust_region import Region

NEWTON_DISTANCE = 1e-7
"""In standard errors. Newton's method stops when its next step would be shorter than this."""
_BFGS_GAIN = 2e-8
"""In nats. BFGS stops sooner, since the verdict's Hessian then gives the last step for free."""
_NOISE_SHARE = 0.1
"""A predicted gain below this share of the loss's known error comes from the gradient's error."""
_ROUNDING = 4e-16
"""The relative difference within which two losses count as equal."""

Vector = TypeVar("Vector", np.ndarray, Array, EitherArray)


class RidgePenalty(NamedTuple):
    """The penalty |root (u - centre)|^2 / 2 on a frame's coordinates u."""

    root: np.ndarray
    centre: np.ndarray


class Frame(NamedTuple):
    """The coordinates u in which a climb runs, where z = origin + basis u.

    A frame is an argument of the compiled loop, so holding, whitening or penalising the parameters
    compiles nothing new. A checkpoint recognises a run by the frame's arrays, in this order.
    """

    origin: np.ndarray
    basis: np.ndarray
    """A direction that is held is a column of zeros. A vector stands for a diagonal matrix."""
    limits: np.ndarray | None = None
    """How far each coordinate may move in one step. Newton and BFGS steps need it."""
    penalty: RidgePenalty | None = None
    """Only Newton steps take a penalty, and they always need one, though it may be all zeros."""

    @staticmethod
    def plain(size: int) -> "Frame":
        """The frame in which u is z itself, as an optimiser that reads its `params` expects."""
        return Frame(np.zeros(size), np.ones(size))

    def position(self, u: Vector) -> Vector:
        """The z at coordinates u."""
        return self.origin + (self.basis @ u if self.basis.ndim == 2 else self.basis * u)


class Walk(NamedTuple):
    """The state of a climb with an optax transformation.

    Checkpoints hold the names of this class and its fields.
    """

    point: EitherArray
    inner: optax.OptState
    best_point: EitherArray
    best_value: Scalar
    gain: Scalar
    """A factor on the optimiser's updates, which is halved when they overshoot."""


State = TypeVar("State", Region, Secant, Walk)


class Stepper(ABC, Generic[State]):
    """One kind of step. A stepper is hashable, since it selects a compiled loop."""

    saved_name: ClassVar[str]
    """What a checkpoint calls it. It is part of the file format."""

    @abstractmethod
    def step(self, loss: Loss, state: State, frame: Frame) -> tuple[State, Scalar, ArrayLike]:
        """Take one step. Returns the next state, the loss, and whether to stop."""

    def steps_on_host(self, objective: Objective) -> bool:
        """Whether its steps are called one by one from Python, and not in a compiled loop."""
        return objective.on_host


@dataclass(frozen=True)
class Newton(Stepper[Region]):
    """Newton steps within a trust region, from a value, gradient and Hessian each."""

    least_gain: float = NEWTON_DISTANCE**2 / 2
    """In nats. It stops when it predicts less gain than this."""
    saved_name = "Newton"
    start = staticmethod(trust_region.initial_state)

    def step(self, loss: Loss, state: Region, frame: Frame) -> tuple[Region, Scalar, ArrayLike]:
        assert frame.limits is not None and frame.penalty is not None
        proposed, (root, centre) = state.point + state.step, frame.penalty
        value, grad, products = loss.derivatives(frame.position(proposed), frame.basis)
        residual = root @ (proposed - centre)
        state = trust_region.advance(
            state,
            value + 0.5 * (residual @ residual),
            grad @ frame.basis + residual @ root,
            frame.basis.T @ products + root.T @ root,
            frame.limits,
        )
        noise = min(_NOISE_SHARE * loss.rounding(), _BFGS_GAIN)
        return state, state.value, ~(state.predicted > max(self.least_gain, noise))


@dataclass(frozen=True)
class QuasiNewton(Stepper[Secant]):
    """BFGS steps from gradients alone, in a basis where the Hessian is near the identity."""

    saved_name = "QuasiNewton"
    start = staticmethod(secant.initial_state)

    def step(self, loss: Loss, state: Secant, frame: Frame) -> tuple[Secant, Scalar, ArrayLike]:
        assert frame.limits is not None
        value, grad = loss.derivatives(frame.position(state.point + state.step))
        state = secant.advance(state, value, grad @ frame.basis, frame.limits)
        return state, state.value, ~(state.predicted > _BFGS_GAIN)


@dataclass(frozen=True)
class OptaxStepper(Stepper[Walk]):
    """Steps with any optax transformation. A NaN sends it back to its best point."""

    optimizer: optax.GradientTransformation
    saved_name = "Transformation"
    first_round: ClassVar[int] = 16
    longest_round: ClassVar[int] = 512
    """In steps. A test for convergence costs a Hessian, so rounds grow as a climb proves long."""
    tolerance: ClassVar[float] = 1e-8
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

    def step(self, loss: Loss, state: Walk, frame: Frame) -> tuple[Walk, Scalar, ArrayLike]:
        if not isinstance(loss, Objective):
            return self.descend(loss.as_function(), state, frame)
        # An objective on the host needs concrete values, so a line search must not be compiled.
        with jax.disable_jit():
            return self.descend(loss.as_function(), state, frame)

    def descend(self, function: Function, state: Walk, frame: Frame) -> tuple[Walk, Array, Array]:
        """One step on any JAX function. Checkpoints hold a hash of this method's graph."""

        def loss(u: Array) -> Array:
            value = function(frame.position(u))
            return jnp.where(jnp.isfinite(value), value, jnp.inf)

        value, grad = jax.value_and_grad(loss)(state.point)
        finite = jnp.isfinite(value) & jnp.isfinite(grad).all()
        updates, inner = optax.with_extra_args_support(self.optimizer).update(
            grad, state.inner, state.point, value=value, grad=grad, value_fn=loss
        )
        # Among values that are equal but for rounding, the later point is the closer one.
        best = finite & (value <= state.best_value + _ROUNDING * jnp.abs(value))
        advanced = Walk(
            state.point + state.gain * updates,
            inner,
            jnp.where(best, state.point, state.best_point),
            jnp.where(best, jnp.minimum(value, state.best_value), state.best_value),
            state.gain,
        )
        fresh = self.optimizer.init(state.best_point)
        restarted = state._replace(point=state.best_point, inner=fresh, gain=state.gain / 2)
        state = choose(finite, advanced, restarted)
        stationary = finite & (jnp.abs(grad).max() == 0)
        return state, jnp.where(finite, value, state.best_value), stationary
