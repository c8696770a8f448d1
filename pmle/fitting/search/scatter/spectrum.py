"""The frequencies at which one variable oscillates along another, from their periodogram.

A long series has thousands of narrow maxima in a frequency, which random draws would miss.
"""

import numpy as np
from scipy import fft

_CELLS_PER_ROW, _MOST_CELLS, _PADDING = 8, 2**18, 4
"""Rows are summed into a regular grid this fine, and padded so that a peak has several points."""
_BANDS = 12
"""The background is estimated in this many bands, evenly spaced in the log of the frequency."""
_MOST_PEAKS = 4
"""So many of the highest peaks are kept, and so many of those that stand out most."""


def strong_frequencies(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Angular frequencies, and a weight for each. Both variables must be finite, and must vary."""
    levels, span = np.unique(x), np.ptp(x)
    steps = span / np.median(np.diff(levels))
    cells = int(min(_CELLS_PER_ROW * max(steps, len(levels)), _MOST_CELLS))
    sums = np.bincount(np.rint((x - levels[0]) / span * cells).astype(int), y - y.mean())
    length = fft.next_fast_len(_PADDING * len(sums), real=True)
    # Beyond half a cycle a row, a regular series only repeats itself.
    power = np.abs(fft.rfft(sums, length)[: int(length / cells * steps / 2) + 2]) ** 2
    edges = np.unique(np.geomspace(_PADDING * _BANDS, len(power) + 1, _BANDS).astype(int))
    bands = [band for band in np.split(power, np.sort(edges)) if band.size]
    background = np.concatenate([np.full(len(band), np.median(band)) for band in bands])
    peaks = 1 + np.flatnonzero((power[1:-1] > power[:-2]) & (power[1:-1] >= power[2:]))
    heights = power[peaks], power[peaks] / (background[peaks] + power.max() * 1e-16)
    tops = [np.argsort(-height)[:_MOST_PEAKS] for height in heights]
    weights = [height[top] / height[top].sum() for height, top in zip(heights, tops, strict=True)]
    return 2 * np.pi * peaks[np.ravel(tops)] / length * cells / span, np.ravel(weights) / 2
