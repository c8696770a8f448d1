"""The rows that a posterior is asked about, each with weighted points for its latents."""

import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from typing import TypedDict

import jax
import numpy as np
from jax import Array
from scipy.special import softmax

from pmle.data.dataset import Dataset
from pmle.errors import DataError, FitWarning, listing
from pmle.latents import rules
from pmle.latents.design import joined
from pmle.latents.groups import firsts
from pmle.models.pieces import bucket, gather
from pmle.models.problem import Piece
from pmle.models.story.integral.effects import Effects
from pmle.models.story.integral.posterior import NEGLIGIBLE, LatentPosterior
from pmle.models.story.integral.series import Series
from pmle.models.story.integral.units import PackedUnits
from pmle.models.story.packed import chunking
from pmle.models.story.packed.inputs import RowInputs
from pmle.models.story.packed.packing import PackedRows
from pmle.models.story.sequence.links import Context
from pmle.models.story.trace import StoryTrace
from pmle.models.story.variables import (
    WHOLE,
    Cells,
    column_of,
    grouping_of,
    grouping_of_series,
    key,
)
from pmle.numerics.arrays import Params, PyTree

_BATCH_POINTS = 2**22
"""Rows are answered in batches of fewer than this many points in all, which bounds the memory."""
_MOST_COPIES = 4_000_000
"""The most rows in the copies that `_leave_one_out` makes, which grow as a unit's size squared."""


class QueryRow(TypedDict):
    """One row as the functions of `summaries` receive it."""

    cells: Cells
    points: Cells
    """The cells of the integrated latents, with the points of their posterior on axis 0."""
    log_weights: Array
    """The points' log-weights. A row without integrated latents has one point, with no cells."""
    at: Array
    """The arguments of a cdf or a quantile function along axis 0. A table has None."""


def _require_anchored_walks(inputs: RowInputs, fitted: Mapping[str, np.ndarray]) -> None:
    """Refuse a series of a random walk that no fit has seen, if none of its rows has an outcome."""
    for walk in (inputs.trace.variables[name] for name in inputs.plan.integrated):
        if not (walk.is_walk and walk.per):
            continue
        series = inputs.groups[grouping := grouping_of_series(walk)]
        is_empty = np.bincount(series, np.broadcast_to(inputs.informative, inputs.count)) == 0
        is_new = fitted[grouping] < 0 if grouping in fitted else True
        for row in np.flatnonzero((is_empty & is_new)[series])[:1]:
            raise DataError(
                f"{inputs.data[walk.per].describe((int(row),))}, which is a new group with no "
                f"outcomes to go on. {walk.name!r} is a random walk, whose level only a group's "
                "own outcomes can fix: give some, or ask about a fitted group."
            )


