"""The rows of a story, when they are streamed from disk or held by several processes.

Each block of rows is bound like any other data, and the objective is the sum over the blocks. Work
that needs only a rough idea of the rows, such as choosing a start, uses a small random *preview*
that is the same in every process.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NoReturn, Self, TypeVar

import numpy as np

from pmle.data.column import Column
from pmle.data.labels import Label
from pmle.errors import EmptyError, ModelError
from pmle.models.definition import Labels
from pmle.models.hosts import Hosts
from pmle.models.problem import LEAST_SAVING, Integral, Problem, Review, RowSource
from pmle.models.program import Program
from pmle.models.story.integral.effects import Effects, combined
from pmle.models.story.stream.blocks import Block, Blocks, merged, unsorted_error
from pmle.numerics.arrays import Params

_PREVIEW_ROWS = 2000
"""The rows in the preview, over all processes. They are sent to every process, so they are few."""
_SAMPLE_ROWS = 32768
"""It binds this process's blocks, given the quadrature points to use if the user chose none."""

Binder = Callable[[int], Iterable[Problem]]
"""It binds this process's blocks with this many quadrature points, unless the user set those."""
Answer = TypeVar("Answer")


@dataclass(frozen=True, eq=False)
class _BlockIntegral:
    """The `Integral` over all blocks in all processes."""

    preview: Integral
    binder: Binder
    hosts: Hosts

    def _ask(self, points: int, question: Callable[[Integral, int], Answer]) -> list[Answer]:
        """The answers of all blocks. The question also gets the points that its block uses."""
        local = [
            question(block.rows.integral, block.program.points)
            for block in self.binder(points)
            if block.rows.integral is not None
        ]
        return [answer for answers in self.hosts.share(local) for answer in answers]

    @property
    def has_effects(self) -> bool:
        return self.preview.has_effects

    def program(self, points: int) -> Program:
        return self.preview.program(points)

    def first_points(self, params: Params) -> int:
        return self.preview.first_points(params)

    def is_kinked(self, params: Params) -> bool:
        return self.preview.is_kinked(params)

    def has_constant_outcomes(self) -> bool:
        return all(self._ask(1, lambda block, _: block.has_constant_outcomes()))

    def is_rough(self, params: Params, points: int) -> bool:
        return any(self._ask(points, lambda block, used: block.is_rough(params, used)))

    def review(self, params: Params, points: int, spread: np.ndarray | None = None) -> Review:
        reviews = self._ask(points, lambda block, used: block.review(params, used))
        worst = max(reviews, key=lambda review: (max(review.points, points), len(review.doubts)))
        first, *rest = worst.notes
        return worst._replace(notes=(f"{first}, in one of {len(reviews):,} blocks of rows", *rest))

    def effects(self, params: Params, *, slopes: bool = False) -> Effects:
        return combined(self._ask(1, lambda block, _: block.effects(params, slopes=slopes)))


@dataclass(frozen=True, eq=False, kw_only=True)
class StreamedRows(RowSource):
    """Rows that come in blocks. `data` holds only the preview's."""

    binder: Binder
    preview: Problem
    hosts: Hosts
    row_count: int
    cell_count: int
    sample: Binder | None
    """A random subsample that is weighted up to the whole, if there are enough rows."""
    groups: dict[str, Labels]
    streamed = True

    def blocks(self, problem: Problem) -> Iterable[Problem]:
        return self.binder(problem.program.points)

    def in_memory(self, problem: Problem) -> Problem:
        return self.preview.with_points(problem.program.points)

    def require_in_memory(self) -> NoReturn:
        raise ModelError(
            "this needs all the rows in one process's memory, but they are streamed from disk or "
            "spread over processes. Wald and profile intervals do not."
        )

    def subsample(self, count: int, rng: np.random.Generator) -> Self | None:
        if self.sample is None:
            return None
        return dataclasses.replace(
            self,
            binder=self.sample,
            integral=_integral(self.preview, self.sample, self.hosts),
            cell_count=self.cell_count * _SAMPLE_ROWS // self.row_count,
            sample=None,
        )

    def sketch(self, problem: Problem, count: int, seed: int, at: Params | None) -> Problem:
        return self.preview.rows.sketch(self.preview, count, seed, at)

    def count_rows(self) -> int:
        return self.row_count

    def count_cells(self) -> int:
        return self.cell_count

    def groupings(self) -> dict[str, Labels]:
        return self.groups

    def start_values(self) -> dict[str, np.ndarray]:
        return self.preview.rows.start_values()

    def check_early(self, params: Params) -> None:
        self.preview.rows.check_early(params)

    def outcomes(self) -> list[Column]:
        return self.preview.rows.outcomes()

    def censoring(self) -> list[Column]:
        return self.preview.rows.censoring()

    def columns(self) -> list[Column]:
        return self.preview.rows.columns()

    def units(self) -> NoReturn:
        self.require_in_memory()

    def terms(self, params: Params, points: int) -> NoReturn:
        self.require_in_memory()

    def explain(self, params: Params, *, edges_only: bool = False) -> None:
        with self.hosts.together():
            for block in self.binder(1):
                block.rows.explain(params, edges_only=edges_only)


