"""Say so if a model's noise, or an exception that it raised, bears on the verdict.

This concerns only models that run other people's code: solvers, integrals and callbacks.
"""

import numpy as np

from pmle.errors import described
from pmle.fitting.evaluate.objective import ModelObjective
from pmle.numerics import callbacks
from pmle.verdict.findings import Cause, Finding, Verdict, unfinished

_HARMLESS, _MOST_FOR_DIAGNOSIS = 1e-8, 1e-6
"""In nats. Less noise than the first leaves four digits in the standard errors. With more than the
second, a flat direction, a bound or a kink cannot be told from it."""
_ROUNDING = 1e-13
"""Noise below this share of the loss is only rounding error."""
_ERROR_FACTOR = 1.0
"""The relative error of a standard error is about this times the square root of the noise."""
_REMEDY = (
    "Tighten the tolerance of any solver or integral in it, compute in float64, and draw any "
    "random numbers once, outside the function."
)


def reviewed(objective: ModelObjective, verdict: Verdict) -> Verdict:
    """The verdict, with what there is to say about noise and exceptions at its point."""
    if objective.exact or not objective.size:
        return verdict
    with callbacks.failures() as errors:
        noise = objective.noise(verdict.z)
    remarks = []
    if verdict.status != "regular" and errors:
        message = f"Right beside the estimates, the function raised {described(errors[-1])}."
        remarks.append(Finding("exception", (), message))
    if noise > _HARMLESS + _ROUNDING * abs(verdict.value):
        message = f"The function's values have noise of about {noise:.0e} nats"
        if verdict.status == "regular":
            error = _ERROR_FACTOR * np.sqrt(noise)
            message += f", so the standard errors may be off by {100 * error:.1g}%"
        elif noise > _MOST_FOR_DIAGNOSIS:
            verdict = unfinished(objective.layout, verdict.z, verdict.value, Cause.NOISE)
        remarks.append(Finding("precision", (), f"{message}. {_REMEDY}"))
    return verdict.with_findings(remarks)
