"""Integrate exp(log_f) for a function that a user wrote, with derivatives, inside compiled code.

- `integrand` traces the function, and reads from its graph the values at whose zeros it may step,
  kink or peak. `anchors` finds those zeros, and `panels` has the rules for the stretches between.
- `mesh` splits panels until each is accurate, and `shares` gives the parts of the whole integral.
- `branches` keeps NaN out of a piecewise function's derivatives, and `dense` checks the integral.

In all of them, an array's last axes are a batch of separate integrals.
"""

import os

from pmle.numerics.graphs.jaxprs import Graph, opened


def is_normalizing(graph: Graph) -> bool:
    """Whether a graph is that of a function in this folder."""
    return os.path.dirname(opened(graph).debug_info.func_filename or "") == os.path.dirname(
        __file__
    )
