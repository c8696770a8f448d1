"""Trace a function that asks for its inputs by name, with the types that give the right answer."""

import collections
import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from pmle.errors import DataError, ModelError, listing
from pmle.models.tracing import checks, overflow
from pmle.models.tracing.operators import Operands, careful_operators
from pmle.models.tracing.overflow import Bounded, Span
from pmle.models.tracing.traced import Memo, Traced, trace

Notes = TypeVar("Notes")
Names = frozenset[Hashable]

_MOST_RETYPINGS = 32
"""How many sets of whole-number columns are tried as floats, for a function that fails."""
_MOST_PASSES = 4

_whole_inputs = Memo(256)


@dataclass(frozen=True)
class Input:
    """One input of a graph: a column's values or codes, or something else that belongs to it."""

    column: Any
    part: str


class Inputs:
    """Hands out the inputs in one run of a function, and notes which it asks for.

    `floats` are the columns of whole numbers or booleans that the function gets as floats.
    """

    def __init__(self, given: dict[Input, Any], floats: Names, operands: Operands) -> None:
        self.floats, self._given, self._operands = floats, given, operands
        self.asked: dict[Input, Any] = {}
        self.whole: dict[Hashable, None] = {}
        """The columns that the function got as whole numbers or booleans."""

    def get(self, wanted: Input, like: Any) -> Any:
        """An input with the shapes and types of `like`, or zeros if it was not expected."""
        self.asked[wanted] = jax.tree.map(
            lambda own: jax.ShapeDtypeStruct(own.shape, own.dtype), like
        )
        if wanted in self._given and _types(self._given[wanted]) == _types(like):
            return self._given[wanted]
        return jax.tree.map(lambda own: jnp.zeros(own.shape, own.dtype), like)

    def dtype(self, column: Hashable, own: Any) -> np.dtype:
        """The type in which the function gets a column of this type."""
        if np.dtype(own).kind not in "bi" or column in self.floats:
            return np.dtype(float)
        self.whole[column] = None
        return np.dtype(own)

    def stand_in(self, value: Any) -> Any:
        """Note that a value stands in for a column of which nothing is known."""
        self._operands.guessing = True
        return value

    def numeric(self, column: Hashable, value: Any) -> Any:
        """Note that a value is a column of numbers, which must not be compared with text."""
        self._operands.columns[id(value)] = value, column
        return value


def _types(tree: Any) -> object:
    return jax.tree.structure(tree), [(own.shape, own.dtype) for own in jax.tree.leaves(tree)]


@dataclass(frozen=True, eq=False)
class Reading(Generic[Notes]):
    """A graph of the parameters and a list of inputs, and the notes from the function's run."""

    traced: Traced
    inputs: dict[Input, Any]
    """The shapes and types of the inputs, in their order."""
    floats: Names
    notes: Notes

    def wraps(self, span: Callable[[Input], Span | None]) -> Names | None:
        """If arithmetic could wrap around on inputs of these ranges, the columns that it is on."""
        structure = self.traced.structure
        jaxpr, constants = structure.jaxpr, self.traced.constants
        if (whole := _whole_inputs.get(structure, lambda: overflow.whole_inputs(jaxpr))) is None:
            return None
        wanted = [own for own, like in self.inputs.items() for _ in jax.tree.leaves(like)]
        first = len(jaxpr.invars) - len(wanted)
        inputs = [*map(overflow.constant, constants), *[Bounded()] * (first - len(constants))]
        inputs += [
            Bounded(span(own) if k in whole else None, frozenset({own.column}))
            for k, own in enumerate(wanted, first)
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
        function: Callable[[Any, Inputs], tuple[Any, Notes]],
        params: Any,
        expected: dict[Input, Any],
    ) -> None:
        self._name, self._function, self._params, self._expected = name, function, params, expected
        self._whole: dict[Hashable, None] = {}

    def exactly(self, floats: Names) -> Reading[Notes]:
        """The trace in which these columns of whole numbers are floats."""
        for _ in range(_MOST_PASSES):
            expected, reading = self._expected, self._once(floats)
            self._expected = reading.inputs
            if _types(list(expected.values())) == _types(list(reading.inputs.values())) and [
                *expected
            ] == [*reading.inputs]:
                return reading
        raise ModelError(f"{self._name} reads other columns each time that it runs")

    def _once(self, floats: Names) -> Reading[Notes]:
        runs: list[tuple[dict[Input, Any], Notes]] = []

        def run(params: Any, values: list[Any]) -> Any:
            with careful_operators() as operands:
                inputs = Inputs(dict(zip(self._expected, values, strict=True)), floats, operands)
                self._whole = inputs.whole
                results, notes = self._function(params, inputs)
            runs.append((inputs.asked, notes))
            return results

        with checks.tracing(self._name):
            traced = trace(run, self._params, list(self._expected.values()))
        return Reading(traced, runs[-1][0], floats, runs[-1][1])

    def read(self, span: Callable[[Notes, Input], Span | None]) -> Reading[Notes]:
        """The trace in which whole numbers stay whole, unless that fails or could wrap around."""
        reading = self._first_that_runs()
        while (culprits := reading.wraps(functools.partial(span, reading.notes))) is not None:
            error = _wrap_error(self._name, culprits)
            # An index among the culprits may stay whole, if the others' floats are enough.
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
        """JAX refuses some things on whole numbers alone, such as x ** -1."""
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
