"""Which sequence each row is in, and its place there. The rows themselves are never sorted."""

import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from pmle.data.column import Column
from pmle.data.dataset import Dataset, absent_error
from pmle.data.labels import PeriodText, are_numbers, sort_of
from pmle.errors import DataError, ModelError
from pmle.latents.groups import counted
from pmle.models.story.packed.times import days

if TYPE_CHECKING:
    from pmle.models.story.definition import StoryDefinition


@dataclass(frozen=True)
class Sequencing:
    """The options of `pmle.story` that say how rows follow one another."""

    sequence: str | None = None
    order: str | None = None
    condition_on: int = 0

    def __post_init__(self) -> None:
        for option, name in (("sequence", self.sequence), ("order", self.order)):
            if not (name is None or isinstance(name, str)):
                raise ModelError(f"{option}= must be the name of one column, not {name!r}")
        if self.sequence is not None and self.sequence == self.order:
            raise ModelError(f"sequence= and order= must name two columns, not both {self.order!r}")
        count = self.condition_on
        if isinstance(count, bool) or not isinstance(count, int | np.integer) or count < 0:
            raise ModelError(f"condition_on must be a whole number of rows from 0, not {count!r}")
        vars(self)["condition_on"] = int(count)

    @property
    def columns(self) -> list[str]:
        """The columns that it names."""
        return [name for name in (self.sequence, self.order) if name is not None]

    def of_one_sequence(self, count: int) -> dict[str, object]:
        """Those columns, for one sequence of so many rows."""
        columns = {self.sequence: np.zeros(count, int), self.order: np.arange(count)}
        return {name: columns[name] for name in self.columns}


class Sequences:
    """Rows in sequences.

    Args:
        codes: each row's sequence, counted from 0.
        times: numbers that put the rows of a sequence in order, if their own order does not.
    """

    def __init__(self, codes: np.ndarray, times: np.ndarray | None = None) -> None:
        self.codes, self.times = codes, times
        self.in_order = np.lexsort((codes,) if times is None else (times, codes))
        """The rows, one sequence after another."""
        self.lengths = np.bincount(codes)
        self._starts = np.cumsum(self.lengths) - self.lengths
        self.steps = np.empty(len(codes), int)
        """How many rows come before each in its sequence."""
        self.steps[self.in_order] = np.arange(len(codes)) - np.repeat(self._starts, self.lengths)
        self.first_rows = self.in_order[self._starts]
        self.last_rows = self.in_order[self._starts + self.lengths - 1]

    @property
    def count(self) -> int:
        """How many sequences there are."""
        return len(self.lengths)

    @functools.cached_property
    def before(self) -> np.ndarray:
        """The row before each. A first row has itself."""
        return self.in_order[self._starts[self.codes] + np.maximum(self.steps - 1, 0)]

    def rows_of(self, chosen: np.ndarray) -> np.ndarray:
        """The rows of these sequences, one sequence after another."""
        lengths = self.lengths[chosen]
        shifts = np.repeat(self._starts[chosen] - (np.cumsum(lengths) - lengths), lengths)
        return self.in_order[np.arange(lengths.sum()) + shifts]

    def just_before(self, marked: np.ndarray) -> np.ndarray:
        """Which rows come just before a marked one."""
        found = np.zeros(len(self.codes), bool)
        found[self.before[marked & (self.steps > 0)]] = True
        return found

    def up_to(self, marked: np.ndarray) -> np.ndarray:
        """Which rows are marked, or come at any distance before a marked one."""
        last = np.full(self.count, -1)
        np.maximum.at(last, self.codes[marked], self.steps[marked])
        return self.steps <= last[self.codes]

    def take(self, rows: np.ndarray, within: np.ndarray | int = 0) -> "Sequences":
        """The sequences of some rows. Those that differ in `within` are in different ones."""
        codes = np.unique(within * self.count + self.codes[rows], return_inverse=True)[1]
        return Sequences(codes, self.steps[rows])


def read_sequences(
    model: "StoryDefinition",
    data: Dataset,
    count: int,
    within: np.ndarray | None = None,
    *,
    allow_ties: bool = False,
) -> Sequences:
    """The sequences of a table. No sequence spans two of the groups `within`."""
    sequence, order = model.sequencing.sequence, model.sequencing.order
    for name in model.sequencing.columns:
        if name not in data:
            raise DataError(f"{absent_error(name, data.names)} It says which row follows which.")
        if data[name].sparse or data[name].values.ndim != 1:
            raise DataError(f"column {name!r} must hold one value a row to form sequences")
        if (missing := data[name].missing) is not None:
            where = data[name].describe((int(missing.argmax()),))
            raise DataError(f"{where}, so that row has no place in a sequence")
    codes = np.zeros(count, int) if sequence is None else counted(data[sequence])
    if within is not None:
        codes = np.unique(within * (codes.max() + 1) + codes, return_inverse=True)[1]
    found = Sequences(codes, None if order is None else times_in(model, data, order))
    if found.times is not None and order is not None and not allow_ties:
        for row in np.flatnonzero((found.times == found.times[found.before]) & (found.steps > 0)):
            tied = (data[order].describe((int(one),)) for one in (found.before[row], row))
            hint = "If the rows are several sequences, name the column of those in sequence=."
            raise DataError(
                f"order={order!r} has ties{describe(model, data, int(row))}: {' and '.join(tied)}. "
                f"{'Give each row a time of its own.' if sequence else hint}"
            )
    return found


def sort_of_time(column: Column) -> str:
    """What a column that has no missing cells holds, in words."""
    if not column.text:
        return "numbers"
    if isinstance(label := column.levels[0], PeriodText):
        return f"periods of {label.period.freqstr}"
    return {"date": "dates", "duration": "durations", "text": "text"}[sort_of(label)]


def times_in(model: "StoryDefinition", data: Dataset, order: str) -> np.ndarray:
    """The column `order` as numbers that rise with it."""
    column = data[order]
    levels = () if order in model.unordered else model.levels.get(order, ())
    if not column.text:
        if levels and are_numbers(levels) and list(levels) != sorted(levels):
            return column.codes(levels)
        if column.ordered and list(column.levels) != sorted(column.levels):
            raise DataError(
                f"order={order!r} is a categorical whose levels are not in their numeric order: "
                f"convert it to numbers, or give the story levels={{{order!r}: [...]}}"
            )
        return column.values
    if (sort := sort_of_time(column)) == "dates":
        return days(column.levels)[column.values]
    if sort == "durations":
        return np.array([label.total_seconds() for label in column.levels])[column.values]
    if sort != "text":
        return np.array([label.period.ordinal for label in column.levels])[column.values]
    if levels:
        return column.codes(levels)
    if column.ordered:
        return column.values
    raise DataError(
        f"order={order!r} is text, which has no order of its own: use numbers or dates, or give "
        f"the story levels={{{order!r}: [...]}}.{column.why_text()}"
    )


def require_one_weight(
    sequences: Sequences, weights: np.ndarray | None, model: "StoryDefinition", data: Dataset
) -> None:
    """Raise if weights vary within a sequence."""
    for row in () if weights is None else np.flatnonzero(weights != weights[sequences.before])[:1]:
        raise DataError(
            f"a weight counts a whole sequence, but the weights vary{describe(model, data, row)}"
        )


def describe(model: "StoryDefinition", data: Dataset, row: int) -> str:
    """A phrase, with a space before it, that names a row's sequence if the table has several."""
    if (name := model.sequencing.sequence) is None or name not in data:
        return ""
    return f" in the sequence {name} = {data[name].take(np.array([row])).as_given()[0]}"
