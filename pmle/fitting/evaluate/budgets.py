"""Give each objective whose model has a loop of unknown length a limit on its steps."""

import math
from weakref import WeakKeyDictionary

from pmle.models.problem import Problem, RowSource
from pmle.models.tracing.modes import has_loop
from pmle.numerics.graphs import metering

_first: "WeakKeyDictionary[RowSource, metering.Budget]" = WeakKeyDictionary()
"""The budget of the first objective of some rows, which is that of their fit."""


def budget_for(problem: Problem) -> metering.Budget | None:
    """A new budget, unless the model's cost is the same everywhere."""
    program, jaxpr = problem.program, problem.program.graphs.function.structure.jaxpr
    if problem.model.is_numeric:
        cheap: float = metering.CHEAP_CALLS
    elif program.traceable and has_loop(jaxpr):
        cheap = program.shared.get("cheap steps", lambda: metering.cheap_steps(jaxpr))
    else:
        return None
    first = _first.get(problem.rows)
    budget = metering.Budget(cheap, first.ceiling if first else math.inf)
    _first.setdefault(problem.rows, budget)
    return budget
