"""Replace some equations of a JAX graph, however deep they lie in its calls, loops and branches."""

from collections.abc import Callable, Iterable
from typing import TypeVar, cast

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn

from pmle.numerics.arrays import PyTree

Item = TypeVar("Item")
Rule = Callable[[JaxprEqn], JaxprEqn]
"""A function that returns an equation's replacement, or else the equation itself."""


def rewritten(item: Item, rule: Rule) -> Item:
    """A graph, or an equation's parameter, with the rule applied to each of its equations.

    An item in which nothing changes is returned as the same object, so that JAX's caches find it.
    """
    if isinstance(item, ClosedJaxpr) and not isinstance(item, Jaxpr):  # Newer JAX has one class.
        inner = rewritten(item.jaxpr, rule)
        return cast(Item, item if inner is item.jaxpr else item.replace(jaxpr=inner))
    if isinstance(item, Jaxpr):
        equations = [rule(_with_inner_graphs(equation, rule)) for equation in item.eqns]
        unchanged = _all_identical(equations, item.eqns)
        return cast(Item, item if unchanged else item.replace(eqns=equations))
    if isinstance(item, tuple) and any(isinstance(part, ClosedJaxpr) for part in item):
        # The tuple holds the branches of a `cond` or the parts of a linear solve.
        graphs = jax.tree.map(lambda part: rewritten(part, rule), item)
        return cast(Item, item if _all_identical(graphs, item) else graphs)
    return item


def as_call(equation: JaxprEqn, function: Callable[..., PyTree]) -> JaxprEqn:
    """An equation with the same inputs and outputs as this one, which calls the function."""
    (call,) = jax.make_jaxpr(jax.jit(function))(*input_types(equation)).eqns
    return call.replace(invars=equation.invars, outvars=equation.outvars)


def input_types(equation: JaxprEqn) -> list[jax.ShapeDtypeStruct]:
    """The shape and dtype of each of an equation's inputs."""
    avals = [cast(jax.core.ShapedArray, variable.aval) for variable in equation.invars]
    return [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals]


def _all_identical(new: Iterable[object], old: Iterable[object]) -> bool:
    return all(a is b for a, b in zip(new, old, strict=True))


def _with_inner_graphs(equation: JaxprEqn, rule: Rule) -> JaxprEqn:
    params = {name: rewritten(param, rule) for name, param in equation.params.items()}
    unchanged = _all_identical(params.values(), equation.params.values())
    return equation if unchanged else equation.replace(params=params)
