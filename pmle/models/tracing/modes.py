"""Find the derivatives that JAX can take of a graph, and supply a reverse mode that it lacks.

A `while_loop` has only forward mode. Its results are therefore computed with their Jacobian in the
graph's inputs, which are few, and that serves for any derivative in either mode.

A `custom_vjp` has only reverse mode, and most often only the first derivative. Nothing can be
supplied for that within JAX, so `Modes` tells the callers to take finite differences.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, jaxpr_as_fun, jaxprs_in_params
from jax.flatten_util import ravel_pytree
from jax.interpreters import ad
from jax.typing import ArrayLike

from pmle.models.tracing import graph
from pmle.models.tracing.digest import by_user, is_called_by_user
from pmle.numerics.graphs import callbacks
from pmle.numerics.normalizing import is_normalizing

_DOUBTFUL = callbacks.NAMES | {
    *("while", "custom_vjp_call", "custom_jvp_call", "ffi_call", "eig", "schur", "nextafter"),
    *("igamma", "igammac", "regularized_incomplete_beta", "zeta"),
}
"""The primitives whose rules may fail in some mode, for some argument or at the second order."""
_SPOKEN = {
    "while": "a while_loop",
    "custom_vjp_call": "a custom_vjp",
    "custom_jvp_call": "a custom_jvp",
    "igamma": "gammainc",
    "igammac": "gammaincc",
    "regularized_incomplete_beta": "betainc",
}
_MOST_REMEMBERED = 256
"""For how many graphs the answers are cached."""

_NO_SLOPE = jax.dtypes.float0
"""The type of the derivative of a whole number."""

Arrays = Sequence[Array]
Flat = Callable[..., Arrays]
"""A function from arrays to a list of arrays."""
Mask = tuple[bool, ...]


class Modes(NamedTuple):
    """The derivatives that a function has."""

    order: int = 2
    """How many times JAX can differentiate it: 0, 1, or 2 for at least twice."""
    forward: bool = True
    """Whether its first derivative can also be taken in forward mode."""
    obstacle: str = ""
    """If the order is below 2, the operation that keeps it so, in words."""

    def combined(self, *others: "Modes") -> "Modes":
        """The modes of a sum of functions."""
        weakest = min(self, *others, key=lambda modes: modes.order) if others else self
        return weakest._replace(forward=all(modes.forward for modes in (self, *others)))


def _is_float(atom: graph.Atom) -> bool:
    return jnp.issubdtype(graph.array_type(atom).dtype, jnp.inexact)


def _doubts(equation: JaxprEqn) -> Iterator[str]:
    """The primitives within an equation that may lack a derivative, outermost first."""
    name = equation.primitive.name
    if (call := graph.called(equation)) is not None and is_normalizing(call):
        return  # Its loops need no derivative, and its integrand is met outside it too.
    if name == "custom_jvp_call" and not by_user(equation.params["call_jaxpr"]):
        # The rules of JAX and pmle have all modes, apart from what they take over from the user.
        if graph.opened(equation.params["call_jaxpr"]).debug_info.func_filename != __file__:
            return
    elif name in _DOUBTFUL or (
        equation.primitive not in ad.primitive_jvps
        and name != "stop_gradient"
        and any(map(_is_float, equation.invars))
        and any(map(_is_float, equation.outvars))
    ):
        yield name
    for inner in jaxprs_in_params(equation.params):
        for names in _doubtful_equations(inner).values():
            yield from names


@functools.lru_cache(_MOST_REMEMBERED)
def _doubtful_equations(jaxpr: Jaxpr) -> dict[int, tuple[str, ...]]:
    """The doubtful primitives within each equation that has any, by its position."""
    found = (tuple(dict.fromkeys(_doubts(equation))) for equation in jaxpr.eqns)
    return {k: names for k, names in enumerate(found) if names}


def has_loop(jaxpr: Jaxpr) -> bool:
    """Whether the user's code runs a loop of unknown length, as a solver does."""
    return any("while" in names for names in _doubtful_equations(jaxpr).values())


