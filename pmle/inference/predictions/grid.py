"""The rows of a prediction: the user's, or a reference grid as in emmeans, and their averages."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

from pmle.data.column import Column, to_column
from pmle.data.dataset import Dataset, Selection, View
from pmle.data.labels import lookup_key, positions
from pmle.errors import DataError, ModelError, listing
from pmle.inference.predictions import nesting
from pmle.inference.predictions.columns import FittedColumns
from pmle.models.story.packed.inputs import row_count

_MOST_ROWS = 2_000_000
"""The most rows that a grid may have."""


@dataclass(frozen=True)
class Rows:
    """Rows to predict, and how their predictions become the entries that the user sees."""

    data: Dataset
    groupings: tuple[str, ...]
    """The groupings in which each row's group is given."""
    labels: Sequence[str] | None = None
    """The label of each entry, unless the entries are the user's own rows."""
    averages: csr_array | None = None
    """Each entry's weights on the rows, if it is not just one of them."""
    notes: tuple[str, ...] = ()
    places: np.ndarray | None = None
    """For a grid, each entry's position along the columns that label it."""


def grid(
    columns: FittedColumns, read: Sequence[str], at: Mapping[str, object], by: Sequence[str]
) -> Rows:
    """Every combination of the factors among `read`, and of the values in `at`."""
    columns.require_known(at, "at")
    columns.require_known(by, "by")
    factors = [name for name in read if columns.is_factor(name)]
    varied = [name for name in dict.fromkeys([*factors, *by]) if name not in at]
    axes = {}
    for name in varied:
        # A level that has no rows would make every average over its factor inestimable.
        unused = columns.empty_levels(name) if by and name not in by else ()
        axes[name] = to_column(name, [x for x in columns.levels(name) if x not in unused])
    axes |= _given_axes(columns, at)
    means = {name: columns.mean(name) for name in read if name not in axes}
    index = _combinations({name: column.values.shape[0] for name, column in axes.items()})
    table = {name: _repeated(column, index[name]) for name, column in axes.items()}
    count = math.prod(column.values.shape[0] for column in axes.values())
    numbers = {name: np.repeat([mean], count, 0).astype(float) for name, mean in means.items()}

    inner, outer = _enclosing_groups(columns, at, by, table)
    table |= outer
    numbers = {name: values for name, values in numbers.items() if name not in outer}
    groupings = _given_groupings(columns, [*at, *by, *outer])
    free = [name for name in (*table, *numbers) if name not in at]
    kept, is_own = _keep_groups_own(columns, [*groupings, *inner], free, table, numbers)
    table |= {name: to_column(name, values) for name, values in numbers.items()}
    table = {name: _repeated(column, kept) for name, column in table.items()}

    notes = [f"At each group's own value: {listing(is_own)}."] if is_own else []
    own = {name for name, rows in is_own.items() if rows[kept].all()}
    if held := {name: mean for name, mean in means.items() if name not in own}:
        texts = (f"{name} = {mean:.6g}" if not mean.ndim else name for name, mean in held.items())
        notes.append(f"At their means: {listing(texts)}.")
    if by and (averaged := [n for n in axes if n not in (*by, *own) and index[n].any()]):
        notes.append(f"Averaged with equal weights over {listing(averaged)}.")
    shown = {name: (_texts(axes[name]), index[name][kept]) for name in by or axes}
    labels, places, averages = _averages(shown, np.ones(len(kept)))
    return Rows(Dataset(table), groupings, labels, averages if by else None, tuple(notes), places)


def _enclosing_groups(
    columns: FittedColumns, at: Mapping[str, object], by: Sequence[str], table: Mapping[str, Column]
) -> tuple[list[str], dict[str, Column]]:
    """Find the groups that a named group lies within, as a class lies within a school.

    Returns:
        The named columns whose groups lie within others, and those others' columns.
    """
    parts = dict.fromkeys(part for parts in columns.groupings.values() for part in parts)
    inner, outer = [], dict[str, Column]()
    for name in (part for part in parts if part in (*at, *by) and not columns.is_time(part)):
        if not (others := [part for part in parts if part not in (name, *at)]):
            continue
        training = columns.training_rows(
            f"only the training rows tell if each {name} lies within one {listing(others)}. "
            "Predict for rows of data"
        )
        found = nesting.own_values(training.data, {name: table[name]}, others)
        for other, (rows, own) in found.items():
            if other not in table and len(rows) < len(table[name].values):
                raise DataError(
                    f"each {name} lies within one {other}, and at names a {name} that the fit has "
                    f"not seen: give its {other} in at= too, or predict for rows of data"
                )
            outer[other] = table[other] if other in table else to_column(other, own.as_given())
        inner += [name] if found else []
    return inner, outer


