"""A log-joint's data, as the `RowSource` of a problem."""

from dataclasses import dataclass

import numpy as np

from pmle.data.binding import Binding
from pmle.data.column import Column
from pmle.data.dataset import BARE, Dataset
from pmle.errors import DataError, ModelError
from pmle.models import explain
from pmle.models.latent_arrays import LatentArrays
from pmle.models.log_joint.program import WholeProgram
from pmle.models.problem import LEAST_SAVING, Problem, RowSource, Units
from pmle.models.tracing import graph
from pmle.numerics.arrays import Params


@dataclass(frozen=True, eq=False, kw_only=True)
class WholeData(RowSource):
    """A log_joint's data, which are always one part."""

    program: WholeProgram
    integral: LatentArrays | None = None

    def units(self) -> Units:
        if self.integral is not None:
            raise ModelError(
                f"this needs independent units, but the latents of {self.program.model.name} tie "
                "all its terms together: use pmle.wald or pmle.profile"
            )
        if not self.program.shape:
            raise ModelError(
                f"this needs a term for each unit, but {self.program.model.name} returns one "
                "total: leave out the sum"
            )
        (count,), (part,) = self.program.shape, self.parts

        def labels(given: object, what: str) -> np.ndarray:
            return self.given.per_row(given, what, count, "term").groups()

        return Units(
            [(range(count), part)], np.ones(count) if part.weights is None else part.weights, labels
        )

    def sketch(self, problem: Problem, count: int, seed: int, at: Params | None) -> Problem:
        if self.integral is not None:
            return problem
        lengths = [(*column.values.shape, 1)[0] for column in self.columns()]
        length, weights = max(lengths, default=0), self.parts[0].weights
        if length < LEAST_SAVING * count or (weights is not None and len(weights) != length):
            return problem
        jaxpr = self.program.graphs.function.structure.jaxpr
        in_sequence = any(each.primitive.name == "scan" for each in graph.equations(jaxpr))
        rng = np.random.default_rng(seed)
        rows = np.arange(count) if in_sequence else np.sort(rng.choice(length, count, False))
        columns = zip(self.columns(), lengths, strict=True)
        fewer = {c.name: c.take(rows) if n == length else c for c, n in columns}
        data = Dataset(fewer[BARE] if self.data.bare else fewer)
        binding = Binding(weights=None if weights is None else np.abs(weights[rows]))
        try:
            return self.program.model.bind(data, binding)
        except (DataError, ModelError, TypeError, ValueError):
            return problem  # The function holds arrays of its own that have the whole length.

    def check_early(self, params: Params) -> None:
        # A search for a mode that fails is slow, so other starts are not tried for one.
        if self.integral is not None and np.isfinite(self.joint_terms(params)).all():
            self.integral.peak(params)

    def columns(self) -> list[Column]:
        return [self.data[name] for name in self.program.columns_read.forms]

    def terms(self, params: Params, points: int = 1) -> np.ndarray:
        if self.integral is None:
            return self.joint_terms(params)
        return self.integral.unit_terms(self.integral.scalars(params)).reshape(())

    def joint_terms(self, params: Params) -> np.ndarray:
        """What the function returns, with any latents at the values in `params`."""
        terms = self.program.compiled(WholeProgram.terms)(params, self.parts[0].arrays)
        return np.array(terms).reshape(self.program.shape)

    def uses(self, params: Params) -> list[explain.Use]:
        """Each family whose `log_prob` the function calls, with the values that it is given."""
        return explain.replay(self.program.call, params, self.parts[0].arrays)

    def explain(self, params: Params, *, edges_only: bool = False) -> None:
        weights = self.parts[0].weights
        terms, columns = self.joint_terms(params), self.columns()
        bad = ~np.isfinite(terms) & (True if weights is None else weights != 0)
        uses = self.uses(params) if bad.any() else []
        explain.blame_uses(uses, columns, bad, edges_only=edges_only)
        if edges_only:
            return
        explain.blame_cells(columns, bad)
        explain.blame_arguments(uses)
        explain.blame_terms(self.program.model.name, terms, bad, columns)
        if self.integral is not None:
            self.integral.peak(params)  # which raises if there is none
