"""Judge the ends of several climbs, and pick the one to report."""

import dataclasses
import enum
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pmle.fitting.search import rivals
from pmle.fitting.search.options import NEWTON_STEPS, Options
from pmle.fitting.search.rivals import CLOSE_LOSS, EQUAL_LOSS
from pmle.models.problem import Problem
from pmle.optimize.driver import Driver, Point
from pmle.optimize.steps import RidgePenalty
from pmle.verdict.diagnose import diagnose, unbounded_verdict
from pmle.verdict.findings import CONVERGED, Cause, Verdict, unfinished
from pmle.verdict.regular import NEGLIGIBLE, regular_verdict
from pmle.verdict.values import contradict_gradient

_EXTRA_STEP_GAIN = 1e-9
"""In nats. If judging a point gains more than this, that counts as one more step."""
_RUNNER_UP_GAP, _RUNNER_UP_SHARE = 1e-2, 0.003
"""A runner-up's gap from the best exceeds this many nats, and is under this share of the loss."""
_MOST_NOISE, _NOISE_SHARE = 1e-6, 1e-13
"""In nats, and as a share. More noise than their sum hides flat directions, bounds and kinks."""
_MOST_DIAGNOSES = 12
"""Beyond this many ends, only regular ones are judged, since a diagnosis takes many climbs."""
_MOST_RUNNERS_UP = 2
"""Each runner-up that a subsample finds costs a climb on all the rows."""
_RETREAT_PENALTIES, _RETREAT_STEPS = 4.0 ** np.arange(8), 20
"""In nats at the point. Each penalty is tried in turn, for this many steps."""
_POINT_DECIMALS, _VERDICT_DECIMALS, _RUNNER_UP_DECIMALS = 5, 4, 3
"""Losses are compared to this many decimals of a nat, so that rounding does not break ties."""


class StartNote(enum.StrEnum):
    """Why a search made only one start, or what its starts had in common, for the summary."""

    LINEAR = "one start suffices for a GLM or a standard family"
    GIVEN = "one start, from init"
    HELD = "all with the values in init"
    ASKED = "one start, as asked"
    LARGE = "one start, as the model is large; starts= makes more"


class End(NamedTuple):
    """Where a climb ended. It stands for `agreed` starts that ended as high."""

    point: Point
    agreed: int = 1


@dataclass(frozen=True)
class Outcome:
    """The verdict to report, the losses on the way to it, and how many starts reached it."""

    verdict: Verdict
    trace: tuple[float, ...]
    tried: int = 1
    agreed: int = 1
    runners_up: tuple[np.ndarray, ...] = ()
    """The next best ends, if they are so close that more rows could put them first."""
    end: Point | None = None
    """Where the best climb ended, before any steps that the verdict took."""
    start_note: StartNote | None = None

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
    """Whether the gradient has vanished, in units of each coordinate's own curvature."""
    scale = np.sqrt(np.abs(point.hessian.diagonal()))
    return bool(np.all(np.abs(point.grad) <= NEGLIGIBLE * scale))


def _runners_up(ranked: list[Point], best: Verdict) -> tuple[np.ndarray, ...]:
    """One end of each height that is close to the best, or else the verdict's rivals."""
    by_loss = {round(other.value, _RUNNER_UP_DECIMALS): other.z for other in ranked[::-1]}
    close = tuple(
        by_loss[value]
        for value in sorted(by_loss)
        if _RUNNER_UP_GAP < value - best.value < _RUNNER_UP_SHARE * abs(best.value)
    )
    return (close or best.rivals)[:_MOST_RUNNERS_UP]


