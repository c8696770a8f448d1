"""The errors and warnings of pmle, and helpers that word their messages."""

import difflib
import textwrap
from collections.abc import Iterable

_MOST_CHARACTERS = 300
"""How much of another library's message is quoted."""


class DataError(ValueError):
    """The data cannot be used. The message names the column, row or value.

    >>> import pmle
    >>> pmle.fit(pmle.iid(pmle.dist.Poisson), [2, 0, -1])
    Traceback (most recent call last):
    pmle.errors.DataError: column 'x', row 2 is -1, which is outside the support of Poisson...
    """


class EmptyError(DataError):
    """No row contributes to the likelihood. One block of streamed data may be empty in this way."""


class ModelError(ValueError):
    """The model or an option cannot be used. The message names the parameter, variable or option.

    >>> import pmle
    >>> pmle.fit(pmle.iid(pmle.dist.Poisson), [2, 0, 1], missing="skip")
    Traceback (most recent call last):
    pmle.errors.ModelError: missing must be "error" or "drop", not 'skip'
    """


class TypeMismatch(DataError, ModelError):
    """A model uses text as numbers, or numbers as text. The model or the data may be at fault."""


class MisplacedOption(ModelError, TypeError):
    """An option of the model was given to a fit, which has no such keyword."""


class FitWarning(UserWarning):
    """A result was returned, but it is doubtful, as when a fit has not converged.

    To raise it as an exception:

    >>> import warnings, pmle
    >>> with warnings.catch_warnings(action="error", category=pmle.FitWarning):
    ...     fit = pmle.fit(pmle.iid(pmle.dist.Normal), [1.0, 1.0, 1.0])
    Traceback (most recent call last):
    pmle.errors.FitWarning: Normal did not converge ...
    """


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


def described(error: Exception) -> str:
    """An exception's type, and the start of its message on one line."""
    message = textwrap.shorten(str(error), _MOST_CHARACTERS, placeholder=" ...").rstrip(".")
    return f"{type(error).__name__}: {message}" if message else type(error).__name__
