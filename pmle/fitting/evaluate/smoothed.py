"""The loss of a model with smooths, whose curves Laplace's approximation integrates out.

A curve's coefficients are its sd times standard normal variables u. In an *inner* problem those
have coordinates of their own beside the parameters', and `Restricted` integrates them out, together
with anything that `reml` names. The loss here is that one's at the mode of u, so the optimiser and
the verdict see only the parameters.
"""

import contextlib
import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array

from pmle import dist
from pmle.errors import listing
from pmle.fitting.evaluate.conditional import Conditional, Curves
from pmle.fitting.evaluate.integrated import integrated_scalars
from pmle.fitting.evaluate.restricted import Mode, NoMode, Restricted
from pmle.models.problem import Problem
from pmle.models.tracing.traced import trace
from pmle.numerics.arrays import EitherArray, Params
from pmle.params.layout import leaves
from pmle.verdict.findings import Finding, Verdict

_MOST_RESCALINGS, _LEAST_INFORMATION = 12, 1e-8
"""An sd's start is rescaled up to this many times, each time as if the rows gave at least this."""
_DRAWS, _MOST_DEPARTURE = 9, 1.0
"""The normal approximation is poor if, at most of so many draws from it, the log-density departs
from it by more than this many nats."""


def sd_coordinates(problem: Problem) -> np.ndarray:
    """Which coordinates are the logs of the smooths' sds."""
    layout = problem.layout
    sds = [layout.blocks[smooth.parameter].scalars.start for smooth in problem.model.smooths]
    return np.isin(layout.scalar_of, sds)


def _with_free_curves(problem: Problem) -> Problem:
    """The inner problem, in which u is one more parameter and has a standard normal prior."""
    layout, own_prior = problem.layout.with_free_curves(), problem.program.graphs.log_prior

    def log_prior(params: Params) -> Array:
        u = jnp.concatenate([leaves(params)[smooth.latent] for smooth in problem.model.smooths])
        return dist.Normal(0.0, 1.0).log_prob(u).sum() + (own_prior(params) if own_prior else 0.0)

    constrain = trace(layout.constrain, np.zeros(layout.size))
    prior = trace(log_prior, layout.tree(np.zeros(layout.count)))
    program = problem.program.laid_out(layout, constrain, prior)
    return problem.replace(program=program, penalty=None, holds_curves=True)


