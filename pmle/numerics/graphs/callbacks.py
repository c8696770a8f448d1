"""Run a model's host callbacks in float64, and turn their exceptions into NaN.

XLA may run a callback in a thread of its own. pmle's 64-bit mode is local to the caller's thread,
so there JAX would round the arguments to 32 bits. They therefore cross as pairs of 32-bit words.

A search tries wild points, at which a callback may raise, as diffrax's does when a solver runs out
of steps. A NaN makes the optimiser take the step back.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn
from jax.typing import DTypeLike

from pmle.numerics.arrays import EitherArray, PyTree
from pmle.numerics.graphs import rewriting

NAMES = frozenset({"pure_callback", "io_callback"})

_FAILED = np.array(0x7FC0_FA11, np.uint32).view(np.float32)
"""The NaN that stands for a failure. A callback that is given it fails too, without being called.
Equinox relies on that: after its callback that raises comes one that waits for the keyboard."""

_listeners: dict[object, list[Exception]] = {}


@contextlib.contextmanager
def failures() -> Iterator[list[Exception]]:
    """Within this, the exceptions that callbacks raise are collected, from any thread."""
    _listeners[key := object()] = []
    try:
        yield _listeners[key]
    finally:
        del _listeners[key]


def report(error: Exception) -> None:
    """Note an exception that is being turned into NaN."""
    for collected in list(_listeners.values()):
        collected.append(error)


def on_host(function: Callable[[PyTree], PyTree], like: PyTree, argument: PyTree) -> PyTree:
    """A NumPy function within a graph. Its results are floats, shaped as those in `like` are."""

    def call(argument: PyTree) -> PyTree:
        with np.errstate(all="ignore"):
            return function(jax.tree.map(lambda leaf: np.array(leaf)[()], argument))

    shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(np.shape(leaf), np.float64), like)
    return jax.pure_callback(call, shapes, argument, vmap_method="sequential")


def _word_count(dtype: DTypeLike) -> int:
    """How many words each number crosses as, or 0 if 32-bit mode leaves its type alone."""
    kind = np.dtype(dtype)
    return kind.itemsize // 4 if kind.itemsize == (16 if kind.kind == "c" else 8) else 0


def _words(array: EitherArray) -> EitherArray:
    count = _word_count(array.dtype)
    return array[..., None].view(np.uint32) if count else array


def _numbers(words: EitherArray, dtype: DTypeLike) -> EitherArray:
    return words.view(dtype)[..., 0] if _word_count(dtype) else words


def _comes_from_failure(array: EitherArray) -> bool:
    if array.dtype.kind != "f":
        return False
    nans = np.asarray(array)[np.isnan(array)].astype(np.float32)
    return bool((nans.view(np.uint32) == _FAILED.view(np.uint32)).any())


def made_safe(equation: JaxprEqn) -> JaxprEqn:
    """The rule that gives a callback its arguments in full, and catches its exceptions."""
    if equation.primitive.name not in NAMES:
        return equation
    callback, results = equation.params["callback"], equation.params["result_avals"]
    inputs = rewriting.input_types(equation)
    can_be_nan = any(result.dtype.kind == "f" and result.size for result in results)
    failed = [np.broadcast_to(_FAILED if r.dtype.kind in "fc" else 0, r.shape) for r in results]

    def on_host(*words: Array) -> list[EitherArray]:
        given = [_numbers(np.array(w), like.dtype) for w, like in zip(words, inputs, strict=True)]
        returned: Sequence[EitherArray] = failed
        if not (can_be_nan and any(map(_comes_from_failure, given))):
            try:
                with jax.enable_x64():
                    returned = callback(*map(jnp.asarray, given))
            except Exception as error:
                if not can_be_nan:
                    raise
                report(error)
        return [_words(np.array(x, r.dtype)) for x, r in zip(returned, results, strict=True)]

    def call(*arguments: Array) -> list[EitherArray]:
        shapes = jax.make_jaxpr(lambda: [_words(jnp.zeros(r.shape, r.dtype)) for r in results])()
        params = equation.params | {"callback": on_host, "result_avals": tuple(shapes.out_avals)}
        words = equation.primitive.bind(*map(_words, arguments), **params)
        return [_numbers(w, result.dtype) for w, result in zip(words, results, strict=True)]

    return rewriting.as_call(equation, call)
