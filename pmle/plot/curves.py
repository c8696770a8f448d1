"""Pictures of a fit against one of its columns: the mean with its band, and the residuals."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from matplotlib import dates
from matplotlib.axes import Axes
from matplotlib.gridspec import GridSpec
from matplotlib.typing import ColorType

from pmle.data.column import Column
from pmle.data.labels import are_numbers, sort_of
from pmle.errors import ModelError
from pmle.fitting.estimation import Estimation
from pmle.fitting.outcome import Outcome, outcome
from pmle.fitting.record import Fit
from pmle.inference.predictions.columns import FittedColumns
from pmle.inference.predictions.grid import grid
from pmle.inference.predictions.prediction import column_names, prediction
from pmle.inference.requirements import require_estimates
from pmle.inference.wald import wald
from pmle.models.definition import Labels
from pmle.models.story.bound.sources import StoryRows
from pmle.models.story.queries.means import has_measured_errors
from pmle.numerics.settings import pmle_settings
from pmle.plot.canvas import axes, literal

_CURVE_POINTS = 128
"""A curve has this many evenly spaced points, and as many more where the data are."""
_MOST_POINTS = 20_000
"""Of more rows, a random sample of this many is shown."""
_MOST_IN_LEGEND = 12
"""More curves than this get no legend."""
_MOST_TICKS, _MOST_LETTERS = 30, 60
"""An axis names at most so many levels, and turns their names if they have more letters in all."""
_LEVEL_WIDTH = 0.6
"""The share of the distance between two levels that the marks of one take up."""
_IN_FRONT = 3
"""The z-order that puts a curve in front of the points."""


@dataclass(frozen=True)
class _Axis:
    """A column along the horizontal axis. Its `levels`, if it has any, are at 0, 1, 2 and so on."""

    column: Column
    levels: Labels | None

    @property
    def is_time(self) -> bool:
        """Whether it holds dates, and shows them at their distances in time."""
        return self.levels is None and self.column.text

    @property
    def positions(self) -> np.ndarray:
        """Where each row is, or NaN if its cell is missing."""
        if self.is_time:
            return np.append(dates.date2num(self.column.levels), np.nan)[self.column.values]
        if self.levels is None:
            return self.column.values.astype(float)
        codes = self.column.codes(self.levels)
        return np.where(codes < 0, np.nan, codes)

    def jittered(self, rows: np.ndarray, rng: np.random.Generator, width: float) -> np.ndarray:
        """The same for some rows, with those of each level spread over this width."""
        spread = rng.spawn(1)[0].uniform(-width / 2, width / 2, len(rows))
        return self.positions[rows] + spread * (self.levels is not None)

    def label(self, ax: Axes) -> None:
        """Name the column, and its dates or as many of its levels as can be read."""
        ax.set_xlabel(literal(self.column.name))
        if self.is_time:
            ax.xaxis.set_major_locator(locator := dates.AutoDateLocator())
            ax.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator))
        elif self.levels is not None:
            texts = [str(level).removesuffix(" 00:00:00") for level in self.levels]
            step = math.ceil(len(texts) / _MOST_TICKS)
            ax.set_xticks(range(len(texts))[::step], map(literal, texts[::step]))
            if sum(len(text) + 1 for text in texts[::step]) > _MOST_LETTERS:
                ax.tick_params("x", labelrotation=90)


class _Mark(NamedTuple):
    """The colour of one curve, and its place and width within each level of a factor."""

    colour: ColorType
    shift: float
    width: float


def curve(
    fit: Fit, name: str, over: str, by: str | Sequence[str] | None = None, *, ax: Axes | None = None
) -> Axes:
    """A prediction with its pointwise 95% band, over the data, with their residuals beneath.

    The curve is a `prediction`: other numbers are at their means, other factors are averaged over,
    and effects are typical. The points are the values as they were seen, with error bars of one sd
    if the errors are measured. A censored value is hollow.

    Args:
        fit: the result of `pmle.fit`.
        name: a draw, or a `linear`, which is shown on its link scale and has no points.
        over: the column on the horizontal axis. A factor gets a mean and an interval at each level.
        by: a factor or a grouping, or several, with a curve for each of their levels.
        ax: the Axes to draw on; by default a new figure's. The residuals take some of its room.

    Returns:
        The Axes of the curve.

    >>> import pmle
    >>> model = pmle.regression(pmle.dist.Poisson, "count", rate="~ dose")
    >>> fit = pmle.fit(model, {"dose": [0, 1, 2, 3], "count": [1, 3, 4, 9]})
    >>> ax = pmle.plot.curve(fit, "count", "dose")
    """
    estimation, groups = require_estimates(fit), column_names(by)
    with pmle_settings():
        columns = FittedColumns(estimation)
        is_draw = columns.design(name) is None
        columns.require_known([over], "over")
        columns.require_known(groups, "by")
        if over in groups or any(map(columns.shape, [over, *groups])):
            raise ModelError("over and by must be distinct columns that have one value a row")
        source = estimation.problem().rows
        source.require_in_memory()
        is_time = columns.is_time(over)
        has_levels = columns.is_factor(over) or (over in columns.groupings and not is_time)
        levels = {group: columns.levels(group) for group in groups}
        x = _Axis(source.data[over], columns.levels(over) if has_levels else None)
        seen = outcome(estimation, name, given_effects=True) if is_draw else None
        bars = is_draw and columns.trace is not None and has_measured_errors(columns.trace, name)

        at = np.unique(x.positions) if is_time else _curve_points(x)
        asked = prediction(name, at={over: x.levels or at}, by=[*groups, over])
        # Groups that are nested in a factor occur with only one of its levels.
        entries = grid(columns, columns.behind(name), asked.at, asked.by).places
        assert entries is not None
        curves, curve_of = np.unique(entries[:, :-1], axis=0, return_inverse=True)

    means = wald(fit, asked)
    if np.isnan(means.value).all():
        raise ModelError(
            f"{name!r} has no mean, or none that the data can estimate, along {over!r}"
        )
    keys = [tuple(map(operator.getitem, levels.values(), one)) for one in curves]
    found = np.reshape([means.value, means.lower, means.upper], (3, len(entries), -1))
    bands = np.full((3, len(keys), len(at), found.shape[-1]), np.nan)
    bands[:, curve_of, entries[:, -1]] = found
    label = name if is_draw else estimation.model.link_text(name)
    outcomes = (seen and seen.labels) or tuple(range(bands.shape[-1]))
    if bands.shape[-1] == 2 and not are_numbers(outcomes):
        label, bands = f"P({name} = {outcomes[1]})", bands[..., 1:]
    elif bands.shape[-1] > 1:
        label, keys = f"P({name})", [(*key, one) for key in keys for one in outcomes]

    ax = axes(ax, over, label)
    x.label(ax)
    marks = _draw_means(ax, x, at, keys, bands.transpose(1, 3, 0, 2).reshape(-1, 3, len(at)))
    if 1 < len(keys) <= _MOST_IN_LEGEND:
        # Given explicitly, even a label that begins with an underscore is shown.
        lines, title = ax.lines[-len(keys) :], literal(", ".join(groups))
        ax.legend(
            lines, [literal(", ".join(map(str, key))) for key in keys], title=title, frameon=False
        )
    if seen is None:
        return ax

    x, group = _Axis(_beside(estimation, seen, over), x.levels), np.zeros(len(seen.low), int)
    if bands.shape[-1] > 1 or not groups:
        marks = [_Mark("0.25", 0.0, _LEVEL_WIDTH)]
    if len(marks) > 1:
        codes = [_beside(estimation, seen, n).groups(labels) for n, labels in levels.items()]
        shape = tuple(map(len, levels.values()))
        drawn, of_rows = (np.ravel_multi_index(tuple(k), shape) for k in (curves.T, codes))
        group = np.searchsorted(drawn, of_rows)
    rng, below = np.random.default_rng(0), _beneath(ax)
    shown, errors = _sample(estimation, seen, rng), seen.moment("sd") if bars else None
    scores, places = (
        seen.quantile_residuals(rng, shown),
        x.jittered(shown, rng, 0.6 * marks[0].width),
    )
    for k, mark in enumerate(marks):
        own, style = group[shown] == k, _style(mark.colour, len(shown), faint=has_levels)
        if bands.shape[-1] == 1:
            _draw_values(ax, places[own] + mark.shift, seen, errors, shown[own], style)
        below.plot(places[own] + mark.shift, scores[own], "o", **style)
    x.label(below)
    return ax


def residuals(
    fit: Fit, name: str | None = None, over: object = None, *, ax: Axes | None = None, seed: int = 0
) -> Axes:
    """Quantile residuals, given the effects, against the fitted mean or a column.

    If the model is right they show no trend, and about 95% of them lie between the dotted lines.

    Args:
        fit: the result of `pmle.fit`.
        name: the draw to show, which may be left out if there is only one.
        over: any column of the fit's data, by name or as an array; by default the fitted mean.
        ax: the Axes to draw on; by default a new figure's.
        seed: a count's or a censored value's residual is drawn at random within its range.

    Returns:
        The Axes.

    >>> import pmle
    >>> model = pmle.regression(pmle.dist.Poisson, "count", rate="~ dose")
    >>> fit = pmle.fit(model, {"dose": [0, 1, 2, 3], "count": [1, 3, 4, 9]})
    >>> ax = pmle.plot.residuals(fit)
    """
    estimation, rng = require_estimates(fit), np.random.default_rng(seed)
    seen = outcome(estimation, name, given_effects=True)
    if over is not None:
        column = _beside(estimation, seen, over)
        levels = estimation.model.levels.get(column.name)
        levels = levels or (column.levels if column.kind in "bU" else None)
        x = _Axis(column, None if levels and sort_of(levels[0]) == "date" else levels)
    elif seen.labels is not None and len(seen.labels) > 2 and seen.probs is not None:
        x = _Axis(Column(f"fitted rank of {seen.name}", seen.probs @ range(len(seen.labels))), None)
    else:
        x = _Axis(Column(f"fitted mean of {seen.name}", seen.moment("mean")), None)
    if not np.isfinite(x.positions).any():
        raise ModelError(f"{x.column.name} has no finite value: name another column in over=")
    rows = _sample(estimation, seen, rng)
    scores = seen.quantile_residuals(rng, rows)
    ax = axes(ax, "", f"quantile residual of {seen.name}")
    _draw_guides(ax)
    ax.plot(x.jittered(rows, rng, _LEVEL_WIDTH), scores, "o", **_style("C0", len(rows)))
    x.label(ax)
    return ax


def _beside(estimation: Estimation, seen: Outcome, given: object) -> Column:
    """A column of the user's data, in the rows that show the outcome."""
    source = estimation.problem().rows
    count = source.given_rows if isinstance(source, StoryRows) else len(seen.low)
    data = estimation.model.conformed(source.given)
    return data.per_row(given, "over", count, "row").take(seen.origin)


