"""`jax.jit`, with the compiler's effort suited to how long the code will run.

On small data, XLA takes far longer to optimise a program than the program takes to run. Without
optimisation it compiles about three times as fast, and runs two or three times as slowly. The two
round differently, so the choice rests on the graph alone, and never on a clock.
"""

import functools
import math
from collections.abc import Callable, Hashable
from typing import NamedTuple

import jax
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

from pmle.numerics.arrays import PyTree
from pmle.numerics.graphs import callbacks, lapack
from pmle.numerics.graphs.rewriting import rewritten

# jax 0.10's fusion emitters triple the time to compile. Later versions drop the option.
_OPTIMISED = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}
_QUICK = _OPTIMISED | {
    "xla_backend_optimization_level": 0,
    "xla_llvm_disable_expensive_passes": True,
}

_NUMBERS_TO_REPAY = 2e6
"""Optimising an equation takes as long as it saves over the computing of this many numbers."""
_USUAL_RUNS, _MANY_RUNS = 100, 2000
"""About how often a fit runs its code, with one start and with many."""
_FEW_RUNS = 5
"""The same for code that answers one question to a fit."""
_LARGE_ARGUMENTS = 100_000
"""A fit's program that is given more numbers than this loops over them, and is always optimised."""
_WHILE_STEPS = 10
"""A loop of unknown length is taken to make this many steps."""
_LINEAR_ALGEBRA = {"cholesky", "dot_general", "eigh", "lu", "qr", "svd", "triangular_solve"}


def on_cpu() -> bool:
    """Return whether computations run on the CPU, as opposed to an accelerator."""
    device = jax.config.jax_default_device  # type: ignore[attr-defined]
    return getattr(device, "platform", device or jax.default_backend()) == "cpu"


def jit(function: Callable[..., PyTree], runs: int = _USUAL_RUNS) -> Callable[..., PyTree]:
    """Compile a top-level function. The result must not be called inside another compiled one."""
    # JAX keeps the graph of this inner function, so it is traced once however often it is read.
    inner = jax.jit(function)
    quick, optimised = (jax.jit(guarded(inner), compiler_options=o) for o in (_QUICK, _OPTIMISED))
    is_short: dict[Hashable, bool] = {}

    def run(*arguments: PyTree) -> PyTree:
        if not on_cpu():
            return optimised(*arguments)
        leaves, structure = jax.tree.flatten(arguments)
        key = structure, *(getattr(leaf, "shape", ()) for leaf in leaves)
        if key not in is_short:
            is_short[key] = _runs_briefly(jax.make_jaxpr(inner)(*arguments).jaxpr, runs)
        return (quick if is_short[key] else optimised)(*arguments)

    return run


def guarded(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """The function for use in compiled code, with safe forms of its LAPACK calls and callbacks."""

    def run(*arguments: PyTree) -> PyTree:
        closed, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
        jaxpr = rewritten(closed.jaxpr, _made_safe)
        leaves = jax.core.eval_jaxpr(jaxpr, closed.consts, *jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(shapes), leaves)

    run.__name__ = function.__name__
    return run


def call_host(function: Callable[..., PyTree], results: PyTree, *arguments: PyTree) -> PyTree:
    """A `jax.pure_callback` that keeps all 64 bits in any thread. `vmap` calls it case by case."""

    def call(*arguments: PyTree) -> PyTree:
        return jax.pure_callback(function, results, *arguments, vmap_method="sequential")

    return guarded(call)(*arguments)


def _made_safe(equation: JaxprEqn) -> JaxprEqn:
    """The equation, or a safer form of it."""
    if lapack.DEADLOCKS and on_cpu():
        equation = lapack.in_small_batches(equation)
    return callbacks.made_safe(equation)


def jit_for_many_runs(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """Like `jit`, for code that a search from many starts will run."""
    return jit(function, _MANY_RUNS)


def jit_for_few_runs(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """Like `jit`, for code that passes over the rows only once."""
    return jit(function, _FEW_RUNS)


def jit_anywhere(
    function: Callable[..., PyTree], static: tuple[int, ...] = ()
) -> Callable[..., PyTree]:
    """`jax.jit` for a large graph that a user may call directly, and then mostly only once."""
    inner = jax.jit(function, static_argnums=static)
    quick = jax.jit(function, static_argnums=static, compiler_options=_QUICK)

    @functools.wraps(function)
    def run(*arguments: PyTree) -> PyTree:
        # Within other compiled code, even an operation on a constant gives a tracer.
        leaves = jax.tree.leaves((arguments, jax.numpy.negative(0.0)))
        is_nested = any(isinstance(leaf, jax.core.Tracer) for leaf in leaves)
        return (inner if is_nested or not on_cpu() else quick)(*arguments)

    return run


def _runs_briefly(jaxpr: Jaxpr, runs: int) -> bool:
    """Whether optimising the graph would cost more time than it saves."""
    equations, numbers, _ = work_of(jaxpr)
    given = sum(math.prod(getattr(variable.aval, "shape", ())) for variable in jaxpr.invars)
    return given < _LARGE_ARGUMENTS and runs * numbers <= _NUMBERS_TO_REPAY * equations


class Work(NamedTuple):
    """The size of a graph, and about what one run of it computes."""

    equations: int
    numbers: int
    products: int
    """The multiplications in its linear algebra."""


def work_of(jaxpr: Jaxpr) -> Work:
    """Count a graph's work."""
    equations = numbers = products = 0
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        if inner := [work_of(each) for each in jaxprs_in_params(equation.params)]:
            steps = _WHILE_STEPS if name == "while" else equation.params.get("length", 1)
            equations += sum(each.equations for each in inner)
            numbers += steps * sum(each.numbers for each in inner)
            products += steps * sum(each.products for each in inner)
            continue
        results = sum(math.prod(getattr(result.aval, "shape", ())) for result in equation.outvars)
        equations, numbers = equations + 1, numbers + results
        if name in _LINEAR_ALGEBRA:
            products += results * (1, *getattr(equation.invars[0].aval, "shape", ()))[-1]
    return Work(equations, numbers, products)