class Judge:
    """The verdicts on the ends of one search's climbs, each of which is computed only once."""

    def __init__(self, driver: Driver, problem: Problem, options: Options) -> None:
        self.driver, self.problem, self.options = driver, problem, options
        self._verdicts: dict[bytes, Verdict] = {}
        self._inexact: set[bytes] = set()

    def verdict(self, point: Point) -> Verdict:
        """The verdict on the end of a climb."""
        if point.z.tobytes() not in self._verdicts:
            self._verdicts[point.z.tobytes()] = self._judge(point)
        return self._verdicts[point.z.tobytes()]

    def is_inexact(self, point: Point) -> bool:
        """Whether the verdict on a point is that its loss or its integral cannot be trusted."""
        self.verdict(point)
        return point.z.tobytes() in self._inexact

    def _is_noisy(self, point: Point) -> bool:
        """Whether noise in a numeric model keeps this point from being diagnosed."""
        if not self.problem.model.is_numeric or regular_verdict(self.driver, point):
            return False
        self.driver.evaluate(point.z)
        return self.driver.objective.rounding() > _MOST_NOISE + _NOISE_SHARE * abs(point.value)

    def _is_misled(self, point: Point) -> bool:
        """Whether the climb stalled because the user's derivatives are not those of the values."""
        if not self.problem.program.has_own_rules or regular_verdict(self.driver, point):
            return False
        return contradict_gradient(self.driver.objective, point)

    def _inexactness(self, point: Point) -> Cause | None:
        """Why the loss, or an integral in it, is too inexact here to be worth a verdict."""
        if self.driver.objective.is_at_limit(point.z) and not regular_verdict(self.driver, point):
            return Cause.TOO_MANY_STEPS
        if point.stopped and self._is_noisy(point):
            return Cause.NOISE
        if (integral := self.problem.rows.integral) is None:
            return Cause.WRONG_DERIVATIVES if point.stopped and self._is_misled(point) else None
        irregular = regular_verdict(self.driver, point) is None
        if irregular and integral.is_kinked(self.problem.params(point.z)):
            return Cause.KINKED_INTEGRAND
        if not self.problem.is_rough(point.z):
            return None
        is_endless = not self.problem.program.has_prior and integral.has_constant_outcomes()
        return Cause.CONSTANT_GROUPS if is_endless else Cause.INEXACT_INTEGRAL

    def _where_integral_holds(self, point: Point) -> Point:
        """The point drawn back towards 0 by a ridge penalty, until its loss can be trusted."""
        z, weights = point.z, np.diag(1 / np.where(point.z == 0, 1.0, np.abs(point.z)))
        for strength in _RETREAT_PENALTIES:
            penalty = RidgePenalty(np.sqrt(strength) * weights, -z)
            z = self.driver.newton(z, _RETREAT_STEPS, penalty=penalty).z
            if not self.problem.is_rough(z):
                break
        return point._replace(z=z, value=self.driver.objective.value(z))

    def _judge(self, point: Point) -> Verdict:
        driver = self.driver
        if cause := self._inexactness(point):
            # A scale that has collapsed leaves rounding error, which looks like kinks or noise.
            may_be_rounding = cause in (
                Cause.KINKED_INTEGRAND,
                Cause.NOISE,
                Cause.WRONG_DERIVATIVES,
            )
            if may_be_rounding and (verdict := unbounded_verdict(driver, point)):
                return verdict
            self._inexact.add(point.z.tobytes())
            if cause is Cause.CONSTANT_GROUPS:
                point = self._where_integral_holds(point)
            return unfinished(driver.layout, point.z, point.value, cause)
        if self.options.stepper is None and (point.stopped or self.options.max_steps is None):
            return diagnose(driver, point)
        # The user chose the optimiser or the budget, so the verdict must be on the point that they
        # led to. If Newton's method can still improve on that point, the fit is unfinished.
        if (verdict := regular_verdict(driver, point)) is None:
            end = driver.newton(point.z, NEWTON_STEPS)
            verdict = diagnose(driver, end) if end.value > point.value - EQUAL_LOSS else None
        if verdict is None or verdict.value < point.value - EQUAL_LOSS:
            cause = Cause.NO_PROGRESS if point.stopped else Cause.OUT_OF_STEPS
            return unfinished(driver.layout, point.z, point.value, cause)
        return verdict

    def choose(self, ends: list[End], is_mixture: bool) -> Outcome:
        """The highest maximum. A converged start outranks an unbounded one, or a spike."""
        # The sort is stable, so among equally high ends the first start wins.
        points = [end.point for end in ends]
        ranked = sorted(points, key=lambda point: round(point.value, _POINT_DECIMALS))
        best, collapsed = self._best(ranked, is_mixture)
        verdict, point = collapsed if collapsed and best.verdict.status not in CONVERGED else best
        remarks = [rivals.about_collapse(collapsed.verdict)] if collapsed else []
        if verdict.status not in CONVERGED and (proper := self._beside_spike(verdict, ranked)):
            remarks = remarks or [rivals.about_spike(verdict, proper.verdict, self.driver)]
            verdict, point = proper
        if verdict.status in CONVERGED:
            others = [other for other in ranked if other is not point]
            found = rivals.among(self.driver, self.problem, verdict, others, is_mixture)
            remarks += [rivals.about_maximum(self.driver, verdict, rival) for rival in found[:1]]
            verdict = dataclasses.replace(verdict, rivals=tuple(rival.z for rival in found))
            verdict = verdict.with_findings(remarks)
        agreed = sum(end.agreed for end in ends if abs(end.point.value - point.value) < CLOSE_LOSS)
        improved = verdict.value < point.value - _EXTRA_STEP_GAIN
        trace = (*point.trace, verdict.value) if improved else point.trace
        runners_up = _runners_up(ranked, verdict)
        return Outcome(verdict, trace, len(points), max(agreed, 1), runners_up, point)

    def _beside_spike(self, best: Verdict, ranked: list[Point]) -> _Judged | None:
        """The highest regular maximum, if the best end is above it only by fitting one row."""
        for point in ranked:
            if point.value > best.value + CLOSE_LOSS and regular_verdict(self.driver, point):
                proper, unit = self.verdict(point), self.driver.objective.unit
                is_spike = rivals.is_spike(self.problem, best, proper, unit)
                return _Judged(proper, point) if is_spike and proper.status == "regular" else None
        return None

    def _best(self, ranked: list[Point], is_mixture: bool) -> tuple[_Judged, _Judged | None]:
        """Judge ends from the highest down, until none can win. Also returns any unbounded one."""
        judged: list[_Judged] = []
        collapsed = None

        # These statuses rank below any other, whatever their loss. In a mixture, a start that will
        # not finish is on its way to a collapse.
        demoted = {"unbounded": 1, "unfinished": 2} if is_mixture else {"unbounded": 1}

        def rank(entry: _Judged) -> tuple[int, float, bool]:
            status, value = entry.verdict.status, round(entry.verdict.value, _VERDICT_DECIMALS)
            return demoted.get(status, 0), value, status not in CONVERGED

        for point in ranked:
            best = min(judged, key=rank, default=None)
            if best and best.verdict.status not in demoted:
                # An equally high start may still finish where this one did not.
                slack = EQUAL_LOSS if best.verdict.status == "unfinished" else -EQUAL_LOSS
                if point.value > best.verdict.value + slack:
                    break
            # Once one collapse is known, ends that still have a gradient are more of the same.
            if collapsed and len(judged) > 1 and not _is_stationary(point):
                continue
            if len(judged) < _MOST_DIAGNOSES or regular_verdict(self.driver, point):
                judged.append(_Judged(self.verdict(point), point))
                if not collapsed and judged[-1].verdict.status == "unbounded":
                    collapsed = judged[-1]
        return min(judged, key=rank), collapsed
