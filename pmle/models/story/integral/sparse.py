"""The `Integral` of a story whose groupings are crossed, or that has latents along a column."""

import functools
from dataclasses import dataclass

import numpy as np
from jax import Array
from scipy.special import logsumexp

from pmle.errors import ModelError, listing
from pmle.latents.groups import firsts
from pmle.latents.kinks import kinked
from pmle.latents.sparse.expansion import is_normal
from pmle.latents.sparse.laplace import Laplace
from pmle.latents.sparse.terms import Terms
from pmle.models.marginal import Marginal
from pmle.models.problem import Review
from pmle.models.story.integral.accuracy import Quadrature, described, has_constant_outcomes
from pmle.models.story.integral.density import Arrays, joint_of
from pmle.models.story.integral.effects import Effects
from pmle.models.story.integral.posterior import LatentPosterior
from pmle.models.story.integral.program import UnitProgram, names_of
from pmle.models.story.integral.units import PackedUnits
from pmle.models.story.variables import key
from pmle.numerics.arrays import Params

_MOST_ROUNDING = 2e-5
"""In nats. More rounding error than this would derail the search for the maximum."""


def integral_of(
    units: PackedUnits, asked: int | None, notes: tuple[str, ...] = (), *, for_reml: bool = False
) -> "Quadrature | SparseIntegral":
    """The integral that suits the units' design. The arguments are those of `Quadrature`."""
    return (SparseIntegral if units.design.crossed else Quadrature)(units, asked, notes, for_reml)


def _has_kink(program: UnitProgram, params: Params, arrays: Arrays, mode: Array) -> Array:
    return kinked(joint_of(program, params, arrays), mode).any()


