"""Undo label switching: find how a mixture's components can be swapped, and match replicates."""

import itertools
from collections.abc import Callable

import numpy as np

from pmle.errors import ModelError
from pmle.fitting.driver import Driver
from pmle.fitting.mixtures import components
from pmle.params.layout import Block, Layout

_MOST_TRIALS = 2000

Swap = Callable[[np.ndarray], np.ndarray]
"""Maps rows of flat scalars to the same models under other labels."""


def _ways(block: Block, count: int) -> list[tuple[int, ...] | None]:
    """The sets of axes that might index `count` components. None is w -> 1 - w."""
    axes = [axis for axis, size in enumerate(block.shape) if size == count]
    ways: list[tuple[int, ...] | None] = [
        own for n in range(len(axes), -1, -1) for own in itertools.combinations(axes, n)
    ]
    declaration = block.declaration
    return [*ways, None] if count == 2 and (declaration.low, declaration.high) == (0, 1) else ways


def _swap(layout: Layout, ways: tuple, order: np.ndarray, pairs: np.ndarray) -> Swap:
    index, flipped = np.arange(layout.count), np.zeros(layout.count, bool)
    for block, axes in zip(layout.blocks.values(), ways, strict=True):
        own = index[block.scalars].reshape(block.shape)
        for axis in axes or ():
            own = own.take(order, axis)
        index[block.scalars], flipped[block.scalars] = own.ravel(), axes is None
    index[pairs[:, 0]], index[pairs[:, 1]] = index[pairs[:, 1]], index[pairs[:, 0]]
    return lambda values: np.where(flipped, 1 - values[..., index], values[..., index])


def symmetries(driver: Driver, z: np.ndarray) -> list[Swap]:
    """The swaps of two components that leave the objective unchanged, found by trying them."""
    layout, objective = driver.layout, driver.objective
    # At the estimate itself, two components that happen to be alike would pass any test.
    z = z + 0.01 * np.where(layout.curved, 1.0, np.abs(z)) * np.random.default_rng(0).random(len(z))
    values, level = layout.values(z), objective.value(z)
    blocks = np.repeat(
        np.arange(len(layout.blocks)), [np.prod(b.shape, dtype=int) for b in layout.blocks.values()]
    )
    parts = components(driver)
    named = [layout.owners[group] for group in (parts.twins if parts else ()) if len(group) == 2]
    named_pairs = np.array(
        [pair for pair in named if blocks[pair[0]] != blocks[pair[1]]], int
    ).reshape(-1, 2)

    terms = objective.bound.terms(layout.tree(values))

    def keeps(swap: Swap) -> bool:
        moved = swap(values)
        try:
            change = objective.value(layout.start(moved)[0]) - level
        except ModelError:  # the swapped values are out of range, as for an ordered parameter
            return False
        if np.allclose(moved, values) or not abs(change) < 1e-9 * (1 + abs(level)):
            return False
        # Balanced data can keep the total by coincidence, but not every term.
        return np.allclose(objective.bound.terms(layout.tree(moved)), terms, rtol=1e-9, atol=1e-9)

    found = []
    for count in {
        2,
        *(size for block in layout.blocks.values() for size in block.shape if 2 <= size <= 20),
    }:
        orders = [
            np.array([{a: b, b: a}.get(k, k) for k in range(count)])
            for a, b in itertools.combinations(range(count), 2)
        ]
        pairs = named_pairs if count == 2 else named_pairs[:0]
        trials = itertools.product(*(_ways(block, count) for block in layout.blocks.values()))
        for ways in itertools.islice(trials, _MOST_TRIALS):
            if swaps := [
                swap for order in orders[:3] if keeps(swap := _swap(layout, ways, order, pairs))
            ]:
                found += swaps + [
                    swap for order in orders[3:] if keeps(swap := _swap(layout, ways, order, pairs))
                ]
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
