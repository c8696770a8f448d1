"""The interface through which the optimiser and the verdict see the loss."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from typing import Protocol, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pmle.numerics.arrays import EitherArray
from pmle.params.layout import Layout

TINY = 1e-300
"""This stands in for 0 in a divisor or a logarithm."""
LOSS_ROUNDING = 1e-14
"""The fraction of a loss that may be rounding error, since it is a sum of many float64 terms."""

Function = Callable[[Array], Array]
Derivatives = tuple[EitherArray, ...]
"""The loss, its gradient and, if a basis was given, the Hessian times that basis."""
Result = TypeVar("Result")


class Loss(Protocol):
    """What one step needs, whether it runs in NumPy or inside a compiled loop."""

    def derivatives(self, z: EitherArray, basis: EitherArray | None = None) -> Derivatives:
        """The loss, its gradient and, given a square basis, the Hessian times that basis."""

    def as_function(self) -> Function:
        """The loss as a function that JAX can differentiate once, for an optax line search."""

    def rounding(self) -> float:
        """Any error of the last loss that is known. It is not traced."""


class Objective(ABC):
    """A `Loss` that is called from Python with NumPy vectors, and that knows what it costs."""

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
    exact: bool = True
    """Whether its Hessians are exact, as opposed to finite differences."""

    def make_exact(self) -> None:
        """Give exact Hessians from now on."""
        return None

    def rounding(self) -> float:
        """Any error of the last loss that is known, and that nearby points would not show."""
        return 0.0

    def is_at_limit(self, z: np.ndarray) -> bool:
        """Whether the model's loops take nearly all the steps that they may, at this point."""
        return False

    @abstractmethod
    def derivatives(self, z: EitherArray, basis: EitherArray | None = None) -> Derivatives:
        """The loss, its gradient and, given a square basis, the Hessian times that basis."""

    @abstractmethod
    def hessian_times(self, z: np.ndarray, directions: np.ndarray) -> np.ndarray:
        """The Hessian times each of any number of columns."""

    @abstractmethod
    def compiled(self, function: Callable[..., Result], *static: Hashable) -> Callable[..., Result]:
        """`function(loss, *static, ...)` as a compiled program, where `loss` is a traced `Loss`."""

    @property
    def size(self) -> int:
        """How many free coordinates there are."""
        return self.layout.size

    def value_and_grad(self, z: np.ndarray) -> tuple[float, np.ndarray]:
        """The loss and its gradient. A loss that is NaN or -inf counts as +inf."""
        value, grad = self.derivatives(z)
        return (float(value) if math.isfinite(value) else np.inf), np.asarray(grad)

    def value(self, z: np.ndarray) -> float:
        """The loss. It is computed with the gradient, which saves compiling a second function."""
        return self.value_and_grad(z)[0]

    def is_finite(self, z: np.ndarray) -> bool:
        """Whether the loss and its gradient are finite at z, so that a climb can start there."""
        value, grad = self.value_and_grad(z)
        return value < np.inf and bool(np.isfinite(grad).all())

    def as_function(self) -> Function:
        """The loss for a line search that runs step by step, uncompiled."""
        cached = functools.lru_cache(2)(lambda z: self.derivatives(np.frombuffer(z)))
        return with_gradient(lambda z: cached(np.asarray(z).tobytes()))


def with_gradient(
    value_and_grad: Callable[[Array], Derivatives], value_only: Function | None = None
) -> Function:
    """A JAX function whose derivative comes from `value_and_grad` and not from autodiff."""

    @jax.custom_jvp
    def function(z: Array) -> Array:
        return jnp.asarray(value_and_grad(z)[0]) if value_only is None else value_only(z)

    @function.defjvp
    def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
        value, grad = value_and_grad(primals[0])
        return jnp.asarray(value), jnp.asarray(grad) @ tangents[0]

    return function


class _DividedLoss:
    """A `Loss` divided by a constant. Unlike `Divided`, it can be made inside compiled code."""

    def __init__(self, base: Loss, unit: float) -> None:
        self._base, self.unit = base, unit

    def derivatives(self, z: EitherArray, basis: EitherArray | None = None) -> Derivatives:
        with np.errstate(over="ignore"):
            return tuple(part / self.unit for part in self._base.derivatives(z, basis))

    def rounding(self) -> float:
        return self._base.rounding()

    def as_function(self) -> Function:
        function = self._base.as_function()
        return lambda z: function(z) / self.unit


def _call_divided(
    loss: Loss,
    function: Callable[..., Result],
    static: tuple[Hashable, ...],
    unit: float,
    *arguments: object,
) -> Result:
    return function(_DividedLoss(loss, unit), *static, *arguments)


class Divided(_DividedLoss, Objective):
    """Another objective divided by a constant, which may be negative."""

    _base: Objective

    def __init__(self, base: Objective, unit: float) -> None:
        super().__init__(base, unit)
        self.layout, self.cost, self.cheap_hessian = base.layout, base.cost, base.cheap_hessian
        self.traceable, self.on_host = base.traceable, base.on_host

    def hessian_times(self, z: np.ndarray, directions: np.ndarray) -> np.ndarray:
        return self._base.hessian_times(z, directions) / self.unit

    def is_at_limit(self, z: np.ndarray) -> bool:
        return self._base.is_at_limit(z)

    def compiled(self, function: Callable[..., Result], *static: Hashable) -> Callable[..., Result]:
        compiled = self._base.compiled(_call_divided, function, static)
        return functools.partial(compiled, np.float64(self.unit))
