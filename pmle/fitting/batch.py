"""Fit one model to many data sets at once, with the driver's own steps and test for a maximum.

Whatever is not plainly regular is left for a search of its own.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax import Array

from pmle.fitting import driver, losses, quadratic, sharding
from pmle.fitting.options import SETTLING_STEPS
from pmle.fitting.quadratic import Quadratic
from pmle.fitting.steppers import Frame, Newton, QuasiNewton
from pmle.models.bound import Part
from pmle.models.pieces import bucket
from pmle.models.program import Program
from pmle.numerics.compiling import on_cpu

_BLOCK_CELLS = 2**15
_GLIDE_STEPS = 30


@dataclass
class Batch:
    """The results for some data sets, stacked. Only the `regular` ones are final."""

    z: np.ndarray
    value: np.ndarray
    root: np.ndarray
    regular: np.ndarray
    traces: np.ndarray
    """The loss at each step, then NaN."""


def block_size(terms: int, size: int, count: int) -> int:
    """How many data sets of this many terms to fit side by side."""
    cells = _BLOCK_CELLS * (1 if on_cpu() else 256)
    return min(bucket(cells // (terms * max(size, 2)) + 1), bucket(count, 4))


def _axes(parts: tuple[Part, ...], shared: bool) -> Any:
    return tuple(
        Part(None if shared else 0, 0, None if shared or part.chunks is None else 0)
        for part in parts
    )


def _climbs(
    program: Program, stepper: Any, shared: bool, frames: Frame, parts: Any, most: Array
) -> Any:
    def one(frame: Frame, parts: Any) -> Any:
        start = stepper.start(program.layout.size)
        state, report = driver.stretch(program, stepper, start, frame, parts, most)
        return (
            frame.position(state.point),
            state.value,
            state.grad,
            getattr(state, "hessian", None),
            report,
        )

    return jax.vmap(one, (0, _axes(parts, shared)))(frames, parts)


def _slopes(program: Program, shared: bool, z: Array, parts: Any) -> Any:
    return jax.vmap(lambda z, parts: losses.slope(program, z, parts), (0, _axes(parts, shared)))(
        z, parts
    )


def _curvatures(program: Program, shared: bool, z: Array, basis: Array, parts: Any) -> Any:
    def one(z: Array, basis: Array, parts: Any) -> Any:
        value, grad, bends = losses.curvature(program, z, basis, parts)
        return value, grad @ basis, basis.T @ bends

    return jax.vmap(one, (0, 0, _axes(parts, shared)))(z, basis, parts)


def _on_mesh(program: Program, mesh: Any, call: tuple[Any, ...], *arguments: Any) -> Any:
    """Each device takes its own share of the data sets, and needs nothing from the others."""
    layout = jax.tree.map(lambda own: sharding.SPLIT if own.ndim else sharding.WHOLE, arguments)
    function = functools.partial(call[0], program, *call[1:])
    return sharding.on_each(function, mesh, layout, sharding.SPLIT)(*arguments)


class Block:
    """Data sets of one shape on a leading axis. With `shared`, only their weights differ."""

    def __init__(
        self,
        program: Program,
        parts: tuple[Part, ...],
        count: int,
        *,
        shared: bool,
        devices: tuple[Any, ...] = (),
    ) -> None:
        self.program, self.count, self.shared = program, count, shared
        self.size, self._mesh = program.layout.size, sharding.mesh_of(devices) if devices else None
        if self._mesh is None:
            self.parts = jax.device_put(parts)
        else:
            self.count = -(-count // len(devices)) * len(devices)
            filled = jax.tree.map(lambda own: own[np.arange(self.count) % count], parts)
            self.parts = sharding.spread(filled, self._mesh)

    def _run(self, function: Callable[..., Any], static: tuple[Any, ...], *arguments: Any) -> Any:
        static = (function, *static, self.shared)
        if self._mesh is not None:
            static = (_on_mesh, self._mesh, static)
        return jax.tree.map(np.array, self.program.compiled(*static)(*arguments))

    def _climb(self, stepper: Any, z: np.ndarray, basis: np.ndarray, steps: int) -> Any:
        springs = (np.zeros_like(basis), np.zeros_like(z)) if stepper.order == 2 else ()
        frames = Frame(z, basis, driver.reach(self.program.layout.curved, basis), *springs)
        *found, report = self._run(_climbs, (stepper,), frames, self.parts, np.int64(steps + 1))
        taken = np.arange(driver.LONGEST_STRETCH) < report[:, :1]
        return *found, np.where(taken, report[:, 2:], np.nan)

    def _filled(self, rows: np.ndarray) -> np.ndarray:
        """A row for each data set, the repeats that fill out the devices too."""
        return np.resize(rows, (self.count, self.size))

    def settle(self, z: np.ndarray, moving: np.ndarray) -> np.ndarray:
        """Fit the coordinates that have no start value first, as a search of its own would."""
        if not moving.any():
            return z
        basis = self._filled(moving)[:, None] * np.eye(self.size)
        return self._climb(Newton(), self._filled(z), basis, SETTLING_STEPS)[0]

    def solve(self, z: np.ndarray, steps: int, root: np.ndarray | None = None) -> Batch:
        """Climb from z. A `root` that nearly whitens every Hessian spares most of them."""
        z, steps = self._filled(z), min(steps, driver.LONGEST_STRETCH - 1)
        basis = np.broadcast_to(np.eye(self.size) if root is None else root, (*z.shape, self.size))
        if root is None:
            z, value, grad, hessian, traces = self._climb(Newton(), z, basis, steps)
        else:
            z, *_, traces = self._climb(QuasiNewton(), z, basis, min(steps, _GLIDE_STEPS))
            value, grad, hessian = self._run(_curvatures, (), z, basis, self.parts)
        local, lowest, axes = _whitened(value, grad, hessian, basis)
        if (weak := (lowest > 0) & (lowest < quadratic.WEAK)).any():
            # Take those Hessians again, along their own axes.
            basis = np.where(weak[:, None, None], local.root @ axes, basis)
            value, grad, hessian = self._run(_curvatures, (), z, basis, self.parts)
            local, lowest, _ = _whitened(value, grad, hessian, basis)
        regular = (lowest >= quadratic.WEAK) & (local.distance <= quadratic.NEGLIGIBLE)

        length = np.maximum(
            quadratic.PROBES[0], quadratic.MARGIN * np.where(regular, local.distance, 0)
        )
        move = np.matvec(local.root, quadratic.probe_direction(local.grad)) * length[:, None]
        for sign in (1, -1):
            level, slope = self._run(_slopes, (), z + sign * move, self.parts)
            regular &= np.isfinite(level) & quadratic.bears_out(local, sign * length, slope)
        polished = np.where(regular[:, None], z - np.matvec(local.root, local.grad), z)
        return Batch(polished, value - local.distance**2 / 2, local.root, regular, traces)


def _whitened(
    value: np.ndarray, grad: np.ndarray, hessian: np.ndarray, basis: np.ndarray
) -> tuple[Quadratic, np.ndarray, np.ndarray]:
    usable = np.isfinite(value) & (np.abs(hessian).max(axis=(1, 2)) < 1e200)
    usable &= (hessian.diagonal(axis1=1, axis2=2).min(axis=1) > 1e-100) & (
        np.abs(grad).max(axis=1) < 1e100
    )
    change, lowest, axes = quadratic.whitening(
        np.where(usable[:, None, None], hessian, np.eye(grad.shape[1]))
    )
    grad = np.vecmat(np.where(usable[:, None], grad, 0.0), change)
    return (
        Quadratic(basis @ change, grad, np.linalg.norm(grad, axis=1)),
        np.where(usable, lowest, -1.0),
        axes,
    )


def stack(members: list[tuple[Part, ...]], count: int) -> tuple[Part, ...]:
    """Data sets of one shape on a leading axis, the last repeated to fill `count`."""
    return jax.tree.map(
        lambda *own: np.stack(own), *members, *members[-1:] * (count - len(members))
    )


def shape_of(parts: tuple[Part, ...]) -> Any:
    """What data sets must share to be stacked."""
    leaves, structure = jax.tree.flatten(parts)
    return structure, tuple((leaf.shape, leaf.dtype) for leaf in leaves)
