"""Judge the ends of several climbs, and pick the one to report."""

import dataclasses
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pmle.fitting.search.options import NEWTON_STEPS, Options
from pmle.models.problem import Problem
from pmle.optimize.driver import Driver, Point
from pmle.verdict.diagnose import diagnose, unbounded
from pmle.verdict.findings import CONVERGED, Finding, Verdict, unfinished
from pmle.verdict.regular import NEGLIGIBLE, regular

SAME = 1e-5
"""In nats. Two climbs that end this close are equally high."""
_AGREE = 1e-4
"""In nats. A start that ends this close to the best agrees with it."""
_POLISH = 1e-9
"""In nats. If judging a point gains more than this, that counts as one more step."""
_RIVAL_GAP, _RIVAL_SHARE = 1e-2, 0.003
"""A rival is at least this many nats below the best, and at most this share of the objective. More
rows could reverse such a ranking."""
_ELSEWHERE, _ELSEWHERE_SHARE = 0.1, 1e-6
"""In standard errors, and as a share of a value. A maximum beyond their sum is another one."""
_MOST_DIAGNOSES = 12
"""Beyond this many ends, only regular ones are judged, since a diagnosis takes many climbs."""


@dataclass(frozen=True)
class Outcome:
    """The verdict to report, the losses on the way to it, and how many starts reached it."""

    verdict: Verdict
    trace: tuple[float, ...]
    tried: int = 1
    agreed: int = 1
    rivals: tuple[np.ndarray, ...] = ()
    """The next best maxima."""

    def times(self, factor: float) -> "Outcome":
        """The outcome for the objective times a constant."""
        root = None if self.verdict.root is None else self.verdict.root / np.sqrt(factor)
        verdict = dataclasses.replace(self.verdict, value=factor * self.verdict.value, root=root)
        trace = tuple(factor * loss for loss in self.trace)
        return dataclasses.replace(self, verdict=verdict, trace=trace)


class _Judged(NamedTuple):
    verdict: Verdict
    point: Point


def _is_stationary(point: Point) -> bool:
    """Whether the slope has vanished, in units of each coordinate's own curvature."""
    return bool(
        np.all(np.abs(point.grad) <= NEGLIGIBLE * np.sqrt(np.abs(point.hessian.diagonal())))
    )


