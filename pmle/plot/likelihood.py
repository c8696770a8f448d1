"""Pictures of the objective, and of the intervals that it gives."""

import numpy as np
from matplotlib.axes import Axes
from scipy.interpolate import PchipInterpolator

from pmle.errors import ModelError, listing
from pmle.fitting.estimates import Estimates, row_names
from pmle.fitting.groups.fits import Fits
from pmle.fitting.record import Fit
from pmle.inference.profiles import profile as profiles
from pmle.inference.profiles.surface import surface
from pmle.inference.requirements import require_estimates, require_likelihood, require_maximum
from pmle.inference.wald import wald
from pmle.numerics.settings import pmle_settings
from pmle.params.transforms import link_slope
from pmle.plot.canvas import axes, literal

_LEVELS = np.array([0.5, 0.9, 0.95, 0.99])
"""The coverage of each of a contour's regions."""


def trace(fit: Fit, *, ax: Axes | None = None) -> Axes:
    """How far the objective was from its final value at each step, on a log scale.

    Args:
        fit: the result of `pmle.fit`.
        ax: the Axes to draw on; by default a new figure's.

    Returns:
        The Axes.

    >>> import pmle
    >>> fit = pmle.fit(pmle.iid(pmle.dist.Normal), [1.2, 2.0, 2.3, 3.1, 4.4, 2.7])
    >>> ax = pmle.plot.trace(fit)
    """
    ax = axes(ax, "step", "objective still to gain")
    ax.plot(np.abs(fit.log_likelihood + fit.log_prior - fit.trace), ".-")
    ax.set_yscale("symlog", linthresh=1e-8)
    ax.set_ylim(bottom=0)
    ax.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    return ax


def profile(
    result: Fit | profiles.Profile, name: str | None = None, *, ax: Axes | None = None
) -> Axes:
    """One profile curve, from a fit or from `pmle.profile`, with its interval's level.

    Args:
        result: the result of `pmle.fit` or of `pmle.profile`.
        name: the scalar to show, which may be left out if there is only one.
        ax: the Axes to draw on; by default a new figure's.

    Returns:
        The Axes.

    >>> import pmle
    >>> fit = pmle.fit(pmle.iid(pmle.dist.Normal), [1.2, 2.0, 2.3, 3.1, 4.4, 2.7])
    >>> ax = pmle.plot.profile(fit, "scale")
    """
    if isinstance(result, Fit):
        result, name = profiles.profile(result, name), None
    if isinstance(result, Fits) or any(isinstance(one, dict) for one in result.curves.values()):
        raise ModelError("a profile is drawn for one group at a time: pass fits[group]")
    if name not in result.curves and (name is not None or len(result.curves) != 1):
        raise ModelError(f"name the curve to show: one of {listing(map(repr, result.curves))}")
    name = name or result.names[0]
    values, drops = result.curves[name]
    ax = axes(ax, name, "profile log-likelihood, from its maximum")
    centre, error = (result.to_dict()[key][result.names.index(name)] for key in ("value", "stderr"))
    known = np.isfinite(drops) & np.append(True, np.diff(values) > 1e-6 * np.ptp(values))
    if known.sum() > 2 and drops[known].min() > -profiles.BETTER:
        # What is nearly a straight line interpolates well. That is the signed root of the drop,
        # or the drop itself if the maximum is on an edge, where it has no standard error.
        power = 1 if np.isnan(error) and centre in (values[0], values[-1]) else 2
        roots = np.sign(values - centre) * np.abs(drops) ** (1 / power)
        smooth = PchipInterpolator(values[known], roots[known])
        values = np.interp(
            np.linspace(0, known.sum() - 1, 300), np.arange(known.sum()), values[known]
        )
        drops = np.abs(smooth(values)) ** power
    ax.plot(values, -drops)
    drop, label = profiles.threshold(result)
    ax.axhline(-drop, color="0.6", linestyle="--", linewidth=1, label=label)
    if values[0] > 0 and values[-1] > 1e3 * values[0]:
        ax.set_xscale("log")
    ax.legend(frameon=False)
    return ax


