"""Which parameters the option `reml` integrates out."""

import numpy as np

from pmle.errors import ModelError
from pmle.params.layout import Layout


def integrated_scalars(layout: Layout, names: tuple[str, ...]) -> np.ndarray:
    """A mask of the free scalars that these names stand for. A linear's name means its "coef"."""
    chosen = np.zeros(layout.count, bool)
    for name in names:
        within = [inner for inner in layout.blocks if inner.startswith(f"{name}.")]
        for inner in [f"{name}.coef"] if f"{name}.coef" in within else within or [name]:
            chosen[layout.locate(inner, "reml")] = True
    for block in layout.blocks.values():
        ends = layout.low[block.scalars], layout.high[block.scalars]
        is_real = block.declaration.kind == "interval" and np.isinf(ends).all()
        if chosen[block.scalars].any() and not is_real:
            raise ModelError(
                f"reml integrates over the whole real line, but {block.name} is not declared "
                "pmle.real. Name the coefficients of the mean, and not the variances."
            )
    return chosen & layout.free
