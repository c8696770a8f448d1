"""A function as it was when it was traced: the structure of its graph, and its constants.

The constants, including the numbers written in the source, are *lifted*: they become inputs of the
graph. Code that was compiled for one structure therefore serves every function that has it.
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
from jax.tree_util import PyTreeDef
from jax.typing import ArrayLike

from pmle.errors import ModelError
from pmle.models.tracing import graph, modes
from pmle.models.tracing.digest import Digest, as_numpy, digest

Value = TypeVar("Value")
Constants = tuple[np.ndarray | jax.Array, ...]

_MOST_LIFTED = 256
"""Beyond this many scalars, as in an unrolled loop, passing them costs more than it saves."""
_LARGEST_ON_HOST = 4096
"""A constant of more elements moves to the device once, and not at every call."""
_MOST_STRUCTURES = 256
"""How many of the most recently used structures are kept for reuse."""
_CONSTANT_TOLERANCE = 1e-14
"""The relative difference that two processors may show in computing the same constant."""

_UNKNOWN = object()
_trace_context = jax.make_user_context(default_value=None)


class Memo:
    """A thread-safe cache that drops the least recently used value beyond `most` entries."""

    def __init__(self, most: int) -> None:
        self._most, self._lock = most, threading.Lock()
        self._values: collections.OrderedDict[object, Any] = collections.OrderedDict()

    def get(self, key: object, make: Callable[[], Value]) -> Value:
        """The value for this key, which is made if it is not known."""
        with self._lock:
            if (known := self._values.get(key, _UNKNOWN)) is not _UNKNOWN:
                self._values.move_to_end(key)
                return known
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
    """A `Jaxpr`. Callers read its variables' shapes, which JAX's types do not declare."""
    results: PyTreeDef
    """The tree structure of its outputs."""
    digest: Digest
    parts: dict[Hashable, "Structure"] = field(default_factory=dict)
    """A cache of the structures that `Traced.part` has made from this one."""


_structures = Memo(_MOST_STRUCTURES)


class Fingerprint(NamedTuple):
    """What another trace, perhaps in another process, must match to be the same function."""

    text: str
    constants: Constants

    def hexdigest(self) -> str:
        """A hash of the graph, and of its constants to 7 digits."""
        with np.errstate(over="ignore"):
            rounded = [as_numpy(const).astype(np.float32).tobytes() for const in self.constants]
        return hashlib.sha256(self.text.encode() + b"".join(rounded)).hexdigest()

    def matches(self, other: "Fingerprint") -> bool:
        """Whether they agree, to within how processors differ in computing a constant."""
        return self.text == other.text and all(
            np.allclose(as_numpy(a), as_numpy(b), rtol=_CONSTANT_TOLERANCE, atol=0, equal_nan=True)
            for a, b in zip(self.constants, other.constants, strict=True)
        )


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=["constants"], meta_fields=["structure"]
)
@dataclass(frozen=True, eq=False)
class Traced:
    """A traced function, and a pytree whose leaves are its constants."""

    structure: Structure
    constants: Constants

    def __call__(self, *arguments: object) -> Any:
        results = modes.evaluator(self.structure.jaxpr)(*self.inputs(*arguments))
        return jax.tree.unflatten(self.structure.results, results)

    def inputs(self, *arguments: object) -> list[ArrayLike]:
        """All the inputs of the graph, each cast to the type that it was traced with."""
        given = [*self.constants, *jax.tree.leaves(arguments)]
        dtypes = (graph.array_type(variable).dtype for variable in self.structure.jaxpr.invars)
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

    def differentiability(self, count: int | None = None) -> modes.Modes:
        """The derivatives that it has in the first so many leaves of its arguments, or in all."""
        jaxpr, first = self.structure.jaxpr, len(self.constants)
        moving = range(first, len(jaxpr.invars))[:count]
        return modes.of_graph(jaxpr, tuple(k in moving for k in range(len(jaxpr.invars))))

    def tags(self, of_arguments: list[graph.Tags]) -> list[graph.Tags]:
        """A tag for each input of the graph, given those of the arguments."""
        return [graph.NOTHING] * len(self.constants) + of_arguments

    @property
    def fingerprint(self) -> Fingerprint:
        """What tells this function from another."""
        return Fingerprint(self.structure.digest.text, self.constants)


def trace(function: Callable[..., object], *arguments: object) -> Traced:
    """Run the function, as it is now, on abstract values shaped like these arguments."""
    traced = _trace_once(function, arguments)
    if traced.structure.digest.nests_user_code:
        # JAX caches the trace of a jitted helper or a loop's body, with the globals that it read.
        # The context is part of the cache's key, so a new one forces a fresh trace.
        with _trace_context(object()):
            traced = _trace_once(function, arguments)
    return traced


def _trace_once(function: Callable[..., object], arguments: tuple[object, ...]) -> Traced:
    if (traced := _well_typed(function, arguments)) is None:
        jax.clear_caches()
        traced = _well_typed(function, arguments)
    if traced is None:
        raise ModelError(
            "the model reads a NumPy array that JAX still holds in 32 bits for other code: give "
            "the model a copy of it"
        )
    return traced


def _well_typed(function: Callable[..., object], arguments: tuple[object, ...]) -> Traced | None:
    """The trace, or None if a 64-bit NumPy array entered the graph in 32 bits.

    JAX caches a NumPy array's converted form for as long as any trace holds it, whether 64-bit mode
    was on or off. A trace in the other mode then gets a constant of the wrong type. For the same
    reason, this trace keeps copies and not the user's arrays.
    """
    results: list[PyTreeDef] = []

    # JAX caches by the function's identity, so each trace gets a new one.
    def flat(*arguments: object) -> list[object]:
        leaves, structure = jax.tree.flatten(function(*arguments))
        results.append(structure)
        return leaves

    closed = jax.make_jaxpr(flat)(*arguments)
    jaxpr, constants = _lifted(closed)
    found = Structure(jaxpr, results[-1], digest(jaxpr))
    inner = list(graph.inner_graphs(jaxpr)) if found.digest.nests_user_code else []
    held = [consts for consts in map(graph.constants_of, inner) if consts]
    arrays = [c for consts in (closed.consts, *held) for c in consts if isinstance(c, np.ndarray)]
    try:
        for each in (closed, *inner) if any(array.itemsize == 4 for array in arrays) else ():
            check_jaxpr(graph.opened(each))
    except (JaxprTypeError, TypeError):
        return None
    for consts in held:
        consts[:] = [const.copy() if isinstance(const, np.ndarray) else const for const in consts]
    key = found.digest, found.results, jax.tree.structure(arguments)
    return Traced(_structures.get(key, lambda: found), constants)


def _lifted(closed: ClosedJaxpr) -> tuple[Jaxpr, Constants]:
    """The graph without dead code and with its constants as inputs, and copies of those."""
    jaxpr = graph.pruned(closed.jaxpr, closed.jaxpr.outvars, keep_effects=True)
    atoms = [*(atom for equation in jaxpr.eqns for atom in equation.invars), *jaxpr.outvars]
    used = set(map(id, atoms))
    pairs = zip(closed.jaxpr.constvars, closed.consts, strict=True)
    constants = {variable: _copied(value) for variable, value in pairs if id(variable) in used}
    few = sum(isinstance(atom, Literal) for atom in atoms) <= _MOST_LIFTED

    def lift(atom: graph.Atom) -> graph.Atom:
        aval = graph.array_type(atom)
        if not (isinstance(atom, Literal) and few):
            return atom
        constants[variable := Var(aval)] = np.array(atom.val, aval.dtype)
        return variable

    equations = [eqn.replace(invars=list(map(lift, eqn.invars))) for eqn in jaxpr.eqns]
    outputs = list(map(lift, jaxpr.outvars))
    inputs = [*constants, *jaxpr.invars]
    jaxpr = jaxpr.replace(constvars=[], invars=inputs, outvars=outputs, eqns=equations)
    return jaxpr, tuple(constants.values())


def _copied(constant: ArrayLike) -> np.ndarray | jax.Array:
    """A constant that later edits cannot reach, and that keeps JAX from holding the original."""
    if isinstance(constant, jax.Array):
        return constant
    copy = np.array(constant)
    return copy if copy.size <= _LARGEST_ON_HOST else jax.device_put(copy)
