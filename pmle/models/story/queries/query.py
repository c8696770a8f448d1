"""Rows that a question is asked about, each with weighted points for the latents that it holds."""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from pmle.data.dataset import Dataset
from pmle.errors import DataError
from pmle.latents import groups as grouping
from pmle.latents.design import joined
from pmle.models.pieces import bucket, gather
from pmle.models.story import packing
from pmle.models.story.inputs import RowInputs
from pmle.models.story.integral.effects import Effects
from pmle.models.story.integral.posterior import LatentPosterior
from pmle.models.story.integral.units import PackedUnits
from pmle.models.story.rows import PackedRows
from pmle.models.story.trace import StoryTrace
from pmle.models.story.variables import column_of

_BLOCK_CELLS = 2**22
_MOST_COPIES = 4_000_000


class Query:
    """The rows of some data, given all that they show apart from each one's own cell of `hidden`.

    Groups that are `known` take their latents from the fit's rows instead.
    """

    def __init__(
        self,
        trace: StoryTrace,
        params: Any,
        data: Dataset,
        count: int,
        known: Effects | None,
        *,
        wanted: Collection[str],
        hidden: str | None = None,
        shown: Collection[str] = (),
        groups: Mapping[str, np.ndarray] | None = None,
    ) -> None:
        self.trace, self.params, self.data, self.chosen = trace, params, data, np.arange(count)
        ignored = [] if hidden is None else [hidden]
        read = functools.partial(
            RowInputs, trace, data, count, ignored=ignored, shown=shown, groups=groups
        )
        cells = read(wanted=wanted)
        if not cells.groups or (known is not None and set(shown) & set(known.integrated)):
            known = None
        if known is not None and known.tables:  # which cover all of the shared latents at once
            wanted = [*wanted, *known.integrated]
            cells = read(wanted=wanted)
        seen = {
            key: known.find(key, data[column_of(key)], own)
            for key, own in cells.groups.items()
            if known is not None and key in known.labels and column_of(key) in data
        }
        if hidden in trace.present and trace.variables[hidden].role == "draw" and cells.groups:
            cells, seen = self._leave_out(cells, seen, hidden, wanted)
        self.rows = PackedRows(trace, cells)
        self.latent_posterior: LatentPosterior | None = None
        if cells.plan.integrated:
            grouped = PackedUnits(self.rows, nesting=None if known is None else known.within)
            with np.errstate(invalid="ignore", divide="ignore"):
                self.latent_posterior = LatentPosterior(grouped, params, known, seen)

    def _leave_out(
        self, cells: RowInputs, seen: dict[str, np.ndarray], name: str, wanted: Collection[str]
    ) -> tuple[RowInputs, dict[str, np.ndarray]]:
        """Let the other rows of a new group count: each row asks in a copy of its unit."""
        column, count, trace = self.data[name], cells.count, self.trace
        links = [
            np.where(seen[key][own] < 0, own, own.max() + 1 + np.arange(count))
            if key in seen
            else own
            for key, own in cells.groups.items()
        ]
        units = joined(links)
        sizes = np.bincount(units)
        missing = np.zeros(count, bool) if column.missing is None else column.missing
        shows = ~missing.reshape(count, -1).all(axis=1)
        if not (shows & (sizes[units] > 1)).any():
            return cells, seen
        askers = np.flatnonzero(shows)
        lengths = sizes[units[askers]]
        if lengths.sum() > _MOST_COPIES or column.sparse:
            raise DataError(
                f"each row's {name!r} is ignored while the rest of its group counts, which would "
                f"take {lengths.sum():,} copies of rows, and the limit is {_MOST_COPIES:,}. Leave "
                "empty the cells that you ask about, or leave the column out."
            )
        # The rows that show nothing all ask in copy 0, which is the data as they are.
        order, starts = np.argsort(units, kind="stable"), np.cumsum(sizes) - sizes
        shift = np.repeat(starts[units[askers]] - (np.cumsum(lengths) - lengths), lengths)
        rows = np.append(self.chosen, order[np.arange(lengths.sum()) + shift])
        copy = np.append(np.zeros(count, int), np.repeat(1 + np.arange(len(askers)), lengths))
        self.chosen[askers] = np.flatnonzero(rows == np.append(-1, askers)[copy])

        columns = {own: self.data[own].take(rows) for own in trace.present}
        for own in filter(None, (name, trace.variables[name].upper)):
            values = columns[own].values.astype(int if columns[own].text else float)
            values[self.chosen[askers]] = -1 if columns[own].text else np.nan
            columns[own] = dataclasses.replace(columns[own], values=values)
        groups = {
            key: np.unique(copy * count + own[rows], return_inverse=True)[1]
            for key, own in cells.groups.items()
        }
        seen = {
            key: own[cells.groups[key][rows[grouping.firsts(groups[key])]]]
            for key, own in seen.items()
        }
        return RowInputs(trace, Dataset(columns), len(rows), wanted=wanted, groups=groups), seen

    @property
    def count(self) -> int:
        """How many rows are asked about."""
        return len(self.chosen)

    @property
    def shape(self) -> tuple[int, int, int]:
        """How many outside values, nodes and inside values a row's points have."""
        return (1, 1, 1) if self.latent_posterior is None else self.latent_posterior.shape

    def each(self, function: Callable[..., Any], *static: Any, **extra: np.ndarray) -> np.ndarray:
        """`function(program, *static, params, piece)` over the rows, with any `extra` cells.

        A row also has the log-weights of its points as "logs", and their cells under "point ".
        """
        program, points = self.rows.program, math.prod(self.shape)
        compiled, results = program.compiled(function, *static), []
        cost = program.cost * points * max((own[0].size for own in extra.values()), default=1)
        step = bucket(_BLOCK_CELLS // points) // 2 or 1
        for start in range(0, self.count, step):
            rows = self.chosen[start : start + step]
            arrays = {cell: own[rows] for cell, own in self.rows.inputs.arrays.items()}
            arrays |= {name: own[start : start + step] for name, own in extra.items()}
            cells, arrays["logs"] = (
                ({}, np.zeros((len(rows), 1)))
                if self.latent_posterior is None
                else self.latent_posterior.points(rows)
            )
            arrays |= {f"point {cell}": own for cell, own in cells.items()}
            pieces = list(packing.pack(arrays, None, len(rows), cost))
            results.append(gather(pieces, lambda part: compiled(self.params, part)))
        return np.concatenate(results)
