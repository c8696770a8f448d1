"""A log-joint in plain NumPy or SciPy, which is called as it is and never traced."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NoReturn, Self

import jax
import numpy as np

from pmle.data.binding import Binding
from pmle.data.column import Column
from pmle.data.dataset import BARE, Dataset
from pmle.errors import DataError, ModelError, described
from pmle.models import explain
from pmle.models.log_joint.columns import DataView
from pmle.models.log_joint.definition import LogJoint
from pmle.models.log_joint.program import checked_shape
from pmle.models.log_joint.rows import WholeData
from pmle.models.priors import LogPrior, trace_prior
from pmle.models.problem import Part
from pmle.models.program import Program
from pmle.models.tracing.modes import Modes
from pmle.models.tracing.reading import Input
from pmle.models.tracing.traced import Traced, trace
from pmle.numerics.arrays import Params, PyTree
from pmle.numerics.graphs import callbacks, metering
from pmle.params.modules import restored

_MOST_TRIALS = 40
"""At how many points the function is tried before its exception is taken for a mistake."""
_TRIAL_SPREADS = 0.01, 100.0
"""The standard deviations in z of the first and of the last of the random ones."""
_CALL_OPERATIONS, _CELL_OPERATIONS = 50_000, 30
"""A call is taken to cost as many compiled operations as this, and this many more for each cell."""
_OBSTACLE = 'derivatives="numeric"'


class _Columns:
    """Hands the function NumPy arrays that it cannot edit, and notes the columns that it reads."""

    def __init__(self, model: LogJoint, data: Dataset) -> None:
        self.model, self._data, self._is_unnested = model, data, model.layout().is_unnested
        self.read: dict[str, Column] = {}
        self.coded: dict[str, None] = {}
        self._array = functools.cache(self._make_array)
        self._view = None if data.bare else DataView(data.names, self._array, _no_formula, xp=np)

    def _make_array(self, name: str, coded: bool) -> np.ndarray:
        column = self.read[name] = self._data[name]
        if column.sparse and not coded:
            return column.values
        if coded or column.text:
            self.coded[name], self.model = None, self.model.with_levels(self._data, [name])
        array = np.asarray(self.model.array(column, Input(name, "code" if coded else "value")))
        if column.text and not coded:
            array = np.array(self.model.levels[name])[array]
        array = array.view()
        array.flags.writeable = False
        return array

    def call(self, params: Params) -> np.ndarray:
        """The function's terms. Its exceptions are not caught."""
        view = self._array(BARE, False) if self._view is None else self._view
        with np.errstate(all="ignore"):
            result = self.model.function(params if self._is_unnested else restored(params), view)
        if isinstance(result, np.ma.MaskedArray):
            raise ModelError(
                f"{self.model.name} returned a masked array, which may hide impossible "
                "terms. Return its .filled(-np.inf) if so, or .filled(0.0) for missing rows."
            )
        if isinstance(result, tuple) or (terms := np.asarray(result)).dtype.kind not in "fiu":
            kind = getattr(result, "dtype", type(result).__name__)
            raise ModelError(f"{self.model.name} must return log-density terms, not {kind}")
        return terms.astype(float)  # This copies, as the function may reuse its array.


def _no_formula(view: DataView, name: str) -> NoReturn:
    raise ModelError(f"data.linear({name!r}) needs a formula, which {_OBSTACLE} does not allow")


def _failure(name: str, error: Exception, where: str) -> ValueError:
    """The error for a function that raised."""
    if isinstance(error, DataError | ModelError):
        return error
    return ModelError(
        f"{name} failed with {described(error)}. It fails {where}, so correct it, or "
        "give an init at which it runs."
    )


class NumericProgram(Program):
    """Calls the function from Python. Only the constraints and the priors have graphs."""

    by_hand, traceable = True, False

    def __init__(self, model: "NumericLogJoint", columns: _Columns, shape: tuple[int, ...]) -> None:
        graphs = model.graphs(_no_graph())
        super().__init__(model.layout(), graphs, jax.tree.structure(graphs))
        self.model, self.columns, self._returned = model, columns, shape
        self.shape = checked_shape(model.name, shape)
        cells = sum(column.values.size for column in columns.read.values())
        self.operations = _CALL_OPERATIONS + _CELL_OPERATIONS * max(cells, math.prod(shape))
        """About what one call costs. A clock would make the search differ from run to run."""

    def using(self, graphs: PyTree) -> Self:
        other = super().using(graphs)
        vars(other).update(model=None, columns=None)
        return other

    def modes_of_terms(self) -> Modes:
        return Modes(0, False, _OBSTACLE)

    def is_linear(self) -> bool:
        return False

    def terms(self, params: Params, arrays: PyTree) -> NoReturn:
        raise ModelError(f"this needs a model in JAX, and not one with {_OBSTACLE}")

    def terms_or_nan(self, params: Params) -> np.ndarray:
        """The terms, or NaN if the function raises."""
        try:
            terms = self.columns.call(params)
        except Exception as error:
            callbacks.report(error)
            return np.full(self.shape, np.nan)
        if terms.shape == self._returned:
            return terms.reshape(self.shape)
        if np.isfinite(total := terms.sum()):
            raise ModelError(
                f"{self.model.name} returned terms of shape {self._returned}, and later of shape "
                f"{terms.shape}. Return their sum, or -np.inf where the parameters are impossible."
            )
        return np.full(self.shape, total)


