"""Plan what passes from row to row: the carries to compute, and the variables of the chain."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, NoReturn

import numpy as np

from pmle.errors import DataError, ModelError, listing
from pmle.models.story.sequence.ordering import Sequences, describe
from pmle.models.story.variables import Mask, key

if TYPE_CHECKING:
    from pmle.models.story.packed.inputs import RowInputs

_MOST_STATES = 512
"""The most states of a chain. Every row has a table of the moves between all pairs of them."""


@dataclass(frozen=True, eq=False)
class Context:
    """How some rows stand to the others of their sequences."""

    sequences: Sequences
    steps: np.ndarray
    """Each row's step in its whole sequence, of which `sequences` may have only a part."""
    pasts: Mapping[str, np.ndarray] | None = None
    """Cells with the carries' previous values. With these the rows are independent."""
    reads: Mapping[str, Mask] = field(default_factory=dict)
    """For some carries, the rows in which a query reads the previous value."""
    asked: Mask = np.True_
    """The rows that a query asks about."""
    continues: Mask = np.False_
    """The rows of the sequences that will go on, whose last rows must leave all their carries."""

    @staticmethod
    def of(sequences: Sequences) -> "Context":
        """The context of whole sequences."""
        return Context(sequences, sequences.steps)

    @staticmethod
    def apart(count: int) -> "Context":
        """The context of rows that are each late in a sequence of which nothing else is known."""
        return Context(Sequences(np.arange(count)), np.full(count, np.iinfo(int).max), pasts={})

    def take(self, rows: np.ndarray, copy: np.ndarray) -> "Context":
        """The context of copies of some rows, given the number of the copy that each is in."""

        def of_rows(mask: Mask) -> Mask:
            return mask[rows] if isinstance(mask, np.ndarray) else mask

        return replace(
            self,
            sequences=self.sequences.take(rows, copy),
            steps=self.steps[rows],
            pasts=self.pasts and {cell: values[rows] for cell, values in self.pasts.items()},
            reads={carry: of_rows(mask) for carry, mask in self.reads.items()},
            asked=of_rows(self.asked),
            continues=of_rows(self.continues),
        )


@dataclass(frozen=True)
class Links:
    """The part of a `Plan` that joins the rows of a sequence."""

    carries: tuple[str, ...] = ()
    chain: tuple[str, ...] = ()
    by_state: tuple[str, ...] = ()
    """The carries that depend on the chain, and so have a value for each of its states."""
    latents: tuple[str, ...] = ()
    """The shared latents that carries depend on."""

    def __bool__(self) -> bool:
        return bool(self.carries)

    @property
    def are_hidden(self) -> bool:
        """Whether something unseen passes from row to row."""
        return bool(self.chain or self.latents)


NO_LINKS = Links()


def plan_links(inputs: "RowInputs", summed: tuple[str, ...], integrated: tuple[str, ...]) -> Links:
    """The links of some rows, whose variables have been treated. Raises if there can be none."""
    trace = inputs.trace
    carries = tuple(carry for carry in trace.carries if inputs.active[carry].ndim)
    hidden: dict[str, list[str]] = {}
    for carry in carries:
        if found := [
            name
            for name in trace.parents[carry]
            if name in summed and (_unseen(inputs, name) & inputs.active[carry]).any()
        ]:
            hidden[carry] = found
    for carry in carries:
        for earlier in (parent for parent in trace.parents[carry] if parent in hidden):
            _refuse_long_memory(inputs, hidden[earlier][0], earlier, carry)
    chain = tuple(name for name in summed if any(name in found for found in hidden.values()))
    if (states := math.prod(trace.variables[name].value_count for name in chain)) > _MOST_STATES:
        raise ModelError(
            f"the hidden chain of {listing(map(repr, chain))} has {states:,} states, and the "
            f"limit is {_MOST_STATES}"
        )
    latents = tuple(n for n in integrated if any(n in trace.parents[carry] for carry in carries))
    links = Links(carries, chain, tuple(hidden), latents)
    for name in (*latents, *integrated) if links.are_hidden else ():
        _require_one_a_sequence(inputs, name, is_read=name in latents)
    return links


def _unseen(inputs: "RowInputs", name: str) -> Mask:
    """The rows in which a summed variable is summed over."""
    if key(name, "value") not in inputs.arrays:
        return np.True_
    free = inputs.arrays.get(key(name, "free"))
    return np.False_ if free is None else free.reshape(inputs.count, -1).any(axis=1)


def _refuse_long_memory(inputs: "RowInputs", name: str, earlier: str, later: str) -> NoReturn:
    """Raise for a carry that keeps something unseen beyond the next row."""
    why = f"it passes through {later} to more rows than the next, so it cannot be summed over"
    if key(name, "value") not in inputs.arrays:
        raise ModelError(
            f"{name!r} is never seen, and {why}. Let the next row alone read it, or make all "
            "that is remembered a part of one finite latent."
        )
    row = int(np.argmax(_unseen(inputs, name) & inputs.active[earlier]))
    where = describe(inputs.trace.model, inputs.data, row)
    raise DataError(
        f"{inputs.data[name].describe((row,))}{where}, and {why}. Fill it in, or take that row out."
    )


def _require_one_a_sequence(inputs: "RowInputs", name: str, *, is_read: bool) -> None:
    """Raise unless each sequence has one value of an integrated latent."""
    variable, sequences = inputs.trace.variables[name], inputs.sequences
    if variable.role == "draw":
        raise DataError(
            f"{name!r} is not given, but later rows depend on it. Give it, or simulate it with "
            "sample or forecast."
        )
    if variable.per and not variable.along:
        groups = inputs.groups[key(variable.per, "group")]
        if (groups == groups[sequences.before]).all():
            return
    if is_read and not variable.discrete and not variable.shared:
        raise ModelError(
            f"{name!r} is a continuous latent, so later rows cannot read it with row.previous or "
            "through a carry. Give it an AR1 or a RandomWalk with along=, or carry its mean and "
            "variance as a Kalman filter does."
        )
    why = "a carry depends on it" if is_read else "something else unseen passes from row to row"
    raise ModelError(
        f"the latent {name!r} varies within a sequence, but {why}, so it cannot be integrated "
        "out. Draw it with a per= whose groups hold whole sequences."
    )
