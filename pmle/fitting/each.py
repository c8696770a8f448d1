"""`pmle.fit_each`: one fit a group."""

import collections
import warnings
from typing import Any

import jax
import numpy as np

from pmle.data.dataset import Dataset, read_weights
from pmle.errors import DataError, FitWarning, ModelError, listing
from pmle.fitting import batch, grouping
from pmle.fitting.driver import Driver
from pmle.fitting.fit import check_options, first_point, solve
from pmle.fitting.fits import Fits, Results
from pmle.fitting.grouping import Grouping, Stack
from pmle.fitting.large import LARGEST_DENSE
from pmle.fitting.mixtures import is_mixture
from pmle.fitting.objective import Objective, in_threads
from pmle.fitting.progress import Progress
from pmle.fitting.search import NEWTON_STEPS, Options
from pmle.models.log_joint import LogJoint
from pmle.models.model import Model
from pmle.models.story.binding import require_columns
from pmle.models.story.story import Story


def fit_each(
    model: Model,
    data: Any,
    by: Any,
    *,
    weights: Any = None,
    init: Any = None,
    optimizer: Any = None,
    max_steps: int | None = None,
    starts: int | None = None,
    seed: int = 0,
    missing: str = "error",
    progress: bool | None = None,
) -> Fits:
    """Fit the model to each group of rows, all at once. The options are those of `fit`.

    `by` is a column's name, an array of labels, or a list of names. All groups share the levels
    found in the whole data. A group that cannot be fitted has status "failed"; the others go on.

    A story's groups are padded into a few batches. A log_joint is never padded, so its groups
    batch by equal size and each size compiles. Groups that need several starts or another
    optimiser, or that prove irregular, are fitted one by one.
    """
    check_options(
        model, optimizer, missing, max_steps=(max_steps, 0), starts=(starts, 1), seed=(seed, 0)
    )
    with jax.enable_x64(), Progress(progress, "groups") as bar:
        table = Dataset(data)
        groups = Grouping(table, by)
        count = len(groups.order)
        own_weights = None if weights is None else read_weights(table, weights, count, "row")
        table = model._without(
            table, [*(groups.names or ()), *([weights] if isinstance(weights, str) else [])]
        )
        if isinstance(model, Story):
            sketch, table = model._read(table)
            require_columns(sketch, table)
            for name in sketch.present:
                grouping.Subset(table, groups.order[:1], count)[name]
            model, layout = sketch.resolve(model._with_axes(table), table), sketch.layout
            every = np.arange(len(groups.labels))
            ones = np.ones(count) if own_weights is None else own_weights
            stacks = grouping.story_stacks(sketch, table, ones, groups, every, missing == "drop")
        else:
            assert isinstance(model, LogJoint)
            model = model._resolved(
                table,
                grouping.Subset(table, groups.rows(int(groups.sizes.argmax())), count),
                missing,
            )
            layout, stacks = (
                model._layout(),
                grouping.log_joint_stacks(model, table, own_weights, groups),
            )
        results = Results(model, layout, table, own_weights, groups, missing)
        z, _ = first_point(layout, init, model._suggestion(table))
        if optimizer is None and (starts or 1) == 1 and 0 < layout.size <= LARGEST_DENSE:
            single = list(stacks)
            if starts is None:
                programs = {stack.program: stack for stack in single}
                mixtures = {own for own, stack in programs.items() if _mixes(stack, results)}
                single = [stack for stack in single if stack.program not in mixtures]
            steps = NEWTON_STEPS if max_steps is None else max_steps
            _solve_stacks(single, z, steps, results, bar)
        options, quiet = Options(optimizer, max_steps, starts, seed), Progress(show=False)
        for group in np.flatnonzero(~results.regular).tolist():
            subset, binding = results.data_of(group)
            try:
                results.others[group] = solve(
                    model._bind(subset, **binding), init, options, quiet, subset, binding
                )
            except (DataError, ModelError) as error:
                results.fail(group, str(error))
            bar.update(1)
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


def _mixes(stack: Stack, results: Results) -> bool:
    """Whether these groups need several starts each, judged by the first."""
    if not stack.program.may_mix:
        return stack.program.mixes
    subset, binding = results.data_of(stack.groups[0])
    return is_mixture(Driver(Objective(results.model._bind(subset, **binding))))


def _solve_stacks(
    stacks: list[Stack], z: np.ndarray, steps: int, results: Results, bar: Progress
) -> None:
    def run(stack: Stack) -> None:
        solved = batch.Block(stack.program, stack.parts, stack.count, shared=False).solve(z, steps)
        bar.update(results.keep(stack.groups, solved, stack.n_obs))

    # The first stack of each shape compiles, which threads would do twice.
    firsts = {(stack.program, batch.shape_of(stack.parts)): stack for stack in stacks}
    for stack in firsts.values():
        run(stack)
    done = set(map(id, firsts.values()))
    in_threads(run, [stack for stack in stacks if id(stack) not in done])
