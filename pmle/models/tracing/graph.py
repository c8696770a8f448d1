"""Read a traced function's graph: what depends on what, and where it indexes."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, jaxprs_in_params

Tags = frozenset[Any]
Visitor = Callable[[Any, Any, Callable[[Any], Tags]], None]
NOTHING: Tags = frozenset()
_ROLES = {"select_n": (0, 1, 2), "_where": (0, 2, 1)}
"""Where the test, the index and the wrapped index are among a selection's inputs."""


def called(equation: Any) -> Any:
    """The function that an equation merely calls (jit, custom derivatives, remat), or None."""
    if equation.primitive.name in ("scan", "while", "cond"):
        return None
    inner = equation.params.get("jaxpr", equation.params.get("call_jaxpr"))
    fits = inner is not None and len(_open(inner).invars) == len(equation.invars)
    return inner if fits and len(_open(inner).outvars) == len(equation.outvars) else None


def _open(jaxpr: Any) -> Any:
    return getattr(jaxpr, "jaxpr", jaxpr)


def propagate(jaxpr: Any, inputs: Sequence[Tags], visit: Visitor | None = None) -> list[Tags]:
    """The tags of the inputs that each output depends on. Loops and branches mix all of theirs."""
    jaxpr = _open(jaxpr)
    tags = dict(zip(jaxpr.invars, inputs, strict=True))

    def read(atom: Any) -> Tags:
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


def pruned(jaxpr: Any, outputs: Sequence[Any], *, keep_effects: bool = False) -> Any:
    """The graph with the same inputs that computes these outputs alone."""
    kept, live = [], set(map(id, outputs))
    for equation in reversed(jaxpr.eqns):
        needed = any(id(variable) in live for variable in equation.outvars)
        if needed or (keep_effects and equation.effects):
            live.update(map(id, equation.invars))
            kept.append(equation)
    return jaxpr.replace(eqns=kept[::-1], outvars=list(outputs))


def output(closed: Any, k: int) -> Callable[..., Any]:
    """A function of all the inputs that computes output k alone."""
    sliced = pruned(_open(closed), [_open(closed).outvars[k]])
    return lambda *inputs: jax.core.eval_jaxpr(sliced, closed.consts, *jax.tree.leaves(inputs))[0]


def equations(jaxpr: Any) -> Iterator[Any]:
    """Every equation, those inside calls, loops and branches too."""
    for equation in _open(jaxpr).eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from equations(inner)


def inner_graphs(jaxpr: Any) -> Iterator[Any]:
    """The graphs of all its calls, loops and branches, with any constants of their own."""
    for equation in equations(jaxpr):
        for value in equation.params.values():
            values = value if isinstance(value, tuple) else (value,)
            yield from (own for own in values if isinstance(own, Jaxpr | ClosedJaxpr))


def adds_densities(jaxpr: Any) -> bool:
    """Whether it takes the log of a sum of exponentials of many values, or a `logaddexp`."""
    exponentials = False
    for equation in equations(jaxpr):
        name = equation.params.get("name", equation.primitive.name)
        many = any(math.prod(variable.aval.shape) > 1 for variable in equation.outvars)
        exponentials |= name == "exp" and many
        if name in ("logaddexp", "scan") or (name == "log" and exponentials and many):
            return True
    return False


def makers(jaxpr: Any) -> dict[Any, Any]:
    """The equation that makes each variable."""
    return {variable: equation for equation in _open(jaxpr).eqns for variable in equation.outvars}


