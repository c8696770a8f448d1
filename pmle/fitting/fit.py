"""`pmle.fit`."""

import dataclasses
import inspect
import os
import warnings
import zlib
from collections.abc import Iterable, Mapping
from typing import Any, Never

import jax
import numpy as np
import optax

from pmle.data.binding import Binding
from pmle.data.column import Column
from pmle.errors import FitWarning, MisplacedOption, ModelError, suggestion
from pmle.fitting import remarks, sign
from pmle.fitting.driver import Driver
from pmle.fitting.first_point import NEAR_EDGE, first_points
from pmle.fitting.journal import Journal
from pmle.fitting.large import LARGEST_DENSE
from pmle.fitting.objective import Objective
from pmle.fitting.options import Options
from pmle.fitting.progress import Progress
from pmle.fitting.result import Fit, frozen
from pmle.fitting.search import Search
from pmle.fitting.steppers import Transformation
from pmle.fitting.verdict import CONVERGED, STATUSES, Finding
from pmle.models.bound import Bound
from pmle.models.hosts import Hosts
from pmle.models.model import Model
from pmle.models.story import scattered
from pmle.models.story.story import Story
from pmle.numerics.settings import pmle_settings
from pmle.numerics.trust_region import TrustRegion

_MODEL_OPTIONS = {
    "quadrature": "@pmle.story(params, quadrature=9)",
    "levels": '@pmle.story(params, levels={"size": ["small", "large"]})',
    "log_prior": "@pmle.story(params, log_prior=f)",
    "fix": 'pmle.fit(model.fix({"slope": 0.0}), data)',
}
"""Options that belong to the model, each with an example."""


def fit(
    model: Model,
    data: Any,
    *,
    weights: Any = None,
    weighting: str | None = None,
    init: Mapping[str, Any] | Fit | None = None,
    optimizer: Any = None,
    max_steps: int | None = None,
    starts: int | None = None,
    seed: int = 0,
    missing: str = "error",
    batch_size: int | None = None,
    devices: Any = None,
    checkpoint: str | os.PathLike[str] | None = None,
    progress: bool | None = None,
    **misplaced: Never,
) -> Fit:
    """Find the most likely parameters, their standard errors, and a verdict on the result.

    Args:
        model: made by `log_joint`, `story` or `iid`.
        data: a dict of columns, a pandas, Polars or Arrow table, or one bare array. A story
            streams a `pyarrow.dataset.Dataset` or memory-mapped arrays.
        weights: a column's name or an array, with one entry for each row or term.
        weighting: "frequency" counts a row of weight 3 three times. That is also the default, which
            remarks on weights that are not whole. "sampling" is for survey, inverse-probability and
            Monte Carlo weights, and gives sandwich errors.
        init: start values for any of the parameters, or an earlier `Fit`.
        optimizer: any optax transformation, which is given minus the whole log-joint. The default
            is `trust_region()`, or L-BFGS beyond 500 free parameters.
        max_steps: the most steps that one start may take.
        starts: how many starts to make. By default one, and more for mixtures or after a bad end.
        seed: sets the random starts. The same seed gives the same fit.
        missing: "drop" leaves out a story's rows that lack a covariate they need.
        batch_size: how many of a story's units make one update of the optimiser. A step is then
            one pass over the data, and the verdict is on all of them.
        devices: JAX devices, or a count of them, that share a story's units. If they belong to
            several processes, each passes its own rows and all get the same fit.
        checkpoint: a file that records the search. Given again, it resumes the fit.
        progress: whether to show a progress bar. By default, on long fits at a terminal.

    A fit that has not converged warns with `FitWarning`. What cannot be fitted at all raises
    `DataError` or `ModelError`.
    """
    options, hosts = Options(optimizer, max_steps, starts, seed, batch_size), Hosts.of(devices)
    check_options(model, options, misplaced)
    binding = Binding(weights, weighting, missing)
    if batch_size and hosts.several:
        raise ModelError("batch_size works within one process: leave it out across several")
    with pmle_settings(), Progress(progress) as bar:
        bound = scattered.bind(model._afresh(), data, binding, hosts)
        journal = (
            None
            if checkpoint is None
            else open_journal(checkpoint, bound, options, bound.columns())
        )
        found = {n: own for n, own in bound.labels().items() if n not in model.levels}
        noted = [*remarks.about_labels(found), *remarks.about_columns(bound.columns())]
        noted += [remarks.DOUBTFUL_WEIGHTS] * bound.doubtful_weights
        result = solve(bound, init, options, bar, data, journal, noted)
        if journal is not None:
            journal.write()
        result.model._freeze()
        if hosts.several:
            result._effects  # noqa: B018 - which takes all the processes, so it cannot wait
    if not result.converged:
        reasons = " ".join(found.message for found in result.findings if found.kind in STATUSES[3:])
        warnings.warn(f"{model.name} did not converge ({result.status}). {reasons}", FitWarning, 2)
    return result


