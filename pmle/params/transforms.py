"""Smooth one-to-one maps from free coordinates onto each kind of range.

`constrain` takes JAX or NumPy coordinates with any leading axes. It is analytic, so complex NumPy
input gives exact derivatives with nothing to compile. Values are flat, and `fixed` holds NaN
wherever an entry is free.
"""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np

from pmle.numerics.arrays import ArrayT, namespace
from pmle.numerics.logspace import log_sigmoid, log_softmax, sigmoid
from pmle.params.declarations import Declaration

EDGE = 800.0
"""A log or logit so large that exp(-EDGE) is exactly 0, which puts the value on its bound."""

# If the fixed entries of a simplex leave less probability than this, the rest is rounding error.
_NO_MASS = 1e-12
# Given values may have been rounded to float32. Probabilities may miss a sum of 1 by this much, and
# a matrix may miss symmetry by this relative amount.
_SUM_TOLERANCE = 1e-6
_SYMMETRY_TOLERANCE = 1e-6

# These are added to a diagonal, so that a singular matrix still has a Cholesky factor.
_RELATIVE_JITTER, _ABSOLUTE_JITTER = 1e-12, 1e-300
# A correlation matrix whose least eigenvalue is below this is singular up to rounding.
_MIN_EIGENVALUE = 1e-14
# A given correlation matrix counts as semidefinite if no eigenvalue is further than this below 0.
_EIGENVALUE_TOLERANCE = 1e-9
# This is added to standard deviations to avoid 0 / 0. Its square does not underflow.
_MIN_SD = 1e-150


def _scatter(z: ArrayT, places: np.ndarray, rest: np.ndarray) -> ArrayT:
    """Return `rest` with the entries at `places` taken from the last axis of z."""
    if len(places) == len(rest):
        return z
    xp = namespace(z)
    index = np.arange(len(rest)) + len(places)
    index[places] = np.arange(len(places))
    return xp.concatenate([z, xp.broadcast_to(rest, (*z.shape[:-1], len(rest)))], -1)[..., index]


def _softmax(logits: ArrayT) -> ArrayT:
    xp = namespace(logits)
    top = logits.real.max(axis=-1, keepdims=True)
    weights = xp.exp(logits - (top if xp is np else jax.lax.stop_gradient(top)))
    return weights / weights.sum(axis=-1, keepdims=True)


def _sigmoid(z: ArrayT) -> ArrayT:
    if isinstance(z, jax.Array):
        return sigmoid(z)
    small = np.exp(np.where(z.real < 0, z, -z))
    return np.where(z.real < 0, small, 1.0) / (1 + small)


class Transform:
    """The map for one declaration.

    `scalar_of` gives the entry that each coordinate mainly moves, and `is_log_scale` marks the
    coordinates that are logs or logits. `low` and `high` are each entry's bounds.
    """

    scalar_of: np.ndarray
    is_log_scale: np.ndarray
    rule: str

    def __init__(self, declaration: Declaration, shape: tuple[int, ...], fixed: np.ndarray) -> None:
        self.shape, self.fixed = shape, fixed.copy()
        self.low, self.high = (
            np.full(len(fixed), declaration.low),
            np.full(len(fixed), declaration.high),
        )

    def constrain(self, z: ArrayT) -> ArrayT:
        """Return the values at these coordinates."""
        raise NotImplementedError

    def unconstrain(self, values: ArrayT) -> ArrayT:
        """Return the coordinates of these values, which are not finite on or beyond a bound."""
        raise NotImplementedError

    def log_jacobian(self, z: jax.Array) -> jax.Array:
        """Return log |det| of the derivative of the entries `scalar_of` at one vector z."""
        raise NotImplementedError

    def allows(self, values: np.ndarray) -> bool:
        """Whether the entries that are not NaN are in range, edges included."""
        return not np.any((values < self.low) | (values > self.high) | np.isinf(values))

    def to_edge(self, z: np.ndarray, side: np.ndarray) -> np.ndarray:
        """Move the entries marked -1 or 1 exactly onto their lower or upper bound, if possible."""
        return z

    def from_edge(self, z: np.ndarray, limit: float) -> np.ndarray:
        """Bring the logs and logits within `limit` of 0."""
        return np.where(self.is_log_scale, np.clip(z, -limit, limit), z)


