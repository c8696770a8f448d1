"""Find the rows that share each latent, and check that its distribution is the same in them all."""

from collections.abc import Mapping

import numpy as np

from pmle.data.dataset import absent_error
from pmle.errors import DataError, ModelError
from pmle.latents.groups import counted, strays
from pmle.models.story.packed.cells import CellReader, by_row
from pmle.models.story.packed.times import times_of
from pmle.models.story.variables import (
    WHOLE,
    Mask,
    Treatment,
    Variable,
    grouping_of,
    grouping_of_series,
    key,
)


class Sharing:
    """Each row's group and time, which are read when a latent first needs them.

    `given` has the rows' groups in any groupings that are not to be read from the data.
    """

    def __init__(self, reader: CellReader, given: Mapping[str, np.ndarray]) -> None:
        self.trace, self.data, self.count = reader.trace, reader.data, reader.count
        self._reader, self._given_groups = reader, given
        self.groups: dict[str, np.ndarray] = {}
        self.times: dict[str, np.ndarray] = {}

    def groups_of(self, variable: Variable) -> np.ndarray:
        """Each row's group, in the grouping in which each group has one draw of this latent."""
        if variable.along and variable.name not in self.times:
            self._read_times(variable, variable.along)
        return self._draws_of(variable)

    def _read_times(self, variable: Variable, along: str) -> None:
        """Find each row's time, and the rows that share an element."""
        name, series, times = variable.name, self._draws_of(variable), np.zeros(self.count)
        why = f"it says which element of {name!r} a row has"
        if along not in self.data:
            # Rows that were each given a series of their own may be at any time.
            if grouping_of_series(variable) not in self._given_groups or variable.family != "AR1":
                raise DataError(f"{absent_error(along, self.data.names)} {why.capitalize()}.")
        elif (column := self.data[along]).missing is not None:
            self._reader.refuse(along, column.missing, by_row(column.missing, np.any), why)
        else:
            times = times_of(variable, column, self.trace.model)
        pairs = series * self.count + np.unique(times, return_inverse=True)[1]
        self.groups[grouping_of(variable)] = np.unique(pairs, return_inverse=True)[1]
        self.times[name] = times

    def _draws_of(self, variable: Variable) -> np.ndarray:
        grouping, per = grouping_of_series(variable), variable.per or ""
        if grouping in self._given_groups:
            self.groups[grouping] = self._given_groups[grouping]
        if grouping == WHOLE:
            return self.groups.setdefault(WHOLE, np.zeros(self.count, int))
        if grouping not in self.groups:
            if per not in self.data:
                parts = self.trace.model.groupings.get(per, [per])
                absent = next(name for name in parts if name not in self.data)
                raise DataError(
                    f"{absent_error(absent, self.data.names)} It says which rows share "
                    f"{variable.name!r}. To average over all groups, give it a new label."
                )
            column = self.data[per]
            if column.missing is not None:
                why = f"it says which rows share {variable.name!r}"
                self._reader.refuse(per, column.missing, by_row(column.missing, np.any), why)
                return np.arange(self.count)
            self.groups[grouping] = counted(column)
        return self.groups[grouping]

    def check(self, variable: Variable, treatments: Mapping[str, Treatment], needed: Mask) -> None:
        """Refuse a shared latent whose distribution varies among the rows that share it."""
        groups, per = self.groups_of(variable), variable.per
        for name in self.trace.parents[variable.name]:
            if treatments.get(name) == "held":
                continue
            if name in self.trace.carries:
                raise ModelError(
                    f"{variable.name!r} is drawn once for many rows, so its distribution cannot "
                    f"depend on {name}"
                )
            parent = self.trace.variables.get(name)
            is_seen = parent is None or treatments.get(name) == "seen"
            if variable.along and not is_seen:
                raise ModelError(
                    f"the arguments of the {variable.family} of {variable.name!r} may depend on "
                    f"parameters and covariates, but not on the unseen {name!r}"
                )
            if parent is None or is_seen:
                cells = self._reader.arrays
                values = cells.get(key(name, "value"), cells.get(key(name, "code")))
            elif parent.shared and treatments.get(name, "integrated") == "integrated":
                self.groups_of(parent)
                values, name = self.groups.get(grouping_of(parent)), parent.group_columns[-1]
            else:  # The parent is unseen, so it may differ in every row.
                values = np.arange(self.count)
            if values is None:
                continue
            dense = values if isinstance(values, np.ndarray) else values.toarray()
            differs = strays(groups, dense) & needed
            for row in np.flatnonzero(differs)[:1]:
                whom = f"each {per!r}" if per else "all the rows"
                raise DataError(
                    f"{variable.name!r} is drawn once for {whom}, so its distribution cannot "
                    f"depend on {name!r}, which varies or is unseen within a group "
                    f"({self.data[variable.group_columns[0]].describe((int(row),))})"
                )
