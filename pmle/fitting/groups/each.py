"""`pmle.fit_each`: one fit a group."""

import collections
import contextlib
import os
import warnings
from collections.abc import Iterator, Sequence
from typing import Never

import jax
import numpy as np
import optax

from pmle.data.binding import Binding, reml_names
from pmle.data.column import Column
from pmle.data.dataset import Dataset
from pmle.errors import DataError, FitWarning, ModelError, listing
from pmle.fitting.evaluate.integrated import integrated_scalars
from pmle.fitting.evaluate.lacking import require_derivatives
from pmle.fitting.evaluate.objective import ModelObjective
from pmle.fitting.fit import check_options, fit_problem
from pmle.fitting.groups import grouping
from pmle.fitting.groups.fits import Fits
from pmle.fitting.groups.grouping import Grouping, Stack, Subset
from pmle.fitting.groups.results import Results
from pmle.fitting.many import batch, together
from pmle.fitting.remarks import inputs
from pmle.fitting.search.first_point import Init, first_points, given_values
from pmle.fitting.search.mixtures import is_mixture
from pmle.fitting.search.options import LARGEST_DENSE, NEWTON_STEPS, Options
from pmle.fitting.solve import ObjectiveOf
from pmle.fitting.storage.checkpoint import Checkpoint
from pmle.fitting.storage.subject import open_checkpoint
from pmle.models.definition import Definition
from pmle.models.hosts import Hosts
from pmle.models.log_joint.definition import LogJoint
from pmle.models.model import Model, definition_of, redefined
from pmle.models.problem import Problem
from pmle.models.story.bound.binding import learnt_trace, require_columns, require_whole_sequences
from pmle.models.story.definition import StoryDefinition
from pmle.models.story.stream.blocks import Blocks
from pmle.numerics.settings import in_threads, pmle_settings
from pmle.optimize.progress import Progress
from pmle.verdict.findings import Finding


def fit_each(
    model: Model,
    data: object,
    by: object,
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
) -> Fits:
    """Fit the model to each group of rows, all at once.

    A story's groups are padded into a few batches. A log_joint is never padded, so its groups
    batch by equal size and each size compiles. Small groups that need several starts or have
    random effects, or that prove irregular, each get the whole search of `fit`, and share its
    compiled calls. Those with another optimiser, `devices`, a checkpoint, `reml`, smooths or
    `latent` arrays are fitted one by one.

    Args:
        by: a column's name, an array of labels, or a list of names.
        devices: those that share out each batch. If they span several processes, each passes its
            own whole groups and gets their fits, with the levels of all.
        checkpoint: records the groups that are fitted one by one. Batches are made again.

    The other arguments are those of `fit`.

    Returns:
        `Fits`, whose groups all share the levels found in the whole data. A group that cannot be
        fitted has status "failed", and the others go on.

    >>> import pmle
    >>> data = {"site": ["a", "a", "b", "b"], "count": [1, 3, 5, 9]}
    >>> pmle.fit_each(pmle.iid(pmle.dist.Poisson), data, by="site").params["rate"].round(6)
    array([2., 7.])
    """
    options, hosts = Options(optimizer, max_steps, starts, seed, batch_size), Hosts.of(devices)
    check_options(model, options, misplaced)
    binding, definition = (
        Binding(weights, weighting, missing, reml_names(reml)),
        definition_of(model).for_new_fit().starting_from(given_values(init)),
    )
    with pmle_settings(), Progress(progress, "groups") as bar:
        with hosts.together():
            groups = Grouping(whole := Dataset(data), by)
            row_weights = binding.read_weights(whole, len(groups.order), "row")
            table = definition.without(whole, [*(groups.names or ()), *binding.columns])
            if hosts.several:
                by_row = Binding(row_weights, weighting, missing)
                definition = _across_processes(definition, table, groups, by_row, hosts)
        definition, table, columns, stacks = _read(definition, table, groups, row_weights, binding)
        results = Results(redefined(model, definition), whole, groups, binding)
        results.data = table  # under the names that the model reads
        levels = {c.name: c.labels or () for c in columns if c.name not in model.levels}
        levels[", ".join(groups.names or ["by"])] = tuple(groups.labels)
        noted = inputs.about_data(
            levels, columns, doubtful_weights=binding.is_doubtful(row_weights)
        )
        noted += inputs.about_priors(definition, binding)
        recorder = (
            None if checkpoint is None else _open(checkpoint, results, table, groups, options)
        )
        first_points(results.layout, init, {})  # which refuses a bad init once, not for each group
        with contextlib.suppress(DataError):
            require_derivatives(results.problem(0))
        restricted = integrated_scalars(results.layout, binding.reml) | results.layout.latent

        plain = optimizer is None and (starts or 1) == 1 and not (batch_size or binding.sampling)
        if plain and not restricted.any() and 0 < results.layout.size <= LARGEST_DENSE:
            batched = [stack for stack in stacks if stack.program.has_hessian]
            batched = batched if starts else _with_one_start(batched, results, init)
            _solve_stacks(batched, init, max_steps, results, bar, hosts.devices)
        results.remarks = (*noted, *inputs.about_formulas(definition))
        for group in np.flatnonzero(results.regular)[:1].tolist():
            results.remarks += (
                *inputs.about_constants(results.problem(group), results.verdict(group)),
            )
        _search_others(model, results, init, options, recorder, noted, bar, hosts)
        if recorder is not None:
            recorder.write()
        definition.freeze()
    fits = Fits(results)
    if not fits.converged.all():
        counts = collections.Counter(fits.status[~fits.converged].tolist())
        names = listing(repr(fits.groups[k]) for k in np.flatnonzero(~fits.converged))
        told = ", ".join(f"{count} {status}" for status, count in counts.items())
        message = f"{counts.total()} of {len(fits)} groups did not converge ({told}): {names}"
        warnings.warn(message, FitWarning, 2)
    return fits


