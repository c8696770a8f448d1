"""Start values for the correlation of an `AR1` latent, whatever the unit of its times."""

import numpy as np

from pmle.errors import ModelError
from pmle.models.story.packed.inputs import RowInputs
from pmle.models.story.variables import grouping_of_series

_NEIGHBOURS = 0.5
"""A fit begins with this correlation between rows that are a typical gap apart."""
_LEAST_IF_SIGNED, _LEAST_IF_POSITIVE = 1e-8, 1e-100
"""The least `rho` that keeps its digits, in a range that spans 0 and in one that begins there."""


def first_correlations(inputs: RowInputs) -> dict[str, np.ndarray]:
    """A start for each parameter of an `AR1` that is bounded by 1, unless the gaps are 1."""
    trace, starts = inputs.trace, {}
    for name, times in inputs.times.items():
        if (variable := trace.variables[name]).family != "AR1":
            continue
        series = inputs.groups[grouping_of_series(variable)]
        order = np.lexsort([times, series])
        gaps = np.diff(times[order])[np.diff(series[order]) == 0]
        if not gaps.any() or (gap := float(np.median(gaps[gaps > 0]))) == 1:
            continue
        for block in (trace.layout.blocks[each] for each in trace.parameters[name]):
            declared, is_free = block.declaration, trace.layout.free[block.scalars].all()
            if declared.kind != "interval" or declared.high != 1 or declared.low > 0:
                continue
            if not is_free or declared.init is not None:
                continue
            rho = _NEIGHBOURS ** (1 / gap)
            if rho < (_LEAST_IF_SIGNED if declared.low < 0 else _LEAST_IF_POSITIVE):
                raise ModelError(
                    f"{block.name} is the correlation over one unit of {variable.along!r} (a day, "
                    f"for dates). But rows are typically {gap:.3g} of that apart, so it would "
                    "be too near 0 to estimate: give the times as numbers, in a smaller unit."
                )
            starts[block.name] = np.full((1, *block.shape), rho)
    return starts
