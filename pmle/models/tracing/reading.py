"""Trace a function that asks for its columns by name, and choose the type of each.

Integer and boolean columns keep their type, so that they can serve as indices and flags. They are
passed as floats only if the function would otherwise fail or could overflow.
"""

import collections
import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from pmle.errors import DataError, ModelError, listing
from pmle.models.tracing import checks, overflow
from pmle.models.tracing.operators import Operands, careful_operators
from pmle.models.tracing.overflow import Bounded, Span
from pmle.models.tracing.traced import Memo, Traced, trace

Notes = TypeVar("Notes")
Value = TypeVar("Value")
Names = frozenset[Hashable]

_MOST_RETYPINGS = 32
"""How many sets of whole-number columns are tried as floats, for a function that fails."""
_MOST_PASSES = 4
"""How many times a function is traced before the inputs that it asks for must have settled."""
_MOST_REMEMBERED = 256
"""For how many graphs the integer inputs are cached."""

_whole_inputs = Memo(_MOST_REMEMBERED)


@dataclass(frozen=True)
class Input:
    """One input of a graph: a column's values or codes, or something else that belongs to it."""

    column: Any
    part: str


class Inputs:
    """Hands out the inputs in one run of a function, and notes which it asks for.

    `floats` are the columns of whole numbers or booleans that the function gets as floats.
    """

    def __init__(self, given: dict[Input, object], floats: Names, operands: Operands) -> None:
        self.floats, self._given, self._operands = floats, given, operands
        self.asked: dict[Input, object] = {}
        self.whole: dict[Hashable, None] = {}
        """The columns that the function got as whole numbers or booleans."""

    def get(self, wanted: Input, like: object) -> Any:
        """An input with the shapes and types of `like`, or zeros if it was not expected."""
        self.asked[wanted] = jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), like
        )
        if wanted in self._given and _types(self._given[wanted]) == _types(like):
            return self._given[wanted]
        return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), like)

    def dtype(self, column: Hashable, dtype: DTypeLike) -> np.dtype:
        """The type in which the function gets a column of this type."""
        if np.dtype(dtype).kind not in "bi" or column in self.floats:
            return np.dtype(float)
        self.whole[column] = None
        return np.dtype(dtype)

    def stand_in(self, value: Value) -> Value:
        """Note that a value stands in for a column of which nothing is known."""
        self._operands.guessing = True
        return value

    def numeric(self, column: Hashable, value: Value) -> Value:
        """Note that a value is a column of numbers, which must not be compared with text."""
        self._operands.columns[id(value)] = value, column
        return value


def _types(tree: object) -> object:
    return jax.tree.structure(tree), [(leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(tree)]


@dataclass(frozen=True, eq=False)
class Reading(Generic[Notes]):
    """A traced function of the parameters and a list of inputs, with the notes that it returned."""

    traced: Traced
    inputs: dict[Input, Any]
    """The shapes and types of the inputs, in their order."""
    floats: Names
    notes: Notes

    def wraps(self, span: Callable[[Input], Span | None]) -> Names | None:
        """The columns whose arithmetic could overflow on inputs of these ranges, or None."""
        structure = self.traced.structure
        jaxpr, constants = structure.jaxpr, self.traced.constants
        if (whole := _whole_inputs.get(structure, lambda: overflow.whole_inputs(jaxpr))) is None:
            return None
        wanted = [key for key, like in self.inputs.items() for _ in jax.tree.leaves(like)]
        first = len(jaxpr.invars) - len(wanted)
        inputs = [*map(overflow.constant, constants), *[Bounded()] * (first - len(constants))]
        inputs += [
            Bounded(span(key) if k in whole else None, frozenset({key.column}))
            for k, key in enumerate(wanted, first)
        ]
        return overflow.wrapped_sources(jaxpr, inputs)


class Reader(Generic[Notes]):
    """Traces `function(params, inputs)`, which returns its results and its notes.

    What it reads is known only once it has run. So it is traced with the inputs that are
    `expected`, and again if it asks for others.
    """

    def __init__(
        self,
        name: str,
        function: Callable[[Any, Inputs], tuple[object, Notes]],
        params: object,
        expected: dict[Input, Any],
    ) -> None:
        self._name, self._function, self._params, self._expected = name, function, params, expected
        self._whole: dict[Hashable, None] = {}

    def exactly(self, floats: Names) -> Reading[Notes]:
        """The trace in which these columns of whole numbers are floats."""
        for _ in range(_MOST_PASSES):
            expected, reading = self._expected, self._once(floats)
            self._expected = reading.inputs
            same_types = _types(list(expected.values())) == _types(list(reading.inputs.values()))
            if same_types and list(expected) == list(reading.inputs):
                return reading
        raise ModelError(f"{self._name} reads other columns each time that it runs")

    def _once(self, floats: Names) -> Reading[Notes]:
        runs: list[tuple[dict[Input, object], Notes]] = []

        def run(params: object, values: list[object]) -> object:
            with careful_operators() as operands:
                inputs = Inputs(dict(zip(self._expected, values, strict=True)), floats, operands)
                self._whole = inputs.whole
                results, notes = self._function(params, inputs)
            runs.append((inputs.asked, notes))
            return results

        with checks.tracing(self._name, is_model=True):
            traced = trace(run, self._params, list(self._expected.values()))
        return Reading(traced, runs[-1][0], floats, runs[-1][1])

    def read(self, span: Callable[[Notes, Input], Span | None]) -> Reading[Notes]:
        """The trace in which whole numbers stay whole, unless that fails or could wrap around."""
        reading = self._first_that_runs()
        while (culprits := reading.wraps(functools.partial(span, reading.notes))) is not None:
            error = _wrap_error(self._name, culprits)
            # An index cannot be a float, so if converting them all fails, try each one alone.
            left = [name for name in self._whole if name in culprits]
            for more in (left, *([name] for name in left)) if left else ():
                try:
                    reading = self.exactly(reading.floats.union(more))
                    break
                except ModelError:
                    continue
            else:
                raise error
        return reading

    def _first_that_runs(self) -> Reading[Notes]:
        """The first trace that succeeds, in a breadth-first search over which columns are floats.

        JAX refuses some operations on integers, such as x ** -1.
        """
        waiting: collections.deque[Names] = collections.deque([frozenset()])
        errors: dict[Names, ModelError] = {}
        while waiting and len(errors) < _MOST_RETYPINGS:
            if (floats := waiting.popleft()) in errors:
                continue
            try:
                return self.exactly(floats)
            except ModelError as error:
                errors[floats] = error
                if type(error.__cause__) in (TypeError, ValueError):
                    waiting += [floats.union(self._whole), *(floats | {n} for n in self._whole)]
        raise errors[frozenset()]


def _wrap_error(name: str, culprits: Names) -> ValueError:
    remedy = "could pass the limit of whole numbers and wrap around. Multiply by 1.0 first."
    if not culprits:
        return ModelError(f"{name} has arithmetic that {remedy}")
    return DataError(
        f"{name} has arithmetic on {listing(sorted(map(repr, culprits)))} that {remedy}"
    )
