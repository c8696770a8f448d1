"""The posterior of the integrated latents, as a set of weighted points for each row.

It starts from Laplace's approximation: a normal distribution at the mode, for each value of the
outside finite latents. The nodes of a standard grid are moved onto each row's normal, and the
tables that `effects` describes correct their weights. A row's points are all the combinations of an
outside value, a node and an inside value.

A group that a fit has seen keeps the posterior that its training rows gave it. Any other group
takes its posterior from the rows at hand.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import sparse
from scipy.special import logsumexp

from pmle.errors import DataError, listing
from pmle.latents import covariance, rules
from pmle.latents.groups import ROW, firsts
from pmle.latents.integrate import integrals
from pmle.latents.joint import START, Joint
from pmle.latents.sparse.laplace import Laplace, Peak
from pmle.latents.tree import Tree
from pmle.models.pieces import gather, over_chunks
from pmle.models.problem import Part
from pmle.models.story.integral.chunks import Chunk
from pmle.models.story.integral.density import StoryTerms
from pmle.models.story.integral.effects import Effects, TableKey, labels_of
from pmle.models.story.integral.program import UnitProgram
from pmle.models.story.integral.units import PackedUnits
from pmle.models.story.integral.vector import LatentVector
from pmle.models.story.variables import Cells, column_of, key
from pmle.numerics.arrays import Params, PyTree

NEGLIGIBLE = -80.0
"""In nats. A point this far below the best gets no weight, since values out there may overflow."""
_TABLE_STEPS = 2**32
"""A grid's table is rounded to one part in this of a nat, so that a saved fit compresses well."""


def _for_each_outside(
    program: UnitProgram,
    params: Params,
    part: Part,
    extras: tuple[str, ...],
    function: Callable[..., list[Array]],
) -> list[Array]:
    """`function(joint, *extras)` for each value of the outside latents, stacked on axis 1.

    The `extras` are arrays that were packed among the cells, with those values on their axis 1.
    """
    design = program.design

    def in_chunk(chunk: Chunk) -> list[Array]:
        cells = dict(chunk["cells"])
        of_atoms = [Tree(chunk).first(cells.pop(name), design.atom) for name in extras]
        values = jax.tree.map(
            lambda table: table.reshape((-1, *table.shape[len(design.outside) :])),
            program.tabulate(design.outside, lambda outside: outside),
        )

        def given(outside: Cells, arrays: list[Array]) -> list[Array]:
            return function(program.joint(params, chunk | {"cells": cells}, outside), *arrays)

        return jax.vmap(given, (0, 1), 1)(values, of_atoms)

    return over_chunks(in_chunk, part)


def _modes(program: UnitProgram, params: Params, part: Part) -> list[Array]:
    """For each row: the mode, its atom's negative Hessian, and its block's Laplace term."""
    design = program.design

    def find(joint: Joint, start: Array, free: Array) -> list[Array]:
        if not design.dimensions:
            return [start, jnp.zeros((*start.shape, 0)), joint.value(start)]
        mode, local, failure = joint.peak(start, free)
        # The coordinates of the groups that a fit has seen stay fixed, and are not integrated over.
        hessian = jnp.where(free[:, None] & free[..., None], local.bend, jnp.eye(free.shape[1]))
        term = integrals(joint, mode, local._replace(bend=hessian), failure, None)
        of_atoms = mode, local.bend, joint.by_atom(term)
        return [joint.tree.down(values, design.atom, ROW) for values in of_atoms]

    return _for_each_outside(program, params, part, ("start", "free"), find)


def _gradient_slopes(program: UnitProgram, params: Params, part: Part) -> list[Array]:
    """For each atom, the derivative of its gradient at the mode in each scalar parameter."""

    def differentiate(joint: Joint, mode: Array) -> list[Array]:
        def gradient(step: Array) -> Array:
            moved = jax.tree.map(jnp.add, params, program.layout.tree(step))
            return dataclasses.replace(joint, params=moved).slope(mode)[0]

        return [jax.jacfwd(gradient)(jnp.zeros(program.layout.count))]

    return _for_each_outside(program, params, part, ("mode",), differentiate)


