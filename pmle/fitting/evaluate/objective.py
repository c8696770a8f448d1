"""Evaluate a problem's loss from the host, be its rows in memory, on devices, or streamed."""

import functools
import math
from collections.abc import Callable, Hashable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from pmle.fitting.evaluate import hessians, lacking, sharding
from pmle.fitting.evaluate.budgets import budget_for
from pmle.fitting.evaluate.integrated import integrated_scalars
from pmle.fitting.evaluate.losses import ModelLoss, Summands
from pmle.fitting.evaluate.marginal import MarginalLoss
from pmle.fitting.evaluate.restricted import Restricted
from pmle.fitting.evaluate.smoothed import Smoothed
from pmle.models.latent_arrays import LatentArrays
from pmle.models.log_joint.numeric import NumericProgram
from pmle.models.marginal import Marginal
from pmle.models.problem import Part, Parts, Problem
from pmle.models.program import Function, Program
from pmle.numerics.arrays import EitherArray, PyTree
from pmle.numerics.compiling import on_cpu, work_of
from pmle.numerics.graphs import metering
from pmle.numerics.settings import in_threads
from pmle.optimize.differences.gradients import STEP
from pmle.optimize.objective import Objective, Result

_RESIDENT_BYTES = 192 * 2**20
"""Data up to this size are copied into XLA's memory once. Larger data are copied at each pass."""
_RESIDENT_CELLS = 20_000
"""Fewer numbers than this reach compiled code faster as plain arguments than from the device."""
_HOST_CELLS = 130_000
"""However few its rows, a `Marginal` takes as long as compiled code does for this many numbers."""
_SOLVER_WORK = 8e6
"""In operations. A Hessian with a solver takes at least this, as wild points need many steps."""
_CALLS_TO_FIND_STEPS = 6
"""At a new point, about so many calls of a numeric model go to finding each step's length."""
_POINTS_PER_CALL = 128
"""With this many points in a call, its fixed cost hardly matters."""

Kernel = Callable[..., Array]
"""A function of a `ModelLoss` and some arrays, whose results add up over shares of the rows."""


def _packed(loss: ModelLoss, z: Array, basis: Array | None) -> Array:
    """The derivatives as one vector, since each array that comes back costs a transfer."""
    if basis is None:
        loss = ModelLoss(loss.program.for_gradient(), loss.summands)
    return jnp.concatenate([part.ravel() for part in loss.derivatives(z, basis)])


def _packed_in_turn(loss: ModelLoss, points: Array, count: Array, *wanted: Array) -> Array:
    """`some_curvatures` as one vector, at each of the first `count` rows."""
    size = points.shape[1]

    def add(k: Array, results: Array) -> Array:
        return results.at[k].set(jnp.concatenate(loss.some_curvatures(points[k], *wanted), None))

    return jax.lax.fori_loop(0, count, add, jnp.zeros((len(points), 1 + size + size**2)))


def _products(loss: ModelLoss, z: Array, directions: Array) -> Array:
    return loss.derivatives(z, directions)[2]


def _joint(loss: ModelLoss, z: Array, columns: Array) -> Array:
    """What `restricted.Joint` gives, as one vector. `columns` stacks the offsets and directions."""
    joint = ModelLoss(loss.program, loss.summands, centre=z)
    values, grads, products = joint.products_at(z[:, None] + columns[0], columns[1])
    return jnp.concatenate([values[:1], grads[:, 0], products.ravel()])


@functools.cache
def _metered(kernel: Kernel) -> Kernel:
    """The kernel with a limit on its steps after z, and their count after its flat result."""

    def metered(loss: ModelLoss, z: Array, columns: Array | None) -> Array:
        return jnp.append(*metering.in_jax(lambda: kernel(loss, z[:-1], columns), z[-1]))

    return metered


_ON_HOST: dict[Kernel, Callable[..., np.ndarray]] = {
    _packed: MarginalLoss.packed,
    _products: MarginalLoss.products,
    _joint: MarginalLoss.joint,
}
"""What takes each kernel's place if the program is not traceable."""


def _with_loss(
    program: Program,
    function: Callable[..., PyTree],
    static: tuple[Hashable, ...],
    summands: Summands,
    *arguments: PyTree,
) -> PyTree:
    return function(ModelLoss(program, summands), *static, *arguments)


def _on_mesh(loss: ModelLoss, kernel: Kernel, mesh: Mesh, *arguments: Array) -> Array:
    """The sum of a kernel over the devices, where the parts have those on a first axis."""

    def local(shares: Parts, arguments: tuple[Array, ...]) -> Array:
        summands = Summands(jax.tree.map(lambda array: array[0], shares), with_prior=False)
        return jax.lax.psum(kernel(ModelLoss(loss.program, summands), *arguments), sharding.AXIS)

    on_each = sharding.on_each(local, mesh, (sharding.SPLIT, sharding.WHOLE), sharding.WHOLE)
    return on_each(loss.summands.parts, arguments)


