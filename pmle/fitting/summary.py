"""The summary of a fit: coefficients with their tests, random effects, and all else."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from pmle.errors import listing
from pmle.fitting.estimation import Estimation
from pmle.fitting.report import (
    MOST_ROWS,
    Report,
    Section,
    counted,
    estimate_table,
    fixed,
    left_out,
    wald_ends,
    wald_tests,
)
from pmle.fitting.smoothness import smoothness
from pmle.models.formula.design import Effect
from pmle.models.story.definition import StoryDefinition

if TYPE_CHECKING:
    from pmle.fitting.record import Fit

_LEVEL = 0.95


def describe(fit: "Fit", estimation: Estimation) -> Report:
    """The summary of a fit. Without formulas, all the parameters are in one table."""
    if fit.status == "failed":
        return Report(f"{fit.model.name}: no fit", [], [], [f"Failed: {fit.findings[0].message}"])
    layout, designs = estimation.layout, estimation.model.designs.values()
    effects = [effect for design in designs for effect in design.effects]
    is_coefficient, is_other = estimation.coefficients, ~(estimation.coefficients | layout.latent)
    for parameter in (one.parameter for one in effects + estimation.model.smooths):
        is_other[layout.blocks[parameter].scalars] = False
    sections, lines = [], []
    if is_coefficient.any():
        sections.append(_scalars(estimation, "coefficient", is_coefficient, tested=True))
    if estimation.model.smooths:
        sections.append(_smooths(estimation))
    if effects:
        sections.append(_effects(estimation, effects))
    if is_other.any():
        sections.append(_scalars(estimation, "parameter", is_other, tested=False))
    hidden = sum(max(mask.sum() - MOST_ROWS, 0) for mask in (is_coefficient, is_other))
    lines += left_out(hidden, 0, "fit.params")
    if estimation.verdict.root is None:
        lines.append("Standard errors of a large model are computed on demand: fit.stderr.")
    kind = "maximum a posteriori" if fit.log_prior else "maximum likelihood"
    kind = kind if estimation.model.expected_rows is None else f"extended {kind}"
    title = f"{fit.model.name}: {'restricted ' if estimation.integrated.any() else ''}{kind} fit"
    headers, rows = sections[0] if sections else Section([], [])
    return Report(title, headers, rows, [*lines, *_lines(fit, estimation)], sections[1:])


def _lines(fit: "Fit", estimation: Estimation) -> Iterator[str]:
    """The lines below the tables."""
    binding, is_restricted = estimation.binding, estimation.integrated.any()
    yield from (f"Formula: {text}" for text in estimation.model.formulas())
    kind = "Restricted log" if is_restricted else "Pseudo-log" if binding.sampling else "Log"
    measures = [f"{kind}-likelihood {fixed(fit.log_likelihood, 4)}"]
    if fit.log_prior:
        measures.append(f"log-prior {fixed(fit.log_prior, 4)}")
    criteria = {"AIC": fit.aic, "BIC": fit.bic}
    measures += [f"{name} {fixed(x, 2)}" for name, x in criteria.items() if not math.isnan(x)]
    yield ", ".join(measures)
    counts = [] if math.isnan(fit.n_obs) else [counted(fit.n_obs, "observation")]
    model = estimation.model
    sequence = model.sequencing.sequence if isinstance(model, StoryDefinition) else None
    if sequence in estimation.group_counts:
        counts.append(counted(estimation.group_counts[sequence], "sequence"))
    yield ", ".join([*counts, counted(fit.n_params, "free parameter")])
    if binding.sampling:
        yield "Sampling weights: the standard errors are the sandwich's."
    if is_restricted:
        df = estimation.df(_spread(estimation, np.flatnonzero(estimation.integrated)))
        about_df = "" if np.isinf(df).all() else "; the df are Satterthwaite's"
        yield f"REML integrates out {listing(binding.reml)}{about_df}."
    yield from estimation.notes
    starts = _about_starts(fit.n_starts, fit.n_agreed, estimation.start_note)
    yield (
        f"Status: {fit.status}, {'converged' if fit.converged else 'NOT CONVERGED'} "
        f"({counted(fit.steps, 'step')}{starts})"
    )
    yield from (f"{found.kind.capitalize()}: {found.message}" for found in fit.findings)


def _spread(estimation: Estimation, scalars: np.ndarray | slice) -> np.ndarray:
    """Some rows of the spread, or NaN if a large model would have to compute them."""
    if estimation.verdict.root is None:
        return np.full((estimation.layout.count, 1), np.nan)[scalars]
    return estimation.spread[scalars]


def _scalars(estimation: Estimation, heading: str, chosen: np.ndarray, *, tested: bool) -> Section:
    """A row for each of these scalars, and its test against 0 if they are `tested`."""
    layout, index = estimation.layout, np.flatnonzero(chosen)[:MOST_ROWS]
    values, spread = estimation.values[index], _spread(estimation, index)
    errors, df = np.linalg.norm(spread, axis=1), estimation.df(spread)
    lower, upper = wald_ends(values, errors, layout.low[index], layout.high[index], _LEVEL, df)
    columns = {"value": values, "stderr": errors, "lower": lower, "upper": upper, "df": df}
    columns |= wald_tests(values, errors, df) if tested else {}
    section = estimate_table(heading, [layout.names[i] for i in index], columns, _LEVEL)
    for row, scalar in zip(section.rows, index, strict=True):
        if not layout.free[scalar]:
            _mark_held(row, "aliased" if layout.aliased[scalar] else "fixed")
    return section


def _smooths(estimation: Estimation) -> Section:
    """The sds of the smooths' curves, with their effective degrees of freedom."""
    layout = estimation.layout
    sds = [layout.blocks[smooth.parameter].scalars.start for smooth in estimation.model.smooths]
    section = _scalars(estimation, "smooth", np.isin(np.arange(layout.count), sds), tested=False)
    for cells, one in zip(section.rows, smoothness(estimation).values(), strict=False):
        cells.append(fixed(one.edf, 2))
    section.headers.append("edf")
    return section


