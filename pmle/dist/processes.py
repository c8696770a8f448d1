"""Normal vectors whose elements depend on their neighbours, for `row.latent(..., along=)`.

Each is split into a `Structure`, which is known in advance and says which elements are neighbours,
and an `Element`, which holds the numbers that may depend on parameters.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import sparse

from pmle.dist.base import Distribution, Value, check_argument, shape_of
from pmle.dist.guards import as_float
from pmle.dist.support import REAL, Support, Vectors
from pmle.errors import ModelError

_SCALE, _CORRELATION = Support(0), Support(-1, 1, open=True)
_ASYMMETRY = 1e-8
"""A matrix may differ from its transpose by this share of its largest entry."""


@dataclass(frozen=True)
class Structure:
    """What is known of a process before any parameter is."""

    kind: Literal["AR1", "RandomWalk", "MarkovField"]
    order: int = 0
    """How many of its directions have a flat prior."""
    matrices: tuple[sparse.csr_array, ...] = field(default=(), compare=False, repr=False)
    digest: str = ""
    """It stands for the matrices when two structures are compared."""


class Element(Distribution):
    """One element of a process, as a row sees it: `scale` times a standardised element.

    A walk adds its level and trend to that. The process's density is a term of the whole series, so
    `log_prob` here only shows which arguments the latent depends on.
    """

    ranges = {"scale": _SCALE, "dependence": Vectors()}
    support = REAL
    scale: Array
    dependence: Array
    """An AR1's correlation, or a field's weights over their norm."""

    def log_prob(self, x: Value) -> Array:
        weights = 1 / (1.0 + np.arange(self.dependence.shape[-1]))
        return self.dependence @ weights - jnp.log1p(x**2 + self.scale)

    def mean(self) -> Array:
        return jnp.zeros(())


class Process:
    """The prior of a latent that has an element for each time or place."""

    def __init__(self, structure: Structure, scale: Value, dependence: Sequence[Value]) -> None:
        self.structure, self._scale, self._dependence = structure, scale, dependence

    def element(self) -> Element:
        """Its arguments, as the family of one row's element."""
        return Element(as_float(self._scale), jnp.array(self._dependence, float))

    def _checked(self, name: str, value: Value, allowed: Support) -> Value:
        what = f"{type(self).__name__}'s {name}"
        if shape := shape_of(value):
            raise ModelError(f"{what} must be one number, but has shape {shape}")
        check_argument(what, value, allowed)
        return value


class AR1(Process):
    """A stationary first-order autoregression with mean 0, for `row.latent(..., along=)`.

    Args:
        rho: the correlation over one unit of time. Over a gap it is `rho**gap`, so gaps that are
            not whole need `rho` >= 0.
        scale: the standard deviation of each element.

    >>> import pmle
    >>> @pmle.story({"rho": pmle.unit_interval()})
    ... def series(p, row):
    ...     level = row.latent("level", AR1(p["rho"], 1.0), along="day")
    ...     row.draw("y", pmle.dist.Normal(level, 1.0))
    >>> series.posterior({"rho": 0.5}, "level", {"day": [1, 3], "y": [2.0, None]}).mean.round(6)
    array([1.  , 0.25])
    """

    def __init__(self, rho: Value, scale: Value) -> None:
        rho = self._checked("rho", rho, _CORRELATION)
        super().__init__(Structure("AR1"), self._checked("scale", scale, _SCALE), [rho])


