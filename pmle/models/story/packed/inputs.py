"""Plan which variables of a story to marginalise, and gather the cells that its rows then read.

A variable is *needed* in a row if it is seen there, or if anything that depends on it is. One that
is not needed (a barren node, in a Bayesian network) sums to 1, and is masked out. One that is
needed but missing is summed over if it is finite, and integrated out if it has no column at all.
Anything else is an error. One pass from the last variable to the first settles all of this. In
sequences it is repeated, since a row may need something of the row before.
"""

import copy
import itertools
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np

from pmle.data.column import shared_length
from pmle.data.dataset import Dataset
from pmle.errors import DataError, ModelError
from pmle.latents.groups import firsts
from pmle.models.story.packed.cells import CellReader, by_row
from pmle.models.story.packed.sharing import Sharing
from pmle.models.story.sequence import ordering
from pmle.models.story.sequence.links import NO_LINKS, Context, Links, plan_links
from pmle.models.story.trace import StoryTrace
from pmle.models.story.variables import (
    FIRST,
    Mask,
    Treatment,
    Variable,
    key,
)

_MOST_CLASSES = 64
"""The most joint values of finite latents for which a row takes one integral for each value."""


@dataclass(frozen=True)
class Plan:
    """How a row's log-likelihood is computed. Data with equal plans share compiled code."""

    terms: tuple[str, ...]
    """The variables that have a term."""
    summed: tuple[str, ...]
    """Those that each row sums over by variable elimination."""
    cells: tuple[str, ...]
    integrated: tuple[str, ...] = ()
    """The latents that are left to `integral`: the continuous ones, the shared ones, and finite
    ones that are summed outside a row's integral."""
    links: Links = NO_LINKS


def row_count(data: Dataset, names: Collection[str]) -> int:
    """The length that these columns share."""
    return shared_length({name: data[name].values.shape[0] for name in names})


def describe_row(data: Dataset, names: Collection[str], row: int) -> str:
    """What one row holds in these columns, for an error. A sparse column is too long to quote."""
    return "; ".join(data[name].describe((row,)) for name in names if not data[name].sparse)


