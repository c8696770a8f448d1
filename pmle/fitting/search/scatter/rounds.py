"""Draw starts in rounds, thin each round out in stages, and stop once more would not help.

The first round is small. If its starts agree, the search is over. Later rounds draw many more, of
which half are the best points so far with a few coordinates drawn afresh.
"""

from typing import NamedTuple

import numpy as np

from pmle.fitting.evaluate.objective import ModelObjective
from pmle.fitting.search.scatter.draws import Draws, is_periodic
from pmle.fitting.search.scatter.population import Points, Population, scaled_spectrum
from pmle.fitting.search.scatter.roles import roles

_FIRST_DRAWS, _MOST_DRAWS, _FEWEST_DRAWS = 96, 1024, 24
"""The draws in the first round, and in each later one. Both fall if evaluations are costly."""
_TRIED, _TRIAL_STEPS = 8, 4
"""One in this many of a round's draws takes this many steps."""
_KEPT, _FINAL_STEPS, _FEWEST_KEPT = 32, 25, 12
"""Then one in this many takes this many more. A stage keeps no fewer than the last."""
_EVALUATIONS_PER_DRAW = 2.5
_EVALUATIONS, _SMALL_WORK, _BUDGET_POWER = 9000, 3e4, 0.55
"""The budget of a search is this many Hessians if each takes this many operations, and falls with
this power of their cost. So a larger problem gets fewer starts, but more time."""
_OVERHEAD, _PER_CUBE = 15_000, 10
"""In operations: what a step costs apart from the model, in all and for each cubed coordinate."""
_MOST_WORK = 1.5e7
"""In operations. If a Hessian takes more, even the smallest search would take many seconds."""
_MOST_ROUNDS, _PATIENCE = 8, 2
"""The search ends after this many rounds in all, or this many in a row that find nothing better."""
_CONFIRMATIONS = 2
"""But it goes on to the end of its budget unless this many fresh starts have reached the best."""
_SAME_LOSS, _SAME_SHARE = 5e-3, 1e-10
"""In nats, and as a share. Two points whose losses differ by less than their sum are as high."""
_AGREEING_SHARE = 0.7
"""The first round is enough if this share of its ends are at one maximum, and none at another."""
_ELSEWHERE = 1.0
"""In squared standard errors. Equally high points that are farther apart are different ones."""
_MOST_ENDS, _MOST_MAXIMA, _MOST_TIES = 2, 16, 3
"""The candidates come from the best so many heights, and from the best so many at which an end
looks like a regular maximum. At the very best, so many different maxima are kept."""
_PARENTS = 6
"""How many of the best ends so far are the basis of new points."""
_USUAL_SIZES = 0.6
"""The chance that a new point takes its linear coordinates from the ends so far."""
_REDRAWN = (1, 2, 2, 3)
"""A copy of a good point has one of these numbers of nonlinear coordinates drawn afresh."""
_USUAL_QUANTILE, _WEAKEST_SHARE = 0.8, 30.0
"""A coordinate is redrawn more often, by up to the second, as its curvature falls below the first
quantile of those at all the ends."""
_SPREAD_STEPS = 40
_WEAKEST = 1e-11
"""An end with a scaled curvature below this is on a ridge or a plateau."""


class Candidate(NamedTuple):
    """A point to climb from, which stands for `agreed` starts that ended as high."""

    z: np.ndarray
    agreed: int


class Scattered(NamedTuple):
    """What came of many random starts."""

    candidates: list[Candidate]
    """The few best ends, in order."""
    starts: int = 0
    """How many starts ran to an end."""
    was_hard: bool = False
    """Whether the first of them disagreed."""


def _work(objective: ModelObjective) -> float:
    """About how many operations one Hessian and its step take."""
    return _OVERHEAD + objective.operations * objective.size + _PER_CUBE * objective.size**3


def is_affordable(objective: ModelObjective) -> bool:
    """Whether a search of this loss would take a few seconds at most."""
    return _work(objective) < _MOST_WORK


