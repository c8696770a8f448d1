"""How many quadrature points the units' integrals need, and whether they can be trusted.

The points are chosen from a short list. The first number that agrees with the next is enough.
"""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pmle.errors import ModelError, listing
from pmle.latents import design as designs
from pmle.latents.groups import ROW
from pmle.latents.joint import START
from pmle.latents.rules import LADDERS, MOST_NODES, hermite
from pmle.models.pieces import gather
from pmle.models.problem import Review
from pmle.models.story.integral.effects import Effects
from pmle.models.story.integral.posterior import LatentPosterior
from pmle.models.story.integral.program import UnitProgram, count_kinks
from pmle.models.story.integral.units import PackedUnits
from pmle.models.story.variables import column_of
from pmle.numerics.arrays import Params

_ROUGH = 0.1
"""In nats. An integral that more points move by this much in all is not worth a verdict."""
_EXACT, _EXACT_SHARE = 1e-6, 1e-10
"""In nats, and as a share of the log-likelihood. An error below their sum is rounding."""
_CHECK_POINTS = 5
"""The points against which Laplace's approximation is checked."""
_CHECK_WORK = 5e7
"""The most evaluations of a row that such a check may take."""
_FAR_STARTS = (-2.5, 2.5)
"""Other starts for the search for each unit's mode, on the latents' own coordinates."""
_OTHER_MODE = 1e-4
"""In nats. A unit whose term moves this much with the start of that search has several modes."""

Evaluate = Callable[..., np.ndarray]
"""From the points and perhaps a start: each unit's term, and if its integrand is not normal."""


