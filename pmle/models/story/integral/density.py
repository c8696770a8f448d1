"""A story's joint density, as the sets of terms that a sparse Laplace approximation takes.

The first set is the atoms, through `Joint`. Each latent along a column adds the steps of its prior.
"""

import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple

import jax
import numpy as np
from jax import Array

from pmle.errors import ModelError, listing
from pmle.latents.groups import ROW, firsts
from pmle.latents.joint import START, Joint
from pmle.latents.sparse.laplace import Laplace, Pattern
from pmle.latents.sparse.ordering import TooDense
from pmle.latents.sparse.terms import Kernel, Terms, TermSet, pattern_of
from pmle.latents.tree import Tree
from pmle.models.pieces import padded_size
from pmle.models.story.integral import series
from pmle.models.story.integral.chunks import Chunk
from pmle.models.story.integral.program import UnitProgram
from pmle.models.story.integral.vector import LatentVector
from pmle.models.story.variables import Cells, grouping_of_series
from pmle.numerics.arrays import Params, PyTree

if TYPE_CHECKING:
    from pmle.models.story.integral.units import PackedUnits


class Arrays(NamedTuple):
    """What the compiled code of the terms reads."""

    chunk: Chunk
    steps: list[dict[str, np.ndarray]]
    """The `numbers` of each prior's steps, with the position of each step's "series"."""
    loadings: np.ndarray | None = None
    outside: Cells | None = None
    """The values of the outside latents. With None the atoms have no terms."""


def joint_of(program: UnitProgram, params: Params, arrays: Arrays) -> Joint:
    """The atoms' density, whose point holds their entries of the vector."""
    joint = program.joint(params, arrays.chunk, arrays.outside or {})
    if (loadings := arrays.loadings) is None:
        return joint
    return Joint(joint.design, joint.tree, params, lambda p, at: joint.of_rows(p, loadings * at))


def _run(
    program: UnitProgram, kernel: Kernel, names: tuple[str, ...], arrays: Arrays, *rest: PyTree
) -> PyTree:
    """A kernel's result for the atoms and the priors of the latents of these names."""

    def prior(params: Params, name: str, numbers: PyTree) -> Callable[[Array], Array]:
        def dependence(cells: Cells) -> Array:
            return program.row.replay(params, cells).families[name].dependence  # type: ignore[union-attr]

        grouping = grouping_of_series(program.row.trace.variables[name])
        first = functools.partial(Tree(arrays.chunk).first, key=grouping)
        of_series = jax.vmap(dependence)(jax.tree.map(first, arrays.chunk["cells"]))
        return functools.partial(series.log_prior, numbers, of_series[numbers["series"]])

    def functions(theta: Array) -> list[Callable[[Array], Array]]:
        params = program.layout.tree(theta)
        priors = [prior(params, *pair) for pair in zip(names, arrays.steps, strict=True)]
        if arrays.outside is None:
            return priors
        return [joint_of(program, params, arrays).value, *priors]

    return kernel(functions, *rest)


class StoryTerms:
    """Which latents each term reads. Rows that differ only in their outcomes can share this."""

    def __init__(self, units: "PackedUnits", vector: LatentVector) -> None:
        design, groups, chunks = units.design, units.groups, units.chunks
        self.vector, self._program = vector, UnitProgram(units.rows.program, design, 1)
        of_rows = groups[design.block]
        self._block_count, self._blocks = of_rows.max() + 1, np.zeros(vector.size, int)
        self._blocks[vector.row_places] = of_rows[:, None]
        atoms = chunks.members(design.atom)
        rows = firsts(groups[design.atom])[atoms[atoms >= 0]]
        self._atoms = TermSet(vector.row_places[rows], of_rows[rows], len(atoms))
        is_loaded = (vector.loadings != 1).any()
        self._loadings = vector.loadings[chunks.members(ROW)] if is_loaded else None
        self._priors: dict[str, tuple[TermSet, dict[str, np.ndarray]]] = {}
        for name, nodes in vector.series.items():
            grouping, places = grouping_of_series(nodes.variable), vector.places[name]
            blocks = of_rows[firsts(groups[grouping])][nodes.series]
            self._blocks[places] = blocks[:, None]
            steps, numbers = nodes.steps()
            numbers["series"] = chunks.positions(grouping)[nodes.series[steps[:, 0]]]
            kept = np.arange(padded_size(len(steps)))
            kept[len(steps) :] = 0
            terms = TermSet(places[steps, 0], blocks[steps[:, 0]], len(kept))
            self._priors[name] = terms, {part: array[kept] for part, array in numbers.items()}
        self._fields = tuple(n for n, nodes in vector.series.items() if nodes.process.matrices)
        self.pattern = self._pattern(self._sets(tuple(self._priors), atoms=True), vector.is_new)

    def _sets(self, names: tuple[str, ...], *, atoms: bool) -> list[TermSet]:
        return [self._atoms] * atoms + [self._priors[name][0] for name in names]

    def _pattern(self, sets: list[TermSet], free: np.ndarray) -> Pattern:
        try:
            return pattern_of(sets, self._blocks, free)
        except TooDense as error:
            counts = (f"{name!r} ({len(at):,})" for name, at in self.vector.places.items())
            raise ModelError(
                f"the latents {listing(counts)} cannot be integrated out together: {error}. Leave "
                "out or coarsen a grouping, or fit parts of the data apart. If one grouping is "
                "meant to nest in another, give each of its groups a label of its own."
            ) from None

    def _density(self, names: tuple[str, ...], arrays: Arrays) -> Terms:
        def compiled(kernel: Kernel) -> Kernel:
            return functools.partial(self._program.compiled(_run, kernel, names), resident)

        resident = jax.device_put(arrays)
        sets = self._sets(names, atoms=arrays.outside is not None)
        return Terms(sets, self._block_count, compiled)

    def arrays(self, chunk: Chunk) -> Iterator[Arrays]:
        """The arrays of the joint density, for each value of the outside latents."""
        steps = [numbers for _, numbers in self._priors.values()]
        for outside in self._program.every_value(self._program.design.outside):
            yield Arrays(chunk, steps, self._loadings, outside)

    def laplaces(self, chunk: Chunk, starts: np.ndarray | None = None) -> list[Laplace]:
        """The joint density's integral for each value of the outside latents, with its start."""
        densities = [self._density(tuple(self._priors), each) for each in self.arrays(chunk)]
        if starts is None:
            starts = np.full((len(densities), self.vector.size), START)
        pairs = zip(densities, starts, strict=True)
        return [Laplace(density, self.pattern, start) for density, start in pairs]

    @functools.cached_property
    def _of_fields(self) -> Pattern:
        free = np.zeros(self.vector.size, bool)
        for name in self._fields:
            free[self.vector.places[name]] = True
        return self._pattern(self._sets(self._fields, atoms=False), free)

    def normalisers(self, chunk: Chunk) -> list[Laplace]:
        """The integral of the fields' priors alone, which their terms lack; or none."""
        if not self._fields:
            return []
        arrays = Arrays(chunk, [self._priors[name][1] for name in self._fields])
        density = self._density(self._fields, arrays)
        return [Laplace(density, self._of_fields, np.zeros(self.vector.size), series.IMPROPER)]
