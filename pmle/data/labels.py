"""The labels of levels and groups: text, numbers or dates."""

import collections
import datetime
import numbers
import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, cast

import numpy as np

from pmle.errors import listing

if TYPE_CHECKING:
    import pandas as pd

Label = str | int | float | datetime.date

_INVISIBLE = re.compile(r"[\s\u200b-\u200d\u2060\ufeff]")
_PADDING_ZEROS = re.compile(r"(?<![\d.])0+(?=\d)|\.0+(?!\d)")
"""The zeros of "007" and of "7.0"."""


class PeriodText(str):
    """A pandas period as a label. It is its text, but keeps the period for its place in time."""

    period: "pd.Period"


def as_label(value: object) -> Label:
    """A label as a plain Python value. A pandas interval or period becomes its text."""
    if isinstance(value, np.datetime64):
        value = value.astype("M8[us]") if np.datetime_data(value.dtype)[0] == "ns" else value
    if type(value).__name__ == "Interval":
        return str(value)
    if type(value).__name__ == "Period":
        text = PeriodText(value)
        text.period = value
        return text
    if hasattr(value, "to_pydatetime"):
        value = value.to_pydatetime(warn=False)
    if isinstance(value, datetime.datetime) and (offset := value.utcoffset()) is not None:
        # When the clocks go back, Python takes the two times with one reading to be equal.
        is_repeated = offset != value.replace(fold=1 - value.fold).utcoffset()
        return value.replace(tzinfo=datetime.timezone(offset)) if is_repeated else value
    return value.item() if hasattr(value, "item") else value  # type: ignore[return-value]


def lookup_key(label: object) -> object:
    """The key by which a label is matched. A date becomes its midnight, as in some libraries."""
    if isinstance(label, tuple):
        return tuple(map(lookup_key, label))
    label = as_label(label)
    if type(label) is datetime.date:
        return datetime.datetime.combine(label, datetime.time())
    return label


def positions(labels: Iterable[object]) -> dict[object, int]:
    """The position of each label, by its `lookup_key`."""
    return {
        label if type(label) in (str, int) else lookup_key(label): k
        for k, label in enumerate(labels)
    }


def are_numbers(labels: Sequence[object]) -> bool:
    """Whether these levels are numbers, as opposed to text or dates."""
    return isinstance(labels[0], numbers.Real | np.bool_)


def sort_of(label: object) -> str:
    """Whether a label is "text", a "date", a "duration" or a "number"."""
    if isinstance(label, datetime.timedelta):
        return "duration"
    return "text" if isinstance(label, str) else "number" if are_numbers([label]) else "date"


def spelling(label: object) -> object:
    """Text without its case and its spaces. Any other label stays as it is."""
    if isinstance(label, tuple):
        return tuple(map(spelling, label))
    if not isinstance(label, str):
        return label
    return _INVISIBLE.sub("", unicodedata.normalize("NFKC", label)).casefold()


def rough_form(label: object) -> object:
    """What labels share that differ only in spelling, in how numbers are held, or in time zone."""
    if isinstance(label, str):
        return _PADDING_ZEROS.sub("", str(spelling(label)))
    if isinstance(label, datetime.date):
        return cast(datetime.datetime, lookup_key(label)).replace(tzinfo=None)
    return f"{label:.6g}" if isinstance(label, float) and label % 1 else label


def describe_lookalikes(name: object, labels: Iterable[object]) -> str:
    """A sentence on the labels of a column that differ only in case or spaces, if any do."""
    alike = collections.defaultdict(list)
    for label in labels:
        alike[spelling(label)].append(label)
    sets = [" and ".join(map(repr, variants)) for variants in alike.values() if len(variants) > 1]
    if not sets:
        return ""
    return (
        f"Some labels of {name!r} differ only in case or spaces, and count as different: "
        f"{listing(sets, 4)}. If they are the same, make them so before fitting."
    )