def _node_tables(program: UnitProgram, params: Params, nodes: Array, part: Part) -> list[Array]:
    """At each node: each block's log-density, and then each inside level's log-probabilities."""

    def tabulate(joint: Joint, centre: Array, root: Array) -> list[Array]:
        def at(node: Array) -> list[Array]:
            values, inside = joint.summed(centre + root @ node)
            return [joint.by_block(values), *inside]

        return [jnp.moveaxis(table, 0, 1) for table in jax.lax.map(at, nodes)]

    return _for_each_outside(program, params, part, ("centre", "root"), tabulate)


class LatentPosterior:
    """The posterior of the integrated latents of some rows.

    The continuous latents of all groups lie end to end in one `vector`. `means` and `covariances`
    give its normal approximation for each value of the outside latents.

    Args:
        units: the rows.
        params: the parameters' values.
        known: a fit's posterior for the groups that it has seen.
        fitted: for each grouping, each group's position among those of `known`, or -1.
        normal: whether the normal approximation is taken as it is, as when it is exact.
        laplaces: if H is sparse, integrals over these rows that may have found the modes already.
    """

    def __init__(
        self,
        units: PackedUnits,
        params: Params,
        known: Effects | None = None,
        fitted: Mapping[str, np.ndarray] | None = None,
        *,
        normal: bool = False,
        laplaces: Sequence[Laplace] = (),
    ) -> None:
        self.units, self.params, self.known = units, params, known
        self.design, self.groups = units.design, units.groups
        self.program = UnitProgram(units.rows.program, units.design, 1)
        self.vector = LatentVector(units.inputs, self.design, self.groups, known, fitted)
        self.fitted, self._laplaces = self.vector.fitted, laplaces
        design = self.design
        self.nodes, self.log_weights = rules.grid(design.dimensions)
        has_grid = len(design.continuous) == 1 and design.dimensions in rules.GRIDS
        self.gridded = has_grid and not (normal or design.crossed)
        """Whether a grid corrects the normal approximation."""
        self.frame = tuple(name for level in design.continuous for name in level.names)
        outside, inside = (
            math.prod(level.size for level in levels) for levels in (design.outside, design.inside)
        )
        self.shape = outside, len(self.nodes), inside
        """How many outside values, nodes and inside values a row's points have."""
        self.tables: dict[TableKey, np.ndarray] = {}
        places, new = self.vector.known_places, self.vector.is_new
        self.means = np.full((outside, len(new)), START)
        if known is not None and not new.all():
            self.means[:, ~new] = known.means[:, places[~new]]
        self._precisions = [sparse.csr_array((len(new), len(new)))] * outside
        """H, in the rows at hand."""
        self._peaks: list[Peak] = []
        finite = (*design.inside, *design.outside)
        if new.any() or any((self.fitted[level.key] < 0).any() for level in finite):
            self._tabulate(self._sparse_modes() if design.crossed else self._nested_modes())
        if known is not None:
            self._copy_known_tables(known)

    def _run(
        self, function: Callable[..., list[Array]], *arguments: np.ndarray, **extras: np.ndarray
    ) -> list[list[Array]]:
        """The function's results for each part, with the `extras` packed among the rows' cells."""
        compiled, arrays = (
            self.program.compiled_for_few(function),
            self.units.inputs.arrays | extras,
        )
        parts = self.units.chunks.parts(arrays, None)
        return [compiled(self.params, *arguments, part) for part in parts]

    def _gather(self, results: list[PyTree], grouping: str) -> PyTree:
        """Join the results of the parts, in the order of a grouping's groups."""
        return gather(self.units.chunks.pieces(grouping, results), lambda result: result)

    def _nested_modes(self) -> np.ndarray:
        """Find the new groups' modes and H, and return each block's Laplace terms."""
        design, places, new = self.design, self.vector.row_places, self.vector.is_new
        start = self.means[:, places].swapaxes(0, 1)
        free = np.broadcast_to(new[places][:, None], start.shape)
        modes, hessians, terms = self._gather(self._run(_modes, start=start, free=free), ROW)
        for row in np.flatnonzero(np.isnan(terms).any(axis=1))[:1]:
            raise self.units.failure(row, impossible=False)
        self.means[:, places] = modes.swapaxes(0, 1)
        atoms, shape = firsts(self.groups[design.atom]), (len(new), len(new))
        indices = np.broadcast_arrays(places[atoms, :, None], places[atoms, None])
        entries = tuple(index.ravel() for index in indices)
        for k in range(self.shape[0] if len(new) else 0):
            possible = np.isfinite(terms[atoms, k, None, None])
            of_atoms = np.where(possible, hessians[atoms, k], np.eye(design.dimensions))
            self._precisions[k] = sparse.csr_array((of_atoms.ravel(), entries), shape)
        return terms[firsts(self.groups[design.block])]

    def _sparse_modes(self) -> np.ndarray:
        """The same for a sparse H."""
        units, theta = self.units, self.program.layout.flat(self.params)
        if not self._laplaces:
            terms = StoryTerms(units, self.vector)
            self._laplaces = terms.laplaces(units.parts[0].arrays, self.means.copy())
        for k, laplace in enumerate(self._laplaces[: self.shape[0]]):
            peak, pattern = laplace.peak(theta), laplace.pattern
            if peak is None or np.isnan(peak.integrals).any():
                rows = firsts(self.groups[self.design.block])
                row = None if peak is None else rows[np.isnan(peak.integrals).argmax()]
                raise units.failure(row, impossible=False)
            possible = np.isfinite(peak.integrals)[pattern.blocks]
            entries = np.where(possible[pattern.rows], peak.local.entries, 0.0)
            self._precisions[k] = pattern.matrix(entries) + sparse.diags_array(1.0 - possible)
            self.means[k] = peak.u
            self._peaks.append(peak)
        return np.transpose([peak.integrals for peak in self._peaks])

    @functools.cached_property
    def _given_known(self) -> list[covariance.Root | covariance.Precision]:
        """The new latents' covariance given the known ones, which have the identity here."""
        new, levels = self.vector.is_new, self.design.nested
        keep, identity = sparse.diags_array(1.0 * new), sparse.diags_array(1.0 - new)
        among_new = [(keep @ each @ keep + identity).tocsr() for each in self._precisions]
        if not new.any():
            return list(map(covariance.Root, among_new))
        if self.design.crossed:
            return list(map(covariance.Precision, among_new))
        shapes = [(len(self.fitted[level.key]), level.size) for level in levels]
        return [covariance.Root(covariance.inverse_root(each, shapes)) for each in among_new]

    @functools.cached_property
    def covariances(self) -> Sequence[covariance.Covariance]:
        """The vector's covariance, for each value of the outside latents."""
        if self.known is None or self.vector.is_new.all():
            return self._given_known
        each = zip(self.known.covariances(), self._given_known, self._precisions, strict=True)
        return [covariance.Extended(old, self.vector.known_places, *new) for old, *new in each]

    def mode_slopes(self) -> np.ndarray:
        """The derivative of the mode in each scalar parameter. There must be no outside latents.

        The gradient g is 0 at the mode, so by the implicit function theorem H du = dg.
        """
        places, new, count = self.vector.known_places, self.vector.is_new, self.program.layout.count
        slopes = np.zeros((len(new), count))
        if not new.all():
            assert self.known is not None and self.known.slopes is not None
            slopes[~new] = self.known.slopes[places[~new]]
        if not new.any():
            return slopes
        if self._peaks:
            return self._laplaces[0].slopes(self._peaks[0], np.eye(count), slopes)
        atom, changes, of_rows = self.design.atom, np.zeros(slopes.shape), self.vector.row_places
        results = self._run(_gradient_slopes, mode=self.means[:, of_rows].swapaxes(0, 1))
        of_atoms = self._gather([result[0][:, 0] for result in results], atom)
        np.add.at(changes, of_rows[firsts(self.groups[atom])], of_atoms)
        root = sparse.diags_array(1.0 * new) @ self._given_known[0].matrix
        return slopes + root @ (root.T @ (changes - self._precisions[0] @ slopes))

    def row_modes(self) -> np.ndarray:
        """Each row's coordinates at the mode, for each outside value."""
        return (self.means[:, self.vector.row_places] * self.vector.loadings).swapaxes(0, 1)

    @functools.cached_property
    def _row_normals(self) -> tuple[np.ndarray, np.ndarray]:
        """Each row's mean and a square root of its covariance, for each outside value."""
        centres, vector = self.row_modes(), self.vector
        if not self.design.dimensions:
            return centres, centres[..., None][..., :0]
        roots = np.stack([each.row_roots(vector.row_places) for each in self.covariances], 1)
        return centres, roots * vector.loadings[:, None, :, None]

    def _tabulate(self, terms: np.ndarray) -> None:
        """Make the tables, given each block's Laplace term for each outside value."""
        design, groups = self.design, self.groups
        if self.gridded or design.inside:
            centre, root = self._row_normals
            results = self._run(_node_tables, self.nodes, centre=centre, root=root)
            for k, level in enumerate(design.inside, 1):
                table = self._gather([result[k] for result in results], level.key)
                self.tables[TableKey("inside", level.key)] = _defined(table)
        if self.gridded:
            ratios = _defined(self._gather([result[0] for result in results], design.block))
            ratios += (self.nodes**2).sum(axis=1) / 2
            # The sum over the grid is a better integral than Laplace's, so it replaces the terms.
            total = logsumexp(ratios + self.log_weights, axis=-1)
            scales = np.diagonal(root[firsts(groups[design.block])], axis1=2, axis2=3)
            terms = total + np.log(np.sqrt(2 * np.pi) * scales).sum(axis=-1)
            ratios = _defined(ratios - total[..., None])
            # Points and digits that cannot matter are dropped. Adding 0 turns -0.0 into 0.0.
            ratios = np.where(ratios + self.log_weights < 2 * NEGLIGIBLE, -np.inf, ratios)
            rounded = np.rint(ratios * _TABLE_STEPS) / _TABLE_STEPS + 0.0
            self.tables[TableKey("grid", design.block)] = rounded
        table = terms.reshape(-1, *(level.size for level in design.outside[::-1]))
        finer = design.block
        for level in design.outside:
            joint = np.zeros((len(self.fitted[level.key]), *table.shape[1:]))
            np.add.at(joint, groups[level.key][firsts(groups[finer])], table)
            table, finer = logsumexp(joint, axis=-1), level.key
            self.tables[TableKey("outside", level.key)] = _defined(joint - table[..., None])

    def _copy_known_tables(self, known: Effects) -> None:
        """Give the groups that the fit has seen their tables from the fit."""
        design = self.design
        keys = [TableKey("inside", level.key) for level in design.inside]
        keys += [TableKey("outside", level.key) for level in design.outside]
        for name in (*keys, TableKey("grid", design.block)):
            fitted = self.fitted[name.grouping]
            if not (seen := fitted >= 0).any():
                continue
            # A table that runs over the nodes is of use only on the same grid.
            usable = name.kind == "outside" or known.frame == self.frame
            if usable and (stored := known.tables.get(name.saved_name)) is not None:
                table = self.tables.setdefault(name, np.zeros((len(fitted), *stored.shape[1:])))
                table[seen] = stored[fitted[seen]]
            elif name.kind != "grid":
                raise DataError(
                    f"the groups of {listing(map(repr, map(column_of, known.labels)))} do "
                    "not nest in these rows as they did in the fit's"
                )
            elif name in self.tables:
                self.tables[name][seen] = 0.0

    def poorly_approximated(self) -> list[str]:
        """The latents whose prior is not normal, but is treated so in a group that has no data."""
        inputs, names = self.units.inputs, []
        informative = np.broadcast_to(inputs.informative, inputs.count)
        for level in () if self.gridded else self.design.continuous:
            no_rows = np.bincount(self.groups[level.key], informative) == 0
            if (no_rows & (self.fitted[level.key] < 0)).any():
                names += [name for name in level.names if not inputs.trace.variables[name].normal]
        return names

    def points(self, rows: np.ndarray) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """The latents' cells at each point of these rows, and the points' log-weights."""
        design, shape = self.design, (len(rows), *self.shape)
        logs = np.zeros(shape) + self.log_weights[:, None]
        for (kind, grouping), table in self.tables.items():
            # A level's table is the same for every value of the finer ones, whose axes are last.
            axis, leading = (
                (1, (len(rows), -1, 1, 1)) if kind == "outside" else (3, (*shape[:3], -1))
            )
            of_rows = table[self.groups[grouping][rows]].reshape(leading)
            logs += of_rows.repeat(shape[axis] // of_rows.shape[axis], axis=axis)
        logs = logs.reshape(len(rows), -1)
        best = logs.max(axis=1, keepdims=True)
        for row in rows[np.isneginf(best[:, 0])][:1]:
            raise self.units.failure(row, impossible=True)

        centre, root = (array[rows] for array in self._row_normals)
        coordinates = centre[:, :, None] + self.nodes @ root.mT
        cells = self.program.coordinate_cells(coordinates[:, :, :, None])
        for levels, axis in ((design.outside, 1), (design.inside, 3)):
            every = self.program.every_value(levels)
            for cell in every[0]:
                values = [each[cell] for each in every]
                cells[cell] = np.expand_dims(values, tuple({0, 1, 2, 3} - {axis}))

        def flat(array: np.ndarray) -> np.ndarray:
            of_value = array.shape[len(shape) :]
            return np.broadcast_to(array, shape + of_value).reshape(logs.shape + of_value)

        return jax.tree.map(flat, cells), np.where(logs - best < NEGLIGIBLE, -np.inf, logs - best)

    def effects(self, *, slopes: bool = False) -> Effects:
        """The posterior of the shared latents, without the latents that belong to single rows."""
        inputs, places, is_sparse = self.units.inputs, self.vector.places, bool(self.design.crossed)
        variables = inputs.trace.variables
        shared = tuple(name for name in inputs.plan.integrated if variables[name].shared)
        # Nested rows are the finest level, so their coordinates come first in the vector. They
        # cannot be cut from a precision matrix, which keeps them.
        start = 0 if is_sparse else sum(places[name].size for name in places.keys() - set(shared))
        kept = {name: at - start for name, at in places.items() if name in shared}
        matrices = [each.matrix[start:, start:] for each in self._given_known] if kept else []
        return Effects(
            labels={
                grouping: labels_of(inputs.data[column_of(grouping)], codes)
                for grouping, codes in inputs.groups.items()
                if grouping == key(column_of(grouping), "group")
            },
            within=self.units.within,
            integrated=shared,
            places=kept,
            means=self.means[:, start:],
            roots=[] if is_sparse else matrices,
            precisions=matrices if is_sparse else [],
            nodes={
                name: np.column_stack([nodes.series, nodes.times])
                for name, nodes in self.vector.series.items()
            },
            frame=self.frame,
            tables={
                name.saved_name: table
                for name, table in self.tables.items()
                if name.grouping != ROW
            },
            slopes=self.mode_slopes()[start:] if slopes and len(kept) == len(shared) else None,
        )


def _defined(logs: np.ndarray) -> np.ndarray:
    """Log-probabilities in which NaN and +inf, which mean a failed computation, become -inf."""
    return np.where(logs < np.inf, logs, -np.inf)
