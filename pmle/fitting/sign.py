"""Recognise a negative log-likelihood, which users of minimisers return by habit."""

import dataclasses
from typing import Any

import numpy as np

from pmle.fitting.diagnosis import regular
from pmle.fitting.driver import Driver
from pmle.fitting.objective import Objective
from pmle.fitting.verdict import Finding, Verdict

_STEPS = 200
_MESSAGE = (
    "The function has a clear minimum, and rises from it to no peak. Does it return a "
    "negative log-likelihood or a sum of squares? pmle maximises, so change its sign."
)


class _Negated(Objective):
    """Minus another objective, from the same compiled code."""

    def __init__(self, objective: Objective) -> None:
        super().__init__(objective.bound)
        self.on_host = True

    def derivatives(self, z: np.ndarray, basis: np.ndarray | None = None) -> tuple[Any, ...]:
        return tuple(-own for own in super().derivatives(z, basis))


def checked(objective: Objective, start: np.ndarray, verdict: Verdict) -> Verdict:
    """The verdict, or another if terms written by hand have a minimum where a peak should be."""
    ran_off = verdict.status in ("boundary", "diverged", "unbounded", "unfinished")
    if not (ran_off and objective.program.by_hand):
        return verdict
    driver = Driver(_Negated(objective))
    lowest = driver.climb(start, _STEPS)
    if not lowest.value < -verdict.value or regular(driver, lowest) is None:
        return verdict
    # On an edge, a convex log-likelihood does have its maximum, so the status stands.
    found = Finding(verdict.status, (), _MESSAGE)
    return dataclasses.replace(verdict, findings=(*verdict.findings, found))
