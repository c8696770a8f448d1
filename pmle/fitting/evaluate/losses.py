"""The loss, minus the log-joint, and its derivatives, as JAX functions of the free coordinates."""

from collections.abc import Callable
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jax import Array

from pmle.models.problem import Part, Parts
from pmle.models.program import Program
from pmle.numerics.arrays import EitherArray, PyTree
from pmle.numerics.graphs.hoisting import hoisted
from pmle.optimize.objective import Function, with_gradient

Operator = Callable[[Function], PyTree]
"""Something linear that is done to a loss, such as evaluating or differentiating it at a point."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Summands:
    """What one evaluation adds up. Where the rows are shared out, the prior counts only once.

    So does the expected number of rows, in an extended likelihood.
    """

    parts: Parts
    with_prior: bool = field(default=True, metadata={"static": True})


@dataclass(frozen=True)
class ModelLoss:
    """A model's `Loss`, for use within compiled code."""

    program: Program
    summands: Summands
    centre: Array | None = None
    """If given, this is the joint loss near that point, with the latents at their mode."""

    def _of_part(self, part: Part) -> Function:
        program = self.program

        def loss(z: Array) -> Array:
            params = program.constrain(z)
            if self.centre is None:
                terms = program.terms(params, part.arrays)
            else:
                terms = program.joint_terms(params, program.constrain(self.centre), part.arrays)
            terms = program.with_count(params, terms)
            if part.weights is not None:
                terms = part.weights * jnp.where(part.weights != 0, terms, 0.0)
            return -terms.sum()

        return loss

    def _total(self, operator: Operator) -> PyTree:
        """`operator(loss)`, added up chunk by chunk so that memory does not grow with the data."""
        program, parts = self.program, self.summands.parts
        losses = [self._of_part(part) for part in parts if part.chunks is None]
        if program.has_prior and self.summands.with_prior:
            losses.append(lambda z: -program.log_prior(program.constrain(z)))
        if program.is_extended and self.summands.with_prior:
            losses.append(lambda z: program.expected_rows(program.constrain(z)))
        results = [operator(lambda z: sum(loss(z) for loss in losses))] if losses else []  # type: ignore[arg-type, return-value]
        results += [self._over_chunks(part, operator) for part in parts if part.chunks is not None]
        return jax.tree.map(lambda first, *rest: sum(rest, first), *results)

    def _over_chunks(self, part: Part, operator: Operator) -> PyTree:
        @jax.jit
        def of_chunk(chunk: Part) -> PyTree:
            return operator(self._of_part(chunk))

        def chunk(index: int | Array) -> Part:
            stacked = Part(part.arrays, part.weights)
            return jax.tree.map(lambda array: jnp.asarray(array)[index], stacked)

        of_each = hoisted(of_chunk, chunk(0))

        def add(index: Array, sums: PyTree) -> PyTree:
            return jax.tree.map(jnp.add, sums, of_each(chunk(index)))

        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(of_chunk, chunk(0)))
        return jax.lax.fori_loop(0, part.chunks, add, zeros)

    def value(self, z: EitherArray) -> Array:
        """The loss."""
        return self._total(lambda loss: loss(jnp.asarray(z)))

    def derivatives(self, z: EitherArray, basis: EitherArray | None = None) -> tuple[Array, ...]:
        """The loss, its gradient and, given a basis, the Hessian times each of its columns.

        Differentiating along well-scaled directions keeps digits that the plain Hessian loses.
        """
        if basis is None:
            return self._total(lambda loss: jax.value_and_grad(loss)(z))

        def in_turn(loss: Function) -> tuple[Array, ...]:
            (value, grad), linear = jax.linearize(jax.value_and_grad(loss), z)
            return value, grad, jax.lax.map(lambda direction: linear(direction)[1], basis.T).T

        def at_once(loss: Function) -> tuple[Array, ...]:
            def along(direction: EitherArray) -> tuple[Array, ...]:
                (value, grad), (_, product) = jax.jvp(jax.value_and_grad(loss), (z,), (direction,))
                return value, grad, product

            return jax.vmap(along, in_axes=1, out_axes=(None, None, 1))(basis)

        return self._total(in_turn if self.program.wide else at_once)

    def products_at(self, points: Array, directions: Array) -> tuple[Array, ...]:
        """The loss, its gradient and its Hessian times a direction, for each column of the two."""

        def each(loss: Function) -> tuple[Array, ...]:
            def along(z: Array, direction: Array) -> tuple[Array, ...]:
                (value, grad), (_, product) = jax.jvp(jax.value_and_grad(loss), (z,), (direction,))
                return value, grad, product

            return jax.vmap(along, in_axes=1, out_axes=(0, 1, 1))(points, directions)

        return self._total(each)

    def some_curvatures(self, z: Array, order: Array, count: Array) -> tuple[Array, ...]:
        """The loss, its gradient, and the first `count` rows of its Hessian in this order.

        The other rows are 0. A loop also keeps XLA from computing a sine afresh for every row.
        """

        def rows(loss: Function) -> tuple[Array, ...]:
            (value, grad), linear = jax.linearize(jax.value_and_grad(loss), z)

            def add(k: Array, hessian: Array) -> Array:
                return hessian.at[order[k]].set(linear(jax.nn.one_hot(order[k], len(z)))[1])

            return value, grad, jax.lax.fori_loop(0, count, add, jnp.zeros((len(z), len(z))))

        return self._total(rows)

    def rounding(self) -> float:
        """Compiled code knows of no error in its loss."""
        return 0.0

    def as_function(self) -> Function:
        """The loss as a function that a line search can differentiate."""
        if all(part.chunks is None for part in self.summands.parts):
            return self.value
        # JAX cannot differentiate a loop of unknown length backwards, so it gives the gradient.
        return with_gradient(self.derivatives, self.value)
