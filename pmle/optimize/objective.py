"""What the optimiser and the verdict know of the function that they work on."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pmle.numerics.arrays import EitherArray
from pmle.params.layout import Layout

TINY = 1e-300
"""Stands in for 0 in a divisor or a logarithm."""

Function = Callable[[Array], Array]


class Loss(Protocol):
    """What one step needs, be it on the host or inside a compiled loop."""

    def derivatives(self, z: EitherArray, basis: EitherArray | None = None) -> tuple[Any, ...]:
        """The loss, its gradient and, given a square basis, the Hessian times that basis."""

    def as_function(self) -> Function:
        """The loss as a function that JAX can differentiate once, for an optax line search."""


class Objective(ABC):
    """A `Loss` that is called from the host with NumPy vectors, and what it costs."""

    layout: Layout
    cost: int
    """How many numbers one evaluation reads."""
    traceable: bool
    """Whether it can be part of a compiled loop, by way of `compiled`."""
    on_host: bool
    """Whether Newton and BFGS steps are better taken in NumPy than in a compiled loop."""
    cheap_hessian: bool
    """Whether the Hessian costs so little that a gradient alone saves nothing."""
    unit: float = 1.0
    """How many nats of the user's objective make one of this loss."""

    @abstractmethod
    def derivatives(self, z: EitherArray, basis: EitherArray | None = None) -> tuple[Any, ...]:
        """The loss, its gradient and, given a square basis, the Hessian times that basis."""

    @abstractmethod
    def hessian_times(self, z: np.ndarray, directions: np.ndarray) -> np.ndarray:
        """The Hessian times each of any number of columns."""

    @abstractmethod
    def compiled(self, function: Callable[..., Any], *static: Hashable) -> Callable[..., Any]:
        """`function(loss, *static, ...)` as a compiled program, where `loss` is a traced `Loss`."""

    @property
    def size(self) -> int:
        """How many free coordinates there are."""
        return self.layout.size

    def slope(self, z: np.ndarray) -> tuple[float, np.ndarray]:
        """The loss and its gradient. A loss that is NaN or -inf counts as +inf."""
        value, grad = self.derivatives(z)
        return (float(value) if abs(value) < np.inf else np.inf), grad

    def value(self, z: np.ndarray) -> float:
        """The loss. It comes with the gradient, which saves compiling a function for it alone."""
        return self.slope(z)[0]

    def is_finite(self, z: np.ndarray) -> bool:
        """Whether the loss and its gradient are finite at z, so that a climb can start there."""
        value, grad = self.slope(z)
        return value < np.inf and bool(np.isfinite(grad).all())

    def as_function(self) -> Function:
        """The loss for a line search that runs step by step, uncompiled."""
        both = functools.lru_cache(2)(lambda z: self.derivatives(np.frombuffer(z)))
        return with_gradient(lambda z: both(np.asarray(z).tobytes()))


def with_gradient(both: Callable[[Any], Any], alone: Function | None = None) -> Function:
    """A function whose derivative comes from `both`, which gives its value and gradient."""

    @jax.custom_jvp
    def function(z: Array) -> Array:
        return jnp.asarray(both(z)[0]) if alone is None else alone(z)

    @function.defjvp
    def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
        value, grad = both(primals[0])
        return jnp.asarray(value), jnp.asarray(grad) @ tangents[0]

    return function


class _DividedLoss:
    def __init__(self, base: Loss, unit: float) -> None:
        self._base, self._unit = base, unit

    def derivatives(self, z: EitherArray, basis: EitherArray | None = None) -> tuple[Any, ...]:
        with np.errstate(over="ignore"):
            return tuple(part / self._unit for part in self._base.derivatives(z, basis))

    def as_function(self) -> Function:
        function = self._base.as_function()
        return lambda z: function(z) / self._unit


def _call_divided(
    loss: Loss, function: Callable[..., Any], static: tuple[Hashable, ...], unit: float, *rest: Any
) -> Any:
    return function(_DividedLoss(loss, unit), *static, *rest)


class Divided(_DividedLoss, Objective):
    """Another objective divided by a constant, which may be negative."""

    def __init__(self, base: Objective, unit: float) -> None:
        super().__init__(base, unit)
        self._objective, self.unit = base, unit
        self.layout, self.cost, self.cheap_hessian = base.layout, base.cost, base.cheap_hessian
        self.traceable, self.on_host = base.traceable, base.on_host

    def hessian_times(self, z: np.ndarray, directions: np.ndarray) -> np.ndarray:
        return self._objective.hessian_times(z, directions) / self.unit

    def compiled(self, function: Callable[..., Any], *static: Hashable) -> Callable[..., Any]:
        compiled = self._objective.compiled(_call_divided, function, static)
        return functools.partial(compiled, np.float64(self.unit))
