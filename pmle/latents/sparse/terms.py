"""A log-density that is a sum of small terms, each of which reads a few latents.

The terms come in sets of one form, such as a model's rows or the steps of a chain. Compiled code
sees a *point* for each set: a matrix with a row of coordinates for each term. The latents are
gathered into the points, and the derivatives added up again, in NumPy.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pmle.latents.joint import Local as OfTerms
from pmle.latents.joint import local_of
from pmle.latents.sparse.laplace import Local, Pattern, block_sums
from pmle.numerics.arrays import PyTree

Functions = Callable[[Array], list[Callable[[Array], Array]]]
"""From θ to a function for each set, which maps its point to each of its terms' log-density."""
Kernel = Callable[..., PyTree]
"""A JAX function of some `Functions`, θ, the points and more arrays."""


class TermSet(NamedTuple):
    """Which latents the terms of one form read."""

    places: np.ndarray
    """For each term, where its coordinates are among the latents."""
    blocks: np.ndarray
    """The block of each term."""
    length: int
    """The rows of its point. Those beyond the terms are padding, and repeat the first."""


def pattern_of(
    sets: Sequence[TermSet], blocks: np.ndarray, free: np.ndarray | None = None
) -> Pattern:
    """The pattern of H. The other arguments are those of `Pattern`."""
    pairs = [np.broadcast_arrays(each.places[:, :, None], each.places[:, None]) for each in sets]
    rows, columns = (np.concatenate(side, axis=None) for side in zip(*pairs, strict=True))
    return Pattern(rows, columns, blocks, free)


def _local(functions: Functions, theta: Array, points: list[Array]) -> list[OfTerms]:
    return list(map(local_of, functions(theta), points))


def _pullback(
    functions: Functions, theta: Array, points: list[Array], weights: list[OfTerms]
) -> tuple[Array, list[Array]]:
    return jax.vjp(lambda *at: _local(functions, *at), theta, points)[1](weights)


def _second_order(
    functions: Functions, theta: Array, points: list[Array], weights: list[Array], move: PyTree
) -> PyTree:
    def total(theta: Array, points: list[Array]) -> Array:
        sets = zip(functions(theta), points, weights, strict=True)
        return sum(w @ jnp.where(w != 0, f(point), 0.0) for f, point, w in sets)  # type: ignore[return-value]

    (value, grads), (_, changes) = jax.jvp(jax.value_and_grad(total, (0, 1)), (theta, points), move)
    return value, grads, changes


class Terms:
    """The `Density` of some sets of terms.

    Args:
        sets: the latents that they read.
        block_count: how many blocks there are.
        compiled: from a `Kernel` to its compiled code, with the `Functions` filled in.
    """

    def __init__(
        self, sets: Sequence[TermSet], block_count: int, compiled: Callable[[Kernel], Kernel]
    ) -> None:
        self.sets, self._block_count, self._compiled = sets, block_count, compiled
        self._padded_places = [
            np.vstack([places, places[:1].repeat(length - len(places), axis=0)])
            for places, _, length in sets
        ]

    def points(self, u: np.ndarray) -> list[np.ndarray]:
        """Each set's coordinates."""
        return [u.take(places) for places in self._padded_places]

    def _by_latent(self, of_terms: Sequence[Array], size: int) -> np.ndarray:
        return np.sum(
            [
                np.bincount(places.ravel(), np.asarray(values)[: len(places)].ravel(), size)
                for (places, _, _), values in zip(self.sets, of_terms, strict=True)
            ],
            axis=0,
        )

    def local(self, theta: np.ndarray, u: np.ndarray) -> Local:
        results = self._compiled(_local)(theta, self.points(u))
        values, entries = np.zeros(self._block_count), []
        for (_, blocks, _), (value, _, bend) in zip(self.sets, results, strict=True):
            values += block_sums(blocks, np.asarray(value)[: len(blocks)], self._block_count)
            entries.append(np.asarray(bend)[: len(blocks)])
        gradient = self._by_latent([result.slope for result in results], len(u))
        return Local(values, gradient, np.concatenate(entries, axis=None))

    def pullback(
        self, theta: np.ndarray, u: np.ndarray, weights: Local
    ) -> tuple[np.ndarray, np.ndarray]:
        of_terms, start = [], 0
        for places, blocks, length in self.sets:
            end = start + places.size * places.shape[1]
            bend = weights.entries[start:end].reshape(*places.shape, -1)
            of_set = OfTerms(weights.values[blocks], weights.gradient[places], bend)  # type: ignore[arg-type]
            of_terms.append(jax.tree.map(functools.partial(_with_zeros, length=length), of_set))
            start = end
        of_theta, of_points = self._compiled(_pullback)(theta, self.points(u), of_terms)
        return np.asarray(of_theta), self._by_latent(of_points, len(u))

    def second_order(
        self, theta: np.ndarray, u: np.ndarray, weights: np.ndarray, move: list[np.ndarray]
    ) -> tuple[np.ndarray, ...]:
        of_terms = [_with_zeros(weights[blocks], length) for _, blocks, length in self.sets]
        value, *pairs = self._compiled(_second_order)(
            theta, self.points(u), of_terms, (move[0], self.points(move[1]))
        )
        both = ((np.asarray(first), self._by_latent(second, len(u))) for first, second in pairs)
        return np.asarray(value), *(array for pair in both for array in pair)


def _with_zeros(array: np.ndarray, length: int) -> np.ndarray:
    padded = np.zeros((length, *array.shape[1:]))
    padded[: len(array)] = array
    return padded
