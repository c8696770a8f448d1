"""Read and cut down the graphs that JAX traces."""

from collections.abc import Sequence
from typing import cast

from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var
from jax.typing import ArrayLike

Graph = Jaxpr | ClosedJaxpr
Atom = Var | Literal


def opened(graph: Graph) -> Jaxpr:
    """The graph without the values of its constants."""
    return cast(Jaxpr, getattr(graph, "jaxpr", graph))


def constants_of(graph: Graph) -> list[ArrayLike]:
    """The graph's list of constants, which is empty if it is not closed."""
    return getattr(graph, "consts", [])


def array_type(atom: Atom) -> ShapedArray:
    """An atom's shape and dtype. JAX declares a more general type, which has neither."""
    return cast(ShapedArray, atom.aval)


def called(equation: JaxprEqn) -> Graph | None:
    """The function that an equation merely calls (jit, custom derivatives, remat), or None."""
    if equation.primitive.name in ("scan", "while", "cond"):
        return None
    if (inner := equation.params.get("jaxpr", equation.params.get("call_jaxpr"))) is None:
        return None
    fits = len(opened(inner).invars) == len(equation.invars)
    return inner if fits and len(opened(inner).outvars) == len(equation.outvars) else None


def pruned(jaxpr: Jaxpr, outputs: Sequence[Atom], *, keep_effects: bool = False) -> Jaxpr:
    """The graph with the same inputs that computes these outputs alone."""
    kept, live = [], set(map(id, outputs))
    for equation in reversed(jaxpr.eqns):
        needed = any(id(variable) in live for variable in equation.outvars)
        if needed or (keep_effects and equation.effects):
            live.update(map(id, equation.invars))
            kept.append(equation)
    return jaxpr.replace(eqns=kept[::-1], outvars=list(outputs))


def read_by(jaxpr: Jaxpr, variables: Sequence[Var]) -> list[Var]:
    """Those of the variables that the graph reads or returns."""
    atoms = (*(atom for equation in jaxpr.eqns for atom in equation.invars), *jaxpr.outvars)
    used = set(map(id, atoms))
    return [variable for variable in variables if id(variable) in used]


def with_inputs(jaxpr: Jaxpr, inputs: Sequence[Var]) -> Jaxpr:
    """The same equations as a function of other variables."""
    return jaxpr.replace(invars=list(inputs), debug_info=jaxpr.debug_info.with_unknown_names())
