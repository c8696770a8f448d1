"""Hash a graph. Two graphs with equal digests compute the same function and derivatives."""

import enum
import functools
import hashlib
import itertools
import os
import weakref
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

from pmle.models.tracing.graph import Atom, Graph, array_type, constants_of, opened

_LIBRARIES = tuple(
    folder + os.sep
    for folder in (os.path.dirname(jax.__file__), os.path.abspath(f"{__file__}/../../.."))
)
"""The folders of JAX and pmle. Code from anywhere else is the user's."""
_SOLVERS = tuple(
    _LIBRARIES[0].removesuffix(f"jax{os.sep}") + name for name in ("diffrax", "equinox")
)
_WRAPPER = os.path.join("equinox", "_ad.py")
"""The folders of libraries with rules of their own, and the file there that wraps a user's."""
_PLAIN = (type(None), bool, int, float, str, np.dtype, np.number, enum.Enum)
"""The types whose `repr` identifies a value."""
_MOST_TYPES = 1024
"""How many arrays' types keep their text, which takes most of the time of a digest."""


class Digest(NamedTuple):
    """What identifies a graph, with the values of the constants that are inside it."""

    text: str
    """A hash of everything that can be written as text. It is the same in every process."""
    objects: tuple[Hashable, ...]
    """The rest, such as callbacks, which only this process can compare."""
    nests_user_code: bool
    """Whether a user wrote one of its loops, branches or inner functions."""


_of_inner_graphs: "weakref.WeakKeyDictionary[Graph, Digest]" = weakref.WeakKeyDictionary()


def is_key(value: object) -> bool:
    """Whether a value is one of JAX's typed random keys."""
    return jnp.issubdtype(getattr(value, "dtype", float), jax.dtypes.prng_key)


def as_numpy(value: Any) -> np.ndarray:
    """A value's numbers, also if it is a random key."""
    return np.asarray(jax.random.key_data(value) if is_key(value) else value)


def digest(graph: Graph) -> Digest:
    """The digest of a graph, including the user's custom derivative rules."""
    return _Writer(with_rules=True).digest(graph)


@functools.lru_cache(_MOST_TYPES)
def _described(aval: jax.core.AbstractValue) -> str:
    return aval.str_short()


def by_user(graph: Graph) -> bool:
    """Whether the graph comes from a function outside JAX and pmle."""
    place = opened(graph).debug_info.func_filename
    return not (place or "").startswith(_LIBRARIES)


def is_called_by_user(equation: JaxprEqn) -> bool:
    """Whether code outside JAX and pmle called the function that has the primitive's name."""
    frames = getattr(equation.source_info.traceback, "frames", ())
    return any(
        called.function_name == equation.primitive.name
        and not caller.file_name.startswith(_LIBRARIES)
        for called, caller in itertools.pairwise(frames)
    )


def _has_users_rule(function: Graph) -> bool:
    """Whether a function's derivative rule may change. A solver has hundreds that cannot."""
    place = opened(function).debug_info.func_filename or ""
    return by_user(function) and (place.endswith(_WRAPPER) or not place.startswith(_SOLVERS))


class _Writer:
    """Writes one graph as text, numbering its variables in the order in which they appear."""

    def __init__(self, *, with_rules: bool) -> None:
        self.with_rules, self.nests_user_code = with_rules, False
        self.objects: list[Hashable] = []
        self.numbers: dict[Var, int] = {}

    def digest(self, graph: Graph) -> Digest:
        jaxpr = opened(graph)
        lines = [self.atoms([*jaxpr.constvars, *jaxpr.invars])]
        lines += [self.equation(equation) for equation in jaxpr.eqns]
        lines.append(self.atoms(jaxpr.outvars))
        hashed = hashlib.sha256("\n".join(lines).encode())
        for constant in constants_of(graph):
            hashed.update(as_numpy(constant).tobytes())
        return Digest(hashed.hexdigest(), tuple(self.objects), self.nests_user_code)

    def atoms(self, atoms: Iterable[Atom]) -> str:
        words = []
        for atom in atoms:
            if isinstance(atom, Literal):
                words.append(f"{array_type(atom).dtype}={as_numpy(atom.val).tobytes().hex()}")
            elif atom in self.numbers:
                words.append(str(self.numbers[atom]))
            else:
                self.numbers[atom] = len(self.numbers)
                words.append(_described(atom.aval))
        return " ".join(words)

    def equation(self, equation: JaxprEqn) -> str:
        params = equation.params
        if equation.primitive.name in ("custom_jvp_call", "custom_vjp_call"):
            params = self.with_derivative(equation)
        described = ",".join(f"{name}={self.value(param)}" for name, param in params.items())
        inputs, outputs = self.atoms(equation.invars), self.atoms(equation.outvars)
        return f"{outputs} = {equation.primitive.name}[{described}] {inputs}"

    def with_derivative(self, equation: JaxprEqn) -> dict[str, object]:
        """The parameters that identify a call with a custom derivative rule.

        The rule is a new Python object in each trace, so a user's rule is identified by its graph.
        """
        params = {"function": equation.params["call_jaxpr"]}
        if not (self.with_rules and _has_users_rule(params["function"])):
            return params
        try:
            rule = _Writer(with_rules=False).digest(_derivative(equation))
        except Exception:  # A rule may fail in any way, which matters only if it is ever used.
            return params
        self.objects += rule.objects
        return params | {"rule": rule.text}

    def value(self, value: object) -> str:
        if isinstance(value, _PLAIN):
            return repr(value)
        if isinstance(value, tuple | list):
            return f"({','.join(map(self.value, value))})"
        if isinstance(value, Jaxpr | ClosedJaxpr):
            inner = self.inner(value)
            self.objects += inner.objects
            self.nests_user_code |= inner.nests_user_code
            return inner.text
        self.objects.append(value if isinstance(value, Hashable) else object())
        return type(value).__name__

    def inner(self, graph: Graph) -> Digest:
        """An inner graph's digest, which is cached since JAX reuses a jitted function's graph."""
        if (known := _of_inner_graphs.get(graph)) is None:
            known = _Writer(with_rules=self.with_rules).digest(graph)
            known = known._replace(
                objects=tuple(dict.fromkeys(known.objects)),
                nests_user_code=known.nests_user_code or by_user(graph),
            )
            if self.with_rules:
                _of_inner_graphs[graph] = known
        return known


def _derivative(equation: JaxprEqn) -> ClosedJaxpr:
    """The graph of one equation's reverse-mode derivative."""
    variables = list({id(v): v for v in equation.invars if not isinstance(v, Literal)}.values())
    info = opened(equation.params["call_jaxpr"]).debug_info
    alone = Jaxpr(
        [], variables, equation.outvars, [equation], equation.effects, info.with_unknown_names()
    )
    closed_over = set(map(id, equation.invars[: equation.params["num_consts"]]))

    def pulled_back(*values: jax.Array) -> object:
        def evaluate(*moved: jax.Array) -> object:
            given = zip(variables, values, moved, strict=True)
            inputs = [held if id(var) in closed_over else free for var, held, free in given]
            return jax.core.eval_jaxpr(alone, (), *inputs)

        results, pullback = jax.vjp(evaluate, *values)
        return pullback(results)

    return jax.make_jaxpr(pulled_back)(
        *(jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in map(array_type, variables))
    )