def _joined(parts: Parts) -> Parts:
    """The same data with the chunked parts of each shape end to end, for one compiled loop."""
    by_shape: dict[Hashable, list[Part]] = {}
    for k, part in enumerate(parts):
        shapes = tuple(np.shape(leaf) for leaf in jax.tree.leaves(part))
        by_shape.setdefault(k if part.chunks is None else shapes, []).append(part)

    def join(alike: list[Part]) -> Part:
        def end_to_end(*arrays: np.ndarray) -> np.ndarray:
            halves = [np.split(a, [part.chunks]) for a, part in zip(arrays, alike, strict=True)]
            return np.concatenate([half[k] for k in (0, 1) for half in halves])  # padding last

        arrays, weights = jax.tree.map(end_to_end, *(part[:2] for part in alike))
        return Part(arrays, weights, sum(part.chunks for part in alike))

    return tuple(join(alike) if len(alike) > 1 else alike[0] for alike in by_shape.values())


def _restricted_of(problem: Problem) -> Restricted:
    restricted = ModelObjective(problem).restricted
    assert isinstance(restricted, Restricted)
    return restricted


class ModelObjective(Objective):
    """The loss of one problem.

    On a CPU, data in several parts are evaluated in threads, straight from the user's arrays.
    Otherwise the data move to the device, or are dealt out to the devices, once. Streamed rows add
    up their blocks, and then the other processes' sums. A penalty is added on the host, so that it
    leaves the model's compiled code as it is. REML's loss is put together on the host too, and so
    are any finite differences.
    """

    def __init__(self, problem: Problem) -> None:
        self.problem, self.layout = problem, problem.layout
        program, rows, devices = problem.program, problem.rows, problem.hosts.devices
        self.cost, self._local = rows.count_cells(), not (devices or rows.streamed)
        if program.loops and rows.integral is not None:
            self.cost *= program.effort
        lacking.require_derivatives(problem)
        self._budget = budget_for(problem)
        self._differences = lacking.differences_for(problem, self._first_order, self._budget)
        self.exact, self._marginal = self._differences is None, None
        if isinstance(rows.integral, Marginal):
            self.cost, self._local = max(self.cost, _HOST_CELLS), False
            self._marginal = MarginalLoss(rows.integral, program)
        self.restricted: Restricted | Smoothed | None = None
        if problem.is_smoothed:
            self.restricted = Smoothed(problem, _restricted_of)
        elif problem.binding.reml:
            self.restricted = self._restricted()
        in_jax = self._local and program.traceable
        self.traceable = in_jax and problem.penalty is None and self.restricted is None
        self.on_host = on_cpu() or not (self.traceable and self.exact)
        is_plain = self.exact and self.restricted is None
        has_choice = on_cpu() and self.size > 0 and is_plain and program.traceable
        sizes = self.cost, self.size
        self.prefers_differences = has_choice and hessians.prefer_differences(program, *sizes)
        self.cheap_hessian = has_choice and hessians.are_cheap(program, *sizes)
        several = sum(part.chunks is not None for part in rows.parts) > 1
        self._threaded = several and (on_cpu() or not self._local)
        self._mesh = sharding.mesh_of(devices) if devices and not rows.streamed else None
        self._last_block: ModelObjective | None = None
        self._kernels: dict[Kernel, Callable[..., Array]] = {}
        self._identity = np.eye(self.size) if self.cheap_hessian else None

    def _restricted(self) -> Restricted | None:
        """REML's loss, unless all that it would integrate out is fixed."""
        layout, size = self.layout, self.size

        def joint(z: np.ndarray, *columns: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
            packed = self._evaluate(_joint, (1 + size + size**2,), z, np.stack(columns))
            return packed[0], packed[1 : size + 1], packed[size + 1 :].reshape(size, size)

        def marginal(z: np.ndarray) -> tuple[float, np.ndarray]:
            packed = self._first_order(z)
            return packed[0], packed[1:]

        integrated = integrated_scalars(layout, self.problem.binding.reml)[layout.scalar_of]
        if not integrated.any():
            return None
        if not self.problem.program.traceable:
            return Restricted(integrated, layout.is_log_scale, joint, marginal, STEP)
        has_latents = self.problem.rows.integral is not None
        return Restricted(integrated, layout.is_log_scale, joint, marginal if has_latents else None)

    @functools.cached_property
    def _whole(self) -> Summands:
        """All of the loss, for one compiled call."""
        parts = self.problem.rows.parts
        if self.cost > _RESIDENT_CELLS:
            parts = jax.device_put(_joined(parts))
        return Summands(parts)

    @functools.cached_property
    def _shares(self) -> list[Summands]:
        """The rows' share of the loss, in as many calls as it takes."""
        parts = self.problem.rows.parts
        if self._mesh is not None:
            calls = [tuple(sharding.dealt(part, self._mesh) for part in _joined(parts))]
        elif self._threaded:
            size = sum(leaf.nbytes for leaf in jax.tree.leaves(parts))
            calls = [(jax.device_put(part) if size < _RESIDENT_BYTES else part,) for part in parts]
        else:
            calls = [self._whole.parts] if parts else []
        return [Summands(call, with_prior=False) for call in calls]

    def compiled(self, function: Callable[..., Result], *static: Hashable) -> Callable[..., Result]:
        return functools.partial(self._compiled(function, *static), self._whole)

    def _compiled(self, function: Function, *static: Hashable) -> Function:
        program = self.problem.program
        # Every step of a fit with smooths runs the code of their inner problem dozens of times.
        is_inner = (self.layout.in_curve & self.layout.free).any()
        compiled = program.compiled_for_many if is_inner else program.compiled
        return compiled(_with_loss, function, static)

    def _of_rows(self, kernel: Kernel, *arguments: EitherArray | None) -> list[np.ndarray]:
        """Results that add up to the kernel's on the rows that are in memory."""
        if self._marginal is not None:
            given = (None if array is None else np.asarray(array) for array in arguments)
            with self._marginal.blas_threads():
                return [_ON_HOST[kernel](self._marginal, *given)]
        static = (kernel,) if self._mesh is None else (_on_mesh, kernel, self._mesh)
        compiled = self._compiled(*static)
        if self._threaded and self._mesh is None:
            return in_threads(lambda share: compiled(share, *arguments), self._shares)
        return [np.asarray(compiled(share, *arguments)) for share in self._shares]

    def _evaluate(
        self, kernel: Kernel, shape: tuple[int, ...], z: EitherArray, columns: EitherArray | None
    ) -> np.ndarray:
        """A kernel's result, of this shape, for the whole loss apart from any penalty."""
        if (budget := self._budget) is None:
            return self._summed(kernel, shape, z, columns)
        limited = np.append(z, budget.limit)
        flat = self._summed(_metered(kernel), (math.prod(shape) + 1,), limited, columns)
        budget.record(flat[-1], flat[0] if kernel is _packed else np.nan)
        return flat[:-1].reshape(shape)

    def _summed(
        self, kernel: Kernel, shape: tuple[int, ...], z: EitherArray, columns: EitherArray | None
    ) -> np.ndarray:
        if (compiled := self._kernels.get(kernel)) is None:
            compiled = self._kernels[kernel] = self._compiled(kernel)
        if self._local and not self._threaded:
            return np.asarray(compiled(self._whole, z, columns))
        problem = self.problem
        with np.errstate(all="ignore"), jax.disable_jit(False):
            results = self._of_rows(kernel, z, columns)
            if problem.program.has_prior or problem.program.is_extended:
                results.append(np.asarray(compiled(Summands(()), z, columns)))
            if problem.rows.streamed:
                local = np.zeros(shape)
                for block in problem.blocks():
                    if self._last_block is None or self._last_block.problem is not block:
                        self._last_block = ModelObjective(block)
                    local += np.sum(self._last_block._of_rows(kernel, z, columns), axis=0)
                results.append(problem.hosts.add(local, np.asarray(z)))
            return np.sum(results, axis=0)

    def _first_order(self, z: np.ndarray) -> np.ndarray:
        return self._evaluate(_packed, (1 + len(z),), z, None)

    def value(self, z: np.ndarray) -> float:
        if self._differences is None:
            return super().value(z)
        packed = np.append(self._differences.value(z), np.zeros(len(z)))
        if self.problem.penalty is not None:
            packed = self.problem.penalty.added_to(packed, z, None)
        return float(packed[0]) if math.isfinite(packed[0]) else np.inf

    def derivatives(
        self, z: EitherArray, basis: EitherArray | None = None
    ) -> tuple[np.ndarray, ...]:
        return self._derivatives(z, basis, rough=False)

    def _derivatives(
        self, z: EitherArray, basis: EitherArray | None, *, rough: bool
    ) -> tuple[np.ndarray, ...]:
        size = len(z)
        columns = self._identity if basis is None else basis
        length = 1 + size + (0 if columns is None else size**2)
        if self._differences is not None:
            given = None if basis is None else np.asarray(basis)
            parts = self._differences.derivatives(np.asarray(z), given, rough=rough)
            packed = np.concatenate(parts, axis=None)
        elif self.restricted is None:
            packed = self._evaluate(_packed, (length,), z, columns)
        else:
            packed = np.concatenate(self.restricted.derivatives(z, columns), axis=None)
        if self.problem.penalty is not None:
            packed = self.problem.penalty.added_to(packed, np.asarray(z), columns)
        products = () if basis is None else (packed[size + 1 :].reshape(size, size),)
        return packed[0], packed[1 : size + 1], *products

    @functools.cached_property
    def operations(self) -> float:
        """About how many operations one gradient takes, by the count of the loss's graph."""
        program, params = self.problem.program, self.problem.params(np.zeros(self.size))
        if isinstance(program, NumericProgram):
            return program.operations * (self.size + _CALLS_TO_FIND_STEPS)
        if not program.traceable:
            return np.inf

        def of_part(part: Part) -> float:
            arrays = (
                part.arrays if part.chunks is None else jax.tree.map(lambda a: a[0], part.arrays)
            )
            counted = work_of(jax.make_jaxpr(program.terms)(params, arrays).jaxpr)
            return (counted.numbers + counted.products) * int(part.chunks or 1)

        counted = sum(map(of_part, self.problem.rows.parts))
        if self._budget is None:
            return counted
        return max(counted, _SOLVER_WORK / max(self.size, 1))

    def at_each(
        self, points: np.ndarray, rows: np.ndarray, *, many: bool
    ) -> tuple[np.ndarray, ...]:
        """At each point, the loss, its gradient and at least the marked rows of its Hessian.

        `many` says that thousands of points will follow, which repays compiling a loop over them.
        """
        count, size = points.shape
        packed = np.empty((count, 1 + size + size**2))
        if many and self.traceable and self.exact and not (self._threaded or self._budget):
            compiled = self.problem.program.compiled_for_many(_with_loss, _packed_in_turn, ())
            wanted = np.argsort(~rows), np.int64(rows.sum())
            for start in range(0, count, _POINTS_PER_CALL):
                some = points[start : start + _POINTS_PER_CALL]
                filled = np.resize(some, (_POINTS_PER_CALL, size))
                results = np.asarray(compiled(self._whole, filled, np.int64(len(some)), *wanted))
                packed[start : start + len(some)] = results[: len(some)]
        else:
            axes = np.eye(size)
            rough = functools.partial(self._derivatives, rough=True)
            derivatives = self.derivatives if self.exact else rough
            for k, z in enumerate(points):
                packed[k] = np.concatenate(derivatives(z, axes), axis=None)
        return packed[:, 0], packed[:, 1 : 1 + size], packed[:, 1 + size :].reshape(-1, size, size)

    def hessian_times(self, z: np.ndarray, directions: np.ndarray) -> np.ndarray:
        if self._differences is not None:
            products = self._differences.hessian_times(z, directions)
        elif self.restricted is None:
            products = self._evaluate(_products, directions.shape, z, directions)
        else:
            products = self.restricted.derivatives(z, directions)[2]
        if self.problem.penalty is None:
            return products
        packed = np.append(np.zeros(1 + len(z)), products)
        packed = self.problem.penalty.added_to(packed, z, directions)
        return packed[1 + len(z) :].reshape(directions.shape)

    def values(self, z: np.ndarray) -> np.ndarray:
        """All the scalars at z, with any that are `latent` at their mode."""
        values = self.layout.values(z)
        if isinstance(self.restricted, Smoothed):
            values[self.layout.in_curve] = self.restricted.modes(z)
        if isinstance(integral := self.problem.rows.integral, LatentArrays):
            return integral.modes(self.layout.tree(values))
        return values

    def rounding(self) -> float:
        if self._differences is not None:
            return self._differences.rounding()
        integral = self.problem.rows.integral
        return integral.rounding() if isinstance(integral, Marginal) else 0.0

    def is_at_limit(self, z: np.ndarray) -> bool:
        if self._budget is None:
            return False
        self.value(z)
        return self._budget.is_nearly_spent

    def noise(self, z: np.ndarray) -> float:
        """The scatter of the loss about a smooth curve near z, if differences have to know it."""
        return 0.0 if self._differences is None else self._differences.noise(z)

    def log_prior(self, z: np.ndarray) -> float:
        """The prior's share of the log-joint."""
        program = self.problem.program
        return float(program.compiled(lacking.prior_at)(z)) if program.has_prior else 0.0
