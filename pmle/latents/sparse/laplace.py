"""Laplace's approximation for a density whose H is sparse, and its gradient in the parameters.

A block's term is f - log det(H / 2π) / 2 at the mode. With Z = inverse(H), its derivative is
that of f - trace(Z H) / 2 with Z held constant, which needs Z only where H has entries. The mode
moves with θ too, by the implicit function theorem (Kristensen et al., 2016).
"""

import contextlib
import functools
from typing import NamedTuple, Protocol

import numpy as np
from scipy.sparse import csr_array

from pmle.latents.sparse.cholesky import Cholesky
from pmle.latents.sparse.plan import Plan
from pmle.numerics import blas
from pmle.numerics.special import LOG_SQRT_2PI

_MOST_STEPS = 300
"""After this many evaluations of the density, the search for the mode has failed."""

# These tolerances are on the squared Newton decrement, as in `latents.joint`.
_CONVERGED = 1e-22
_NOISE, _NOISE_RELATIVE = 1e-6, 1e-20
"""Below this, a decrement that has stopped shrinking is rounding error, and the search ends."""
_LEAST_SHRINKAGE, _GOOD_SHRINKAGE = 4, 100
"""A step that divides the decrement by the second shows that an earlier factor still serves."""
_TRUSTED, _TRUSTED_RELATIVE = 1e-4, 1e-12
"""Below this, a step is accepted even if the density falls, since rounding could hide its gain."""

_DAMPINGS = 10.0 ** np.arange(-3, 9)
"""If H is not definite, its diagonal grows by each of these shares of itself in turn."""
_DIAGONAL_FLOOR = 0.01
"""This curvature lets the damping act on a latent in which the log-density is linear."""
_SHORTEST_STEP, _LAST_DIGITS = 1e-12, 1e-11
"""As shares of a Newton step and of the latents. Shorter steps are not worth trying."""
_SAME_ENTRY = 1e-14
"""Entries of H that differ by less than this share are equal but for rounding."""
_SAMPLED = 101
"""One in so many entries is compared first, which usually settles it."""
_RUNAWAY = 2e-3
"""A step that gains nothing, yet is this share of the latents, leads to a mode at infinity."""
_SINGULAR = 1e-13
"""A pivot that is a smaller share of its diagonal entry is rounding error."""
_THREADED_TAIL = 3000
"""BLAS's threads pay only for a factor whose dense last block has at least this many columns."""


class Local(NamedTuple):
    """A log-density near a point."""

    values: np.ndarray
    """Its value in each block."""
    gradient: np.ndarray
    entries: np.ndarray
    """The entries of H at a `Pattern`'s places."""


class Density(Protocol):
    """A joint log-density f(θ, u), called with NumPy vectors. θ holds the scalar parameters."""

    def local(self, theta: np.ndarray, u: np.ndarray) -> Local:
        """f and its first two derivatives in u."""

    def pullback(
        self, theta: np.ndarray, u: np.ndarray, weights: Local
    ) -> tuple[np.ndarray, np.ndarray]:
        """The gradients in θ and in u of the results of `local`, weighted and added up."""

    def second_order(
        self, theta: np.ndarray, u: np.ndarray, weights: np.ndarray, move: list[np.ndarray]
    ) -> tuple[np.ndarray, ...]:
        """For the weighted sum of the blocks' f: its value, its gradients in θ and in u, and their
        derivatives along a move in θ and u."""


class Pattern:
    """Where H has entries, and which block each latent belongs to.

    Args:
        rows, columns: the places. Both (i, j) and (j, i) are listed, and repeated ones add up.
        blocks: each latent's block. No entry links two blocks.
        free: the latents that are integrated over, if not all. The others stay where they start.

    Raises:
        TooDense: if the factor would not fit in memory.
    """

    def __init__(
        self,
        rows: np.ndarray,
        columns: np.ndarray,
        blocks: np.ndarray,
        free: np.ndarray | None = None,
    ) -> None:
        self.rows, self.columns = rows.astype(np.int32), columns.astype(np.int32)
        self.blocks, self.size = blocks, len(blocks)
        self.free = np.ones(self.size, bool) if free is None else free
        used = self.free[rows] & self.free[columns]
        self.plan = Plan(self.size, rows[used], columns[used])
        self.slots = np.full(len(rows), self.plan.spare)
        self.slots[used] = self.plan.slots(rows[used], columns[used])

    def blas_threads(self) -> contextlib.AbstractContextManager[None]:
        """The context in which work with H's factors is quickest."""
        return blas.one_thread_if(self.plan.tail_size < _THREADED_TAIL)

    def matrix(self, entries: np.ndarray) -> csr_array:
        """H itself, with the latents that are not free."""
        return csr_array((entries, (self.rows, self.columns)), (self.size, self.size))

    def factor(self, entries: np.ndarray, moving: np.ndarray, damping: float = 0.0) -> Cholesky:
        """The factor of H among the latents that are `moving`, and of the identity elsewhere."""
        plan = self.plan
        if (self.free & ~moving).any():
            entries = np.where(moving[self.rows], entries, 0.0)
        flat = np.bincount(self.slots, entries / 2, plan.spare + 1)
        diagonal = 2 * flat[plan.diagonal]
        diagonal += damping * (np.abs(diagonal) + _DIAGONAL_FLOOR)
        flat[plan.diagonal] = np.where(moving, diagonal, 1.0)
        return Cholesky(plan, flat)

    def inverse(self, factor: Cholesky) -> np.ndarray:
        """inverse(H) at the places, and 0 at those of latents that are not free."""
        return factor.selected_inverse()[self.slots]


