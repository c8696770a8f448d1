"""A story joined to rows that are not all at hand: streamed from disk, or held by other processes.

Each block of rows is bound as any data are, and the objective is the sum over the blocks.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from pmle.data.binding import Binding
from pmle.data.checksums import Checksums
from pmle.data.column import Column
from pmle.data.dataset import as_dataset
from pmle.data.stream import on_disk
from pmle.errors import EmptyError, ModelError
from pmle.models.bound import Bound, Review
from pmle.models.hosts import Hosts
from pmle.models.story.blocks import Block, Blocks, merged, scaled, taken, unsorted_error
from pmle.models.story.bounds import StoryBound
from pmle.models.story.integral.effects import Effects, combined
from pmle.models.story.story import Story

_GLIMPSE = 2000
_SAMPLE = 32768

Binder = Callable[[Story], Iterable[StoryBound]]


@dataclass(frozen=True, eq=False)
class Scattered(Bound):
    """`data` and `program` are those of a glimpse of the rows, the same in every process."""

    binder: Binder
    glimpse: StoryBound
    row_count: int
    cell_count: int
    sample: Binder | None
    groups: dict[str, tuple[Any, ...]]
    """The labels of each grouping that shares a latent."""
    scattered = True

    def blocks(self) -> Iterable[StoryBound]:
        return self.binder(self.model)

    def at_hand(self) -> StoryBound:
        return self.glimpse

    def labels(self) -> dict[Any, tuple[Any, ...]]:
        return self.groups | super().labels()

    def suggestion(self) -> dict[str, np.ndarray]:
        return self.glimpse.suggestion()

    def check_early(self, params: Any) -> None:
        self.glimpse.check_early(params)

    def count_cells(self) -> int:
        return self.cell_count

    def count_rows(self) -> int:
        return self.row_count

    def subsample(self, count: int, rng: np.random.Generator) -> Bound | None:
        if self.sample is None:
            return None
        cells = self.cell_count * _SAMPLE // self.row_count
        return dataclasses.replace(self, binder=self.sample, cell_count=cells, sample=None)

    def with_points(self, points: int) -> Bound:
        glimpse: Any = self.glimpse.with_points(points)
        return dataclasses.replace(
            self, model=glimpse.model, program=glimpse.program, glimpse=glimpse
        )

    def first_points(self, params: Any) -> int:
        return self.glimpse.first_points(params)

    def is_rough(self, params: Any) -> bool:
        return any(self.hosts.share(any(block.is_rough(params) for block in self.blocks())))

    def is_kinked(self, params: Any) -> bool:
        return self.glimpse.is_kinked(params)

    def review(self, params: Any) -> Review:
        if not self.glimpse.rows.cells.plan.held:
            return Review()
        local = [block.review(params) for block in self.blocks()]
        reviews = [own for some in self.hosts.share(local) for own in some]
        worst = max(reviews, key=lambda own: (own.more_points, len(own.doubts)))
        said = f", in one of {len(reviews):,} blocks of rows"
        return worst._replace(notes=tuple(n + said * (k == 0) for k, n in enumerate(worst.notes)))

    def effects(self, params: Any) -> Effects | None:
        if not self.glimpse.rows.cells.groups:
            return None
        local = [block.effects(params) for block in self.blocks()]
        return combined([own for some in self.hosts.share(local) for own in some])

    def columns(self) -> list[Column]:
        return self.glimpse.columns()

    def outcomes(self) -> list[Column]:
        return self.glimpse.outcomes()

    def explain(self, params: Any, *, edges_only: bool = False) -> None:
        with self.hosts.together():
            for block in self.blocks():
                block.explain(params, edges_only=edges_only)

    def require_at_hand(self) -> NoReturn:
        raise ModelError(
            "this needs all the rows in one process's memory, but they are streamed from disk or "
            "spread over processes. Wald and profile intervals do not."
        )

    def units(self) -> NoReturn:
        self.require_at_hand()

    def terms(self, params: Any) -> NoReturn:
        self.require_at_hand()


def bind(model: Any, data: Any, binding: Binding, hosts: Hosts) -> Bound:
    """Join a model to data of any kind, on these devices."""
    if not isinstance(model, Story):
        if hosts.several or len(hosts.devices) > 1:
            raise ModelError(
                "a log_joint always gets the whole data, so it cannot be spread over devices: "
                "write the model as a story, or give one device"
            )
    elif hosts.several or on_disk(data):
        with hosts.together():
            blocks = Blocks(model, data, binding, hosts)
        if hosts.several or blocks.source is not None:
            return _scatter(blocks)
        data = blocks.whole
    bound = model._bind(table := as_dataset(data), binding)
    return dataclasses.replace(bound, hosts=hosts, checksums=Checksums(table))


def _binder(blocks: Blocks, read: Callable[[], Iterable[Block]], *, keep: bool) -> Binder:
    def each(story: Story) -> Iterable[StoryBound]:
        bounds = (blocks.bind(story, block) for block in read())
        local = Hosts(blocks.hosts.devices)
        return (dataclasses.replace(own, hosts=local) for own in bounds if own is not None)

    return functools.lru_cache(1)(lambda story: list(each(story))) if keep else each


def _scatter(blocks: Blocks) -> Scattered:
    """Check every block once, and on the way take a glimpse and a sample of the rows."""
    hosts, story, rng = blocks.hosts, blocks.story, np.random.default_rng(0)
    total = sum(hosts.share(blocks.count))
    chosen = [
        np.sort(
            rng.choice(blocks.count, min(-(-size * blocks.count // total), blocks.count), False)
        )
        for size in (_GLIMPSE, _SAMPLE)
    ]
    picks: list[list[Block]] = [[], []]
    labels: dict[str, list[Any]] = {per: [] for per in blocks.pers}
    n_obs, cells, start, doubtful = 0.0, 0, 0, False
    with hosts.together():
        for block in blocks.read():
            end = start + block[blocks.names[0]].values.shape[0]
            for own, rows in zip(picks, chosen, strict=True):
                own.append(taken(block, rows[(rows >= start) & (rows < end)] - start))
            start = end
            if (bound := blocks.bind(story, block)) is not None:
                n_obs, cells = n_obs + bound.n_obs, cells + bound.count_cells()
                doubtful |= bound.doubtful_weights
                for per, own in labels.items():
                    own += [bound.data[per].levels[k] for k in np.unique(bound.data[per].groups())]
    counts, sizes, doubts, glimpses, groups = zip(
        *hosts.share((n_obs, cells, doubtful, merged(picks[0]), labels)), strict=True
    )
    every = {
        per: collections.Counter(label for own in groups for label in own[per])
        for per in blocks.pers
    }
    for per, times in every.items():
        for label in (label for label, count in times.items() if count > 1):
            raise unsorted_error(per, f"that of {label!r}")
    if (glimpse := blocks.bind(story, merged(list(glimpses)))) is None:
        raise EmptyError(f"the data are empty, or nearly: {story.name} finds no row that counts")
    sample = None
    if total >= 4 * _SAMPLE and not blocks.pers:
        share = scaled(merged(picks[1]), blocks.count / len(chosen[1]))
        sample = _binder(blocks, lambda: [share], keep=True)
    binder = _binder(blocks, blocks.read, keep=blocks.source is None)
    return Scattered(
        story, glimpse.program, glimpse.data, (), sum(counts),
        binder, glimpse, total, sum(sizes), sample, {per: tuple(own) for per, own in every.items()},
        binding=blocks.binding, doubtful_weights=any(doubts), hosts=hosts,
    )  # fmt: skip