class Accuracy(NamedTuple):
    """The points that an integral needs at some parameters, and what is known of its error."""

    points: int
    method: str
    doubts: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class Quadrature:
    """The `Integral` of units in memory, by adaptive Gauss-Hermite quadrature."""

    grouped: PackedUnits
    asked: int | None
    """The points that the user asked for, if any."""
    notes: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        points, design = self.asked or 1, self.grouped.design
        if points > 1 and design.crossed:
            names = listing(repr(column_of(level.key)) for level in design.crossed)
            raise ModelError(
                f"quadrature={points} needs nested groupings, but {names} are crossed: leave "
                "quadrature out, for Laplace's approximation"
            )
        if points**design.dimensions > MOST_NODES:
            raise ModelError(
                f"quadrature={points} in {design.dimensions} dimensions needs "
                f"{points**design.dimensions:,} nodes, and the limit is {MOST_NODES:,}"
            )

    @property
    def has_effects(self) -> bool:
        return bool(self.grouped.inputs.groups)

    def program(self, points: int) -> UnitProgram:
        return self.grouped.program(points)

    def effects(self, params: Params) -> Effects:
        with np.errstate(invalid="ignore", divide="ignore"):
            return LatentPosterior(self.grouped, params).effects()

    def review(self, params: Params, points: int) -> Review:
        needed, method, doubts = self._accuracy(params, points)
        cells = self.grouped.inputs
        names = (
            name for latent in cells.plan.integrated for name in cells.trace.parameters[latent]
        )
        notes = (self._summary(method), *self.notes)
        return Review(needed, notes, doubts, tuple(dict.fromkeys(names)))

    @functools.cached_property
    def choices(self) -> tuple[int, ...]:
        """The numbers of points to choose from, and one more to check by; empty if no choice."""
        design = self.grouped.design
        if self.asked is not None or not design.dimensions or design.crossed:
            return ()
        most = designs.latents_in_blocks(design.nested, design.block, self.grouped.groups).max()
        return LADDERS[design.dimensions] if most <= 2 else ()

    def _evaluator(self, params: Params) -> Evaluate:
        compiled = self.program(1).compiled(UnitProgram.piece_terms)
        ruled = self.grouped.design.nested and not self.grouped.design.crossed and self.asked != 1

        @functools.cache
        def evaluate(points: int, start: float = START) -> np.ndarray:
            rule = hermite(points) if ruled else None
            return gather(self.grouped.pieces, lambda part: compiled(params, rule, start, part)).T

        return evaluate

    def _gap(self, terms: np.ndarray, others: np.ndarray) -> tuple[float, bool]:
        """How much two sets of terms differ in all, and whether that is negligible."""
        both = np.isfinite(terms) & np.isfinite(others)
        weights = np.abs(self.grouped.weights[both])
        gap = float(weights @ np.abs(terms[both] - others[both]))
        return gap, gap < _EXACT + _EXACT_SHARE * weights @ np.abs(terms[both])

    def _fewest(self, evaluate: Evaluate, least: int) -> tuple[int, float, bool]:
        """The first choice from `least` that the next agrees with, the gap, and whether it does."""
        if least == 1 and not evaluate(1)[1].any():
            return 1, 0.0, True
        counts = [points for points in self.choices if points >= min(least, self.choices[-2])]
        for points, more in itertools.pairwise(counts):
            gap, enough = self._gap(evaluate(points)[0], evaluate(more)[0])
            if enough:
                break
        return points, gap, enough

    def is_rough(self, params: Params, points: int) -> bool:
        if not self.choices or points >= self.choices[-1]:
            return False
        evaluate, more = (
            self._evaluator(params),
            min(count for count in self.choices if count > points),
        )
        return self._gap(evaluate(points)[0], evaluate(more)[0])[0] > _ROUGH

    def is_kinked(self, params: Params) -> bool:
        if not self.grouped.design.dimensions:
            return False
        compiled = self.program(1).compiled(count_kinks)
        kinks = gather(self.grouped.pieces, lambda part: compiled(params, part))
        return bool(kinks[self.grouped.weights != 0].any())

    def first_points(self, params: Params) -> int:
        if not self.choices:
            return self.asked or 1
        terms, bent = self._evaluator(params)(1)
        return self.choices[int(bent.any() or not np.isfinite(terms).all())]

    def terms(self, params: Params, least: int) -> np.ndarray:
        """The log-likelihood of each unit, with at least this many points if they are chosen."""
        evaluate = self._evaluator(params)
        points = self._fewest(evaluate, least)[0] if self.choices else self.asked or 1
        return evaluate(points)[0]

    def _accuracy(self, params: Params, least: int) -> Accuracy:
        """Check the integrals at these parameters, unless the user chose the points."""
        design, points, doubts = self.grouped.design, self.asked or 1, []
        if not design.dimensions:
            return Accuracy(1, "")
        if self.asked is not None:
            return Accuracy(points, f"by {_method(points)}, as asked and unchecked")
        evaluate = self._evaluator(params)
        if least == 1 and not evaluate(1)[1].any():
            return Accuracy(1, "exactly (the integrand is normal)")
        cheap = _CHECK_POINTS**design.dimensions * self.grouped.inputs.count < _CHECK_WORK
        if self.choices:
            points, gap, enough = self._fewest(evaluate, least)
            remedy = "The latents' posterior is far from normal: treat the last digits with care."
        elif cheap and not design.crossed:
            gap, enough = self._gap(evaluate(1)[0], evaluate(_CHECK_POINTS)[0])
            remedy = f"Refit with story(..., quadrature={_CHECK_POINTS + 2}) to see if it matters."
        else:
            gap, enough = np.nan, True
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
        # Another peak holds mass that a rule around this one may never visit.
        moves = [evaluate(points, start)[0] - evaluate(points)[0] for start in _FAR_STARTS]
        for unit in np.flatnonzero(
            (np.abs(moves) > _OTHER_MODE).any(axis=0) & (not gap > _ROUGH or not self.choices)
        )[:1]:
            doubts.append(
                "The latents of some units have more than one peak, and the integral may miss one "
                f"({self.grouped.describe(self.grouped.firsts[unit])}). Write a mixture with a "
                "finite latent."
            )
        checked = "unchecked" if np.isnan(gap) else f"within {gap:.2g} of more points"
        return Accuracy(points, f"by {_method(points)}, {checked}", tuple(doubts))

    def _summary(self, method: str) -> str:
        """A sentence on the latents and how they were taken out."""

        def told(levels: tuple[designs.LatentGroup, ...]) -> str:
            return ", ".join(
                f"{listing(level.names)} per "
                + (
                    "row"
                    if level.key == ROW
                    else f"{column_of(level.key)} ({self.grouped.groups[level.key].max() + 1:,})"
                )
                for level in levels
            )

        design = self.grouped.design
        finite = design.inside + design.outside
        said = [f"{told(design.continuous)}, integrated {method}"] * bool(design.continuous)
        said += [f"{told(finite)}, summed exactly"] * bool(finite)
        return f"Latents: {'; '.join(said)}"

    def explain_units(self, params: Params) -> None:
        """Raise for the first unit whose log-likelihood is not finite."""
        terms = self._evaluator(params)(self.asked or 1)[0]
        for unit in np.flatnonzero(~np.isfinite(terms))[:1]:
            raise self.grouped.failure(self.grouped.firsts[unit], impossible=terms[unit] < 0)


def _method(points: int) -> str:
    return "Laplace's approximation" if points == 1 else f"{points}-point adaptive quadrature"