class Scatter:
    """One search of a loss in units of `unit`, in which the `held` coordinates stay at `origin`."""

    def __init__(
        self,
        objective: ModelObjective,
        unit: float,
        origin: np.ndarray,
        held: np.ndarray,
        draws: Draws,
    ) -> None:
        self._objective, self._unit, self._origin, self._held = objective, unit, origin, held
        self._rng, self._draws = draws.rng, draws
        self._population = Population(self._evaluate, objective.layout)
        self._budget = _EVALUATIONS * (_SMALL_WORK / _work(objective)) ** _BUDGET_POWER
        self._was_hard = False
        """Whether the first round did not settle the search."""
        self._spread = np.zeros(len(held), bool)

    def _evaluate(
        self, z: np.ndarray, rows: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        self._budget -= len(z) * (1 + rows.sum()) / (1 + len(rows))
        value, grad, hessian = self._objective.at_each(z, rows, many=self._was_hard)
        return value / self._unit, grad / self._unit, hessian / self._unit

    def _count(self, most: int) -> int:
        """How many draws a round can afford."""
        return int(np.clip(self._budget / _EVALUATIONS_PER_DRAW / 3, _FEWEST_DRAWS, most))

    def run(self, first_end: np.ndarray) -> Scattered:
        """Draw and climb the starts, given where an ordinary climb from the origin has ended."""
        with np.errstate(all="ignore"):
            z, kinds = self._draws(self._count(_FIRST_DRAWS))
            z[:2] = self._origin, first_end
            probes = self._population.at(np.where(self._held, self._origin, z), kinds)
            if not len(centre := probes.best(1)):
                return Scattered([])
            centre = self._with_spread_fitted(centre, self._learn_roles(probes, centre))
            ends = self._ends(self._thinned(*self._fresh(z, kinds, centre)))
            if self._held.any():
                unused = self._unused(ends)
                if not (self._population.nonlinear & ~unused).any():
                    # The user gave all that matters, so every draw has been the same start.
                    best = np.where(unused, self._origin, self._retuned(ends).z[:1])
                    return Scattered([Candidate(z, 0) for z in best])
            if is_periodic(self._objective.problem) or not self._agree(ends):
                ends = self._more_rounds(ends + centre)
            ends = self._retuned(ends)
            # What has no effect here may have one in the whole problem, so it starts afresh.
            ends.z = np.where(self._unused(ends), self._origin, ends.z)
            return Scattered(self._chosen(ends), len(ends), self._was_hard)

    def _unused(self, ends: Points) -> np.ndarray:
        """The coordinates that make no difference to the best end, however far they move."""
        if not (self._inert.any() and len(ends)):
            return self._inert
        z = np.where(np.eye(len(self._inert), dtype=bool), self._origin, ends.z[0])[self._inert]
        unused = self._inert.copy()
        unused[self._inert] = self._population.at(z, z).value == ends.value[0]
        return unused

    def _learn_roles(self, probes: Points, centre: Points) -> np.ndarray:
        population, free = self._population, ~self._held
        self._inert, self._spread, linear = roles(population, probes.best(len(probes)), centre)
        if (linear | self._spread).all() and free.all():
            # With nothing else to search, it is the spreads that can give several maxima.
            self._spread = np.zeros(len(free), bool)
        population.linear = linear & free
        population.nonlinear = free & ~linear & ~self._spread
        return self._spread & free

    def _with_spread_fitted(self, point: Points, spread: np.ndarray) -> Points:
        if not spread.any():
            return point
        alone = Population(self._evaluate, self._objective.layout)
        alone.nonlinear = spread
        return alone.climb(alone.at(point.z, point.kinds), _SPREAD_STEPS)

    def _retuned(self, ends: Points) -> Points:
        """The ends in order, with the spread at which the best of them is fitted."""
        ends, spread = ends.best(len(ends)), self._spread & ~self._held
        if not (spread.any() and len(ends)):
            return ends
        z = np.where(spread, self._with_spread_fitted(ends[:1], spread).z, ends.z)
        if np.array_equal(z, ends.z):
            return ends
        # Under a narrower spread, a point that seemed to have arrived may have further to go.
        retuned = self._population.at(z, ends.kinds).best(len(ends))
        some = self._population.climb(retuned[: 2 * _FEWEST_KEPT], _FINAL_STEPS)
        return (some + retuned[2 * _FEWEST_KEPT :]).best(len(ends))

    def _fresh(self, z: np.ndarray, kinds: np.ndarray, ends: Points) -> tuple[np.ndarray, ...]:
        """Drawn points, with the spread of the ends so far."""
        return np.where(
            self._spread | self._held, ends.z[0], self._with_usual_sizes(z, ends)
        ), kinds

    def _with_usual_sizes(self, z: np.ndarray, ends: Points) -> np.ndarray:
        """The points, of which many get the median of the ends' linear coordinates.

        One Newton step cannot come all the way from a value that is far too large.
        """
        usual = self._population.linear & (self._rng.random((len(z), 1)) < _USUAL_SIZES)
        return np.where(usual, np.median(ends.z, axis=0), z)

    def _offspring(self, ends: Points, count: int) -> tuple[np.ndarray, ...]:
        """Copies of the best ends, each with a few of its nonlinear coordinates drawn afresh.

        Half favour the coordinates that matter less there than at other ends, as those of a peak
        that fits nothing do.
        """
        rng, nonlinear = self._rng, self._population.nonlinear
        parents = ends[rng.choice(_first_of_each_height(ends)[:_PARENTS], count)]
        usual = np.quantile(_curvatures(ends), _USUAL_QUANTILE, axis=0)
        weakness = np.nan_to_num(usual / _curvatures(parents), nan=1.0).clip(1, _WEAKEST_SHARE)
        weights = nonlinear * weakness ** rng.integers(2, size=(count, 1))
        lots = rng.exponential(size=weights.shape) / weights
        ranks = lots.argsort(axis=1).argsort(axis=1)
        redrawn = nonlinear & (ranks < rng.choice(_REDRAWN, (count, 1)))
        z, kinds = self._draws(count)
        z = self._with_usual_sizes(np.where(redrawn, z, parents.z), ends)
        return z, np.where(redrawn, kinds, parents.kinds)

    def _thinned(self, z: np.ndarray, kinds: np.ndarray) -> Points:
        """The few of these starts that are worth following to their end."""
        population = self._population
        tried, kept = (max(len(z) // share, _FEWEST_KEPT) for share in (_TRIED, _KEPT))
        points = population.solved(z, kinds, rows=False).distinct()[:tried]
        return population.climb(population.at(points.z, points.kinds), _TRIAL_STEPS).best(kept)

    def _ends(self, points: Points) -> Points:
        return self._population.climb(points, _FINAL_STEPS).best(len(points))

    def _more_rounds(self, ends: Points) -> Points:
        idle, self._was_hard, confirmed = 0, True, 0
        for _ in range(_MOST_ROUNDS - 1):
            ends = self._retuned(ends)
            if (
                (idle >= _PATIENCE and confirmed >= _CONFIRMATIONS)
                or self._budget <= 0
                or not len(ends)
            ):
                break
            self._draws.learn(ends.kinds[: 4 * _FEWEST_KEPT], self._population.nonlinear)
            count = self._count(_MOST_DRAWS)
            fresh = self._thinned(*self._fresh(*self._draws(count // 2), ends))
            copies = self._thinned(*self._offspring(ends, count // 2))
            found = self._population.climb(fresh + copies, _FINAL_STEPS)
            best = found.value.min(initial=ends.value[0])
            gains = best < ends.value[0] - _slack(best)
            confirmed = (0 if gains else confirmed) + np.sum(
                found.value[: len(fresh)] < best + _slack(best)
            )
            idle, ends = 0 if gains else idle + 1, (ends + found).best(len(ends) + count)
        return ends

    def _is_maximum(self, ends: Points) -> np.ndarray:
        """Which ends look like regular maxima."""
        moving = (self._population.linear | self._population.nonlinear) & ~self._inert
        lowest = scaled_spectrum(ends.hessian, moving)[0].min(axis=1, initial=1.0)
        curves = (ends.hessian.diagonal(axis1=1, axis2=2) > 0) | ~moving
        return ends.settled & (lowest > _WEAKEST) & curves.all(axis=1)

    def _agree(self, ends: Points) -> bool:
        if not len(ends):
            return False
        at_best = ends.value < ends.value[0] + _slack(ends.value[0])
        is_maximum = self._is_maximum(ends)
        return (at_best & is_maximum).mean() >= _AGREEING_SHARE and at_best[is_maximum].all()

    def _chosen(self, ends: Points) -> list[Candidate]:
        """The best few of the ends, which are in order."""
        if not (firsts := _first_of_each_height(ends)).size:
            return []
        maxima = firsts[np.logical_or.reduceat(self._is_maximum(ends), firsts)][:_MOST_MAXIMA]
        lasts, found = dict(zip(firsts, [*firsts[1:], len(ends)], strict=False)), []
        for first in np.union1d(firsts[:_MOST_ENDS], maxima):
            tied = self._simplest_first(ends[first : lasts[first]])
            places = _different_places(tied)[: _MOST_TIES if first == 0 and first in maxima else 1]
            counts = [len(tied) - len(places) + 1] + [1] * len(places)
            found += [Candidate(tied.z[k], n) for k, n in zip(places, counts, strict=False)]
        return found

    def _simplest_first(self, tied: Points) -> Points:
        """Equally high ends, with an alias, a phase plus 2π or a needless minus sign put last."""
        curved = self._objective.layout.is_log_scale
        sizes = np.where(curved, 1.0, tied.z) ** 2 * _curvatures(tied)
        negatives = (self._population.nonlinear & ~curved & (tied.z < 0)).sum(axis=1)
        order = np.log(sizes + 1).sum(axis=1) + negatives / 2
        return tied[np.lexsort([order, ~self._is_maximum(tied)])]


def _curvatures(points: Points) -> np.ndarray:
    return np.abs(points.hessian.diagonal(axis1=1, axis2=2))


def _slack(value: float) -> float:
    return _SAME_LOSS + _SAME_SHARE * abs(value)


def _first_of_each_height(ends: Points) -> np.ndarray:
    """The positions, among ends in order, at which the loss steps up."""
    firsts: list[int] = []
    for k, value in enumerate(ends.value):
        if not firsts or value > ends.value[firsts[-1]] + _slack(value):
            firsts.append(k)
    return np.array(firsts, int)


def _different_places(tied: Points) -> list[int]:
    """The positions of the ends that are not at the same maximum as an earlier one."""
    places: list[int] = []
    for k, z in enumerate(tied.z):
        moves = tied.z[places] - z
        if (np.abs(np.vecdot(moves, moves @ tied.hessian[k])) > _ELSEWHERE).all():
            places.append(k)
    return places
