"""Expectation-maximisation steps for thousands of simplex entries, from one gradient each.

A probability times the objective's derivative in it is its expected count, so the counts,
normalised, are the EM update. A step is kept only if it helps, so any objective may try them.
"""

from typing import NamedTuple

import numpy as np

from pmle.fitting.evaluate.objective import ModelObjective
from pmle.models.tracing.traced import trace
from pmle.optimize.objective import TINY
from pmle.optimize.progress import Progress

_MOST_STEPS = 300
"""EM converges only linearly, so L-BFGS takes over after this many steps at the latest."""
_ENOUGH_GAIN = 1e-3
"""In nats. Once a step gains less, L-BFGS is the faster way on."""
_LEAST_SHARE = 1e-12
"""No probability is set below this, since one of exactly 0 could never come back."""


def _on_values(objective: ModelObjective) -> ModelObjective:
    """The same loss, as a function of the flat values themselves and not of their coordinates."""
    program, layout = objective.problem.program, objective.layout
    graphs = program.graphs._replace(constrain=trace(layout.tree, np.zeros(layout.count)))
    return ModelObjective(objective.problem.replace(program=program.using(graphs)))


class Improved(NamedTuple):
    """Where the EM steps ended."""

    z: np.ndarray
    losses: list[float]
    scale: np.ndarray | None = None
    """If every coordinate is a simplex's, about its standard error if the counts were all seen."""


def improve(objective: ModelObjective, z: np.ndarray, steps: int, progress: Progress) -> Improved:
    """Take EM steps in the simplices while they help."""
    layout = objective.layout
    simplices = [
        (block, transform, span)
        for block, transform, span in layout.parts()
        if block.declaration.kind == "simplex" and layout.free[block.scalars].all()
    ]
    if not simplices or objective.problem.rows.streamed:
        return Improved(z, [objective.value(z)])
    in_values = _on_values(objective)
    loss, grad = in_values.value_and_grad(values := layout.values(z))
    losses, expected = [loss], -grad * values
    while len(losses) <= min(steps, _MOST_STEPS):
        moved = z.copy()
        for block, transform, span in simplices:
            counts = expected[block.scalars].reshape(block.shape)
            floor = _LEAST_SHARE * np.abs(counts).sum(axis=-1, keepdims=True) + TINY
            moved[span] = transform.unconstrain(np.fmax(counts, floor).ravel())
        loss, grad = in_values.value_and_grad(values := layout.values(moved))
        if not loss < losses[-1]:
            break
        z, losses, expected = moved, [*losses, loss], -grad * values
        progress.update(1, -loss)
        if losses[-2] - loss < _ENOUGH_GAIN:
            break
    curvatures = np.zeros(layout.count)
    for block, _, _ in simplices:
        curvatures[block.scalars] = _curvatures(
            expected[block.scalars].reshape(block.shape)
        ).ravel()
    curvatures = curvatures[layout.scalar_of]
    usable = np.all((curvatures > 0) & (curvatures < np.inf))
    return Improved(z, losses, 1 / np.sqrt(curvatures) if usable else None)


def _curvatures(counts: np.ndarray) -> np.ndarray:
    """Within a factor of 2, the curvature in each logit of a multinomial with these counts.

    Its Hessian is diag(counts) less a matrix of rank one, so in this scale CG needs very few steps.
    """
    return np.minimum(counts, 2 * (counts.sum(axis=-1, keepdims=True) - counts))
