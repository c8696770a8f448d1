"""Recognise a negative log-likelihood, which users of minimisers return by habit."""

import numpy as np

from pmle.optimize.driver import Driver
from pmle.optimize.objective import Divided, Objective
from pmle.verdict.findings import Finding, Verdict
from pmle.verdict.regular import regular_verdict

_NEWTON_STEPS = 200
"""The budget for finding a minimum. It is small because the result is only a hint."""
_MESSAGE = (
    "The function has a clear minimum, and rises from it to no peak. Does it return a "
    "negative log-likelihood or a sum of squares? pmle maximises, so change its sign."
)


def checked(objective: Objective, start: np.ndarray, verdict: Verdict) -> Verdict:
    """The verdict, with a hint if it found no peak and the function has a regular minimum."""
    if verdict.status not in ("boundary", "diverged", "unbounded", "unfinished"):
        return verdict
    driver = Driver(Divided(objective, -1.0))
    lowest = driver.newton(start, _NEWTON_STEPS)
    if not lowest.value < -verdict.value or regular_verdict(driver, lowest) is None:
        return verdict
    # On an edge, a convex log-likelihood does have its maximum, so the status stands.
    return verdict.with_findings([Finding(verdict.status, (), _MESSAGE)])
