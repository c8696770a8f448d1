"""One process's rows as blocks of whole units, all coded with the levels of the whole data."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from pmle.data.binding import Binding
from pmle.data.column import Column, end_to_end, to_column
from pmle.data.dataset import BARE, Dataset, View, as_dataset
from pmle.data.labels import are_numbers
from pmle.data.stream import source_of
from pmle.errors import DataError, EmptyError
from pmle.latents.design import joined
from pmle.models.hosts import Hosts
from pmle.models.problem import Problem
from pmle.models.story.binding import require_columns
from pmle.models.story.definition import StoryDefinition
from pmle.models.story.inputs import row_count

Block = dict[Any, Column]
_FEW_BLOCKS = 2
_LONGEST_UNIT = 4
_WEIGHTS = ("weights",)
"""The key of a block's weights, which no column of a story can have."""


@dataclasses.dataclass(frozen=True, eq=False)
class _Surveyed(Column):
    """A column's first rows, with the levels of all of them, which are found if asked for."""

    survey: Any = None

    @functools.cached_property
    def levels(self) -> tuple[Any, ...]:
        return self.survey()


class Blocks:
    """A story's rows in this process. Tracing it makes exchanges with the others."""

    def __init__(self, story: StoryDefinition, data: Any, binding: Binding, hosts: Hosts) -> None:
        self.binding, self.hosts, self.whole = binding, hosts, as_dataset(data)
        self.source = source_of({BARE: data} if self.whole.bare else data)
        self._heads: dict[Any, Column] = {}
        survey = View(self.whole, self._head)
        weights, named = binding.weights, binding.columns
        trace, read = story.read(story.without(survey, named))
        require_columns(trace, read)
        self.story: StoryDefinition = trace.model
        if self.source is None and weights is not None and not named:
            weights = self.whole.option(weights, "weights").values
        self.names, self.weights = list(self._heads), weights
        self._shapes = {name: own.values.shape[1:] for name, own in self._heads.items()}
        self.pers = list({v.per: None for v in trace.variables.values() if v.per})
        if self.source is None:
            self.count = row_count(self.whole, self.names)
        else:
            self.count = self.source.count(self.names)
            self._rows = self.source.block_rows(self.names)
            # Mapped arrays can be read in any order, which groups need unless they are sorted.
            if self.count <= _FEW_BLOCKS * self._rows or (self.pers and isinstance(data, Mapping)):
                self.source = None
        if weights is not None and not named and len(weights) != self.count:
            raise DataError(
                f"weights must have {self.count} entries, one a row, not {len(weights)}"
            )

    def _head(self, name: Any) -> Column:
        if self.source is None or name not in self.whole:
            column = self.whole[name]
        else:
            column = to_column(name, self.source.head(name))
        own = {field.name: getattr(column, field.name) for field in dataclasses.fields(column)}
        self._heads[name] = _Surveyed(**own, survey=functools.partial(self._levels, name))
        return self._heads[name]

    def _levels(self, name: Any) -> tuple[Any, ...]:
        source, ordered = self.source, False
        found: dict[Any, None] = {}
        for block in source.read([name], source.block_rows([name])) if source else [self.whole]:
            column = to_column(name, block[name])
            found, ordered = found | dict.fromkeys(column.levels), ordered or column.ordered
        shared = self.hosts.share((name, tuple(found), ordered))
        alike = all(own is not None and own[0] == name for own in shared)
        labels = dict.fromkeys(label for own in shared for label in own[1]) if alike else {}
        if not alike or len({are_numbers([label]) for label in labels}) > 1:
            raise DataError(f"column {name!r} is text in some rows and numbers in others")
        return tuple(labels if any(own[2] for own in shared) else sorted(labels))

    def read(self) -> Iterator[Block]:
        """The rows in order, with their weights. No unit lies in two blocks if they are sorted."""
        return self._whole_units(self._read()) if self.pers and self.source else self._read()

    def _read(self) -> Iterator[Block]:
        weights, start = self.weights, 0
        named = isinstance(weights, str)
        if named and weights not in self.whole:
            self.whole[weights]  # raises
        names = list(dict.fromkeys(self.names + [weights] * named))
        for own in self.source.read(names, self._rows) if self.source else [self.whole]:
            block = {n: to_column(n, own[n]).widened(self._shapes[n]) for n in self.names}
            origin = np.arange(start, start + block[names[0]].values.shape[0])
            if weights is not None:
                given = own[weights] if named else weights[start : start + len(origin)]
                block[_WEIGHTS] = to_column(weights if named else "weights", given)
            start += len(origin)
            yield {name: dataclasses.replace(own, origin=origin) for name, own in block.items()}

    def _whole_units(self, blocks: Iterable[Block]) -> Iterator[Block]:
        """Hold back the last unit of each block, which may go on in the next."""
        held: list[Block] = []
        for block in blocks:
            block = merged([*held, block])
            units = joined([_groups(block[per]) for per in self.pers])
            rows, lasts = np.arange(len(units)), np.zeros(units.max() + 1, int)
            np.maximum.at(lasts, units, rows)
            cut = (
                np.flatnonzero(np.maximum.accumulate(lasts[units]) == rows)[:-1].max(initial=-1) + 1
            )
            if len(rows) - cut > _LONGEST_UNIT * self._rows:
                raise unsorted_error(self.pers[0], block[self.pers[0]].describe((int(cut),)))
            if cut:
                yield taken(block, rows[:cut])
            held = [{name: own.take(rows[cut:]).compact() for name, own in block.items()}]
        yield from held

    def bind(self, story: StoryDefinition, block: Block) -> Problem | None:
        """A block joined to the story, or None if none of its rows counts."""
        data = Dataset({name: block[name] for name in self.names})
        data.bare = self.whole.bare
        try:
            return story.bind(data, dataclasses.replace(self.binding, weights=block.get(_WEIGHTS)))
        except EmptyError:
            return None


def _groups(column: Column) -> np.ndarray:
    """Each row's group, where a row without a label goes with the one before it."""
    codes = column.codes(column.levels)
    return np.maximum(codes[np.maximum.accumulate(np.arange(len(codes)) * (codes >= 0))], 0)


def unsorted_error(per: str, where: str) -> DataError:
    """The error for a group whose rows are not together."""
    return DataError(
        f"the rows of each {per!r} must be next to one another to be streamed, and all in one "
        f"process, but one group's lie far apart ({where}). Sort the data by the coarsest grouping."
    )


def taken(block: Block, rows: np.ndarray) -> Block:
    """Some of a block's rows."""
    return {name: column.take(rows) for name, column in block.items()}


def merged(blocks: list[Block]) -> Block:
    """Blocks end to end."""
    return {name: end_to_end([block[name] for block in blocks]) for name in blocks[0]}


def scaled(block: Block, factor: float) -> Block:
    """A block whose weights are this many times larger."""
    own = (
        block[_WEIGHTS].values
        if _WEIGHTS in block
        else np.ones(next(iter(block.values())).values.shape[0])
    )
    return block | {_WEIGHTS: Column("weights", factor * own)}
