"""The facts that pmle needs about a distribution, whether it is from `pmle.dist` or elsewhere.

A distribution from another library is any object with a `log_prob` method. Its support and shape
are read from attributes with NumPyro's names, if it has them. This module is also the one place
where the rest of pmle reads a `Distribution`'s private attributes.
"""

import math
from collections.abc import Callable
from typing import Literal, Protocol, TypeVar, cast

import jax.numpy as jnp
import numpy as np
from jax import Array

from pmle.dist.base import Distribution, Value
from pmle.dist.hidden_markov import HiddenMarkov
from pmle.dist.mixtures import Mixture
from pmle.dist.restricted import Truncated
from pmle.dist.support import is_traced
from pmle.errors import ModelError
from pmle.numerics.arrays import EitherArray
from pmle.numerics.chains import LONG_STEPS

FamilyT = TypeVar("FamilyT", bound=Distribution)


class HasLogProb(Protocol):
    """The least that a distribution from another library must offer."""

    def log_prob(self, value: Array, /) -> EitherArray:
        """The log-density or log-probability of a value."""


def is_discrete(family: object) -> bool:
    """Whether its values are whole numbers."""
    if isinstance(family, Distribution):
        return family.discrete
    return bool(getattr(getattr(family, "support", None), "is_discrete", False))


def event_ndim(family: object) -> int:
    """How many axes one value has. For pmle's own families, their class may stand in."""
    if isinstance(family, Distribution) or (
        isinstance(family, type) and issubclass(family, Distribution)
    ):
        return family._support_ndim
    return len(getattr(family, "event_shape", ()))


def element_support(family: object) -> object:
    """The support, or that of one element if a value is several independent ones."""
    support = getattr(family, "support", None)
    return getattr(support, "base_constraint", support)


def on_simplex(family: object) -> bool:
    """Whether its values are vectors of probabilities."""
    return type(element_support(family)).__name__.endswith("Simplex")


def bounds(family: object) -> tuple[float | EitherArray, float | EitherArray]:
    """The ends of each element's range."""
    support = element_support(family)
    if on_simplex(family):
        return 0.0, 1.0
    if type(support).__name__ == "_Boolean":
        return 0, 1
    return (
        getattr(support, "low", getattr(support, "lower_bound", -math.inf)),
        getattr(support, "high", getattr(support, "upper_bound", math.inf)),
    )


def outcomes(family: object) -> range | None:
    """The values that each element can take, if they are finitely many and known in advance."""
    if not is_discrete(family) or event_ndim(family):
        return None
    low, high = _known_bounds(family)
    return range(math.ceil(low), math.floor(high) + 1) if math.isfinite(high - low) else None


def _known_bounds(family: object) -> tuple[float, float]:
    """Bounds that hold for every element, whatever the values of the traced arguments.

    A truncation's own bound holds even where its base's is traced, as a binomial's `n` may be.
    """

    def widest(low: Value, high: Value) -> tuple[float, float]:
        return (
            -math.inf if low is None or is_traced(low) else float(np.min(low)),
            math.inf if high is None or is_traced(high) else float(np.max(high)),
        )

    known = [widest(*bounds(family))]
    if isinstance(family, Truncated):
        known += [widest(family.low, family.high), _known_bounds(family.base)]
    lows, highs = zip(*known, strict=True)
    return max(lows), min(highs)


def log_prob(family: HasLogProb, x: Array) -> Array:
    """The family's `log_prob`, with -inf outside its support even if it does not check that."""
    if isinstance(family, Distribution):
        return family.log_prob(x)
    value = family.log_prob(x.astype(int) if is_discrete(family) else x)
    support = getattr(family, "support", None)
    return jnp.where(support(x), value, -jnp.inf) if callable(support) else jnp.asarray(value)


