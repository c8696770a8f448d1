"""Decide which starts a problem needs, climb from them, and choose among the ends.

One start is enough for a generalised linear model, or if the user gave all of it. A mixture gets
starts that draw its components apart, and any other model the best of many random ones.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterator

import numpy as np

from pmle.fitting.evaluate.objective import ModelObjective
from pmle.fitting.search import mixtures, starts
from pmle.fitting.search.choice import End, Judge, Outcome, StartNote
from pmle.fitting.search.climbing import Climber
from pmle.fitting.search.rivals import EQUAL_LOSS
from pmle.fitting.search.scatter.draws import Draws
from pmle.fitting.search.scatter.rounds import Scatter, Scattered, is_affordable
from pmle.models.problem import Problem
from pmle.numerics.arrays import Params
from pmle.optimize.driver import Point
from pmle.verdict.findings import CONVERGED
from pmle.verdict.regular import regular_verdict
from pmle.verdict.scales import PLATEAU

_MIXTURE_STARTS, _OPTAX_MIXTURE_STARTS = 24, 4
"""The starts for a mixture, which has many maxima. A user's optimiser is slower, and gets fewer."""
_AGREEING_STARTS = 8
"""A mixture gets no more starts if its first so many all end equally high."""
_STARTS_WORK, _LEAST_SHARE_OF_STARTS = 3e6, 0.25
"""If a Hessian takes more operations than this, a mixture gets fewer starts, down to this share."""
_LINEAR_ENDS = (*CONVERGED, "unidentified", "diverged", "unbounded")
"""The ends of a generalised linear model that no other start could improve on."""
_MOST_CLIMBS = 5
"""So many of the candidates from random starts are climbed on the problem itself."""
_HOPELESS, _GAIN_MARGIN = 30.0, 5.0
"""A candidate is not climbed if it lies below a regular maximum by this many nats, plus this many
times what the climb to that maximum gained."""
_SKETCH_ROWS = (1024, 250, 60)
"""With many more rows, random starts are thinned out on the first of these that is affordable."""
_NOISE_MARGIN = 10.0
"""A climb that seeks out rounding error can gain up to this many times its usual size."""
_REAL_GAIN = 5.0
"""In nats. A gain that counts however coarse the floats have become, as they do in a collapse."""


def _rounding_error(point: Point) -> float:
    """About the error in the loss that comes from rounding the coordinates to float64."""
    return float(np.max(np.spacing(np.abs(point.z)) * np.sqrt(np.abs(point.hessian.diagonal()))))


