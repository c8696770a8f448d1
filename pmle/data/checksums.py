"""Notice an edit to an array that was too large to copy."""

import numpy as np
import xxhash

from pmle.data.column import LARGEST_COPY
from pmle.data.dataset import Dataset
from pmle.errors import DataError

_BLOCK_BYTES = 1 << 22
"""An array is hashed in blocks of about this size, so that a strided one is never copied whole."""


def _checksum(array: np.ndarray) -> int:
    rows, digest = array.T if array.flags.f_contiguous else array, xxhash.xxh3_64()
    for block in np.array_split(rows, min(1 + rows.nbytes // _BLOCK_BYTES, len(rows))):
        digest.update(np.ascontiguousarray(block).view(np.uint8).data)
    return digest.intdigest()


class Checksums:
    """Checksums of the large arrays that a data set shares with its user."""

    def __init__(self, data: Dataset) -> None:
        arrays = data.borrowed(LARGEST_COPY)
        self._known = {name: (array, _checksum(array)) for name, array in arrays.items()}

    def require_unchanged(self) -> None:
        """Raise if one of the arrays has been edited since its checksum was taken."""
        for name, (array, checksum) in self._known.items():
            if _checksum(array) != checksum:
                raise DataError(
                    f"column {name!r} has been edited since the fit, which did not copy so large "
                    "an array. Fit again, or give pmle.fit a copy."
                )
