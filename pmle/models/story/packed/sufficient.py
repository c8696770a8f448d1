"""Replace independent draws by two weighted values that have the same sufficient statistics.

The likelihood is then exactly the same function of the parameters, at a cost that does not grow
with the rows. It is still computed by the family's `log_prob`, which keeps the digits that a
formula in the natural parameters would lose.
"""

from collections.abc import Callable

import numpy as np

from pmle.models.problem import Part
from pmle.models.story.packed.inputs import RowInputs
from pmle.models.story.variables import key

_FEWEST_ROWS = 256
"""Fewer rows than this are so quick to evaluate that they are left as they are."""
_LEAST_SPREAD = 1e-3
"""The least ratio of sd to mean. Below it, rounding the two values would change their spread."""
_LOG_RATIO_RANGE = (-100, -1e-4)
"""The range of log(geometric mean / mean) for a gamma. Below it the smaller value would be under
1e-87 of the mean, and above it rounding would change the two values' spread."""

Average = Callable[[np.ndarray], float]
Rule = Callable[[np.ndarray, Average], np.ndarray | None]
"""From the draws and their weighted average to the two values, or None if those are unreliable."""


def _normal(x: np.ndarray, average: Average) -> np.ndarray | None:
    """Two values with the same mean and variance."""
    mean = average(x)
    sd = np.sqrt(average((x - mean) ** 2))
    return np.array([mean - sd, mean + sd]) if sd > _LEAST_SPREAD * abs(mean) else None


def _gamma(x: np.ndarray, average: Average) -> np.ndarray | None:
    """Two values with the same arithmetic and geometric means."""
    mean = average(x)
    log_ratio = average(np.log(x / mean))
    upper = 1 + np.sqrt(-np.expm1(2 * log_ratio))
    reliable = _LOG_RATIO_RANGE[0] < log_ratio < _LOG_RATIO_RANGE[1]
    return mean * np.array([np.exp(2 * log_ratio) / upper, upper]) if reliable else None


def _transformed(rule: Rule, forward: np.ufunc, back: np.ufunc) -> Rule:
    return lambda x, average: None if (pair := rule(forward(x), average)) is None else back(pair)


_RULES: dict[str, Rule] = {
    "Normal": _normal,
    "LogNormal": _transformed(_normal, np.log, np.exp),
    "Gamma": _gamma,
    "InverseGamma": _transformed(_gamma, np.reciprocal, np.reciprocal),
    "Exponential": lambda x, average: np.full(2, average(x)),
}


def summary(inputs: RowInputs, weights: np.ndarray | None) -> Part | None:
    """Two rows that stand for all, if the story is one draw whose family does not vary by row."""
    (name, variable), *others = inputs.trace.variables.items()
    if others or inputs.trace.reads or variable.shape or variable.censored:
        return None
    if not variable.builtin or variable.family not in _RULES or inputs.count < _FEWEST_ROWS:
        return None
    x, seen = inputs.arrays[key(name, "value")], inputs.arrays.get(key(name, "seen"))
    negative = weights is not None and weights.min() < 0
    if negative or (variable.family != "Normal" and not x.min() > 0):
        return None
    if seen is not None:
        weights = seen * (1.0 if weights is None else weights)
    total = len(x) if weights is None else weights.sum()
    with np.errstate(all="ignore"):
        pair = _RULES[variable.family](
            x, lambda values: (values if weights is None else values * weights).sum() / total
        )
    if pair is None or not np.isfinite(pair).all():
        return None
    cells = dict.fromkeys(inputs.arrays, np.ones(2, bool)) | {key(name, "value"): pair}
    return Part(cells, np.full(2, total / 2))