@dataclass(frozen=True, eq=False)
class SparseIntegral(Marginal):
    """One Laplace approximation for each block, and each value of the outside latents."""

    units: PackedUnits
    asked: int | None
    notes: tuple[str, ...] = ()
    for_reml: bool = False
    choices = ()
    """There is no number of quadrature points to choose."""

    def __post_init__(self) -> None:
        design = self.units.design
        if (self.asked or 1) > 1:
            names = listing(repr(name) for level in design.crossed for name in level.names)
            raise ModelError(
                f"quadrature={self.asked} needs nested groupings, but {names} are crossed or lie "
                "along a column: leave quadrature out, for Laplace's approximation"
            )
        if self.for_reml and design.outside:
            raise ModelError(
                f"reml needs one peak, but each value of {listing(names_of(design.outside))} gives "
                "the crossed latents another: fit without reml"
            )

    @property
    def weights(self) -> np.ndarray:
        return self.units.weights

    @property
    def has_effects(self) -> bool:
        return True

    @property
    def walks(self) -> list[tuple[int, int]]:
        walks = (one for one in self.units.terms.vector.series.values() if one.variable.is_walk)
        return sorted((walk.process.order, int(walk.series[-1]) + 1) for walk in walks)

    @functools.cached_property
    def laplaces(self) -> list[Laplace]:
        terms, chunk = self.units.terms, self.units.parts[0].arrays
        return terms.laplaces(chunk) + terms.normalisers(chunk)

    def program(self, points: int) -> UnitProgram:
        return UnitProgram(self.units.rows.program, self.units.design, 1)

    def combined(self, integrals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        design, groups = self.units.design, self.units.groups
        sizes = [level.size for level in design.outside[::-1]]
        joint, normalisers = np.split(integrals, [int(np.prod(sizes))])
        table = (joint - normalisers.sum(axis=0)).T.reshape(-1, *sizes)
        rows, finer = firsts(groups[design.block]), design.block
        shares = self.weights[groups[design.unit][rows]].reshape(-1, *[1] * len(sizes))
        for depth, level in enumerate(design.outside):
            summed = np.zeros((groups[level.key].max() + 1, *table.shape[1:]))
            np.add.at(summed, groups[level.key][firsts(groups[finer])], table)
            table, finer = logsumexp(summed, axis=-1), level.key
            given = np.exp(summed - table[..., None])[groups[level.key][rows]]
            shares = shares * given.reshape(given.shape + (1,) * depth)
        shares = np.nan_to_num(shares.reshape(len(rows), -1).T)
        return table, np.vstack([shares, np.broadcast_to(-shares.sum(axis=0), normalisers.shape)])

    def terms(self, params: Params, least: int) -> np.ndarray:
        """The log-likelihood of each unit."""
        return self.unit_terms(self.scalars(params))

    def effects(self, params: Params, *, slopes: bool = False) -> Effects:
        with np.errstate(invalid="ignore", divide="ignore"):
            posterior = LatentPosterior(self.units, params, laplaces=self.laplaces)
            return posterior.effects(slopes=slopes)

    def described(self, method: str) -> Review:
        return described(self.units, method, self.notes)

    def has_constant_outcomes(self) -> bool:
        return has_constant_outcomes(self.units)

    def is_kinked(self, params: Params) -> bool:
        theta, compiled = self.scalars(params), self.program(1).compiled_for_few(_has_kink)
        every = self.units.terms.arrays(self.units.parts[0].arrays)
        for arrays, laplace in zip(every, self.laplaces, strict=False):
            assert isinstance(laplace.density, Terms)
            peak = laplace.peak(theta)
            if peak is None or is_normal(laplace, peak):
                continue
            if compiled(params, arrays, laplace.density.points(peak.u)[0]):
                return True
        return False

    def held(self, at: Params | None) -> dict[str, np.ndarray]:
        """Cells that hold the latents along a column at their mode for these parameters.

        With None they stay at their centres. A walk has none, and gets its last mode's mean.
        """
        laplace, vector, cells = self.laplaces[0], self.units.terms.vector, {}
        if (peak := laplace.last if at is None else laplace.peak(self.scalars(at))) is None:
            return {}
        modes = self.program(1).coordinate_cells(peak.u[vector.row_places] * vector.loadings)
        for name, nodes in vector.series.items():
            cell, series = key(name, "coordinates"), nodes.series[nodes.of_rows]
            cells[cell] = rows = modes[cell]
            if at is None:
                means = np.bincount(series, rows[:, 0]) / np.bincount(series)
                rows[:, 0] = means[series] * nodes.variable.is_walk
        return cells

    def check_start(self, params: Params) -> None:
        """Raise if the rows leave a walk's level open, or a tiny noise leaves too few digits."""
        if not self.units.inputs.times:
            return
        has_peak = self.laplaces[0].peak(self.scalars(params)) is not None
        if not has_peak and self.has_flat_prior and self.program(1).is_linear():
            raise self.units.failure(None, impossible=False)
        if (rounding := self.rounding()) > _MOST_ROUNDING:
            raise ModelError(
                f"the rows fix a sum of the latents {listing(self.units.terms.vector.places)} so "
                f"tightly that rounding would put the log-likelihood off by {rounding:.1g}. "
                "If a small scale stands for no noise, make it about 1e-4 of the latents' scale."
            )

    def explain_units(self, params: Params) -> None:
        """Raise for the first unit whose log-likelihood is not finite."""
        theta, units = self.scalars(params), self.units
        for normaliser in units.terms.normalisers(units.parts[0].arrays):
            if normaliser.peak(theta) is None:
                raise ModelError(
                    "the weighted sum of a MarkovField's matrices is not positive definite at the "
                    "start values. A singular one, such as an intrinsic CAR's D - W, has no "
                    "density: use D - rho * W with rho below 1, or add a multiple of the identity."
                )
        terms = self.unit_terms(theta)
        for unit in np.flatnonzero(~np.isfinite(terms))[:1]:
            row = None if len(terms) > 1 and np.isnan(terms).all() else units.first_rows[unit]
            raise units.failure(row, impossible=terms[unit] < 0)
