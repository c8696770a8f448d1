"""Undo label switching: find how a mixture's components can be swapped, and match replicates."""

import itertools
from collections.abc import Callable, Iterable

import numpy as np

from pmle.errors import ModelError
from pmle.fitting.evaluate.objective import ModelObjective
from pmle.fitting.search.mixtures import components
from pmle.models.problem import Problem
from pmle.optimize.driver import Driver
from pmle.params.layout import Block, Layout

_MOST_TRIALS, _MOST_COMPONENTS = 2000, 20
_NEARBY = 0.01
"""A relative move that takes the parameters off any special value."""
_UNCHANGED = 1e-9
"""The relative change in a log-likelihood that counts as rounding error."""

Swap = Callable[[np.ndarray], np.ndarray]
"""Maps rows of flat scalars to the same models under other labels."""
Axes = tuple[int, ...] | None
"""The axes of a parameter that index the components. None is a weight w that becomes 1 - w."""


def _candidate_axes(block: Block, count: int) -> list[Axes]:
    """The ways in which a parameter might belong to `count` components."""
    axes = [axis for axis, size in enumerate(block.shape) if size == count]
    ways: list[Axes] = [
        chosen for n in range(len(axes), -1, -1) for chosen in itertools.combinations(axes, n)
    ]
    is_weight = count == 2 and (block.declaration.low, block.declaration.high) == (0, 1)
    return [*ways, None] if is_weight else ways


def _swap(layout: Layout, ways: Iterable[Axes], order: np.ndarray, pairs: np.ndarray) -> Swap:
    """The swap that puts the components in this order, and exchanges these pairs of scalars."""
    index, flipped = np.arange(layout.count), np.zeros(layout.count, bool)
    for block, axes in zip(layout.blocks.values(), ways, strict=True):
        scalars = index[block.scalars].reshape(block.shape)
        for axis in axes or ():
            scalars = scalars.take(order, axis)
        index[block.scalars], flipped[block.scalars] = scalars.ravel(), axes is None
    index[pairs[:, 0]], index[pairs[:, 1]] = index[pairs[:, 1]], index[pairs[:, 0]]
    return lambda values: np.where(flipped, 1 - values[..., index], values[..., index])


def _named_pairs(objective: ModelObjective) -> np.ndarray:
    """The pairs of scalars that are interchangeable but declared apart, as mu1 and mu2 are."""
    layout, found = objective.layout, components(Driver(objective), objective.problem)
    sizes = [np.prod(block.shape, dtype=int) for block in layout.blocks.values()]
    block_of = np.repeat(np.arange(len(sizes)), sizes)
    pairs = [layout.scalar_of[group] for group in (found.twins if found else ()) if len(group) == 2]
    return np.array([(a, b) for a, b in pairs if block_of[a] != block_of[b]], int).reshape(-1, 2)


def symmetries(problem: Problem, z: np.ndarray) -> list[Swap]:
    """The swaps of two components that leave the objective unchanged, found by trying them."""
    layout, objective = problem.layout, ModelObjective(problem)
    # At the estimate itself, two components that happen to be alike would pass any test.
    jitter = np.random.default_rng(0).random(len(z))
    z = z + _NEARBY * np.where(layout.is_log_scale, 1.0, np.abs(z)) * jitter
    values, loss, terms = layout.values(z), objective.value(z), problem.terms(problem.params(z))

    def is_symmetry(swap: Swap) -> bool:
        moved = swap(values)
        try:
            change = objective.value(layout.start(moved)[0]) - loss
        except ModelError:  # The swapped values are out of range, as for an ordered parameter.
            return False
        if np.allclose(moved, values) or not abs(change) < _UNCHANGED * (1 + abs(loss)):
            return False
        # Balanced data can keep the total by coincidence, but not every term.
        return np.allclose(problem.terms(layout.tree(moved)), terms, _UNCHANGED, _UNCHANGED)

    found: list[Swap] = []
    blocks, named_pairs = layout.blocks.values(), _named_pairs(objective)
    sizes = {size for block in blocks for size in block.shape if 2 <= size <= _MOST_COMPONENTS}
    for count in {2, *sizes}:
        orders = [
            np.array([{a: b, b: a}.get(k, k) for k in range(count)])
            for a, b in itertools.combinations(range(count), 2)
        ]
        pairs = named_pairs if count == 2 else named_pairs[:0]
        trials = itertools.product(*(_candidate_axes(block, count) for block in blocks))
        for ways in itertools.islice(trials, _MOST_TRIALS):
            swaps = (_swap(layout, ways, order, pairs) for order in orders)
            # Three swaps are enough to tell whether these are the right axes.
            if first := list(filter(is_symmetry, itertools.islice(swaps, 3))):
                found += [*first, *filter(is_symmetry, swaps)]
                break
    return found


def align(
    draws: np.ndarray, values: np.ndarray, errors: np.ndarray, swaps: list[Swap]
) -> np.ndarray:
    """Each row of `draws` under the labels that bring it nearest to `values`."""
    scale = np.where(errors > 0, errors, np.inf)

    def distance(rows: np.ndarray) -> np.ndarray:
        return np.abs((rows - values) / scale).sum(axis=1)

    for _ in swaps:
        for swap in swaps:
            draws = np.where((distance(swap(draws)) < distance(draws))[:, None], swap(draws), draws)
    return draws
