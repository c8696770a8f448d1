"""The base class of all families."""

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, Literal, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pmle.dist import generic
from pmle.dist.guards import GUARDS, as_float, guarded
from pmle.dist.support import REAL, Mask, Numbers, Support, is_traced
from pmle.errors import ModelError, suggestion
from pmle.numerics.logspace import log1m_exp

Value = Any
"""A number, a nested list of numbers, or a NumPy or JAX array.

It is untyped because the guards stand between a caller and a formula. A caller may pass any of
these, while the same argument or attribute is always a float JAX array inside the formula.
"""

FamilyT = TypeVar("FamilyT", bound="Distribution")

Shape = tuple[int, ...]


class derived:  # The name is in lower case because it is used like `property`.
    """An argument that was not given, computed from the one that was (`prob` from `logit`)."""

    def __init__(self, compute: Callable[[FamilyT], Array]) -> None:
        self._compute: Callable[..., Array] = compute
        self.__doc__ = compute.__doc__

    def __get__(self, instance: "Distribution | None", owner: type) -> Any:
        return self if instance is None else self._compute(instance._as_arrays())


def stack(*parts: Numbers) -> Array:
    """Broadcast the parts and stack them on a new last axis."""
    return jnp.stack(jnp.broadcast_arrays(*map(as_float, parts)), axis=-1)


def exactly_one(family: str, **given: Value) -> dict[str, Value]:
    """Return the one argument that is not None, and raise if there is not exactly one."""
    chosen = {name: value for name, value in given.items() if value is not None}
    if len(chosen) != 1:
        raise ModelError(f"{family} takes exactly one of {' and '.join(given)}")
    return chosen


def _rebuild(cls: type[FamilyT], names: tuple[str, ...], values: Iterable[object]) -> FamilyT:
    """Construct a family without checking its arguments, as unflattening a pytree requires."""
    family = object.__new__(cls)
    vars(family).update(zip(names, values, strict=True))
    return family


def _with_named_errors(init: Callable[..., None]) -> Callable[..., None]:
    """A constructor that answers a wrong keyword, such as Gamma's `rate`, with the right ones."""
    _, *known = inspect.signature(init).parameters.values()
    if any(each.kind is each.VAR_KEYWORD for each in known):
        return init
    names = [each.name for each in known]

    @functools.wraps(init)
    def checked(family: "Distribution", /, *values: Value, **named: Value) -> None:
        for wrong in (name for name in named if name not in names):
            hint = suggestion(wrong, names)
            raise TypeError(f"{type(family).__name__} has no argument {wrong!r}. {hint}")
        init(family, *values, **named)

    return checked


