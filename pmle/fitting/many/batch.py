"""Solve many small problems of one shape at once, with the steps and the test that `solve` uses.

Whatever does not end at a plainly regular maximum is left for `solve`.
"""

import functools
import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from pmle.fitting.evaluate import sharding
from pmle.fitting.evaluate.losses import ModelLoss, Summands
from pmle.fitting.search.options import SETTLING_STEPS
from pmle.models.pieces import bucket
from pmle.models.problem import Parts
from pmle.models.program import Program
from pmle.numerics.arrays import PyTree
from pmle.numerics.compiling import on_cpu
from pmle.optimize import driver
from pmle.optimize.steps import Frame, Newton, QuasiNewton, RidgePenalty
from pmle.verdict.regular import NEGLIGIBLE, PROBES, WEAK, is_quadratic, quadratic_of

_BLOCK_CELLS = 2**15
"""About how many numbers a block's derivatives hold on a CPU: enough to be worth a call."""
_TURNS, _FEWEST_SIDE_BY_SIDE = 16, 8
"""A CPU takes a block's climbs in up to this many turns, with at least this many in each."""
_BFGS_STEPS = 30


@dataclass
class Solutions:
    """The results for a block's problems, stacked. Only the `regular` ones are final."""

    z: np.ndarray
    value: np.ndarray
    root: np.ndarray
    regular: np.ndarray
    traces: np.ndarray
    """The loss at each step, then NaN."""


