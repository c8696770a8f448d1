"""`Normalized`: a density that is known only up to its constant."""

import math
from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient
from jax.typing import ArrayLike

from pmle.dist import generic
from pmle.dist.base import Distribution, Shape, Value, _rebuild, shape_of
from pmle.dist.bounded import check_ends
from pmle.dist.guards import as_float
from pmle.dist.support import Extended, Mask, Support, is_traced
from pmle.errors import ModelError, listing
from pmle.numerics.logspace import from_smaller, safe_log
from pmle.numerics.normalizing import shares
from pmle.numerics.normalizing.integrand import Integrand
from pmle.numerics.normalizing.mesh import Mesh, Outcome, default_panels, integrate, log_totals

_FEWEST_PANELS = 12

_FAILURES = {
    Outcome.UNDEFINED: (
        "log_f is NaN or infinite there, as the log of a negative number is, or a formula that "
        "overflows"
    ),
    Outcome.DIVERGENT: "its integral diverges, or converges too slowly to be computed",
    Outcome.INACCURATE: (
        "its integral is not accurate enough. If log_f has very many peaks or steps, raise "
        "panels=. If it varies only in the last digits of x, measure x from a nearer origin"
    ),
}
MISSED_PEAK = (
    "a much finer grid shows a narrow peak that the quadrature missed. Write the peak in terms of "
    "x - centre, or give it a component of its own in a Mixture"
)


