"""Finite differences for the derivatives that a problem lacks, and the refusals where none do."""

import functools
from collections.abc import Callable

import jax
import numpy as np

from pmle.errors import ModelError
from pmle.models.log_joint.numeric import NumericData
from pmle.models.problem import Problem
from pmle.models.program import Program
from pmle.numerics.graphs import metering
from pmle.optimize.differences.base import Differences
from pmle.optimize.differences.gradients import GradientDifferences
from pmle.optimize.differences.values import ValueDifferences


def require_derivatives(problem: Problem) -> None:
    """Raise if the problem needs a derivative that neither JAX nor differences can give."""
    program, name = problem.program, problem.model.name
    if (modes := program.modes()).order == 0 and not problem.model.is_numeric:
        raise ModelError(
            f"{name} uses {modes.obstacle}, which JAX cannot differentiate. Give that a rule with "
            'jax.custom_jvp, or write the model as @pmle.log_joint(params, derivatives="numeric").'
        )
    if modes.order == 2:
        return
    if problem.is_restricted:
        what = "reml" if problem.binding.reml else "a smooth"
    elif problem.rows.integral is not None:
        what = "integrating out its latents"
    else:
        return
    if problem.model.is_numeric:
        raise ModelError(f"{what} needs exact derivatives, and {name} has {modes.obstacle}")
    raise ModelError(
        f"{name} uses {modes.obstacle}, of which JAX has only the first derivative, but {what} "
        "needs higher ones. Use a form that has forward mode: a jax.custom_jvp, or diffrax with "
        "adjoint=diffrax.ForwardMode()."
    )


def prior_at(program: Program, z: jax.Array) -> jax.Array:
    """The log-prior at the free coordinates z."""
    return program.log_prior(program.constrain(z))


def _numeric_loss(
    problem: Problem, rows: NumericData, budget: metering.Budget, z: np.ndarray
) -> float:
    program, params = problem.program, problem.params(z)
    total, calls = metering.in_python(lambda: rows.log_likelihood(params), budget.limit)
    budget.record(calls, loss := np.nan if total is None else -total)
    if not program.has_prior:
        return loss
    with jax.disable_jit(False):  # The steps of a user's optimiser turn it off.
        return loss - float(program.compiled(prior_at)(z))


def differences_for(
    problem: Problem,
    first_order: Callable[[np.ndarray], np.ndarray],
    budget: metering.Budget | None,
) -> Differences | None:
    """What stands in for JAX's derivatives, if anything must.

    `first_order` gives the loss and its gradient end to end, if the problem has a gradient.
    """
    rows, is_log_scale = problem.rows, problem.layout.is_log_scale
    if isinstance(rows, NumericData):
        assert budget is not None
        weights = rows.parts[0].weights
        mean = 1.0 if weights is None or not weights.any() else np.abs(weights[weights != 0]).mean()
        loss = functools.partial(_numeric_loss, problem, rows, budget)
        return ValueDifferences(loss, is_log_scale, min(float(mean), 1.0))
    return (
        GradientDifferences(first_order, is_log_scale)
        if problem.program.modes().order < 2
        else None
    )
