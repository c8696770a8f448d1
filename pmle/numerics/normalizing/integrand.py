"""A user's function as a pytree, and the values inside it that show where it needs care.

No rule that only samples a function can find a narrow peak on a wide background. But the peak is
written as a function of something like x - mu, and a step as x < c. So the graph is searched for
such *switches*, which are easy to follow because each changes sign at the place in question.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend import core
from jax.typing import ArrayLike

from pmle.numerics.graphs import jaxprs
from pmle.numerics.normalizing.branches import gated

_COMPARISONS = {"lt", "le", "gt", "ge", "max", "min"}
_ROUNDINGS = {"floor", "ceil", "round"}
_SUMS = {"add", "sub"}
_PERIODIC = {"sin", "cos", "tan", "rem"}
_LONGEST_LOOP = 32
"""A loop of more steps than this is not searched."""

Kind = Literal["centre", "edge", "counter"]
"""What a switch marks: a possible peak, a kink or step, or the many steps of a whole number."""


class Switch(NamedTuple):
    """A value inside the function that changes sign at a place. A counter changes its value."""

    kind: Kind
    size: int
    """How many elements it has in each integral of the batch."""
    moves: bool
    """Whether it marks a kink or a step whose place depends on the function's constants."""


class _Value(NamedTuple):
    """A value in a run of the graph, and what it was computed from."""

    array: ArrayLike
    origins: frozenset[str] = frozenset()
    """Any of "x" and "constant", and the names of the operations on x."""


_Found = tuple[Kind, Array, _Value]
"""A switch's kind, its value, and a smooth value that crosses some level where it changes."""