def has_own_rules(jaxpr: Jaxpr) -> bool:
    """Whether the user's code has a say in its derivatives, which may then be wrong."""
    stops = (each for each in graph.equations(jaxpr) if each.primitive.name == "stop_gradient")
    return bool(_doubtful_equations(jaxpr)) or any(map(is_called_by_user, stops))


def _plain(jaxpr: Jaxpr) -> Flat:
    return lambda *inputs: jax.core.eval_jaxpr(jaxpr, (), *inputs)


def _of_moving(
    function: Flat, inputs: Sequence[ArrayLike], moving: Mask
) -> tuple[Flat, list[ArrayLike]]:
    """The function of the marked inputs alone, and those inputs."""

    def of_some(*some: Array) -> Sequence[Array]:
        rest = iter(some)
        return function(*(next(rest) if m else x for x, m in zip(inputs, moving, strict=True)))

    return of_some, list(itertools.compress(inputs, moving))


def _gradient(function: Flat, moving: Mask) -> Flat:
    """The reverse-mode gradient of the sum of a function's results, in the marked inputs."""

    def gradient(*inputs: Array) -> Sequence[Array]:
        of_some, some = _of_moving(function, inputs, moving)

        def total(some: list[Array]) -> Array:
            floats = [x for x in of_some(*some) if jnp.issubdtype(jnp.result_type(x), jnp.inexact)]
            return sum((jnp.sum(jnp.real(x)).astype(float) for x in floats), jnp.zeros(()))

        return jax.grad(total)(some)

    return gradient


def _slope(function: Flat, moving: Mask) -> Flat:
    """A forward-mode derivative of a function, in the marked inputs."""

    def slope(*inputs: Array) -> Sequence[Array]:
        of_some, some = _of_moving(function, inputs, moving)
        return jax.jvp(of_some, some, some)[1]

    return slope


def _graph_of(function: Flat, jaxpr: Jaxpr) -> ClosedJaxpr | None:
    """The graph of a derivative that has the inputs of `jaxpr`, or None if JAX cannot take it."""
    types = [jax.ShapeDtypeStruct(a.shape, a.dtype) for a in map(graph.array_type, jaxpr.invars)]
    try:
        found = jax.make_jaxpr(function)(*types)
    except Exception:  # Each library's rules fail in a way of their own.
        return None
    # The forward mode of a `custom_vjp` leaves this primitive, and fails only when it is compiled.
    unusable = any(each.primitive.name == "custom_lin" for each in graph.equations(found))
    return None if unusable else found


@functools.lru_cache(_MOST_REMEMBERED)
def _is_reversible(jaxpr: Jaxpr, moving: Mask) -> bool:
    return _graph_of(_gradient(_plain(jaxpr), moving), jaxpr) is not None


def _by_jacobian(
    function: Flat, count: int, is_reversible: Callable[[Mask], bool] = lambda _: False
) -> Flat:
    """A function of `count` results, with all its derivatives taken by way of forward mode."""

    @jax.custom_jvp
    def either_mode(*inputs: Array) -> Arrays:
        return list(function(*inputs))

    def rule(inputs: Sequence[Array], tangents: Sequence[Array]) -> tuple[Arrays, Arrays]:
        moving = tuple(not isinstance(tangent, SymbolicZero) for tangent in tangents)
        moves = list(itertools.compress(tangents, moving))
        if is_reversible(moving):
            of_some, some = _of_moving(function, inputs, moving)
            return jax.jvp(lambda *some: list(of_some(*some)), some, moves)

        def with_jacobians(*inputs: Array) -> Arrays:
            of_some, some = _of_moving(function, inputs, moving)
            point, unravel = ravel_pytree(some)

            def along(axis: Array) -> tuple[Arrays, Arrays]:
                results, slopes = jax.jvp(of_some, some, unravel(axis))
                return results, [jnp.zeros(s.shape) if s.dtype == _NO_SLOPE else s for s in slopes]

            results, jacobians = jax.vmap(along, 0, (None, -1))(jnp.eye(point.size))
            return [*results, *jacobians]

        def change(result: Array, jacobian: Array) -> Array:
            if jnp.issubdtype(result.dtype, jnp.inexact):
                return (jacobian @ ravel_pytree(moves)[0]).astype(result.dtype)
            return cast(Array, np.zeros(result.shape, _NO_SLOPE))

        found = _by_jacobian(with_jacobians, 2 * count)(*inputs)
        return found[:count], list(map(change, found[:count], found[count:]))

    either_mode.defjvp(rule, symbolic_zeros=True)
    return either_mode


