"""Find integer arithmetic that could overflow, by interval arithmetic over a graph.

Each value carries the range that it can take and the columns that it comes from. A value that could
leave its type's range counts as *wrapped* around, and so does all that is computed from it.
"""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, jaxprs_in_params
from jax.typing import ArrayLike

from pmle.models.tracing import graph
from pmle.models.tracing.graph import NOTHING, Atom, Graph, Tags, array_type

Span = tuple[int, int]
"""The least and the greatest value."""

_MOST_FACTORS = 64
"""Any product of more whole numbers than this wraps, unless they are 0 or 1."""
_REARRANGING = {
    "broadcast_in_dim", "convert_element_type", "copy", "cummax", "cummin", "dynamic_slice",
    "gather", "reduce_max", "reduce_min", "reshape", "rev", "slice", "sort", "split", "squeeze",
    "stop_gradient", "transpose",
}  # fmt: skip
"""The primitives whose result lies in the range of their first input."""
_ARITHMETIC = {
    "add", "cumprod", "cumsum", "dot_general", "integer_pow", "mul", "reduce_prod", "reduce_sum",
    "shift_left", "square", "sub",
}  # fmt: skip
"""The primitives that can overflow."""


class Bounded(NamedTuple):
    """What is known of one value in the graph."""

    span: Span | None = None
    sources: Tags = NOTHING
    wrapped: Tags | None = None
    """If it may have wrapped, the sources of the arithmetic that did."""


def span_of(values: ArrayLike) -> Span | None:
    """The range of an array's finite values, if it has any."""
    values = np.asarray(values)
    values = values[np.isfinite(values)] if values.dtype.kind == "f" else values
    return (int(values.min()), int(values.max())) if values.size else None


def whole_inputs(jaxpr: Jaxpr) -> set[int] | None:
    """The inputs that are used as whole numbers; None if the graph has no such arithmetic."""
    if not any(
        equation.primitive.name in _ARITHMETIC and _is_whole(equation.outvars[0])
        for equation in graph.equations(jaxpr)
    ):
        return None
    cast = {
        id(equation.invars[0])
        for equation in jaxpr.eqns
        if equation.primitive.name == "convert_element_type" and _is_whole(equation.outvars[0])
    }
    return {k for k, atom in enumerate(jaxpr.invars) if _is_whole(atom) or id(atom) in cast}


def constant(value: ArrayLike) -> Bounded:
    """What is known of a constant."""
    whole = isinstance(value, int) or _limits(getattr(value, "dtype", None))
    return Bounded(span_of(value) if whole else None)


def wrapped_sources(jaxpr: Jaxpr, inputs: Sequence[Bounded]) -> Tags | None:
    """If a result may have wrapped around: the sources of the arithmetic that did."""
    return _merged(_run(jaxpr, inputs)).wrapped


def _limits(dtype: Any) -> Span | None:
    """The range of a signed or boolean type. Unsigned types wrap on purpose, as in hashes."""
    if jnp.issubdtype(dtype, jnp.signedinteger):
        return int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    return (0, 1) if dtype == np.bool_ else None


def _is_whole(atom: Atom) -> bool:
    return _limits(array_type(atom).dtype) is not None


def _merged(values: Sequence[Bounded], span: Span | None = None) -> Bounded:
    wrapped = [value.wrapped for value in values if value.wrapped is not None]
    sources = NOTHING.union(*(value.sources for value in values))
    return Bounded(span, sources, NOTHING.union(*wrapped) if wrapped else None)


