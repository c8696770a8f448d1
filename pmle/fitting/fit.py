"""`pmle.fit`."""

import dataclasses
import inspect
import os
import warnings
from collections.abc import Iterable, Sequence
from typing import Never

import jax
import numpy as np
import optax

from pmle.data.binding import Binding, reml_names
from pmle.errors import FitWarning, MisplacedOption, ModelError, suggestion
from pmle.fitting.estimation import Computed, Estimation, frozen
from pmle.fitting.evaluate.lacking import require_derivatives
from pmle.fitting.evaluate.objective import ModelObjective
from pmle.fitting.record import Fit, estimation_of
from pmle.fitting.remarks import inputs, normalizers, roughness
from pmle.fitting.reml import solve_in_stages
from pmle.fitting.search.first_point import Init, first_points, given_values
from pmle.fitting.search.options import Options
from pmle.fitting.solve import ObjectiveOf
from pmle.fitting.storage.checkpoint import Checkpoint
from pmle.fitting.storage.subject import open_checkpoint, traced_step
from pmle.models.bind import bind
from pmle.models.hosts import Hosts
from pmle.models.model import Model, definition_of, redefined
from pmle.models.problem import Problem
from pmle.models.story.story import Story
from pmle.numerics.settings import pmle_settings
from pmle.optimize.progress import Progress
from pmle.verdict import sign
from pmle.verdict.findings import CONVERGED, STATUSES, Finding

_NEARBY = 1e-3
"""A relative move that takes the parameters off any special value."""
_MODEL_OPTIONS = {
    "quadrature": "@pmle.story(params, quadrature=9)",
    "levels": '@pmle.story(params, levels={"size": ["small", "large"]})',
    "log_prior": "@pmle.story(params, log_prior=f)",
    "expected_rows": '@pmle.story(params, expected_rows=lambda p: p["yield"])',
    "derivatives": '@pmle.log_joint(params, derivatives="numeric")',
    "fix": 'pmle.fit(model.fix({"slope": 0.0}), data)',
}
"""Options that belong to the model, each with an example."""


def fit(
    model: Model,
    data: object,
    *,
    weights: object = None,
    weighting: str | None = None,
    reml: str | Sequence[str] | None = None,
    init: Init = None,
    optimizer: optax.GradientTransformation | None = None,
    max_steps: int | None = None,
    starts: int | None = None,
    seed: int = 0,
    missing: str = "error",
    batch_size: int | None = None,
    devices: int | Sequence[jax.Device] | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    progress: bool | None = None,
    **misplaced: Never,
) -> Fit:
    """Find the most likely parameters, their standard errors, and a verdict on the result.

    Args:
        model: made by `log_joint`, `story`, `iid` or `regression`.
        data: a dict of columns, a pandas, Polars or Arrow table, or one bare array. A story
            streams a `pyarrow.dataset.Dataset` or memory-mapped arrays.
        weights: a column's name or an array, with one entry for each row or term.
        weighting: "frequency" counts a row of weight 3 three times. That is also the default, which
            remarks on weights that are not whole. "sampling" is for survey, inverse-probability and
            Monte Carlo weights, and gives sandwich errors.
        reml: a `linear`'s name, or real parameters, to integrate out under a flat prior. This
            removes the bias of the variances, and gives t and F tests.
        init: start values for any of the parameters, or an earlier `Fit`.
        optimizer: any optax transformation, which is given minus the whole log-joint. The default
            is `trust_region()`, or L-BFGS beyond 500 free parameters.
        max_steps: the most steps that one start may take.
        starts: how many starts to make, of which `init` is the first. By default a nonlinear model
            is searched for its best maximum, and a generalised linear or mixed one is climbed once.
        seed: sets the random starts. The same seed gives the same fit.
        missing: "drop" leaves out a story's rows that lack a covariate they need.
        batch_size: how many of a story's units make one update of the optimiser. A step is then
            one pass over the data, and the verdict is on all of them.
        devices: JAX devices, or a count of them, that share a story's units. If they belong to
            several processes, each passes its own rows and all get the same fit.
        checkpoint: a file that records the search. Given again, it resumes the fit.
        progress: whether to show a progress bar. By default, on long fits at a terminal.

    Returns:
        A `Fit`. One that has not converged warns with `FitWarning`. What cannot be fitted at all
        raises `DataError` or `ModelError`.

    >>> import pmle
    >>> result = pmle.fit(pmle.iid(pmle.dist.Poisson), [0, 1, 2], weights=[1, 1, 2])
    >>> print(result.status, result.params["rate"].round(6))
    regular 1.25
    """
    options, hosts = Options(optimizer, max_steps, starts, seed, batch_size), Hosts.of(devices)
    check_options(model, options, misplaced)
    binding = Binding(weights, weighting, missing, reml_names(reml))
    if batch_size and hosts.several:
        raise ModelError("batch_size works within one process: leave it out across several")
    with pmle_settings(), Progress(progress) as bar:
        definition = definition_of(model).for_new_fit().starting_from(given_values(init))
        require_derivatives(problem := bind(definition, data, binding, hosts))
        columns, recorder = problem.rows.columns(), None
        if checkpoint is not None:
            recorder = open_checkpoint(checkpoint, problem, options, columns)
        levels = problem.rows.groupings() | problem.model.levels
        found = {name: labels for name, labels in levels.items() if name not in model.levels}
        noted = inputs.about_data(found, columns, doubtful_weights=problem.doubtful_weights)
        noted += inputs.about_priors(problem.model, binding)
        noted += inputs.about_formulas(problem.model)
        result = fit_problem(model, data, problem, init, options, bar, recorder, noted)
        if recorder is not None:
            recorder.write()
        estimation_of(result).model.freeze()
        if hosts.several:
            # This takes all the processes, so it cannot wait until one of them saves the fit.
            estimation_of(result).effects(slopes=True)
    if not result.converged:
        failures = set(STATUSES) - set(CONVERGED)
        reasons = " ".join(found.message for found in result.findings if found.kind in failures)
        warnings.warn(f"{model.name} did not converge ({result.status}). {reasons}", FitWarning, 2)
    return result


