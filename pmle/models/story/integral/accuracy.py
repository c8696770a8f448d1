"""Choose the number of quadrature points, and check that the integrals can be trusted.

The error of a rule is estimated by comparing it with a longer one. The numbers of points in a short
list are tried in turn, and the first that agrees with the next is enough.
"""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pmle.errors import ModelError, listing
from pmle.latents.design import LatentGroup, latents_in_blocks
from pmle.latents.groups import ROW, firsts
from pmle.latents.joint import FAR_STARTS, OTHER_MODE, START
from pmle.latents.rules import LADDERS, MOST_NODES, SEQUENCE_POINTS, hermite
from pmle.models.pieces import gather
from pmle.models.problem import Review
from pmle.models.story.integral.effects import Effects
from pmle.models.story.integral.posterior import LatentPosterior
from pmle.models.story.integral.program import UnitProgram
from pmle.models.story.integral.units import PackedUnits
from pmle.models.story.variables import column_of, key
from pmle.numerics.arrays import Params

_ROUGH = 0.1
"""In nats. If more points move the terms by this much in all, the optimum is not worth judging."""
_EXACT, _EXACT_SHARE = 1e-6, 1e-10
"""In nats, and as a share of the log-likelihood. An error below their sum counts as rounding."""
_MOST_ADAPTIVE = 2
"""Points are chosen only for blocks of up to this many coordinates, as more cost too much."""
_CHECK_POINTS = 5
"""Otherwise Laplace's approximation is checked against this many points for each dimension."""
_CHECK_WORK = 5e7
"""That check is skipped if it would take more than this many evaluations of a row."""
_SPARE_WORK = 20_000
"""The first rule may have more points than the fewest, up to this many evaluations of a row."""


class _Evaluation(NamedTuple):
    """Each unit's term, and how many of its atoms have an integrand that is not normal."""

    terms: np.ndarray
    non_normal: np.ndarray


_Evaluate = Callable[..., _Evaluation]
"""It takes the number of points and, optionally, a start for the search for the mode."""


