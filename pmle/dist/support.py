"""Sets of values, for the support of a family and for the ranges of its arguments."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from types import ModuleType
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from pmle.numerics.arrays import EitherArray

Numbers = ArrayLike | Sequence["Numbers"]
"""A number, a nested list of numbers, or a NumPy or JAX array."""

Mask = EitherArray | np.bool_
"""The result of an elementwise test."""

# Probabilities may miss a sum of 1 by this much. That allows for float32 arithmetic, but is far
# less than a typing error.
_SUM_TOLERANCE_FLOAT64, _SUM_TOLERANCE_FLOAT32 = 1e-6, 1e-4
# A covariance may differ from its transpose by this much on the scale of a correlation, which
# allows for float32 arithmetic.
_SYMMETRY_TOLERANCE = 1e-5


def is_traced(*values: object) -> bool:
    """Whether any value is a JAX tracer, whose numbers are not known yet."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(values))


def _namespace(*values: object) -> ModuleType:
    return jnp if is_traced(*values) else np


def lesser(a: Numbers, b: Numbers) -> EitherArray:
    """Return the elementwise minimum of two bounds, in NumPy unless either is traced."""
    return _namespace(a, b).minimum(_namespace(a).asarray(a), _namespace(b).asarray(b))


def greater(a: Numbers, b: Numbers) -> EitherArray:
    """Return the elementwise maximum of two bounds, in NumPy unless either is traced."""
    return _namespace(a, b).maximum(_namespace(a).asarray(a), _namespace(b).asarray(b))


def _is_constant(bound: object, value: float) -> bool:
    return isinstance(bound, float) and bound == value


@dataclass(frozen=True, eq=False)
class Support:
    """A set of numbers between two bounds.

    Args:
        low: The lower bound, which may be an array.
        high: The upper bound, which may be an array.
        discrete: Whether the set holds only whole numbers.
        open: Whether the bounds themselves are excluded.

    Example:
        >>> Support(0, open=True).contains(np.array([0.0, 2.5]))
        array([False,  True])
    """

    low: Any = -math.inf
    high: Any = math.inf
    _: KW_ONLY
    discrete: bool = False
    open: bool = False

    ndim: ClassVar[int] = 0
    """How many trailing axes one value has."""

    def contains(self, x: Numbers) -> Mask:
        """Whether each value belongs to the set."""
        return self.reaches(x, ends=not self.open)

    def reaches(self, x: Numbers, *, ends: bool = True) -> Mask:
        """Like `contains`, but an open end counts, since a density has a limit there."""
        xp = _namespace(x, self.low, self.high)
        values = xp.asarray(x)
        inside = xp.isfinite(values)
        if not _is_constant(self.low, -math.inf):
            low = xp.asarray(self.low)
            inside = inside & (values >= low if ends else values > low)
        if not _is_constant(self.high, math.inf):
            high = xp.asarray(self.high)
            inside = inside & (values <= high if ends else values < high)
        return inside & (values == xp.floor(values)) if self.discrete else inside

    def interior(self) -> EitherArray:
        """Return a value well inside the set, to replace values that are outside or missing."""
        xp = _namespace(self.low, self.high)
        low, high = xp.asarray(self.low), xp.asarray(self.high)
        a, b = xp.where(xp.isfinite(low), low, 0), xp.where(xp.isfinite(high), high, 0)
        if self.discrete:
            return xp.where(xp.isfinite(low), a, b)
        above = xp.where(xp.isfinite(high), (a + b) / 2, a + 1 + abs(a))
        return xp.where(xp.isfinite(low), above, xp.where(xp.isfinite(high), b - 1 - abs(b), 0))

    def __str__(self) -> str:
        def end(bound: Any) -> str:
            return f"{float(bound):g}" if not is_traced(bound) and np.ndim(bound) == 0 else "..."

        low, high = end(self.low), end(self.high)
        kind = "whole numbers" if self.discrete else "numbers"
        if (low, high) == ("-inf", "inf"):
            return f"finite {kind}"
        left = "(" if self.open or low == "-inf" else "["
        right = ")" if self.open or high == "inf" else "]"
        return f"{kind} in {left}{low}, {high}{right}"


class Vectors(Support):
    """Vectors whose entries all lie in the range."""

    ndim = 1

    def reaches(self, x: Numbers, *, ends: bool = True) -> Mask:
        return super().reaches(x, ends=ends).all(axis=-1)

    def __str__(self) -> str:
        return f"vectors of {super().__str__()}"


class Simplex(Vectors):
    """Probability vectors."""

    def reaches(self, x: Numbers, *, ends: bool = True) -> Mask:
        values = _namespace(x).asarray(x)
        slack = _SUM_TOLERANCE_FLOAT64 if values.dtype == np.float64 else _SUM_TOLERANCE_FLOAT32
        return super().reaches(values, ends=ends) & (abs(values.sum(axis=-1) - 1) <= slack)

    def __str__(self) -> str:
        return f"{'positive' if self.open else 'non-negative'} numbers that sum to 1"


class Increasing(Vectors):
    """Vectors that never decrease."""

    def reaches(self, x: Numbers, *, ends: bool = True) -> Mask:
        values = _namespace(x).asarray(x)
        return super().reaches(values) & (values[..., 1:] >= values[..., :-1]).all(axis=-1)

    def __str__(self) -> str:
        return "finite numbers in increasing order"


class Covariances(Support):
    """Symmetric positive definite matrices."""

    ndim = 2

    def reaches(self, x: Numbers, *, ends: bool = True) -> Mask:
        xp = _namespace(x)
        cov = xp.asarray(x)
        if cov.shape[-1] != cov.shape[-2]:
            return np.False_
        sd = xp.sqrt(abs(xp.diagonal(cov, axis1=-2, axis2=-1)))
        scale = sd[..., :, None] * sd[..., None, :]
        asymmetry = abs(cov - xp.swapaxes(cov, -1, -2))
        symmetric = (asymmetry <= _SYMMETRY_TOLERANCE * scale).all(axis=(-2, -1))
        if xp is jnp or not (symmetric & (sd > 0).all(axis=-1)).all():
            # A traced matrix that is not definite turns to NaN in its Cholesky factor.
            return symmetric & (sd > 0).all(axis=-1)
        return np.linalg.eigvalsh(cov / scale)[..., 0] > 0

    def __str__(self) -> str:
        return "symmetric positive definite matrices"


class Extended(Support):
    """Numbers that may also be infinite, such as logits."""

    def reaches(self, x: Numbers, *, ends: bool = True) -> Mask:
        values = _namespace(x).asarray(x)
        return (values >= self.low) & (values <= self.high)

    def __str__(self) -> str:
        return "numbers" if _is_constant(self.high, math.inf) else "numbers below infinity"


class Logits(Vectors):
    """Unnormalised log-probabilities, of which some may be -inf."""

    def reaches(self, x: Numbers, *, ends: bool = True) -> Mask:
        xp = _namespace(x)
        return xp.isfinite(xp.asarray(x).max(axis=-1))

    def __str__(self) -> str:
        return "vectors whose largest entry is finite"


REAL = Support()
POSITIVE = Support(0.0, open=True)
NON_NEGATIVE = Support(0.0)
UNIT = Support(0.0, 1.0)
COUNTS = Support(0.0, discrete=True)
SIMPLEX = Simplex(0.0)
