"""`Fit.log_density`: the log-joint as a JAX function of the free coordinates."""

import dataclasses
import itertools
import threading
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from pmle.errors import FitWarning, ModelError, listing
from pmle.fitting.estimation import Estimation, frozen
from pmle.fitting.evaluate.losses import ModelLoss, Summands
from pmle.fitting.evaluate.objective import ModelObjective
from pmle.models.hosts import Hosts
from pmle.models.problem import Problem
from pmle.numerics.arrays import ArrayT, Params, namespace
from pmle.numerics.compiling import call_host, guarded
from pmle.numerics.settings import pmle_settings, require_x64
from pmle.optimize.objective import Function, with_gradient
from pmle.params.modules import restored

Arrays = tuple[Array, ...]


class LogDensity:
    """A model's log-joint on its data. Call it with a vector z of unconstrained coordinates."""

    names: list[str]
    """For each coordinate, the parameter that it mainly moves. It may be that one's log, say."""
    mode: np.ndarray
    """The fit's estimates as coordinates. One on the edge of its range is moved just inside."""

    def __init__(self, estimation: Estimation, *, jacobian: bool) -> None:
        require_x64("log_density")
        problem = _plain_problem(estimation)
        self._estimation, self._layout = estimation, problem.layout
        self.names = [self._layout.names[k] for k in self._layout.scalar_of]
        self._lacks_error = estimation.flagged[self._layout.scalar_of]
        with pmle_settings():
            in_jax = problem.program.traceable and not (
                problem.is_smoothed or problem.rows.streamed
            )
            loss = _in_jax(problem) if in_jax else _on_host(ModelObjective(problem))
            regular = estimation.verdict.status == "regular"
            self.mode = frozen(
                np.array(estimation.verdict.z if regular else estimation.inner_point)
            )
        self._density = jax.jit(
            lambda z: (problem.layout.log_jacobian(z) if jacobian else 0.0) - loss(z)
        )
        if self._lacks_error.any():
            lacking = listing(itertools.compress(self.names, self._lacks_error))
            warnings.warn(
                f"The fit is {estimation.verdict.status}, and has no error for {lacking}, so .cov "
                "holds a variance of 1 there. Let the sampler adapt, and make sure that the priors "
                "give a proper posterior.",
                FitWarning,
                stacklevel=3,
            )

    def __repr__(self) -> str:
        return f"<log-density of {self._estimation.model.name}({listing(self.names)})>"

    def __call__(self, z: ArrayLike) -> Array:
        require_x64("log_density")
        point = self._checked(jnp.asarray(z, float))
        if point.ndim > 1:
            raise ModelError(f"z is one vector, not of shape {point.shape}: use jax.vmap(density)")
        with pmle_settings():
            return self._density(point)

    def _checked(self, z: ArrayT) -> ArrayT:
        if z.shape[-1:] != self.mode.shape:
            raise ModelError(
                f"z must have {len(self.names)} coordinates ({listing(self.names)}) on its last "
                f"axis, but its shape is {z.shape}"
            )
        return z

    @property
    def cov(self) -> np.ndarray:
        """The covariance of the coordinates, which suits a sampler as its inverse mass matrix."""
        root = self._estimation.error_root()
        lacking = self._lacks_error | np.isnan(root).any(axis=1)
        root = np.where(lacking[:, None], 0.0, root)
        return root @ root.T + np.diag(lacking)

    def params(self, z: ArrayLike) -> Params:
        """The parameters at z, nested as in `fit.params`. Leading axes, such as draws, are kept."""
        with pmle_settings():
            values = self._layout.values(self._checked(namespace(z).asarray(z, float)))
            return restored(self._layout.shown(values))


def _plain_problem(estimation: Estimation) -> Problem:
    """The fit's problem on one device, and without REML, whose parameters are sampled too."""
    if estimation.verdict.status == "failed":
        raise ModelError(f"this fit failed: {estimation.verdict.findings[0].message}")
    if estimation.binding.sampling:
        raise ModelError(
            'log_density needs a true likelihood, and a fit with weighting="sampling" has none'
        )
    problem = estimation.problem()
    if problem.hosts.several:
        raise ModelError("log_density needs all the rows in one process, and this fit has several")
    return problem.replace(binding=dataclasses.replace(problem.binding, reml=()), hosts=Hosts())


def _in_jax(problem: Problem) -> Function:
    """The loss as JAX code. Its gradient is added up chunk by chunk, as in a fit."""
    loss = ModelLoss(problem.program, Summands(problem.rows.parts))
    return with_gradient(pmle_settings()(guarded(loss.derivatives)), guarded(loss.value))


def _on_host(objective: ModelObjective) -> Function:
    """The loss by way of a host callback, which also gives its first two derivatives."""
    size, lock = objective.size, threading.Lock()

    def evaluate(z: Array, basis: np.ndarray | None) -> Arrays:
        shapes = [(), (size,)] + [(size, size)] * (basis is not None)

        def on_host(z: Array) -> list[np.ndarray]:
            # The objective starts each search for the latents' mode from the last one.
            with lock, pmle_settings():
                if not np.isfinite(z).all():
                    return [np.full(shape, np.nan) for shape in shapes]
                return list(map(np.asarray, objective.derivatives(np.array(z), basis)))

        types = [jax.ShapeDtypeStruct(shape, float) for shape in shapes]
        return tuple(call_host(on_host, types, z))

    @jax.custom_jvp
    def value_and_grad(z: Array) -> Arrays:
        return evaluate(z, None)

    @value_and_grad.defjvp
    def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Arrays, Arrays]:
        value, grad, hessian = evaluate(primals[0], np.eye(size))
        return (value, grad), (grad @ tangents[0], hessian @ tangents[0])

    return with_gradient(value_and_grad)
