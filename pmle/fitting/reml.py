"""A fit by restricted maximum likelihood: the usual search, and one climb from where it ends."""

import dataclasses

import numpy as np

from pmle.errors import ModelError, listing
from pmle.fitting.estimation import NEAR_EDGE
from pmle.fitting.evaluate.integrated import integrated_scalars
from pmle.fitting.evaluate.objective import ModelObjective
from pmle.fitting.search.options import REFIT, Options
from pmle.fitting.solve import Solution, solve
from pmle.models.problem import Problem
from pmle.verdict.findings import STATUSES


def unrestricted(problem: Problem) -> Problem:
    """The same problem for maximum likelihood, with its integrals taken in the same way."""
    return problem.replace(binding=dataclasses.replace(problem.binding, reml=()))


def climb_from(pilot: Solution, problem: Problem, options: Options) -> Solution:
    """The problem's restricted maximum, from its `pilot` fit by maximum likelihood."""
    layout, verdict = problem.layout, pilot.verdict
    integrated = integrated_scalars(layout, problem.binding.reml)
    z = verdict.z if verdict.status == "regular" else layout.from_edge(verdict.z, NEAR_EDGE)
    blamed = integrated & verdict.named(layout, "unidentified", "diverged")
    if blamed.any() or not ModelObjective(problem).is_finite(z):
        names = np.array(layout.names)[blamed if blamed.any() else integrated]
        reasons = " ".join(found.message for found in verdict.findings if found.kind in STATUSES)
        raise ModelError(
            f"reml needs a smooth peak in {listing(names)} to integrate over, and there is none. "
            f"Without reml the fit is {verdict.status}. {reasons}".strip()
        )
    one_climb = dataclasses.replace(REFIT, max_steps=options.max_steps)
    solution = solve(problem, z, np.ones(len(z), bool), one_climb)
    known = {found.kind for found in solution.verdict.findings}.union(STATUSES)
    remarks = (found for found in verdict.findings if found.kind not in known)
    return dataclasses.replace(
        pilot,
        objective=solution.objective,
        verdict=solution.verdict.with_findings(remarks),
        losses=solution.losses,
    )
