"""Replace independent draws by one or two weighted values with the same sufficient statistics.

The likelihood is then exactly the same function of the parameters, and is still computed by the
family's own `log_prob`, which keeps the digits that natural parameters would lose.
"""

from collections.abc import Callable

import numpy as np

from pmle.models.problem import Part
from pmle.models.story.inputs import RowInputs
from pmle.models.story.trace import StoryTrace
from pmle.models.story.variables import key

_FEWEST_ROWS = 256
Average = Callable[[np.ndarray], float]


def _normal(x: np.ndarray, average: Average) -> np.ndarray | None:
    mean = average(x)
    sd = np.sqrt(average((x - mean) ** 2))
    # Rounding the two values must not change their spread.
    return np.array([mean - sd, mean + sd]) if sd > 1e-3 * abs(mean) else None


def _gamma(x: np.ndarray, average: Average) -> np.ndarray | None:
    mean = average(x)
    gap = average(np.log(x / mean))
    upper = 1 + np.sqrt(-np.expm1(2 * gap))
    return mean * np.array([np.exp(2 * gap) / upper, upper]) if -100 < gap < -1e-4 else None


def _through(
    rule: Callable[..., np.ndarray | None], forward: np.ufunc, back: np.ufunc
) -> Callable[..., np.ndarray | None]:
    return lambda x, average: (
        None if (points := rule(forward(x), average)) is None else back(points)
    )


_RULES: dict[str, Callable[[np.ndarray, Average], np.ndarray | None]] = {
    "Normal": _normal,
    "LogNormal": _through(_normal, np.log, np.exp),
    "Gamma": _gamma,
    "InverseGamma": _through(_gamma, np.reciprocal, np.reciprocal),
    "Exponential": lambda x, average: np.full(2, average(x)),
}


def summary(trace: StoryTrace, cells: RowInputs, weights: np.ndarray | None) -> Part | None:
    """Two rows that stand for all, if the story is one draw whose family does not vary by row."""
    (name, variable), *others = trace.variables.items()
    plain = not (others or trace.reads or variable.shape or variable.censored) and variable.builtin
    if not plain or cells.count < _FEWEST_ROWS or variable.family not in _RULES:
        return None
    x, seen = cells.arrays[key(name, "value")], cells.arrays.get(key(name, "seen"))
    negative = weights is not None and weights.min() < 0
    if negative or (variable.family != "Normal" and not x.min() > 0):
        return None
    if seen is not None:
        weights = seen * (1.0 if weights is None else weights)
    total = len(x) if weights is None else weights.sum()
    with np.errstate(all="ignore"):
        points = _RULES[variable.family](
            x, lambda v: (v if weights is None else v * weights).sum() / total
        )
    if points is None or not np.isfinite(points).all():
        return None
    return Part(
        dict.fromkeys(cells.arrays, np.ones(2, bool)) | {key(name, "value"): points},
        np.full(2, total / 2),
    )
