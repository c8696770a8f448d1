"""What a user writes to say which values a parameter may take."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from pmle.errors import ModelError

Axis = int | str
Axes = Axis | Sequence[Axis]


@dataclass(frozen=True, eq=False)
class Declaration:
    """One parameter: its kind of range, its shape, and perhaps a start and a prior."""

    kind: str
    shape: tuple[Axis, ...]
    init: Any = None
    prior: Any = None
    low: float = -math.inf
    high: float = math.inf

    def __post_init__(self) -> None:
        if self.prior is not None and not hasattr(self.prior, "log_prob"):
            raise ModelError(f"a prior must be a distribution, not {self.prior!r}")
        if self.kind in ("simplex", "ordered") and not self.shape:
            raise ModelError(f"{self.kind}() needs the length of its last axis: {self.kind}(3)")


def _axes(shape: Axes) -> tuple[Axis, ...]:
    def axis(given: Any) -> Axis:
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
    low: float, high: float, shape: Axes = (), *, init: Any = None, prior: Any = None
) -> Declaration:
    """Numbers between `low` and `high`, either of which may be infinite.

    Each axis of `shape` is a size, or a name that takes its size and labels from `levels` or from
    the data's column of that name. `init` is where the search starts. `prior` is a distribution
    over the value as you see it, with no Jacobian added.
    """
    if np.ndim(low) or np.ndim(high) or not low < high:
        raise ModelError(f"an interval needs two numbers with low < high, not {low} and {high}")
    return Declaration("interval", _axes(shape), init, prior, float(low), float(high))


def real(shape: Axes = (), *, init: Any = None, prior: Any = None) -> Declaration:
    """Any numbers. See `interval` for the arguments."""
    return interval(-math.inf, math.inf, shape, init=init, prior=prior)


def positive(shape: Axes = (), *, init: Any = None, prior: Any = None) -> Declaration:
    """Numbers above 0, fitted as logs. See `interval` for the arguments."""
    return interval(0.0, math.inf, shape, init=init, prior=prior)


def unit_interval(shape: Axes = (), *, init: Any = None, prior: Any = None) -> Declaration:
    """Numbers between 0 and 1, fitted as logits. See `interval` for the arguments."""
    return interval(0.0, 1.0, shape, init=init, prior=prior)


def simplex(shape: Axes = (), *, init: Any = None, prior: Any = None) -> Declaration:
    """Probabilities that sum to 1 along the last axis: a softmax whose last logit is 0."""
    return Declaration("simplex", _axes(shape), init, prior)


def ordered(shape: Axes = (), *, init: Any = None, prior: Any = None) -> Declaration:
    """Numbers that increase along the last axis: the first, and the logs of the gaps."""
    return Declaration("ordered", _axes(shape), init, prior)


def covariance(dim: Axis, shape: Axes = (), *, init: Any = None, prior: Any = None) -> Declaration:
    """Positive definite matrices, as full arrays of shape `(*shape, dim, dim)`."""
    return Declaration("covariance", _axes(shape) + _axes((dim, dim)), init, prior)


def correlation(dim: Axis, shape: Axes = (), *, init: Any = None, prior: Any = None) -> Declaration:
    """Correlation matrices, as full arrays of shape `(*shape, dim, dim)`."""
    return Declaration("correlation", _axes(shape) + _axes((dim, dim)), init, prior)


def map_named(function: Callable[[str, Any], Any], tree: Any, name: str = "") -> Any:
    """Apply `function(dotted name, leaf)` over nested parameters, keeping their order."""

    def inside(key: object) -> str:
        return f"{name}.{key}" if name else str(key)

    if isinstance(tree, Mapping):
        return {key: map_named(function, value, inside(key)) for key, value in tree.items()}
    if _is_array(tree) or jax.tree_util.all_leaves([tree]):
        return function(name, tree)
    return jax.tree_util.tree_map_with_path(
        lambda path, child: map_named(
            function, child, inside(jax.tree_util.keystr(path, simple=True))
        ),
        tree,
        is_leaf=lambda child: child is not tree,
    )


def _is_array(value: Any) -> bool:
    """Whether this is a (nested) list of plain numbers, as opposed to a list of parameters."""
    return (
        type(value) in (list, tuple)
        and len(value) > 0
        and all(isinstance(item, int | float) or _is_array(item) for item in value)
    )


def declare(params: Any) -> Any:
    """The user's parameters with every leaf a `Declaration`."""
    if not isinstance(params, Mapping):
        raise ModelError(
            'parameters are a dict of declarations, such as {"rate": pmle.positive()}, '
            f"not {type(params).__name__}"
        )
    seen: set[str] = set()

    def one(name: str, leaf: Any) -> Declaration:
        if name in seen:
            raise ModelError(f"two parameters share the name {name!r}")
        seen.add(name)
        if isinstance(leaf, Declaration):
            return leaf
        start = np.array(leaf)
        if start.dtype.kind not in "iuf":
            hint = f"; call it: pmle.{leaf.__name__}()" if hasattr(leaf, "__name__") else ""
            raise ModelError(f"parameter {name!r} is neither a declaration nor an array{hint}")
        return real(start.shape, init=start.astype(float))

    return map_named(one, params)
