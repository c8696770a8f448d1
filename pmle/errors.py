"""What pmle raises and warns."""

import difflib
from collections.abc import Iterable


class DataError(ValueError):
    """The data cannot be used. The message names the column, row or value."""


class EmptyError(DataError):
    """No row counts, which is no fault in one block of larger data."""


class ModelError(ValueError):
    """The model cannot be used. The message names the parameter or variable."""


class FitWarning(UserWarning):
    """A result was returned, but it should not be taken at face value."""


def listing(items: Iterable[object], most: int = 8) -> str:
    """Join the first few items for a message, and count the rest."""
    texts = [str(item) for item in items]
    rest = f" and {len(texts) - most:,} more" if len(texts) > most else ""
    return ", ".join(texts[:most]) + rest


def suggestion(wrong: object, known: Iterable[object]) -> str:
    """A sentence that offers the nearest known name, or else lists them."""
    names = list(known)
    near = difflib.get_close_matches(str(wrong), [str(name) for name in names], n=1)
    if near and near[0] != str(wrong):
        return f"Did you mean {near[0]!r}?"
    return f"Choose from {listing(map(repr, names))}." if names else "There are none."
