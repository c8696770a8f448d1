"""A function as it was when it was traced: the structure of its graph, and its constants.

The constants, numbers written in the source among them, are inputs of the graph. Code that was
compiled for one structure therefore serves every function that has it.
"""

import collections
import dataclasses
import functools
import hashlib
import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprTypeError, Literal, Var, check_jaxpr

from pmle.errors import ModelError
from pmle.models.tracing import graph
from pmle.models.tracing.digest import Digest, as_numpy, digest

Value = TypeVar("Value")

_MOST_LIFTED = 256
"""Beyond this many scalars, as in an unrolled loop, passing them costs more than it saves."""
_LARGEST_ON_HOST = 4096
"""A constant of more elements moves to the device once, and not at every call."""
_MOST_STRUCTURES = 256

_trace_context = jax.make_user_context(default_value=None)


class Memo:
    """The values most recently asked for, by key."""

    def __init__(self, most: int) -> None:
        self._most, self._lock = most, threading.Lock()
        self._values: collections.OrderedDict[object, Any] = collections.OrderedDict()

    def get(self, key: object, make: Callable[[], Value]) -> Value:
        """The value for this key, which is made if it is not known."""
        with self._lock:
            if key in self._values:
                self._values.move_to_end(key)
                return self._values[key]
        made = make()
        with self._lock:
            made = self._values.setdefault(key, made)
            if len(self._values) > self._most:
                self._values.popitem(last=False)
        return made


@dataclass(frozen=True, eq=False)
class Structure:
    """A graph whose first inputs are its constants. Equal structures are the same object."""

    jaxpr: Any
    results: Any
    """The tree structure of its outputs."""
    digest: Digest
    parts: dict[Hashable, "Structure"] = field(default_factory=dict)


_structures = Memo(_MOST_STRUCTURES)


class Fingerprint(NamedTuple):
    """What another trace, perhaps in another process, must match to be the same function."""

    text: str
    constants: tuple[Any, ...]

    def hexdigest(self) -> str:
        """A hash of the graph, and of its constants to 7 digits."""
        with np.errstate(over="ignore"):
            numbers = b"".join(as_numpy(own).astype(np.float32).tobytes() for own in self.constants)
        return hashlib.sha256(self.text.encode() + numbers).hexdigest()

    def matches(self, other: "Fingerprint") -> bool:
        """Whether they agree, to within how processors differ in computing a constant."""
        return self.text == other.text and all(
            np.allclose(as_numpy(a), as_numpy(b), rtol=1e-14, atol=0, equal_nan=True)
            for a, b in zip(self.constants, other.constants, strict=True)
        )


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=["constants"], meta_fields=["structure"]
)
@dataclass(frozen=True, eq=False)
class Traced:
    """A traced function, and a pytree whose leaves are its constants."""

    structure: Structure
    constants: tuple[Any, ...]

    def __call__(self, *arguments: Any) -> Any:
        results = jax.core.eval_jaxpr(self.structure.jaxpr, (), *self.inputs(*arguments))
        return jax.tree.unflatten(self.structure.results, results)

    def inputs(self, *arguments: Any) -> list[Any]:
        """All the inputs of the graph, each cast to the type that it was traced with."""
        given = [*self.constants, *jax.tree.leaves(arguments)]
        dtypes = (variable.aval.dtype for variable in self.structure.jaxpr.invars)
        return [
            value if getattr(value, "dtype", None) == dtype else jnp.asarray(value, dtype)
            for value, dtype in zip(given, dtypes, strict=True)
        ]

    def part(self, *path: Hashable) -> "Traced":
        """The function that computes only `results[path[0]][path[1]]...`."""
        whole = self.structure
        if path not in whole.parts:
            places = jax.tree.unflatten(whole.results, range(whole.results.num_leaves))
            places, results = jax.tree.flatten(functools.reduce(lambda a, b: a[b], path, places))
            jaxpr = graph.pruned(whole.jaxpr, [whole.jaxpr.outvars[k] for k in places])
            whole.parts[path] = Structure(jaxpr, results, whole.digest)
        return dataclasses.replace(self, structure=whole.parts[path])

    def tags(self, of_arguments: list[graph.Tags]) -> list[graph.Tags]:
        """A tag for each input of the graph, given those of the arguments."""
        return [graph.NOTHING] * len(self.constants) + of_arguments

    @property
    def fingerprint(self) -> Fingerprint:
        """What tells this function from another."""
        return Fingerprint(self.structure.digest.text, self.constants)


