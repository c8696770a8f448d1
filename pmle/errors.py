"""What pmle raises and warns."""

import difflib
from collections.abc import Iterable


class DataError(ValueError):
    """The data cannot be used. The message names the column, row or value."""


class EmptyError(DataError):
    """No row counts, which is no fault in one block of larger data."""


class ModelError(ValueError):
    """The model cannot be used. The message names the parameter or variable."""


class TypeMismatch(DataError, ModelError):
    """A model takes text for numbers, or numbers for text. Either side may be at fault."""


class MisplacedOption(ModelError, TypeError):
    """An option of the model was given to a fit, which has no such keyword."""


class FitWarning(UserWarning):
    """A result was returned, but it should not be taken at face value."""


def listing(items: Iterable[object], most: int = 8) -> str:
    """Join the first few items for a message, and count the rest."""
    texts = [str(item) for item in items]
    rest = f" and {len(texts) - most:,} more" if len(texts) > most else ""
    return ", ".join(texts[:most]) + rest


def nearest(wrong: object, known: Iterable[object]) -> object | None:
    """The known name that was most likely meant, if any is close."""

    def plain(name: object) -> str:
        return str(name).strip(" \t\xa0\ufeff").casefold()

    names = {plain(name): name for name in known}
    near = difflib.get_close_matches(plain(wrong), names, n=1)
    return names[near[0]] if near else None


def suggestion(wrong: object, known: Iterable[object]) -> str:
    """A sentence that offers the nearest known name, or else lists them."""
    names = list(known)
    near = nearest(wrong, names)
    if near is not None and str(near) != str(wrong):
        return f"Did you mean {near!r}?"
    return f"Choose from {listing(map(repr, names))}." if names else "There are none."
