"""One search for the best maximum, in the way that suits the size of the model and of the data.

With many rows, the starts are climbed on a subsample, and only the best ends go on to all the data.
"""

import dataclasses

import numpy as np
import optax

from pmle.fitting.evaluate.objective import ModelObjective
from pmle.fitting.search import em, large, starts
from pmle.fitting.search.choice import End, Judge, Outcome, StartNote
from pmle.fitting.search.climbing import Climber
from pmle.fitting.search.minibatch import Minibatch
from pmle.fitting.search.multistart import Multistart
from pmle.fitting.search.options import Options
from pmle.fitting.search.rivals import EQUAL_LOSS
from pmle.models.problem import Problem
from pmle.optimize.differences.shortcut import Differenced
from pmle.optimize.driver import Driver, Recorder
from pmle.optimize.objective import Divided, Objective
from pmle.optimize.progress import Progress
from pmle.optimize.steps import NEWTON_DISTANCE, Frame
from pmle.verdict.findings import Verdict
from pmle.verdict.regular import regular_verdict

_SYMMETRY_NOISE, _LARGE_START_NOISE = 0.01, 0.3
"""The standard deviations in z of a large mixture's first start, and of a large model's others."""

_SAMPLE_CELLS, _SAMPLE_RANGE = 400_000, (8192, 32768)
"""A subsample's rows times the coordinates are about this, with the rows kept within this range."""
_SAMPLE_ROWS_PER_COORDINATE = 60
"""A subsample has at least this many rows for each coordinate, so that its Hessian is a guide."""

_ADAM, _ADAM_PASSES = optax.adam(0.02), 10
"""With `batch_size` but no optimiser, this many passes of Adam come before the usual search."""

_ORDINARY_WEIGHT = 10.0
"""Weights within this factor of 1 suit the tolerances as they are."""
_WEIGHTS_READ = 4096
"""About how many of a part's weights are read to find their scale."""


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
        whole: Problem | None = None,
    ) -> None:
        self.objective, self.problem, self.options = objective, objective.problem, options
        divided: Objective = objective if unit == 1 else Divided(objective, unit)
        by_newton = options.stepper is None and options.is_dense(objective.size)
        if objective.prefers_differences and by_newton and not options.batch_size:
            divided = Differenced(divided)
        self.driver = Driver(divided, progress, checkpoint)
        self.judge = Judge(self.driver, self.problem, options)
        self.climber, self.stepper = Climber(self.driver, options), options.stepper
        self._whole = whole or self.problem
        """The problem of which this one may be a subsample."""

    def _rng(self) -> np.random.Generator:
        return np.random.default_rng(self.options.seed)

    def _search_of(self, objective: ModelObjective, unit: float) -> "Search":
        progress, checkpoint = self.driver.progress, self.driver.checkpoint
        return Search(objective, self.options, progress, checkpoint, unit, self._whole)

    def run(self, z: np.ndarray, given: np.ndarray) -> Outcome:
        """Search from z. `given` marks the coordinates whose start the user supplied."""
        if not self.driver.size:
            if (value := self.objective.value(z)) == np.inf:
                # With nothing to move there is no other start, so this raises with the reason.
                next(starts.finite_starts(self.objective, z, self._rng()))
            return Outcome(Verdict(z, value, (), np.zeros((0, 0))), (value,))
        if self.stepper is None and self.options.batch_size:
            z = self._adam_passes(z, self.options.batch_size)
        is_first = self.climber.unrestricted and not self.options.refit
        if is_first and not self.problem.program.traceable:
            z = starts.rescaled(self.objective, z, given)
        if not self.options.is_dense(self.driver.size):
            return self._run_large(z)
        # A user's optimiser is promised the objective as it is.
        if self.stepper is not None or (unit := _weight_unit(self.problem)) == 1:
            return self._run_dense(z, given)
        outcome = self._search_of(self.objective, unit)._run_dense(z, given).times(unit)
        is_regular = outcome.verdict.status == "regular"
        if unit > 1 and is_regular and not self.climber.costly and _lacks_digits(outcome, unit):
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
        stepper = Minibatch(_ADAM, size, self.options.seed)
        passes = min(_ADAM_PASSES, self.options.steps())
        state = self.driver.run(stepper, stepper.start(z), Frame.plain(len(z)), passes)[0]
        return np.asarray(state.best_point)

    def _run_dense(self, z: np.ndarray, given: np.ndarray) -> Outcome:
        """Search a model whose Hessian can be formed, by way of a subsample if that saves work."""
        if self.climber.unrestricted and not self.options.refit:
            size = self.driver.size
            affordable = int(np.clip(_SAMPLE_CELLS // size, *_SAMPLE_RANGE))
            count = max(affordable, _SAMPLE_ROWS_PER_COORDINATE * size)
            if (sample := self.problem.rows.subsample(count, self._rng())) is not None:
                return self._run_from_sample(self.problem.replace(rows=sample), z, given)
            if (beginning := self._beginning()) is not None:
                return self._run_from_sample(beginning, z, given)
        return self._run_starts(z, given)

    def _beginning(self) -> Problem | None:
        """The early rows of long sequences. They need not be typical, so only guide one climb."""
        problem, rows = self.problem, self.problem.rows
        if self.options.starts != 1 or not problem.program.loops or rows.integral or rows.streamed:
            return None
        beginning = rows.sketch(problem, _SAMPLE_RANGE[0], self.options.seed, None)
        return None if beginning.rows is rows else beginning

    def _run_starts(self, z: np.ndarray, given: np.ndarray) -> Outcome:
        return Multistart(self.objective, self._whole, self.climber, self.judge).run(z, given)

    def _run_from_sample(self, sample: Problem, z: np.ndarray, given: np.ndarray) -> Outcome:
        """Run a pilot search on a subsample, then finish and judge on all the data."""
        driver, layout = self.driver, self.driver.layout
        search = self._search_of(ModelObjective(sample), driver.objective.unit)
        pilot = search._run_dense(z, given)
        verdict = pilot.verdict
        if verdict.status == "regular" and verdict.root is not None:
            start, trace = driver.bfgs(verdict.z, verdict.root)
            # Other maxima that the subsample found need all the data to rank them.
            if not pilot.runners_up and (final := regular_verdict(driver, driver.evaluate(start))):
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
        points = map(self.climber.climb, [start, *pilot.runners_up])
        if not (ends := [End(point) for point in points if point.value < np.inf]):
            return self._run_starts(z, given)
        outcome = self.judge.choose(ends, self.problem.program.mixes)
        return dataclasses.replace(
            outcome, tried=pilot.tried, agreed=pilot.agreed, start_note=pilot.start_note
        )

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
        reason = StartNote.LARGE if self.options.starts is None else StartNote.ASKED
        return Outcome(verdict, trace, count, agreed, start_note=reason if count == 1 else None)
