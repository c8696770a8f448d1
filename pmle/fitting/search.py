"""Run one start or several, and pick the verdict to report."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import optax

from pmle.fitting import large, mixtures, starts, walking
from pmle.fitting.diagnosis import diagnose, regular
from pmle.fitting.driver import Driver, Point
from pmle.fitting.minibatch import Minibatch
from pmle.fitting.objective import Objective
from pmle.fitting.quadratic import NEGLIGIBLE, whiten
from pmle.fitting.steppers import Frame, Transformation
from pmle.fitting.verdict import CONVERGED, Finding, Verdict, unfinished

NEWTON_STEPS = 3000
WALKING_STEPS = 100_000
LARGE_STEPS = 20_000
PASSES = 1000
_FIRST_PASSES = 10
_ADAM = optax.adam(0.02)
MIXTURE_STARTS = 24
RESCUE_STARTS = 10
_SETTLING_STEPS = 8
_COSTLY = 500_000
_GLIDES = 8
_RIVAL = 0.003
_SAME = 1e-5
_MOST_DIAGNOSES = 12


@dataclass(frozen=True)
class Options:
    """How to search. None leaves a choice to pmle."""

    optimizer: Any = None
    max_steps: int | None = None
    starts: int | None = None
    seed: int = 0
    batch_size: int | None = None

    @property
    def stepper(self) -> Transformation | None:
        """The steps of the user's optimiser, if there is one."""
        if self.optimizer is None:
            return None
        if self.batch_size is None:
            return Transformation(self.optimizer)
        return Minibatch(self.optimizer, self.batch_size, self.seed)


@dataclass(frozen=True)
class Outcome:
    """The verdict to report, the losses on the way to it, and how many starts reached it."""

    verdict: Verdict
    trace: tuple[float, ...]
    tried: int = 1
    agreed: int = 1
    rivals: tuple[np.ndarray, ...] = ()
    """The next best maxima."""


def _at_rest(point: Point) -> bool:
    """Whether the slope has vanished, in units of each coordinate's own curvature."""
    return bool(np.all(np.abs(point.grad) <= 1e-3 * np.sqrt(np.abs(point.hessian.diagonal()))))