class Distribution:
    """A family of distributions: an immutable pytree whose arguments broadcast.

    A subclass takes the arguments in its `ranges`, by position or by name. To add a family, declare
    those ranges and its support, and write `log_prob` for values inside the support:

    >>> class Rayleigh(Distribution):
    ...     ranges = {"scale": Support(0, open=True)}
    ...     support = Support(0, open=True)
    ...     def log_prob(self, x):
    ...         return jnp.log(x / self.scale**2) - (x / self.scale) ** 2 / 2
    >>> float(Rayleigh(2.0).log_prob(-1.0))
    -inf

    With `log_cdf` or `log_sf` as well, the other methods follow numerically.
    """

    ranges: ClassVar[dict[str, Support | None]] = {}
    """Each argument's allowed values, in order. None marks an argument that is a distribution."""

    support: Any = REAL
    """The `Support`: the values that have positive density or mass."""

    _support_ndim: ClassVar[int] = 0
    """The number of axes of one value."""

    _guards_itself: ClassVar[bool] = False
    """Whether the methods handle values outside the support themselves, as composites do."""

    _outcomes: ClassVar[Literal["any", "ordered"] | None] = None
    """Whether text can stand for the outcomes: "any" levels, or only "ordered" ones."""

    def __init_subclass__(cls) -> None:
        for name in GUARDS.keys() & vars(cls).keys():
            setattr(cls, name, guarded(name, vars(cls)[name]))
        if "__init__" in vars(cls):
            cls.__init__ = _with_named_errors(cls.__init__)  # type: ignore[method-assign]
        jax.tree_util.register_pytree_node(
            cls,
            lambda family: (tuple(vars(family).values()), tuple(vars(family))),
            lambda names, values: _rebuild(cls, names, values),
        )

    def __init__(self, *values: Value, **named: Value) -> None:
        family = type(self).__name__
        given = dict(zip(self.ranges, values, strict=False)) | named
        if type(self).__init__ is Distribution.__init__ and (
            len(values) + len(named) != len(self.ranges) or given.keys() != self.ranges.keys()
        ):
            raise TypeError(f"{family} takes the arguments {', '.join(self.ranges)}")
        vars(self).update({name: given[name] for name in self.ranges if name in given})
        check_arguments(self)
        try:
            self.batch_shape  # noqa: B018
        except ValueError:
            shapes = ", ".join(f"{name} {shape_of(value)}" for name, value, _ in self._numeric())
            raise ModelError(f"{family}'s arguments do not broadcast: {shapes}") from None

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"{type(self).__name__} is immutable")

    def __repr__(self) -> str:
        arguments = ", ".join(
            f"{name}={value.item() if isinstance(value, np.generic) else value!r}"
            for name, value in vars(self).items()
        )
        return f"{type(self).__name__}({arguments})"

    def _numeric(self) -> list[tuple[str, Value, Support]]:
        """List the name, value and allowed range of each numeric argument that was given."""
        return [
            (name, value, allowed)
            for name, value in vars(self).items()
            if (allowed := self.ranges[name]) is not None and value is not None
        ]

    def _mapped(
        self,
        number: Callable[[Value, Support], Array],
        part: Callable[["Distribution"], "Distribution"],
    ) -> Self:
        """Return a copy with `number` applied to numeric arguments and `part` to components."""
        values = dict(vars(self))
        for name, value in values.items():
            if self.ranges[name] is None:
                values[name] = (
                    part(value) if isinstance(value, Distribution) else [*map(part, value)]
                )
        values.update({name: number(value, allowed) for name, value, allowed in self._numeric()})
        return _rebuild(type(self), tuple(values), values.values())

    @property
    def _builtin(self) -> bool:
        """Whether this family and all its components are pmle's own."""
        is_own = type(self).__module__.startswith("pmle.")
        return is_own and all(part._builtin for part in self._components())

    def _components(self) -> list["Distribution"]:
        """The arguments that are distributions."""
        values = [vars(self).get(name) for name, allowed in self.ranges.items() if allowed is None]
        listed = (value if isinstance(value, list | tuple) else [value] for value in values)
        return [part for parts in listed for part in parts if part is not None]

    @property
    def _holds_function(self) -> bool:
        """Whether a user's function is among its arguments, so that its batch cannot be sliced."""
        return any(part._holds_function for part in self._components())

    def _without_functions(self) -> Self:
        """A copy with arrays for arguments, and only what an error message needs of a function."""
        return self._mapped(lambda value, _: as_float(value), lambda p: p._without_functions())

    def _check(self) -> None:
        """Raise for any fault of plain arguments, other than one of their ranges."""

    def _inner_batch(self, shape: Shape) -> Shape:
        """Return the batch shape of the components when this family's is `shape`."""
        return shape

    def _as_arrays(self) -> Self:
        """A copy whose arguments are JAX float arrays."""
        return self._mapped(lambda value, _: as_float(value), lambda part: part._as_arrays())

    def _broadcast(self, shape: Shape) -> Self:
        """A copy in which every argument has the batch shape `shape`."""

        def widen(value: Value, allowed: Support) -> Array:
            value = as_float(value)
            return jnp.broadcast_to(value, shape + value.shape[value.ndim - allowed.ndim :])

        return self._mapped(widen, lambda part: part._broadcast(self._inner_batch(shape)))

    def _valid(self) -> Mask | bool:
        """Return a mask over the batch of where the arguments are in range."""
        valid: Mask | bool = True
        for _, value, allowed in self._numeric():
            valid = valid & allowed.contains(value)
        return valid

    @property
    def discrete(self) -> bool:
        """Whether the values are whole numbers."""
        return self.support.discrete

    @property
    def batch_shape(self) -> Shape:
        """The shape of the batch of distributions that the arguments describe."""
        shapes = [(shape_of(value), allowed.ndim) for _, value, allowed in self._numeric()]
        return np.broadcast_shapes(*(shape[: len(shape) - ndim] for shape, ndim in shapes))

    @property
    def event_shape(self) -> Shape:
        """The shape of one value."""
        return ()

    def _lacks(self, what: str) -> ModelError:
        return ModelError(f"{type(self).__name__} has no {what}")

    def _defines(self, method: str) -> bool:
        return getattr(type(self), method) is not getattr(Distribution, method)

    def log_prob(self, x: Value) -> Array:
        """The log density or mass at x: -inf outside the support, NaN at NaN."""
        raise self._lacks("log_prob")

    def _log_tails(self, x: Value) -> tuple[Array, Array]:
        """`log_cdf` and `log_sf` together. A family whose tails share their work defines this."""
        if not (self._defines("log_cdf") or self._defines("log_sf")):
            raise self._lacks("log_cdf or log_sf")
        cdf = self.log_cdf(x) if self._defines("log_cdf") else log1m_exp(self.log_sf(x))
        return cdf, self.log_sf(x) if self._defines("log_sf") else log1m_exp(cdf)

    def log_cdf(self, x: Value) -> Array:
        """log P(X <= x)."""
        return self._log_tails(x)[0]

    def log_sf(self, x: Value) -> Array:
        """log P(X > x)."""
        return self._log_tails(x)[1]

    def log_prob_between(self, a: Value, b: Value) -> Array:
        """log P(a <= X <= b). Either end may be infinite."""
        return generic.log_prob_between(self._as_arrays(), as_float(a), as_float(b))

    def quantile(self, q: Value) -> Array:
        """The smallest x with P(X <= x) >= q."""
        return _generic_quantile(self, q)

    def sample(self, key: Array, shape: Shape = ()) -> Array:
        """Draws of shape `shape + batch_shape + event_shape`."""
        return _generic_sample(self, key, shape)

    def expect(self, f: Callable[[Array], Array]) -> Array:
        """E[f(X)], by exact sum or adaptive quadrature; NaN if that does not converge.

        `f` is a JAX function of one draw, of shape `batch_shape`.
        """
        if self._support_ndim:
            raise self._lacks("expect: average f over sample() instead")
        return generic.expect(self, f)

    def mean(self) -> Array:
        """E[X]; infinite or NaN where it does not exist."""
        return self.expect(lambda x: x)

    def variance(self) -> Array:
        """Var[X], element by element for a vector."""
        mean = self.mean()
        return self.expect(lambda x: (x - mean) ** 2)

    def mode(self) -> Array:
        """A most probable value."""
        if not self.discrete or self._support_ndim:
            raise self._lacks("formula for its mode")
        return generic.mode(self)

    def entropy(self) -> Array:
        """-E[log p(X)], in nats."""
        return -self.expect(self.log_prob)