def _curve_points(x: _Axis) -> np.ndarray:
    """Where to predict. Following the data keeps the curve smooth on a log axis too."""
    if x.levels is not None:
        return np.arange(len(x.levels))
    values, steps = np.unique(x.positions), np.linspace(0, 1, _CURVE_POINTS)
    values = values[np.isfinite(values)]
    return np.unique([np.quantile(values[[0, -1]], steps), np.quantile(values, steps)])


def _sample(estimation: Estimation, seen: Outcome, rng: np.random.Generator) -> np.ndarray:
    """The rows to show, each as often as its frequency says."""
    ends = np.cumsum(estimation.binding.repeats(seen.weights)).astype(int)
    if ends[-1] <= _MOST_POINTS:
        return np.searchsorted(ends, np.arange(ends[-1]), "right")
    return np.searchsorted(ends, np.sort(rng.choice(ends[-1], _MOST_POINTS, False)), "right")


def _style(colour: ColorType, count: int, *, faint: bool = False) -> dict[str, Any]:
    """How points look. The more there are, the smaller and fainter."""
    alpha = np.clip(8 / count**0.5, 0.15, 0.4 if faint else 0.9)
    return {"color": colour, "alpha": alpha, "markersize": np.clip(40 / count**0.5, 1.5, 4)}