def block_size(terms: int, size: int, count: int) -> int:
    """How many of `count` problems, with this many terms and coordinates, to solve in one call."""
    cells = _BLOCK_CELLS * (1 if on_cpu() else 256)
    return min(bucket(cells // (terms * max(size, 2)) + 1), bucket(count, 4))


def _side_by_side(count: int) -> int:
    """How many of a block's climbs a CPU takes at once. Each waits for the slowest of them.

    The number divides the count, since a remainder would be compiled separately.
    """
    return math.gcd(count, max(bucket(count) // _TURNS, _FEWEST_SIDE_BY_SIDE))


def stack(members: list[Parts], count: int) -> Parts:
    """Data sets of one shape on a leading axis, the last repeated to fill `count`."""
    filled = [*members, *members[-1:] * (count - len(members))]
    return jax.tree.map(lambda *arrays: np.stack(arrays), *filled)


def shape_of(parts: Parts) -> Hashable:
    """What data sets must share to be stacked."""
    leaves, structure = jax.tree.flatten(parts)
    return structure, tuple((leaf.shape, leaf.dtype) for leaf in leaves)


def _climb(loss: ModelLoss, stepper: Newton | QuasiNewton, most: Array, frame: Frame) -> PyTree:
    start = stepper.start(len(frame.origin))
    state, report = driver.take_steps(loss, stepper, start, frame, most)  # type: ignore[misc]
    hessian = getattr(state, "hessian", None)
    return frame.position(state.point), state.value, state.grad, hessian, report


def _derivatives(loss: ModelLoss, z: Array, basis: Array | None) -> tuple[Array, ...]:
    """The loss and its derivatives, along the basis if there is one."""
    value, grad, *products = loss.derivatives(z, basis)
    return (value, grad) if basis is None else (value, grad @ basis, basis.T @ products[0])


def _for_each(
    program: Program,
    function: Callable[..., PyTree],
    static: tuple[Hashable, ...],
    shared: bool,
    mesh: Mesh | None,
    parts: Parts,
    *arguments: PyTree,
) -> PyTree:
    """`function(loss, *static, *arguments)` for each problem. A scalar argument serves them all."""

    def each(parts: Parts, *arguments: PyTree) -> PyTree:
        def one(k: Array) -> PyTree:
            def pick(tree: PyTree) -> PyTree:
                return jax.tree.map(lambda array: array[k] if array.ndim else array, tree)

            own = [p._replace(weights=p.weights[k]) if shared else pick(p) for p in parts]
            return function(ModelLoss(program, Summands(tuple(own))), *static, *pick(arguments))

        count = next(len(array) for array in jax.tree.leaves(arguments) if array.ndim)
        if function is _climb and on_cpu():
            return jax.lax.map(one, jnp.arange(count), batch_size=_side_by_side(count))
        return jax.vmap(one)(jnp.arange(count))

    given = (parts, *arguments)
    if mesh is None:
        return each(*given)
    # Each device takes its own share of the problems, and needs nothing from the others.
    split = jax.tree.map(lambda a: sharding.SPLIT if a.ndim else sharding.WHOLE, given)
    return sharding.on_each(each, mesh, split, sharding.SPLIT)(*given)


class Block:
    """Data sets of one shape on a leading axis. With `shared`, only their weights differ.

    If only the first so many are `used`, the others take no steps and are never regular.
    """

    def __init__(
        self,
        program: Program,
        parts: Parts,
        count: int,
        *,
        shared: bool,
        used: int | None = None,
        devices: tuple[jax.Device, ...] = (),
    ) -> None:
        self._used = used or count
        self.program, self.count, self.shared = program, count, shared
        self.size, self._mesh = program.layout.size, sharding.mesh_of(devices) if devices else None
        if self._mesh is None:
            self.parts = jax.device_put(parts)
        else:
            self.count = -(-count // len(devices)) * len(devices)
            filled = jax.tree.map(lambda array: array[np.arange(self.count) % count], parts)
            self.parts = sharding.spread(filled, self._mesh)

    def _run(
        self, function: Callable[..., PyTree], static: tuple[Hashable, ...], *arguments: PyTree
    ) -> PyTree:
        compiled = self.program.compiled_for_many(
            _for_each, function, static, self.shared, self._mesh
        )
        return jax.tree.map(np.array, compiled(self.parts, *arguments))

    def _climb(
        self, stepper: Newton | QuasiNewton, z: np.ndarray, basis: np.ndarray, steps: int
    ) -> tuple[np.ndarray, ...]:
        """Where each climb ended, the loss and its derivatives there, and the losses on the way."""
        no_penalty = RidgePenalty(np.zeros_like(basis), np.zeros_like(z))
        limits = driver.step_limits(self.program.layout.is_log_scale, basis)
        frames = Frame(z, basis, limits, no_penalty if isinstance(stepper, Newton) else None)
        most = np.where(np.arange(self.count) < self._used, steps + 1, 0)
        *ends, report = self._run(_climb, (stepper,), most, frames)
        taken = np.arange(driver.LONGEST_LOOP) < report[:, :1]
        return *ends, np.where(taken, report[:, 2:], np.nan)

    def _by_newton(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The loss and its gradient, from a climb of no steps."""
        axes = np.broadcast_to(np.eye(self.size), (*z.shape, self.size))
        _, value, grad, *_ = self._climb(Newton(), z, axes, 0)
        return value, grad

    def _filled(self, rows: np.ndarray) -> np.ndarray:
        """A row for each data set, and for the repeats that fill out the devices."""
        return np.resize(rows, (self.count, self.size))

    def settle(self, z: np.ndarray, moving: np.ndarray) -> np.ndarray:
        """Fit the coordinates that have no start value first, as a search of its own would."""
        if not moving.any():
            return z
        basis = self._filled(moving)[:, None] * np.eye(self.size)
        return self._climb(Newton(), self._filled(z), basis, SETTLING_STEPS)[0]

    def solve(self, z: np.ndarray, steps: int, root: np.ndarray | None = None) -> Solutions:
        """Climb from z. A `root` that nearly whitens every Hessian spares most of them."""
        z, steps = self._filled(z), min(steps, driver.LONGEST_LOOP - 1)
        basis = np.broadcast_to(np.eye(self.size) if root is None else root, (*z.shape, self.size))
        derivatives = functools.partial(self._run, _derivatives, ())
        if root is None:
            z, value, grad, hessian, traces = self._climb(Newton(), z, basis, steps)
        else:
            z, *_, traces = self._climb(QuasiNewton(), z, basis, min(steps, _BFGS_STEPS))
            value, grad, hessian = derivatives(z, basis)
        local, lowest, axes = quadratic_of(value, grad, hessian, basis)
        if (weak := (lowest > 0) & (lowest < WEAK)).any():
            # Take those Hessians again along their own axes, where no digits are lost.
            basis = np.where(weak[:, None, None], local.root @ axes, basis)
            value, grad, hessian = derivatives(z, basis)
            local, lowest, _ = quadratic_of(value, grad, hessian, basis)
        regular = (lowest >= WEAK) & (local.distance <= NEGLIGIBLE)
        local = local._replace(distance=np.where(regular, local.distance, 0.0))
        # A loop over time is slow to compile, so Newton's code serves for its gradient too.
        reuses = root is None and self.program.loops
        probe = self._by_newton if reuses else lambda z: derivatives(z, None)
        regular &= is_quadratic(probe, z, value, local, PROBES[:1])
        polished = np.where(regular[:, None], z - np.matvec(local.root, local.grad), z)
        return Solutions(polished, value - local.distance**2 / 2, local.root, regular, traces)