def trace(function: Callable[..., Any], *arguments: Any) -> Traced:
    """Run the function, as it is now, on abstract values shaped like these arguments."""
    traced = _trace_once(function, arguments)
    if traced.structure.digest.nests_user_code:
        # JAX remembers the trace of a compiled helper or of a loop's body, globals and all. It
        # does not look there under a context that it has never seen.
        with _trace_context(object()):
            traced = _trace_once(function, arguments)
    return traced


def _trace_once(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Traced:
    if (traced := _well_typed(function, arguments)) is None:
        jax.clear_caches()
        traced = _well_typed(function, arguments)
    if traced is None:
        raise ModelError(
            "the model reads a NumPy array that JAX still holds in 32 bits for other code: give "
            "the model a copy of it"
        )
    return traced


def _well_typed(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Traced | None:
    """The trace, or None if a 64-bit NumPy array entered the graph in 32 bits.

    JAX keeps a NumPy array's converted form for as long as any trace holds it, whatever the mode
    was. A trace in the other mode then gets a constant of another type than it asked for. So this
    trace must not hold the user's arrays either.
    """
    # JAX caches by the function's identity, so each trace gets a new one.
    closed, shapes = jax.make_jaxpr(lambda *own: function(*own), return_shape=True)(*arguments)
    jaxpr, constants = _lifted(closed)
    found = Structure(jaxpr, jax.tree.structure(shapes), digest(jaxpr))
    inner = list(graph.inner_graphs(jaxpr)) if found.digest.nests_user_code else []
    holders = [own for own in inner if getattr(own, "consts", None)]
    arrays = [
        own for each in (closed, *holders) for own in each.consts if isinstance(own, np.ndarray)
    ]
    try:
        for each in (closed, *inner) if any(own.itemsize == 4 for own in arrays) else ():
            check_jaxpr(each.jaxpr if isinstance(each, ClosedJaxpr) else each)
    except (JaxprTypeError, TypeError):
        return None
    for each in holders:
        each.consts[:] = [own.copy() if isinstance(own, np.ndarray) else own for own in each.consts]
    key = found.digest, found.results, jax.tree.structure(arguments)
    return Traced(_structures.get(key, lambda: found), constants)


def _lifted(closed: ClosedJaxpr) -> tuple[Jaxpr, tuple[Any, ...]]:
    """The graph without dead code and with its constants as inputs, and copies of those."""
    jaxpr = graph.pruned(closed.jaxpr, closed.jaxpr.outvars, keep_effects=True)
    atoms = [*(atom for own in jaxpr.eqns for atom in own.invars), *jaxpr.outvars]
    used = set(map(id, atoms))
    pairs = zip(closed.jaxpr.constvars, closed.consts, strict=True)
    constants = {variable: _copied(value) for variable, value in pairs if id(variable) in used}
    few = sum(isinstance(atom, Literal) for atom in atoms) <= _MOST_LIFTED

    def lift(atom: Any) -> Any:
        aval = atom.aval
        if not (isinstance(atom, Literal) and few):
            return atom
        constants[variable := Var(aval)] = np.array(atom.val, aval.dtype)
        return variable

    equations = [own.replace(invars=list(map(lift, own.invars))) for own in jaxpr.eqns]
    outputs = list(map(lift, jaxpr.outvars))
    inputs = [*constants, *jaxpr.invars]
    jaxpr = jaxpr.replace(constvars=[], invars=inputs, outvars=outputs, eqns=equations)
    return jaxpr, tuple(constants.values())


def _copied(constant: Any) -> Any:
    """A constant that later edits cannot reach, and that keeps JAX from holding the original."""
    if isinstance(constant, jax.Array):
        return constant
    copy = np.array(constant)
    return copy if copy.size <= _LARGEST_ON_HOST else jax.device_put(copy)
