"""The likelihood of a log-joint that declares arrays with `pmle.latent`."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pmle.errors import ModelError, listing
from pmle.latents.joint import START
from pmle.latents.sparse.laplace import Laplace, Peak
from pmle.latents.sparse.opaque import Kernel, OpaqueLaplace
from pmle.latents.sparse.ordering import TooDense
from pmle.latents.sparse.sparsity import TooLinked
from pmle.models.marginal import Marginal
from pmle.models.problem import Review
from pmle.models.program import Program
from pmle.models.story.integral.effects import Effects
from pmle.numerics.arrays import Params, PyTree
from pmle.params.trees import map_named


def _run(
    program: Program, kernel: Kernel, names: tuple[str, ...], arrays: PyTree, *rest: PyTree
) -> PyTree:
    """A kernel's result for the log-joint, as a function of the scalars and of these latents."""

    def total(theta: Array, u: Array) -> Array:
        blocks = [program.layout.blocks[name] for name in names]
        parts = jnp.split(
            u, np.cumsum([math.prod(block.shape) for block in blocks[:-1]], dtype=int)
        )
        latents = {b.name: part.reshape(b.shape) for b, part in zip(blocks, parts, strict=True)}
        return program.terms(map_named(latents.get, program.layout.tree(theta)), arrays).sum()

    return kernel(total, *rest)


@dataclass(frozen=True, eq=False)
class LatentArrays(Marginal):
    """One Laplace approximation over all the latents, which lie end to end in one vector."""

    joint: Program
    """Its terms are those of the joint density."""
    arrays: PyTree
    has_effects = True
    how_to_check = "Fit some simulated data sets to see the bias."

    @functools.cached_property
    def _sizes(self) -> dict[str, int]:
        """How many entries each latent has."""
        layout = self.joint.layout
        sizes = {name: int(self._is_own[b.scalars].sum()) for name, b in layout.blocks.items()}
        return {name: size for name, size in sizes.items() if size}

    @functools.cached_property
    def _is_own(self) -> np.ndarray:
        """Which scalars are latents here. A smooth's curve is integrated out afterwards."""
        return self.joint.layout.latent & ~self.joint.layout.in_curve

    @property
    def _listed(self) -> str:
        return listing(f"{name} ({size:,})" for name, size in self._sizes.items())

    @functools.cached_property
    def laplaces(self) -> list[Laplace]:
        arrays, start = jax.device_put(self.arrays), self.joint.layout.fixed[self._is_own]

        @functools.cache
        def compiled(kernel: Kernel) -> Callable[..., PyTree]:
            return functools.partial(self.joint.compiled(_run, kernel, tuple(self._sizes)), arrays)

        return [OpaqueLaplace(compiled, np.where(start == 0, START, start))]

    @property
    def weights(self) -> np.ndarray:
        return np.ones(1)

    def program(self, points: int) -> Program:
        return self.joint

    def peaks(self, theta: np.ndarray) -> list[Peak] | None:
        try:
            return super().peaks(theta)
        except (TooDense, TooLinked) as error:
            raise ModelError(
                f"{self._listed} cannot be integrated out: {error}. A cumsum of latents or a "
                "product with a dense matrix links them all. Make the states themselves the "
                "latents, and take products with sparse matrices or by indexing."
            ) from None

    def modes(self, params: Params) -> np.ndarray:
        """All the scalars, with the latents at their mode if they have one."""
        theta = self.scalars(params)
        if (peaks := self.peaks(theta)) is not None:
            theta[self._is_own] = peaks[0].u
        return theta

    def effects(self, params: Params, *, slopes: bool = False) -> Effects:
        laplace, peak = self.laplaces[0], self.peak(params)
        ends = np.cumsum(list(self._sizes.values()))
        places = np.split(np.arange(ends[-1])[None], ends[:-1], axis=1)
        return Effects(
            labels={},
            within=frozenset(),
            integrated=tuple(self._sizes),
            places=dict(zip(self._sizes, places, strict=True)),
            means=peak.u[None],
            roots=[],
            frame=(),
            tables={},
            precisions=[laplace.pattern.matrix(peak.local.entries)],
        )

    def is_kinked(self, params: Params) -> bool:
        return False  # The search for a mode does not settle on a kink, so it finds none.

    def described(self, method: str) -> Review:
        return Review(notes=(f"Latents: {self._listed}, integrated {method}",))

    def peak(self, params: Params) -> Peak:
        """The mode of the latents. Raises if they have none."""
        if (peaks := self.peaks(self.scalars(params))) is None:
            raise ModelError(
                f"{self._listed} cannot be integrated out, as no smooth peak was found. The "
                "function must return a log-density, not its negative, that includes the latents' "
                "own. It must be twice differentiable in them, and read all their entries. If it "
                "is all that, give init values nearer the answer."
            )
        return peaks[0]