@functools.lru_cache(_MOST_REMEMBERED)
def evaluator(jaxpr: Jaxpr) -> Flat:
    """The graph as a function, in which any `while_loop` also has a reverse mode."""
    doubts = _doubtful_equations(jaxpr).items()
    loops = {k for k, names in doubts if "while" in names and "custom_vjp_call" not in names}
    if not loops:
        return _plain(jaxpr)
    # The graph is cut after its loops, so that their Jacobian has only the inputs that they read.
    others = jaxpr.replace(eqns=[eqn for k, eqn in enumerate(jaxpr.eqns) if k not in loops])
    after = graph.pruned(others, jaxpr.outvars, keep_effects=True)
    made = graph.read_by(after, [v for k in sorted(loops) for v in jaxpr.eqns[k].outvars])
    before = graph.pruned(jaxpr, made)
    read = graph.read_by(before, jaxpr.invars)
    before, after = graph.with_inputs(before, read), graph.with_inputs(after, jaxpr.invars + made)
    looped = _by_jacobian(_plain(before), len(made), functools.partial(_is_reversible, before))

    def evaluate(*inputs: Array) -> Sequence[Array]:
        given = dict(zip(jaxpr.invars, inputs, strict=True))
        return _plain(after)(*inputs, *looped(*(given[variable] for variable in read)))

    return evaluate


def _order(jaxpr: Jaxpr, moving: Mask) -> int:
    if (gradient := _graph_of(_gradient(evaluator(jaxpr), moving), jaxpr)) is None:
        return 0
    return 1 if _graph_of(_slope(jaxpr_as_fun(gradient), moving), jaxpr) is None else 2


def _obstacle(jaxpr: Jaxpr, moving: Mask, order: int) -> str:
    """In words, the first operation up to which the graph has only this order of derivatives."""
    *earlier, last = doubts = _doubtful_equations(jaxpr)
    heads = ((k, graph.pruned(jaxpr, jaxpr.eqns[k].outvars)) for k in earlier)
    place = next((k for k, head in heads if _order(head, moving) == order), last)
    equation, names = jaxpr.eqns[place], doubts[place]
    # Solvers hold loops and callbacks of their own, which a custom rule around them hides.
    name = min(names, key=lambda name: (name == "custom_jvp_call", name != "custom_vjp_call"))
    within = f" in {equation.params['name'].strip('_')}" if "name" in equation.params else ""
    return f"{_SPOKEN.get(name, name)}{within}"


@functools.lru_cache(_MOST_REMEMBERED)
def of_graph(whole: graph.Graph, moving: Mask) -> Modes:
    """The derivatives that `evaluator` has in the marked inputs, found by tracing them."""
    if not (doubts := _doubtful_equations(jaxpr := graph.opened(whole))):
        return Modes()
    if constants := list(jaxpr.constvars):
        jaxpr = graph.with_inputs(jaxpr.replace(constvars=[]), constants + jaxpr.invars)
        moving = (False,) * len(constants) + moving
    moving = tuple(m and _is_float(v) for m, v in zip(moving, jaxpr.invars, strict=True))
    order = _order(jaxpr, moving)
    forward = order > 0 and not any("custom_vjp_call" in names for names in doubts.values())
    return Modes(order, forward, "" if order == 2 else _obstacle(jaxpr, moving, order))
