"""The middle of the sandwich covariance: the spread of the units' or the clusters' scores."""

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pmle.errors import DataError, ModelError
from pmle.models.pieces import gather
from pmle.models.problem import Part, Problem, Units, by_unit
from pmle.models.program import Program
from pmle.numerics.arrays import PyTree

_STEP = 5e-3
"""In standard errors. Scores that JAX cannot give are central differences over this."""


class Sandwich(NamedTuple):
    """The spread of the scores, in units of the standard errors that the curvature gives."""

    factor: np.ndarray
    """M such that `root @ M` is a root of the sandwich."""
    clusters: int
    """How many clusters there are, or else how many units."""
    size: float
    """The norm that M would have if no scores cancelled within clusters."""
    independent: float
    """The same as `clusters`, but a unit counts as often as its frequency says."""


def sandwich_factor(
    problem: Problem, z: np.ndarray, root: np.ndarray, cluster: object = None
) -> Sandwich:
    """The sandwich, given columns `root` that have the inverse Hessian as their outer product."""
    if cluster is not None:
        refuse_clusters_if_extended(problem)
        problem.rows.require_in_memory()
    root = np.hstack([np.nan_to_num(root), np.zeros((len(root), 1))])
    local = []
    for block in problem.blocks():
        units = block.rows.units()
        sums, square = _score_sums(block, units, z, root, cluster)
        frequencies = units.weights != 0 if problem.binding.sampling else units.weights
        independent = float(frequencies.sum()) if cluster is None else len(sums)
        local.append((np.linalg.qr(sums, mode="r"), len(sums), square, independent))
    shared = itertools.chain(*problem.hosts.share(local))
    factors, counts, squares, independents = zip(*shared, strict=True)
    if sum(counts) < 2:
        raise DataError("robust errors need at least two independent units or clusters")
    factor = np.transpose(np.linalg.qr(np.vstack(factors), mode="r"))
    return Sandwich(factor, sum(counts), sum(squares) ** 0.5, sum(independents))


def refuse_clusters_if_extended(problem: Problem) -> None:
    """Raise for an extended likelihood, whose errors would depend on how the clusters arose."""
    if problem.program.is_extended:
        raise ModelError(
            "expected_rows counts independent rows, so cluster= does not apply. For robust errors "
            "use robust=True."
        )


def _terms(program: Program, z: Array, arrays: PyTree) -> Array:
    params = program.constrain(z)
    # A sum over a Poisson number of rows varies by the mean square of its terms, which are
    # therefore not centred: the -expected_rows of the log-likelihood is not random.
    return program.with_count(params, program.terms(params, arrays))


def _by_chunk(function: Callable[[PyTree], Array], part: Part) -> Array:
    if part.chunks is None:
        return function(part.arrays)
    return jnp.concatenate(jax.lax.map(function, part.arrays))


def _terms_of_part(program: Program, z: Array, part: Part) -> Array:
    return _by_chunk(functools.partial(_terms, program, z), part)


def _scores(program: Program, z: Array, directions: Array, part: Part) -> Array:
    """Each unit's slope along each direction."""

    def chunk(arrays: PyTree) -> Array:
        def along(direction: Array) -> Array:
            return jax.jvp(lambda z: _terms(program, z, arrays), (z,), (direction,))[1]

        return jax.vmap(along, 1, 1)(directions)

    return _by_chunk(chunk, part)


def _differenced_scores(problem: Problem, z: np.ndarray, directions: np.ndarray) -> np.ndarray:
    """What `_scores` gives, for terms that have no forward mode."""
    program = problem.program

    def terms(z: np.ndarray) -> np.ndarray:
        if not program.traceable:
            return problem.terms(problem.params(z))
        compiled = program.compiled(_terms_of_part)
        return gather(problem.rows.units().pieces, lambda part: compiled(z, part))

    with np.errstate(invalid="ignore"):
        changes = [terms(z + move) - terms(z - move) for move in _STEP * directions.T]
    return np.transpose(changes) / (2 * _STEP)


def _score_sums(
    problem: Problem, units: Units, z: np.ndarray, root: np.ndarray, cluster: object
) -> tuple[np.ndarray, float]:
    """Each unit's or cluster's score, whose outer products add up, and the units' total square."""
    compiled = problem.program.compiled(_scores)
    weights, counted = units.weights[:, None], units.weights != 0
    if problem.program.traceable and problem.program.modes().forward:
        of_terms = gather(units.pieces, lambda part: compiled(z, root, part))
        scores = by_unit(of_terms, units.of_terms)
    else:
        scores = _differenced_scores(problem, z, root)
    scores = np.where(weights != 0, scores, 0.0)
    # A frequency of 3 is three independent rows. A sampling weight of 3 is one row, tripled.
    of_units = (weights if problem.binding.sampling else np.sqrt(weights)) * scores
    square = float(np.sum(of_units**2))
    if cluster is None:
        return of_units, square
    groups = units.labels(cluster, "cluster")
    sums = np.zeros((groups.max() + 1, root.shape[1]))
    np.add.at(sums, groups, weights * scores)
    return sums[np.unique(groups[counted])], square
