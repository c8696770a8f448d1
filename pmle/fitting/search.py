"""Make one start or several, and climb from each."""

import dataclasses
from collections.abc import Iterator

import numpy as np
import optax

from pmle.fitting import large, mixtures, starts, walking
from pmle.fitting.choice import SAME, Judge, Outcome
from pmle.fitting.diagnosis import regular
from pmle.fitting.driver import Driver, Point
from pmle.fitting.minibatch import Minibatch
from pmle.fitting.objective import Objective
from pmle.fitting.options import SETTLING_STEPS, Options
from pmle.fitting.quadratic import NEGLIGIBLE, whiten
from pmle.fitting.steppers import Frame
from pmle.fitting.verdict import Verdict

_FIRST_PASSES = 10
_ADAM = optax.adam(0.02)
MIXTURE_STARTS = 24
RESCUE_STARTS = 10
_COSTLY = 500_000
_GLIDES = 8


class Search:
    """One fit's search for the best maximum."""

    def __init__(self, driver: Driver, options: Options) -> None:
        self.driver, self.options, self.objective = driver, options, driver.objective
        self.newton = options.optimizer is None
        self.stepper, self.steps = options.stepper, options.steps()
        self.judge = Judge(driver, options)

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
        stepper, passes = Minibatch(_ADAM, size, self.options.seed), min(_FIRST_PASSES, self.steps)
        walk = self.driver.run(stepper, stepper.start(z), Frame.plain(len(z)), passes)[0]
        return np.asarray(walk.best_point)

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
        return dataclasses.replace(self.judge.choose(kept, mixes), tried=len(points))

    def _further_out(self, point: Point, first: Point) -> bool:
        """Whether a start ended further along the plateau that the first one is on.

        Nothing is gained out there but rounding error, which in a formula written by hand, such
        as gammaln(y + size) - gammaln(size), can be large enough to look like a better fit.
        """
        far = self.driver.layout.curved & (np.abs(first.z) > 10)
        beyond = (far & (point.z * np.sign(first.z) > np.abs(first.z) + 1)).any()
        return bool(beyond) and self.judge.verdict(first).status == "diverged"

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
                remarks = (
                    dataclasses.replace(own, message=f"On a subsample of the rows: {own.message}")
                    for own in verdict.findings
                )
                final = dataclasses.replace(final, findings=tuple(remarks))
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
        outcome = self.judge.choose(points, self.objective.program.mixes)
        return dataclasses.replace(outcome, tried=rough.tried, agreed=rough.agreed)

    def _run_large(self, z: np.ndarray) -> Outcome:
        if not starts.usable(self.objective, z):
            z = next(starts.finite_starts(self.objective, z, self._rng))
        steps = self.options.steps(dense=False)
        rng, count = self._rng, self.options.starts or 1
        # Components that start alike would stay alike.
        first = z + 0.01 * rng.standard_normal(len(z)) * self.objective.program.mixes
        begins = [first, *(z + 0.3 * rng.standard_normal(len(z)) for _ in range(count - 1))]
        results = [large.fit_large(self.driver, begin, self.stepper, steps) for begin in begins]
        verdict, point = min(results, key=lambda result: result[0].value)
        agreed = sum(other.value < verdict.value + SAME for other, _ in results)
        return Outcome(verdict, point.trace, count, agreed)

    def _first_climb(self, z: np.ndarray, given: np.ndarray) -> Point:
        """Fit the parameters that have no start value first, lest they drag the others away."""
        if not (self.newton and self.options.max_steps is None and given.any() and not given.all()):
            return self._climb(z)
        settled = self.driver.climb(z, SETTLING_STEPS, np.eye(len(z))[:, ~given])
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
        settled = self.judge.verdict(first).status == "regular" or self.judge.is_flawed(first)
        return 1 if settled else round(RESCUE_STARTS * thrift)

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