class Smoothed:
    """The loss and its derivatives in the parameters, with the methods that `Restricted` has.

    Args:
        problem: one that has smooths.
        restricted_of: gives the `Restricted` loss of a problem whose binding names any parameters.
    """

    def __init__(self, problem: Problem, restricted_of: Callable[[Problem], Restricted]) -> None:
        inner, self._problem = _with_free_curves(problem), problem
        layout, smooths = inner.layout, problem.model.smooths
        self._scalar_of, self._is_u = layout.scalar_of, layout.in_curve[layout.scalar_of]
        self._by_reml = integrated_scalars(problem.layout, problem.binding.reml)

        def integrating(*others: str) -> Restricted:
            names = (*others, *(smooth.latent for smooth in smooths))
            binding = dataclasses.replace(problem.binding, reml=names)
            return restricted_of(inner.replace(binding=binding))

        self._curves = integrating()
        self._all = integrating(*problem.binding.reml) if self._by_reml.any() else self._curves
        places = [layout.blocks[smooth.parameter].scalars.start for smooth in smooths]
        self._sd_of_u = np.repeat(places, [smooth.width for smooth in smooths])
        """For each coordinate of u, the scalar that is its sd."""
        self._last = problem.layout.fixed[layout.in_curve], np.full(len(self._sd_of_u), np.inf)
        """The last mode of u, and the sds that it had."""

    def _sds(self, z: np.ndarray) -> np.ndarray:
        return self._problem.layout.values(z)[self._sd_of_u]

    def _joined(self, z: np.ndarray, u: np.ndarray | float) -> np.ndarray:
        """Rows for the inner problem's coordinates, from those for the parameters' and for u."""
        joined = np.empty((len(self._is_u), *z.shape[1:]))
        joined[~self._is_u], joined[self._is_u] = z, u
        return joined

    def _mode(self, z: np.ndarray) -> Mode:
        """The mode of u, searched for from the last curves, or else from straight lines."""
        (u, before), sds = self._last, self._sds(z)
        try:
            mode = self._curves.mode(self._joined(z, u * np.fmin(before / sds, 1.0)))
        except (NoMode, np.linalg.LinAlgError):
            mode = self._curves.mode(self._joined(z, 0.0))
        self._last = mode.local.z[self._is_u], sds
        return mode

    def modes(self, z: np.ndarray) -> np.ndarray:
        """The mode of u. It is exactly 0 where the sd is, and 0 too if there is no mode."""
        with np.errstate(all="ignore"), contextlib.suppress(NoMode, np.linalg.LinAlgError):
            return np.where(self._sds(z) > 0, self._mode(z).local.z[self._is_u], 0.0)
        return np.zeros(len(self._sd_of_u))

    def derivatives(
        self, z: EitherArray, columns: EitherArray | None
    ) -> tuple[float, np.ndarray, np.ndarray]:
        """The loss, its gradient, and its Hessian times any columns. With no mode they are NaN."""
        columns = np.zeros((len(z), 0)) if columns is None else np.asarray(columns)
        with np.errstate(all="ignore"), contextlib.suppress(NoMode, np.linalg.LinAlgError):
            mode = self._mode(np.asarray(z))
            value, grad, products = self._all.derivatives(mode.local.z, mode.tangents @ columns)
            return value, grad @ mode.tangents, mode.tangents.T @ products
        return np.nan, np.full(len(z), np.nan), np.full(columns.shape, np.nan)

    def half_smoothed(self, z: np.ndarray, moving: np.ndarray) -> np.ndarray:
        """z with these log sds where the rows say as much as the prior of a middling column."""
        z, scalar_of = z.copy(), self._problem.layout.scalar_of
        with np.errstate(all="ignore"), contextlib.suppress(NoMode, np.linalg.LinAlgError):
            for _ in range(_MOST_RESCALINGS):
                information = self._mode(z).hessian.diagonal()[self._is_u] - 1
                middling = [np.median(information[self._sd_of_u == k]) for k in scalar_of[moving]]
                z[moving] -= np.log(np.fmax(np.abs(middling), _LEAST_INFORMATION)) / 2
                if min(np.abs(middling), default=1.0) > _LEAST_INFORMATION:
                    return z
            # The rows say nothing of some curve at any sd, as in a level that has none of them.
            z[moving] *= np.abs(middling) > _LEAST_INFORMATION
        return z

    def doubts(self, z: np.ndarray) -> list[Finding]:
        """A remark if the curves' posterior at z is too far from normal to rely on."""
        smooths = self._problem.model.smooths
        scores = np.random.default_rng(0).standard_normal((_DRAWS, len(self._sd_of_u)))
        with np.errstate(all="ignore"), contextlib.suppress(NoMode, np.linalg.LinAlgError):
            gaps = self._curves.departures(self._mode(z), np.vstack([scores, -scores]))
            # Opposite draws cancel the skewness, which does not change the integral at first order.
            if np.median(np.abs(gaps[:_DRAWS] + gaps[_DRAWS:])) / 2 > _MOST_DEPARTURE:
                message = (
                    "Laplace's approximation is poor for the curves of "
                    f"{listing(smooth.latent for smooth in smooths)}, so their smoothness and "
                    "their bands may be far off. That is common where the outcomes of a whole "
                    "stretch are all 0 or all 1. Give a smaller k, or fix the sd."
                )
                return [Finding("quadrature", tuple(one.parameter for one in smooths), message)]
        return []

    def conditional(self, verdict: Verdict) -> Conditional:
        """What errors and tests need at the estimates. It is NaN if those do not determine it."""
        assert verdict.root is not None
        layout, is_u = self._problem.layout, self._is_u
        is_integrated = is_u | self._by_reml[self._scalar_of]
        order = np.argsort(is_u[is_integrated], kind="stable")
        size = len(self._is_u)
        root, hessian = np.full((len(order),) * 2, np.nan), np.full((size, size), np.nan)
        slopes, changes = np.zeros((is_u.sum(), layout.size)), np.zeros((0, *root.shape))

        with np.errstate(all="ignore"), contextlib.suppress(NoMode, np.linalg.LinAlgError):
            mode = self._mode(verdict.z)
            root, hessian, u = mode.root, mode.hessian, mode.local.z[is_u]
            # As in mgcv, a curve's error allows for those of coefficients, but not of variances.
            slopes = mode.tangents[is_u] * (~layout.is_log_scale & ~is_integrated[~is_u])
            if self._by_reml.any():
                # The degrees of freedom take the smooths' sds as known, as the errors do.
                uncertain = np.where(sd_coordinates(self._problem)[:, None], 0.0, verdict.root)
                inner = dataclasses.replace(
                    verdict,
                    z=mode.local.z,
                    root=self._joined(uncertain, 0.0),
                    equivalents=tuple(self._joined(z, u) for z in verdict.equivalents),
                )
                root, changes, _ = self._all.conditional(inner)
        return Conditional(root[order], changes, Curves(slopes, self._information(hessian)))

    def _information(self, hessian: np.ndarray) -> list[np.ndarray]:
        """Each smooth's part of the Hessian, less its prior's."""
        of_rows, model = hessian - np.diag(self._is_u), self._problem.model
        marks = (np.isin(self._scalar_of, model.scalars_of(smooth)) for smooth in model.smooths)
        return [of_rows[np.ix_(own, own)] for own in marks]
