"""Minibatch ascent with any optax transformation. A step of the driver is one pass over the data.

Each minibatch's gradient is corrected by its own error at the start of the pass, where the full
gradient is known (SVRG). The noise then fades near the maximum, so a constant rate reaches it.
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
"""The factor by which the gain grows back after each pass that helps."""


def _updates(
    program: Program,
    optimizer: optax.GradientTransformation,
    walk: Walk,
    frame: Frame,
    anchor: tuple[Array, Array],
    part: Part,
) -> Walk:
    """One update for each of a part's chunks, which are weighted up to the whole data."""
    centre, full = anchor

    def update(k: Array, walk: Walk) -> Walk:
        batch = (jax.tree.map(lambda array: array[k], Part(part.arrays, part.weights)),)

        def plain(u: Array) -> Array:
            return ModelLoss(program, Summands(batch)).value(frame.position(u))

        correction = full - jax.grad(plain)(centre)

        def loss(u: Array) -> Array:
            return plain(u) + correction @ (u - centre)

        value, grad = jax.value_and_grad(loss)(walk.point)
        updates, inner = optax.with_extra_args_support(optimizer).update(
            grad, walk.inner, walk.point, value=value, grad=grad, value_fn=loss
        )
        return walk._replace(point=walk.point + walk.gain * updates, inner=inner)

    return jax.lax.fori_loop(0, part.chunks, update, walk)


@dataclass(frozen=True)
class Minibatch(OptaxStepper):
    """A pass that makes matters worse is taken back, and the next has half the gain."""

    size: int
    seed: int
    saved_name = "Minibatch"
    first_round, longest_round = 4, 16
    """In passes over the data, each of which is many updates."""
    tolerance = 3e-4
    """In standard errors. Passes are costly, and the verdict takes the last Newton step itself."""

    def steps_on_host(self, objective: Objective) -> bool:
        return True

    def step(self, objective: Loss, walk: Walk, frame: Frame) -> tuple[Walk, float, bool]:
        """Evaluate the current point on all the data, and make a pass from the best one."""
        assert isinstance(objective, ModelObjective)
        walk = jax.tree.map(np.asarray, walk._replace(inner=None))._replace(inner=walk.inner)
        value, grad = objective.value_and_grad(frame.position(walk.point))
        # The order of the rows depends on the state alone, so a checkpoint resumes exactly.
        rng = np.random.default_rng(
            [self.seed, *np.append(walk.point, walk.gain).view(np.uint32)[-64:]]
        )
        if value < walk.best_value and np.isfinite(grad).all():
            gain = np.minimum(_RECOVERY * walk.gain, 1.0)
            walk = walk._replace(best_point=walk.point, best_value=np.float64(value), gain=gain)
        else:
            finite = all(np.isfinite(as_numpy(leaf)).all() for leaf in jax.tree.leaves(walk.inner))
            inner = walk.inner if finite else self.start(walk.best_point).inner
            walk = walk._replace(point=walk.best_point, inner=inner, gain=walk.gain / 2)
            value, grad = objective.value_and_grad(frame.position(walk.point))
        anchor, scale = (walk.point, grad * frame.basis), objective.problem.rows.count_rows()
        for block in objective.problem.blocks():
            compiled = block.program.compiled(_updates, self.optimizer)
            for part, rows in block.rows.minibatches(self.size, rng):
                part = part._replace(weights=part.weights * (scale / rows))
                walk = compiled(walk, frame, anchor, part)
        return walk, value, not grad.any()