class Peak(NamedTuple):
    """The mode at some parameters."""

    theta: np.ndarray
    u: np.ndarray
    local: Local
    factor: Cholesky
    moving: np.ndarray
    """The free latents of the blocks whose density is not 0 or NaN."""
    integrals: np.ndarray
    """Each block's log-integral. It is -inf or NaN if the density was so at the start."""


class Laplace:
    """The integrals of one density. Each search for the mode begins where the last one ended.

    Args:
        density: the joint log-density.
        pattern: where its H has entries.
        start: where the first search begins, and any that fails from the last mode.
        least_pivot: H counts as singular if a pivot is a smaller share of its diagonal entry.
    """

    def __init__(
        self, density: Density, pattern: Pattern, start: np.ndarray, least_pivot: float = _SINGULAR
    ) -> None:
        self.density, self.pattern, self.start = density, pattern, start
        self._least_pivot = least_pivot
        self.last: Peak | None = None
        """The last mode that was found."""
        self._inverse: tuple[Cholesky, np.ndarray] | None = None
        self._is_constant = False
        """Whether H was the same throughout the last search, as it is for a normal density."""

    def peak(self, theta: np.ndarray) -> Peak | None:
        """The mode, or None if no point with a positive definite H was found."""
        last, found = self.last, None
        if last is not None and np.array_equal(theta, last.theta):
            return last
        if last is not None:
            found = self.search(theta, last.u, last)
        is_partial = found is not None and not np.isfinite(found.integrals).all()
        if found is None or is_partial:
            found = self.search(theta, self.start)
        if found is not None and np.isfinite(found.integrals).any():
            self.last = found
        return found

    def search(self, theta: np.ndarray, u: np.ndarray, near: Peak | None = None) -> Peak | None:
        """Newton's method from u. An earlier factor serves for as long as it converges quickly."""
        with np.errstate(all="ignore"), self.pattern.blas_threads():
            return self._search(np.array(theta), u, near)

    def _search(self, theta: np.ndarray, u: np.ndarray, near: Peak | None) -> Peak | None:
        pattern, at = self.pattern, functools.partial(self.density.local, theta)
        local = at(u)
        possible = np.isfinite(local.values)
        moving = pattern.free & possible[pattern.blocks]
        factor, factored = None, None  # `factored` holds the entries of an undamped factor.
        if near is not None and np.array_equal(moving, near.moving):
            factor, factored = near.factor, near.local.entries
        previous, share, renew = np.inf, 1.0, self._is_constant
        for count in range(_MOST_STEPS):
            is_current = factored is not None and _same(local.entries, factored)
            if count == 1:
                self._is_constant = is_current
            gradient, value = np.where(moving, local.gradient, 0.0), local.values[possible].sum()
            if factor is not None and (is_current or not renew):
                decrement = gradient @ (step := factor.solve(gradient))
                renew = not _CONVERGED < decrement < previous / _GOOD_SHRINKAGE
            if factor is None or (renew and not is_current):
                if (found := self._definite(local.entries, moving)) is None:
                    return None
                factor, is_current = found
                factored = local.entries if is_current else None
                decrement = gradient @ (step := factor.solve(gradient))
            has_stalled = is_current and decrement > previous / _LEAST_SHRINKAGE
            is_small = decrement < _NOISE + _NOISE_RELATIVE * abs(value)
            if (is_current and decrement < _CONVERGED) or (has_stalled and is_small):
                runs_off = np.abs(step).max() > _RUNAWAY * max(1.0, np.abs(u).max())
                return None if runs_off else self._peak(theta, u, local, factor, moving)
            if has_stalled and np.abs(step).max() < _LAST_DIGITS * np.abs(u).max():
                return None  # The peak is narrower than floating point can resolve.
            if not decrement >= _CONVERGED:
                return None
            trial = at(moved := u + share * step)
            gain = trial.values[possible].sum() - value
            is_trusted = decrement < _TRUSTED + _TRUSTED_RELATIVE * abs(value)
            if np.isfinite(gain + trial.gradient[moving].sum()) and (gain >= 0 or is_trusted):
                # After a step with an old factor, a slow decrement does not show rounding error.
                slow = share < 1 or factored is None
                u, local, share, renew = moved, trial, min(1.0, 4 * share), slow
                previous = decrement
            elif is_current or factored is None:
                if (share := share / 4) < _SHORTEST_STEP:
                    return None
            else:
                renew = True
        return None

    def _definite(self, entries: np.ndarray, moving: np.ndarray) -> tuple[Cholesky, bool] | None:
        """The factor of H with the least damping that makes it definite, and whether that is 0."""
        for damping in (0.0, *_DAMPINGS):
            try:
                return self.pattern.factor(entries, moving, damping), not damping
            except np.linalg.LinAlgError:
                if not np.isfinite(entries[moving[self.pattern.rows]]).all():
                    break
        return None

    def _peak(
        self, theta: np.ndarray, u: np.ndarray, local: Local, factor: Cholesky, moving: np.ndarray
    ) -> Peak | None:
        if factor.shares.min(initial=1.0) < self._least_pivot:
            return None
        volumes = np.where(moving, LOG_SQRT_2PI - np.log(factor.pivots), 0.0)
        integrals = local.values + block_sums(self.pattern.blocks, volumes, len(local.values))
        return Peak(theta, u, local, factor, moving, integrals)

    def _inverse_at(self, peak: Peak) -> np.ndarray:
        if (known := self._inverse) is None or known[0] is not peak.factor:
            known = self._inverse = peak.factor, self.pattern.inverse(peak.factor)
        return known[1]

    def rounding(self) -> float:
        """About the most that the last digits of H's diagonal move the last mode's integrals by."""
        if (peak := self.last) is None:
            return 0.0
        diagonal = self.pattern.rows == self.pattern.columns
        products = peak.local.entries[diagonal] * self._inverse_at(peak)[diagonal]
        return float(np.finfo(float).eps / 2 * np.abs(np.nan_to_num(products)).sum())

    def gradient(self, peak: Peak, weights: np.ndarray) -> np.ndarray:
        """The gradient in θ of the blocks' log-integrals, weighted and added up."""
        pattern, zeros = self.pattern, Local(*(np.broadcast_to(0.0, x.shape) for x in peak.local))
        entries = self._inverse_at(peak) * (weights[pattern.blocks] / -2)[pattern.rows]
        pullback = functools.partial(self.density.pullback, peak.theta, peak.u)
        direct, pull = pullback(Local(weights, zeros.gradient, entries))
        pull = np.where(peak.moving, pull, 0.0)
        if not pull.any() or pull @ (move := peak.factor.solve(pull)) < _CONVERGED:
            return direct
        return direct + pullback(zeros._replace(gradient=move))[0]

    def slopes(
        self, peak: Peak, moves: np.ndarray, of_held: np.ndarray | None = None
    ) -> np.ndarray:
        """The derivative of the mode along each column of `moves` in θ.

        `of_held` gives that of the latents which are not free, and is 0 for the others.
        """
        held = np.zeros((len(peak.u), moves.shape[1])) if of_held is None else of_held
        along = functools.partial(
            self.density.second_order, peak.theta, peak.u, np.ones(len(peak.integrals))
        )
        pulls = np.zeros(held.shape)
        for k, move in enumerate(zip(moves.T, held.T, strict=True)):
            pulls[:, k] = np.where(peak.moving, along(list(move))[4], 0.0)
        return held + peak.factor.solve(pulls)


def _same(entries: np.ndarray, others: np.ndarray) -> bool:
    if not _close(entries[::_SAMPLED], others[::_SAMPLED]):
        return False
    differ = entries != others
    return _close(entries[differ], others[differ])


def _close(entries: np.ndarray, others: np.ndarray) -> bool:
    return not (np.abs(entries - others) > _SAME_ENTRY * np.abs(others)).any()


def block_sums(groups: np.ndarray, values: np.ndarray, count: int) -> np.ndarray:
    """The sum in each group. One group takes pairwise summation, which keeps more digits."""
    return values.sum(keepdims=True) if count == 1 else np.bincount(groups, values, count)