class Search:
    """One fit's search for the best maximum."""

    def __init__(self, driver: Driver, options: Options) -> None:
        self.driver, self.options, self.objective = driver, options, driver.objective
        self.newton = options.optimizer is None
        self.stepper = options.stepper
        default = NEWTON_STEPS if self.newton else PASSES if options.batch_size else WALKING_STEPS
        self.steps = default if options.max_steps is None else options.max_steps
        self._verdicts: dict[int, Verdict] = {}

    @property
    def _rng(self) -> np.random.Generator:
        return np.random.default_rng(self.options.seed)

    def run(self, z: np.ndarray, given: np.ndarray, *, dense: bool) -> Outcome:
        """Search from z, of which the user gave some coordinates."""
        if not self.driver.size:
            if (value := self.objective.value(z)) == np.inf:
                next(starts.finite_starts(self.objective, z, self._rng))
            return Outcome(Verdict(z, value, (), np.zeros((0, 0))), (value,))
        if self.newton and self.options.batch_size:
            z = self._first_passes(z, self.options.batch_size)
        if not dense:
            return self._run_large(z)
        if self.newton and self.options.max_steps is None and (sample := self._subsample()):
            return self._run_from(sample, z, given)
        return self._run_starts(z, given)

    def _first_passes(self, z: np.ndarray, size: int) -> np.ndarray:
        """Minibatches with no optimiser named: Adam goes some way, then the usual search."""
        if not starts.usable(self.objective, z):
            return z
        stepper, frame = Minibatch(_ADAM, size, self.options.seed), Frame(z, np.ones(len(z)))
        walk = self.driver.run(
            stepper, stepper.start(len(z)), frame, min(_FIRST_PASSES, self.steps)
        )[0]
        return frame.position(np.asarray(walk.best_point))

    def _run_starts(self, z: np.ndarray, given: np.ndarray) -> Outcome:
        points = [self._first_climb(z, given)]
        if points[0].value == np.inf:
            for z in starts.finite_starts(self.objective, z, self._rng):  # noqa: B020
                if (points := [self._climb(z)])[0].value < np.inf:
                    break
        wanted = self.options.starts
        parts = None if wanted == 1 else mixtures.components(self.driver)
        mixes = parts is not None or self.objective.program.mixes
        if wanted is None:
            wanted = self._enough(points[0], mixes)
        others = self._other_starts(z, points[0], parts)
        points += [self._climb(next(others)) for _ in range(wanted - 1)]
        kept = [p for p in points if p.value < np.inf and not self._further_out(p, points[0])]
        return dataclasses.replace(self._choose(kept, mixes), tried=len(points))

    def _further_out(self, point: Point, first: Point) -> bool:
        """Whether a start ended further along the plateau that the first one is on.

        Nothing is gained out there but rounding error, which in a formula written by hand, such
        as gammaln(y + size) - gammaln(size), can be large enough to look like a better fit.
        """
        far = self.driver.layout.curved & (np.abs(first.z) > 10)
        beyond = (far & (point.z * np.sign(first.z) > np.abs(first.z) + 1)).any()
        return bool(beyond) and self._verdict(first).status == "diverged"

    def _subsample(self) -> Objective | None:
        """A random share of the units, weighted up to the whole, if that is much cheaper."""
        objective = self.objective
        if objective.pieces is not objective.bound.parts:
            return None
        count = int(np.clip(400_000 // self.driver.size, 8192, 32768))
        sample = objective.bound.subsample(max(count, 60 * self.driver.size), self._rng)
        return None if sample is None else Objective(sample)

    def _run_from(self, sample: Objective, z: np.ndarray, given: np.ndarray) -> Outcome:
        """Search a subsample, then finish on all the data, which alone give the verdict."""
        driver, layout = self.driver, self.driver.layout
        rough = Search(Driver(sample, driver.progress, driver.journal), self.options).run(
            z, given, dense=True
        )
        verdict = rough.verdict
        if verdict.status == "regular" and verdict.root is not None:
            start, trace = driver.glide(verdict.z, verdict.root, 30 + 2 * driver.size)
            # Optima that the subsample found besides need all the data to rank them.
            if not rough.rivals and (final := regular(driver, driver.look(start))) is not None:
                return dataclasses.replace(rough, verdict=final, trace=(*trace[:-1], final.value))
        else:
            # What the subsample left undetermined, such as a rare level, starts afresh.
            names = {name for found in verdict.findings for name in found.parameters}
            lost = np.array([layout.names[i] in names for i in layout.owners])
            start = np.where(lost & (verdict.status != "nonsmooth"), z, verdict.z)
        ends = [start, *rough.rivals]
        points = [point for begin in ends if (point := self._climb(begin)).value < np.inf]
        if not points:
            return self._run_starts(z, given)
        outcome = self._choose(points, self.objective.program.mixes)
        return dataclasses.replace(outcome, tried=rough.tried, agreed=rough.agreed)

    def _run_large(self, z: np.ndarray) -> Outcome:
        if not starts.usable(self.objective, z):
            z = next(starts.finite_starts(self.objective, z, self._rng))
        steps = self.options.max_steps
        if steps is None:
            steps = PASSES if isinstance(self.stepper, Minibatch) else LARGE_STEPS
        rng, count = self._rng, self.options.starts or 1
        # Components that start alike would stay alike.
        first = z + 0.01 * rng.standard_normal(len(z)) * self.objective.program.mixes
        begins = [first, *(z + 0.3 * rng.standard_normal(len(z)) for _ in range(count - 1))]
        results = [large.fit_large(self.driver, begin, self.stepper, steps) for begin in begins]
        verdict, point = min(results, key=lambda result: result[0].value)
        agreed = sum(other.value < verdict.value + _SAME for other, _ in results)
        return Outcome(verdict, point.trace, count, agreed)

    def _first_climb(self, z: np.ndarray, given: np.ndarray) -> Point:
        """Fit the parameters that have no start value first, lest they drag the others away."""
        if not (self.newton and self.options.max_steps is None and given.any() and not given.all()):
            return self._climb(z)
        settled = self.driver.climb(z, _SETTLING_STEPS, np.eye(len(z))[:, ~given])
        point = self._climb(settled.z)
        return point._replace(trace=settled.trace[:-1] + point.trace)

    def _climb(self, z: np.ndarray) -> Point:
        if self.stepper is None:
            costly = self.driver.size > 3 and self.objective.cells * self.driver.size > _COSTLY
            if costly and self.options.max_steps is None and not self.objective.light:
                return self._glide(z)
            return self.driver.climb(z, self.steps)
        if (point := self.driver.look(z)).value == np.inf:
            return point
        return walking.climb(self.driver, self.stepper, z, self.steps)

    def _glide(self, z: np.ndarray) -> Point:
        """A climb that goes as far as it can on gradients alone after each costly Hessian."""
        driver = self.driver
        trace: list[float] = []
        for _ in range(_GLIDES):
            point = driver.look(z)
            root, local = whiten(driver, point, np.eye(len(z)))
            if local is not None and local.distance < NEGLIGIBLE and regular(driver, point):
                return point._replace(trace=(*trace, point.value))
            if not (point.value < np.inf and np.abs(point.hessian.diagonal()).min() > 0):
                break
            z, losses = driver.glide(z, root, 30 + 2 * len(z))
            trace += losses[:-1]
            if losses[-1] > point.value - 1e-6:
                break
        point = driver.climb(z, self.steps)
        return point._replace(trace=(*trace, *point.trace))

    def _enough(self, first: Point, mixes: bool) -> int:
        """How many starts to make, when the user has not said."""
        thrift = np.clip(3e6 / (self.objective.cells * self.driver.size + 1), 0.25, 1.0)
        if mixes:
            return round(MIXTURE_STARTS * thrift) if self.newton else 4
        if not self.newton or (not first.stopped and self.options.max_steps is not None):
            return 1
        settled = self._verdict(first).status == "regular" or self._is_rough(first)
        return 1 if settled else round(RESCUE_STARTS * thrift)

    def _is_rough(self, point: Point) -> bool:
        layout, bound = self.driver.layout, self.objective.bound
        return bound.program.effort > 1 and bound.is_rough(layout.tree(layout.values(point.z)))

    def _other_starts(
        self, z: np.ndarray, first: Point, parts: mixtures.Components | None
    ) -> Iterator[np.ndarray]:
        rng = self._rng
        guesser = starts.Guesser(self.objective, rng)
        scatter = None if parts is None else mixtures.Scatter(self.driver, parts, guesser)
        for attempt in range(10**9):
            if scatter is not None:
                yield scatter.draw(attempt)
            elif attempt % 3 == 0:
                yield guesser.promising(z, 20)
            elif attempt % 3 == 1:
                yield guesser.guess(first.z if attempt % 2 else z, 0.6)
            else:
                noise = rng.standard_normal(len(z))
                yield np.where(self.driver.layout.curved | (z == 0), z + noise, z * np.exp(noise))

    def _verdict(self, point: Point) -> Verdict:
        if id(point) not in self._verdicts:
            self._verdicts[id(point)] = self._judge(point)
        return self._verdicts[id(point)]

    def _judge(self, point: Point) -> Verdict:
        driver = self.driver
        if self._is_rough(point):
            return unfinished(driver.layout, point.z, point.value, "rough")
        if self.newton and (point.stopped or self.options.max_steps is None):
            return diagnose(driver, point)
        # The verdict is on the point that this optimiser reached within its budget, not a better.
        if (verdict := regular(driver, point)) is None:
            onward = driver.climb(point.z, NEWTON_STEPS)
            verdict = diagnose(driver, onward) if onward.value > point.value - _SAME else None
        if verdict is None or verdict.value < point.value - _SAME:
            return unfinished(
                driver.layout, point.z, point.value, "stall" if point.stopped else "steps"
            )
        return verdict

    def _choose(self, points: list[Point], mixes: bool) -> Outcome:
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
                slack = _SAME if best[0].status == "unfinished" else -_SAME
                if point.value > best[0].value + slack:
                    break
            # Once one collapse is known, the starts that never came to rest are more of the same.
            doomed = len(judged) > 1 and not _at_rest(point)
            doomed &= any(verdict.status == "unbounded" for verdict, _ in judged)
            if not doomed and (len(judged) < _MOST_DIAGNOSES or regular(self.driver, point)):
                judged.append((self._verdict(point), point))
        verdict, point = min(judged, key=rank)
        collapsed = next((v for v, _ in judged if v.status == "unbounded"), None)
        if collapsed and verdict.status not in CONVERGED:
            verdict, point = next(entry for entry in judged if entry[0] is collapsed)
        agreed = sum(abs(other.value - point.value) < 10 * _SAME for other in points)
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
            other = gap > 10 * _SAME or (gap > -_SAME and not mixes and differs.any())
            if other and regular(self.driver, point) is not None:
                names = tuple(layout.names[i] for i in np.flatnonzero(differs))
                height = f"{gap:.4g} lower" if gap > 10 * _SAME else "equally high"
                message = (
                    f"There is more than one maximum: the next best found is {height}. The errors "
                    "describe this one only; raise starts= to search further."
                )
                return [*remarks, Finding("multimodal", names, message)]
        return remarks