class RandomWalk(Process):
    """A random walk that starts from a flat prior of density 1, for `row.latent(..., along=)`.

    It takes the place of an intercept, and with `order=2` of a slope in time too.

    Args:
        scale: the standard deviation of a step over one unit of time.
        order: with 2 the slope takes the steps, which gives a smooth trend and needs whole times.

    >>> import pmle
    >>> @pmle.story({"step": pmle.positive()})
    ... def series(p, row):
    ...     level = row.latent("level", RandomWalk(p["step"]), along="day")
    ...     row.draw("y", pmle.dist.Normal(level, 3.0))
    >>> series.posterior({"step": 2.0}, "level", {"day": [1, 5], "y": [7.0, None]}).sd.round(6)
    array([3., 5.])
    """

    def __init__(self, scale: Value, order: int = 1) -> None:
        if not isinstance(order, int | np.integer) or order not in (1, 2):
            raise ModelError(f"RandomWalk's order must be 1 or 2, not {order!r}")
        structure = Structure("RandomWalk", int(order))
        super().__init__(structure, self._checked("scale", scale, _SCALE), [0.0])


class MarkovField(Process):
    """A normal vector with mean 0 and a sparse precision matrix, for `row.latent(..., along=)`.

    Args:
        matrices: symmetric SciPy sparse matrices of one size. Their row i belongs to level i of the
            column.
        weights: a number for each matrix. The weighted sum is the precision, and must be positive
            definite.

    >>> import pmle
    >>> neighbours = sparse.csr_array([[0, 1], [1, 0]])
    >>> @pmle.story({"rho": pmle.unit_interval()}, levels={"county": ["east", "west"]})
    ... def rates(p, row):
    ...     field = MarkovField([sparse.eye_array(2), neighbours], [1.0, -p["rho"]])
    ...     row.draw("y", pmle.dist.Normal(row.latent("u", field, along="county"), 1.0))
    >>> data = {"county": ["east", "west"], "y": [7.0, None]}
    >>> rates.posterior({"rho": 0.5}, "u", data).mean.round(6)
    array([4., 2.])
    """

    def __init__(self, matrices: Sequence[object], weights: Value) -> None:
        if not isinstance(matrices, list | tuple) or not matrices:
            raise ModelError("MarkovField takes a list of matrices, and a list of their weights")
        if shape_of(weights) != (len(matrices),):
            raise ModelError(
                f"MarkovField has {len(matrices)} matrices, so its weights must be a list of as "
                f"many numbers, but they have shape {shape_of(weights)}"
            )
        checked = tuple(_symmetric(k, matrix) for k, matrix in enumerate(matrices))
        if len({matrix.shape for matrix in checked}) > 1:
            shapes = ", ".join(str(matrix.shape) for matrix in checked)
            raise ModelError(f"MarkovField's matrices must have one shape, not {shapes}")
        digest = hashlib.sha256()
        for matrix in checked:
            for array in (matrix.indptr, matrix.indices, matrix.data):
                digest.update(array.astype("<f8").tobytes())
        # With the weights' size in the scale, the field stays well defined as it shrinks to 0.
        weights = jnp.array(weights, float)
        size = jnp.linalg.norm(weights)
        structure = Structure("MarkovField", 0, checked, digest.hexdigest())
        super().__init__(structure, size**-0.5, list(weights / size))


def _symmetric(number: int, given: object) -> sparse.csr_array:
    """A copy of one of a field's matrices, in a canonical form."""
    what = f"MarkovField's matrix {number}"
    try:
        matrix = sparse.csr_array(given, dtype=float, copy=True)
    except (TypeError, ValueError):
        raise ModelError(
            f"{what} must be a SciPy sparse matrix of known numbers: parameters go in the weights"
        ) from None
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1]:
        raise ModelError(f"{what} must be square, but has shape {matrix.shape}")
    if not np.isfinite(matrix.data).all():
        raise ModelError(f"{what} has entries that are not finite")
    gaps = abs(matrix - matrix.T).tocoo()
    for k in np.flatnonzero(gaps.data > _ASYMMETRY * np.abs(matrix.data).max(initial=0))[:1]:
        i, j = gaps.row[k], gaps.col[k]
        raise ModelError(
            f"{what} must be symmetric, but has {matrix[i, j]:g} at [{i}, {j}] and "
            f"{matrix[j, i]:g} at [{j}, {i}]"
        )
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    return matrix
