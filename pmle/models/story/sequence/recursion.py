"""Compute the carries and sum over the chain, in JAX. All cells and results here are in lanes.

Only the carries that feed back into themselves need a loop over the steps, and that loop runs only
their part of the story's graph. Everything else is computed for all the rows at once.
"""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from pmle.models.problem import Part
from pmle.models.story.replay import Replay
from pmle.models.story.sequence.links import Links
from pmle.models.story.trace import StoryTrace
from pmle.models.story.variables import FIRST, Cells, key
from pmle.models.tracing import graph
from pmle.numerics import chains, recurrences
from pmle.numerics.arrays import Params, PyTree
from pmle.numerics.graphs import scalars
from pmle.numerics.graphs.hoisting import hoisted

if TYPE_CHECKING:
    from pmle.models.story.program import RowProgram

POINT = "point:"
"""The prefix of a cell that has a value for each point of a posterior, on an axis of its own."""
_FEWEST_IMPLICIT_STEPS = 512
"""In a shorter loop, they save less time than they take to compile."""

_Split = dict[str, scalars.Value]
"""The state of a loop, which is quicker if its short arrays are split into their entries."""


def _each_row(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    return jax.vmap(jax.vmap(function))


def _left(program: "RowProgram", carries: Sequence[str], params: Params, cells: Cells) -> Cells:
    """What one row leaves in these carries, as cells of the next."""

    def whole(params: Params, cells: Cells) -> list[Array]:
        return list(map(Replay(program.trace, params, cells).left, carries))

    cells = program.complete(cells)
    closed = jax.make_jaxpr(whole)(params, cells)
    needed = graph.pruned(graph.opened(closed), graph.opened(closed).outvars)
    values = scalars.evaluate(needed, closed.consts, *jax.tree.leaves((params, cells)))
    return {key(carry, "value"): value for carry, value in zip(carries, values, strict=True)}


def _left_by_state(
    program: "RowProgram", carries: Sequence[str], params: Params, cells: Cells
) -> Cells:
    """The same, with the states of the chain on axis 0."""
    chain = program.plan.links.chain
    tables = program.tabulate(chain, functools.partial(_left, program, carries, params), cells)
    return {cell: x.reshape(-1, *x.shape[len(chain) :]) for cell, x in tables.items()}


def _shifted(left: Cells) -> Cells:
    """What each step reads, given what each leaves. Step 0 has first rows, which read nothing."""
    return {cell: jnp.concatenate([x[:1], x[:-1]]) for cell, x in left.items()}


def stages(trace: StoryTrace, links: Links) -> tuple[list[list[str]], list[str]]:
    """The carries apart from the chain's: sets that need only earlier sets, and those that loop."""
    waiting, sets = [carry for carry in links.carries if carry not in links.by_state], []
    while ready := [carry for carry in waiting if not set(trace.parents[carry]) & set(waiting)]:
        sets.append(ready)
        waiting = [carry for carry in waiting if carry not in ready]
    return sets, waiting


def _with_pasts(
    program: "RowProgram", params: Params, cells: Cells, *, implicit: bool = False
) -> Cells:
    """The cells, with the previous values of the carries that do not depend on the chain.

    With `implicit`, a long loop of a few real numbers is one of `recurrences`.
    """
    sets, waiting = stages(program.trace, program.plan.links)
    for ready in sets:
        cells = cells | _shifted(_each_row(functools.partial(_left, program, ready, params))(cells))
    if not waiting:
        return cells

    (steps, lanes), blank = cells[key(FIRST, "value")].shape, blank_pasts(program, waiting, ())
    flat, unravel = ravel_pytree(blank)
    is_small = len(flat) <= recurrences.MOST_NUMBERS and all(
        x.dtype == float for x in blank.values()
    )
    if implicit and is_small and steps >= _FEWEST_IMPLICIT_STEPS:

        def advance(state: Array, row: Cells) -> Array:
            return ravel_pytree(_left(program, waiting, params, row | unravel(state)))[0]

        start = jnp.zeros((len(flat), lanes))
        states = recurrences.states(jax.vmap(advance, (1, 0), 1), start, cells)
        return cells | jax.vmap(jax.vmap(unravel, 1))(states)

    def step(pasts: _Split, row: Cells) -> tuple[_Split, _Split]:
        of_row = functools.partial(_left, program, waiting, params)
        return _split(jax.vmap(of_row)(row | _joined(program, pasts))), pasts

    first = _split(blank_pasts(program, waiting, (lanes,)))
    return cells | _joined(program, jax.lax.scan(step, first, cells)[1])


def _split(pasts: Cells, axes: int = 1) -> _Split:
    return {cell: scalars.split(x, axes) for cell, x in pasts.items()}


def _joined(program: "RowProgram", pasts: _Split) -> Cells:
    blanks = program.trace.blank_cells()
    return {cell: scalars.joined(x, blanks[cell].shape) for cell, x in pasts.items()}


def blank_pasts(program: "RowProgram", carries: Sequence[str], shape: tuple[int, ...]) -> Cells:
    """Zeros for the previous values of these carries, with leading axes of this shape."""
    blanks, cells = program.trace.blank_cells(), [key(carry, "value") for carry in carries]
    return {cell: jnp.zeros(shape + blanks[cell].shape, blanks[cell].dtype) for cell in cells}


def _moves(program: "RowProgram", params: Params, cells: Cells) -> Array:
    """log p(state, what the row shows | previous state), with the previous state's axis first."""
    links, cells = program.plan.links, _with_pasts(program, params, cells)
    left = _each_row(functools.partial(_left_by_state, program, links.by_state, params))(cells)

    def of_row(cells: Cells, pasts: Cells) -> Array:
        tables = jax.vmap(lambda past: program.row_table(params, cells | past, links.chain))(pasts)
        return tables.reshape(len(tables), -1)

    return _each_row(of_row)(cells, _shifted(left))


def _forward(moves: Array, cells: Cells, *, implicit: bool = False) -> tuple[Array, Array]:
    of_lane = functools.partial(chains.filtered, implicit=implicit)
    return jax.vmap(of_lane, 1, 1)(moves, cells[key(FIRST, "value")])


def terms(program: "RowProgram", implicit: bool, params: Params, cells: Cells) -> Array:
    """The log-likelihood of each row, given the rows before it. See `_with_pasts` on `implicit`."""
    if program.plan.links.chain:
        return _forward(_moves(program, params, cells), cells, implicit=implicit)[1]
    cells = _with_pasts(program, params, cells, implicit=implicit)
    return _each_row(functools.partial(program.row_term, params))(cells)


def totals(
    program: "RowProgram", params: Params, cells: Cells, points: Cells, used: Array
) -> Array:
    """The sum of the `used` terms, by lane and point, for a story with no chain.

    The cells of `points` have the lanes and the points as their axes, and serve every step.
    The loop computes the terms too, so that they need not all be held for each of an integral's
    nodes. The points come last, where XLA vectorises them and does a row's own work only once.
    """
    carries, shape = program.plan.links.carries, jax.tree.leaves(points)[0].shape[:2]

    def of_lane(row: Cells, others: Cells) -> tuple[Cells, Array]:
        def at(cells: Cells) -> tuple[Cells, Array]:
            return _left(program, carries, params, row | cells), program.row_term(
                params, row | cells
            )

        return jax.vmap(at)(others)

    def advance(given: tuple[_Split, Cells]) -> tuple[_Split, Array]:
        left, term = jax.vmap(of_lane)(given[1], points | _joined(program, given[0]))
        return _split(left, 2), term

    def step(state: tuple[_Split, Array], each: tuple[Cells, Array]) -> PyTree:
        left, term = varying_part((state[0], each[0]))
        return (left, state[1] + jnp.where(each[1][:, None], term, 0.0)), None

    first = _split(blank_pasts(program, carries, shape), 2)
    varying_part = hoisted(advance, (first, {cell: x[0] for cell, x in cells.items()}), always=True)
    return jax.lax.scan(step, (first, jnp.zeros(shape)), (cells, used))[0][1]


def left(program: "RowProgram", params: Params, cells: Cells) -> Cells:
    """What each row leaves in all the carries, for each state of the chain."""
    of_row = functools.partial(_left_by_state, program, program.plan.links.carries, params)
    return _each_row(of_row)(_with_pasts(program, params, cells))


def filtered(program: "RowProgram", params: Params, cells: Cells) -> Array:
    """log p(state | this row and those before it)."""
    return _forward(_moves(program, params, cells), cells)[0]


def smoothed(program: "RowProgram", params: Params, cells: Cells) -> Array:
    """p(previous state, state | the whole sequence), the likelihood's slope in the move's log."""

    def total(moves: Array) -> tuple[Array, Array]:
        steps = _forward(moves, cells)[1]
        return steps.sum(), jnp.isfinite(steps)

    probs, possible = jax.grad(total, has_aux=True)(_moves(program, params, cells))
    return jnp.where(possible[..., None, None], probs, jnp.nan)


def over_lanes(function: Callable[[Cells], PyTree], part: Part) -> PyTree:
    """`function(cells of a chunk)` for all of a piece, with one axis for all its rows."""
    stacked = part.chunks is not None
    results = jax.lax.map(function, part.arrays) if stacked else function(part.arrays)
    return jax.tree.map(lambda x: x.reshape(part.weights.size, *x.shape[2 + stacked :]), results)


def at_points(
    program: "RowProgram", function: Callable[..., PyTree], params: Params, part: Part
) -> PyTree:
    """One of the functions above for a piece, with the points of its `POINT` cells on axis 1."""

    def in_chunk(cells: Cells) -> PyTree:
        points = {c.removeprefix(POINT): x for c, x in cells.items() if c.startswith(POINT)}
        others = {c: x for c, x in cells.items() if not c.startswith(POINT)}
        at = functools.partial(function, program, params)
        size = None if points else 1
        return jax.vmap(lambda point: at(others | point), 2, 2, axis_size=size)(points)

    return over_lanes(in_chunk, part)
