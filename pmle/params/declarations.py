"""What a user writes to say which values a parameter may take."""

import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import jax
import numpy as np
from jax.typing import ArrayLike

from pmle.errors import ModelError
from pmle.numerics.arrays import Params
from pmle.params.trees import has_base, is_number_list, map_named

Axis = int | str
Axes = Axis | Sequence[Axis]
Start = ArrayLike | Sequence["Start"]


class Prior(Protocol):
    """A distribution from pmle or from another library, such as NumPyro."""

    def log_prob(self, x: jax.Array, /) -> ArrayLike: ...


@dataclass(frozen=True, eq=False)
class Declaration:
    """One parameter: its kind of range, its shape, and perhaps a start and a prior."""

    kind: str
    shape: tuple[Axis, ...]
    init: Start | None = None
    prior: Any = None  # Beyond `log_prob`, its methods depend on the library that it comes from.
    low: float = -math.inf
    high: float = math.inf

    def __post_init__(self) -> None:
        if self.prior is not None and not hasattr(self.prior, "log_prob"):
            raise ModelError(f"a prior must be a distribution, not {self.prior!r}")
        if self.kind in ("simplex", "ordered") and not self.shape:
            raise ModelError(f"{self.kind}() needs the length of its last axis: {self.kind}(3)")


@dataclass(frozen=True, eq=False)
class Latent(Declaration):
    """A real array that a model reads as it does a parameter, but that a fit integrates out."""


@dataclass(frozen=True, eq=False)
class CurveLatent(Latent):
    """The coefficients of a smooth's curve, in units of their sd. A formula declares them."""


def _axes(shape: Axes) -> tuple[Axis, ...]:
    def axis(given: object) -> Axis:
        if isinstance(given, str):
            return given
        if not isinstance(given, int | np.integer) or isinstance(given, bool) or given < 1:
            raise ModelError(
                f"an axis is a positive size or a column's name, not {given!r}; "
                "a start value is passed as init="
            )
        return operator.index(given)

    return tuple(map(axis, shape if isinstance(shape, list | tuple) else (shape,)))


def interval(
    low: float,
    high: float,
    shape: Axes = (),
    *,
    init: Start | None = None,
    prior: Prior | None = None,
) -> Declaration:
    """Declare a parameter whose entries lie between `low` and `high`.

    Args:
        low: The lower bound, which may be `-math.inf`.
        high: The upper bound, which may be `math.inf`.
        shape: One axis or a tuple of axes. Each is a size, or a name that takes its size and labels
            from `levels` or from the data's column of that name.
        init: The value at which the search starts.
        prior: A distribution over the value on its declared scale. No Jacobian is added.

    Returns:
        A declaration, to be placed in a model's dict of parameters.

    Example:
        >>> rho = interval(-1, 1, init=0.5)
        >>> rho.low, rho.high
        (-1.0, 1.0)
    """
    if np.ndim(low) or np.ndim(high) or not low < high:
        raise ModelError(f"an interval needs two numbers with low < high, not {low} and {high}")
    return Declaration("interval", _axes(shape), init, prior, float(low), float(high))


def real(shape: Axes = (), *, init: Start | None = None, prior: Prior | None = None) -> Declaration:
    """Declare a parameter whose entries may be any real numbers.

    Args:
        shape: One axis or a tuple of axes, each a size or a name, as in `interval`.
        init: The value at which the search starts.
        prior: A distribution over the value on its declared scale. No Jacobian is added.

    Returns:
        A declaration, to be placed in a model's dict of parameters.

    Example:
        >>> real((2, 3)).shape
        (2, 3)
    """
    return interval(-math.inf, math.inf, shape, init=init, prior=prior)


def latent(shape: Axes = (), *, init: Start | None = None) -> Latent:
    """Declare a real array of a log-joint that Laplace's approximation integrates out.

    The function reads it from `p`, and must include its density. It is no part of `fit.params`:
    `fit.effects(name)` gives its mode and its sd.

    Args:
        shape: One axis or a tuple of axes, each a size or a name, as in `interval`.
        init: The value at which the first search for its mode starts.

    Returns:
        A declaration, to be placed in a log-joint's dict of parameters.

    Example:
        >>> import pmle
        >>> @pmle.log_joint({"sd": pmle.positive(), "u": pmle.latent(2)})
        ... def noisy(p, data):
        ...     prior = pmle.dist.Normal(0.0, p["sd"]).log_prob(p["u"])
        ...     return prior + pmle.dist.Normal(p["u"], 3.0).log_prob(data["y"])
        >>> fit = pmle.fit(noisy, {"y": [-5.0, 5.0]})
        >>> print(fit.params["sd"].round(4), fit.effects("u").value.round(4))
        4.0 [-3.2  3.2]
    """
    return Latent("interval", _axes(shape), init)


