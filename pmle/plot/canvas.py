"""What all the pictures share."""

import matplotlib.pyplot as plt
from matplotlib.axes import Axes


def literal(text: object) -> str:
    """Text that matplotlib will not read as mathematics."""
    return str(text).replace("$", r"\$")


def axes(ax: Axes | None, x: object, y: object) -> Axes:
    """The given Axes or a new one, labelled."""
    ax = ax or plt.subplots(layout="constrained")[1]
    ax.set(xlabel=literal(x), ylabel=literal(y))
    return ax