def open_journal(path: Any, bound: Bound, options: Options, columns: Iterable[Column]) -> Journal:
    """The checkpoint of this model, these columns of data and these options."""
    layout = bound.layout
    subject = {
        "parameters": list(layout.blocks),
        "optimizer": type(options.stepper).__name__,
        **{name: getattr(options, name) for name in ("starts", "seed", "batch_size")},
    }
    objective, move = Objective(bound), np.cos(np.arange(layout.size))
    points = [layout.start()[0] + length * move for length in (1e-3, 0.3, -3.0)]
    numbers = [*map(objective.value, points), *map(objective.log_prior, points)]
    graphs = {}
    if options.optimizer is not None and layout.size:
        stepper = Transformation(options.optimizer)
        libraries = f"jax {jax.__version__}, optax {optax.__version__}"
        graphs[libraries] = stepper.traced(layout.size).fingerprint.hexdigest()
        numbers += stepper.signature(layout.size)
    cells = (own.values.data if own.sparse else own.values for own in columns)
    digest = sum(zlib.crc32(np.ascontiguousarray(own).data) for own in cells)
    return Journal(
        path, subject, np.array([*numbers, bound.n_obs, digest % 2**32]), graphs, bound.hosts
    )


def check_model(model: Any) -> None:
    """Refuse what is not a model."""
    if not isinstance(model, Model):
        raise ModelError(
            f"expected a model made by pmle.log_joint, pmle.story or pmle.iid, not {model!r}"
        )


def check_options(model: Any, options: Options, misplaced: Iterable[str]) -> None:
    """Refuse options of the wrong kind, and keywords that are not options of a fit."""
    for name in misplaced:
        if name in _MODEL_OPTIONS:
            raise MisplacedOption(
                f"{name}= belongs to the model, not to the fit: {_MODEL_OPTIONS[name]}"
            )
        known = list(inspect.signature(fit).parameters)[2:-1]
        raise TypeError(f"a fit has no option {name!r}. {suggestion(name, known)}")
    check_model(model)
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


def solve(
    bound: Bound,
    init: Any,
    options: Options,
    progress: Progress,
    data: Any,
    journal: Journal | None = None,
    noted: Iterable[Finding] = (),
) -> Fit:
    """Search a bound model and record the result, with the remarks already `noted`."""
    newton, layout = isinstance(options.optimizer, TrustRegion), bound.layout
    if newton:
        options = dataclasses.replace(options, optimizer=None)
    if options.stepper is not None and layout.size:
        options.stepper.traced(layout.size)
    (z,), (given,) = first_points(layout, init, bound.suggestion())
    bound.check_early(layout.tree(layout.values(first := z)))
    dense, outcomes = newton or layout.size <= LARGEST_DENSE, []
    points = bound.first_points(layout.tree(layout.values(z)))
    while points:
        objective = Objective(bound := bound.with_points(points))
        search = Search(Driver(objective, progress, journal), options)
        outcomes.append(search.run(z, given, dense=dense))
        verdict = outcomes[-1].verdict
        review = bound.review(layout.tree(layout.values(verdict.z)))
        points = review.more_points
        if verdict.status in CONVERGED:
            z, given = layout.from_edge(verdict.z, NEAR_EDGE), np.ones(len(z), bool)
            options = dataclasses.replace(options, starts=1)
    if verdict.status != "regular":
        _check_generic_point(objective, verdict.z)
        verdict = sign.checked(objective, first, verdict) if dense else verdict
    names = tuple(name for own in review.parameters for name in layout.blocks[own].names())
    doubts = (Finding("quadrature", names, doubt) for doubt in review.doubts)
    noted = [*noted, *remarks.about_constants(bound, verdict)]
    verdict = dataclasses.replace(verdict, findings=(*verdict.findings, *doubts, *noted))
    log_prior = objective.log_prior(verdict.z)
    trace = frozen(-np.concatenate([outcome.trace for outcome in outcomes]))
    result = Fit(
        bound.model, data, -verdict.value - log_prior, log_prior, bound.n_obs, trace,
        outcomes[0].tried, outcomes[0].agreed, verdict, bound.binding, bound, review.notes,
    )  # fmt: skip
    if verdict.root is not None:
        result._score_root  # noqa: B018 - which needs the rows, and all the processes, as they are now
    return result


def _check_generic_point(objective: Objective, z: np.ndarray) -> None:
    """Refuse data on an open end of a support, whose density is finite only at special values."""
    layout = objective.layout
    nearby = z + 1e-3 * np.where(layout.curved, 1.0, np.abs(z))
    if objective.value(nearby) == np.inf and objective.value(2 * z - nearby) == np.inf:
        objective.bound.explain(layout.tree(layout.values(nearby)), edges_only=True)
