"""Minibatch ascent with any optax transformation. A step of the driver is one pass over the data.

This is the stochastic variance-reduced gradient method (SVRG). Each minibatch's gradient is
corrected by its error at the start of the pass, where the full gradient is known. The noise then
fades near the maximum, so a constant learning rate reaches it.
"""

from dataclasses import dataclass

import jax
import numpy as np
import optax
from jax import Array

from pmle.fitting.evaluate.losses import ModelLoss, Summands
from pmle.fitting.evaluate.objective import ModelObjective
from pmle.models.problem import Part
from pmle.models.program import Program
from pmle.models.tracing.digest import as_numpy
from pmle.optimize.objective import Loss, Objective
from pmle.optimize.steps import Frame, OptaxStepper, Walk

_RECOVERY = 1.2
"""After each pass that helps, updates that were halved grow back by this factor."""
_SEED_WORDS = 64
"""How many 32-bit words of the state seed a pass, so that seeding a large model stays cheap."""


def _update_on_part(
    program: Program,
    optimizer: optax.GradientTransformation,
    state: Walk,
    frame: Frame,
    anchor: tuple[Array, Array],
    part: Part,
) -> Walk:
    """One update for each of a part's chunks, which are weighted up to the whole data.

    `anchor` holds the point at which the pass began, and the gradient there on all the data.
    """
    centre, full_grad = anchor

    def update(k: Array, state: Walk) -> Walk:
        batch = (jax.tree.map(lambda array: array[k], Part(part.arrays, part.weights)),)

        def batch_loss(u: Array) -> Array:
            return ModelLoss(program, Summands(batch)).value(frame.position(u))

        correction = full_grad - jax.grad(batch_loss)(centre)

        def loss(u: Array) -> Array:
            return batch_loss(u) + correction @ (u - centre)

        value, grad = jax.value_and_grad(loss)(state.point)
        updates, inner = optax.with_extra_args_support(optimizer).update(
            grad, state.inner, state.point, value=value, grad=grad, value_fn=loss
        )
        return state._replace(point=state.point + state.gain * updates, inner=inner)

    return jax.lax.fori_loop(0, part.chunks, update, state)


@dataclass(frozen=True)
class Minibatch(OptaxStepper):
    """Passes over minibatches. One that raises the loss is undone, and the updates are halved."""

    size: int
    seed: int
    saved_name = "Minibatch"
    first_round, longest_round = 4, 16
    """In passes over the data, each of which is many updates."""
    tolerance = 3e-4
    """In standard errors. Passes are costly, and the verdict takes the last Newton step itself."""

    def steps_on_host(self, objective: Objective) -> bool:
        return True

    def step(self, objective: Loss, state: Walk, frame: Frame) -> tuple[Walk, float, bool]:
        """Evaluate the current point on all the data, and make a pass from the best one."""
        assert isinstance(objective, ModelObjective)
        state = jax.tree.map(np.asarray, state._replace(inner=None))._replace(inner=state.inner)
        value, grad = objective.value_and_grad(frame.position(state.point))
        # The order of the rows depends on the state alone, so a checkpoint resumes exactly.
        words = np.append(state.point, state.gain).view(np.uint32)[-_SEED_WORDS:]
        rng = np.random.default_rng([self.seed, *words])
        if value < state.best_value and np.isfinite(grad).all():
            gain = np.minimum(_RECOVERY * state.gain, 1.0)
            state = state._replace(best_point=state.point, best_value=np.float64(value), gain=gain)
        else:
            finite = all(np.isfinite(as_numpy(leaf)).all() for leaf in jax.tree.leaves(state.inner))
            inner = state.inner if finite else self.start(state.best_point).inner
            state = state._replace(point=state.best_point, inner=inner, gain=state.gain / 2)
            value, grad = objective.value_and_grad(frame.position(state.point))
        anchor, scale = (state.point, grad * frame.basis), objective.problem.rows.count_rows()
        for block in objective.problem.blocks():
            compiled = block.program.compiled(_update_on_part, self.optimizer)
            for part, rows in block.rows.minibatches(self.size, rng):
                part = part._replace(weights=part.weights * (scale / rows))
                state = compiled(state, frame, anchor, part)
        return state, value, not grad.any()
