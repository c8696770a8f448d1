"""What every family's methods get for free: float arguments, the support's edges, and `jit`.

A family writes its formulas for valid arguments and values inside the support. The wrappers
here, applied when the class is defined, supply everything else.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import get_opaque_trace_state

from pmle.errors import ModelError

Method = Callable[..., Any]

_uses: contextvars.ContextVar[list[tuple[Any, Any, Any]] | None] = contextvars.ContextVar(
    "uses", default=None
)


@contextlib.contextmanager
def recording_uses() -> Iterator[list[tuple[Any, Any, Any]]]:
    """Collect the (distribution, value, trace) of each `log_prob` call, to explain a failure."""
    uses: list[tuple[Any, Any, Any]] = []
    token = _uses.set(uses)
    try:
        yield uses
    finally:
        _uses.reset(token)


def as_float(x: Any) -> Array:
    """An array of the caller's default float type."""
    return jnp.asarray(x, dtype=jnp.result_type(float))


def _outcome(family: Any, x: Any) -> Array:
    # A text column stands for its codes only where the family's outcomes are levels.
    x = as_float(x.as_outcome(family) if hasattr(x, "as_outcome") else x)
    if x.ndim < family._support_ndim:
        raise ModelError(f"a value of {type(family).__name__} is a vector, not a single number")
    return x


def _if_valid(family: Any, result: Array) -> Array:
    """NaN where a traced argument is out of range, which makes an optimiser back off."""
    return result + jnp.where(family._valid(), 0.0, jnp.nan)


def _density(method: Method) -> Method:
    @jax.jit
    def log_prob(self: Any, x: Array) -> Array:
        support = self.support
        if self._guards_itself:
            return _if_valid(self, method(self, x))
        inside, unknown = support.reaches(x), jnp.isnan(x)
        keep = inside
        if support.ndim:
            keep, unknown = inside[..., None], unknown.any(axis=-1)
        value = method(self, jnp.where(keep, x, jax.lax.stop_gradient(support.interior())))
        return _if_valid(self, jnp.where(inside, value, jnp.where(unknown, jnp.nan, -jnp.inf)))

    @functools.wraps(method)
    def wrapper(self: Any, x: Any) -> Array:
        x = _outcome(self, x)
        if (uses := _uses.get()) is not None:
            uses.append((self, x, get_opaque_trace_state()))
        return log_prob(self._as_arrays(), x)

    return wrapper


def _tail(method: Method, sides: slice | int) -> Method:
    """The guard of `log_cdf`, `log_sf` or `_log_tails`: these `sides` of the pair (cdf, sf)."""

    @jax.jit
    def log_tail(self: Any, x: Array) -> Any:
        if self._guards_itself:
            return jax.tree.map(lambda value: _if_valid(self, value), method(self, x))
        support = self.support
        x = jnp.floor(x) if support.discrete else x
        under = x < support.low if support.discrete else x <= support.low
        outside = under | ~(x < support.high)
        safe = jnp.where(outside, jax.lax.stop_gradient(support.interior()), x)
        ends = tuple(
            jnp.where(jnp.isnan(x), jnp.nan, jnp.where(under == upper, 0.0, -jnp.inf))
            for upper in (False, True)
        )
        return jax.tree.map(
            lambda end, value: _if_valid(self, jnp.where(outside, end, value)),
            ends[sides],
            method(self, safe),
        )

    return functools.wraps(method)(lambda self, x: log_tail(self._as_arrays(), _outcome(self, x)))


def _quantile(method: Method) -> Method:
    @jax.jit
    def quantile(self: Any, q: Array) -> Array:
        inner = (q > 0) & (q < 1)
        ends = jnp.where(q == 0, self.support.low, jnp.where(q == 1, self.support.high, jnp.nan))
        return _if_valid(self, jnp.where(inner, method(self, jnp.where(inner, q, 0.5)), ends))

    return functools.wraps(method)(lambda self, q: quantile(self._as_arrays(), as_float(q)))


def _sampler(method: Method) -> Method:
    @functools.partial(jax.jit, static_argnums=2)
    def draw(self: Any, key: Array, shape: tuple[int, ...]) -> Array:
        values = method(self, key, shape)
        return values.astype(jnp.result_type(int if self.discrete else float))

    @functools.wraps(method)
    def wrapper(self: Any, key: Array, shape: int | tuple[int, ...] = ()) -> Array:
        return draw(self._as_arrays(), key, (shape,) if isinstance(shape, int) else tuple(shape))

    return wrapper


def _summary(method: Method, *, per_element: bool) -> Method:
    @functools.wraps(method)
    def wrapper(self: Any) -> Array:
        value = as_float(method(self._as_arrays()))
        shape = self.batch_shape + (self.event_shape if per_element else ())
        return jnp.broadcast_to(value, shape)

    return wrapper


def _on_arrays(method: Method) -> Method:
    return functools.wraps(method)(
        lambda self, *values: method(self._as_arrays(), *(_outcome(self, x) for x in values))
    )


GUARDS: dict[str, Callable[[Method], Method]] = {
    "log_prob": _density,
    "log_cdf": functools.partial(_tail, sides=0),
    "log_sf": functools.partial(_tail, sides=1),
    "_log_tails": functools.partial(_tail, sides=slice(2)),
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
