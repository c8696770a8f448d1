"""Find a maximum in coordinates that change the loss only in steps, as a change point does.

No gradient leads anywhere in them, so the neighbouring steps are tried one by one.
"""

import numpy as np

from pmle.optimize.driver import Driver, Point
from pmle.optimize.objective import Objective
from pmle.verdict.regular import whiten

_REACHES, _TRIES = (2.0, 8.0, 32.0), 24
"""Points are tried out to these multiples of a move that raises the loss, so many on each side."""
_BISECTIONS = 30


def stepwise(objective: Objective, point: Point, reaches: np.ndarray) -> np.ndarray:
    """A mask of the coordinates in which the loss is level here, and has steps on both sides.

    `reaches` has, for each coordinate, a move to either side that raises the loss.
    """
    marked = (point.grad == 0) & ~point.hessian.any(axis=0) & np.isfinite(reaches).all(axis=1)
    for i in np.flatnonzero(marked):
        beyond = [point.z + move * np.eye(objective.size)[i] for move in reaches[i]]
        results = [objective.value_and_grad(z) for z in beyond]
        marked[i] = all(value < np.inf and grad[i] == 0 for value, grad in results)
    return marked


def best_step(driver: Driver, point: Point, reaches: np.ndarray, marked: np.ndarray) -> np.ndarray:
    """The best point nearby, allowing for a Newton step in the smooth coordinates at each."""
    objective, axes = driver.objective, np.eye(driver.size)
    smooth = axes[:, ~marked]
    local = whiten(driver, driver.evaluate(point.z, smooth), smooth)[1] if smooth.size else None
    root = np.zeros((driver.size, 0)) if local is None else local.root
    best, lowest = point.z, point.value
    moves = np.outer(_REACHES, np.linspace(-1, 1, 2 * _TRIES)).ravel()
    for i in np.flatnonzero(marked):
        for z in point.z + np.outer(moves, np.abs(reaches[i]).max() * axes[i]):
            value, grad = objective.value_and_grad(z)
            slopes = grad @ root
            is_promising, moved = value - slopes @ slopes / 2 < lowest, z - root @ slopes
            if is_promising and (value := objective.value(moved)) < lowest:
                best, lowest = moved, value
    return best


def centred(driver: Driver, z: np.ndarray, reaches: np.ndarray, marked: np.ndarray) -> np.ndarray:
    """The point with each marked coordinate in the middle of its step."""
    objective, z = driver.objective, z.copy()
    value = objective.value(z)
    for i in np.flatnonzero(marked):
        axis, inside, outside = np.eye(len(z))[i], np.zeros(2), reaches[i].copy()
        for _ in range(_BISECTIONS):
            middle = (inside + outside) / 2
            is_level = np.array([objective.value(z + move * axis) == value for move in middle])
            inside, outside = (
                np.where(is_level, middle, inside),
                np.where(is_level, outside, middle),
            )
        if objective.value(moved := z + inside.mean() * axis) == value:
            z = moved
    return z
