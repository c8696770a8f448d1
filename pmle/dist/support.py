"""Sets of values: where a family lives, and what its arguments may be."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np


def is_traced(*values: Any) -> bool:
    """Whether any value is a JAX tracer, whose numbers are not known yet."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(values))


def _namespace(*values: Any) -> Any:
    return jnp if is_traced(*values) else np


def lesser(a: Any, b: Any) -> Any:
    """The elementwise minimum of two ends, which stays a known number if both are."""
    return _namespace(a, b).minimum(_namespace(a).asarray(a), _namespace(b).asarray(b))


def greater(a: Any, b: Any) -> Any:
    """The elementwise maximum of two ends, which stays a known number if both are."""
    return _namespace(a, b).maximum(_namespace(a).asarray(a), _namespace(b).asarray(b))


def _is(bound: Any, value: float) -> bool:
    return isinstance(bound, float) and bound == value


@dataclass(frozen=True, eq=False)
class Support:
    """The numbers from `low` to `high`: whole ones if `discrete`, without the ends if `open`.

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

    def contains(self, x: Any) -> Any:
        """Whether each value belongs to the set."""
        return self.reaches(x, ends=not self.open)

    def reaches(self, x: Any, *, ends: bool = True) -> Any:
        """Like `contains`, but an open end counts, since a density has a limit there."""
        xp = _namespace(x, self.low, self.high)
        x = xp.asarray(x)
        inside = xp.isfinite(x)
        if not _is(self.low, -math.inf):
            inside = inside & (x >= xp.asarray(self.low) if ends else x > xp.asarray(self.low))
        if not _is(self.high, math.inf):
            inside = inside & (x <= xp.asarray(self.high) if ends else x < xp.asarray(self.high))
        return inside & (x == xp.floor(x)) if self.discrete else inside

    def interior(self) -> Any:
        """Some value well inside, to stand in for values that are outside or missing."""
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

    def reaches(self, x: Any, *, ends: bool = True) -> Any:
        return super().reaches(x, ends=ends).all(axis=-1)

    def __str__(self) -> str:
        return f"vectors of {super().__str__()}"


class Simplex(Vectors):
    """Probability vectors."""

    def reaches(self, x: Any, *, ends: bool = True) -> Any:
        x = _namespace(x).asarray(x)
        # Wide enough for float32 arithmetic; a slip of the keyboard is far wider.
        slack = 1e-6 if x.dtype == np.float64 else 1e-4
        return super().reaches(x, ends=ends) & (abs(x.sum(axis=-1) - 1) <= slack)

    def __str__(self) -> str:
        return f"{'positive' if self.open else 'non-negative'} numbers that sum to 1"


class Increasing(Vectors):
    """Vectors that never decrease."""

    def reaches(self, x: Any, *, ends: bool = True) -> Any:
        x = _namespace(x).asarray(x)
        return super().reaches(x) & (x[..., 1:] >= x[..., :-1]).all(axis=-1)

    def __str__(self) -> str:
        return "finite numbers in increasing order"


class Covariances(Support):
    """Symmetric positive definite matrices."""

    ndim = 2

    def reaches(self, x: Any, *, ends: bool = True) -> Any:
        xp = _namespace(x)
        x = xp.asarray(x)
        if x.shape[-1] != x.shape[-2]:
            return np.False_
        sd = xp.sqrt(abs(xp.diagonal(x, axis1=-2, axis2=-1)))
        scale = sd[..., :, None] * sd[..., None, :]
        symmetric = (abs(x - xp.swapaxes(x, -1, -2)) <= 1e-5 * scale).all(axis=(-2, -1))
        if xp is jnp or not (symmetric & (sd > 0).all(axis=-1)).all():
            # A traced matrix that is not definite turns to NaN in its Cholesky factor.
            return symmetric & (sd > 0).all(axis=-1)
        return np.linalg.eigvalsh(x / scale)[..., 0] > 0

    def __str__(self) -> str:
        return "symmetric positive definite matrices"


class Extended(Support):
    """Numbers with their infinite ends, such as logits."""

    def reaches(self, x: Any, *, ends: bool = True) -> Any:
        x = _namespace(x).asarray(x)
        return (x >= self.low) & (x <= self.high)

    def __str__(self) -> str:
        return "numbers" if _is(self.high, math.inf) else "numbers below infinity"


class Logits(Vectors):
    """Unnormalised log-probabilities, of which some may be -inf."""

    def reaches(self, x: Any, *, ends: bool = True) -> Any:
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