def _with_components(family: object) -> list[object]:
    """The family and those that it is built from, outermost first."""
    fields = getattr(family, "__dict__", {}).values()
    parts = [x for field in fields for x in (field if isinstance(field, list | tuple) else [field])]
    inner = [part for part in parts if hasattr(part, "log_prob") and part is not family]
    return [family, *(nested for part in inner for nested in _with_components(part))]


def is_mixture(family: object) -> bool:
    """Whether it blends components, whose likelihood may have several maxima."""
    return any(
        isinstance(part, Mixture | HiddenMarkov) or hasattr(part, "mixing_distribution")
        for part in _with_components(family)
    )


def is_long_chain(family: object, x: Array) -> bool:
    """Whether x holds long hidden Markov sequences, for which each derivative takes much memory."""
    return isinstance(family, HiddenMarkov) and x.shape[-family._support_ndim] >= LONG_STEPS


def _innermost(family: object) -> object:
    """Another library's family without its wrappers, or its component if it is a mixture."""
    for name in ("base_dist", "_component_distribution"):
        if hasattr(family, name):
            return _innermost(getattr(family, name))
    return family


def label_order(family: object) -> Literal["any", "ordered"] | None:
    """Whether labels can stand for the outcomes 0..K-1: in any order, or only in a given one."""
    if isinstance(family, Distribution):
        return family._outcomes
    if (values := outcomes(family)) is None or values.start:
        return None
    return "any" if type(_innermost(family)).__name__.startswith("Categorical") else "ordered"


def has_categories(family: object) -> bool:
    """Whether its outcomes only number some categories, as opposed to counting something."""
    if isinstance(family, Distribution):
        return family._outcomes is not None
    names = [kind.__name__ for kind in type(_innermost(family)).__mro__]
    return label_order(family) is not None and any(
        name.startswith(("Categorical", "Bernoulli")) for name in names
    )


def is_builtin(family: object) -> bool:
    """Whether the family, with all its components, is pmle's own."""
    return isinstance(family, Distribution) and family._builtin


def guards_itself(family: Distribution) -> bool:
    """Whether its `log_prob` checks the support, where other families leave that to a wrapper."""
    return family._guards_itself


def with_array_arguments(family: FamilyT) -> FamilyT:
    """The family as a pytree whose leaves are all arrays."""
    return family._as_arrays()


def as_result(family: FamilyT) -> FamilyT:
    """The family as traced code can return it: of arrays, and without a user's function."""
    return family._without_functions()


def components(family: Distribution) -> list[Distribution]:
    """The distributions among its arguments."""
    return family._components()


def check(family: Distribution) -> None:
    """Raise for any fault of its arguments, other than one of their ranges."""
    family._check()


def _attribute(family: object, name: str) -> Callable[..., Array] | Array:
    if not hasattr(family, name):
        raise ModelError(f"{type(family).__name__} has no {name}: use a family from pmle.dist")
    return getattr(family, name)


def moment(family: object, name: Literal["mean", "variance"]) -> Array:
    """The mean or the variance, which another library may offer as a method or as a property."""
    found = _attribute(family, name)
    return jnp.asarray(found() if callable(found) else found, float)


def log_tails(family: object, x: Array) -> tuple[Array, Array]:
    """The logs of P(X <= x) and P(X > x). pmle's own families are exact far into each tail."""
    if hasattr(family, "_log_tails"):
        return family._log_tails(x)
    (low, high), cdf = bounds(family), cast(Callable[..., Array], _attribute(family, "cdf"))
    inside = cdf(jnp.floor(x).astype(int) if is_discrete(family) else x)
    below = jnp.where(x < low, 0.0, jnp.where(x >= high, 1.0, inside))
    return jnp.log(below), jnp.log1p(-below)


def log_prob_partial(family: Distribution, x: Array, seen: Array) -> Array:
    """The log-density of the `seen` elements of x, with the others marginalised."""
    return family._log_prob_partial(x, seen)  # type: ignore[attr-defined]