def _mark_held(row: list[str], reason: str) -> None:
    row[2:] = [reason, *("" for _ in row[3:])]


class _Row(NamedTuple):
    """An sd or a correlation of random effects."""

    name: str
    value: float
    error: float
    low: float = 0.0
    high: float = np.inf


def _effects(estimation: Estimation, effects: Sequence[Effect]) -> Section:
    """The sds and correlations of random effects, with their numbers of groups."""
    with np.errstate(divide="ignore", invalid="ignore"):
        listed = [(effect, row) for effect in effects for row in _rows_of(estimation, effect)]
    names, *numbers = zip(*(row for _, row in listed), strict=True)
    values, errors, low, high = map(np.array, numbers)
    lower, upper = wald_ends(values, errors, low, high, _LEVEL)
    columns = {"value": values, "stderr": errors, "lower": lower, "upper": upper}
    section, layout = estimate_table("random effect", names, columns, _LEVEL), estimation.layout
    for cells, (effect, row) in zip(section.rows, listed, strict=False):
        if row.error == 0 and not layout.free[layout.blocks[effect.parameter].scalars].all():
            _mark_held(cells, "fixed")
        count = estimation.group_counts.get(effect.per)
        cells.append("-" if count is None else f"{count:,}")
    section.headers.append("groups")
    return section


def _rows_of(estimation: Estimation, effect: Effect) -> Iterator[_Row]:
    """An effect's sd, or its covariance matrix as sds and correlations, by the delta method."""
    scalars, size = estimation.layout.blocks[effect.parameter].scalars, len(effect.labels)
    values, spread = estimation.values[scalars], _spread(estimation, scalars)
    if size == 1:
        yield _Row(effect.parameter, values[0], float(np.linalg.norm(spread)))
        return
    linear = effect.parameter.partition(".cov(")[0]
    cov, spread = values.reshape(size, size), spread.reshape(size, size, -1)
    sds = np.sqrt(cov.diagonal())
    log_spread = spread.diagonal().T / (2 * sds[:, None] ** 2)
    for label, sd, of_log in zip(effect.labels, sds, log_spread, strict=True):
        yield _Row(f"{linear}.sd({label}|{effect.per})", sd, sd * np.linalg.norm(of_log))
    for i, j in itertools.combinations(range(size), 2):
        correlation = cov[i, j] / (sds[i] * sds[j])
        slopes = spread[i, j] / (sds[i] * sds[j]) - correlation * (log_spread[i] + log_spread[j])
        name = f"{linear}.cor({effect.labels[i]},{effect.labels[j]}|{effect.per})"
        yield _Row(name, correlation, float(np.linalg.norm(slopes)), -1.0, 1.0)


def _about_starts(tried: int, agreed: int, note: str) -> str:
    """The clause that says how many starts agreed, or why one was enough."""
    if tried == 1:
        return f"; {note}" if note else ""
    if agreed == 1:
        return f"; only 1 of {tried} starts ended this high, so a better maximum may exist"
    return f"; {agreed} of {tried} starts agreed{f', {note}' if note else ''}"