def index_sites(jaxpr: Any) -> dict[int, tuple[Any, Any]]:
    """The (index, axis length) of each equation that prepares an index, by the equation's id.

    Before every lookup JAX wraps negative indices with `select(i < 0, i, i + n)`. That is the
    one place where the index as the user wrote it meets the length of its axis.
    """
    made, sites = makers(jaxpr), {}
    looks_up = any(equation.primitive.name == "gather" for equation in _open(jaxpr).eqns)

    def source(atom: Any, name: str) -> Any:
        equation = None if isinstance(atom, Literal) else made.get(atom)
        return equation if equation is not None and equation.primitive.name == name else None

    for equation in _open(jaxpr).eqns:
        name = equation.params.get("name", equation.primitive.name)
        selects = name == "select_n" or (name == "_where" and looks_up)
        if selects and len(equation.invars) == 3 and equation.outvars[0].aval.dtype.kind == "i":
            test, index, wrapped = (equation.invars[k] for k in _ROLES[name])
            negative, shifted = source(test, "lt"), source(wrapped, "add")
            if negative and shifted and negative.invars[0] is index and shifted.invars[0] is index:
                sites[id(equation)] = index, shifted.invars[1]
    return sites


def has_index_sites(jaxpr: Any) -> bool:
    """Whether the function indexes by a traced value anywhere."""
    inner = (j for e in _open(jaxpr).eqns for j in jaxprs_in_params(e.params))
    return bool(index_sites(jaxpr)) or any(map(has_index_sites, inner))


Site = tuple[Any, ...]


class IndexReader:
    """Runs a traced function and collects the indices that `wanted(tags)` picks, with their axes.

    `sources` then holds the tags of each. Under `jit`, all else that it computes is dead code.
    """

    def __init__(self, wanted: Callable[[Tags], bool]) -> None:
        self.wanted = wanted
        self.sources: list[Tags] = []

    def run(
        self, closed: Any, values: Sequence[Any], tags: Sequence[Tags]
    ) -> tuple[list[Any], list[Site]]:
        """The function's outputs, and each (index, axis length)."""
        jaxpr = _open(closed)
        known = dict(zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True))
        known.update(zip(jaxpr.invars, values, strict=True))
        tagged: dict[int, Any] = {}

        def note(owner: Any, equation: Any, read: Callable[[Any], Tags]) -> None:
            if owner is jaxpr:
                tagged[id(equation)] = [read(atom) for atom in equation.invars]

        def read(atom: Any) -> Any:
            return atom.val if isinstance(atom, Literal) else known[atom]

        propagate(jaxpr, tags, note)
        sites, found = index_sites(jaxpr), []
        for equation in jaxpr.eqns:
            given, own = [read(atom) for atom in equation.invars], tagged[id(equation)]
            if id(equation) in sites and self.wanted(own[1] | own[2]):
                found.append(tuple(jnp.asarray(read(atom)) for atom in sites[id(equation)]))
                self.sources.append(own[1] | own[2])
            results, inner = self._apply(equation, given, own)
            found.extend(inner)
            known.update(zip(equation.outvars, results, strict=True))
        return [read(atom) for atom in jaxpr.outvars], found

    def _apply(
        self, equation: Any, given: list[Any], tags: list[Tags]
    ) -> tuple[list[Any], list[Site]]:
        primitive, params = equation.primitive, equation.params
        if (inner := called(equation)) is not None:
            return self.run(inner, given, tags)
        results = primitive.bind(*given, **params)
        results = results if primitive.multiple_results else [results]
        if primitive.name == "scan" and has_index_sites(params["jaxpr"]):
            return results, self._scan(equation, given, tags)
        return results, []

    def _scan(self, equation: Any, given: list[Any], tags: list[Tags]) -> list[Site]:
        """The indices in a scan's body that do not depend on its carry, step by step."""
        body = equation.params["jaxpr"]
        inner = _open(body)
        scanned = [
            len(v.aval.shape) < jnp.ndim(x) for v, x in zip(inner.invars, given, strict=True)
        ]
        carried = sum(
            v.aval.shape == out.aval.shape
            for v, out in zip(inner.outvars, equation.outvars, strict=True)
        )
        first = scanned.count(False) - carried
        tags = [
            frozenset({"carry"}) if first <= i < first + carried else t for i, t in enumerate(tags)
        ]
        if not any(scanned):
            return self.run(body, given, tags)[1]
        axes = [0 if flag else None for flag in scanned]
        sites = jax.vmap(lambda *step: self.run(body, step, tags)[1], axes)(*given)
        return [(i, n.reshape(n.shape + (1,) * (i.ndim - n.ndim))) for i, n in sites]