class Interval(Transform):
    """The identity, a log or a logit, according to whether no, one or both bounds are finite."""

    def __init__(self, declaration: Declaration, shape: tuple[int, ...], fixed: np.ndarray) -> None:
        super().__init__(declaration, shape, fixed)
        self.ends = low, high = declaration.low, declaration.high
        self.scalar_of = np.flatnonzero(np.isnan(fixed))
        self.is_log_scale = np.full(len(self.scalar_of), math.isfinite(low) or math.isfinite(high))
        self.rule = f"lie between {low:g} and {high:g}"

    def constrain(self, z: ArrayT) -> ArrayT:
        xp, (low, high) = namespace(z), self.ends
        if self.ends == (0.0, 1.0):
            z = _sigmoid(z)
        elif math.isfinite(low) and math.isfinite(high):
            width = high - low
            z = xp.where(z.real < 0, low + width * _sigmoid(z), high - width * _sigmoid(-z))
        elif math.isfinite(low):
            z = low + xp.exp(z)
        elif math.isfinite(high):
            z = high - xp.exp(-z)
        return _scatter(z, self.scalar_of, self.fixed)

    def unconstrain(self, values: ArrayT) -> ArrayT:
        return link(values, self.low, self.high)[self.scalar_of]

    def log_jacobian(self, z: jax.Array) -> jax.Array:
        low, high = self.ends
        if math.isfinite(low) and math.isfinite(high):
            return (math.log(high - low) + log_sigmoid(z) + log_sigmoid(-z)).sum()
        return (math.isfinite(low) - math.isfinite(high)) * z.sum()

    def to_edge(self, z: np.ndarray, side: np.ndarray) -> np.ndarray:
        return np.where(side[self.scalar_of] == 0, z, EDGE * side[self.scalar_of])


