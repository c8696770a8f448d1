"""`pmle.fit_each`: one fit a group."""

import collections
import contextlib
import dataclasses
import os
import warnings
from typing import Any, Never

import numpy as np

from pmle.data.binding import Binding
from pmle.data.column import Column
from pmle.data.dataset import Dataset
from pmle.errors import DataError, FitWarning, ModelError, listing
from pmle.fitting import batch, grouping, remarks
from pmle.fitting.driver import Driver
from pmle.fitting.first_point import first_points
from pmle.fitting.fit import check_options, open_journal, solve
from pmle.fitting.fits import Fits
from pmle.fitting.grouping import Grouping, Stack
from pmle.fitting.journal import Journal
from pmle.fitting.large import LARGEST_DENSE
from pmle.fitting.mixtures import is_mixture
from pmle.fitting.objective import Objective
from pmle.fitting.options import NEWTON_STEPS, Options
from pmle.fitting.progress import Progress
from pmle.fitting.results import Results
from pmle.fitting.verdict import Finding
from pmle.models.hosts import Hosts
from pmle.models.log_joint import LogJoint
from pmle.models.model import Model
from pmle.models.story.binding import require_columns
from pmle.models.story.blocks import Blocks
from pmle.models.story.story import Story
from pmle.numerics.settings import in_threads, pmle_settings


def fit_each(
    model: Model,
    data: Any,
    by: Any,
    *,
    weights: Any = None,
    weighting: str | None = None,
    init: Any = None,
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
) -> Fits:
    """Fit the model to each group of rows, all at once. The options are those of `fit`.

    `by` is a column's name, an array of labels, or a list of names. All groups share the levels
    found in the whole data. A group that cannot be fitted has status "failed"; the others go on.

    A story's groups are padded into a few batches. A log_joint is never padded, so its groups
    batch by equal size and each size compiles. Groups that need several starts, another
    optimiser or sampling weights, or that prove irregular, are fitted one by one.

    `devices` share out each batch. If they span several processes, each passes its own whole
    groups and gets their fits, with the levels of all. A `checkpoint` records the groups that are
    fitted one by one; batches are quick, and are made again.
    """
    options, hosts = Options(optimizer, max_steps, starts, seed, batch_size), Hosts.of(devices)
    check_options(model, options, misplaced)
    binding = Binding(weights, weighting, missing)
    model, listed = model._afresh(), model.levels
    with pmle_settings(), Progress(progress, "groups") as bar:
        with hosts.together():
            groups = Grouping(whole := Dataset(data), by)
            count = len(groups.order)
            own_weights = binding.read_weights(whole, count, "row")
            table = model._without(whole, [*(groups.names or ()), *binding.columns])
            if hosts.several:
                model = _across_processes(model, table, groups, missing, hosts)
        if isinstance(model, Story):
            sketch, table = model._read(table)
            require_columns(sketch, table)
            for name in sketch.present:
                grouping.Subset(table, groups.order[:1], count)[name]
            read = [table[name] for name in sketch.present]
            model, layout = sketch.model, sketch.layout
            every = np.arange(len(groups.labels))
            ones = np.ones(count) if own_weights is None else own_weights
            stacks = grouping.story_stacks(sketch, table, ones, groups, every, missing == "drop")
        else:
            assert isinstance(model, LogJoint)
            model, read = model._resolved(
                table,
                grouping.Subset(table, groups.rows(int(groups.sizes.argmax())), count),
                missing,
            )
            layout, stacks = (
                model._layout(),
                grouping.log_joint_stacks(model, table, own_weights, groups),
            )
        results = Results(model, layout, whole, groups, binding)
        results.data = table  # under the names that the model reads
        labels = {own.name: own.labels or () for own in read if own.name not in listed}
        labels[", ".join(groups.names or ["by"])] = tuple(groups.labels)
        noted = [*remarks.about_labels(labels), *remarks.about_columns(read)]
        noted += [remarks.DOUBTFUL_WEIGHTS] * binding.is_doubtful(own_weights)
        journal = (
            None if checkpoint is None else _journal(checkpoint, results, table, groups, options)
        )
        first_points(layout, init, {})  # which refuses a bad init once, and not for each group
        if (
            optimizer is None
            and not (batch_size or binding.sampling)
            and (starts or 1) == 1
            and 0 < layout.size <= LARGEST_DENSE
        ):
            single = list(stacks)
            if starts is None:
                programs = {stack.program: stack for stack in single}
                mixtures = {own for own, stack in programs.items() if _mixes(stack, results)}
                single = [stack for stack in single if stack.program not in mixtures]
            _solve_stacks(single, init, max_steps, results, bar, hosts.devices)
        results.remarks = (*noted, *_about_constants(results))
        quiet, alone = Progress(show=False), Hosts(hosts.devices[:1])
        for group in np.flatnonzero(~results.regular).tolist():
            subset, own = results.data_of(group)
            try:
                bound = dataclasses.replace(model._bind(subset, own), hosts=alone)
                results.others[group] = solve(bound, init, options, quiet, subset, journal, noted)
            except (DataError, ModelError) as error:
                results.fail(group, str(error))
            bar.update(1)
        if journal is not None:
            journal.write()
        if model._traces.readings:
            model._freeze()
    fits = Fits(results)
    if not fits.converged.all():
        counts = collections.Counter(fits.status[~fits.converged].tolist())
        names = listing(repr(fits.groups[k]) for k in np.flatnonzero(~fits.converged))
        told = ", ".join(f"{count} {status}" for status, count in counts.items())
        warnings.warn(
            f"{counts.total()} of {len(fits)} groups did not converge ({told}): {names}",
            FitWarning,
            2,
        )
    return fits


