"""Fingerprints of columns, which tell whether two fits used the same data.

Each value is hashed to a number from 0 to 1, and a fingerprint is the weighted sum of those. So it
does not depend on the order of the rows or on how text is coded, and it adds up over blocks.
"""

import hashlib
import math
from collections.abc import Iterable

import numpy as np

from pmle.data.column import Column
from pmle.data.labels import lookup_key

_SAME_TOLERANCE = 1e-12
"""Fingerprints within this relative distance are equal, since the order of a sum rounds it."""


def _scrambled(bits: np.ndarray) -> np.ndarray:
    """Hash 64-bit integers to numbers from 0 to 1, by rounds of xor-shift and multiplication."""
    for _ in range(3):
        bits = (bits ^ (bits >> np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(1)
    return bits / 2.0**64


def _hashed(values: np.ndarray) -> np.ndarray:
    """Hash floats, with 0 for a missing one. Adding 0.0 makes -0.0 hash like 0.0."""
    return np.where(np.isnan(values), 0.0, _scrambled((values + 0.0).view(np.uint64)))


def digests(column: Column, weights: np.ndarray | None) -> list[float]:
    """A fingerprint for each element of a column's rows. A weight of 3 counts as three rows."""
    count = column.values.shape[0] if column.values.ndim else 1
    row_weights = weights if weights is not None and len(weights) == count else np.ones(count)
    if column.sparse:
        cells = column.values.tocoo()
        hashed = _hashed(_hashed(cells.data) + cells.col) * (cells.data != 0)
        return [(hashed * row_weights[cells.row]).sum()]
    elements = column.values.reshape(count, math.prod(column.values.shape[1:])).T
    if column.text:
        texts = (str(lookup_key(label)).encode() for label in column.levels)
        hashes = b"".join(hashlib.sha256(text).digest()[:8] for text in texts)
        hashed = np.append(np.frombuffer(hashes, np.uint64) / 2.0**64, 0.0)
        return [(hashed[codes] * row_weights).sum() for codes in elements]
    return [(_hashed(cells) * row_weights).sum() for cells in elements]


def kinds(every: Iterable[float]) -> dict[float, int]:
    """Number the fingerprints, giving one number to those that differ only by rounding."""
    ascending = np.unique(list(every))
    steps = np.diff(ascending, prepend=0.0) > _SAME_TOLERANCE * ascending
    return dict(zip(ascending.tolist(), np.cumsum(steps).tolist(), strict=True))
