"""Multistart: climb from one start or several, and report the best end.

One start is enough if it ends at a regular maximum and the model is not a mixture. With many rows,
the starts are tried on a subsample, and only the best ends go on to all the data.
"""

import dataclasses
import itertools
from collections.abc import Iterator

import numpy as np
import optax

from pmle.fitting.evaluate.objective import ModelObjective
from pmle.fitting.search import em, large, mixtures, starts
from pmle.fitting.search.choice import EQUAL_LOSS, Judge, Outcome
from pmle.fitting.search.minibatch import Minibatch
from pmle.fitting.search.options import SETTLING_STEPS, Options
from pmle.models.problem import Problem
from pmle.optimize.differences import Differenced
from pmle.optimize.driver import Driver, Point, Recorder
from pmle.optimize.objective import Divided, Objective
from pmle.optimize.progress import Progress
from pmle.optimize.rounds import run_in_rounds
from pmle.optimize.steps import NEWTON_DISTANCE, Frame, OptaxStepper
from pmle.verdict.findings import Verdict
from pmle.verdict.regular import NEGLIGIBLE, regular_verdict, whiten
from pmle.verdict.scales import PLATEAU

_MIXTURE_STARTS, _OPTAX_MIXTURE_STARTS = 24, 4
"""The starts for a mixture, which has many maxima. A user's optimiser is slower, and gets fewer."""
_RESCUE_STARTS = 10
"""The starts in all, if the first does not end at a regular maximum."""
_STARTS_WORK, _LEAST_SHARE_OF_STARTS = 3e6, 0.25
"""If a Hessian takes more operations than this, fewer starts are made, down to this share."""
_REDRAWN_SHARE = 0.6
"""The share of the declarations that a start near an earlier point draws afresh."""
_SYMMETRY_NOISE, _LARGE_START_NOISE = 0.01, 0.3
"""The standard deviations in z of a large mixture's first start, and of a large model's others."""

_SAMPLE_CELLS, _SAMPLE_RANGE = 400_000, (8192, 32768)
"""A subsample's rows times the coordinates are about this, with the rows kept within this range."""
_SAMPLE_ROWS_PER_COORDINATE = 60
"""A subsample has at least this many rows for each coordinate, so that its Hessian is a guide."""

_COSTLY_WORK = 5e5
"""In operations. A Hessian beyond this is worth replacing by BFGS steps."""
_FEWEST_FOR_BFGS = 4
"""With fewer coordinates than this, a Hessian costs little more than a gradient."""
_FEWEST_DIFFERENCES = 8
"""With fewer coordinates than this, Newton's method on differences is about as quick as BFGS."""
_BFGS_ROUNDS, _LEAST_BFGS_GAIN = 8, 1e-6
"""After this many rounds of BFGS, or one that gains fewer nats, Newton's method does the rest."""
_ADAM, _ADAM_PASSES = optax.adam(0.02), 10
"""With `batch_size` but no optimiser, this many passes of Adam come before the usual search."""

_ORDINARY_WEIGHT = 10.0
"""Weights within this factor of 1 suit the tolerances as they are."""
_WEIGHTS_READ = 4096
"""About how many of a part's weights are read to find their scale."""
_NOISE_MARGIN = 10.0
"""A climb that seeks out rounding error can gain up to this many times its usual size."""
_REAL_GAIN = 5.0
"""In nats. A gain that counts however coarse the floats have become, as they do in a collapse."""


def _rounding_error(point: Point) -> float:
    """About the error in the loss that comes from rounding the coordinates to float64."""
    return float(np.max(np.spacing(np.abs(point.z)) * np.sqrt(np.abs(point.hessian.diagonal()))))


def _lacks_digits(outcome: Outcome, unit: float) -> bool:
    """Whether the Hessian was taken too far from the maximum, for a loss `unit` times as large."""
    if (end := outcome.end) is None:
        return True
    move = np.abs(outcome.verdict.z - end.z)
    return not unit * (move @ np.abs(end.hessian) @ move) < NEWTON_DISTANCE**2


