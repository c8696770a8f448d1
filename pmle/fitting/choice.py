"""Judge the ends of several climbs, and pick the one to report."""

import dataclasses
from dataclasses import dataclass

import numpy as np

from pmle.fitting.diagnosis import diagnose, regular, unbounded
from pmle.fitting.driver import Driver, Point
from pmle.fitting.options import NEWTON_STEPS, Options
from pmle.fitting.verdict import CONVERGED, Finding, Verdict, unfinished

_RIVAL = 0.003
SAME = 1e-5
_MOST_DIAGNOSES = 12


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


def _at_rest(point: Point) -> bool:
    """Whether the slope has vanished, in units of each coordinate's own curvature."""
    return bool(np.all(np.abs(point.grad) <= 1e-3 * np.sqrt(np.abs(point.hessian.diagonal()))))


class Judge:
    """Gives each point its verdict, once."""

    def __init__(self, driver: Driver, options: Options, unit: float) -> None:
        self.driver, self.options, self.newton = driver, options, options.optimizer is None
        self._unit = unit
        self._verdicts: dict[int, Verdict] = {}
        self._flawed: set[int] = set()

    def is_flawed(self, point: Point) -> bool:
        """Whether the verdict on a point is that its integral cannot be trusted."""
        self.verdict(point)
        return id(point) in self._flawed

    def _flaw(self, point: Point) -> str | None:
        """Why an integral is too inexact here to be worth a verdict, if it is."""
        layout, bound = self.driver.layout, self.driver.objective.bound
        if bound.program.effort == 1:
            return None
        params = layout.tree(layout.values(point.z))
        if regular(self.driver, point) is None and bound.is_kinked(params):
            return "kinked"
        return "rough" if bound.is_rough(params) else None

    def verdict(self, point: Point) -> Verdict:
        """What a climb's end is."""
        if id(point) not in self._verdicts:
            self._verdicts[id(point)] = self._judge(point)
        return self._verdicts[id(point)]

    def _judge(self, point: Point) -> Verdict:
        driver = self.driver
        if cause := self._flaw(point):
            # A scale that has collapsed leaves rounding error in the integrand, which looks kinked.
            if cause == "kinked" and (verdict := unbounded(driver, point)) is not None:
                return verdict
            self._flawed.add(id(point))
            return unfinished(driver.layout, point.z, point.value, cause)
        if self.newton and (point.stopped or self.options.max_steps is None):
            return diagnose(driver, point)
        # The verdict is on the point that this optimiser reached within its budget, not a better.
        if (verdict := regular(driver, point)) is None:
            onward = driver.climb(point.z, NEWTON_STEPS)
            verdict = diagnose(driver, onward) if onward.value > point.value - SAME else None
        if verdict is None or verdict.value < point.value - SAME:
            return unfinished(
                driver.layout, point.z, point.value, "stall" if point.stopped else "steps"
            )
        return verdict

    def choose(self, points: list[Point], mixes: bool) -> Outcome:
        """The highest maximum. A converged start outranks an unbounded one."""
        with_first = points[0]
        ranked = sorted(points, key=lambda point: (round(point.value, 5), point is not with_first))
        judged: list[tuple[Verdict, Point]] = []

        def rank(entry: tuple[Verdict, Point]) -> tuple[int, float, int]:
            status = entry[0].status
            # In a mixture, a start that will not finish is on its way to a collapse.
            fails = status == "unbounded" or (mixes and status == "unfinished")
            tier = 1 + (status == "unfinished") if fails else 0
            return tier, round(entry[0].value, 4), status not in CONVERGED

        for point in ranked:
            best = min(judged, key=rank, default=None)
            if best and rank(best)[0] == 0:
                # An equally high start may still finish where this one did not.
                slack = SAME if best[0].status == "unfinished" else -SAME
                if point.value > best[0].value + slack:
                    break
            # Once one collapse is known, the starts that never came to rest are more of the same.
            doomed = len(judged) > 1 and not _at_rest(point)
            doomed &= any(verdict.status == "unbounded" for verdict, _ in judged)
            if not doomed and (len(judged) < _MOST_DIAGNOSES or regular(self.driver, point)):
                judged.append((self.verdict(point), point))
        verdict, point = min(judged, key=rank)
        collapsed = next((v for v, _ in judged if v.status == "unbounded"), None)
        if collapsed and verdict.status not in CONVERGED:
            verdict, point = next(entry for entry in judged if entry[0] is collapsed)
        agreed = sum(abs(other.value - point.value) < 10 * SAME for other in points)
        remarks = (
            self._remarks(verdict, ranked, collapsed, mixes) if verdict.status in CONVERGED else []
        )
        verdict = dataclasses.replace(verdict, findings=(*verdict.findings, *remarks))
        trace = point.trace + ((verdict.value,) if verdict.value < point.value - 1e-9 else ())
        levels = {round(other.value, 3): other for other in ranked[::-1]}
        near = [
            other.z
            for level, other in sorted(levels.items())
            if 1e-2 < level - verdict.value < _RIVAL * abs(verdict.value)
        ]
        return Outcome(verdict, trace, len(points), agreed, tuple(near[:2]))

    def _remarks(
        self, verdict: Verdict, ranked: list[Point], collapsed: Verdict | None, mixes: bool
    ) -> list[Finding]:
        layout, remarks = self.driver.layout, []
        if collapsed is not None:
            names = collapsed.findings[0].parameters
            message = (
                "Other starts found the objective unbounded, collapsing in "
                f"{', '.join(names)}. This is the best proper maximum found; a prior or a lower "
                "bound would remove the collapse."
            )
            remarks.append(Finding("collapse", names, message))
        if len(ranked) == 1:
            return remarks
        assert verdict.root is not None
        values, errors = (
            layout.values(verdict.z),
            np.linalg.norm(layout.derivatives(verdict.z, verdict.root), axis=1),
        )
        for point in ranked:
            gap = point.value - verdict.value
            differs = np.abs(layout.values(point.z) - values) > 0.1 * errors + 1e-6 * np.abs(values)
            # In a mixture, an equally high maximum elsewhere is the same one under other labels.
            other = gap > 10 * SAME or (gap > -SAME and not mixes and differs.any())
            if other and regular(self.driver, point) is not None:
                names = tuple(layout.names[i] for i in np.flatnonzero(differs))
                height = f"{gap * self._unit:.4g} lower" if gap > 10 * SAME else "equally high"
                message = (
                    f"There is more than one maximum: the next best found is {height}. The errors "
                    "describe this one only; raise starts= to search further."
                )
                return [*remarks, Finding("multimodal", names, message)]
        return remarks
