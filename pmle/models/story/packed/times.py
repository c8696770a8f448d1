"""Read the column that a latent lies `along` as numbers: times, or the positions of levels."""

import datetime
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, cast

import numpy as np

from pmle.data.column import Column
from pmle.data.dataset import Dataset
from pmle.data.labels import Label, lookup_key, sort_of
from pmle.errors import DataError
from pmle.models.story.variables import Variable

if TYPE_CHECKING:
    from pmle.models.story.definition import StoryDefinition

_EPOCH, _DAY = datetime.datetime(1970, 1, 1), datetime.timedelta(days=1)


def _counts_levels(variable: Variable, column: Column) -> bool:
    """Whether the column's values stand for their positions among its levels."""
    assert variable.process is not None
    is_text = column.text and bool(column.levels) and sort_of(column.levels[0]) == "text"
    return is_text or bool(variable.process.matrices)


def with_levels(
    variables: Iterable[Variable], data: Dataset, model: "StoryDefinition"
) -> Iterator[str]:
    """The columns in these data that latents lie along, and whose levels the model must keep."""
    for variable in variables:
        if variable.along and variable.along in data:
            column, fitted = data[variable.along], model.forms.get(variable.along)
            if fitted and column.missing is None and column.text != (fitted.kind == "U"):
                then = "numbers" if column.text else "dates or text"
                raise DataError(f"{column.describe((0,))}, but it held {then} in the fit")
            if _counts_levels(variable, column):
                if fitted and fitted.kind == "U" and column.name not in model.levels:
                    raise DataError(
                        f"column {column.name!r} is text, but it held dates in the fit: convert "
                        "it to dates, as pandas.to_datetime does"
                    )
                yield variable.along


def days(labels: Sequence[Label]) -> np.ndarray:
    """Dates as days since 1970."""
    moments = [cast(datetime.datetime, lookup_key(label)) for label in labels]
    return np.array(
        [(at - _EPOCH.replace(tzinfo=at.tzinfo and datetime.UTC)) / _DAY for at in moments]
    )


def times_of(variable: Variable, column: Column, model: "StoryDefinition") -> np.ndarray:
    """Each row's time. The column must have no missing cells."""
    name, process, levels = variable.name, variable.process, model.levels.get(column.name, ())
    assert process is not None
    if column.sparse or column.values.ndim != 1:
        raise DataError(f"{name!r} lies along {column.name!r}, which must have one value a row")
    fitted_text = bool(levels) and sort_of(levels[0]) == "text"
    if _counts_levels(variable, column) or fitted_text:
        if fitted_text and column.name in model.unordered:
            raise DataError(
                f"{name!r} lies along {column.name!r}, which is text and so needs an order: give "
                f"the story levels={{{column.name!r}: [...]}}, or use numbers or dates."
                f"{column.why_text()}"
            )
        if process.matrices and (size := process.matrices[0].shape[0]) != len(levels):
            raise DataError(
                f"the matrices of {name!r} have {size:,} rows, but {column.name!r} has "
                f"{len(levels):,} levels. Row i belongs to level i, so list them all, seen or not, "
                f"in the story's levels={{{column.name!r}: [...]}}."
            )
        return column.codes(levels).astype(float)
    times = days(column.levels)[column.values] if column.text else column.values.astype(float)
    for row in np.flatnonzero(~np.isfinite(times))[:1]:
        raise DataError(f"{column.describe((int(row),))}, but {name!r} needs finite times")
    for row in np.flatnonzero(times % 1)[: process.order == 2]:
        raise DataError(
            f"{column.describe((int(row),))}, but {name!r} is a walk of order 2, which needs whole "
            "times: count them in steps"
        )
    return times


def labels_at(variable: Variable, times: np.ndarray, model: "StoryDefinition") -> list[Label]:
    """The values that a fitted model's column has at these times. This undoes `times_of`."""
    assert variable.process is not None and variable.along is not None
    levels = model.levels.get(variable.along, ())
    if variable.process.matrices or (levels and sort_of(levels[0]) == "text"):
        return [levels[k] for k in times.astype(int)]
    is_whole = not (times % 1).any()
    if model.forms[variable.along].kind != "U":
        return (times.astype(int) if is_whole else times).tolist()
    return [(_EPOCH.date() if is_whole else _EPOCH) + time * _DAY for time in times.tolist()]
