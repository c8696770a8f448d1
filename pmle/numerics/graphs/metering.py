"""Count the steps of a function's loops, and stop it at a limit.

A search tries wild points, where an adaptive solver may need billions of steps. The steps are
counted and not timed, so that a fit is the same on every run.
"""

import math
import sys
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Jaxpr, JaxprEqn, Literal, jaxprs_in_params

from pmle.numerics.compiling import work_of
from pmle.numerics.graphs import callbacks, jaxprs

_MARGIN = 10
"""A point may take this many times the steps of the costliest plausible point."""
_PLAUSIBLE = 20.0
"""In nats. A point is plausible if its loss is within this of the least so far."""
_MOST_GROWTH = 20
"""A limit stays within this factor of the one that the first finite point set."""
_FIRST_LIMIT = 500
"""Until a point is finite, the limit is this many times the cheap number, and doubles when met."""
_CHEAP_OPERATIONS, _PER_EQUATION = 1e7, 10
"""Compiled loops may always take so many operations, of which an equation counts as the second."""
CHEAP_CALLS = 20_000
"""Python code may always call so many functions."""

Value = TypeVar("Value")
State = tuple[Array, Sequence[Array]]
"""The steps that are left, and some values."""


class TooManySteps(Exception):
    """An evaluation was stopped at its limit."""


class Budget:
    """The limit on the steps of one evaluation of a loss, which is never below `cheap`.

    A refit takes over the `ceiling` of its fit, so that a profile cannot raise it step by step.
    """

    def __init__(self, cheap: float, ceiling: float = math.inf) -> None:
        self._cheap, self.ceiling = cheap, ceiling
        self.limit = ceiling if ceiling < math.inf else _FIRST_LIMIT * cheap
        self.is_nearly_spent = False
        """Whether the last evaluation took over half of its limit."""
        self._plausible: dict[float, float] = {}
        """For each number of steps that a plausible point took, the least such loss."""

    def record(self, steps: float, loss: float) -> None:
        """Learn from an evaluation, and report it if it was stopped."""
        self.is_nearly_spent = steps > self.limit / 2
        if steps > self.limit:
            callbacks.report(TooManySteps(f"stopped after {self.limit:,.0f} steps"))
            self.limit *= 1 if self.ceiling < math.inf else 2
        elif math.isfinite(loss):
            allowed = max(_MARGIN * steps, self._cheap)
            if self.ceiling == math.inf:
                self.ceiling = _MOST_GROWTH * allowed
            if loss < self._plausible.get(allowed, math.inf):
                known = self._plausible | {allowed: loss}
                worst = min(known.values()) + _PLAUSIBLE
                self._plausible = {each: known[each] for each in known if known[each] <= worst}
                self.limit = min(max(self._plausible), self.ceiling)


class _Stop(BaseException):
    """It is no `Exception`, so that the function's own handlers let it pass."""


def in_python(function: Callable[[], Value], limit: float) -> tuple[Value | None, int]:
    """The result, or None beyond the limit, and the count of the Python calls that it made."""
    if sys.gettrace() is not None:  # A debugger is using the hook.
        return function(), 0
    calls = 0

    def count(*_: object) -> None:
        nonlocal calls
        calls += 1
        if calls > limit:
            raise _Stop

    sys.settrace(count)
    try:
        return function(), calls
    except _Stop:
        return None, calls
    finally:
        if sys.gettrace() is count:
            sys.settrace(None)


def _loops(equation: JaxprEqn) -> list[JaxprEqn]:
    """The loops of unknown length in an equation, outermost first."""
    inner = (each for graph in jaxprs_in_params(equation.params) for each in graph.eqns)
    own = [equation] * (equation.primitive.name == "while")
    return own + [loop for each in inner for loop in _loops(each)]


def cheap_steps(jaxpr: Jaxpr) -> float:
    """How many steps of this graph's loops take no time to speak of."""
    bodies = (loop.params["body_jaxpr"] for each in jaxpr.eqns for loop in _loops(each))
    works = (work_of(jaxprs.opened(body)) for body in bodies)
    step = max((_PER_EQUATION * work.equations + work.numbers for work in works), default=0)
    return math.ceil(_CHEAP_OPERATIONS / (step + _PER_EQUATION))


