"""Take the work that does not depend on a loop's variable out of the loop.

XLA leaves it there on a CPU. That matters if it is a search of its own, such as the one for the
constant of a `Normalized`, which every chunk of rows would otherwise repeat; or if each step of the
loop does little else, as in a loop over time.
"""

from collections.abc import Callable, Sequence

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params
from jax.typing import ArrayLike

from pmle.numerics.arrays import PyTree
from pmle.numerics.graphs import jaxprs


def hoisted(
    function: Callable[[PyTree], PyTree], example: PyTree, *, always: bool = False
) -> Callable[[PyTree], PyTree]:
    """The function, with what does not depend on its argument computed now.

    Unless `always`, that is done only if such work has loops.
    """
    closed, results = jax.make_jaxpr(function, return_shape=True)(example)
    whole = jaxprs.opened(closed)
    if not (always or any(map(_has_loop, whole.eqns))):
        return function
    constants: dict[Var, ArrayLike] = {}
    equations: list[JaxprEqn] = []
    outputs = _inline(closed, whole.invars, equations, constants)
    varying, before, within = set(whole.invars), list[JaxprEqn](), list[JaxprEqn]()
    for equation in equations:
        varies = any(not isinstance(atom, Literal) and atom in varying for atom in equation.invars)
        varying.update(equation.outvars if varies else ())
        (within if varies else before).append(equation)
    if not (always or any(map(_has_loop, before))):
        return function

    def graph(inputs: list[Var], eqns: list[JaxprEqn], outputs: Sequence[jaxprs.Atom]) -> Jaxpr:
        return Jaxpr(
            [], inputs, outputs, eqns, whole.effects, whole.debug_info.with_unknown_names()
        )

    made = [*constants, *(variable for equation in before for variable in equation.outvars)]
    shared = jaxprs.read_by(graph([], within, outputs), made)
    values = jax.core.eval_jaxpr(graph([*constants], before, shared), (), *constants.values())
    rest, structure = graph([*shared, *whole.invars], within, outputs), jax.tree.structure(results)
    return lambda argument: jax.tree.unflatten(
        structure, jax.core.eval_jaxpr(rest, (), *values, *jax.tree.leaves(argument))
    )


def _has_loop(equation: JaxprEqn) -> bool:
    inner = (each for jaxpr in jaxprs_in_params(equation.params) for each in jaxpr.eqns)
    return equation.primitive.name == "while" or any(map(_has_loop, inner))


def _inline(
    graph: jaxprs.Graph,
    inputs: Sequence[jaxprs.Atom],
    equations: list[JaxprEqn],
    constants: dict[Var, ArrayLike],
) -> list[jaxprs.Atom]:
    """Append a graph's equations with new variables, opening its `jit`s. Return its outputs."""
    jaxpr = jaxprs.opened(graph)
    known: dict[Var, jaxprs.Atom] = dict(zip(jaxpr.invars, inputs, strict=True))
    for variable, value in zip(jaxpr.constvars, jaxprs.constants_of(graph), strict=True):
        known[variable] = fresh = Var(variable.aval)
        constants[fresh] = value

    def read(atom: jaxprs.Atom) -> jaxprs.Atom:
        return atom if isinstance(atom, Literal) else known[atom]

    for equation in jaxpr.eqns:
        given = [read(atom) for atom in equation.invars]
        if equation.primitive.name == "jit":
            results = _inline(equation.params["jaxpr"], given, equations, constants)
        else:
            made = [Var(variable.aval) for variable in equation.outvars]
            equations.append(equation.replace(invars=given, outvars=made))
            results = [*made]
        known.update(zip(equation.outvars, results, strict=True))
    return [read(atom) for atom in jaxpr.outvars]
