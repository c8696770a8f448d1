"""A fit by REML or with smooths: the usual search, and a climb from each maximum that it finds.

That search is for the maximum likelihood, with every smooth held straight.
"""

import dataclasses
from dataclasses import dataclass

import numpy as np

from pmle.errors import ModelError, listing
from pmle.fitting.edges import NEAR_EDGE
from pmle.fitting.evaluate.integrated import integrated_scalars
from pmle.fitting.evaluate.objective import ModelObjective
from pmle.fitting.evaluate.smoothed import Smoothed, sd_coordinates
from pmle.fitting.search.options import REFIT, Options
from pmle.fitting.solve import ObjectiveOf, Solution, refit, solve
from pmle.models.problem import Problem
from pmle.numerics.arrays import EitherArray
from pmle.optimize.driver import Recorder
from pmle.optimize.progress import Progress
from pmle.verdict.findings import CONVERGED, STATUSES, Verdict


@dataclass(frozen=True)
class _Anchor:
    """A `Penalty` that keeps at 0 some coordinates which nothing else depends on."""

    held: np.ndarray

    def added_to(
        self, packed: np.ndarray, z: np.ndarray, columns: EitherArray | None
    ) -> np.ndarray:
        offsets = np.where(self.held, z, 0.0)
        products = [] if columns is None else [self.held[:, None] * np.asarray(columns)]
        return packed + np.concatenate([offsets @ offsets / 2, offsets, *products], axis=None)


def solve_in_stages(
    problem: Problem,
    start: np.ndarray,
    given: np.ndarray,
    options: Options,
    progress: Progress | None = None,
    checkpoint: Recorder | None = None,
    objective_of: ObjectiveOf = ModelObjective,
) -> Solution:
    """What `solve` gives, for a first fit that may be by REML or have smooths."""
    integrated = integrated_scalars(problem.layout, problem.binding.reml)
    plain = problem.replace(binding=dataclasses.replace(problem.binding, reml=()))
    if not problem.is_smoothed:
        pilot = solve(plain, start, given, options, progress, checkpoint, objective_of)
        if not integrated.any():
            return pilot
        return _climb_from(pilot, _inside(pilot), problem, options)
    if problem.binding.sampling:
        raise ModelError(
            'a smooth needs a true likelihood, and weighting="sampling" gives none. Use a spline '
            "with fixed degrees of freedom, such as ns(x, 4)."
        )
    sds, layout = sd_coordinates(problem), problem.layout
    straight = plain.replace(holds_curves=True, penalty=_Anchor(sds))
    begun = np.where(sds, 0.0, start)
    pilot = solve(straight, begun, given | (sds & given[~sds].all()), options, progress, checkpoint)
    # A variance that the straight fit has no use for may well matter beside the curves.
    again = pilot.verdict.named(layout, "boundary", "diverged")[layout.scalar_of] | sds
    z = start if given.all() else np.where(again, start, _inside(pilot))
    smoothed = ModelObjective(problem).restricted
    assert isinstance(smoothed, Smoothed)
    return _climb_from(pilot, smoothed.half_smoothed(z, sds & ~given), problem, options)


def refit_in_stages(problem: Problem, z: np.ndarray, objective_of: ObjectiveOf) -> Verdict:
    """What `refit` gives, for a replicate that may be by REML.

    If the integral has no peak at z, a plain fit finds a start or shows that there is none, far
    sooner than a search for one would.
    """
    if problem.binding.reml and not ModelObjective(problem).is_finite(z):
        return solve_in_stages(problem, z, np.ones(len(z), bool), REFIT).verdict
    return refit(problem, z, objective_of)


def _inside(pilot: Solution) -> np.ndarray:
    """The coordinates at which a fit ended, but just inside any edge."""
    layout, verdict = pilot.objective.layout, pilot.verdict
    return verdict.z if verdict.status == "regular" else layout.from_edge(verdict.z, NEAR_EDGE)


def _climb_from(pilot: Solution, z: np.ndarray, problem: Problem, options: Options) -> Solution:
    """The problem's maximum from z, which comes from its `pilot` fit."""
    layout, verdict = problem.layout, pilot.verdict
    integrated = integrated_scalars(layout, problem.binding.reml)
    blamed = integrated & verdict.named(layout, "unidentified", "diverged")
    if blamed.any() or not ModelObjective(problem).is_finite(z):
        names = np.array(layout.names)[blamed if blamed.any() else integrated].tolist()
        names += [smooth.latent for smooth in problem.model.smooths if not blamed.any()]
        what = "reml" if integrated.any() else "s()"
        reasons = " ".join(found.message for found in verdict.findings if found.kind in STATUSES)
        raise ModelError(
            f"{what} needs a smooth peak in {listing(names)} to integrate over, and there is none. "
            f"Without {what} the fit is {verdict.status}. {reasons}".strip()
        )
    # The pilot held the smooths' sds at 0, so its rivals take them from z.
    rivals = tuple(np.where(sd_coordinates(problem), z, rival) for rival in verdict.rivals)
    climbs = dataclasses.replace(REFIT, max_steps=options.max_steps, rivals=rivals)
    solution = solve(problem, z, np.ones(len(z), bool), climbs)
    known = {found.kind for found in solution.verdict.findings}.union(STATUSES, ["multimodal"])
    remarks = [found for found in verdict.findings if found.kind not in known]
    smoothed = solution.objective.restricted
    if isinstance(smoothed, Smoothed) and solution.verdict.status in CONVERGED:
        remarks += smoothed.doubts(solution.verdict.z)
    return dataclasses.replace(
        pilot,
        objective=solution.objective,
        verdict=solution.verdict.with_findings(remarks),
        losses=solution.losses,
    )