class Judge:
    """Gives each climb's end its verdict, once."""

    def __init__(self, driver: Driver, problem: Problem, options: Options) -> None:
        self.driver, self.problem, self.options = driver, problem, options
        self._verdicts: dict[int, Verdict] = {}
        self._flawed: set[int] = set()

    def verdict(self, point: Point) -> Verdict:
        """What a climb's end is."""
        if id(point) not in self._verdicts:
            self._verdicts[id(point)] = self._judge(point)
        return self._verdicts[id(point)]

    def is_flawed(self, point: Point) -> bool:
        """Whether the verdict on a point is that its integral cannot be trusted."""
        self.verdict(point)
        return id(point) in self._flawed

    def _flaw(self, point: Point) -> str | None:
        """Why an integral is too inexact here to be worth a verdict, if it is."""
        if (integral := self.problem.rows.integral) is None:
            return None
        if regular(self.driver, point) is None and integral.is_kinked(self.problem.params(point.z)):
            return "kinked"
        return "rough" if self.problem.is_rough(point.z) else None

    def _judge(self, point: Point) -> Verdict:
        driver = self.driver
        if cause := self._flaw(point):
            # A scale that has collapsed leaves rounding error in the integrand, which looks kinked.
            if cause == "kinked" and (verdict := unbounded(driver, point)) is not None:
                return verdict
            self._flawed.add(id(point))
            return unfinished(driver.layout, point.z, point.value, cause)
        if self.options.stepper is None and (point.stopped or self.options.max_steps is None):
            return diagnose(driver, point)
        # The verdict is on the point that this optimiser reached within its budget, not a better.
        if (verdict := regular(driver, point)) is None:
            onward = driver.newton(point.z, NEWTON_STEPS)
            verdict = diagnose(driver, onward) if onward.value > point.value - SAME else None
        if verdict is None or verdict.value < point.value - SAME:
            cause = "stall" if point.stopped else "steps"
            return unfinished(driver.layout, point.z, point.value, cause)
        return verdict

    def choose(self, points: list[Point], mixes: bool) -> Outcome:
        """The highest maximum. A converged start outranks an unbounded one."""
        ranked = sorted(points, key=lambda point: (round(point.value, 5), point is not points[0]))
        best, collapsed = self._best(ranked, mixes)
        verdict, point = collapsed if collapsed and best.verdict.status not in CONVERGED else best
        if verdict.status in CONVERGED:
            remarks = [_about_collapse(collapsed.verdict)] if collapsed else []
            remarks += self._about_other_maxima(verdict, ranked, mixes) if len(points) > 1 else []
            verdict = verdict.with_findings(remarks)
        agreed = sum(abs(other.value - point.value) < _AGREE for other in points)
        trace = point.trace + ((verdict.value,) if verdict.value < point.value - _POLISH else ())
        heights = {round(other.value, 3): other.z for other in ranked[::-1]}
        rivals = [
            heights[value]
            for value in sorted(heights)
            if _RIVAL_GAP < value - verdict.value < _RIVAL_SHARE * abs(verdict.value)
        ]
        return Outcome(verdict, trace, len(points), agreed, tuple(rivals[:2]))

    def _best(self, ranked: list[Point], mixes: bool) -> tuple[_Judged, _Judged | None]:
        """Judge ends from the highest down, until none can win. Also gives any unbounded one."""
        judged: list[_Judged] = []
        collapsed = None

        def rank(entry: _Judged) -> tuple[int, float, bool]:
            status = entry.verdict.status
            # In a mixture, a start that will not finish is on its way to a collapse.
            tier = {"unbounded": 1, "unfinished": 2 if mixes else 0}.get(status, 0)
            return tier, round(entry.verdict.value, 4), status not in CONVERGED

        for point in ranked:
            best = min(judged, key=rank, default=None)
            if best and rank(best)[0] == 0:
                # An equally high start may still finish where this one did not.
                slack = SAME if best.verdict.status == "unfinished" else -SAME
                if point.value > best.verdict.value + slack:
                    break
            # Once one collapse is known, the starts that never came to rest are more of the same.
            if collapsed and len(judged) > 1 and not _is_stationary(point):
                continue
            if len(judged) < _MOST_DIAGNOSES or regular(self.driver, point):
                judged.append(_Judged(self.verdict(point), point))
                if not collapsed and judged[-1].verdict.status == "unbounded":
                    collapsed = judged[-1]
        return min(judged, key=rank), collapsed

    def _about_other_maxima(
        self, verdict: Verdict, ranked: list[Point], mixes: bool
    ) -> list[Finding]:
        """A remark on the next best regular maximum, if a start found one."""
        assert verdict.root is not None
        layout = self.driver.layout
        values = layout.values(verdict.z)
        errors = np.linalg.norm(layout.derivatives(verdict.z, verdict.root), axis=1)
        slack = _ELSEWHERE * errors + _ELSEWHERE_SHARE * np.abs(values)
        for point in ranked:
            gap = point.value - verdict.value
            differs = np.abs(layout.values(point.z) - values) > slack
            # In a mixture, an equally high maximum elsewhere is the same one under other labels.
            is_other = gap > _AGREE or (gap > -SAME and not mixes and differs.any())
            if is_other and regular(self.driver, point) is not None:
                nats = gap * self.driver.objective.unit
                message = (
                    "There is more than one maximum: the next best found is "
                    f"{f'{nats:.4g} lower' if gap > _AGREE else 'equally high'}. The errors "
                    "describe this one only; raise starts= to search further."
                )
                names = tuple(layout.names[i] for i in np.flatnonzero(differs))
                return [Finding("multimodal", names, message)]
        return []


def _about_collapse(collapsed: Verdict) -> Finding:
    names = collapsed.findings[0].parameters
    message = (
        f"Other starts found the objective unbounded, collapsing in {', '.join(names)}. This is "
        "the best proper maximum found; a prior or a lower bound would remove the collapse."
    )
    return Finding("collapse", names, message)
