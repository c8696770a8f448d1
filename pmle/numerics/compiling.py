"""`jax.jit`, with the ways round what older versions of jax do badly on a CPU."""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr

# jax 0.10's fusion emitters triple the time to compile. Later versions drop the option.
_OPTIONS = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else None

# Before 0.11.1, LAPACK on a large batch of matrices holds one of XLA's threads while it waits for
# the others. Once as many such calls overlap as there are cores, the process hangs for good.
_DEADLOCKS = jax.__version_info__ < (0, 11, 1)
_LAPACK = {"cholesky", "triangular_solve", "lu", "eigh", "eig", "qr", "geqrf", "svd", "schur"}
_UNSHARED_WORK = 2**13
"""A batch for which count x size^3 is within this is worked on the calling thread alone."""


def on_cpu() -> bool:
    """Whether computations run on the host's processor, as opposed to an accelerator."""
    device = jax.config.jax_default_device  # type: ignore[attr-defined]
    return getattr(device, "platform", device or jax.default_backend()) == "cpu"


def jit(function: Callable[..., Any]) -> Callable[..., Any]:
    """The compiled form of a function that is not called from within another."""

    def guarded(*arguments: Any) -> Any:
        if not (_DEADLOCKS and on_cpu()):
            return function(*arguments)
        closed, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
        leaves = jax.core.eval_jaxpr(
            _in_small_batches(closed.jaxpr), closed.consts, *jax.tree.leaves(arguments)
        )
        return jax.tree.unflatten(jax.tree.structure(shapes), leaves)

    guarded.__name__ = function.__name__
    return jax.jit(guarded, compiler_options=_OPTIONS)


def _in_small_batches(item: Any) -> Any:
    """A graph, or an equation's parameter, with each large LAPACK batch made into a loop.

    What holds no such batch is returned as the same object, which keeps JAX's caches warm.
    """
    if isinstance(item, ClosedJaxpr):
        inner = _in_small_batches(item.jaxpr)
        return item if inner is item.jaxpr else item.replace(jaxpr=inner)
    if isinstance(item, Jaxpr):
        equations = [_equation(own) for own in item.eqns]
        return item if _same(equations, item.eqns) else item.replace(eqns=equations)
    if isinstance(item, tuple) and any(isinstance(own, ClosedJaxpr) for own in item):
        graphs = jax.tree.map(_in_small_batches, item)  # a choice's branches, or a solve's parts
        return item if _same(graphs, item) else graphs
    return item


def _same(new: Any, old: Any) -> bool:
    return all(a is b for a, b in zip(new, old, strict=True))


def _equation(equation: Any) -> Any:
    if equation.primitive.name in _LAPACK:
        return _looped(equation)
    params = {name: _in_small_batches(own) for name, own in equation.params.items()}
    unchanged = _same(params.values(), equation.params.values())
    return equation if unchanged else equation.replace(params=params)


def _looped(equation: Any) -> Any:
    given = [jax.ShapeDtypeStruct(own.aval.shape, own.aval.dtype) for own in equation.invars]
    *batch, rows, columns = given[0].shape
    work = rows * columns * max(max(own.shape[-2:]) for own in given)
    count, most = math.prod(batch), max(1, _UNSHARED_WORK // max(work, 1))
    if count <= most:
        return equation

    @jax.jit
    def loop(*operands: Any) -> Any:
        results = jax.lax.map(
            lambda own: equation.primitive.bind(*own, **equation.params),
            [own.reshape(count, *own.shape[-2:]) for own in operands],
            batch_size=most,
        )
        return jax.tree.map(lambda own: own.reshape(*batch, *own.shape[1:]), results)

    (call,) = jax.make_jaxpr(loop)(*given).eqns
    return call.replace(invars=equation.invars, outvars=equation.outvars)
