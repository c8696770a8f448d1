"""A workaround for a deadlock in large batches of LAPACK calls, on jax before 0.11.1.

There, LAPACK on a large batch of matrices holds one of XLA's threads while it waits for the others.
Once as many such calls overlap as there are cores, the process hangs for good.
"""

import math
from collections.abc import Iterable
from typing import Any

import jax
from jax import Array
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn

from pmle.numerics.arrays import PyTree

DEADLOCKS = jax.__version_info__ < (0, 11, 1)
_LAPACK = {"cholesky", "triangular_solve", "lu", "eigh", "eig", "qr", "geqrf", "svd", "schur"}
_UNSHARED_WORK = 2**13
"""The most work, as count x size^3, that XLA does on the calling thread without sharing it out."""


def in_small_batches(item: Any) -> Any:
    """Rewrite a jaxpr, or an equation's parameter, so that large LAPACK batches become loops.

    An item with no such batch is returned as the same object, so that JAX's caches still find it.
    """
    if isinstance(item, ClosedJaxpr):
        inner = in_small_batches(item.jaxpr)
        return item if inner is item.jaxpr else item.replace(jaxpr=inner)
    if isinstance(item, Jaxpr):
        equations = [_rewrite_equation(equation) for equation in item.eqns]
        return item if _all_identical(equations, item.eqns) else item.replace(eqns=equations)
    if isinstance(item, tuple) and any(isinstance(part, ClosedJaxpr) for part in item):
        # The tuple holds the branches of a `cond` or the parts of a linear solve.
        graphs = jax.tree.map(in_small_batches, item)
        return item if _all_identical(graphs, item) else graphs
    return item


def _all_identical(new: Iterable[object], old: Iterable[object]) -> bool:
    return all(a is b for a, b in zip(new, old, strict=True))


def _rewrite_equation(equation: JaxprEqn) -> JaxprEqn:
    if equation.primitive.name in _LAPACK:
        return _looped(equation)
    params = {name: in_small_batches(param) for name, param in equation.params.items()}
    unchanged = _all_identical(params.values(), equation.params.values())
    return equation if unchanged else equation.replace(params=params)


def _looped(equation: JaxprEqn) -> JaxprEqn:
    """Replace a LAPACK call by a loop over batches that are small enough for one thread."""
    avals: list[Any] = [variable.aval for variable in equation.invars]
    shapes = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals]
    *batch, rows, columns = shapes[0].shape
    work = rows * columns * max(max(operand.shape[-2:]) for operand in shapes)
    count, batch_size = math.prod(batch), max(1, _UNSHARED_WORK // max(work, 1))
    if count <= batch_size:
        return equation

    @jax.jit
    def loop(*operands: Array) -> PyTree:
        results = jax.lax.map(
            lambda matrices: equation.primitive.bind(*matrices, **equation.params),
            [operand.reshape(count, *operand.shape[-2:]) for operand in operands],
            batch_size=batch_size,
        )
        return jax.tree.map(lambda result: result.reshape(*batch, *result.shape[1:]), results)

    (call,) = jax.make_jaxpr(loop)(*shapes).eqns
    return call.replace(invars=equation.invars, outvars=equation.outvars)
