"""Laplace's approximation for a density that is one function, with no terms that can be told apart.

Its sparsity is found at the first point. Code that branches may link other latents elsewhere, so
it is checked at every mode, and widened if it proves too narrow.
"""

from collections.abc import Callable

import jax
import numpy as np
from jax import Array

from pmle.latents.sparse.laplace import Laplace, Local, Pattern, Peak
from pmle.latents.sparse.sparsity import Colouring, find_links
from pmle.numerics.arrays import PyTree

Function = Callable[[Array, Array], Array]
"""The log-density f(θ, u)."""
Kernel = Callable[..., PyTree]
"""JAX code that takes a `Function`, and then some arrays."""

_MISMATCH = 1e-6
"""As a share of the sum of its terms' sizes. A product that is further off shows a lost entry."""


def _product(f: Function, theta: Array, u: Array, vector: Array) -> tuple[Array, Array, Array]:
    """f, its gradient in u, and H times the vector."""
    (value, gradient), (_, change) = jax.jvp(
        lambda u: jax.value_and_grad(f, 1)(theta, u), (u,), (vector,)
    )
    return value, gradient, -change


def _pullback(
    f: Function, theta: Array, u: Array, vector: Array, weights: tuple[Array, Array, Array]
) -> tuple[Array, Array]:
    return jax.vjp(lambda theta, u: _product(f, theta, u, vector), theta, u)[1](weights)


def _second_order(f: Function, theta: Array, u: Array, move: list[Array]) -> tuple[Array, ...]:
    (value, gradients), (_, changes) = jax.jvp(jax.value_and_grad(f, (0, 1)), [theta, u], move)
    return value, *gradients, *changes


class _Coloured:
    """The `Density` of a function, whose H has entries only in the pattern's places."""

    def __init__(self, compiled: Callable[[Kernel], Kernel], pattern: Pattern) -> None:
        self._compiled = compiled
        self._colouring = Colouring.of(pattern.rows, pattern.columns, pattern.size)
        self.last_finite: np.ndarray | None = None
        """The last u at which f was finite."""

    def local(self, theta: np.ndarray, u: np.ndarray) -> Local:
        colouring, product = self._colouring, self._compiled(_product)
        entries = np.empty(len(colouring.sources))
        for colour, places in enumerate(colouring.places):
            value, gradient, sums = map(np.asarray, product(theta, u, colouring.seed(colour)))
            entries[places] = sums[colouring.sources[places]]
        if np.isfinite(value):
            self.last_finite = u
        return Local(value[None], gradient, entries)

    def pullback(
        self, theta: np.ndarray, u: np.ndarray, weights: Local
    ) -> tuple[np.ndarray, np.ndarray]:
        colouring, pullback, totals = self._colouring, self._compiled(_pullback), (0.0, 0.0)
        others = weights.values[0], weights.gradient
        for colour, places in enumerate(colouring.places[: None if weights.entries.any() else 1]):
            of_sums = np.bincount(colouring.sources[places], weights.entries[places], len(u))
            found = pullback(theta, u, colouring.seed(colour), (*others, of_sums))
            totals = totals[0] + np.asarray(found[0]), totals[1] + np.asarray(found[1])
            others = np.float64(0.0), np.zeros(len(u))
        return np.asarray(totals[0]), np.asarray(totals[1])

    def second_order(
        self, theta: np.ndarray, u: np.ndarray, weights: np.ndarray, move: list[np.ndarray]
    ) -> tuple[np.ndarray, ...]:
        results = self._compiled(_second_order)(theta, u, move)
        return tuple(weights[0] * np.asarray(result) for result in results)


class OpaqueLaplace(Laplace):
    """The integral of a function over all its latents, which are one block.

    Args:
        compiled: gives a `Kernel` as compiled code that has the function already.
        start: where the first search begins.

    A search raises `TooLinked` or `TooDense` if H or its factor would be too large.
    """

    density: _Coloured

    def __init__(self, compiled: Callable[[Kernel], Kernel], start: np.ndarray) -> None:
        self._compiled, self._is_probed, each = compiled, False, np.arange(len(start))
        self._random = np.random.default_rng(0).uniform(1, 2, len(start))
        self._begin(each, each, start)

    def _begin(self, rows: np.ndarray, columns: np.ndarray, start: np.ndarray) -> None:
        pattern = Pattern(rows, columns, np.zeros(len(start), int))
        super().__init__(_Coloured(self._compiled, pattern), pattern, start)

    def _times(self, theta: np.ndarray, u: np.ndarray, vector: np.ndarray) -> np.ndarray:
        return np.asarray(self._compiled(_product)(theta, u, vector)[2])

    def _widen(self, theta: np.ndarray, u: np.ndarray) -> bool:
        """Add the links that the function has at this point, and say whether any is new."""
        if not np.isfinite(self._times(theta, u, self._random)).all():
            return False
        pattern = self.pattern
        links = find_links(lambda vector: self._times(theta, u, vector), pattern.size)
        links = (links + pattern.matrix(np.ones(len(pattern.rows), bool))).tocoo()
        self._is_probed = True
        if is_wider := links.nnz > len(pattern.rows):
            self._begin(links.row.astype(int), links.col.astype(int), self.start)
        return is_wider

    def _holds(self, theta: np.ndarray, u: np.ndarray, entries: np.ndarray) -> bool:
        """Whether these entries give the same product with a random vector as H does."""
        pattern = self.pattern
        terms = entries * self._random[pattern.columns]
        sums, sizes = (np.bincount(pattern.rows, x, pattern.size) for x in (terms, np.abs(terms)))
        return not (np.abs(sums - self._times(theta, u, self._random)) > _MISMATCH * sizes).any()

    def search(self, theta: np.ndarray, u: np.ndarray, near: Peak | None = None) -> Peak | None:
        if not self._is_probed and self._widen(theta, u):
            near = None
        while True:
            self.density.last_finite = None
            peak = super().search(theta, u, near)
            if (end := self.density.last_finite if peak is None else peak.u) is None:
                return None
            with np.errstate(all="ignore"):
                local = self.density.local(theta, end) if peak is None else peak.local
                if self._holds(theta, end, local.entries):
                    return peak
            if not self._widen(theta, end):
                return None  # Rounding error has spoilt H, as it can at extreme parameters.
            near = None