def _search_others(
    model: Model,
    results: Results,
    init: Init,
    options: Options,
    recorder: Checkpoint | None,
    noted: Sequence[Finding],
    bar: Progress,
    hosts: Hosts,
) -> None:
    """Give each group that has no regular fit yet the whole search that `fit` makes."""
    problems: dict[int, Problem] = {}

    def search(group: int, objective_of: ObjectiveOf) -> None:
        problem = problems[group]
        rows, own = problem.rows.given, [*noted, *inputs.about_formulas(problem.model)]
        with _failing(results, group):
            results.others[group] = fit_problem(
                model, rows, problem, init, options, None, recorder, own, objective_of
            )
        bar.update(1)

    # A checkpoint records one search at a time, and a team takes only Newton steps.
    alone = recorder is not None or options.optimizer is not None or options.batch_size
    for group in np.flatnonzero(~results.regular).tolist():
        with _failing(results, group):
            problems[group] = results.own_problem(group).replace(hosts=Hosts(hosts.devices[:1]))
        if group not in problems:
            bar.update(1)
        elif alone or not together.suits(problems[group]):
            search(group, ModelObjective)
            del problems[group]
    together.run(problems, search)
    results.others = dict(sorted(results.others.items()))


@contextlib.contextmanager
def _failing(results: Results, group: int) -> Iterator[None]:
    """Record the group as failed if its data or its fit are refused."""
    try:
        yield
    except (DataError, ModelError) as error:
        results.fail(group, str(error))


def _read(
    model: Definition,
    table: Dataset,
    groups: Grouping,
    weights: np.ndarray | None,
    binding: Binding,
) -> tuple[Definition, Dataset, list[Column], Iterator[Stack]]:
    """The model with the whole data's levels, the data and columns as it reads them, and stacks."""
    count = len(groups.order)
    if isinstance(model, LogJoint):
        largest = Subset(table, groups.rows(int(groups.sizes.argmax())), count)
        model, columns = model.resolved(table, largest, weights, binding)
        return model, table, columns, grouping.log_joint_stacks(model, table, weights, groups)
    assert isinstance(model, StoryDefinition)
    trace, table = model.read(table)
    require_columns(trace, table)
    if trace.sequencing:
        require_whole_sequences(binding)
    for name in trace.present:
        Subset(table, groups.order[:1], count)[name]  # which refuses a column of another length
    trace = learnt_trace(trace, table, weights, binding)
    weights, every = np.ones(count) if weights is None else weights, np.arange(len(groups.labels))
    stacks = grouping.story_stacks(trace, table, weights, groups, every, binding.missing == "drop")
    return trace.model, table, [table[name] for name in trace.present], stacks


def _open(
    path: str | os.PathLike[str],
    results: Results,
    table: Dataset,
    groups: Grouping,
    options: Options,
) -> Checkpoint | None:
    """The checkpoint, recognised by the first group that can be fitted and by all the rows."""
    for group in range(len(groups.labels)):
        with contextlib.suppress(DataError):
            problem = results.problem(group)
            columns = [table[c.name] for c in problem.rows.columns() if c.name in table]
            return open_checkpoint(path, problem, options, [*columns, Column("by", groups.order)])
    return None


def _across_processes(
    model: Definition, table: Dataset, groups: Grouping, binding: Binding, hosts: Hosts
) -> StoryDefinition:
    """The story with the levels of every process's rows."""
    if not isinstance(model, StoryDefinition):
        raise ModelError("fitting across processes needs a story")
    story = Blocks(model, table, binding, hosts).story
    counts = collections.Counter(label for some in hosts.share(groups.labels) for label in some)
    for label in (label for label, count in counts.items() if count > 1):
        raise DataError(f"the rows of the group {label!r} must all be in one process")
    return story


def _with_one_start(stacks: list[Stack], results: Results, init: Init) -> list[Stack]:
    """The stacks whose groups need only one start each, as judged by one group of each program."""
    samples = {stack.program: stack.groups[0] for stack in stacks}
    is_given = first_points(results.layout, init, {})[1].all()
    searched = {
        program
        for program, group in samples.items()
        if program.mixes
        or not (is_given or program.is_linear())
        or (program.may_mix and is_mixture(results.problem(group)))
    }
    return [stack for stack in stacks if stack.program not in searched]


def _solve_stacks(
    stacks: list[Stack],
    init: Init,
    max_steps: int | None,
    results: Results,
    bar: Progress,
    devices: tuple[jax.Device, ...],
) -> None:
    def run(stack: Stack) -> None:
        used = len(stack.groups)
        block = batch.Block(
            stack.program, stack.parts, stack.count, shared=False, used=used, devices=devices
        )
        z, given = first_points(results.layout, init, stack.suggested, stack.count)
        if max_steps is None:
            z = block.settle(z, ~given & given.any(axis=1, keepdims=True))
        solved = block.solve(z, NEWTON_STEPS if max_steps is None else max_steps)
        bar.update(results.keep(stack.groups, solved, stack.n_obs))

    # One stack of each shape runs first, since threads would each compile it. Devices need none.
    firsts = {(stack.program.shared, batch.shape_of(stack.parts)): stack for stack in stacks}
    in_turn = stacks if devices else list(firsts.values())
    for stack in in_turn:
        run(stack)
    done = set(map(id, in_turn))
    in_threads(run, [stack for stack in stacks if id(stack) not in done])