def check_options(model: Model, options: Options, misplaced: Iterable[str]) -> None:
    """Refuse options of the wrong kind, and keywords that are not options of a fit."""
    for name in misplaced:
        if name in _MODEL_OPTIONS:
            raise MisplacedOption(
                f"{name}= belongs to the model, not to the fit: {_MODEL_OPTIONS[name]}"
            )
        known = list(inspect.signature(fit).parameters)[2:-1]
        raise TypeError(f"a fit has no option {name!r}. {suggestion(name, known)}")
    definition_of(model)  # This raises if it is not a model.
    optimizer = options.optimizer
    if options.batch_size is not None and not isinstance(model, Story):
        raise ModelError(
            "a log_joint always gets the whole data, so batch_size does not apply: write the model "
            "as a story"
        )
    if optimizer is not None and not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise ModelError(
            f"optimizer must be an optax transformation, such as optax.adam(0.1), not {optimizer!r}"
        )
    for name, least in {"max_steps": 0, "starts": 1, "seed": 0, "batch_size": 1}.items():
        count = getattr(options, name)
        if count is not None and not (isinstance(count, int | np.integer) and count >= least):
            raise ModelError(f"{name} must be a whole number from {least}, not {count!r}")


def fit_problem(
    model: Model,
    data: object,
    problem: Problem,
    init: Init,
    options: Options,
    progress: Progress | None,
    checkpoint: Checkpoint | None,
    noted: Iterable[Finding],
    objective_of: ObjectiveOf = ModelObjective,
) -> Fit:
    """Solve the problem that a model and data make, and record it with the remarks `noted`."""
    layout = problem.layout
    if not problem.program.traceable:
        # Sparse latents are integrated out over all the rows at once, which make the only batch.
        options = dataclasses.replace(options, batch_size=None)
    if options.stepper is not None and layout.size:
        traced_step(options.stepper, layout.size)  # which refuses an unsuitable optimiser at once
    (start,), (given,) = first_points(layout, init, problem.rows.start_values())
    problem.rows.check_early(problem.params(start))
    solution = solve_in_stages(problem, start, given, options, progress, checkpoint, objective_of)
    objective, verdict = solution.objective, solution.verdict
    problem, integral = objective.problem, objective.problem.rows.integral
    if verdict.status != "regular":
        _check_generic_point(objective, verdict.z)
        # Latents have no mode under the wrong sign, so that has been refused already.
        if problem.program.by_hand and not problem.model.latents and options.is_dense(layout.size):
            verdict = sign.checked(objective, start, verdict)
    verdict = roughness.checked(objective, verdict)
    verdict = verdict.with_findings([*noted, *inputs.about_constants(problem, verdict)])
    verdict = verdict.with_findings(normalizers.about_missed_peaks(problem, verdict))
    restricted = objective.restricted
    if layout.latent.any():
        problem = problem.with_modes(objective.values(verdict.z)[layout.latent])
    estimation = Estimation(
        problem.model,
        data,
        problem.binding,
        verdict,
        Computed(conditional=None if restricted is None else restricted.conditional(verdict)),
        solution.notes,
        has_effects=integral is not None and integral.has_effects,
        start_note=solution.start_note,
        solved=problem,
        group_counts=problem.rows.group_counts(),
        n_obs=problem.n_obs,
    )
    if verdict.root is not None:
        estimation.sandwich_factor()  # This needs the rows, and all the processes, as they are now.
    log_prior = objective.log_prior(verdict.z)
    return Fit(
        redefined(model, problem.model),
        data,
        -verdict.value - log_prior,
        log_prior,
        problem.n_obs,
        frozen(-np.array(solution.losses)),
        solution.tried,
        solution.agreed,
        estimation,
    )


def _check_generic_point(objective: ModelObjective, z: np.ndarray) -> None:
    """Refuse data on an open end of a support, whose density is finite only at special values."""
    move = _NEARBY * np.where(objective.layout.is_log_scale, 1.0, np.abs(z))
    if objective.value(z + move) == np.inf and objective.value(z - move) == np.inf:
        objective.problem.rows.explain(objective.problem.params(z + move), edges_only=True)