class Simplex(Transform):
    """A softmax over each row's free entries, which share what the fixed ones leave.

    The last free entry of each row is its anchor, whose logit is held at 0.
    """

    rule = "be probabilities that sum to 1 along the last axis"

    def __init__(self, declaration: Declaration, shape: tuple[int, ...], fixed: np.ndarray) -> None:
        super().__init__(declaration, shape, fixed)
        self.low[:], self.high[:] = 0.0, 1.0
        rows = self.fixed.reshape(-1, shape[-1])
        self.mass = 1 - np.nansum(rows, axis=1, keepdims=True)
        self.mass[self.mass < _NO_MASS] = 0.0
        settled = (np.isnan(rows).sum(axis=1, keepdims=True) == 1) | (self.mass == 0)
        rows[:] = np.where(np.isnan(rows) & settled, self.mass, rows)
        free = np.isnan(rows)
        self.anchors = np.arange(1, len(rows) + 1) * shape[-1] - 1 - free[:, ::-1].argmax(axis=1)
        self.mass[~free.any(axis=1)] = 0.0
        self.rest = np.full(rows.size, -np.inf)
        self.rest[self.anchors] = 0.0
        self.scalar_of = np.flatnonzero(free.ravel() & (self.rest != 0))
        self.is_log_scale = np.ones(len(self.scalar_of), bool)

    def constrain(self, z: ArrayT) -> ArrayT:
        xp, rows = namespace(z), len(self.mass)
        lead: tuple[int, ...] = z.shape[:-1]
        if np.isnan(self.fixed).all():
            logits = z.reshape((*lead, rows, self.shape[-1] - 1))
            probs = _softmax(xp.concatenate([logits, xp.zeros((*lead, rows, 1))], axis=-1))
            return probs.reshape((*lead, len(self.fixed)))
        logits = _scatter(z, self.scalar_of, self.rest).reshape((*lead, rows, self.shape[-1]))
        shares = self.mass * _softmax(logits)
        return np.nan_to_num(self.fixed) + shares.reshape((*lead, len(self.fixed)))

    def unconstrain(self, values: ArrayT) -> ArrayT:
        with np.errstate(divide="ignore"):
            return self._anchored(namespace(values).log(values))

    def log_jacobian(self, z: jax.Array) -> jax.Array:
        logits = _scatter(z, self.scalar_of, self.rest).reshape(-1, self.shape[-1])
        log_masses = np.log(self.mass[self.scalar_of // self.shape[-1]])
        return log_masses.sum() + log_softmax(logits).ravel()[np.isnan(self.fixed)].sum()

    def allows(self, values: np.ndarray) -> bool:
        rows = values.reshape(-1, self.shape[-1])
        excess = np.nansum(rows, axis=1) - 1
        fits = (excess < _SUM_TOLERANCE) & (np.isnan(rows).any(axis=1) | (excess > -_SUM_TOLERANCE))
        return super().allows(values) and bool(fits.all())

    def _logits(self, z: np.ndarray) -> np.ndarray:
        logits = _scatter(z, self.scalar_of, self.rest).reshape(-1, self.shape[-1])
        return (logits - logits.max(axis=1, keepdims=True)).ravel()

    def _anchored(self, logits: ArrayT) -> ArrayT:
        return logits[self.scalar_of] - logits[self.anchors[self.scalar_of // self.shape[-1]]]

    def to_edge(self, z: np.ndarray, side: np.ndarray) -> np.ndarray:
        return self._anchored(np.where(side < 0, -EDGE, self._logits(z)))

    def from_edge(self, z: np.ndarray, limit: float) -> np.ndarray:
        return self._anchored(np.maximum(self._logits(z), -limit))


class Ordered(Transform):
    """A first value followed by log gaps. Between two fixed entries, a softmax divides the gap."""

    rule = "increase along the last axis"

    def __init__(self, declaration: Declaration, shape: tuple[int, ...], fixed: np.ndarray) -> None:
        super().__init__(declaration, shape, fixed)
        self.scalar_of = np.flatnonzero(np.isnan(fixed))
        self.is_log_scale = np.ones(len(self.scalar_of), bool)
        self.runs: list[tuple[slice, float, float]] = []
        start = 0
        for row in fixed.reshape(-1, shape[-1]):
            marks = [-1, *np.flatnonzero(~np.isnan(row)), len(row)]
            padded = np.append(row, np.nan)
            for left, right in itertools.pairwise(marks):
                if right - left > 1:
                    run = slice(start, start + right - left - 1)
                    self.runs.append((run, padded[left], padded[right]))
                    self.is_log_scale[start], start = right - left <= len(row), run.stop

    def constrain(self, z: ArrayT) -> ArrayT:
        xp, pieces = namespace(z), [z[..., :0]]
        for run, left, right in self.runs:
            coords = z[..., run]
            if np.isnan(left) and np.isnan(right):
                increments = xp.concatenate([coords[..., :1], xp.exp(coords[..., 1:])], -1)
                pieces.append(increments.cumsum(-1))
            elif np.isnan(right):
                pieces.append(left + xp.exp(coords).cumsum(-1))
            elif np.isnan(left):
                pieces.append(right - xp.exp(coords[..., ::-1]).cumsum(-1)[..., ::-1])
            else:
                shares = _softmax(xp.concatenate([coords, xp.zeros_like(coords[..., :1])], -1))
                pieces.append(left + (right - left) * shares[..., :-1].cumsum(-1))
        return _scatter(xp.concatenate(pieces, -1), self.scalar_of, self.fixed)

    def unconstrain(self, values: ArrayT) -> ArrayT:
        xp, free = namespace(values), values[self.scalar_of]
        pieces = [free[:0]]
        for run, left, right in self.runs:
            gaps = xp.log(xp.diff(free[run], prepend=left, append=right))
            if np.isnan(left):
                pieces += [free[run][:1], gaps[1:-1]] if np.isnan(right) else [gaps[1:]]
            else:
                pieces.append(gaps[:-1] - (0 if np.isnan(right) else gaps[-1]))
        return xp.concatenate(pieces)

    def log_jacobian(self, z: jax.Array) -> jax.Array:
        total = jnp.zeros(())
        for run, left, right in self.runs:
            if np.isnan(right - left):
                total += z[run][self.is_log_scale[run]].sum()
            else:
                log_shares = log_softmax(jnp.append(z[run], 0.0))
                total += len(z[run]) * np.log(right - left) + log_shares.sum()
        return total

    def allows(self, values: np.ndarray) -> bool:
        rows = values.reshape(-1, self.shape[-1])
        return super().allows(values) and not np.any(rows < np.fmax.accumulate(rows, axis=1))


class Matrix(Transform):
    """Log standard deviations, and correlations from a Cholesky factor with rows of length 1.

    A fixed entry off the diagonal is not a coordinate of that factor. The correlations are then
    free one by one, and a matrix that is not positive definite is NaN.
    """

    def __init__(self, declaration: Declaration, shape: tuple[int, ...], fixed: np.ndarray) -> None:
        super().__init__(declaration, shape, fixed)
        rows, columns = np.indices(shape)[-2:].reshape(2, -1)
        self.diagonal = rows == columns
        self.rule = f"be a positive definite {declaration.kind} matrix"
        self.fixed = np.fmax(fixed, self._transposed(fixed))
        if declaration.kind == "correlation":
            self.low[:], self.high[:] = np.where(self.diagonal, 1.0, -1.0), 1.0
            self.fixed[self.diagonal] = 1.0
        else:
            self.low[self.diagonal] = 0.0
        self.scalar_of = np.flatnonzero(np.isnan(self.fixed) & (rows >= columns))
        self.is_log_scale = np.ones(len(self.scalar_of), bool)
        self.pinned = (~np.isnan(self.fixed) & ~self.diagonal).reshape(shape)

    def _transposed(self, values: np.ndarray) -> np.ndarray:
        return values.reshape(self.shape).swapaxes(-1, -2).ravel()

    def constrain(self, z: ArrayT) -> ArrayT:
        xp, eye = namespace(z), np.eye(self.shape[-1])
        lead: tuple[int, ...] = z.shape[:-1]
        fixed = self.fixed.reshape(self.shape)
        free = _scatter(z, self.scalar_of, np.zeros(fixed.size)).reshape(lead + self.shape)
        known = np.sqrt(np.abs(np.diagonal(fixed, axis1=-2, axis2=-1)))
        sd = xp.where(np.isnan(known), xp.exp(xp.diagonal(free, axis1=-2, axis2=-1)), known)
        lower = xp.where(eye == 1, 0.0, free)
        if self.pinned.any():
            corr = xp.tanh(lower + lower.swapaxes(-1, -2)) + eye
        else:
            root = xp.sinh(lower) + eye
            root = root / xp.sqrt((root * root).sum(axis=-1, keepdims=True))
            corr = xp.where(eye == 1, 1.0, (root[..., :, None, :] * root[..., None, :, :]).sum(-1))
        matrix = xp.where(np.isnan(fixed), corr * (sd[..., :, None] * sd[..., None, :]), fixed)
        if self.pinned.any() and xp is jnp:
            # The Cholesky factor is NaN unless the matrix is positive definite, and 0 * NaN is NaN.
            padded = matrix * (1 + _RELATIVE_JITTER * eye) + _ABSOLUTE_JITTER * eye
            matrix = matrix + 0 * jnp.linalg.cholesky(jax.lax.stop_gradient(padded))[..., -1:, -1:]
        return matrix.reshape((*lead, fixed.size))

    def unconstrain(self, values: ArrayT) -> ArrayT:
        xp, matrix = namespace(values), values.reshape(self.shape)
        sd = xp.sqrt(xp.diagonal(matrix, axis1=-2, axis2=-1))
        corr = matrix / (sd[..., :, None] * sd[..., None, :])
        if self.pinned.any():
            lower = xp.arctanh(corr - np.eye(self.shape[-1]) * corr)
        elif xp is jnp or (
            np.isfinite(corr).all() and np.linalg.eigvalsh(corr).min() > _MIN_EIGENVALUE
        ):
            root = xp.linalg.cholesky(corr)  # JAX gives NaN where NumPy would raise.
            lower = xp.arcsinh(root / xp.diagonal(root, axis1=-2, axis2=-1)[..., None])
        else:
            lower = np.full(self.shape, np.nan)
        entries = xp.where(np.eye(self.shape[-1]) == 1, xp.log(sd)[..., None], lower)
        return entries.ravel()[self.scalar_of]

    def log_jacobian(self, z: jax.Array) -> jax.Array:
        fixed, eye = self.fixed.reshape(self.shape), np.eye(self.shape[-1])
        free = _scatter(z, self.scalar_of, np.zeros(fixed.size)).reshape(self.shape)
        variances = np.diagonal(fixed, axis1=-2, axis2=-1)
        with np.errstate(divide="ignore"):
            known = np.log(variances) / 2
        log_sd = jnp.where(np.isnan(variances), jnp.diagonal(free, axis1=-2, axis2=-1), known)
        # An entry is a correlation times two sds, and a variance has the slope 2 sd².
        scales = log_sd[..., :, None] + log_sd[..., None, :] + math.log(2) * eye
        lower = jnp.where(eye == 1, 0.0, free)
        log_cosh = jnp.logaddexp(lower, -lower) - math.log(2)
        if self.pinned.any():
            return (scales - 2 * log_cosh).ravel()[self.scalar_of].sum()
        # Each row of the factor is divided by its length, which enters with the power -(dim + 1).
        log_lengths = jnp.log1p((jnp.sinh(lower) ** 2).sum(axis=-1)) / 2
        return (scales + log_cosh).ravel()[self.scalar_of].sum() - (
            len(eye) + 1
        ) * log_lengths.sum()

    def allows(self, values: np.ndarray) -> bool:
        mirror = self._transposed(values)
        slack = _SYMMETRY_TOLERANCE * np.abs(values)
        if not super().allows(values) or np.any(np.abs(values - mirror) > slack):
            return False
        matrix = values.reshape(self.shape)
        whole = matrix[~np.isnan(matrix).any(axis=(-2, -1))]
        sd = np.sqrt(np.diagonal(whole, axis1=-2, axis2=-1)) + _MIN_SD
        eigenvalues = np.linalg.eigvalsh(whole / (sd[..., None] * sd[..., None, :]))
        return bool(np.all(eigenvalues > -_EIGENVALUE_TOLERANCE))


def link(values: ArrayT, low: np.ndarray, high: np.ndarray) -> ArrayT:
    """Map each value onto the real line, by the identity, a log or a logit."""
    xp = namespace(values)
    with np.errstate(all="ignore"):
        above = xp.where(np.isfinite(low), xp.log(values - low), 0.0)
        below = xp.where(np.isfinite(high), xp.log(high - values), 0.0)
        return xp.where(np.isfinite(low) | np.isfinite(high), above - below, values)


def link_slope(values: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """The derivative of `link`."""
    with np.errstate(all="ignore"):
        bounded = np.isfinite(low) | np.isfinite(high)
        return np.where(bounded, 1 / (values - low) + 1 / (high - values), 1.0)


def unlink(z: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """The inverse of `link`."""
    with np.errstate(all="ignore"):
        above = np.where(np.isfinite(high), low + (high - low) * _sigmoid(z), low + np.exp(z))
        return np.where(np.isfinite(low), above, np.where(np.isfinite(high), high - np.exp(-z), z))


TRANSFORMS: dict[str, type[Transform]] = {
    "interval": Interval,
    "simplex": Simplex,
    "ordered": Ordered,
    "covariance": Matrix,
    "correlation": Matrix,
}
