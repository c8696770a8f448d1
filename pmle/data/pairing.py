"""Check and align the indexes of pandas objects, whose rows may be in different orders."""

from typing import TYPE_CHECKING

import numpy as np

from pmle.errors import DataError

if TYPE_CHECKING:
    import pandas as pd


def index_of(source: object) -> "pd.Index | None":
    """The index of a pandas Series or DataFrame, and None for anything else."""
    return source.index if hasattr(source, "iloc") else None  # type: ignore[attr-defined]


def require_same_order(name: str, index: "pd.Index", other_name: str, other: "pd.Index") -> None:
    """Refuse indexes of one length that share labels, but hold them in different rows.

    Indexes that share no label belong to separate samples, so they are paired by position.
    """
    if len(index) != len(other) or index.equals(other):
        return
    index, other = index.to_flat_index(), other.to_flat_index()
    moved = index.isin(other) & (np.asarray(index, object) != np.asarray(other, object))
    for row in np.flatnonzero(moved)[:1]:
        raise DataError(
            f"{name} and {other_name} have different indexes: row {row} is labelled "
            f"{index[[row]].tolist()[0]!r} in one and {other[[row]].tolist()[0]!r} in the other. "
            "Put them in one DataFrame to pair them by label, or pass .to_numpy() to pair them by "
            "position."
        )


def alignment(
    name: str, index: "pd.Index", other_name: str, other: "pd.Index"
) -> np.ndarray | slice:
    """The rows of `other` in the order of `index`."""
    if not index.equals(other) and index.is_unique and other.is_unique:
        order = other.to_flat_index().get_indexer(index.to_flat_index())
        if order.min() >= 0:
            return order
    require_same_order(name, index, other_name, other)
    return slice(None)