class RowInputs:
    """The cells of all rows, as arrays with the rows on axis 0, and the `Plan` for them.

    Args:
        trace: the story, as traced for these data.
        data: the columns.
        count: the number of rows.
        wanted: variables that count as needed in every row, because a query asks about them.
        needs: covariates and variables that something outside the story reads in every row.
        held: continuous latents that are not integrated, but kept at these coordinates in each row,
            or with None at their prior's centre.
        ignored: draws whose columns are treated as absent.
        shown: latents that are read from a column, as if they were draws.
        drop: whether a row that lacks something is marked in `dropped`, instead of raising.
        covariates_only: whether to read only covariates and groups, as sampling does.
        groups: each row's group, for groupings that are not to be read from the data.
        context: the rows' places in sequences, if those are not to be read from the data.
    """

    def __init__(
        self,
        trace: StoryTrace,
        data: Dataset,
        count: int,
        *,
        wanted: Collection[str] = (),
        needs: Collection[str] = (),
        held: Mapping[str, np.ndarray | None] | None = None,
        ignored: Collection[str] = (),
        shown: Collection[str] = (),
        drop: bool = False,
        covariates_only: bool = False,
        groups: Mapping[str, np.ndarray] | None = None,
        context: Context | None = None,
    ) -> None:
        self.trace, self.data, self.count = trace, data, count
        self._reader = CellReader(trace, data, count, drop=drop)
        self._sharing = Sharing(self._reader, groups or {})
        self.arrays = self._reader.arrays
        self.informative: Mask = np.bool_(trace.graphs.expected_rows is not None)
        """Which rows have anything seen. In an extended likelihood, a row itself is seen."""
        self.active: dict[str, Mask] = {}
        """For each variable and each carry, the rows in which it is needed."""
        self.groups = self._sharing.groups
        """Each row's group, in each grouping that shares a latent."""
        self.times = self._sharing.times
        """Each row's time, for each latent along a column."""
        self._drop, self._held = drop, held or {}
        self._context, self._asked = context, np.True_ if context is None else context.asked
        self._needed: dict[str, Mask] = dict.fromkeys(needs, self._asked)
        """For each covariate and variable, the rows in which something needed depends on it."""
        self._treatments: dict[str, Treatment] = {}
        for carry, rows in context.reads.items() if context else ():
            self._need([carry], rows)
        self.active |= dict.fromkeys(trace.carries, np.False_)
        readable = {n for n, v in trace.variables.items() if v.role == "draw" or n in shown}
        readable = {name for name in readable - set(ignored) if name in data}
        for passes in itertools.count():
            self.arrays.clear()
            for name, variable in reversed(trace.variables.items()):
                if covariates_only:
                    kept = self._keep_given(variable) if name in readable else np.False_
                    self._need(trace.parents[name], ~kept)
                    if variable.shared:
                        self._sharing.groups_of(variable)
                    continue
                self._treatments[name] = self._treat(
                    variable, readable=name in readable, wanted=self._asked & (name in wanted)
                )
            if not self._need_earlier_rows(at_any_distance=passes > len(trace.carries)):
                break
        for name, coded in trace.reads:
            self._reader.covariate(name, self._needed.get(name, np.False_), coded=coded)
        if self._needed.get(FIRST, np.False_).any():
            self.arrays[key(FIRST, "value")] = self.context.steps == 0
        links = NO_LINKS
        if context and context.pasts is not None:
            self.arrays |= context.pasts
        elif trace.carries and not drop:
            links = plan_links(self, self._treated("summed"), self._treated("integrated"))
        if links:
            self.arrays[key(FIRST, "value")] = self.context.steps == 0
        for design in trace.model.designs.values():
            self._reader.mend_idle_rows(design, self._needed)
        self._sum_classes_outside()
        integrated = self._treated("integrated")
        for name, variable in trace.variables.items():
            if variable.shared and not drop and (covariates_only or name in integrated):
                self._sharing.check(variable, self._treatments, self._needed.get(name, np.True_))
        terms = self._treated("seen", "summed", "integrated")
        cells = tuple(sorted(self.arrays))
        self.plan = Plan(terms, self._treated("summed"), cells, integrated, links)

    @property
    def dropped(self) -> np.ndarray | None:
        """With `drop`, the rows that lack something, if any does."""
        return self._reader.dropped

    @property
    def context(self) -> Context:
        """The rows' places in their sequences."""
        if self._context is None:
            model, drop = self.trace.model, self._drop
            found = ordering.read_sequences(model, self.data, self.count, allow_ties=drop)
            self._context = Context.of(found)
        return self._context

    @property
    def sequences(self) -> ordering.Sequences:
        """The rows' sequences."""
        return self.context.sequences

    @property
    def given(self) -> Mask:
        """The rows whose draws are taken as given."""
        count = self.trace.sequencing.condition_on if self.trace.sequencing else 0
        return self.context.steps < count if count else np.False_

    def pasts_read(self) -> dict[str, Mask]:
        """For each carry whose previous value is needed, the rows that need it."""
        masks = ((carry, self._needed.get(carry, np.False_)) for carry in self.trace.carries)
        return {carry: rows for carry, rows in masks if rows.any()}

    def _need_earlier_rows(self, *, at_any_distance: bool) -> bool:
        """Mark what the carries need in the rows that leave them, and say if any of that is new.

        A carry that feeds itself would take a pass for each row, so that case is cut short.
        """
        reads, context, is_new = self.pasts_read(), self._context, False
        if context and context.pasts is not None:
            return False
        continues = context.continues if context else np.False_
        for carry in self.trace.carries if continues.any() else reads:
            sequences = self.sequences
            rows = sequences.just_before(np.broadcast_to(reads.get(carry, False), self.count))
            rows[sequences.last_rows] = np.broadcast_to(continues, self.count)[sequences.last_rows]
            if (rows & ~self.active[carry]).any() or not self.active[carry].ndim:
                self.active[carry] = sequences.up_to(rows) if at_any_distance else rows
                self._need(self.trace.parents[carry], self.active[carry])
                is_new = True
        return is_new

    def take(self, rows: np.ndarray) -> "RowInputs":
        """The cells of some independent rows, under the same plan."""
        other = copy.copy(self)
        other.arrays = {cell: array[rows] for cell, array in self.arrays.items()}
        other.count = len(rows)
        return other

    def _treated(self, *treatments: Treatment) -> tuple[str, ...]:
        """The variables that have one of these treatments, in the story's order."""
        return tuple(n for n in self.trace.variables if self._treatments.get(n) in treatments)

    def _need(self, names: Collection[str], rows: Mask) -> None:
        for name in names:
            self._needed[name] = self._needed.get(name, np.False_) | rows

    def _treat(self, variable: Variable, *, readable: bool, wanted: Mask) -> Treatment:
        """Make a variable's cells, and mark the rows in which its parents are needed."""
        name, trace = variable.name, self.trace
        given = self.given if readable or variable.role == "add" else np.False_
        if given.ndim:
            self.arrays[key(name, "given")] = np.asarray(given)
        if variable.role == "add":
            self._need(trace.parents[name], ~given)
            self.informative, self.active[name] = self.informative | ~given, ~given
            return "seen"
        values, missing = self._reader.draw(variable) if readable else (None, None)
        gaps = np.bool_(not readable) if missing is None else missing
        any_seen, any_missing = ~by_row(gaps, np.all) & ~given, by_row(gaps, np.any)
        has_dependant = self._needed.get(name, np.False_)
        needed = self.active[name] = any_seen | (has_dependant & ~given) | wanted
        self.informative = self.informative | any_seen
        finite = variable.outcomes is not None
        as_latent = variable.role == "latent" or (variable.coordinates > 0 and has_dependant.any())
        if as_latent and not readable and (variable.shared or not finite):
            return self._integrate(variable, needed) if needed.any() else "absent"
        self._need(trace.parents[name], needed)
        self._need(trace.flag_parents[name], any_seen)

        unknown = any_missing & has_dependant
        if missing is not None and (unknown & given).any():
            self._reader.refuse(name, missing, unknown & given, "condition_on takes it as given")
        if not finite and unknown.any():
            why = "something that is seen depends on it. Only finite variables can be summed over"
            if self._context and self._context.reads and missing is not None:
                why = "a later row depends on it. Only forecast looks more than one step ahead"
            elif self._context and self._context.continues.any():
                why = "the forecast starts from it"
            if missing is None:
                raise DataError(f"{name!r} is not given, but {why}")
            self._reader.refuse(name, missing, unknown, why)
        if values is not None:
            self.arrays[key(name, "value")] = values
        if finite and (
            unknown.any() or (not variable.shape and (wanted.any() or self._has_sparse_child(name)))
        ):
            if missing is not None:
                by_element = needed.reshape((-1,) + (1,) * len(variable.shape))
                self.arrays[key(name, "free")] = missing & by_element
            if not needed.all():
                self.arrays[key(name, "seen")] = np.broadcast_to(needed, (self.count,))
            return "summed"
        if missing is not None:
            partly = any_seen & any_missing
            if partly.any() and not variable.partial:
                self._reader.refuse(
                    name, missing, partly, f"a {variable.family} cannot be seen in part"
                )
            masked = missing if partly.any() and variable.partial else any_missing
            self.arrays[key(name, "seen")] = ~masked
        return "seen" if readable else "absent"

    def _keep_given(self, variable: Variable) -> Mask:
        """Make the cells with which sampling keeps a draw's given values, and return their rows."""
        if not (given := self.given).ndim:
            return given
        values, missing = self._reader.draw(variable)
        given = given if missing is None else given & ~by_row(missing, np.any)
        self.arrays |= {key(variable.name, "value"): values, key(variable.name, "given"): given}
        return given

    def _has_sparse_child(self, name: str) -> bool:
        """Whether a sparse draw depends on this variable, which is then summed over even if seen.

        The draw's long parameter vectors are then computed once for each value, not for each row.
        """
        children = self.trace.variables.values()
        return any(child.sparse and name in self.trace.parents[child.name] for child in children)

    def _integrate(self, variable: Variable, needed: Mask) -> Treatment:
        """Make the cells of a latent that is continuous or is shared by a group."""
        name = variable.name
        if variable.discrete and variable.outcomes is None:
            raise ModelError(
                f"the latent {name!r} has no fixed upper limit, so it cannot be summed over. Give "
                "it one: dist.Truncated(d, high=...)."
            )
        if not (variable.discrete or variable.coordinates):
            raise ModelError(f"the latent {name!r} cannot be integrated out of a {variable.family}")
        if name in self._held:
            point = self._held[name]
            cell = key(name, "centre" if point is None else "coordinates")
            self.arrays[cell] = np.ones(self.count, bool) if point is None else point
            self._need(self.trace.parents[name], needed)
            return "held"
        if variable.shared:
            groups = self._sharing.groups_of(variable)
            needed = (np.bincount(groups, np.broadcast_to(needed, (self.count,))) > 0)[groups]
            # The latent is drawn once for the group, so only the group's first row has its term.
            self.arrays[key(name, "seen")] = firsts(groups)[groups] == np.arange(self.count)
        elif not needed.all():
            self.arrays[key(name, "free")] = ~needed
        self._need(self.trace.parents[name], needed)
        return "integrated"

    def _sum_classes_outside(self) -> None:
        """Take one integral for each value of the finite latents, if no continuous one is shared.

        Summing them first would make the integrand a mixture, which may have several modes.
        Quadrature finds only one, whereas each component of the mixture usually has only one.
        """
        variables = self.trace.variables
        continuous = {name for name in self._treated("integrated") if not variables[name].discrete}
        neighbours = {
            parent
            for child, parents in self.trace.parents.items()
            if continuous & {child, *parents}
            for parent in parents
        }
        classes = [
            name
            for name in self._treated("summed")
            if name in neighbours
            if not {key(name, "value"), key(name, "seen")} & self.arrays.keys()
        ]
        few = math.prod(variables[name].value_count for name in classes) <= _MOST_CLASSES
        if few and not any(variables[name].shared for name in continuous):
            self._treatments.update(dict.fromkeys(classes, "integrated"))
