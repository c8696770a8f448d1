"""Evaluate the loss from the host, wherever its data are: in memory, on devices, or scattered."""

import functools
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pmle.fitting import sharding
from pmle.fitting.losses import Alone, Loss, curvature, slope, with_slope
from pmle.models.bound import Bound, Part
from pmle.models.program import Graphs, Program
from pmle.numerics.compiling import on_cpu
from pmle.numerics.settings import in_threads

_RESIDENT_BYTES = 192 * 2**20


def _log_prior(program: Program, z: Array) -> Array:
    return program.log_prior(program.constrain(z))


def _packed_slope(program: Program, z: Array, parts: tuple[Part, ...]) -> Array:
    return jnp.append(*slope(program, z, parts))


def _packed_curvature(program: Program, z: Array, basis: Array, parts: tuple[Part, ...]) -> Array:
    return jnp.concatenate([part.ravel() for part in curvature(program, z, basis, parts)])


def _products(program: Program, z: Array, directions: Array, parts: tuple[Part, ...]) -> Array:
    return curvature(program, z, directions, parts)[2]


def _on_mesh(program: Program, function: Any, mesh: Any, arguments: Any, shares: Any) -> Array:
    """`function` of each device's share of the parts, added up."""

    def local(arguments: Any, shares: Any) -> Array:
        parts = Alone(jax.tree.map(lambda own: own[0], shares))
        return jax.lax.psum(function(program, *arguments, parts), sharding.AXIS)

    layout = (sharding.WHOLE, sharding.SPLIT)
    return sharding.on_each(local, mesh, layout, sharding.WHOLE)(arguments, shares)


class View(Program):
    """Another program's terms, to which a subclass adds something."""

    def __init__(self, base: Program) -> None:
        super().__init__(base.layout, base.graphs, base.shared)
        self.base, self.effort, self.wide = base, base.effort, base.wide

    def using(self, graphs: Graphs) -> Self:
        other = super().using(graphs)
        other.base = self.base.using(graphs)
        return other

    def terms(self, params: Any, arrays: Any) -> Array:
        return self.base.terms(params, arrays)


def _joined(parts: tuple[Part, ...]) -> tuple[Part, ...]:
    """The same data with the pieces of each shape end to end, for one compiled loop."""
    kinds: dict[Any, list[Part]] = {}
    for k, part in enumerate(parts):
        shapes = tuple(np.shape(leaf) for leaf in jax.tree.leaves(part))
        kinds.setdefault(k if part.chunks is None else shapes, []).append(part)

    def join(pieces: list[Part]) -> Part:
        def end_to_end(*own: np.ndarray) -> np.ndarray:
            halves = [np.split(a, [piece.chunks]) for a, piece in zip(own, pieces, strict=True)]
            return np.concatenate([half[k] for k in (0, 1) for half in halves])  # padding last

        bodies = jax.tree.map(end_to_end, *(piece[:2] for piece in pieces))
        return Part(bodies[0], bodies[1], sum(piece.chunks for piece in pieces))

    return tuple(join(pieces) if len(pieces) > 1 else pieces[0] for pieces in kinds.values())


