"""`pmle.fit`."""

import contextlib
import dataclasses
import os
import warnings
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from pmle.data.column import Column
from pmle.errors import FitWarning, ModelError
from pmle.fitting.driver import Driver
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
from pmle.params.layout import Layout

_NEAR_EDGE = 16.0


def fit(
    model: Model,
    data: Any,
    *,
    weights: Any = None,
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
) -> Fit:
    """Find the most likely parameters, their standard errors, and a verdict on the result.

    Args:
        model: made by `log_joint`, `story` or `iid`.
        data: a dict of columns, a pandas, Polars or Arrow table, or one bare array. A story
            streams a `pyarrow.dataset.Dataset` or memory-mapped arrays.
        weights: a column's name or an array. Weight 3 counts a row or term three times.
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
    check_options(model, options, missing)
    if batch_size and hosts.several:
        raise ModelError("batch_size works within one process: leave it out across several")
    with pmle_settings(), Progress(progress) as bar:
        bound = scattered.bind(model, data, weights, missing, hosts)
        journal = (
            None
            if checkpoint is None
            else open_journal(checkpoint, bound, options, bound.columns())
        )
        binding = {"weights": weights, "missing": missing}
        result = solve(bound, init, options, bar, data, binding, journal)
        if journal is not None:
            journal.write()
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
    if options.optimizer is not None and layout.size:
        numbers += Transformation(options.optimizer).signature(layout.size)
    cells = (own.values.data if own.sparse else own.values for own in columns)
    digest = sum(zlib.crc32(np.ascontiguousarray(own).data) for own in cells)
    return Journal(path, subject, np.array([*numbers, bound.n_obs, digest % 2**32]), bound.hosts)


def check_model(model: Any) -> None:
    """Refuse what is not a model."""
    if not isinstance(model, Model):
        raise ModelError(
            f"expected a model made by pmle.log_joint, pmle.story or pmle.iid, not {model!r}"
        )


def check_options(model: Any, options: Options, missing: str) -> None:
    """Refuse options of the wrong kind."""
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
    if missing not in ("error", "drop"):
        raise ModelError(f'missing must be "error" or "drop", not {missing!r}')
    for name, least in {"max_steps": 0, "starts": 1, "seed": 0, "batch_size": 1}.items():
        count = getattr(options, name)
        if count is not None and not (isinstance(count, int | np.integer) and count >= least):
            raise ModelError(f"{name} must be a whole number from {least}, not {count!r}")


def first_point(
    layout: Layout, init: Any, suggested: Mapping[str, Any]
) -> tuple[np.ndarray, np.ndarray]:
    """The coordinates that a search begins at, and which of them were given."""
    if isinstance(init, Fit):
        return _from_fit(layout, init)
    given = None if init is None else layout.assign(init, "init")
    if suggested:
        values = layout.assign(suggested, "init")
        with contextlib.suppress(ModelError):  # degenerate data suggest a value on an edge
            z, _ = layout.start(
                values if given is None else np.where(np.isnan(given), values, given)
            )
            return z, np.ones(len(z), bool)
    return layout.start(given)


def _from_fit(layout: Layout, earlier: Fit) -> tuple[np.ndarray, np.ndarray]:
    """Start at an earlier fit's values for the names in common, but just inside any edge."""
    old = earlier._layout
    inside = old.values(old.from_edge(earlier._verdict.z, _NEAR_EDGE))
    values = np.where(earlier._flagged & (earlier.status != "unfinished"), inside, earlier._values)
    known = dict(zip(old.names, values, strict=True))
    values = np.array([known.get(name, np.nan) for name in layout.names])
    if layout.count and np.isnan(values).all():
        raise ModelError("init is a fit that has no parameter in common with this model")
    for block in layout.blocks.values():
        # A value that was fixed on an edge says nothing about where to start once it is free.
        own = values[block.scalars]
        if ((own == layout.low[block.scalars]) | (own == layout.high[block.scalars]))[
            layout.free[block.scalars]
        ].any():
            own[:] = np.nan
    return layout.start(values)


def solve(
    bound: Bound,
    init: Any,
    options: Options,
    progress: Progress,
    data: Any,
    binding: Mapping[str, Any],
    journal: Journal | None = None,
) -> Fit:
    """Search a bound model and record the result."""
    newton, layout = isinstance(options.optimizer, TrustRegion), bound.layout
    if newton:
        options = dataclasses.replace(options, optimizer=None)
    z, given = first_point(layout, init, bound.model._suggestion(bound.data))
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
            z, given = layout.from_edge(verdict.z, _NEAR_EDGE), np.ones(len(z), bool)
            options = dataclasses.replace(options, starts=1)
    if verdict.status != "regular":
        _check_generic_point(objective, verdict.z)
    names = tuple(name for own in review.parameters for name in layout.blocks[own].names())
    doubts = (Finding("quadrature", names, doubt) for doubt in review.doubts)
    verdict = dataclasses.replace(verdict, findings=(*verdict.findings, *doubts))
    log_prior = objective.log_prior(verdict.z)
    trace = frozen(-np.concatenate([outcome.trace for outcome in outcomes]))
    return Fit(
        bound.model, data, -verdict.value - log_prior, log_prior, bound.n_obs, trace,
        outcomes[0].tried, outcomes[0].agreed, verdict, binding, bound, review.notes,
    )  # fmt: skip


def _check_generic_point(objective: Objective, z: np.ndarray) -> None:
    """Refuse data on an open end of a support, whose density is finite only at special values."""
    layout = objective.layout
    nearby = z + 1e-3 * np.where(layout.curved, 1.0, np.abs(z))
    if objective.value(nearby) == np.inf and objective.value(2 * z - nearby) == np.inf:
        objective.bound.explain(layout.tree(layout.values(nearby)), edges_only=True)
