"""The continuous latents of all groups, laid end to end in one vector."""

from collections.abc import Mapping

import numpy as np

from pmle.latents.design import Design
from pmle.models.story.integral.effects import Effects
from pmle.models.story.integral.series import Series
from pmle.models.story.packed.inputs import RowInputs


class LatentVector:
    """Where each coordinate lies in the vector, and which of them a fit knows.

    Args:
        inputs: the rows.
        design: the levels, which lie in the vector in their order.
        groups: each row's group, in each grouping.
        known: a fit's posterior for the groups that it has seen.
        fitted: for some groupings, each group's position among those of `known`, or -1.
    """

    def __init__(
        self,
        inputs: RowInputs,
        design: Design,
        groups: Mapping[str, np.ndarray],
        known: Effects | None = None,
        fitted: Mapping[str, np.ndarray] | None = None,
    ) -> None:
        self.fitted = {name: np.full(codes.max() + 1, -1) for name, codes in groups.items()}
        self.fitted.update(fitted or {})
        self.places: dict[str, np.ndarray] = {}
        """For each latent, the places of each group's or node's coordinates."""
        self.series: dict[str, Series] = {}
        variables, self.size = inputs.trace.variables, 0
        row_places, loadings = [np.zeros((inputs.count, 0), int)], [np.ones((inputs.count, 0))]
        known_places = [np.zeros(0, int)]
        for level in design.continuous:
            if level.series is None:
                seen, of_rows = self.fitted[level.key], groups[level.key]
                places = np.arange(len(seen) * level.size).reshape(-1, level.size)
                in_known: np.ndarray = np.full(places.shape, -1)
                if known is not None and (seen >= 0).any():
                    stored = np.hstack([known.places[name] for name in level.names])
                    in_known[seen >= 0] = stored[seen[seen >= 0]]
                loadings.append(np.ones((inputs.count, level.size)))
            else:
                (name,), seen = level.names, self.fitted[level.series]
                series = self.series[name] = Series(
                    variables[name], groups[level.series], inputs.times[name], known, seen
                )
                places, of_rows, in_known = series.places, series.of_rows, series.known_places
                loadings.append(series.loadings[of_rows])
            ends = np.cumsum([variables[name].coordinates for name in level.names])
            pieces = np.split(self.size + places, ends[:-1], axis=1)
            self.places |= dict(zip(level.names, pieces, strict=True))
            row_places.append(self.size + places[of_rows])
            known_places.append(in_known.ravel())
            self.size += in_known.size
        self.row_places, self.loadings = np.hstack(row_places), np.hstack(loadings)
        """A row's coordinates are the entries at its places, times its loadings."""
        self.known_places = np.concatenate(known_places)
        """Each coordinate's place in the vector of `known`, or -1 if it is new."""
        self.is_new = self.known_places < 0