def _draw_means(
    ax: Axes, x: _Axis, at: np.ndarray, keys: Sequence[Labels], bands: np.ndarray
) -> list[_Mark]:
    """Draw the values and the two ends of each key's band. At a level they stand side by side."""
    marks, width = [], 0.0 if x.levels is None else _LEVEL_WIDTH / len(keys)
    for k, (key, (value, low, high)) in enumerate(zip(keys, bands, strict=True)):
        shift, label = width * (k - (len(keys) - 1) / 2), literal(", ".join(map(str, key)))
        (line,) = ax.plot(at + shift, value, "s" if width else "-", label=label, zorder=_IN_FRONT)
        if width:
            ax.vlines(at + shift, low, high, line.get_color(), linewidth=2, zorder=_IN_FRONT)
        else:
            ax.fill_between(at, low, high, color=line.get_color(), alpha=0.2, linewidth=0)
        marks.append(_Mark(line.get_color(), shift, width))
    return marks


def _draw_values(
    ax: Axes,
    x: np.ndarray,
    seen: Outcome,
    errors: np.ndarray | None,
    rows: np.ndarray,
    style: dict[str, Any],
) -> None:
    """Draw these rows' values at x, and a censored one hollow at an end of its range."""
    low, high = seen.low[rows], seen.high[rows]
    exact, censored = low == high, low < high
    bars = None if errors is None else errors[rows[exact]]
    ax.errorbar(x[exact], seen.values[rows[exact]], bars, fmt="o", elinewidth=1, **style)
    if censored.any():
        end = np.where(np.isfinite(low), low, high)
        ax.plot(x[censored], end[censored], "o", markerfacecolor="none", **style)


def _draw_guides(ax: Axes) -> None:
    for height, line in ((0, "-"), (-1.96, ":"), (1.96, ":")):
        ax.axhline(height, color="0.6", linewidth=1, linestyle=line)


def _beneath(ax: Axes) -> Axes:
    """The panel for the residuals of the curves on this Axes."""
    mark = f"residuals {id(ax)}"
    for panel in (other for other in ax.figure.axes if other.get_gid() == mark):
        return panel
    box = ax.get_position()
    own = GridSpec(1, 1, left=box.x0, bottom=box.y0, right=box.x1, top=box.y1)[0]
    halves = (ax.get_subplotspec() or own).subgridspec(2, 1, height_ratios=(3, 1), hspace=0.04)
    ax.set_subplotspec(halves[0])
    panel = ax.figure.add_subplot(halves[1], sharex=ax, gid=mark)
    panel.set_ylabel("residual")
    _draw_guides(panel)
    ax.tick_params(labelbottom=False)
    ax.xaxis.label.set_visible(False)
    return panel