class Multistart:
    """The starts for one objective, whose problem is `whole` or a subsample of it."""

    def __init__(
        self, objective: ModelObjective, whole: Problem, climber: Climber, judge: Judge
    ) -> None:
        self.objective, self.problem, self._whole = objective, objective.problem, whole
        self.climber, self.judge = climber, judge
        self.driver, self.options = judge.driver, judge.options
        self._unclimbed = 0
        """How many random starts ran to an end on a sketch, but not on the problem itself."""
        # Before Python 3.12 a cached_property holds one lock for all instances, so searches that
        # run in lockstep would wait for each other for ever.
        self._components = functools.cache(lambda: mixtures.components(self.driver, self.problem))
        self._sketch = functools.cache(self._make_sketch)

    def run(self, z: np.ndarray, given: np.ndarray) -> Outcome:
        """Search from z, of which the user gave the marked coordinates."""
        first = self.climber.first(z, given)
        if first.value == np.inf:
            finite = starts.finite_starts(self.objective, z, self._rng())
            while first.value == np.inf:
                first = self.climber.climb(z := next(finite))
        if (count := self.options.starts) is not None:
            rivals = [End(self.climber.climb(rival)) for rival in self.options.rivals]
            others = self._exactly(count - 1, z, first)
            return self._choose([End(first), *others, *rivals], StartNote.ASKED)
        ends = [End(first), *self._mixture_ends(first)]
        # A climb that is still going began far off the data's scales, where others will not.
        is_slow = self.climber.unrestricted and not first.stopped
        is_plain = self.problem.program.is_linear() and not is_slow
        if is_plain and (len(ends) > 1 or not self._is_mixture()):
            return self._rescued(ends, z, _LINEAR_ENDS, StartNote.LINEAR)
        if given.all() and not self._is_mixture():
            return self._rescued(ends, z, ("regular",), StartNote.GIVEN)
        if not self.climber.unrestricted and self.judge.verdict(first).status not in CONVERGED:
            return self._choose(ends)  # The user must see where their optimiser or budget led.
        if self._sketch() is None:
            if self.problem.program.mixes and len(ends) == 1:
                ends += self._exactly(round(_MIXTURE_STARTS * _LEAST_SHARE_OF_STARTS) - 1, z, first)
            return self._choose(ends, StartNote.LARGE)
        held = given & ~given.all()
        ends += self._scattered_ends(z, held, first)
        return (
            self._rescued(ends, z, CONVERGED, StartNote.GIVEN) if held.any() else self._choose(ends)
        )

    def _rng(self) -> np.random.Generator:
        return np.random.default_rng(self.options.seed)

    def _is_mixture(self) -> bool:
        return self.problem.program.mixes or self._components() is not None

    def _make_sketch(self, at: Params | None = None) -> ModelObjective | None:
        """The loss on which random starts are thinned out; None if that would take too long."""
        for count in _SKETCH_ROWS:
            problem = self._whole.rows.sketch(self._whole, count, self.options.seed, at)
            is_own = problem.rows is self.problem.rows
            if is_affordable(sketch := self.objective if is_own else ModelObjective(problem)):
                return sketch
        return None

    def _choose(self, ends: list[End], reason: StartNote | None = None) -> Outcome:
        """The outcome among these ends, of which the first is from the first start."""
        finite = [end for end in ends if end.point.value < np.inf]
        kept = [end for end in finite if not self._is_spurious(end.point, ends[0].point)]
        outcome = self.judge.choose(kept, len(ends) > 1 and self._is_mixture())
        tried = len(ends) + self._unclimbed
        if tried > 1:
            reason = StartNote.HELD if reason is StartNote.GIVEN else None
        return dataclasses.replace(outcome, tried=tried, start_note=reason)

    def _rescued(
        self,
        ends: list[End],
        z: np.ndarray,
        accepted: tuple[str, ...],
        reason: StartNote | None = None,
    ) -> Outcome:
        """The outcome if its status is accepted, or else that of a search that moves anything."""
        outcome = self._choose(ends, reason)
        end = outcome.end
        assert end is not None
        if outcome.verdict.status in accepted or self._is_mixture() or self.climber.stepper:
            return outcome
        ran_out = not end.stopped and self.options.max_steps is not None
        if ran_out or self.judge.is_inexact(end):
            return outcome
        return self._choose(ends + self._scattered_ends(z, np.zeros(len(z), bool), end))

    def _mixture_starts(self) -> Iterator[np.ndarray]:
        if (components := self._components()) is not None:
            yield from mixtures.MixtureStarts(self.driver, self.problem, components, self._rng())

    def _mixture_ends(self, first: Point) -> list[End]:
        """The ends of the starts that draw a mixture's components apart, if it has any."""
        work = self.objective.cost * self.driver.size + 1
        share = np.clip(_STARTS_WORK / work, _LEAST_SHARE_OF_STARTS, 1.0)
        count = _OPTAX_MIXTURE_STARTS if self.climber.stepper else round(_MIXTURE_STARTS * share)
        points: list[Point] = []
        for z in itertools.islice(self._mixture_starts(), count - 1):
            points.append(self.climber.climb(z))
            losses = [point.value for point in points]
            agree = max(losses) < min(first.value, *losses) + EQUAL_LOSS
            if len(points) == _AGREEING_STARTS and agree:
                break
        return [End(point) for point in points]

    def _scatter(
        self, sketch: ModelObjective | None, z: np.ndarray, held: np.ndarray, near: np.ndarray
    ) -> Scattered:
        """What comes of many random starts on a sketch."""
        if sketch is None:
            return Scattered([])
        draws = Draws(self._whole, self._rng())
        scattered = Scatter(sketch, self.driver.objective.unit, z, held, draws).run(near)
        if sketch is not self.objective and len(found := scattered.candidates) > _MOST_CLIMBS:
            # A sketch can rank chance above a weak signal, which one look at all the rows corrects.
            found[1:] = sorted(found[1:], key=lambda each: self.objective.value(each.z))
        return scattered

    def _scattered_ends(self, z: np.ndarray, held: np.ndarray, first: Point) -> list[End]:
        """The ends of the most promising of many random starts."""
        scattered = self._scatter(self._sketch(), z, held, first.z)
        ends, integral = self._climbed(scattered), self.problem.rows.integral
        hides_effects = integral and integral.has_effects and self._sketch() is not self.objective
        if scattered.was_hard and hides_effects:
            # Large effects that are held at 0 act as noise, and can hide all the rest.
            best = min([first, *(end.point for end in ends)], key=lambda point: point.value)
            sketch = self._make_sketch(self.problem.params(best.z))
            ends += self._climbed(self._scatter(sketch, z, held, best.z))
        return ends

    def _climbed(self, scattered: Scattered) -> list[End]:
        """The ends of the first few candidates."""
        ends, ceiling = [], np.inf
        for z, agreed in scattered.candidates[:_MOST_CLIMBS]:
            if ceiling < np.inf and self.objective.value(z) > ceiling * self.driver.objective.unit:
                continue
            ends.append(End(point := self.climber.climb(z), agreed))
            if point.value < ceiling and regular_verdict(self.driver, point):
                gain = point.trace[0] - point.value
                ceiling = min(ceiling, point.value + _HOPELESS + _GAIN_MARGIN * gain)
        self._unclimbed += scattered.starts - len(ends)
        return ends

    def _exactly(self, count: int, z: np.ndarray, first: Point) -> list[End]:
        """The ends of this many other starts: the most promising, and then any near z."""
        others = list(itertools.islice(self._mixture_starts(), count))
        if len(others) < count:
            found = self._scatter(self._sketch(), z, np.zeros(len(z), bool), first.z).candidates
            others = [each.z for each in found[:count]]
        additive = self.driver.layout.is_log_scale | (z == 0)
        for noise in self._rng().standard_normal((count - len(others), len(z))):
            others.append(np.where(additive, z + noise, z * np.exp(noise)))
        return [End(self.climber.climb(start)) for start in others]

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
        layout = self.driver.layout
        far = layout.is_log_scale & (np.abs(first.z) > PLATEAU)
        beyond = far & (point.z * np.sign(first.z) > np.abs(first.z) + 1)
        if gain <= 0 or not beyond.any() or regular_verdict(self.driver, point):
            return False
        return bool(
            self.judge.verdict(first).named(layout, "diverged")[layout.scalar_of[beyond]].any()
        )
