"""Rewrite a graph so that the branch which a `where` does not take has no derivative.

A piecewise density, such as the Crystal Ball, has a formula for one piece that is NaN on another.
JAX multiplies that formula's derivative by zero, which leaves it NaN. Here the values that enter a
branch pass a gate, which drops their derivatives wherever the branch is not taken.
"""

import collections
import functools
import itertools
from collections.abc import Callable
from typing import cast

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from pmle.numerics.graphs import jaxprs

Branch = tuple[tuple[int, int], ...]
"""The choices that lead to a branch, outermost first: each a `where`'s `id` and its argument."""
Read = Callable[[jaxprs.Atom], jaxprs.Atom]


def gated(graph: Jaxpr) -> Jaxpr:
    """The same function, with gates in it and in its jitted helpers."""
    branches, equations = _by_branch(graph), list[JaxprEqn]()

    def write(branch: Branch, read: Read) -> None:
        """Append a branch's equations. Those of an inner branch come just before its `where`."""
        made = {result for equation in branches[branch] for result in equation.outvars}

        def own(atom: jaxprs.Atom) -> jaxprs.Atom:
            return atom if isinstance(atom, Literal) or atom in made else read(atom)

        for equation in branches[branch]:
            given = [own(equation.invars[0])] if _is_where(equation) else []
            for place, atom in list(enumerate(equation.invars))[len(given) :]:
                if (inner := (*branch, (id(equation), place))) in branches:
                    gates = functools.cache(functools.partial(gate, own, given[0], place))
                    write(inner, cast(Read, gates))
                given.append(atom if inner in branches else own(atom))
            equations.append(_with_gated_helper(equation).replace(invars=given))

    def gate(read: Read, test: jaxprs.Atom, place: int, atom: jaxprs.Atom) -> jaxprs.Atom:
        if not jnp.issubdtype(jaxprs.array_type(atom).dtype, jnp.inexact):
            return read(atom)
        inputs, result = [test, read(atom)], Var(atom.aval)
        function = functools.partial(_gate, is_first=place == 1)
        (call,) = jax.make_jaxpr(function)(*map(jaxprs.array_type, inputs)).eqns
        equations.append(call.replace(invars=inputs, outvars=[result]))
        return result

    write((), lambda atom: atom)
    return graph.replace(eqns=equations)


@functools.partial(jax.jit, static_argnames="is_first")
def _gate(test: Array, value: Array, *, is_first: bool) -> Array:
    return jax.lax.select(test.astype(bool) == is_first, value, jax.lax.stop_gradient(value))


def _is_where(equation: JaxprEqn) -> bool:
    """Whether it is a `jnp.where` in which one test decides for all the elements."""
    is_where = equation.primitive.name == "jit" and equation.params["name"] == _where_name()
    return (
        is_where and len(equation.invars) == 3 and not jaxprs.array_type(equation.invars[0]).shape
    )


@functools.cache
def _where_name() -> str:
    return str(jax.make_jaxpr(jnp.where)(True, 1.0, 2.0).eqns[-1].params["name"])


def _by_branch(graph: Jaxpr) -> dict[Branch, list[JaxprEqn]]:
    """The equations in order, each under the innermost branch that holds all its uses."""
    uses: dict[int, list[Branch]] = collections.defaultdict(list)
    uses.update({id(result): [()] for result in graph.outvars})
    found: dict[Branch, list[JaxprEqn]] = {(): []}
    for equation in reversed(graph.eqns):
        users = (branch for result in equation.outvars for branch in uses[id(result)])
        shared = itertools.takewhile(lambda steps: len(set(steps)) == 1, zip(*users, strict=False))
        own = tuple(steps[0] for steps in shared)
        found.setdefault(own, []).insert(0, equation)
        for place, atom in enumerate(equation.invars):
            is_case = place > 0 and _is_where(equation)
            uses[id(atom)].append((*own, (id(equation), place)) if is_case else own)
    return found


def _has_where(graph: Jaxpr) -> bool:
    helpers = (each.params["jaxpr"] for each in graph.eqns if each.primitive.name == "jit")
    return any(map(_is_where, graph.eqns)) or any(_has_where(jaxprs.opened(h)) for h in helpers)


def _with_gated_helper(equation: JaxprEqn) -> JaxprEqn:
    if equation.primitive.name != "jit":
        return equation
    inner = jaxprs.opened(helper := equation.params["jaxpr"])
    if not _has_where(inner):
        return equation
    helper = gated(inner) if helper is inner else helper.replace(jaxpr=gated(inner))
    return equation.replace(params=equation.params | {"jaxpr": helper})