def positive(
    shape: Axes = (), *, init: Start | None = None, prior: Prior | None = None
) -> Declaration:
    """Declare a parameter whose entries are above 0. They are fitted as logs.

    Args:
        shape: One axis or a tuple of axes, each a size or a name, as in `interval`.
        init: The value at which the search starts.
        prior: A distribution over the value on its declared scale. No Jacobian is added.

    Returns:
        A declaration, to be placed in a model's dict of parameters.

    Example:
        >>> positive(init=2.0).low
        0.0
    """
    return interval(0.0, math.inf, shape, init=init, prior=prior)


def unit_interval(
    shape: Axes = (), *, init: Start | None = None, prior: Prior | None = None
) -> Declaration:
    """Declare a parameter whose entries lie between 0 and 1. They are fitted as logits.

    Args:
        shape: One axis or a tuple of axes, each a size or a name, as in `interval`.
        init: The value at which the search starts.
        prior: A distribution over the value on its declared scale. No Jacobian is added.

    Returns:
        A declaration, to be placed in a model's dict of parameters.

    Example:
        >>> unit_interval("site").shape  # one probability for each site
        ('site',)
    """
    return interval(0.0, 1.0, shape, init=init, prior=prior)


def simplex(
    shape: Axes = (), *, init: Start | None = None, prior: Prior | None = None
) -> Declaration:
    """Declare probabilities that sum to 1 along the last axis.

    They are fitted as a softmax whose last logit is 0.

    Args:
        shape: One axis or a tuple of axes, each a size or a name, as in `interval`. It is required.
        init: The value at which the search starts.
        prior: A distribution over the value on its declared scale. No Jacobian is added.

    Returns:
        A declaration, to be placed in a model's dict of parameters.

    Example:
        >>> simplex((3, 3)).shape  # a transition matrix
        (3, 3)
    """
    return Declaration("simplex", _axes(shape), init, prior)


def ordered(
    shape: Axes = (), *, init: Start | None = None, prior: Prior | None = None
) -> Declaration:
    """Declare numbers that increase along the last axis.

    They are fitted as the first number and the logs of the gaps.

    Args:
        shape: One axis or a tuple of axes, each a size or a name, as in `interval`. It is required.
        init: The value at which the search starts.
        prior: A distribution over the value on its declared scale. No Jacobian is added.

    Returns:
        A declaration, to be placed in a model's dict of parameters.

    Example:
        >>> ordered(3, init=[-1.0, 0.0, 1.0]).shape  # cutpoints for four categories
        (3,)
    """
    return Declaration("ordered", _axes(shape), init, prior)


def covariance(
    dim: Axis, shape: Axes = (), *, init: Start | None = None, prior: Prior | None = None
) -> Declaration:
    """Declare positive definite matrices, as full arrays of shape `(*shape, dim, dim)`.

    Args:
        dim: The number of rows and columns, or a name as in `interval`.
        shape: The leading axes, for an array of matrices.
        init: The value at which the search starts.
        prior: A distribution over the value on its declared scale. No Jacobian is added.

    Returns:
        A declaration, to be placed in a model's dict of parameters.

    Example:
        >>> covariance(2).shape
        (2, 2)
    """
    return Declaration("covariance", _axes(shape) + _axes((dim, dim)), init, prior)


def correlation(
    dim: Axis, shape: Axes = (), *, init: Start | None = None, prior: Prior | None = None
) -> Declaration:
    """Declare correlation matrices, as full arrays of shape `(*shape, dim, dim)`.

    Args:
        dim: The number of rows and columns, or a name as in `interval`.
        shape: The leading axes, for an array of matrices.
        init: The value at which the search starts.
        prior: A distribution over the value on its declared scale. No Jacobian is added.

    Returns:
        A declaration, to be placed in a model's dict of parameters.

    Example:
        >>> correlation(3, shape=4).shape
        (4, 3, 3)
    """
    return Declaration("correlation", _axes(shape) + _axes((dim, dim)), init, prior)


def declare(params: object) -> Params:
    """Return the user's parameters with every plain array replaced by a `real` declaration."""
    if not isinstance(params, Mapping):
        raise ModelError(
            'parameters are a dict of declarations, such as {"rate": pmle.positive()}, '
            f"not {type(params).__name__}"
        )
    seen: set[str] = set()

    def declare_leaf(name: str, leaf: object) -> Declaration:
        if name in seen:
            raise ModelError(f"two parameters share the name {name!r}")
        seen.add(name)
        if isinstance(leaf, Declaration):
            return leaf
        start = np.array(leaf)
        if not (start.dtype.kind in "iuf" or jax.dtypes.issubdtype(start.dtype, np.floating)):
            raise ModelError(
                f"parameter {name!r} is neither a declaration nor an array{_remedy(leaf)}"
            )
        return real(start.shape, init=start.astype(float))

    return map_named(declare_leaf, params, is_leaf=is_number_list)


def _remedy(leaf: object) -> str:
    """The end of the message on something that cannot be a parameter."""
    if has_base(leaf, "flax", "Module"):
        return "; declare the dict from its init(key, x), and call its apply in the model"
    is_ours = str(getattr(leaf, "__module__", "")).startswith("pmle.")
    return f"; call it: pmle.{leaf.__name__}()" if is_ours and hasattr(leaf, "__name__") else ""