class Objective:
    """The loss of one model on one data set, callable with NumPy vectors.

    On a CPU, data in several pieces are `spread`: each piece is evaluated on its own, in a
    thread, straight from the user's arrays. Otherwise the data move to the device, or are dealt
    out to the devices, once. Scattered data add their blocks, and then the other processes' sums.
    """

    def __init__(
        self,
        bound: Bound,
        parts: tuple[Part, ...] | None = None,
        program: Program | None = None,
        size: int | None = None,
    ) -> None:
        self.bound, self.program, self.layout = bound, program or bound.program, bound.layout
        self.size = bound.layout.size if size is None else size
        self.pieces = bound.parts if parts is None else parts
        self.cells, devices = bound.count_cells(), bound.hosts.devices
        self._mesh = sharding.mesh_of(devices) if devices and not bound.scattered else None
        self.compiles = not (devices or bound.scattered)
        """Whether the whole objective can be part of a compiled loop."""
        self._block: Objective | None = None
        chunked = sum(part.chunks is not None for part in self.pieces)
        self.on_host = on_cpu() or not self.compiles
        self.spread = chunked > 1 and self.on_host
        # A small model's gradient comes from its Hessian's program, which saves compiling another.
        work, effort = (self.cells + self.size) * self.size, self.program.effort
        small = work < 100_000 or (effort > 1 and work * effort < 1e8 and not self.program.wide)
        self.light = on_cpu() and self.size > 0 and small
        self._identity = np.eye(self.size) if self.light else None

    @functools.cached_property
    def parts(self) -> tuple[Part, ...]:
        """The data for a compiled loop. Small arrays cross faster as plain arguments."""
        return jax.device_put(_joined(self.pieces)) if self.cells > 20_000 else self.pieces

    @functools.cached_property
    def _resident(self) -> list[Part]:
        """The pieces, copied once if they fit the budget. Otherwise XLA copies them each pass."""
        size = sum(leaf.nbytes for leaf in jax.tree.leaves(self.pieces))
        return list(jax.device_put(self.pieces) if size < _RESIDENT_BYTES else self.pieces)

    @functools.cached_property
    def _shares(self) -> list[Part]:
        return [sharding.dealt(part, self._mesh) for part in _joined(self.pieces)]  # type: ignore[arg-type]

    def _evaluate(self, function: Callable[..., Array], shape: Any, *arguments: Any) -> np.ndarray:
        compiled, bound = self.program.compiled(function), self.bound
        if self.compiles and not self.spread:
            return np.asarray(compiled(*arguments, self.parts))
        with np.errstate(all="ignore"), jax.disable_jit(False):
            results = self._apart(function, arguments)
            if self.program.has_prior:
                results.append(np.asarray(compiled(*arguments, ())))
            if bound.scattered:
                local = np.zeros(shape)
                for block in bound.blocks():
                    if self._block is None or self._block.bound is not block:
                        self._block = Objective(block)
                    local += np.sum(self._block._apart(function, arguments), axis=0)
                results.append(bound.hosts.add(local, arguments[0]))
            return np.sum(results, axis=0)

    def _apart(self, function: Callable[..., Array], arguments: Any) -> list[np.ndarray]:
        """Results that add up to that of the pieces, without the prior."""
        compiled = self.program.compiled(function)
        if self._mesh is not None:
            sharded = self.program.compiled(_on_mesh, function, self._mesh)
            return [np.asarray(sharded(arguments, self._shares))]
        if self.spread:
            return in_threads(lambda piece: compiled(*arguments, Alone([piece])), self._resident)
        return [np.asarray(compiled(*arguments, Alone(self.parts)))] if self.pieces else []

    def as_function(self) -> Loss:
        """The loss for a line search that runs step by step, uncompiled."""
        both = functools.lru_cache(2)(lambda z: self.derivatives(np.frombuffer(z)))
        return with_slope(lambda z: both(np.asarray(z).tobytes()))

    def derivatives(self, z: np.ndarray, basis: np.ndarray | None = None) -> tuple[Any, ...]:
        """The loss, its gradient and, given a square basis, the Hessian times that."""
        size = self.size
        if basis is None and not self.light:
            packed = self._evaluate(_packed_slope, 1 + size, z)
        else:
            packed = self._evaluate(
                _packed_curvature, 1 + size + size**2, z, self._identity if basis is None else basis
            )
        bends = () if basis is None else (packed[size + 1 :].reshape(size, size),)
        return packed[0], packed[1 : size + 1], *bends

    def slope(self, z: np.ndarray) -> tuple[float, np.ndarray]:
        """The loss and its gradient. A loss that is NaN or -inf counts as +inf."""
        level, grad = self.derivatives(z)
        return (float(level) if abs(level) < np.inf else np.inf), grad

    def value(self, z: np.ndarray) -> float:
        """The loss, without compiling a function for it alone."""
        return self.slope(z)[0]

    def hessian_times(self, z: np.ndarray, directions: np.ndarray) -> np.ndarray:
        """The Hessian times each column."""
        return self._evaluate(_products, directions.shape, z, directions)

    def log_prior(self, z: np.ndarray) -> float:
        """The prior's share of the log-joint."""
        return float(self.program.compiled(_log_prior)(z)) if self.program.has_prior else 0.0
