"""A workaround for a deadlock in large batches of LAPACK calls, on jax before 0.11.1.

There, LAPACK on a large batch of matrices holds one of XLA's threads while it waits for the others.
Once as many such calls overlap as there are cores, the process hangs for good.
"""

import math

import jax
from jax import Array
from jax.extend.core import JaxprEqn

from pmle.numerics.arrays import PyTree
from pmle.numerics.graphs import rewriting

DEADLOCKS = jax.__version_info__ < (0, 11, 1)
_LAPACK = {"cholesky", "triangular_solve", "lu", "eigh", "eig", "qr", "geqrf", "svd", "schur"}
_UNSHARED_WORK = 2**13
"""The most work, as count x size^3, that XLA does on the calling thread without sharing it out."""


def in_small_batches(equation: JaxprEqn) -> JaxprEqn:
    """The rule that turns a LAPACK call into a loop over batches that suit one thread."""
    if equation.primitive.name not in _LAPACK:
        return equation
    shapes = rewriting.input_types(equation)
    *batch, rows, columns = shapes[0].shape
    work = rows * columns * max(max(operand.shape[-2:]) for operand in shapes)
    count, batch_size = math.prod(batch), max(1, _UNSHARED_WORK // max(work, 1))
    if count <= batch_size:
        return equation

    def loop(*operands: Array) -> PyTree:
        results = jax.lax.map(
            lambda matrices: equation.primitive.bind(*matrices, **equation.params),
            [operand.reshape(count, *operand.shape[-2:]) for operand in operands],
            batch_size=batch_size,
        )
        return jax.tree.map(lambda result: result.reshape(*batch, *result.shape[1:]), results)

    return rewriting.as_call(equation, loop)
