"""Run a graph with each of its short arrays held as a list of scalars.

`vmap` puts the rows on the leading axes, so a row's own axis of two or three entries comes last.
XLA neither vectorises across such an axis nor fuses a sum over it. With scalars alone, a row's
graph is elementwise arithmetic, which becomes a few vectorised loops.
"""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero, zero_from_primal
from jax.extend.core import JaxprEqn, Literal
from jax.typing import ArrayLike

from pmle.numerics.arrays import PyTree
from pmle.numerics.graphs import lookups
from pmle.numerics.graphs.jaxprs import Atom, Graph, array_type, called, constants_of, opened
from pmle.numerics.graphs.rewriting import input_types

_MOST_ENTRIES = 4
"""The graph grows with the entries of its arrays, so longer arrays stay whole."""

Entries = list[Array]
"""An array's scalars, in row-major order."""
Value = Array | Entries

_ELEMENTWISE = (
    *("abs", "add", "add_any", "clamp", "div", "max", "min", "mul", "neg", "sign", "sub"),
    *("exp", "expm1", "log", "log1p", "logistic", "tanh"),
    *("integer_pow", "pow", "rsqrt", "sqrt", "square"),
    *("and", "eq", "ge", "gt", "is_finite", "le", "lt", "ne", "not", "or", "select_n"),
    *("convert_element_type", "copy", "stop_gradient"),
)


def evaluate(graph: Graph, constants: Sequence[ArrayLike], *inputs: ArrayLike) -> list[Array]:
    """The graph's outputs, as whole arrays."""
    return list(map(_whole, _run(graph, constants, inputs), opened(graph).outvars))


def split(array: Array, axes: int = 0) -> Value:
    """The entries of an array that is short apart from so many leading axes, or else the array."""
    if not _is_short(np.shape(array)[axes:]):
        return array
    if np.ndim(array) == axes:
        return [array]
    flat = jnp.reshape(array, (*np.shape(array)[:axes], -1))
    return [lax.squeeze(part, [axes]) for part in lax.split(flat, [1] * flat.shape[-1], axes)]


def joined(value: Value, shape: tuple[int, ...]) -> Array:
    """The inverse of `split`, for an array of this shape after the leading axes."""
    if not isinstance(value, list):
        return value
    if not shape:
        return value[0]
    # Unlike `stack` and `unstack`, these keep the entries last under `vmap`, so XLA cancels them.
    leading = np.shape(value[0])
    parts = [lax.expand_dims(entry, [len(leading)]) for entry in value]
    return lax.concatenate(parts, len(leading)).reshape(leading + shape)


def _is_short(shape: tuple[int, ...]) -> bool:
    return 0 < math.prod(shape) <= _MOST_ENTRIES


def _whole(value: Value, atom: Atom) -> Array:
    return joined(value, array_type(atom).shape) if isinstance(value, list) else value


def _entries(value: Value) -> Entries:
    return value if isinstance(value, list) else list(split(value))


def _run(graph: Graph, constants: Sequence[PyTree], inputs: Sequence[PyTree]) -> list[Value]:
    jaxpr = opened(graph)
    known = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*constants, *inputs), strict=True))

    def read(atom: Atom) -> PyTree:
        return atom.val if isinstance(atom, Literal) else known[atom]

    for equation in jaxpr.eqns:
        results = _apply(equation, list(map(read, equation.invars)))
        known.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def _bind(equation: JaxprEqn, given: Sequence[Array]) -> list[Array]:
    primitive = equation.primitive
    results = primitive.bind(*given, **primitive.get_bind_params(equation.params))
    return results if primitive.multiple_results else [results]


def _apply(equation: JaxprEqn, given: list[Value]) -> Sequence[Value]:
    name = equation.primitive.name
    if (inner := called(equation) if name == "jit" else lookups.as_selection(equation)) is not None:
        return _run(inner, constants_of(inner), given)
    if name in _RULES:
        shapes = [array_type(atom).shape for atom in (*equation.invars, *equation.outvars)]
        if any(shapes) and all(map(_is_short, shapes)):
            return _RULES[name](equation, list(map(_entries, given)))
    return _bind(equation, list(map(_whole, given, equation.invars)))


def _positions(equation: JaxprEqn) -> list[np.ndarray]:
    """For each input, where its entries lie among those of all the inputs."""
    shapes = [array_type(atom).shape for atom in equation.invars]
    ends = np.cumsum(list(map(math.prod, shapes)))
    pairs = zip(shapes, ends, strict=True)
    return [np.arange(end - math.prod(shape), end).reshape(shape) for shape, end in pairs]