@dataclass(frozen=True, eq=False)
class _Graph:
    """A function of its constants and x, and the same for its switches."""

    function: core.Jaxpr
    shape: tuple[int, ...]
    switches: tuple[Switch, ...]
    levels: core.ClosedJaxpr
    """Its outputs are the switches, and then for each a smooth value that crosses at that place."""
    longest_table: int
    source: Callable[[Array], ArrayLike]
    dtype: object


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Integrand:
    """An elementwise function of x. Its leaves are all that it closes over, tracers included."""

    constants: tuple[ArrayLike, ...]
    graph: _Graph = field(metadata={"static": True})

    @classmethod
    def of(cls, function: Callable[[Array], ArrayLike]) -> "Integrand":
        """Trace the function as it is now. Its result for a single x gives the batch's shape."""

        def traced(shape: tuple[int, ...]) -> core.ClosedJaxpr:
            like = jax.ShapeDtypeStruct(shape, jnp.result_type(float))
            return jax.make_jaxpr(lambda x: jnp.asarray(function(x), x.dtype))(like)

        closed = traced(())
        if shape := closed.out_avals[0].shape:
            closed = traced(shape)
            if closed.out_avals[0].shape != shape:
                raise ValueError(f"log_f gives shape {shape} for one x, but is not elementwise")
        switches: list[Switch] = []
        tables = [1]

        def levels(constants: Sequence[ArrayLike], x: Array) -> list[Array]:
            found: list[_Found] = []
            given = [_Value(constant, frozenset({"constant"})) for constant in constants]
            _run(closed.jaxpr, [*given, _Value(x, frozenset({"x"}))], found, tables)
            found = [("centre", x, _Value(x)), *found]
            found = [one for one in found if jnp.shape(one[1])[: len(shape)] == shape]
            for kind, value, smooth in found:
                moves = kind != "centre" and "constant" in smooth.origins
                switches.append(Switch(kind, math.prod(value.shape[len(shape) :]), moves))
            outputs = [*(value for _, value, _ in found), *(smooth.array for *_, smooth in found)]
            return [jnp.asarray(value, x.dtype).reshape(*shape, -1) for value in outputs]

        like = jax.ShapeDtypeStruct(shape, jnp.result_type(float))
        of_levels = jax.make_jaxpr(levels)(closed.consts, like)
        graph = _Graph(
            gated(closed.jaxpr),
            shape,
            tuple(switches),
            of_levels,
            max(tables),
            function,
            like.dtype,
        )
        return cls(tuple(closed.consts), graph)

    def __call__(self, x: Array) -> Array:
        return self._map(
            lambda x: jax.core.eval_jaxpr(self.graph.function, self.constants, x)[0], x
        )

    def switches(self, x: Array) -> Array:
        """The elements of all the switches at x, on a new last axis."""
        return self._outputs(range(len(self.graph.switches)), x)

    def level(self, number: int, x: Array) -> Array:
        """The smooth value behind one switch, with its elements on a new last axis."""
        return self._outputs([len(self.graph.switches) + number], x)

    def _outputs(self, numbers: Sequence[int], x: Array) -> Array:
        levels = self.graph.levels
        pruned = jaxprs.pruned(levels.jaxpr, [levels.jaxpr.outvars[k] for k in numbers])
        run = functools.partial(jax.core.eval_jaxpr, pruned, levels.consts, *self.constants)
        return self._map(lambda x: jnp.concatenate(run(x), axis=-1), x)

    def _map(self, function: Callable[[Array], Array], x: Array) -> Array:
        """Apply a function of the batch's shape to any x that broadcasts with that."""
        own = self.graph.shape
        shape = jnp.broadcast_shapes(x.shape, own)
        padded = (1,) * (len(shape) - len(own)) + own
        mapped = [axis for axis, size in enumerate(padded) if size == 1]
        first = list(range(len(mapped)))
        moved = jnp.moveaxis(jnp.broadcast_to(x, shape), mapped, first)
        results = jax.vmap(function)(moved.reshape(moved.size // math.prod(own), *own))
        results = results.reshape(moved.shape + results.shape[1 + len(own) :])
        return jnp.moveaxis(results, first, mapped)


def _run(
    jaxpr: core.Jaxpr,
    inputs: Sequence[_Value],
    found: list[_Found],
    tables: list[int],
) -> list[_Value]:
    """Run a graph and all its calls. Collect its switches, and the sizes of its lookups."""
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], inputs, strict=True))

    def read(atom: jaxprs.Atom) -> _Value:
        return _Value(atom.val) if isinstance(atom, core.Literal) else known[atom]

    for equation in jaxpr.eqns:
        given, name = [read(atom) for atom in equation.invars], equation.primitive.name
        if (inner := jaxprs.called(equation)) is not None:
            constants = map(_Value, jaxprs.constants_of(inner))
            results = _run(jaxprs.opened(inner), [*constants, *given], found, tables)
        elif _is_short_loop(equation):
            results = _unrolled(equation, given, found, tables)
        else:
            arrays = equation.primitive.bind(*(value.array for value in given), **equation.params)
            origins = frozenset[str]().union(*(value.origins for value in given))
            origins |= {name} if "x" in origins else set()
            arrays = arrays if equation.primitive.multiple_results else [arrays]
            results = [_Value(array, origins) for array in arrays]
            if "x" in origins:
                found += (one for result in results for one in _switches(name, given, result))
                if name in ("gather", "dynamic_slice") and "x" not in given[0].origins:
                    tables.append(jnp.size(given[0].array))
        known.update(zip(equation.outvars, results, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def _is_short_loop(equation: core.JaxprEqn) -> bool:
    """Whether it is a `scan` that may add up a few peaks, as opposed to a search for an index."""
    if equation.primitive.name != "scan" or not 0 < equation.params["length"] <= _LONGEST_LOOP:
        return False
    types = (jaxprs.array_type(variable).dtype for variable in equation.outvars)
    return any(jnp.issubdtype(dtype, jnp.floating) for dtype in types)


def _unrolled(
    equation: core.JaxprEqn, given: Sequence[_Value], found: list[_Found], tables: list[int]
) -> list[_Value]:
    """Run a `scan` step by step, as `_run` does a graph."""
    body, order = equation.params["jaxpr"], -1 if equation.params["reverse"] else 1
    inner, constants = jaxprs.opened(body), [*map(_Value, jaxprs.constants_of(body))]

    def alike(inside: Sequence[jaxprs.Atom], outside: Sequence[jaxprs.Atom]) -> int:
        pairs = zip(map(jaxprs.array_type, inside), map(jaxprs.array_type, outside), strict=True)
        return sum(a.shape == b.shape for a, b in pairs)

    # The inputs are constants, then the carry, then the arrays that lose an axis in the body.
    whole, carried = alike(inner.invars, equation.invars), alike(inner.outvars, equation.outvars)
    fixed, carry, steps = given[: whole - carried], given[whole - carried : whole], []
    for step in range(equation.params["length"])[::order]:
        sliced = (one._replace(array=jnp.asarray(one.array)[step]) for one in given[whole:])
        results = _run(inner, [*constants, *fixed, *carry, *sliced], found, tables)
        carry = results[:carried]
        steps.append(results[carried:])
    stacked = (
        _Value(jnp.stack([one.array for one in each[::order]]), each[-1].origins)
        for each in zip(*steps, strict=True)
    )
    return [*carry, *stacked]


def _switches(name: str, given: Sequence[_Value], result: _Value) -> Iterator[_Found]:
    """The switches of one operation on x."""
    varying = [value for value in given if "x" in value.origins]
    if not any(jnp.issubdtype(jnp.result_type(value.array), jnp.floating) for value in varying):
        return
    array, operand = jnp.asarray(result.array), given[0]
    is_whole = jnp.issubdtype(array.dtype, jnp.integer) and name != "bitcast_convert_type"
    # A peak is centred where x - mu or log(x / mu) is 0.
    is_shift = name in _SUMS or (name == "log" and not result.origins & _SUMS)
    if name in _COMPARISONS or name == "clamp":
        for left, right in itertools.pairwise(given):
            gap = jnp.subtract(left.array, right.array)
            yield "edge", gap, _Value(gap, result.origins)
    elif name in ("abs", "sign") or (name == "atan2" and "x" in operand.origins):
        yield "edge", jnp.asarray(operand.array), operand
    elif name == "rem":
        turns = jnp.divide(operand.array, given[1].array)
        yield "counter", jnp.trunc(turns), _Value(turns, result.origins)
    elif name in _ROUNDINGS or (is_whole and name == "convert_element_type"):
        yield "counter", array, operand
    elif is_whole:
        yield "counter", array, _Value(array)
    elif len(varying) == 1 and is_shift and not result.origins & _PERIODIC:
        yield "centre", array, result