def _journal(
    path: Any, results: Results, table: Dataset, groups: Grouping, options: Options
) -> Journal | None:
    """The checkpoint, recognised by the first group that can be fitted and by all the rows."""
    for group in range(len(results.regular)):
        subset, binding = results.data_of(group)
        with contextlib.suppress(DataError):
            bound = results.model._bind(subset, binding)
            columns = [table[own.name] for own in bound.columns() if own.name in table]
            return open_journal(path, bound, options, [*columns, Column("by", groups.order)])
    return None


def _across_processes(
    model: Model, table: Dataset, groups: Grouping, missing: str, hosts: Hosts
) -> Story:
    """The story with the levels of every process's rows."""
    if not isinstance(model, Story):
        raise ModelError("fitting across processes needs a story")
    story = Blocks(model, table, Binding(missing=missing), hosts).story
    counts = collections.Counter(label for own in hosts.share(groups.labels) for label in own)
    for label in (label for label, count in counts.items() if count > 1):
        raise DataError(f"the rows of the group {label!r} must all be in one process")
    return story


def _about_constants(results: Results) -> list[Finding]:
    """Any remark on the constants for the groups that were fitted in batches, by the first."""
    for group in np.flatnonzero(results.regular)[:1].tolist():
        bound = results.model._bind(*results.data_of(group))
        return list(remarks.about_constants(bound, results.verdict(group)))
    return []


def _mixes(stack: Stack, results: Results) -> bool:
    """Whether these groups need several starts each, judged by the first."""
    if not stack.program.may_mix:
        return stack.program.mixes
    subset, binding = results.data_of(stack.groups[0])
    return is_mixture(Driver(Objective(results.model._bind(subset, binding))))


def _solve_stacks(
    stacks: list[Stack],
    init: Any,
    max_steps: int | None,
    results: Results,
    bar: Progress,
    devices: tuple[Any, ...],
) -> None:
    def run(stack: Stack) -> None:
        block = batch.Block(stack.program, stack.parts, stack.count, shared=False, devices=devices)
        z, given = first_points(results.layout, init, stack.suggested, stack.count)
        if max_steps is None:
            z = block.settle(z, ~given & given.any(axis=1, keepdims=True))
        solved = block.solve(z, NEWTON_STEPS if max_steps is None else max_steps)
        bar.update(results.keep(stack.groups, solved, stack.n_obs))

    # The first stack of each shape compiles, which threads would do twice; devices need none.
    firsts = {(stack.program.shared, batch.shape_of(stack.parts)): stack for stack in stacks}
    in_turn = stacks if devices else list(firsts.values())
    for stack in in_turn:
        run(stack)
    done = set(map(id, in_turn))
    in_threads(run, [stack for stack in stacks if id(stack) not in done])
