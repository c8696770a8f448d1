"""Fingerprints of columns, which ignore the rows' order and coding, and add up over blocks.

Each value stands for an arbitrary number from 0 to 1, and a fingerprint is their weighted sum.
"""

import hashlib
from collections.abc import Iterable

import numpy as np

from pmle.data.column import Column


def _scrambled(bits: np.ndarray) -> np.ndarray:
    for _ in range(3):
        bits = (bits ^ (bits >> np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(1)
    return bits / 2.0**64


def _marks(values: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(values), 0.0, _scrambled((values + 0.0).view(np.uint64)))


def digests(column: Column, weights: np.ndarray | None) -> list[float]:
    """A fingerprint of each of a column's own columns. Weight 3 is the same as three rows."""
    count = column.values.shape[0] if column.values.ndim else 1
    times = weights if weights is not None and len(weights) == count else np.ones(count)
    if column.sparse:
        cells = column.values.tocoo()
        marks = _marks(_marks(cells.data) + cells.col) * (cells.data != 0)
        return [(marks * times[cells.row]).sum()]
    each = column.values.reshape(count, -1).T
    if column.text:
        hashes = b"".join(hashlib.sha256(own.encode()).digest()[:8] for own in column.levels)
        marks = np.append(np.frombuffer(hashes, np.uint64) / 2.0**64, 0.0)
        return [(marks[codes] * times).sum() for codes in each]
    return [(_marks(cells) * times).sum() for cells in each]


def kinds(every: Iterable[float]) -> dict[float, int]:
    """A number for each fingerprint, the same for those that only rounding parts."""
    rising = np.unique(list(every))
    steps = np.diff(rising, prepend=0.0) > 1e-12 * rising
    return dict(zip(rising.tolist(), np.cumsum(steps).tolist(), strict=True))
