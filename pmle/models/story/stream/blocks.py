"""One process's rows as blocks of whole units, all coded with the levels of the whole data."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from pmle.data.binding import Binding
from pmle.data.column import Column, end_to_end, to_column
from pmle.data.dataset import BARE, Dataset, View, as_dataset
from pmle.data.labels import Label, are_numbers
from pmle.data.stream import source_of
from pmle.errors import DataError, EmptyError, ModelError
from pmle.latents.design import joined
from pmle.models.hosts import Hosts
from pmle.models.problem import Problem
from pmle.models.story.bound.binding import require_columns
from pmle.models.story.bound.counting import Weighted, rows_that_count
from pmle.models.story.bound.sources import StoryRows
from pmle.models.story.definition import StoryDefinition
from pmle.models.story.packed.inputs import row_count

_FEW_BLOCKS = 2
"""Data of up to this many blocks are loaded whole, since streaming would save little memory."""
_LONGEST_UNIT = 4
"""In blocks. A unit that seems longer than this is taken to mean that the rows are not sorted."""


@dataclass(frozen=True, eq=False)
class Block:
    """Some rows in memory: the columns that the story reads, and the weights if there are any."""

    columns: dict[str, Column]
    weights: Column | None

    @property
    def count(self) -> int:
        """How many rows it has."""
        return next(iter(self.columns.values())).values.shape[0]

    def map(self, function: Callable[[Column], Column]) -> "Block":
        """The block with a function applied to each column and to the weights."""
        columns = {name: function(column) for name, column in self.columns.items()}
        return Block(columns, None if self.weights is None else function(self.weights))

    def take(self, rows: np.ndarray) -> "Block":
        """Some of the rows."""
        return self.map(lambda column: column.take(rows))

    def scaled(self, factor: float) -> "Block":
        """The block with weights that are this many times as large."""
        weights = np.ones(self.count) if self.weights is None else self.weights.values
        return Block(self.columns, Column("weights", factor * weights))


def merged(blocks: Sequence[Block]) -> Block:
    """Several blocks end to end."""
    columns = {name: end_to_end([b.columns[name] for b in blocks]) for name in blocks[0].columns}
    weights = [block.weights for block in blocks if block.weights is not None]
    return Block(columns, end_to_end(weights) if weights else None)


@dataclass(frozen=True, eq=False)
class _Head(Column):
    """A column's first rows, but with the levels of all its rows, which are found on demand."""

    find_levels: Callable[[], tuple[Label, ...]] = dataclasses.field(kw_only=True)

    @functools.cached_property
    def levels(self) -> tuple[Label, ...]:
        return self.find_levels()