def _weight_unit(problem: Problem) -> float:
    """The divisor that brings the weights near 1: the least if all are large, or a small mean.

    Multiplying every weight by a constant changes neither the estimates nor the status. But the
    tolerances are in nats, and suit an objective in which a row counts about once.
    """
    rows = problem.rows
    seen = [np.array([problem.n_obs / rows.count_rows()])] if rows.streamed else []
    for part in rows.parts:
        flat = np.ones(1) if part.weights is None else np.asarray(part.weights).reshape(-1)
        seen.append(flat[:: flat.size // _WEIGHTS_READ + 1])
    weights = np.abs(np.concatenate(seen))
    if not (weights := weights[weights > 0]).size:
        return 1.0
    # A prior counts once whatever the weights are, and must not shrink out of sight.
    counts_once = problem.program.has_prior or problem.penalty is not None
    unit = float(np.clip(1.0, min(weights.min(), 1.0 if counts_once else np.inf), weights.mean()))
    return 1.0 if 1 / _ORDINARY_WEIGHT <= unit <= _ORDINARY_WEIGHT else unit


class Search:
    """One search for the best maximum of an objective, which it divides by `unit`."""

    def __init__(
        self,
        objective: ModelObjective,
        options: Options,
        progress: Progress | None = None,
        checkpoint: Recorder | None = None,
        unit: float = 1.0,
    ) -> None:
        self.objective, self.problem, self.options = objective, objective.problem, options
        divided: Objective = objective if unit == 1 else Divided(objective, unit)
        by_newton = options.stepper is None and options.is_dense(objective.size)
        if objective.prefers_differences and by_newton and not options.batch_size:
            divided = Differenced(divided)
        self.driver = Driver(divided, progress, checkpoint)
        self.judge = Judge(self.driver, self.problem, options)
        self.stepper, self.steps = options.stepper, options.steps()
        self._unrestricted = self.stepper is None and options.max_steps is None
        """Whether the user left both the optimiser and its budget to pmle."""
        self._costly = objective.cost * objective.size > _COSTLY_WORK

    def _rng(self) -> np.random.Generator:
        return np.random.default_rng(self.options.seed)

    def _search_of(self, objective: ModelObjective, unit: float) -> "Search":
        return Search(objective, self.options, self.driver.progress, self.driver.checkpoint, unit)

    def run(self, z: np.ndarray, given: np.ndarray) -> Outcome:
        """Search from z. `given` marks the coordinates that the user or the data supplied."""
        if not self.driver.size:
            if (value := self.objective.value(z)) == np.inf:
                # With nothing to move there is no other start, so this raises with the reason.
                next(starts.finite_starts(self.objective, z, self._rng()))
            return Outcome(Verdict(z, value, (), np.zeros((0, 0))), (value,))
        if self.stepper is None and self.options.batch_size:
            z = self._adam_passes(z, self.options.batch_size)
        if not self.options.is_dense(self.driver.size):
            return self._run_large(z)
        # A user's optimiser is promised the objective as it is.
        if self.stepper is not None or (unit := _weight_unit(self.problem)) == 1:
            return self._run_dense(z, given)
        outcome = self._search_of(self.objective, unit)._run_dense(z, given).times(unit)
        is_regular = outcome.verdict.status == "regular"
        if unit > 1 and is_regular and not self._costly and _lacks_digits(outcome, unit):
            # Heavy weights make the errors small, so the last digits are worth one more Hessian.
            final = regular_verdict(self.driver, self.driver.evaluate(outcome.verdict.z))
            if final is not None:
                final = final.with_findings(outcome.verdict.findings)
                return dataclasses.replace(outcome, verdict=final)
        return outcome

    def _adam_passes(self, z: np.ndarray, size: int) -> np.ndarray:
        """The best point after a few passes of Adam over minibatches of this size."""
        if not self.objective.is_finite(z):
            return z
        stepper, passes = Minibatch(_ADAM, size, self.options.seed), min(_ADAM_PASSES, self.steps)
        state = self.driver.run(stepper, stepper.start(z), Frame.plain(len(z)), passes)[0]
        return np.asarray(state.best_point)

    def _run_dense(self, z: np.ndarray, given: np.ndarray) -> Outcome:
        """Search a model whose Hessian can be formed, by way of a subsample if that saves work."""
        if self._unrestricted and not self.options.refit:
            size = self.driver.size
            affordable = int(np.clip(_SAMPLE_CELLS // size, *_SAMPLE_RANGE))
            count = max(affordable, _SAMPLE_ROWS_PER_COORDINATE * size)
            if (sample := self.problem.rows.subsample(count, self._rng())) is not None:
                return self._run_from_sample(self.problem.replace(rows=sample), z, given)
        return self._run_starts(z, given)

    def _run_starts(self, z: np.ndarray, given: np.ndarray) -> Outcome:
        """Climb from z and from as many other starts as are needed, and choose among the ends."""
        first = self._first_climb(z, given)
        if first.value == np.inf:
            finite = starts.finite_starts(self.objective, z, self._rng())
            while first.value == np.inf:
                first = self._climb(z := next(finite))
        count = self.options.starts
        components = None if count == 1 else mixtures.components(self.driver, self.problem)
        is_mixture = components is not None or self.problem.program.mixes
        others = self._other_starts(z, first, components)
        count = count or self._default_start_count(first, is_mixture)
        points = [first, *map(self._climb, itertools.islice(others, count - 1))]
        kept = [end for end in points if end.value < np.inf and not self._is_spurious(end, first)]
        return dataclasses.replace(self.judge.choose(kept, is_mixture), tried=len(points))

    def _is_spurious(self, point: Point, first: Point) -> bool:
        """Whether a start ended further along the plateau or ridge that the first one is on.

        Nothing is gained out there but rounding error, which can be large enough to look like a
        better fit: in collinear coefficients of 1e12, or in a formula written by hand, such as
        gammaln(y + size) - gammaln(size).
        """
        gain, error = first.value - point.value, _rounding_error(point)
        small_gain = 0 < gain < _REAL_GAIN
        if small_gain and error > max(gain / _NOISE_MARGIN, _NOISE_MARGIN * _rounding_error(first)):
            return self.judge.verdict(first).status in ("unidentified", "diverged")
        far = self.driver.layout.is_log_scale & (np.abs(first.z) > PLATEAU)
        beyond = (far & (point.z * np.sign(first.z) > np.abs(first.z) + 1)).any()
        return bool(beyond) and self.judge.verdict(first).status == "diverged"

    def _run_from_sample(self, sample: Problem, z: np.ndarray, given: np.ndarray) -> Outcome:
        """Run a pilot search on a subsample, then finish and judge on all the data."""
        driver, layout = self.driver, self.driver.layout
        search = self._search_of(ModelObjective(sample), driver.objective.unit)
        pilot = search._run_dense(z, given)
        verdict = pilot.verdict
        if verdict.status == "regular" and verdict.root is not None:
            start, trace = driver.bfgs(verdict.z, verdict.root)
            # Other maxima that the subsample found need all the data to rank them.
            if not pilot.rivals and (final := regular_verdict(driver, driver.evaluate(start))):
                prefix = "On a subsample of the rows: "
                final = final.with_findings(
                    dataclasses.replace(found, message=prefix + found.message)
                    for found in verdict.findings
                )
                return dataclasses.replace(pilot, verdict=final, trace=(*trace[:-1], final.value))
        else:
            # What the subsample left undetermined, such as a rare level, starts afresh.
            lost = verdict.named(layout, *(found.kind for found in verdict.findings))[
                layout.scalar_of
            ]
            start = np.where(lost & (verdict.status != "nonsmooth"), z, verdict.z)
        points = [end for end in map(self._climb, [start, *pilot.rivals]) if end.value < np.inf]
        if not points:
            return self._run_starts(z, given)
        outcome = self.judge.choose(points, self.problem.program.mixes)
        return dataclasses.replace(outcome, tried=pilot.tried, agreed=pilot.agreed)

    def _run_large(self, z: np.ndarray) -> Outcome:
        """Search a model whose Hessian is too large to form."""
        if not self.objective.is_finite(z):
            z = next(starts.finite_starts(self.objective, z, self._rng()))
        steps, rng, count = self.options.steps(dense=False), self._rng(), self.options.starts or 1

        def climb(start: np.ndarray) -> tuple[Verdict, tuple[float, ...]]:
            begun = em.Improved(start, [])
            if self.stepper is None:
                begun = em.improve(self.objective, start, steps, self.driver.progress)
            return large.climb_and_judge(self.driver, begun, self.stepper, steps)

        # A mixture's components would stay alike if they began so.
        first = z + _SYMMETRY_NOISE * rng.standard_normal(len(z)) * self.problem.program.mixes
        others = [z + _LARGE_START_NOISE * rng.standard_normal(len(z)) for _ in range(count - 1)]
        ends = [climb(start) for start in (first, *others)]
        verdict, trace = min(ends, key=lambda end: end[0].value)
        agreed = sum(other.value < verdict.value + EQUAL_LOSS for other, _ in ends)
        return Outcome(verdict, trace, count, agreed)

    def _first_climb(self, z: np.ndarray, given: np.ndarray) -> Point:
        """Climb from z. Parameters with no start value go first, so as not to mislead the rest."""
        if not (self._unrestricted and given.any() and not given.all()):
            return self._climb(z)
        settled = self.driver.newton(z, SETTLING_STEPS, np.eye(len(z))[:, ~given])
        point = self._climb(settled.z)
        return point._replace(trace=settled.trace[:-1] + point.trace)

    def _climb(self, z: np.ndarray) -> Point:
        """Climb from z with the user's optimiser, or else with the cheapest of pmle's own."""
        if self.stepper is not None:
            return self._climb_with_optax(z, self.stepper)
        costly = self._costly and not self.objective.cheap_hessian
        slow = costly and self.driver.size >= _FEWEST_FOR_BFGS
        if self._unrestricted and (slow or self._differences_many()):
            return self._climb_with_bfgs(z)
        return self.driver.newton(z, self.steps)

    def _differences_many(self) -> bool:
        """Whether each Hessian takes so many gradients that BFGS is quicker."""
        return not self.driver.objective.exact and self.driver.size >= _FEWEST_DIFFERENCES

    def _climb_with_optax(self, z: np.ndarray, stepper: OptaxStepper) -> Point:
        """Climb with the user's optimiser, on z itself and with no preconditioning."""
        driver = self.driver
        if (point := driver.evaluate(z)).value == np.inf:
            return point

        def decrement_at(z: np.ndarray) -> float:
            local = whiten(driver, driver.evaluate(z), np.eye(len(z)))[1]
            return np.inf if local is None else float(local.distance)

        z, trace, stopped = run_in_rounds(driver, stepper, z, self.steps, decrement_at)
        return driver.evaluate(z)._replace(trace=tuple(trace), stopped=stopped)

    def _climb_with_bfgs(self, z: np.ndarray) -> Point:
        """Climb by rounds of BFGS, each preconditioned by one Hessian, and then by Newton steps."""
        driver = self.driver
        trace: list[float] = []
        for _ in range(_BFGS_ROUNDS):
            point = driver.evaluate(z)
            root, local = whiten(driver, point, np.eye(len(z)))
            if local is not None and local.distance < NEGLIGIBLE and regular_verdict(driver, point):
                if self._costly and driver.objective.exact:
                    return point._replace(trace=(*trace, point.value))
                # The Hessian is cheap enough to take at the maximum itself, for its last digits.
                z = z - local.root @ local.grad
                break
            if not (point.value < np.inf and np.abs(point.hessian.diagonal()).min() > 0):
                break
            z, losses = driver.bfgs(z, root)
            trace += losses[:-1]
            if losses[-1] > point.value - _LEAST_BFGS_GAIN:
                break
        point = driver.newton(z, self.steps)
        return point._replace(trace=(*trace, *point.trace))

    def _default_start_count(self, first: Point, is_mixture: bool) -> int:
        """How many starts to make, when the user has not said."""
        work = self.objective.cost * self.driver.size + 1
        share = np.clip(_STARTS_WORK / work, _LEAST_SHARE_OF_STARTS, 1.0)
        if self.stepper is not None:
            return _OPTAX_MIXTURE_STARTS if is_mixture else 1
        if is_mixture:
            return round(_MIXTURE_STARTS * share)
        if not first.stopped and self.options.max_steps is not None:
            return 1
        if self.judge.verdict(first).status == "regular" or self.judge.has_bad_integral(first):
            return 1
        return round(_RESCUE_STARTS * share)

    def _other_starts(
        self, z: np.ndarray, first: Point, components: mixtures.Components | None
    ) -> Iterator[np.ndarray]:
        """Starts without end: a mixture's own if there are components, or three kinds in turn."""
        rng = self._rng()
        sampler = starts.StartSampler(self.objective, rng)
        if components is not None:
            mixture = mixtures.MixtureStarts(self.driver, components, sampler)
            yield from map(mixture.draw, itertools.count())
        for near in itertools.cycle([first.z, z]):
            yield sampler.promising(z)
            yield sampler.guess(near, _REDRAWN_SHARE)
            noise = rng.standard_normal(len(z))
            yield np.where(self.driver.layout.is_log_scale | (z == 0), z + noise, z * np.exp(noise))
