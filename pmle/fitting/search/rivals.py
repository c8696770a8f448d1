"""Remarks on the ends that a search did not report: other maxima, collapses and spikes."""

import numpy as np

from pmle.errors import listing
from pmle.models.problem import Problem
from pmle.optimize.driver import Driver, Point
from pmle.verdict.findings import Finding, Verdict
from pmle.verdict.regular import regular_verdict

EQUAL_LOSS = 1e-5
"""In nats. Two climbs that end this close are equally high."""
CLOSE_LOSS = 1e-4
"""In nats. A start that ends this close to the best agrees with it."""
_FEW_NATS = 5.0
"""A maximum that is less than this below the best is a rival."""
_ELSEWHERE, _ELSEWHERE_SHARE = 0.1, 1e-6
"""In standard errors, and as a share of a value. A maximum beyond their sum is another one."""
_SAME_TERM = 1e-3
"""In nats. Two points at which no row's term differs by more describe the same distribution."""
_SPIKE_GAIN = 3.0
"""In nats. A spike gains at least this much on the one row that it fits."""


def _term_gains(problem: Problem, z: np.ndarray, other: np.ndarray) -> np.ndarray:
    """How much higher each row's or unit's term is at z than at the other point."""
    rows = problem.rows.in_memory(problem)
    with np.errstate(invalid="ignore"):
        return np.nan_to_num(rows.terms(rows.params(z)) - rows.terms(rows.params(other)))


def _differing(driver: Driver, verdict: Verdict, point: Point) -> np.ndarray:
    """The positions of the scalars in which a point is not at the verdict's maximum."""
    assert verdict.root is not None
    layout = driver.layout
    values = layout.values(verdict.z)
    errors = np.linalg.norm(layout.derivatives(verdict.z, verdict.root), axis=1)
    slack = _ELSEWHERE * errors + _ELSEWHERE_SHARE * np.abs(values)
    return np.flatnonzero(np.abs(layout.values(point.z) - values) > slack)


def among(
    driver: Driver, problem: Problem, verdict: Verdict, others: list[Point], is_mixture: bool
) -> list[Point]:
    """Of the other ends, which are in order, one regular maximum of each height that is a rival."""
    found: list[Point] = []
    for point in others:
        gap = point.value - verdict.value
        if not -EQUAL_LOSS < gap < _FEW_NATS or (
            found and point.value < found[-1].value + CLOSE_LOSS
        ):
            continue
        if not (_differing(driver, verdict, point).size and regular_verdict(driver, point)):
            continue
        # An equally high maximum may be the same one, with other labels, signs or phases.
        is_same = gap < CLOSE_LOSS and (
            is_mixture or np.abs(_term_gains(problem, verdict.z, point.z)).max() < _SAME_TERM
        )
        found += [] if is_same else [point]
    return found


def about_maximum(driver: Driver, verdict: Verdict, rival: Point) -> Finding:
    """The remark on a rival."""
    layout, gap = driver.layout, rival.value - verdict.value
    there, differs = layout.values(rival.z), _differing(driver, verdict, rival)
    height = f"{gap * driver.objective.unit:.4g} lower" if gap > CLOSE_LOSS else "equally high"
    where = listing(f"{layout.names[i]} = {there[i]:.6g}" for i in differs)
    message = (
        f"There is more than one maximum: the next best found is {height}, at {where}. The errors "
        "describe this one only."
    )
    return Finding("multimodal", tuple(layout.names[i] for i in differs), message)


def is_spike(problem: Problem, best: Verdict, proper: Verdict, unit: float) -> bool:
    """Whether an irregular end is above a regular maximum only through one row that it fits."""
    gains = _term_gains(problem, best.z, proper.z)
    return gains.size > 1 and bool(
        gains.max() > max(_SPIKE_GAIN, unit * (proper.value - best.value))
    )


def about_spike(spike: Verdict, proper: Verdict, driver: Driver) -> Finding:
    """The remark that a spike was passed over."""
    names = spike.findings[0].parameters
    nats = (proper.value - spike.value) * driver.objective.unit
    message = (
        f"Other starts ended {nats:.4g} higher at a degenerate spike in {listing(names)}, which "
        "fits a single row. This is the best proper maximum found; check that row for an outlier."
    )
    return Finding("collapse", names, message)


def about_collapse(collapsed: Verdict) -> Finding:
    """The remark that an unbounded end was passed over."""
    names = collapsed.findings[0].parameters
    message = (
        f"Other starts found the objective unbounded, collapsing in {', '.join(names)}. This is "
        "the best proper maximum found; a prior or a lower bound would remove the collapse."
    )
    return Finding("collapse", names, message)