_generic_quantile = guarded("quantile", generic.quantile)
_generic_sample = guarded("sample", generic.sample)


def shape_of(value: Value) -> Shape:
    """Return the shape of an argument, which may be a list of tracers."""
    if isinstance(value, list | tuple):
        return (len(value), *(shape_of(value[0]) if value else ()))
    return np.shape(value)


def check_arguments(family: Distribution) -> None:
    """Raise a `ModelError` if an argument is out of range. Traced values cannot be checked."""
    for name, value, allowed in family._numeric():
        check_argument(f"{type(family).__name__}'s {name}", value, allowed)


def check_argument(what: str, value: Value, allowed: Support) -> None:
    """The same for one argument, which an error calls `what`."""
    if len(shape_of(value)) < allowed.ndim:
        raise ModelError(f"{what} needs {allowed.ndim} axes, but has shape {shape_of(value)}")
    if is_traced(value):
        return
    numbers = np.asarray(value)
    if numbers.dtype.kind not in "biuf":
        raise ModelError(f"{what} must be numeric, not {value!r}")
    fine = np.asarray(allowed.contains(numbers))
    if not fine.all():
        where = tuple(int(i) for i in np.argwhere(~fine)[0])
        place = f" at {list(where)}" if where else ""
        raise ModelError(f"{what} is {numbers[where]}{place}, but it takes {allowed}")
