"""Wrappers that add input conversion, support checks and `jit` to every family's methods.

A family writes its formulas only for valid float arguments and for values inside the support. When
its class is defined, each method named in `GUARDS` is wrapped to handle all other cases.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import get_opaque_trace_state

from pmle.errors import ModelError
from pmle.numerics.arrays import PyTree
from pmle.numerics.settings import without_debug_checks

if TYPE_CHECKING:
    from pmle.dist.base import Distribution
    from pmle.dist.support import Mask, Numbers

Method = Callable[..., Any]
"""An unbound method of a family. Signatures and results differ from one method to the next."""

Use = tuple["Distribution", Array, object]
"""One call of `log_prob`: the distribution, the value, and JAX's trace state at the time."""

_uses: contextvars.ContextVar[list[Use] | None] = contextvars.ContextVar("uses", default=None)


@contextlib.contextmanager
def recording_uses() -> Iterator[list[Use]]:
    """Collect the (distribution, value, trace) of each `log_prob` call, to explain a failure."""
    uses: list[Use] = []
    token = _uses.set(uses)
    try:
        yield uses
    finally:
        _uses.reset(token)


def as_float(x: object) -> Array:
    """Convert to a JAX array of the caller's default float type."""
    dtype = jax.dtypes.canonicalize_dtype(float)
    if isinstance(x, Array) and x.dtype == dtype and not x.weak_type:
        return x
    return jnp.asarray(x, dtype)


def jit_if_builtin(*static: int) -> Callable[[Method], Method]:
    """Apply `jax.jit` to a function of a family, except when the family runs a user's code.

    A user's method may read a global variable, whose first value JAX's trace cache would keep.
    """

    def decorate(function: Method) -> Method:
        compiled = jax.jit(function, static_argnums=static)

        @functools.wraps(function)
        def call(family: Distribution, *arguments: object) -> PyTree:
            return (compiled if family._builtin else function)(family, *arguments)

        return call

    return decorate


def _outcome(family: Distribution, x: object) -> Array:
    # A text column stands for its codes only where the family's outcomes are levels.
    x = as_float(x.as_outcome(family) if hasattr(x, "as_outcome") else x)
    if x.ndim < family._support_ndim:
        raise ModelError(f"a value of {type(family).__name__} is a vector, not a single number")
    return x


def nan_unless(condition: Mask | bool, value: Array) -> Array:
    """Return the value where the condition holds, and NaN elsewhere, keeping its gradient."""
    return value + jnp.where(condition, 0.0, jnp.nan)


def _if_valid(family: Distribution, result: Array) -> Array:
    """Return NaN where a traced argument is out of range, so that an optimiser rejects the step."""
    return nan_unless(family._valid(), result)


@jit_if_builtin(1)
def _log_density(family: Distribution, method: Method, x: Array) -> Array:
    support = family.support
    if family._guards_itself:
        return _if_valid(family, method(family, x))
    inside, unknown = support.reaches(x), jnp.isnan(x)
    keep = inside
    if support.ndim:
        keep, unknown = inside[..., None], unknown.any(axis=-1)
    value = method(family, jnp.where(keep, x, jax.lax.stop_gradient(support.interior())))
    return _if_valid(family, jnp.where(inside, value, jnp.where(unknown, jnp.nan, -jnp.inf)))


def _density(family: Distribution, method: Method, x: object) -> Array:
    x = _outcome(family, x)
    if (uses := _uses.get()) is not None:
        uses.append((family, x, get_opaque_trace_state()))
    # The calls that a family makes to its components go to a separate list, which is discarded.
    with recording_uses():
        return _log_density(family._as_arrays(), method, x)


@jit_if_builtin(1, 2)
def _log_tail(
    family: Distribution, method: Method, side: int | None, x: Array
) -> Array | tuple[Array, Array]:
    if family._guards_itself:
        return jax.tree.map(lambda value: _if_valid(family, value), method(family, x))
    support = family.support
    x = jnp.floor(x) if support.discrete else x
    under = x < support.low if support.discrete else x <= support.low
    outside = under | ~(x < support.high)
    safe = jnp.where(outside, jax.lax.stop_gradient(support.interior()), x)
    ends = tuple(
        jnp.where(jnp.isnan(x), jnp.nan, jnp.where(under == upper, 0.0, -jnp.inf))
        for upper in (False, True)
    )
    return jax.tree.map(
        lambda end, value: _if_valid(family, jnp.where(outside, end, value)),
        ends if side is None else ends[side],
        method(family, safe),
    )


def _tail(
    family: Distribution, method: Method, x: object, *, side: int | None
) -> Array | tuple[Array, Array]:
    """Guard `log_cdf` (side 0), `log_sf` (side 1) or `_log_tails` (None, for both sides)."""
    return _log_tail(family._as_arrays(), method, side, _outcome(family, x))


@jit_if_builtin(1)
def _inverse_cdf(family: Distribution, method: Method, q: Array) -> Array:
    inner = (q > 0) & (q < 1)
    ends = jnp.where(q == 0, family.support.low, jnp.where(q == 1, family.support.high, jnp.nan))
    return _if_valid(family, jnp.where(inner, method(family, jnp.where(inner, q, 0.5)), ends))


def _quantile(family: Distribution, method: Method, q: Numbers) -> Array:
    return _inverse_cdf(family._as_arrays(), method, as_float(q))


@jit_if_builtin(1, 3)
def _draw(family: Distribution, method: Method, key: Array, shape: tuple[int, ...]) -> Array:
    return method(family, key, shape).astype(jnp.result_type(int if family.discrete else float))


def _sampler(
    family: Distribution, method: Method, key: Array, shape: int | tuple[int, ...] = ()
) -> Array:
    shape = (shape,) if isinstance(shape, int) else tuple(shape)
    return _draw(family._as_arrays(), method, key, shape)


def _summary(family: Distribution, method: Method, *, per_element: bool) -> Array:
    value = as_float(method(family._as_arrays()))
    return jnp.broadcast_to(value, family.batch_shape + (family.event_shape if per_element else ()))


def _on_arrays(family: Distribution, method: Method, *values: object) -> Array:
    return method(family._as_arrays(), *(_outcome(family, x) for x in values))


GUARDS: dict[str, Method] = {
    "log_prob": _density,
    "log_cdf": functools.partial(_tail, side=0),
    "log_sf": functools.partial(_tail, side=1),
    "_log_tails": functools.partial(_tail, side=None),
    "quantile": _quantile,
    "sample": _sampler,
    "mean": functools.partial(_summary, per_element=True),
    "variance": functools.partial(_summary, per_element=True),
    "mode": functools.partial(_summary, per_element=True),
    "entropy": functools.partial(_summary, per_element=False),
    "log_normalizer": functools.partial(_summary, per_element=False),
    "natural_params": _on_arrays,
    "sufficient_stats": _on_arrays,
    "log_base_measure": _on_arrays,
}


def guarded(name: str, method: Method) -> Method:
    """Wrap a method in the guard for its name. The wrapper's closure can be pickled."""

    @functools.wraps(method)
    def wrapper(self: Distribution, *arguments: object, **named: object) -> PyTree:
        return _call_guard(name, self, method, *arguments, **named)

    return wrapper


def _call_guard(name: str, /, *arguments: object, **named: object) -> PyTree:
    with without_debug_checks():
        result = GUARDS[name](*arguments, **named)
    # One more operation lets JAX's `debug_nans` still stop at a result that is NaN.
    debugging = jax.config.jax_debug_nans  # type: ignore[attr-defined]
    return jax.tree.map(lambda value: value * 1, result) if debugging else result
