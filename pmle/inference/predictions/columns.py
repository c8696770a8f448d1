"""The columns that a fit reads: which of them are factors, and a typical value of the others."""

import dataclasses
import functools
from collections.abc import Iterable

import numpy as np

from pmle.data.binding import column_name
from pmle.data.column import Column
from pmle.data.dataset import Dataset
from pmle.errors import DataError, ModelError, suggestion
from pmle.fitting.estimation import Estimation
from pmle.models.definition import Labels
from pmle.models.formula.design import Design
from pmle.models.problem import RowSource
from pmle.models.story.definition import StoryDefinition
from pmle.models.story.packed.inputs import Plan
from pmle.models.story.program import RowProgram
from pmle.models.story.queries.means import Mean
from pmle.models.story.recording import SUMMARIES
from pmle.models.story.trace import StoryTrace
from pmle.models.story.variables import key


class FittedColumns:
    """What a fit knows of its columns. It reads the training rows only if the model cannot tell."""

    def __init__(self, estimation: Estimation) -> None:
        self.estimation, self.model = estimation, estimation.model
        self.trace: StoryTrace | None = None
        """A story's structure."""
        if isinstance(self.model, StoryDefinition):
            self.trace = self.model.trace(Dataset({}), SUMMARIES)

    @property
    def names(self) -> list[str]:
        """All the columns, or a log-joint's that are in its formulas."""
        if self.trace is not None:
            return list(self.trace.looked_for)
        return [name for design in self.model.designs.values() for name in design.columns]

    @property
    def groupings(self) -> dict[str, tuple[str, ...]]:
        """For each grouping that shares a latent, the columns that say which group a row is in."""
        shared = self.trace.group_columns if self.trace else ()
        return {per: self.model.groupings.get(per, (per,)) for per in shared}

    def require_known(self, names: Iterable[object], option: str) -> None:
        """Raise if an option names anything but these columns."""
        for name in (name for name in names if name not in self.names):
            raise ModelError(
                f"{option} names {name!r}, which is not a column that the model reads. "
                f"{suggestion(name, self.names)}"
            )

    def shape(self, name: str) -> tuple[int, ...]:
        """The shape of one row of a column."""
        if self.trace is not None:
            return self.trace.forms[name].shape
        return () if self.is_factor(name) else self.mean(name).shape

    def design(self, name: str) -> Design | None:
        """The `linear` of this name, or None if the name is a variable's that can be predicted."""
        variables, designs = self.trace.variables if self.trace else {}, self.model.designs
        if name in variables and variables[name].shared:
            raise ModelError(f"{name!r} is an effect: use fit.effects({name!r})")
        if name in variables or name in designs:
            return None if name in variables else designs[name]
        if self.trace is None:
            raise ModelError(
                f"{self.model.name} is a log_joint, which has no draw {name!r} to predict: write "
                "it as a story, or give pmle.wald a function of p"
            )
        known = [*(v.name for v in variables.values() if v.role == "draw"), *designs]
        raise ModelError(f"the story has no draw or linear {name!r}. {suggestion(name, known)}")

    def behind(self, name: str) -> list[str]:
        """The columns that a row needs for the mean of a variable, or the value of a `linear`."""
        trace, design = self.trace, self.design(name)
        if design is not None:
            return list(design.columns)
        assert trace is not None
        needed = set(Mean.of(trace, name).parents)
        for other, variable in reversed(trace.variables.items()):
            if other in needed or variable.role == "add":
                needed.update(trace.parents[other])
        return [column for column in trace.looked_for if column in needed - {name}]

    @functools.cached_property
    def _indices(self) -> set[object]:
        """The columns from which a story computes an index."""
        if self.trace is None:
            return set()
        plan = Plan((), (), tuple(self.trace.blank_cells()))
        return set().union(*RowProgram(self.trace, plan).index_sources)

    def is_factor(self, name: str) -> bool:
        """Whether the column holds labels, so that its mean would make no sense."""
        if name in self.model.levels or self.trace is None:
            return name in self.model.levels
        form, variable = self.trace.forms[name], self.trace.variables.get(name)
        finite = variable is not None and variable.outcomes is not None
        return form.kind in "bU" or finite or (form.kind == "i" and name in self._indices)

    def is_time(self, name: str) -> bool:
        """Whether a latent lies along the column, and so may have no value between its values."""
        variables = self.trace.variables.values() if self.trace else ()
        return any(variable.along == name for variable in variables)

    def levels(self, name: str) -> Labels:
        """A factor's levels, a grouping's groups, or the distinct numbers in the training rows."""
        trace = self.trace
        if name in self.model.levels:
            return self.model.levels[name]
        if trace and name in trace.variables and trace.variables[name].outcomes:
            return trace.labels(name)
        if trace and trace.forms[name].kind == "b":
            return False, True
        effects = self.estimation.effects() if name in self.groupings else None
        if effects is not None and key(name, "group") in effects.labels:
            return effects.labels[key(name, "group")]
        return self._training(name)[0].compact().levels

    def empty_levels(self, name: str) -> set[object]:
        """The levels of a formula's factor that are in none of the rows that count."""
        designs = self.model.designs.values()
        return {level for design in designs for level in design.empty_levels.get(name, ())}

    def mean(self, name: str) -> np.ndarray:
        """A numeric column's mean over the rows that count."""
        variable = self.trace and self.trace.variables.get(name)
        if variable and variable.discrete:
            raise ModelError(f"{name!r} is a count, which cannot be at its mean: give it in at=")
        for design in self.model.designs.values():
            if name in design.means:
                return np.asarray(design.means[name])
        column, weights = self._training(name)
        if column.sparse:
            return weights @ column.values / weights.sum()
        values = np.ma.masked_invalid(column.values.astype(float))
        return np.ma.filled(np.ma.average(values, axis=0, weights=weights), np.nan)

    def weights_of(self, data: Dataset, count: int) -> tuple[np.ndarray, tuple[str, ...]]:
        """The weights of some rows, if they have the column of the fit's, and a note on that."""
        binding = self.estimation.binding
        if binding.weights is None:
            return np.ones(count), ()
        if (name := column_name(binding.weights, self.estimation.data)) not in data or not name:
            return np.ones(count), (
                "Each row counts once: the rows lack the fit's weights column.",
            )
        weights = dataclasses.replace(binding, weights=name).read_weights(data, count, "row")
        assert weights is not None
        return weights, (f"Averaged with the weights in {name}.",)

    def training_rows(self, purpose: str) -> RowSource:
        """The rows that count. If they are not at hand, the error begins with their `purpose`."""
        try:
            source = self.estimation.problem().rows
            source.require_in_memory()
        except (DataError, ModelError) as error:
            raise DataError(f"{purpose}: {error}") from None
        return source

    def _training(self, name: str) -> tuple[Column, np.ndarray]:
        """A column in the rows that count, and their weights."""
        source = self.training_rows(
            f"a grid takes {name!r} from the training rows unless at= gives it"
        )
        return source.data[name], source.row_weights()
