"""Work out the posterior of the latents that rows hold, as weighted points for each row.

A group that a fit has seen keeps the posterior that its training rows gave it. Any other takes
its own from these rows.
"""

import functools
import itertools
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import sparse
from scipy.special import logsumexp

from pmle.errors import DataError, listing
from pmle.latents import covariance, rules
from pmle.latents.design import LatentGroup
from pmle.latents.groups import ROW, firsts
from pmle.latents.integrate import integrals
from pmle.latents.joint import START
from pmle.latents.tree import Tree
from pmle.models.pieces import gather, over_chunks
from pmle.models.problem import Part
from pmle.models.story.integral.effects import Effects, labels_of
from pmle.models.story.integral.program import UnitProgram, joint_of, names_of, over, split
from pmle.models.story.integral.units import PackedUnits
from pmle.models.story.variables import column_of, key

_FAINTEST = -80.0
"""A point this many nats below the best counts as none, since values that far out may overflow."""


def _peaks(program: UnitProgram, params: Any, part: Part) -> Any:
    """For each row and outside value: its coordinates, atom's curvature and block's term."""
    row, design = program.row, program.design

    def chunk_peaks(chunk: Any) -> Any:
        tree, cells = Tree(chunk), dict(chunk["cells"])
        start, free = (tree.first(cells.pop(name), design.atom) for name in ("start", "free"))

        def each(held: Any, start: Array) -> Any:
            joint = joint_of(row, design, params, chunk | {"cells": cells}, held)
            if not design.dimensions:
                return start, jnp.zeros((*start.shape, 0)), joint.value(start)
            point, _, outcome = joint.peak(start, free)
            local = joint.local(point)
            pinned = jnp.where(free[:, None] & free[..., None], local.bend, jnp.eye(free.shape[1]))
            term = integrals(joint, point, local._replace(bend=pinned), outcome, None)
            own = point, local.bend, joint.by_atom(term)
            return jax.tree.map(lambda values: tree.down(values, design.atom, ROW), own)

        return jax.vmap(each, (0, 1), 1)(_listed(program, design.outside), start)

    return over_chunks(chunk_peaks, part)


def _listed(program: UnitProgram, levels: tuple[LatentGroup, ...]) -> dict[str, Array]:
    """The cells of finite levels, with their joint values along axis 0."""
    cells = over(program.row, levels, lambda own: own)
    return {cell: own.reshape((-1, *own.shape[len(levels) :])) for cell, own in cells.items()}


def _tables(program: UnitProgram, params: Any, nodes: Array, part: Part) -> Any:
    """Each block's log-density and each inside level's table, at each outside value and node."""
    row, design = program.row, program.design

    def chunk_tables(chunk: Any) -> Any:
        tree, cells = Tree(chunk), dict(chunk["cells"])
        frames = [tree.first(cells.pop(name), design.atom) for name in ("centre", "root")]

        def each(held: Any, centre: Array, root: Array) -> Any:
            joint = joint_of(row, design, params, chunk | {"cells": cells}, held)

            def at(node: Array) -> Any:
                values, inside = joint.summed(centre + root @ node)
                return [joint.by_block(values), *inside]

            return [jnp.moveaxis(own, 0, 1) for own in jax.lax.map(at, nodes)]

        return jax.vmap(each, (0, 1, 1), 1)(_listed(program, design.outside), *frames)

    return over_chunks(chunk_tables, part)