def in_jax(function: Callable[[], Array], limit: Array) -> tuple[Array, Array]:
    """The result, or NaN beyond the limit, and the count of the steps of all its `while_loop`s."""
    left, (result,) = _run(jax.make_jaxpr(function)(), limit, ())
    return jnp.where(left < 0, jnp.nan, result), limit - left


def _run(graph: jaxprs.Graph, left: Array, inputs: Sequence[Array]) -> State:
    """Evaluate a graph, and take each step of a loop from those that are left."""
    jaxpr = jaxprs.opened(graph)
    given = [*jaxprs.constants_of(graph), *inputs]
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], given, strict=True))

    def read(atoms: Sequence[jaxprs.Atom]) -> list[Array]:
        return [atom.val if isinstance(atom, Literal) else known[atom] for atom in atoms]  # type: ignore[misc]

    for equation in jaxpr.eqns:
        left, results = _apply(equation, left, read(equation.invars))
        known.update(zip(equation.outvars, results, strict=True))
    return left, read(jaxpr.outvars)


def _apply(equation: JaxprEqn, left: Array, inputs: Sequence[Array]) -> State:
    primitive, params = equation.primitive, equation.params
    if _loops(equation):
        if primitive.name == "while":
            return _while(equation, left, inputs)
        if primitive.name == "scan":
            return _scan(equation, left, inputs)
        if primitive.name == "cond":
            branches = [lambda *state, g=graph: _run(g, *state) for graph in params["branches"]]
            return jax.lax.switch(inputs[0], branches, left, inputs[1:])
        if (inner := jaxprs.called(equation)) is not None:
            return _run(inner, left, inputs)
    with equation.ctx.manager:
        results = primitive.bind(*inputs, **primitive.get_bind_params(params))
    return left, results if primitive.multiple_results else [results]


def _while(equation: JaxprEqn, left: Array, inputs: Sequence[Array]) -> State:
    params = equation.params
    first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]

    def tested(left: Array, carry: Sequence[Array]) -> tuple[Array, Array, Sequence[Array]]:
        left, (goes_on,) = _run(params["cond_jaxpr"], left, [*inputs[:first], *carry])
        return left, goes_on, carry

    def step(state: tuple[Array, Array, Sequence[Array]]) -> tuple[Array, Array, Sequence[Array]]:
        left, goes_on, old = state
        left, new = _run(params["body_jaxpr"], left - 1, [*inputs[first:second], *old])
        if goes_on.ndim:  # Under `vmap`, each case keeps its values once it has finished.
            masks = (jnp.expand_dims(goes_on, range(goes_on.ndim, x.ndim)) for x in old)
            new = list(map(jnp.where, masks, new, old))
        return tested(left, new)

    start = tested(left, inputs[second:])
    left, _, results = jax.lax.while_loop(lambda s: (s[0] >= 0) & s[1].any(), step, start)
    return left, results


def _scan(equation: JaxprEqn, left: Array, inputs: Sequence[Array]) -> State:
    params, body = equation.params, jaxprs.opened(equation.params["jaxpr"])

    def unstacked(outer: Sequence[jaxprs.Atom], inner: Sequence[jaxprs.Atom]) -> int:
        pairs = zip(map(jaxprs.array_type, outer), map(jaxprs.array_type, inner), strict=True)
        return sum(a.ndim == b.ndim for a, b in pairs)

    # Versions of JAX name these counts differently, but the shapes show them.
    count = unstacked(equation.outvars, body.outvars)
    first = unstacked(equation.invars, body.invars) - count

    def step(state: State, row: Sequence[Array]) -> tuple[State, Sequence[Array]]:
        left, results = _run(params["jaxpr"], state[0], [*inputs[:first], *state[1], *row])
        return (left, results[:count]), results[count:]

    start, rows = (left, inputs[first : first + count]), inputs[first + count :]
    (left, carry), stacked = jax.lax.scan(step, start, rows, params["length"], params["reverse"])
    return left, [*carry, *stacked]
