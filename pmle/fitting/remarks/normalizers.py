"""Check the constant of each `Normalized` in a model, at the estimates."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from pmle.dist.normalized import MISSED_PEAK
from pmle.fitting.evaluate.objective import ModelObjective
from pmle.models.problem import Problem
from pmle.models.program import Graphs
from pmle.models.tracing import graph
from pmle.models.tracing.traced import Structure
from pmle.numerics.normalizing import dense, is_normalizing
from pmle.verdict.findings import Finding, Verdict

_ROWS = 128
"""How many rows are checked, since each may have a constant of its own."""
_HARMLESS, _HARMLESS_A_ROW = 0.01, 1e-6
"""In nats. The second allows for the error that the quadrature accepts."""


def about_missed_peaks(problem: Problem, verdict: Verdict) -> Iterator[Finding]:
    """A remark if the log-likelihood falls when its integrals are taken on a much finer grid."""
    jaxpr = problem.program.graphs.function.structure.jaxpr
    if not (problem.program.traceable and any(map(is_normalizing, graph.inner_graphs(jaxpr)))):
        return
    some = problem.rows.in_memory(problem)
    some = some.replace(rows=some.rows.subsample(_ROWS, np.random.default_rng(0)) or some.rows)
    finer = some.replace(program=some.program.using(_dense_graphs(some)))
    change = ModelObjective(finer).value(verdict.z) - ModelObjective(some).value(verdict.z)
    change *= np.nan_to_num(problem.n_obs / some.n_obs if some.n_obs else 1.0, nan=1.0)
    if abs(change) > _HARMLESS + _HARMLESS_A_ROW * np.nan_to_num(problem.n_obs):
        yield Finding(
            "quadrature",
            (),
            f"Do not trust this fit. The constant of a Normalized is wrong, which moves the "
            f"log-likelihood by about {abs(change):.2g}: {MISSED_PEAK}.",
        )


def _dense_graphs(problem: Problem) -> Graphs:
    """The model's graphs with dense integrals, which have the same constants."""
    graphs = problem.program.graphs

    def trace() -> Structure:
        with dense.is_wanted(True):
            return problem.model.traced_again(graphs.function).structure

    structure = problem.program.shared.get((_dense_graphs, graphs.function.structure), trace)
    return graphs._replace(function=dataclasses.replace(graphs.function, structure=structure))