def _elementwise(equation: JaxprEqn, given: list[Entries]) -> list[Entries]:
    every = [entry for entries in given for entry in entries]
    places = np.stack(np.broadcast_arrays(*_positions(equation)), -1).reshape(-1, len(given))
    return [[_bind(equation, [every[k] for k in row])[0] for row in places]]


def _moved(equation: JaxprEqn, given: list[Entries]) -> list[Entries]:
    every = [entry for entries in given for entry in entries]
    places = _MOVES[equation.primitive.name](equation.params, *_positions(equation))
    return [[every[k] for k in places.flat]]


def _broadcast(params: dict[str, PyTree], x: np.ndarray) -> np.ndarray:
    added = [k for k in range(len(params["shape"])) if k not in params["broadcast_dimensions"]]
    return np.broadcast_to(np.expand_dims(x, added), params["shape"])


def _slice(params: dict[str, PyTree], x: np.ndarray) -> np.ndarray:
    strides = params["strides"] or [1] * x.ndim
    return x[tuple(map(slice, params["start_indices"], params["limit_indices"], strides))]


_MOVES: dict[str, Callable[..., np.ndarray]] = {
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda params, *parts: np.concatenate(parts, params["dimension"]),
    "reshape": lambda params, x: x.transpose(params["dimensions"] or range(x.ndim)),
    "slice": _slice,
    "squeeze": lambda _, x: x,
    "transpose": lambda params, x: x.transpose(params["permutation"]),
}


def _reduced(equation: JaxprEqn, given: list[Entries]) -> list[Entries]:
    axes, count = equation.params["axes"], array_type(equation.outvars[0]).size
    places = np.moveaxis(_positions(equation)[0], axes, range(len(axes))).reshape(-1, count)
    reduce = _REDUCTIONS[equation.primitive.name]
    results = (reduce([given[0][k] for k in column]) for column in places.T)
    return [[lax.convert_element_type(x, array_type(equation.outvars[0]).dtype) for x in results]]


def _argmax(entries: Entries) -> Array:
    """The position of the first NaN, or else of the first largest entry."""
    best, position = entries[0], jnp.zeros((), int)
    for k, entry in enumerate(entries[1:], 1):
        position = jnp.where((entry <= best) | jnp.isnan(best), position, k)
        best = lax.max(best, entry)
    return position


_REDUCTIONS: dict[str, Callable[[Entries], Array]] = {
    "argmax": _argmax,
    "reduce_and": functools.partial(functools.reduce, lax.bitwise_and),
    "reduce_max": functools.partial(functools.reduce, lax.max),
    "reduce_or": functools.partial(functools.reduce, lax.bitwise_or),
    "reduce_sum": functools.partial(functools.reduce, lax.add),
}


def _with_custom_derivative(equation: JaxprEqn, given: list[Entries]) -> list[Entries]:
    """A `custom_jvp` function, whose rule is run on scalars too when it is needed."""
    types, count = input_types(equation), len(equation.outvars)

    @jax.custom_jvp
    def function(given: list[Entries]) -> list[Entries]:
        inner = equation.params["call_jaxpr"]
        return list(map(_entries, _run(inner, constants_of(inner), given)))

    def rule(primals: PyTree, tangents: PyTree) -> tuple[list[Entries], list[PyTree]]:
        moving = {
            k: [jnp.zeros((), x.dtype) if isinstance(x, SymbolicZero) else x for x in entries]
            for k, entries in enumerate(tangents[0])
            if not all(isinstance(x, SymbolicZero) for x in entries)
        }

        def derivative(arrays: list[Array], changes: dict[int, Array]) -> PyTree:
            def of_moving(moved: dict[int, Array]) -> list[Array]:
                return _bind(equation, [moved.get(k, array) for k, array in enumerate(arrays)])

            return jax.jvp(of_moving, ({k: arrays[k] for k in changes},), (changes,))

        closed = jax.make_jaxpr(derivative)(types, {k: types[k] for k in moving})
        results = _run(closed, closed.consts, [*primals[0], *moving.values()])
        values = list(map(_entries, results[:count]))
        return values, [
            _entries(change) if jnp.issubdtype(value[0], jnp.inexact) else zero_from_primal(value)
            for value, change in zip(values, results[count:], strict=True)
        ]

    function.defjvp(rule, symbolic_zeros=True)
    return function(given)


_RULES: dict[str, Callable[[JaxprEqn, list[Entries]], list[Entries]]] = {
    **dict.fromkeys(_ELEMENTWISE, _elementwise),
    **dict.fromkeys(_MOVES, _moved),
    **dict.fromkeys(_REDUCTIONS, _reduced),
    "custom_jvp_call": _with_custom_derivative,
}