class Blocks:
    """A story's rows in this process.

    Every process must make one at the same time, because they exchange their columns' levels.
    `source` is None if the rows are in memory, where they form a single block.
    """

    def __init__(
        self, story: StoryDefinition, data: object, binding: Binding, hosts: Hosts
    ) -> None:
        self.binding, self.hosts, self.whole = binding, hosts, as_dataset(data)
        self.source = source_of({BARE: data} if self.whole.bare else data)
        self._shapes: dict[str, tuple[int, ...]] = {}
        """The shape of one row of each column that the story reads."""
        weights, named = binding.weights, binding.columns
        trace, heads = story.read(story.without(View(self.whole, self._head), named))
        require_columns(trace, heads)
        if self.source is None and weights is not None and not named:
            weights = self.whole.option(weights, "weights").values
        self._trace, self.group_columns = trace, trace.unit_columns
        is_one_sequence = trace.sequencing is not None and story.sequencing.sequence is None
        self._names, self._weights = list(self._shapes), weights
        if self.source is None:
            self.count = row_count(self.whole, self._names)
        else:
            self.count = self.source.count(self._names)
            self._block_rows = self.source.block_rows(self._names)
            few = self.count <= _FEW_BLOCKS * self._block_rows
            # Memory-mapped arrays can be read in any order, so their groups need not be sorted.
            if few or is_one_sequence or (self.group_columns and isinstance(data, Mapping)):
                self.source = None
        if is_one_sequence and hosts.several:
            raise ModelError("processes share out whole sequences: name their column in sequence=")
        along = [variable for variable in trace.variables.values() if variable.along]
        if along and (self.source is not None or hosts.several):
            raise ModelError(
                f"{along[0].name!r} lies along {along[0].along!r}, so the rows cannot be streamed "
                "or shared among processes: load them into one table"
            )
        if weights is not None and not named and len(weights) != self.count:
            raise DataError(
                f"weights must have {self.count} entries, one a row, not {len(weights)}"
            )

    @functools.cached_property
    def story(self) -> StoryDefinition:
        """The story with the levels of all the rows, from which any formulas have learnt."""

        def blocks() -> Iterator[Weighted]:
            for block in self._read():
                data = self._columns_of(block)
                binding = dataclasses.replace(self.binding, weights=block.weights)
                with contextlib.suppress(EmptyError):
                    yield data, binding.read_weights(data, block.count, "row")

        rows = rows_that_count(self._trace, blocks, self.binding, self.hosts)
        return self._trace.model.learnt_from(rows)

    def _columns_of(self, block: Block) -> Dataset:
        """A block as the story reads it."""
        return self._trace.model.conformed(Dataset(block.columns))

    def _head(self, name: str) -> Column:
        """A stand-in for a column, with which the story can be traced without loading it."""
        if self.source is None or name not in self.whole:
            column = self.whole[name]
        else:
            column = to_column(name, self.source.head(name))
        self._shapes[name] = column.values.shape[1:]
        fields = {field.name: getattr(column, field.name) for field in dataclasses.fields(column)}
        return _Head(**fields, find_levels=functools.partial(self._levels, name))

    def _levels(self, name: str) -> tuple[Label, ...]:
        """A column's levels in all blocks of all processes."""
        source, ordered = self.source, False
        found: dict[Label, None] = {}
        for block in source.read([name], source.block_rows([name])) if source else [self.whole]:
            column = to_column(name, block[name])
            found, ordered = found | dict.fromkeys(column.levels), ordered or column.ordered
        # Another process that sees this column as numbers is now at a different exchange.
        reports = self.hosts.share((name, tuple(found), ordered))
        in_step = all(report is not None and report[0] == name for report in reports)
        labels = dict.fromkeys(x for _, levels, _ in reports for x in levels) if in_step else {}
        if not in_step or len({are_numbers([label]) for label in labels}) > 1:
            raise DataError(f"column {name!r} is text in some rows and numbers in others")
        return tuple(labels if any(ordered for *_, ordered in reports) else sorted(labels))

    def read(self) -> Iterator[Block]:
        """The rows in order. If they are sorted by their groups, no unit lies in two blocks."""
        return (
            self._whole_units(self._read()) if self.group_columns and self.source else self._read()
        )

    def _read(self) -> Iterator[Block]:
        """The blocks as the source cuts them. Each row remembers its number in the whole data."""
        names, given, start = self._names, self._weights, 0
        if isinstance(given, str):
            if given not in self.whole:
                self.whole[given]  # This raises the usual error for an absent column.
            names = list(dict.fromkeys([*names, given]))
        for raw in self.source.read(names, self._block_rows) if self.source else [self.whole]:
            columns = {n: to_column(n, raw[n]).widened(shape) for n, shape in self._shapes.items()}
            end, weights = start + columns[names[0]].values.shape[0], None
            if isinstance(given, str):
                weights = to_column(given, raw[given])
            elif given is not None:
                weights = to_column("weights", given[start:end])
            numbered = functools.partial(dataclasses.replace, origin=np.arange(start, end))
            yield Block(columns, weights).map(numbered)
            start = end

    def _whole_units(self, blocks: Iterable[Block]) -> Iterator[Block]:
        """Move the last unit of each block into the next block, in which it may continue."""
        pending: list[Block] = []
        for block in blocks:
            block = merged([*pending, block])
            columns = self._columns_of(block)
            units = joined([_groups(columns[per]) for per in self.group_columns])
            rows, last_rows = np.arange(len(units)), np.zeros(units.max() + 1, int)
            np.maximum.at(last_rows, units, rows)
            # The block can be cut after a row if every unit so far has ended by that row.
            ends = np.flatnonzero(np.maximum.accumulate(last_rows[units]) == rows)
            cut = ends[:-1].max(initial=-1) + 1
            if len(rows) - cut > _LONGEST_UNIT * self._block_rows:
                per = self.group_columns[0]
                raise unsorted_error(per, columns[per].describe((int(cut),)))
            if cut:
                yield block.take(rows[:cut])
            pending = [block.take(rows[cut:]).map(Column.compact)]
        yield from pending

    def bind(self, story: StoryDefinition, block: Block) -> Problem | None:
        """A block joined to the story, or None if none of its rows counts."""
        data = Dataset(block.columns)
        data.bare = self.whole.bare
        try:
            problem = story.bind(data, dataclasses.replace(self.binding, weights=block.weights))
        except EmptyError:
            return None
        assert isinstance(problem.rows, StoryRows)
        return problem.replace(rows=dataclasses.replace(problem.rows, is_block=True))

    def some_rows(self, block: Block, chosen: np.ndarray) -> Block:
        """These rows of a block, or about as many in whole sequences."""
        if (name := self._trace.model.sequencing.sequence) is None or not len(chosen):
            return block.take(chosen)
        codes = _groups(block.columns[name])
        count = np.searchsorted(np.cumsum(np.bincount(codes)), len(chosen))
        return block.take(np.flatnonzero(codes <= count))


def _groups(column: Column) -> np.ndarray:
    """Each row's group, where a row without a label goes with the row before it."""
    codes = column.codes(column.levels)
    return np.maximum(codes[np.maximum.accumulate(np.arange(len(codes)) * (codes >= 0))], 0)


def unsorted_error(per: str, where: str) -> DataError:
    """The error for a group whose rows are not together."""
    return DataError(
        f"the rows of each {per!r} must be next to one another to be streamed, and all in one "
        f"process, but one group's lie far apart ({where}). Sort the data by the coarsest grouping."
    )
