"""Follow the labels of parameters' axes through a function, so that its result can keep them.

An axis keeps its labels through arithmetic entry by entry, slices, and sums over other axes. After
any other operation, or where different labels meet, its entries are numbered.
"""

from collections.abc import Sequence

from jax.extend.core import JaxprEqn, Literal

from pmle.models.tracing import graph

Axis = tuple[object, ...] | None
"""An axis's labels. It is None if it has none, and empty if different ones have met on it."""
Axes = tuple[Axis, ...]

_ENTRYWISE = {
    "abs", "acos", "acosh", "add", "add_any", "and", "asin", "asinh", "atan", "atan2", "atanh",
    "cbrt", "ceil", "clamp", "convert_element_type", "copy", "cos", "cosh", "cumprod", "cumsum",
    "digamma", "div", "eq", "erf", "erf_inv", "erfc", "exp", "exp2", "expm1", "floor", "ge", "gt",
    "integer_pow", "is_finite", "le", "lgamma", "log", "log1p", "logistic", "lt", "max", "min",
    "mul", "ne", "neg", "not", "or", "pow", "rem", "round", "rsqrt", "select_n", "sign", "sin",
    "sinh", "sqrt", "square", "stop_gradient", "sub", "tan", "tanh",
}  # fmt: skip


def result_axes(jaxpr: graph.Graph, inputs: Sequence[Axes]) -> list[Axes]:
    """The axes of each output, given those of the last inputs."""
    jaxpr = graph.opened(jaxpr)
    known = dict(zip(jaxpr.invars[::-1], inputs[::-1], strict=False))

    def read(atom: graph.Atom) -> Axes:
        blank = (None,) * graph.array_type(atom).ndim
        return blank if isinstance(atom, Literal) else known.get(atom, blank)

    for equation in jaxpr.eqns:
        given = [read(atom) for atom in equation.invars]
        if (inner := graph.called(equation)) is not None:
            known.update(zip(equation.outvars, result_axes(inner, given), strict=True))
        elif (axes := _after(equation, given)) is not None:
            known[equation.outvars[0]] = axes
    return [read(atom) for atom in jaxpr.outvars]


def _after(equation: JaxprEqn, given: list[Axes]) -> Axes | None:
    """The axes of an equation's result; None if it is not known to keep any."""
    name, params = equation.primitive.name, equation.params
    if not (given and equation.outvars):
        return None
    shape, first = graph.array_type(equation.outvars[0]).shape, given[0]
    if name in _ENTRYWISE:
        along = zip(*(axes for axes in given if axes), strict=True)
        return tuple(_met(axes, length) for axes, length in zip(along, shape, strict=True))
    if name == "broadcast_in_dim":
        moved = dict(zip(params["broadcast_dimensions"], first, strict=True))
        return tuple(_met([moved.get(k)], length) for k, length in enumerate(shape))
    if name == "slice":
        strides = params["strides"] or [1] * len(shape)
        cuts = map(slice, params["start_indices"], params["limit_indices"], strides)
        return tuple(axis and axis[cut] for axis, cut in zip(first, cuts, strict=True))
    if name == "rev":
        flipped = params["dimensions"]
        return tuple(axis[::-1] if axis and k in flipped else axis for k, axis in enumerate(first))
    if name == "transpose":
        return tuple(first[k] for k in params["permutation"])
    if name == "squeeze":
        return _without(first, params["dimensions"])
    if name in ("reduce_sum", "reduce_prod", "reduce_max", "reduce_min"):
        return _without(first, params["axes"])
    if name == "dot_general" and not params["dimension_numbers"][1][0]:
        left, right = params["dimension_numbers"][0]
        return _without(first, left) + _without(given[1], right)
    return None


def _without(axes: Axes, dropped: Sequence[int]) -> Axes:
    return tuple(axis for k, axis in enumerate(axes) if k not in dropped)


def _met(axes: Sequence[Axis], length: int) -> Axis:
    """The labels where these axes line up. One that is stretched from length 1 has no say."""
    labelled = {axis for axis in axes if axis is not None and len(axis) in (0, length)}
    return None if not labelled else labelled.pop() if len(labelled) == 1 else ()
