"""Finite mixtures and zero-inflated families."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pmle.dist import generic
from pmle.dist.base import Distribution, Shape, Value, shape_of, stack
from pmle.dist.guards import as_float
from pmle.dist.support import SIMPLEX, UNIT, Numbers, Support, Vectors, greater, lesser
from pmle.errors import ModelError
from pmle.numerics.logspace import from_smaller, log_mix, log_mix_two, safe_log


def require_family(what: str, value: object, *, scalar: bool = False) -> None:
    """Raise a `ModelError` unless the value is a pmle distribution, and a scalar one if asked."""
    if not isinstance(value, Distribution):
        raise ModelError(f"{what} must be a pmle distribution, not {type(value).__name__}")
    if scalar and value._support_ndim:
        raise ModelError(f"{what} must be a distribution of single numbers")


def require_sliceable(what: str, family: Distribution, remedy: str) -> None:
    """Raise a `ModelError` unless the members of a family's batch can be taken one by one."""
    if family._holds_function:
        raise ModelError(f"{what} cannot be a batch of Normalized distributions: {remedy}")


class Mixture(Distribution):
    """A draw from one of several components, which is picked at random.

    Args:
        weights: The components' probabilities, which sum to 1 along the last axis.
        components: A list of distributions, or one distribution whose last batch axis runs over the
            components.

    Example:
        >>> from pmle.dist import Normal
        >>> float(Mixture([0.5, 0.5], Normal([0.0, 4.0], 1.0)).mean())
        2.0
    """

    ranges = {"weights": SIMPLEX, "components": None}
    _guards_itself = True
    weights: Value
    components: Any

    def __init__(self, weights: Value, components: Distribution | Sequence[Distribution]) -> None:
        listed = isinstance(components, Sequence)
        parts = list(components) if isinstance(components, Sequence) else [components]
        for part in parts:
            require_family("a Mixture's component", part)
        if not listed:
            require_sliceable("a Mixture's components", parts[0], "give a list of them")
        if len({(part.discrete, part.event_shape) for part in parts}) != 1:
            raise ModelError(
                "a Mixture's components must have one shape, and be all discrete or all continuous"
            )
        super().__init__(weights=weights, components=components)
        count = (len(parts),) if listed else parts[0].batch_shape[-1:]
        if count != shape_of(weights)[-1:]:
            raise ModelError(
                f"a Mixture has {shape_of(weights)[-1]} weights, but {(*count, 1)[0]} components"
            )

    @property
    def _listed(self) -> bool:
        return not isinstance(self.components, Distribution)

    @property
    def _parts(self) -> list[Distribution]:
        return list(self.components) if self._listed else [self.components]

    @property
    def _support_ndim(self) -> int:  # type: ignore[override]
        return self._parts[0]._support_ndim

    @property
    def _outcomes(self) -> str | None:  # type: ignore[override]
        return self._parts[0]._outcomes

    @property
    def event_shape(self) -> Shape:
        return self._parts[0].event_shape

    @property
    def batch_shape(self) -> Shape:
        shapes = [
            part.batch_shape if self._listed else part.batch_shape[:-1] for part in self._parts
        ]
        return np.broadcast_shapes(shape_of(self.weights)[:-1], *shapes)

    @property
    def support(self) -> Support:
        supports = [part.support for part in self._parts]

        def extreme(
            ends: list[Numbers],
            builtin: Callable[..., float],
            reduce: Callable[[Array, int], Array],
        ) -> Array | float:
            if all(isinstance(end, int | float) for end in ends):
                return builtin(ends)
            return reduce(stack(*ends) if self._listed else jnp.atleast_1d(as_float(ends[0])), -1)

        return (Vectors if self._support_ndim else Support)(
            extreme([support.low for support in supports], min, jnp.min),
            extreme([support.high for support in supports], max, jnp.max),
            discrete=supports[0].discrete,
            open=all(support.open for support in supports),
        )

    def _inner_batch(self, shape: Shape) -> Shape:
        return shape if self._listed else (*shape, shape_of(self.weights)[-1])

    def _each(self, method: Callable[..., Array], *values: Array) -> Array:
        """`method(component, *values)`, with the components on the last axis."""
        if self._listed:
            return stack(*(method(part, *values) for part in self.components))
        return method(
            self.components, *(jnp.expand_dims(x, -1 - self._support_ndim) for x in values)
        )

    def _moments(self, method: str) -> Array:
        """A summary of each component, with the components on the last axis."""
        each = self._each(lambda part: getattr(part, method)())
        return each if self._listed else jnp.moveaxis(each, -1 - self._support_ndim, -1)

    def _average(self, values: Array) -> Array:
        weights = jnp.expand_dims(self.weights, tuple(range(-1 - self._support_ndim, -1)))
        return (weights * jnp.where((weights == 0) & ~jnp.isfinite(values), 0.0, values)).sum(-1)

    def log_prob(self, x: Value) -> Array:
        return log_mix(self.weights, self._each(lambda part, v: part.log_prob(v), x))

    def _log_prob_partial(self, x: Array, seen: Array) -> Array:
        """The marginal log density of the elements of x that are `seen`."""
        if not all(hasattr(part, "_log_prob_partial") for part in self._parts):
            raise self._lacks("marginal over some of its elements")
        family = self._as_arrays()
        return log_mix(
            family.weights, family._each(lambda part, *v: part._log_prob_partial(*v), x, seen)
        )

    def _log_tails(self, x: Value) -> tuple[Array, Array]:
        x = jnp.broadcast_to(x, jnp.broadcast_shapes(x.shape, self.batch_shape))
        each = self._each(lambda part, v: jnp.stack(part._log_tails(v)), x)
        return from_smaller(*log_mix(self.weights, each))

    def log_prob_between(self, a: Value, b: Value) -> Array:
        family = self._as_arrays()
        each = family._each(
            lambda part, *ends: part.log_prob_between(*ends), as_float(a), as_float(b)
        )
        return log_mix(family.weights, each)

    def _component(self, k: int) -> Distribution:
        """Component k, with the mixture's own batch."""
        if self._listed:
            return self.components[k]._broadcast(self.batch_shape)
        wide = self.components._broadcast((*self.batch_shape, self.weights.shape[-1]))
        return jax.tree.map(lambda value: jnp.take(value, k, axis=len(self.batch_shape)), wide)

    def sample(self, key: Array, shape: Shape = ()) -> Array:
        keys = jax.random.split(key, self.weights.shape[-1] + 1)
        chosen = jax.random.categorical(
            keys[0], safe_log(self.weights), shape=shape + self.batch_shape
        )
        chosen = chosen.reshape(chosen.shape + (1,) * self._support_ndim)
        if self._listed:
            draws = stack(
                *(self._component(k).sample(subkey, shape) for k, subkey in enumerate(keys[1:]))
            )
        else:
            wide = self.components._broadcast((*self.batch_shape, len(keys) - 1))
            draws = jnp.moveaxis(wide.sample(keys[1], shape), -1 - self._support_ndim, -1)
        return jnp.take_along_axis(draws, chosen[..., None], axis=-1)[..., 0]

    def mean(self) -> Array:
        return self._average(self._moments("mean"))

    def variance(self) -> Array:
        gaps = self._moments("mean") - self.mean()[..., None]
        return self._average(self._moments("variance") + gaps**2)

    def expect(self, f: Callable[[Array], Array]) -> Array:
        family = self._as_arrays()
        parts = [
            generic.weighted(family.weights[..., k], family._component(k).expect(f))
            for k in range(family.weights.shape[-1])
        ]
        return functools.reduce(jnp.add, parts)


