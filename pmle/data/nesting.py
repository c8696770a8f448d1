"""Nested dicts of data, which a `Dataset` holds as columns with dotted names."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any, Self

import numpy as np

from pmle.errors import DataError

Path = tuple[Hashable, ...]


class NestedName(str):
    """A column's name within nested dicts, such as "muon.mass", with the keys that lead to it."""

    path: Path

    def __new__(cls, *path: Hashable) -> Self:
        name = super().__new__(cls, ".".join(map(str, path)))
        name.path = path
        return name

    def __getnewargs__(self) -> Path:  # type: ignore[override]
        return self.path


def path_of(name: Hashable) -> Path:
    """The keys that lead to a column."""
    return name.path if isinstance(name, NestedName) else (name,)


def name_at(path: Path) -> Hashable:
    """The name of the column that these keys lead to."""
    return NestedName(*path) if len(path) > 1 else path[0]


def keys_within(names: Iterable[Hashable], path: Path) -> Path:
    """The keys of the dict that a path leads to. There are none if it leads to no dict."""
    paths, depth = map(path_of, names), len(path)
    return tuple(dict.fromkeys(p[depth] for p in paths if len(p) > depth and p[:depth] == path))


def _holds_columns(value: object) -> bool:
    """Whether it is a dict, other than one of cells by row number, as pandas' `to_dict` makes."""
    if not isinstance(value, Mapping):
        return False
    return not all(isinstance(key, int) and np.isscalar(cell) for key, cell in value.items())


def flattened(data: Mapping[Any, Any], path: Path = ()) -> dict[Any, Any]:
    """The columns of nested dicts, side by side."""
    columns: dict[Any, Any] = {}
    for key in data:
        own, value = (*path, key), data[key]
        inner = flattened(value, own) if _holds_columns(value) else {name_at(own): value}
        for name in inner.keys() & columns.keys():
            raise DataError(f"two columns of the nested data have the name {name!r}: rename one")
        columns |= inner
    return columns


def nested(columns: Mapping[Any, Any]) -> dict[Any, Any]:
    """The dicts that these columns were `flattened` from."""
    whole: dict[Any, Any] = {}
    for name, column in columns.items():
        inner, (*outer_keys, key) = whole, path_of(name)
        for outer in outer_keys:
            inner = inner.setdefault(outer, {})
        inner[key] = column
    return whole
