"""Inspect a traced function's graph: what depends on what, and where it indexes.

In JAX's terms a graph is a list of *equations*, each of which applies one primitive to *atoms*,
which are variables or literals. A *tag* is a label on an input, such as a column's name, that is
passed on to everything computed from that input.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params
from jax.typing import ArrayLike

from pmle.numerics.graphs.jaxprs import Atom as Atom
from pmle.numerics.graphs.jaxprs import Graph as Graph
from pmle.numerics.graphs.jaxprs import array_type as array_type
from pmle.numerics.graphs.jaxprs import called as called
from pmle.numerics.graphs.jaxprs import constants_of as constants_of
from pmle.numerics.graphs.jaxprs import opened as opened
from pmle.numerics.graphs.jaxprs import pruned as pruned
from pmle.numerics.graphs.jaxprs import read_by as read_by
from pmle.numerics.graphs.jaxprs import with_inputs as with_inputs

Tags = frozenset[Any]
Visitor = Callable[[Jaxpr, JaxprEqn, Callable[[Atom], Tags]], None]
"""A callback that takes a graph, one of its equations, and a function that gives an atom's tags."""
Site = tuple[Array, ...]
"""An index, and the length of the axis that it indexes."""
NOTHING: Tags = frozenset()
_ROLES = {"select_n": (0, 1, 2), "_where": (0, 2, 1)}
"""Where the test, the index and the wrapped index are among a selection's inputs."""