class _Accuracy(NamedTuple):
    """The points that the integrals need at some parameters, and what is known of their error."""

    points: int
    method: str
    doubts: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class Quadrature:
    """The `Integral` of nested units in memory, by adaptive Gauss-Hermite quadrature."""

    units: PackedUnits
    asked: int | None
    """The number of points that the user asked for, if any."""
    notes: tuple[str, ...] = ()
    for_reml: bool = False
    """Whether it is part of REML's one Laplace approximation, so that it cannot add points."""

    def __post_init__(self) -> None:
        points, design = self.asked or 1, self.units.design
        if points > 1 and self.for_reml:
            raise ModelError(
                "reml or a smooth is one Laplace approximation over the coefficients and the "
                f"latents, so it cannot go with quadrature={points}: leave one of them out"
            )
        if points**design.dimensions > MOST_NODES:
            raise ModelError(
                f"quadrature={points} in {design.dimensions} dimensions needs "
                f"{points**design.dimensions:,} nodes, and the limit is {MOST_NODES:,}"
            )

    @property
    def has_effects(self) -> bool:
        return bool(self.units.inputs.groups)

    def program(self, points: int) -> UnitProgram:
        return UnitProgram(self.units.rows.program, self.units.design, points)

    def effects(self, params: Params, *, slopes: bool = False) -> Effects:
        design = self.units.design
        plain = len(design.continuous) == 1 and design.values == 1
        normal = plain and not self._evaluator(params)(1).non_normal.any()
        with np.errstate(invalid="ignore", divide="ignore"):
            return LatentPosterior(self.units, params, normal=normal).effects(slopes=slopes)

    def review(self, params: Params, points: int, spread: np.ndarray | None = None) -> Review:
        needed, method, doubts = self._accuracy(params, points)
        return described(self.units, method, self.notes)._replace(points=needed, doubts=doubts)

    @functools.cached_property
    def choices(self) -> tuple[int, ...]:
        """The numbers of points to choose from, of which the last is only a check; or none."""
        design = self.units.design
        if self.asked is not None or self.for_reml or not design.dimensions:
            return ()
        most = latents_in_blocks(design.nested, design.block, self.units.groups).max()
        if most > _MOST_ADAPTIVE:
            return ()
        ladder = LADDERS[design.dimensions]
        return (1, SEQUENCE_POINTS, *ladder[2:]) if self.program(1).loops else ladder

    def _evaluator(self, params: Params) -> _Evaluate:
        compiled, design = self.program(1).compiled(UnitProgram.piece_terms), self.units.design
        takes_rule = design.nested and self.asked != 1

        @functools.cache
        def evaluate(points: int, start: float = START) -> _Evaluation:
            rule = hermite(points) if takes_rule else None
            results = gather(self.units.pieces, functools.partial(compiled, params, rule, start))
            return _Evaluation(*results.T)

        return evaluate

    def _gap(self, evaluate: _Evaluate, points: int, more: int) -> tuple[float, bool]:
        """How much the terms of two rules differ in all, and whether that is negligible."""
        terms, others = evaluate(points).terms, evaluate(more).terms
        both = np.isfinite(terms) & np.isfinite(others)
        weights = np.abs(self.units.weights[both])
        gap = float(weights @ np.abs(terms[both] - others[both]))
        return gap, gap < _EXACT + _EXACT_SHARE * weights @ np.abs(terms[both])

    def _fewest(self, evaluate: _Evaluate, least: int) -> tuple[int, float, bool]:
        """The first choice from `least` up that agrees with the next, and their `_gap`.

        If none agrees, it is the largest choice.
        """
        if least == 1 and not evaluate(1).non_normal.any():
            return 1, 0.0, True
        counts = [points for points in self.choices if points >= min(least, self.choices[-2])]
        for points, more in itertools.pairwise(counts):
            gap, enough = self._gap(evaluate, points, more)
            if enough:
                break
        return points, gap, enough

    def is_rough(self, params: Params, points: int) -> bool:
        larger = [count for count in self.choices if count > points]
        return bool(larger) and self._gap(self._evaluator(params), points, larger[0])[0] > _ROUGH

    def has_constant_outcomes(self) -> bool:
        return has_constant_outcomes(self.units)

    def is_kinked(self, params: Params) -> bool:
        if not self.units.design.dimensions:
            return False
        compiled = self.program(1).compiled(UnitProgram.count_kinks)
        kinks = gather(self.units.pieces, functools.partial(compiled, params))
        return bool(kinks[self.units.weights != 0].any())

    def first_points(self, params: Params) -> int:
        if not self.choices:
            return self.asked or 1
        evaluate = self._evaluator(params)
        terms, non_normal = evaluate(1)
        if np.isfinite(terms).all() and not non_normal.any():
            return self.choices[0]
        # Each number of points compiles its own code, so a few points to spare save time.
        rows, dimensions = self.units.inputs.count, self.units.design.dimensions
        most = max(self.choices[1], (_SPARE_WORK / rows) ** (1 / dimensions))
        for points, more in itertools.pairwise(self.choices[1:]):
            if more > most or self._gap(evaluate, points, more)[1]:
                break
        return points

    def terms(self, params: Params, least: int) -> np.ndarray:
        """The log-likelihood of each unit, with at least this many points if they are chosen."""
        evaluate = self._evaluator(params)
        points = self._fewest(evaluate, least)[0] if self.choices else self.asked or 1
        return evaluate(points).terms

    def _accuracy(self, params: Params, least: int) -> _Accuracy:
        """Check the integrals at these parameters, unless the user chose the points."""
        design, points, doubts = self.units.design, self.asked or 1, []
        if not design.dimensions:
            return _Accuracy(1, "")
        if self.asked is not None:
            return _Accuracy(points, f"by {_method(points)}, as asked and unchecked")
        evaluate = self._evaluator(params)
        if least == 1 and not evaluate(1).non_normal.any():
            return _Accuracy(1, "exactly (the integrand is normal)")
        cheap = _CHECK_POINTS**design.dimensions * self.units.inputs.count < _CHECK_WORK
        gap, enough, rough = None, True, False
        if self.choices:
            points, gap, enough = self._fewest(evaluate, least)
            rough = gap > _ROUGH
            remedy = "The latents' posterior is far from normal: treat the last digits with care."
        elif cheap:
            gap, enough = self._gap(evaluate, 1, _CHECK_POINTS)
            how = "and no reml or smooth " if self.for_reml else ""
            remedy = (
                f"Refit with story(..., quadrature={_CHECK_POINTS + 2}) {how}to see if it matters."
            )
        else:
            doubts.append(
                "Laplace's approximation could not be checked for this many joint latents. It can "
                "be badly off for binary outcomes or small counts in small groups; "
                "pmle.bootstrap(fit, parametric=True) shows its bias."
            )
        if not enough:
            doubts.append(
                f"The integral by {_method(points)} is not exact: more points move the units' "
                f"log-likelihoods by {gap:.2g} in all. {remedy}"
            )
        # A second mode holds mass that a rule around the first may never reach. A rule that is
        # rough in any case can move with the start for that reason alone.
        moves = [evaluate(points, start).terms - evaluate(points).terms for start in FAR_STARTS]
        multimodal = np.flatnonzero((np.abs(moves) > OTHER_MODE).any(axis=0))
        if len(multimodal) and not rough:
            doubts.append(
                "The latents of some units have more than one peak, and the integral may miss one "
                f"({self.units.describe(self.units.first_rows[multimodal[0]])}). Write a mixture "
                "with a finite latent."
            )
        checked = "unchecked" if gap is None else f"with an error of about {gap:.2g}"
        return _Accuracy(points, f"by {_method(points)}, {checked}", tuple(doubts))

    def explain_units(self, params: Params) -> None:
        """Raise for the first unit whose log-likelihood is not finite."""
        terms = self._evaluator(params)(self.asked or 1).terms
        for unit in np.flatnonzero(~np.isfinite(terms))[:1]:
            raise self.units.failure(self.units.first_rows[unit], impossible=terms[unit] < 0)


