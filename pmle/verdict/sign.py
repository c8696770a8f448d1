"""Recognise a negative log-likelihood, which users of minimisers return by habit."""

import numpy as np

from pmle.optimize.driver import Driver
from pmle.optimize.objective import Divided, Objective
from pmle.verdict.findings import Finding, Verdict
from pmle.verdict.regular import regular

_STEPS = 200
_MESSAGE = (
    "The function has a clear minimum, and rises from it to no peak. Does it return a "
    "negative log-likelihood or a sum of squares? pmle maximises, so change its sign."
)


def checked(objective: Objective, start: np.ndarray, verdict: Verdict) -> Verdict:
    """The verdict, with a hint if the climb ran off and the function has a clear minimum."""
    if verdict.status not in ("boundary", "diverged", "unbounded", "unfinished"):
        return verdict
    driver = Driver(Divided(objective, -1.0))
    lowest = driver.newton(start, _STEPS)
    if not lowest.value < -verdict.value or regular(driver, lowest) is None:
        return verdict
    # On an edge, a convex log-likelihood does have its maximum, so the status stands.
    return verdict.with_findings([Finding(verdict.status, (), _MESSAGE)])
