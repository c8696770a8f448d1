"""Solve one problem: a fit, a fold, a profile point, or a group or replicate that `batch` left."""

import dataclasses
import itertools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from pmle.fitting.edges import NEAR_EDGE
from pmle.fitting.evaluate.objective import ModelObjective
from pmle.fitting.search.options import LARGEST_DENSE, REFIT, Options
from pmle.fitting.search.search import Search
from pmle.models.problem import Problem, Review
from pmle.numerics import blas
from pmle.optimize.driver import Recorder
from pmle.optimize.progress import Progress
from pmle.verdict.findings import CONVERGED, Finding, Verdict

_THREADED_SIZE = 100
"""From about this many coordinates, BLAS shares an eigendecomposition among threads."""

ObjectiveOf = Callable[[Problem], ModelObjective]
"""The way to evaluate a problem: alone, or `together` with others."""


@dataclass(frozen=True)
class Solution:
    """The best maximum that was found, and how."""

    objective: ModelObjective
    """Its problem has the quadrature points that proved to be enough."""
    verdict: Verdict
    losses: tuple[float, ...]
    """At the start and after each step."""
    tried: int
    agreed: int
    start_note: str
    """Why only one start was made, or what the starts had in common."""
    notes: tuple[str, ...]
    """Lines for the summary that say how any latents were integrated out."""


def solve(
    problem: Problem,
    z: np.ndarray,
    has_start: np.ndarray,
    options: Options,
    progress: Progress | None = None,
    checkpoint: Recorder | None = None,
    objective_of: ObjectiveOf = ModelObjective,
) -> Solution:
    """Search from z, of which `has_start` marks the coordinates that the user gave.

    If the integrals over the problem's own rows prove inexact at the end, the search goes on with
    more points. A refit begins with its fit's points, and adds to them if they are far too few.
    """
    integral, outcomes, review = problem.rows.integral, [], Review()
    remarks: list[Finding] = []  # These are on collapses, which only the first search sees.
    if integral is not None and not options.refit:
        problem = problem.with_points(integral.first_points(problem.params(z)))
    while True:
        objective = objective_of(problem)
        with blas.one_thread_if(_THREADED_SIZE <= objective.size <= LARGEST_DENSE):
            outcomes.append(Search(objective, options, progress, checkpoint).run(z, has_start))
        verdict = outcomes[-1].verdict
        converged = verdict.status in CONVERGED
        if integral is None or (options.refit and converged):
            break
        spread = None
        if converged and verdict.root is not None:
            spread = problem.layout.derivatives(verdict.z, np.nan_to_num(verdict.root))
        params = problem.layout.tree(objective.values(verdict.z))
        review = integral.review(params, problem.program.points, spread)
        if review.points <= problem.program.points:
            break
        problem = problem.with_points(review.points)
        if converged:
            z, has_start = problem.layout.from_edge(verdict.z, NEAR_EDGE), np.ones(len(z), bool)
            options = dataclasses.replace(options, starts=1, rivals=verdict.rivals)
            remarks += [found for found in verdict.findings if found.kind == "collapse"]
    blocks = [problem.layout.blocks[name] for name in review.parameters]
    names = tuple(name for block in blocks for name in block.names())
    remarks += [Finding("quadrature", names, doubt) for doubt in review.doubts]
    verdict = verdict.with_findings(remarks)
    losses = tuple(itertools.chain(*(outcome.trace for outcome in outcomes)))
    first = outcomes[0]
    reason = str(first.start_note or "")
    return Solution(objective, verdict, losses, first.tried, first.agreed, reason, review.notes)


def refit(problem: Problem, z: np.ndarray, objective_of: ObjectiveOf = ModelObjective) -> Verdict:
    """One climb from z, the estimates of a fit to nearly the same problem."""
    return solve(problem, z, np.ones(len(z), bool), REFIT, objective_of=objective_of).verdict
