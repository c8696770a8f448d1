"""Remark on the noise of a model that runs other people's code, and on its exceptions."""

from collections.abc import Iterator

import numpy as np

from pmle.errors import described
from pmle.fitting.evaluate.objective import ModelObjective
from pmle.numerics.graphs import callbacks
from pmle.verdict import values
from pmle.verdict.findings import Cause, Finding, Verdict, finding, unfinished

_HARMLESS, _HARMLESS_SHARE = 1e-8, 1e-13
"""In nats, and as a share. Less noise than their sum leaves four digits in a standard error."""
_GRAVE_SHIFT, _GRAVE_SHARE = 0.1, 0.05
"""Estimates that are off by so many standard errors, or errors off by this share, are no answer."""


def checked(objective: ModelObjective, verdict: Verdict) -> Verdict:
    """The verdict, with what a look around the estimates shows of the user's own code."""
    if not objective.size:
        return verdict
    remarks = [] if objective.exact else list(_about_noise(objective, verdict))
    if verdict.status == "regular" and _may_disagree(objective, verdict):
        verdict = _against_values(objective, verdict)
    return verdict.with_findings(remarks)


def _may_disagree(objective: ModelObjective, verdict: Verdict) -> bool:
    """Whether the errors rest on derivatives that are not JAX's own, of the loss as it stands."""
    problem, program = objective.problem, objective.problem.program
    if verdict.root is None or problem.rows.integral is not None or objective.restricted:
        return False
    return problem.model.is_numeric or program.has_own_rules


def _against_values(objective: ModelObjective, verdict: Verdict) -> Verdict:
    shift, share = values.disagreement(objective.value, verdict)
    if shift > _GRAVE_SHIFT or share > _GRAVE_SHARE:
        layout = objective.layout
        if not objective.problem.model.is_numeric:
            return unfinished(layout, verdict.z, verdict.value, Cause.WRONG_DERIVATIVES)
        return verdict.with_findings([finding(layout, Cause.ROUGH, np.flatnonzero(layout.free))])
    effects = [f"the estimates may be off by {shift:.1g} standard errors"] * (shift > 0)
    effects += [f"standard errors may be off by {100 * share:.1g}%"] * (share > 0)
    message = (
        f"The model's values do not quite follow its derivatives, so {' and '.join(effects)}, or "
        "more. Tighten the tolerance of any solver in it, and interpolate any table by a spline."
    )
    return verdict.with_findings([Finding("precision", (), message)] * bool(effects))


def _about_noise(objective: ModelObjective, verdict: Verdict) -> Iterator[Finding]:
    """The remarks on a model whose derivatives are differences."""
    with callbacks.failures() as errors:
        noise = objective.noise(verdict.z)
    if errors and verdict.status != "regular":
        yield Finding(
            "exception",
            (),
            f"Right beside the estimates, the model raised {described(errors[-1])}.",
        )
    if noise > _HARMLESS + _HARMLESS_SHARE * abs(verdict.value) and verdict.status != "unbounded":
        # At the step that balances them, noise and truncation each cost about the noise's root.
        effect = f", so standard errors may be off by {100 * np.sqrt(noise):.1g}%"
        yield Finding(
            "precision",
            (),
            f"The model's values have noise of about {noise:.0e} nats"
            f"{effect * (verdict.status == 'regular')}. Tighten the tolerance of any solver or "
            "integral in it, compute in float64, and draw any random numbers once, outside it.",
        )
