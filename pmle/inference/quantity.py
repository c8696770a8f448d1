"""What an interval is asked for: some of the parameters, or a function of them."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array

from pmle.errors import ModelError
from pmle.fitting.estimation import Estimation
from pmle.inference.derived import Derivable, Derived
from pmle.models.tracing import graph
from pmle.models.tracing.checks import tracing
from pmle.models.tracing.operators import careful_operators
from pmle.models.tracing.traced import Memo, Traced, trace
from pmle.numerics.arrays import EitherArray, Params, PyTree
from pmle.numerics.compiling import jit
from pmle.params.declarations import map_named
from pmle.params.layout import leaves

Of = str | Callable[[Params], PyTree] | Derivable | None
"""The option `of`: a parameter's name, a JAX function of them, a prediction, or None for all."""

_NO_SLOPE = 1e-6
"""A delta-method error below this share of the change over two standard errors says nothing."""
_ROUNDING = 1e-12
"""A quantity that changes by less than this share of its value is constant."""
_FEW_ROWS = 500
"""Up to this many rows are evaluated one by one, which is quicker than compiling a batch."""
_MOST_COMPILED = 128
"""How many of the most recently used functions of quantities keep their compiled code."""

_compiled = Memo(_MOST_COMPILED)


def compiled(function: Callable[..., Array], traced: Traced) -> Callable[..., Array]:
    """`function(traced, ...)` as a compiled program, which all equal graphs share."""
    program = _compiled.get((function, traced.structure), lambda: jit(function))
    return functools.partial(program, traced)


def _flattened(traced: Traced, values: EitherArray) -> Array:
    return jnp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(traced(values))])


def _for_rows(traced: Traced, rows: Array) -> Array:
    return jax.vmap(functools.partial(_flattened, traced))(rows)


def _jacobian(traced: Traced, values: Array) -> Array:
    outputs = sum(graph.array_type(atom).size for atom in traced.structure.jaxpr.outvars)
    differentiate = jax.jacfwd if outputs >= len(values) else jax.jacrev
    return differentiate(functools.partial(_flattened, traced))(values)


class Quantity:
    """The option `of` as a flat vector."""

    names: list[str]
    low: np.ndarray
    high: np.ndarray
    places: PyTree
    """Shaped like what was asked for, with each entry's position in the flat vector."""
    effects_spread: np.ndarray | scipy.sparse.csr_array | None = None
    null: float | None = None
    notes: tuple[str, ...] = ()

    def __init__(self, estimation: Estimation, of: Of) -> None:
        self.estimation, self.layout = estimation, estimation.layout
        self.function: Traced | None = None
        """The user's function, traced on the flat scalars; None if `of` names some of those."""
        if isinstance(of, Derivable):
            self._adopt(of.derived(estimation))
        elif callable(of):
            self._derive(of)
        else:
            self._select(of)

    def _select(self, name: str | None) -> None:
        layout = self.layout
        chosen: PyTree = layout.tree(np.arange(layout.count))
        if name is not None:
            if not isinstance(name, str):
                raise ModelError(
                    f"of must be a parameter's name, a function of p, or None, not {name!r}"
                )
            is_branch = name in chosen and name not in layout.blocks
            chosen = chosen[name] if is_branch else layout.locate(name, "of")
        self.index = np.concatenate([np.zeros(0, int), *map(np.ravel, leaves(chosen).values())])
        self.names = [layout.names[i] for i in self.index]
        self.low, self.high = layout.low[self.index], layout.high[self.index]
        position = np.zeros(layout.count, int)
        position[self.index] = np.arange(len(self.index))
        self.places = map_named(lambda _, scalars: position[scalars], chosen)

    def _derive(self, of: Callable[[Params], PyTree]) -> None:
        def derived(values: Array) -> PyTree:
            params = self.layout.tree(values)
            with careful_operators():
                result = of(params)
            return map_named(lambda _, leaf: jnp.asarray(leaf, float), result)

        called = getattr(of, "__name__", "<lambda>")
        with tracing(f"the quantity {called}"):
            self.function = trace(derived, np.zeros(self.layout.count))
        structure = self.function.structure
        shapes = jax.tree.unflatten(
            structure.results, map(graph.array_type, structure.jaxpr.outvars)
        )
        self.names = []

        def place(name: str, leaf: jax.core.ShapedArray) -> np.ndarray:
            stem, first = name or ("value" if called == "<lambda>" else called), len(self.names)
            self.names += [
                f"{stem}[{','.join(map(str, at))}]" if at else stem for at in np.ndindex(leaf.shape)
            ]
            return np.arange(first, len(self.names)).reshape(leaf.shape)

        self.places = map_named(place, shapes)
        self.index = np.arange(len(self.names))
        self.low, self.high = np.full(len(self.names), -np.inf), np.full(len(self.names), np.inf)

    def _adopt(self, derived: Derived) -> None:
        self._derive(derived.function)
        self.names, self.null, self.notes = derived.names, derived.null, derived.notes
        self.low[:], self.high[:] = derived.low, derived.high
        self.effects_spread = derived.effects_spread

    def flat(self, values: EitherArray) -> EitherArray:
        """The quantity, from the flat vector of all scalars."""
        if self.function is None:
            return values[..., self.index]
        return _flattened(self.function, values)

    def at(self, values: np.ndarray) -> np.ndarray:
        """The quantity for each row of flat scalars."""
        if self.function is None:
            return values[..., self.index]
        if not 0 < len(values) <= _FEW_ROWS:
            return np.array(compiled(_for_rows, self.function)(values))
        return np.array(list(map(compiled(_flattened, self.function), values)))

    @functools.cached_property
    def value(self) -> np.ndarray:
        """The quantity at the estimates."""
        return self.at(self.estimation.values[None])[0]

    @functools.cached_property
    def neighbours(self) -> tuple[np.ndarray, np.ndarray]:
        """Coordinates two standard errors away along each axis, and the quantity's change there."""
        z, moves = self.estimation.verdict.z, 2 * np.nan_to_num(self.estimation.root()).T
        points = np.vstack([z, z + moves, z - moves])
        with np.errstate(invalid="ignore", over="ignore"):
            values = self.at(self.layout.values(points))
            return points, np.nan_to_num(values - values[0], nan=0.0, posinf=0.0, neginf=0.0)

    def lacks_slope(self, errors: np.ndarray) -> np.ndarray:
        """Which entries vary with the parameters, but are on a step or at a turning point."""
        if self.function is None:
            return np.zeros(len(errors), bool)
        change = np.abs(self.neighbours[1]).max(axis=0)
        return (errors < _NO_SLOPE * change) & (change > _ROUNDING * np.abs(self.value))

    def errors(self, spread: np.ndarray) -> np.ndarray:
        """Standard errors by the delta method; NaN where it involves a scalar that has none.

        The columns of `spread` have the covariance of the flat scalars as their outer product.
        """
        if self.function is None:
            return np.linalg.norm(spread[self.index], axis=1)
        jacobian = compiled(_jacobian, self.function)(self.estimation.values)
        slopes, lost = np.where(self.layout.free, jacobian, 0.0), np.isnan(spread).any(axis=1)
        with np.errstate(invalid="ignore"):
            errors = np.linalg.norm(slopes[:, ~lost] @ spread[~lost], axis=1)
        if self.effects_spread is not None:
            errors = np.sqrt(errors**2 + (self.effects_spread**2).sum(axis=1))
        return np.where((slopes[:, lost] != 0).any(axis=1), np.nan, errors)
