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
from pmle.fitting.progress import Progress
from pmle.fitting.quadratic import NEGLIGIBLE, whiten
from pmle.fitting.steppers import Frame
from pmle.fitting.verdict import Verdict

_FIRST_PASSES = 10
_ADAM = optax.adam(0.02)
MIXTURE_STARTS = 24
RESCUE_STARTS = 10
_COSTLY = 500_000
_GLIDES = 8
_ORDINARY = 10.0
"""Weights within this factor of 1 suit the tolerances as they are."""
_GLIMPSE = 4096
"""About how many of a piece's weights are read to find their scale."""
_NOISY = 10.0
"""A climb that seeks out rounding error can gain up to this many times its usual size."""
_REAL_GAIN = 5.0
"""A gain that counts however coarse the floats have become, as they do in a collapse."""


def _rounding(point: Point) -> float:
    """About the error in the loss from rounding the coordinates: their last digits, in widths."""
    return float(np.max(np.spacing(np.abs(point.z)) * np.sqrt(np.abs(point.hessian.diagonal()))))


def _weight_unit(objective: Objective) -> float:
    """The weight to count as one row: 1, unless all weights are above that or their mean is below.

    Multiplying every weight by a constant changes neither the estimates nor the status. But the
    tolerances are in nats, and suit an objective in which a row counts about once.
    """
    bound = objective.bound
    seen = [np.array([bound.n_obs / bound.count_rows()])] if bound.scattered else []
    for piece in objective.pieces:
        own = np.ones(1) if piece.weights is None else np.asarray(piece.weights).reshape(-1)
        seen.append(own[:: own.size // _GLIMPSE + 1])
    weights = np.concatenate([np.zeros(0), *seen])
    if not (weights := weights[weights > 0]).size:
        return 1.0
    # A prior counts once whatever the weights are, and must not shrink out of sight.
    lightest = min(weights.min(), 1.0 if objective.program.has_prior else np.inf)
    unit = float(np.clip(1.0, lightest, weights.mean()))
    return 1.0 if 1 / _ORDINARY <= unit <= _ORDINARY else unit


class _Rescaled(Objective):
    """An objective over a constant. Only the host divides by it, so the host takes the steps."""

    def __init__(self, base: Objective, unit: float) -> None:
        super().__init__(base.bound, base.pieces, base.program, base.size)
        self._base, self._unit, self.on_host = base, unit, True

    def derivatives(self, z: np.ndarray, basis: np.ndarray | None = None) -> tuple[np.ndarray, ...]:
        with np.errstate(over="ignore"):
            return tuple(own / self._unit for own in self._base.derivatives(z, basis))

    def hessian_times(self, z: np.ndarray, directions: np.ndarray) -> np.ndarray:
        return self._base.hessian_times(z, directions) / self._unit


class _RescaledProgress(Progress):
    """Shows the progress on a `_Rescaled` objective in the user's own nats."""

    def __init__(self, base: Progress, unit: float) -> None:
        super().__init__(show=False)
        self._base, self._factor = base, unit

    def update(self, count: int, objective: float | None = None) -> None:
        self._base.update(count, None if objective is None else self._factor * objective)


class Search:
    """One fit's search for the best maximum."""

    def __init__(self, driver: Driver, options: Options, unit: float = 1.0) -> None:
        self.driver, self.options, self.objective = driver, options, driver.objective
        self.unit = unit
        """How many of the user's nats make one of this objective's."""
        self.newton = options.optimizer is None
        self.stepper, self.steps = options.stepper, options.steps()
        self.judge = Judge(driver, options, unit)

    @property
    def _rng(self) -> np.random.Generator:
        return np.random.default_rng(self.options.seed)

    @property
    def _costly(self) -> bool:
        """Whether a Hessian takes long enough to be worth sparing."""
        return self.objective.cells * self.driver.size > _COSTLY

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
        # A user's optimiser is promised the objective as it is.
        if not self.newton or (unit := _weight_unit(self.objective)) == 1:
            return self._run_dense(z, given)
        outcome = self._on(self.objective, unit)._run_dense(z, given).times(unit)
        if unit > 1 and outcome.verdict.status == "regular" and not self._costly:
            # Heavy weights make the errors small, so the last digits are worth one more Hessian.
            final = regular(self.driver, self.driver.look(outcome.verdict.z)) or outcome.verdict
            final = dataclasses.replace(final, findings=outcome.verdict.findings)
            return dataclasses.replace(outcome, verdict=final)
        return outcome

    def _on(self, objective: Objective, unit: float) -> "Search":
        """The same search of an objective divided by `unit`."""
        progress = self.driver.progress
        if unit != 1:
            objective = _Rescaled(objective, unit)
        if unit != self.unit:
            progress = _RescaledProgress(progress, unit / self.unit)
        return Search(Driver(objective, progress, self.driver.journal), self.options, unit)

    def _run_dense(self, z: np.ndarray, given: np.ndarray) -> Outcome:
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
        """Whether a start ended further along the plateau or ridge that the first one is on.

        Nothing is gained out there but rounding error, which can be large enough to look like a
        better fit: in collinear coefficients of 1e12, or in a formula written by hand, such as
        gammaln(y + size) - gammaln(size).
        """
        gain, error = first.value - point.value, _rounding(point)
        if 0 < gain < _REAL_GAIN and error > max(gain / _NOISY, _NOISY * _rounding(first)):
            return self.judge.verdict(first).status in ("unidentified", "diverged")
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
        rough = self._on(sample, self.unit)._run_dense(z, given)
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
            costly = self.driver.size > 3 and self._costly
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