def _keep_groups_own(
    columns: FittedColumns,
    groupings: Sequence[str],
    free: Sequence[str],
    table: Mapping[str, Column],
    numbers: Mapping[str, np.ndarray],
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Give each named group its own value of those `free` columns that are constant within groups.

    The values of `numbers` are replaced. The rows in which `table` has another level are left out.

    Returns:
        The rows that are kept, and for each such column, which rows have their group's value.
    """
    count = max((len(column.values) for column in table.values()), default=1)
    kept, is_own = np.ones(count, bool), dict[str, np.ndarray]()
    for per in groupings:
        parts = {part: table[part] for part in ([per] if per in table else columns.groupings[per])}
        if not (names := [name for name in free if name not in parts]):
            continue
        training = columns.training_rows(
            f"only the training rows tell if each {per} has its own {listing(names)}. Give those "
            "in at=, or predict for rows of data"
        )
        for name, (rows, own) in nesting.own_values(training.data, parts, names).items():
            earlier = is_own.setdefault(name, np.zeros(count, bool))
            if name in table:
                kept[rows] &= nesting.agree(_repeated(table[name], rows), own)
            else:
                same = (numbers[name][rows] == own.values).all(tuple(range(1, own.values.ndim)))
                kept[rows] &= same | ~earlier[rows]
                numbers[name][rows] = own.values
            earlier[rows] = True
    if not kept.any():
        raise DataError(f"the groups that are named differ in {listing(is_own)}: give that in at=")
    return np.flatnonzero(kept), {name: rows for name, rows in is_own.items() if rows.any()}


def given_rows(
    columns: FittedColumns, data: Dataset, at: Mapping[str, object], by: Sequence[str]
) -> Rows:
    """The user's rows, each of them once for every combination of the values in `at`."""
    columns.require_known(at, "at")
    groupings = _given_groupings(columns, [*data.names, *at])
    if not (at or by):
        return Rows(data, groupings)
    if data.bare:
        raise DataError("with at= or by=, the data must be a dict or a table, not one bare array")
    read = [name for name in (*columns.names, *by) if name in data and name not in at]
    count, axes = row_count(data, read or data.names[:1]), _given_axes(columns, at)
    sizes = {name: column.values.shape[0] for name, column in axes.items()}
    index = _combinations(dict([(None, count), *sizes.items()]))

    def repeated(name: str) -> Column:
        return _repeated(axes[name], index[name]) if name in at else data[name].take(index[None])

    table = Selection(View(data, repeated), dict.fromkeys([*data.names, *at]))
    shown = {name: (_texts(column), index[name]) for name, column in axes.items()}
    if not by:
        shown = {"row": (list(map(str, range(count))), index[None])} | shown
    else:
        shown = {name: shown.get(name) or _levels_of(columns, table[name]) for name in by}
    weights, notes = columns.weights_of(data, count) if by else (np.ones(count), ())
    labels, _, averages = _averages(shown, weights[index[None]])
    return Rows(table, groupings, labels, averages if by else None, notes)


def _given_groupings(columns: FittedColumns, names: Sequence[str]) -> tuple[str, ...]:
    groupings = columns.groupings.items()
    return tuple(per for per, parts in groupings if per in names or set(parts) <= set(names))


def _given_axes(columns: FittedColumns, at: Mapping[str, object]) -> dict[str, Column]:
    """The values in `at` as columns. One value may be given without a list around it."""
    axes = {}
    for name, given in at.items():
        single = np.ndim(given) == len(columns.shape(name))  # type: ignore[arg-type]
        column = axes[name] = to_column(name, [given] if single else given)
        if column.values.shape[1:] != columns.shape(name) or not column.values.shape[0]:
            raise DataError(f"at must give {name!r} one value or a list of them, not {given!r}")
        if column.missing is not None:
            raise DataError(f"at gives {name!r} a missing value")
    return axes


def _combinations(sizes: Mapping[str | None, int]) -> dict[str | None, np.ndarray]:
    """Each row's position along each axis. The last axis varies fastest."""
    if (count := math.prod(sizes.values())) > _MOST_ROWS:
        named = listing(f"{name or 'the data'} ({size:,})" for name, size in sizes.items())
        raise ModelError(
            f"the combinations of {named} make {count:,} rows, and the limit is {_MOST_ROWS:,}: "
            "give fewer values in at="
        )
    return dict(
        zip(sizes, np.indices(tuple(sizes.values())).reshape(len(sizes), count), strict=True)
    )


def _repeated(column: Column, index: np.ndarray) -> Column:
    return dataclasses.replace(column, values=column.values[index])


def _texts(column: Column) -> list[str]:
    """How a label shows each of a column's values. A vector is shown by its position."""
    if column.values.ndim > 1:
        return [f"#{k}" for k in range(column.values.shape[0])]
    return [f"{x:.6g}" if isinstance(x, float) else str(x) for x in column.as_given().tolist()]


def _levels_of(columns: FittedColumns, column: Column) -> tuple[list[str], np.ndarray]:
    """The levels of a column of the user's, in the model's order, and each row's among them."""
    known = columns.model.levels.get(column.name, ())
    listed = positions(known)
    levels = (*known, *(label for label in column.levels if lookup_key(label) not in listed))
    return list(map(str, levels)), column.groups(levels)


def _averages(
    shown: Mapping[str, tuple[list[str], np.ndarray]], weights: np.ndarray
) -> tuple[list[str], np.ndarray, csr_array]:
    """Each combination of some columns' values that occurs: its label, place and rows' shares.

    Each column is given as the texts of its values, and each row's position among those.
    """
    codes = np.reshape([index for _, index in shown.values()], (len(shown), len(weights))).T
    rows = np.flatnonzero(weights)
    found, entry = np.unique(codes[rows], axis=0, return_inverse=True)
    shares = weights[rows] / np.bincount(entry, weights[rows])[entry]
    texts = [[f"{name}={text}" for text in texts] for name, (texts, _) in shown.items()]
    labels = [", ".join(axis[k] for axis, k in zip(texts, at, strict=True)) for at in found]
    return labels, found, csr_array((shares, (entry, rows)), (len(found), len(weights)))
