"""Pictures that hold a fit against its data."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from scipy.special import ndtri

from pmle.errors import ModelError
from pmle.fitting.outcome import Outcome, outcome
from pmle.fitting.record import Fit, estimation_of
from pmle.plot.canvas import axes, literal

_MOST_POINTS = 20_000
"""A quantile plot of more rows shows a random sample of this many."""
_MOST_BARS = 80
"""A histogram of more bars would be hard to read."""
_MOST_CELLS = 2_000_000
"""How many pairs of a point and a row are evaluated at once, which bounds the memory."""


def _average_cdf(seen: Outcome, points: np.ndarray) -> np.ndarray:
    blocks = np.array_split(points, 1 + len(points) * len(seen.low) // _MOST_CELLS)
    return (
        np.concatenate([seen.cdf(block[:, None]) @ seen.weights for block in blocks if len(block)])
        / seen.weights.sum()
    )


def _bins(x: np.ndarray) -> np.ndarray:
    """Edges for measurements. If those were rounded, each bin holds equally many of the values."""
    edges = np.histogram_bin_edges(x, min(_MOST_BARS, max(5, round(1.5 * len(x) ** 0.5))))
    width = edges[1] - edges[0]
    step = np.diff(np.unique(x)).min(initial=np.inf)
    if not width / 100 < step < np.inf:
        return edges
    width = step * max(1, round(width / step))
    return np.arange(x.min() - step / 2, x.max() + width, width)


def density(
    fit: Fit, name: str | None = None, *, ax: Axes | None = None, label: str | None = None
) -> Axes:
    """The fitted density or mass over a histogram, averaged over the rows' covariates.

    Drawing several fits on one Axes shows the histogram once.

    Args:
        fit: the result of `pmle.fit`.
        name: the draw to show, which may be left out if there is only one.
        ax: the Axes to draw on; by default a new figure's.
        label: the curve's name in the legend; by default the model's.

    Returns:
        The Axes.

    >>> import pmle
    >>> fit = pmle.fit(pmle.iid(pmle.dist.Normal), [1.2, 2.0, 2.3, 3.1, 4.4, 2.7])
    >>> ax = pmle.plot.density(fit)
    """
    seen = outcome(estimation_of(fit), name, given_effects=False)
    if (seen.low != seen.high).any():
        raise ModelError(f"{seen.name!r} is censored, so a histogram would mislead: use plot.qq")
    x, label = seen.low, literal(label or fit.model.name)
    ax = axes(ax, seen.name, "probability" if seen.discrete else "density")
    if seen.discrete:
        width = np.ceil((np.ptp(x) + 1) / _MOST_BARS)
        low, high = (x.min(), x.max()) if seen.labels is None else (0, len(seen.labels) - 1)
        bins = np.arange(low - 0.5, high + width, width)
        # One more count on each side shows the mass that the fit gives to, say, an unseen 0.
        points = bins if width > 1 else np.r_[bins[0] - 1, bins, bins[-1] + 1]
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    else:
        bins = _bins(x)
        points = np.linspace(x.min() - 0.08 * np.ptp(x), x.max() + 0.08 * np.ptp(x), 300)
    if not ax.patches:
        ax.hist(
            x,
            bins.tolist(),
            weights=seen.weights,
            density=True,
            color="0.85",
            edgecolor="white",
            label="data",
        )
    heights = np.diff(_average_cdf(seen, points)) / np.diff(points)
    middles = (points[1:] + points[:-1]) / 2
    if seen.discrete:
        shown = (heights > 0) | ((bins[0] < middles) & (middles < bins[-1]))
        middles, heights = middles[shown], heights[shown]
    ax.plot(middles, heights, "o" if seen.discrete else "-", label=label)
    if seen.labels is not None:
        ax.set_xticks(range(len(seen.labels)), map(literal, seen.labels))
    ax.legend(frameon=False)
    return ax


def qq(fit: Fit, name: str | None = None, *, ax: Axes | None = None, seed: int = 0) -> Axes:
    """Quantile residuals against the standard normal, which they follow if the model is right.

    The residual of a count or a censored value is drawn at random within its range.

    Args:
        fit: the result of `pmle.fit`.
        name: the draw to show, which may be left out if there is only one.
        ax: the Axes to draw on; by default a new figure's.
        seed: the seed of those random draws.

    Returns:
        The Axes.

    >>> import pmle
    >>> fit = pmle.fit(pmle.iid(pmle.dist.Normal), [1.2, 2.0, 2.3, 3.1, 4.4, 2.7])
    >>> ax = pmle.plot.qq(fit)
    """
    seen = outcome(estimation_of(fit), name, given_effects=False)
    rng, count, total = np.random.default_rng(seed), len(seen.low), seen.weights.sum()
    if (seen.weights % 1).any() or total > _MOST_POINTS:
        rows = rng.choice(
            count, min(_MOST_POINTS, max(round(total), count)), p=seen.weights / total
        )
    else:
        rows = seen.repeated()
    residuals = np.sort(seen.quantile_residuals(rng, rows))
    ax = axes(ax, "standard normal quantile", f"quantile residual of {seen.name}")
    ax.axline((0, 0), slope=1, color="0.6", linewidth=1)
    ax.plot(ndtri((np.arange(len(rows)) + 0.5) / len(rows)), residuals, ".")
    return ax
