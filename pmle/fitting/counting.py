"""Expectation-maximisation steps for thousands of simplex entries, from one gradient each.

A probability times the objective's derivative in it is its expected count, so the counts,
normalised, are the EM update. A step is kept only if it helps, so any objective may try them.
"""

from typing import Any

import numpy as np
from jax import Array

from pmle.fitting.driver import Driver
from pmle.fitting.objective import Objective, View

_MOST_STEPS = 300
_ENOUGH_GAIN = 1e-3


class _OnValues(View):
    """The program whose coordinates are the flat values themselves."""

    def constrain(self, z: Array) -> Any:
        return self.layout.tree(z)


def improve(driver: Driver, z: np.ndarray, steps: int) -> tuple[np.ndarray, list[float]]:
    """A better z, and the losses on the way to it."""
    objective, layout = driver.objective, driver.layout
    simplices = [
        (block, transform, span)
        for block, transform, span in layout.parts()
        if block.declaration.kind == "simplex" and layout.free[block.scalars].all()
    ]
    if not simplices or objective.bound.scattered:
        return z, [objective.value(z)]
    program = _OnValues(objective.program)
    direct = Objective(objective.bound, objective.pieces, program, size=layout.count)
    level, grad = direct.slope(values := layout.values(z))
    trace = [level]
    while len(trace) <= min(steps, _MOST_STEPS):
        moved = z.copy()
        for block, transform, span in simplices:
            counts = (-grad * values)[block.scalars].reshape(block.shape)
            floor = 1e-12 * np.abs(counts).sum(axis=-1, keepdims=True) + 1e-300
            moved[span] = transform.unconstrain(np.fmax(counts, floor).ravel())
        level, grad = direct.slope(values := layout.values(moved))
        if not level < trace[-1]:
            break
        z, trace = moved, [*trace, level]
        driver.progress.update(1, -level)
        if trace[-2] - level < _ENOUGH_GAIN:
            break
    return z, trace