class Query:
    """Some rows, conditioned on what they show.

    Args:
        trace: the story, as traced for these data.
        params: the parameters' values.
        data: the columns.
        count: the number of rows.
        known: a fit's posterior, which serves for the groups that the fit has seen.
        wanted: the variables that are asked about.
        needs: the covariates and variables that the answer reads, if it is not a `wanted` one's.
        held: latents that are not integrated over, as for `RowInputs`.
        hidden: variables whose values in a row are ignored in that row's answer.
        shown: latents whose values the data give.
        groups: each row's group, for groupings that the data do not give.
        context: the rows' places in sequences. `sequence.history` makes such queries.
    """

    row_cost = 1
    """About how many rows' points are computed to answer one row."""

    def __init__(
        self,
        trace: StoryTrace,
        params: Params,
        data: Dataset,
        count: int,
        known: Effects | None,
        *,
        wanted: Collection[str] = (),
        needs: Collection[str] = (),
        held: Mapping[str, np.ndarray | None] | None = None,
        hidden: Collection[str] = (),
        shown: Collection[str] = (),
        groups: Mapping[str, np.ndarray] | None = None,
        context: Context | None = None,
    ) -> None:
        self.trace, self.params, self.data = trace, params, data
        self.asked = np.flatnonzero(np.broadcast_to(context.asked if context else True, count))
        """The rows of the data that get an answer."""
        self.asking, self.count = self.asked.copy(), len(self.asked)
        """For each of those, the row of `rows` that gives its answer."""
        # In whole sequences, a value that is hidden from its own row must still reach the next.
        ignored = () if context and context.pasts is None else hidden
        make = functools.partial(RowInputs, trace, needs=needs, held=held)
        read = functools.partial(
            make, data, count, ignored=ignored, shown=shown, groups=groups, context=context
        )
        inputs = read(wanted=wanted)
        if not inputs.groups or (known is not None and set(shown) & set(known.integrated)):
            known = None
        if known is not None and known.tables:
            # The fit's tables run over all the shared latents at once, so none can be left out.
            wanted = [*wanted, *known.integrated]
            inputs = read(wanted=wanted)
        fitted = {
            grouping: known.find(grouping, data[column_of(grouping)], codes)
            for grouping, codes in inputs.groups.items()
            if known is not None and grouping in known.labels and grouping not in (groups or {})
        }
        if known is not None and WHOLE in inputs.groups and WHOLE not in (groups or {}):
            fitted[WHOLE] = np.zeros(1, int)
        draws = [v.name for v in trace.variables.values() if v.name in hidden and v.role == "draw"]
        blanked = [name for name in draws if name in trace.present]
        if inputs.groups and (blanked or (context and draws and inputs.informative.any())):
            copy = functools.partial(make, wanted=wanted)
            inputs, fitted = self._leave_one_out(inputs, known, fitted, blanked, copy)
        _require_anchored_walks(inputs, fitted)
        self.rows = PackedRows(inputs)
        self.latent_posterior: LatentPosterior | None = None
        self.shape = (1, 1, 1)
        """How many outside values, nodes and inside values a row's points have."""
        latents = [trace.variables[name] for name in inputs.plan.integrated]
        normal = all(latent.normal and latent.builtin and not latent.along for latent in latents)
        if latents and normal and known is None and not inputs.informative.any():
            # Nothing is seen, so the coordinates are standard normal, and there is no mode to find.
            self.shape = 1, len(rules.grid(sum(latent.coordinates for latent in latents))[0]), 1
        elif latents:
            units = PackedUnits(self.rows, nesting=None if known is None else known.within)
            with np.errstate(invalid="ignore", divide="ignore"):
                self.latent_posterior = LatentPosterior(units, params, known, fitted)
            self.shape = self.latent_posterior.shape
            if names := self.latent_posterior.poorly_approximated():
                warnings.warn(
                    f"In a group with no data, the distribution of {listing(map(repr, names))} is "
                    "replaced by a normal one on its unconstrained scale, so this answer can be "
                    "far off. For a new group, summarise many draws from sample() instead.",
                    FitWarning,
                    stacklevel=2,
                )

    def _leave_one_out(
        self,
        inputs: RowInputs,
        known: Effects | None,
        fitted: dict[str, np.ndarray],
        names: list[str],
        read: Callable[..., RowInputs],
    ) -> tuple[RowInputs, dict[str, np.ndarray]]:
        """Condition each row of a new group on the other rows' values of `names`, not on its own.

        Each row that has a value gets a copy of its unit in which that one value is missing. The
        other rows are answered in copy 0, which is the data as they are. In sequences every row
        gets a copy, which lacks the rows that follow it.
        """
        count, trace = inputs.count, self.trace
        context = inputs.context if trace.sequencing else None
        # A group or a time that the fit has seen learns nothing from these rows, so it does not
        # link them. New times link the rows of their series.
        linking = {
            grouping: (codes, fitted[grouping][codes] < 0 if grouping in fitted else True)
            for grouping, codes in inputs.groups.items()
        }
        for latent, times in inputs.times.items():
            grouping = grouping_of_series(variable := trace.variables[latent])
            codes = inputs.groups[grouping]
            seen = fitted.get(grouping, np.full(codes.max() + 1, -1))
            series = Series(variable, codes, times, known, seen)
            linking[grouping_of(variable)] = codes, series.known_places[series.of_rows] < 0
        links = [np.where(new, codes, count + np.arange(count)) for codes, new in linking.values()]
        units, is_new = joined(links), any(np.any(new) for _, new in linking.values())
        sizes = np.bincount(units)
        left_out = self.asked
        if context is None and (missing := self.data[names[0]].missing) is not None:
            left_out = np.flatnonzero(~missing.reshape(count, -1).all(axis=1))
        is_linked = inputs.plan.links.are_hidden
        if not (sizes[units[left_out]] > (0 if is_linked and is_new else 1)).any():
            return inputs, fitted
        if is_linked:
            sizes = np.bincount(units := joined([units, inputs.sequences.codes]))
        lengths = sizes[units[left_out]]
        if lengths.sum() > _MOST_COPIES or any(self.data[name].sparse for name in names):
            remedy = "Leave empty the cells that you ask about, or leave the column out."
            raise DataError(
                f"each row's own value is ignored while the rest of its group counts, which would "
                f"take {lengths.sum():,} copies of rows, and the limit is {_MOST_COPIES:,}. "
                f"{'Ask about fewer groups at a time.' if context else remedy}"
            )
        # `rows` lists the original of each row in the copies, and `copy` says which copy it is in.
        order, starts = np.argsort(units, kind="stable"), np.cumsum(sizes) - sizes
        shift = np.repeat(starts[units[left_out]] - (np.cumsum(lengths) - lengths), lengths)
        rows = np.append(np.arange(count), order[np.arange(lengths.sum()) + shift])
        copy = np.append(np.zeros(count, int), np.repeat(1 + np.arange(len(left_out)), lengths))
        own = np.append(-1, left_out)[copy]
        if context is not None:
            codes, steps = context.sequences.codes, context.steps
            kept = (copy > 0) & ((codes[rows] != codes[own]) | (steps[rows] <= steps[own]))
            rows, copy, own = rows[kept], copy[kept], own[kept]
        answering = np.flatnonzero(rows == own)
        self.asking[np.searchsorted(self.asked, left_out)] = answering

        columns = {present: self.data[present].take(rows) for present in trace.present}
        for blanked in filter(None, [*names, *(trace.variables[name].upper for name in names)]):
            column = columns[blanked]
            values = column.values.astype(int if column.text else float)
            values[answering] = -1 if column.text else np.nan
            columns[blanked] = dataclasses.replace(column, values=values)
        groups = {
            grouping: np.unique(copy * count + codes[rows], return_inverse=True)[1]
            for grouping, codes in inputs.groups.items()
        }
        fitted = {
            grouping: positions[inputs.groups[grouping][rows[firsts(groups[grouping])]]]
            for grouping, positions in fitted.items()
        }
        context = context and context.take(rows, copy)
        return read(Dataset(columns), len(rows), groups=groups, context=context), fitted

    def points(self, rows: np.ndarray) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """The latents' cells at each point of these rows, and the points' log-weights."""
        if self.latent_posterior is not None:
            return self.latent_posterior.points(rows)
        names = self.rows.inputs.plan.integrated
        ends = np.cumsum([0, *(self.trace.variables[name].coordinates for name in names)])
        nodes, logs = (np.broadcast_to(x, (len(rows), *x.shape)) for x in rules.grid(int(ends[-1])))
        spans = zip(names, ends[:-1], ends[1:], strict=True)
        cells = {key(name, "coordinates"): nodes[..., start:end] for name, start, end in spans}
        return cells, np.where(logs < NEGLIGIBLE, -np.inf, logs)

    def _mean_points(self, rows: np.ndarray) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """The same with one point for each row, which is the mean of its points."""
        points, logs = self.points(rows)
        weights = softmax(logs, axis=1)[:, None]
        return {cell: weights @ values for cell, values in points.items()}, np.zeros((len(rows), 1))

    def batches(
        self, at: np.ndarray | None = None, *, affine: bool = False
    ) -> Iterator[list[Piece]]:
        """The rows in order, as pieces that hold `QueryRow`s. `at` has the rows on axis 0.

        One point serves for the mean of something that is `affine` in the latents' coordinates.
        """
        point_count = math.prod(self.shape)
        cost = self.rows.program.cost * (1 if affine else point_count)
        cost *= 1 if at is None else math.prod(at.shape[1:])
        step = bucket(_BATCH_POINTS // (point_count * self.row_cost)) // 2 or 1
        for start in range(0, self.count, step):
            rows = self.asking[start : start + step]
            points, logs = self._mean_points(rows) if affine else self.points(rows)
            arrays = {
                "cells": {cell: array[rows] for cell, array in self.rows.inputs.arrays.items()},
                "points": points,
                "log_weights": logs,
                "at": None if at is None else at[start : start + step],
            }
            yield chunking.pack(arrays, None, len(rows), cost)

    def each(
        self,
        function: Callable[..., PyTree],
        *static: Hashable,
        at: np.ndarray | None = None,
        affine: bool = False,
    ) -> PyTree:
        """Compile `function(program, *static, params, part)`, and gather all the rows' results."""
        compiled = self.rows.program.compiled_for_few(function, *static)
        compiled = functools.partial(compiled, self.params)
        results = [gather(pieces, compiled) for pieces in self.batches(at, affine=affine)]
        return jax.tree.map(lambda *each: np.concatenate(each), *results)