@functools.cache
def _no_graph() -> Traced:
    return trace(lambda: ())


@dataclass(frozen=True, eq=False, kw_only=True)
class NumericData(WholeData):
    """The data of a `NumericProgram`."""

    program: NumericProgram  # type: ignore[assignment]

    def columns(self) -> list[Column]:
        return list(self.program.columns.read.values())

    def joint_terms(self, params: Params) -> np.ndarray:
        return self.program.terms_or_nan(params)

    def log_likelihood(self, params: Params) -> float:
        """The weighted sum of the terms."""
        terms, weights = self.joint_terms(params), self.parts[0].weights
        if weights is not None:
            terms = weights * np.where(weights != 0, terms, 0.0)
        return float(terms.sum())

    def uses(self, params: Params) -> NoReturn:
        raise ModelError(
            f"this needs to see the outcome's distribution, which {_OBSTACLE} hides. Compute the "
            "residuals from fit.params, or write the model with pmle.dist."
        )

    def explain(self, params: Params, *, edges_only: bool = False) -> None:
        if edges_only:
            return
        name, weights = self.program.model.name, self.parts[0].weights
        with callbacks.failures() as errors:
            terms = self.joint_terms(params)
        for error in errors:
            raise _failure(name, error, "or is not finite at every start tried") from error
        if (bad := ~np.isfinite(terms) & (True if weights is None else weights != 0)).any():
            explain.blame_cells(self.columns(), bad)
            explain.blame_terms(name, terms, bad, self.columns())


@dataclass(frozen=True, eq=False, repr=False)
class NumericLogJoint(LogJoint):
    """A model made by `log_joint` with derivatives="numeric"."""

    is_numeric = True
    first_trial: Mapping[str, object] | None = None
    """Parameter values at which the function is likely to run."""

    def starting_from(self, values: Mapping[str, object] | None) -> Self:
        return self if values is None else dataclasses.replace(self, first_trial=values)

    def prior(self) -> Traced | None:
        layout, priors, own = self.layout(), self.traces.priors, self.log_prior
        if layout not in priors:
            priors[layout] = trace_prior(
                layout, own and functools.partial(callbacks.on_host, _summed(own), 0.0)
            )
        return priors[layout]

    def terms(
        self, params: Mapping[str, object], data: Dataset, *, joint: bool = False
    ) -> np.ndarray:
        model = self.with_axes(data := self.conformed(data))
        layout = model.layout()
        terms = _Columns(model, data).call(layout.tree(layout.complete(params)))
        return terms.reshape(checked_shape(self.name, terms.shape))

    def _trials(self) -> Iterator[Params]:
        """The start, and then random points ever farther from it."""
        layout, rng = self.layout(), np.random.default_rng(0)
        given = None
        with contextlib.suppress(ModelError):  # A bad init is refused later, in its own words.
            given = layout.assign(self.first_trial or {}, "init")
        default = layout.values(z := layout.start()[0])
        yield layout.tree(default if given is None else np.where(np.isnan(given), default, given))
        for spread in np.geomspace(*_TRIAL_SPREADS, _MOST_TRIALS if len(z) else 0):
            spreads = np.where(layout.is_log_scale, np.log1p(spread), spread)
            yield layout.tree(layout.values(z + spreads * rng.standard_normal(len(z))))

    def _program(self, data: Dataset) -> NumericProgram:  # type: ignore[override]
        """Call the function until it gives finite terms, to learn their shape and its columns."""
        model = self.with_axes(data)
        columns, shapes, errors = _Columns(model, data), [], []
        budget = metering.Budget(metering.CHEAP_CALLS)
        for params in model._trials():
            try:
                terms, calls = metering.in_python(
                    functools.partial(columns.call, params), budget.limit
                )
            except Exception as error:
                errors.append(error)
                continue
            if terms is None:
                errors.append(metering.TooManySteps(f"stopped after {calls:,} steps"))
                budget.record(calls, np.nan)
                continue
            shapes.append(terms.shape)
            # A function may return one -inf in place of all its terms.
            if terms.ndim or np.isfinite(terms):
                break
        if columns.read and all(c.values.shape[:1] == (0,) for c in columns.read.values()):
            raise DataError(f"the data are empty: column {next(iter(columns.read))!r} has no rows")
        if not shapes:
            if (failure := _failure(self.name, errors[0], "at every start tried")) is errors[0]:
                raise failure
            raise failure from errors[0]
        model = model.with_levels(data, columns.coded).with_elements(data, columns.read)
        return NumericProgram(model, columns, shapes[-1])

    def _rows(  # type: ignore[override]
        self, program: NumericProgram, data: Dataset, given: Dataset, weights: np.ndarray | None
    ) -> NumericData:
        arrays = [column.values for column in program.columns.read.values() if not column.sparse]
        return NumericData(data=data, given=given, parts=(Part(arrays, weights),), program=program)

    def resolved(
        self, data: Dataset, some: Dataset, weights: np.ndarray | None, binding: Binding
    ) -> tuple[LogJoint, list[Column]]:
        columns = self.with_axes(data)._program(some).columns
        model = self.with_axes(data).with_levels(data, columns.coded)
        return model.with_elements(data, columns.read), [data[name] for name in columns.read]


def _summed(log_prior: LogPrior) -> LogPrior:
    return lambda params: np.asarray(log_prior(params), float).sum()