def contour(fit: Fit, x: str, y: str, *, ax: Axes | None = None) -> Axes:
    """Likelihood regions of two scalars, at 50, 90, 95 and 99%, with all others at their best.

    Args:
        fit: the result of `pmle.fit`.
        x: the name of the scalar on the horizontal axis, such as "beta[0]".
        y: the name of the one on the vertical axis.
        ax: the Axes to draw on; by default a new figure's.

    Returns:
        The Axes.

    >>> import pmle
    >>> fit = pmle.fit(pmle.iid(pmle.dist.Normal), [1.2, 2.0, 2.3, 3.1, 4.4, 2.7])
    >>> ax = pmle.plot.contour(fit, "loc", "scale")
    """
    require_likelihood(fit, "a contour")
    require_maximum(fit, "a contour")
    estimation = require_estimates(fit)
    places = [estimation.layout.locate(name, "contour") for name in (x, y)]
    if any(place.size != 1 for place in places) or x == y:
        raise ModelError("a contour needs two different scalars, such as 'beta[0]' and 'beta[1]'")
    entries = [int(place.item()) for place in places]
    ends = estimation.layout.low[entries], estimation.layout.high[entries]
    values = estimation.values[entries]
    if not (estimation.errors[entries] * link_slope(values, *ends) > 0).all():
        raise ModelError(
            f"a contour needs standard errors for {x} and {y}, but see the fit's findings"
        )
    with pmle_settings():
        across, up, drops = surface(estimation, entries)
    ax, heights = axes(ax, x, y), np.sqrt(np.abs(drops))
    colours = ["navy", "royalblue", "cornflowerblue", "lightsteelblue"]
    lines = ax.contour(
        across, up, heights, np.sqrt(-np.log1p(-_LEVELS)), colors=colours, linewidths=1.2
    )
    ax.legend(lines.legend_elements()[0], [f"{level:.0%}" for level in _LEVELS], frameon=False)
    ax.plot(*values, "+", color="black")
    drawn = np.vstack([values, *(path.vertices for path in lines.get_paths())])
    margin = 0.1 * np.ptp(drawn, axis=0)
    across, up = np.transpose([drawn.min(axis=0) - margin, drawn.max(axis=0) + margin])
    ax.set(xlim=across, ylim=up)
    return ax


def estimates(result: Fit | Fits | Estimates, *, ax: Axes | None = None) -> Axes:
    """Estimates with their intervals; Wald's, if given a fit. An arrow marks an open end.

    Args:
        result: the result of `pmle.fit`, `fit_each`, `wald`, `profile` or `bootstrap`.
        ax: the Axes to draw on; by default a new figure's.

    Returns:
        The Axes.

    >>> import pmle
    >>> fit = pmle.fit(pmle.iid(pmle.dist.Normal), [1.2, 2.0, 2.3, 3.1, 4.4, 2.7])
    >>> ax = pmle.plot.estimates(fit)
    """
    result = result if isinstance(result, Estimates) else wald(result)
    value, lower, upper = (np.array(result.to_dict()[name]) for name in ("value", "lower", "upper"))
    ax, rows = axes(ax, f"estimate and {100 * result.level:g}% interval", ""), np.arange(len(value))
    finite = np.concatenate([value, lower, upper])
    finite = finite[np.isfinite(finite)]
    left, right = finite.min() - 0.1 * np.ptp(finite), finite.max() + 0.1 * np.ptp(finite)
    ax.hlines(rows, np.maximum(lower, left), np.minimum(upper, right))
    ax.plot(value, rows, "o", color="C0")
    for end, edge, marker in ((lower, left, "<"), (upper, right, ">")):
        ax.plot(np.where(np.isinf(end), edge, np.nan), rows, marker, color="C0")
    ax.set_yticks(rows, map(literal, row_names(result)))
    ax.set_ylim(len(rows) - 0.5, -0.5)
    return ax