def propagate(jaxpr: Graph, inputs: Sequence[Tags], visit: Visitor | None = None) -> list[Tags]:
    """For each output, the tags of the inputs that it depends on.

    Every output of a loop or a branch is taken to depend on all of its inputs.
    """
    jaxpr = opened(jaxpr)
    tags = dict(zip(jaxpr.invars, inputs, strict=True))

    def read(atom: Atom) -> Tags:
        return NOTHING if isinstance(atom, Literal) else tags.get(atom, NOTHING)

    for equation in jaxpr.eqns:
        given = [read(atom) for atom in equation.invars]
        if visit:
            visit(jaxpr, equation, read)
        if (inner := called(equation)) is not None:
            results = propagate(inner, given, visit)
        else:
            results = [NOTHING.union(*given)] * len(equation.outvars)
        tags.update(zip(equation.outvars, results, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def output(
    closed: ClosedJaxpr, k: int, evaluate: Callable[..., list[Array]] = jax.core.eval_jaxpr
) -> Callable[..., Array]:
    """A function of all the inputs that computes output k alone."""
    sliced = pruned(opened(closed), [opened(closed).outvars[k]])
    return lambda *inputs: evaluate(sliced, closed.consts, *jax.tree.leaves(inputs))[0]


def equations(jaxpr: Graph) -> Iterator[JaxprEqn]:
    """Every equation, those inside calls, loops and branches too."""
    for equation in opened(jaxpr).eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from equations(inner)


def inner_graphs(jaxpr: Graph) -> Iterator[Graph]:
    """The graphs inside all its calls, loops and branches, with any constants that they hold."""
    for equation in equations(jaxpr):
        for value in equation.params.values():
            values = value if isinstance(value, tuple) else (value,)
            yield from (item for item in values if isinstance(item, Jaxpr | ClosedJaxpr))


def adds_densities(jaxpr: Graph) -> bool:
    """Whether the function may be a mixture that is written by hand.

    The signs are a log after an exp, both of arrays, a `logaddexp`, or a `scan`.
    """
    exponentials = False
    for equation in equations(jaxpr):
        name = equation.params.get("name", equation.primitive.name)
        many = any(math.prod(array_type(variable).shape) > 1 for variable in equation.outvars)
        exponentials |= name == "exp" and many
        if name in ("logaddexp", "scan") or (name == "log" and exponentials and many):
            return True
    return False


def makers(jaxpr: Graph) -> dict[Var, JaxprEqn]:
    """The equation that makes each variable."""
    return {variable: equation for equation in opened(jaxpr).eqns for variable in equation.outvars}


def index_sites(jaxpr: Graph) -> dict[int, tuple[Atom, Atom]]:
    """The (index, axis length) of each equation that prepares an index, by the equation's id.

    Before every lookup JAX wraps negative indices with `select(i < 0, i, i + n)`. That is the
    one place where the index as the user wrote it meets the length of its axis.
    """
    made, sites = makers(jaxpr), {}
    looks_up = any(equation.primitive.name == "gather" for equation in opened(jaxpr).eqns)

    def source(atom: Atom, name: str) -> JaxprEqn | None:
        equation = None if isinstance(atom, Literal) else made.get(atom)
        return equation if equation is not None and equation.primitive.name == name else None

    for equation in opened(jaxpr).eqns:
        name = equation.params.get("name", equation.primitive.name)
        selects = name == "select_n" or (name == "_where" and looks_up)
        selects = selects and len(equation.invars) == 3
        if selects and array_type(equation.outvars[0]).dtype.kind == "i":
            test, index, wrapped = (equation.invars[k] for k in _ROLES[name])
            negative, shifted = source(test, "lt"), source(wrapped, "add")
            if negative and shifted and negative.invars[0] is index and shifted.invars[0] is index:
                sites[id(equation)] = index, shifted.invars[1]
    return sites


def has_index_sites(jaxpr: Graph) -> bool:
    """Whether the function indexes by a traced value anywhere."""
    inner = (j for e in opened(jaxpr).eqns for j in jaxprs_in_params(e.params))
    return bool(index_sites(jaxpr)) or any(map(has_index_sites, inner))


class IndexReader:
    """Runs a traced function and collects the indices that `wanted(tags)` picks, with their axes.

    `sources` then holds the tags of each. Under `jit`, all else that it computes is dead code.
    """

    def __init__(self, wanted: Callable[[Tags], bool]) -> None:
        self.wanted = wanted
        self.sources: list[Tags] = []

    def run(
        self, closed: Graph, values: Sequence[ArrayLike], tags: Sequence[Tags]
    ) -> tuple[list[ArrayLike], list[Site]]:
        """The function's outputs, and each (index, axis length)."""
        jaxpr = opened(closed)
        known = dict(zip(jaxpr.constvars, constants_of(closed), strict=True))
        known.update(zip(jaxpr.invars, values, strict=True))
        tagged: dict[int, list[Tags]] = {}

        def note(owner: Jaxpr, equation: JaxprEqn, read: Callable[[Atom], Tags]) -> None:
            if owner is jaxpr:
                tagged[id(equation)] = [read(atom) for atom in equation.invars]

        def read(atom: Atom) -> ArrayLike:
            return atom.val if isinstance(atom, Literal) else known[atom]

        propagate(jaxpr, tags, note)
        sites, found = index_sites(jaxpr), []
        for equation in jaxpr.eqns:
            given, input_tags = [read(atom) for atom in equation.invars], tagged[id(equation)]
            if id(equation) in sites and self.wanted(input_tags[1] | input_tags[2]):
                found.append(tuple(jnp.asarray(read(atom)) for atom in sites[id(equation)]))
                self.sources.append(input_tags[1] | input_tags[2])
            results, inner = self._apply(equation, given, input_tags)
            found.extend(inner)
            known.update(zip(equation.outvars, results, strict=True))
        return [read(atom) for atom in jaxpr.outvars], found

    def _apply(
        self, equation: JaxprEqn, given: list[ArrayLike], tags: list[Tags]
    ) -> tuple[list[ArrayLike], list[Site]]:
        primitive, params = equation.primitive, equation.params
        if (inner := called(equation)) is not None:
            return self.run(inner, given, tags)
        results = primitive.bind(*given, **params)
        results = results if primitive.multiple_results else [results]
        if primitive.name == "scan" and has_index_sites(params["jaxpr"]):
            return results, self._scan(equation, given, tags)
        return results, []

    def _scan(self, equation: JaxprEqn, given: list[ArrayLike], tags: list[Tags]) -> list[Site]:
        """The indices in a scan's body that do not depend on its carry, step by step."""
        body = equation.params["jaxpr"]
        inner = opened(body)
        # The inputs are constants, then the carry, then the arrays that lose an axis in the body.
        scanned = [
            len(array_type(variable).shape) < jnp.ndim(value)
            for variable, value in zip(inner.invars, given, strict=True)
        ]
        carried = sum(
            array_type(variable).shape == array_type(out).shape
            for variable, out in zip(inner.outvars, equation.outvars, strict=True)
        )
        first = scanned.count(False) - carried
        tags = [
            frozenset({"carry"}) if first <= i < first + carried else t for i, t in enumerate(tags)
        ]
        if not any(scanned):
            return self.run(body, given, tags)[1]
        axes = [0 if is_scanned else None for is_scanned in scanned]
        sites = jax.vmap(lambda *step: self.run(body, step, tags)[1], axes)(*given)
        return [(i, n.reshape(n.shape + (1,) * (i.ndim - n.ndim))) for i, n in sites]
