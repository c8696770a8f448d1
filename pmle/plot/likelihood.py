"""Pictures of the objective, and of the intervals that it gives."""

from statistics import NormalDist

import jax
import numpy as np
from matplotlib.axes import Axes
from scipy.interpolate import PchipInterpolator

from pmle.errors import ModelError, listing
from pmle.fitting.result import Fit
from pmle.inference import profile as profiles
from pmle.inference.estimates import Estimates, Quantity, require_maximum
from pmle.inference.pinning import Pinner
from pmle.inference.wald import wald
from pmle.params.transforms import link, link_slope, unlink
from pmle.plot.canvas import axes, literal

_GRID = 25


def trace(fit: Fit, *, ax: Axes | None = None) -> Axes:
    """How far the objective was below its final value at each step, on a log scale."""
    ax = axes(ax, "step", "objective still to gain")
    ax.plot(fit.trace.max() - fit.trace, ".-")
    ax.set_yscale("symlog", linthresh=1e-8)
    ax.set_ylim(bottom=0)
    ax.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    return ax


def profile(
    result: Fit | profiles.Profile, name: str | None = None, *, ax: Axes | None = None
) -> Axes:
    """One profile curve, from a fit or from `pmle.profile`, with its interval's level."""
    if isinstance(result, Fit):
        result, name = profiles.profile(result, name), None
    if name not in result.curves and (name is not None or len(result.curves) != 1):
        raise ModelError(f"name the curve to show: one of {listing(map(repr, result.curves))}")
    name = name or result.names[0]
    values, drops = result.curves[name]
    ax = axes(ax, name, "profile log-likelihood, from its maximum")
    # The signed root is nearly a straight line, so it interpolates well.
    centre = result._flat["value"][result.names.index(name)]
    known = np.isfinite(drops) & np.append(True, np.diff(values) > 1e-6 * np.ptp(values))
    if known.sum() > 2 and drops[known].min() > -1e-4:
        roots = np.sign(values - centre) * np.sqrt(np.abs(drops))
        smooth = PchipInterpolator(values[known], roots[known])
        values = np.interp(
            np.linspace(0, known.sum() - 1, 300), np.arange(known.sum()), values[known]
        )
        drops = smooth(values) ** 2
    ax.plot(values, -drops)
    level = -(NormalDist().inv_cdf(0.5 + result.level / 2) ** 2) / 2
    ax.axhline(
        level, color="0.6", linestyle="--", linewidth=1, label=f"{100 * result.level:g}% interval"
    )
    if values[0] > 0 and values[-1] > 1e3 * values[0]:
        ax.set_xscale("log")
    ax.legend(frameon=False)
    return ax


def contour(fit: Fit, x: str, y: str, *, ax: Axes | None = None) -> Axes:
    """Likelihood regions of two scalars, at 50, 90, 95 and 99%, with all others at their best."""
    require_maximum(fit, "a contour")
    places = [fit._layout.locate(name, "contour") for name in (x, y)]
    if any(place.size != 1 for place in places) or x == y:
        raise ModelError("a contour needs two different scalars, such as 'beta[0]' and 'beta[1]'")
    entries = [int(place.item()) for place in places]
    ends = fit._layout.low[entries], fit._layout.high[entries]
    values = fit._values[entries]
    scales = fit._errors[entries] * link_slope(values, *ends)
    if not (scales > 0).all():
        raise ModelError(
            f"a contour needs standard errors for {x} and {y}, but see the fit's findings"
        )
    grid = link(values, *ends) + np.linspace(-4.5, 4.5, _GRID)[:, None] * scales
    drops = np.zeros((_GRID, _GRID))
    with jax.enable_x64():
        pinner = Pinner(fit, Quantity(fit, None))
        for i, j in np.ndindex(drops.shape):
            target = np.array([grid[j, 0], grid[i, 1]])
            point = pinner.settle(fit._verdict.z, entries, target, scales * 3e-3)
            drops[i, j] = (
                point.drop if np.all(np.abs(point.links - target) < 0.05 * scales) else np.nan
            )
    ax = axes(ax, x, y)
    levels = {-np.log1p(-level): f"{100 * level:g}%" for level in (0.5, 0.9, 0.95, 0.99)}
    lines = ax.contour(
        *unlink(grid, *ends).T,
        np.sqrt(np.abs(drops)),
        np.sqrt(list(levels)),
        colors="C0",
        linewidths=1,
    )
    ax.clabel(lines, fmt=dict(zip(lines.levels, levels.values(), strict=True)))
    ax.plot(*values, "+", color="black")
    return ax


def estimates(result: Fit | Estimates, *, ax: Axes | None = None) -> Axes:
    """Estimates with their intervals; Wald's, if given a fit. An arrow marks an open end."""
    result = wald(result) if isinstance(result, Fit) else result
    value, lower, upper = (result._flat[name] for name in ("value", "lower", "upper"))
    ax, rows = axes(ax, f"estimate and {100 * result.level:g}% interval", ""), np.arange(len(value))
    finite = np.concatenate([value, lower, upper])
    finite = finite[np.isfinite(finite)]
    left, right = finite.min() - 0.1 * np.ptp(finite), finite.max() + 0.1 * np.ptp(finite)
    ax.hlines(rows, np.maximum(lower, left), np.minimum(upper, right))
    ax.plot(value, rows, "o", color="C0")
    for end, edge, marker in ((lower, left, "<"), (upper, right, ">")):
        ax.plot(np.where(np.isinf(end), edge, np.nan), rows, marker, color="C0")
    ax.set_yticks(rows, map(literal, result.names))
    ax.set_ylim(len(rows) - 0.5, -0.5)
    return ax