def _integral(preview: Problem, binder: Binder, hosts: Hosts) -> Integral | None:
    integral = preview.rows.integral
    return None if integral is None else _BlockIntegral(integral, binder, hosts)


def _binder(blocks: Blocks, read: Callable[[], Iterable[Block]], *, keep: bool) -> Binder:
    """A `Binder` for the blocks that `read` gives. With `keep`, they stay in memory once bound."""

    def each(points: int) -> Iterable[Problem]:
        story, local = blocks.story.replace(points=points), Hosts(blocks.hosts.devices)
        problems = (blocks.bind(story, block) for block in read())
        return (problem.replace(hosts=local) for problem in problems if problem is not None)

    return functools.lru_cache(1)(lambda points: list(each(points))) if keep else each


def bind_streamed(blocks: Blocks) -> Problem:
    """Check every block once, and on the way take a preview and a subsample of the rows."""
    hosts, story, rng = blocks.hosts, blocks.story, np.random.default_rng(0)
    total = sum(hosts.share(blocks.count))
    # Each process contributes to both in proportion to its rows, rounded up.
    shares = (-(-size * blocks.count // total) for size in (_PREVIEW_ROWS, _SAMPLE_ROWS))
    chosen = [np.sort(rng.choice(blocks.count, min(n, blocks.count), False)) for n in shares]
    for_preview: list[Block] = []
    for_sample: list[Block] = []
    labels: dict[str, list[Label]] = {per: [] for per in blocks.group_columns}
    n_obs, cells, start, doubtful = 0.0, 0, 0, False
    with hosts.together():
        for block in blocks.read():
            end = start + block.count
            for picked, rows in zip((for_preview, for_sample), chosen, strict=True):
                picked.append(blocks.some_rows(block, rows[(rows >= start) & (rows < end)] - start))
            start = end
            if (problem := blocks.bind(story, block)) is not None:
                n_obs, cells = n_obs + problem.n_obs, cells + problem.rows.count_cells()
                doubtful |= problem.doubtful_weights
                for per, seen in labels.items():
                    column = problem.rows.data[per]
                    seen += [column.levels[k] for k in np.unique(column.groups())]
    counts, sizes, doubts, previews, groups = zip(
        *hosts.share((n_obs, cells, doubtful, merged(for_preview), labels)), strict=True
    )
    all_labels = {
        per: tuple(x for process in groups for x in process[per]) for per in blocks.group_columns
    }
    # A label that is listed twice belongs to a group that lies in two blocks.
    for per, listed in all_labels.items():
        for label in (label for label, times in collections.Counter(listed).items() if times > 1):
            raise unsorted_error(per, f"that of {label!r}")
    some = merged(previews)
    if story.expected_rows is not None:  # The preview must suggest the number of rows too.
        some = some.scaled(total / some.count)
    if (preview := blocks.bind(story, some)) is None:
        raise EmptyError(f"the data are empty, or nearly: {story.name} finds no row that counts")
    sample = None
    if total >= LEAST_SAVING * _SAMPLE_ROWS and not blocks.group_columns:
        weighted = merged(for_sample).scaled(blocks.count / len(chosen[1]))
        sample = _binder(blocks, lambda: [weighted], keep=True)
    binder = _binder(blocks, blocks.read, keep=blocks.source is None)
    source = StreamedRows(
        data=preview.rows.data,
        given=blocks.whole,
        parts=(),
        integral=_integral(preview, binder, hosts),
        binder=binder,
        preview=preview,
        hosts=hosts,
        row_count=total,
        cell_count=sum(sizes),
        sample=sample,
        groups=all_labels,
    )
    whole = Problem(story, preview.program, source, sum(counts), blocks.binding, any(doubts), hosts)
    return whole.with_points(story.quadrature or story.points)