def has_constant_outcomes(units: PackedUnits) -> bool:
    """Whether all the rows of each group, in some grouping, have the same discrete outcomes."""
    inputs, levels = units.inputs, units.design.continuous
    draws = [each for each in inputs.trace.variables.values() if each.role == "draw"]
    cells = [inputs.arrays.get(key(each.name, "value")) for each in draws]
    if not (draws and all(each.discrete for each in draws)):
        return False
    shared = (units.groups[level.series or level.key] for level in levels if level.key != ROW)
    return any(
        all(isinstance(x, np.ndarray) and np.array_equal(x, x[firsts(group)[group]]) for x in cells)
        for group in shared
    )


def described(units: PackedUnits, method: str, notes: tuple[str, ...]) -> Review:
    """A sentence on the latents and how they were marginalised, and their parameters."""
    design, trace = units.design, units.inputs.trace

    def describe(level: LatentGroup) -> str:
        first, count = trace.variables[level.names[0]], units.groups[level.key].max() + 1
        if first.along:
            per = f" per {first.per}" if first.per else ""
            return f"{first.name} along {first.along}{per} ({count:,})"
        per = "row" if level.key == ROW else f"{column_of(level.key)} ({count:,})"
        return f"{listing(level.names)} per {per}"

    ways = (
        (design.continuous, f"integrated {method}"),
        (design.inside + design.outside, "summed exactly"),
    )
    phrases = [", ".join([*map(describe, levels), way]) for levels, way in ways if levels]
    names = (name for latent in units.inputs.plan.integrated for name in trace.parameters[latent])
    return Review(1, (f"Latents: {'; '.join(phrases)}", *notes), (), tuple(dict.fromkeys(names)))


def _method(points: int) -> str:
    return "Laplace's approximation" if points == 1 else f"{points}-point adaptive quadrature"
