"""Apply a method of one fit to each group of a `Fits`, and stack the results."""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from pmle.errors import DataError, ModelError, listing
from pmle.fitting.estimates import Estimates, stacked
from pmle.fitting.groups.fits import Fits, group_columns
from pmle.fitting.record import Fit

_MOST_NOTES = 10

Table = TypeVar("Table", bound=Estimates)


def for_each_group(fits: Fits, method: Callable[[Fit], Table]) -> Table:
    """The method's table with the groups on a first axis. A group that it refuses has NaN.

    A field that a subclass of `Estimates` adds becomes a dict by group.
    """
    tables: dict[object, Table] = {}
    refusals: dict[object, DataError | ModelError] = {}
    for group, fit in fits.items():
        try:
            tables[group] = method(fit)
        except (DataError, ModelError) as error:
            refusals[group] = error
    if not tables:
        raise max(refusals.items(), key=lambda item: fits[item[0]].status != "failed")[1]
    (first, table), *others = tables.items()
    for group in (group for group, other in others if other.names != table.names):
        raise ModelError(
            f"the groups {first!r} and {group!r} have different entries, which cannot be stacked: "
            "ask each group's own fit"
        )
    notes = {group: other.notes for group, other in tables.items()}
    notes = {group: [f"No result, as {error}"] for group, error in refusals.items()} | notes
    added = {field.name for field in dataclasses.fields(table)} - {
        field.name for field in dataclasses.fields(Estimates)
    }
    by_group: dict[str, Any] = {
        name: {group: getattr(one, name) for group, one in tables.items()} for name in added
    }
    is_same = all(other.method == table.method for _, other in others)
    return dataclasses.replace(
        stacked([tables.get(group) for group in fits], group_columns(fits)),
        method=f"{table.method}{'' if is_same else f' in {first!r}'}, by group",
        notes=list(_merged(notes)),
        **by_group,
    )


def _merged(notes: Mapping[object, Sequence[str]]) -> Iterator[str]:
    """Each note once, after the groups that have it unless those are all."""
    groups_of = collections.defaultdict(list)
    for group, own in notes.items():
        for note in own:
            groups_of[note].append(repr(group))
    for note, groups in itertools.islice(groups_of.items(), _MOST_NOTES):
        yield note if len(groups) == len(notes) else f"For {listing(groups)}: {note}"