class Normalized(Distribution):
    """The density that is proportional to exp(log_f(x)) from `low` to `high`.

    The constant comes from adaptive quadrature, which allows for narrow peaks, kinks, steps and
    integrable singularities. Where it cannot be trusted the result is NaN, or if the arguments are
    plain numbers, a `ModelError`.

    Args:
        log_f: A JAX function of one number. It may close over parameters and covariates. If those
            are arrays, it acts elementwise, and describes a batch of distributions.
        low: The lower bound, which may be -inf.
        high: The upper bound, which may be inf.
        panels: The most pieces to cut the range into. By default it is 64 or more, and grows with
            the number of places at which `log_f` may peak or step.

    Example:
        >>> round(float(Normalized(lambda x: 2 * jnp.log(x), 0.0, 1.0).mean()), 3)
        0.75
    """

    ranges = {"low": Extended(), "high": Extended()}
    _guards_itself = True
    low: Value
    high: Value
    _f: Integrand
    _mesh: Mesh

    def __init__(
        self,
        log_f: Callable[[Array], ArrayLike],
        low: Value,
        high: Value,
        *,
        panels: int | None = None,
    ) -> None:
        if not callable(log_f):
            raise ModelError(f"Normalized's log_f must be a function of x, not {log_f!r}")
        if panels is not None and not (isinstance(panels, int) and panels >= _FEWEST_PANELS):
            raise ModelError(f"panels must be a whole number from {_FEWEST_PANELS}, not {panels!r}")
        low, high = -math.inf if low is None else low, math.inf if high is None else high
        super().__init__(low=low, high=high)
        check_ends("Normalized", low, high)
        try:
            f = Integrand.of(log_f)
        except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
            raise ModelError(
                "Normalized's log_f must be JAX code: use jax.numpy in place of NumPy or math, and "
                "jnp.where in place of if"
            ) from error
        mesh = integrate(f, as_float(low), as_float(high), panels or default_panels(f))
        vars(self).update(_f=f, _mesh=mesh)
        self._check()

    def __repr__(self) -> str:
        return f"Normalized(log_f, low={self.low!r}, high={self.high!r})"

    def _check(self) -> None:
        if "_mesh" not in vars(self) or is_traced(self._mesh):
            return
        log_total = np.asarray(self._mesh.log_total)
        is_bad = ~np.isfinite(log_total)
        if not is_bad.any():
            accepted = np.sqrt(np.sqrt(np.finfo(log_total.dtype).eps))
            is_bad = np.asarray(self._mesh.densely(self._f)) > log_total + accepted
        for place in map(tuple, np.argwhere(np.atleast_1d(is_bad))[:1]):
            outcome, total, low, high = (
                np.broadcast_to(array, np.atleast_1d(log_total).shape)[place]
                for array in (self._mesh.outcome, log_total, self.low, self.high)
            )
            why = MISSED_PEAK if np.isfinite(total) else "log_f is -inf wherever it was tried"
            why = _FAILURES.get(Outcome(outcome), why) if low < high else "low must be below high"
            where = f" at [{listing(place)}]" if log_total.ndim else ""
            where += " in float32" * (log_total.dtype == np.float32)
            raise ModelError(
                f"log_f cannot be normalised from {low:.12g} to {high:.12g}{where}: {why}"
            )

    def _numeric(self) -> list[tuple[str, Value, Support]]:
        return [("low", self.low, Extended()), ("high", self.high, Extended())]

    def _with(self, **changes: object) -> Self:
        fields = vars(self) | changes
        return _rebuild(type(self), tuple(fields), fields.values())

    def _mapped(
        self,
        number: Callable[[Value, Support], Array],
        part: Callable[[Distribution], Distribution],
    ) -> Self:
        return self._with(**{name: number(end, allowed) for name, end, allowed in self._numeric()})

    def _as_arrays(self) -> Self:
        if self._f.graph.dtype != jnp.result_type(float):  # It was made in the other precision.
            again = type(self)(self._f.graph.source, self.low, self.high, panels=self._panels)
            return again._as_arrays()
        return super()._as_arrays()

    def _without_functions(self) -> Self:
        return self._as_arrays()._with(_f=None)

    @property
    def _panels(self) -> int:
        return len(self._mesh.half)

    @property
    def _builtin(self) -> bool:
        return False  # It runs the user's code.

    @property
    def _holds_function(self) -> bool:
        return True

    @property
    def batch_shape(self) -> Shape:
        own = self._mesh.outcome.shape if "_mesh" in vars(self) else ()
        return np.broadcast_shapes(shape_of(self.low), shape_of(self.high), own)

    @property
    def support(self) -> Support:
        return Support(self.low, self.high)

    def _valid(self) -> Mask:
        return jnp.isfinite(self._mesh.log_total)

    def log_normalizer(self) -> Array:
        """The log of the integral of exp(log_f)."""
        return self._mesh.log_total

    def log_prob(self, x: Value) -> Array:
        inside = self.support.reaches(x)
        value = self._f(jnp.where(inside, x, self._mesh.safe)) - self._mesh.log_total
        return jnp.where(inside, value, jnp.where(jnp.isnan(x), jnp.nan, -jnp.inf))

    def _log_tails(self, x: Value) -> tuple[Array, Array]:
        starts, stops = generic.stacked(self, -jnp.inf, x), generic.stacked(self, x, jnp.inf)
        return from_smaller(*shares.log_between(self._f, self._mesh, starts, stops))

    def log_prob_between(self, a: Value, b: Value) -> Array:
        family = self._as_arrays()
        value = shares.log_between(family._f, family._mesh, *generic.stacked(family, a, b))
        return jnp.where(family._valid(), jnp.minimum(value, 0.0), jnp.nan)

    def quantile(self, q: Value) -> Array:
        q = jnp.broadcast_to(q, jnp.broadcast_shapes(q.shape, self.batch_shape))
        upper = q > 0.5
        log_p = jnp.log(jnp.where(upper, 1 - q, q))
        x = shares.point(*stop_gradient((self._f, self._mesh, log_p)), upper)
        return generic.at_tail(self, log_p, upper, x)

    def expect(self, f: Callable[[Array], Array]) -> Array:
        family = self._as_arrays()
        batch = family.batch_shape
        shape = jax.eval_shape(lambda x: as_float(f(x)), jnp.zeros(batch)).shape

        # The parts above and below 0 of each element get panels of their own, and so each finds the
        # steps of f, and a tail that f makes too heavy.
        def part(element: Array, sign: Array) -> Integrand:
            def log_f(x: Array) -> Array:
                x = jnp.broadcast_to(x, batch)
                value = sign * as_float(f(x)).reshape(*batch, -1)[..., element]
                density = family._f(x)
                weighted = density + safe_log(jnp.where(value < 0, 0.0, value))
                return jnp.where(jnp.isfinite(density), weighted, -jnp.inf)

            return Integrand.of(log_f)

        count = math.prod(shape[len(batch) :])
        elements, signs = jnp.arange(2 * count) // 2, as_float(np.resize([1, -1], 2 * count))
        parts = jax.vmap(part)(elements, signs)
        room = max(family._panels, default_panels(parts))
        logs = log_totals(parts, family.low, family.high, room) - family._mesh.log_total
        above, below = jnp.exp(logs[::2]), jnp.exp(logs[1::2])
        return jnp.moveaxis(above - below, 0, -1).reshape(shape)

    def _conditioned(self, low: Array, high: Array) -> Self:
        """The same density on a part of its range."""
        low, high = jnp.maximum(low, self.low), jnp.minimum(high, self.high)
        return self._with(low=low, high=high, _mesh=integrate(self._f, low, high, self._panels))
