"""`Marginal`: a likelihood whose latents are integrated out on the host, by sparse matrices."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from pmle.latents.joint import FAR_STARTS, OTHER_MODE
from pmle.latents.sparse import expansion
from pmle.latents.sparse.laplace import Laplace, Peak
from pmle.models.problem import Review
from pmle.models.program import Program
from pmle.numerics.arrays import Params

if TYPE_CHECKING:
    from pmle.models.story.integral.effects import Effects

_NOTABLE_SHIFT = 0.5
"""In standard errors. An estimate that the approximation moves this far gets a remark."""
_SHIFT_STEP = 0.05
"""In standard errors. The slope of the approximation's error is a difference over this."""
_MOST_CHECKED = 8
"""The shift is found for this many parameters, those of the latents first."""


class Marginal(ABC):
    """An `Integral` by sparse Laplace approximations. Its program is not `traceable`.

    `theta` is the vector of scalar parameters, as `Layout.values` gives it.
    """

    how_to_check = "pmle.bootstrap(fit, parametric=True) shows the bias."
    """The last sentence of the remark on a poor approximation."""

    @property
    @abstractmethod
    def laplaces(self) -> Sequence[Laplace]:
        """The integrals that make up the likelihood. The first is over the joint density."""

    @property
    @abstractmethod
    def weights(self) -> np.ndarray:
        """The weight of each unit."""

    @property
    @abstractmethod
    def has_effects(self) -> bool: ...

    @abstractmethod
    def program(self, points: int) -> Program: ...

    @abstractmethod
    def effects(self, params: Params, *, slopes: bool = False) -> "Effects": ...

    @abstractmethod
    def is_kinked(self, params: Params) -> bool: ...

    @abstractmethod
    def described(self, method: str) -> Review:
        """The notes on latents that are integrated out in this way, and their parameters."""

    def combined(self, integrals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The units' terms, from a row of log-integrals for each of the `laplaces`.

        The second result is the slope of the terms' weighted sum in each of those.
        """
        return integrals[0], self.weights[None]

    @property
    def walks(self) -> list[tuple[int, int]]:
        """The order and the number of series of each random walk, sorted."""
        return []

    @property
    def has_flat_prior(self) -> bool:
        """Whether some latent is known to have one, as the start of a random walk does."""
        return bool(self.walks)

    def has_constant_outcomes(self) -> bool:
        return False

    def first_points(self, params: Params) -> int:
        return 1

    def is_rough(self, params: Params, points: int) -> bool:
        return False

    def scalars(self, params: Params) -> np.ndarray:
        """The `theta` of these parameters."""
        return self.program(1).layout.flat(params)

    def peaks(self, theta: np.ndarray) -> list[Peak] | None:
        """The mode for each of the `laplaces`, or None if one has none."""
        found = []
        for laplace in self.laplaces:
            if (peak := laplace.peak(theta)) is None:
                return None
            found.append(peak)
        return found

    def _combined_at(self, peaks: list[Peak]) -> tuple[np.ndarray, np.ndarray]:
        with np.errstate(all="ignore"):
            return self.combined(np.array([peak.integrals for peak in peaks]))

    def unit_terms(self, theta: np.ndarray) -> np.ndarray:
        """The log-likelihood of each unit. All are NaN if no mode is found."""
        peaks = self.peaks(theta)
        return np.full(len(self.weights), np.nan) if peaks is None else self._combined_at(peaks)[0]

    def value_and_gradient(self, theta: np.ndarray) -> tuple[float, np.ndarray]:
        """The weighted log-likelihood, and its gradient in `theta`."""
        if (peaks := self.peaks(theta)) is None:
            return np.nan, np.full(len(theta), np.nan)
        terms, shares = self._combined_at(peaks)
        value = float((self.weights * np.where(self.weights != 0, terms, 0.0)).sum())
        if not np.isfinite(value):
            return value, np.full(len(theta), np.nan)
        parts = zip(self.laplaces, peaks, shares, strict=True)
        return value, np.sum([each.gradient(peak, w) for each, peak, w in parts], axis=0)

    def rounding(self) -> float:
        """About the most error that an ill-conditioned H left in the last log-likelihood."""
        return sum(laplace.rounding() for laplace in self.laplaces)

    def _shortfall(self, theta: np.ndarray, inexact: list[int]) -> float:
        """About what the log-likelihood lacks, in these of the `laplaces`."""
        if (peaks := self.peaks(theta)) is None:
            return np.nan
        shares = self._combined_at(peaks)[1]
        with np.errstate(all="ignore"), self.laplaces[0].pattern.blas_threads():
            return sum(expansion.next_term(self.laplaces[k], peaks[k], shares[k]) for k in inexact)

    def review(self, params: Params, points: int, spread: np.ndarray | None = None) -> Review:
        theta, program = self.scalars(params), self.program(1)
        if (peaks := self.peaks(theta)) is None:
            return self.described("by Laplace's approximation, unchecked")
        pairs = list(zip(self.laplaces, peaks, strict=True))
        if not (inexact := [k for k, pair in enumerate(pairs) if not expansion.is_normal(*pair)]):
            return self.described("exactly (the integrand is normal)")
        error, doubts = self._shortfall(theta, inexact), []
        review = self.described(
            f"by Laplace's approximation, with an error of about {abs(error):.2g}"
        )
        shifts = {} if spread is None else self._shifts(theta, spread, review, inexact, error)
        name = max(shifts, key=lambda name: abs(shifts[name]), default="")
        if abs(shifts.get(name, 0.0)) > _NOTABLE_SHIFT:
            doubts.append(
                f"Laplace's approximation is poor here: by the next term of its series, {name} is "
                f"too {'low' if shifts[name] > 0 else 'high'} by about {abs(shifts[name]):.2g} "
                "standard errors. That is common with binary outcomes or small counts, and few "
                f"rows for each latent. {self.how_to_check}"
            )
        if not program.is_linear() and any(_has_other_mode(*pairs[k]) for k in inexact):
            doubts.append(
                "The latents have more than one peak, and the integral may miss one. Write a "
                "mixture with a finite latent."
            )
        return review._replace(doubts=tuple(doubts))

    def _shifts(
        self, theta: np.ndarray, spread: np.ndarray, about: Review, inexact: list[int], error: float
    ) -> dict[str, float]:
        """By how many standard errors the maximum would move if the shortfall were made up.

        That move is the covariance times the shortfall's gradient.
        """
        layout, errors = self.program(1).layout, np.linalg.norm(spread, axis=1)
        of_latents = np.zeros(layout.count, bool)
        for name in about.parameters:
            of_latents[layout.blocks[name].scalars] = True
        order, shifts = np.argsort(~of_latents, kind="stable"), {}
        for k in order[errors[order] > 0][:_MOST_CHECKED]:
            moved = theta + _SHIFT_STEP * spread @ spread[k] / errors[k]
            if np.isfinite(change := self._shortfall(moved, inexact) - error):
                shifts[layout.names[k]] = change / _SHIFT_STEP
        return shifts


def _has_other_mode(laplace: Laplace, peak: Peak) -> bool:
    others = (laplace.search(peak.theta, np.full(len(peak.u), start)) for start in FAR_STARTS)
    with np.errstate(invalid="ignore"):
        gaps = [np.abs(other.integrals - peak.integrals) for other in others if other is not None]
    return any((np.nan_to_num(gap, posinf=0.0) > OTHER_MODE).any() for gap in gaps)
