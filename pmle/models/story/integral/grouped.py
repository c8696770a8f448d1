"""Rows joined into units by their latents, and how many points their integrals need."""

import copy
import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from pmle.errors import DataError, ModelError, listing
from pmle.latents import design as designs
from pmle.latents.groups import ROW, firsts
from pmle.latents.joint import START
from pmle.latents.rules import LADDERS, MOST_NODES, hermite
from pmle.models.bound import Part
from pmle.models.pieces import gather
from pmle.models.story import packing
from pmle.models.story.integral.arranging import arrange
from pmle.models.story.integral.chunks import Chunks
from pmle.models.story.integral.program import UnitProgram, count_kinks
from pmle.models.story.rows import Rows
from pmle.models.story.variables import column_of, key

_ROUGH = 0.1
_CHECK_POINTS = 5
_CHECK_WORK = 5e7
_FAR_STARTS = (-2.5, 2.5)


class Accuracy(NamedTuple):
    """The points that an integral needs at some parameters, and what is known of its error."""

    points: int
    method: str
    doubts: tuple[str, ...] = ()


class Grouped:
    """Rows whose plan holds latents. `weights` has one entry a row, equal within each unit."""

    def __init__(
        self,
        rows: Rows,
        quadrature: int | None,
        weights: np.ndarray | None = None,
        nesting: designs.Relation | None = None,
    ) -> None:
        self.rows, self.cells, self.quadrature = rows, rows.cells, quadrature
        cells = rows.cells
        self.within = designs.relation(cells.groups)
        if nesting is not None:
            self.within &= nesting
        self.design, self.groups = arrange(cells, self.within)
        self.units = self.groups[self.design.unit]
        self.firsts = firsts(self.units)
        self.weights = np.ones(len(self.firsts)) if weights is None else weights[self.firsts]
        if weights is not None:
            self.require_constant(weights, "weights", "A weight counts a whole unit")
        self._check_quadrature()

    def _check_quadrature(self) -> None:
        points, design = self.quadrature or 1, self.design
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

    def require_constant(self, values: np.ndarray, what: str, why: str) -> None:
        """Refuse values a row that vary within a unit."""
        for row in np.flatnonzero(values != values[self.firsts][self.units])[:1]:
            first, origin = self.firsts[self.units[row]], self.rows.origin
            raise DataError(
                f"{what} must not vary among rows that share latents, but rows {origin[first]} "
                f"and {origin[row]} differ ({self.describe(first)}). {why}."
            )

    def describe(self, row: int) -> str:
        """A phrase that points to a row's unit."""
        design, data = self.design, self.cells.data
        shared = [level.key for level in design.continuous + design.outside if level.key != ROW]
        if not shared:
            return f"row {self.rows.origin[row]}"
        return data[column_of(shared[-1])].describe((int(row),))

    def program(self, points: int) -> UnitProgram:
        """The program that integrates with this many points a dimension."""
        return UnitProgram(self.rows.program, self.design, points)

    @functools.cached_property
    def chunks(self) -> Chunks:
        """The units, packed."""
        design = self.design
        values = np.prod([level.size for level in design.inside + design.outside], dtype=int)
        cost = self.rows.program.cost * values * (1 + design.dimensions) ** 2
        return Chunks(design, self.groups, packing.chunk_rows(cost))

    @functools.cached_property
    def parts(self) -> list[Part]:
        """Padded pieces of the units."""
        return self.chunks.parts(self.cells.arrays, self.weights)

    @property
    def pieces(self) -> list[tuple[Any, Part]]:
        """The parts, each with the units that it holds."""
        return list(zip(self.chunks.places(self.design.unit), self.parts, strict=True))

    @functools.cached_property
    def ladder(self) -> tuple[int, ...]:
        """The numbers of points to choose from, and one more to check by; empty if no choice."""
        design = self.design
        if self.quadrature is not None or not design.dimensions or design.crossed:
            return ()
        most = designs.latents_in_blocks(design.nested, design.block, self.groups).max()
        return LADDERS[design.dimensions] if most <= 2 else ()

    def _evaluator(self, params: Any) -> Callable[..., np.ndarray]:
        compiled = self.program(1).compiled(UnitProgram.piece_terms)
        ruled = self.design.nested and not self.design.crossed and self.quadrature != 1

        @functools.cache
        def evaluate(points: int, start: float = START) -> np.ndarray:
            rule = hermite(points) if ruled else None
            return gather(self.pieces, lambda part: compiled(params, rule, start, part)).T

        return evaluate

    def _gap(self, terms: np.ndarray, others: np.ndarray) -> tuple[float, bool]:
        """How much two sets of terms differ in all, and whether that is negligible."""
        both = np.isfinite(terms) & np.isfinite(others)
        gap = float(self.weights[both] @ np.abs(terms[both] - others[both]))
        return gap, gap < 1e-6 + 1e-10 * self.weights[both] @ np.abs(terms[both])

    def _climb(self, evaluate: Callable[..., np.ndarray], least: int) -> tuple[int, float, bool]:
        """The first rung from `least` that the next agrees with, the gap, and whether it does."""
        if least == 1 and not evaluate(1)[1].any():
            return 1, 0.0, True
        rungs = [points for points in self.ladder if points >= min(least, self.ladder[-2])]
        for points, more in itertools.pairwise(rungs):
            gap, enough = self._gap(evaluate(points)[0], evaluate(more)[0])
            if enough:
                break
        return points, gap, enough

    def is_rough(self, params: Any, points: int) -> bool:
        """Whether points that were left to choose are far too few at these parameters."""
        if not self.ladder or points >= self.ladder[-1]:
            return False
        evaluate, more = self._evaluator(params), min(own for own in self.ladder if own > points)
        return self._gap(evaluate(points)[0], evaluate(more)[0])[0] > _ROUGH

    def is_kinked(self, params: Any) -> bool:
        """Whether the density has a kink in some unit's latents, where it matters."""
        if not self.design.dimensions:
            return False
        compiled = self.program(1).compiled(count_kinks)
        return bool(gather(self.pieces, lambda part: compiled(params, part)).any())

    def first_points(self, params: Any) -> int:
        """The points to begin a fit with, from these start values."""
        if not self.ladder:
            return self.quadrature or 1
        terms, bent = self._evaluator(params)(1)
        return self.ladder[int(bent.any() or not np.isfinite(terms).all())]

    def terms(self, params: Any, least: int) -> np.ndarray:
        """The log-likelihood of each unit, with at least this many points if they are chosen."""
        evaluate = self._evaluator(params)
        points = self._climb(evaluate, least)[0] if self.ladder else self.quadrature or 1
        return evaluate(points)[0]

    def accuracy(self, params: Any, least: int) -> Accuracy:
        """Check the integrals at these parameters, unless the user chose the points."""
        design, points, doubts = self.design, self.quadrature or 1, []
        if not design.dimensions:
            return Accuracy(1, "")
        if self.quadrature is not None:
            return Accuracy(points, f"by {_method(points)}, as asked and unchecked")
        evaluate = self._evaluator(params)
        if least == 1 and not evaluate(1)[1].any():
            return Accuracy(1, "exactly (the integrand is normal)")
        cheap = _CHECK_POINTS**design.dimensions * self.cells.count < _CHECK_WORK
        if self.ladder:
            points, gap, enough = self._climb(evaluate, least)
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
            (np.abs(moves) > 1e-4).any(axis=0) & (not gap > _ROUGH or not self.ladder)
        )[:1]:
            doubts.append(
                "The latents of some units have more than one peak, and the integral may miss one "
                f"({self.describe(self.firsts[unit])}). Write a mixture with a finite latent."
            )
        checked = "unchecked" if np.isnan(gap) else f"within {gap:.2g} of more points"
        return Accuracy(points, f"by {_method(points)}, {checked}", tuple(doubts))

    def summary(self, method: str) -> str:
        """A sentence on the latents and how they were taken out."""

        def told(levels: tuple[designs.LatentGroup, ...]) -> str:
            return ", ".join(
                f"{listing(level.names)} per "
                + (
                    "row"
                    if level.key == ROW
                    else f"{column_of(level.key)} ({self.groups[level.key].max() + 1:,})"
                )
                for level in levels
            )

        design = self.design
        finite = design.inside + design.outside
        said = [f"{told(design.continuous)}, integrated {method}"] * bool(design.continuous)
        said += [f"{told(finite)}, summed exactly"] * bool(finite)
        return f"Latents: {'; '.join(said)}"

    def rows_alone(self) -> Rows:
        """The rows as if they shared nothing, which shows their own faults with no integral."""
        plan, variables = self.cells.plan, self.cells.sketch.variables
        finite = tuple(name for name in plan.held if variables[name].discrete)
        # On its own, a row sums over the finite latents that it would share.
        alone, masks = copy.copy(self.cells), {key(name, "seen") for name in finite}
        alone.arrays = {cell: own for cell, own in alone.arrays.items() if cell not in masks}
        alone.plan = dataclasses.replace(
            plan,
            summed=plan.summed + finite,
            cells=tuple(sorted(alone.arrays)),
            held=tuple(name for name in plan.held if name not in finite),
        )
        return Rows(alone.sketch, alone)

    def explain_units(self, params: Any) -> None:
        """Raise for the first unit whose log-likelihood is not finite."""
        terms = self._evaluator(params)(self.quadrature or 1)[0]
        for unit in np.flatnonzero(~np.isfinite(terms))[:1]:
            raise self.failure(self.firsts[unit], impossible=terms[unit] < 0)

    def failure(self, row: int, *, impossible: bool) -> ValueError:
        """The error for a unit whose latents have no posterior."""
        names, where = listing(map(repr, self.cells.plan.held)), self.describe(row)
        if impossible:
            return DataError(f"no value of {names} makes all the rows of a unit possible ({where})")
        return ModelError(
            f"{names} cannot be integrated out, as no smooth peak was found ({where}). The story "
            "must be twice differentiable in its continuous latents, and valid at all their values."
        )


def _method(points: int) -> str:
    return "Laplace's approximation" if points == 1 else f"{points}-point adaptive quadrature"