def _run(closed: Graph, inputs: Sequence[Bounded]) -> list[Bounded]:
    jaxpr = graph.opened(closed)
    known = dict(zip(jaxpr.constvars, map(constant, graph.constants_of(closed)), strict=False))
    known.update(zip(jaxpr.invars, inputs, strict=True))

    def read(atom: Atom) -> Bounded:
        return constant(atom.val) if isinstance(atom, Literal) else known.get(atom, Bounded())

    for equation in jaxpr.eqns:
        results = _apply(equation, [read(atom) for atom in equation.invars])
        known.update(zip(equation.outvars, results, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def _apply(equation: JaxprEqn, given: list[Bounded]) -> list[Bounded]:
    name, count = equation.primitive.name, len(equation.outvars)
    if inner := list(jaxprs_in_params(equation.params)):
        if (called := graph.called(equation)) is not None:
            whole = any(map(_is_whole, equation.invars))
            return _run(called, given) if whole else [_merged(given)] * count
        # Only the first iteration of a loop is checked, and every branch of a conditional.
        fitting = [body for body in inner if len(body.invars) == len(given) - (name == "cond")]
        results = [_run(body, given[name == "cond" :]) for body in fitting]
        return [_merged([*given, *itertools.chain(*results)])] * count
    if name == "select_n":
        which, *cases = given
        cases = cases if which.span is None else cases[max(which.span[0], 0) : which.span[1] + 1]
        return [_merged([which, *cases], _hull([case.span for case in cases]))]
    result, dtype = _merged(given), array_type(equation.outvars[0]).dtype if count else None
    limits, spans = _limits(dtype), [value.span for value in given]
    if name == "convert_element_type" and dtype == np.bool_:
        return [result._replace(span=limits)]
    if name in _REARRANGING:
        span = spans[0]
    elif limits is None or None in spans:
        span = None
    else:
        span = _span(equation, [known for known in spans if known])
    # JAX computes an integer power from the exponent's bits, which is wrong if it is negative.
    negative_bits = name == "shift_right_logical" and spans[0] is not None and spans[0][0] < 0
    outside = (
        span
        and limits
        and name != "convert_element_type"
        and not limits[0] <= span[0] <= span[1] <= limits[1]
    )
    if limits and (negative_bits or outside):
        return [Bounded(None, result.sources, result.sources | (result.wrapped or NOTHING))] * count
    return [result._replace(span=span or (limits if dtype == np.bool_ else None))] * count


def _hull(spans: Sequence[Span | None]) -> Span | None:
    """The smallest range that contains all of these, or None if one is unknown."""
    ends = [end for span in spans for end in span or ()]
    return (min(ends), max(ends)) if ends and None not in spans else None


def _corners(function: Callable[..., int], *spans: Span) -> Span:
    """The range of a function whose extremes lie at the ends of its arguments' ranges."""
    values = [function(*corner) for corner in itertools.product(*spans)]
    return min(values), max(values)


def _power(span: Span, exponent: int) -> Span:
    low, high = _corners(lambda x: x ** min(exponent, _MOST_FACTORS + exponent % 2), span)
    return min(low, 0) if span[0] < 0 < span[1] else low, high


def _span(equation: JaxprEqn, spans: list[Span]) -> Span | None:
    """The range of one whole-number operation's result, if there is a rule for it."""
    name, params = equation.primitive.name, equation.params
    if not spans:
        return (0, params["shape"][params["dimension"]]) if name == "iota" else None
    a, b, shape = spans[0], spans[-1], getattr(equation.invars[0].aval, "shape", ())

    def count(axes: Sequence[int]) -> int:
        return math.prod(shape[axis] for axis in axes)

    match name:
        case "add" | "sub" | "mul" | "neg":
            return _corners(getattr(operator, name), *spans)
        case "abs":
            return 0, max(map(abs, a))
        case "div" | "rem":
            return _hull([a, (-a[1], -a[0])]) if min(a[0], b[0]) < 0 else (0, a[1])
        case "max" | "min" | "concatenate" | "stack" | "clamp":
            return _hull(spans)
        case "integer_pow" | "square":
            return _power(a, params.get("y", 2))
        case "reduce_sum" | "cumsum":
            return _corners(operator.mul, a, (1, count(params.get("axes", [params.get("axis")]))))
        case "reduce_prod" | "cumprod":
            return _hull([a, _power(a, count(params.get("axes", [params.get("axis")])))])
        case "dot_general":
            terms = count(params["dimension_numbers"][0][0])
            return _corners(lambda x, y, n: x * y * n, a, b, (1, terms))
        case "shift_left" if b[0] >= 0:
            return _corners(lambda x, k: x << min(k, _MOST_FACTORS), a, b)
        case "shift_right_logical" | "shift_right_arithmetic" if b[0] >= 0:
            return _corners(operator.rshift, a, b)
        case "and" if min(a[0], b[0]) >= 0:
            return 0, min(a[1], b[1])
        case "ne" if a[0] == a[1] == b[0] == b[1]:
            return 0, 0
    return None
