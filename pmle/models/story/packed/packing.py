"""`PackedRows`: a story's rows in padded pieces, with the program that reads them."""

import dataclasses
import functools
from collections.abc import Callable, Mapping

import numpy as np

from pmle.models.pieces import gather
from pmle.models.problem import Piece
from pmle.models.story.packed import chunking
from pmle.models.story.packed.inputs import Plan, RowInputs
from pmle.models.story.program import RowProgram
from pmle.models.story.sequence import lanes, recursion
from pmle.models.story.sequence.links import NO_LINKS
from pmle.models.story.variables import RowArray, key
from pmle.models.tracing import checks
from pmle.numerics.arrays import Params, PyTree


class PackedRows:
    """Rows in pieces, with the program that reads them. `check` is whether to check indices."""

    def __init__(
        self, inputs: RowInputs, weights: np.ndarray | None = None, *, check: bool = True
    ) -> None:
        assert not inputs.trace.model.needs_rows, "a formula has yet to learn its knots"
        self.trace, self.inputs, self.count = inputs.trace, inputs, inputs.count
        origins = (inputs.data[name].origin for name in self.trace.present)
        self.origin = next((found for found in origins if found is not None), range(self.count))
        """Each row's number in the user's data."""
        self.program = RowProgram(self.trace, inputs.plan)
        self.weights = weights
        if check and self.program.index_sources:
            self._check_indices()
        if check and inputs.plan.links:
            self._check_carried_indices()

    @functools.cached_property
    def pieces(self) -> list[Piece]:
        """The padded pieces for `RowProgram.terms`, each with the rows that it holds."""
        program, arrays = self.program, self.inputs.arrays
        if program.is_extended:
            return chunking.pack(arrays, self.weights, self.count, program.cost, one_shape=True)
        return self.pack(arrays, self.weights, self.count)

    def pack(
        self, arrays: Mapping[str, RowArray], weights: np.ndarray | None, count: int
    ) -> list[Piece]:
        """Such pieces for other cells. If the rows are linked, the cells must be of these rows."""
        program = self.program
        if program.plan.links:
            return lanes.pack(arrays, weights, self.inputs.sequences, program.cost)
        return chunking.pack(arrays, weights, count, program.cost)

    @functools.cached_property
    def _row_pieces(self) -> list[Piece]:
        """Pieces for functions of one row at a time."""
        if not self.program.plan.links:
            return self.pieces
        return chunking.pack(self.inputs.arrays, None, self.count, self.program.cost)

    def _check_indices(self) -> None:
        program, arrays = self.program, self.inputs.arrays
        # No index is read from a sparse cell, and those are slow to pack.
        dense = {cell: array for cell, array in arrays.items() if isinstance(array, np.ndarray)}
        whole = len(dense) == len(arrays)
        pieces = self._row_pieces if whole else chunking.pack(dense, None, self.count, program.cost)
        for rows, part in pieces:
            if not program.compiled(RowProgram.piece_in_range)(part):
                sites = program.compiled(RowProgram.piece_indices)(part)
                origins = [self.origin[row] for row in rows]
                checks.check_indices(sites, program.index_sources, origins)

    def _unlinked(self) -> tuple[set[str], Plan]:
        """The carries that no parameter moves, and the plan for rows that have those as cells."""
        plan = self.inputs.plan
        carries = set(plan.links.carries) & self.trace.settled_carries()
        cells = tuple(sorted(key(carry, "value") for carry in carries))
        return carries, dataclasses.replace(plan, cells=plan.cells + cells, links=NO_LINKS)

    def indexing_carries(self) -> set[str]:
        """Those of these carries from which later rows take an index."""
        carries, plan = self._unlinked()
        return carries & set().union(*RowProgram(self.trace, plan).index_sources)

    def _check_carried_indices(self) -> None:
        """Check the indices that later rows take from carries which no parameter moves."""
        inputs, trace, (carries, plan) = self.inputs, self.trace, self._unlinked()
        cells = [key(carry, "value") for carry in carries]
        later = np.flatnonzero(inputs.sequences.steps > 0)
        if not (len(later) and self.indexing_carries()):
            return
        left = self.along_sequences(recursion.left, trace.blank_params)
        for state in {0, self.program.states - 1}:
            alone = inputs.take(later)
            alone.arrays |= {c: left[c][inputs.sequences.before[later], 0, state] for c in cells}
            alone.plan, alone.data = plan, inputs.data.take(trace.present, later)
            PackedRows(alone)

    def each(self, function: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
        """Compile `function(program, *arguments, part)`, and gather its results for all rows."""
        compiled = self.program.compiled(function)
        return gather(self._row_pieces, functools.partial(compiled, *arguments))

    def along_sequences(
        self,
        function: Callable[..., PyTree],
        params: Params,
        rows: np.ndarray | None = None,
        points: Mapping[str, np.ndarray] | None = None,
    ) -> PyTree:
        """A function of `recursion`, with all rows or some whole sequences' `rows` on axis 0.

        Axis 1 has the `points`, which are more cells of those rows, or else has length 1.
        """
        arrays, sequences = dict(self.inputs.arrays), self.inputs.sequences
        if rows is not None:
            arrays, sequences = self.inputs.take(rows).arrays, sequences.take(rows)
        arrays |= {recursion.POINT + cell: values for cell, values in (points or {}).items()}
        size = max((values.shape[1] for values in (points or {}).values()), default=1)
        compiled = self.program.compiled_for_few(recursion.at_points, function)
        pieces = lanes.pack(arrays, None, sequences, self.program.cost * size)
        return gather(pieces, functools.partial(compiled, params))

    def pasts(self, params: Params) -> dict[str, np.ndarray]:
        """Each row's cells of previous values, given the likeliest previous state of any chain."""
        if not (links := self.program.plan.links):
            return {}
        before, state = self.inputs.sequences.before, np.zeros(self.count, int)
        if links.chain:
            state = self.along_sequences(recursion.filtered, params)[before, 0].argmax(axis=1)
        left = self.along_sequences(recursion.left, params)
        return {cell: values[before, 0, state] for cell, values in left.items()}

    def terms(self, params: Params) -> np.ndarray:
        """The log-likelihood of each row, given any that come before it in a sequence."""
        compiled = self.program.compiled(RowProgram.piece_terms)
        return gather(self.pieces, functools.partial(compiled, params))
