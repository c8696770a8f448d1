"""Findings about a fit's inputs: doubtful weights, similar labels, aliased columns, lost digits."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from pmle.data.binding import Binding
from pmle.data.column import Column
from pmle.data.labels import are_numbers, describe_lookalikes
from pmle.errors import listing
from pmle.fitting.evaluate.objective import ModelObjective
from pmle.models.definition import Definition
from pmle.models.problem import Problem
from pmle.models.tracing import graph
from pmle.verdict.findings import Finding, Verdict

_NOTICEABLE = 0.01
"""In standard errors, or in nats where there are none: a move that rounding must not cause."""
_COARSE = 1e-3
"""Float32 values whose spacing is above this share of their spread have lost digits that matter."""
_MOST_CONSTANTS = 8
_MOST_CAUSES = 3
_SAMPLE = 10_000

_DOUBTFUL_WEIGHTS = Finding(
    "weights",
    (),
    "Some weights are not whole numbers, yet all were read as counts of rows, so the standard "
    'errors depend on their scale. For survey or sampling weights, pass weighting="sampling". '
    "A known measurement error belongs in the family's scale. If they are counts, pass "
    'weighting="frequency".',
)


_UNSAMPLED_PRIOR = Finding(
    "weights",
    (),
    "With sampling weights, the standard errors show only how the rows vary. If a prior stands for "
    "a measurement, they leave out its error, and are too small.",
)


def about_data(
    levels: Mapping[Any, Sequence[Any]], columns: Iterable[Column], *, doubtful_weights: bool
) -> list[Finding]:
    """The remarks on the levels that were found in the data, on the columns, and on the weights."""
    remarks = [*_about_labels(levels), *_about_columns(columns)]
    return [*remarks, _DOUBTFUL_WEIGHTS] if doubtful_weights else remarks


def _about_labels(levels: Mapping[Any, Sequence[Any]]) -> Iterator[Finding]:
    """A remark for each column that has levels which differ only in case or spaces."""
    for name, labels in levels.items():
        if labels and not are_numbers(labels) and (told := describe_lookalikes(name, labels)):
            yield Finding("labels", (), told)


def _about_columns(columns: Iterable[Column]) -> Iterator[Finding]:
    """A remark if some columns came in too few digits."""
    if names := [repr(c.name) for c in columns if c.single and _is_coarse(c.values)]:
        yield Finding(
            "precision",
            (),
            f"Column {listing(names)} came as float32, whose digits barely tell its values apart. "
            "Make it in float64: a jax.numpy array that is made outside the model is float32.",
        )


def about_priors(model: Definition, binding: Binding) -> Iterator[Finding]:
    """A remark if the fit's errors are a sandwich, in which a prior has no variance."""
    if binding.sampling and model.prior() is not None:
        yield _UNSAMPLED_PRIOR


def about_formulas(model: Definition) -> Iterator[Finding]:
    """A remark for each formula that has columns which earlier ones explain."""
    for design in model.designs.values():
        if not (names := design.aliased_names()):
            continue
        causes = list(design.describe_empty_levels())
        causes += [
            design.describe_dependency(k) for k in sorted(design.dependencies)[:_MOST_CAUSES]
        ]
        verb = "are" if names[1:] else "is"
        yield Finding(
            "aliased",
            tuple(names),
            f"The data cannot determine {listing(names)}, which {verb} held "
            f"at 0. {' '.join(causes)} Read the other coefficients with that in mind.",
        )


def about_constants(problem: Problem, verdict: Verdict) -> Iterator[Finding]:
    """A remark if the rounding of a float32 constant could move the estimates."""
    if _rounding_matters(problem, verdict) or any(map(_is_coarse, _inner_constants(problem))):
        yield Finding(
            "precision",
            (),
            "The model reads a float32 constant, whose rounding is enough to move the estimates. A "
            "jax.numpy array that is made outside the model is float32: make it with NumPy. If it "
            "is a float64 NumPy array that other compiled code uses too, give the model a copy.",
        )


def _may_be_rounded(values: ArrayLike) -> bool:
    """Whether these are float32, other than small counts and quarters, which it holds exactly."""
    if getattr(values, "dtype", None) != np.float32:
        return False
    values = np.asarray(values)[np.isfinite(values)]
    return bool(((np.abs(values) > 2**16) | (values % 0.25 != 0)).any())


def _is_coarse(values: ArrayLike) -> bool:
    """Whether float32 can barely tell the values of some variable apart."""
    values = np.atleast_1d(values)
    values = values[:: 1 + len(values) // _SAMPLE].astype(np.float32).reshape(-1, values[0].size)
    for x in values.T:
        x = x[np.isfinite(x)]
        exact = (np.abs(x) < 2**24).all() and not (x % 1).any()
        if not exact and 0 < _COARSE * x.astype(float).std() < np.spacing(np.abs(x).max()):
            return True
    return False


def _inner_constants(problem: Problem) -> Iterator[ArrayLike]:
    """The float32 constants of a user's compiled helpers, which are not inputs of the graph."""
    structure = problem.program.graphs.function.structure
    for inner in graph.inner_graphs(structure.jaxpr) if structure.digest.nests_user_code else ():
        yield from filter(_may_be_rounded, getattr(inner, "consts", ()))


def _rounding_matters(problem: Problem, verdict: Verdict) -> bool:
    """Move each float32 constant by its last bit, and see what that does to the fit."""
    some = problem.rows.in_memory(problem)
    constants, tree = jax.tree.flatten(some.program.graphs)
    if not (places := [k for k, constant in enumerate(constants) if _may_be_rounded(constant)]):
        return False
    share, rng = np.nan_to_num(problem.n_obs / some.n_obs, nan=1.0), np.random.default_rng(0)
    loss, grad = ModelObjective(some).value_and_grad(verdict.z)
    for k in sorted(places, key=lambda k: -np.nanmax(np.abs(constants[k])))[:_MOST_CONSTANTS]:
        values = np.asarray(constants[k])
        for signs in (1, rng.choice([-1, 1], values.shape)):
            moved = [*constants]
            moved[k] = np.nextafter(values, np.float32(signs * np.inf))
            program = some.program.using(jax.tree.unflatten(tree, moved))
            other_loss, other_grad = ModelObjective(some.replace(program=program)).value_and_grad(
                verdict.z
            )
            if verdict.status == "regular" and verdict.root is not None:
                change = float(np.linalg.norm((other_grad - grad) @ verdict.root))
            else:
                change = abs(other_loss - loss)
            if share * change / 2 > _NOTICEABLE:  # rounding errs by half of the last bit
                return True
    return False