class ZeroInflated(Distribution):
    """A mixture of a point mass at 0 and another distribution.

    With a continuous base, `log_prob(0)` is the log of the mass at 0.

    Args:
        prob: The probability of the point mass.
        base: The scalar distribution that is drawn from otherwise.

    Example:
        >>> from pmle.dist import Poisson
        >>> round(float(ZeroInflated(0.25, Poisson(4.0)).mean()), 3)
        3.0
    """

    ranges = {"prob": UNIT, "base": None}
    _guards_itself = True
    prob: Value
    base: Distribution

    def __init__(self, prob: Value, base: Distribution) -> None:
        require_family("ZeroInflated's base", base, scalar=True)
        super().__init__(prob=prob, base=base)

    @property
    def batch_shape(self) -> Shape:
        return np.broadcast_shapes(shape_of(self.prob), self.base.batch_shape)

    @property
    def support(self) -> Support:
        base = self.base.support
        return Support(lesser(base.low, 0), greater(base.high, 0), discrete=base.discrete)

    def _weights(self) -> Array:
        return stack(self.prob, 1 - self.prob)

    def _with_atom(self, below: Array, tails: tuple[Array, Array]) -> tuple[Array, Array]:
        """The base's two tails, with the mass at 0 added to the lower one where 0 is `below`."""
        atom = jnp.where(generic.stacked(self, below, ~below) == 1, 0.0, -jnp.inf)
        return from_smaller(*log_mix_two(self.prob, atom, generic.stacked(self, *tails)))

    def log_prob(self, x: Value) -> Array:
        if self.discrete:
            base = self.base.log_prob(x)
        else:
            inner = jax.lax.stop_gradient(self.base.support.interior())
            base = jnp.where(x == 0, -jnp.inf, self.base.log_prob(jnp.where(x == 0, inner, x)))
        return log_mix_two(self.prob, jnp.where(x == 0, 0.0, -jnp.inf), base)

    def _log_tails(self, x: Value) -> tuple[Array, Array]:
        return self._with_atom(x >= 0, self.base._log_tails(x))

    def _log_below(self, x: Array) -> tuple[Array, Array]:
        return self._with_atom(x > 0, generic.log_below(self.base, x))

    def sample(self, key: Array, shape: Shape = ()) -> Array:
        first, second = jax.random.split(key)
        zero = jax.random.bernoulli(first, self.prob, shape + self.batch_shape)
        return jnp.where(zero, 0, self.base._broadcast(self.batch_shape).sample(second, shape))

    def mean(self) -> Array:
        return (1 - self.prob) * self.base.mean()

    def variance(self) -> Array:
        return (1 - self.prob) * (self.base.variance() + self.prob * self.base.mean() ** 2)

    def expect(self, f: Callable[[Array], Array]) -> Array:
        if self.discrete:
            return generic.expect(self, f)
        prob = as_float(self.prob)
        rest = self.base._broadcast(self.batch_shape).expect(f)
        at_zero = as_float(f(jnp.zeros(self.batch_shape)))
        return generic.weighted(prob, at_zero) + generic.weighted(1 - prob, rest)