class LatentPosterior:
    """The posterior of the latents that some rows hold.

    `seen` gives, for each grouping, each group's place among the `known` ones, or -1.
    """

    def __init__(
        self,
        grouped: PackedUnits,
        params: Any,
        known: Effects | None = None,
        seen: Mapping[str, np.ndarray] | None = None,
    ) -> None:
        self.grouped, self.params, self.known = grouped, params, known
        self.design, self.groups, self.program = grouped.design, grouped.groups, grouped.program(1)
        self.seen = {key: np.full(own.max() + 1, -1) for key, own in self.groups.items()}
        self.seen.update(seen or {})
        design = self.design
        self.nodes, self.logs = rules.grid(design.dimensions)
        self.frame = tuple(name for level in design.continuous for name in level.names)
        self.count = math.prod(level.size for level in design.outside)
        levels = (*design.inside, *design.continuous, *design.outside)
        self._fresh = any((self.seen[level.key] < 0).any() for level in levels)
        self.tables: dict[str, np.ndarray] = {}
        self._place()
        terms = self._find_normal()
        if self._fresh:
            self._tabulate(terms)
        if known is not None:
            self._recall(known)

    def _place(self) -> None:
        """Give each coordinate of each group a place, and find the known ones' own."""
        self.places: dict[str, np.ndarray] = {}
        variables, columns, sources, start = self.grouped.inputs.trace.variables, [], [], 0
        for level in self.design.continuous:
            seen = self.seen[level.key]
            own = start + np.arange(len(seen) * level.size).reshape(-1, level.size)
            ends = np.cumsum([variables[name].coordinates for name in level.names])
            self.places |= dict(zip(level.names, np.split(own, ends[:-1], axis=1), strict=True))
            source = np.full(own.shape, -1)
            if self.known is not None and (seen >= 0).any():
                stored = np.hstack([self.known.places[name] for name in level.names])
                source[seen >= 0] = stored[seen[seen >= 0]]
            columns.append(own[self.groups[level.key]])
            sources.append(source.ravel())
            start += own.size
        self.index = np.hstack([np.zeros((self.grouped.inputs.count, 0), int), *columns])
        self._source = np.concatenate([np.zeros(0, int), *sources])

    def _run(self, function: Any, *shared: Any, **extra: np.ndarray) -> list[Any]:
        compiled, arrays = self.program.compiled(function), self.grouped.inputs.arrays | extra
        return [compiled(self.params, *shared, p) for p in self.grouped.chunks.parts(arrays, None)]

    def _gathered(self, results: list[Any], key: str) -> Any:
        return gather(list(zip(self.grouped.chunks.places(key), results, strict=True)), lambda r: r)

    def _find_normal(self) -> np.ndarray:
        """Find each outside value's peak and covariance. Returns each row's block's terms."""
        design, index, known, free = self.design, self.index, self.known, self._source < 0
        size, count = len(free), self.count
        self.means = np.full((count, size), START)
        self.roots = [sparse.csr_array((size, 0))] * count
        if known is not None and not free.all():
            self.means[:, ~free] = known.means[:, self._source[~free]]
            pick = sparse.diags_array(1.0 - free)
            self.roots = [(pick @ own[np.maximum(self._source, 0)]).tocsr() for own in known.roots]
        if not self._fresh:
            return np.zeros(0)
        start = self.means[:, index].swapaxes(0, 1)
        point, bend, terms = self._gathered(self._run(_peaks, start=start, free=free[index]), ROW)
        for row in np.flatnonzero(np.isnan(terms).any(axis=1))[:1]:
            raise self.grouped.failure(row, impossible=False)
        self.means[:, index] = point.swapaxes(0, 1)
        rows, mask = firsts(self.groups[design.atom]), sparse.diags_array(1.0 * free)
        pairs = [
            own.ravel() for own in np.broadcast_arrays(index[rows, :, None], index[rows, None])
        ]
        levels = [(len(self.seen[own.key]), own.size) for own in design.nested + design.crossed[:1]]
        for k in range(count if size else 0):
            possible = np.isfinite(terms[rows, k, None, None])
            local = np.where(possible, bend[rows, k], np.eye(design.dimensions))
            whole = sparse.csr_array((local.ravel(), tuple(pairs)), shape=(size, size))
            own = mask @ whole @ mask + sparse.diags_array(1.0 - free)
            root = mask @ covariance.inverse_root(own.tocsr(), levels)
            # A new group's coordinates follow those of the seen groups that share its rows.
            old = self.roots[k] - root @ (root.T @ (whole @ self.roots[k]))
            self.roots[k] = sparse.hstack([root, old], format="csr")
        return terms

    @functools.cached_property
    def _frames(self) -> tuple[np.ndarray, np.ndarray]:
        """Each row's mean and Cholesky factor, for each outside value."""
        centres = self.means[:, self.index].swapaxes(0, 1)
        if not self.design.dimensions:
            return centres, centres[..., None][..., :0]
        return centres, np.stack([covariance.row_roots(own, self.index) for own in self.roots], 1)

    def _tabulate(self, terms: np.ndarray) -> None:
        design, groups = self.design, self.groups
        terms = terms[firsts(groups[design.block])]
        gridded = len(design.continuous) == 1 and design.dimensions in rules.GRIDS
        if gridded or design.inside:
            centre, root = self._frames
            results = self._run(_tables, self.nodes, centre=centre, root=root)
            for k, level in enumerate(design.inside, 1):
                own = self._gathered([result[k] for result in results], level.key)
                self.tables[f"inside {level.key}"] = _possible(own)
        if gridded:
            values = _possible(self._gathered([result[0] for result in results], design.block))
            values += (self.nodes**2).sum(axis=1) / 2
            total = logsumexp(values + self.logs, axis=-1)
            sides = np.diagonal(root[firsts(groups[design.block])], axis1=2, axis2=3)
            terms = total + np.log(np.sqrt(2 * np.pi) * sides).sum(axis=-1)
            values = _possible(values - total[..., None])
            # Dropping digits and points that cannot matter lets a saved table compress.
            values = np.where(values + self.logs < 2 * _FAINTEST, -np.inf, values)
            self.tables[f"grid {design.block}"] = np.rint(values * 2**32) / 2**32 + 0.0
        table, at = terms.reshape(-1, *(own.size for own in design.outside[::-1])), design.block
        for level in design.outside:
            joint = np.zeros((len(self.seen[level.key]), *table.shape[1:]))
            np.add.at(joint, groups[level.key][firsts(groups[at])], table)
            table, at = logsumexp(joint, axis=-1), level.key
            self.tables[f"outside {level.key}"] = _possible(joint - table[..., None])

    def _recall(self, known: Effects) -> None:
        """Put the seen groups' own tables in place of what these rows say."""
        design = self.design
        wanted = [f"inside {level.key}" for level in design.inside]
        wanted += [f"outside {level.key}" for level in design.outside]
        for name in dict.fromkeys([*wanted, f"grid {design.block}"]):
            seen, kind = self.seen[name.partition(" ")[2]], name.partition(" ")[0]
            stored = (
                known.tables.get(name) if kind == "outside" or known.frame == self.frame else None
            )
            if not (seen >= 0).any() or (stored is None and name not in [*wanted, *self.tables]):
                continue
            if stored is not None:
                own = self.tables.setdefault(name, np.zeros((len(seen), *stored.shape[1:])))
                own[seen >= 0] = stored[seen[seen >= 0]]
            elif kind == "grid":
                self.tables[name][seen >= 0] = 0.0
            else:
                raise DataError(
                    f"the groups of {listing(repr(column_of(own)) for own in known.labels)} do "
                    "not nest in these rows as they did in the fit's"
                )

    @property
    def shape(self) -> tuple[int, int, int]:
        """How many outside values, nodes and inside values a row's points have."""
        return self.count, len(self.nodes), math.prod(level.size for level in self.design.inside)

    def points(self, rows: np.ndarray) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """The held latents' cells at each point of these rows, and the points' log-weights."""
        design, shape = self.design, (len(rows), *self.shape)
        logs = np.zeros(shape) + self.logs[:, None]
        for name, table in self.tables.items():
            kind, _, grouping = name.partition(" ")
            own = table[self.groups[grouping][rows]]
            # A level's table is the same for every value of the finer ones, whose axes are last.
            if kind == "outside":
                own = own.reshape(len(rows), -1, 1, 1)
                logs += own.repeat(shape[1] // own.shape[1], axis=1)
            else:
                own = own.reshape(*shape[:3], -1)
                logs += own.repeat(shape[3] // own.shape[3], axis=3)
        logs = logs.reshape(len(rows), -1)
        top = logs.max(axis=1, keepdims=True)
        for row in rows[np.isneginf(top[:, 0])][:1]:
            raise self.grouped.failure(row, impossible=True)

        centre, root = (own[rows] for own in self._frames)
        moved = centre[:, :, None] + self.nodes @ root.mT
        cells = split(self.program.row, design, moved[:, :, :, None])
        for levels, axis in ((design.outside, 1), (design.inside, 3)):
            names = names_of(levels)
            every = list(itertools.product(*map(self.program.row.options, names)))
            for name, values in zip(names, zip(*every, strict=True), strict=True):
                cells[key(name, "value")] = np.expand_dims(values, tuple({0, 1, 2, 3} - {axis}))
        return {
            cell: np.broadcast_to(own, shape + own.shape[4:]).reshape(logs.shape + own.shape[4:])
            for cell, own in cells.items()
        }, np.where(logs - top < _FAINTEST, -np.inf, logs - top)

    def effects(self) -> Effects:
        """What is known of the shared latents, with all that belongs to single rows left out."""
        cells = self.grouped.inputs
        held = tuple(name for name in cells.plan.integrated if cells.trace.variables[name].per)
        start = sum(own.size for name, own in self.places.items() if name not in held)
        places = {name: own - start for name, own in self.places.items() if name in held}
        return Effects(
            {key: labels_of(cells.data[column_of(key)], own) for key, own in cells.groups.items()},
            self.grouped.within,
            held,
            places,
            self.means[:, start:],
            [own[start:, start:] for own in self.roots] if places else [],
            self.frame,
            {name: own for name, own in self.tables.items() if not name.endswith(f" {ROW}")},
        )


def _possible(logs: np.ndarray) -> np.ndarray:
    """Log-probabilities, where what cannot be computed counts as impossible."""
    return np.where(logs < np.inf, logs, -np.inf)
